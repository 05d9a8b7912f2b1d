"""Imports point one way, and the core knows no strategy."""

import ast
import graphlib
import re
import subprocess
import sys
from collections import Counter

import pytest

import autofit
from autofit.registry import registry

# Each may import from those before it, and from none after.
LAYERS = """library_types errors sizes phrases secrets ranks nested blocks setup frozen job cache_folder hardware facts description
result plugin registry cache hooks data configs
hub source process trace devices inject tasks models samples builtin predict export trial search explain programs report
api training cli __init__ __main__""".split()  # noqa: SIM905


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


@pytest.fixture(scope="module")
def modules(repository):
    """Each module's syntax tree, by its name."""
    found = {}
    for folder, package in (("autofit", "autofit"), ("strategies", "autofit.strategies")):
        for path in (repository / folder).rglob("*.py"):
            name = ".".join([package, *path.relative_to(repository / folder).with_suffix("").parts])
            found[name.removesuffix(".__init__")] = ast.parse(path.read_text())
    return found


def nodes(tree, kind):
    return [node for node in ast.walk(tree) if isinstance(node, kind)]


def test_there_is_no_circle_of_imports(modules):
    """Imports inside functions count too."""
    graph = {
        name: {
            inner if (inner := f"{node.module}.{alias.name}") in modules else node.module
            for node in nodes(tree, ast.ImportFrom)
            for alias in node.names
        }
        for name, tree in modules.items()
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= modules.keys()


def test_no_class_name_is_defined_twice(modules):
    counts = Counter(node.name for tree in modules.values() for node in nodes(tree, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_every_path_that_is_written_as_text_leads_to_a_definition(modules):
    paths = {
        node.value
        for tree in modules.values()
        for node in nodes(tree, ast.Constant)
        if re.fullmatch(r"autofit(\.\w+)+(:\w+(\.\w+)?)?", str(node.value))
    }
    assert "autofit.devices.cpu:Cpu" in paths
    for path in paths:
        module, _, names = path.partition(":")
        defined = {node.name for node in nodes(modules[module], ast.ClassDef | ast.FunctionDef)}
        assert set(filter(None, names.split("."))) <= defined, path


def test_strategies_use_only_the_public_plugin_module(repository):
    assert {name for path in (repository / "strategies").glob("*.py") for name in imports(path)} == {"plugin"}


def named_keys(source, keys, lists=True):
    """The keys that the code looks up in a recipe or in pins, spells as a flag, or lists beside another."""

    def among(nodes):
        return {node.value for node in nodes if isinstance(node, ast.Constant)} & keys

    found, tree = set(), ast.parse(source)
    prose = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in prose:
            found |= {
                key for key in keys if re.search(rf"--(pin )?{key.replace('_', '[-_]')}(?![\w-])", node.value)
            }
        elif isinstance(node, ast.Subscript | ast.Call | ast.Compare):
            parts = list(ast.iter_child_nodes(node))
            if any(
                re.search(
                    r"(recipe|pins|offered|allowed|\bown)(\.get|\.pop)?$|as_flag|pinned$", ast.unparse(part)
                )
                for part in parts
            ):
                found |= among(parts) | {part.arg for part in parts if isinstance(part, ast.keyword)} & keys
        elif lists and isinstance(node, ast.Tuple | ast.List | ast.Set | ast.Dict):
            listed = among(node.keys if isinstance(node, ast.Dict) else node.elts)
            found |= listed if len(listed) > 1 else set()
    return found


def test_the_core_names_no_strategys_key_but_the_method_and_the_batch_size(repository):
    keys = {strategy.key for strategy in registry().strategies.values()} - {"method", "batch_size"}
    for line in (
        'recipe["zero"]',
        'job.pins.get("zero")',
        '"zero" in recipe',
        'x = "pass --zero 2"',
        "job.pinned(zero=2)",
    ):
        assert named_keys(line, keys) == {"zero"}, line
    assert named_keys('BOUND = ("zero", "offload")', keys) == {"zero", "offload"}
    # job.py and flags.py declare the flags. In configs/ the same words are other programs' keys, so only
    # lookups and flags count there.
    named = {
        str(path.relative_to(repository)): found
        for path in (repository / "autofit").rglob("*.py")
        if path.name not in ("job.py", "flags.py")
        if (found := named_keys(path.read_text(), keys, lists=path.parent.name != "configs"))
    }
    assert named == {}


@pytest.mark.parametrize("name", autofit.__all__)
def test_public_names_exist(name):
    assert getattr(autofit, name).__name__ == name


def test_the_public_surface_is_the_documented_one():
    assert sorted(autofit.__all__) == [
        "AutofitError",
        "BadInput",
        "NothingFits",
        "Result",
        "compare",
        "estimate",
        "find",
        "load",
        "sweep",
        "verify",
    ]


def test_the_callers_side_needs_no_heavy_library():
    code = "import sys, autofit.cli.commands, autofit.registry as r; r.registry(); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"torch", "transformers", "deepspeed", "datasets", "matplotlib"} & set(loaded)
