"""Tensors as arrays and back. Without JAX's 64-bit mode, int64 is int32 and float64 is float32."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

_BITS = {1: torch.uint8, 2: torch.int16}
"""NumPy lacks bfloat16 and the float8s, so those cross as integers of their size."""


def exact_dtype(dtype: torch.dtype) -> np.dtype:
    name = str(dtype).removeprefix("torch.")
    if not hasattr(jnp, name):
        raise TypeError(f"JAX has no dtype for {dtype}. Convert the module to floats, and use td.quantize.")
    return jnp.dtype(getattr(jnp, name))


def jax_dtype(dtype: torch.dtype) -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(exact_dtype(dtype)))


def torch_dtype(dtype: Any, before: torch.dtype | None = None) -> torch.dtype:
    """The dtype that an array stands for: the one that it had `before`, if that is known and still fits."""
    if before is not None and jax_dtype(before) == dtype:
        return before
    if dtype == jax_dtype(torch.int64):
        return torch.int64
    if not isinstance(found := getattr(torch, str(dtype), None), torch.dtype):
        raise TypeError(f"PyTorch has no dtype for an array of {dtype}.")
    return found


def narrowed(values: np.ndarray, name: str) -> np.ndarray:
    """A copy in the dtype that JAX would give it, unless that would change an integer."""
    dtype = jax.dtypes.canonicalize_dtype(values.dtype)
    with np.errstate(over="ignore"):
        result = values.astype(dtype)
    if dtype != values.dtype:
        is_lost = result != values if dtype.kind in "iu" else np.isinf(result) & np.isfinite(values)
        if is_lost.any():
            raise OverflowError(
                f"{name} holds {values[is_lost][0]}, which does not fit in {dtype}. Turn on JAX's 64-bit "
                'mode with jax.config.update("jax_enable_x64", True).'
            )
    return result


def to_numpy(tensor: torch.Tensor, name: str) -> np.ndarray:
    """A copy, since JAX may share a NumPy array's memory and the tensor may change."""
    if tensor.layout is not torch.strided:
        raise TypeError(f"{name} has the layout {tensor.layout}. Only dense tensors are supported.")
    dtype, tensor = exact_dtype(tensor.dtype), tensor.detach().cpu().resolve_conj().resolve_neg()
    is_native = dtype.type.__module__ == "numpy"
    return narrowed(
        tensor.numpy() if is_native else tensor.view(_BITS[dtype.itemsize]).numpy().view(dtype), name
    )


def to_tensor(array: Any, before: torch.dtype | None = None) -> torch.Tensor:
    values, dtype = np.array(array, order="C"), torch_dtype(array.dtype, before)
    if values.dtype.type.__module__ == "numpy":
        return torch.from_numpy(values).to(dtype)
    return torch.from_numpy(values.view(exact_dtype(_BITS[values.itemsize]))).view(dtype)
