"""What the terminal says about a search."""

import io

import pytest
from rich.console import Console
from strategy_lab import apart

import autofit
from autofit.hardware.budget import Budget
from autofit.hardware.cards import find_card
from autofit.report import terminal, words
from autofit.result import Candidate, SearchResult
from autofit.setup import Setup, Workload
from autofit.sizes import GIB


def fit(label, method, speed, cost, ram_gb=2, batch=1):
    recipe = {"method": method, "batch_size": batch, "grad_accum": 8 // batch}
    figures = {
        "samples_per_s": speed,
        "ram_bytes": ram_gb * GIB,
        "vram_bytes": GIB,
        "lossy_cost": cost // 10 * 10,
    }
    return Candidate(recipe=recipe, label=label, cost=cost, gives_up=[f"something worth {cost}"], **figures)


def printed(candidates, **keywords):
    result = SearchResult(
        budget=Budget(card=find_card("t4"), vram_bytes=14 * GIB),
        workload=Workload(model="org/model", task="causal-lm", seq_len=64),
        best=candidates[0],
        candidates=candidates,
        setup=Setup(model={"dtype": "float16"}),
    )
    terminal.show(result, Console(file=(text := io.StringIO()), width=80), "out", **keywords)
    return text.getvalue()


def test_no_label_stands_twice_and_the_recipe_that_gives_up_least_is_named():
    rows = [
        fit("LoRA", "lora", 10, 100, batch=2),
        fit("LoRA", "lora", 9, 100),
        fit("full, 8-bit", "full", 6, 10),
    ]
    text = printed([*rows, fit("full, ZeRO-2", "full", 5, 1, ram_gb=190)])
    assert [line.split()[1] for line in text.splitlines() if line[:1].isdigit()] == ["LoRA", "full,", "full,"]
    assert [line[0] for line in text.splitlines() if line[:1].isdigit()] == [
        "1",
        "3",
        "4",
    ]  # As with --verbose.
    assert "#4 gives up least, at 50% of the winner's speed" in text
    assert "RAM is not judged: #4 needs 190" in text


def test_the_next_command_has_the_users_own_data():
    assert "out/train.py --data 'my notes.txt'" in printed([fit("full", "full", 1, 0)], data="my notes.txt")


@pytest.mark.slow
@pytest.mark.parametrize(
    "pins", [{"method": "lora", "loss": "standard"}, {"method": "full", "loss": "chunked"}], ids=str
)
def test_the_code_for_a_script_of_ones_own_runs(tiny_gpt2, tmp_path, pins):
    folder = tmp_path / "it's out"
    result = autofit.find(
        tiny_gpt2, device="cpu", predict=True, seq_len=8, out=folder, precision="fp32", **pins
    )
    run_pasted(
        code="\n".join(words.own_script_code(result._result, str(folder))),
        has_adapters=pins["method"] == "lora",
    )


@apart
def run_pasted(code, has_adapters):
    exec(code, names := {})
    assert names["args"].per_device_train_batch_size * names["args"].gradient_accumulation_steps == 32
    assert any(not weight.requires_grad for weight in names["model"].parameters()) == has_adapters
