"""The pieces of text that terminal output is made of. Colour only adds to what the characters already say."""

import os
import re
import shutil
import sys
from collections.abc import Sequence

from rich import box
from rich.console import Console, JustifyMethod, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from autofit.report.words import printable

WIDTH = 80


def stdout() -> Console:
    width = min(shutil.get_terminal_size().columns, 100) if sys.stdout.isatty() else WIDTH
    return Console(width=width, highlight=False)


def line(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style)


def indented(text: str) -> Padding:
    return Padding(line(text), (0, 0, 0, 2), expand=False)


def table_of(headings: Sequence[str], rows: Sequence[Sequence[str]], left: Sequence[int] = (0,)) -> Table:
    """Columns in `left` hold words and may wrap. The others hold figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for index, heading in enumerate(headings):
        justify: JustifyMethod = "left" if index in left else "right"
        table.add_column(line(heading), justify=justify, no_wrap=index not in left, overflow="fold")
    for row in rows:
        table.add_row(*map(line, row))
    return table


def emit(console: Console, *parts: RenderableType) -> None:
    """Print without the spaces that wrapping and tables leave at the ends of lines."""
    with console.capture() as captured:
        for part in parts:
            # A command has to survive being copied, so it is never wrapped.
            console.print(part, soft_wrap=isinstance(part, Text) and bool(part.no_wrap))
    text = re.sub(r" +((?:\x1b\[[\d;]*m)*)$", r"\1", captured.get(), flags=re.MULTILINE)
    try:
        print(text, end="", file=console.file, flush=True)
    except BrokenPipeError:  # The reader has had enough, as `head` does. That changes no exit status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), console.file.fileno())


def unwrapped(text: str) -> Text:
    return Text(printable(text), no_wrap=True)
