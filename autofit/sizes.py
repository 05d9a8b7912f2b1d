"""Sizes as people write them. GB means 2**30 bytes, as on a card's box and in `free`."""

import re

from autofit.errors import BadInput

KIB = 2**10
MIB = 2**20
GIB = 2**30

_UNITS = {"k": KIB, "m": MIB, "g": GIB, "t": 2**40}
_NUMBER = r"(\d{1,12}(?:\.\d*|,\d+)?|\.\d+)"
_SIZE = re.compile(_NUMBER + r"\s*([kmgt])i?b?", re.IGNORECASE)
# A comma before three digits is a decimal point in some countries, and groups thousands in others.
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2},\d{3}")


def parse_size(text: object, flag: str) -> int:
    """Bytes from `11GB`, `11 gb`, `11G`, `11Gi`, `10.5GiB`, `10,5GB` or `11264MiB`."""
    written = str(text).strip()
    match = _SIZE.fullmatch(written)
    if match is None:
        if re.fullmatch(r"\d{1,4}(\.\d+|,\d\d?)?", written):
            raise BadInput(f"{flag} {written} has no unit; write {flag} {written}GB")
        raise BadInput(f"{flag} {written!r} is not a size with a unit; write it like 11GB or 11264MiB")
    if _AMBIGUOUS.fullmatch(match[1]):
        raise BadInput(
            f"{flag} {written} is ambiguous, since its comma may group thousands or be a decimal point; "
            f"write {written.replace(',', '')} or {written.replace(',', '.')}"
        )
    size_bytes = int(float(match[1].replace(",", ".")) * _UNITS[match[2].lower()])
    if size_bytes == 0:
        raise BadInput(f"{flag} {written} leaves no memory; give a size above zero, such as 11GB")
    return size_bytes


def parse_share(text: object, flag: str) -> float:
    """0.8 from `80%`."""
    written = str(text).strip()
    match = re.fullmatch(_NUMBER + r"\s*%", written)
    share = float(match[1].replace(",", ".")) / 100 if match else 0
    if not 0 < share <= 1:
        raise BadInput(
            f"{flag} {written!r} is not a share above 0% and up to 100%; write it like 80% or 11GB"
        )
    return share


def format_size(size_bytes: float) -> str:
    if abs(size_bytes) >= 0.095 * GIB:
        return f"{size_bytes / GIB:.1f} GB"
    return f"{size_bytes / MIB:.0f} MB" if abs(size_bytes) >= MIB else f"{size_bytes / KIB:.0f} KB"


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
