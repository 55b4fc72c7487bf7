"""Finding where code computes with a Python bool in a way that an array of one would not.

A bool among the arguments is static, but under `jax.jit` it is an array: `~True` is -2 here and False there,
and `True + True` is 2 and True. No object can pass for both, so the operands are looked at as the code runs.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import inspect
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tracedispatch._util.lru import LRU
from tracedispatch.state.lines import Lines, watching_lines

Operand = Callable[[types.FrameType], Any]
"""Reads a value without running any of the user's code. It gives None where it cannot."""

_NAMES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "STORE_FAST_LOAD_FAST")
_IDLE = ("EXTENDED_ARG", "NOP", "PRECALL", "TO_BOOL", "UNARY_NOT")
_FIELDS = (types.MemberDescriptorType, type(collections.namedtuple("Pair", "first").first))  # type: ignore[attr-defined]


class ComputesWithBool(BaseException):
    """The function is to be run again, with its bools traced."""

    def __init__(self, history: Any) -> None:
        self.history = history


def _name(name: str) -> Operand:
    return lambda frame: frame.f_locals.get(name, frame.f_globals.get(name))


def _attribute(owner: Operand, name: str) -> Operand:
    def read(frame: types.FrameType) -> Any:
        found = inspect.getattr_static(value := owner(frame), name, None)
        return getattr(value, name, None) if isinstance(found, _FIELDS) else found

    return read


def _item(key: Operand, container: Operand) -> Operand:
    def read(frame: types.FrameType) -> Any:
        at, value = key(frame), container(frame)
        if issubclass(type(value), Mapping) and type(at) in (str, int):
            return value.get(at)
        is_inside = (
            issubclass(type(value), (list, tuple)) and type(at) is int and -len(value) <= at < len(value)
        )
        return value[at] if is_inside else None

    return read


class _Get(functools.partial[Any]):
    """Reads a mapping whose `get` is about to be called."""


def _all_bools(*operands: Operand) -> Operand:
    return lambda frame: all(type(each(frame)) is bool for each in operands) or None


def _find(code: types.CodeType) -> dict[int, Operand]:
    found: dict[int, Operand] = {}
    stack: list[Operand] = []  # the top of the interpreter's, as far as it is known
    pop = lambda: stack.pop() if stack else lambda frame: None
    for step in dis.get_instructions(code):
        op, value = step.opname, step.argval
        if op.startswith(_NAMES):
            names = value if type(value) is tuple else (value,)
            stack += map(_name, names[op.startswith("STORE") :])
        elif op in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(lambda frame, value=value: value)  # type: ignore[misc]
        elif op in ("LOAD_ATTR", "LOAD_METHOD"):
            owner = pop()
            if hasattr(np.ndarray, value) and not hasattr(bool, value):
                found[step.offset] = _all_bools(owner)
            stack.append(_Get(owner) if value == "get" else _attribute(owner, value))
        elif op == "CALL" and value in (1, 2) and len(stack) > value and type(stack[-value - 1]) is _Get:
            stack[-value - 1 :] = [_item(stack[-value], stack[-value - 1])]
        elif op == "BINARY_SUBSCR" or (op == "BINARY_OP" and step.argrepr == "[]"):
            stack.append(_item(pop(), pop()))
        elif op == "COMPARE_OP" or (op == "BINARY_OP" and step.argrepr in ("&", "|", "^")):
            stack.append(_all_bools(pop(), pop()))
        elif op not in _IDLE:
            count = (
                1
                if op == "UNARY_INVERT"
                else 2 * (op == "BINARY_OP" and step.argrepr in ("+", "+=", "*", "*="))
            )
            if 0 < count <= len(stack):
                found[step.offset] = _all_bools(*stack[-count:])
            stack.clear()
    return found


_known: LRU[tuple[types.CodeType, dict[int, Operand]]] = LRU(4096)


def _arithmetic_in(code: types.CodeType) -> dict[int, Operand]:
    """By the offset of each `~`, `+`, `*` and attribute of arrays, whether its operands are bools."""
    return _known.get_or_make(id(code), lambda: (code, _find(code)))[1]


@contextlib.contextmanager
def stopping_at_arithmetic(codes: Sequence[types.CodeType], history: Any) -> Iterator[None]:
    """Raise `ComputesWithBool` in these functions, before a bool is used as only an array can be."""
    places = {id(code): found for code in codes if (found := _arithmetic_in(code))}

    def check(frame: types.FrameType, offset: int) -> None:
        if (are_bools := places.get(id(frame.f_code), {}).get(offset)) and are_bools(frame):
            raise ComputesWithBool(history)

    lines = Lines()
    with watching_lines([code for code in codes if id(code) in places], lines, check):
        yield
    inverts = lambda code: any(
        dis.opname[code.co_code[at]] == "UNARY_INVERT" for at in places.get(id(code), ())
    )
    if lines.ran is None and any(map(inverts, codes)):
        warnings.warn(
            "Under a debugger or a coverage tool, td.jit cannot see whether ~ is applied to a Python bool "
            "among the arguments. If it is, pass jnp.asarray(flag): ~True is -2.",
            stacklevel=2,
        )
