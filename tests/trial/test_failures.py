"""Each way to die: caused for real where a CPU can, and by the library's own words where it cannot."""

import sys
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest
import torch
from jobs import resolved_job

from autofit.devices.base import DEVICES
from autofit.errors import AutofitError
from autofit.inject.events import Raised
from autofit.process.deadline import Deadline
from autofit.registry import registry
from autofit.result import Candidate
from autofit.setup import OWN_TASK, Builder
from autofit.trial import failures
from autofit.trial.launchers import ForkLauncher
from autofit.trial.run import Trial
from autofit.trial.runner import Runner

linux = pytest.mark.skipif(sys.platform != "linux", reason="causes the failure by Linux's means")


@pytest.fixture
def trial(monkeypatch, tiny_gpt2):
    def run(device=None, time_limit_s=300, own=None, **options):
        case = resolved_job(tiny_gpt2, device="cpu", seq_len=16, **options)
        if device:
            monkeypatch.setitem(DEVICES, "cpu", f"faulty_devices:{device}")
        recipe = case.space.plain()
        with closing(Runner(ForkLauncher(case.target, Deadline()), time_limit_s)) as runner:
            workload = case.workload.replace(builder=own, task=OWN_TASK) if own else case.workload
            return runner.trial(
                Trial(case.space.blank(recipe), workload, case.space.setup(recipe), case.target)
            ).candidate

    return run


@pytest.mark.slow
@linux
@pytest.mark.parametrize(
    ("device", "outcome", "words"),
    [
        ("Killed", "host_oom", "SIGKILL"),
        ("BusError", "crashed", "/dev/shm"),
        ("Greedy", "host_oom", "refused more RAM"),
        ("Buggy", "crashed", "KeyError"),
    ],
)
def test_real_deaths(trial, device, outcome, words):
    candidate = trial(device)
    assert (candidate.outcome, candidate.evidence) == (outcome, "measured")
    assert words in candidate.reason
    assert (candidate.log is not None and Path(candidate.log).stat().st_size > 0) == (outcome == "crashed")


@pytest.mark.slow
def test_a_hang(trial):
    candidate = trial("Hangs", time_limit_s=2)
    assert candidate.outcome == "timeout"
    assert "--trial-timeout" in candidate.reason


@pytest.mark.slow
@linux
def test_a_full_disk_is_reported_as_such(trial):
    with pytest.raises(AutofitError, match=r"disk .* is full"):
        trial("FullDisk")


@pytest.mark.slow
@linux
def test_one_of_two_ranks_running_out_ends_the_trial(trial):
    assert trial("SecondRankRunsOut", gpus=2).outcome == "gpu_oom"


@pytest.mark.parametrize(
    ("scale", "words"), [(float("nan"), "the loss is nan"), (0.0, "no trainable weight changed")]
)
def test_a_run_that_does_not_learn_does_not_fit(trial, scale, words):
    own = Builder(
        lambda: torch.nn.Linear(4, 4),
        lambda size, _: torch.ones(size, 4),
        lambda model, x: model(x).sum() * scale,
    )
    candidate = trial(own=own)
    assert candidate.outcome == "diverged"
    assert words in candidate.reason


RUNTIME = ("RuntimeError", "Exception")


@pytest.mark.parametrize(
    ("classes", "text", "outcome"),
    [
        (
            ("OutOfMemoryError", *RUNTIME),
            "CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has a total",
            "gpu_oom",
        ),
        (RUNTIME, "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "gpu_oom"),
        (RUNTIME, "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "gpu_oom"),
        (RUNTIME, "cuDNN error: CUDNN_STATUS_ALLOC_FAILED", "gpu_oom"),
        (
            ("DistBackendError", *RUNTIME),
            "NCCL error in: NCCLUtils.cpp, unhandled cuda error\nCuda failure 2 'out of memory'",
            "gpu_oom",
        ),
        (("AcceleratorError", *RUNTIME), "CUDA error: out of memory\nCUDA kernel errors might be", "gpu_oom"),
        (RUNTIME, "CUDA driver error: out of memory", "gpu_oom"),
        (("MemoryError", "Exception"), "", "host_oom"),
        (RUNTIME, "CUDA error: an illegal memory access was encountered", "crashed"),
        (RUNTIME, "CUDA error: device-side assert triggered", "crashed"),
        (RUNTIME, "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm(", "crashed"),
        (("ValueError", "Exception"), "CUDA out of memory is not a valid name", "crashed"),
    ],
)
def test_the_libraries_own_words(classes, text, outcome):
    assert failures.from_error(Raised(classes=classes, text=text), "").outcome == outcome


def test_a_pinning_failure_is_the_hosts_and_is_retried_unpinned():
    frames = (
        'Traceback:\n  File "cuda_accelerator.py", line 1, in pin_memory\n    return tensor.pin_memory()\n'
    )
    ending = failures.from_error(
        Raised(classes=RUNTIME, text="CUDA error: out of memory", traceback=frames), ""
    )
    assert (ending.outcome, ending.reason) == ("host_oom", "host memory could not be pinned")
    assert (
        registry().strategies["pin_memory"].remedy("on", Candidate(recipe={}, outcome=ending.outcome))
        == "off"
    )


@linux
def test_a_cgroups_kill_is_told_from_the_kernels_and_read_through_the_launcher():
    assert "cgroup" in failures.from_exit(-9, "", cgroup_killed=True).reason
    log = "  exitcode  : -15 (pid: 8)\nRoot Cause (first observed failure):\n  exitcode  : -9 (pid: 7)"
    assert failures.from_exit(1, log, cgroup_killed=False).outcome == "host_oom"
    assert failures.from_exit(-11, "", cgroup_killed=False).reason == "it ended on SIGSEGV"


@pytest.mark.slow
def test_a_step_that_a_fused_optimizer_skips_is_not_counted():
    """accelerate reports no skip then, since the optimizer's step is called all the same."""
    from autofit.inject.observe.driver import Driver

    weight, scaler = torch.nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu")
    optimizer, observer = torch.optim.AdamW([weight], fused=True), mock.Mock(has_trace=False)
    observer.has_enough_steps.return_value = False
    driver = Driver(observer, 1, saves=False)
    driver.trainer = mock.Mock(accelerator=mock.Mock(scaler=scaler, optimizer_step_was_skipped=False))
    for gradient, applied in ((float("inf"), False), (1.0, True)):
        driver.on_step_begin(None)
        optimizer.zero_grad()
        scaler.scale(weight.sum() * gradient).backward()
        scaler.step(optimizer)
        scaler.update()
        driver.on_step_end(None, None, mock.Mock())
        observer.stepped.assert_called_with(1, applied)
