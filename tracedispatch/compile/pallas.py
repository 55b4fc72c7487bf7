"""Launching a Pallas kernel: compiled on a TPU, and in Pallas's interpret mode on any other device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from tracedispatch._jax import core


def suits(*arrays: Array | None) -> bool:
    avals = [core.typeof(array) for array in arrays if array is not None]
    is_sized = lambda aval: all(isinstance(size, int) and size > 0 for size in aval.shape)
    return all(
        a.dtype in (jnp.float32, jnp.bfloat16) and is_sized(a) and not core.is_partitioned(a) for a in avals
    )


def launch(kernel: Callable[..., None], arrays: Sequence[Array], **options: Any) -> Sequence[Array]:
    call = lambda interpret: pl.pallas_call(kernel, interpret=interpret, **options)
    return lax.platform_dependent(*arrays, tpu=call(False), default=call(True))  # type: ignore[no-any-return]
