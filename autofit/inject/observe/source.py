"""Read a running function's source: its loops, and its branches that depend on the step or on the model's results."""

import ast
import linecache
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from types import CodeType, FrameType
from typing import Any, Literal, TypeGuard

from autofit.inject.batching.own_code import variables_of

_COUNTER = re.compile(
    r"(.*_)?(steps?|iters?|iterations?|it|epochs?|updates?|batch(es)?)(_(num|no|idx|index|count|done))?"
)
_LOOP_VARIABLE = re.compile(rf"{_COUNTER.pattern}|[_eijknt]|ep|idx")
# These name a limit or a size, and not how far the run has come.
_LIMIT = re.compile(
    r".*(max|total|every|interval|freq|warm|accum|per_|start|n_(epoch|step|iter)|num_(epoch|train)).*"
)
_RESULT = re.compile(
    r".*(best|loss|acc|score|metric|f1|ppl|reward|error|map|iou|dice|psnr|bleu|item).*", re.I
)
_SETTINGS = re.compile(r"(args|cfg|conf|config|flags|hparams|opts?|options|params)", re.I)
# Calls that take no memory to speak of.
_HARMLESS = re.compile(
    r"print|log(_metrics?|_dict|_scalars?)?|info|debug|warn(ing)?|write|add_scalars?|item|format|time|perf_counter|now"
    r"|set_(postfix|description)|flush|len|int|float|round|str|max|min|sum|mean|exp|update|reset|join|get_last_lr"
)
_PURE = (
    ast.Name,
    ast.Attribute,
    ast.Constant,
    ast.Subscript,
    ast.BinOp,
    ast.UnaryOp,
    ast.BoolOp,
    ast.Compare,
)
_PURE_CALLS = ("len", "range", "int", "min", "max", "hasattr", "getattr")


@dataclass(frozen=True, eq=False)
class Branch:
    """An `if` whose body may not have run in a trial's few steps."""

    node: ast.If
    # It comes every so many steps or epochs, from or at one of them, or with the model's results.
    kind: Literal["periodic", "later", "values"]
    # The part of its test that says when, and in that the counter and what it is held against.
    when: ast.expr
    counter: ast.expr | None = None
    bound: ast.expr | None = None
    is_else: bool = False
    # Where the `if` only returns or continues, what follows it stands for its `else`.
    following: tuple[ast.stmt, ...] = ()

    @property
    def body(self) -> list[ast.stmt]:
        return (self.node.orelse or list(self.following)) if self.is_else else self.node.body

    @property
    def ends_the_loop(self) -> bool:
        return isinstance(self.body[-1], ast.Break | ast.Return)

    @property
    def counts_epochs(self) -> bool:
        return self.counter is not None and "ep" in ast.unparse(self.counter).replace("step", "")

    def is_allowed(self, frame: FrameType) -> bool:
        """Whether the rest of its test, such as a switch among the settings, lets it ever run."""
        test = self.node.test
        others = test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else []
        constant = [one for one in others if one is not self.when and not _counters(one, self.counter)]
        return all(value_of(one, frame, True) for one in constant)


def value_of(node: ast.expr | None, frame: FrameType, default: Any = None) -> Any:
    """Of an expression that only reads."""
    for part in ast.walk(node) if node else ():
        is_pure_call = isinstance(part, ast.Call) and getattr(part.func, "id", "") in _PURE_CALLS
        if isinstance(part, ast.expr) and not (is_pure_call or isinstance(part, _PURE)):
            return default
    with suppress(Exception):
        assert node is not None
        return eval(compile(ast.Expression(node), "<autofit>", "eval"), frame.f_globals, variables_of(frame))
    return default


@cache
def _tree(file: str) -> ast.Module:
    with suppress(SyntaxError, ValueError):
        return ast.parse("".join(linecache.getlines(file)))
    return ast.Module([], [])


@cache
def _statements(code: CodeType) -> list[ast.stmt]:
    tree = _tree(code.co_filename)
    if code.co_name == "<module>":
        return tree.body
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first = min([node.lineno, *(one.lineno for one in node.decorator_list)])
            if first == code.co_firstlineno:
                return node.body
    return []


def _blocks(statement: ast.stmt) -> list[list[ast.stmt]]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return []
    return [getattr(statement, name, []) for name in ("body", "orelse", "finalbody")]


def _holds(statement: ast.AST, line: int) -> bool:
    return bool(getattr(statement, "lineno", 0) <= line <= getattr(statement, "end_lineno", 0))


@dataclass(frozen=True, eq=False)
class SourceLoop:
    node: ast.For | ast.While
    # The line that follows it, where a jump can go there; and whether its function or its module has nothing more.
    next_line: int | None
    is_last: bool

    @property
    def names(self) -> set[str]:
        """Those that count its turns."""
        target, over = getattr(self.node, "target", None), ast.unparse(getattr(self.node, "iter", self.node))
        if isinstance(target, ast.Tuple) and "enumerate(" in over:
            target = target.elts[0]
        elif "range(" not in over:
            return set()
        return {target.id} if isinstance(target, ast.Name) and _LOOP_VARIABLE.fullmatch(target.id) else set()

    def turns(self, frame: FrameType) -> int | None:
        """Where it goes through a range."""
        for node in ast.walk(self.node.iter) if isinstance(self.node, ast.For) else ():
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("range", "trange"):
                bounds = [value_of(argument, frame) for argument in node.args]
                with suppress(TypeError, ValueError):
                    return len(range(*bounds))
        return None

    @property
    def only_repeats(self) -> bool:
        """Whether its turns are steps or epochs, unlike those over the stages of a run or over its lengths."""
        is_counted = isinstance(self.node, ast.For) and "range(" in ast.unparse(self.node.iter)
        return isinstance(self.node, ast.While) or (is_counted and bool(self.names))


def loops_around(frame: FrameType) -> list[SourceLoop]:
    """The outermost first."""

    def walk(block: list[ast.stmt], after: int | None, is_last: bool) -> Iterator[SourceLoop]:
        for statement, following in zip(block, [*block[1:], None], strict=True):
            if _holds(statement, frame.f_lineno):
                line, last = (following.lineno, False) if following else (after, is_last)
                is_loop = isinstance(statement, ast.For | ast.While)
                if isinstance(statement, ast.For | ast.While):
                    yield SourceLoop(statement, line, last)
                for inner in filter(None, _blocks(statement)):
                    yield from walk(
                        inner, line if isinstance(statement, ast.If) else None, last and not is_loop
                    )

    return list(walk(statements, None, True)) if (statements := _statements(frame.f_code)) else []


def is_last_call(frame: FrameType) -> bool:
    """Whether the frame has nothing left to do once the call that it is making returns."""
    block = _statements(frame.f_code)
    while block and _holds(block[-1], frame.f_lineno):
        if not isinstance(block[-1], ast.If | ast.With):
            return isinstance(block[-1], ast.Expr | ast.Return)
        block = next(
            (inner for inner in _blocks(block[-1]) if inner and _holds(inner[-1], frame.f_lineno)), []
        )
    return False


def branches_of(code: CodeType, loops: list[SourceLoop]) -> list[Branch]:
    """Those inside its loops, or all of them where it has none. A branch that only logs is left out."""
    names = {name for loop in loops for name in loop.names}
    blocks, found = [loops[0].node.body if loops else _statements(code)], []
    names |= {_last_name(one.target) for top in blocks[0] for one in ast.walk(top) if _counts_calls(one)}
    for block in blocks:
        for at, statement in enumerate(block, 1):
            blocks += _blocks(statement)
            if not (isinstance(statement, ast.If) and (branch := _branch(statement, names))):
                continue
            if branch.kind == "periodic" and isinstance(statement.body[-1], ast.Return | ast.Continue):
                branch = replace(branch, following=tuple(block[at:]))
            if branch.body and _matters(branch):
                found.append(branch)
    return found


def _counts_calls(node: ast.AST) -> TypeGuard[ast.AugAssign]:
    """As `self.n += 1` does, whatever its name."""
    return isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Add) and ast.unparse(node.value) == "1"


def _last_name(node: ast.AST) -> str:
    key = getattr(getattr(node, "slice", None), "value", "")
    return str(
        getattr(node, "id", "") or getattr(node, "attr", "") or (key if isinstance(key, str) else "")
    ).lower()


def _is_setting(node: ast.AST) -> bool:
    return any(_SETTINGS.fullmatch(part) for part in ast.unparse(node).split(".")[:-1])


def _counters(node: ast.expr, known: ast.expr | None, names: Any = ()) -> list[ast.expr]:
    wanted = {*names, *(map(_last_name, ast.walk(known)) if known else ())} - {""}
    return [
        part
        for part in ast.walk(node)
        if isinstance(part, ast.expr) and not _is_setting(part) and (name := _last_name(part))
        if name in wanted or (_COUNTER.fullmatch(name) and not _LIMIT.fullmatch(name) and name != "batch")
    ]


def _branch(node: ast.If, names: set[str]) -> Branch | None:
    parts = node.test.values if isinstance(node.test, ast.BoolOp) else [node.test]
    for part in parts:
        for inner in ast.walk(part):
            if (
                isinstance(inner, ast.BinOp)
                and isinstance(inner.op, ast.Mod)
                and _counters(inner.left, None, names)
            ):
                is_negated = part is inner or (
                    isinstance(part, ast.Compare) and isinstance(part.ops[0], ast.NotEq)
                )
                is_accumulation = "acc" in ast.unparse(inner.right).lower()
                return (
                    None
                    if is_accumulation
                    else Branch(node, "periodic", part, inner.left, inner.right, is_negated)
                )
    for part in parts:
        if isinstance(part, ast.Compare) and _counters(part.left, None, names):
            is_early = isinstance(part.ops[0], ast.Lt | ast.LtE)
            if isinstance(part.ops[0], ast.Eq | ast.Gt | ast.GtE) or (is_early and len(parts) == 1):
                return Branch(node, "later", part, part.left, part.comparators[0], is_early)
    for part in parts:
        is_order = isinstance(part, ast.Compare) and isinstance(
            part.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE
        )
        results = [
            one for one in ast.walk(part) if _RESULT.fullmatch(_last_name(one)) and not _is_setting(one)
        ]
        if (is_order and results and "accum" not in ast.unparse(part)) or _last_name(part) == "is_best":
            return Branch(node, "values", part)
    return None


def _matters(branch: Branch) -> bool:
    nodes = [node for statement in branch.body for node in ast.walk(statement)]
    calls = [_last_name(node.func) for node in nodes if isinstance(node, ast.Call)]
    if "exit" in calls or isinstance(branch.body[-1], ast.Raise | ast.Continue):
        return False
    if branch.ends_the_loop:
        return branch.kind == "later"
    sets_a_size = branch.kind == "later" and any(
        isinstance(node, ast.Assign | ast.AugAssign) for node in nodes
    )
    return sets_a_size or not all(map(_HARMLESS.fullmatch, calls))


@cache
def class_at(file: str, line: int) -> str | None:
    classes = [one for one in ast.walk(_tree(file)) if isinstance(one, ast.ClassDef) and _holds(one, line)]
    return classes[-1].name if classes else None
