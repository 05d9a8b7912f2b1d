"""A trial's log: hold it to a size while the trial appends to it, show its end, and keep that of a failure."""

import os
import re
import uuid
from contextlib import suppress
from pathlib import Path

from autofit.cache_folder import cache_folder, write_whole

# The start shows how the program was set up, and the end why it stopped. Each has room for thousands of lines.
START_BYTES, END_BYTES = 2**18, 2**18
_GAP = b"\n[autofit left out the middle of this log]\n"
# More logs than one search can leave, and as many lines as show a traceback's last frames.
KEPT_LOGS, SHOWN_LINES = 50, 12
# A launcher's own traceback only says that its child has failed.
_ERROR_LINE = re.compile(
    r"^(\[rank\d+\]: )?(?!\S*(CalledProcess|ChildFailed))[\w.]*(Error|Exception)\b.*", re.MULTILINE
)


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


def text_of(log: Path) -> str:
    shorten(log)
    return log.read_bytes().decode(errors="replace") if log.exists() else ""


def end_of(log: str) -> str:
    """The last lines up to the program's own error, with each progress bar at its last state."""
    log = re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", log)
    if errors := list(_ERROR_LINE.finditer(log)):
        end = errors[-1].end()
        log = log[:end] + re.split(r"Traceback \(most|\n[WE]\d{4} ", log[end:])[0]
    lines = [line.rstrip().rpartition("\r")[2] for line in log.split("\n")]
    return "\n".join(line[:300] for line in [line for line in lines if line.strip(" ^~")][-SHOWN_LINES:])


def keep(text: str) -> str | None:
    """Where it is now kept; None if the cache is full. The oldest logs make room for it."""
    folder = cache_folder("logs", room_bytes=0)
    with suppress(OSError):
        logs = sorted(folder.glob("trial-*.txt"), key=lambda path: -path.stat().st_mtime_ns)
        for old in logs[KEPT_LOGS - 1 :]:
            old.unlink(missing_ok=True)
        write_whole(kept := folder / f"trial-{uuid.uuid4().hex[:8]}.txt", text.encode())
        return str(kept)
    return None
