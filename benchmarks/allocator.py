"""Replay recordings of PyTorch's CUDA allocator through the replica, and compare every address.

python benchmarks/allocator.py ../shared/measurements/allocator/*.json.gz
"""

import argparse
import gzip
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

from autofit.trace.allocator import Block, CachingAllocator


class Score(NamedTuple):
    allocations: int
    reproduced: int
    reserved_bytes: int
    recorded_reserved_bytes: int

    @property
    def is_exact(self) -> bool:
        return self.reproduced == self.allocations and self.reserved_bytes == self.recorded_reserved_bytes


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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", type=Path)
    scores = {path.name: replay(path) for path in parser.parse_args().files}
    for name, score in scores.items():
        print(
            f"{name}: {score.reproduced} of {score.allocations} addresses reproduced; "
            f"{score.reserved_bytes} bytes reserved, {score.recorded_reserved_bytes} recorded"
        )
    return int(not all(score.is_exact for score in scores.values()))


if __name__ == "__main__":
    sys.exit(main())
