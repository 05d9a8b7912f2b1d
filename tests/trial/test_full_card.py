"""Every way in which a full card is worded is `gpu_oom`, from an exception and from the log alone."""

import signal

import pytest

from autofit.inject.events import Raised
from autofit.trial import failures

ASSERTION = 'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "/pytorch/c10/cuda/CUDACachingAllocator.cpp":1015'
BITSANDBYTES = "Error out of memory at line 380 in file /src/csrc/pythonInterface.cpp"
WORDINGS = [
    ASSERTION,
    BITSANDBYTES,
    "CUDA driver error: device not ready",
    "CUDA error: device not ready",
    "CUDA out of memory. Tried to allocate 20.00 MiB",
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
]


def outcome(status, log):
    return failures.from_exit(status, log, cgroup_killed=False).outcome


@pytest.mark.parametrize("text", WORDINGS)
def test_from_an_exception(text):
    error = Raised(classes=("RuntimeError", "Exception"), text=text)
    assert failures.from_error(error, "").outcome == "gpu_oom"


@pytest.mark.parametrize("text", WORDINGS)
def test_from_the_log(text):
    assert outcome(1, f"Traceback (most recent call last):\nRuntimeError: {text}\n") == "gpu_oom"
    assert outcome(1, f"[rank1]: torch.AcceleratorError: {text}\n  exitcode  : 1 (pid: 7)") == "gpu_oom"
    assert outcome(-signal.SIGABRT, f"terminate called after throwing\n  what():  {text}\n") == "gpu_oom"


def test_bitsandbytes_exits_in_the_middle_of_a_progress_bar():
    ending = failures.from_exit(1, f"  0%|     | 0/4 [00:00<?, ?it/s]{BITSANDBYTES}\n", cgroup_killed=False)
    assert (ending.outcome, ending.reason) == ("gpu_oom", "bitsandbytes ran out of VRAM")


@pytest.mark.parametrize(
    "log",
    [
        "Error invalid device ordinal at line 380 in file /src/csrc/pythonInterface.cpp",
        "OSError: the device not ready",
        "ValueError: CUDA out of memory is not a valid name",
        "UserWarning: lower the batch size if you see CUDA out of memory\nKeyError: 'labels'",
    ],
)
def test_other_words_are_a_crash(log):
    assert outcome(1, log) == "crashed"


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs POSIX signals")
def test_an_error_that_the_process_outlived_is_not_its_cause():
    assert outcome(-signal.SIGKILL, f"RuntimeError: {ASSERTION}") == "host_oom"
    assert outcome(0, f"RuntimeError: {ASSERTION}") == "crashed"
