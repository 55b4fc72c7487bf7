"""Calls on the shards of arrays that are split over a mesh."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, PartitionSpec

from tracedispatch._jax import core
from tracedispatch._jax.core import Aval
from tracedispatch._jax.shardy import Split


def mesh_around(avals: Iterable[Aval]) -> AbstractMesh | None:
    """The mesh that is in force, or else the one that the types name. None if there is neither."""
    if not (mesh := jax.sharding.get_abstract_mesh()).empty:
        return mesh
    return next((x.sharding.mesh for x in avals if core.is_array_type(x) and not x.sharding.mesh.empty), None)


def call_on_shards(
    fn: Callable[..., Sequence[Any]],
    mesh: AbstractMesh,
    operands: Sequence[Split],
    results: Sequence[Split],
    arrays: Sequence[Any],
    axes: Iterable[str] | None = None,
) -> list[Any]:
    """`fn` in a `shard_map` over `axes`, which are by default all of the mesh's automatic ones.

    If a mesh axis splits an operand and not a result, the shards' results
    are summed along it. That sum is left to XLA, which chooses between an all-reduce and a reduce-scatter.
    """
    used = dict.fromkeys(name for split in operands for names in split for name in names)
    summed = [tuple(name for name in used if not any(name in names for names in split)) for split in results]
    stacked = [(over, *split) if over else split for over, split in zip(summed, results)]
    mapped = frozenset(mesh.auto_axes if axes is None else axes)

    def on_one_shard(*shards: Any) -> list[Any]:
        return [x[None] if over else x for x, over in zip(fn(*shards), summed, strict=True)]

    out = jax.shard_map(
        on_one_shard,
        mesh=mesh,
        in_specs=tuple(map(partition_spec, operands)),
        out_specs=[*map(partition_spec, stacked)],
        axis_names=mapped,
        check_vma=False,  # kernels and callbacks do not say how their results vary
    )(*arrays)
    return [x.sum(0, dtype=x.dtype) if over else x for x, over in zip(out, summed)]


def partition_spec(split: Sequence[Sequence[str]]) -> PartitionSpec:
    return PartitionSpec(*(tuple(names) or None for names in split))
