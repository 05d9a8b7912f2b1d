"""What only a machine with a card would meet. The virtual GPU stands in, and is taken for a real one."""

import errno
import fcntl
import json
import os
import subprocess
import sys

import pytest
import virtual_card

from autofit.api import card_test
from autofit.devices.virtual import card
from autofit.errors import BadInput
from autofit.hardware import constants
from autofit.hardware.budget import Budget
from autofit.hardware.cards import Measured, card_for, find_card
from autofit.hardware.machine import Gpu, probe
from autofit.hardware.nvml import visible
from autofit.hardware.resolve import resolve
from autofit.inject.events import Raised
from autofit.job import Job
from autofit.setup import Setup
from autofit.sizes import GIB, MIB
from autofit.trace.base import Work
from autofit.trace.timing import Hardware, expected_rates
from autofit.trial import failures
from autofit.trial.sandbox import refuse_to_escape

T4 = Gpu(uuid="GPU-1", index=1, name="Tesla T4", capability=(7, 5), total_bytes=15 * GIB, free_bytes=15 * GIB)
CONVERSION = (
    "We encountered some issues during automatic conversion of the weights. For details look at the report!"
)
NCCL = (
    "NCCL error in: ProcessGroupNCCL.cpp:1, unhandled cuda error (run with NCCL_DEBUG=INFO for details)\n"
    "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nCuda failure 2 'out of memory'"
)


@pytest.mark.parametrize(
    ("kind", "text", "logged", "outcome"),
    [
        (
            "RuntimeError",
            CONVERSION,
            "| CONVERSION | CUDA out of memory. Tried to allocate 1.00 GiB",
            "gpu_oom",
        ),
        ("RuntimeError", CONVERSION, "| CONVERSION | DefaultCPUAllocator: can't allocate memory", "host_oom"),
        ("RuntimeError", CONVERSION, "| CONVERSION | size mismatch", "crashed"),
        ("RuntimeError", "Triton Error [CUDA]: out of memory", "", "gpu_oom"),
        ("OutOfResources", "out of resource: shared memory, Required: 131072", "", "crashed"),
        ("RuntimeError", "FIND was unable to find an engine to execute this computation", "", "gpu_oom"),
        ("RuntimeError", "GET was unable to find an engine to execute this computation", "", "gpu_oom"),
        ("DistBackendError", NCCL, "", "gpu_oom"),
        (
            "RuntimeError",
            "[enforce fail at alloc_cpu.cpp:124] DefaultCPUAllocator: can't allocate memory",
            "",
            "host_oom",
        ),
        ("RuntimeError", "DataLoader worker (pid 77) is killed by signal: Killed. ", "", "host_oom"),
        (
            "RuntimeError",
            "DataLoader worker (pid 77) is killed by signal: Segmentation fault. ",
            "",
            "crashed",
        ),
        (
            "RuntimeError",
            "Allocation on device 0 would exceed allowed memory. (out of memory)",
            "",
            "gpu_oom",
        ),
        ("RuntimeError", "shape mismatch", "UserWarning: retrying after CUDA out of memory", "crashed"),
    ],
)
def test_an_exception_and_a_log_are_classified_alike(kind, text, logged, outcome):
    log = f"{logged}\nTraceback (most recent call last):\n  File 'train.py'\n{kind}: {text}\n"
    classes = (kind, "RuntimeError") if kind.endswith("Error") else (kind,)
    assert failures.from_error(Raised(classes, text), "", log).outcome == outcome
    assert failures.from_exit(1, log, cgroup_killed=False).outcome == outcome


def test_a_wrapped_failure_and_a_shells_status():
    chain = "torch.OutOfMemoryError: CUDA out of memory.\n\nThe above exception was the direct cause…\nValueError: no"
    assert failures.from_error(Raised(("ValueError",), "no", chain), "").outcome == "gpu_oom"
    assert failures.from_exit(137, "run.sh: line 2: Killed", cgroup_killed=False).outcome == "host_oom"
    assert failures.from_exit(139, "", cgroup_killed=False).reason == "it ended on SIGSEGV"


def test_cards_are_shown_by_index_except_where_cuda_may_count_otherwise():
    assert visible([T4]) == {"CUDA_VISIBLE_DEVICES": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    assert visible([T4.replace(uuid="MIG-2", index=None)])["CUDA_VISIBLE_DEVICES"] == "MIG-2"
    assert visible([])["CUDA_VISIBLE_DEVICES"] == "-1"


@pytest.mark.parametrize("program", ["srun", "/usr/bin/apptainer", "docker"])
def test_what_a_trial_cannot_watch_is_refused(program):
    with pytest.raises(BadInput, match="start autofit inside"):
        refuse_to_escape(program)


def test_cards_that_may_have_ecc_on_have_the_smaller_size():
    sizes = {
        name: find_card(name).memory_bytes // MIB for name in ("A5000", "A6000", "6000 Ada", "A6000 no ECC")
    }
    assert sizes == {"A5000": 22721, "A6000": 45496, "6000 Ada": 45496, "A6000 no ECC": 48569}
    assert find_card("4080").memory_bytes < 15.7 * GIB


def test_an_export_is_written_where_the_cache_has_no_locks(tmp_path, monkeypatch):
    from autofit.export.writing import locked

    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with locked(tmp_path):
        (tmp_path / "result.json").touch()
    assert os.listdir(tmp_path) == ["result.json"]  # noqa: PTH208


def test_children_are_not_forked_where_nvml_refuses_a_fork(monkeypatch):
    from autofit.process import children

    parent = os.getpid()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(children, "_nvml_starts", lambda: os.getpid() == parent)
    assert children.context.__wrapped__().get_start_method() == "spawn"


def test_later_predictions_use_the_constants_that_were_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOFIT_CACHE", str(tmp_path))
    machine = probe().replace(gpus=(T4,), driver_version="580.1")
    measured = Measured(context_bytes=200 * MIB, half_tflops=40, pageable_gbs=3)
    constants.keep(card_for(T4)[0], machine, measured)
    for job in (Job(model=""), Job(model="", gpu="t4", device="virtual")):
        budget = resolve(job, machine, runs_trials=False).budget
        hardware = Hardware.of(budget, Setup())
        assert budget.context_bytes(Setup()) == 200 * MIB
        assert hardware.flops(Work("matmul", 2, 1, ())) == pytest.approx(40e12)
        assert hardware.transfer_bytes_per_s["copy"] == 3e9
    for other, job in (
        (machine.replace(driver_version="590.1"), Job(model="")),
        (machine, Job(model="", gpu="4090")),
    ):
        assert resolve(job, other, runs_trials=False).budget.card.measured == Measured()


def test_no_rate_is_kept_where_one_is_no_cards():
    t4 = find_card("t4")
    usual = expected_rates(t4).replace(context_bytes=200 * MIB)
    kept = [
        {one.name for one in card_test._constants(t4, rates) if one.kept}
        for rates in (usual, usual.replace(half_tflops=9e3))
    ]
    assert {"half_tflops", "pinned_gbs"} < kept[0] and kept[1] == {"context_bytes"}


def test_with_no_card_nothing_is_tested():
    assert "no NVIDIA card" in card_test.run_card_test(probe().replace(gpus=()), None).skipped


@pytest.mark.slow
def test_the_card_test_compares_and_keeps(tmp_path):
    """Its first cases, with no second virtual card inside the first."""
    virtual_card.require()
    script = """
import sys
from autofit.api import card_test
from autofit.hardware.cards import Measured
from autofit.hardware.machine import probe
from autofit.search.program import Progress
card_test._CASES = card_test._CASES[:2] + card_test._CASES[-1:]
card_test.virtual_card.why_unavailable = lambda: "it is left out"
card_test.ForkLauncher.measure = lambda _: Measured()
print(card_test.run_card_test(probe(), Progress()).model_dump_json())
"""
    env = card.startup_environment() | card.card_environment(Budget(card=find_card("4090")), tmp_path)
    env |= {"AUTOFIT_CACHE": str(tmp_path / "cache"), "AUTOFIT_VIRTUAL_CONTEXT_BYTES": str(300 * MIB)}
    ran = subprocess.run([sys.executable, "-c", script], env=os.environ | env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    report = json.loads(ran.stdout)
    assert [case["outcome"] for case in report["cases"]] == ["failed", "passed", "skipped"], report["cases"]
    first = report["cases"][0]
    assert "no trainable weight changed" in first["reason"]  # This card computes nothing.
    assert first["predicted"]["allocated_bytes"] == pytest.approx(
        first["measured"]["allocated_bytes"], rel=0.02
    )
    assert [(one["name"], one["measured"]) for one in report["constants"] if one["kept"]] == [
        ("context_bytes", 300 * MIB)
    ]
