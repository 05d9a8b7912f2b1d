"""Checkpoints as they come: quantised, with an adapter, of experts, hybrid or rotary."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import strategy_lab as lab
import tiny_models
from strategy_lab import apart, settle

from autofit.errors import BadInput, Unsupported
from autofit.source import locate

WIDE = lab.LLAMA | {"hidden_size": 512, "intermediate_size": 2048, "head_dim": 256}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
NF4 |= {"bnb_4bit_compute_dtype": "bfloat16"}
INT8 = {"quant_method": "bitsandbytes", "load_in_8bit": True}
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}


def config_in(folder, values, **more):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(values | more))
    return folder


def methods(job):
    return list(job.space.offered["method"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stored", "offered", "bytes_a_weight"),
    [(NF4, ["qlora", "prompt"], 0.5625), (INT8, ["lora", "prompt"], 1)],
)
@apart
def test_a_bitsandbytes_checkpoint_is_sized_as_it_is_stored(stored, offered, bytes_a_weight, tmp_path):
    folder = config_in(tmp_path, WIDE, quantization_config=stored)
    job = settle(folder, lab.card("t4"), precision="fp16", lora_rank=1)
    assert methods(job) == offered
    assert "stores 97% of its weights" in job.notes and "the embeddings (3%) stay" in job.notes
    assert job.plan.setup.model["quantization_config"]["bnb_4bit_compute_dtype"] == "float16"
    trace = job.plan.trace()
    loaded = sum(
        trace.sizes[block]
        for block in set(trace.events)
        if block >= 0 and ~block not in trace.events and trace.kinds[block] == "weights"
    )
    assert loaded == pytest.approx(job.facts.parameters * (0.97 * bytes_a_weight + 0.03 * 2), rel=0.05)
    for pin in ({"method": "full"}, {"zero": 3}):
        with pytest.raises(BadInput, match="quantised"):
            settle(folder, **pin)


@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 8])
@apart
def test_a_bitsandbytes_checkpoint_trains_and_merges(bits, tmp_path):
    import torch
    import transformers

    from autofit.export.merging import Merge
    from autofit.hardware.budget import Budget
    from autofit.result import Candidate

    settings = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    plain = tiny_models.save("dpo", tmp_path / "plain", hidden_size=64)
    load = transformers.AutoModelForCausalLM.from_pretrained
    load(plain, quantization_config=settings, device_map={"": "cpu"}).save_pretrained(tmp_path / "stored")
    plan = settle(tmp_path / "stored").plan
    trainer = plan.trained(steps=4, learning_rate=0.01)
    assert lab.losses(trainer)[-1] < lab.losses(trainer)[0]
    trainer.save_model()
    result = SimpleNamespace(
        setup=plan.setup, best=Candidate(recipe={}), workload=plan.workload, budget=Budget(), parameters=0
    )
    Merge(trainer, result).save(Path(trainer.args.output_dir), tmp_path / "merged")
    ids = torch.tensor([[5, 6, 7]])
    merged = load(tmp_path / "merged")
    assert not hasattr(merged.config, "quantization_config")
    torch.testing.assert_close(merged(ids).logits, trainer.model.eval()(ids).logits, atol=0.02, rtol=0)


@pytest.mark.slow
@apart
def test_other_methods_are_dequantised_or_get_no_verdict(tmp_path):
    def trace(method, card, **options):
        folder = config_in(tmp_path / method, lab.LLAMA, quantization_config={"quant_method": method})
        job = settle(folder, lab.card(card), **options)
        assert "qlora" not in methods(job)
        return job.plan.trace(), job.notes

    for method in ("gptq", "awq", "compressed-tensors", "never-heard-of"):
        with pytest.raises(Unsupported, match=f"quantised with {method}.*--method qlora"):
            trace(method, "a100-80gb")
    with pytest.raises(Unsupported, match=r"stay in FP8.*--set dequantize=true"):
        trace("fp8", "h100")
    assert "FP8 weights are dequantised" in trace("fp8", "h100", set="dequantize=true")[1]
    assert "FP8 weights are dequantised" in trace("fp8", "a100-80gb")[1]
    assert "cannot train them as they are stored" in trace("mxfp4", "h100")[1]


@pytest.mark.slow
@apart
def test_an_mxfp4_checkpoint_trains(tmp_path):
    import torch
    import transformers
    from safetensors.torch import save_file

    values = lab.LLAMA | EXPERTS | {"model_type": "gpt_oss", "intermediate_size": 64}
    config = transformers.AutoConfig.for_model(**values)
    tensors = {}
    for name, weight in transformers.AutoModelForCausalLM.from_config(config).state_dict().items():
        if name.endswith(("gate_up_proj", "down_proj")):
            shape = (weight.shape[0], weight.shape[2], weight.shape[1] // 32)
            tensors[f"{name}_blocks"] = torch.full((*shape, 16), 0x22, dtype=torch.uint8)  # Two ones.
            tensors[f"{name}_scales"] = torch.full(shape, 127 - 6, dtype=torch.uint8)
        else:
            tensors[name] = weight
    save_file(
        tensors,
        config_in(tmp_path, values, quantization_config={"quant_method": "mxfp4"}) / "model.safetensors",
    )
    trainer = settle(tmp_path, method="lora", lora_targets="q_proj").plan.trained()
    assert trainer.model.base_model.model.model.layers[0].mlp.experts.down_proj.unique().tolist() == [2**-6]


@pytest.mark.slow
@apart
def test_experts_and_hybrids_say_what_stays_unquantised_and_what_runs_slowly(tmp_path):
    job = settle(config_in(tmp_path / "a", lab.LLAMA | EXPERTS, model_type="mixtral"), method="qlora")
    assert "QLoRA stores 7% of this model's weights in 4 bits; the experts (85%)" in job.notes
    assert "one after another" in job.notes
    assert "the 7% of the weights" in job.space.blank(job.space.plain()).gives_up[0]
    hybrid = {
        "model_type": "mamba2",
        "hidden_size": 64,
        "num_heads": 2,
        "n_groups": 1,
        "num_hidden_layers": 1,
    }
    assert "without causal-conv1d and mamba-ssm" in settle(config_in(tmp_path / "b", hybrid)).notes
    assert settle(config_in(tmp_path / "c", lab.LLAMA)).notes == ""


@apart
def test_only_a_rotary_model_runs_past_its_positions(tmp_path):
    job = settle(config_in(tmp_path / "a", lab.LLAMA, max_position_embeddings=32), seq_len=48)
    assert "Warning: 48 tokens are past the 32 positions" in job.notes
    assert lab.losses(job.plan.trained())[0] > 0
    for kind in ("gpt2", "gptj"):  # GPT-J looks its angles up in a table.
        with pytest.raises(BadInput, match="32 positions"):
            settle(config_in(tmp_path / kind, {"model_type": kind, "n_positions": 32}), seq_len=48)


def saved_adapter(tmp_path, **options):
    base = tiny_models.save("dpo", tmp_path / "base")
    plan = settle(base, method="lora", lora_rank=3, **options).plan
    trainer = plan.trained(steps=3, learning_rate=0.02, output_dir=tmp_path / "adapter")
    trainer.save_model()
    return base, tmp_path / "adapter", trainer


@pytest.mark.slow
@apart
def test_training_goes_on_from_an_adapter(tmp_path):
    base, adapter, first = saved_adapter(tmp_path, lora_targets="q_proj,down_proj")
    trained = first.evaluate(first.train_dataset)["eval_loss"]
    assert trained < lab.losses(first)[0] - 0.01
    for job in (settle(adapter), settle(base, adapter=adapter)):
        assert (job.plan.workload.model, job.plan.workload.adapter) == (str(base), str(adapter))
        assert methods(job) == ["lora", "qlora"]
        assert (job.plan.setup.peft["r"], set(job.plan.setup.peft["target_modules"])) == (
            3,
            {"q_proj", "down_proj"},
        )
    losses = lab.losses(job.plan.trained(steps=2, learning_rate=0.02))
    assert losses[0] == pytest.approx(trained, abs=1e-3) and losses[1] < losses[0]
    assert "gradients" in lab.forked(lambda: settle(adapter, lab.card("t4")).plan.trace().kinds)
    with pytest.raises(BadInput, match=r"is not one of .*has the shape"):
        settle(tiny_models.save("dpo", tmp_path / "wider", hidden_size=64), adapter=adapter)
    with pytest.raises(BadInput, match="is not one of"):
        settle(tiny_models.save("causal-lm", tmp_path / "gpt2"), adapter=adapter)


@apart
def test_a_classifiers_adapter_brings_its_task_and_its_classes(tmp_path):
    from autofit.tasks import TASKS

    base = tiny_models.save("masked-lm", tmp_path / "base")
    options = {"task": "sequence-classification", "method": "lora", "set": "num_labels=5"}
    settle(base, **options).plan.trained(output_dir=tmp_path / "adapter").save_model()
    plan = settle(tmp_path / "adapter").plan
    assert TASKS[plan.workload.task].new_head and plan.workload.overrides == {"num_labels": 5}
    assert lab.losses(plan.trained())[0] > 0


def test_a_broken_adapter_names_what_is_missing(tmp_path):
    base, adapter = config_in(tmp_path / "base", lab.LLAMA), tmp_path / "adapter"
    adapter.mkdir()

    def write(**values):
        text = json.dumps({"peft_type": "LORA", "base_model_name_or_path": str(base), **values})
        (adapter / "adapter_config.json").write_text(text, "utf-8-sig")

    with pytest.raises(BadInput, match=r"has no adapter_config\.json"):
        locate(str(base), adapter=str(adapter))
    write()
    with pytest.raises(BadInput, match=r"has no adapter_model\.safetensors"):
        locate(str(adapter))
    (adapter / "adapter_model.safetensors").touch()
    assert locate(str(adapter / "adapter_config.json")).adapter == str(adapter)
    with pytest.raises(BadInput, match="is an adapter already"):
        locate(str(adapter), adapter=str(adapter))
    write(peft_type="IA3")
    with pytest.raises(BadInput, match="IA3 adapter, and only LoRA"):
        locate(str(adapter))
    write()
    shutil.rmtree(base)
    with pytest.raises(BadInput, match=r"base model of the adapter .* is missing.*autofit BASE --adapter"):
        locate(str(adapter))
