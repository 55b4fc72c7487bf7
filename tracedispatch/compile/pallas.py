"""Launching a Pallas kernel: compiled on a TPU, and in Pallas's interpret mode on any other device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from tracedispatch._jax import core, kernels


def _mesh(arrays: Sequence[Array]) -> Any:
    """None if neither the context nor a type has one."""
    found = (jax.sharding.get_abstract_mesh(), *(core.typeof(array).sharding.mesh for array in arrays))
    return next((mesh for mesh in found if not mesh.empty), None)


def suits(*arrays: Array | None) -> bool:
    """XLA cannot split a kernel over devices, so a mesh has to be that of a `shard_map`, in all its axes."""
    given = [array for array in arrays if array is not None]
    is_sized = lambda array: all(isinstance(size, int) and size > 0 for size in array.shape)
    is_whole = (mesh := _mesh(given)) is None or mesh.size == 1 or mesh.are_all_axes_manual
    return is_whole and all(x.dtype in (jnp.float32, jnp.bfloat16) and is_sized(x) for x in given)


def launch(kernel: Callable[..., None], arrays: Sequence[Array], **options: Any) -> Sequence[Array]:
    return on_tpu(lambda interpret: pl.pallas_call(kernel, interpret=interpret, **options), arrays)


def on_tpu(
    make: Callable[[bool], Callable[..., Sequence[Array]]], arrays: Sequence[Array]
) -> Sequence[Array]:
    """Call `make(interpret)` on `arrays`, with `interpret` true wherever it is not lowered for a TPU."""
    call = lambda interpret: lambda *xs: list(make(interpret)(*xs))
    mesh = _mesh(arrays)
    compiled = call(False) if mesh is not None else functools.partial(kernels.compiled_if_alone, call(False))
    run = functools.partial(lax.platform_dependent, tpu=compiled, default=call(True))
    return kernels.on_each_shard(run, arrays) if mesh is not None and mesh.manual_axes else run(*arrays)
