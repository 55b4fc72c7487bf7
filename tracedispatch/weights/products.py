"""A matmul as its weight sees it, whichever operand that is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax import Array, lax

from tracedispatch._jax import params as read
from tracedispatch.dispatch.operator import Params
from tracedispatch.dispatch.values import plain, type_of


class Product(NamedTuple):
    """`x` times `weight`. Each pair has the axes of `x`, then those of the weight."""

    x: Array
    weight: Any
    summed: tuple[tuple[int, ...], tuple[int, ...]]
    batch: tuple[tuple[int, ...], tuple[int, ...]]
    params: Params

    @property
    def free(self) -> list[int]:
        """The weight's axes that the result ends in."""
        return [
            axis for axis in range(type_of(self.weight).ndim) if axis not in self.summed[1] + self.batch[1]
        ]

    def params_for(self, summed: Sequence[int]) -> Params:
        """Of `x` times something that is summed over these axes."""
        return self.params | {"dimension_numbers": ((self.summed[0], tuple(summed)), self.batch)}


def with_weight_last(
    cls: type, args: Sequence[Any], params: Params, compute: Callable[[Product], Any]
) -> Any:
    """The result of a `dot_general` that has a `cls` among its `args`, unless `compute` declines."""
    summed, batch = read.matmul(params)
    if read.out_sharding(params) is not None:
        return NotImplemented
    if isinstance(args[1], cls):
        return compute(Product(plain(args[0]), args[1], summed, batch, params))
    product = Product(plain(args[1]), args[0], summed[::-1], batch[::-1], params)
    if (result := compute(product)) is NotImplemented:
        return result
    first, middle = len(batch[0]), result.ndim - len(product.free)
    return lax.transpose(result, (*range(first), *range(middle, result.ndim), *range(first, middle)))
