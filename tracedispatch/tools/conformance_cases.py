"""Small programs whose operator calls are the cases of the conformance check."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tracedispatch import ops
from tracedispatch.backends.codegen.signatures import BINARY, UNARY
from tracedispatch.dispatch.traits import all_traits
from tracedispatch.nn.composites import normal

Program = Callable[[], Any]

_EDGES = np.array(
    [0, -0.0, 0.5, -0.5, 1, -1.5, 2.5, 0.3, -0.9, 7.25, -31.7, np.inf, -np.inf, np.nan], np.float32
)
_INTEGERS = np.array([0, 1, -1, 2, 7, -7, 31, 32, 100, -100, 2**31 - 1, -(2**31)], np.int32)
_ONLY_INTEGERS = "and or xor not shift_left shift_right_arithmetic shift_right_logical clz population_count"
_ALSO_INTEGERS = "abs add div eq ge gt le lt max min mul ne neg rem sign square sub"
_OF_COMPLEX = "real imag conj abs"


def _ties(*shape: int) -> Any:
    return jnp.asarray(np.random.default_rng(shape).integers(-3, 3, shape), np.float32)


def _pointwise(name: str, arity: int) -> Iterator[Program]:
    fn: Any = (
        getattr(lax, f"bitwise_{name}", None) or getattr(lax, name, None) or getattr(ops.lax, name, None)
    )
    samples: list[Any] = [_INTEGERS] * (name in f"{_ONLY_INTEGERS} {_ALSO_INTEGERS}".split())
    samples += [_INTEGERS > 0] * (name in _ONLY_INTEGERS.split()[:4])
    samples += [_EDGES[:8] + 1j * _EDGES[3:11]] * (name in _OF_COMPLEX.split())
    if name not in (*_ONLY_INTEGERS.split(), "real", "imag", "conj"):
        samples += [_EDGES, *[_EDGES[:9].astype(jnp.bfloat16)] * (name in _ALSO_INTEGERS.split())]
    if name == "digamma":  # at its pole, the versions of XLA differ
        samples = [_EDGES[2:]]
    if name in ("copy", "one_minus_square"):
        fn = (lambda x: jnp.asarray(x).copy()) if name == "copy" else jax.vmap(jax.grad(jnp.arctanh))
    for x in samples if fn is not None else ():
        pairs = (x,) if arity == 1 else (np.repeat(x, len(x)), np.tile(x, len(x)))
        yield functools.partial(fn, *pairs)


def _with_gradient(fn: Callable[..., Any], *args: Any) -> Program:
    def program() -> Any:
        out, pull_back = jax.vjp(fn, *args)
        return pull_back(jax.tree.map(lambda y: normal(*y.shape), out))

    return program


def _data_movement() -> Iterator[Program]:
    x, rows = normal(4, 5, 3), jnp.array([[2, 0], [9, -7], [2, 3]])
    for fn in (
        lambda x: lax.broadcast_in_dim(x[:1], (2, 6, 5, 3), (1, 2, 3)),
        lambda x: lax.reshape(x, (6, 1, 10), (2, 0, 1)).squeeze(1),
        lambda x: jnp.flip(x.transpose(2, 0, 1), (0, 2))[1:, ::2, 1:5:3],
        lambda x: lax.slice(x, (1, 0, 0), (4, 5, 2), (2, 2, 1)),
        lambda x: jnp.concatenate(jnp.split(x, [1, 4], 1)[::-1], 1),
        lambda x: jnp.tile(jnp.stack(jnp.unstack(x, axis=1), 2), (2, 1, 3)),
        lambda x: lax.pad(x, np.float32(1.5), ((1, 2, 0), (-1, 1, 2), (0, -2, 1))),
        lambda x: lax.dynamic_slice(x, (1, 7, 0), (2, 3, 3)),
        lambda x: jnp.take_along_axis(x, jnp.argsort(_ties(4, 5, 3), 1), 1),
        lambda x: jax.vmap(lambda y, i: lax.dynamic_slice(y, i, (2, 2)))(x[:3], rows),
        lambda x: x.at[jnp.array([3, 0, 8])].set(2 * x[:3]),
        lambda x: x.at[:, rows].add(x[:, :2].swapaxes(1, 2)[..., None]),
        lambda x: jnp.clip(lax.clamp(np.float32(-1), x, abs(x) / 2) ** 3, -0.1, 0.4) * x**-2,
    ):
        yield _with_gradient(fn, x)
    for mode in ("fill", "clip"):
        yield _with_gradient(lambda x, mode=mode: jnp.take(x, rows, 1, mode=mode), x)
    for method in ("max", "min", "mul"):
        yield lambda method=method: getattr(x.at[rows[:, 0]], method)(x[:3])  # type: ignore[misc]
    yield lambda: lax.select_n(lax.broadcasted_iota(np.int32, x.shape, 2), x, -x, x * x)
    yield lambda: jnp.where(_EDGES > 0, _EDGES, -1)
    yield lambda: [lax.round(_EDGES, method) for method in lax.RoundingMethod]
    yield lambda: [
        lax.convert_element_type(jnp.asarray(_EDGES * 99), to)
        for to in (np.int32, np.uint8, bool, jnp.bfloat16)
    ]
    yield lambda: [lax.bitcast_convert_type(_INTEGERS, to) for to in (np.uint32, np.int8)]
    yield lambda: lax.bitcast_convert_type(x, np.int32)
    if polynomial := getattr(lax, "polynomial", None):
        yield lambda: polynomial(x, (0.5, -x, 2.0))
    yield lambda: lax.empty((0, 2), np.float32)


def _reducing() -> Iterator[Program]:
    holes = _ties(3, 4, 5).at[0, 1, 2].set(np.nan).at[2, 3, 0].set(-np.inf)
    for x in (normal(3, 4, 5), holes, _ties(3, 4, 5).astype(np.int32)):
        for fn in (jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.all, jnp.any):
            yield functools.partial(fn, x, (0, 2))
        for along in (jnp.argmax, jnp.argmin, jnp.sort, jnp.argsort, lax.cumsum, lax.cumprod, lax.cummin):
            yield functools.partial(along, x, 1)
        yield functools.partial(lax.cummax, x, 2, reverse=True)
        yield functools.partial(lax.top_k, x, 3)
    yield lambda: lax.sort([_ties(9), _ties(1, 9)[0], normal(9)], num_keys=2)
    yield lambda: (jnp.zeros((0, 3)).sum(0), lax.cumlogsumexp(normal(6)), lax.reduce_xor(_INTEGERS, [0]))


def _matmuls_and_windows() -> Iterator[Program]:
    yield _with_gradient(jnp.matmul, normal(5, 7), normal(7, 3))
    yield _with_gradient(
        functools.partial(jnp.einsum, "abcd,dbea->cbe"), normal(2, 3, 4, 5), normal(5, 3, 6, 2)
    )
    yield lambda: jnp.dot(normal(3, 40).astype(jnp.bfloat16), normal(40).astype(jnp.bfloat16))
    yield lambda: (_INTEGERS[:9] @ _INTEGERS[:9], jnp.linalg.cholesky(jnp.eye(3) + 0.5))
    convolve = lambda **options: functools.partial(lax.conv_general_dilated, **options)
    layout, x = ("NHWC", "HWIO", "NHWC"), normal(2, 7, 6, 4)
    usual = convolve(window_strides=(2, 1), padding="SAME", dimension_numbers=layout)
    yield _with_gradient(usual, x, normal(3, 2, 4, 5))
    yield _with_gradient(
        functools.partial(usual, feature_group_count=2, rhs_dilation=(2, 1)), x, normal(3, 3, 2, 6)
    )
    yield _with_gradient(
        convolve(window_strides=(1,), padding=[(2, -1)], lhs_dilation=(2,)), x[0], normal(3, 6, 2)
    )
    for start, combine in ((0.0, lax.add), (-np.inf, lax.max), (np.inf, lax.min)):
        pool = lambda x, start=start, fn=combine: lax.reduce_window(
            x, start, fn, (1, 3, 2, 1), (1, 2, 1, 1), "SAME"
        )
        yield _with_gradient(pool, _ties(2, 7, 6, 4))


def _random() -> Iterator[Program]:
    keys = lambda: jax.random.split(jax.random.fold_in(jax.random.key(-7), 3), 3)
    for dtype in (np.uint8, np.uint32):
        yield lambda dtype=dtype: jax.vmap(lambda key: jax.random.bits(key, (2, 3), dtype))(keys())  # type: ignore[misc]


def _composites() -> Iterator[Program]:
    for _, traits in all_traits():
        yield from traits.samples() if traits.samples else ()


def programs() -> Iterator[Program]:
    for arity, names in enumerate((UNARY, BINARY), 1):
        for name in names.split():
            yield from _pointwise(name, arity)
    for family in (_data_movement, _reducing, _matmuls_and_windows, _random, _composites):
        yield from family()
