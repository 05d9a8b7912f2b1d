"""What the user asked for, checked and in plain types. Flags, keywords and job files all end here."""

import difflib
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BeforeValidator, Field, ValidationError

from autofit.errors import BadInput
from autofit.frozen import Frozen
from autofit.setup import OPTION, OPTION_ROLES
from autofit.sizes import parse_share, parse_size

DEFAULT_EFFECTIVE_BATCH = 32
# Recipe keys that have a flag of their own. Any other goes through --pin.
PIN_FLAGS = (
    "method",
    "precision",
    "batch_size",
    "checkpointing",
    "optimizer",
    "zero",
    "offload",
    "attention",
    "loss",
    "vision_tower",
    "fsdp",
    "kernels",
    "compile",
    "packing",
    "mlp",
    "experts",
)


def _not_a_switch(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


Count = Annotated[int, BeforeValidator(_not_a_switch), Field(ge=1, le=2**24)]


class Job(Frozen):
    model: str
    vram_bytes: int | None = None
    ram_bytes: int | None = None
    # Budgets given as `80%`. They count only where there is no size.
    vram_share: float | None = None
    ram_share: float | None = None
    gpu: str | None = None
    gpus: Annotated[Count, Field(le=64)] = 1
    nodes: Annotated[Count, Field(le=1024)] = 1
    link: str | None = None
    headroom: float = 0.05
    # Whether the table's other rows may be left out. No flag sets it.
    winner_only: bool = False
    task: str | None = None
    seq_len: Count | None = None
    # Whether the length is to be the longest that fits.
    longest: bool = False
    target_len: Count | None = None
    # The length of the job, for its time. The data or a command's run tells the samples too.
    epochs: Annotated[float, BeforeValidator(_not_a_switch), Field(gt=0, le=10**6)] | None = None
    samples: Annotated[int, BeforeValidator(_not_a_switch), Field(ge=1, le=10**15)] | None = None
    # None where the user gave none: a search then trains 32, and an estimate does not accumulate.
    effective_batch: Annotated[Count, Field(le=2**20)] | Literal["any"] | None = None
    text_column: str | None = None
    loss_on: Literal["assistant", "all"] = "assistant"
    language: str | None = None
    max_pixels: Annotated[Count, Field(ge=32 * 32)] | None = None
    adapter: str | None = None
    tokenizer: str | None = None
    overrides: dict[str, Any] = {}
    trust_remote_code: bool = False
    # Recipe key to the values allowed for it, as typed.
    pins: dict[str, tuple[str, ...]] = {}
    # For a command with a loop of its own: the name of its option for each of some roles.
    option: dict[str, str] = {}
    # Only recipes that the config files and the arguments of from_pretrained can say.
    stock: bool = False
    lora_rank: Annotated[Count, Field(le=4096)] = 16
    lora_targets: tuple[str, ...] = ()
    device: Literal["auto", "cuda", "cpu", "virtual"] = "auto"
    predict: bool = False
    prefer: Literal["speed", "quality"] = "speed"
    max_trials: Count | None = None
    timeout_s: float | None = None
    trial_timeout_s: float = 900
    random_weights: bool = False
    # Whether a trial of a command runs every step.
    whole: bool = False

    @property
    def names_a_card(self) -> bool:
        return bool(self.vram_bytes or self.vram_share or self.gpu)

    @property
    def names_a_budget(self) -> bool:
        return self.names_a_card or bool(self.ram_bytes or self.ram_share)

    def pinned(self, **values: object) -> "Job":
        return self.replace(pins={**self.pins, **{key: _words(value, key) for key, value in values.items()}})


def key_name(name: object) -> str:
    """`--Seq-Len` as `seq_len`."""
    return str(name).strip().lstrip("-").lower().replace("-", "_")


def flag_name(key: str) -> str:
    return "--" + key.replace("_", "-")


def as_flag(key: str, value: object) -> str:
    """The words that pin a recipe key on the command line."""
    return f"{flag_name(key)} {value}" if key in PIN_FLAGS else f"--pin {key}={value}"


def make_job(model: str, options: Mapping[str, Any]) -> Job:
    """A Job from options named and written as the flags are. None stands for an option left out."""
    fields: dict[str, Any] = {"model": model}
    pins: dict[str, tuple[str, ...]] = {}
    for key, value in options.items():
        if value is None:
            continue
        if key in PIN_FLAGS:
            _add_pin(pins, key, value)
        elif key == "pin":
            for name, pinned in assignments(value, "--pin").items():
                _add_pin(pins, key_name(name), pinned)
        elif key == "seq_len" and _lower(value, key) == "max":
            fields["longest"] = True
        elif key in ("vram", "ram") and "%" in str(value):
            fields[f"{key}_share"] = parse_share(value, flag_name(key))
        elif key in OPTIONS:
            parse = _PARSERS.get(key)
            fields[_FIELDS[key]] = parse(value, flag_name(key)) if parse else value
        else:
            near = difflib.get_close_matches(key, OPTIONS, n=1)
            raise BadInput(f"unknown option {key!r}" + (f"; did you mean {near[0]!r}?" if near else ""))
    try:
        return Job(**fields, pins=pins)
    except ValidationError as error:
        first = error.errors()[0]
        key = str(first["loc"][0])
        raise BadInput(f"{flag_name(key)} {options.get(key)!r}: {first['msg'].lower()}") from None


def assignments(given: object, flag: str) -> dict[str, Any]:
    """A mapping from a mapping, from `NAME=VALUE`, or from a list of those."""
    if isinstance(given, Mapping):
        return {str(name): value for name, value in given.items()}
    pairs = {}
    for item in given if isinstance(given, list | tuple) else [given]:
        name, equals, value = str(item).partition("=")
        if not (name.strip() and equals and value.strip()):
            raise BadInput(f"{flag} {item!r} is not NAME=VALUE")
        pairs[name.strip()] = value.strip()
    return pairs


def literal(value: object) -> Any:
    """The number, switch or list that a typed value stands for. Anything else stays text."""
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"[-+]?\d+(\.\d*)?e[-+]?\d+", value, re.IGNORECASE):
        return float(value)
    if value.lower() in ("none", "on", "off", "yes", "no") or re.search(r"[&*]", value):
        return None if value == "None" else value
    try:
        read = yaml.safe_load(value)
    except yaml.YAMLError:
        return value
    except RecursionError:
        raise BadInput(f"the value {value[:20]}… nests too deeply; give a number, a word or a list") from None
    return read if isinstance(read, bool | int | float | list | dict | None) else value


def _add_pin(pins: dict[str, tuple[str, ...]], key: str, value: object) -> None:
    words = _words(value, key)
    if pins.setdefault(key, words) != words:
        raise BadInput(f"{key} is pinned twice, to {','.join(pins[key])} and to {','.join(words)}; keep one")


def names_of(value: object, flag: str) -> tuple[str, ...]:
    items = (
        value.split(",") if isinstance(value, str) else value if isinstance(value, list | tuple) else [value]
    )
    # YAML reads a bare `off` as False.
    texts = [("on" if item else "off") if isinstance(item, bool) else str(item).strip() for item in items]
    names = tuple(dict.fromkeys(filter(None, texts)))
    if not names:
        raise BadInput(f"{flag} needs at least one value")
    return names


def _words(value: object, key: str) -> tuple[str, ...]:
    return tuple(name.lower() for name in names_of(value, flag_name(key)))


def _headroom(value: object, flag: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(%?)", str(value).strip())
    if match:
        number = float(match[1])
        fraction = number / 100 if match[2] or number >= 1 else number
        if fraction <= 0.9:
            return fraction
    raise BadInput(f"{flag} {value!r} is not a share from 0% to 90%; write it like 5%")


def _seconds(value: object, flag: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(s|sec|m|min|h)?", str(value).strip().lower())
    if match is None or float(match[1]) == 0:
        raise BadInput(f"{flag} {value!r} is not a time above zero; write it like 90s, 10m or 1h")
    return float(match[1]) * {"s": 1, "m": 60, "h": 3600}[(match[2] or "s")[0]]


def _pixels(value: object, flag: str) -> int:
    factors = re.split(r"[x×*]", re.sub(r"[\s,_]", "", str(value).lower()))
    if not all(factor.isdecimal() and len(factor) < 10 for factor in factors):
        raise BadInput(f"{flag} {value!r} is not a number of pixels; write it like 262144 or 512x512")
    return math.prod(map(int, factors))


def _overrides(value: object, flag: str) -> dict[str, Any]:
    return {name: literal(given) for name, given in assignments(value, flag).items()}


def _roles(value: object, flag: str) -> dict[str, str]:
    named = {key_name(role).replace("_", "-"): str(name) for role, name in assignments(value, flag).items()}
    for role, name in named.items():
        if role not in OPTION_ROLES:
            raise BadInput(f"{flag} {role}: no role has that name; there are {', '.join(OPTION_ROLES)}")
        if not OPTION.fullmatch(name):
            raise BadInput(f"{flag} {role}={name} names no option; write it like batch=data.bs or batch=--bs")
    return named


def _lower(value: object, flag: str) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _language(value: object, flag: str) -> str:
    # YAML reads Norwegian's code, a bare `no`, as False.
    return "no" if value is False else str(value).strip().lower()


def _text(value: object, flag: str) -> str:
    return str(value).strip()


_PARSERS: dict[str, Callable[[object, str], object]] = {
    **dict.fromkeys(["vram", "ram"], parse_size),
    **dict.fromkeys(["timeout", "trial_timeout"], _seconds),
    **dict.fromkeys(["gpu", "link", "text_column", "adapter", "tokenizer"], _text),
    **dict.fromkeys(["effective_batch", "loss_on", "device", "prefer"], _lower),
    "headroom": _headroom,
    "language": _language,
    "max_pixels": _pixels,
    "set": _overrides,
    "option": _roles,
    "lora_targets": names_of,
}
# Each option's field of Job, which has its name and then its unit.
_FIELDS = {
    "set" if field == "overrides" else re.sub(r"_(bytes|s)$", "", field): field
    for field in Job.model_fields
    if field not in ("model", "pins", "vram_share", "ram_share", "longest", "winner_only")
}
OPTIONS = (*PIN_FLAGS, "pin", *_FIELDS)


def short_name(model: str) -> str:
    """The last part of a model's id or path, safe as a folder name."""
    path = Path(model)
    name = path.resolve().parent.name if path.name == "config.json" else path.resolve().name
    return re.sub(r"[^\w.-]+", "-", name).strip(".-") or "model"
