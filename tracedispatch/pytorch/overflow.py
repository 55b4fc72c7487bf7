"""Finding the int64 values that do not fit in int32, which stands for it outside JAX's 64-bit mode.

A bound on each integer's size is worked out once for a graph. Only operators that might pass it are checked.
A check raises where it can. Elsewhere it flags its result, and the outputs that depend on it become invalid.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from tracedispatch._jax.core import Primitive, Tracer, match_weak_type, typeof
from tracedispatch._jax.primitives import Target, define_primitive

Check = Literal["always", "eagerly"]

_LIMIT = 2**31 - 1
_LARGE = 2**20
"""What a symbolic size, or a float that follows from sizes alone, is taken not to exceed."""
_SUMS = frozenset("sum cumsum scatter_add scatter_reduce index_put".split())
_MATMULS = frozenset("mm bmm matmul addmm baddbmm linear".split())
_SHIFTS = frozenset({"bitwise_left_shift", "__lshift__"})
_SIZES = frozenset({"sym_size", "sym_numel"})
_ROUNDINGS = frozenset({"floor", "ceil", "trunc", "sym_int"})
"""Python's ways from a float to an integer."""


def _is_read_integer(example: Any) -> bool:
    """A Python integer that depends on values, such as the result of `item()`. It runs as an array."""
    return isinstance(example, torch.SymInt) and has_free_unbacked_symbols(example)


def _count(node: Any) -> int:
    return math.prod(n if isinstance(n, int) else _LARGE for n in node.meta["val"].shape)


class Bounds:
    """Is shown a graph's nodes in order."""

    def __init__(self) -> None:
        self._bounds: dict[Any, float] = {}
        self._from_inputs: set[Any] = set()

    def add_input(self, node: Any, constant: np.ndarray | None = None) -> None:
        if constant is None:
            self._from_inputs.add(node)
        elif constant.dtype.kind in "iu":
            self._bounds[node] = np.abs(constant.astype(float)).max(initial=0)

    def _of(self, value: Any) -> float:
        """A float counts by its number of elements, since an integer that comes from it is an index."""
        if not isinstance(value, torch.fx.Node):
            return abs(value) if isinstance(value, (int, float)) and abs(value) < 2**62 else 0
        example = value.meta.get("val")
        if isinstance(example, torch.SymInt) and not _is_read_integer(example):
            return _LARGE
        if isinstance(example, torch.Tensor) and example.dtype != torch.int64:
            if example.is_floating_point() or example.is_complex():
                return _count(value)
            return 1 if example.dtype == torch.bool else torch.iinfo(example.dtype).max
        return self._bounds.get(value, _LIMIT)

    def check_for(self, node: Any) -> Check | None:
        """Whether the result of this call has to be checked."""
        if self._from_inputs.intersection(node.all_input_nodes):
            self._from_inputs.add(node)
        name = getattr(node.target, "__name__", "").partition(".")[0]
        bounds = [self._of(x) for x in torch.utils._pytree.tree_leaves((node.args, node.kwargs))]
        bound, check = max(bounds, default=0), None
        example = node.meta.get("val")
        if name in _SIZES:
            bound = _LARGE
        elif name in ("cond", "while_loop"):  # their bodies have checks of their own
            bound = _LIMIT
        elif getattr(example, "dtype", None) == torch.int64 or _is_read_integer(example):
            source = node.args[name == "copy"] if name in ("_to_copy", "copy") else None
            if isinstance(source, torch.fx.Node) and source.meta["val"].is_floating_point():
                bound, check = (math.inf, None) if source in self._from_inputs else (_LARGE, "eagerly")
            elif (grown := _grown(name, node, bounds)) is not None:
                bound = grown
            else:
                bound = min(max(bound, _count(node.args[0]) if name in _POSITIONS else 0), _LIMIT)
            check = "always" if bound > _LIMIT else check
        elif name in _POSITIONS:
            bound = max(bound, _count(node.args[0]))
        self._bounds[node] = min(bound, _LIMIT)
        return check  # type: ignore[return-value]


_POSITIONS = frozenset("argmax argmin max min sort topk nonzero cummax cummin searchsorted".split())


def _grown(name: str, node: Any, bounds: list[float]) -> float | None:
    """The bound of an operator whose result can be larger than its operands."""
    if name in ("add", "sub"):
        return bounds[0] + bounds[1] * max(bounds[2:], default=1)
    if name == "sym_sum":
        return sum(bounds)
    if name in _ROUNDINGS and isinstance(node.args[0].meta["val"], torch.SymFloat):
        return math.inf
    if name == "mul":
        return bounds[0] * bounds[1]
    if name == "pow":
        return bounds[0] ** min(bounds[1], 32)
    if name in _SHIFTS:
        return bounds[0] * 2 ** min(bounds[1], 32)
    if name in ("prod", "cumprod"):
        return bounds[0] ** min(_count(node.args[0]), 32)
    if name in _MATMULS:
        return max(bounds) ** 2 * max(map(_count, node.all_input_nodes))
    if name in ("sum", "cumsum"):
        return bounds[0] * _count(node.args[0])
    is_sum = name in _SUMS and (name != "index_put" or node.args[3:] == (True,))
    return math.inf if is_sum else None


class Flagged(NamedTuple):
    """A traced result, and whether an integer has wrapped around on the way to it."""

    value: Any
    wrapped: Any


def any_of(flags: Iterable[Any]) -> Any:
    return functools.reduce(operator.or_, flags, False)


def invalid_if(wrapped: Any, x: Any) -> Any:
    """As JAX marks a read that is out of range: NaN, or the integer furthest from zero."""
    if not isinstance(x, jax.Array) or x.dtype == jnp.bool_ or not (isinstance(wrapped, Tracer) or wrapped):
        return x
    if jnp.issubdtype(x.dtype, jnp.inexact):  # unlike a selection, a product makes the gradient NaN too
        return x * jnp.where(wrapped, np.nan, 1.0)
    limits = jnp.iinfo(x.dtype)
    return lax.select(wrapped, lax.full_like(x, limits.min or limits.max), x)


def checked(
    name: str, result: Array, run: Callable[..., Array], args: Any, keywords: Any, where: str
) -> Array | Flagged:
    """`result`, unless the same call in float32 shows that it has wrapped around."""
    kind = name.partition("::")[2].partition(".")[0]
    as_float = lambda x: x.astype(jnp.float32) if isinstance(x, jax.Array) else x
    if kind in ("_to_copy", "copy", *_ROUNDINGS):
        source = as_float(args[-1])  # PyTorch gives no particular value for an infinity
        failed = jnp.isfinite(source) & ((source >= 2.0**31) | (source < -(2.0**31)))
    else:
        if kind in _SHIFTS:
            estimate = args[0] * jnp.exp2(1.0 * [*args, *keywords.values()][1])
        else:
            indices = 1 if kind.startswith(("scatter", "index")) else None
            floats = [x if at == indices else jax.tree.map(as_float, x) for at, x in enumerate(args)]
            estimate = run(*floats, **(keywords | {"dtype": None} if "dtype" in keywords else keywords))
        failed = jnp.abs(estimate - as_float(result)) > 2.0**30
        if kind == "pow":  # whose integer result is 0 for a negative exponent, also of 0
            failed &= [*args, *keywords.values()][-1 if args[1:] or "exponent" in keywords else 0] >= 0
    message = (
        f"An int64 result of {name} in {where} does not fit in int32. Turn on JAX's 64-bit mode with "
        'jax.config.update("jax_enable_x64", True).'
    )
    if isinstance(failed := failed.any(), Tracer):
        count = _guard().bind(failed, message=message)
        # The sum makes the result's users wait for the check.
        return Flagged(match_weak_type(result + count, typeof(result)), count > 0)
    return _fail(message) if failed else result


def _fail(message: str) -> NoReturn:
    raise OverflowError(message)


def _lowered(target: Target, failed: Array, *, message: str) -> Array:
    """An export cannot call Python. If one of several devices raised, the others would wait for it."""
    if target.is_exported or target.has_several_devices:
        return failed.astype(jnp.int32)
    zero = lambda: jnp.zeros((), jnp.int32)
    fail = lambda: jax.pure_callback(lambda _: _fail(message), jax.ShapeDtypeStruct((), jnp.int32), failed)
    return lax.cond(failed, fail, zero)  # type: ignore[no-any-return]


@functools.cache
def _guard() -> Primitive:
    """Gives 0 if its operand is false. Otherwise it raises, or gives 1 where it cannot."""
    return define_primitive(
        "check_overflow",
        multiple_results=False,
        shapes=lambda failed, *, message: failed.update(dtype=np.dtype(np.int32)),
        eager=lambda failed, *, message: _fail(message) if failed else jnp.zeros((), jnp.int32),
        differentiable=lambda keywords: functools.partial(_guard().bind, **keywords),
        batched=lambda args, axes, **keywords: (_guard().bind(args[0].any(), **keywords), None),
        for_platform=lambda target: functools.partial(_lowered, target),
    )
