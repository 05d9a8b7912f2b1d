"""Sizes as people write them. GB means 2**30 bytes, as on a card's box and in `free`."""

import re

from autofit.errors import BadInput

KIB = 2**10
MIB = 2**20
GIB = 2**30

_UNITS = {"k": KIB, "m": MIB, "g": GIB, "t": 2**40}
_SIZE = re.compile(r"(\d{1,12}(?:\.\d*)?|\.\d+)\s*([kmgt])(?:i?b)?", re.IGNORECASE)


def parse_size(text: object, flag: str) -> int:
    """Bytes from `11GB`, `11 gb`, `11G`, `10.5GiB` or `11264MiB`."""
    written = str(text).strip()
    match = _SIZE.fullmatch(written)
    if match is None:
        if re.fullmatch(r"\d{1,4}(\.\d+)?", written):
            raise BadInput(f"{flag} {written} has no unit; write {flag} {written}GB")
        raise BadInput(f"{flag} {written!r} is not a size with a unit; write it like 11GB or 11264MiB")
    size_bytes = int(float(match[1]) * _UNITS[match[2].lower()])
    if size_bytes == 0:
        raise BadInput(f"{flag} {written} leaves no memory; give a size above zero, such as 11GB")
    return size_bytes


def format_size(size_bytes: float) -> str:
    if abs(size_bytes) >= 0.095 * GIB:
        return f"{size_bytes / GIB:.1f} GB"
    return f"{size_bytes / MIB:.0f} MB" if abs(size_bytes) >= MIB else f"{size_bytes / KIB:.0f} KB"
