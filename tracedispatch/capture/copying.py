"""Copies of a function that are compiled from its source, with hooks in them. The function stays as it is."""

from __future__ import annotations
import __future__

import ast
import copy
import dis
import functools
import linecache
import types
from collections.abc import Callable, Iterable
from typing import Any

from tracedispatch.capture.state.expressions import class_member

_SEEING_LOCALS = frozenset(
    {"locals", "vars", "dir", "eval", "exec", "breakpoint", "_getframe", "currentframe"}
)
_SUSPENDS = 0x20 | 0x80 | 0x200  # a generator, a coroutine, or both


def at(new: Any, old: Any) -> Any:
    """`new`, at the first line of `old`."""
    new.lineno = new.end_lineno = old.lineno
    new.col_offset = new.end_col_offset = old.col_offset
    return ast.fix_missing_locations(new)


def function(name: str, parameters: Iterable[str], body: list[Any]) -> ast.FunctionDef:
    node: Any = ast.parse("def f(): pass").body[0]
    node.name, node.body, node.args.args = name, body, [ast.arg(each) for each in parameters]
    return node  # type: ignore[no-any-return]


def through(hook: str, value: ast.expr) -> ast.expr:
    """`hook(value)`."""
    return ast.fix_missing_locations(
        ast.copy_location(ast.Call(ast.Name(hook, ast.Load()), [value], []), value)
    )


def like(fn: types.FunctionType, code: types.CodeType, cells: dict[str, Any]) -> types.FunctionType:
    """A function with this code, and with these cells beside or in the place of its own."""
    cells = dict(zip(fn.__code__.co_freevars, fn.__closure__)) | cells if fn.__closure__ else cells
    closure = tuple(map(cells.__getitem__, code.co_freevars))
    new = types.FunctionType(code, fn.__globals__, fn.__name__, fn.__defaults__, closure)
    new.__kwdefaults__ = fn.__kwdefaults__
    return new


def with_function(fn: Any, convert: Callable[[types.FunctionType], Any]) -> Any:
    """A callable like `fn`, with the function that it runs converted."""
    if (cls := type(fn)) is types.FunctionType:
        return convert(fn)
    if cls is functools.partial:
        inner = with_function(fn.func, convert)
        return fn if inner is fn.func else cls(inner, *fn.args, **fn.keywords)
    method, obj = (
        (fn.__func__, fn.__self__) if cls is types.MethodType else (class_member(cls, "__call__"), fn)
    )
    if type(method) is not types.FunctionType or (inner := convert(method)) is method:
        return fn
    return types.MethodType(inner, obj)


def compiled(node: ast.FunctionDef, like: types.CodeType, hooks: Iterable[str] = ()) -> types.CodeType:
    outer = at(function("<outer>", (*like.co_freevars, *hooks), [node]), node)
    flags = like.co_flags & __future__.annotations.compiler_flag
    code = compile(ast.Module([outer], []), like.co_filename, "exec", flags, dont_inherit=True)
    for _ in range(2):
        code = next(each for each in code.co_consts if isinstance(each, types.CodeType))
    return code.replace(co_name=like.co_name, co_qualname=like.co_qualname)


def _meaning(code: types.CodeType) -> list[Any]:
    """Its instructions, but for how a method is called, which depends on the imports that a compiler saw."""
    found: list[Any] = [code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], code.co_flags & 0xC]
    for step in dis.get_instructions(code):
        if step.opname not in ("PUSH_NULL", "EXTENDED_ARG", "NOP", "PRECALL"):
            value = _meaning(step.argval) if isinstance(step.argval, types.CodeType) else repr(step.argval)
            is_jump = step.opcode in dis.hasjrel
            found.append((step.opname.replace("_METHOD", "_ATTR"), None if is_jump else value))
    return found


@functools.lru_cache(maxsize=8)
def _parsed(source: str) -> ast.Module | None:
    try:
        return ast.parse(source)
    except SyntaxError:
        return None


def source_of(fn: types.FunctionType) -> ast.FunctionDef | None:
    """None unless its source is at hand and still compiles to what it runs."""
    code = fn.__code__
    if code.co_flags & _SUSPENDS or not _SEEING_LOCALS.isdisjoint(code.co_names):
        return None
    tree = _parsed("".join(linecache.getlines(code.co_filename, fn.__globals__)))
    for found in ast.walk(tree) if tree else ():
        if not isinstance(found, (ast.FunctionDef, ast.Lambda)):
            continue
        if min(each.lineno for each in (found, *getattr(found, "decorator_list", ()))) != code.co_firstlineno:
            continue
        found = copy.deepcopy(found)
        body = (
            [ast.copy_location(ast.Return(found.body), found.body)]
            if isinstance(found, ast.Lambda)
            else found.body
        )
        node = ast.copy_location(function("<function>", (), body), found)
        node.args = found.args
        node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
        for parameter in ast.walk(node.args):
            if isinstance(parameter, ast.arg):
                parameter.annotation = None
        try:
            if _meaning(compiled(node, code)) == _meaning(code):
                return node
        except SyntaxError:
            continue
    return None
