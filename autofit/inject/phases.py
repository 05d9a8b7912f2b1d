"""The one Trainer callback that says which phase a run is in, on every device and in a user's own command."""

from collections.abc import Callable
from typing import Any


class Callback:
    """A TrainerCallback that needs no transformers to be defined."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda *_, **__: None


class Phases(Callback):
    """Calls `mark(phase, step, micro_step)`. Add it last, so that it sees what the other callbacks ask for."""

    def __init__(self, trainer: Any, mark: Callable[[str, int, int], None]) -> None:
        self.trainer, self._mark = trainer, mark
        self.step = self.micro_step = 0

    def mark(self, phase: str) -> None:
        self._mark(phase, self.step, self.micro_step)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        trainer, accelerator = self.trainer, self.trainer.accelerator
        self._around(accelerator, "backward", "backward", then_optimizer=not trainer.is_deepspeed_enabled)
        self._around(trainer, "_save_checkpoint", "save", then_optimizer=False)
        if trainer.is_deepspeed_enabled:  # Its step is part of accelerate's backward.
            self._around(trainer.model_wrapped, "step", "optimizer", then_optimizer=False)

    def _around(self, owner: Any, name: str, phase: str, then_optimizer: bool) -> None:
        method = getattr(owner, name)

        def marked(*args: Any, **kwargs: Any) -> Any:
            self.mark(phase)
            result = method(*args, **kwargs)
            if then_optimizer and self.trainer.accelerator.sync_gradients:
                self.mark("optimizer")
            return result

        setattr(owner, name, marked)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.micro_step = 0
        self.mark("forward")

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self.micro_step += 1
        self.mark("forward")

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.step, self.micro_step = self.step + 1, 0
        self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_evaluate:
            self.mark("evaluation")
