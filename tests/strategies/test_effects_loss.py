"""The chunked loss is the model's own loss, and is not offered where it would not be."""

import pytest
import strategy_lab as lab
import torch
from strategy_lab import apart

from autofit.errors import BadInput

MIXTRAL = lab.LLAMA | {"model_type": "mixtral", "num_local_experts": 4}
MIXTRAL |= {"output_router_logits": True, "router_aux_loss_coef": 0.5}
CASES = {
    "plain": (lab.LLAMA, {}),
    "accumulation": (lab.LLAMA, {"effective_batch": 4, "batch_size": 2}),
    "tied weights": ("causal-lm", {"effective_batch": 2}),
    "lora": (lab.LLAMA, {"method": "lora", "effective_batch": 2, "checkpointing": "full"}),
    "qlora": (lab.LLAMA, {"method": "qlora"}),
    "prompt": (lab.LLAMA, {"method": "prompt"}),
    "head": ("causal-lm", {"method": "head"}),
    "fewer positions than chunks": (lab.LLAMA, {"seq_len": 5}),
    "auxiliary loss of experts": (MIXTRAL, {"effective_batch": 2}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
@apart
def test_loss_and_gradients_equal_the_models_own(case):
    model, options = CASES[case]
    standard, chunked = (lab.plan(model, loss=way, **options).first_step() for way in ("standard", "chunked"))
    torch.testing.assert_close(chunked, standard, rtol=1e-4, atol=1e-6)


@apart
def test_under_autocast_they_agree_to_the_precision_of_bf16():
    standard, chunked = (lab.plan(loss=way, precision="bf16").first_step() for way in ("standard", "chunked"))
    torch.testing.assert_close(chunked, standard, rtol=2e-2, atol=1e-3)


@apart
def test_only_an_eighth_of_the_logits_exists_at_a_time():
    trainer, lengths = lab.plan(loss="chunked", seq_len=32).trainer(), set()
    trainer.model.lm_head.register_forward_hook(lambda module, args, logits: lengths.add(logits.shape[1]))
    trainer.train()
    assert max(lengths) == 32 // 8


@apart
def test_the_model_still_evaluates_generates_and_takes_its_inputs_by_position():
    standard, chunked = (lab.plan(loss=way).trainer() for way in ("standard", "chunked"))
    rows = standard.train_dataset
    assert chunked.evaluate(rows)["eval_loss"] == pytest.approx(standard.evaluate(rows)["eval_loss"])
    ids = torch.arange(3, 9)[None]
    assert torch.equal(*(trainer.model.generate(ids, max_new_tokens=3) for trainer in (standard, chunked)))
    by_position = (ids, None, None, None, None, ids)
    torch.testing.assert_close(chunked.model(*by_position).loss, standard.model(*by_position).loss)


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "gemma2"},
        {"model_type": "granite", "logits_scaling": 8.0},
        {"model_type": "cohere"},
    ],
    ids=lambda changes: changes["model_type"],
)
@apart
def test_it_is_refused_for_a_model_that_scales_or_caps_its_logits(changes):
    with pytest.raises(BadInput, match="changes its logits after the output layer"):
        lab.plan(lab.LLAMA | changes, loss="chunked")


@apart
def test_it_is_refused_for_other_tasks():
    with pytest.raises(BadInput, match="only a causal language model's loss is chunked"):
        lab.plan("seq2seq", loss="chunked")
