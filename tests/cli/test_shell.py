"""What scripts and shells get: JSON on errors, exit statuses, and completion."""

import json
import os
import subprocess
import sys
import threading

import pytest

from autofit.cli.completion import completions
from autofit.hardware.cards import all_cards, find_card


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("gpt2 --vram 11", "write --vram 11GB"),
        ("gpt2 --vrum 11GB", "No such option"),
        ("estimate ./missing", "no file or folder"),
        ("sweep ./missing --vary", "requires an argument"),
        ("verify", "Missing argument"),
        ("verify nowhere", "not an export"),
        ("run nowhere", "not an export"),
        ("show nowhere", "not an export"),
        ("export nowhere", "--row is missing"),
        ("doctor extra", "unexpected extra argument"),
        ("--seq-len 8 -- python train.py", "your own code decides that"),
    ],
)
def test_an_error_is_one_json_document(command, line, words):
    first, *rest = line.split()
    is_command = first in ("estimate", "sweep", "verify", "run", "show", "export", "doctor")
    ended = command(first, "--json", *rest) if is_command else command("--json", first, *rest)
    document = json.loads(ended.out)
    assert (ended.status, document["schema"], document["exit_status"]) == (2, 1, 2)
    assert words in document["error"]
    assert words in ended.err


def test_json_after_the_dashes_is_the_commands_own(command):
    assert command("--seq-len", 8, "--", "python", "train.py", "--json").out == ""


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt(), 130), (ZeroDivisionError("odd"), 3)])
def test_so_is_ctrl_c_or_a_bug(command, monkeypatch, tmp_path, error, status):
    def fail(*_):
        raise error

    monkeypatch.setattr("autofit.api.calls.find", fail)
    (tmp_path / "job.yaml").write_text("model: gpt2\njson: true\n")
    ended = command("--job", "job.yaml")
    assert ended.status == json.loads(ended.out)["exit_status"] == status


@pytest.mark.parametrize("name", ["find", "estimate"])
def test_time_that_runs_out_on_the_hub_gives_status_1(command, monkeypatch, name):
    answered = threading.Event()
    monkeypatch.setattr("autofit.api.calls.locate", lambda *_, **__: answered.wait())
    monkeypatch.setattr("autofit.predict.helper.expect", lambda *_: None)
    ended = command(name, "org/model", "--vram", "8GB", "--timeout", "0.1s", "--json")
    answered.set()
    assert ended.status == 1
    assert "--timeout 0.1s ran out" in json.loads(ended.out)["error"]


def as_bash_asks(line):
    words = f"autofit {line}".split(" ")
    return {
        "_AUTOFIT_COMPLETE": "complete_bash",
        "COMP_WORDS": " ".join(words),
        "COMP_CWORD": str(len(words) - 1),
    }


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("e", "estimate export"),
        ("--vr", "--vram"),
        ("gpt2 --vram 11GB --tok", "--tokenizer"),
        ("export out --r", "--row"),
        ("--gpu 309", "3090 3090-Ti"),
        ("verify out --gpu rtx309", "rtx3090 rtx3090ti"),
        ("gpt2 --method lora,q", "lora,qlora"),
        ("estimate gpt2 --loss ", "standard chunked"),
        ("gpt2 --pin attention=e", "attention=eager"),
        ("gpt2 --task d", "dpo"),
        ("gpt2 --device v", "virtual"),
        ("gpt2 --emit ax", "axolotl"),
        ("gpt2 --data ", ""),
        ("--gpu t4 -- python train.py --gpu ", ""),
        ("verify out -- python train.py --d", ""),
        ("-- ", ""),
    ],
)
def test_completion(command, monkeypatch, line, offered):
    for name, value in as_bash_asks(line).items():
        monkeypatch.setenv(name, value)
    assert command().words == offered


@pytest.mark.parametrize("typed", ["", "r", "4", "RTX4"])
def test_every_card_that_is_offered_is_known(typed):
    cards = {find_card(word).name for word in completions("gpu", typed, is_list=False)}
    assert "RTX 4090" in cards
    assert typed or len(cards) > 0.9 * len(all_cards())  # A name with no size may stand for two.


def test_completion_imports_no_heavy_library():
    ended = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "autofit"],
        env=os.environ | as_bash_asks("gpt2 --method ql"),
        capture_output=True,
        text=True,
    )
    assert ended.stdout.split() == ["qlora"]
    assert not {"torch", "transformers", "optuna", "numpy"} & set(ended.stderr.split())
