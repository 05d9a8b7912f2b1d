"""The benchmarks take hours, so these hold only that they can start, and that a failed check fails the run."""

import ast
import gzip
import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent.parent / "benchmarks"
FILES = sorted(path.name for path in FOLDER.glob("*.py") if path.name != "__main__.py")


def runner(*words, root=FOLDER.parent):
    command = [sys.executable, "-m", "benchmarks", *map(str, words)]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=120)


@pytest.mark.usefixtures("benchmark_module")
@pytest.mark.parametrize("file", FILES)
def test_it_imports_also_what_its_functions_import_of_autofit(file):
    runpy.run_path(str(FOLDER / file))
    for node in ast.walk(ast.parse((FOLDER / file).read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("autofit"):
            exec(ast.unparse(node), {})


def test_every_benchmark_is_listed():
    listed = set(re.findall(r"benchmarks/(\w+\.py)", runner("--list").stdout))
    scripts = {file for file in FILES if '__name__ == "__main__"' in (FOLDER / file).read_text()}
    assert listed == scripts - {"frameworks.py"}  # It makes the environments of others.


@pytest.fixture
def with_script(tmp_path):
    """Runs the runner with these lines as the benchmark `speed`, after `allocator`, which lacks its data."""
    (tmp_path / "benchmarks").mkdir()
    for file in ("__main__.py", "checks.py"):
        shutil.copy(FOLDER / file, tmp_path / "benchmarks")

    def run(lines, *words):
        script = f"import sys\nfrom checks import *\ndef main():\n    {lines}\nconclude(main())"
        (tmp_path / "benchmarks/speed.py").write_text(script)
        return runner("allocator", "speed", *words, root=tmp_path)

    return run


@pytest.mark.parametrize(
    ("lines", "status", "printed"),
    [
        ("yield at_most('error', 0.01, 0.02, '.0%')", 0, "ok error: 1% (at most 2%)"),
        ("yield at_most('error', 3, 2); yield holds('it ran', True)", 1, "FAILED error: 3 (at most 2)"),
        ("yield at_least('speed', float('nan'), 2)", 1, "FAILED speed: nan (at least 2)"),
        ("yield holds('it ran', True); raise KeyError('lost')", 1, "KeyError: 'lost'"),
        ("yield from ()", 1, "nothing was checked"),
        ("raise Skipped('no card'); yield", 77, "skipped: no card"),
        ("yield Skipped('no card'); yield holds('it ran', True)", 0, "skipped: no card ok it ran"),
        ("yield holds('it ran', False); raise Skipped('no card')", 1, "FAILED it ran: no"),
        ("yield holds('it got them', sys.argv[1:] == ['--only', 'a b'])", 0, "ok it got them"),
    ],
)
def test_the_status_says_whether_every_check_passed(with_script, lines, status, printed):
    ended = with_script(lines, "--", "--only", "a b")
    words = " ".join((ended.stdout + ended.stderr).split())
    assert ended.returncode == status
    assert printed in words and "skipped: it needs --data" in words


def test_an_unknown_name_and_an_absent_folder_are_named(tmp_path):
    unknown, absent = runner("sped"), runner("accuracy", "--data", tmp_path)
    assert (unknown.returncode, "sped is not a benchmark; choose from" in unknown.stderr) == (2, True)
    assert (absent.returncode, "runs.jsonl is not there" in absent.stdout) == (77, True)


@pytest.mark.parametrize(("offset", "status"), [(512, 0), (1024, 1)])
def test_a_real_benchmark_passes_and_fails(offset, status, tmp_path):
    start = 2**30
    events = [["segment_alloc", start, 2**21, 0], ["alloc", start, 8, 0], ["alloc", start + offset, 8, 0]]
    (folder := tmp_path / "a [folder]/measurements/allocator").mkdir(parents=True)
    recording = json.dumps({"events": events, "initial_segments": []})
    (folder / "own.json.gz").write_bytes(gzip.compress(recording.encode()))
    ended = runner("allocator", "--data", tmp_path / "a [folder]")
    assert (ended.returncode, "addresses reproduced" in ended.stdout) == (status, True)
