"""Putting the parts of a weight, such as its factors or its scales, on the devices as the weight is."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental.layout import Format, Layout
from jax.sharding import NamedSharding

from tracedispatch._jax import core
from tracedispatch._jax.placement import is_on_one_device
from tracedispatch.weights.adapted import RANK, LoRA
from tracedispatch.weights.int4 import Int4
from tracedispatch.weights.int8 import Int8
from tracedispatch.weights.rotated import RotatedInt8


def sharding_of(weight: Any) -> Any:
    """Of an array, an abstract array or one of our values. None if it is free to move."""
    if isinstance(weight, LoRA):
        return sharding_of(weight.base)
    if isinstance(weight, (Int8, RotatedInt8)):
        return sharding_of(weight.codes)
    if isinstance(weight, Int4):
        return along(sharding_of(weight.codes), weight.places)
    if isinstance(weight, core.Tracer):
        return weight.aval.sharding if weight.aval.sharding.mesh.explicit_axes else None
    sharding = getattr(weight, "sharding", None)
    if isinstance(sharding, NamedSharding) and not isinstance(sharding.mesh, jax.sharding.Mesh):
        mesh = jax.sharding.get_mesh() if core.is_evaluating() else None  # `nnx.eval_shape` gives no devices
        return (
            NamedSharding(mesh, sharding.spec)
            if mesh and mesh.abstract_mesh == sharding.mesh and not mesh.empty
            else None
        )
    is_fixed = is_on_one_device(sharding) and getattr(weight, "committed", True)
    return sharding if is_fixed or isinstance(sharding, NamedSharding) else None


def picked(spec: Sequence[Any], axes: Sequence[int]) -> tuple[Any, ...]:
    """The entries of a partition spec for these axes. The rank's axis is never split."""
    return tuple(spec[axis] if axis != RANK and axis < len(spec) else None for axis in axes)


def along(sharding: Any, axes: Sequence[int], shape: Sequence[int] | None = None) -> Any:
    """The sharding of an array that has these axes of the weight. One that does not divide stays whole."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    spec = picked(tuple(sharding.spec), axes)
    count = lambda entry: math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(entry))
    if shape is not None:
        spec = tuple(None if size % count(entry) else entry for entry, size in zip(spec, shape))
    return sharding.update(spec=jax.P(*spec))


def placed(array: Any, sharding: Any, axes: Sequence[int]) -> Any:
    """A part of a weight that has this sharding. The part has these of the weight's axes."""
    sharding = along(sharding, axes, array.shape)
    if type(array) is jax.ShapeDtypeStruct:
        return array.update(sharding=sharding)
    if isinstance(array, core.Tracer) or not core.is_evaluating():
        is_explicit = isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes
        return jax.sharding.reshard(array, sharding) if is_explicit else jax.numpy.asarray(array)
    return jax.device_put(array, sharding)


def row_major(array: Any) -> Any:
    """safetensors writes the bytes of `jax.device_get(array)` as they lie, and reads them as row-major."""
    if type(array) is not core.ConcreteArray or (layout := array.format.layout) is None:
        return array
    order = tuple(range(array.ndim))
    return (
        array
        if layout.major_to_minor == order
        else jax.device_put(array, Format(Layout(order), array.sharding))
    )
