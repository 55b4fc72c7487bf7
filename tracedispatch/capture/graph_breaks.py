"""Rewriting a function's source, so that each run of statements between two graph breaks is a closure.

    loss, grads = value_and_grad(f)(model, x)            def region():
    optimizer.update(model, grads)                 ->        nonlocal loss, grads
    history.append(loss.item())                              ...
                                                         run(region, 0)
                                                         enter(history.append)(loss.item())

Control flow, scopes and line numbers stay as they were, so with `run = lambda region, _: region()` it is the
same function.
"""

from __future__ import annotations

import ast
import copy
import types
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from tracedispatch.capture import copying
from tracedispatch.capture.copying import at

RUN, MARK, ENTER = "<run>", "<mark>", "<enter>"
END = -1
"""What `mark` is given after a region's last statement. Before each one, it gets that one's number."""

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_IN_REGIONS = (
    *(ast.Assign, ast.AugAssign, ast.Expr, ast.Assert, ast.Pass, ast.FunctionDef),
    *(ast.If, ast.For, ast.While, ast.With),
)
_NEVER_WITHIN = (
    ast.Return,
    ast.Delete,
    ast.Try,
    ast.TryStar,
    ast.Match,
    ast.Import,
    ast.ImportFrom,
    ast.ClassDef,
)
_READERS = frozenset({"item", "tolist"})


class Statement(NamedTuple):
    number: int
    lines: range
    assigned: frozenset[str]


class Span(NamedTuple):
    """The statements of one region."""

    statements: tuple[Statement, ...]
    outputs: tuple[str, ...]
    """The locals that it assigns and that other code may read."""


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """A node and those in it, but not the insides of nested functions and classes."""
    pending = [node]
    for each in pending:
        yield each
        if not isinstance(each, _SCOPES):
            pending += ast.iter_child_nodes(each)
        elif not isinstance(each, ast.ClassDef):
            pending += filter(
                None, (*each.args.defaults, *each.args.kw_defaults, *getattr(each, "decorator_list", ()))
            )


def _assigned(statement: ast.stmt) -> frozenset[str]:
    nodes = list(_own_nodes(statement))
    loops = (each for node in nodes if isinstance(node, _COMPREHENSIONS) for each in node.generators)
    private = {id(name) for each in loops for name in ast.walk(each.target)}
    names = (
        n.id
        for n in nodes
        if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store) and id(n) not in private
    )
    return frozenset(
        [*names, *(n.name for n in nodes if isinstance(n, (ast.FunctionDef, ast.AsyncFunctionDef)))]
    )


def _blocks(statement: ast.AST) -> Iterator[tuple[Any, str]]:
    """Each node in a compound statement that has a block, with the block's field."""
    if not isinstance(statement, _SCOPES):
        for node in (statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
            yield from (
                (node, field) for field in ("body", "orelse", "finalbody") if getattr(node, field, None)
            )


def _leaves_loop(statement: ast.AST) -> bool:
    """Whether it has a `break` or a `continue` for a loop around it."""
    if isinstance(statement, (ast.Break, ast.Continue)):
        return True
    is_loop = isinstance(statement, (ast.For, ast.While))
    blocks = (getattr(node, field) for node, field in _blocks(statement) if not (is_loop and field == "body"))
    return any(_leaves_loop(inner) for block in blocks for inner in block)


def _is_reading(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call):
        return False
    return getattr(node.func, "attr", None) in _READERS or getattr(node.func, "id", None) == "print"


def _name(name: str, context: Any = ast.Load) -> ast.Name:
    return ast.Name(name, context())


def _call(name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(_name(name), list(args), [])


class _Entering(ast.NodeTransformer):
    """Has each call go through `enter`."""

    def visit(self, node: ast.AST) -> Any:
        return node if isinstance(node, _SCOPES) else super().visit(node)

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        node.func = copying.through(ENTER, node.func)
        return node


class Definition:
    """A function's source, with each statement that computes and then stores or reads split in two."""

    def __init__(self, code: types.CodeType, node: ast.FunctionDef) -> None:
        self._code, self._node = code, node
        own = [each for statement in node.body for each in _own_nodes(statement)]
        self._declarations = [each for each in own if isinstance(each, (ast.Global, ast.Nonlocal))]
        self._outer = {name for each in self._declarations for name in each.names}
        self._count = 0
        for each in own if "__class__" in code.co_freevars and code.co_argcount else ():
            if isinstance(each, ast.Call) and getattr(each.func, "id", None) == "super" and not each.args:
                each.args = [at(_name(name), each) for name in ("__class__", code.co_varnames[0])]
        node.body = self._split_block(node.body)

    def _split_block(self, block: Sequence[ast.stmt]) -> list[ast.stmt]:
        statements = [part for statement in block for part in self._split(statement)]
        for statement in statements:
            statement.number = self._count = self._count + 1  # type: ignore[attr-defined]
            for node, field in _blocks(statement):
                setattr(node, field, self._split_block(getattr(node, field)))
        return statements

    def _split(self, statement: Any) -> list[Any]:
        if isinstance(statement, (ast.Global, ast.Nonlocal)):
            return [at(ast.Pass(), statement)]
        if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name):
            plain = ast.Assign([statement.target], statement.value) if statement.value else ast.Pass()
            return self._split(ast.copy_location(plain, statement))
        if not isinstance(statement, (ast.Return, ast.Assign, ast.Expr)) or statement.value is None:
            return [statement]
        value: Any = statement.value
        holder: Any = statement
        field = "value"
        if _is_reading(value) and isinstance(value.func, ast.Attribute):
            holder = value.func
        elif (
            isinstance(value, ast.Call)
            and getattr(value.func, "id", None) == "float"
            and len(value.args) == 1
        ):
            holder, field = value, "args"
        elif isinstance(statement, ast.Expr) or (
            isinstance(statement, ast.Assign) and self._only_binds(statement)
        ):
            return [statement]
        inner = value.args[0] if field == "args" else holder.value
        if isinstance(inner, (ast.Name, ast.Constant, ast.Starred)):
            return [statement]
        self._count += 1
        name = f"<value {self._count}>"
        setattr(holder, field, [at(_name(name), inner)] if field == "args" else at(_name(name), inner))
        first = ast.copy_location(ast.Assign([at(_name(name, ast.Store), inner)], inner), inner)
        return [*self._split(first), statement]

    def _only_binds(self, statement: ast.Assign) -> bool:
        nodes = [node for target in statement.targets for node in ast.walk(target)]
        return not any(
            isinstance(n, (ast.Attribute, ast.Subscript)) or getattr(n, "id", None) in self._outer
            for n in nodes
        )

    def _may_be_compiled(self, statement: ast.stmt) -> bool:
        nodes = list(_own_nodes(statement))
        if (
            not isinstance(statement, _IN_REGIONS)
            or _leaves_loop(statement)
            or _assigned(statement) & self._outer
        ):
            return False
        sets_attribute = any(
            isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) for node in nodes
        )
        if sets_attribute and isinstance(statement, (ast.Assign, ast.AugAssign)):
            return False
        return not any(isinstance(node, _NEVER_WITHIN) or _is_reading(node) for node in nodes)

    def rewritten(
        self, breaks: Collection[int], starts: Collection[int]
    ) -> tuple[types.CodeType, list[Span]]:
        """The statements in `breaks` stay out of regions, and each one in `starts` begins one."""
        node, spans = copy.deepcopy(self._node), []  # type: ignore[var-annotated]
        loads = [each for each in ast.walk(node) if isinstance(each, (ast.Name, ast.AugAssign, ast.Nonlocal))]
        declarations = lambda: copy.deepcopy(self._declarations)

        def region(run: list[Any], in_loop: bool) -> list[ast.stmt]:
            inside = {id(each) for statement in run for each in ast.walk(statement)}
            read = {name for each in loads if in_loop or id(each) not in inside for name in _names_read(each)}
            statements = tuple(
                Statement(s.number, range(s.lineno, s.end_lineno + 1), _assigned(s)) for s in run
            )
            assigned = sorted(frozenset().union(*(each.assigned for each in statements)))
            spans.append(Span(statements, tuple(name for name in assigned if name in read)))
            # On the function's first line, so that a statement's own line starts after its mark.
            mark = lambda number: at(ast.Expr(_call(MARK, ast.Constant(number))), node)
            body = [part for each in run for part in (mark(each.number), each)] + [mark(END)]
            shared = [at(ast.Nonlocal(assigned), run[0])] if assigned else []
            name = f"<part of {self._code.co_name}>"
            start = ast.Expr(_call(RUN, _name(name), ast.Constant(len(spans) - 1)))
            return [
                at(copying.function(name, (), [*declarations(), *shared, *body]), node),
                at(start, run[0]),
            ]

        def rewrite(block: list[Any], in_loop: bool) -> list[ast.stmt]:
            done: list[ast.stmt] = []
            run: list[ast.stmt] = []
            for statement in (*block, None):
                fits = (
                    statement is not None
                    and statement.number not in breaks
                    and self._may_be_compiled(statement)
                )
                if run and (not fits or statement.number in starts):  # type: ignore[union-attr]
                    done, run = done + region(run, in_loop), []
                if fits:
                    run.append(statement)  # type: ignore[arg-type]
                elif statement is not None:
                    blocks = [(each, field, getattr(each, field)) for each, field in _blocks(statement)]
                    for each, field, _ in blocks:
                        setattr(each, field, [])
                    done.append(_Entering().visit(statement))
                    for each, field, inner in blocks:
                        setattr(
                            each,
                            field,
                            rewrite(inner, in_loop or isinstance(statement, (ast.For, ast.While))),
                        )
            return done

        body = rewrite(node.body, False)
        parameters = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
        bound = sorted(
            {name for span in spans for each in span.statements for name in each.assigned} - parameters
        )
        locals_ = [
            at(ast.AnnAssign(_name(name, ast.Store), ast.Constant(None), None, 1), node) for name in bound
        ]
        node.body = [*declarations(), *locals_, *body]
        return copying.compiled(node, self._code, (RUN, MARK, ENTER)), spans


def _names_read(node: ast.AST) -> Sequence[str]:
    if isinstance(node, ast.Nonlocal):
        return node.names
    name = node.target if isinstance(node, ast.AugAssign) else node
    is_read = isinstance(name, ast.Name) and (name is not node or not isinstance(name.ctx, ast.Store))
    return [name.id] if is_read else []  # type: ignore[attr-defined]


def definition_of(fn: types.FunctionType) -> Definition | None:
    node = copying.source_of(fn)
    return Definition(fn.__code__, node) if node else None
