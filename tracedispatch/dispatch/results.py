"""Checking that what a handler returns can stand in for the operator's own results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tracedispatch._jax import core
from tracedispatch._jax.core import Aval
from tracedispatch._jax.source import Origin
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.dispatch.table import NoKernelError
from tracedispatch.dispatch.values import Value, type_of, unwrap, wrap


class ResultError(TypeError):
    """A mode, kernel or formula returned a result with the wrong shape, dtype or structure."""


class NoShapeRule(TypeError):
    """The types of a defined operator's results cannot be worked out."""


def check_results(author: Any, op: Operator, args: Sequence[Any], params: Params, out: Any) -> Any:
    """`out` with the operator's weak types. `author`, an object or a description, is named in errors.

    The code around the call was traced for the operator's own types, so no others can be allowed.
    """
    if not core.has_abstract_eval(op.primitive):
        return out
    arrays, params = op.pack(args, params)
    try:
        avals, _ = core.abstract_eval(op.primitive, [type_of(array) for array in arrays], params)
    except (NoShapeRule, NoKernelError):
        return out  # it can only be run eagerly, where nothing depends on its type
    if not op.primitive.multiple_results:
        return _check(author, op, out, avals[0])
    if not isinstance(out, (list, tuple)):
        raise _error(author, op, f"a {type(out).__name__}", f"a list of {len(avals)}")
    if len(out) != len(avals):
        raise _error(author, op, f"{len(out)} results", str(len(avals)))
    return [_check(author, op, result, aval) for result, aval in zip(out, avals)]


def _check(author: Any, op: Operator, result: Any, aval: Aval) -> Any:
    if getattr(result, "aval", None) is aval and type(result) is core.ConcreteArray:
        return result
    if not isinstance(aval, core.ShapedArray):
        return result
    try:
        got = type_of(result)
    except TypeError:
        what = "None" if result is None else f"a {type(result).__name__}"
        raise _error(author, op, what, core.describe(aval)) from None
    if (got.shape, got.dtype) != (aval.shape, aval.dtype):
        raise _error(author, op, core.describe(got), core.describe(aval))
    if isinstance(unwrap(result), Value):
        return wrap(unwrap(result), aval)
    return core.match_weak_type(core.as_array(result), aval)


def host_result(author: str, result: Any, like: Any, why: str, cure: str = "") -> np.ndarray:
    """What NumPy code returned. Its float64 may become float32, but a float never becomes an integer."""
    array, kinds = np.asarray(result), "bifc"
    have, want = (dtype.kind.replace("V", "f").replace("u", "i") for dtype in (array.dtype, like.dtype))
    if array.shape == like.shape and have in kinds and kinds.index(have) <= kinds.index(want):
        return array
    expected = core.describe(core.ShapedArray(like.shape, like.dtype))
    raise ResultError(f"{author} returned {array.dtype}{list(array.shape)}, but {why} {expected}.{cure}")


def _error(author: Any, op: Operator, got: str, expected: str) -> ResultError:
    name = author if isinstance(author, str) else type(author).__name__
    line = Origin.here().line
    return ResultError(
        f"{name} returned {got} for {op.name}{f' ({line})' if line else ''}, which gives {expected}. "
        "It must return the operator's own shapes and dtypes; cast a result back if need be."
    )
