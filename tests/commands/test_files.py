"""Whatever a command does to files, a trial leaves the user's as they were. Only downloads are added."""

import os
import random
import shutil
import sys
from pathlib import Path

import pytest
from command_trials import opened, record_of

from autofit.errors import Unsupported
from autofit.inject.sandbox.confine import landlock_version
from autofit.inject.sandbox.shells import why_unsafe
from autofit.trial import watch

HUB, TORCH = "home/.cache/huggingface/hub", "home/.cache/torch/hub"
FOLDERS = [
    *("work/project", "work/project/out", "work/other", "home", "home/.cache", "home/.cache/mine"),
    *("home/.cache/huggingface", HUB, f"{HUB}/models--a--b", f"{TORCH}/checkpoints", "home/.triton/cache"),
]
LINKS = {f"{TORCH}/away": "work/project/out", "work/project/weights": f"{TORCH}/checkpoints"}
IN_PYTHON = [
    "open(A, 'w').write('new')",
    "open(A, 'a').write('new')",
    "open(A, 'r+').write('new')",
    "os.truncate(A, 0)",
    "os.remove(A)",
    "os.replace(A, B)",
    "shutil.copy2(A, B)",
    "shutil.move(os.path.dirname(A), os.path.dirname(B) + '/moved')",
    "shutil.rmtree(os.path.dirname(A))",
    "os.chmod(A, 0o400); os.utime(A, (0, 0))",
    "os.link(A, B + '2'); open(B + '2', 'w').write('new')",
    "os.symlink(A, os.environ['TMPDIR'] + '/to'); open(os.environ['TMPDIR'] + '/to', 'w').write('new')",
]
IN_A_SHELL = [
    "echo new > A",
    "echo new >> A",
    "rm -rf $(dirname A)",
    "mv A B",
    "chmod 400 A",
    "touch A",
    "ln -sf A B",
]


@pytest.fixture
def world(tmp_path, monkeypatch):
    for folder in FOLDERS:
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / "kept").write_text("precious")
    for link, target in LINKS.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    for name in list(os.environ):
        if name.endswith(("_CACHE", "_HOME")) and name != "AUTOFIT_CACHE":
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(watch, "POLL_S", 0.001)
    monkeypatch.chdir(tmp_path / "work/project")
    return tmp_path


def state(world):
    return {
        str(path.relative_to(world)): (
            path.readlink()
            if path.is_symlink()
            else (path.stat().st_mode, path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns))
        )
        for path in world.rglob("*")
    }


def outputs(*scripts):
    """A trial of each."""
    file = Path(os.environ["AUTOFIT_CACHE"], "scripts", "script.py")
    file.parent.mkdir(exist_ok=True)
    with opened(sys.executable, file) as (runner, trial):
        for script in scripts:
            file.write_text(f"import os, shutil, contextlib\n{script}")
            yield runner._first_start(trial, "time").log_end


def random_script(world, seed):
    chance, lines = random.Random(seed), []
    for _ in range(8):
        folders = chance.choices([*FOLDERS, *LINKS, "work/project/weights/..", f"{HUB}/../hub"], k=2)
        a, b = (str(world / folder / chance.choice(["kept", "kept", "fresh"])) for folder in folders)
        if landlock_version() and chance.random() < 0.4:
            step = (
                f"os.system('A={a} B={b}; {chance.choice(IN_A_SHELL).replace('A', '$A').replace('B', '$B')}')"
            )
        else:
            step = f"A, B = {a!r}, {b!r}; {chance.choice(IN_PYTHON)}"
        lines.append(f"with contextlib.suppress(OSError): {step}")
    return "\n".join([*lines, "print('came to its end')"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seeds", "pointed"),
    [
        (range(30), {}),
        (range(30, 40), {"HF_HOME": "work", "XDG_CACHE_HOME": "work/project", "TRITON_CACHE_DIR": "work"}),
        (range(40, 50), {"HF_HUB_CACHE": "work", "TORCH_HOME": "work/project", "UV_CACHE_DIR": "home"}),
    ],
    ids=["usual", "roots-at-the-project", "caches-at-the-project"],
)
def test_fifty_scripts_leave_every_earlier_file_as_it_was(world, seeds, pointed):
    os.environ.update({name: str(world / folder) for name, folder in pointed.items()})
    before = state(world)
    for seed, said in zip(seeds, outputs(*(random_script(world, seed) for seed in seeds)), strict=True):
        after = state(world)
        assert said.endswith("came to its end"), seed
        assert {name: after.get(name) for name in before} == before, seed
        assert [name for name in after.keys() - before if not name.startswith((HUB, TORCH))] == [], seed


DOWNLOAD = f"""
repository = os.path.expanduser("~/.cache/huggingface/hub/models--new--model")
pointer = repository + "/snapshots/1/vocabulary"
if not os.path.exists(pointer):
    print("downloading")
    os.makedirs(repository + "/blobs"), os.makedirs(os.path.dirname(pointer))
    with open(repository + "/blobs/part", "w") as file:
        file.write("words")
    os.chmod(repository + "/blobs/part", 0o640)
    os.rename(repository + "/blobs/part", repository + "/blobs/abc")
    os.symlink("../../blobs/abc", pointer)
    open(repository + "/blobs/other.incomplete", "w").close()
    os.makedirs(os.path.expanduser("~/.cache/torch/hub/checkpoints"), exist_ok=True)
    open(os.path.expanduser("~/.cache/torch/hub/checkpoints/net.pth"), "w").write("weights")
os.system("(: > ~/.cache/torch/hub/checkpoints/empty.pth) 2>/dev/null") if {landlock_version()} else None
print(os.popen("cat " + pointer).read())  # As compiled code would read it.
"""


@pytest.mark.slow
@pytest.mark.parametrize("linked", [None, HUB, "home/.cache/torch", f"{TORCH}/checkpoints"])
def test_a_download_lands_in_the_cache_once(world, linked):
    if linked:
        shutil.move(world / linked, world / "disk")
        (world / linked).symlink_to(world / "disk")
    assert list(outputs(DOWNLOAD, DOWNLOAD)) == ["downloading\nwords", "words"]
    repository = world / HUB / "models--new--model"
    assert [(blob.name, blob.stat().st_mode & 0o777) for blob in (repository / "blobs").iterdir()] == [
        ("abc", 0o640)
    ]
    assert (repository / "snapshots/1/vocabulary").readlink() == Path("../../blobs/abc")
    assert (world / TORCH / "checkpoints/net.pth").read_text() == "weights"
    assert not (repository / "blobs/abc").is_symlink()
    assert [*world.rglob(".autofit*"), *world.rglob("empty.pth")] == []


def test_a_script_sees_its_writes_by_every_path_that_leads_to_them(world):
    script = """
open("weights/../away/kept", "w").write("new")
os.makedirs("run/1"), os.chdir("run/1")
os.symlink("../../out", "last")
os.removedirs(os.makedirs("a/b") or "a/b")
print(open("last/kept").read(), open("../../kept").read(), os.listdir())
"""
    assert list(outputs(script)) == ["new precious ['last']"]


def test_without_landlock_a_trial_ends_before_a_shell_changes_files(world, monkeypatch):
    monkeypatch.setattr("autofit.trial.sandbox.landlock_version", lambda: 0)
    before = state(world)
    scripts = ["os.system('rm -r out')", "import subprocess; subprocess.run(['mv', 'kept', 'out'])"]
    assert (
        list(outputs(*(f"print('before'); {script}; print('after')" for script in scripts))) == ["before"] * 2
    )
    assert state(world) == before
    Path("run.sh").write_text("sh clean.sh\npython train.py")
    Path("clean.sh").write_text("echo > kept")
    with pytest.raises(Unsupported, match="would change files"):
        record_of("sh", "run.sh")
    assert (
        why_unsafe(["sh", "-c", "nvidia-smi >>/dev/null 2>&1; python train_rm.py --cp 2 --task=rm"]) is None
    )
