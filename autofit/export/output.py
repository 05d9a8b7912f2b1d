"""The folder that a run trains into. What another run left there is replaced only on request, and then all of it."""

import hashlib
import json
import shutil
from contextlib import nullcontext, suppress
from functools import cached_property, partial, update_wrapper
from pathlib import Path
from typing import Any

from autofit.errors import BadInput
from autofit.export.checkpoints import Checkpoint, has_whole_weights, last_checkpoint
from autofit.export.writing import locked
from autofit.library_types import Trainer
from autofit.ranks import Ranks
from autofit.result import SearchResult

MERGED, LABELS = "merged", "labels.json"
# What the run is, and the step at which its model was saved.
_RECORD = ".autofit-run.json"
_CHECKPOINTS = "checkpoint-[0-9]*"
# What transformers, PEFT and sentence-transformers save of a model, and would read again from its folder.
_MODEL_FILES = (
    "model.safetensors* model-[0-9]*.safetensors pytorch_model*.bin* adapter_model.* adapter_config.json config.json "
    "generation_config.json training_args.bin tokenizer.json tokenizer.model tokenizer_config.json special_tokens_map.json "
    "added_tokens.json chat_template.j* additional_chat_templates *processor_config.json modules.json "
    f"sentence_bert_config.json config_sentence_transformers.json [0-9]_Pooling [0-9]_Dense {LABELS} {MERGED}"
)
_TRAINING_STATE = "optimizer* scheduler* scaler* rng_state* trainer_state* global_step* latest *fsdp*"
# Images are decoded as they are read, so large data is told apart by its size and by this many of its samples.
_SAMPLES_COMPARED = 512


class OutputFolder:
    """It guards the Trainer's `train`, so that it holds for any script."""

    def __init__(self, trainer: Trainer, result: SearchResult, overwrite: bool | None) -> None:
        """`overwrite` is None for a caller that does not offer the choice."""
        self._trainer, self._result, self.overwrite = trainer, result, overwrite
        self._samples, self._is_adapter = trainer.train_dataset, bool(result.setup and result.setup.peft)
        # The folder that this Trainer has trained into, or has been allowed to resume.
        self._claimed: Path | None = None
        self._unguarded_train = trainer.train
        trainer.train = update_wrapper(partial(self._train), trainer.train)

    @property
    def path(self) -> Path:
        return Path(self._trainer.args.output_dir)

    @property
    def effective_batch(self) -> int:
        args = self._trainer.args
        return Ranks(args.world_size).effective_batch(args.train_batch_size, args.gradient_accumulation_steps)

    def check(self, *, resume: bool, steps: str) -> Checkpoint | None:
        """Refuse a run that would touch another. Returns the checkpoint to go on from."""
        held, last = self._held(), last_checkpoint(self.path)
        if self.overwrite and not resume:
            self._refuse_own_inputs()
            return None
        if not held or self._claimed == self.path:
            return last if resume else None
        otherwise, holds = self._difference(last), f"{self.path} holds a run"
        if resume and otherwise:
            raise BadInput(f"{holds} with {otherwise}; resume it as it was started, or {steps}")
        # A run may have been killed in its first save, and a finished one may have lost its checkpoints.
        has_only_checkpoints = held == self._matching(_CHECKPOINTS)
        if resume and (last or (self._record() and (self.saved_step or has_only_checkpoints))):
            self._claimed = self.path
            return last
        if last and last.step < last.steps and not otherwise:
            stopped = f"stopped at step {last.step} of {last.steps}"
            raise BadInput(f"{holds} that {stopped}; pass --resume to go on with it, or {steps}")
        names = ", ".join(path.name for path in held[:3]) + (", …" if held[3:] else "")
        raise BadInput(f"{self.path} already holds files that this run would replace ({names}); {steps}")

    def _held(self) -> list[Path]:
        cards = ["README.md"] if self._is_adapter else []  # PEFT rewrites it.
        return self._matching(_CHECKPOINTS, *_MODEL_FILES.split(), *cards)

    def _matching(self, *patterns: str) -> list[Path]:
        return sorted({path for pattern in patterns for path in self.path.glob(pattern)})

    def _refuse_own_inputs(self) -> None:
        held = [path.resolve() for path in self._held()]
        for name in filter(None, (self._result.workload.model, self._result.workload.adapter)):
            source = Path(name).resolve()
            if source == self.path.resolve() or any(map(source.is_relative_to, held)):
                raise BadInput(
                    f"overwriting {self.path} would delete {name}, which this run starts from; choose another --output-dir"
                )

    def _difference(self, last: Checkpoint | None) -> str | None:
        if stored := self._record().get("run"):
            return next((what for what, value in self._run.items() if stored.get(what, value) != value), None)
        # Without a record, the checkpoint still tells an adapter from a whole model.
        differs = last and (last.folder / "adapter_config.json").exists() != self._is_adapter
        return "another method" if differs else None

    @cached_property
    def _run(self) -> dict[str, str]:
        """What a checkpoint must have in common with the run that goes on from it, by the words for a difference."""
        trainer, workload, setup = self._trainer, self._result.workload, self._result.setup
        assert setup is not None
        args, dataset = trainer.args, trainer.train_dataset
        model = [workload.model, workload.revision, workload.adapter, workload.task, workload.overrides]
        trained = sum(weight.requires_grad for weight in trainer.model.parameters())
        parts = {
            "another model": model,
            "another method": [setup.peft, "quantization_config" in setup.model, trained],
            "another length": [workload.seq_len, workload.target_len],
            "other data": [len(dataset) if hasattr(dataset, "__len__") else None, _some_of(self._samples)],
            "another effective batch": self.effective_batch,
            "another optimizer": args.optim.removesuffix("_fused"),
            "another learning rate": args.learning_rate,
            "another seed": [args.seed, args.data_seed],
        }
        return {what: _checksum(value, sort_keys=True) for what, value in parts.items()}

    def _record(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads((self.path / _RECORD).read_bytes()))
        return {}

    def _write_record(self, saved_step: int) -> None:
        staged = self.path / f"{_RECORD}.new"
        staged.write_text(json.dumps({"run": self._run, "saved_step": saved_step}, indent=2))
        staged.replace(self.path / _RECORD)

    @property
    def saved_step(self) -> int:
        """The step of the model in the folder. 0 where it has none, or not a whole one."""
        step = int(self._record().get("saved_step", 0))
        return step if step and has_whole_weights(self.path) else 0

    def _train(self, resume_from_checkpoint: Any = None, *args: object, **kwargs: object) -> object:
        given = resume_from_checkpoint
        resume = given is True or (bool(given) and Path(given).resolve().parent == self.path.resolve())
        is_first = self._trainer.is_world_process_zero()
        with locked(self.path, "training", waits=False) if is_first else nullcontext():
            steps = "choose another --output-dir (in Python, output_dir= or overwrite=True)"
            last = self.check(resume=resume, steps=steps)
            if given is True and last is None:
                raise BadInput(f"{self.path} has no whole checkpoint to resume from")
            self._trainer.accelerator.wait_for_everyone()  # Every rank has looked before one writes.
            if self._trainer.args.should_save:
                self._begin(resume, Path(given) if given and given is not True else None)
            self._claimed = self.path
            checkpoint = str(last.folder) if given is True and last else given
            return self._unguarded_train(checkpoint, *args, **kwargs)

    def _begin(self, resume: bool, checkpoint: Path | None) -> None:
        if self.overwrite and not resume:
            stale = self._matching(_CHECKPOINTS, *_MODEL_FILES.split())
            if checkpoint and any(checkpoint.resolve().is_relative_to(path.resolve()) for path in stale):
                raise BadInput(
                    f"overwriting {self.path} would delete {checkpoint}; choose another output_dir"
                )
            for path in stale:
                _remove(path)
        self.path.mkdir(parents=True, exist_ok=True)
        self._write_record(self.saved_step if resume else 0)

    def restore(self, checkpoint: Checkpoint) -> None:
        """For a run that was killed between its last checkpoint and the saving of its model."""
        ignore = shutil.ignore_patterns(*_TRAINING_STATE.split())
        shutil.copytree(checkpoint.folder, self.path, ignore=ignore, dirs_exist_ok=True)
        self.saved(checkpoint.step)

    def saved(self, step: int) -> None:
        """The folder now has the model of this step, so one that was merged from an earlier step goes."""
        if self._record().get("saved_step", step) != step:
            _remove(self.path / MERGED)
        self._write_record(step)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _some_of(samples: object) -> list[object]:
    """Nothing of a dataset class of the user's, which may give other values at each reading."""
    from autofit.samples.dataset import Samples

    if not isinstance(samples, Samples | list):
        return []
    spread = range(0, len(samples), len(samples) // _SAMPLES_COMPARED + 1)
    return [getattr(samples, "tokens", None), *(_checksum(samples[at]) for at in spread)]


def _checksum(value: object, sort_keys: bool = False) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=sort_keys, default=_whole_numbers).encode()).hexdigest()


def _whole_numbers(value: Any) -> object:
    """An array's values, unless they are floats, which differ in their last bits between machines."""
    return value.tolist() if "int" in str(getattr(value, "dtype", "")) else None
