"""Masks that the native attention gets as ranges, so that no array has an element for each query and key."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_same, normal

import tracedispatch as td
from tracedispatch.graph.graph import Graph, interpret
from tracedispatch.rewrite.inlining import inline_calls
from tracedispatch.rewrite.ranges import RangeReader

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="these kernels are the CPU's")
T = 272
QKV = tuple(normal(2, T, 2, 8) * scale for scale in (1.0, -0.7, 0.5))
AT = np.arange(T, dtype=np.int32)
IDS = jnp.asarray([AT // 100, np.where(AT < 200, AT // 30 % 3 + 1, 0)])
EXTREMES = jnp.asarray(
    np.random.default_rng(0).choice([-(2**31), 1 - 2**31, 0, 2**31 - 2, 2**31 - 1], (2, T))
)
rows, columns = (lambda x: x[:, None, :, None]), (lambda x: x[:, None, None, :])

RANGED = {
    "packed": lambda ids: rows(ids) == columns(ids),
    "packed and padded": lambda ids: (columns(ids) == rows(ids)) & (rows(ids) > 0) & columns(ids != 0),
    "Flax's": lambda ids: (
        nnx.combine_masks(
            nnx.make_attention_mask(ids, ids, jnp.equal),
            nnx.make_attention_mask(ids > 0, ids > 0),
            nnx.make_causal_mask(ids),
        )
        > 0
    ),
    "less": lambda ids: rows(ids) < columns(ids),
    "greater": lambda ids: rows(ids) > columns(ids),
    "positions": lambda ids: (columns(ids) <= rows(ids)) & (columns(ids) >= rows(ids - 1)),
    "negated": lambda ids: ~(rows(ids) != columns(ids)) & ~(rows(ids[::-1]) < columns(ids)),
    "the first example's": lambda ids: (rows(ids) == columns(ids))[:1],
    "transposed": lambda ids: (rows(ids) >= columns(ids)).swapaxes(2, 3),
    "band": lambda ids: jnp.triu(jnp.tril(jnp.ones((T, T), bool), 3), -40),
    "distance": lambda ids: jnp.abs(jnp.arange(T)[:, None] - jnp.arange(T)) < 9,
    "shifted": lambda ids: (jnp.arange(T)[:, None] > jnp.arange(T) + 5) & (AT[:, None] - 30 <= AT[None] + 9),
    "blocks": lambda ids: jnp.asarray(AT[:, None] // 64 == AT // 64),
    "counts": lambda ids: (rows(ids) == columns(ids)) & (columns(ids) * 2 != 0),
}
DENSE = {
    "either": lambda ids: (rows(ids) == columns(ids)) | (columns(ids) == 0),
    "the last example's": lambda ids: (rows(ids) == columns(ids))[1:],
    "unequal": lambda ids: rows(ids) != columns(ids),
    "unsigned": lambda ids: rows(ids.astype(jnp.uint32)) < columns(ids.astype(jnp.uint32)),
    "floats": lambda ids: rows(ids / 3) <= columns(ids / 2),
    "difference": lambda ids: rows(ids) - columns(ids) < 2,
    "bits": lambda ids: (rows(ids) & columns(ids)) != 0,
    "two runs": lambda ids: jnp.asarray((abs(AT[:, None] - AT) < 9) | (AT < 4)),
}


@pytest.mark.parametrize("name", RANGED | DENSE)
def test_a_mask_is_read_exactly_or_not_at_all(name):
    make = (RANGED | DENSE)[name]
    graph = td.trace(lambda ids: jnp.broadcast_to(make(ids), (2, 1, T, T)), IDS)
    graph = inline_calls(graph)
    found = RangeReader().read(graph.outputs[0])
    assert (found is not None) == (name in RANGED)
    for ids in (IDS, EXTREMES) if found else ():
        sets = found(*interpret(Graph(graph.inputs, graph.nodes, found.inputs, "inputs"), [ids]))
        shown = [
            np.broadcast_to((low <= labels) & (labels <= high), (2, 1, T, T)) for labels, low, high in sets
        ]
        np.testing.assert_array_equal(np.all(shown, 0), np.broadcast_to(make(ids), (2, 1, T, T)))


def windowed(q, k, v, ids):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=(31, 0))


def packed(q, k, v, ids):
    bias = jnp.cos(jnp.arange(T) * q[0, 0, 0, 0])[None, None, None]
    return jax.nn.dot_product_attention(q, k, v, bias, RANGED["packed and padded"](ids))


def with_dropout(q, k, v, ids):
    options = {"dropout_rng": jax.random.key(0), "dropout_rate": 0.2, "deterministic": False}
    return nnx.dot_product_attention(q, k, v, mask=RANGED["Flax's"](ids), **options)


@pytest.mark.parametrize("attend", [windowed, packed, with_dropout])
def test_values_and_gradients_are_jaxs(attend):
    step = jax.value_and_grad(lambda *args: jnp.sin(attend(*args)).sum(), (0, 1, 2))
    fast = td.jit(step)
    assert_same(fast(*QKV, IDS), jax.jit(step)(*QKV, IDS), 1e-4)
    assert "2 x prim::attention_in_ranges, by native_attention_in_ranges" in fast.explain()


def test_a_transformation_around_the_call_gets_the_dense_mask():
    pull = lambda attend: jax.jit(jax.grad(lambda q: jnp.sin(attend(q, *QKV[1:], IDS)).sum()))(QKV[0])
    assert_same(pull(td.jit(packed)), pull(packed), 1e-4)


@pytest.mark.parametrize(
    "attend", [windowed, lambda *a: jax.nn.dot_product_attention(*a[:3], mask=RANGED["packed"](a[3]))]
)
def test_a_long_sequence_takes_memory_in_proportion(attend):
    length = 2**15
    types = (
        *[jax.ShapeDtypeStruct((1, length, 1, 8), jnp.float32)] * 3,
        jax.ShapeDtypeStruct((1, length), jnp.int32),
    )
    step = td.jit(jax.grad(lambda *args: jnp.sin(attend(*args)).sum(), (0, 1, 2)))
    assert step.lower(*types).compile().memory_analysis().temp_size_in_bytes < 1000 * length
