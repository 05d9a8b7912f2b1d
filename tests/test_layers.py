"""Imports point one way, and the core knows no strategy."""

import ast
import subprocess
import sys

import pytest

import autofit

# Each may import from those before it, and from none after.
LAYERS = """errors sizes phrases setup job hardware facts result plugin registry cache data formats process backends
programs predict export trial search report api cli __init__ __main__""".split()  # noqa: SIM905


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("autofit."):
            yield node.module.split(".")[1]


def test_no_module_imports_from_a_layer_above_it(repository):
    level = {name: index for index, name in enumerate(LAYERS)}
    upward = [
        (str(path), name)
        for path in (repository / "autofit").rglob("*.py")
        for name in imports(path)
        if level.get(name, len(LAYERS))
        > level[path.relative_to(repository / "autofit").parts[0].removesuffix(".py")]
    ]
    assert upward == []


def test_strategies_use_only_the_public_plugin_module(repository):
    assert {name for path in (repository / "strategies").glob("*.py") for name in imports(path)} == {"plugin"}


@pytest.mark.parametrize("name", autofit.__all__)
def test_public_names_exist(name):
    assert getattr(autofit, name).__name__ == name


def test_the_public_surface_is_the_documented_one():
    assert sorted(autofit.__all__) == [
        "AutofitError",
        "BadInput",
        "NothingFits",
        "Result",
        "estimate",
        "find",
        "load",
        "sweep",
        "verify",
    ]


def test_the_callers_side_needs_no_heavy_library():
    code = "import sys, autofit.cli.commands, autofit.search.measured, autofit.registry as r; r.registry(); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"torch", "transformers", "deepspeed", "datasets", "matplotlib"} & set(loaded)
