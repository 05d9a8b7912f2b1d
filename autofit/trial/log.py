"""Hold a trial's log to a size, while the trial appends to it."""

import os
from pathlib import Path

# The start shows how the program was set up, and the end why it stopped. Each has room for thousands of lines.
START_BYTES, END_BYTES = 2**18, 2**18
_GAP = b"\n[autofit left out the middle of this log]\n"


def shorten(log: Path) -> None:
    """It cuts between words, since a part of a secret would not be recognised."""
    if not log.exists() or log.stat().st_size <= 2 * (START_BYTES + END_BYTES):
        return
    with log.open("r+b", buffering=0) as file:
        start = file.read(START_BYTES).partition(_GAP)[0]
        kept_bytes = len(start) if len(start) < START_BYTES else max(start.rfind(b" "), start.rfind(b"\n"), 0)
        file.seek(-END_BYTES, os.SEEK_END)
        end = b"".join(file.read().split(maxsplit=1)[1:])
        file.truncate(kept_bytes)
    with log.open("ab") as file:
        file.write(_GAP + end)
