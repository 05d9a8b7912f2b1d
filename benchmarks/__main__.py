"""Run the benchmarks, each in a process of its own. Each prints its checks, with their figures and limits.

    python -m benchmarks --list
    python -m benchmarks [NAME…] [--data FOLDER] [--environments FOLDER] [--programs FOLDER]
                         [--sources FOLDER] [-- ARGUMENT…]

With no name, all run. One whose folder is absent is skipped. Arguments after -- go to each benchmark.
The exit status is 1 if any failed, 77 if all were skipped, and else 0.
"""

import argparse
import ast
import os
import shlex
import subprocess
import sys
from glob import escape, glob
from pathlib import Path

from benchmarks.checks import SKIPPED, Skipped

HERE = Path(__file__).parent
FOLDERS = {
    "data": "the published measurements and their models' configs, as docs/accuracy.md describes them",
    "environments": "the frameworks' virtual environments, which benchmarks/frameworks.py makes",
    "programs": "public training programs, as benchmarks/programs.py describes them",
    "sources": "the unpacked source distributions of Axolotl and LLaMA-Factory",
}
_RUNS, _SHARDED, _PROGRAMS = (
    f"{{data}}/measurements/{name}.jsonl --models {{data}}" for name in ("runs", "sharded", "programs")
)
_EXAMPLES = "examples.py {sources}/axolotl-0.19.0 {sources}/llamafactory-0.9.5"
# Each script with its arguments, in which {data} stands for the folder given as --data, and so on.
BENCHMARKS = {
    "accuracy": f"accuracy.py {_RUNS}",
    "accuracy-programs": f"accuracy.py {_PROGRAMS}",
    "accuracy-sharded": f"accuracy.py {_SHARDED}",
    "accuracy-virtual": f"accuracy.py {_SHARDED} --virtual --only 'a6000.*(ddp|zero)'",
    "against-trl": "against_trl.py",
    "against-virtual": "against_virtual.py",
    "allocator": "allocator.py {data}/measurements/allocator/*.json.gz",
    "alternatives": f"alternatives.py {_RUNS}",
    "commands": "commands.py {environments}",
    "coverage": "coverage.py --layers 4",
    "cpu-rules": "cpu_rules.py",
    "emitted": "emitted.py {environments} {data}/models",
    "epochs": "epochs.py",
    "examples": _EXAMPLES,
    "examples-run": _EXAMPLES + " --commands {environments} --sample 40",
    "fit-timing": f"fit_timing.py {_RUNS}",
    "guard": "guard.py",
    "host": "host.py",
    "late-peaks": "late_peaks.py",
    "models": "coverage.py --models {data}/models",
    "planner": "planner.py",
    "programs": "programs.py {programs}",
    "promise": "promise.py",
    "recipes": "recipes.py",
    "search": "search.py",
    "shipped": "shipped.py",
    "speed": "speed.py",
}


def command(line: str, options: argparse.Namespace) -> list[str]:
    script, *words = shlex.split(line)
    arguments = [sys.executable, str(HERE / script)]
    for word in words:
        name, _, rest = word.removeprefix("{").partition("}")
        if not word.startswith("{"):
            arguments.append(word)
        elif (folder := getattr(options, name)) is None:
            raise Skipped(f"it needs --{name}, the folder of {FOLDERS[name]}")
        elif paths := sorted(glob(escape(folder) + rest)):  # noqa: PTH207  Path.glob takes no empty pattern.
            arguments += paths
        else:
            raise Skipped(f"{folder}{rest} is not there")
    return arguments


def outcome(line: str, options: argparse.Namespace, passed_on: list[str]) -> str:
    try:
        arguments = command(line, options)
    except Skipped as skipped:
        print(skipped)
        return "skipped"
    # A second thread makes timings and RAM depend on what else the machine does.
    status = subprocess.call([*arguments, *passed_on], env={"OMP_NUM_THREADS": "1", **os.environ})
    return {0: "passed", SKIPPED: "skipped"}.get(status, "FAILED")


def summary(line: str) -> str:
    source = (HERE / line.split()[0]).read_text(encoding="utf-8")
    return (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--list", action="store_true", help="say what each runs, and run none")
    for name, holds in FOLDERS.items():
        parser.add_argument(f"--{name}", metavar="FOLDER", help=holds)
    end = words.index("--") if "--" in words else len(words)
    options, passed_on = parser.parse_intermixed_args(words[:end]), words[end + 1 :]
    if unknown := [name for name in options.names if name not in BENCHMARKS]:
        parser.error(f"{unknown[0]} is not a benchmark; choose from {', '.join(BENCHMARKS)}")
    chosen = {name: BENCHMARKS[name] for name in options.names or BENCHMARKS}
    if options.list:
        for name, line in chosen.items():
            print(f"{name:18}{summary(line)}\n{'':18}benchmarks/{line}")
        return 0
    outcomes = {}
    for name, line in chosen.items():
        print(f"\n== {name}", flush=True)
        outcomes[name] = outcome(line, options, passed_on)
    print("", *(f"{ended:8}{name}" for name, ended in outcomes.items()), sep="\n")
    if "FAILED" in outcomes.values():
        return 1
    return 0 if "passed" in outcomes.values() else SKIPPED


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
