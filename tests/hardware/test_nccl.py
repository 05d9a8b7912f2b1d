"""What is expected outside torch's allocator, beside github.com/MehranKeivanimehr/multi-gpu-systems-lab."""

import json
from pathlib import Path

import pytest

from autofit.hardware.budget import Budget
from autofit.hardware.cards import find_card
from autofit.setup import Setup
from autofit.sizes import GIB, MIB

RUNS = Path(__file__).parents[3] / "shared" / "measurements" / "sharded.jsonl"
SETUPS = {
    "none": Setup(),
    "ddp": Setup(),
    "deepspeed": Setup(deepspeed={"zero_optimization": {"stage": 2}}),
    "fsdp1": Setup(training={"fsdp": True, "fsdp_config": {"version": 1}}),
    "fsdp2": Setup(training={"fsdp": True}),
}


def expected_bytes(card, sharding, gpus, nodes=1):
    return Budget(card=find_card(card), gpus=gpus, nodes=nodes).context_bytes(SETUPS[sharding])


@pytest.mark.parametrize(
    ("card", "sharding", "gpus", "measured_mib"),
    [
        ("1080 ti", "none", 1, 178),
        ("1080 ti", "deepspeed", 2, 426),
        ("1080 ti", "deepspeed", 4, 836),
        ("1080 ti", "deepspeed", 6, 1032),
        ("1080 ti", "fsdp1", 6, 1558),
        ("titan rtx", "fsdp1", 2, 1136),
        ("a6000", "fsdp2", 1, 795),
        ("a6000", "deepspeed", 1, 1185),
        ("a6000", "deepspeed", 4, 711),
    ],
)
def test_it_is_above_what_was_measured_and_near_it(card, sharding, gpus, measured_mib):
    assert 0 < expected_bytes(card, sharding, gpus) / MIB - measured_mib < 450


@pytest.mark.parametrize("card", ["t4", "h100"])
def test_it_grows_with_the_ranks_and_is_bounded(card):
    sizes = [expected_bytes(card, "ddp", gpus) for gpus in (1, 2, 4, 8, 16)]
    assert sizes == sorted(set(sizes))
    assert (
        expected_bytes(card, "ddp", 8)
        < expected_bytes(card, "ddp", 8, 2)
        == expected_bytes(card, "ddp", 8, 1024)
    )
    assert expected_bytes(card, "deepspeed", 64, 1024) < 3.5 * GIB


def test_each_communicator_of_an_nvlink_board_counts():
    """github.com/NVIDIA/nccl/issues/964."""
    alone = expected_bytes("a100", "none", 1)
    assert expected_bytes("a100", "ddp", 2) - alone == 544 * MIB
    assert expected_bytes("a100", "deepspeed", 4) - alone == 2 * 688 * MIB


@pytest.mark.skipif(not RUNS.exists(), reason="the measurements in ../shared are not here")
def test_it_is_above_every_published_run():
    for row in map(json.loads, RUNS.read_text().splitlines()):
        whole, reserved = (row["measured"].get(key) for key in ("nvidia_smi_bytes", "reserved_bytes"))
        if not (whole and reserved):
            continue
        card, sharding = find_card(row["gpu"]), row["sharding"]
        if (
            row["source_name"] == "mgsl-a100"
        ):  # It asked NVML for a figure that includes the driver's reserve.
            whole -= card.box_gb * GIB - card.memory_bytes
        if (sharding, row["gpu_count"]) == ("ddp", 1):  # One communicator, which a Trainer would not make.
            sharding = "fsdp2"
        assert expected_bytes(row["gpu"], sharding, row["gpu_count"]) >= whole - reserved, row["run"]
