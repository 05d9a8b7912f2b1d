"""A failure is a verdict only where the budget caused it. NVML and the free RAM are made up; the processes are real."""

import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from autofit.devices.meter import Peak
from autofit.hardware.budget import Budget
from autofit.hardware.cards import find_card
from autofit.hardware.nvml import Gpu, Use
from autofit.hardware.resolve import Target
from autofit.sizes import GIB
from autofit.trial import contention
from autofit.trial.contention import Busy, Contention
from autofit.trial.failures import Ending
from autofit.trial.watch import Record

CARD_BYTES = 16 * GIB
GPU = Gpu(uuid="GPU-0", name="T4", capability=(7, 5), total_bytes=CARD_BYTES, free_bytes=CARD_BYTES)
TARGET = Target(Budget(card=find_card("t4"), vram_bytes=10 * GIB, ram_bytes=8 * GIB, headroom=0), gpus=(GPU,))


@pytest.fixture
def start():
    processes = []

    def started(code="input()"):
        processes.append(subprocess.Popen([sys.executable, "-S", "-c", code], stdin=subprocess.PIPE))
        return processes[-1].pid

    yield started
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture
def machine(monkeypatch, start):
    machine = SimpleNamespace(held={}, lists=True, free_ram=9 * GIB, trial=start(), other=start(), runs=0)

    def read_use(uuids):
        held = dict(machine.held)
        return [Use(CARD_BYTES - sum(held.values()), held if machine.lists else {}) for _ in uuids]

    monkeypatch.setattr(contention, "read_use", read_use)
    monkeypatch.setattr(contention, "free_ram_bytes", lambda: machine.free_ram)
    monkeypatch.setattr(contention, "_helpers", list)
    monkeypatch.setattr(contention, "POLL_S", 0.01)
    monkeypatch.setattr(contention, "_SETTLE_S", 0.01)
    return machine


def outcome_of(machine, trial, target=TARGET):
    def run():
        machine.runs += 1
        return trial()

    return Contention(machine.trial).undisturbed(target, run).ending.outcome


def ended(outcome, ram_bytes=GIB, context_bytes=None):
    peak = Peak(reserved_bytes=3 * GIB, context_bytes=context_bytes)
    return Record(events={0: [peak]}, ram_bytes={"training": ram_bytes}, ending=Ending(outcome))


@pytest.mark.parametrize("outcome", ["gpu_oom", "crashed"])
@pytest.mark.parametrize("lists", [True, False])
def test_a_process_that_fills_the_card_is_named(machine, outcome, lists):
    def trial():
        machine.held, machine.lists = {machine.other: 12 * GIB}, lists
        return ended(outcome)

    who = rf"\(pid {machine.other}, 12.0 GB\)" if lists else "another process"
    with pytest.raises(Busy, match=f"{who} left only 4.0 GB of the 10.0 GB of VRAM"):
        outcome_of(machine, trial)
    assert machine.runs == 1


@pytest.mark.parametrize("lists", [True, False])
def test_a_neighbour_that_leaves_the_budget_free_changes_no_verdict(machine, lists):
    def trial():
        machine.held, machine.lists = {machine.other: 5 * GIB, machine.trial: 10 * GIB}, lists
        time.sleep(0.2)
        del machine.held[machine.trial]
        return ended("gpu_oom", context_bytes=TARGET.budget.card.context_bytes)

    assert (outcome_of(machine, trial), machine.runs) == ("gpu_oom", 1)


def test_a_trial_is_repeated_where_the_other_process_has_gone(machine):
    def trial():
        if machine.runs > 1:
            return ended("fits")
        machine.held = {machine.other: 12 * GIB, machine.trial: 3 * GIB}
        time.sleep(0.5)
        machine.held = {}
        return ended("gpu_oom")

    assert (outcome_of(machine, trial), machine.runs) == ("fits", 2)


def test_a_trial_that_took_a_neighbours_memory_for_its_own_is_repeated(machine):
    def trial():
        machine.held, machine.lists = {machine.other: 5 * GIB}, False
        return ended("gpu_oom", context_bytes=5 * GIB) if machine.runs == 1 else ended("fits")

    assert (outcome_of(machine, trial), machine.runs) == ("fits", 2)


@pytest.mark.parametrize("virtual", [False, True])
def test_ram_that_another_process_took_is_no_verdict(machine, virtual):
    def trial():
        machine.free_ram = 2 * GIB
        return ended("host_oom", ram_bytes=2 * GIB)

    with pytest.raises(Busy, match=r"left only 2\.0 GB of the [89]\.0 GB of RAM"):
        outcome_of(machine, trial, Target(TARGET.budget, virtual=virtual))


@pytest.mark.parametrize(
    ("free_ram", "peak"), [(9 * GIB, 8 * GIB + 1), (7 * GIB, 8 * GIB + 1), (7 * GIB, GIB)]
)
def test_a_trial_over_the_ram_budget_or_far_from_the_end_of_the_ram_keeps_its_verdict(
    machine, free_ram, peak
):
    machine.free_ram = free_ram
    assert (outcome_of(machine, lambda: ended("host_oom", peak)), machine.runs) == ("host_oom", 1)


def times_out():
    time.sleep(1)
    return ended("timeout")


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs Linux's count of waiting time")
def test_a_timeout_on_a_core_that_others_keep_busy_is_no_verdict(machine, start):
    spin = f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])\nwhile True: pass"
    machine.trial, *_ = (start(spin) for _ in range(3))
    with pytest.raises(Busy, match=r"\(pid \d+\) kept the CPU"):
        outcome_of(machine, times_out)


@pytest.mark.slow
def test_a_trial_that_hangs_keeps_its_verdict(machine):
    assert (outcome_of(machine, times_out), machine.runs) == ("timeout", 1)
