"""Telling which objects a running frame's next instruction is about to take.

Python shows a tracer a frame's variables but not its stack. CPython keeps the stack just after the variables,
so the addresses there can be read and compared with an `id`. No address is ever made into an object.
"""

from __future__ import annotations

import ctypes
import dis
import functools
import sys
from types import CodeType, FrameType

_WORD = ctypes.sizeof(ctypes.c_void_p)
_TAGS = 3
"""The low bits of an address, in which Python 3.14 notes who owns the reference."""
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")


def tops_of_stack(code: CodeType) -> dict[int, int]:
    """By the offset of each instruction, the number of slots in use before it: variables, then the stack."""
    bytecode = dis.Bytecode(code)
    steps = list(bytecode)
    position = {step.offset: index for index, step in enumerate(steps)}
    variables = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
    handlers = bytecode.exception_entries  # type: ignore[attr-defined]
    pending = [(position[each.target], variables + each.depth + each.lasti + 1) for each in handlers]
    pending.append((next(at for at, step in enumerate(steps) if step.opname == "RESUME"), variables))
    tops: dict[int, int] = {}
    while pending:
        index, top = pending.pop()
        if index == len(steps) or (step := steps[index]).offset in tops:
            continue
        tops[step.offset] = top
        if step.opcode in dis.hasjrel:
            pending.append((position[step.argval], top + dis.stack_effect(step.opcode, step.arg, jump=True)))
        if not step.opname.startswith(_ENDS):
            pending.append((index + 1, top + dis.stack_effect(step.opcode, step.arg, jump=False)))
    return tops


def _words(frame: FrameType, start: int, count: int) -> list[int]:
    # A frame object holds its caller, and then the address of the interpreter's own record of it.
    record = ctypes.c_size_t.from_address(id(frame) + object.__basicsize__ + _WORD).value
    return [word & ~_TAGS for word in (ctypes.c_size_t * count).from_address(record + start * _WORD)]


@functools.cache
def first_slot() -> int | None:
    """Where the variables begin in a frame's record. None on an interpreter that is laid out otherwise."""
    if sys.implementation.name != "cpython" or sys.version_info >= (3, 15):
        return None
    first = object()
    words = _words(sys._getframe(), 0, 12)
    return words.index(id(first)) if id(first) in words else None


def operands(frame: FrameType, top: int, count: int) -> list[int]:
    """The ids of the `count` objects below slot `top`."""
    start = first_slot()
    assert start is not None
    return _words(frame, start + top - count, count)
