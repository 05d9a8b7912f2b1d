"""A cached model needs no network. The Hub is a mock that takes the place of its client's transport."""

import hashlib
import json
import runpy
import shutil
import sys
from pathlib import Path

import huggingface_hub
import pytest
import tiny_models

import autofit
from autofit import hub, source
from autofit.errors import BadInput
from autofit.export.folder import EXPORT_FILES, recipe_files
from autofit.export.writing import write_files
from autofit.hardware.budget import Budget
from autofit.models.processor import load_processor
from autofit.result import Candidate, SearchResult
from autofit.setup import Setup, Workload

MODEL, COMMIT = "example/tiny-gpt2", "2" * 40


class MockHub:
    def __init__(self, folder, http):
        self.folder, self.http, self.requests, self.is_silent = folder, http, [], False

    def answer(self, request):
        self.requests.append(request.url.path)
        if self.is_silent:
            if request.extensions["timeout"]["read"] is None:
                pytest.fail(f"{request.url.path} would wait for ever")
            raise self.http.ReadTimeout("timed out")
        headers, file = {"X-Repo-Commit": COMMIT}, self.folder / Path(request.url.path).name
        if MODEL not in request.url.path:
            return self.http.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        if request.url.path.startswith("/api/"):
            siblings = [{"rfilename": path.name} for path in self.folder.iterdir()]
            return self.http.Response(200, json={"id": MODEL, "sha": COMMIT, "siblings": siblings})
        if not file.exists():
            return self.http.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        headers["ETag"] = hashlib.sha1(file.read_bytes()).hexdigest()
        return self.http.Response(200, headers=headers, content=file.read_bytes())

    def fill_cache(self, *left_out):
        """As another program would, with no record of what the commit lacks."""
        snapshot = hub.cached_folder(MODEL, COMMIT)
        shutil.copytree(self.folder, snapshot, ignore=shutil.ignore_patterns(*left_out))
        (snapshot.parents[1] / "refs").mkdir()
        (snapshot.parents[1] / "refs/main").write_text(COMMIT)
        return snapshot


@pytest.fixture
def mock_hub(tiny_gpt2, tmp_path, monkeypatch):
    http = sys.modules[type(huggingface_hub.get_session()).__module__.partition(".")[0]]
    mock = MockHub(tiny_gpt2, http)
    client = http.Client(transport=http.MockTransport(mock.answer), timeout=None)
    monkeypatch.setattr("huggingface_hub.utils._http._GLOBAL_CLIENT", client)
    for name, value in {
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_ASSETS_CACHE": str(tmp_path / "assets"),
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setattr(hub, "_SHORT_WAIT_S", 1e-9)
    monkeypatch.chdir(tmp_path)
    return mock


def test_what_the_cache_lacks_is_downloaded_and_then_the_hub_is_left_alone(mock_hub):
    snapshot = mock_hub.fill_cache("tokenizer*", "*.jinja")
    assert hub.snapshot(MODEL, COMMIT, weights=True) == str(snapshot)
    assert {path.name for path in snapshot.iterdir()} == {path.name for path in mock_hub.folder.iterdir()}
    mock_hub.requests.clear()
    assert hub.snapshot(MODEL, COMMIT) == str(snapshot)
    assert source.optional_file(MODEL, "modules.json", COMMIT) is None
    source.require_weights(MODEL, source.locate(MODEL, COMMIT).revision)
    assert mock_hub.requests == []


def test_weights_with_a_shard_missing_are_left_to_from_pretrained(mock_hub):
    snapshot = mock_hub.fill_cache("model.safetensors")
    (snapshot / "model.safetensors.index.json").write_text('{"weight_map": {"a": "one", "b": "two"}}')
    (snapshot / "one").touch()
    assert hub.snapshot(MODEL, COMMIT, weights=True) == MODEL
    (snapshot / "two").touch()
    assert hub.snapshot(MODEL, COMMIT, weights=True) == str(snapshot)


def test_a_silent_hub_is_asked_once_and_the_cache_stands_in(mock_hub):
    snapshot, mock_hub.is_silent = mock_hub.fill_cache(), True
    assert source.locate(MODEL).revision == source.locate_tokenizer(MODEL)[1] == COMMIT
    source.fetch_weights(MODEL, COMMIT)
    assert source.optional_file(MODEL, "modules.json", COMMIT) is None
    assert hub.snapshot(MODEL, COMMIT, weights=True) == str(snapshot)
    assert len(mock_hub.requests) == 1
    with pytest.raises(BadInput, match="not in the local cache, and the Hub cannot be reached"):
        source.locate("example/other")


def test_a_tokenizer_of_the_hub_is_pinned_and_keeps_its_name(mock_hub, tiny_gpt2):
    name, commit = source.locate_tokenizer(MODEL)
    workload = Workload(
        model=str(tiny_gpt2), task="causal-lm", seq_len=8, tokenizer=name, tokenizer_revision=commit
    )
    assert (commit, load_processor(workload).name_or_path) == (COMMIT, MODEL)
    with pytest.raises(BadInput, match="--tokenizer example/typo is no folder here"):
        source.locate_tokenizer("example/typo")


@pytest.mark.slow
def test_training_and_saving_an_adapter_send_no_request(mock_hub):
    mock_hub.fill_cache()
    hub.snapshot(MODEL, COMMIT)
    mock_hub.requests.clear()
    result = SearchResult(
        budget=Budget(),
        workload=Workload(model=MODEL, revision=COMMIT, task="causal-lm", seq_len=16),
        best=Candidate(recipe={}),
        candidates=[],
        setup=Setup(
            training={"use_cpu": True, "report_to": []},
            peft={"peft_type": "LORA", "task_type": "CAUSAL_LM", "target_modules": ["c_attn"]},
        ),
    )
    write_files(Path("out"), recipe_files(result), EXPORT_FILES)
    data = str(tiny_models.write_data("causal-lm", "."))
    trainer = autofit.load("out").best.trainer(train_dataset=data, max_steps=1)
    trainer.train()
    trainer.save_model()
    runpy.run_path("out/recipe.py")["load_model"]().save_pretrained("trained/own")
    assert mock_hub.requests == []
    assert json.loads(Path("trained/adapter_config.json").read_text())["base_model_name_or_path"] == MODEL
    own = json.loads(Path("trained/own/adapter_config.json").read_text())
    assert (own["base_model_name_or_path"], own["revision"]) == (MODEL, COMMIT)
    saved = [path for path in Path("trained").rglob("*") if path.suffix in (".json", ".md")]
    assert [path for path in saved if "snapshots" in path.read_text()] == []
