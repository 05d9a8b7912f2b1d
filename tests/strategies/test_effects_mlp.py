"""The tiled MLP changes no result, and experts in 4 bits train to an adapter that loads."""

import pytest
import strategy_lab as lab
import torch
import transformers
from strategy_lab import apart

from autofit.errors import BadInput

MIXTURE = lab.LLAMA | {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2}
MIXTURE |= {"moe_intermediate_size": 64, "architectures": ["Qwen3MoeForCausalLM"]}
CASES = {
    "accumulation": (lab.LLAMA, {"effective_batch": 4, "batch_size": 2, "seq_len": 21}),
    "gpt2": ("causal-lm", {}),
    "qlora": (lab.LLAMA, {"method": "qlora", "checkpointing": "full", "seq_len": 5}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
@apart
def test_the_tiled_mlp_gives_the_same_loss_and_gradients(case):
    model, options = CASES[case]
    plans = [lab.plan(model, mlp=way, **options) for way in ("standard", "tiled")]
    with pytest.MonkeyPatch.context() as patch:  # Each tile would draw its own dropout.
        patch.setattr(torch.nn.Dropout, "forward", lambda _, values: values)
        standard, tiled = (plan.first_step() for plan in plans)
    torch.testing.assert_close(tiled, standard, rtol=1e-4, atol=1e-6)


@apart
def test_the_tiled_mlp_frees_activations_and_is_not_for_experts():
    wide, options = lab.LLAMA | {"intermediate_size": 4096}, {"seq_len": 2048, "checkpointing": "full"}
    standard, tiled = (
        lab.plan(wide, lab.card("4090"), mlp=way, method="lora", **options).figures().breakdown["activations"]
        for way in ("standard", "tiled")
    )
    assert tiled < standard / 4
    with pytest.raises(BadInput, match="no MLP that is one module"):
        lab.plan(MIXTURE, mlp="tiled")


@pytest.mark.slow
@apart
def test_experts_in_4_bits_train_to_an_adapter_that_loads(tmp_path):
    import peft

    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**MIXTURE))
    base.save_pretrained(tmp_path / "base")
    plan = lab.settle(tmp_path / "base", method="qlora", experts="4bit").plan
    trainer = plan.trained(steps=8, learning_rate=5e-3)
    experts = trainer.model.get_base_model().model.layers[0].mlp.experts
    whole = base.model.layers[0].mlp.experts.down_proj
    assert experts.parametrizations.down_proj.original.nbytes == whole.numel() / 2
    assert 0 < (experts.down_proj - whole).norm() < 0.15 * whole.norm()
    assert lab.losses(trainer)[-1] < lab.losses(trainer)[0] - 0.1
    trainer.save_model(tmp_path / "adapter")
    ids = torch.tensor([trainer.train_dataset[0]["input_ids"]])
    before = base(ids, labels=ids).loss
    assert peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(ids, labels=ids).loss < before - 0.1


@apart
def test_a_dry_run_counts_a_quarter_of_the_experts():
    large = MIXTURE | {"num_experts": 256, "moe_intermediate_size": 512}
    options = {"method": "qlora", "precision": "bf16", "checkpointing": "full"}
    half, quarter = (
        lab.plan(large, lab.card("a100"), experts=width, **options).figures().state_bytes
        for width in ("16bit", "4bit")
    )
    assert quarter < 0.3 * half
