"""The rows that time one operator, and those that show what the machine can do."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracedispatch.autodiff.grad import value_and_grad
from tracedispatch.bench.contenders import on_arrays
from tracedispatch.bench.runner import Contenders, Row


def normal(*shapes: tuple[int, ...]) -> list[Array]:
    random = np.random.default_rng(0)
    return [jnp.asarray(random.standard_normal(shape, np.float32)) for shape in shapes]


def _row(name: str, description: str, fn: Callable[..., Any], *shapes: tuple[int, ...]) -> Row:
    return Row(name, description, lambda: on_arrays(fn, *normal(*shapes)))


def _attention_gradient(attend: Callable[..., Array], *shapes: tuple[int, ...]) -> Contenders:
    loss = lambda *arrays: jnp.square(attend(*arrays)).mean()
    plain, ours = (differentiate(loss, (0, 1, 2)) for differentiate in (jax.value_and_grad, value_and_grad))
    return on_arrays(plain, *normal(*shapes), ours=ours)


def _attention_rows() -> Iterator[Row]:
    for length, is_causal in ((256, False), (256, True), (1024, True), (2048, False), (2048, True)):
        name, shapes = f"attention-{length}{'-causal' * is_causal}", [(2048 // length, length, 8, 64)] * 3
        attend = functools.partial(jax.nn.dot_product_attention, is_causal=is_causal)
        yield _row(name, f"8 heads of 64, on {2048 // length} x {length:,} tokens", attend, *shapes)
        yield Row(
            f"{name}-grad", "with its gradient", functools.partial(_attention_gradient, attend, *shapes)
        )


def _int8_product() -> Contenders:
    x, weights, scales = normal((1, 4096), (4096, 4096), (4096,))
    return on_arrays(lambda x, w, scales: x @ (w * scales), x, (30 * weights).astype(jnp.int8), scales)


def _transposed_weight_gradient(x: Array, kernel: Array) -> Array:
    return jax.grad(lambda k: jnp.square(lax.conv_transpose(x, k, (2, 2, 2), "SAME")).mean())(kernel)  # type: ignore[no-any-return]


def _smoothing(x: Array, kernel: Array) -> Array:
    taps = jax.nn.softmax(kernel, 0)
    smooth = lambda _, x: lax.conv_general_dilated(x, taps, (1,), "SAME", None, None, ("NWC", "WIO", "NWC"))
    return lax.fori_loop(0, 200, smooth, x)  # type: ignore[no-any-return]


_VALUES = (50_000,)
ROWS = (
    *_attention_rows(),
    _row("sort", "of 50,000 floats", jnp.sort, _VALUES),
    _row("sort-large", "of a million floats", jnp.sort, (10**6,)),
    _row("argsort", "of 50,000 floats", jnp.argsort, _VALUES),
    _row("rank", "argsort of that argsort", lambda x: jnp.argsort(jnp.argsort(x)), _VALUES),
    _row(
        "quantile", "the deciles of 50,000 floats", lambda x: jnp.quantile(x, jnp.arange(1, 10) / 10), _VALUES
    ),
    _row("median", "along the first axis of 500 x 100", functools.partial(jnp.median, axis=0), (500, 100)),
    _row(
        "filter",
        "3,000 taps on 50,000 samples",
        lambda x, taps: jax.scipy.signal.convolve(x, taps),
        _VALUES,
        (3000,),
    ),
    _row(
        "conv-transposed",
        "the weight gradient of a transposed 3 x 3 x 3 convolution",
        _transposed_weight_gradient,
        (2, 8, 8, 8, 8),
        (3, 3, 3, 8, 8),
    ),
    _row("conv-loop", "3 taps on 4,096 samples, 200 times in a loop", _smoothing, (1, 4096, 1), (3, 1, 1)),
    Row("matvec-int8", "a vector times 4,096 x 4,096 int8 weights with scales", _int8_product),
    _row(
        "matvec", "a vector times 512 MiB of weights: the memory's bandwidth", jnp.dot, (8192,), (8192, 16384)
    ),
    _row("matmul", "2,048 x 2,048 x 2,048 in float32: the arithmetic's peak", jnp.dot, *[(2048, 2048)] * 2),
)
