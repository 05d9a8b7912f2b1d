"""The keywords of `find` and `estimate`, typed for editors. They mirror the flags, and job.py checks them."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, TypeVar

Path = str | os.PathLike[str]
# One value fixes a choice, and a list or a comma list narrows it.
Pin = str | int | Sequence[str | int] | None
Function = TypeVar("Function", bound=Callable[..., Any])


class Keywords(TypedDict, total=False):
    vram: str | int | None
    """Memory per card, such as "11GB" or "80%". Default: what is free."""
    ram: str | int | None
    """Memory per machine, such as "24GB" or "80%"."""
    gpu: str | None
    """The card to predict for, such as "t4" or "A100-80GB"."""
    gpus: int | None
    """Cards per machine."""
    nodes: int | None
    """Machines. More than one is predicted."""
    link: str | None
    """Between the cards, such as "nvlink", "pcie4" or "300GB/s"."""
    headroom: str | float | None
    """The share of both budgets that is kept free. Default: "5%"."""
    task: str | None
    """Default: from the model and the data."""
    seq_len: int | str | None
    """The most tokens in a sample, or "max" for the longest that fits."""
    target_len: int | None
    """The most tokens in a target, for seq2seq."""
    effective_batch: int | str | None
    """Samples per optimizer step, or "any". A search's default: 32, or that of your own settings."""
    data: Any
    """A file, a folder, a Hub dataset or a `datasets.Dataset` to size for."""
    samples: int | None
    """In an epoch, for the job's time. Default: those of `data`."""
    epochs: float | None
    """For the job's time. Default: 1."""
    text_column: str | None
    """The data's text or chat column."""
    loss_on: str | None
    """The tokens of a dialogue that are scored: "assistant" (the default) or "all"."""
    language: str | None
    """For a multilingual Whisper: the language that is spoken, such as "de". For NLLB or mBART: "SOURCE,TARGET"."""
    max_pixels: int | str | None
    """For image-text: larger images are scaled down to this, such as 262144 or "512x512"."""
    adapter: Path | None
    """A LoRA adapter to go on from."""
    tokenizer: Any
    """A Hub id, a folder or a loaded tokenizer, in place of the model's own."""
    set: Mapping[str, Any] | Sequence[str] | str | None
    """Overrides of the model's config."""
    trust_remote_code: bool | None
    """Let the model's own code run."""
    config: Path | Sequence[Path] | None
    """Your config files of TRL, Axolotl, LLaMA-Factory, Trainer, DeepSpeed, PEFT or accelerate."""
    args: Any
    """Your `TrainingArguments` or `SFTConfig`."""
    batch: Callable[[int, int], Any] | None
    """For a model of your own: its inputs, given a batch size and a length."""
    loss_fn: Callable[[Any, Any], Any] | None
    """For a model of your own that returns no loss: the loss, given the model and its inputs."""
    method: Pin
    """Such as "full", "lora" or "qlora"."""
    precision: Pin
    """Such as "fp32", "fp16", "bf16" or "pure-bf16"."""
    batch_size: Pin
    """The micro-batch, per device."""
    checkpointing: Pin | bool
    """One of "off", "partial", "full" and "offload"."""
    optimizer: Pin
    """Such as "adamw", "adamw-8bit", "paged-adamw-8bit" or "adafactor"."""
    zero: Pin
    """DeepSpeed's stage, from 0 to 3."""
    offload: Pin
    """One of "none", "optimizer", "all" and "nvme"."""
    attention: Pin
    """One of "eager", "sdpa" and "flash"."""
    loss: Pin
    """Either "standard" or "chunked"."""
    vision_tower: Pin
    """Either "frozen" or "trained"."""
    fsdp: Pin
    """One of "off", "shard" and "offload"."""
    kernels: Pin
    """Either "standard" or "liger"."""
    compile: Pin
    """Either "off" or "on"."""
    packing: Pin
    """Either "off" or "on"."""
    mlp: Pin
    """Either "standard" or "tiled"."""
    experts: Pin
    """Either "16bit" or "4bit"."""
    pin: Mapping[str, Any] | Sequence[str] | str | None
    """Any option that `autofit doctor` lists, by its name."""
    option: Mapping[str, str] | Sequence[str] | str | None
    """For a command with a loop of its own: its option for a role, such as {"batch": "data.bs"}."""
    stock: bool | None
    """Only recipes that the config files and the arguments of `from_pretrained` can say."""
    lora_rank: int | None
    """Default: 16. Alpha is twice that."""
    lora_targets: str | Sequence[str] | None
    """Default: every linear layer but the head."""
    device: str | None
    """One of "auto", "cuda", "cpu" and "virtual"."""
    predict: bool | None
    """Run no trials."""
    prefer: str | None
    """For a search: "speed", or "quality" for the recipe that gives up least."""
    timeout: str | float | None
    """For the whole call, such as "10m"."""
    job: Path | None
    """A YAML file with these keywords. Those that are passed win."""


class SearchKeywords(Keywords, total=False):
    max_trials: int | None
    """Default: 6 once a recipe fits."""
    whole: bool | None
    """For a command or a Trainer of your own: a trial runs every step."""
    trial_timeout: str | float | None
    """Default: "15m"."""
    random_weights: bool | None
    """Run trials without downloading weights."""
    emit: str | Sequence[str] | None
    """Also fit a config for "trl", "axolotl" or "llamafactory"."""
    out: Path | None
    """The folder to export to."""


def showing(keywords: type) -> Callable[[Function], Function]:
    """Put the keywords into a function's signature, for `help` and for notebooks, which read no TypedDict."""

    def show(function: Function) -> Function:
        signature = inspect.signature(function)
        *own, rest = signature.parameters.values()
        named = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
            for name, kind in keywords.__annotations__.items()
        ]
        function.__signature__ = signature.replace(parameters=[*own, *named, rest.replace(annotation=Any)])  # type: ignore[attr-defined]
        return function

    return show
