"""The rows that a spreadsheet adds to its table, such as "Total". They are no samples."""

import re
from collections.abc import Iterable, Iterator, Mapping

from autofit.data.table import Record, is_blank

# What Excel and Google Sheets write, in their most used languages.
_NAME = re.compile(
    r"(?P<part>sub-?total|zwischensumme|sous-total|小[计計])\W*"
    r"|((grand|overall) )?(tota(ls?|le|al)( g[eé]n[eé]ral)?|sum|summ[ae]|suma|somme|average|avg|mean|median|count"
    r"|gesamt(ergebnis|summe)?|ergebnis|mittelwert|durchschnitt|moyenne|promedio|razem|celkem|toplam"
    r"|итого?|всего|[合总総][计計]|平均|합계)( \(.*\))?\W*",
    re.IGNORECASE,
)
_LONGEST_NAME = 40
# A number in any spelling, or a formula that was saved as text.
_FIGURE = re.compile(r"[\W\d_]*|=.*|[\d.,+-]+e[+-]?\d+", re.IGNORECASE)
# A table has a few such rows under it. A longer run is data.
_MOST_TOTALS = 8


def with_totals_marked(records: Iterable[Record]) -> Iterator[tuple[Record, bool]]:
    """Each record with whether it is a total: a subtotal anywhere, and any other only under the last row."""
    held: list[Record] = []
    for record in records:
        name = _name(record[1])
        if name and not name["part"]:
            held.append(record)
            if len(held) > _MOST_TOTALS:
                yield held.pop(0), False
            continue
        yield from ((earlier, False) for earlier in held)
        held.clear()
        yield record, name is not None
    yield from ((record, True) for record in held)


def _name(row: Mapping[str, object]) -> re.Match[str] | None:
    """That of a row which has only such a name and then figures."""
    values = (value for value in row.values() if not is_blank(value))
    first = next(values, None)
    if len(row) < 2 or not isinstance(first, str) or len(first) > _LONGEST_NAME:
        return None
    name = _NAME.fullmatch(first.strip())
    return name if name and all(map(_is_figure, values)) else None


def _is_figure(value: object) -> bool:
    return bool(_FIGURE.fullmatch(value)) if isinstance(value, str) else isinstance(value, int | float)
