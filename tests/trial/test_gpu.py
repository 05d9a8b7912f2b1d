"""Real searches on CUDA, under a small cap. They run on a card where there is one, and else on the virtual GPU."""

import model_configs
import pytest

import autofit
from autofit.hardware.machine import probe
from autofit.predict.predictor import Predictor
from autofit.sizes import GIB

pytestmark = [pytest.mark.slow, pytest.mark.gpu]


@pytest.fixture
def deep(tmp_path):
    return model_configs.write("deep", tmp_path)


def test_a_capped_search_survives_a_real_oom_and_its_export_passes_a_whole_run(
    monkeypatch, deep, tmp_path, gpu
):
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
    result = autofit.find(deep, vram="4GB", method="lora", seq_len=1024, out=tmp_path / "out", **gpu)
    assert result.trials[0].outcome == "gpu_oom"
    assert result.trials[0].reason == "the allocator ran out of VRAM, in training"
    assert result.best.vram_bytes <= 4 * GIB * 0.95
    checked = autofit.verify(tmp_path / "out", device=gpu["device"])
    is_real = gpu["device"] == "cuda"
    for run in (result.best, checked):
        assert run.fits and run.whole_run
        assert (run.verified, run.evidence, run.ran_on) == (
            (True, "measured", "gpu") if is_real else (False, "predicted", "virtual-gpu")
        )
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
def test_predicted_against_measured(deep, pins, gpu):
    sweep = autofit.sweep(
        deep,
        {"batch_size": [2]},
        measure=True,
        **gpu,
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
    assert point.allocated_bytes == pytest.approx(
        point.predicted.allocated_bytes, rel=0.05 if point.ran_on == "gpu" else 0.01
    )
    assert point.vram_bytes <= point.predicted.vram_bytes * 1.1


def test_two_cards(deep, gpu):
    if len(probe().gpus) == 1:
        pytest.skip("needs two GPUs")
    best = autofit.find(deep, gpus=2, vram="6GB", method="full", seq_len=256, max_trials=2, **gpu).best
    assert best.whole_run and best.fits
