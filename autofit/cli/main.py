"""The commands' names and flags. What they do is imported only when one runs, so that --help is quick."""

import os
import shutil
import signal
import sys
import warnings
from typing import Annotated, Any

import typer

from autofit.cli.flags import CONFIG, JSON, TRUST, shared, with_flags
from autofit.errors import INTERRUPTED, AutofitError, first_line

COMMANDS = ("find", "estimate", "verify", "run", "sweep", "doctor")

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
    help="Find the fastest fine-tuning recipe that fits your GPU and your RAM.\n\n"
    "\b\n  autofit gpt2-large --vram 11GB --ram 24GB\n  autofit --gpu 4090 -- python train.py\n\n"
    "`autofit MODEL` is short for `autofit find MODEL`; `autofit find --help` lists its flags.",
)

Model = Annotated[
    str | None,
    typer.Argument(metavar="MODEL", help="A Hub id, a folder or a config.json.", show_default=False),
]
Folder = Annotated[str, typer.Argument(metavar="DIR", help="An export.")]


@app.command()
@with_flags(CONFIG, ("emit", "LIST", "Also write a config for trl, axolotl or llamafactory."), *shared())
def find(context: typer.Context, model: Model = None, **options: Any) -> None:
    """Search, rank and export. In place of MODEL, end the line with -- and your own command."""
    from autofit.cli import commands

    raise typer.Exit(commands.find(model, {"command": context.obj, **options}))


@app.command()
@with_flags(CONFIG, *shared("out", "prefer", "max_trials", "random_weights"))
def estimate(context: typer.Context, model: Model = None, **options: Any) -> None:
    """Predict one recipe and explain its memory. In place of MODEL, end the line with -- and your own command."""
    from autofit.cli import commands

    raise typer.Exit(commands.estimate(model, {"command": context.obj, **options}))


@app.command()
@with_flags(
    TRUST,
    ("data", "SOURCE", "Default: the search's, if it is here."),
    ("random_weights", None, "Download no weights."),
    ("trial_timeout", "TIME", "Each part gets four times this."),
    ("device", "NAME", "`virtual` needs no card."),
    ("gpu", "NAME", "Another virtual card than the export's."),
    ("vram", "SIZE", "Another budget for the virtual card."),
    JSON,
)
def verify(context: typer.Context, folder: Folder, **options: Any) -> None:
    """Run an export under its budgets, here or on a virtual GPU."""
    from autofit.cli import commands

    as_data = bool(options.pop("json"))
    raise typer.Exit(commands.verify(folder, options, as_data, context.obj))


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def run(context: typer.Context, folder: Folder) -> None:
    """Train with an export: your command with the winner applied, or its train.py. Further arguments go to that."""
    from autofit.cli import commands

    raise typer.Exit(commands.run(folder, context.args, context.obj))


@app.command()
@with_flags(
    ("vary", "NAME=V1,V2", "A pin, a length or a config key. Repeatable."),
    ("measure", None, "Run a trial at each point."),
    *shared("prefer", "max_trials"),
)
def sweep(context: typer.Context, model: Model = None, **options: Any) -> None:
    """Memory and speed across values. In place of MODEL, end the line with -- and your own command."""
    from autofit.cli import commands

    raise typer.Exit(commands.sweep(model, {"command": context.obj, **options}))


@app.command()
@with_flags(JSON)
def doctor(**options: Any) -> None:
    """What this machine has, and which strategies it can run."""
    from autofit.cli.doctor import examine

    examine(bool(options["json"]))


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
    if arguments[0] not in (*COMMANDS, "-h", "--help"):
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
