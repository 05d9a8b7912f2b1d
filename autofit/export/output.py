"""The folder that a run trains into. What another run left there is replaced only on request, and then all of it."""

import filecmp
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Mapping, Sized
from contextlib import nullcontext, suppress
from functools import cached_property, partial, update_wrapper
from itertools import chain, count
from operator import getitem
from pathlib import Path
from typing import Any

from autofit.errors import BadInput
from autofit.export.checkpoints import Checkpoint, has_whole_weights, last_checkpoint
from autofit.export.writing import locked, unused_name
from autofit.library_types import Trainer
from autofit.ranks import Ranks
from autofit.result import SearchResult
from autofit.tasks.measures import Scores

MERGED, ADAPTER, LABELS = "merged", "adapter", "labels.json"
ADAPTER_CONFIG = "adapter_config.json"
# What the run is, the step at which its model was saved, its scores, and the checksums of the notes beside the model.
_RECORD = ".autofit-run.json"
_CHECKPOINTS = "checkpoint-[0-9]*"
# What transformers, PEFT and sentence-transformers save of a model, and would read again from its folder.
_MODEL_FILES = (
    "model.safetensors* model-[0-9]*.safetensors pytorch_model*.bin* adapter_model.* adapter_config.json config.json "
    "generation_config.json training_args.bin tokenizer.json tokenizer.model tokenizer_config.json special_tokens_map.json "
    "added_tokens.json chat_template.j* additional_chat_templates *processor_config.json modules.json "
    f"sentence_bert_config.json config_sentence_transformers.json [0-9]_Pooling [0-9]_Dense {LABELS} {MERGED}"
)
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
        return sorted([*self._matching(_CHECKPOINTS, *cards), *self._model_files()])

    def _model_files(self) -> list[Path]:
        inner = self._matching(f"{ADAPTER}/{ADAPTER_CONFIG}")
        return [*self._matching(*_MODEL_FILES.split()), *(file.parent for file in inner)]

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
        differs = last and (last.folder / ADAPTER_CONFIG).exists() != self._is_adapter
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

    def _write_record(self, **changes: object) -> None:
        staged = self.path / f"{_RECORD}.new"
        staged.write_text(json.dumps({**self._record(), "run": self._run, **changes}, indent=2))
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
            stale = [*self._matching(_CHECKPOINTS), *self._model_files(), *self._own_notes()]
            if checkpoint and any(checkpoint.resolve().is_relative_to(path.resolve()) for path in stale):
                raise BadInput(
                    f"overwriting {self.path} would delete {checkpoint}; choose another output_dir"
                )
            for path in stale:
                _remove(path)
        self.path.mkdir(parents=True, exist_ok=True)
        self._write_record(**({"saved_step": self.saved_step} if resume else {"saved_step": 0, "scores": {}}))

    def scores(self, data: str) -> dict[str, Scores]:
        """Those `before` and `after` training that the run has, on the evaluation data of this checksum."""
        return dict(self._record().get("scores", {}).get(data, {}))

    def note_scores(self, data: str, when: str, scores: Scores) -> None:
        known = self._record().get("scores", {})
        self._write_record(scores={**known, data: self.scores(data) | {when: scores}})

    def place(self, staging: Path, step: int, notes: Mapping[str, str]) -> list[Path]:
        """Move in the model of this step, in place of an earlier one. Returns the files that took `notes`.

        No other file is replaced. A note then takes another name, and a file that the model needs is moved aside.
        """
        self._write_record(saved_step=0)
        for path in (*self._model_files(), *self._own_notes()):
            _remove(path)
        for path in staging.iterdir():
            target = self.path / path.name
            if target.exists() and not filecmp.cmp(path, target, shallow=False):
                target.rename(self.path / unused_name(self.path, f"{path.name}.yours"))
            path.replace(target)
        written = {}
        for name, text in notes.items():
            file = self.path / name
            names = chain([file], (file.with_stem(f"{file.stem}-{number}") for number in count(1)))
            written[file := next(one for one in names if not os.path.lexists(one))] = _checksum(text)
            file.write_bytes(text.encode())
        self._write_record(saved_step=step, notes={file.name: sums for file, sums in written.items()})
        return list(written)

    def _own_notes(self) -> list[Path]:
        """Those that nobody has edited since."""
        sums = self._record().get("notes", {})
        files = (file for file in self.path.glob("*") if file.name in sums and file.is_file())
        return [
            file for file in files if _checksum(file.read_bytes().decode(errors="replace")) == sums[file.name]
        ]


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def data_checksum(samples: Sized) -> str:
    """The same at each call, also where the samples are masked at random."""
    from autofit.builtin.evaluation import read_seeded

    return _checksum([len(samples), _some_of(samples, read_seeded)])


def _some_of(samples: object, read: Callable[[Any, int], object] = getitem) -> list[object]:
    """Nothing of a dataset class of the user's, which may give other values at each reading."""
    from autofit.samples.dataset import Samples

    if not isinstance(samples, Samples | list):
        return []
    spread = range(0, len(samples), len(samples) // _SAMPLES_COMPARED + 1)
    return [getattr(samples, "tokens", None), *(_checksum(read(samples, at)) for at in spread)]


def _checksum(value: object, sort_keys: bool = False) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=sort_keys, default=_whole_numbers).encode()).hexdigest()


def _whole_numbers(value: Any) -> object:
    """An array's values, unless they are floats, which differ in their last bits between machines."""
    return value.tolist() if "int" in str(getattr(value, "dtype", "")) else None
