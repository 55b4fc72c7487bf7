"""`td.lora`, `td.lora_factors` and `td.merge_lora`."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from tracedispatch._jax import params as read
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.dispatch.values import Value, plain, type_of
from tracedispatch.display.reports import Column, Report, Table
from tracedispatch.display.units import counted
from tracedispatch.weights.finding import Copy, Reporter, Weight, show
from tracedispatch.weights.products import Product, with_weight_last

_EMBEDDING = re.compile(r"(.*/)?(\w*embedding\w*|w[tp]e|embed\w*/weight)", re.IGNORECASE)


class LoRA(Value):
    """The weight `base + down @ up`. For a base of shape [m, h, d], `down` may be [m, r] and `up` [r, h, d].

    For a stack of layers, both factors begin with the stack's axis. The base may be a `Value` itself.
    """

    def __init__(self, base: Any, down: Array, up: Array) -> None:
        self.base, self.down, self.up = base, down, up

    @property
    def aval(self) -> Any:
        return type_of(self.base)

    @property
    def _stacked(self) -> int:
        return self.down.ndim + self.up.ndim - 2 - int(self.aval.ndim)

    @property
    def stacks(self) -> bool:  # type: ignore[override]
        return bool(self._stacked) and getattr(self.base, "stacks", True)

    def materialize(self) -> Array:
        product = functools.partial(jnp.tensordot, axes=1)
        change = (jax.vmap(product) if self._stacked else product)(self.down, self.up)
        return (plain(self.base) + change.astype(self.aval.dtype)).astype(self.aval.dtype)  # type: ignore[no-any-return]

    @classmethod
    def dispatch(cls, op: Operator, args: tuple[Any, ...], params: Params) -> Any:
        kind, self = op.primitive.name, args[0]
        if kind == "dot_general":
            return with_weight_last(cls, args, params, functools.partial(_multiplied, op))
        if kind == "convert_element_type" and jnp.issubdtype(read.new_dtype(params), jnp.floating):
            return LoRA(op(self.base, **params), self.down, self.up)
        if kind == "transpose" and self.aval.ndim == 2 and read.permutation(params) == (1, 0):
            return LoRA(op(self.base, **params), self.up.T, self.down.T)
        return NotImplemented


def _multiplied(op: Operator, product: Product) -> Any:
    x, weight, (_, summed), batch, _ = product
    split = weight.down.ndim - 1
    if batch[0] or weight._stacked:
        return NotImplemented
    if sorted(summed) == [*range(split)]:
        first, axes, second = weight.down, summed, weight.up
    elif product.free == [*range(split)]:
        first, axes, second = (
            weight.up,
            tuple(axis - split + 1 for axis in summed),
            jnp.moveaxis(weight.down, -1, 0),
        )
    else:
        return NotImplemented
    base = plain(op(x, weight.base, **product.params_for(summed)))
    narrow = op(x, first.astype(weight.aval.dtype), **product.params_for(axes))
    change = jnp.tensordot(narrow, second.astype(narrow.dtype), 1, precision=read.precision(product.params))
    return base + change.astype(base.dtype)


def _shapes(weight: Weight, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The factors' shapes. The axes are split to make them smallest, as in [width | heads, depth]."""
    stack, sizes = weight.shape[: weight.stacked], weight.shape[weight.stacked :]
    at = min(range(1, len(sizes)), key=lambda at: math.prod(sizes[:at]) + math.prod(sizes[at:]))
    return (*stack, *sizes[:at], rank), (*stack, rank, *sizes[at:])


def _why_not(weight: Weight, is_named: bool) -> str | None:
    if isinstance(weight.value, LoRA):
        return "already adapted"
    return weight.why_no_matrix or (
        "an embedding" if not is_named and _EMBEDDING.fullmatch(weight.path) else None
    )


def lora(
    model: Any,
    /,
    *,
    rank: int = 8,
    modules: str | Sequence[str] | None = None,
    factors: Mapping[str, Any] | None = None,
    seed: int = 0,
    report: Reporter | None = show,
) -> Any:
    """Return a copy of a model or of a pytree of weights, in which each matrix is `weight + down @ up`.

    `up` starts at zero, so the copy computes what the model does until the factors are trained. Call it under
    `td.jit` or `td.with_values`. It has its own RNG streams and batch statistics, which start as the model's.

    Args:
        modules: Globs of the paths of the modules or weights to adapt. By default, all but embeddings are.
        factors: A dict from `td.lora_factors` to use instead of new factors. It then determines the rank and
            which weights are adapted.
        report: A function that gets the table of adapted and skipped weights. The default prints the table,
            and None prints nothing.
    """
    copy = Copy(model)
    if factors is not None:
        return _with_factors(copy, factors)
    if type(rank) is not int or rank < 1:
        raise ValueError(f"rank must be a positive int, got {rank!r}.")
    chosen, changed, skipped = copy.chosen(modules), [], []
    for number, weight in enumerate(copy.weights):
        if reason := _why_not(weight, modules is not None) if weight.path in chosen else "not chosen":
            skipped.append((weight.path, str([*weight.shape]), reason))
            continue
        (first, second), dtype = (
            _shapes(weight, rank),
            jnp.promote_types(type_of(weight.value).dtype, "float32"),
        )
        down = jax.random.normal(jax.random.fold_in(jax.random.key(seed), number), first, dtype)
        down /= math.sqrt(math.prod(first[weight.stacked : -1]))
        copy.put(weight.path, LoRA(weight.value, down, jnp.zeros(second, dtype)))
        changed.append((weight.path, str([*weight.shape]), math.prod(first) + math.prod(second)))
    if not changed:
        reasons = ", ".join(dict.fromkeys(row[-1] for row in skipped)) or "missing"
        raise ValueError(
            f"td.lora would change nothing: each weight of this {type(model).__name__} is {reasons}."
        )
    if report is not None:
        names, total = [Column("weight"), Column("shape")], sum(row[2] for row in changed)
        heading = f"{counted(len(changed), 'weight')} adapted, {len(skipped):,} skipped: {total:,} to train."
        parts: list[Any] = [heading, Table("Adapted", [*names, Column("factors", "{:,}".format)], changed, 6)]
        report(Report(parts + [Table("Skipped", [*names, Column("because")], skipped, 4)] * bool(skipped)))
    return copy.model


def _with_factors(copy: Copy, factors: Mapping[str, Any]) -> Any:
    left = dict(factors)
    for weight in copy.weights:
        if {f"{weight.path}/down", f"{weight.path}/up"} <= left.keys():
            down, up = (jnp.asarray(left.pop(f"{weight.path}/{name}")) for name in ("down", "up"))
            if (
                weight.why_no_matrix
                or not down.ndim
                or (down.shape, up.shape) != _shapes(weight, down.shape[-1])
            ):
                raise ValueError(
                    f"The factors for {weight.path} have the shapes {down.shape} and {up.shape}, which "
                    f"do not make its {weight.shape}."
                )
            copy.put(
                weight.path,
                LoRA(weight.value.base if isinstance(weight.value, LoRA) else weight.value, down, up),
            )
    if left or not factors:
        problem = (
            f"{min(left)!r} is not one of a pair for a weight of this model" if left else "they are empty"
        )
        raise ValueError(f"These factors do not fit: {problem}.")
    return copy.model


def _adapted(copy: Copy, api: str) -> list[Weight]:
    if not (found := [weight for weight in copy.weights if isinstance(weight.value, LoRA)]):
        raise ValueError(f"{api} takes what td.lora returns, but no weight here has factors.")
    return found


def lora_factors(adapted: Any, /) -> dict[str, Array]:
    """The factors of a model from `td.lora`, as a flat dict that Optax can train and safetensors can save."""
    weights = _adapted(Copy(adapted), "td.lora_factors")
    return {f"{each.path}/{name}": getattr(each.value, name) for each in weights for name in ("down", "up")}


def merge_lora(adapted: Any, /) -> Any:
    """Return a copy with the factors added into their weights, which become floats even if they were int8."""
    for weight in _adapted(copy := Copy(adapted), "td.merge_lora"):
        copy.put(weight.path, plain(weight.value))
    return copy.model
