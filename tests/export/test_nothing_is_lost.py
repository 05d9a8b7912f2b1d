"""Neither the export that a folder holds nor the result of a search is lost, however the search or its export ends."""

import errno
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

import autofit
from autofit.export.folder import read_export
from autofit.export.writing import write_files
from autofit.result import FittedConfig

RELEASES = Path(__file__).parent / "releases"


@pytest.fixture(autouse=True)
def quick_report(monkeypatch):
    monkeypatch.setattr("autofit.report.page.report_page", lambda result: result.best.label)


@pytest.fixture
def out(tmp_path):
    """A verified LoRA export, with an edit and a file of the user's."""
    folder = Path(shutil.copytree(RELEASES / "second", tmp_path / "out"))
    (folder / "notes.txt").write_text("mine")
    (folder / "train.py").write_text("# edited")
    return folder


@pytest.fixture
def full():
    """A search whose winner is full fine-tuning."""
    return read_export(RELEASES / "first")


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def searching(monkeypatch, result, meanwhile=lambda: None):
    monkeypatch.setattr("autofit.api.calls.find", lambda *_: meanwhile() or result)


@pytest.mark.slow
@pytest.mark.parametrize(("stopped", "status"), [("interrupted", 130), ("timeout", 0)])
def test_an_unfinished_search_goes_beside_the_export(command, monkeypatch, out, full, stopped, status):
    before = files(out)
    searching(monkeypatch, full.replace(stopped=stopped, best=full.best.replace(verified=False)))
    ended = command("gpt2", "--out", out)
    assert (ended.status, files(out)) == (status, before)
    assert autofit.load(out / "later-1").best.recipe["method"] == "full"
    assert f"python {out}/later-1/train.py" in ended.out


@pytest.mark.slow
def test_of_two_searches_at_once_the_later_goes_beside_the_first(monkeypatch, tmp_path, full):
    def other():
        autofit.load(RELEASES / "second").export(tmp_path)

    searching(monkeypatch, full, other)
    with pytest.warns(UserWarning, match="Another search finished first"):
        autofit.find("gpt2", out=tmp_path)
    methods = [autofit.load(folder).best.recipe["method"] for folder in (tmp_path, tmp_path / "later-1")]
    assert methods == ["lora", "full"]


def test_an_export_that_is_replaced_is_kept_whole(command, monkeypatch, out, full):
    before = files(out)
    searching(monkeypatch, full)
    for _ in range(2):  # The same result again is nothing to keep.
        assert command("gpt2", "--out", out).status == 0
    assert autofit.load(out).best.recipe["method"] == "full"
    assert [path.name for path in out.iterdir() if path.is_dir()] == ["earlier-1"]
    assert {**files(out / "earlier-1"), "notes.txt": files(out)["notes.txt"]} == before
    assert "peft_config.json" not in files(out)


def export_and_signal(result, folder, nth, number):
    """In a child that signals itself before its nth change to a name in the folder. Returns whether it came to that."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] != 0
    changes = iter(range(1, 1000))

    def hook(event, arguments):
        is_change = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir")
        if is_change and str(arguments[0]).startswith(str(folder)) and next(changes) == nth:
            os.kill(os.getpid(), number)

    status = 1
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(
            signal.SIGINT, signal.default_int_handler
        )  # A job in the background starts with it ignored.
        sys.addaudithook(hook)
        autofit.Result(result).export(folder)
        status = 0
    finally:
        os._exit(status)


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM", "SIGINT"])
def test_an_export_that_is_killed_at_any_point_leaves_the_old_or_the_new(out, full, tmp_path, name):
    from filelock import FileLock  # noqa: F401  # Once, and not in each child.

    old, new = files(out), files(autofit.Result(full).export(shutil.copytree(out, tmp_path / "new")))
    assert new["notes.txt"] == b"mine" and new["train.py.edited-1"] == b"# edited"
    seen = []
    for nth in range(1, 100):
        folder = shutil.copytree(out, tmp_path / str(nth))
        if not export_and_signal(full, folder, nth, signal.Signals[name]):
            break
        if name == "SIGKILL":
            autofit.load(folder)
        seen.append([old, new].index(files(folder)))
        autofit.Result(full).export(folder)
        assert files(folder) == new and not list(folder.glob(".autofit-*"))
    assert set(seen) == {0, 1}


def test_files_that_came_as_pending_with_a_download_are_not_moved_in(out):
    (out / ".autofit-pending-0").mkdir()
    (out / ".autofit-pending-0" / "train.py").write_text("# unread")
    with pytest.raises(autofit.BadInput, match="copied while"):
        autofit.load(out)
    assert (out / "train.py").read_text() == "# edited"


@pytest.fixture
def full_disk(monkeypatch, out, full):
    def write(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    searching(monkeypatch, full, lambda: monkeypatch.setattr(Path, "write_bytes", write))
    before = files(out)
    yield
    assert files(out) == before and len(list(out.iterdir())) == len(before)


@pytest.mark.slow
@pytest.mark.usefixtures("full_disk")
def test_the_result_is_printed_when_the_disk_fills(command, out):
    ended = command("gpt2", "--out", out, "--json")
    assert json.loads(ended.out)["best"]["recipe"]["method"] == "full"
    assert ended.status == 3 and "No space left" in ended.err


@pytest.mark.usefixtures("full_disk")
def test_the_result_is_returned_when_the_disk_fills(out):
    with pytest.warns(UserWarning, match="No space left"):
        assert autofit.find("gpt2", out=out).best.recipe["method"] == "full"


def test_a_cache_that_cannot_lock_does_not_cost_the_export(tmp_path, monkeypatch):
    def no_locks(*_, **__):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr("filelock.BaseFileLock.acquire", no_locks)
    write_files(tmp_path, {"result.json": "1"}, ("result.json",))
    assert (tmp_path / "result.json").read_text() == "1"


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such permissions")
def test_the_copy_of_a_private_file_is_private(full, tmp_path):
    config = FittedConfig(framework="", texts=lambda _: {"mine.yaml": "a: 1"}, modes={"mine.yaml": 0o600})
    autofit.Result(full.replace(configs=[config])).export(tmp_path)
    assert (tmp_path / "mine.yaml").stat().st_mode & 0o777 == 0o600
