import os
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch

import autofit

SCRIPT = """
import sys
import autofit

result = autofit.find(sys.argv[1], device="cpu", ram="4GB", seq_len=16, effective_batch=4, max_trials=1)
assert not {"torch", "transformers"} & set(sys.modules)
best = result.best
data = [{"input_ids": [5, 6, 7, 8] * 20}] * 16
print(best.trainer(train_dataset=data, output_dir="out").train().global_step)
result.export("my-recipe")
assert autofit.load("my-recipe").best.to_dict() == best.to_dict()
"""


@pytest.mark.slow
def test_a_script_with_no_main_guard_searches_and_trains_beside_a_strategies_py(tiny_gpt2, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "strategies.py").write_text("raise SystemExit('the wrong strategies')")
    ended = subprocess.run(
        [sys.executable, "script.py", tiny_gpt2], cwd=tmp_path, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.split()[-1] == "12"


@pytest.mark.slow
@pytest.mark.usefixtures("forked_whole_run")
def test_their_arguments_are_kept_and_only_the_fitted_ones_change(tiny_gpt2, tmp_path):
    from transformers import HfArgumentParser, TrainingArguments

    theirs = TrainingArguments(
        str(tmp_path / "theirs"), per_device_train_batch_size=6, gradient_accumulation_steps=2, learning_rate=3e-4,
        warmup_steps=7, num_train_epochs=5, optim="sgd", lr_scheduler_type="cosine", use_cpu=True,
    )  # fmt: skip
    result = autofit.find(
        tiny_gpt2,
        args=theirs,
        predict=True,
        method="lora",
        batch_size=4,
        checkpointing="full",
        precision="fp32",
    )
    model, ours = result.best.load_model(), result.best.training_arguments()
    assert (ours.per_device_train_batch_size, ours.gradient_accumulation_steps) == (4, 3)
    changed = {name for name, value in ours.to_dict().items() if value != theirs.to_dict()[name]}
    assert {name for name in changed if "checkpointing" not in name} == {
        "per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps",
    }  # fmt: skip
    assert all("lora" in name for name, parameter in model.named_parameters() if parameter.requires_grad)
    (parsed,) = HfArgumentParser(TrainingArguments).parse_json_file(
        result.export(tmp_path / "out") / "training_args.json"
    )
    assert (parsed.warmup_steps, parsed.gradient_checkpointing) == (7, True)


def test_a_users_collator_is_held_to_the_length_and_logits_are_not_promised(tiny_gpt2, tmp_path):
    best = autofit.find(tiny_gpt2, device="cpu", predict=True, seq_len=8, method="full", loss="chunked").best
    long = {"input_ids": torch.ones(2, 50, dtype=torch.long), "labels": torch.ones(2, 50, dtype=torch.long)}
    trainer = best.trainer(data_collator=lambda rows: long, output_dir=str(tmp_path))
    with pytest.warns(UserWarning, match="longer than the 8 tokens"):
        assert {tensor.shape for tensor in trainer.data_collator([0, 1]).values()} == {(2, 8)}
    with pytest.warns(UserWarning, match="packs several samples"):
        assert trainer.data_collator(range(8))["input_ids"].numel() == 100
    for mask, warns in (([[1, 1, 0]], False), ([[0, 1, 1]], True)):
        batch = {"input_ids": torch.ones(1, 3), "attention_mask": torch.tensor(mask)}
        trainer = best.trainer(data_collator=lambda _, batch=batch: batch, output_dir=str(tmp_path))
        with pytest.warns(UserWarning, match="attention mask") if warns else nullcontext():
            assert ("attention_mask" in trainer.data_collator([0])) == warns
    with pytest.raises(autofit.BadInput, match="loss='standard'"):
        best.trainer(compute_metrics=len)
    with pytest.raises(autofit.BadInput, match=r"predict.* needs logits"):
        best.trainer(output_dir=str(tmp_path)).predict([{"input_ids": [5, 6, 7]}])
    with pytest.raises(autofit.BadInput, match="takes epochs"):
        best.trainer(epochs=3)


def test_nothing_fits_carries_the_advice(tiny_gpt2):
    result = autofit.find(tiny_gpt2, device="cpu", ram="200MiB", predict=True)
    with pytest.raises(autofit.NothingFits, match="--ram") as refused:
        _ = result.best
    assert refused.value.advice == result.to_dict()["advice"]
    assert result.to_dict()["best"] is None


def reformer(dim=32, depth=1):
    from reformer_pytorch import ReformerLM

    return ReformerLM(
        num_tokens=100, dim=dim, depth=depth, heads=1, max_seq_len=1024, bucket_size=16, causal=True
    )


OWN = {
    "batch": lambda size, length: torch.randint(100, (size, length)),
    "loss_fn": lambda model, ids: torch.nn.functional.cross_entropy(model(ids).transpose(1, 2), ids),
}


@pytest.mark.slow
@pytest.mark.usefixtures("forked_whole_run")
def test_a_reformer_is_searched_and_trained_through_the_python_route(tmp_path):
    result = autofit.find(
        reformer, **OWN, device="cpu", precision="fp32", seq_len=64, effective_batch=2, max_trials=1
    )
    assert result.best.verified
    assert result.best.predicted.allocated_bytes > 0
    assert "no checkpointing" in result.skipped["--checkpointing full"]
    folder = result.export(tmp_path / "out")
    with pytest.raises(autofit.BadInput, match="pass it again"):
        autofit.load(folder).best.trainer()
    best = autofit.load(folder, reformer, loss_fn=OWN["loss_fn"]).best
    trainer = best.trainer(train_dataset=[torch.arange(64)] * 4, output_dir=str(tmp_path), max_steps=2)
    assert trainer.train().global_step == 2


@pytest.mark.slow
def test_a_sweep_varies_the_builders_arguments_and_finds_the_longest_length(tmp_path):
    sweep = autofit.sweep(
        reformer,
        {"seq_len": [64, 256, 1024], "dim": [64, 512]},
        **OWN,
        gpu="t4",
        vram="1GB",
        batch_size=32,
        out=tmp_path,
    )
    memory = {tuple(point.values.values()): point.allocated_bytes for point in sweep.points}
    assert memory[64, 64] < memory[256, 64] < memory[256, 512] < memory[1024, 512]
    assert {"name": "seq_len", "at": {"dim": 512}, "value": 256} in sweep.largest
    assert (tmp_path / "sweep.csv").read_text().startswith("seq_len,dim,evidence,outcome,vram_bytes")
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.usefixtures("forked_whole_run")
def test_a_model_that_cannot_be_dry_run_is_searched_by_its_recorded_trials(monkeypatch):
    from autofit.devices.base import DEVICES

    class Fussy(torch.nn.Linear):
        def forward(self, values):
            if not self.weight.detach().numpy().any():
                raise ValueError("my weights are all zero")
            return super().forward(values).repeat(1, 2**20).mean()  # 16 MB a sample.

    monkeypatch.setitem(DEVICES, "cpu", "faulty_devices:Capped")
    result = autofit.find(
        lambda: Fussy(4, 4),
        batch=lambda size, _: torch.ones(size, 4),
        device="cpu",
        precision="fp32",
        effective_batch=24,
        batch_size=[1, 2, 3, 4, 6, 8, 12],
    )
    first, second, *_ = result.trials
    assert first.recipe["batch_size"] == 1 < second.recipe["batch_size"]
    assert first.breakdown["activations"] >= 16 * 2**20
    assert "cannot be dry-run (ValueError: my weights" in " ".join(result.notes)
    assert result.best.verified


@pytest.mark.slow
def test_a_broken_deepspeed_is_skipped_and_the_rest_still_run(tiny_gpt2, tmp_path):
    (tmp_path / "site" / "deepspeed").mkdir(parents=True)
    (tmp_path / "site" / "deepspeed" / "__init__.py").write_text("raise OSError('CUDA_HOME does not exist')")
    arguments = [
        tiny_gpt2,
        "--device",
        "cpu",
        "--zero",
        "0,2",
        "--method",
        "full",
        "--seq-len",
        "8",
        "--max-trials",
        "1",
    ]
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "site"), "NO_COLOR": "1"}
    ended = subprocess.run(
        [sys.executable, "-m", "autofit", *arguments], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    assert "Skipped --zero 2: deepspeed does not import: OSError: CUDA_HOME" in " ".join(ended.stdout.split())
    assert "passed a whole run" in " ".join(ended.stdout.split())
    assert all(
        line.endswith("…") or "fits in" in line or "samples/s" in line for line in ended.stderr.splitlines()
    )


def test_the_data_sets_the_length_and_counts_what_is_split(tiny_gpt2, tmp_path):
    from datasets import Dataset

    data = Dataset.from_dict({"Text": ["the cat is good", "the dog " * 10, "bad"]})
    whole, cut = (autofit.estimate(tiny_gpt2, data=data, gpu="t4", seq_len=length) for length in (None, 8))
    assert (whole.workload.seq_len, whole.data.cut) == (whole.data.longest, 0)
    assert (cut.workload.seq_len, cut.data.cut, cut.data.split) == (8, 0, 1)
    assert (whole.data.samples, cut.data.samples) == (3, 5)
