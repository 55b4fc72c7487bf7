"""GELU and its gradient by the native kernels. After a matmul, any activation is a step of that kernel."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jax import Array

from tracedispatch.dispatch.keys import Key
from tracedispatch.native import calls
from tracedispatch.nn.activations import operators as ops
from tracedispatch.nn.composites import suits_native_pass
from tracedispatch.nn.prim import library


def _pointwise(kernel: str, approximate: bool, x: Array, *others: Array) -> Any:
    is_alike = all((each.shape, each.dtype) == (x.shape, x.dtype) for each in others)
    if not (is_alike and suits_native_pass(x, *others)):
        return NotImplemented
    if approximate and x.dtype == np.float32 and not calls.has_wider_vectors():
        return NotImplemented  # XLA's tanh is as quick as ours, and it fuses that with the neighbours
    return calls.call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), x, *others, options=[approximate])


@library.impl(ops.gelu, Key.CPU, differentiable=False)
def native_gelu(x: Array, *, approximate: bool) -> Any:
    return _pointwise("gelu", approximate, x)


@library.impl(ops.gelu_backward, Key.CPU, differentiable=False)
def native_gelu_backward(grad: Array, x: Array, *, approximate: bool) -> Any:
    return _pointwise("gelu_backward", approximate, x, grad)
