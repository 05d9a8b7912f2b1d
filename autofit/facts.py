"""What is known about a model before any recipe is tried."""

from autofit.setup import Frozen, Workload
from autofit.workload.data_profile import DataProfile


class ModelFacts(Frozen):
    # Zero where the model could not be built without real memory.
    parameters: int = 0
    largest_tensor: int = 0
    hidden_size: int | None = None
    positions: int | None = None
    layers: int | None = None
    # Two small layer counts from which the full depth can be extrapolated; none if layers are not alike.
    sketch_depths: tuple[int, ...] = ()
    # Every size that the model's tensors might be a multiple of, whatever the batch.
    dimensions: tuple[int, ...] = ()
    from_transformers: bool = True
    supports_checkpointing: bool = False
    attention_kernels: tuple[str, ...] = ()
    # The task's PEFT task_type, and whether the task adds an untrained head.
    peft_task: str | None = None
    new_head: bool = False
    # The model's children beside its body.
    head_modules: tuple[str, ...] = ()
    # What the installed transformers calls checkpointing, and the keywords that it takes.
    checkpointing_argument: str = "gradient_checkpointing"
    checkpointing_keywords: tuple[str, ...] = ()
    # Strategy name to the reason why its `probe` refused this model.
    refusals: dict[str, str] = {}
    # Why the model cannot be dry-run, if so.
    dry_run_error: str | None = None


class Description(Frozen):
    """A job's model and data, looked at."""

    workload: Workload
    facts: ModelFacts
    data: DataProfile | None = None
    notes: list[str] = []
