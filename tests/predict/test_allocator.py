"""The replica of the caching allocator: built cases, invariants, and recordings of the real one."""

import random
from itertools import pairwise
from pathlib import Path

import pytest

from autofit.sizes import MIB
from autofit.trace.allocator import Block, CachingAllocator, ExpandableAllocator, OutOfMemory

ROOT = Path(__file__).parents[2]
RECORDINGS = ROOT.parent / "shared" / "measurements" / "allocator"


@pytest.mark.parametrize(
    ("size", "allocated", "reserved"),
    [
        (1, 512, 2 * MIB),
        (MIB, MIB, 2 * MIB),
        (MIB + 1, MIB + 512, 20 * MIB),
        (10 * MIB - 512, 10 * MIB - 512, 20 * MIB),
        (10 * MIB, 10 * MIB, 10 * MIB),
        (10 * MIB + 1, 10 * MIB + 512, 12 * MIB),
        # A remainder of 1 MiB or less is not split off.
        (11 * MIB, 12 * MIB, 12 * MIB),
    ],
)
def test_a_first_request_is_rounded_and_given_a_segment(size, allocated, reserved):
    allocator = CachingAllocator()
    allocator.allocate(size)
    assert (allocator.allocated_bytes, allocator.reserved_bytes) == (allocated, reserved)


def test_the_smallest_block_that_fits_is_taken_and_then_the_lowest():
    allocator = CachingAllocator(addresses=iter([0, 300 * MIB, 200 * MIB]))
    for block in [allocator.allocate(size * MIB) for size in (60, 30, 30)]:
        allocator.free(block)
    assert [allocator.allocate(25 * MIB).address // MIB for _ in range(3)] == [200, 300, 0]


def test_neighbours_merge_but_segments_do_not():
    allocator = CachingAllocator()
    blocks = [allocator.allocate(4 * MIB) for _ in range(10)]
    for block in blocks[::2] + blocks[1::2]:
        allocator.free(block)
    allocator.free(allocator.allocate(20 * MIB))
    assert allocator.reserved_bytes == 40 * MIB
    allocator.allocate(40 * MIB)
    assert allocator.reserved_bytes == 80 * MIB


def test_at_the_cap_free_segments_are_released_and_the_request_is_retried():
    allocator = CachingAllocator(100 * MIB)
    allocator.free(allocator.allocate(60 * MIB))
    allocator.allocate(80 * MIB)
    assert (allocator.retries, allocator.reserved_bytes) == (1, 80 * MIB)


def test_a_live_block_pins_its_segment_unless_segments_are_expandable():
    def fragment(allocator):
        allocator.free(allocator.allocate(60 * MIB))
        allocator.allocate(2 * MIB)
        allocator.allocate(80 * MIB)
        return allocator.reserved_bytes

    with pytest.raises(OutOfMemory):
        fragment(CachingAllocator(100 * MIB))
    assert fragment(ExpandableAllocator(100 * MIB)) == 100 * MIB


def test_an_expandable_segment_unmaps_the_whole_pages_of_a_hole():
    allocator = ExpandableAllocator(140 * MIB)
    _, hole, _ = (allocator.allocate(size * MIB) for size in (10, 60, 10))
    allocator.free(hole)
    assert allocator.allocate(100 * MIB).address == 80 * MIB
    assert (allocator.retries, allocator.reserved_bytes) == (1, 140 * MIB)


def test_the_end_of_an_expandable_segment_is_taken_last():
    allocator = ExpandableAllocator()
    hole, _ = (allocator.allocate(size * MIB) for size in (30, 5))
    allocator.free(hole)
    assert allocator.allocate(4 * MIB).address == 0


@pytest.mark.parametrize("kind", [CachingAllocator, ExpandableAllocator])
@pytest.mark.parametrize("seed", range(8))
def test_random_requests_keep_the_invariants(kind, seed):
    chance, cap = random.Random(seed), 300 * MIB
    allocator = kind(cap)
    live: list[Block] = []
    for _ in range(600):
        if live and chance.random() < 0.45:
            allocator.free(live.pop(chance.randrange(len(live))))
            continue
        size = chance.randint(1, chance.choice([4096, MIB, 12 * MIB, 90 * MIB]))
        try:
            live.append(allocator.allocate(size))
        except OutOfMemory:
            continue
        assert size <= live[-1].size < size + MIB + 512
        live.sort(key=lambda block: block.address)
        assert all(low.address + low.size <= high.address for low, high in pairwise(live))
        assert sum(block.size for block in live) == allocator.allocated_bytes
        assert allocator.allocated_bytes <= allocator.reserved_bytes <= cap
    assert allocator.retries
    for block in live:
        allocator.free(block)
    allocator.empty_cache()
    assert allocator.allocated_bytes == allocator.reserved_bytes == 0


@pytest.mark.skipif(not RECORDINGS.is_dir(), reason="the recordings in ../shared are not here")
@pytest.mark.parametrize(
    "name", ["tiny-from-empty", "cs336-medium-train-ctx128", "cs336-medium-train-ctx1024"]
)
def test_every_recorded_address_is_reproduced(name, benchmark_module):
    checks = benchmark_module("allocator").checks(RECORDINGS / f"{name}.json.gz")
    assert [check.passed for check in checks] == [True, True]
