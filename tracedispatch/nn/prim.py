"""Defining the executor's own operators, which are in the namespace `prim`.

Some stand for one of JAX's primitives, with its params. A kernel for the primitive itself would act under
every mode too, and make each scope look into every call.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jax import Array

from tracedispatch._jax.core import Primitive
from tracedispatch.compile.kernel_selection import Users, offer
from tracedispatch.dispatch.dispatcher import operator_for
from tracedispatch.dispatch.library import Library
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.graph.nodes import Node

REGISTERS_FOR_CALLER = True
library = Library("prim")


def standing_for(
    primitive: Primitive,
    signature: str,
    names: str,
    takes: Callable[[Params], bool] = lambda params: True,
    **fixed: Any,
) -> Operator:
    """An operator with the primitive's params of these `names`, for the calls that have the `fixed` ones."""
    own = names.split()
    op = library.define(
        f"{signature.removesuffix(')')}, *, {', '.join(f'Any {name}' for name in own)}) -> Tensor"
    )

    @library.decomposition(op)
    def plain(*arrays: Array, **params: Any) -> Any:
        return operator_for(primitive)(*arrays, **params, **fixed)

    @offer(op, primitive.name)
    def stand_in(node: Node, users: Users) -> Node | None:
        # Another version of JAX may have given the primitive other params.
        given = node.params
        if (
            given.keys() != {*own, *fixed}
            or any(given[name] is not fixed[name] for name in fixed)
            or not takes(given)
        ):
            return None
        kept = {name: value for name, value in given.items() if name in own}
        return Node(op, node.inputs, kept, [node.outputs[0].aval], False, node.origin)

    return op
