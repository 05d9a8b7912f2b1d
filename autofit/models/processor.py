"""Loads what turns raw data into a model's inputs: its tokenizer or its processor."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from autofit.data.table import as_bad_input
from autofit.errors import BadInput
from autofit.hooks.upstream import lookup, replace
from autofit.hub import snapshot
from autofit.models.config import load_config
from autofit.setup import Workload
from autofit.source import exists, optional_file
from autofit.tasks import get_task


def load_processor(workload: Workload) -> Any | None:
    """The model's tokenizer or processor, or None if it has none."""
    try:
        return require_processor(workload)
    except BadInput:
        if workload.tokenizer:
            raise
        return None


def _auto_class(name: str) -> Any:
    import transformers

    # The top-level name in transformers 5.17 insists on torchvision, which the class itself does without.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return AutoImageProcessor if name == "AutoImageProcessor" else getattr(transformers, name)


def processor_source(workload: Workload) -> tuple[str, str | None]:
    """The Hub id or the path that the tokenizer or the processor is loaded from, and its commit."""
    if workload.tokenizer:
        return workload.tokenizer, workload.tokenizer_revision
    takes_adapters = get_task(workload.task).processor_class != "AutoProcessor"
    if takes_adapters and workload.adapter and optional_file(workload.adapter, "tokenizer_config.json"):
        return workload.adapter, None  # It may have a chat template that the base model lacks.
    return workload.model, workload.revision


def require_processor(workload: Workload) -> Any:
    task, (source, revision) = get_task(workload.task), processor_source(workload)
    if task.processor_class == "AutoProcessor":
        _do_without_video()
    kind = "tokenizer" if task.processor_class == "AutoTokenizer" else "processor"
    step = (
        "name one in the search with --tokenizer NAME_OR_PATH, save one beside the model, "
        f"or give data that is already encoded as {task.input_name}"
    )
    if workload.tokenizer and Path(source).is_absolute() and not exists(source):
        raise BadInput(
            f"there is no {kind} at {source}; copy it there, or name another, as in autofit.load(EXPORT, tokenizer=FOLDER)"
        )
    options = {"trust_remote_code": workload.trust_remote_code, **task.processor_options}
    with as_bad_input(f"{source} has no {kind} that loads", step):
        folder = snapshot(source, revision)
        processor = _auto_class(task.processor_class).from_pretrained(folder, revision=revision, **options)
    tokenizer = getattr(processor, "tokenizer", processor)
    # From a config alone, transformers builds a tokenizer that has little but its special tokens.
    if hasattr(tokenizer, "all_special_ids") and len(tokenizer) - len(set(tokenizer.all_special_ids)) < 4:
        raise BadInput(f"{source} has no tokenizer; {step}")
    if hasattr(tokenizer, "name_or_path") and not exists(source):
        tokenizer.name_or_path = source
    if workload.tokenizer:
        _require_room(tokenizer, workload)
    if template := getattr(processor, "chat_template", None):
        tokenizer.chat_template = template  # A vision-language model keeps it in its processor.
    return processor


def _require_room(tokenizer: Any, workload: Workload) -> None:
    """Added tokens do not count: some models' own tokenizers have a few beyond the embeddings."""
    room = getattr(load_config(workload).get_text_config(), "vocab_size", None)
    if room and getattr(tokenizer, "vocab_size", 0) > room:
        raise BadInput(
            f"--tokenizer {workload.tokenizer} has {len(tokenizer)} tokens, and {workload.model} has embeddings for {room}; "
            f"give the model's own tokenizer, or pass --set vocab_size={len(tokenizer)}"
        )


@cache
def _do_without_video() -> None:
    """Many processors have a part for video, which alone needs torchvision."""
    if find_spec("torchvision") is None:
        path = "transformers.processing_utils:ProcessorMixin.get_attributes"
        every = lookup(path).__func__
        replace(path, classmethod(lambda kind: [name for name in every(kind) if name != "video_processor"]))
