import gc
import threading
import weakref

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
from helpers import HardTanh, Net, Recording, assert_same, assert_same_state, counted, normal
from jax import lax
from jax.extend.core import Primitive

import tracedispatch as td

X = jnp.asarray(programs.X)
PLACES = {
    "eager": lambda mode, fn: mode(fn),
    "around jit": lambda mode, fn: mode(jax.jit(fn)),
    "inside jit": lambda mode, fn: jax.jit(mode(fn)),
    "around td.jit": lambda mode, fn: mode(td.jit(fn)),
    "inside td.jit": lambda mode, fn: td.jit(mode(fn)),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("program", programs.ALL)
def test_a_mode_can_swap_an_operator_inside_every_construct(program, place):
    got = PLACES[place](HardTanh(), programs.with_tanh(program))(X)
    assert_same(got, program(lambda x: jnp.clip(x, -1, 1), X))
    assert not np.allclose(got, program(jnp.tanh, X))


@pytest.mark.parametrize("outside", [True, False])
@pytest.mark.parametrize("program", programs.DIFFERENTIABLE)
def test_a_recording_mode_keeps_gradients(program, outside):
    loss, mode = lambda x: program(jnp.tanh, x).sum(), Recording()
    got = mode(jax.grad(loss))(X) if outside else jax.grad(mode(loss))(X)
    assert mode.count("tanh")
    assert_same(got, jax.grad(loss)(X))


@pytest.mark.parametrize("program", [p for p in programs.ALL if p is not programs.custom_vmap])
def test_a_handler_may_use_arrays_and_tracers_from_outside_a_body(program):
    def shifted(x, shift):
        class Shift(td.Mode):
            def dispatch(self, op, args, params):
                out = op(*args, **params)
                return out + shift if op is td.ops.lax.tanh else out

        return Shift()(programs.with_tanh(program))(x)

    assert_same(jax.jit(shifted)(X, jnp.float32(0.25)), program(lambda x: jnp.tanh(x) + 0.25, X))


def test_a_compiled_function_neither_misses_the_mode_nor_keeps_it():
    body = counted(lambda x: jnp.tanh(x) + 1)
    compiled = jax.jit(body)
    for _ in range(3):
        assert compiled(3.0) == pytest.approx(1.99505, abs=1e-5)
        with HardTanh():
            assert compiled(3.0) == 2
    assert body.runs == 1


def test_the_backward_pass_is_seen():
    with Recording() as mode:
        jax.grad(lambda x: jnp.sin(x @ x))(X)
    assert (mode.count("cos"), mode.count("dot_general")) == (1, 3)


def test_a_custom_backward_rule_is_seen():
    f = jax.custom_vjp(lambda x: x * 2)
    f.defvjp(lambda x: (x * 2, None), lambda _, g: (jnp.exp(g),))
    with Recording() as mode:
        assert jax.grad(f)(1.0) == pytest.approx(np.e)
    assert mode.count("exp") == 1


def test_concrete_loops_run_turn_by_turn_and_only_the_taken_branch():
    values = []

    class Sines(td.Mode):
        def dispatch(self, op, args, params):
            assert op is not td.ops.lax.cos
            if op is td.ops.lax.sin:
                values.append(float(args[0]))
            return op(*args, **params)

    with Sines():
        lax.map(lambda x: lax.cond(x < 9, jnp.sin, jnp.cos, x), jnp.arange(3.0))
    assert values == [0, 1, 2]


def test_the_loop_machinery_is_not_shown_to_the_mode():
    with Recording() as mode:
        lax.scan(lambda c, x: (c, lax.sin(x)), None, X)
    assert mode.seen == [td.ops.lax.sin] * 3


def test_weak_types_pass_through_an_empty_scan():
    def f(x):
        factor, ys = lax.scan(lambda c, y: (c * 2, y + 1), jnp.abs(2.0), jnp.zeros((0, 2)))
        return x * factor, ys

    x = jnp.ones(2, jnp.bfloat16)
    for run in (Recording()(f), td.jit(f), td.trace(f, x)):
        assert run(x)[0].dtype == jnp.bfloat16
        assert_same(run(x), f(x))


def test_out_shardings_and_checkpoint_are_kept():
    with Recording():
        assert programs.sharded_jit(jnp.tanh, X).sharding == programs.sharded_jit(jnp.tanh, X).sharding
    expected = programs.sharded_jit(jnp.tanh, X).sharding
    assert Recording()(programs.sharded_jit)(jnp.tanh, X).sharding == expected
    policy = jax.checkpoint_policies.dots_saveable
    (eqn,) = jax.make_jaxpr(Recording()(jax.checkpoint(lax.sin, policy=policy)))(X).eqns
    assert eqn.params["policy"] is policy


def test_modes_nest_innermost_first_and_are_off_in_their_own_handler():
    order = []

    class Named(td.Mode):
        def __init__(self, name):
            self.name = name

        def dispatch(self, op, args, params):
            order.append((self.name, op.name))
            if self.name == "inner":
                lax.neg(args[0])
            return op(*args, **params)

    with Named("outer"), Named("inner"):
        lax.sin(X)
    assert order == [("inner", "lax::sin"), ("outer", "lax::neg"), ("outer", "lax::sin")]


def test_a_mode_on_each_side_of_a_transformation():
    inner, outer = Recording(), Recording()
    outer(jax.grad(inner(lax.sin)))(1.0)
    assert inner.seen == [td.ops.lax.sin]
    assert (outer.count("sin"), outer.count("cos")) == (1, 1)


def test_a_primitive_that_nobody_has_heard_of_is_an_operator():
    primitive = Primitive("halve_for_modes")
    primitive.def_impl(lambda x: x / 2)
    with Recording() as mode:
        assert primitive.bind(4.0) == 2
    assert [op.name for op in mode.seen] == ["lax::halve_for_modes"]
    assert td.ops.lax.halve_for_modes is mode.seen[0]


def test_several_results_come_as_a_list():
    class Check(td.Mode):
        def dispatch(self, op, args, params):
            self.out = op(*args, **params)
            return self.out

    with Check() as mode:
        lax.top_k(X, 2)
    assert isinstance(mode.out, list) and len(mode.out) == 2


def test_dropout_and_batch_norm_update_their_state():
    model, expected, x = Net(), Net(), normal(8, 3)
    for _ in range(2):
        with Recording() as mode:
            out = model(x)
        assert mode.count("dot_general") == 2
        assert_same(out, expected(x))
    assert_same_state(model, expected)
    with Recording():
        made_inside = Net()
    assert_same(made_inside(x), Net()(x))


def test_linen_state_under_a_mode():
    layer, x = nn.BatchNorm(use_running_average=False), normal(8, 3)
    variables = layer.init(jax.random.key(0), x)
    apply = lambda: layer.apply(variables, x, mutable=["batch_stats"])
    assert_same(Recording()(apply)(), apply())


def test_ten_thousand_entries_leave_nothing_in_jits_cache():
    compiled, mode = jax.jit(lambda x: x + 1), td.Mode()
    with mode:
        compiled(X)
    size = compiled._cache_size()
    for _ in range(10_000):
        with td.Mode():
            compiled(X)
    assert compiled._cache_size() == size


def test_a_mode_is_freed_after_its_scope():
    mode = Recording()
    reference = weakref.ref(mode)
    with mode:
        programs.nested(jnp.tanh, X)
        jax.grad(lambda x: programs.scan(jnp.tanh, x).sum())(X)
    del mode
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_in_a_handler_ends_the_scope_cleanly(error):
    class Failing(td.Mode):
        def dispatch(self, op, args, params):
            raise error("from the handler")

    with Recording() as outer:
        with pytest.raises(error, match="from the handler"), Failing():
            programs.scan(jnp.tanh, X)
        lax.sin(X)
    lax.cos(X)
    assert outer.seen == [td.ops.lax.sin]


def test_modes_do_not_cross_threads():
    results = []
    with HardTanh():
        thread = threading.Thread(target=lambda: results.append(jnp.tanh(3.0)))
        thread.start()
        thread.join()
    assert results[0] == pytest.approx(0.99505, abs=1e-5)


def test_leaving_modes_out_of_order_is_an_error():
    with Recording() as first, Recording(), pytest.raises(RuntimeError, match="reverse of the order"):
        first.__exit__(None, None, None)


@pytest.mark.parametrize(
    ("answer", "call", "message"),
    [
        (X[:2], lax.sin, r"Wrong returned f32\[2\] for lax::sin .*test_modes.py.*gives f32\[3\]"),
        (X.astype(int), lax.sin, r"Wrong returned i32\[3\] for lax::sin"),
        (None, lax.sin, "Wrong returned None for lax::sin"),
        ([X], lambda x: lax.top_k(x, 3), "Wrong returned 1 results for lax::top_k .*gives 2"),
        (X, lambda x: lax.top_k(x, 3), "for lax::top_k .*gives a list of 2"),
    ],
)
def test_a_wrong_result_names_the_mode_and_the_operator(answer, call, message):
    class Wrong(td.Mode):
        def dispatch(self, op, args, params):
            return answer

    with pytest.raises(td.ResultError, match=message), Wrong():
        call(X)
