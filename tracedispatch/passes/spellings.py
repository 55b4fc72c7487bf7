"""The library functions in which softmax, GELU and layer norm are recognised."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from tracedispatch.dispatch.operator import Params
from tracedispatch.ops.composites import GELU, LAYER_NORM, SOFTMAX
from tracedispatch.passes.forms import Reader
from tracedispatch.passes.matching import Spelling


def _softmax(x: Array, *, axis: int, custom_jvp: bool) -> Array:
    with jax.softmax_custom_jvp(custom_jvp):
        return jax.nn.softmax(x, axis)


def _summed_axis(reader: Reader) -> Params | None:
    return (
        {"axis": next(iter(reader.reduced))}
        if len(reader.reduced) == 1 and None not in reader.reduced
        else None
    )


SOFTMAXES = tuple(
    Spelling(
        functools.partial(_softmax, custom_jvp=custom_jvp),
        SOFTMAX,
        telltale="custom_jvp_call" if custom_jvp else "reduce_max",
        example={"axis": -1},
        read_params=_summed_axis,
    )
    for custom_jvp in (False, True)
)

GELUS = (
    Spelling(jax.nn.gelu, GELU, telltale="tanh", example={"approximate": True}),
    Spelling(jax.nn.gelu, GELU, telltale="erfc", example={"approximate": False}),
)


def _flax_layer_norm(
    names: Sequence[str], x: Array, *vectors: Array, epsilon: float, fast_variance: bool
) -> Any:
    """Linen's layer. NNX's makes the same calls."""
    from flax import linen

    layer = linen.LayerNorm(
        epsilon, use_scale="scale" in names, use_bias="bias" in names, use_fast_variance=fast_variance
    )
    return layer.apply({"params": dict(zip(names, vectors))}, x)


def _layer_norm(names: Sequence[str], x: Array, *vectors: Array, **params: Any) -> Any:
    given = dict(zip(names, vectors))
    return LAYER_NORM(x, given.get("scale"), given.get("bias"), **params)


def _epsilon(reader: Reader) -> Params | None:
    """The constant in rsqrt(variance + epsilon)."""
    total = next((node.inputs[0].producer for node in reader.nodes if node.kind == "rsqrt"), None)
    epsilon = reader.constants.scalar(total.inputs[-1]) if total and total.kind == "add" else None
    return None if epsilon is None else {"epsilon": float(epsilon)}


LAYER_NORMS = tuple(
    Spelling(
        functools.partial(_flax_layer_norm, names),
        functools.partial(_layer_norm, names),
        telltale="rsqrt",
        example={"epsilon": 1e-6, "fast_variance": fast},
        vectors=len(names),
        read_params=_epsilon,
    )
    for names, fast in itertools.product((("scale", "bias"), ("scale",), ("bias",), ()), (True, False))
)


def spellings() -> tuple[Spelling, ...]:
    """Those of the libraries that the program has loaded."""
    return SOFTMAXES + GELUS + (LAYER_NORMS if "flax" in sys.modules else ())
