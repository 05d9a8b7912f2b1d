"""A command's hooks, cards, children, log and secrets, in a trial and under `autofit run`."""

import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import virtual_card
from command_trials import opened, record_of

import autofit
from autofit.api import running
from autofit.api.results import Result
from autofit.errors import AutofitError
from autofit.hardware.budget import Budget
from autofit.hardware.cards import find_card
from autofit.hardware.machine import probe
from autofit.hardware.nvml import Gpu
from autofit.hooks import lookout, startup
from autofit.hooks.variables import cards_for
from autofit.inject.observe.observer import Observer
from autofit.process import tree
from autofit.programs.command import command_workload, stored
from autofit.result import Candidate, SearchResult
from autofit.setup import Setup
from autofit.trial import log

PYTHON = sys.executable
TOKEN = "hf_" + "aB3x" * 8
on_linux = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc")


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def export(*words, budget=None):
    best = Candidate(recipe={"method": "full", "batch_size": 1, "grad_accum": 4})
    found = SearchResult(
        budget=budget or Budget(),
        workload=stored(command_workload(words)),
        best=best,
        candidates=[best],
        setup=Setup(training={"per_device_train_batch_size": 1}),
        own_setup=Setup(training={"per_device_train_batch_size": 4}),
    )
    return Result(found).export("export")


WAYS_TO_LOSE_THE_HOOKS = f"""
{PYTHON} -I hooked.py; {PYTHON} -E hooked.py; {PYTHON} -S hooked.py
PYTHONPATH=$PYTHONPATH:broken {PYTHON} hooked.py 2>/dev/null
export PYTHONPATH=$PWD
{PYTHON} -m hooked
"""


@on_linux
def test_the_hooks_load_however_python_is_started(command, capfd):
    Path("hooked.py").write_text("import sys; print('autofit.inject.intercept' in sys.modules)")
    Path("broken").mkdir()
    Path("broken/sitecustomize.py").write_text("raise RuntimeError('no licence')")
    assert record_of("sh", "-c", WAYS_TO_LOSE_THE_HOOKS).log_end.split() == ["True"] * 5
    ended = command("run", export("sh", "-c", WAYS_TO_LOSE_THE_HOOKS))
    assert (ended.status, capfd.readouterr().out.split()) == (0, ["True"] * 5)
    assert "The changes were not applied" in ended.err  # It has no Trainer.


def test_a_python_without_the_hooks_is_stopped(command, capfd, monkeypatch):
    busy = ["env", "-i", PYTHON, "-c", "while True: pass"]
    monkeypatch.setattr(lookout, "_START_CPU_S", 0.3)
    with pytest.raises(AutofitError, match="without autofit's hooks"):
        record_of(*busy)
    assert command("run", export(*busy)).status == 3
    assert "the changes cannot be applied" in capfd.readouterr().err
    for words in (["estimate", "--device", "cpu"], ["run", "export"]):
        ended = command(*words, "--", *busy[:-1], "pass")
        assert (ended.status, "loaded autofit's hooks" in ended.err) == (3, True)


def test_a_hook_waits_for_the_end_of_a_module_that_is_being_imported(monkeypatch, tmp_path):
    seen = []
    Path("outer_one.py").write_text("import inner_one\nclass Trainer: pass")
    Path("inner_one.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    startup.when_imported(
        "inner_one", lambda _: startup.when_imported("outer_one", lambda outer: seen.append(outer.Trainer))
    )
    assert [__import__("outer_one").Trainer] == seen


HELPERS = "nohup sleep 300 >/dev/null & echo $! >&2; (setsid sleep 300 & echo $! >&2); sleep $0"


@on_linux
def test_a_trials_helpers_end_with_it():
    with opened("sh", "-c", HELPERS, "0") as (runner, trial):
        pids = runner._first_start(trial, "time").log_end.split()
        assert [tree.is_running(int(pid)) for pid in pids] == [False, False]


@pytest.mark.slow
@on_linux
@pytest.mark.parametrize(
    ("verb", "number"),
    [("estimate", signal.SIGKILL), ("run", signal.SIGKILL), ("run", signal.SIGTERM), ("run", 0)],
)
def test_no_child_outlives_autofit(verb, number, tmp_path):
    words = ["sh", "-c", HELPERS, "300" if number else "1"]
    ours = ["--device", "cpu"] if verb == "estimate" else [export(*words)]
    os.environ["HF_HUB_CACHE"] = str(tmp_path / "hub")
    process = subprocess.Popen([PYTHON, "-m", "autofit", verb, *ours, "--", *words], start_new_session=True)
    while sum(one.name() == "sleep" for one in tree.below(process.pid)) < 3:
        assert process.poll() is None
        time.sleep(0.1)
    children = tree.below(process.pid)
    os.killpg(process.pid, number)
    process.wait(60)
    end = time.monotonic() + 20
    while any(tree.is_running(one.pid) for one in children):
        assert time.monotonic() < end
        time.sleep(0.1)
    assert not Path("hub").exists()


def test_a_log_keeps_its_start_and_its_end():
    script = """
import os, time
print("first line")
for _ in range(20):
    print("waiting for the data\\n" * 50_000)
    time.sleep(0.02)
time.sleep(0.5)
raise SystemExit(f"it has {os.fstat(1).st_size} bytes")
"""
    kept = Path(record_of(PYTHON, "-c", script).log).read_text()
    most_bytes = 2 * (log.START_BYTES + log.END_BYTES)
    assert kept.startswith("first line\n") and kept.count("left out the middle") == 1
    assert len(kept) <= most_bytes and int(kept.split()[-2]) <= most_bytes


def test_a_trial_gets_its_secrets_and_keeps_none():
    os.environ["WANDB_API_KEY"] = "from-the-environment"
    script = "import os, sys; print(sys.argv[1:], os.environ['WANDB_API_KEY']); sys.exit(f'{len(sys.argv[2])} long')"
    with opened(PYTHON, "-c", script, "--hub_token", TOKEN, "db.password=hunter2") as (runner, trial):
        run = runner.trial(trial)
    assert not re.search(f"{TOKEN}|hunter2|from-the".encode(), pickle.dumps(run))
    assert (
        Path(run.candidate.log).read_text()
        == "['--hub_token', '<secret>', 'db.password=<secret>'] <secret>\n35 long\n"
    )
    assert stored(trial.workload).command[3:] == (
        "--hub_token",
        "<AUTOFIT_SECRET_1>",
        "db.password=<AUTOFIT_SECRET_2>",
    )
    assert "hf_" not in command_workload(["python", "a.py", "--token", TOKEN]).model


def test_run_says_how_to_pass_a_secret(command):
    folder = export("sh", "-c", 'echo "$1" > got', "--hub_token", TOKEN)
    assert [path for path in Path(folder).iterdir() if TOKEN in path.read_text()] == []
    refused = command("run", folder)
    assert (refused.status, "Set AUTOFIT_SECRET_1" in refused.err, Path("got").exists()) == (2, True, False)
    os.environ["AUTOFIT_SECRET_1"] = TOKEN
    assert TOKEN not in command("run", folder).err
    assert Path("got").read_text().strip() == TOKEN


def test_a_wrapper_cannot_undo_a_change_to_the_environment():
    script = "import os; os.environ['A'] = 'script'; print(os.environ['A'], os.environ['B'])"
    record = record_of("env", "B=wrapper", PYTHON, "-c", script, env={"A": "ours", "B": "ours"})
    assert record.log_end == "ours ours"


@pytest.mark.parametrize(
    ("cards", "asked", "given"),
    [
        ("GPU-a", "1", "GPU-a"),
        ("GPU-a", "0,1", "GPU-a"),
        ("GPU-a", None, "GPU-a"),
        ("GPU-a,GPU-b", "2,3", "GPU-a,GPU-b"),
        ("GPU-a,GPU-b", "1", "GPU-b"),
        ("GPU-a,GPU-b", "GPU-b", "GPU-b"),
        ("GPU-a", "", ""),
        ("", "1", ""),
    ],
)
def test_a_script_that_picks_cards_gets_the_trials(cards, asked, given):
    assert cards_for(cards.split(",") if cards else [], asked) == given


def test_run_shows_as_many_cards_as_the_trial_had(command, capfd, monkeypatch):
    gpus = [
        Gpu(
            uuid=f"GPU-{free}",
            index=index,
            name="Tesla T4",
            capability=(7, 5),
            total_bytes=15 * 2**30,
            free_bytes=free,
        )
        for index, free in enumerate((1, 3, 2))
    ]
    monkeypatch.setattr(running, "probe", lambda: probe().replace(gpus=tuple(gpus)))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    script = "import os; name = 'CUDA_VISIBLE_DEVICES'; print(os.getenv(name)); os.environ[name] = '0,2'; print(os.getenv(name))"
    budget = Budget(card=find_card("t4"), gpu=find_card("t4").name, vram_bytes=2**30)
    command("run", export("env", "CUDA_VISIBLE_DEVICES=7", PYTHON, "-c", script, budget=budget))
    assert capfd.readouterr().out.split() == ["1", "1"]
    refused = command("run", export(PYTHON, "-c", script, budget=budget.replace(gpus=4)))
    assert (refused.status, "--gpus 3" in refused.err) == (3, True)


@pytest.mark.parametrize(
    ("planned", "devices", "said"),
    [
        ("virtual", {"cpu"}, "it trains on the CPU"),
        ("cpu", {"mps"}, "it trains on mps"),
        ("cuda", {"cpu", "cuda"}, None),
        ("cpu", {"cpu"}, None),
    ],
)
def test_training_on_another_device_gets_no_verdict(planned, devices, said):
    plan = mock.Mock(device=planned)
    Observer(plan).check_devices(devices)
    assert (plan.refuse.call_args_list[0].args[0].partition(",")[0] if plan.refuse.called else None) == said


@pytest.mark.slow
def test_a_step_on_the_cpu_ends_a_trial_for_a_card():
    virtual_card.require()
    script = "import torch; w = torch.ones(1, requires_grad=True); o = torch.optim.SGD([w], 1); w.backward(); o.step()"
    result = autofit.estimate(command=[PYTHON, "-c", script], gpu="t4", device="virtual")
    assert result.outcome == "unsupported" and result.reason.startswith("it trains on the CPU")
