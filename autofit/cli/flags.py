"""The commands' flags. Their values are checked in job.py, as Python's are."""

from inspect import Parameter
from typing import Annotated, Any

import typer

# A flag's name, the word for its value (None for a switch), and its help.
Flag = tuple[str, str | None, str]

JSON: Flag = ("json", None, "Print JSON instead of a table.")
VERBOSE: Flag = ("verbose", None, "Print every detail.")
TRUST: Flag = ("trust_remote_code", None, "Let the model's own code run.")
WHOLE: Flag = ("whole", None, "A trial of your command runs every step.")
_KINDS = "TRL, Axolotl, LLaMA-Factory, Trainer, DeepSpeed or accelerate"
CONFIG: Flag = ("config", "FILE", f"Your config of {_KINDS}. Repeatable.")
_SHARED: list[Flag] = [
    # Budget.
    ("vram", "SIZE", "Per card, such as 11GB or 80%. Default: what is free."),
    ("ram", "SIZE", "Per machine, such as 24GB or 80%."),
    ("gpu", "NAME", "The card to predict for: t4, 3090, A100-80GB…"),
    ("gpus", "N", "Cards per machine."),
    ("nodes", "N", "Machines. More than one is predicted."),
    ("link", "NAME", "Between the cards: nvlink, pcie, pcie4, 300GB/s…"),
    ("headroom", "SHARE", "Kept free of both budgets. Default: 5%."),
    # Workload.
    ("task", "NAME", "Such as dpo or embedding. Default: from the model and the data."),
    ("seq_len", "N|max", "max is the longest that fits. Default: from --data, or else 1024."),
    ("target_len", "N", "For seq2seq. Default: 128."),
    ("effective_batch", "N|any", "Samples per optimizer step. A search's default: 32."),
    ("data", "SOURCE", "Size for this file, folder or Hub dataset."),
    ("samples", "N", "In an epoch, for the job's time. Default: those of --data."),
    ("epochs", "N", "For the job's time. Default: 1."),
    ("text_column", "NAME", "The data's text or chat column."),
    ("loss_on", "WHICH", "Tokens of a dialogue to score: assistant (default) or all."),
    ("language", "NAME", "For Whisper, such as de. For NLLB or mBART, SOURCE,TARGET."),
    ("max_pixels", "N", "For image-text. Default: from --data, or else 768x768."),
    ("adapter", "DIR", "Go on from this LoRA adapter."),
    ("tokenizer", "NAME_OR_PATH", "For a model that has none of its own."),
    ("set", "KEY=VALUE", "Override the model's config. Repeatable."),
    TRUST,
    # Pins: one value fixes a choice, a comma list narrows it.
    ("method", "LIST", "full, lora, qlora, prompt, head"),
    ("precision", "LIST", "fp32, fp16, bf16, pure-bf16"),
    ("batch_size", "LIST", "The micro-batch, per device."),
    ("checkpointing", "LIST", "off, partial, full, offload"),
    ("optimizer", "LIST", "adamw, adamw-8bit, paged-adamw-8bit, adafactor"),
    ("zero", "LIST", "0, 1, 2, 3"),
    ("offload", "LIST", "none, optimizer, all, nvme"),
    ("attention", "LIST", "eager, sdpa, flash"),
    ("loss", "LIST", "standard, chunked"),
    ("vision_tower", "LIST", "frozen, trained"),
    ("fsdp", "LIST", "off, shard, offload"),
    ("kernels", "LIST", "standard, liger"),
    ("compile", "LIST", "off, on"),
    ("packing", "LIST", "off, on"),
    ("mlp", "LIST", "standard, tiled"),
    ("experts", "LIST", "16bit, 4bit"),
    ("pin", "NAME=VALUE", "Any option that `doctor` lists. Repeatable."),
    ("option", "ROLE=NAME", "Your command's option for batch, accumulation, eval-batch or checkpointing."),
    ("stock", None, "Only recipes that config files and from_pretrained can say."),
    ("lora_rank", "N", "Default: 16. Alpha is twice that."),
    ("lora_targets", "LIST", "Default: every linear layer but the head."),
    # Running.
    ("device", "NAME", "auto, cuda, cpu, or virtual for a GPU that is not here."),
    ("predict", None, "Run no trials."),
    ("prefer", "WHAT", "speed, or quality: the recipe that gives up least."),
    ("max_trials", "N", "Default: 6 once a recipe fits."),
    ("timeout", "TIME", "For the whole search, such as 10m."),
    ("trial_timeout", "TIME", "Default: 15m."),
    ("random_weights", None, "Run trials without downloading weights."),
    WHOLE,
    ("job", "FILE", "YAML with these keys. Flags win."),
    # Output.
    ("out", "DIR", "Default: autofit-out/<model>."),
    VERBOSE,
    JSON,
]
_REPEATABLE = ("set", "pin", "option", "config", "vary", "price")


def _shared(*left_out: str) -> list[Flag]:
    return [flag for flag in _SHARED if flag[0] not in left_out]


FIND = [CONFIG, ("emit", "LIST", "Also write a config for trl, axolotl or llamafactory."), *_SHARED]
ESTIMATE = [CONFIG, *_shared("out", "prefer", "max_trials", "random_weights")]
SWEEP = [
    ("vary", "NAME=V1,V2", "A pin, a length or a config key. Repeatable."),
    ("measure", None, "Run a trial at each point."),
    *_shared("prefer", "max_trials", "samples", "epochs"),
]
COMPARE = [
    ("gpu", "NAMES", "The cards, such as t4,4090,A100-80GB. Required."),
    ("gpus", "COUNTS", "How many of each, such as 1,2,4. Default: 1."),
    ("price", "CARD=PER_HOUR", "What one such card costs you. Repeatable."),
    CONFIG,
    *_shared("gpu", "gpus", "vram", "verbose"),
]
VERIFY: list[Flag] = [
    TRUST,
    ("data", "SOURCE", "Default: the search's, if it is here."),
    ("random_weights", None, "Download no weights."),
    ("trial_timeout", "TIME", "Each part gets four times this."),
    WHOLE,
    ("device", "NAME", "`virtual` needs no card."),
    ("gpu", "NAME", "Another virtual card than the export's."),
    ("vram", "SIZE", "Another budget for the virtual card."),
    JSON,
]
DOCTOR: list[Flag] = [
    ("test", None, "Check autofit against the card, and keep its measured constants."),
    JSON,
]
RUN: list[Flag] = [("guard", None, "Move activations to RAM where a batch would not fit.")]
SHOW = [VERBOSE, JSON]
EXPORT: list[Flag] = [
    ("row", "N", "Its number in the table that `show` prints. Required."),
    ("out", "DIR", "Default: the same folder. Its export is kept in a subfolder."),
    *SHOW,
]


def parameter(name: str, metavar: str | None, text: str) -> Parameter:
    """A flag as typer reads it from a signature. One that is not given arrives as None."""
    is_repeatable = name in _REPEATABLE or metavar in ("NAMES", "COUNTS")
    kind: Any = bool | None if metavar is None else list[str] | None if is_repeatable else str | None

    def complete(incomplete: str) -> list[str]:
        from autofit.cli.completion import completions

        return completions(name, incomplete, is_list=metavar == "LIST")

    flag = "--" + name.replace("_", "-")
    option = typer.Option(flag, metavar=metavar, help=text, show_default=False, autocompletion=complete)
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option])
