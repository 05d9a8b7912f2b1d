import random
from pathlib import Path

import pytest

from autofit.configs.documents import read_with_text
from autofit.configs.editing import edited_text, edited_values

YAML = """\
### first
a: 1   # stays
empty:
list:
  - x  # gone with its list
section:
  # inside
  b: 1.0e-4
  flow: {c: true}

# last
z: 'q'"""
JSON = """\
{
\t// first
\t"a": 1, /* stays */
\t"section": {"b": "auto", "flow": {}},
}
"""


def edited(name, text, edits):
    values, _ = read_with_text(Path(name), "", text)
    return edited_text(Path(name), text, values, edits)


@pytest.mark.parametrize(
    ("keys", "value", "before", "after"),
    [
        (("a",), 16, "a: 1   #", "a: 16   #"),
        (("empty",), True, "empty:", "empty: true"),
        (("list",), None, "list:\n  - x", "list: null"),
        (("section", "flow", "c"), False, "c: true", "c: false"),
        (("section", "flow", "d"), "no", "{c:", "{d: 'no', c:"),
        (("section", "new"), 2, "true}\n", "true}\n  new: 2\n"),
        (("more", "deep"), 1, "'q'", "'q'\nmore:\n  deep: 1\n"),
    ],
)
def test_only_the_value_changes(keys, value, before, after):
    assert edited("a.yaml", YAML, {keys: value}) == YAML.replace(before, after)


def test_line_ends_stay_and_an_alias_is_not_changed_with_its_anchor():
    assert edited("a.yaml", "a: 1\r\n# c\r\n", {("a",): 2}) == "a: 2\r\n# c\r\n"
    assert edited("a.yaml", "a: &n 1\nb: *n\n", {("a",): 2}) == "a: 2\nb: 1\n"


@pytest.mark.parametrize(("name", "text"), [("a.yaml", YAML), ("a.json", JSON)])
def test_any_edits_read_back_and_keep_the_comments(name, text):
    generator, values = random.Random(0), read_with_text(Path(name), "", text)[0]
    paths = [("a",), ("new",), ("section", "b"), ("section", "new"), ("section", "flow", "c"), ("x", "y")]
    for _ in range(40):
        edits = {
            path: generator.choice([3, 2e-5, None, "a: #b", [1, "x"], {"k": True}])
            for path in generator.sample(paths, 3)
        }
        result = edited(name, text, edits)
        assert read_with_text(Path(name), "", result)[0] == edited_values(values, edits)
        assert "first" in result and "stays" in result
