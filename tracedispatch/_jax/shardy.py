"""Asking Shardy, XLA's sharding propagation, how it would split the arrays of a program.

The program is lowered with a numbered probe on each array of interest. jaxlib has Shardy's passes, so neither
the devices nor their compiler are needed.
"""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
from jax._src.lib.mlir import ir, passmanager
from jax._src.lib.mlir.dialects import hlo, sdy
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AbstractMesh

Split = tuple[tuple[str, ...], ...]
"""For each axis of an array, the names of the mesh's axes that split it."""

_PROBE = "tracedispatch_probe"
_METADATA = "mhlo.frontend_attributes"
_PIPELINE = "builtin.module(sdy-propagation-pipeline)"


class Propagated(NamedTuple):
    """A split is None if no `PartitionSpec` on the mesh describes it, as for a split over half an axis."""

    probes: dict[int, Split | None]
    """By number. JAX drops the probe on an array that nothing reads."""
    results: list[Split | None]


def numbered(number: int) -> AbstractContextManager[Any]:
    """The result of the one operator that is called in this scope is probed. That changes no sharding."""
    return set_xla_metadata(**{_PROBE: number})  # type: ignore[no-any-return]


def probe(array: Any, number: int) -> Any:
    """`array` itself, through an operator of its own. That may change how Shardy settles a conflict."""
    with numbered(number):
        return jax.lax.optimization_barrier(array)


def propagate(lowered: Any, mesh: AbstractMesh) -> Propagated | None:
    """Run Shardy on the module of `lowered`, which this changes. None if it fails, or is for another mesh."""
    module, probes = lowered.compiler_ir(), dict[int, Split | None]()
    with module.context:
        meshes = [each.operation for each in module.body if each.operation.name == "sdy.mesh"]
        if not (names := {each.attributes["sym_name"].value for each in meshes if _is_same(each, mesh)}):
            return None
        _reshape_for_new_axes(module)
        try:
            passmanager.PassManager.parse(_PIPELINE).run(module.operation)
        except ir.MLIRError:  # if XLA refuses the program too, it will say why
            return None

        def visit(op: Any) -> Any:
            metadata = _attribute(op.attributes, _METADATA)
            if metadata is not None and _PROBE in metadata and len(op.results) == 1:
                each = _attribute(op.attributes, "sdy.sharding")
                sharding = None if each is None else sdy.TensorShardingPerValueAttr(each).shardings[0]
                # An operator may be lowered as several, of which the last gives its result.
                probes[int(metadata[_PROBE].value)] = _split(sharding, op.result.type, names)
            return ir.WalkResult.ADVANCE

        module.operation.walk(visit)
        main = ir.SymbolTable(module.operation)["main"]
        results = zip(main.result_attrs, main.type.results) if main.type.results else ()
        return Propagated(probes, [_split(_attribute(x, "sdy.sharding"), kind, names) for x, kind in results])


def _reshape_for_new_axes(module: Any) -> None:
    """Write each broadcast that only adds axes of size 1 as a reshape, as XLA does before it runs Shardy.

    It matters, because shardings pass through reshapes first and through broadcasts last.
    """
    found = []

    def visit(op: Any) -> Any:
        if op.name == "stablehlo.broadcast_in_dim" and op.result.type.has_static_shape:
            axes = [*ir.DenseI64ArrayAttr(op.attributes["broadcast_dimensions"])]
            before, after = (math.prod(value.type.shape) for value in (op.operands[0], op.result))
            found.extend([op] * (before == after and axes == sorted(axes)))
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    for op in found:
        with ir.InsertionPoint(op), op.location:
            reshape = hlo.ReshapeOp(op.result.type, op.operands[0])
        if (metadata := _attribute(op.attributes, _METADATA)) is not None:
            reshape.attributes[_METADATA] = metadata
        op.result.replace_all_uses_with(reshape.result)
        op.erase()


def _attribute(attributes: Any, name: str) -> Any:
    return attributes[name] if name in attributes else None  # noqa: SIM401  # MLIR's maps have no `get`


def _is_same(op: Any, mesh: AbstractMesh) -> bool:
    declared = sdy.MeshAttr(op.attributes["mesh"])
    axes = [(axis.name, axis.size) for axis in map(sdy.MeshAxisAttr, declared.axes)]
    return axes == [*mesh.shape.items()]


def _split(attribute: Any, kind: Any, meshes: set[str]) -> Split | None:
    if attribute is None:
        return ((),) * getattr(kind, "rank", 0)
    sharding = sdy.TensorShardingAttr(attribute)
    axes = [[*map(sdy.AxisRefAttr, sdy.DimensionShardingAttr(x).axes)] for x in sharding.dimension_shardings]
    is_whole = all(axis.sub_axis_info is None for each in axes for axis in each)
    if not is_whole or sharding.unreduced_axes or str(sharding.mesh_or_ref).lstrip("@") not in meshes:
        return None
    return tuple(tuple(axis.name for axis in each) for each in axes)
