"""A command's run may be reused only while all that it read is known, and unchanged."""

import http.server
import pickle
import socket
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
from command_trials import opened

SCRIPT = """
import glob, importlib.metadata, os, helper
importlib.metadata.entry_points(group="none")
open("data.txt").read(), glob.glob("images/*"), os.path.exists("overrides.yaml")
try:
    import plugin
except ImportError:
    pass
with open("written.txt", "w") as file:
    file.write("by the trial")
open("written.txt").read()
"""


def run_of(*words):
    with opened(*words) as (runner, trial):
        return pickle.loads(pickle.dumps(runner.trial(trial)))


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    for name in ("helper.py", "data.txt", "named.bin", "unread.txt", "images/1.png"):
        Path(name).touch()
    Path("train.py").write_text(SCRIPT)


@pytest.mark.parametrize(
    "name", ["train.py", "helper.py", "data.txt", "named.bin", "images/2.png", "overrides.yaml", "plugin.py"]
)
def test_what_it_read_imported_listed_or_missed_counts(name):
    run = run_of(sys.executable, "train.py", "--weights=named.bin")
    for unrelated in ("unread.txt", "written.txt", "new.log"):
        Path(unrelated).write_text("changed")
    assert run.is_current()
    Path(name).write_text("# changed")
    assert not run.is_current()


def test_an_export_in_a_folder_that_it_lists_does_not_count():
    run = run_of(sys.executable, "-c", "import os; os.listdir()")
    for folder in map(Path, ("autofit-out/train", "chosen")):
        folder.mkdir(parents=True)
        (folder / ".autofit.json").touch()
        (folder / "result.json").touch()
    assert run.is_current()
    Path("autofit-out/more.csv").touch()
    assert not run.is_current()


def test_a_run_whose_inputs_cannot_be_seen_is_never_current():
    Path("h5py.py").touch()
    with socket.create_server(("127.0.0.1", 0)) as server:
        for script in (
            f"import socket; socket.create_connection({server.getsockname()})",
            "import subprocess; subprocess.run(['cat', 'data.txt'])",
            "import h5py",
        ):
            assert not run_of(sys.executable, "-c", script).is_current(), script
    assert not run_of("sh", "-c", f"exec {sys.executable} train.py").is_current()


def test_a_run_that_asked_the_hub_holds_for_the_day(monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        start = "import huggingface_hub as hub, contextlib\nwith contextlib.suppress(Exception): "
        asked = run_of(sys.executable, "-c", start + "hub.model_info('org/model')")
        streamed = run_of(sys.executable, "-c", start + "hub.HfFileSystem().open('org/model/rows.csv')")
        server.shutdown()
    assert asked.is_current() and not streamed.is_current()
    monkeypatch.setattr("autofit.trial.inputs.date", mock.Mock(today=lambda: "tomorrow"))
    assert not asked.is_current()
