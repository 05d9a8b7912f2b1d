"""The commands' names and flags. What they do is imported only when one runs, so that --help is quick."""

import os
import shutil
import signal
import sys
import warnings
from typing import Annotated, Any

import typer

from autofit.cli.flags import with_shared_flags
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
Config = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FILE",
        help="Your config of TRL, Axolotl, LLaMA-Factory, Trainer, DeepSpeed or accelerate. Repeatable.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]


@app.command()
@with_shared_flags()
def find(
    context: typer.Context,
    model: Model = None,
    config: Config = None,
    emit: Annotated[
        str | None, typer.Option(metavar="LIST", help="Also write a config for trl, axolotl or llamafactory.")
    ] = None,
    **options: Any,
) -> None:
    """Search, rank and export. In place of MODEL, end the line with -- and your own command."""
    from autofit.cli import commands

    raise typer.Exit(
        commands.find(model, {"command": context.obj, "config": config, "emit": emit, **options})
    )


@app.command()
@with_shared_flags("out", "prefer", "max_trials", "random_weights")
def estimate(context: typer.Context, model: Model = None, config: Config = None, **options: Any) -> None:
    """Predict one recipe and explain its memory. In place of MODEL, end the line with -- and your own command."""
    from autofit.cli import commands

    raise typer.Exit(commands.estimate(model, {"command": context.obj, "config": config, **options}))


@app.command()
def verify(
    context: typer.Context,
    folder: Annotated[str, typer.Argument(metavar="DIR", help="An export.")],
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Let the model's own code run.")
    ] = False,
    data: Annotated[
        str | None, typer.Option(metavar="SOURCE", help="Default: the search's, if it is here.")
    ] = None,
    random_weights: Annotated[bool, typer.Option("--random-weights", help="Download no weights.")] = False,
    trial_timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="Each part gets four times this.")
    ] = None,
    device: Annotated[str | None, typer.Option(metavar="NAME", help="`virtual` needs no card.")] = None,
    gpu: Annotated[
        str | None, typer.Option(metavar="NAME", help="Another virtual card than the export's.")
    ] = None,
    vram: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Another budget for the virtual card.")
    ] = None,
    json: Json = False,
) -> None:
    """Run an export under its budgets, here or on a virtual GPU."""
    from autofit.cli import commands

    options = {
        "trust_remote_code": trust_remote_code,
        "data": data,
        "random_weights": random_weights,
        "trial_timeout": trial_timeout,
        "device": device,
        "gpu": gpu,
        "vram": vram,
    }
    raise typer.Exit(commands.verify(folder, options, json, context.obj))


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def run(
    context: typer.Context, folder: Annotated[str, typer.Argument(metavar="DIR", help="An export.")]
) -> None:
    """Train with an export: your command with the winner applied, or its train.py. Further arguments go to that."""
    from autofit.cli import commands

    raise typer.Exit(commands.run(folder, context.args, context.obj))


@app.command()
@with_shared_flags("prefer", "max_trials")
def sweep(
    model: Model = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=V1,V2", help="A pin, a length or a config key. Repeatable."),
    ] = None,
    measure: Annotated[bool | None, typer.Option("--measure", help="Run a trial at each point.")] = None,
    **options: Any,
) -> None:
    """Memory and speed across values."""
    from autofit.cli import commands

    raise typer.Exit(commands.sweep(model, {"vary": vary, "measure": measure, **options}))


@app.command()
def doctor(json: Json = False) -> None:
    """What this machine has, and which strategies it can run."""
    from autofit.cli.doctor import examine

    examine(json)


def _split(arguments: list[str]) -> tuple[list[str], list[str] | None]:
    """Our arguments, and the user's command. One word after -- that is no program is a model or a folder."""
    if "--" not in arguments or arguments[0] in ("sweep", "doctor"):
        return arguments, None
    ours, command = arguments[: arguments.index("--")], arguments[arguments.index("--") + 1 :]
    is_name = len(command) == 1 and " " not in command[0] and not command[0].endswith((".py", ".sh"))
    return (arguments, None) if is_name and shutil.which(command[0]) is None else (ours, command)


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
