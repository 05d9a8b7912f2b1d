"""torch.compile, a layer at a time: one layer's code serves all, so compiling does not grow with the depth."""

from functools import partial
from typing import Any

from autofit.plugin import Context, Option, Recipe, Setup, Strategy, Value, When

_ARGUMENTS = ("torch_compile", "torch_compile_backend", "torch_compile_mode")
_ENV = {
    "ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION": "true",
    # Inductor would start a process for each core, and each takes RAM.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}


class Compile(Strategy):
    key = "compile"
    order = 85
    code = "compiling layer by layer"

    def options(self, context: Context) -> list[Option]:
        reason = None
        if context.card and not (context.card.runs_triton and context.budget.system == "linux"):
            reason = "Triton needs Linux and a card of compute capability 7.0"
        return [
            Option("off"),
            Option(
                "on",
                When.ON_REQUEST,
                "each start takes time to compile",
                cost=1,
                unavailable=reason,
                label="compiled",
                finalists_only=True,
            ),
        ]

    def recognise(self, setup: Setup, recipe: Recipe, context: Context) -> Value | None:
        return "on" if any(map(setup.training.get, _ARGUMENTS)) else None

    def conflict(self, value: Value, recipe: Recipe) -> str | None:
        if value == "on" and recipe["zero"] != 0:
            return "DeepSpeed's hooks do not compile; --fsdp shard does"
        return None

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        if value == "off":
            return setup
        return setup.merge(training={"torch_compile": True}, env=_ENV, hooks={self.name: value})

    def stand_in(self, setup: Setup) -> Setup:
        if not any(map(setup.training.get, _ARGUMENTS)):
            return setup
        training = {name: value for name, value in setup.training.items() if name not in _ARGUMENTS}
        return setup.replace(
            training=training | {"torch_compile": False},
            env={name: value for name, value in setup.env.items() if name not in _ENV},
            hooks={name: value for name, value in setup.hooks.items() if name != self.name},
        )

    def attach(self, value: Value, trainer: Any) -> None:
        """accelerate would compile a copy of the model, which other strategies' hooks do not call."""
        from accelerate import accelerator

        for name in ("compile_regions", "compile_regions_fsdp2"):
            setattr(accelerator, name, partial(_compile_layers, bool(trainer.args.tf32)))


def _compile_layers(allow_tf32: bool, model: Any, **keywords: Any) -> Any:
    import torch
    from transformers.modeling_layers import GradientCheckpointingLayer

    torch.backends.cuda.matmul.allow_tf32 = (
        allow_tf32  # transformers and accelerate turn it on with compiling.
    )
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    for layer in layers or [model]:
        # Real batches differ in length. With this the trial compiles the same code as the training.
        layer.compile(**keywords | {"dynamic": True})
    return model
