"""Changes a few values in a JSON or YAML file, and leaves every other character as it is."""

import json
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from autofit.configs.documents import read_with_text, without_json_comments
from autofit.errors import BadInput

# From each path of keys to its new value.
Edits = Mapping[tuple[str, ...], Any]


def edited_values(values: Mapping[str, Any], edits: Edits) -> dict[str, Any]:
    result = dict(values)
    for (key, *rest), value in edits.items():
        section = result[key] if isinstance(result.get(key), Mapping) else {}
        result[key] = edited_values(section, {tuple(rest): value}) if rest else value
    return result


def edited_text(path: Path, text: str, values: Mapping[str, Any], edits: Edits) -> str:
    """Where an alias ties an edited value to another, the file is written afresh, without its comments."""
    wanted = edited_values(values, edits)
    with suppress(BadInput, yaml.YAMLError):
        result = text.replace("\r\n", "\n").replace("\r", "\n")
        for keys, value in edits.items():
            result = _with_value(result, keys, value, is_json(text))
        if read_with_text(path, "", result)[0] == wanted:
            return result.replace("\n", "\r\n") if "\r\n" in text else result
    return written_afresh(wanted, like=text)


def is_json(text: str) -> bool:
    return without_json_comments(text).lstrip().startswith("{")


def written_afresh(values: Mapping[str, Any], like: str) -> str:
    return json.dumps(values, indent=2) + "\n" if is_json(like) else as_yaml(values)


def as_yaml(values: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(values), sort_keys=False, allow_unicode=True)


def _with_value(text: str, keys: tuple[str, ...], value: object, is_json: bool) -> str:
    def inline(value: object) -> str:
        if is_json:
            return json.dumps(value)
        return yaml.safe_dump([value], default_flow_style=True, width=2**16)[1:-2]

    parsed = (without_json_comments(text) if is_json else text).replace("\t", " ")
    roots = yaml.compose_all(parsed, yaml.SafeLoader)
    node = next(root for root in roots if isinstance(root, yaml.MappingNode))
    for depth, key in enumerate(keys):
        rest = edited_values({}, {keys[depth:]: value})
        found = [pair for pair in node.value if pair[0].value == key]
        if not found:
            break
        name, child = found[-1]
        if depth + 1 == len(keys) or not isinstance(child, yaml.MappingNode):
            colon = parsed.index(":", name.end_mark.index) + 1
            is_beside = child.start_mark.line == name.start_mark.line and child.value != ""
            start, end = child.start_mark.index if is_beside else colon, max(_end(child), colon)
            return text[:start] + ("" if is_beside else " ") + inline(rest[key]) + text[end:]
        node = child
    if not node.value:
        return text[: node.start_mark.index] + inline(rest) + text[node.end_mark.index :]
    first = node.value[0][0].start_mark
    indent = text[first.index - first.column : first.index]
    if node.flow_style:
        gap = " " if first.line == node.start_mark.line else f"\n{indent}"
        return f"{text[: first.index]}{inline(rest)[1:-1]},{gap}{text[first.index :]}"
    end = (text + "\n").index("\n", _end(node) - 1)
    return f"{text[:end]}\n{textwrap.indent(as_yaml(rest), indent)}{text[end + 1 :]}"


def _end(node: yaml.Node) -> int:
    """Where its last value ends. PyYAML's own mark for a block lies past the comments that follow it."""
    if isinstance(node, yaml.CollectionNode) and not node.flow_style:
        return _end(node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1])
    return int(node.end_mark.index)
