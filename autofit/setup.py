"""A recipe spelled in the ecosystem's own terms. The dry run, the trial and the export all read it.

So does a user's command, whose environment has only the standard library of Python 3.10 or later for certain.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from typing import Self

Value = str | int | float
# The task of a model that the user builds.
OWN_TASK = "own"
# That of a user's command, or of a function that returns a Trainer.
COMMAND_TASK = "command"
BATCH_ARGUMENTS = ("per_device_train_batch_size", "gradient_accumulation_steps")
# transformers 5 renamed the first to the second. An export from either side of that works on the other.
CHECKPOINTING = ("gradient_checkpointing", "activation_checkpointing")
# One of a command's own options, as inject/arguments.py spells them.
OPTION = re.compile(r"[-+]{0,2}[A-Za-z_][\w.-]*=?")
# What a command's own options can stand for, and the name that each has among the TrainingArguments.
OPTION_ROLES = {
    "batch": BATCH_ARGUMENTS[0],
    "accumulation": BATCH_ARGUMENTS[1],
    "eval-batch": "per_device_eval_batch_size",
    "checkpointing": CHECKPOINTING[0],
}

# On a card, from_pretrained would swap in kernels from the Hub, which no dry run has seen. And for a model with
# only .bin weights it would start a thread that asks the Hub to convert them.
LOADING_ENV = {"USE_HUB_KERNELS": "0", "DISABLE_SAFETENSORS_CONVERSION": "1"}


@dataclass(frozen=True)
class Plain:
    """An immutable value that a user's command can hold too. As a field of a `Frozen` it is checked when read."""

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def to_dict(self) -> dict[str, Any]:
        """The fields that are stored, for `json.dumps`."""
        names = [one.name for one in dataclasses.fields(self) if not one.metadata.get("exclude")]
        values = {name: getattr(self, name) for name in names}
        return {
            name: value.to_dict() if isinstance(value, Plain) else value for name, value in values.items()
        }


@dataclass(frozen=True, kw_only=True)
class Setup(Plain):
    """Plain data: everything that decides how much memory a training run takes."""

    # Keywords of from_pretrained: dtype (by name), attn_implementation, quantization_config (a dict).
    model: dict[str, Any] = field(default_factory=dict)
    # A PEFT config, with its peft_type.
    peft: dict[str, Any] | None = None
    # Keywords of TrainingArguments, less `deepspeed` and `output_dir`.
    training: dict[str, Any] = field(default_factory=dict)
    deepspeed: dict[str, Any] | None = None
    env: dict[str, str] = field(default_factory=dict)
    # Strategy name to value, for what no config can say: each strategy's `prepare` gets the loaded model.
    hooks: dict[str, Value] = field(default_factory=dict)
    # False where the model no longer returns its logits, so that nothing can be computed from them.
    returns_logits: bool = True
    # True where a row holds several samples, so that no time goes to padding.
    packs: bool = False
    # False where a batch with no padding takes more memory than one with some, and so is the worst batch.
    pads: bool = True
    # False where the weights shrink as they load, so that from_pretrained must not reserve a block for them first.
    warms_up: bool = True
    # The samples whose predictions one evaluation piles up for compute_metrics: builtin/predictions.py.
    kept_predictions: int = 0
    # Where evaluation generates: its `beams` and its `length`, each None for the model's own. builtin/generation.py.
    generation: dict[str, int | None] = field(default_factory=dict)
    # True where the model divides its loss by the labels of the whole step.
    counts_labels: bool = False
    # True where the figures are for a script that has only the config files: nothing caps its allocator,
    # and nothing patches a library.
    stock: bool = False
    # Where TRL, Axolotl or LLaMA-Factory loads, pads or scores otherwise than Trainer: models/frameworks.py.
    framework: dict[str, Any] = field(default_factory=dict)
    # For a command with a loop of its own: the name of the script or module that trains; its own options with their
    # new values, as inject/arguments.py spells them; and for each config file that it names, the keys that change.
    script: str = ""
    arguments: dict[str, str] = field(default_factory=dict)
    files: dict[str, dict[str, Value]] = field(default_factory=dict)

    def merge(self, **parts: Mapping[str, Any]) -> Setup:
        """A copy with these keys merged, at any depth, into the named parts."""
        return self.replace(**{name: merged(getattr(self, name) or {}, part) for name, part in parts.items()})

    def patched(self, old: Setup, new: Setup) -> Setup:
        """A copy with the changes that lead from `old` to `new`."""
        return self.replace(**_patched(vars(self), vars(old), vars(new)))

    @property
    def batch_size(self) -> int:
        return int(self.training.get("per_device_train_batch_size", 1))

    @property
    def grad_accum(self) -> int:
        return int(self.training.get("gradient_accumulation_steps", 1))

    @property
    def eval_batch_size(self) -> int:
        return int(self.training.get("per_device_eval_batch_size", 8))  # Trainer's default.

    @property
    def batch(self) -> tuple[int, int]:
        return self.batch_size, self.grad_accum

    def as_batches_of(self, own: Setup) -> tuple[int, int]:
        """The batch of a user's Trainer: its own, unless a flag has asked for another effective batch."""
        step = self.batch_size * self.grad_accum
        return own.batch if own.batch_size * own.grad_accum == step else (step, 1)

    @property
    def zero(self) -> dict[str, Any]:
        """DeepSpeed's `zero_optimization` section, or nothing."""
        return dict((self.deepspeed or {}).get("zero_optimization", {}))

    @property
    def telling_micro_steps(self) -> int:
        """How many of a step's micro-steps show all that more would.

        The second runs with gradients already there. Under ZeRO's offload only those between the first and the
        last fetch the running sum from RAM and send it back.
        """
        return 2 if self.zero.get("offload_optimizer", {}).get("device", "none") == "none" else 3

    @property
    def fsdp(self) -> dict[str, Any] | None:
        """Trainer's `fsdp_config`. None where FSDP is off."""
        config = self.training.get("fsdp_config")
        return (dict(config) if isinstance(config, dict) else {}) if self.training.get("fsdp") else None

    @property
    def shards_while_loading(self) -> bool:
        return bool((self.fsdp or {}).get("shard_while_loading"))

    @property
    def expands_segments(self) -> bool:
        return "expandable_segments:True" in self.env.get("PYTORCH_CUDA_ALLOC_CONF", "")

    @property
    def needs_code(self) -> bool:
        """Whether it has something that neither the config files nor the arguments of from_pretrained can say."""
        return bool(self.hooks) or self.expands_segments or self.shards_while_loading

    @property
    def mixed_dtype(self) -> str | None:
        """The 16-bit type that autocast or DeepSpeed computes in."""
        if self.training.get("bf16"):
            return "bfloat16"
        return "float16" if self.training.get("fp16") else None

    @property
    def checkpointing(self) -> dict[str, Any] | None:
        """The checkpointing keywords, under whichever name transformers has for them. None when off."""
        for name in reversed(CHECKPOINTING):
            if self.training.get(name):
                return dict(self.training.get(f"{name}_kwargs") or {})
        return None


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[tuple[str, ...], Any]:
    """Each value that differs, at any depth, by its path of keys. None for one that is gone."""
    found: dict[tuple[str, ...], Any] = {}
    for key in {**old, **new}:
        if isinstance(old.get(key), Mapping) and isinstance(new.get(key), Mapping):
            found |= {(key, *path): value for path, value in differences(old[key], new[key]).items()}
        elif old.get(key) != new.get(key):
            found[key,] = new.get(key)
    return found


def _patched(base: Mapping[str, Any], old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    result = {key: value for key, value in base.items() if key in new or key not in old}
    for key, value in new.items():
        if key not in old or old[key] != value:
            are_nested = all(isinstance(part.get(key), Mapping) for part in (base, old, new))
            result[key] = _patched(base[key], old[key], value) if are_nested else value
    return result


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in changes.items():
        both_nested = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both_nested else value
    return result


@dataclass(frozen=True)
class Builder:
    """The user's functions that make a model, its batches and its loss. It is never stored."""

    build: Callable[..., Any]
    # None where `build` returns a Trainer.
    batch: Callable[[int, int], Any] | None
    loss_fn: Callable[[Any, Any], Any] | None = None
    # Tells two builders apart within one call, as in a sweep.
    identity: str = ""
    # That of a loaded model, which `build` gives: builtin/loaded.py.
    config: Any = None


@dataclass(frozen=True, kw_only=True)
class Images(Plain):
    """The images of the sample that takes the most memory."""

    # A larger image is scaled down to this.
    max_pixels: int
    count: int = 1
    width: int
    height: int
    # The numbers that the processor makes of one such image.
    values: int = 0
    # The positions in the text that one image's features take, and those of the tags between them.
    tokens: int = 0
    tags: int = 0


@dataclass(frozen=True, kw_only=True)
class Workload(Plain):
    """What is trained, apart from how."""

    # A Hub id, an absolute path to a folder or a config file, or the name of the user's builder.
    model: str
    task: str
    # The most tokens in a sample's input, and in its target for sequence-to-sequence tasks.
    seq_len: int
    target_len: int | None = None
    # A batch's length is rounded up to a multiple of this.
    pad_to: int = 1
    overrides: dict[str, Any] = field(default_factory=dict)
    # For a script that calls from_pretrained itself: the class, and what differs from the model's own config.
    auto_class: str = ""
    config_changes: dict[str, Any] = field(default_factory=dict)
    text_column: str | None = None
    # True where the lengths are autofit's defaults, which the user did not choose and the model does not require.
    default_lengths: bool = False
    # True where no --task was given, so that other data may be meant for another.
    default_task: bool = False
    # Which tokens of a dialogue are scored.
    loss_on: Literal["assistant", "all"] = "all"
    # For speech, the language that is spoken. For translation, those of the source and the target, with a comma.
    language: str | None = None
    # The commit of a Hub model.
    revision: str | None = None
    # A LoRA adapter to go on from: a Hub id or an absolute path.
    adapter: str | None = None
    # A tokenizer or a processor in place of the model's own: a Hub id with its commit, or an absolute path.
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    # For image-text.
    images: Images | None = None
    # For embedding: the texts of a sample beside its anchor and its positive.
    negatives: int = 0
    # For embedding: the runs of those texts that are padded together, each as their number and their most tokens.
    # Empty where all have `seq_len`.
    columns: tuple[tuple[int, int], ...] = ()
    has_weights: bool = True
    # True for a model that was given loaded. Its name is then good only for its tokenizer.
    in_memory: bool = False
    # A user's command, and the folder that it was started in.
    command: tuple[str, ...] = ()
    folder: str = ""
    # Neither of these is stored: whoever opens an export gives them again.
    trust_remote_code: bool = field(default=False, metadata={"exclude": True})
    builder: Builder | None = field(default=None, metadata={"exclude": True})
