"""Every command and example in the docs runs, with tiny models under the well-known names."""

import json
import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import tiny_models
import virtual_card

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page.read_text() for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}


def blocks(page, language):
    return [
        code
        for kind, code in re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page], re.M | re.S)
        if kind in language
    ]


def commands(page):
    return [
        line for code in blocks(page, ("sh", "")) for line in code.splitlines() if line.startswith("autofit ")
    ]


@pytest.fixture
def stand_ins(tmp_path, monkeypatch, forked_whole_run):
    """A folder of a Hub model's name is found before the Hub is asked."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for name in ("gpt2-large", "distilgpt2"):
        tiny_models.save("causal-lm", tmp_path / name, n_positions=2048)
    tiny_models.save("masked-lm", tmp_path / "bert-base-cased")
    Path("notes.txt").write_text("the cat is good\nthe dog is bad\n" * 40)
    Path("reviews.csv").write_text("text,label\n" + "the cat is good,yes\nthe dog is bad,no\n" * 8)
    Path("lora.yml").write_text(
        "base_model: distilgpt2\nsequence_len: 64\nadapter: lora\nlora_target_linear: true\n"
    )
    Path("training_args.yaml").write_text("per_device_train_batch_size: 2\nfp16: true\n")
    Path("ds_config.json").write_text(
        json.dumps({"fp16": {"enabled": "auto"}, "zero_optimization": {"stage": 2}})
    )


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_commands(page, command, stand_ins):
    for line in commands(page):
        if "--device virtual" in line:
            virtual_card.require()
        ended = command(*shlex.split(line, comments=True)[1:])
        assert ended.status == 0, (line, ended.err)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This recipe may not fit here")
@pytest.mark.parametrize(
    ("code", "printed"),
    list(
        zip(
            blocks("python.md", ("python",)),
            ["'method': ", r"^\d+\n$", r"Largest seq_len that fits at full_attention=True: \d+"],
            strict=True,
        )
    ),
    ids=["train", "arguments", "reformer"],
)
def test_python_examples(code, printed, stand_ins, capsys):
    exec(code, {"__name__": "__main__"})
    assert re.search(printed, capsys.readouterr().out)


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        folder = ROOT if page == "README.md" else ROOT / "docs"
        for target in re.findall(r"\]\((?!http)([^)#]+)", text):
            assert (folder / target).exists(), (page, target)


@pytest.mark.slow
def test_the_example_strategy_is_searched_from_a_package_of_its_own(tiny_gpt2, tmp_path):
    name, module, kind = re.search(
        r'(\w+) = "([\w.]+):(\w+)"', blocks("strategies.md", ("toml",))[0]
    ).groups()
    (tmp_path / f"{module}.py").write_text(blocks("strategies.md", ("python",))[0])
    installed = tmp_path / "example-1.0.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Metadata-Version: 2.1\nName: example\nVersion: 1.0\n")
    (installed / "entry_points.txt").write_text(
        f"[autofit.strategies]\n{name} = {module}:{kind}\nbroken = no_such_module:Strategy\n"
    )
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    ended = subprocess.run(
        [
            sys.executable,
            "-m",
            "autofit",
            tiny_gpt2,
            "--gpu",
            "t4",
            "--json",
            "--method",
            "full",
            "--pin",
            "lean_eval=on",
        ],
        cwd=tmp_path,
        env=env,
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stderr
    result = json.loads(ended.stdout)
    assert result["best"]["recipe"]["lean_eval"] == "on"
    assert (
        result["setup"]["training"]["per_device_eval_batch_size"]
        == 1
        < result["best"]["recipe"]["batch_size"]
    )
    assert "no_such_module" in result["skipped"]["strategy broken"]


def test_the_architecture_shows_the_search_loop_as_it_is(repository):
    shown = re.search(r"(?s)```py\n(while True:.*?)```", (repository / "docs/architecture.md").read_text())[1]
    assert textwrap.indent(shown, " " * 8) in (repository / "autofit/search/loop.py").read_text()
