"""A run that a signal stops saves at once, and goes on as if it had never stopped."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="they are SLURM's signals"),
]
FLAGS = ("--max-steps", 7, "--eval-split", 12)
SETTINGS = {"gradient_accumulation_steps": 3, "per_device_eval_batch_size": 2}


def assert_same(first, second):
    weights = [load_file(f"{folder}/model.safetensors") for folder in (first, second)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert Path(first, "scores.json").read_text() == Path(second, "scores.json").read_text()


@pytest.mark.parametrize("task", ["masked-lm", "image-classification"])
def test_it_stops_inside_a_step_or_an_evaluation(train, monkeypatch, task):
    if task == "image-classification":  # Its batch norms change with every micro-batch.
        config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], image_size=32)
        transformers.ResNetForImageClassification(config).save_pretrained("model")
        transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained("model")
    assert train(*FLAGS, "--output-dir", "whole", task=task, **SETTINGS)[0] == 0
    # Before training, in a step, in the evaluation between two, and in the one after the last checkpoint.
    for name, step in (
        ("prediction_step", 0),
        ("training_step", 2),
        ("prediction_step", 5),
        ("prediction_step", 7),
    ):
        method, calls = getattr(transformers.Trainer, name), []

        def signalled(trainer, *args, method=method, step=step, calls=calls, **keywords):
            if trainer.state.global_step == step and (step < 7 or Path("trained/checkpoint-7").exists()):
                calls.append(os.kill(os.getpid(), signal.SIGUSR1))
            return method(trainer, *args, **keywords)

        with monkeypatch.context() as patch:
            patch.setattr(transformers.Trainer, name, signalled)
            status, output = train(*FLAGS, "--resume", task=task)
        assert (status, len(calls)) == (138, 1) and f"saved at step {step} of 7" in output
    assert train(*FLAGS, "--resume", task=task)[0] == 0
    assert_same("trained", "whole")


def test_a_signal_to_every_process_of_two_ranks_with_workers_ends_in_a_checkpoint(train):
    train("--help", dataloader_num_workers=1, logging_steps=1, disable_tqdm=True, **SETTINGS)
    result = json.loads(Path("out/result.json").read_text())
    result["budget"]["gpus"] = 2
    Path("out/result.json").write_text(json.dumps(result))
    command = [sys.executable, "-u", "out/train.py", "--data", "causal-lm.jsonl", "--max-steps", "9999"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        assert any("'loss'" in line for line in process.stdout)
        for number in (signal.SIGUSR1, signal.SIGTERM):
            os.killpg(process.pid, number)
        output = process.stdout.read()
    assert process.returncode in (138, 143) and "Stopped and saved at step" in output
    assert list(Path("trained").glob("checkpoint-*/rng_state_1.pth"))
