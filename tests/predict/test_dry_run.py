"""Dry runs of what libraries and frameworks do beside the model."""

import json

import pytest
import strategy_lab as lab
from strategy_lab import apart

import autofit

LLAMA = lab.LLAMA | {"hidden_size": 256, "intermediate_size": 1024}


@apart
def test_an_earlier_models_embeddings_do_not_change_8_bit_state():
    from autofit.builtin.base import trainable_of
    from autofit.predict.dry_run import dry_run
    from autofit.trace.replay import predict

    def allocated_bytes(model):
        plan = lab.plan(model, budget := lab.card("4090"), optimizer="adamw-8bit")
        trace = dry_run(trainable_of(plan.workload), plan.setup, budget)
        return predict(trace, plan.setup, budget).figures.phases["save"].allocated_bytes

    alone = allocated_bytes(LLAMA)
    # Its second weight is an embedding too, which keeps 32-bit state.
    allocated_bytes({"model_type": "gpt2", "n_layer": 1, "n_embd": 64, "n_head": 2, "vocab_size": 64})
    assert allocated_bytes(LLAMA) == alone


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["", "adapter: lora\nlora_target_linear: true"], ids=["full", "lora"])
def test_axolotls_fsdp2_shards_16_bit_weights(adapter, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (file := tmp_path / "own.yaml").write_text(
        f"sequence_len: 64\nfsdp_version: 2\nfsdp_config: {{state_dict_type: FULL_STATE_DICT}}\n{adapter}"
    )
    result = autofit.estimate(tmp_path, config=file, gpu="4090", gpus=2)
    assert result.fits
    assert result.breakdown["weights"] == pytest.approx(2 * result.parameters / 2, rel=0.2)
