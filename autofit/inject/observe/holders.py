"""What holds the card's memory at the peak, by the line that allocated it. torch's allocator keeps the stacks."""

import sys
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch

from autofit.facts import Holder
from autofit.hooks.upstream import wrap
from autofit.inject.batching.own_code import callers, is_own
from autofit.inject.observe.source import class_at

MOST_HOLDERS = 8
# A step of a large model has tens of thousands of events.
_MOST_EVENTS = 100_000
# Reading them takes up to a second, so a peak has to be this much higher than the last.
_HIGHER = 1.02
_TORCH, _OURS = str(Path(torch.__file__).parent), str(Path(__file__).parents[2])
# What IPython calls a notebook's cells.
_CELLS = ("<ipython-input-", "<timed ")

# A file, a line, and the class of the module whose forward pass it was.
Site = tuple[str, int, str | None]
_UNKNOWN: Site = ("", 0, None)


class Holders:
    def __init__(self) -> None:
        self.at_peak: Counter[Site] = Counter()
        self._peak_bytes = 0
        # A backward pass allocates in a thread that has no Python.
        self.backward: Site = _UNKNOWN
        torch.cuda._lazy_call(self._record)
        wrap("torch.autograd:backward", self._note_backward)

    def _record(self) -> None:
        torch.cuda.memory._record_memory_history("all", "alloc", "python", _MOST_EVENTS)

    def _note_backward(self, backward: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is threading.main_thread():
            frames = callers(sys._getframe(1), set())
            self.backward = _site(
                [{"filename": one.f_code.co_filename, "line": one.f_lineno, "name": ""} for one in frames]
            )
        return backward(*args, **kwargs)

    def look(self, peak_bytes: int) -> bool:
        """After a stretch of the run with this peak. Returns whether it was a new one."""
        if peak_bytes <= self._peak_bytes * _HIGHER:
            return False
        self._peak_bytes, snapshot = peak_bytes, torch.cuda.memory._snapshot()
        device = torch.cuda.current_device()
        live, events = dict(_blocks(snapshot, device)), snapshot["device_traces"][device]
        # Go back through the events, to the last moment at which the most was live.
        signs = {"alloc": -1, "free_completed": 1}
        changes = list(
            accumulate((signs.get(one["action"], 0) * one.get("size", 0) for one in events[::-1]), initial=0)
        )
        moment = len(events) - changes.index(max(changes))
        for event in reversed(events[moment:]):
            if event["action"] == "alloc":
                live.pop(event["addr"], None)
            elif event["action"] == "free_completed":
                live[event["addr"]] = event["size"], None
        made = {
            event["addr"]: event.get("frames", []) for event in events[:moment] if event["action"] == "alloc"
        }
        self.at_peak = self._by_site(
            {at: (size, made.get(at, frames)) for at, (size, frames) in live.items()}
        )
        return True

    def now(self) -> Counter[Site]:
        return self._by_site(dict(_blocks(torch.cuda.memory._snapshot(), torch.cuda.current_device())))

    def _by_site(self, blocks: Mapping[int, tuple[int, Any]]) -> Counter[Site]:
        sizes: Counter[Site] = Counter()
        for size, frames in blocks.values():
            sizes[_site(frames) if frames else _UNKNOWN if frames is None else self.backward] += size
        return sizes


def listed(sizes: Counter[Site]) -> tuple[Holder, ...]:
    """Each line once, with the module that has most of its bytes."""
    lines: Counter[tuple[str, int]] = Counter()
    modules: dict[tuple[str, int], str | None] = {}
    for (file, line, module), size in sizes.most_common():
        if file:
            lines[file, line] += size
            modules.setdefault((file, line), module)
    return tuple(
        Holder(file=file, line=line, module=modules[file, line], bytes=size)
        for (file, line), size in lines.most_common(MOST_HOLDERS)
    )


def _blocks(snapshot: Any, device: int) -> Iterator[tuple[int, tuple[int, Any]]]:
    for segment in (one for one in snapshot["segments"] if one["device"] == device):
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] != "inactive":
                yield address, (block["requested_size"], block.get("frames", []))
            address += block["size"]


@cache
def _is_users(file: str) -> bool:
    return file.startswith(_CELLS) or (
        is_own(None, file) and not _is_inner(file) and Path(file).suffix == ".py"
    )


def _is_inner(file: str) -> bool:
    return file.startswith((_TORCH, _OURS, "<")) and not file.startswith(_CELLS)


def _site(frames: Sequence[Mapping[str, Any]]) -> Site:
    """The frames come innermost first. Where the user has no line among them, a library's stands for it."""
    outside = [one for one in frames if not _is_inner(one["filename"])]
    found = next((one for one in outside if _is_users(one["filename"])), outside[0] if outside else None)
    forwards = [one for one in (*outside, *frames) if one["name"] == "forward"]
    module = class_at(forwards[0]["filename"], forwards[0]["line"]) if forwards else None
    return (found["filename"], found["line"], module) if found else _UNKNOWN
