"""Several modules as one file."""

import sys
from textwrap import dedent

import pytest

from autofit.export.bundle import Scissors, bundle

MODULES = {
    "__init__": "",
    "sizes": """
        import os.path
        from json import dumps as spelled

        # The reason for it.
        LIMIT = 3
        UNUSED = 1 / 0


        def stored(value: "Unknown", scale: int = LIMIT) -> "Unknown":
            return spelled(value * scale) + os.path.sep


        def _twin():
            return "é" * LIMIT + f"{LIMIT}"


        def twin():
            return _twin()
    """,
    "words": """
        from kit import sizes
        from .sizes import twin as other

        LIMIT = 5
        SEEN = []
        SEEN.append(1)


        def _twin(LIMIT=LIMIT):
            return LIMIT + 1


        class Base:
            def used(self, is_rare):
                stored = sizes.stored(2)
                if is_rare:
                    from kit.rare import explode

                    explode()
                return stored, other(), _twin(), SEEN

            def unused(self):
                return sizes.UNUSED
    """,
    "rare": "def explode():\n    raise SystemExit\n",
}
SCRIPT = '"""A script."""\nfrom kit.words import Base\nANSWER = Base().used(False)\n'


@pytest.fixture
def kit(tmp_path, monkeypatch):
    (tmp_path / "kit").mkdir()
    for name, text in MODULES.items():
        (tmp_path / "kit" / f"{name}.py").write_text(dedent(text), "utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "kit"
    sys.modules.pop("kit", None)


def test_it_has_what_the_script_needs_under_names_that_do_not_clash(kit):
    text = bundle(SCRIPT, {"kit"}, Scissors(["is_rare"], ["Base"]))
    exec(text, names := {})
    assert names["ANSWER"] == ("6/", "ééé3", 6, [1])
    assert "# The reason for it." in text
    assert not any(word in text for word in ("kit", "UNUSED", "explode", "Unknown"))


def test_a_module_that_is_used_as_a_value_is_refused(kit):
    with pytest.raises(ImportError, match=r"uses the module kit\.sizes as a value"):
        bundle('"""A script."""\nfrom kit import sizes\nprint(sizes)\n', {"kit"}, Scissors())
