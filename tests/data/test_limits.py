import json

import pytest
import tiny_models

from autofit.errors import BadInput
from autofit.models.config import check_limits, load_config
from autofit.setup import Workload

DEEP = "[" * 100_000 + "]" * 100_000


@pytest.mark.parametrize(
    "values",
    [
        {"n_layer": 10**6},
        {"text_config": {"num_hidden_layers": 1001}},
        {"depths": [2, 10**6]},
        {"layers": 1e9},
    ],
)
def test_too_many_layers_are_refused(values):
    with pytest.raises(BadInput, match="limit of 1,000 layers"):
        check_limits(values, "config.json")


def test_a_training_run_refuses_them_too(tmp_path):
    tiny_models.config("causal-lm").save_pretrained(tmp_path)
    workload = Workload(model=str(tmp_path), task="causal-lm", seq_len=8)
    assert load_config(workload.replace(overrides={"n_layer": 1000})).n_layer == 1000
    with pytest.raises(BadInput, match=r"^--set: n_layer=1001"):
        load_config(workload.replace(overrides={"n_layer": 1001}))


@pytest.mark.parametrize(
    ("setting", "flags", "message"),
    [
        ('"n_layer": 1000000', [], "limit of 1,000 layers"),
        ('"n_layer": 2', ["--set", "n_layer=1000000"], "limit of 1,000 layers"),
        ('"n_layer": 2', ["--set", "n_layer=" + "[" * 5000], "nests too deeply"),
        (f'"extra": {DEEP}', [], "limit is 100 levels"),
    ],
    ids=["config", "set", "deep-set", "deep-config"],
)
def test_the_command_names_the_limit(command, tmp_path, setting, flags, message):
    (tmp_path / "config.json").write_text(f'{{"model_type": "gpt2", {setting}}}')
    ended = command("estimate", tmp_path, "--gpu", "t4", *flags)
    assert ended.status == 2
    assert message in " ".join(ended.err.split())


def test_deep_data_is_bad_input_and_not_the_models_fault(command, tiny_gpt2, tmp_path):
    (tmp_path / "deep.jsonl").write_text(json.dumps({"text": "cat"}) + f'\n{{"text": {DEEP}}}')
    ended = command("estimate", tiny_gpt2, "--gpu", "t4", "--data", "deep.jsonl")
    assert ended.status == 2
    assert "line 2: it nests too deeply; the limit is 100 levels" in " ".join(ended.err.split())
