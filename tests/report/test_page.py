import html
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

from autofit.hardware.budget import Budget
from autofit.hardware.cards import find_card
from autofit.report import charts, words
from autofit.report.page import notebook_table, report_page
from autofit.result import Candidate, Effect, Figures, Moment, SearchResult
from autofit.setup import OWN_TASK, Setup, Workload
from autofit.sizes import GIB

GPU = Budget(vram_bytes=10 * GIB, ram_bytes=24 * GIB, card=find_card("GTX 1080 Ti"))
MARKUP = "\"'><script>alert(1)</script><img src=x>{{ 7 * 7 }}&amp;"


def predicted(label, vram_gb, speed, **changes):
    vram_bytes = int(vram_gb * GIB)
    return Candidate(
        recipe={"method": "lora", "batch_size": 4, "grad_accum": 8},
        label=label,
        vram_bytes=vram_bytes,
        reserved_bytes=vram_bytes - GIB // 2,
        allocated_bytes=vram_bytes - GIB,
        context_bytes=GIB // 2,
        ram_bytes=2 * GIB,
        samples_per_s=speed,
        peak_phase="backward",
        breakdown={"weights": 3 * GIB, "activations": vram_bytes - 4 * GIB},
        ram_breakdown={"libraries": 2 * GIB},
    ).replace(**changes)


def measured(prediction, **changes):
    figures = Figures(**{name: getattr(prediction, name) for name in Figures.model_fields})
    return prediction.replace(evidence="measured", ran_on="gpu", predicted=figures, **changes)


WINNER = measured(predicted("LoRA, fp16", 8, 20), vram_bytes=int(8.4 * GIB), samples_per_s=18, verified=True)
RUNNER_UP = predicted("QLoRA, fp16", 6, 12)
MISS = predicted("full, fp16", 14, None, outcome="gpu_oom", reason="needs 14.0 GB of VRAM")
CRASH = measured(
    predicted("full, ZeRO-2", 9, 5),
    outcome="crashed",
    reason="illegal memory access",
    log="logs/trial-2.log",
    vram_bytes=int(1.3 * GIB),
    samples_per_s=None,
)
FOUND = SearchResult(
    budget=GPU,
    workload=Workload(model="gpt2-large", task="causal-lm", seq_len=1024),
    parameters=774_000_000,
    best=WINNER,
    candidates=[WINNER, RUNNER_UP, MISS, CRASH],
    trials=[WINNER, CRASH],
    why=["The largest part is the activations."],
    effects=[
        Effect(
            label="checkpointing",
            flags="--checkpointing full",
            memory_bytes=-3 * GIB,
            ram_bytes=0,
            speed_ratio=0.7,
        ),
        Effect(label="full", flags="--method full", memory_bytes=6 * GIB, ram_bytes=GIB, speed_ratio=0.8),
    ],
    skipped={"--precision bf16": "this card has no bf16"},
    setup=Setup(
        model={"dtype": "float16"},
        peft={"peft_type": "LORA"},
        env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"},
    ),
    timeline=[
        Moment(phase=phase, breakdown={"activations": size * GIB, "weights": 3 * GIB, "inputs": 64})
        for phase, size in [
            ("forward", 1),
            ("forward", 3),
            ("backward", 4),
            ("backward", 2),
            ("optimizer", 0),
        ]
    ],
)
NOTHING_FITS = SearchResult(
    budget=GPU,
    workload=FOUND.workload,
    best=None,
    candidates=[MISS.replace(label="full, fp32", vram_bytes=200 * GIB), MISS],
    advice=["The nearest miss needs 14.0 GB of VRAM.", "--seq-len 512: then full, fp16 fits (predicted)"],
)


def named(text):
    """SearchResult with this text wherever a user or a library has a say."""
    best, crash = (
        WINNER.replace(label=text, gives_up=[text]),
        CRASH.replace(label=text, reason=text, log=text),
    )
    return FOUND.replace(
        workload=FOUND.workload.replace(model=text, overrides={"key": text}),
        best=best,
        candidates=[best, crash],
        trials=[best, crash],
        notes=[text],
        why=[text],
        by_hand=[text],
        skipped={text: text},
        effects=[FOUND.effects[0].replace(label=text, flags=text)],
        timeline=[Moment(phase=text, breakdown={text: GIB})],
    )


class Parsed(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.pieces = set(), [], []
        self.feed(source)
        self.text = " ".join(" ".join(self.pieces).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.pieces.append(data)


def sections(result):
    """The text of each of the page's sections, in order."""
    found = re.findall(r'<(header|section) id="(\w+)"[^>]*>(.*?)</\1>', report_page(result), re.DOTALL)
    return {name: Parsed(body).text for _, name, body in found}


def test_the_verdict_comes_first_and_the_commands_last():
    page = sections(FOUND)
    assert list(page) == [
        "verdict",
        "throughput",
        "step",
        "breakdown",
        "effects",
        "candidates",
        "trials",
        "train",
    ]
    assert words.verdict(FOUND) in page["verdict"]
    assert FOUND.why[0] in page["verdict"]
    assert "python train.py --data FILE" in page["train"]
    assert "model, args = recipe.load_model(), recipe.training_arguments()" in page["train"]
    assert "the JSON lacks the dtype" in page["train"]


def test_figures_say_where_they_come_from():
    page = sections(FOUND)
    assert "8.4 GB of 10.0 GB, measured" in page["verdict"]
    assert "Predicted" in page["step"] and "peak 7.0 GB" in page["step"]
    assert "VRAM, predicted: 8.0 GB of 10.0 GB" in page["breakdown"]
    assert "RAM, predicted: 2.0 GB of 24.0 GB" in page["breakdown"]
    assert "Predicted" in page["effects"] and "−3.0 GB – 30% slower" in page["effects"]
    assert "18 verified" in page["candidates"] and "12 predicted" in page["candidates"]
    assert "8.0 GB 8.4 GB +5% 2.0 GB 2.0 GB +0% 20 18 −10%" in page["trials"]


def test_markers_differ_in_shape_and_fill():
    dots = re.findall(r'class="dot".*?<(\w+) [^>]*class="mark \w+ (\w+)"', report_page(FOUND), re.DOTALL)
    assert dots[::-1] == [("circle", "measured"), ("circle", "predicted"), ("path", "predicted")]


@pytest.mark.parametrize("miss_gb", [14, 900])
def test_dots_lie_on_their_side_of_the_limit(miss_gb):
    sized = [(1, WINNER, 8 * GIB), (2, RUNNER_UP, 6 * GIB), (3, MISS, miss_gb * GIB)]
    chart = charts.scatter(sized, GPU.vram_bytes, GPU.vram_limit_bytes)
    winner, runner_up, miss = chart.dots
    assert 0 < runner_up.x < winner.x < chart.limit < chart.budget < miss.x < 100
    assert 0 < winner.y < runner_up.y < chart.floor < miss.y < 100
    assert chart.logarithmic == (miss_gb == 900)


def test_labels_of_dots_in_one_place_go_to_different_sides():
    chart = charts.scatter([(number, WINNER, 5 * GIB) for number in (1, 2, 3)], 10 * GIB, 9 * GIB)
    assert len({(dot.label.dx, dot.label.dy) for dot in chart.dots}) == 3


def test_the_stack_rests_on_the_weights_and_marks_the_phases():
    chart = charts.stack(FOUND.timeline)
    assert [layer.name for layer in chart.layers] == ["weights", "activations", "other"]
    assert [(phase.name, phase.start) for phase in chart.phases] == [
        ("forward", 0),
        ("backward", 40),
        ("optimizer", 80),
    ]
    assert (chart.peak_phase, chart.peak_x) == ("backward", 50)


@pytest.mark.parametrize("render", [report_page, notebook_table])
@pytest.mark.parametrize(
    "result", [named(MARKUP), NOTHING_FITS.replace(advice=[MARKUP, MARKUP, f"{MARKUP}: {MARKUP}"])]
)
def test_names_stay_text(render, result):
    page = Parsed(render(result))
    assert not page.tags & {"script", "img"}
    assert MARKUP in page.text


@pytest.mark.parametrize("render", [report_page, notebook_table])
def test_nothing_is_loaded_or_run(render):
    source = render(FOUND)
    page = Parsed(source)
    assert not page.tags & {"script", "link", "img", "image", "iframe", "object"}
    assert all(value.startswith("#") for name, value in page.attributes if name.endswith(("href", "src")))
    assert not [name for name, _ in page.attributes if name.startswith("on")]
    assert not re.search(r"url\(|@import|://", source)


def test_nothing_fits():
    page = sections(NOTHING_FITS)
    assert list(page) == ["verdict", "throughput", "breakdown", "candidates"]
    assert "Nothing fits. The nearest miss needs 14.0 GB" in page["verdict"]
    assert "--seq-len 512 then full, fp16 fits (predicted)" in page["verdict"]
    assert "VRAM, predicted: 14.0 GB of 10.0 GB" in page["breakdown"]
    assert NOTHING_FITS.advice[1] in notebook_table(NOTHING_FITS)


def test_interrupted():
    assert "Interrupted. Best so far" in sections(FOUND.replace(stopped="interrupted"))["verdict"]
    empty = NOTHING_FITS.replace(stopped="interrupted", candidates=[], advice=[])
    assert "No recipe had fitted yet" in sections(empty)["verdict"]
    assert "table" not in Parsed(notebook_table(empty)).tags


def test_a_crashed_trial_shows_its_reason_and_no_peak():
    page = sections(FOUND)
    assert "Crashed: illegal memory access The log is logs/trial-2.log 9.0 GB –" in page["trials"]
    assert "No peak is known for #4" in page["throughput"]
    assert "1.3 GB" not in report_page(FOUND) + notebook_table(FOUND)


@pytest.mark.parametrize("figures", [{}, {"vram_bytes": 8 * GIB, "samples_per_s": 3}])
def test_without_a_dry_run(figures):
    best = Candidate(recipe=WINNER.recipe, label="full", evidence="measured", **figures)
    page = sections(
        FOUND.replace(best=best, candidates=[best], trials=[best], why=[], effects=[], timeline=[])
    )
    assert list(page) == ["verdict", *["throughput"] * bool(figures), "candidates", "trials", "train"]
    assert "None" not in " ".join(page.values())


@pytest.mark.parametrize("ram_bytes", [3 * GIB, None])
def test_on_a_cpu_the_budget_is_ram(ram_bytes):
    best = RUNNER_UP.replace(vram_bytes=None, reserved_bytes=None)
    page = sections(
        FOUND.replace(budget=Budget(ram_bytes=ram_bytes), best=best, candidates=[best], trials=[])
    )
    assert "VRAM" not in " ".join(page.values())
    assert "peak RAM" in page["throughput"]
    assert ("budget 3.0 GB" in page["throughput"]) == bool(ram_bytes)
    assert "every figure on this page is predicted" in page["verdict"]


def test_several_machines():
    page = sections(FOUND.replace(budget=GPU.replace(gpus=4, nodes=2)))
    assert "VRAM per card" in page["verdict"] and "RAM per machine" in page["verdict"]
    assert "Effective batch 256" in page["verdict"]
    assert "accelerate launch" in page["train"]


def test_own_model():
    page = sections(FOUND.replace(workload=Workload(model="build", task=OWN_TASK, seq_len=64)))
    assert "autofit.load('.', build)" in page["train"]
    assert "script of your own" not in page["train"]


def test_the_notebook_table_leaves_the_theme_alone():
    source = notebook_table(FOUND)
    table = Parsed(source)
    assert "1 LoRA, fp16 4×8 8.4 GB 2.0 GB 18 yes verified" in table.text
    assert not table.tags & {"style", "html", "body"}
    assert not re.search(r"background|color: (?!inherit)", source)


# The page runs no script, so a page around it takes the measurements. A frame prefers the colour scheme that it is given.
MEASURE = """
<script>
onload = () => {
  document.body.textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(frame => {
    const page = frame.contentDocument, style = frame.contentWindow.getComputedStyle(page.body);
    const texts = [...page.querySelectorAll("svg text")].map(text => text.getBoundingClientRect()).filter(box => box.width);
    return {
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      background: Number(style.backgroundColor.match(/\\d+/)),
      ink: Number(style.color.match(/\\d+/)),
      shortest_text: Math.min(...texts.map(box => box.height)),
      clipped_texts: texts.filter(box => box.left < 0 || box.right > frame.clientWidth).length,
    };
  }));
};
</script>
"""


@pytest.mark.slow
def test_in_a_browser_on_a_narrow_screen(tmp_path):
    names = ("chromium", "chromium-browser", "google-chrome", "chrome")
    browser = next(filter(None, map(shutil.which, names)), None)
    if browser is None:
        pytest.skip("neither Chromium nor Chrome is on PATH")
    cases = [
        (FOUND, "light"),
        (FOUND, "dark"),
        (NOTHING_FITS, "light"),
        (named("/models/" + "x" * 200), "light"),
    ]
    frames = "".join(
        f'<iframe style="width: 360px; height: 9000px; color-scheme: {scheme}" srcdoc="{html.escape(report_page(result))}"></iframe>'
        for result, scheme in cases
    )
    (outer := tmp_path / "frames.html").write_text(f'<meta charset="utf-8">{MEASURE}{frames}', "utf-8")
    command = [
        browser,
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        f"--user-data-dir={tmp_path / 'profile'}",
        *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
        "--dump-dom",
        outer.as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    light, dark, *_ = seen = json.loads(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1])
    assert [(page["overflow"], page["clipped_texts"]) for page in seen] == [(0, 0)] * len(cases)
    assert all(page["shortest_text"] >= 12 for page in seen)
    assert light["background"] > 200 > 60 > light["ink"]
    assert dark["ink"] > 200 > 60 > dark["background"]
