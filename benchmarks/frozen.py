"""Compare today's dry runs with predictions that were frozen earlier, as a gate for changes to the dry run.

python benchmarks/frozen.py [--freeze COUNT] [--only REGEX]
"""

import json
from pathlib import Path
from typing import Any

from cases import draw

from autofit.errors import BadInput

FROZEN = Path(__file__).with_name("frozen.jsonl")
TOLERANCE = 0.001


def figures_of(candidate: Any) -> dict[str, int]:
    phases = {name: usage.allocated_bytes for name, usage in candidate.phases.items()}
    return {"allocated": candidate.allocated_bytes, "reserved": candidate.reserved_bytes, **phases}


def freeze(count: int, resolve: Any) -> None:
    with FROZEN.open("w", buffering=1) as file:
        for case in draw(count):
            try:
                resolved = resolve(case)
                (candidate,) = resolved.predict([resolved.space.plain()])
            except BadInput:
                continue
            if candidate.allocated_bytes:
                print(json.dumps({**case, "figures": figures_of(candidate)}), file=file)
