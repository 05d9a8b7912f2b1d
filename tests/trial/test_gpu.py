"""Real searches on CUDA, under a small cap. They need a card and no network."""

import model_configs
import pytest
from jobs import resolved_job

import autofit
from autofit.hardware.machine import probe
from autofit.predict.predictor import Predictor
from autofit.sizes import GIB

pytestmark = pytest.mark.gpu


@pytest.fixture
def deep(tmp_path):
    return model_configs.write("deep", tmp_path)


def test_a_capped_search_survives_a_real_oom_and_its_export_passes_a_whole_run(monkeypatch, deep, tmp_path):
    run = Predictor.run

    def far_too_low(self, requests, **keywords):
        answers = zip(requests, run(self, requests, **keywords), strict=True)
        return [
            [[value / 10 for value in row] for row in answer[:-1]]
            + [[2.0**-n for n in range(len(answer[-1]))]]
            if request.function.endswith(":coarse_estimate")
            else answer
            for request, answer in answers
        ]

    monkeypatch.setattr(Predictor, "run", far_too_low)
    result = autofit.find(deep, vram="4GB", device="cuda", method="lora", seq_len=1024, out=tmp_path / "out")
    assert result.trials[0].outcome == "gpu_oom"
    assert result.best.verified
    assert result.best.vram_bytes <= 4 * GIB * 0.95
    checked = autofit.verify(tmp_path / "out")
    assert checked.verified
    assert list(checked.phases) == ["load", "training", "evaluation", "save", "resume"]


@pytest.mark.parametrize(
    "pins",
    [
        {},
        {"precision": "fp16"},
        {"precision": "fp16", "checkpointing": "full", "loss": "chunked", "optimizer": "adamw-8bit"},
        {"method": "qlora", "precision": "fp16", "checkpointing": "offload"},
        {"precision": "fp16", "zero": 2, "offload": "optimizer", "pin": {"pin_memory": "on"}},
        {"precision": "fp16", "zero": 3, "offload": "all", "pin": {"allocator": "expandable"}},
    ],
    ids=str,
)
def test_predicted_against_measured(deep, pins):
    sweep = autofit.sweep(
        deep,
        {"batch_size": [2]},
        measure=True,
        device="cuda",
        vram="6GB",
        seq_len=512,
        effective_batch=4,
        **pins,
    )
    (point,) = sweep.points
    print(
        point.label,
        {
            name: (getattr(point.predicted, name), getattr(point, name))
            for name in ("allocated_bytes", "vram_bytes", "ram_bytes")
        },
    )
    assert point.outcome == "fits", point.reason
    assert point.allocated_bytes == pytest.approx(point.predicted.allocated_bytes, rel=0.05)
    assert point.vram_bytes <= point.predicted.vram_bytes * 1.1


def test_two_cards(deep):
    if len(probe().gpus) < 2:
        pytest.skip("needs two GPUs")
    assert resolved_job(deep, gpus=2).budget.here
    assert autofit.find(deep, gpus=2, vram="6GB", method="full", seq_len=256, max_trials=2).best.verified
