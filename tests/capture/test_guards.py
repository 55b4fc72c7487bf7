"""Functions that decide by their values."""

import contextlib
import operator
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import Net, Recording, assert_same, assert_same_state, compilations, counted, level, normal
from jax.experimental import io_callback

import tracedispatch as td
from tracedispatch.compile.program import Program

LARGE, SMALL = jnp.array([3.0, 4.0]), jnp.array([0.3, 0.4])


def clip(g):
    return g / n if (n := jnp.linalg.norm(g)) > 1 else g


def test_each_branch_is_recorded_once_and_then_replayed():
    fast = td.jit(f := counted(clip))
    for _ in range(3):
        assert_same(fast(LARGE), jnp.array([0.6, 0.8]))
        assert_same(fast(SMALL), SMALL)
    assert f.runs == 2
    (guard,) = fast.debug_state().plans[0].guards
    assert (guard.outcomes, guard.failures, guard.remaining_bailout_depth) == ((True, False), 1, 10)
    assert guard.line.endswith(f"test_guards.py:{clip.__code__.co_firstlineno + 1}")
    assert guard.line in fast.explain() and "once for each branch" in fast.explain()


@pytest.mark.parametrize("grad", [jax.grad, td.grad])
@pytest.mark.parametrize("place", ["inside", "outside"])
def test_gradients_of_both_branches(grad, place):
    loss = counted(lambda g: (jnp.sin(clip(g)) * jnp.arange(1, 3)).sum())
    expected = [jax.grad(loss)(x) for x in (LARGE, SMALL)]
    loss.runs = 0
    fast = td.jit(grad(loss)) if place == "inside" else grad(td.jit(loss))
    for _ in range(2):
        assert_same([fast(LARGE), fast(SMALL)], expected)
    assert loss.runs <= 3


@pytest.mark.parametrize(
    "f",
    [
        lambda x, n: x[:n] * 2,
        lambda x, n: x[n + 1 :].sum(),
        lambda x, n: sum(x * i for i in range(n)),
        lambda x, n: jnp.zeros(n) + x[0],
        lambda x, n: [x, -x, x * x, x + 1][n],
        lambda x, n: x * int(x[n] * 3),
        lambda x, n: jnp.arange(n) * x[0],
        lambda x, n: jnp.tile(x, n),
        lambda x, n: x[jnp.nonzero(jnp.arange(5) < n)],
        lambda x, n: jax.lax.top_k(x, n)[0],
        lambda x, n: x if n > 1 and x[0] < 9 else -x,
    ],
)
@pytest.mark.parametrize("kind", [int, jnp.asarray])
def test_sizes_counts_and_indices_are_guarded(f, kind):
    x, fast = normal(5), td.jit(counting := counted(f))
    for n in (1, 2, 3, 2, 1):
        assert_same(fast(x, kind(n)), f(x, n))
    assert counting.runs <= 3 and level(fast) == 2


@pytest.mark.parametrize(
    "f",
    [
        lambda x, n: x[n] + x.at[n].set(0),
        lambda x, n: jnp.roll(x, n) ** n + jnp.roll(x, n[None], (0,)) + jnp.power(x, n),
        lambda x, n: jax.lax.fori_loop(0, n, lambda i, y: y * 2, x),
        lambda x, n: jax.lax.dynamic_slice(x, (n,), (2,)),
        lambda x, n: jax.lax.switch(n, [jnp.sin, jnp.cos], x),
        lambda x, n: jnp.delete(x, n, assume_unique_indices=True),
        lambda x, n: jnp.repeat(x, n, total_repeat_length=4),
        lambda x, n: (
            jnp.take(x, n) + jnp.full(2, n) + jnp.array([n, n]) + jnp.pad(x, 1, constant_values=n)[0]
        ),
        lambda x, n: jax.random.randint(jax.random.fold_in(jax.random.key(n), n), (2,), 0, n),
        lambda x, n: (
            x.reshape(int(jnp.prod(jnp.array([5, 1])))) * float(jnp.sqrt(4.0)) * np.asarray(jnp.ones(5))
        ),
    ],
)
def test_what_needs_no_value_is_one_graph(f):
    x, fast = normal(5), td.jit(f, strict=True, bailout_depth=0)
    for n in (1, 2):
        assert_same(fast(x, jnp.asarray(n)), f(x, jnp.asarray(n)))
    assert level(fast) == 1


def newton(a):
    x, iterations = a, 0
    while jnp.abs(x * x - a).max() > 1e-4 * a.max():
        x, iterations = (x + a / x) / 2, iterations + 1
    return x, iterations


def test_a_convergence_loop():
    fast = td.jit(f := counted(newton))
    inputs = [jnp.array([value, 2 * value]) for value in (2.0, 1e4, 100.0, 1e8)]
    for a in inputs * 2:
        assert_same(fast(a), newton(a))
        assert type(fast(a)[1]) is int
    assert f.runs == len(inputs)


@pytest.mark.parametrize(("step", "most"), [(lambda x, i: x * 0.5 + 1.25, 3), (lambda x, i: x * 0.25 + i, 4)])
def test_a_loop_of_50_turns_compiles_its_body_once(step, most):
    def loop(x, left):
        for i in range(1000):
            if not left > 0:
                return x
            x, left = jnp.cos(step(x, i)), left - 1

    x, iterations, fast = normal(3), jnp.asarray(50), td.jit(loop)
    expected = loop(x, iterations)
    with compilations() as compiled:
        assert_same(fast(x, iterations), expected)
    assert 1 <= compiled.count("jit(loop)") <= most - 1 and len(fast.debug_state().plans[0].guards) == 51


def test_past_the_bailout_depth_the_function_runs_on_each_call():
    f = counted(lambda x, n: x[:n].sum() * 2)
    x, fast = normal(8), td.jit(f, bailout_depth=3)
    for _ in range(2):
        for n in range(1, 7):
            assert_same(fast(x, n), x[:n].sum() * 2)
    assert f.runs == 3 + 2 * 3
    assert fast.debug_state().plans[0].guards[0].outcomes == (1, 2, 3)
    assert "the bailout depth is spent" in fast.explain()


def test_strict_allows_guards_and_refuses_to_run_out_of_them():
    fast = td.jit(lambda x, n: x[:n], strict=True, bailout_depth=2)
    assert [fast(normal(4), n).size for n in (1, 2)] == [1, 2]
    with pytest.raises(td.FallbackError, match=r"test_guards.py:\d+.*bailout depth is spent"):
        fast(normal(4), 3)
    with pytest.raises(td.FallbackError, match="bailout depth is spent"):
        td.jit(clip, strict=True, bailout_depth=0)(LARGE)
    with pytest.raises(ValueError, match="bailout_depth"):
        td.jit(clip, bailout_depth=-1)


def skipping_step(model, optimizer, x):
    loss, gradients = td.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
    if jnp.isfinite(loss):
        optimizer.update(model, gradients)
    return loss


@pytest.mark.parametrize("donated", [(), (0, 1)])
def test_a_training_step_that_skips_a_bad_batch(donated):
    ours, theirs = (
        (model := Net(), nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)) for _ in range(2)
    )
    fast = td.jit(f := counted(skipping_step), donate_argnums=donated)
    good = normal(8, 3)
    for x in (good, good * jnp.nan, good + 1, good * jnp.nan, good):
        before = ours[0].out.kernel.get_value()
        assert_same(fast(*ours, x), skipping_step(*theirs, x))
        assert_same_state(ours, theirs)
    assert f.runs == 2 and ours[1].step[...] == 3 and ours[0].dropout.rngs.count[...] == 5
    assert before.is_deleted() == bool(donated)
    assert "model.out.kernel" in fast.debug_state().plans[0].updates and "model.norm.mean" in fast.explain()


def test_greedy_decoding_stops_at_the_end_token():
    table = jnp.eye(6)[jnp.array([0, 0, 1, 2, 3, 4])]

    def decode(table, token):
        tokens = [token]
        while tokens[-1] != 0 and len(tokens) < 9:
            tokens.append(table[tokens[-1]].argmax())
        return jnp.stack(tokens)

    fast = td.jit(f := counted(decode))
    for start in (3, 5, 0, 3, 5):
        assert fast(table, jnp.asarray(start)).tolist() == list(range(start, -1, -1))
    assert f.runs == 3


@pytest.mark.parametrize("depth", [12, 1, 0])
def test_effects_happen_once_and_in_order(depth, capsys):
    log = []
    note = lambda x: io_callback(lambda x: log.append(float(x)), None, x, ordered=True)

    def f(x):
        note(x)
        jax.debug.print("seen {}", x)
        if x > 0:
            note(x * 10)
            if x > 5:
                raise KeyError("too large")
        note(x * 100)
        return x

    fast, expected = td.jit(f, bailout_depth=depth), []
    for x in (1.0, -1.0, 7.0, 2.0, -2.0, 8.0):
        with pytest.raises(KeyError) if x > 5 else contextlib.nullcontext():
            fast(jnp.float32(x))
        expected += [x, *[x * 10] * (x > 0), *[x * 100] * (x < 5)]
        jax.effects_barrier()
        assert log == expected and capsys.readouterr().out == f"seen {x}\n"


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_after_a_failed_guard_leaves_state_untouched(error):
    def f(model, x):
        y = model(x)
        if x.sum() > 100:
            raise error
        return y

    model, expected, x, fast = Net(), Net(), normal(8, 3), td.jit(f, donate_argnums=0)
    for _ in range(2):
        assert_same(fast(model, x), f(expected, x))
        with pytest.raises(error):
            fast(model, x + 100)
        assert_same_state(model, expected)


def test_mutable_arrays_live_across_guards():
    def f(x):
        total = jax.new_ref(x)
        while total[...].sum() < 10:
            total[...] += x
        return total[...]

    fast = td.jit(f)
    for x in (LARGE, LARGE / 2, LARGE):
        assert_same(fast(x), f(x))
    assert level(fast) == 2


def test_a_function_that_takes_another_course_is_recorded_anew():
    settings = iter([False, True, True, True])

    def f(x):
        x = jnp.sin(x) * 2 if next(settings) else x + 1
        return x if x > 0 else -x

    fast = td.jit(f, side_effects="once")
    fast(jnp.float32(1))
    for x in map(jnp.float32, (-2, 1)):
        assert_same(fast(x), jnp.abs(jnp.sin(x) * 2))
    assert "recorded anew" in fast.explain()


def test_another_course_after_an_effect_is_an_error_and_repeats_nothing():
    settings, log = iter([False, True, True]), []

    def f(x):
        jax.debug.callback(log.append, x)
        return x if (x * 2 if next(settings) else x + 1) > 0 else -x

    fast = td.jit(f, side_effects="once")
    fast(jnp.float32(1))
    with pytest.raises(RuntimeError, match="another course"):
        fast(jnp.float32(-2))
    assert fast(jnp.float32(-2)) == 2
    jax.effects_barrier()
    assert log == [1, -2, -2]


def test_equal_segments_keep_their_own_derivatives():
    def scaled(factor):
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(lambda primals, tangents: (primals[0], tangents[0] * factor))
        return identity

    def f(x):
        for factor in (2.0, 3.0, 5.0):
            x = scaled(factor)(x)
            assert x > 0
        return x

    fast = td.jit(f)
    assert fast(jnp.float32(1)) == 1 and jax.grad(fast)(jnp.float32(1)) == 30
    first, second = (td.jit(scaled(factor)) for factor in (2.0, 3.0))
    assert (first(1.0), second(1.0), jax.grad(first)(1.0), jax.grad(second)(1.0)) == (1, 1, 2, 3)


def test_inside_other_functions_modes_and_transformations():
    fast = td.jit(clip)
    outer = td.jit(f := counted(lambda g: fast(g * 2) + 1))
    for x in (LARGE, SMALL / 2) * 2:
        assert_same(outer(x), clip(x * 2) + 1)
        assert_same(jax.jacfwd(fast)(x), jax.jacfwd(clip)(x))
        with Recording() as mode:
            assert_same(fast(x), clip(x))
        assert mode.count("sqrt") == 2
    assert f.runs == 2
    for transform in (jax.jit, jax.vmap):
        with pytest.raises(jax.errors.TracerBoolConversionError):
            transform(fast)(jnp.ones((3, 2)))
    with pytest.raises(NotImplementedError, match="not one XLA program"):
        fast.lower(LARGE)


def test_a_value_from_an_enclosing_derivative_is_not_kept():
    def outer(w):
        box["w"] = w
        return fast(jnp.float32(2))

    box = {}
    fast = td.jit(lambda x: x * box["w"] ** 2 if x > 0 and box["w"] > 0 else x * box["w"])
    assert [jax.grad(outer)(w) for w in (3.0, -1.0, 5.0)] == [12, 2, 20]


def test_a_read_inside_other_settings_runs_what_came_before_as_it_was_recorded():
    def f(x):
        y = x + jnp.ones((2, 2))
        with jax.numpy_rank_promotion("raise"), jax.disable_jit(), jax.default_matmul_precision("highest"):
            return y @ y if y.sum() > 8 else y

    fast = td.jit(f)
    for x in (LARGE, SMALL):
        assert_same(fast(x), f(x))


def test_errors_of_a_conversion_are_eager_jaxs():
    for f, x, error in [
        (bool, LARGE, ValueError),
        (operator.index, LARGE[0], TypeError),
        (int, jnp.float32("nan"), ValueError),
    ]:
        with pytest.raises(error):
            f(x)
        with pytest.raises(error):
            td.jit(f)(x)


def test_eight_threads_record_and_compile_each_branch_once():
    def branchy(x):
        y = jnp.tanh(x) * 1.0625
        return jnp.exp(y) * 1.1875 if y.sum() > 0 else jnp.sin(y) * 1.3125

    inputs = [LARGE * sign for sign in (1, -1) * 4]
    expected, barrier, fast = [*map(branchy, inputs)], threading.Barrier(8), td.jit(f := counted(branchy))

    def call(x):
        barrier.wait()
        return fast(x)

    with compilations() as compiled, ThreadPoolExecutor(8) as pool:
        assert_same(list(pool.map(call, inputs)), expected)
    assert f.runs == 2 and compiled.count("jit(wrapper)") == 3


@pytest.mark.parametrize("read", [False, True])
def test_an_interrupt_while_state_is_donated_waits_for_the_update(monkeypatch, request, read):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def f(model, x):
        return model(x if not read or x.sum() > 0 else -x)

    def interrupted(self, inputs):
        outputs = run(self, inputs)
        if self.placement.donated:
            signal.raise_signal(signal.SIGINT)
        return outputs

    model, expected, x, run = Net(), Net(), normal(8, 3), Program.run
    monkeypatch.setattr(Program, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        td.jit(f, donate_argnums=0)(model, x)
    f(expected, x)
    assert_same_state(model, expected)


def test_a_donated_array_is_not_spent_while_a_result_is_that_array():
    def f(x):
        same, total = jax.jit(lambda x: (x, x.sum()))(x)
        return (x * 2, same) if total > 0 else (x + 1, x)

    fast = td.jit(f, donate_argnums=0)
    for x in (LARGE, -LARGE) * 2:
        assert_same(fast(x + 0), f(x))


@pytest.mark.parametrize("add", [jnp.add, lambda x, noise: jax.jit(lambda x: x + noise)(x)])
def test_constants_of_two_runs_are_never_mixed(add):
    noises = iter(range(1, 100))

    def f(x):
        noise = next(noises)
        y = add(x, noise)
        return y - noise if x.sum() > 0 else y - noise + 1

    fast = td.jit(f, side_effects="once")
    assert [fast(jnp.float32(x)) for x in (8, -8, 8, -8)] == [8, -7, 8, -7]
    assert "on every call, because it does not do the same each time" in fast.explain()


def test_an_error_that_only_speaks_of_tracers_is_the_functions_own():
    def refusing(x):
        raise ValueError("no Tracer is attached to this job")

    with pytest.raises(ValueError, match="this job"):
        td.jit(f := counted(refusing))(LARGE)
    assert f.runs == 1


def test_a_plan_may_have_a_bailout_depth_of_its_own():
    fast = td.jit(clip)
    for depth, expected in ((0, 3), (5, 2)):
        fast.plan_for(LARGE, remaining_bailout_depth=depth)
        assert_same([fast(LARGE), fast(SMALL)], [clip(LARGE), SMALL])
        assert level(fast) == expected
    assert fast.plan_for(LARGE, remaining_bailout_depth=5).guards[0].remaining_bailout_depth == 3
    with pytest.raises(ValueError, match="remaining_bailout_depth"):
        fast.plan_for(LARGE, remaining_bailout_depth=-1)


def after_a_skipping_step(w, x):
    loss, gradient = td.value_and_grad(lambda w: (jnp.tanh(w * x) ** 2).sum())(w)
    return ((w - gradient if jnp.isfinite(loss) else w) ** 3).sum()


def exiting_early(w, x):
    for _ in range(4):
        if jnp.abs(x := jnp.sin(w * x) * 2).max() > 1.5:
            break
    return x.sum()


def decoded_score(w, x):
    table, token, score = jnp.eye(4)[jnp.array([0, 0, 1, 2])] * w[0] + w[1], x[0].astype(int), 0.0
    while token != 0:
        score, token = score + jax.nn.log_softmax(table[token]).max(), table[token].argmax()
    return score


@pytest.mark.parametrize("grad", [jax.grad, td.grad])
@pytest.mark.parametrize(
    ("f", "inputs"),
    [
        (after_a_skipping_step, (0.5, np.nan)),
        (exiting_early, (0.01, 0.4)),
        (lambda w, x: newton(w * x)[0].sum(), (2.0, 50.0)),
        (decoded_score, (1.0, 3.0)),
    ],
)
def test_gradients_of_programs_that_decide(f, inputs, grad):
    inside, outside = td.jit(grad(f)), grad(td.jit(f))
    for x in (jnp.full(2, value) for value in (*inputs, inputs[0])):
        expected = jax.grad(f)(LARGE, x)
        assert_same([inside(LARGE, x), outside(LARGE, x)], [expected, expected])
