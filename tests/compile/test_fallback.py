import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
from helpers import Net, assert_same, assert_same_state, compilations, normal
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

import tracedispatch as td
from tracedispatch.compile import host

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


@pytest.mark.parametrize("primitive", [no_rule, picky_rule])
def test_strict_refuses_the_interpreter(primitive):
    fast = td.jit(lambda x: primitive.bind(x), strict=True)
    for _ in range(2):
        with pytest.raises(td.FallbackError, match=rf"{primitive.name}.*test_fallback.py"):
            fast(X)


def keys(compiled):
    return [group.key for plan in compiled.debug_state().plans for group in plan.groups]


def test_a_lone_node_between_interpreted_ones_is_inlined_unless_that_is_switched_off():
    f = lambda x: no_rule.bind(jnp.sin(no_rule.bind(x)))
    inlined, apart = td.jit(f), td.jit(f)
    with td.inlining(fusion_groups=False):
        assert_same(apart(X), f(X))
    assert_same(inlined(X), f(X))
    assert keys(inlined) == [None] and [key is None for key in keys(apart)] == [True, False, True]


def test_equal_groups_share_a_kernel_that_the_interpreter_can_run():
    first, renamed = td.jit(lambda x: jnp.cos(x) * 1.625), td.jit(lambda other: jnp.cos(other) * 1.625)
    different = [td.jit(lambda x: jnp.cos(x) * 1.875), td.jit(lambda x: jnp.sin(x) * 1.625)]
    with compilations() as compiled:
        results = [f(X) for f in (first, renamed, *different)]
    assert len(compiled) == 3
    assert_same(results, [jnp.cos(X) * 1.625] * 2 + [jnp.cos(X) * 1.875, jnp.sin(X) * 1.625])
    (key,) = keys(first)
    assert keys(renamed) == [key] and all(keys(f) != [key] for f in different)
    assert_same(td.run_fallback(key, [X]), results[:1])
    with pytest.raises(TypeError, match="takes 1 inputs, but got 2"):
        td.run_fallback(key, [X, X])
    del first, renamed
    gc.collect()
    with pytest.raises(KeyError, match=f"No fusion group has the key {key}"):
        td.run_fallback(key, [X])


@pytest.mark.parametrize(
    "make",
    [
        lambda c: lambda x: x / (0.0 * (1 if c else -1)),
        lambda c: lambda x: x + np.full(x.shape, c, np.float32),
        lambda c: functools.partial(jnp.add, jnp.full(X.shape, c)),
        lambda c: lambda x: jax.lax.scan(lambda y, _: (y + c, None), x, length=9)[0],
        lambda c: lambda x: jax.pure_callback(lambda x: x + c, x, x),
        lambda c: lambda x: jax.lax.sub(*(x, jnp.sin(x))[:: 1 if c else -1]),
        lambda c: lambda x: jnp.outer(x, x + 1).sum(c),
    ],
)
def test_groups_that_differ_a_little_share_nothing(make):
    functions = [make(0), make(1)]
    compiled = [*map(td.jit, functions)]
    assert_same([f(X + 3) for f in compiled], [f(X + 3) for f in functions])


def test_fused_concat_is_an_operator():
    f = lambda x: td.ops.prim.FusedConcat([x, x * 2], dim=-1)
    assert_same([f(X), td.jit(f)(X), td.trace(f, X)(X)], [jnp.concatenate([X, X * 2], -1)] * 3)


MATRIX, ROOT = jnp.array([[4.0, 5.0], [0.0, 9.0]]), jnp.array([[2, 1], [0, 3]], jnp.complex64)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_an_operator_that_a_device_lacks_goes_to_the_host(platform):
    sqrtm = jax.scipy.linalg.sqrtm
    lowered = lambda fn: fn.trace(MATRIX).lower(lowering_platforms=(platform,)).as_text()
    with pytest.raises(NotImplementedError, match="schur"):
        lowered(jax.jit(sqrtm))
    for fn in (td.jit(sqrtm), jax.jit(td.jit(sqrtm))):
        text = lowered(fn)
        assert ("callback" in text or "host_transfer" in text) and "stablehlo.dot_general" in text
        assert_same(fn(MATRIX), ROOT)
    with pytest.raises(td.FallbackError, match=r"lax::schur .* on the CPU"):
        lowered(td.jit(sqrtm, strict=True))


def test_the_host_computes_what_the_operator_does(monkeypatch):
    """With the CPU playing a device that lacks the operators, the callbacks really run."""
    calls, run = [], host._Call.run_on_cpu
    monkeypatch.setattr(host._Call, "run_on_cpu", lambda *args: calls.append(None) or run(*args))
    lowered = host._Call.lowered
    monkeypatch.setattr(host._Call, "lowered", lambda call, _, *arrays: lowered(call, "tpu", *arrays))
    assert_same(td.jit(lambda x: jax.scipy.linalg.sqrtm(x + 0))(MATRIX), ROOT)
    assert len(calls) == 1
    largest = lambda x: jnp.abs(jnp.linalg.eigvals(x)).max()
    batch = jnp.stack([MATRIX, MATRIX.T * 2])
    assert_same(jax.vmap(jax.grad(td.jit(largest)))(batch), jax.vmap(jax.grad(largest))(batch))
    assert len(calls) > 1


def test_arrays_on_different_devices_are_interpreted():
    first, second = (jax.device_put(X, device) for device in jax.devices("cpu")[1:3])
    fast = td.jit(lambda x, y: (x * 2, y + 1))
    for y in (first, second, first):
        results = fast(first, y)
        assert_same(results, (X * 2, X + 1))
        assert [result.device for result in results] == [first.device, y.device]
    assert "interpreted, because its arrays are on different devices" in fast.explain()
    with pytest.raises(ValueError, match="incompatible devices"):
        td.jit(jnp.add)(first, second)
