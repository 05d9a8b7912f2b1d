"""A trial of a command leaves nothing behind, and says why when the command does not train."""

import ast
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from command_trials import record_of

from autofit.inject.sandbox.confine import landlock_version
from autofit.inject.sandbox.mounted import can_mount
from autofit.trial import log as logs
from autofit.trial import watch


def output_of(*words):
    return record_of(*words).log_end


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def project(tmp_path, monkeypatch):
    for copy in ("tried", "real"):
        (tmp_path / copy / "out/checkpoint-5").mkdir(parents=True)
        (tmp_path / copy / "out/checkpoint-5/weights").write_text("precious")
        (tmp_path / copy / "log.txt").write_text("old\n")
        (tmp_path / copy / "notes.txt").write_text("mine")
    monkeypatch.chdir(tmp_path / "tried")
    return tmp_path


FILE_WORK = """
import glob, os, shutil, sqlite3, tempfile
from pathlib import Path
shutil.copytree("out", "backup")
os.rename("out/checkpoint-5", "out/moved")
seen = [sorted(os.listdir("out")), Path("out/moved/weights").read_text()]
shutil.rmtree("out")
seen.append(os.path.exists("out"))
os.makedirs("out/run")
with tempfile.NamedTemporaryFile("w", dir="out/run", delete=False) as file:
    file.write("new")
os.replace(file.name, "out/run/model")
os.symlink("model", "out/run/latest")
with open("log.txt", "a") as log:
    log.write("more")
Path("notes.txt").unlink()
sqlite3.connect("runs.db").execute("create table loss (value)")
seen += [Path(name).read_text() for name in ("log.txt", "out/run/latest", "backup/checkpoint-5/weights")]
for name, mode in (("notes.txt", "r"), ("log.txt", "x")):
    try:
        open(name, mode)
    except OSError as error:
        seen.append(type(error).__name__)
print(seen)
print(sorted(glob.glob("**", recursive=True)))
"""


def test_a_script_sees_its_own_writes_and_the_user_does_not(project):
    before = contents(project / "tried")
    real = subprocess.run(
        [sys.executable, "-c", FILE_WORK], cwd=project / "real", capture_output=True, text=True, check=True
    )
    assert output_of(sys.executable, "-c", FILE_WORK) == real.stdout.strip()
    assert contents(project / "tried") == before != contents(project / "real")


@pytest.mark.skipif(not landlock_version(), reason="the kernel has no Landlock")
@pytest.mark.parametrize("may_mount", [True, False])
def test_a_shell_cannot_empty_the_output_folder(project, monkeypatch, may_mount):
    if not may_mount:
        monkeypatch.setattr("autofit.trial.sandbox.can_mount", lambda *_: False)
    elif not can_mount(Path.cwd(), project / "mounts", ()):
        pytest.skip("this system gives no mount namespace")
    before = contents(project / "tried")
    printed = output_of("sh", "-c", "rm -r out; mkdir -p a/b && echo new > a/b/log.txt && cat a/b/log.txt")
    assert printed == "new" if may_mount else "Permission denied" in printed
    assert contents(project / "tried") == before


@pytest.mark.slow
def test_nothing_goes_to_the_hub_or_to_a_tracker(project):
    Path("wandb.py").write_text("def init(mode=None): print('wandb', mode)")
    script = """
import wandb, huggingface_hub as hub
wandb.init(mode="online")
repository = hub.create_repo("me/model").repo_id
hub.HfApi().upload_folder(repo_id=repository, folder_path="out")
print("went on")
"""
    # The tests run offline, so a real call would raise.
    assert output_of(sys.executable, "-c", script).splitlines() == ["wandb disabled", "went on"]


@pytest.mark.slow
def test_ray_is_not_started(command):
    Path("ray.py").write_text("def init(): raise SystemExit('a cluster')")
    ended = command("estimate", "--device", "cpu", "--", sys.executable, "-c", "import ray; ray.init()")
    assert ended.status == 2 and "it starts Ray" in ended.out + ended.err


def test_a_callback_that_logs_to_wandb_finds_a_run(monkeypatch, tmp_path):
    from autofit.inject.observe import trainers

    (tmp_path / "wandb.py").write_text("run = None\ndef init():\n    global run\n    run = 'started'")
    monkeypatch.syspath_prepend(tmp_path)
    arguments = SimpleNamespace(report_to=["wandb"])
    with mock.patch.dict(sys.modules):
        trainers._leave_no_trace(arguments, SimpleNamespace(output=tmp_path))
        assert (sys.modules["wandb"].run, arguments.report_to) == ("started", [])


@pytest.mark.parametrize(
    ("script", "status", "said"),
    [
        ("print('reading data'); open('missing.csv')", 3, ["failed in load", "reading data", "missing.csv"]),
        ("input('Overwrite? [y/n]')", 2, ["asks for input", "Overwrite?"]),
        ("print('usage: train.py DATA')", 2, ["no optimizer step", "usage: train.py DATA"]),
        ("import time; print('waiting for rank 1'); time.sleep(99)", 3, ["it hangs", "waiting for rank 1"]),
    ],
    ids=["fails", "asks", "never-steps", "hangs"],
)
def test_a_command_that_does_not_train_is_explained(script, status, said, command, monkeypatch):
    monkeypatch.setattr(watch, "IDLE_S", 3.0)
    ended = command("estimate", "--device", "cpu", "--", sys.executable, "-c", script)
    assert ended.status == status
    assert [words for words in said if words not in ended.err] == []


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--", "pyhton", "train.py"], "pyhton is not a program"),
        (["--"], "no command follows"),
        (["gpt2", "--", "python", "train.py"], "not both"),
        (["--seq-len", "64", "--", "python", "train.py"], "--seq-len is for a model given by name"),
    ],
)
def test_bad_arguments(arguments, said, command):
    ended = command("estimate", *arguments)
    assert (ended.status, said in ended.err) == (2, True)


def test_the_end_of_a_log_is_the_ranks_error_and_not_the_launchers():
    log = (
        "\r 10%\r 20%\n[rank1]: KeyError: 'label'\nW0101 12:00:00 api.py Sending process 7 closing signal\n"
        "Traceback (most recent call last):\n"
        + "  File 'run.py'\n" * 20
        + "torch.errors.ChildFailedError: \n====\n"
    )
    assert logs.end_of(log).splitlines() == [" 20%", "[rank1]: KeyError: 'label'"]


def test_what_is_injected_needs_only_python_3_10_and_torch(repository):
    start = [*(repository / "autofit/inject").rglob("*.py"), repository / "autofit/hooks/variables.py"]
    # These two serve a caller in Python, whose environment has autofit.
    waiting, seen = [path for path in start if path.name not in ("function.py", "built.py")], set()
    while waiting:
        seen.add(path := waiting.pop())
        for node in ast.parse(path.read_text(), feature_version=(3, 10)).body:
            module = getattr(node, "module", None) or ""
            names = (
                [f"{module}.{alias.name}".lstrip(".") for alias in node.names]
                if isinstance(node, ast.Import | ast.ImportFrom)
                else []
            )
            for name in names:
                assert name.split(".")[0] in {
                    *sys.stdlib_module_names,
                    "autofit",
                    "torch",
                    "transformers",
                    "accelerate",
                }, (
                    path,
                    name,
                )
                files = {repository / f"{part.replace('.', os.sep)}.py" for part in (name, module)}
                waiting += filter(Path.exists, files - seen)
    assert repository / "autofit/trace/kernels.py" in seen
