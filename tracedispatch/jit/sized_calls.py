"""Getting a function past `len`, boolean masks and `jnp.unique`, which refuse symbolic sizes.

Nothing is replaced. A copy of the function is compiled from its source, in which each callee and each indexed
value first goes through a hook. The hook hands back a form that takes symbols, or a copy of a callee in turn.
"""

from __future__ import annotations

import ast
import functools
import types
from collections.abc import Callable
from typing import Any

from tracedispatch._jax.lenient import lenient_forms
from tracedispatch._jax.selections import Selector
from tracedispatch._util.lru import LRU
from tracedispatch.capture import copying
from tracedispatch.capture.state.bytecode import note_copy
from tracedispatch.capture.state.sources import cell_value
from tracedispatch.capture.state.trust import is_traceable_module, trust

_CALLED, _INDEXED = "<called>", "<indexed>"
_copies: LRU[tuple[types.CodeType, types.CodeType | None]] = LRU(1024)


class _Hooking(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        node.func = copying.through(_CALLED, node.func)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.Subscript:
        self.generic_visit(node)
        node.value = copying.through(_INDEXED, node.value) if isinstance(node.ctx, ast.Load) else node.value
        return node


def _hooked(fn: types.FunctionType) -> types.CodeType | None:
    if (node := copying.source_of(fn)) is None:
        return None
    code = copying.compiled(_Hooking().visit(node), fn.__code__, (_CALLED, _INDEXED))
    return code if note_copy(code, fn.__code__) else None


def is_refused_length(error: BaseException) -> bool:
    return isinstance(error, TypeError) and "cannot be interpreted as an integer" in str(error)


class SizedCalls:
    def __init__(self, selector: Selector | None) -> None:
        self._selector = selector
        self._copying: list[Any] = []
        indexed = selector.indexed if selector else lambda value: value
        self._hooks = {_CALLED: types.CellType(self.called), _INDEXED: types.CellType(indexed)}

    def called(self, fn: Any) -> Any:
        """What to call in the place of `fn`."""
        if form := lenient_forms().get(id(fn)):
            return form
        if self._selector and (form := self._selector.form_of(fn)):
            return form
        return copying.with_function(fn, self._function)

    def _function(self, fn: types.FunctionType) -> Callable[..., Any]:
        if trust(fn) == "read":
            code = _copies.get_or_make(id(fn.__code__), lambda: (fn.__code__, _hooked(fn)))[1]
            if code is None or _CALLED in fn.__code__.co_freevars:
                return fn
            return functools.update_wrapper(copying.like(fn, code, self._hooks), fn)
        if not is_traceable_module(fn.__globals__.get("__name__", ""), fn.__code__.co_filename):
            return fn
        # A transformation, such as `jax.grad`, calls the function that it is handed or that it holds.
        held = zip(fn.__code__.co_freevars, map(cell_value, fn.__closure__ or ()))
        self._copying.append(fn)
        cells = {name: types.CellType(new) for name, old in held if (new := self._handed(old)) is not old}
        self._copying.pop()
        inner = copying.like(fn, fn.__code__, cells) if cells else fn
        return lambda *args, **kwargs: inner(*map(self._handed, args), **kwargs)

    def _handed(self, value: Any) -> Any:
        return self._function(value) if _holds_read_code(value, self._copying) else value


def _holds_read_code(value: Any, outer: list[Any]) -> bool:
    """Other than by way of the `outer` functions, since closures may hold each other."""
    if type(value) is not types.FunctionType or value in outer:
        return False
    held = map(cell_value, value.__closure__ or ())
    return trust(value) == "read" or any(_holds_read_code(each, [*outer, value]) for each in held)
