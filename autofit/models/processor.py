"""Loads what turns raw data into a model's inputs: its tokenizer or its processor."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from autofit.data.table import as_bad_input
from autofit.errors import BadInput
from autofit.hooks.upstream import lookup, replace
from autofit.setup import Workload
from autofit.source import optional_file
from autofit.tasks import get_task


def load_processor(workload: Workload) -> Any | None:
    """The model's tokenizer or processor, or None if it has none."""
    try:
        return require_processor(workload)
    except BadInput:
        return None


def _auto_class(name: str) -> Any:
    import transformers

    # The top-level name in transformers 5.17 insists on torchvision, which the class itself does without.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return AutoImageProcessor if name == "AutoImageProcessor" else getattr(transformers, name)


def require_processor(workload: Workload) -> Any:
    task, path = get_task(workload.task), Path(workload.model)
    source = str(path.parent) if path.is_file() else workload.model
    revision = workload.revision
    if task.processor_class == "AutoProcessor":
        _do_without_video()
    elif workload.adapter and optional_file(workload.adapter, "tokenizer_config.json"):
        source, revision = workload.adapter, None  # It may have a chat template that the base model lacks.
    kind = "tokenizer" if task.processor_class == "AutoTokenizer" else "processor"
    step = f"save one beside the model, or give data that is already encoded as {task.input_name}"
    options = {"trust_remote_code": workload.trust_remote_code, **task.processor_options}
    with as_bad_input(f"{source} has no {kind} that loads", step):
        processor = _auto_class(task.processor_class).from_pretrained(source, revision=revision, **options)
    tokenizer = getattr(processor, "tokenizer", processor)
    # From a config alone, transformers builds a tokenizer that has little but its special tokens.
    if hasattr(tokenizer, "all_special_ids") and len(tokenizer) - len(set(tokenizer.all_special_ids)) < 4:
        raise BadInput(f"{source} has no tokenizer; {step}")
    if template := getattr(processor, "chat_template", None):
        tokenizer.chat_template = template  # A vision-language model keeps it in its processor.
    return processor


@cache
def _do_without_video() -> None:
    """Many processors have a part for video, which alone needs torchvision."""
    if find_spec("torchvision") is None:
        path = "transformers.processing_utils:ProcessorMixin.get_attributes"
        every = lookup(path).__func__
        replace(path, classmethod(lambda kind: [name for name in every(kind) if name != "video_processor"]))
