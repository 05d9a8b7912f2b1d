"""What the terminal says about a search."""

import io
import sys

from rich.console import Console

from autofit.hardware.budget import Budget
from autofit.hardware.cards import find_card
from autofit.report import terminal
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


def printed(candidates, folder="out", setup=None, **keywords):
    result = SearchResult(
        budget=Budget(card=find_card("t4"), vram_bytes=14 * GIB),
        workload=Workload(model="org/model", task="causal-lm", seq_len=64),
        best=candidates[0],
        candidates=candidates,
        setup=setup or Setup(model={"dtype": "float16"}),
    )
    terminal.show(result, Console(file=(text := io.StringIO()), width=80), folder, **keywords)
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


def test_the_lines_for_a_script_of_ones_own_are_python_whatever_the_folder_is_called(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "recipe", None)
    for folder in ("it's \\ out\n", "autofit-out/a.b", "."):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / "recipe.py").write_text(f"load_model = training_arguments = lambda: {folder!r}")
        lines = [line.strip() for line in printed([fit("full", "full", 1, 0)], folder).splitlines()]
        at = lines.index("For a script of your own (the JSON lacks the dtype and the limit to one card):")
        del sys.modules["recipe"]
        sys.path[:] = [str(tmp_path)] if folder == "." else []
        exec("\n".join(lines[at + 1 : at + 3]), names := {})
        assert names["model"] == names["args"] == folder


def test_one_line_says_what_the_json_lacks():
    setup = Setup(
        model={"dtype": "float16", "quantization_config": {"load_in_4bit": True}},
        hooks={"chunked_loss": "chunked"},
        env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
        deepspeed={},
    )
    assert (
        "(the JSON lacks the dtype, 4-bit loading, the chunked loss, the allocator's expandable "
        "segments, the limit to one card and a launcher for DeepSpeed):"
    ) in " ".join(printed([fit("full", "full", 1, 0)], setup=setup).split())
