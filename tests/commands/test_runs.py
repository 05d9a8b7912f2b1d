"""Real commands, on the virtual GPU where they need a card."""

import json
import sys
from pathlib import Path

import pytest
import virtual_card
from own_training import batch, fitted

import autofit
from autofit.programs.command import command_workload
from autofit.setup import Setup
from autofit.sizes import GIB, MIB

LOOP = """
import os, psutil, torch
torch.distributed.init_process_group("cuda:nccl,cpu:gloo")
ours = [psutil.Process(), psutil.Process().parent()]
assert not [one for process in ours for one in process.net_connections() if one.status == "LISTEN" and one.laddr.ip != "127.0.0.1"]
# Axolotl asks for FlashAttention before it loads a model, and trains for the fewest batches that any rank has.
from axolotl.monkeypatch.attention.fa2_hub_kernel import is_fa2_hub_kernel_available
assert is_fa2_hub_kernel_available()
counts, names = [torch.zeros((), device="cuda") for _ in range(4)], [None] * 4
torch.distributed.gather(torch.tensor(25.0, device="cuda"), counts)
torch.distributed.gather_object("rank", names)
assert (min(counts), names) == (25, ["rank"] * 4)
model = torch.nn.Sequential(torch.nn.Embedding(10, 1024), torch.nn.Linear(1024, 1024)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
rows = [torch.ones(length, dtype=torch.long) for length in [8] * 99 + [2**14]]
collate = lambda rows: torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
for epoch in range(1000):
    for batch in torch.utils.data.DataLoader(rows, 4, collate_fn=collate):
        model(batch.cuda()).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        for batch in torch.utils.data.DataLoader(rows, 32, collate_fn=collate):
            model(batch.cuda())
    torch.save(model.state_dict(), "model.pt")
"""


def test_a_loop_under_torchrun_is_sized_by_its_last_sample_and_its_evaluation(command):
    virtual_card.require()
    Path("loop.py").write_text(LOOP)
    (kernels := Path("axolotl/monkeypatch/attention")).mkdir(parents=True)
    (kernels / "fa2_hub_kernel.py").write_text("def is_fa2_hub_kernel_available(): return False")
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4", "loop.py"]
    ended = command("estimate", "--gpu", "t4", "--gpus", "4", "--vram", "3GB", "--json", "--", *launch)
    result = json.loads(ended.out)
    assert (ended.status, result["outcome"], result["ran_on"]) == (1, "gpu_oom", "virtual-gpu")
    one_output = 2**14 * 1024 * 4
    # The run went on past the budget, so the peak is known: two layers' outputs for 32 samples.
    assert result["phases"]["evaluation"]["allocated_bytes"] == pytest.approx(
        2 * 32 * one_output, abs=64 * MIB
    )
    assert 2 * 4 * one_output < result["phases"]["training"]["allocated_bytes"] < GIB
    assert result["peak_phase"] == "evaluation"
    assert sum(result["breakdown"].values()) == result["allocated_bytes"]
    assert result["breakdown"]["optimizer"] == pytest.approx(2 * result["breakdown"]["weights"], rel=0.01)
    assert result["samples_per_s"] > 0 and result["timeline"] and "save" in result["phases"]
    assert result["effects"][0]["speed_ratio"] > 0.8  # A micro-batch of 1 does the same arithmetic.
    assert sorted(path.name for path in Path().iterdir()) == ["axolotl", "loop.py"]


@pytest.mark.slow
def test_a_trainer_that_runs_out_of_memory_is_searched(tmp_path):
    virtual_card.require()

    def build():
        import transformers

        config = transformers.LlamaConfig(
            hidden_size=256, intermediate_size=512, num_hidden_layers=1, num_attention_heads=4
        )
        rows = [{"input_ids": [1] * length, "labels": [1] * length} for length in [16] * 63 + [1024]]
        arguments = transformers.TrainingArguments(
            str(tmp_path / "out"), per_device_train_batch_size=16, per_device_eval_batch_size=64
        )

        def collate(rows):
            import torch

            ids = torch.ones(len(rows), max(len(row["input_ids"]) for row in rows), dtype=torch.long)
            return {"input_ids": ids, "labels": ids}

        return transformers.Trainer(transformers.LlamaForCausalLM(config), arguments, collate, rows, rows)

    result = autofit.find(build, gpu="t4", vram="4GB", max_trials=2)
    assert [trial.outcome for trial in result.trials if not trial.whole_run] == ["gpu_oom", "fits"]
    assert max(result.trials[0].breakdown, key=result.trials[0].breakdown.get) == "evaluation"
    assert result.best.recipe["batch_size"] * result.best.recipe["grad_accum"] == 16
    assert result.setup.training["per_device_eval_batch_size"] < 64
    assert (
        not {"bf16", "fp16", "optim", "learning_rate"} & result.setup.training.keys()
        and result.setup.peft is None
    )
    assert not (tmp_path / "out").exists()


SMALLER = Setup(
    training={
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 4,
        "gradient_checkpointing": True,
    }
)


@pytest.mark.slow
def test_only_run_starts_a_stored_command_and_it_says_so_first(command):
    script = (
        "import os, sys; open('ran', 'w').write(os.environ['AUTOFIT_CHANGES'] + sys.argv[1]); sys.exit(7)"
    )
    fitted(command_workload([sys.executable, "-c", script]), SMALLER, batch(4, 1)).export("export")
    assert not Path("export/train.py").exists()
    with pytest.raises(autofit.BadInput, match="autofit run"):
        autofit.load("export").best.trainer()
    refused = command("verify", "export")
    assert (refused.status, "does not run the command" in refused.err, Path("ran").exists()) == (
        2,
        True,
        False,
    )
    ended = command("run", "export", "--resume")
    assert ended.status == 7
    assert "sys.exit(7)" in ended.err and "-     per_device_train_batch_size=4," in ended.err
    assert '"gradient_accumulation_steps": 4' in Path("ran").read_text() and Path("ran").read_text().endswith(
        "--resume"
    )
