"""The Hub is a mock here."""

import errno
from unittest import mock

import huggingface_hub
import pytest
from huggingface_hub import errors

from autofit import source
from autofit.errors import BadInput

COMMIT = "c0ffee" * 6 + "abcd"


def http(kind, status):
    return kind("no", response=mock.Mock(status_code=status, headers={}))


def not_cached(cause):
    error = errors.LocalEntryNotFoundError("not in the cache")
    error.__cause__ = cause
    return error


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Each file's text, or the error that its download raises."""
    files, revisions = {}, []

    def download(model, name, revision):
        revisions.append(revision)
        content = files.get(name, http(errors.RemoteEntryNotFoundError, 404))
        if isinstance(content, Exception):
            raise content
        (tmp_path / COMMIT).mkdir(exist_ok=True)
        (tmp_path / COMMIT / name).write_text(content)
        return tmp_path / COMMIT / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.HfApi.resolve_revision", lambda *_, **__: None)
    monkeypatch.setattr("huggingface_hub.HfApi.model_info", lambda *_, **__: None)
    return files, revisions


def test_the_commit_is_found_and_the_weights_come_from_it(hub):
    files, revisions = hub
    files |= {"config.json": '{"model_type": "gpt2"}', "pytorch_model.bin": ""}
    source.fetch_weights("someone/model", source.locate("someone/model").revision)
    assert revisions == [None, COMMIT, COMMIT, COMMIT]


@pytest.mark.parametrize("name", ["model.safetensors", "shard"])
@pytest.mark.parametrize(
    ("error", "words"),
    [
        (http(errors.GatedRepoError, 403), "gated; accept its terms"),
        (not_cached(http(errors.HfHubHTTPError, 429)), "limits the rate"),
        (http(errors.HfHubHTTPError, 503), r"error \(503\)"),
        (http(errors.RevisionNotFoundError, 404), "no longer has the commit"),
        (Exception("peer closed connection"), "connection dropped"),
        (OSError(errno.ENOSPC, "No space left on device"), "No space left.*HF_HOME"),
    ],
)
def test_a_failed_download_names_its_cause(hub, name, error, words):
    hub[0].update({name: error, "model.safetensors.index.json": '{"weight_map": {"a": "shard"}}'})
    if name != "shard":
        del hub[0]["model.safetensors.index.json"]
    with pytest.raises(BadInput, match=words):
        source.fetch_weights("someone/model")
