import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import autofit
from autofit.errors import BadInput
from autofit.export.folder import read_export
from autofit.export.writing import write_files
from autofit.registry import registry

NAMES = ("result.json", "train.py", "ds_config.json")


def visible(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.name != ".autofit.json"}


def test_a_new_export_replaces_ours_and_leaves_theirs(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    write_files(tmp_path, {"result.json": "1", "ds_config.json": "old"}, NAMES)
    write_files(tmp_path, {"result.json": "2"}, NAMES)
    assert visible(tmp_path) == {"notes.txt": "mine", "result.json": "2"}


def test_a_file_of_theirs_with_one_of_our_names_is_never_overwritten(tmp_path):
    (tmp_path / "train.py").write_text("mine")
    with pytest.raises(BadInput, match=r"already holds train\.py"):
        write_files(tmp_path, {"result.json": "1", "train.py": "ours"}, NAMES)
    assert visible(tmp_path) == {"train.py": "mine"}


def test_an_edited_file_is_set_aside(tmp_path):
    write_files(tmp_path, {"train.py": "ours"}, NAMES)
    (tmp_path / "train.py").write_text("edited")
    (note,) = write_files(tmp_path, {"train.py": "new"}, NAMES)
    assert visible(tmp_path) == {"train.py": "new", "train.py.edited-1": "edited"}
    assert "train.py.edited-1" in note


def test_exports_at_the_same_time_do_not_mix(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(lambda number: write_files(tmp_path, dict.fromkeys(NAMES, str(number)), NAMES), range(8))
        )
    assert (set(visible(tmp_path)), len(set(visible(tmp_path).values()))) == (set(NAMES), 1)


@pytest.fixture
def stored(tmp_path):
    """An export in the first format. It must open in every later release: never change those files."""
    return Path(shutil.copytree(Path(__file__).parent / "schema-1", tmp_path / "stored"))


def edit(path, change):
    values = json.loads(path.read_text())
    change(values)
    path.write_text("\ufeff" + json.dumps(values), "utf-8")


def test_edits_to_the_config_files_count(stored):
    edit(stored / "training_args.json", lambda values: values.update(learning_rate=0.5))
    edit(stored / "ds_config.json", lambda values: values["zero_optimization"].update(reduce_bucket_size=7))
    edit(stored / "peft_config.json", lambda values: values.update(r=2))
    setup = read_export(stored).setup
    assert (setup.training["learning_rate"], setup.zero["reduce_bucket_size"], setup.peft["r"]) == (0.5, 7, 2)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda values: values.update(schema=2), "upgrade"),
        (lambda values: values.pop("budget"), "damaged at budget"),
    ],
)
def test_a_newer_or_damaged_result_is_refused(stored, change, words):
    edit(stored / "result.json", change)
    with pytest.raises(BadInput, match=words):
        autofit.load(stored)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("result.json", lambda values: values["setup"]["env"].update(PYTHONPATH="."), "PYTHONPATH"),
        ("result.json", lambda values: values["setup"]["env"].update(NCCL_NET_PLUGIN="a"), "NCCL_NET_PLUGIN"),
        ("result.json", lambda values: values["setup"]["model"].update(weights_only=False), "weights_only"),
        ("result.json", lambda values: values["setup"]["model"].update(attn_implementation="a/b"), "a/b"),
        ("result.json", lambda values: values["setup"]["hooks"].update(other="on"), "hook 'other'"),
        (
            "result.json",
            lambda values: values["workload"]["overrides"].update(auto_map={"a": "b"}),
            "auto_map",
        ),
        ("peft_config.json", lambda values: values.update(megatron_config={"a": 1}), "megatron_config"),
        (
            "peft_config.json",
            lambda values: values.update(a={"trust_remote_code": True}),
            "trust_remote_code",
        ),
    ],
)
@pytest.mark.parametrize("opens", [autofit.load, autofit.verify])
def test_an_export_that_could_load_code_is_refused(stored, name, change, words, opens):
    edit(stored / name, change)
    with pytest.raises(BadInput, match=f"{words}.*could run code"):
        opens(stored)


def test_an_export_cannot_trust_remote_code_itself(stored):
    edit(stored / "result.json", lambda values: values["workload"].update(trust_remote_code=True))
    assert not read_export(stored).workload.trust_remote_code


def test_what_an_installed_strategy_sets_is_allowed(stored, monkeypatch):
    monkeypatch.setattr(
        registry().strategies["lora"], "apply", lambda *args: args[2].merge(env={"MINE": "1"})
    )
    edit(stored / "result.json", lambda values: values["setup"]["env"].update(MINE="1"))
    assert read_export(stored).setup.env["MINE"] == "1"


def test_a_search_that_finds_nothing_keeps_the_export(stored, tmp_path):
    folder = autofit.load(stored).export(tmp_path / "out")
    before = visible(folder)
    with pytest.warns(UserWarning, match="earlier export .* is kept"):
        autofit.Result(read_export(stored).replace(best=None, setup=None)).export(folder)
    assert visible(folder) == before
