"""TPU slices by name, as devices that can be compiled for but hold nothing."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from tracedispatch._jax.compiler import prepare_libtpu

_NAME = re.compile(r"([a-z][a-z0-9]*)(?:[:=]([1-9]\d{0,3}(?:x[1-9]\d{0,3}){1,2})|-([1-9]\d{0,4}))", re.ASCII)
_FLAT = ("v2", "v3", "v5e", "v6e")
_NAMED_BY_CHIPS = ("v5e", "v6e")
"""The others' Cloud names count cores, of which a chip has two."""
_MOST_CHIPS = 16 * 20 * 32
_EXAMPLES = 'Give a topology such as "v5e:2x2" or "v4:2x2x2", or a Cloud name such as "v6e-8" or "v5p-128".'


class UnknownTarget(ValueError):
    """A slice or a mesh that cannot be made."""


class Slice(NamedTuple):
    generation: str
    shape: tuple[int, ...]

    @property
    def chips(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.generation}:{'x'.join(map(str, self.shape))}"


def read_slice(name: str) -> Slice:
    """Only what passes here may reach libtpu, which ends the process on a size of 0."""
    if not (found := _NAME.fullmatch(str(name).strip().lower())):
        raise UnknownTarget(f"{name!r} is not a TPU slice. {_EXAMPLES}")
    generation = "v5e" if found[1] == "v5litepod" else found[1]
    rank = 2 if generation in _FLAT else 3
    if found[2]:
        shape: tuple[int, ...] | None = tuple(map(int, found[2].split("x")))
    else:
        chips, odd = divmod(int(found[3]), 1 if generation in _NAMED_BY_CHIPS else 2)
        shape = None if odd else _usual_shape(chips, rank)
    if shape is None or len(shape) > rank or math.prod(shape) > _MOST_CHIPS:
        raise UnknownTarget(f"There is no slice {name!r}. {_EXAMPLES}")
    return Slice(generation, shape)


def _usual_shape(chips: int, rank: int) -> tuple[int, ...] | None:
    """The most compact one. From 64 chips on, a torus is made of cubes of 4 x 4 x 4."""
    sides = range(4, 33, 4) if rank == 3 and chips >= 64 else (1, 2, 4, 8, 16, 32)
    shapes = [s for s in itertools.combinations_with_replacement(sides, rank) if math.prod(s) == chips]
    best = min(shapes, key=sum, default=None)
    return (2, 2, 1) if best == (1, 2, 2) else None if chips == 2 else best


@functools.cache
def devices_of(target: Slice) -> list[Any]:
    if not prepare_libtpu():
        raise ImportError(
            "Estimates need libtpu, the TPU compiler, which runs on x86-64 Linux without a TPU. "
            'In a clone of tracedispatch, run: pip install ".[tpu]"'
        )
    from jax.experimental import topologies

    options: dict[str, Any] = {"chips_per_host_bounds": (1, 1, 1)} if target.chips == 1 else {}
    if target.generation == "v4":
        options["chip_config_name"] = "megacore"  # one device for each chip, as on Cloud TPU
    try:
        return topologies.get_topology_desc(str(target), "tpu", **options).devices  # type: ignore[no-any-return]
    except jax.errors.JaxRuntimeError as error:
        raise UnknownTarget(f"libtpu does not know the slice {target} ({error}). {_EXAMPLES}") from None


def mesh_of(devices: list[Any], axes: Mapping[str, int] | None) -> jax.sharding.Mesh:
    """With automatic shardings. One axis may have the size -1, for the devices that the others leave."""
    axes = {"data": -1} if axes is None else dict(axes)
    given = math.prod(size for size in axes.values() if size != -1)
    sizes = [len(devices) // max(given, 1) if size == -1 else size for size in axes.values()]
    if min(sizes, default=0) < 1 or math.prod(sizes) != len(devices):
        raise UnknownTarget(f"The axes {axes} do not make a mesh of {len(devices)} devices.")
    from jax.experimental import mesh_utils

    return jax.sharding.Mesh(
        mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True), tuple(axes)
    )
