"""Why JAX asks a tracer for its value. It asks in one way, whether it needs the answer or is only curious."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import jax
import numpy as np

from tracedispatch._jax.core import Aval
from tracedispatch._jax.source import JAX_FOLDER, is_raised_by_user


class Concretization(NamedTuple):
    what: str
    """The reader, for messages."""
    decide: Callable[[Any], int] | None = None
    """Gives all that the reader keeps of the value. None if the value itself leaves."""
    optional: bool = False
    """Whether JAX has a way to go on without an answer, as it does under `jax.jit`."""


_RELAYS = frozenset({"concrete", "to_concrete_value", "is_concrete"})
_INDEXING = frozenset({"__index__", "__hex__", "__oct__", "_is_slice_element_none_or_constant_or_symbolic"})
_COPING = frozenset({"roll", "delete", "fori_loop", "power", "is_constant_dim"})
"""These try for a Python integer, and have a dynamic form for when they get none."""
_ASKERS = _INDEXING | _COPING | {"__bool__", "__int__", "expand_bool_indices", "concrete_or_error"}


def concretization_in(frame: FrameType, aval: Aval) -> Concretization | None:
    """What the caller in `frame` wants of a value. None if it is idle, or is about to reject the type."""
    while frame.f_code.co_name in _RELAYS and frame.f_back is not None:
        frame = frame.f_back
    if (asker := frame.f_code.co_name) not in _ASKERS:
        return None
    callers = _jax_callers(frame)
    optional = not _COPING.isdisjoint(callers) and "tile" not in callers
    integer = not aval.shape and getattr(aval.dtype, "kind", "") in ("b", "i", "u")
    if asker == "__bool__":
        return Concretization("a condition", bool) if aval.size == 1 else None
    if asker == "__int__":
        return None if aval.shape else Concretization("int()", int)
    if asker == "expand_bool_indices":
        return Concretization("a boolean mask")
    if asker == "concrete_or_error" and (not integer or "_item" in callers):
        return Concretization(".item()" if "_item" in callers else f"JAX's {callers[-1]}()", None, optional)
    if integer:
        return Concretization("a size or an index", _whole_number, optional)
    return None


def is_converting(frame: FrameType) -> bool:
    """Whether `jnp.asarray` or the like asks. Unless a tracer has a value, they hand it back as it is."""
    while frame.f_code.co_name in _RELAYS and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code.co_name in ("array", "_convert_element_type")


def _whole_number(value: Any) -> int:
    return operator.index(np.asarray(value).item())


def _jax_callers(frame: FrameType | None) -> list[str]:
    names = []
    while frame is not None and frame.f_code.co_filename.startswith(JAX_FOLDER):
        names.append(frame.f_code.co_name)
        frame = frame.f_back
    return names or ["function"]


_STAND_INS = re.compile("Recorded<|LazyArray|HostValue")
_REFUSALS = re.compile(
    r"[Tt]raced array|Tracer|arrays are immutable|outside of `?jax\.jit"
    r"|Reverse-mode differentiation does not work|Non-hashable static"
)


def is_about_tracing(error: Any) -> bool:
    """Whether an error may arise only because a tracer stood in for an array, a NumPy array or a number."""
    tracer_errors = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
    if isinstance(error, tracer_errors) or _STAND_INS.search(str(error)):
        return True
    return not is_raised_by_user(error) and bool(_REFUSALS.search(str(error)))
