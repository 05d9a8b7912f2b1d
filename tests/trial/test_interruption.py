"""The real command, in its own process, cut short."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="sends POSIX signals")]


def stopped_at(arguments, words, number, cwd):
    """Send a signal once progress shows these words. Returns the output, and whatever is left of the search."""
    scratch = cwd / "scratch"
    scratch.mkdir(exist_ok=True)
    env = {**os.environ, "TMPDIR": str(scratch)}
    process = psutil.Popen(
        arguments, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    progress = ""
    while words not in progress:
        line = process.stderr.readline()
        assert line, progress
        progress += line
    children = process.children(recursive=True)
    assert children
    process.send_signal(number)
    out, err = process.communicate(timeout=120)
    _, alive = psutil.wait_procs(children, timeout=20)
    left = [child for child in alive if child.status() != psutil.STATUS_ZOMBIE]
    return process.returncode, out, progress + err, left + list(scratch.glob("autofit-*"))


def test_a_killed_search_leaves_nothing_and_resumes_and_sigterm_reports_the_best_so_far(tiny_gpt2, tmp_path):
    arguments = [sys.executable, "-m", "autofit", tiny_gpt2, "--device", "cpu", "--seq-len", "28", "--json"]
    arguments += ["--method", "full", "--precision", "fp32", "--batch-size", "32"]
    status, _, progress, left = stopped_at(arguments, "Checking the export", signal.SIGKILL, tmp_path)
    assert (status, left) == (-signal.SIGKILL, [])
    assert "Trial 1" in progress

    status, out, progress, left = stopped_at(arguments, "Checking the export", signal.SIGTERM, tmp_path)
    assert (status, left) == (130, [])
    assert "earlier trial" in progress
    assert "Trial 1" not in progress
    assert "Traceback" not in progress
    result = json.loads(out)
    assert (result["stopped"], result["best"]["evidence"], result["best"]["verified"]) == (
        "interrupted",
        "measured",
        False,
    )
    assert (tmp_path / "autofit-out/tiny-gpt2/train.py").exists()
