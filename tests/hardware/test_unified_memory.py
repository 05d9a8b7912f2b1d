"""Verdicts, searches and `doctor` where the GPU takes the machine's RAM."""

import json

import model_configs
import pytest
from jobs import resolved_job

from autofit.cli import doctor
from autofit.hardware.budget import Budget
from autofit.hardware.cards import find_card
from autofit.result import Usage, judge, load_ratio
from autofit.search.ranking import load
from autofit.sizes import GIB

SHARED = Budget(card=find_card("GB10"), vram_bytes=100 * GIB, ram_bytes=100 * GIB, headroom=0)


def usage(vram_gb, ram_gb):
    return Usage(vram_bytes=vram_gb * GIB, ram_bytes=ram_gb * GIB)


@pytest.mark.parametrize(
    ("vram_gb", "ram_gb", "outcome"), [(60, 40, "fits"), (60, 41, "gpu_oom"), (41, 60, "host_oom")]
)
def test_vram_and_ram_must_fit_together(vram_gb, ram_gb, outcome):
    assert judge(usage(vram_gb, ram_gb), SHARED)[0] == outcome
    assert load_ratio(usage(vram_gb, ram_gb), SHARED) == (vram_gb + ram_gb) / 100
    assert judge(usage(vram_gb, ram_gb), SHARED.replace(card=find_card("H200")))[0] == "fits"


def test_the_reason_names_the_budget_that_is_too_small():
    assert judge(usage(110, 10), SHARED)[1] == "needs 120.0 GB of unified memory, 20.0 GB over the limit"
    capped = SHARED.replace(vram_bytes=50 * GIB)
    assert judge(usage(60, 10), capped) == ("gpu_oom", "needs 60.0 GB of VRAM, 10.0 GB over the limit")


def test_the_planner_counts_both(tmp_path):
    resolved = resolved_job(model_configs.write("deep", tmp_path), gpu="GB10", ram="8GB", method="full")
    planner = resolved.estimator.planner
    planner.estimate([resolved.space.grid("full")[0][0]])
    ((_, coarse),) = planner.known()
    loads = [load(estimate, resolved.budget) for estimate in planner.estimates()]
    assert loads == pytest.approx(coarse.peaks().sum(axis=0) / resolved.budget.ram_limit_bytes)


def test_doctor_names_a_dropped_card(command, monkeypatch):
    machine = doctor.probe().replace(gpus=(), dropped_gpus=("GPU 0 is not used.",))
    monkeypatch.setattr(doctor, "probe", lambda: machine)
    assert "GPU 0 is not used." in json.loads(command("doctor", "--json").out)["problems"]
