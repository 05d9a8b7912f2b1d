"""How large and how deep a sample may be. Each limit is far above what people bring."""

import ast
import json
from collections.abc import Mapping
from typing import Any

from autofit.errors import BadInput
from autofit.sizes import MIB

# Tool schemas, the deepest data in use, have about 20 levels. Python itself fails near 1,000.
MAX_NESTING = 100
TOO_DEEP = f"it nests too deeply; the limit is {MAX_NESTING} levels of lists and objects"
# One JSON value or one row of a CSV file, in UTF-8. The Bible has about 4 MB.
MAX_SAMPLE_BYTES = 64 * MIB
# What is held at once of one line of plain text: about a million tokens.
PIECE_CHARS = 4 * MIB
# Nested ones included. More than this is a table that was saved sideways.
MAX_COLUMNS = 10_000


def nests_too_deeply(value: object) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        # By identity, so that a value which is held many times, as a YAML alias is, counts once.
        containers = {id(item): item for item in level if isinstance(item, Mapping | list)}.values()
        contents = (item.values() if isinstance(item, Mapping) else item for item in containers)
        level = [inner for content in contents for inner in content]
        if not containers:
            return False
    return True


def too_large(place: str) -> BadInput:
    return BadInput(
        f"{place}: one sample is over the limit of {MAX_SAMPLE_BYTES // MIB} MB; "
        "split it, or check that the file has line ends and that its quotes are closed"
    )


def too_wide(place: str) -> BadInput:
    return BadInput(f"{place}: the data is over the limit of {MAX_COLUMNS:,} columns; give one sample a row")


def size_in_utf8(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def spelled_value(text: str) -> Any:
    """The list or object that a cell holds in JSON or in Python's spelling. None where it holds neither."""
    text = text.strip()
    if not text.startswith(("[", "{")):
        return None
    try:
        value = json.loads(text, strict=False)
    except RecursionError:
        raise BadInput(TOO_DEEP) from None
    except ValueError:
        try:
            # NumPy, and so pandas, prints an array of objects with no commas between them.
            value = ast.literal_eval(text.replace("}\n {", "}, {"))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return None
    if text.count("[") + text.count("{") > MAX_NESTING and nests_too_deeply(value):
        raise BadInput(TOO_DEEP)
    return value if isinstance(value, list | dict) else None
