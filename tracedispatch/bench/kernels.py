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
from tracedispatch.bench.runner import Contender, Contenders, Row
from tracedispatch.jit.compiled import jit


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
    heads, attend = [(1, 4096, 8, 64)] * 3, functools.partial(jax.nn.dot_product_attention, is_causal=True)
    windowed = functools.partial(attend, local_window_size=(255, 0))
    yield _row("attention-window", "causal, with a window of 256 on 4,096 tokens", windowed, *heads)
    yield Row("attention-packed", "causal, on 16 sequences packed into 4,096 tokens", _packed)
    yield Row("attention-cache", "32 queries on a bfloat16 cache of 32,768 tokens x 8 heads of 128", _cached)


def reading(size: int) -> Contender:
    """One pass over so many bytes, by a float32 product that does nothing but wait for memory."""
    columns = 2**13
    matrix = jnp.ones((round(size / 4 / columns), columns))
    return Contender(functools.partial(jit(jnp.dot), matrix, jnp.ones(columns)), "limit")


def _cached() -> Contenders:
    query, *cache = (x.astype(jnp.bfloat16) for x in normal((1, 1, 32, 128), *[(1, 2**15, 8, 128)] * 2))
    limit = reading(sum(each.nbytes for each in cache))
    return on_arrays(jax.nn.dot_product_attention, query, *cache) | {"reading the cache": limit}


def _packed() -> Contenders:
    def attend(query: Array, key: Array, value: Array, ids: Array) -> Array:
        mask = ids[:, None, :, None] == ids[:, None, None, :]
        return jax.nn.dot_product_attention(query, key, value, mask=mask, is_causal=True)

    return on_arrays(attend, *normal(*[(1, 4096, 8, 64)] * 3), jnp.arange(4096)[None] // 256)


def _ragged_dot() -> Contenders:
    sizes = np.random.default_rng(0).multinomial(4096, [1 / 16] * 16)
    return on_arrays(lax.ragged_dot, *normal((4096, 512), (16, 512, 512)), jnp.asarray(sizes, jnp.int32))


def _dense_experts(x: Array, router: Array, gate: Array, up: Array, down: Array) -> Array:
    scores, chosen = lax.top_k(x @ router, 2)
    gates = (jax.nn.one_hot(chosen, len(gate)) * jax.nn.softmax(scores)[..., None]).sum(1)
    hidden = jax.nn.silu(jnp.einsum("td,edf->tef", x, gate)) * jnp.einsum("td,edf->tef", x, up)
    return jnp.einsum("te,ted->td", gates, jnp.einsum("tef,efd->ted", hidden, down))


def _experts(*, trains: bool) -> Contenders:
    x, *weights = normal((1024, 256), (256, 16), (16, 256, 512), (16, 256, 512), (16, 512, 256))
    step = jax.value_and_grad(lambda *arrays: jnp.square(_dense_experts(*arrays)).mean(), range(5))
    return on_arrays(step if trains else _dense_experts, x, *(each / 16 for each in weights))


def _int8_product() -> Contenders:
    x, weights, scales = normal((1, 4096), (4096, 4096), (4096,))
    return on_arrays(lambda x, w, scales: x @ (w * scales), x, (30 * weights).astype(jnp.int8), scales)


def _bfloat16_product() -> Contenders:
    return on_arrays(jnp.dot, *(each.astype(jnp.bfloat16) for each in normal(*[(1024, 1024)] * 2)))


def _thin_bfloat16_products() -> Contenders:
    x, *weights = ((each / 16).astype(jnp.bfloat16) for each in normal((32, 512), *[(512, 512)] * 4))
    return on_arrays(
        lambda x, weights: functools.reduce(lambda y, w: jnp.tanh(y @ w), weights, x), x, weights
    )


def _transposed_weight_gradient(x: Array, kernel: Array) -> Array:
    return jax.grad(lambda k: jnp.square(lax.conv_transpose(x, k, (2, 2, 2), "SAME")).mean())(kernel)  # type: ignore[no-any-return]


def _smoothing(x: Array, kernel: Array) -> Array:
    taps = jax.nn.softmax(kernel, 0)
    smooth = lambda _, x: lax.conv_general_dilated(x, taps, (1,), "SAME", None, None, ("NWC", "WIO", "NWC"))
    return lax.fori_loop(0, 200, smooth, x)  # type: ignore[no-any-return]


_VALUES = (50_000,)
ROWS = (
    *_attention_rows(),
    Row("ragged-dot", "4,096 rows of 512 in 16 groups", _ragged_dot),
    Row(
        "experts",
        "2 of 16 experts, written densely, on 1,024 tokens",
        functools.partial(_experts, trains=False),
    ),
    Row("experts-grad", "with their gradient", functools.partial(_experts, trains=True)),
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
    Row("matmul-bf16", "1,024 x 1,024 x 1,024 in bfloat16", _bfloat16_product),
    Row("matmul-bf16-thin", "32 rows through 4 layers, 512 wide, in bfloat16", _thin_bfloat16_products),
    _row("matmul", "2,048 x 2,048 x 2,048 in float32: the arithmetic's peak", jnp.dot, *[(2048, 2048)] * 2),
)
