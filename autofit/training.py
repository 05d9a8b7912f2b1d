"""What an export's train.py calls. Stored scripts use these names, so they stay as they are."""

import argparse
import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from autofit.devices.cpu import exit_without_destructors
from autofit.errors import AutofitError, BadInput, first_line
from autofit.export.card import public_name, shown
from autofit.export.checkpoints import STOP_SIGNALS, Saver, Stopped
from autofit.export.output import OutputFolder, data_checksum
from autofit.export.writing import handling
from autofit.inject.phases import Callback
from autofit.library_types import Trainer
from autofit.report.words import example_words, printable

__all__ = ["Training", "count", "guard", "number", "trackers"]

# What is held out unasked, from data of at least so many samples.
_HELD_OUT_SHARE, _MOST_HELD_OUT, _FEWEST_TO_SPLIT = 0.05, 500, 40
# A share of a short run would warm up for its only step, at a rate of zero, and evaluate after each.
_FEWEST_TO_WARM_UP, _FEWEST_BETWEEN_EVALUATIONS = 10, 5


def number(text: str) -> float:
    """A flag's value that is zero or more, such as 2e-4 or 5%."""
    value = float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{text} must be zero or more")
    return value


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} must be 1 or more")
    return int(text)


def guard() -> None:
    """From now on, a batch that would not fit keeps some of its activations in RAM."""
    from autofit.inject.guard import guard_training

    guard_training()


def trackers(text: str) -> list[str]:
    """The names for `report_to`. A wrong one is refused before the model loads."""
    from transformers import integrations

    names = [name for name in text.lower().replace(",", " ").split() if name != "none"]
    installed = integrations.get_available_reporting_integrations() if names else []
    if missing := [name for name in names if name not in installed]:
        others = ", ".join(installed) or "none"
        raise argparse.ArgumentTypeError(f"{missing[0]} is not an installed tracker (installed: {others})")
    return names


class Training:
    """One run of a Trainer that `result.best.trainer` made."""

    def __init__(
        self,
        result: Any,
        trainer: Trainer,
        *,
        eval_split: float | None = None,
        resume: bool = False,
        merge: bool = False,
        data: str | None = None,
    ) -> None:
        """`data` names the training data for the model card."""
        from autofit.export.shipping import Shipment

        self._result, self._trainer, self._args = result, trainer, trainer.args
        if not result.budget.on_gpu:
            exit_without_destructors()
        self._folder: OutputFolder = trainer.output_folder
        self._output, self._resume, self._data = self._folder.path, resume, data
        # A split that is asked for takes the place of the data's own.
        trainer.eval_dataset = (trainer.eval_dataset or None) if eval_split is None else None
        self._samples, self._evaluated = trainer.train_dataset, trainer.eval_dataset
        kind = (result.setup.peft or {}).get("peft_type")
        if merge and kind not in (None, "LORA"):
            trained = kind.lower().replace("_", " ")
            raise BadInput(f"--merge needs a LoRA adapter, and this recipe trains {trained}")
        if trainer.eval_dataset is None:
            self._hold_out(eval_split)
        self._batch = self._folder.effective_batch
        self._steps_an_epoch = math.ceil(len(trainer.train_dataset) / self._batch)
        steps = self._args.max_steps
        self._steps = steps if steps > 0 else math.ceil(self._args.num_train_epochs * self._steps_an_epoch)
        if not self._steps:
            raise BadInput("--epochs 0 trains nothing; give more")
        self._schedule()
        replace = "move it away" if self._folder.overwrite is None else "pass --overwrite to delete it"
        ways = f"choose another --output-dir, or {replace}"
        if merge and kind and not resume:
            ways += ". --resume --merge merges a finished run's adapter"
        self._checkpoint = self._folder.check(resume=resume, steps=ways)
        checkpointed = self._checkpoint.step if self._checkpoint else 0
        self._done = max(checkpointed, self._folder.saved_step) if resume else 0
        self._is_finished = self._done >= self._steps
        if self._done and not (self._checkpoint or self._is_finished):
            raise BadInput(f"{self._output} holds a finished model, and no checkpoint to go on from; {ways}")
        # A run may have been stopped between its last checkpoint and the saving of its model.
        self._is_saved = self._is_finished and self._folder.saved_step == self._done
        self._shipment = Shipment(trainer, result, merge=merge, trains=not self._is_finished)
        self._scored_on = "" if trainer.eval_dataset is None else data_checksum(trainer.eval_dataset)
        # Workers of a DataLoader do not see the epoch change.
        if result.workload.task == "masked-lm" and not self._args.dataloader_num_workers:
            trainer.train_dataset = _SeededMasks(trainer)

    def _hold_out(self, split: float | None) -> None:
        from autofit.samples.sampling import split_off

        trainer, total = self._trainer, len(self._samples)
        stored = self._result.setup.training
        evaluates = stored.get("do_eval") or stored.get("eval_strategy", "no") != "no"
        if split is None and self._result.own_setup and not evaluates:
            size = 0  # The user's own settings train on every sample.
        elif split is None:
            size = min(int(total * _HELD_OUT_SHARE), _MOST_HELD_OUT) if total >= _FEWEST_TO_SPLIT else 0
        else:
            size = int(split) if split >= 1 else math.ceil(round(total * split, 6))
        if size >= total:
            raise BadInput(f"--eval-split {split:g} leaves none of the {total} samples to train on; lower it")
        if size:
            trainer.train_dataset, trainer.eval_dataset = split_off(self._samples, size, self._args.seed)

    def _schedule(self) -> None:
        from transformers import IntervalStrategy

        args, stored = self._args, self._result.setup.training
        if self._steps < _FEWEST_TO_WARM_UP and args.warmup_steps < 1 and not self._result.own_setup:
            args.warmup_steps = 0
        if self._trainer.eval_dataset is None:
            args.eval_strategy, args.eval_on_start = IntervalStrategy.NO, False
        elif stored.get("eval_strategy", "no") == "no":
            args.eval_strategy = IntervalStrategy.STEPS
        if args.eval_steps and args.eval_steps < 1:
            args.eval_steps = max(math.ceil(args.eval_steps * self._steps), _FEWEST_BETWEEN_EVALUATIONS)

    def say(self, text: str) -> None:
        if self._trainer.is_world_process_zero():
            print("\n".join(map(printable, text.splitlines())), flush=True)

    def plan(self) -> str:
        args, samples, held_out = self._args, self._samples, self._trainer.eval_dataset
        workload, trained = self._result.workload, len(self._trainer.train_dataset)
        lines = {"Recipe": f"{workload.model}, {self._result.best.label}", "Data": f"{trained:,} samples"}
        if getattr(samples, "tokens", 0):
            lines["Data"] += f" of {samples.tokens / len(samples):,.0f} tokens on average; "
            lines["Data"] += f"{samples.at_limit:,} reach the limit of {workload.seq_len}"
        if example := getattr(samples, "example", ()):
            lines["Sample"] = example_words(example)
        epochs, warmup = self._steps / self._steps_an_epoch, args.get_warmup_steps(self._steps)
        lines["Steps"] = f"{self._steps:,} of {self._batch} samples each, which is {epochs:.3g} epochs"
        schedule = f"{args.lr_scheduler_type.value} schedule"
        lines["Learning rate"] = f"{args.learning_rate:g}, with {warmup} warm-up steps and a {schedule}"
        lines["Evaluation"] = "none; pass --eval-split or --eval-data"
        if held_out is not None:
            when = {"steps": f"every {args.eval_steps} steps and ", "epoch": "after each epoch and "}
            which = f"{len(held_out):,} {'held-out ' if self._evaluated is None else ''}samples"
            lines["Evaluation"] = f"{which}, {when.get(args.eval_strategy.value, '')}at the start and the end"
        lines["Output"] = str(self._output)
        if merging := self._shipment.merge_words():
            lines["Merge"] = merging
        if self._resume:
            step = self._checkpoint.step if self._checkpoint else self._done
            afresh = "there is no checkpoint, so it starts from the beginning"
            lines["Resume"] = f"from step {step}" if step else afresh
        notes = list(getattr(samples, "notes", ()))
        notes += [f"Evaluation: {note}" for note in getattr(self._evaluated, "notes", ())]
        return "\n".join(["Plan", *(f"  {name + ':':<15}{text}" for name, text in lines.items()), *notes])

    def train(self, save_minutes: float = 15) -> None:
        """Exits, with a shell's status for the signal, where one stopped it."""
        trainer, checkpoint = self._trainer, self._checkpoint
        if self._is_finished:
            self.say(
                f"The run has already done its {self._done} steps; raise --epochs or --max-steps to go on."
            )
            # Trainer loads the checkpoint in every kind of run, and would then take a step too many.
            trainer.get_batch_samples = lambda *_: ([], None)
        if not self._is_saved:
            saver = Saver(trainer, save_minutes * 60)
            try:
                with saver.listening():
                    trainer.add_callback(scoring := _Scoring(partial(self._score, saver)))
                    trainer.train(resume_from_checkpoint=str(checkpoint.folder) if checkpoint else None)
            except Stopped as stopped:
                step = trainer.state.global_step
                self.say(f"Stopped and saved at step {step} of {self._steps}. Pass --resume to go on.")
                sys.exit(128 + stopped.number)
            except Exception as error:
                if checkpoint is None or saver.has_begun or isinstance(error, AutofitError):
                    raise
                raise AutofitError(
                    f"{checkpoint.folder} does not load ({first_line(error)}); "
                    "if another recipe wrote it, choose another --output-dir"
                ) from None
            trainer.remove_callback(scoring)
        scores = self._folder.scores(self._scored_on)
        for name, value in scores.get("after", {}).items():
            self.say(f"{name}: {shown(value)} (before training: {shown(scores.get('before', {}).get(name))})")

    def _score(self, saver: Saver, when: str) -> None:
        from autofit.builtin.evaluation import evaluate

        if self._trainer.eval_dataset is None:
            return
        self.say(f"Evaluating {when} training.")
        if not (scores := evaluate(self._trainer, self._result.workload, stop=saver.has_signal)):
            saver.stop_if_asked()
        if self._args.should_save:
            self._folder.note_scores(self._scored_on, when, scores)
        if when == "before":
            self.say("Before training: " + ", ".join(f"{name} {shown(one)}" for name, one in scores.items()))

    def save(self) -> None:
        """A signal waits for this, since little is left to do."""
        with handling(STOP_SIGNALS[1:], lambda _: None):
            scores = self._folder.scores(self._scored_on)
            for line in self._shipment.save(self._settings(), scores, self._is_saved):
                self.say(line)

    def _settings(self) -> dict[str, object]:
        """For the model card."""
        args, workload, peft = self._args, self._result.workload, self._result.setup.peft or {}
        held_out, steps = self._trainer.eval_dataset, max(self._steps, self._done)
        return {
            "Data": self._data and public_name(self._data),
            "Training samples": len(self._trainer.train_dataset),
            "Evaluation samples": None if held_out is None else len(held_out),
            "Steps": steps,
            "Epochs": f"{steps / self._steps_an_epoch:.3g}",
            "Effective batch": self._batch,
            "Devices": args.world_size,
            "Sequence length": workload.seq_len,
            "Target length": workload.target_len,
            "Learning rate": f"{args.learning_rate:g}",
            "Schedule": args.lr_scheduler_type.value,
            "Warm-up steps": args.get_warmup_steps(steps),
            "Optimizer": getattr(args.optim, "value", args.optim),
            "Weight decay": args.weight_decay,
            "LoRA rank": peft.get("r"),
            "LoRA alpha": peft.get("lora_alpha"),
            "Seed": args.seed,
        }


class _Scoring(Callback):
    """Inside Trainer's `train`, since only there is a sharded model ready to run."""

    def __init__(self, score: Callable[[str], None]) -> None:
        self._score = score

    def on_train_begin(self, args: Any, state: Any, *_: object, **__: object) -> None:
        if not state.global_step:
            self._score("before")

    def on_train_end(self, *_: object, **__: object) -> None:
        self._score("after")


class _SeededMasks:
    """A Trainer's samples, masked by their index and the epoch. A resumed run would otherwise draw other masks."""

    def __init__(self, trainer: Trainer) -> None:
        self._samples, self._trainer = trainer.train_dataset, trainer

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> object:
        from autofit.builtin.evaluation import read_seeded

        return read_seeded(self._samples, index, self._trainer.args.seed, int(self._trainer.state.epoch or 0))
