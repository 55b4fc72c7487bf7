"""What the matmuls with quantized weights share: their cost, their batching, and their fused epilogues.

Each takes an input [..., depth], and then the arrays of a weight, whose first axis counts matrices. If there
are several matrices, the input's first axis counts them too.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.operator import Operator
from tracedispatch.graph.nodes import Node
from tracedispatch.native import calls
from tracedispatch.nn import composites, prim
from tracedispatch.nn.products.epilogues import Product, apply_steps, numbered, starts_chain
from tracedispatch.rewrite.search import Search

Kernel = Callable[..., Any]


def flops(ins: Sequence[Any], outs: Sequence[Any], params: Any) -> int:
    return 2 * outs[0].size * ins[0].shape[-1]  # type: ignore[no-any-return]


def fits_matrices(x: Array, matrices: int) -> bool:
    return x.ndim >= 1 if matrices == 1 else x.ndim >= 2 and len(x) == matrices


def times_matrices(x: Array, weight: Array, transposed: bool, precision: Any, dtype: Any) -> Array:
    if len(weight) == 1:
        return lax.dot_general(
            x, weight[0], (((x.ndim - 1,), (int(transposed),)), ((), ())), precision, dtype
        )
    return lax.dot_general(x, weight, (((x.ndim - 1,), (1 + transposed,)), ((0,), (0,))), precision, dtype)


def run_kernel(name: str, x: Array, *arrays: Array, columns: int, dtype: Any, options: Sequence[int]) -> Any:
    """A native kernel gets its input as [matrices, rows, depth]."""
    rows = x.reshape(len(arrays[0]), -1, x.shape[-1])
    result = jax.ShapeDtypeStruct((*rows.shape[:2], columns), dtype)
    return calls.call(name, result, rows, *arrays, options=options).reshape(*x.shape[:-1], columns)


def batches_by_rows(op: Operator) -> None:
    """Give `op` its batching rule: a batch of inputs is more rows, and a batch of weights more matrices."""

    @composites.library.batching_rule(op)
    def batched(args: Sequence[Array], axes: Sequence[int | None], **params: Any) -> tuple[Array, int]:
        if all(axis is None for axis in axes[1:]):
            place = int(len(args[1]) != 1)
            return op(jnp.moveaxis(args[0], axes[0] or 0, place), *args[1:], **params), place
        size = next(x.shape[axis] for x, axis in zip(args, axes) if axis is not None)
        x, *weight = (
            lax.broadcast(x, [size]) if at is None else jnp.moveaxis(x, at, 0) for x, at in zip(args, axes)
        )
        rows = x if weight[0].shape[1] == 1 else lax.collapse(x, 0, 2)
        y = op(rows, *(lax.collapse(array, 0, 2) for array in weight), **params)
        return y.reshape(*x.shape[:-1], y.shape[-1]), 0


def native_with_steps(op: Operator) -> Callable[[Kernel], Kernel]:
    """Decorator for the CPU kernel of `op`, which takes an epilogue's operands and steps after its arrays.

    The kernel also serves a new operator in `prim`, which stands for `op` and the steps that follow it.
    """
    fused = prim.library.define(
        f"{op.schema.name}(Tensor[] arrays, Tensor[] operands, *, Any settings, Any steps) -> Tensor"
    )

    @prim.library.decomposition(fused)
    def with_steps(arrays: Sequence[Array], operands: Sequence[Array], *, settings: Any, steps: Any) -> Array:
        return apply_steps(op(*arrays, **dict(settings)), steps, operands)

    @starts_chain(op.primitive.name)
    def product_at(node: Node, search: Search) -> Product | None:
        if not calls.takes(node.inputs[0].aval, node.outputs[0].aval):
            return None
        settings = tuple(op.unpack(node.inputs, node.params)[1].items())
        build = lambda *arrays, steps: fused([*arrays[:-1]], arrays[-1], settings=settings, steps=steps)
        return Product((node,), node.inputs, 1, build, stands_alone=False)

    def register(kernel: Kernel) -> Kernel:
        @prim.library.impl(fused, Key.CPU, differentiable=False)
        @functools.wraps(kernel, ["__name__", "__qualname__"])
        def run(arrays: Sequence[Array], operands: Sequence[Array], *, settings: Any, steps: Any) -> Any:
            return kernel(*arrays, operands, numbered(steps), **dict(settings))

        return composites.library.impl(op, Key.CPU, differentiable=False)(kernel)

    return register
