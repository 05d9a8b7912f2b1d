"""Search public training programs from a budget that they do not fit, and train each winner on the virtual GPU.

python benchmarks/programs.py FOLDER [--only REGEX]

Each subfolder has a program with its data, its command in a file `cmd`, and a size such as 7GB in a file `budget`.
A file `env` may have lines of `export NAME=value`. docs/benchmarks.md says which programs were run.
"""

import io
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir, redirect_stderr
from pathlib import Path
from unittest import mock

import needs
import on_card
from checks import Check, at_least, at_most, conclude, holds, parser_for

import autofit
from autofit.sizes import format_size


def stamps(folder: Path) -> dict[Path, tuple[int, int]]:
    return {path: (path.lstat().st_size, path.lstat().st_mtime_ns) for path in folder.rglob("*")}


def variables(folder: Path) -> dict[str, str]:
    words = shlex.split((folder / "env").read_text()) if (folder / "env").exists() else []
    return dict(word.split("=", 1) for word in words if "=" in word)


def main() -> Iterator[Check]:
    parser = parser_for(__doc__)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    needs.virtual_gpu()
    folders = [file.parent for file in sorted(options.folder.absolute().glob("*/budget"))]
    held, runs, are_untouched = [], [], []
    for folder in (folder for folder in folders if options.only.search(folder.name)):
        command, budget = shlex.split((folder / "cmd").read_text()), (folder / "budget").read_text().strip()
        before = stamps(folder)
        with (
            tempfile.TemporaryDirectory() as out,
            chdir(folder),
            mock.patch.dict(os.environ, variables(folder)),
        ):
            with redirect_stderr(io.StringIO()):
                result = autofit.find(command=command, gpu="4090", vram=budget, device="virtual", out=out)
            are_untouched.append(stamps(folder) == before)
            own = result.trials[0]
            runs.append(sum(not trial.whole_run for trial in result.trials))
            line = f"{folder.name}: {own.name} needs {format_size(own.vram_bytes)} of {budget}; {runs[-1]} runs; "
            try:
                best = result.best
                run = [sys.executable, "-m", "autofit", "run", out]
                true_bytes = on_card.train(run, folder, {}, result.budget).reserved_bytes + best.context_bytes
            except (autofit.NothingFits, ChildProcessError) as error:
                print(f"{line}{error}", flush=True)
                held.append(False)
                continue
            finally:
                for path in stamps(folder).keys() - before.keys():
                    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        error_share = best.vram_bytes / true_bytes - 1
        held.append(true_bytes <= result.budget.vram_bytes and abs(error_share) <= 0.03)
        sizes = f"stated {format_size(best.vram_bytes)}, trained in {format_size(true_bytes)} ({error_share:+.1%})"
        print(f"{line}{best.label}; {best.recipe}; {sizes}; {best.reach}", flush=True)
    if held:
        yield at_least(
            "programs that train within the budget, and 3% of the figure", sum(held) / len(held), 0.9, ".0%"
        )
        yield at_most("runs of a search, the most", max(runs), 6)
        yield holds("each search leaves its folder as it was", all(are_untouched))


if __name__ == "__main__":
    conclude(main())
