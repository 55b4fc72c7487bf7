import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
from helpers import Net, assert_same, assert_same_state, normal
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

import tracedispatch as td

X = jnp.asarray(programs.X)


def numpy_tanh(name):
    primitive = Primitive(name)
    primitive.def_impl(lambda x: jnp.asarray(np.tanh(x)))
    primitive.def_abstract_eval(lambda x: x)
    ad.defjvp(primitive, lambda g, x: g / jnp.cosh(x) ** 2)
    return primitive


no_rule = numpy_tanh("no_rule")
picky_rule = numpy_tanh("picky_rule")


def _refuse(ctx, x):
    raise NotImplementedError("not for this dtype")


mlir.register_lowering(picky_rule, _refuse)


@pytest.mark.parametrize(
    ("primitive", "reason"), [(no_rule, "has no lowering"), (picky_rule, "not for this dtype")]
)
def test_only_the_operator_that_cannot_be_compiled_is_interpreted(primitive, reason):
    def f(x):
        y = jnp.sin(x) * 2
        return jnp.cos(primitive.bind(y)) + y, x

    fast = td.jit(f)
    for x in (X, X + 1):
        assert_same(fast(x), f(x))
    first, middle, last = (line for line in fast.explain().splitlines() if "group:" in line)
    assert "2 nodes compiled" in first and "2 nodes compiled" in last
    assert "1 node interpreted" in middle and reason in middle and primitive.name in middle
    assert f"test_fallback.py:{f.__code__.co_firstlineno + 2}" in middle
    with pytest.raises(NotImplementedError, match="not one XLA program"):
        fast.lower(X)


@pytest.mark.parametrize(
    "program",
    [
        programs.jit,
        programs.scan,
        programs.while_loop,
        programs.cond,
        programs.nested,
        programs.mutable_array,
    ],
)
def test_inside_bodies(program):
    fast = td.jit(lambda x: program(no_rule.bind, x))
    assert_same(fast(X), program(jnp.tanh, X))
    assert "lax::no_rule has no lowering" in fast.explain()


def test_gradients_around_and_inside_a_function_with_a_fallback():
    loss = lambda x: jnp.sin(no_rule.bind(x * 2)).sum()
    assert_same(jax.grad(td.jit(loss))(X), jax.grad(loss)(X))
    assert_same(td.jit(td.grad(loss))(X), jax.grad(loss)(X))


def test_a_graph_that_jax_cannot_lower_as_a_whole_is_interpreted():
    def f(x):
        inner = lambda x: programs.mutable_array(
            lambda x: jax.jvp(lambda x: programs.custom_jvp(jnp.tanh, x), (x,), (x,))[1], x
        )
        return programs.custom_jvp(inner, x)

    with pytest.raises(NotImplementedError) as refusal:
        jax.jit(f)(X)
    fast = td.jit(f)
    assert_same(fast(X), f(X))
    assert f"interpreted, because JAX cannot lower the graph: {refusal.value}"[:80] in fast.explain()


def test_state_is_updated_once():
    model, expected, x = Net(), Net(), normal(8, 3)
    f = lambda model, x: picky_rule.bind(model(x))
    fast = td.jit(f, donate_argnums=0)
    for _ in range(2):
        assert_same(fast(model, x), f(expected, x))
    assert_same_state(model, expected)
