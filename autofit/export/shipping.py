"""What a finished run leaves: a model that plain transformers loads, with its card and its scores."""

import json
import math
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from autofit.errors import AutofitError, BadInput, first_line
from autofit.export import weights
from autofit.export.card import model_card
from autofit.export.merging import Merge
from autofit.export.output import ADAPTER, ADAPTER_CONFIG, LABELS, MERGED, OutputFolder
from autofit.library_types import Trainer
from autofit.result import SearchResult
from autofit.sizes import format_size
from autofit.tasks import TASKS
from autofit.tasks.measures import Scores

_CARD, _SCORES = "README.md", "scores.json"
# PEFT's blank card, TRL's copy of the adapter that the run started from, and a pickle that may hold a token.
_NOT_SHIPPED = (_CARD, "ref", "training_args.bin")


class Shipment:
    def __init__(self, trainer: Trainer, result: SearchResult, *, merge: bool, trains: bool) -> None:
        """Refuses a `merge` that would not fit."""
        assert result.setup is not None
        self._trainer, self._result, self._setup, workload = trainer, result, result.setup, result.workload
        self._folder: OutputFolder = trainer.output_folder
        self._model = trainer.accelerator.unwrap_model(trainer.model)
        # A model that was given as an object has no files to go by, and is saved as it trained.
        self._task = None if workload.in_memory else TASKS.get(workload.task)
        self._classes = self._model.config.num_labels if self._task and self._task.new_head else None
        for config in self._model.peft_config.values() if self._task and self._setup.peft else ():
            source = Path(workload.model)
            config.base_model_name_or_path = str(source.parent) if source.is_file() else workload.model
            config.revision = workload.revision
        self._is_lora = (self._setup.peft or {}).get("peft_type") == "LORA"
        generation = getattr(self._model, "generation_config", None)
        self._has_language = workload.language or getattr(generation, "language", None)
        # transformers loads an adapter with its base model's configs, which lack these. So the whole model is saved.
        has_own_config = self._classes or self._has_language or workload.overrides.keys() - {"dequantize"}
        self._is_whole = bool(self._task and self._is_lora and has_own_config)
        self._wants_merged = merge and self._is_lora
        self._merge, self._why_not_whole = None, ""
        if (self._is_whole or self._wants_merged) and trainer.args.should_save:
            self._merge = Merge(trainer, result)
            try:
                self._merge.check(trains=trains, copies=sum((self._is_whole, self._wants_merged)))
            except BadInput as error:
                if merge:
                    raise
                self._merge, self._is_whole, self._why_not_whole = None, False, str(error).partition(";")[0]

    def merge_words(self) -> str | None:
        if self._why_not_whole:
            return f"none, so `pipeline` will not load the adapter as it trained; {self._why_not_whole}"
        if self._merge is None:
            return None
        how = "in place" if self._merge.in_place else "into the model loaded again"
        return f"{how}, which takes {format_size(self._merge.ram_bytes)} more RAM"

    def save(
        self, settings: Mapping[str, object], scores: Mapping[str, Scores], is_saved: bool
    ) -> Iterator[str]:
        """Every rank runs it. Yields what to tell the user. With `is_saved`, an earlier run has saved the model."""
        trainer, output = self._trainer, self._folder.path
        name, staging = Path(output.absolute().name), output / ".unfinished"

        def notes(folder: Path, is_adapter: bool) -> dict[str, str]:
            card = model_card(
                self._result, folder, settings, scores, is_adapter=is_adapter, classes=self._classes
            )
            return ({_CARD: card} if self._task else {}) | ({_SCORES: _as_json(scores)} if scores else {})

        if trainer.args.should_save:
            shutil.rmtree(staging, ignore_errors=True)
        trainer.accelerator.wait_for_everyone()
        trained, merged = staging / "trained", staging / MERGED
        if not is_saved:
            trainer.save_model(str(trained), _internal_call=True)
        if not trainer.args.should_save:
            return
        try:
            if not is_saved:
                self._finish(trained)
                try:
                    trained = self._whole_model(trained, merged) if self._is_whole else trained
                finally:  # Where the merge failed, this is still the adapter.
                    texts = notes(name, (trained / ADAPTER_CONFIG).exists())
                    written = self._folder.place(trained, trainer.state.global_step, texts)
                yield from (f"Wrote {file}" for file in written)
                self._upload()
            yield f"The trained model is in {output}"
            is_adapter = (output / ADAPTER_CONFIG).exists()
            if self._wants_merged:
                if not merged.exists():
                    self._save_merged(output if is_adapter else output / ADAPTER, merged)
                for file, text in notes(name / MERGED, False).items():
                    (merged / file).write_bytes(text.encode())
                shutil.rmtree(output / MERGED, ignore_errors=True)
                yield f"The merged model is in {merged.rename(output / MERGED)}"
            elif is_adapter and self._is_lora:
                yield "It is a LoRA adapter. For a whole model that needs no PEFT, add --resume --merge."
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _whole_model(self, adapter: Path, merged: Path) -> Path:
        """A folder with the merged model, and the adapter in a subfolder. `merged` stays where it is wanted too."""
        whole = merged.with_name("whole")
        self._save_merged(adapter, whole)
        if self._wants_merged:
            shutil.copytree(whole, merged)
        adapter.rename(whole / ADAPTER)
        return whole

    def _finish(self, folder: Path) -> None:
        """Trainer has saved the model as it trained. The checkpoints stay so, for a run that goes on."""
        folder.mkdir(parents=True, exist_ok=True)
        for path in map(folder.joinpath, _NOT_SHIPPED):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        if self._task and self._setup.peft:
            if self._classes:
                (folder / LABELS).write_text(json.dumps({"id2label": self._model.config.id2label}, indent=2))
            if self._has_language:
                self._model.generation_config.save_pretrained(folder)
        elif self._task:
            dtype = weights.stored_dtype(self._result.workload)
            # Mixed precision has computed with the nearest values of its type, so those are what was trained.
            is_as_trained = dtype == getattr(torch, self._setup.mixed_dtype or "float32")
            generator = None if is_as_trained else torch.Generator().manual_seed(self._trainer.args.seed)
            weights.convert_files(folder, self._model, dtype, generator)
            weights.finish_configs(folder, dtype)

    def _save_merged(self, adapter: Path, folder: Path) -> None:
        assert self._merge is not None
        try:
            self._merge.save(adapter, folder)
        except Exception as error:  # The disk, the allocator and each library raise their own kinds.
            raise AutofitError(
                f"the merge failed ({first_line(error)}). The adapter is saved in {self._folder.path}; "
                "the same command with --resume --merge merges it, and trains no further"
            ) from None

    def _upload(self) -> None:
        """Trainer's own upload would save the model again, as it trained."""
        from huggingface_hub import upload_folder

        if (args := self._trainer.args).push_to_hub:
            upload_folder(
                repo_id=self._trainer.hub_model_id,
                folder_path=self._folder.path,
                ignore_patterns=["checkpoint-*", ".*", "_*"],
                token=args.hub_token,
                revision=args.hub_revision,
            )


def _as_json(scores: Mapping[str, Scores]) -> str:
    """JSON has no word for a score that is not finite."""
    finite = {
        when: {name: value if math.isfinite(value) else None for name, value in values.items()}
        for when, values in scores.items()
    }
    return json.dumps(finite, indent=2) + "\n"
