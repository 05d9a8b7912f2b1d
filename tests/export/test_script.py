"""train.py, run in this process from a stored result."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file

from autofit.builtin import trainer as trainer_module
from autofit.process.launch import launcher
from autofit.samples.sampling import split_off

LORA = {"peft_type": "LORA", "r": 2, "target_modules": "all-linear"}


def history(folder):
    return json.loads(Path(folder, "trainer_state.json").read_text())["log_history"]


def test_it_prints_its_plan_first_then_warms_up_and_evaluates(train):
    status, output = train("--epochs", 2, "--lr", "3e-3", "--eval-split", "25%", "--resume")
    plan = output.partition("'loss'")[0]
    assert status == 0
    for words in (
        "48 samples",
        "24 of 4 samples each",
        "0.003, with 1 warm-up",
        "16 held-out samples, every 5",
        "no checkpoint",
    ):
        assert words in plan
    assert json.loads(Path("trained/tokenizer.json").read_text())["truncation"] is None
    assert [entry["step"] for entry in history("trained/checkpoint-24") if "eval_loss" in entry][:2] == [
        5,
        10,
    ]


@pytest.mark.slow
@pytest.mark.parametrize("many", [10**9, 1], ids=["torch-sampler", "own-sampler"])
def test_a_stopped_run_loses_no_step_and_ends_as_if_it_had_not_stopped(train, monkeypatch, many):
    train("--max-steps", 24, "--output-dir", "whole")
    monkeypatch.setattr(trainer_module, "_MANY_SAMPLES", many)
    step = transformers.Trainer.training_step

    def interrupted(self, *args):
        if self.state.global_step == 18:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(self, *args)

    monkeypatch.setattr(transformers.Trainer, "training_step", interrupted)
    status, output = train("--max-steps", 24)
    assert status == 143 and "saved at step 19 of 24" in output
    status, output = train("--max-steps", 24)
    assert status == 2 and "pass --resume" in output
    Path("trained/checkpoint-22").mkdir()  # As a run leaves it that is killed while it saves.
    assert train("--max-steps", 24, "--resume")[0] == 0
    Path("trained/model.safetensors").unlink()
    assert "already done its 24 steps" in train("--max-steps", 24, "--resume")[1]
    torch.testing.assert_close(load_file("trained/model.safetensors"), load_file("whole/model.safetensors"))


def test_it_saves_on_a_timer_and_skips_a_damaged_checkpoint(train):
    train("--max-steps", 3, "--save-minutes", 1e-9)
    Path("trained/checkpoint-3/optimizer.pt").write_bytes(b"cut short")
    status, output = train("--max-steps", 3, "--resume")
    assert status == 0 and "from step 2" in output


def test_the_merged_model_computes_what_the_adapter_does(train):
    import peft

    ids = torch.tensor([[5, 12, 6]])
    load = transformers.AutoModelForCausalLM.from_pretrained
    for flags in ([], ["--resume"]):  # In place, and then from the saved adapter.
        assert train("--max-steps", 3, "--merge", *flags, peft={**LORA, "task_type": "CAUSAL_LM"})[0] == 0
        adapted = peft.PeftModel.from_pretrained(load("model"), "trained")(ids).logits
        torch.testing.assert_close(load("trained/merged")(ids).logits, adapted)
        assert not torch.allclose(load("model")(ids).logits, adapted, atol=1e-3)
        Path("trained/merged/model.safetensors").unlink()


def test_a_classifier_takes_its_classes_from_the_training_data(train):
    Path("a.csv").write_text("text,label\n" + "cat,low\ndog,mid\nbird,high\n" * 4)
    Path("b.csv").write_text("text,label\ncat,low\ndog,mid\n")
    status, output = train(
        "--eval-data", "b.csv", "--max-steps", 40, task="sequence-classification", data="a.csv"
    )
    assert status == 0 and float(output.rpartition("eval_loss: ")[2].split()[0]) < 0.5
    assert json.loads(Path("trained/config.json").read_text())["id2label"] == {
        "0": "high",
        "1": "low",
        "2": "mid",
    }


@pytest.mark.parametrize(
    "flags", [("--eval-split", 64), ("--epochs", 0), ("--lr", "-1"), ("--report-to", "nowhere")]
)
def test_a_wrong_flag_is_named(train, flags):
    status, output = train(*flags)
    assert status == 2 and flags[0] in output.rpartition("error:")[2]


def test_a_split_has_every_sample_once():
    for count in (1, 7, 19):
        rest, held_out = (
            [part[at] for at in range(len(part))] for part in split_off(range(20), count, count)
        )
        assert len(held_out) == count and sorted(rest + held_out) == list(range(20))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a child with its parent")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_ranks_end_with_their_launcher(tmp_path, number):
    code = "import os, time; os.write(1, b'.'); time.sleep(60)"
    with subprocess.Popen([*launcher(2, tmp_path)[0], "-S", "-c", code], stdout=subprocess.PIPE) as process:
        assert process.stdout.read(2) == b".."
        assert psutil.Process(process.pid).memory_info().rss < 30 * 2**20
        process.send_signal(number)
        start = time.monotonic()
        process.stdout.read()  # It ends when the last rank does.
    assert time.monotonic() - start < 30
