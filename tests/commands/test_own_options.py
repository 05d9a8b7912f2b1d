"""A loop is searched by its own options, which a run confirms, and else from inside."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from loop_lab import ForkedLauncher, judged

import autofit
from autofit.inject.arguments import changed_command
from autofit.inject.events import Setting
from autofit.setup import Setup

pytestmark = pytest.mark.slow

# A sample takes 96 MB of activations, and so the batch of 16 does not fit in 1.25 GB.
LOOP = """
import torch
from torch import nn
norm = {norm}
blocks = [nn.Sequential(nn.Linear(8, 1024), nn.GELU(), nn.Linear(1024, 8), norm()) for _ in range(12)]
model = nn.Sequential(*blocks).cuda()
optimizer = torch.optim.SGD(model.parameters(), {rate})
for step in range(50):
    for _ in range(accumulation):
        out = model(torch.ones(size, 1024, 8, device="cuda"))
        ({loss}).backward()
    optimizer.step(); optimizer.zero_grad()
"""
ARGPARSE = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("-b", "--batch-size", type=int, default=16)
parser.add_argument("--grad-accum", type=int, default=1)
parser.add_argument("--checkpointing-steps", type=int, default=1)
args = parser.parse_args()
size, accumulation = args.batch_size, args.grad_accum
"""
GLOBALS = """
import sys
batch_size, accumulation = 16, 1
globals().update({word[2:].split("=")[0]: int(word.split("=")[1]) for word in sys.argv[1:]})
size = batch_size
"""
CLICK = """
import click
@click.command()
@click.option("--batch-size", default=16)
@click.option("--accum-steps", default=1)
def main(batch_size, accum_steps): exec(LOOP, {"size": batch_size, "accumulation": accum_steps})
main(standalone_mode=False)
"""
FILE = """
import json, sys
config = json.load(open(sys.argv[1]))
size, accumulation = config["data"]["bs"], config["accumulate"]
"""


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def loop(norm="nn.Identity", rate="0.1", loss="out.mean() / accumulation"):
    return LOOP.format(norm=norm, rate=rate, loss=loss)


def find(script, *words, **options):
    result = judged(autofit.find, script, *words, vram="1.25GB", pin={"allocator": "default"}, **options)
    assert ForkedLauncher.starts <= 6
    return result._document


@pytest.mark.parametrize(
    ("script", "words", "typed"),
    [
        (ARGPARSE + loop(), ["-b", "16"], "-b 8 --grad-accum 2"),
        (GLOBALS + loop(), [], "--batch_size=8 --accumulation=2"),
        (f"LOOP = {loop()!r}{CLICK}", [], "--batch-size 8 --accum-steps 2"),
    ],
    ids=["argparse", "variables", "click"],
)
def test_the_answer_is_the_command_to_type(script, words, typed):
    result = find(script, *words)
    assert (" ".join(result.command[2:]), result.setup.hooks) == (typed, {})


def test_a_config_file_gets_an_edited_copy_and_stays_as_it_is(command):
    Path("run.json").write_text(own := '{"data": {"bs": 16},   "accumulate": 1}')
    find(FILE + loop(), "run.json", out="out")
    assert Path("run.json").read_text() == own
    assert Path("out/fitted-run.json").read_text() == '{"data": {"bs": 8},   "accumulate": 2}'
    assert "train.py out/fitted-run.json" in command("show", "out").words


def test_an_option_that_no_name_suggests_can_be_named():
    script = ARGPARSE.replace("batch-size", "width").replace("batch_size", "width") + loop()
    assert find(script, option="batch=width").command[2:] == ("--width", "8", "--grad-accum", "2")


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (ARGPARSE + loop(norm="lambda: nn.BatchNorm1d(1024)"), "a batch norm takes"),
        (ARGPARSE + loop(loss="(out[:, 0] @ out[:, 1].T).logsumexp(1).mean()"), "its samples are compared"),
        (ARGPARSE + loop(rate="size / 100"), "its learning rate changes"),
        (ARGPARSE + loop(loss="out.mean()"), "does not divide its loss"),
        (ARGPARSE + "accumulation = 1" + loop(), "a step had 8 samples, and not 16"),
        (ARGPARSE + "size = 16" + loop(), "its micro-batch was 16, and not 8"),
        ("size, accumulation = 16, 1" + loop(), "no option for its batch size"),
    ],
    ids=["batch norm", "negatives", "rate", "undivided", "no accumulation", "ignored", "no options"],
)
def test_the_batch_stays_where_the_training_would_change_and_the_blocks_are_checkpointed(script, reason):
    result = find(script)
    assert (result.best.recipe["batch_size"], result.setup.arguments) == (16, {})
    assert "checkpointing" in result.setup.hooks
    assert any(reason in note for note in result.notes), result.notes


def test_a_batch_that_is_freed_may_shrink_without_accumulation():
    result = find(ARGPARSE + loop(norm="lambda: nn.BatchNorm1d(1024)"), effective_batch="any")
    assert result.command[2:] == ("--batch-size", "8")


def test_the_lines_to_paste_need_no_autofit_and_an_export_sets_no_other_option(command):
    find("size, accumulation = 16, 1" + loop(), out="out", offload="optimizer", checkpointing="full")
    (pasted,) = [line.strip() for line in command("show", "out").out.splitlines() if "import recipe" in line]
    script = f"import sys; sys.modules['autofit'] = None\n{pasted}\nsize, accumulation = 2, 1"
    script += loop().replace(".cuda()", "").replace('"cuda"', '"cpu"').replace("range(50)", "range(1)")
    script += "assert blocks[0].is_recomputed and optimizer._optimizer_step_pre_hooks"
    subprocess.run([sys.executable, "-c", script], check=True)
    stored = json.loads((file := Path("out/result.json")).read_text())
    stored["setup"]["arguments"] = {"--trust-remote-code": ""}
    file.write_text(json.dumps(stored))
    assert "an export may not" in command("run", "out").err


def test_a_wrapper_gets_only_the_options_that_it_has_and_run_gives_its_script_the_rest(command, capfd):
    from own_training import fitted

    from autofit.programs.command import command_workload

    setup = Setup(script="train.py", arguments={"SIZE=": "4", "-b": "4", "--amp": "", "--accum=": "2"})
    words = ["SIZE=8", "sh", "run.sh"]
    assert changed_command(words, setup.replace(arguments={"SIZE=": "4", "-b": "4"}), {}) == [
        "SIZE=4",
        *words[1:],
    ]
    Path("train.py").write_text("import sys; print('given', *sys.argv[1:])")
    Path("run.sh").write_text(f"{sys.executable} train.py --size $SIZE -b 8 last")
    fitted(command_workload(words), setup, {}).export("out")
    assert command("run", "out").status == 0
    assert "given --size 4 -b 4 last --amp --accum=2" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("name", "value", "role"),
    [
        ("train.micro_batch_size", 4, "batch"),
        ("device-batch-size", 4, "batch"),
        ("batchSize", 4, "batch"),
        ("per_device_eval_batch_size", 4, "eval-batch"),
        ("trainer.accumulate_grad_batches", 1, "accumulation"),
        ("enable_activation_checkpointing", False, "checkpointing"),
        ("global_batch_size", 64, None),
        ("sample_batch_size", 4, None),
        ("checkpointing_steps", 500, None),
        ("batch_norm", True, None),
    ],
)
def test_a_name_suggests_one_role(name, value, role):
    roles = ("batch", "accumulation", "eval-batch", "checkpointing")
    assert [one for one in roles if Setting(name, name, value).could_be(one)] == [role] * bool(role)
