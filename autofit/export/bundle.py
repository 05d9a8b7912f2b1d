"""Join a script and the definitions that it needs from our packages into one file, which imports none of them.

The modules are read and never imported. Comments stay. Annotations go, since they name types that nothing else needs.
"""

import ast
import builtins
import re
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec, resolve_name
from pathlib import Path

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_Scope = _Function | ast.Lambda
_Import = ast.Import | ast.ImportFrom
_FOR_LINTERS = re.compile(r"  # (noqa: [\w, ]+|type: ignore\[.*?\])(?=  #|$)", re.MULTILINE)


@dataclass(frozen=True)
class Scissors:
    """What is left out, though the code mentions it."""

    # Conditions that are never true, as they are written but for `self.`. An `if` with no `else` goes
    # where its condition is one of them, or begins with one and `and`.
    false_conditions: Collection[str] = ()
    # In these classes and those derived from them, a method stays only if the file uses its name.
    trimmed_classes: Collection[str] = ()
    # These methods of theirs go in any case.
    unused_methods: Collection[str] = ()


@dataclass(eq=False)
class _Piece:
    """A statement at the top of a module, or a library's import."""

    module: "_Module"
    node: ast.stmt
    needs: list["_Global"] = field(default_factory=list)
    # Spans of the module's source, with what takes their place.
    edits: list[tuple[int, int, "str | _Global"]] = field(default_factory=list)
    # Those that nothing uses so far.
    methods: list[_Function] = field(default_factory=list)


@dataclass(eq=False)
class _Global:
    """A global name, which may have to change now that all the modules share one namespace."""

    text: str
    pieces: list[_Piece]
    # A local variable might hide a name that was `module.name` before.
    is_qualified: bool = False


class _Module:
    def __init__(self, name: str, source: bytes, package: str) -> None:
        self.name, self.source, self.package, self.tree = name, source, package, ast.parse(source)
        self.lines = source.splitlines(keepends=True)
        self.defers_annotations = b"from __future__ import annotations" in source
        self.starts = [0]
        for line in self.lines:
            self.starts.append(self.starts[-1] + len(line))
        self.names: dict[str, _Global] = {}
        # For each name that comes from one of our modules: that module, and the name there.
        self.imported: dict[str, tuple[str, str]] = {}
        self.pieces: list[_Piece] = []

    def span(self, node: ast.expr | ast.stmt) -> tuple[int, int]:
        end = self.starts[(node.end_lineno or 0) - 1] + (node.end_col_offset or 0)
        return self.starts[node.lineno - 1] + node.col_offset, end

    def whole_lines(self, node: ast.stmt) -> tuple[int, int]:
        """With its decorators, and the comment above it."""
        first = min(one.lineno for one in (node, *getattr(node, "decorator_list", ()))) - 1
        while first and self.lines[first - 1].lstrip().startswith(b"#"):
            first -= 1
        return self.starts[first], self.starts[node.end_lineno or 0]

    def with_gap(self, node: ast.stmt) -> tuple[int, int]:
        """Its lines and the blank one above, to cut it out."""
        start, end = self.whole_lines(node)
        return start - self.source[:start].endswith(b"\n\n"), end


def bundle(script: str, packages: Collection[str], scissors: Scissors) -> str:
    """All of the script stays, in its order. A statement comes after what it needs, but a function need not."""
    return _Bundle(script, packages, scissors).text()


class _Bundle:
    def __init__(self, script: str, packages: Collection[str], scissors: Scissors) -> None:
        self._packages, self._scissors = packages, scissors
        self._modules: dict[str, _Module] = {}
        self._libraries: dict[tuple[str, str], _Global] = {}
        self._kept: dict[_Piece, None] = {}
        self._attributes: set[str] = set()
        self._local_names: set[str] = set()
        self._script = self._read(_Module("", script.encode(), ""))
        for piece in self._script.pieces:
            self._keep(piece)
        while used := [
            (one, method) for one in self._kept for method in one.methods if self._is_used(method)
        ]:
            for piece, method in used:
                piece.methods.remove(method)
                self._visit(piece, method, frozenset())

    def _module(self, name: str) -> _Module:
        if name not in self._modules:
            spec = find_spec(name)
            if spec is None or not (spec.origin or "").endswith(".py"):
                raise ImportError(f"{name} has no source")
            self._read(
                _Module(name, Path(spec.origin or "").read_text("utf-8-sig").encode(), spec.parent or "")
            )
        return self._modules[name]

    def _read(self, module: _Module) -> _Module:
        self._modules[module.name] = module
        for node in ast.walk(module.tree):
            if isinstance(node, ast.ImportFrom) and (source := self._ours(module, node)):
                module.imported |= {one.asname or one.name: (source, one.name) for one in node.names}
        for node in module.tree.body:
            if not isinstance(node, _Import):
                module.pieces.append(piece := _Piece(module, node))
                for text in _bound_by(node):
                    module.names.setdefault(text, _Global(text, [])).pieces.append(piece)
            elif not self._ours(module, node):
                for alias in node.names:
                    self._add_library(module, node, alias)
        return module

    def _add_library(self, module: _Module, node: _Import, alias: ast.alias) -> None:
        text = alias.asname or alias.name.partition(".")[0]
        if isinstance(node, ast.ImportFrom):
            origin, node = f"{node.module}.{alias.name}", ast.ImportFrom(node.module, [alias], 0)
        else:
            origin, node = alias.name if alias.asname else text, ast.Import([alias])
        name = module.names[text] = self._libraries.setdefault((text, origin), _Global(text, []))
        if all(ast.dump(piece.node) != ast.dump(node) for piece in name.pieces):
            name.pieces.append(_Piece(module, node))

    def _ours(self, module: _Module, node: ast.AST) -> str | None:
        """The module of ours that a statement imports from."""
        if isinstance(node, ast.ImportFrom):
            name = resolve_name("." * node.level + (node.module or ""), module.package)
            return name if name.partition(".")[0] in self._packages else None
        return None

    def _resolve(self, module: _Module, text: str) -> _Global | _Module | None:
        if text not in module.imported:
            return module.names.get(text)
        source, text = module.imported[text]
        holder = self._module(source)
        is_submodule = holder.package == source and text not in holder.names and find_spec(f"{source}.{text}")
        return self._module(f"{source}.{text}") if is_submodule else self._resolve(holder, text)

    def _keep(self, piece: _Piece) -> None:
        if piece in self._kept:
            return
        self._kept[piece] = None
        if isinstance(node := piece.node, ast.ClassDef) and self._is_trimmed(piece.module, node):
            piece.methods = [one for one in node.body if isinstance(one, _Function)]
        if isinstance(node, ast.Import) and node.names[0].name.partition(".")[0] in self._packages:
            raise ImportError(
                f"{piece.module.name} has `{ast.unparse(node)}`, where `from … import` is needed"
            )
        if not isinstance(node, _Import):
            self._visit(piece, node, frozenset())
            for other in filter(_acts, piece.module.pieces):
                self._keep(other)

    def _is_trimmed(self, module: _Module, node: ast.ClassDef) -> bool:
        bases = [self._resolve(module, base.id) for base in node.bases if isinstance(base, ast.Name)]
        return node.name in self._scissors.trimmed_classes or any(
            isinstance(piece.node, ast.ClassDef) and self._is_trimmed(piece.module, piece.node)
            for base in bases
            if isinstance(base, _Global)
            for piece in base.pieces
        )

    def _is_used(self, method: _Function) -> bool:
        is_named = method.name in self._attributes or method.name.startswith("__")
        return is_named and method.name not in self._scissors.unused_methods

    def _visit(self, piece: _Piece, node: ast.AST, hidden: frozenset[str]) -> None:
        """Keep what this part of the piece refers to. `hidden` are the local names."""
        module = piece.module
        if isinstance(node, ast.Attribute):
            self._attributes.add(node.attr)
        owner = node.value if isinstance(node, ast.Attribute) else node
        if isinstance(node, ast.expr) and isinstance(owner, ast.Name) and owner.id not in hidden:
            found, written = self._resolve(module, owner.id), owner
            if isinstance(found, _Module) and isinstance(node, ast.Attribute):
                found, written = self._resolve(found, node.attr), node  # type: ignore[assignment]
            if isinstance(found, _Module):
                raise ImportError(f"{module.name} uses the module {found.name} as a value")
            if found is not None:
                found.is_qualified |= written is not owner or owner.id != found.text
                piece.needs.append(found)
                piece.edits.append((*module.span(written), found))
                for needed in found.pieces:
                    self._keep(needed)
            return
        outside: list[ast.AST] = []
        if isinstance(node, ast.AnnAssign) and module.defers_annotations and not _is_builtin(node.annotation):
            piece.edits.append(
                (*module.span(node.annotation), "object")
            )  # It may name what is not there yet.
            node = ast.Tuple([node.target, *filter(None, [node.value])])
        if isinstance(node, _Function):
            piece.edits += _annotations(module, node)
        if isinstance(node, _Scope):
            outside = [
                *node.args.defaults,
                *filter(None, node.args.kw_defaults),
                *getattr(node, "decorator_list", ()),
            ]
        for child in outside:
            self._visit(piece, child, hidden)
        if isinstance(node, _Scope):
            hidden |= self._locals(module, node)
            self._local_names |= hidden
        for child in self._children(piece, node):
            self._visit(piece, child, hidden)

    def _children(self, piece: _Piece, node: ast.AST) -> Iterator[ast.AST]:
        body = getattr(node, "body", None)
        children = ast.iter_child_nodes(node)
        if isinstance(node, _Scope):
            children = iter(body if isinstance(body, list) else [node.body])
        for child in children:
            is_only_one = isinstance(body, list) and body == [child]
            if isinstance(child, ast.stmt) and not is_only_one and self._is_cut(piece.module, child):
                piece.edits.append((*piece.module.whole_lines(child), ""))
            elif child not in piece.methods:
                yield child

    def _is_cut(self, module: _Module, node: ast.stmt) -> bool:
        if (
            isinstance(node, ast.If)
            and not node.orelse
            and module.source[module.span(node)[0] :].startswith(b"if")
        ):
            is_all = isinstance(node.test, ast.BoolOp) and isinstance(node.test.op, ast.And)
            first = node.test.values[0] if isinstance(node.test, ast.BoolOp) and is_all else node.test
            return ast.unparse(first).replace("self.", "") in self._scissors.false_conditions
        return self._ours(module, node) is not None

    def _locals(self, module: _Module, scope: _Scope) -> set[str]:
        names = {one.arg for one in ast.walk(scope.args) if isinstance(one, ast.arg)}
        for node in scope.body if isinstance(scope.body, list) else [scope.body]:
            names |= set(_bound_by(node))
        shared = {name for one in ast.walk(scope) if isinstance(one, ast.Global) for name in one.names}
        inner = [
            one for one in ast.walk(scope) if isinstance(one, ast.ImportFrom) and self._ours(module, one)
        ]
        return names - shared - {name for one in inner for name in _bound_by(one)}

    def text(self) -> str:
        self._rename()
        docstring, *statements = self._script.pieces
        ordered, placed = {docstring: None}, {self._script}

        def place_needs(pieces: list[_Piece]) -> None:
            """Each module stays together and in its order, after the modules and the libraries that it needs."""
            needed = [one for piece in pieces for name in piece.needs for one in name.pieces]
            for module in (one.module for one in needed if not isinstance(one.node, _Import)):
                if module not in placed:
                    placed.add(module)
                    place_needs(kept := [one for one in module.pieces if one in self._kept])
                    ordered.update(dict.fromkeys(kept))
            ordered.update(dict.fromkeys(one for one in needed if isinstance(one.node, _Import)))

        # Other libraries wait until they are needed, since the script may set variables that they read.
        standard = [one for one in self._kept if isinstance(one.node, _Import) and _is_standard(one)]
        ordered.update(dict.fromkeys(sorted(standard, key=lambda one: _import_order(one.node))))
        for piece in statements:
            place_needs([] if isinstance(piece.node, _Function) else [piece])
            ordered[piece] = None
        place_needs(statements)
        text, before = "", None
        for piece in ordered:
            is_block = any(isinstance(one, _Function | ast.ClassDef) for one in (before, piece.node))
            is_alike = isinstance(before, _Import) == isinstance(piece.node, _Import)
            gap = "\n\n" if is_block else "" if is_alike else "\n"
            if (
                isinstance(piece.node, ast.ImportFrom)
                and getattr(before, "module", None) == piece.node.module
            ):
                text = f"{text[:-1]}, {ast.unparse(piece.node.names[0])}\n"
            else:
                text += (gap if before else "") + _text_of(piece)
            before = piece.node
        return _FOR_LINTERS.sub("", text)

    def _rename(self) -> None:
        """The libraries' names and the script's are settled first."""
        names = dict.fromkeys(
            [*self._script.names.values(), *(name for one in self._kept for name in one.needs)]
        )
        taken: set[str] = set()
        for name in sorted(names, key=lambda name: not isinstance(name.pieces[0].node, _Import)):
            old, home = name.text, name.pieces[0].module.name.rpartition(".")[2]
            if old in taken or (name.is_qualified and old in self._local_names):
                prefix = "_" if old.startswith("_") else ""
                name.text = f"{prefix}{home.upper() if old.isupper() else home}_{old.lstrip('_')}"
            while name.text in taken:
                name.text += "_"
            taken.add(name.text)
            for piece in name.pieces if name.text != old else ():
                if isinstance(node := piece.node, _Import):
                    node.names = [ast.alias(node.names[0].name, name.text)]
                elif isinstance(node, _Function | ast.ClassDef):
                    at = piece.module.source.index(f" {old}".encode(), piece.module.span(node)[0]) + 1
                    piece.edits.append((at, at + len(old), name))


def _bound_by(node: ast.AST) -> Iterator[str]:
    """The names that a statement binds in its own scope."""
    if isinstance(node, _Function | ast.ClassDef):
        yield node.name
    elif isinstance(node, _Import):
        yield from (one.asname or one.name.partition(".")[0] for one in node.names)
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not isinstance(node, ast.Lambda):
        if isinstance(node, ast.ExceptHandler) and node.name:
            yield node.name
        for child in ast.iter_child_nodes(node):
            yield from _bound_by(child)


def _annotations(module: _Module, function: _Function) -> Iterator[tuple[int, int, str]]:
    arguments, source = function.args, module.source
    defaults = {module.span(one)[0] for one in (*arguments.defaults, *arguments.kw_defaults) if one}
    for argument in (one for one in ast.walk(arguments) if isinstance(one, ast.arg)):
        if argument.annotation:
            start, end = module.span(argument.annotation)
            has_default = end + len(" = ") in defaults
            yield source.rindex(b":", 0, start), end + 3 * has_default, "=" if has_default else ""
    if function.returns:
        start, end = module.span(function.returns)
        yield source.rindex(b")", 0, source.rindex(b"->", 0, start)) + 1, source.index(b":", end), ""


def _acts(piece: _Piece) -> bool:
    """Whether it is there for what it does as its module is imported, such as to register a function."""
    is_docstring = isinstance(piece.node, ast.Expr) and isinstance(piece.node.value, ast.Constant)
    is_main = isinstance(piece.node, ast.If) and "__name__" in ast.unparse(piece.node.test)
    return not (is_docstring or is_main or any(_bound_by(piece.node)))


def _is_builtin(annotation: ast.expr) -> bool:
    return all(
        one.id in (*vars(builtins), "Any") for one in ast.walk(annotation) if isinstance(one, ast.Name)
    )


def _is_standard(piece: _Piece) -> bool:
    return ast.unparse(piece.node).split()[1].partition(".")[0] in sys.stdlib_module_names


def _import_order(node: ast.stmt) -> tuple[bool, str]:
    return isinstance(node, ast.ImportFrom), ast.unparse(node)


def _text_of(piece: _Piece) -> str:
    module, node = piece.module, piece.node
    if isinstance(node, _Import):
        return ast.unparse(node) + "\n"
    edits = [*piece.edits, *((*module.with_gap(method), "") for method in piece.methods)]
    (at, last), text = module.whole_lines(node), ""
    for start, end, new in sorted(edits, key=lambda edit: edit[:2]):
        text += module.source[at:start].decode() + (new if isinstance(new, str) else new.text)
        # A block does not begin with the blank line that followed what was cut.
        at = end + (not new and text.endswith((":\n", "\n\n")) and module.source.startswith(b"\n", end))
    text += module.source[at:last].decode()
    if isinstance(node, ast.ClassDef) and all(one in piece.methods for one in node.body):
        text += "    pass\n"
    return text
