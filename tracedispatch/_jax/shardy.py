"""Asking Shardy, XLA's sharding propagation, how it would split the arrays of a program.

The program is lowered with a numbered probe on each array of interest. jaxlib has Shardy's passes, so neither
the devices nor their compiler are needed.
"""

from __future__ import annotations

from typing import Any

import jax
from jax._src.lib.mlir import ir, passmanager
from jax._src.lib.mlir.dialects import sdy
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AbstractMesh

Split = tuple[tuple[str, ...], ...]
"""For each axis of an array, the names of the mesh's axes that split it."""

_PROBE = "tracedispatch_probe"
_PIPELINE = "builtin.module(sdy-propagation-pipeline)"


def probe(array: Any, number: int) -> Any:
    """`array` itself, through an operator that lets shardings pass in both directions."""
    with set_xla_metadata(**{_PROBE: number}):
        return jax.lax.optimization_barrier(array)


def propagate(lowered: Any, mesh: AbstractMesh) -> dict[int, Split | None] | None:
    """The split of each probed array, by the probe's number. This changes the module of `lowered`.

    It is None for an array if no `PartitionSpec` on `mesh` describes it, as when it is split over half an axis.
    """
    module, found = lowered.compiler_ir(), dict[int, Split | None]()
    with module.context:
        meshes = [each.operation for each in module.body if each.operation.name == "sdy.mesh"]
        names = {each.attributes["sym_name"].value for each in meshes if _is_same(each, mesh)}
        if not names:  # the user has turned Shardy off
            return None
        passmanager.PassManager.parse(_PIPELINE).run(module.operation)

        def visit(op: Any) -> Any:
            if op.name == "stablehlo.optimization_barrier" and "mhlo.frontend_attributes" in op.attributes:
                metadata = ir.DictAttr(op.attributes["mhlo.frontend_attributes"])
                if _PROBE in metadata:
                    number, split = int(metadata[_PROBE].value), _split_of(op, names)
                    found[number] = split if found.get(number, split) == split else None
            return ir.WalkResult.ADVANCE

        module.operation.walk(visit)
    return found


def _is_same(op: Any, mesh: AbstractMesh) -> bool:
    declared = sdy.MeshAttr(op.attributes["mesh"])
    axes = [(axis.name, axis.size) for axis in map(sdy.MeshAxisAttr, declared.axes)]
    return axes == [*mesh.shape.items()]


def _split_of(op: Any, meshes: set[str]) -> Split | None:
    if "sdy.sharding" not in op.attributes:
        return ((),) * ir.RankedTensorType(op.result.type).rank
    (only,) = sdy.TensorShardingPerValueAttr(op.attributes["sdy.sharding"]).shardings
    sharding = sdy.TensorShardingAttr(only)
    axes = [[*map(sdy.AxisRefAttr, sdy.DimensionShardingAttr(x).axes)] for x in sharding.dimension_shardings]
    is_whole = all(axis.sub_axis_info is None for each in axes for axis in each)
    if not is_whole or sharding.unreduced_axes or str(sharding.mesh_or_ref).lstrip("@") not in meshes:
        return None
    return tuple(tuple(axis.name for axis in each) for each in axes)
