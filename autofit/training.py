"""What an export's train.py calls. Stored scripts use these names, so they stay as they are."""

import argparse
import json
import math
import sys
from typing import Any

from autofit.devices.cpu import exit_without_destructors
from autofit.errors import AutofitError, BadInput, first_line
from autofit.export.checkpoints import Saver
from autofit.export.output import LABELS, MERGED, OutputFolder
from autofit.export.writing import handling
from autofit.library_types import Trainer
from autofit.report.words import example_words, printable
from autofit.sizes import format_size

__all__ = ["Training", "count", "number", "trackers"]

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
    ) -> None:
        self._result, self._trainer, self._args = result, trainer, trainer.args
        if not result.budget.on_gpu:
            exit_without_destructors()
        self._folder: OutputFolder = trainer.output_folder
        self._output, self._resume = self._folder.path, resume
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
        self._merge = None
        if merge and kind:
            from autofit.export.merging import Merge

            self._merge = Merge(trainer, result)
            if trainer.is_world_process_zero():
                self._merge.check(trains=not self._is_finished)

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
            lines["Evaluation"] = f"{which}, {when.get(args.eval_strategy.value, '')}at the end"
        lines["Output"] = str(self._output)
        if self._merge:
            how = "in place" if self._merge.in_place else "into the model loaded again"
            lines["Merge"] = f"{how}, which takes {format_size(self._merge.ram_bytes)} more RAM"
        if self._resume:
            step = self._checkpoint.step if self._checkpoint else self._done
            afresh = "there is no checkpoint, so it starts from the beginning"
            lines["Resume"] = f"from step {step}" if step else afresh
        notes = list(getattr(samples, "notes", ()))
        notes += [f"Evaluation: {note}" for note in getattr(self._evaluated, "notes", ())]
        return "\n".join(["Plan", *(f"  {name + ':':<15}{text}" for name, text in lines.items()), *notes])

    def train(self, save_minutes: float = 15) -> None:
        """Exits, with a shell's status for the signal, where one stopped it."""
        trainer, checkpoint, done = self._trainer, self._checkpoint, self._done
        if self._is_finished:
            self.say(f"The run has already done its {done} steps; raise --epochs or --max-steps to go on.")
            return
        saver = Saver(trainer, save_minutes * 60)
        trainer.add_callback(saver)
        try:
            with handling(("SIGINT", "SIGTERM"), saver.note_signal):
                trainer.train(resume_from_checkpoint=str(checkpoint.folder) if checkpoint else None)
        except Exception as error:
            if checkpoint is None or saver.has_begun or isinstance(error, AutofitError):
                raise
            raise AutofitError(
                f"{checkpoint.folder} does not load ({first_line(error)}); "
                "if another recipe wrote it, choose another --output-dir"
            ) from None
        trainer.remove_callback(saver)
        if saver.stopped_by:
            trainer.accelerator.wait_for_everyone()
            step = trainer.state.global_step
            self.say(f"Stopped and saved at step {step} of {self._steps}. Pass --resume to go on.")
            sys.exit(128 + saver.stopped_by)
        if trainer.eval_dataset is not None:
            logged = (entry for entry in trainer.state.log_history if "eval_loss" in entry)
            last = next((entry for entry in logged if entry["step"] == trainer.state.global_step), None)
            self.say(f"eval_loss: {(last or trainer.evaluate())['eval_loss']:.4f}")

    def save(self) -> None:
        trainer, output, checkpoint = self._trainer, self._output, self._checkpoint
        if not self._is_finished:
            trainer.save_model()
        if not trainer.is_world_process_zero():
            return
        if not self._is_finished:
            self._save_beside_adapter()
            self._folder.saved(trainer.state.global_step)
        elif checkpoint and self._folder.saved_step < checkpoint.step:
            self._save_beside_adapter()
            self._folder.restore(checkpoint)
        self.say(f"The trained model is in {output}")
        if not self._merge and (self._result.setup.peft or {}).get("peft_type") == "LORA":
            self.say("It is a LoRA adapter. For a whole model that `pipeline` loads, add --resume --merge.")
        if self._merge:
            self._merge.save(output / MERGED)
            self.say(f"The merged model is in {output / MERGED}")

    def _save_beside_adapter(self) -> None:
        """An adapter is saved with no config, and that is where a model keeps its classes and its language."""
        if not self._result.setup.peft:
            return
        if (classes := getattr(self._samples, "classes", None)) and classes.names:
            labels = {"id2label": dict(enumerate(classes.names))}
            (self._output / LABELS).write_text(json.dumps(labels, indent=2))
        settings = getattr(self._trainer.model, "generation_config", None)
        if settings is not None and getattr(settings, "language", None):
            settings.save_pretrained(self._output)
