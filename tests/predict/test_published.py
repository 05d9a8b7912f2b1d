"""Single figures that other people measured on GPUs, and the benchmark that scores them all."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from autofit.sizes import MIB

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
TINY_ROW = {"run": "tiny", "model_config": "model", "gpu": "A100 80GB", "batch_size": 4, "seq_len": 256}


@pytest.fixture
def accuracy(benchmark_module, monkeypatch):
    # The script sets these only as it is first imported.
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    return benchmark_module("accuracy")


@pytest.fixture
def predict(accuracy, tmp_path):
    def predict(config, **row):
        save(config, tmp_path)
        return accuracy.predict_row(TINY_ROW | row, tmp_path)

    return predict


def save(config, folder):
    (folder / "model").mkdir(exist_ok=True)
    (folder / "model" / "config.json").write_text(json.dumps(config))


@pytest.mark.slow
def test_qlora_of_smollm2_135m_on_a_t4(predict):
    """github.com/Anassbzdd/fitcheck, data/measurements/t4-sweep-2026-09-15.json."""
    config = {"model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
    config |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
    predicted = predict(
        config | {"tie_word_embeddings": True},
        gpu="Tesla T4",
        batch_size=1,
        seq_len=4096,
        weights_dtype="fp16",
        quantization="nf4",
        lora={"r": 32, "targets": ATTENTION},
        attention="eager",
        checkpointing=True,
        outputs_live="through_backward",
        extra={"kbit_upcast": True},
    )
    assert predicted["allocated_bytes"] == pytest.approx(3679 * MIB, rel=0.01)
    assert predicted["reserved_bytes"] == pytest.approx(5224 * MIB, rel=0.03)
    assert predicted["tokens_per_s"] == pytest.approx(1111, rel=0.25)


@pytest.mark.slow
def test_full_training_of_mistral_7b_on_an_a100(predict):
    """github.com/foundation-model-stack/fms-acceleration, scripts/benchmarks/refs/a100_80gb.csv."""
    predicted = predict(
        {"model_type": "mistral"},
        versions={"torch": "2.4.1", "transformers": "4.48.1"},
        seq_len=4096,
        weights_dtype="bf16",
        attention="flash_attention_2",
        checkpointing=True,
        loop="trainer",
        extra={"use_reentrant": True},
    )
    assert predicted["allocated_bytes"] == pytest.approx(69079 * MIB, rel=0.01)
    assert predicted["tokens_per_s"] == pytest.approx(3063, rel=0.2)
    assert not predicted["oom"]


def test_holding_the_outputs_costs_the_logits(predict):
    config = {"model_type": "llama", "vocab_size": 32000, **TINY}
    dropped, held = (
        predict(config, checkpointing=True, outputs_live=live)["allocated_bytes"]
        for live in ("loss_only", "through_backward")
    )
    assert held - dropped == pytest.approx(4 * 256 * 32000 * 4, rel=0.02)


def test_only_transformers_4_has_its_experts_quantised(predict):
    config = {"model_type": "mixtral", "vocab_size": 64, "num_key_value_heads": 4, **TINY}
    row = {"quantization": "nf4", "weights_dtype": "bf16", "lora": {"r": 4, "targets": ATTENTION}}
    old, new = (
        predict(config | {"intermediate_size": 2**17}, versions={"transformers": version}, **row, seq_len=2)
        for version in ("4.48.1", "5.17.0")
    )
    assert old["allocated_bytes"] < new["allocated_bytes"] / 2


@pytest.mark.parametrize(
    ("config", "row"),
    [
        ({"model_type": "bert", **TINY}, {"task": "pooled_encoder", "method": "head"}),
        ({"model_type": "t5", "num_layers": 1, "decoder_start_token_id": 0}, {"task": "seq2seq"}),
    ],
)
def test_other_tasks_give_a_prediction(predict, config, row):
    assert predict(config, **row)["allocated_bytes"] > 0


def test_a_tie_is_not_ranked_and_a_missing_prediction_counts_against(accuracy):
    def pair(name, speed, **predicted):
        return {"group": "g", "measured": {"tokens_per_s": speed}}, {"run": name, **predicted}

    pairs = [pair("a", 100, tokens_per_s=90), pair("b", 110, tokens_per_s=80), pair("c", 200, error="failed")]
    assert accuracy.rankings(pairs) == [(False, "c > a"), (False, "c > b")]
    assert accuracy.errors(pairs, "tokens_per_s")[0] == (-1, "c")


@pytest.mark.parametrize(
    ("predicted", "failed"),
    [
        ({"allocated_bytes": 1000}, []),
        (
            {"allocated_bytes": 1020},
            ["allocated_bytes, quality A, median error", "allocated_bytes, quality A, 90th percentile"],
        ),
        ({"allocated_bytes": 1000, "oom": True}, ["runs that finished and are called out of memory"]),
    ],
)
def test_a_worse_prediction_fails_its_check(accuracy, predicted, failed):
    pairs = [({"quality": "A", "measured": {"allocated_bytes": 1000}}, {"run": "a", **predicted})]
    assert [check.name for check in accuracy.checks(pairs, accuracy.ONE_GPU) if not check.passed] == failed


@pytest.mark.slow
def test_predict_prints_one_json_line_a_row_and_goes_on_after_a_bad_one(tmp_path):
    save({"model_type": "gpt2", "n_layer": 1}, tmp_path)
    rows = [TINY_ROW | {"run": "lost", "model_config": None}, TINY_ROW, TINY_ROW | {"gpu_bytes": 900 * MIB}]
    runs = tmp_path / "runs.jsonl"
    runs.write_text("\n".join(["{broken", *map(json.dumps, rows)]))
    command = [sys.executable, BENCHMARKS / "accuracy.py", runs, "--models", tmp_path, "--predict"]
    printed = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout
    broken, lost, fits, too_big = map(json.loads, printed.splitlines())
    assert set(broken) == set(lost) == {"run", "error"} and lost["run"] == "lost"
    assert set(fits) == {"run", "allocated_bytes", "reserved_bytes", "tokens_per_s", "oom"}
    assert (fits["oom"], too_big["oom"]) == (False, True)
