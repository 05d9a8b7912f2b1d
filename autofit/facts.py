"""What is known of a model, and of the lines that hold its memory."""

from dataclasses import dataclass, field
from typing import Any

from autofit.setup import Plain


@dataclass(frozen=True, kw_only=True)
class Holder(Plain):
    """A line of the user's code, and what it had allocated at the peak."""

    file: str
    line: int
    bytes: int
    # The class of the module in whose forward pass most of that was made.
    module: str | None = None
    # Whether what it allocates is kept, so that there is more of it each time.
    grows: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelFacts(Plain):
    # Zero where the model could not be built without real memory.
    parameters: int = 0
    largest_tensor: int = 0
    hidden_size: int | None = None
    positions: int | None = None
    # As its config names them. Rotary positions run beyond that.
    trained_positions: int | None = None
    layers: int | None = None
    # Two small layer counts from which the full depth can be extrapolated; none if layers are not alike.
    coarse_depths: tuple[int, ...] = ()
    # Every size that the model's tensors might be a multiple of, whatever the batch.
    dimensions: tuple[int, ...] = ()
    from_transformers: bool = True
    supports_checkpointing: bool = False
    attention_kernels: tuple[str, ...] = ()
    task: str = ""
    # The config's name for the architecture.
    model_type: str | None = None
    # Whether it has repeated layers; fewer heads of keys than of queries; and no recurrence or convolution in time.
    has_layers: bool = False
    grouped_heads: bool = False
    only_attends: bool = False
    # False for a convolutional net, whose only linear layer is its head.
    has_linear_body: bool = True
    # The task's PEFT task_type, and whether the task adds an untrained head.
    peft_task: str | None = None
    new_head: bool = False
    # False where an input is no sequence of tokens, as with images.
    has_length: bool = True
    # The model's children beside its body.
    head_modules: tuple[str, ...] = ()
    # The modules that encode images; for text alone, all those beside the language model.
    vision_tower: tuple[str, ...] = ()
    # By method, where the task needs others than fine-tuning does.
    learning_rates: dict[str, float] = field(default_factory=dict)
    # The method that the checkpoint is quantised with, and its BitsAndBytesConfig where that is bitsandbytes.
    quantised_with: str | None = None
    quantization_config: dict[str, Any] = field(default_factory=dict)
    # The share of the weights that bitsandbytes would quantise.
    quantisable: float = 1.0
    # The share that is in stacked experts, which it would not.
    expert_share: float = 0.0
    # The PEFT config of the adapter that training goes on from.
    adapter: dict[str, Any] | None = None
    # Whether a user's command has added adapters by itself.
    has_adapters: bool = False
    # The name that every transformers has for checkpointing, or the one that a command's has, and its keywords.
    checkpointing_argument: str = "gradient_checkpointing"
    checkpointing_keywords: tuple[str, ...] = ()
    # Strategy name to the reason why its `probe` refused this model.
    refusals: dict[str, str] = field(default_factory=dict)
    # Why its samples affect each other, so that accumulation cannot stand in for a part of the batch.
    keeps_batch: str | None = None
    # Whether the loss is known to weigh each scored token of a step alike, whichever row it is in.
    sums_tokens: bool = True
    # Whether one of TRL's Trainers trains it, in a user's command.
    from_trl: bool = False
    # Whether a loop of the user's own trains it, and the TrainingArguments for which that command has an option.
    has_own_loop: bool = False
    own_options: tuple[str, ...] = ()
    # Whether it was given loaded; and whether the user has frozen all of its weights, or some.
    is_loaded: bool = False
    is_frozen: bool = False
    is_partly_frozen: bool = False
    # Why the model cannot be dry-run, if so.
    dry_run_error: str | None = None

    @property
    def why_only_adapters(self) -> str | None:
        """Why the model's own weights cannot train, if so."""
        if self.adapter is not None:
            return "training goes on from a LoRA adapter"
        if self.quantization_config:
            return "the checkpoint's weights are quantised, so only adapters can train"
        return "all of the model's weights are frozen" if self.is_frozen else None
