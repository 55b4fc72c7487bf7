"""Convolutions by the native kernels, in up to three dimensions and in any layout."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracedispatch._jax import params as read
from tracedispatch.dispatch.dispatcher import operator_for
from tracedispatch.dispatch.kernel_selection import is_overridden
from tracedispatch.dispatch.keys import Key
from tracedispatch.graph.nodes import Node
from tracedispatch.native import calls
from tracedispatch.nn.composites import is_plain_precision
from tracedispatch.nn.convolution import cpu  # noqa: F401  # registered first, so that it is tried second
from tracedispatch.nn.convolution import operators as ops
from tracedispatch.nn.convolution.geometry import Conv, described, last
from tracedispatch.nn.prim import library
from tracedispatch.nn.products.epilogues import Product, apply_steps, numbered, starts_chain
from tracedispatch.nn.products.native import multiply
from tracedispatch.nn.sliding import Axis, Slicer, Tap, slide
from tracedispatch.rewrite.search import Search

Method = Callable[..., Array]
"""From the convolution, its operands as they are given, and any steps, to [batch, *space, outputs]."""

_LEAST_WORK, _LEAST_PLAIN_WORK = 2**15, 2**21  # multiply-adds
_MOST = 2**28
_MOST_PHASES = 64
_LONGEST_LINE = 2**17  # for a depthwise kernel, each of whose threads holds a few
_GRADIENT_PARTS = 8  # fixed, so that the number of threads does not change the sums


def _slid(
    name: str, space: Sequence[Axis], shape: Sequence[int], image: Array, *rest: Array, steps: Any = ()
) -> Any:
    """Call a kernel that slides a window over `image`."""
    space = [*[Axis(1)] * (3 - len(space)), *space]
    options = [each for axis in space for each in (axis.window, axis.stride, axis.dilation, axis.padding[0])]
    result = jax.ShapeDtypeStruct(
        tuple(shape), jnp.float32 if name == "depthwise_weights_backward" else image.dtype
    )
    return calls.call(
        name, result, image.reshape(_in_3d(image.shape)), *rest, options=[*options, *numbered(steps)]
    )


def _in_3d(shape: Sequence[int]) -> tuple[int, ...]:
    return (shape[0], *[1] * (5 - len(shape)), *shape[1:])


def _forward(conv: Conv, x: Array, kernel: Array, *operands: Array, steps: Sequence[str] = ()) -> Array:
    lhs, rhs, _ = conv.numbers
    x, is_depthwise = x.transpose(last(lhs)), conv.feature_groups > 1
    if conv.is_pointwise and not is_depthwise:
        product = ((x.ndim - 1,), (rhs[1],)), ((), ())
        shape = *x.shape[:-1], conv.outputs
        return multiply(x, kernel, product, x.dtype, steps, operands).reshape(shape)
    kernel = kernel.transpose([*rhs[2:], rhs[1], rhs[0]])

    def convolve(space: Sequence[Axis], places: Sequence[int], weights: Array) -> Array:
        shape = conv.batch, *places, conv.outputs
        weights = weights.reshape(-1, *(weights.shape[-1:] if is_depthwise else weights.shape[-2:]))
        name = "depthwise" if is_depthwise else "convolution"
        return _slid(name, space, _in_3d(shape), x, weights, *operands, steps=steps).reshape(shape)  # type: ignore[no-any-return]

    if not conv.is_spread:
        return convolve(conv.space, [axis.outputs for axis in conv.space], kernel)

    def one_phase(taps: list[tuple[Tap, Slicer]]) -> Array:
        """The taps that meet a dilated input are evenly spaced, and so are the elements that they meet."""
        places, space, spans = [axis.per_phase for axis in conv.space], [], []
        if not taps:
            return jnp.zeros((conv.batch, *places, conv.outputs), x.dtype)
        for index, axis in enumerate(conv.space, 1):
            own, starts = zip(*sorted({(tap[index], cut.starts[index]) for tap, cut in taps}))
            step, spacing = (own[1] - own[0], starts[1] - starts[0]) if len(own) > 1 else (1, 1)
            space.append(Axis(axis.size, len(own), axis.stride, (-starts[0], 0), spacing))
            spans.append((own[0], own[-1] + 1, step))
        return convolve(
            space, places, lax.slice(kernel, *zip(*spans, *((0, n, 1) for n in kernel.shape[-2:])))
        )

    return slide([Axis(conv.batch), *conv.space, Axis(conv.outputs)], one_phase)


def _weight_gradient(conv: Conv, x: Array, kernel: Array) -> Array:
    """Here the convolution's features are the model's batch, and its kernel is the cotangent."""
    image, grad = (array.transpose(last(spec, 1)) for array, spec in zip((x, kernel), conv.numbers))
    places, space = [axis.outputs for axis in conv.space], conv.by_places
    if space is None:  # of a transposed convolution, where it is the cotangent that the window slides over
        image, grad = grad, image
        space = tuple(
            Axis(a.window, a.outputs, a.spread, (a.outputs - 1 - a.padding[0], 0)) for a in conv.space
        )
    if conv.batch_groups > 1:
        shape = _GRADIENT_PARTS, conv.places, conv.outputs
        parts = _slid("depthwise_weights_backward", space, shape, image, grad.reshape(_in_3d(grad.shape)))
        sums = parts.sum(0).astype(x.dtype)[:, None]
    elif all(axis == Axis(axis.size) for axis in space) and image.shape[:-1] == grad.shape[:-1]:
        rows = range(image.ndim - 1)
        sums = multiply(image, grad, ((rows, rows), ((), ())), x.dtype)
    else:
        shape = conv.places, image.shape[-1], grad.shape[-1]
        sums = _slid("convolution_weights_backward", space, shape, image, grad.reshape(_in_3d(grad.shape)))
    sums = sums.reshape(*places, *sums.shape[-2:])
    if conv.is_spread:
        sums = lax.rev(sums, range(len(places)))
        sums = sums if conv.batch_groups > 1 else sums.swapaxes(-1, -2)
    return jnp.moveaxis(sums, -2, 0)


def _filtered(conv: Conv, x: Array, kernel: Array) -> Array:
    x, kernel = (array.transpose(spec).astype(jnp.float32) for array, spec in zip((x, kernel), conv.numbers))
    x = lax.pad(x, np.float32(0), [(0, 0, 0)] * 2 + [(*axis.padding, 0) for axis in conv.space])
    places, in_2d = [axis.outputs for axis in conv.space], lambda a: a.reshape(*a.shape[:2], -1, a.shape[-1])
    result = jax.ShapeDtypeStruct((conv.batch, conv.outputs, math.prod(places[:-1]), places[-1]), jnp.float32)
    return jnp.moveaxis(
        calls.call("filter", result, in_2d(x), in_2d(kernel)).reshape(*result.shape[:2], *places), 1, -1
    )


def _is_in_range(conv: Conv) -> bool:
    """For the binding, whichever of the taps and the places it gets as the window."""
    reach = lambda a: (a.size * a.spread + sum(map(abs, a.padding))) + 8 * max(a.stride, a.dilation, a.spread)
    lines = (math.prod(getattr(axis, name) for axis in conv.space[:-1]) for name in ("window", "outputs"))
    sizes = *map(reach, conv.space), conv.taps, conv.places, conv.batch, conv.features, conv.outputs
    if conv.feature_groups * conv.batch_groups >= 8 and reach(conv.space[-1]) > _LONGEST_LINE:
        return False
    return max(sizes) < _MOST and max(lines) < 2**20


def methods(conv: Conv) -> dict[Method, bool]:
    """Those that can compute this convolution, each with whether it is quicker than XLA's."""
    if not (1 <= len(conv.space) <= 3 and conv.places > 0 and _is_in_range(conv)):
        return {}
    is_unit = all(axis.stride == axis.dilation == 1 for axis in conv.space)
    is_dense = conv.feature_groups == conv.batch_groups == 1
    is_depthwise = conv.batch_groups == 1 and conv.feature_groups == conv.features == conv.outputs
    # XLA is good at plain convolutions in one or two dimensions, and starts sooner.
    is_slow = not is_dense or conv.is_spread or len(conv.space) == 3
    fills_vectors = conv.outputs >= 8 and (is_dense or min(conv.taps, conv.places) <= 1024)
    is_quicker = (fills_vectors and (is_slow or conv.work >= _LEAST_PLAIN_WORK)) or (is_dense and is_slow)
    found: dict[Method, bool] = {}
    if conv.batch_groups == 1 and len(conv.space) <= 2 and is_unit and not conv.is_spread:
        is_narrow = conv.outputs < 8 and conv.features <= 4 * conv.feature_groups
        found[_filtered] = is_narrow and conv.space[-1].outputs >= 32 and conv.taps >= 16
    if (is_dense or conv.batch_groups == conv.batch == conv.outputs > conv.feature_groups == 1) and (
        is_unit or not conv.is_spread
    ):
        sums_over_batch = conv.numbers.lhs_spec[0] > conv.numbers.lhs_spec[1]
        found[_weight_gradient] = is_quicker and sums_over_batch and conv.places <= conv.taps * conv.features
    if (is_dense or is_depthwise) and math.prod(axis.spread for axis in conv.space) <= _MOST_PHASES:
        found[_forward] = is_quicker and (is_dense or conv.taps <= 1024)
    return found


def _method(x: Any, kernel: Any, params: dict[str, Any]) -> tuple[Method, Conv] | None:
    conv = described(x, kernel, **params) if calls.takes(x, kernel) else None
    if conv is None or conv.work < _LEAST_WORK or not is_plain_precision(conv.precision):
        return None
    return next(((method, conv) for method, is_quicker in methods(conv).items() if is_quicker), None)


@functools.partial(jax.jit, static_argnums=(0, 1), static_argnames="steps")  # equal layers are traced once
def run(method: Method, conv: Conv, x: Array, *arrays: Array, **steps: Any) -> Array:
    return (
        method(conv, x, *arrays, **steps).transpose(np.argsort(last(conv.numbers.out_spec))).astype(x.dtype)
    )


@library.impl(ops.CONVOLUTION, Key.CPU, differentiable=False)
def native_convolution(x: Array, kernel: Array, **params: Any) -> Any:
    found = _method(x, kernel, params)
    return NotImplemented if found is None else run(*found, x, kernel)


@library.impl(ops.depthwise_conv, Key.CPU, differentiable=False)
def native_depthwise(x: Array, kernel: Array, **params: Any) -> Any:
    if is_overridden(operator_for(lax.conv_general_dilated_p), Key.CPU):
        return NotImplemented
    return native_convolution(x, kernel, **ops.depthwise_params(x, kernel, **params))


WITH_STEPS = library.define(
    "convolution_with_steps(Tensor x, Tensor kernel, Tensor[] operands, *, Any convolution, "
    "Any steps) -> Tensor"
)


@library.decomposition(WITH_STEPS)
def convolution_with_steps(
    x: Array, kernel: Array, operands: Sequence[Array], *, convolution: Any, steps: Sequence[str]
) -> Array:
    """A convolution whose result has its channels last, and then pointwise `steps`."""
    return apply_steps(ops.CONVOLUTION(x, kernel, **dict(convolution)), steps, operands)


@library.impl(WITH_STEPS, Key.CPU, differentiable=False)
def native_convolution_with_steps(
    x: Array, kernel: Array, operands: Sequence[Array], *, convolution: Any, steps: Sequence[str]
) -> Any:
    conv = _taking_steps(x, kernel, dict(convolution))
    return NotImplemented if conv is None else run(_forward, conv, x, kernel, *operands, steps=tuple(steps))


def _taking_steps(x: Any, kernel: Any, params: dict[str, Any]) -> Conv | None:
    method, conv = _method(x, kernel, params) or (None, None)
    is_in_order = conv and last(conv.numbers.out_spec) == sorted(conv.numbers.out_spec)
    return conv if conv and method is _forward and is_in_order and not conv.is_spread else None


@starts_chain("conv_general_dilated", ops.depthwise_conv.name)
def _convolution_at(node: Node, search: Search) -> Product | None:
    x, kernel = (atom.aval for atom in node.inputs)
    if read.out_sharding(node.params) is not None or is_overridden(
        operator_for(lax.conv_general_dilated_p), Key.CPU
    ):
        return None
    if node.op is ops.depthwise_conv:
        params = ops.depthwise_params(x, kernel, **node.op.unpack(node.inputs, node.params)[1])
    else:
        params = read.convolution(node.params)._asdict()
    if _taking_steps(x, kernel, params) is None:
        return None
    build = functools.partial(WITH_STEPS, convolution=tuple(params.items()))
    return Product((node,), node.inputs, 1, build, stands_alone=False)
