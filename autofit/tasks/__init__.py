"""The tasks that autofit can fit. Importing them loads neither torch nor transformers."""

from autofit.errors import BadInput
from autofit.library_types import ModelConfig
from autofit.tasks.base import Task
from autofit.tasks.causal_lm import CausalLm
from autofit.tasks.classification import ImageClassification, SequenceClassification, TokenClassification
from autofit.tasks.dpo import Dpo
from autofit.tasks.embedding import Embedding
from autofit.tasks.image_text import ImageText
from autofit.tasks.masked_lm import MaskedLm
from autofit.tasks.seq2seq import Seq2Seq, SpeechSeq2Seq

__all__ = ["TASKS", "Task", "get_task", "infer_task", "takes_images"]

TASKS: dict[str, Task] = {
    task.name: task
    for task in (
        CausalLm(),
        MaskedLm(),
        SequenceClassification(),
        TokenClassification(),
        Seq2Seq(),
        ImageClassification(),
        SpeechSeq2Seq(),
        ImageText(),
        Dpo(),
        Embedding(),
    )
}

# What a model with no head is trained on: the first of these that it supports. The order matters,
# since transformers also has a masked BART and a causal BERT.
_PRETRAINING = (SpeechSeq2Seq, Seq2Seq, MaskedLm, ImageText, CausalLm, ImageClassification)
_HEADLESS_ENDINGS = ("Model", "ForPreTraining")
_PYTHON_ROUTE = "For any other task, run `autofit -- python train.py`, or use Python: autofit.find(build, batch=..., loss_fn=...)"


def get_task(name: str) -> Task:
    task = TASKS.get(name.strip().lower().replace("_", "-"))
    if task is None:
        raise BadInput(f"--task {name} is not supported; the tasks are {', '.join(TASKS)}. {_PYTHON_ROUTE}")
    return task


def takes_images(config: ModelConfig) -> bool:
    return any(word in key for key in vars(config) for word in ("vision", "visual", "image", "patch", "vq_"))


def infer_task(config: ModelConfig) -> Task:
    """The task that a transformers config was saved for."""
    supported = [task for task in TASKS.values() if task.supports(config)]
    if not takes_images(config):
        supported = [task for task in supported if task.name != "image-text"]  # Its list has text models too.
    pretraining = [task for kind in _PRETRAINING for task in supported if type(task) is kind]
    architecture = next(iter(getattr(config, "architectures", None) or ()), None)
    for task in (*pretraining, *supported):
        if architecture and task.name != "embedding" and task.owns(architecture, config):
            return task
    if pretraining and (not architecture or architecture.endswith(_HEADLESS_ENDINGS)):
        return pretraining[0]
    name = architecture or f"a model of type {config.model_type}"
    choices = " or ".join(task.name for task in supported)
    step = (
        f"To train it for another one, pass --task {choices}"
        if supported
        else "No --task applies to this model"
    )
    raise BadInput(f"{name} is not made for any of the supported tasks. {step}. {_PYTHON_ROUTE}")
