"""Functions whose values leave for Python."""

import dataclasses
import functools
import gc
import logging
import pickle
import tracemalloc
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from flax import nnx
from helpers import Net, Recording, assert_same, assert_same_state, compilations, counted, level, normal
from jax.extend.core import Primitive

import tracedispatch as td
from tracedispatch.capture import uncached
from tracedispatch.capture.control_flow import segments

LOSS = jnp.array([1.0, 50.0, 3.0])
LABELS = jnp.array([0, -1, 2]), jnp.array([-1, 0, 2])


def masked_mean(loss, label):
    return loss[label >= 0].mean()


def test_a_boolean_mask():
    fast = td.jit(masked_mean)
    assert [fast(LOSS, label) for label in LABELS * 2] == [2, 26.5] * 2
    line = f"test_lazy.py:{masked_mean.__code__.co_firstlineno + 1}"
    assert "Python runs on every call" in fast.explain()
    assert "a boolean mask reads bool[3]" in fast.explain() and line in fast.explain()
    with pytest.raises(td.FallbackError, match=line):
        td.jit(masked_mean, strict=True)(LOSS, LABELS[0])


@pytest.mark.parametrize("grad", [jax.grad, td.grad])
@pytest.mark.parametrize("place", ["inside", "outside"])
def test_gradients(grad, place):
    compose = lambda f: td.jit(grad(f)) if place == "inside" else grad(td.jit(f))
    fast = compose(masked_mean)
    assert [fast(LOSS, label).tolist() for label in LABELS * 2] == [[0.5, 0, 0.5], [0, 0.5, 0.5]] * 2
    for leave in (float, np.asarray):
        through_python = compose(lambda x, leave=leave: x * leave(x))
        for _ in range(2):
            with pytest.raises(jax.errors.JAXTypeError):
                through_python(3.0)


def test_a_gradient_through_python_raises_also_once_the_plan_is_made():
    fast = td.jit(lambda x: x * float(x))
    assert fast(jnp.float32(3)) == 9
    with pytest.raises(jax.errors.ConcretizationTypeError):
        jax.grad(fast)(jnp.float32(3))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x / float(x.sum()),
        lambda x: x * x.argmax().item() + x.max().item(),
        lambda x: x + sum((x * 2).tolist()),
        lambda x: jnp.sin(np.sort(np.asarray(x * 2))),
        lambda x: x + scipy.special.j0(x * 2),
        lambda x: jnp.unique(jnp.round(x), return_counts=True),
        lambda x: x.at[x > 0].set(0)[x < 1],
        lambda x: jnp.arange(0, jnp.abs(x).sum()),
        lambda x: x * len(f"{x[0]:.3f} {x} {[x]}"),
        lambda x: pickle.loads(pickle.dumps(x + 1)) * 2,
        lambda x: (x + 1).block_until_ready() * complex(jax.device_get(x[0])),
    ],
)
def test_values_that_leave(f):
    fast = td.jit(counting := counted(f))
    for seed in range(3):
        assert_same(fast(normal(5, seed=seed)), f(normal(5, seed=seed)))
    assert counting.runs == 3 and level(fast) == 3 and "eagerly" not in fast.explain()


def test_printing_and_logging_show_values(capsys, caplog):
    def f(x):
        print(x + 1)
        logging.warning("loss %s", x * 2)

    fast = td.jit(f)
    for x in (1, 2):
        fast(jnp.asarray(x))
    assert capsys.readouterr().out == "2\n3\n" and caplog.messages == ["loss 2", "loss 4"]


def test_values_that_come_back_are_inputs_of_a_segment():
    def f(x):
        y = jnp.tanh(x) + 0.375
        return jnp.cos(y * float(y.sum())) + np.sort(np.asarray(y))

    fast, inputs = td.jit(f), [normal(4, seed=seed) for seed in range(6)]
    expected = [*map(f, inputs)]
    with compilations() as compiled:
        assert_same([*map(fast, inputs)], expected)
    assert compiled.count("jit(f)") == 2


def test_a_number_in_a_composite_may_change():
    def f(x):
        scale = float(jnp.abs(x).max())
        return jax.nn.softmax(x @ x.T * scale) @ x

    fast = td.jit(f)
    assert_same(fast(normal(4, 4)), f(normal(4, 4)))
    assert "nn::attention" in fast.explain()
    for seed in (1, 2, 0):
        assert_same(fast(normal(4, 4, seed=seed)), f(normal(4, 4, seed=seed)))


def test_outside_state_is_read_on_every_call_and_leaked_values_work():
    history = []

    def f(x):
        history.append(x * (len(history) + 1))
        return float(history[-1])

    fast = td.jit(f)
    assert [fast(jnp.float32(2)) for _ in range(3)] == [2, 4, 6]
    assert jnp.stack(history).tolist() == np.array(history).tolist() == [2, 4, 6]
    assert td.jit(lambda x: x + history[0])(history[1]) == 6 and history[0].sharding is not None


@pytest.mark.parametrize("options", [{}, {"donate_argnums": 0}, {"graph": False}])
def test_state_is_updated_once_on_every_way_of_running(options):
    def f(model, x):
        y = model(x)
        return model(x / float(jnp.abs(y).max())), nnx.Param(y)

    model, expected, fast = Net(), Net(), td.jit(f, **options)
    for seed in range(30):  # past the calls on which eager is tried
        x = normal(8, 3, seed=seed)
        assert_same(got := fast(model, x), f(expected, x), 1e-4)
        assert_same_state(model, expected, 1e-4)
        assert not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((got, model)))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_after_an_error_state_is_as_eager_code_leaves_it(error):
    def f(model, x):
        size = float(x.sum())
        model.last = nnx.data(model(x))
        if size > 100:
            raise error

    model, expected, x, fast = Net(), Net(), normal(8, 3), td.jit(f)
    for run, net in ((fast, model), (f, expected)):
        run(net, x)
        run(net, x)
        with pytest.raises(error):
            run(net, x + 100)
    assert_same(jax.tree.leaves(model), jax.tree.leaves(expected), 1e-4)
    assert not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(model))


def test_only_the_branch_where_a_value_leaves_runs_python(capsys):
    def f(x):
        if (y := x * 2) > 10:
            print(f"large: {y:.1f}")
        return y

    fast = td.jit(counting := counted(f))
    assert [fast(jnp.float32(x)) for x in (1, 6, 2, 7, 3)] == [2, 12, 4, 14, 6]
    assert counting.runs == 3 and capsys.readouterr().out == "large: 12.0\nlarge: 14.0\n"
    assert "on one branch" in fast.explain()


def in_place(x, n):
    x = x.copy()
    x[0] = n
    return x


numpy_sine = jax.custom_jvp(lambda x: jnp.asarray(np.sin(x)))
numpy_sine.defjvp(lambda primals, tangents: (numpy_sine(*primals), jnp.cos(*primals) * tangents[0]))


@pytest.mark.parametrize(
    "f",
    [
        lambda x, n: jax.jit(lambda x, n: x[:n], static_argnums=1)(x, n),
        lambda x, n: jax.lax.scan(lambda c, x: (c + x if n > 1 else c, None), 0.0, x)[0],
        lambda x, n: jax.grad(lambda x: jax.lax.fori_loop(0, n, lambda _, y: y * x, x).sum())(x),
        lambda x, n: numpy_sine(jnp.asarray(x) * n),
        lambda x, n: jnp.asarray(x) * len((jnp.asarray(x) + n).sharding.device_set),
    ],
)
def test_what_cannot_be_recorded_runs_eagerly(f):
    x, fast = np.arange(3, dtype=np.float32), td.jit(f)
    for n in (1, 2, 1):
        assert_same(fast(x, n), f(x, n))
    assert "runs eagerly on every call, because recording it raised" in fast.explain()
    assert "test_lazy.py" in fast.explain()


@pytest.mark.parametrize("f", [in_place, lambda x, n: x * {1: 10, 2: 20}[n]])
def test_what_needs_the_number_or_the_numpy_array_itself_gets_it_in_one_run(f):
    x, fast = np.arange(3, dtype=np.float32), td.jit(counting := counted(f))
    for n in (1, 2, 1):
        assert_same(fast(x, n), f(x, n))
    assert counting.runs == 3 and "test_lazy.py" in fast.explain()


def test_an_operator_with_no_shape_rule_runs_by_itself():
    positive = Primitive("positive_entries")
    positive.def_impl(lambda x: x[x > 0])
    fast = td.jit(lambda x: positive.bind(x - 2) * 2)
    assert [fast(LOSS + shift).tolist() for shift in (0, 2)] == [[96, 2], [2, 100, 6]]
    assert "positive_entries has no shape rule" in fast.explain()


def test_the_functions_own_error_is_no_fallback():
    fast = td.jit(f := counted(lambda x: x @ jnp.ones(7)))
    with pytest.raises(TypeError, match="dot_general"):
        fast(LOSS)
    assert f.runs == 1 and not fast.debug_state().plans


def test_a_mode_sees_every_operator_on_every_call():
    fast = td.jit(lambda x: jnp.sin(x) * float(jnp.cos(x)))
    for _ in range(2):
        with Recording() as mode:
            fast(jnp.float32(1))
        assert (mode.count("sin"), mode.count("cos"), mode.count("mul")) == (1, 1, 1)


@pytest.mark.parametrize(("size", "is_eager"), [(8, True), (2**16, False)])
def test_small_operators_come_to_run_eagerly(size, is_eager):
    fast = td.jit(lambda x: (float((y := x + 1)[0]), isinstance(y, jax.core.Tracer)))
    results = [fast(jnp.full(size, float(x))) for x in range(20)]
    assert [value for value, _ in results] == [*range(1, 21)]
    assert [is_traced for _, is_traced in results[-5:]] == [not is_eager] * 5
    assert ("runs eagerly" in fast.explain()) == is_eager


def test_sizes_that_keep_changing_stay_in_segments():
    fast = td.jit(
        lambda x, n: (float((x[:n] * 2).sum()), isinstance(x + 1, jax.core.Tracer)), bailout_depth=0
    )
    assert all(fast(jnp.ones(40), n)[1] for n in range(1, 20))


def test_the_segment_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(segments, "MAX_SEGMENTS", 3)
    fast = td.jit(lambda x, n: x[: int(float(n))].sum())
    for n in range(1, 7):
        assert fast(jnp.ones(8), n) == n
    assert fast.debug_state().cached_segments == 3


def test_an_array_is_freed_once_python_drops_it():
    def f(x):
        first = x + 1
        float(first.sum())
        buffer = weakref.ref(first.full_array())
        second = first * 2
        del first
        float(second.sum())
        return buffer() is None

    fast = td.jit(f)
    gc.disable()
    try:
        assert fast(LOSS) and fast(LOSS)
    finally:
        gc.enable()


@pytest.mark.parametrize("calls", [500, pytest.param(10_000, marks=pytest.mark.sweep)])
def test_changing_masks_leave_memory_flat(monkeypatch, calls):
    monkeypatch.setattr(uncached, "_WARM_UP", 10**9)  # stay with segments
    fast, random, loss = td.jit(masked_mean), np.random.default_rng(0), normal(4)

    def run(count):
        for _ in range(count):
            fast(loss, jnp.asarray(random.integers(-2, 2, 4)))
        gc.collect()
        return tracemalloc.get_traced_memory()[0], len(jax.live_arrays())

    run(200)
    tracemalloc.start()
    try:
        before, after = run(500), run(calls)  # the first 500 fill the free lists of Python and NumPy
    finally:
        tracemalloc.stop()
    assert after[0] - before[0] < 50_000 and after[1] <= before[1]


def test_threads_that_share_a_model_while_some_record():
    model = Net()
    model.eval()
    f = lambda x: (y := model(x))[y > 0].sum()
    inputs = [normal(2 + number % 3, 3) for number in range(48)]
    expected = [*map(f, inputs)]
    with ThreadPoolExecutor(8) as pool:
        assert_same(list(pool.map(td.jit(f), inputs)), expected)


def test_plain_objects_in_the_result_hold_arrays():
    fast = td.jit(lambda x: types.SimpleNamespace(inner=[types.SimpleNamespace(y=x * float(x))]))
    for x in (2, 3):
        y = fast(jnp.float32(x)).inner[0].y
        assert y == x * x and not isinstance(y, jax.core.Tracer)


def test_jax_naming_a_function_that_holds_an_array_is_no_read():
    @dataclasses.dataclass(eq=False)
    class Scale:
        by: jax.Array

        def __call__(self, carry, x):
            return carry + self.by * x, None

    f = lambda x: (
        jax.lax.scan(jax.tree_util.Partial(Scale(x[0])), 0.0, x)[0]
        + jax.grad(lambda y: jax.checkpoint(Scale(x[1]))(y, y)[0])(1.0)
    )
    assert_same(td.jit(f, strict=True)(LOSS), f(LOSS))
    solve = lambda a: jax.lax.custom_linear_solve(functools.partial(jnp.multiply, a), a, lambda _, b: b / a)
    assert_same(td.jit(solve, strict=True)(LOSS), solve(LOSS))
