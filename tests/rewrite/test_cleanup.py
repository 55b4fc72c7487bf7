import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, normal, seeds
from jax import lax

import tracedispatch as td
from tracedispatch.nn.products.merging import merge_products
from tracedispatch.rewrite.cleanup import clean_up
from tracedispatch.rewrite.inlining import unroll_loops

X = normal(3, 3)


def cleaned(fn, *args, passes=(clean_up,)):
    graph = td.trace(fn, *args)
    for step in passes:
        graph = step(graph)
    assert_same(jax.tree.leaves(graph(*args)), jax.tree.leaves(fn(*args)))
    return [node.kind for node in graph.nodes]


@pytest.mark.parametrize(
    ("fn", "left"),
    [
        (lambda x: [jnp.sin(x), jnp.cos(x)][0], ["sin"]),
        (lambda x: jnp.sin(x) + jnp.sin(x), ["sin", "add"]),
        (lambda x: x * (jnp.sqrt(jnp.float32(64)) + 1), ["mul"]),
        (lambda x: lax.sin(lax.neg(lax.neg(x))), ["sin"]),
        (lambda x: lax.sin(x.T.T), ["sin"]),
        (lambda x: lax.sin(x[None].reshape(3, 3)), ["sin"]),
        # near misses
        (lambda x: lax.sin(x.T), ["transpose", "sin"]),
        (lambda x: lax.sin(x.astype(jnp.bfloat16).astype(x.dtype)), ["convert_element_type"] * 2 + ["sin"]),
        (lambda x: (1 / (x * 0.0), 1 / (x * -0.0)), ["mul", "div", "mul", "div"]),
        (lambda x: x.sum(0) + x.sum(1), ["reduce_sum", "reduce_sum", "add"]),
        (lambda x: lax.neg(lax.abs(lax.neg(x))), ["neg", "abs", "neg"]),
        (
            lambda x: lax.optimization_barrier(x) + lax.optimization_barrier(x),
            ["optimization_barrier"] * 2 + ["add"],
        ),
    ],
)
def test_what_is_left(fn, left):
    assert cleaned(fn, X) == left


@pytest.mark.parametrize(
    "constant",
    [
        lambda: lax.div(jnp.int32(-7), jnp.int32(2)),
        lambda: jnp.int32(2**31 - 1) + 1,
        lambda: (jnp.float32(3e10) * 2).astype(jnp.int32),
        lambda: (jnp.float32(0) / 0).astype(jnp.int32),
        lambda: jnp.int32(300).astype(jnp.uint8),
        lambda: jnp.bfloat16(256) + 1,
        lambda: jnp.float32(0) / 0,
        lambda: jnp.abs(2.0) * 3,
        lambda: ~jnp.bool_(True),
    ],
)
def test_folding_gives_what_the_device_gives(constant):
    assert_same(td.jit(constant)(), constant(), tolerance=0)


def test_effects_are_neither_merged_nor_dropped():
    heard = []

    def f(x):
        for label in (1, 1, 2):
            jax.debug.callback(lambda n: heard.append(int(n)), label, ordered=True)
        return x

    fast = td.jit(f)
    fast(X), fast(X)
    jax.effects_barrier()
    assert heard == [1, 1, 2] * 2


def test_the_stateful_random_primitive_is_not_merged():
    draw = lambda: lax.rng_uniform(0.0, 1.0, (8,))
    assert np.any(td.jit(lambda: draw() - draw())() != 0)


def test_equal_arrays_become_one_constant():
    table = np.arange(3.0)
    assert cleaned(lambda x: lax.add(x, table) * lax.add(x, table.copy()), X[0]) == ["add", "mul"]
    assert cleaned(lambda x: lax.add(x, table) * lax.add(x, -table), X[0]) == ["add", "add", "mul"]


@pytest.mark.parametrize(
    ("iterations", "reverse"), [(1, False), (3, False), (3, True), (0, False), (5, True)]
)
def test_short_loops_are_unrolled(iterations, reverse):
    def fn(x, rows):
        step = lambda carry, row: (jnp.sin(carry * x) + row, (carry * row, 1.0))
        return lax.scan(step, x, rows, reverse=reverse)

    args = X[0], normal(iterations, 3)
    assert ("scan" not in cleaned(fn, *args, passes=[unroll_loops])) == (iterations in (1, 3))
    loss = lambda fn: jax.grad(lambda *args: fn(*args)[1][0].sum(), (0, 1))
    assert_same(loss(td.jit(fn))(*args), loss(fn)(*args))


A, B = normal(3, 2, seed=1), normal(3, 4, seed=2)


@pytest.mark.parametrize(
    ("fn", "products"),
    [
        (lambda x: (x @ A, jnp.sin(x), x @ B, x @ A), 1),
        (lambda x: (x[None] @ A, (x + 1) @ B), 2),
        (lambda x: (x @ A, x @ x), 2),
        (lambda x: (x @ A, jnp.matmul(x, B, precision="highest")), 2),
        (lambda x: (x @ A, jnp.einsum("ij,ik->jk", x, B)), 2),
    ],
)
def test_products_that_share_an_operand_are_merged(fn, products):
    kinds = cleaned(fn, X, passes=[lambda graph: merge_products(graph, None)])
    assert kinds.count("dot_general") == products and ("prim::FusedConcat" in kinds) == (products == 1)
    assert_same(jax.jacrev(td.jit(fn))(X), jax.jacrev(fn)(X))


def test_products_are_merged_only_when_that_is_asked_for():
    a, b = normal(3, 2), normal(3, 4)
    for optimize in (True, "all"):
        fast = td.jit(fn := lambda x: (x @ a, x @ b), optimize=optimize)
        assert_same(fast(x := normal(2, 3)), fn(x))
        assert ("prim::FusedConcat" in fast.explain()) == (optimize == "all")
    with pytest.raises(ValueError, match="optimize must be"):
        td.jit(fn, optimize="most")


INDICES = np.s_[1:, ::2, 0, -1, 1::3, :2, None, ::-1, np.array([0, 2]), np.array([1, 1]), np.array([0, 9])]


@pytest.mark.parametrize("seed", seeds(3, 3))
def test_gathers_for_symbolic_sizes_become_the_slices_that_they_are(seed):
    random, x = np.random.default_rng(seed), jnp.arange(140.0).reshape(4, 5, 7)
    picks = [(slice(None), *(INDICES[i] for i in random.integers(len(INDICES), size=2))) for _ in range(25)]
    fn = lambda x: [x[pick] for pick in picks]
    assert_same(td.jit(fn, dynamic=True, strict=True)(x), jax.jit(fn)(x))
    fast = td.jit(lambda x: x[1:, ::2, -1], dynamic=True)
    assert_same(fast(x), x[1:, ::2, -1])
    assert "gather" not in str(fast.debug_state().plans[0].groups[0].graph)
