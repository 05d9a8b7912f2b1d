"""The commands' names and flags. What they do is imported only when one runs, so that --help is quick."""

import os
import shutil
import signal
import sys
import traceback
import warnings
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from autofit.cli import flags
from autofit.cli.invocation import Invocation
from autofit.errors import INTERRUPTED, AutofitError, BadInput, first_line


class Commands(TyperGroup):
    """Takes `autofit MODEL` for `autofit find MODEL` and sets the user's command apart, to run or to complete a line."""

    def parse_args(self, context: Any, arguments: list[str]) -> list[str]:
        own_flags = [name for parameter in self.get_params(context) for name in parameter.opts]
        if arguments and arguments[0] not in (*self.commands, *own_flags):
            arguments = ["find", *arguments]
        if context.resilient_parsing:  # typer would wrap a flag's help, and fish offer its second line.
            os.environ["TERMINAL_WIDTH"] = "1000"
        if context.resilient_parsing and "--" in arguments:  # The shell completes the user's command.
            arguments, context.obj.command = [], []
        else:
            arguments, context.obj.command = _split(arguments)
        context.obj.as_json = "--json" in arguments
        return super().parse_args(context, arguments)

    def shell_complete(self, context: Any, incomplete: str) -> list[Any]:
        if context.obj.command is not None:
            return []
        items = super().shell_complete(context, incomplete)
        items += (
            self.commands["find"].shell_complete(context, incomplete) if incomplete.startswith("-") else []
        )
        return list({item.value: item for item in items}.values())


app = typer.Typer(
    cls=Commands,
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
        if options.get("model") and not context.obj.command:
            from autofit.predict.helper import expect

            expect(options["model"])
        from autofit.cli import commands

        if context.args:
            options["arguments"] = context.args
        raise typer.Exit(getattr(commands, name)({"command": context.obj.command, **options}, context.obj))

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
_add("run", _RUN, FOLDER.replace(default=None, annotation=Annotated[str | None, _FOLDER]), flags.RUN)
_add("show", "Print a stored search, sweep or comparison again.", FOLDER, flags.SHOW)
_add("export", "Export another row of a search's table.", FOLDER, flags.EXPORT)
_add("sweep", "Memory and speed across values.", MODEL, flags.SWEEP)
_add("compare", "The best recipe on each of several cards, with hours and cost.", MODEL, flags.COMPARE)
_add("doctor", "What this machine has, and which strategies it can run.", None, flags.DOCTOR)


def _split(arguments: list[str]) -> tuple[list[str], list[str] | None]:
    """Our arguments, and the user's command. One word after -- that is no program is a model or a folder."""
    if "--" not in arguments or arguments[0] == "doctor":
        return arguments, None
    own, command = arguments[: arguments.index("--")], arguments[arguments.index("--") + 1 :]
    is_name = (
        len(command) == 1 and " " not in command[0] and not command[0].endswith((".py", ".sh", ".ipynb"))
    )
    return (arguments, None) if is_name and shutil.which(command[0]) is None else (own, command)


def main() -> None:
    arguments = sys.argv[1:] or ["--help"]
    if arguments == ["--version"]:
        from importlib.metadata import version

        return print(f"autofit {version('autofit-train')}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    warnings.formatwarning = lambda message, *_, **__: f"{message}\n"
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]  # Not every pipe takes Unicode.
    invocation = Invocation()
    try:
        status = app(arguments, prog_name="autofit", obj=invocation, standalone_mode=False)
    except KeyboardInterrupt:
        status = INTERRUPTED
    except Exception as error:
        status = _report(error, invocation)
    if status == INTERRUPTED and not invocation.document.get("stopped"):
        invocation.fail("interrupted", status)
    invocation.finish()
    sys.exit(status)


def _report(error: Any, invocation: Invocation) -> int:
    """Say what went wrong, and return the exit status."""
    # The class of usage errors is click's or typer's own, by the release, and only its subclass has a public name.
    if typer.BadParameter.__mro__[1] in type(error).__mro__:
        invocation.fail(error.format_message(), BadInput.exit_status)
        error.show()
        return BadInput.exit_status
    from autofit.report.words import printable

    expected = isinstance(error, AutofitError)
    text = str(error) if expected else f"{first_line(error)} (set AUTOFIT_DEBUG=1 for the traceback)"
    status = int(error.exit_status if expected else AutofitError.exit_status)
    invocation.fail(text, status)
    if os.environ.get("AUTOFIT_DEBUG"):
        traceback.print_exception(error)
    else:
        print(f"error: {printable(text)}", file=sys.stderr)
    return status
