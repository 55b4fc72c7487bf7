import functools

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
from helpers import assert_same, normal
from jax.sharding import PartitionSpec as P

import tracedispatch as td
from tracedispatch.autodiff.formulas import FORMULAS

nn = td.ops.nn
CASES = [
    (nn.softmax, [(3, 5)], {}),
    (nn.softmax, [(3, 5, 2)], {"axis": 1}),
    (nn.gelu, [(7,)], {}),
    (nn.gelu, [()], {"approximate": False}),
    (nn.gelu, [(7,)], {"approximate": False}),
    (nn.layer_norm, [(2, 3, 5), (5,), (5,)], {"epsilon": 0.1}),
    (nn.layer_norm, [(5,)], {"fast_variance": False}),
    (nn.attention, [(2, 4, 3), (1, 5, 3), (2, 5, 2)], {"is_causal": True}),
    (nn.attention, [(4, 3), (5, 3), (5, 2), (5,)], {"scale": 0.7}),
]


def test_every_formula_has_a_case():
    assert {op for op, _, _ in CASES} == set(FORMULAS)


def check(op, shapes, params, table=None):
    with jax.enable_x64():
        args = [normal(*shape, seed=seed, dtype=jnp.float64) for seed, shape in enumerate(shapes)]
        loss = lambda *args: jnp.sin(op(*args, **params)).sum()
        wrt = tuple(range(len(args)))
        got = td.grad(loss, wrt, table=table)(*args)
        assert_same(got, jax.grad(loss, wrt)(*args), 1e-10)
        steps = [normal(*shape, seed=9, dtype=jnp.float64) * 1e-6 for shape in shapes]
        moved = lambda sign: loss(*(arg + sign * step for arg, step in zip(args, steps)))
        np.testing.assert_allclose(sum(map(jnp.vdot, got, steps)), (moved(1) - moved(-1)) / 2, rtol=1e-6)


@pytest.mark.parametrize(("op", "shapes", "params"), CASES)
def test_a_formula_agrees_with_jax_and_with_finite_differences(op, shapes, params):
    check(op, shapes, params)


def test_the_check_catches_a_formula_that_is_slightly_off():
    table = td.GradientTable()

    @table.formula(nn.gelu)
    def off(x, **params):
        y, backward = FORMULAS[nn.gelu](x, **params)
        return y, lambda g: backward(g * 1.001)

    with pytest.raises(AssertionError):
        check(nn.gelu, [(7,)], {}, table)


def test_layer_norm_where_the_fast_variance_is_clamped():
    with jax.enable_x64():  # in float32, JAX's own gradient of such rows has only three good digits
        rows = 2.0**28 + jnp.stack([jnp.zeros(40), jnp.linspace(0, 2, 40)], axis=1)
        assert {-1, 0} <= set(jnp.sign((rows**2).mean(-1) - rows.mean(-1) ** 2).tolist())
        loss = lambda x: (nn.layer_norm(x, epsilon=0.1) * jnp.array([1.0, 3.0])).sum()
        assert_same(td.grad(loss)(rows), jax.grad(loss)(rows))


def test_complex_composites_take_jaxs_rules():
    z = normal(4) + 1j * normal(4, seed=1)
    loss = lambda z: jnp.abs(nn.gelu(z)).sum()
    assert_same(td.grad(loss)(z), jax.grad(loss)(z))


def saved_elements(fn, *args):
    _, pull_back = jax.vjp(fn, *args)
    return sum(leaf.size for leaf in jax.tree.leaves(pull_back))


def test_little_is_saved_for_backward():
    x = normal(1, 128, 2, 8)
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    for fn, args in [
        (jax.nn.gelu, [x]),
        (nn.layer_norm, [x]),
        (jax.nn.softmax, [x]),
        (attend, [x, x + 1, x + 2]),
    ]:
        assert saved_elements(td.with_gradients(fn), *args) == len(args) * x.size
    assert saved_elements(jax.nn.gelu, x) >= 3 * x.size


def test_a_weight_shared_by_the_shards_of_a_shard_map():
    def loss(x, weight):
        normalise = lambda rows: nn.layer_norm(rows, weight)
        return (
            jax.shard_map(normalise, mesh=programs.mesh(), in_specs=P("i"), out_specs=P("i"))(x) ** 3
        ).sum()

    args = normal(3, 4), normal(4)
    assert_same(
        td.grad(loss, (0, 1))(*args), jax.grad(lambda x, w: (nn.layer_norm(x, w) ** 3).sum(), (0, 1))(*args)
    )
