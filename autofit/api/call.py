"""One call's arguments, from flags, keywords and a job file."""

import hashlib
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from autofit.api import configs
from autofit.cache_folder import cache_folder
from autofit.configs.documents import read_document
from autofit.configs.files import Files
from autofit.configs.framework import Framework
from autofit.errors import BadInput
from autofit.export.folder import EXPORT_FILES
from autofit.inject.arguments import variables_before
from autofit.job import Job, assignments, flag_name, key_name, make_job
from autofit.programs.command import command_workload, export_name, function_workload
from autofit.programs.user_settings import with_own_options
from autofit.setup import COMMAND_TASK, OWN_TASK, Builder, Workload
from autofit.source import exists

# Options that are not part of the Job, because they are objects or concern the output.
_APART = "command model data config args emit batch loss_fn out json verbose vary measure cards counts price"
_NOT_FOR_BUILDERS = ("data", "task", "set", "adapter", "tokenizer", "max_pixels", "language")
# These name a model's files, or change how it is loaded.
_NOT_FOR_LOADED = ("set", "adapter", "emit", "random_weights")
# What the command decides for itself.
_NOT_FOR_COMMANDS = (
    "task seq_len target_len data text_column loss_on language max_pixels adapter tokenizer set "
    "config args emit random_weights trust_remote_code"
)


@dataclass(frozen=True)
class Call:
    """One call's arguments: the job, and those that are no plain values."""

    job: Job
    builder: Builder | None = None
    apart: Mapping[str, Any] = field(default_factory=dict)
    # The user's own settings, from `config` or `args`.
    files: Files | None = None
    # The user's own training: a command, or a function that returns a Trainer.
    own_code: Workload | None = None

    @classmethod
    def of(cls, model: Any, options: Mapping[str, Any], takes: Sequence[str]) -> "Call":
        options = {name: value for name, value in {"model": model, **options}.items() if value is not None}
        options = {**_job_file(options.pop("job"), options), **options} if "job" in options else options
        if "tokenizer" in options:
            options["tokenizer"] = tokenizer_name(options["tokenizer"])
        own_code = _own_code(options) if "command" in takes else None
        if "price" in takes:  # A comparison takes several of each.
            options |= {"cards": options.pop("gpu", None), "counts": options.pop("gpus", 1)}
        apart = {name: options.pop(name) for name in _APART.split() if name in options}
        if extra := apart.keys() - {"model", "data", "batch", "loss_fn", "out", "json", "verbose", *takes}:
            raise BadInput(f"{sorted(extra)[0]} is not an option of this command")
        if own_code is not None:
            name = export_name(own_code.command) if own_code.command else own_code.model
            return cls(make_job(name, options), None, apart, own_code=own_code)
        for name in filter(options.get, ("option", "whole")):
            raise BadInput(f"{flag_name(name)} is for a command of your own; put that command after --")
        model, files = apart.get("model"), configs.files_of(apart.get("config"), apart.get("args"))
        if files is not None:
            options = with_own_options(files, options)
            named = options.pop("model", None)
            model = named if model is None else model
        if model is None:
            raise BadInput(
                "name a model: a Hub id, a folder or a config.json, as in `autofit gpt2-large --vram 11GB`"
            )
        builder = builder_of(model, apart.get("batch"), apart.get("loss_fn"))
        name = name_of(builder) if builder else str(model)
        if builder and builder.config is not None:
            for key in (key for key in _NOT_FOR_LOADED if options.get(key) or apart.get(key)):
                raise BadInput(
                    f"{key}= is for a model given by name; a loaded model is taken as it is, so leave it out"
                )
        elif builder and (clash := [key for key in _NOT_FOR_BUILDERS if key in options or key in apart]):
            raise BadInput(
                f"{clash[0]}= is for a transformers model given by name; your builder and batch= decide that"
            )
        if configs.frameworks_of(apart.get("emit")) and (builder or options.keys() & {"set", "tokenizer"}):
            raise BadInput(
                "--emit writes a config that loads a model by its name, so it takes no builder, --set or --tokenizer"
            )
        return cls(make_job(name, options), builder, apart, files)

    @property
    def emits(self) -> list[Framework]:
        """The frameworks to write a new file for. A copy of the user's own file stands for its framework."""
        own = self.files.framework.name if self.files and configs.copy_names(self.files) else None
        return [
            framework for framework in configs.frameworks_of(self.apart.get("emit")) if framework.name != own
        ]

    @property
    def export_names(self) -> tuple[str, ...]:
        return (*EXPORT_FILES, *configs.copy_names(self.files).values(), *configs.new_names(self.emits))


def _is_a(value: object, module: str, name: str) -> bool:
    """Without importing the class: a value of it would have done so."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_trainer(value: object) -> bool:
    return _is_a(value, "transformers.trainer", "Trainer")


def _is_module(value: object) -> bool:
    return _is_a(value, "torch.nn", "Module")


def tokenizer_name(tokenizer: Any) -> Any:
    """One that is loaded is saved in the cache, under a name that its files decide."""
    if not hasattr(tokenizer, "save_pretrained"):
        return tokenizer
    with tempfile.TemporaryDirectory() as saved:
        tokenizer.save_pretrained(saved)
        contents = [file.read_bytes() for file in sorted(Path(saved).rglob("*")) if file.is_file()]
        folder = cache_folder("tokenizers") / hashlib.sha256(b"".join(contents)).hexdigest()[:32]
        return str(folder if folder.exists() else shutil.copytree(saved, folder))


def name_of(builder: Builder) -> str:
    """That of a loaded model is where its tokenizer is. One that was made from a config has none, nor a Hub id."""
    if builder.config is None:
        return str(getattr(builder.build, "__name__", "model"))
    name = builder.config.name_or_path
    return (
        str(Path(name).absolute())
        if name and exists(name)
        else name or f"your {builder.config.architectures[0]}"
    )


def given_builder(model: Any, batch: Any, loss_fn: Any) -> Builder | None:
    """Also for a Trainer, and for a function that returns one."""
    if _is_trainer(model):
        if batch is not None or loss_fn is not None:
            raise BadInput("a Trainer has its own batches and its own loss; leave out batch= and loss_fn=")
        return Builder(resolve_name("autofit.inject.built:BuiltTrainer")(model), None)
    if callable(model) and not _is_module(model) and batch is None and loss_fn is None:
        return Builder(model, None)
    return builder_of(model, batch, loss_fn)


def with_builder(stored: Workload, builder: Builder | None) -> Workload:
    """An export's workload, with what could not be stored given again. A loaded model may stand for a name."""
    if builder is None:
        return stored
    is_loaded = builder.config is not None
    if is_loaded == (stored.task in (OWN_TASK, COMMAND_TASK)):
        wanted = "a Trainer, or a function" if is_loaded else "a model, by its folder or loaded"
        raise BadInput(f"this export was fitted for {stored.model}; give {wanted}")
    return stored.replace(builder=builder, in_memory=is_loaded)


def builder_of(model: Any, batch: Any, loss_fn: Any) -> Builder | None:
    if _is_module(model):
        if batch is not None or loss_fn is not None:
            raise BadInput(
                "batch= and loss_fn= go with a function that builds the model; pass that function, or a Trainer"
            )
        builder: Builder = resolve_name("autofit.models.loaded:builder_of_loaded")(model)
        return builder
    if not callable(model):
        if not isinstance(model, str | Path):
            raise BadInput(
                f"the model is a name, a path, a loaded model, a Trainer or a function that builds one, not {model!r}"
            )
        if batch is not None or loss_fn is not None:
            raise BadInput(
                "batch= and loss_fn= go with a function that builds the model; for a size, use batch_size="
            )
        return None
    if not callable(batch):
        raise BadInput(
            "a model of your own needs batch=, a function of batch size and length that returns its inputs"
        )
    return Builder(model, batch, loss_fn)


def _job_file(path: Any, flags: dict[str, Any]) -> dict[str, Any]:
    """A job file's options. Its `pin` and `set` are merged into those of the flags, which win."""
    written = read_document(Path(path), "--job")
    options = {key_name(name): value for name, value in written.items() if value is not None}
    # The file may be someone else's, so it can start no code.
    options.pop("trust_remote_code", None)
    if "command" in options:
        raise BadInput(f"--job {path} may not name a command; put it after --")
    for name in ("pin", "set"):
        if name in options and name in flags:
            flags[name] = assignments(options[name], f"--{name}") | assignments(flags[name], f"--{name}")
    if "pin" in options:  # A flag of its own also wins over the file's pin, and --pin over the file's key.
        pins = assignments(options["pin"], "--pin")
        options["pin"] = {key: value for key, value in pins.items() if key_name(key) not in flags}
    for key in assignments(flags.get("pin", {}), "--pin"):
        options.pop(key_name(key), None)

    def beside(value: Any) -> Any:
        if isinstance(value, list):
            return [beside(item) for item in value]
        there = Path(path).parent / str(value)
        return str(there) if not Path(str(value)).exists() and there.exists() else value

    for name in {"model", "data", "config", "adapter", "tokenizer"} & options.keys():
        options[name] = beside(options[name])
    return options


def _own_code(options: Mapping[str, Any]) -> Workload | None:
    """None where the options name a model, or a function that builds one."""
    model, command = options.get("model"), options.get("command")
    is_function = callable(model) and not _is_module(model) and not {"batch", "loss_fn"} & options.keys()
    if command is None and not (is_function or _is_trainer(model)):
        return None
    if foreign := [name for name in _NOT_FOR_COMMANDS.split() if name in options]:
        raise BadInput(
            f"{flag_name(foreign[0])} is for a model given by name; your own code decides that, so leave it out"
        )
    if command is None:
        builder = given_builder(model, options.get("batch"), options.get("loss_fn"))
        assert builder is not None
        return function_workload(builder)
    if model is not None:
        raise BadInput(
            f"give a model or a command, not both; the command loads its own, so leave out {model}"
        )
    words = command if isinstance(command, list | tuple) else [command]
    if len(words) == 1 and shutil.which(str(words[0])) is None:  # A whole line in quotes.
        with suppress(ValueError):
            words = shlex.split(str(words[0]))
    if not words:
        raise BadInput("no command follows --; write it like -- python train.py")
    return command_workload(_with_interpreter([str(word) for word in words]))


def _with_interpreter(command: list[str]) -> list[str]:
    """IPython runs a notebook's cells in one process, and leaves the file as it is."""
    at = variables_before(command)
    if at == len(command):
        raise BadInput("no program follows the variables; write it like -- NAME=value python train.py")
    if not command[at].endswith(".ipynb"):
        return command
    if not Path(command[at]).is_file():
        raise BadInput(f"there is no notebook {command[at]}")
    beside = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    if (ipython := shutil.which("ipython", path=beside)) is None:
        raise BadInput(
            f"a notebook is run by IPython, which is not on the PATH; in the notebook's environment, "
            f"run `pip install ipython nbformat`, and write -- ipython {shlex.quote(command[at])}"
        )
    return [*command[:at], "ipython" if shutil.which("ipython") else ipython, *command[at:]]
