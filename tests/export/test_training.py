"""Search with real trials, export, and train from the export."""

import json
import os
import re
import runpy
import shutil
import sys
import time

import psutil
import pytest
import tiny_models

import autofit
from autofit.tasks import TASKS

pytestmark = pytest.mark.slow

MEASURES = {
    "sequence-classification": "f1",
    "token-classification": "f1",
    "image-classification": "accuracy",
    "seq2seq": "chrf",
    "speech-seq2seq": "wer",
    "dpo": "reward_accuracy",
    "embedding": "retrieval_accuracy",
}


def losses(output):
    return [float(loss) for loss in re.findall(r"'loss': '?([\d.e+-]+)", output)]


def learn_quickly(folder):
    arguments = json.loads((folder / "training_args.json").read_text())
    (folder / "training_args.json").write_text(
        json.dumps(arguments | {"learning_rate": 0.01, "logging_steps": 5})
    )


def train_here(folder, data, monkeypatch, capsys):
    learn_quickly(folder)
    monkeypatch.setattr(
        sys, "argv", ["train.py", "--data", str(data), "--eval-data", str(data), "--max-steps", "30"]
    )
    runpy.run_path(str(folder / "train.py"), run_name="__main__")
    return capsys.readouterr().out


@pytest.mark.usefixtures("forked_whole_run")
@pytest.mark.parametrize("task", TASKS)
def test_each_task(task, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model, data = tiny_models.save(task, tmp_path / "model"), tiny_models.write_data(task, tmp_path)
    result = autofit.find(
        model,
        task=task,
        data=data,
        device="cpu",
        method="full",
        precision="fp32",
        effective_batch=8,
        max_trials=1,
        out="out",
    )
    assert (result.best.evidence, result.best.verified, result.data.samples) == (
        "measured",
        True,
        tiny_models.ROWS,
    )
    assert 0 < result.best.epoch_s / (tiny_models.ROWS / result.best.samples_per_s) < 1.001
    output = train_here(tmp_path / "out", data, monkeypatch, capsys)
    assert losses(output)[-1] < losses(output)[0]
    assert "eval_loss" in output
    scores = json.loads((tmp_path / "trained/scores.json").read_text())
    name = MEASURES.get(task, "perplexity")
    before, after = scores["before"][name], scores["after"][name]
    assert after < before if name in ("perplexity", "wer") else after > before
    assert f"{name}: " in output
    loading = re.search(r"(?s)```python\n(.*?)```", (tmp_path / "trained/README.md").read_text())[1]
    exec(loading, {})


def test_a_gpu_export_says_so_and_still_trains_on_a_cpu(tiny_gpt2, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    autofit.find(
        tiny_gpt2, gpu="A100", method="lora", precision="bf16", loss="chunked", effective_batch=8, out="out"
    )
    with pytest.warns(UserWarning, match="fitted for a GPU"):
        output = train_here(
            tmp_path / "out", tiny_models.write_data("causal-lm", tmp_path), monkeypatch, capsys
        )
    assert losses(output)[-1] < losses(output)[0]
    with pytest.raises(autofit.AutofitError, match="no GPU is here"):
        autofit.verify("out")


@pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed is installed on Linux only")
@pytest.mark.parametrize(
    "options",
    [{"zero": 2, "offload": "optimizer"}, {"zero": 3, "gpus": 2}],
    ids=["zero-2-offload", "two-ranks"],
)
def test_a_deepspeed_export_trains_from_another_folder_with_no_compiler_and_only_loopback(
    options, tiny_gpt2, tmp_path
):
    result = autofit.find(
        tiny_gpt2,
        device="cpu",
        method="full",
        precision="fp32",
        seq_len=16,
        effective_batch=8,
        batch_size=2,
        **options,
    )
    assert result.best.verified
    assert result.best.recipe["grad_accum"] == 4 // options.get("gpus", 1)
    folder = shutil.move(result.export(tmp_path / "out"), tmp_path / "moved")
    learn_quickly(folder)
    data = tiny_models.write_data("causal-lm", tmp_path)
    env = {**os.environ, "PATH": "", "TORCH_EXTENSIONS_DIR": str(tmp_path / "ops")}
    with (tmp_path / "log").open("w") as log:
        process = psutil.Popen(
            [sys.executable, folder / "train.py", "--data", data, "--max-steps", "20"],
            cwd=tmp_path,
            env=env,
            stdout=log,
            stderr=log,
        )
    listening = set()
    while process.poll() is None:
        try:
            for member in (process, *process.children(recursive=True)):
                listening |= {link.laddr.ip for link in member.net_connections() if link.status == "LISTEN"}
            time.sleep(0.2)
        except psutil.Error:
            continue
    output = (tmp_path / "log").read_text()
    assert "The trained model is in trained" in output, output
    assert losses(output)[-1] < losses(output)[0]
    assert listening <= {"127.0.0.1", "::1"}
