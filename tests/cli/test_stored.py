"""`show` and `export --row`: a stored result, with no second search."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import autofit
from autofit.export.folder import read_export
from autofit.result import Row
from autofit.setup import Setup

EXPORTS = Path(__file__).parent.parent / "export"
SEARCH = ("--gpu", "t4", "--seq-len", 16, "--precision", "fp32", "--method", "full,lora")


def stored(folder):
    return json.loads(Path(folder, "result.json").read_text())


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


@pytest.fixture
def no_search(monkeypatch):
    return lambda: monkeypatch.setattr("autofit.api.calls.opened", None)


@pytest.fixture
def with_rows(tmp_path):
    """A command's export whose second row only had a trial, and whose third ran out of memory."""
    result = read_export(EXPORTS / "releases/second-command")
    best = result.best.replace(verified=True, whole_run=True)
    other = best.replace(recipe=best.recipe | {"batch_size": 2}, verified=False, whole_run=False)
    miss = other.replace(outcome="host_oom", reason="needs 9 GB of RAM")
    rows = [result.rows[0], Row(setup=Setup(training={"per_device_train_batch_size": 2}))]
    winners = {
        "by_hand": ["the winner's reason"],
        "notes": ["The winner's note."],
        "why": ["The winner's size."],
    }
    result = result.replace(best=best, candidates=[best, other, miss], rows=rows, **winners)
    return autofit.Result(result).export(tmp_path / "out")


@pytest.mark.parametrize("path", sorted(EXPORTS.rglob("result.json")), ids=lambda path: path.parent.name)
def test_every_release_is_shown(command, path):
    label = " ".join(stored(path.parent)["best"]["label"].split())
    for flags in ([], ["--verbose"]):
        ended = command("show", path.parent, *flags)
        assert (ended.status, ended.err) == (0, "")
        assert label in ended.words
    assert (
        json.loads(command("show", path.parent, "--json").out)["setup"]["training"]
        == stored(path.parent)["setup"]["training"]
    )


@pytest.mark.slow
def test_a_search_is_shown_again_and_its_rows_are_exported(command, tiny_gpt2, no_search):
    searched = command(tiny_gpt2, *SEARCH, "--out", "out")
    first, before = stored("out"), files("out")
    no_search()
    assert command("show", "out").out == searched.out
    assert json.loads(command("show", "out", "--json").out) == first
    methods = [one["recipe"]["method"] for one in first["candidates"]]
    number = next(number for number, method in enumerate(methods, 1) if method != methods[0])

    ended = command("export", "out", "--row", number)
    row = stored("out")
    assert ended.out.startswith(f"Row {number}: ")
    assert "(predicted, unverified)" in ended.words
    assert "autofit verify out" in ended.out
    assert (row["best"], row["candidates"]) == (first["candidates"][number - 1], first["candidates"])
    assert (row["effects"], row["timeline"]) == ([], [])
    assert ("peft_config.json" in files("out")) == (methods[number - 1] == "lora")
    assert f"Row {number}: " in Path("out/report.html").read_text()
    assert files("out/earlier-1") == before
    assert command("show", "out").out == ended.out

    back = files(autofit.load("out").export("back", row=1))
    assert {name for name in before if before[name] != back[name]} == {
        ".autofit.json",
        "result.json",
        "report.html",
    }


@pytest.mark.slow
def test_a_row_gets_the_users_own_config_with_its_settings(command, tiny_gpt2, no_search):
    Path("ds.json").write_text('{"zero_optimization": {"stage": 1}}')
    Path("args.yaml").write_text(
        "# Mine.\nuse_peft: false\ndataset_name: mine\nper_device_train_batch_size: 4\ndeepspeed: ds.json\nhub_token: hf_mine\n"
    )
    Path("args.yaml").chmod(0o600)
    pins = ["--optimizer", "adamw", "--zero", "2", "--method", "full,lora"]
    command(tiny_gpt2, "--gpu", "3090", "--seq-len", 16, "--config", "args.yaml", *pins, "--out", "out")
    no_search()
    Path("args.yaml").unlink()
    assert b"hf_mine" not in b"".join(files("out").values())
    for number, candidate in enumerate(stored("out")["candidates"], 1):
        ended = command("export", "out", "--row", number, "--out", f"row {number}")
        copy = Path(f"row {number}/args.yaml")
        values = yaml.safe_load(copy.read_text())
        assert f"args.yaml: {candidate['label']}" in ended.words
        assert values["per_device_train_batch_size"] == candidate["recipe"]["batch_size"]
        assert values["use_peft"] == (candidate["recipe"]["method"] == "lora")
        assert values["deepspeed"] == str(copy.with_name("ds.json").absolute())
        assert copy.read_text().startswith("# Mine.\n")
        assert copy.stat().st_mode & 0o777 == 0o600
    assert number > 1


@pytest.mark.slow
def test_a_sweep_and_a_search_where_nothing_fitted_are_shown(command, tiny_gpt2):
    swept = command("sweep", tiny_gpt2, "--gpu", "t4", "--vary", "seq-len=8,16", "--out", "out")
    assert swept.status == 0, swept.err
    assert command("show", "out").out == swept.out
    assert "is a sweep" in command("export", "out", "--row", 1).err
    result = read_export(EXPORTS / "releases/first")
    nothing = result.replace(best=None, setup=None, candidates=[], rows=[], advice=["It is 1 GB short."])
    autofit.Result(nothing).export("out")
    ended = command("show", "out")
    assert (ended.status, ended.out.splitlines()[:2]) == (1, ["Nothing fits.", "It is 1 GB short."])
    assert "autofit show out/sweep.json" in ended.err
    assert command("show", "out/sweep.json").out == swept.out
    assert command("export", "out", "--row", 1).status == 1


def test_a_commands_row_is_not_verified_and_keeps_nothing_of_the_winners(command, with_rows):
    ended = command("export", "out", "--row", 2, "--verbose")
    assert "(measured, unverified)" in ended.words
    assert "autofit verify out -- python finetune.py" in ended.out
    assert read_export(with_rows).setup.training == {"per_device_train_batch_size": 2}
    for text in (ended.words, (with_rows / "report.html").read_text()):
        assert not any(f"s {what}" in text for what in ("reason", "note.", "size."))


@pytest.mark.parametrize(
    ("row", "status", "words"),
    [(3, 1, "does not fit: needs 9 GB"), *((row, 2, "choose one from 1 to 2") for row in (0, 4, -1, "two"))],
)
def test_a_row_that_cannot_be_exported_changes_nothing(command, with_rows, row, status, words):
    before = files(with_rows)
    ended = command("export", "out", "--row", row)
    assert (ended.status, files(with_rows)) == (status, before)
    assert words in ended.err


def test_a_rows_setup_is_checked_as_the_winners_is(command, with_rows):
    document = stored(with_rows)
    document["rows"][1]["setup"]["env"] = {"LD_PRELOAD": "theirs.so"}
    (with_rows / "result.json").write_text(json.dumps(document))
    assert "row 2 sets the environment variable 'LD_PRELOAD'" in command("export", "out", "--row", 2).err


def test_an_earlier_release_has_only_its_winners_settings(command):
    folder = Path(shutil.copytree(EXPORTS / "releases/first", "old"))
    document = stored(folder)
    document["candidates"].append(document["best"])
    (folder / "result.json").write_text(json.dumps(document))
    assert "run the same search again" in command("export", "old", "--row", 2).err
    assert command("export", "old", "--row", 1, "--out", "new").status == 0
    assert read_export(Path("new")).setup == read_export(folder).setup


def test_show_says_what_was_edited(command, with_rows):
    (with_rows / "training_args.json").write_text("no longer JSON")
    assert "before your edits to training_args.json" in command("show", "out").err


def test_a_failed_export_adds_its_error_to_the_one_document(command, with_rows, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("autofit.export.writing._stage", full)
    document = json.loads(command("export", "out", "--row", 2, "--json").out)
    assert (document["row"], document["exit_status"]) == (2, 3)
    assert "No space left" in document["error"]


def test_a_reader_that_leaves_early_changes_no_exit_status(repository):
    reader, writer = os.pipe()
    os.close(reader)
    words = [sys.executable, "-m", "autofit", "show", repository / "tests/export/schema-1"]
    ended = subprocess.run(words, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (ended.returncode, ended.stderr) == (0, b"")
