"""Reads a user's JSON or YAML file as editors save it and as people type it."""

import io
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from autofit.data.limits import TOO_DEEP, nests_too_deeply
from autofit.data.text_files import encoding_notes, encoding_of
from autofit.errors import BadInput
from autofit.sizes import MIB

MAX_BYTES = MIB
# Counted with every YAML alias written out, since a few lines of aliases can stand for billions.
MAX_VALUES = 100_000


class _Unreadable(Exception):
    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(f", line {line}: {cause}" if line else f": {cause}")


def read_document(path: Path | str, what: str) -> dict[str, Any]:
    """The mapping in a JSON or YAML file. `what` names the file in errors, such as "--job"."""
    return read_with_text(Path(path), what)[0]


def read_with_text(path: Path, what: str, text: str | None = None) -> tuple[dict[str, Any], str]:
    """The mapping and its text, with the file's own line ends. `text` stands in for what the file holds."""
    try:
        text = _text(path) if text is None else text
        document = _parse(re.sub(r"\r\n?", "\n", text), path.suffix.lower())
        if document is None:
            raise _Unreadable("the file holds no settings")
        if not isinstance(document, dict):
            found = "a list" if isinstance(document, list) else "plain text"
            raise _Unreadable(f"it holds {found}; expected keys with values, such as `key: value`")
        if nests_too_deeply(document):
            raise _Unreadable(TOO_DEEP)
    except _Unreadable as error:
        raise BadInput(f"{what} {path}{error}") from None
    except RecursionError:
        raise BadInput(f"{what} {path}: {TOO_DEEP}, and no alias may hold itself") from None
    return document, text


def _text(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, RuntimeError, ValueError) as error:
        raise _Unreadable(f"cannot read it ({getattr(error, 'strerror', error)}); check the path") from None
    if data.startswith((b"PK\x03\x04", b"\x80")):
        raise _Unreadable(
            "it is a pickle or an archive, which autofit never loads; give JSON or YAML "
            "(TrainingArguments.to_json_string() writes it)"
        )
    if len(data) > MAX_BYTES:
        raise _Unreadable(f"it is larger than {MAX_BYTES // MIB} MB, the limit for a file of settings")
    encoding = encoding_of(io.BytesIO(data))
    if encoding is None:
        raise _Unreadable("it is not text; give JSON or YAML, saved as UTF-8")
    for note in encoding_notes(path, encoding):
        warnings.warn(note, stacklevel=1)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        raise _Unreadable("it is not all in one encoding; save it as UTF-8") from None
    # Text pasted from a web page brings no-break and zero-width spaces, and Markdown's fences.
    text = text.translate({0xA0: " ", 0x200B: None, 0xFEFF: None})
    return re.sub(r"(?<![^\r\n])```\w* *(?![^\r\n])", "", text.rstrip("\x1a"))


def _parse(text: str, suffix: str) -> object:
    if not text.strip():
        return None
    as_json = _strict_json(text)
    if as_json.lstrip().startswith("{") or suffix.startswith(".json"):
        try:
            return _parse_json(as_json)
        except _Unreadable:
            if suffix not in (".yaml", ".yml"):
                raise
    return _parse_yaml(text)


# The closing marks are optional so that an unclosed string or comment is scanned once.
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_LOOSE_JSON = re.compile(
    rf"{_STRING}|'(?P<quoted>[^'\\\n]*+)'|(?P<comment>(?://|#).*|/\*[\s\S]*?(?:\*/|\Z))"
    r"|\b(?P<word>[A-Za-z_]\w*+)(?P<colon>[ \t]*+:)?"
)
_TRAILING_COMMA = re.compile(rf"{_STRING}|(?P<comma>,)(?=\s*+[\]}}])")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def without_json_comments(text: str) -> str:
    """The text with spaces in place of its comments, so that all else stays where it was."""
    return _LOOSE_JSON.sub(lambda token: re.sub(".", " ", token[0]) if token["comment"] else token[0], text)


def _strict_json(text: str) -> str:
    """The text less comments, trailing commas and Python's spellings, with every line where it was."""

    def strict(token: re.Match[str]) -> str:
        if token["comment"]:
            return " " + "\n" * token[0].count("\n")
        if token["quoted"] is not None:
            return json.dumps(token["quoted"])
        if token["colon"]:
            return f'"{token["word"]}":'
        return _PYTHON_WORDS.get(token[0], token[0])

    text = _LOOSE_JSON.sub(strict, text)
    return _TRAILING_COMMA.sub(lambda token: "" if token["comma"] else token[0], text)


def _parse_json(text: str) -> object:
    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if result.setdefault(key, value) is not value and result[key] != value:
                with suppress(yaml.YAMLError):  # JSON is YAML too, and that parser knows the line.
                    _build(next(yaml.compose_all(text.replace("\t", " "), _Loader)))
                raise _repeated(key, None)
        return result

    try:
        return json.loads(text, object_pairs_hook=mapping, strict=False)
    except json.JSONDecodeError as error:
        found = text[error.pos : error.pos + 30].partition("\n")[0]
        where = f"at {found!r}" if found else "at the end"
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        raise _Unreadable(f"not valid JSON {where} ({cause})", error.lineno) from None
    except ValueError:
        raise _Unreadable("it holds a number with too many digits") from None


def _repeated(key: str, line: int | None) -> _Unreadable:
    return _Unreadable(f"{key} is given twice, with different values; keep one", line)


class _Loader(yaml.SafeLoader):
    """Safe YAML with keys as text and numbers as people mean them: 1e-4 is one, 010 is ten, 1:30 is text."""

    def construct_number(self, node: yaml.ScalarNode) -> int | float | str:
        if ":" in node.value:
            return str(node.value)
        if re.fullmatch(r"[-+]?[\d_]+", node.value):
            return int(node.value.replace("_", ""))
        return self.construct_yaml_int(node) if node.tag.endswith("int") else self.construct_yaml_float(node)

    def check_keys(self, node: yaml.MappingNode) -> None:
        first: dict[str, yaml.Node] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                cause = "a key must be plain text; fill in any {{ placeholder }}"
                raise _Unreadable(cause, key.start_mark.line + 1)
            if key.value == "<<":
                continue
            key.tag = "tag:yaml.org,2002:str"
            earlier = first.setdefault(key.value, value)
            if earlier is not value and self.build(earlier) != self.build(value):
                raise _repeated(key.value, key.start_mark.line + 1)

    def build(self, node: yaml.Node) -> object:
        return self.construct_object(node, deep=True)


_MORE_NUMBERS = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$|0\d+$")
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _MORE_NUMBERS, list("-+.0123456789"))
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: str(node.value))


def _parse_yaml(text: str) -> object:
    text = _without_tabs(text)
    try:
        roots = [root for root in yaml.compose_all(text, _Loader) if not root.tag.endswith(":null")]
        if len(roots) > 1:
            raise _Unreadable("a second document starts here; keep one a file", roots[1].start_mark.line + 1)
        return _build(roots[0]) if roots else None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        begun = f", {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        raise _Unreadable(f"not valid YAML ({error.problem}{begun})", line) from None
    except (yaml.YAMLError, ValueError, LookupError) as error:
        raise _Unreadable(f"not valid YAML ({str(error).splitlines()[0]})") from None


def _without_tabs(text: str) -> str:
    """YAML forbids tabs as indentation, and PyYAML also refuses them beside a value."""
    indents: set[str] = set()
    for number, line in enumerate(text.split("\n"), start=1):
        content = line.lstrip(" \t")
        if content and not content.startswith("#"):
            # Under one top-level key, a mix of the two leaves the nesting to the width of a tab.
            indents = indents | {line[0]} if content != line else set()
            if len(indents) > 1:
                raise _Unreadable("these lines are indented with both tabs and spaces; use spaces", number)
    return text.replace("\t", "    ")


def _build(root: yaml.Node) -> object:
    mappings: dict[yaml.MappingNode, None] = {}
    for count, node in enumerate(_inside_out(root), start=1):
        if count > MAX_VALUES:
            raise _Unreadable(f"it holds more than {MAX_VALUES:,} values with its aliases written out")
        if isinstance(node, yaml.MappingNode):
            mappings[node] = None
    loader = _Loader("")
    for mapping in mappings:
        loader.check_keys(mapping)
    return loader.build(root)


def _inside_out(node: yaml.Node) -> Iterator[yaml.Node]:
    """Every node after its children, and once more for each alias of it."""
    if isinstance(node, yaml.CollectionNode):
        is_mapping = isinstance(node, yaml.MappingNode)
        for child in [part for pair in node.value for part in pair] if is_mapping else node.value:
            yield from _inside_out(child)
    yield node
