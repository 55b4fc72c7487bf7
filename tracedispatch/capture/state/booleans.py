"""Finding where code computes with a Python bool in a way that an array of one would not.

A bool among the arguments is static, but under `jax.jit` it is an array: `~True` is -2 here and False there,
and `True + True` is 2 and True. No object can pass for both, so each line's operands are looked at first.
"""

from __future__ import annotations

import enum
import operator
import types
from typing import Any

import numpy as np

from tracedispatch.capture.state.bytecode import Probe
from tracedispatch.capture.state.expressions import UNKNOWN, Call, Expression, Operation, Part, value_of
from tracedispatch.capture.state.history import Bools
from tracedispatch.capture.state.trust import package_of
from tracedispatch.capture.state.values import is_array

_KEEPING_BOOLS = frozenset({"&", "|", "^", "&=", "|=", "^=", "COMPARE_OP"})
_INVERTS = (operator.invert, operator.inv)
_COMBINES = (operator.add, operator.iadd, operator.mul, operator.imul)


class _Odds(enum.IntEnum):
    """That an expression is a bool which `jax.jit` would have traced."""

    NONE = 0
    SLIGHT = 1
    """It is the result of a Python function or a property."""
    EVEN = 2
    SURE = 3


def _odds(expression: Expression, look: Any) -> _Odds:
    if (value := look(expression)) is not UNKNOWN:
        return _Odds.SURE if type(value) is bool else _Odds.NONE
    match expression:
        case Operation(symbol, operands) if symbol in _KEEPING_BOOLS:
            return min(_odds(each, look) for each in operands)
        case Operation():
            return _Odds.NONE
        case Call(fn) if (called := look(fn)) is not UNKNOWN:
            if isinstance(called, type) or package_of(called) in ("jax", "jaxlib", "numpy") or called is len:
                return _Odds.NONE
            return _Odds.EVEN if type(called) is types.BuiltinFunctionType else _Odds.SLIGHT
        case Call(Part() as part) | (Part() as part):
            holder = look(part.of)
            if is_array(holder) or (part.kind == "." and hasattr(np.ndarray, part.key)):
                return _Odds.NONE
            if holder is UNKNOWN and type(part.of) is Part:
                return _odds(part.of, look)
            return _Odds.EVEN if holder is UNKNOWN or type(holder) in (list, dict, tuple) else _Odds.SLIGHT
    return _Odds.EVEN


def bools_for(probe: Probe, frame: types.FrameType, *, on_entry: bool) -> Bools:
    """How bools have to be given to a function that is about to do this."""
    look = lambda expression: value_of(expression, frame, on_entry=on_entry)
    kind, operands = probe.kind, probe.operands or ()
    if kind == "operator":
        fn, *rest = operands
        if not any(look(fn) is each for each in (*_INVERTS, *_COMBINES)):
            return "static"
        if not rest:  # whoever is handed it applies it out of sight
            return "perhaps"
        kind, operands = "invert" if len(rest) == 1 else "combine", tuple(rest)
    odds = min(_odds(each, look) for each in operands)
    least = {"invert": _Odds.SLIGHT, "combine": _Odds.EVEN}.get(kind, _Odds.SURE)
    return "traced" if odds is _Odds.SURE else "perhaps" if odds >= least else "static"
