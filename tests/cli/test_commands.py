import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import model_configs
import pytest


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--vram 11", "write --vram 11GB"),
        ("--gpu rtx3091", "3090"),
        ("--seq-len 2048", "128 positions; lower it, or pass --set n_positions=2048"),
        ("--zero 0 --offload all", "--offload all needs --zero 3"),
        ("--gpu t4 --precision bf16", "T4 has no bf16"),
        ("--method dora", "it takes full, lora, qlora"),
        ("--batch-size 5", "pass --effective-batch 30"),
        ("--batch-size 0", "a whole number"),
        ("--pin colour=red", "no strategy has that name"),
        ("--set n_layers=3", "no such key"),
        ("--task question-answering", "autofit.find(build"),
        ("--method lora --lora-targets nothing", "c_attn"),
        ("--data missing.csv", "missing.csv"),
        ("--job missing.yaml", "missing.yaml"),
        ("--out file/inside", "cannot be written"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(command, tiny_gpt2, tmp_path, flags, words):
    (tmp_path / "file").touch()
    ended = command(tiny_gpt2, "--predict", *flags.split())
    assert (ended.status, ended.out) == (2, "")
    (message,) = [line for line in ended.err.splitlines() if not line.endswith("…")]
    assert message.startswith("error: ")
    assert words in message
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A Hub on loopback that refuses everything, in the Hub's words."""

    class Refuses(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(403 if "gated" in self.path else 404)
            self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Refuses) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", address)
        monkeypatch.setattr(
            "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE",
            address + "/{repo_id}/resolve/{revision}/{filename}",
        )
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
        yield
        server.shutdown()


@pytest.mark.parametrize(
    ("model", "words"),
    [("org/gated", "is gated"), ("org/typo", "check the spelling"), ("./typo", "no file or folder")],
)
def test_a_model_that_is_not_to_be_had(command, hub, model, words):
    ended = command(model, "--vram", "8GB")
    assert ended.status == 2
    assert words in ended.err


def test_no_network(command):
    ended = command("org/never-downloaded", "--vram", "8GB")
    assert ended.status == 2
    assert "the Hub cannot be reached" in ended.err


@pytest.mark.slow
def test_remote_code_runs_only_with_the_flag(command, tmp_path):
    Path("model").mkdir()
    Path("model/config.json").write_text(
        json.dumps({"model_type": "odd", "auto_map": {"AutoConfig": "code.Config"}})
    )
    Path("model/code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    ended = command("estimate", "model")
    assert (ended.status, (tmp_path / "ran").exists()) == (2, False)
    assert "--trust-remote-code" in ended.err


def test_an_estimate_with_no_budget_fits(command, tiny_gpt2):
    ended = command("estimate", tiny_gpt2, "--json")
    data = json.loads(ended.out)
    assert (ended.status, data["schema"], data["outcome"], data["budget"]["ram_bytes"]) == (
        0,
        1,
        "fits",
        None,
    )
    plain = {
        "method": "full",
        "precision": "fp32",
        "batch_size": 1,
        "grad_accum": 1,
        "checkpointing": "off",
        "optimizer": "adamw",
        "zero": 0,
        "offload": "none",
    }
    assert plain.items() <= data["recipe"].items()


@pytest.mark.slow
def test_flags_win_over_the_job_file(command, tiny_gpt2):
    Path("job.yaml").write_text(
        f"\ufeffModel: {tiny_gpt2}\r\ngpu: t4\r\nseq-len: 16\r\ncheckpointing: off\r\nset: {{n_layer: 3}}\r\n",
        "utf-8",
    )
    data = json.loads(
        command("estimate", "--job", "job.yaml", "--seq-len", 32, "--set", "n_head=4", "--json").out
    )
    assert (data["budget"]["gpu"], data["workload"]["seq_len"]) == ("T4", 32)
    assert data["workload"]["overrides"] == {"n_layer": 3, "n_head": 4}


@pytest.mark.slow
def test_their_trainer_config_is_estimated_as_written(command, tiny_gpt2):
    Path("args.yaml").write_text(
        "per_gpu_train_batch_size: 4\ngradient_accumulation_steps: 3\nfp16: true\ngradient_checkpointing: true\n"
    )
    theirs = json.loads(command("estimate", tiny_gpt2, "--gpu", "t4", "--config", "args.yaml", "--json").out)
    flags = ["--batch-size", 4, "--effective-batch", 12, "--precision", "fp16", "--checkpointing", "full"]
    ours = json.loads(command("estimate", tiny_gpt2, "--gpu", "t4", *flags, "--json").out)
    assert (theirs["recipe"], theirs["allocated_bytes"]) == (ours["recipe"], ours["allocated_bytes"])
    smaller = json.loads(
        command(
            "estimate", tiny_gpt2, "--gpu", "t4", "--config", "args.yaml", "--batch-size", 1, "--json"
        ).out
    )
    assert (smaller["recipe"]["batch_size"], smaller["recipe"]["grad_accum"]) == (1, 3)


@pytest.mark.slow
def test_a_sweep_marks_impossible_points_and_keeps_text_as_text(command, tiny_gpt2):
    ended = command(
        "sweep",
        tiny_gpt2,
        "--gpu",
        "t4",
        "--vary",
        "seq-len=64,256",
        "--vary",
        "activation_function=relu,=1+1",
        "--out",
        "out",
    )
    rows = Path("out/sweep.csv").read_text().splitlines()
    assert ended.status == 0
    assert [row.split(",")[:4] for row in rows[1:3]] == [
        ["64", "relu", "predicted", "fits"],
        ["64", "'=1+1", "predicted", "unsupported"],
    ]
    assert "Largest seq_len that fits at activation_function=relu: 64" in ended.out


def test_a_measured_sweep(command, tiny_gpt2):
    ended = command(
        "sweep",
        tiny_gpt2,
        "--device",
        "cpu",
        "--vary",
        "batch-size=1,2",
        "--seq-len",
        16,
        "--measure",
        "--json",
    )
    points = json.loads(ended.out)["points"]
    assert [(point["values"], point["evidence"], point["outcome"]) for point in points] == [
        ({"batch_size": size}, "measured", "fits") for size in (1, 2)
    ]


@pytest.mark.slow
def test_verify_prints_predicted_beside_measured_for_each_phase(command, tiny_gpt2):
    assert command(
        tiny_gpt2, "--device", "cpu", "--predict", "--method", "qlora", "--seq-len", 16, "--out", "my recipe"
    ).out.endswith("autofit verify 'my recipe'\n")
    ended = command("verify", "my recipe")
    assert ended.status == 0
    assert "RAM predicted RAM measured" in ended.words
    assert [line.split()[0] for line in ended.out.splitlines()[-5:]] == [
        "load",
        "training",
        "evaluation",
        "save",
        "resume",
    ]


@pytest.mark.slow
def test_several_machines_are_predicted_with_their_communication(command, tmp_path):
    job = [
        model_configs.write("deep", tmp_path),
        "--gpu",
        "A100",
        "--method",
        "full",
        "--precision",
        "bf16",
        "--seq-len",
        128,
    ]
    one, two = (
        json.loads(command(*job, *more, "--json").out)["best"]
        for more in (["--gpus", 4], ["--gpus", 2, "--nodes", 2])
    )
    assert two["samples_per_s"] < one["samples_per_s"]
    assert two["recipe"]["batch_size"] * two["recipe"]["grad_accum"] * 4 == 32
    assert (
        "accelerate launch --config_file autofit-out/deep/accelerate_config.yaml"
        in command(*job, "--gpus", 2, "--nodes", 2).out
    )
    from accelerate.commands.config.config_args import load_config_from_file

    launch = load_config_from_file("autofit-out/deep/accelerate_config.yaml")
    assert (launch.num_machines, launch.num_processes) == (2, 4)


@pytest.mark.slow
def test_doctor(command, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    strategies = json.loads(command("doctor", "--json").out)["strategies"]
    assert strategies["method"]["qlora"] is None
    assert "CPU" in strategies["precision"]["fp16"]
    assert "full, lora, qlora" in command("doctor").out
