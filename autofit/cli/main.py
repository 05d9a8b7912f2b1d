"""The commands' names and flags. What they do is imported only when one runs, so that --help is quick."""

import os
import shutil
import signal
import sys
import warnings
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer

from autofit.cli import flags
from autofit.errors import INTERRUPTED, AutofitError, first_line

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
    help="Find the fastest fine-tuning recipe that fits your GPU and your RAM.\n\n"
    "\b\n  autofit gpt2-large --vram 11GB --ram 24GB\n  autofit --gpu 4090 -- python train.py\n\n"
    "`autofit MODEL` is short for `autofit find MODEL`; `autofit find --help` lists its flags.",
)

_MODEL = typer.Argument(metavar="MODEL", help="A Hub id, a folder or a config.json.", show_default=False)
_FOLDER = typer.Argument(metavar="DIR", help="An export.")
MODEL = Parameter("model", Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[str | None, _MODEL])
FOLDER = Parameter("folder", Parameter.KEYWORD_ONLY, annotation=Annotated[str, _FOLDER])


def _add(name: str, text: str, argument: Parameter | None, taken: list[flags.Flag]) -> None:
    """A command that calls the function of this name in commands.py."""

    def call(context: typer.Context, **options: Any) -> None:
        if options.get("model") and not context.obj:
            from autofit.predict.helper import expect

            expect(options["model"])
        from autofit.cli import commands

        if context.args:
            options["arguments"] = context.args
        raise typer.Exit(getattr(commands, name)({"command": context.obj, **options}))

    parameters = [signature(call).parameters["context"], *filter(None, [argument])]
    parameters += [flags.parameter(*flag) for flag in taken]
    call.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    if argument is MODEL:
        text += " In place of MODEL, end the line with -- and your own command."
    passes_on = dict.fromkeys(["allow_extra_args", "ignore_unknown_options"], name == "run")
    app.command(name, help=text, context_settings=passes_on)(call)


_RUN = "Train with an export: your command with the winner applied, or its train.py. Further arguments go to that."
_add("find", "Search, rank and export.", MODEL, flags.FIND)
_add("estimate", "Predict one recipe and explain its memory.", MODEL, flags.ESTIMATE)
_add("verify", "Run an export under its budgets, here or on a virtual GPU.", FOLDER, flags.VERIFY)
_add("run", _RUN, FOLDER, [])
_add("sweep", "Memory and speed across values.", MODEL, flags.SWEEP)
_add("doctor", "What this machine has, and which strategies it can run.", None, [flags.JSON])


def _split(arguments: list[str]) -> tuple[list[str], list[str] | None]:
    """Our arguments, and the user's command. One word after -- that is no program is a model or a folder."""
    if "--" not in arguments or arguments[0] == "doctor":
        return arguments, None
    own, command = arguments[: arguments.index("--")], arguments[arguments.index("--") + 1 :]
    is_name = len(command) == 1 and " " not in command[0] and not command[0].endswith((".py", ".sh"))
    return (arguments, None) if is_name and shutil.which(command[0]) is None else (own, command)


def main() -> None:
    arguments = sys.argv[1:] or ["--help"]
    if arguments == ["--version"]:
        from importlib.metadata import version

        return print(f"autofit {version('autofit-train')}")
    if arguments[0] not in ("-h", "--help", *(command.name for command in app.registered_commands)):
        arguments.insert(0, "find")
    arguments, command = _split(arguments)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    warnings.formatwarning = lambda message, *_, **__: f"{message}\n"
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]  # Not every pipe takes Unicode.
    try:
        app(arguments, prog_name="autofit", obj=command)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except Exception as error:
        if os.environ.get("AUTOFIT_DEBUG"):
            raise
        from autofit.report.words import printable

        expected = isinstance(error, AutofitError)
        text = str(error) if expected else f"{first_line(error)} (set AUTOFIT_DEBUG=1 for the traceback)"
        print(f"error: {printable(text)}", file=sys.stderr)
        sys.exit(getattr(error, "exit_status", AutofitError.exit_status))
