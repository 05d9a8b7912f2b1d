"""Replay recordings of PyTorch's CUDA allocator through the replica, and compare every address.

python benchmarks/allocator.py DATA/measurements/allocator/*.json.gz
"""

import gzip
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from checks import Check, at_least, at_most, conclude, parser_for

from autofit.trace.allocator import Block, CachingAllocator


class Score(NamedTuple):
    allocations: int
    reproduced: int
    reserved_bytes: int
    recorded_reserved_bytes: int


def restore(allocator: CachingAllocator, segment: dict[str, Any]) -> dict[int, Block]:
    """Add a segment that was there before the recording began, and return its live blocks by address."""
    rest = allocator.add_segment(segment["address"], segment["size"], segment["pool"] == "small")
    live = {}
    for address, size, *_ in sorted(segment["live_blocks"]):
        live[address] = allocator.claim(rest, address, size)
        rest = live[address].after
    return live


def replay(path: Path) -> Score:
    """The replica is told the sizes, and where the driver put each new segment. It stops at a miss."""
    recording = json.loads(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())
    events = recording["events"]
    segments = [address for action, address, *_ in events if action == "segment_alloc"]
    allocator = CachingAllocator(addresses=iter([*segments, 0]))
    live: dict[int, Block] = {}
    for segment in recording["initial_segments"]:
        live |= restore(allocator, segment)
    reproduced = 0
    for action, address, size, _ in events:
        if action == "alloc":
            live[address] = allocator.allocate(size)
            if live[address].address != address:
                break
            reproduced += 1
        elif action == "free_completed":
            allocator.free(live.pop(address))
    recorded = sum(segment["size"] for segment in recording["initial_segments"])
    recorded += sum(size for action, _, size, _ in events if action == "segment_alloc")
    return Score(sum(event[0] == "alloc" for event in events), reproduced, allocator.reserved_bytes, recorded)


def checks(path: Path) -> Iterator[Check]:
    score = replay(path)
    yield at_least(f"{path.name}: addresses reproduced", score.reproduced, max(score.allocations, 1), ",")
    yield at_most(
        f"{path.name}: reserved bytes off by",
        abs(score.reserved_bytes - score.recorded_reserved_bytes),
        0,
        ",",
    )


def main() -> Iterator[Check]:
    parser = parser_for(__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    options = parser.parse_args()
    for path in options.files:
        if options.only.search(path.name):
            yield from checks(path)


if __name__ == "__main__":
    conclude(main())
