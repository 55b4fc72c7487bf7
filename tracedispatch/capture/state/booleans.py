"""Finding where code computes with a Python bool in a way that an array of one would not.

A bool among the arguments is static, but under `jax.jit` it is an array: `~True` is -2 here and False there,
and `True + True` is 2 and True. No object can pass for both, so the operands are looked at as the code runs.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import itertools
import operator
import os
import sys
import sysconfig
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from tracedispatch._jax.source import JAX_FOLDER, is_engine_file
from tracedispatch._util.lru import LRU
from tracedispatch.capture.state.lines import Inspector, inspecting
from tracedispatch.capture.state.operands import first_slot, operands, tops_of_stack

_BOOLS = frozenset({id(True), id(False)})
_INVERTS = frozenset(map(id, (operator.invert, operator.inv)))
_COMBINES = frozenset(map(id, (operator.add, operator.iadd, operator.mul, operator.imul)))
_CALL = "PRECALL" if sys.version_info < (3, 12) else "CALL"
_TESTS = ("IS_OP", "CONTAINS_OP", "UNARY_NOT", "COMPARE_OP")
_PYTHON_FOLDER = os.path.join(sysconfig.get_path("stdlib"), "")
_NUMPY_FOLDER = os.path.join(os.path.dirname(np.__file__), "")


class ComputesWithBool(BaseException):
    """The function is to be run again, with its bools traced."""

    def __init__(self, history: Any) -> None:
        self.history = history


class _Place(NamedTuple):
    top: int
    operands: int
    is_arithmetic: Callable[[list[int]], bool]


def _is_inverter(ids: list[int]) -> bool:
    """Whoever is handed `operator.invert` may apply it out of sight."""
    return ids[0] in _INVERTS


def _combines_bools(ids: list[int]) -> bool:
    return not _COMBINES.isdisjoint(ids[:2]) and _BOOLS.issuperset(ids[2:])


def _find(code: CodeType, is_users: bool) -> dict[int, _Place]:
    found: dict[int, tuple[int, Callable[[list[int]], bool]]] = {}
    names_a_function = not {"add", "iadd", "mul", "imul"}.isdisjoint(code.co_names)
    for before, step in itertools.pairwise(dis.get_instructions(code)):
        if step.opname == "UNARY_INVERT":
            found[step.offset] = 1, _BOOLS.issuperset
        elif step.opname == "BINARY_OP" and step.argrepr in ("+", "+=", "*", "*="):
            if before.opname not in _TESTS:  # (a is None) + (b is None) counts, under jax.jit too
                found[step.offset] = 2, _BOOLS.issuperset
        elif before.opname.startswith("LOAD_") and before.argval in ("invert", "inv"):
            found[step.offset] = 1, _is_inverter
        elif step.opname == _CALL and step.arg == 2 and names_a_function:
            found[step.offset] = 4, _combines_bools
        elif (
            is_users
            and step.opname in ("LOAD_ATTR", "LOAD_METHOD")
            and hasattr(np.ndarray, step.argval)
            and not hasattr(bool, step.argval)
        ):
            found[step.offset] = 1, _BOOLS.issuperset
    tops = tops_of_stack(code) if found else {}
    return {at: _Place(tops[at], *test) for at, test in found.items() if at in tops}


@functools.cache
def _handles_arguments(filename: str) -> bool:
    """False for Python's, NumPy's, JAX's and our own files, which make arrays before they compute."""
    is_python = filename.startswith((_PYTHON_FOLDER, "<frozen")) and "-packages" not in filename
    return not (is_python or is_engine_file(filename) or filename.startswith((JAX_FOLDER, _NUMPY_FOLDER)))


_known: LRU[tuple[CodeType, dict[int, _Place]]] = LRU(8192)


def _places_in(code: CodeType, is_users: bool) -> dict[int, _Place]:
    """By their offsets, the instructions that could use a bool as an array."""
    return _known.get_or_make((id(code), is_users), lambda: (code, _find(code, is_users)))[1]


@contextlib.contextmanager
def stopping_at_arithmetic(codes: Sequence[CodeType], history: Any) -> Iterator[None]:
    """Raise `ComputesWithBool` before a bool is used as only an array can be. `codes` are the user's."""
    if history is None:
        yield
        return
    users = set(map(id, codes))
    places: dict[int, dict[int, _Place]] = {}

    def wants(code: CodeType) -> bool:
        if id(code) not in places and _handles_arguments(code.co_filename):
            places[id(code)] = _places_in(code, id(code) in users)
            kept.append(code)
        return bool(places.get(id(code)))

    def check(frame: FrameType, offset: int) -> None:
        place = places.get(id(frame.f_code), {}).get(offset)
        if place and place.is_arithmetic(operands(frame, place.top, place.operands)):
            raise ComputesWithBool(history)

    kept: list[CodeType] = []
    with inspecting(Inspector(wants, check)) if first_slot() else contextlib.nullcontext(False) as is_watched:
        yield
    if not is_watched and any(dis.opmap["UNARY_INVERT"] in code.co_code[::2] for code in codes):
        warnings.warn(
            "Under a debugger or a coverage tool, td.jit cannot see whether ~ is applied to a Python bool "
            "among the arguments. If it is, pass jnp.asarray(flag): ~True is -2.",
            stacklevel=2,
        )
