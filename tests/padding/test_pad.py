"""`td.jit(pad=...)`: what is padded, how often it compiles, and what it declines."""

import cProfile
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import Net, Recording, assert_same, assert_same_state, compilations, counted, normal
from jax import lax

import tracedispatch as td

centred = lambda x: x - x.mean(0)


def compiled_for(fast, f, *calls):
    """How many programs the calls compile. Each result is checked."""
    with compilations() as names:
        results = [fast(*args) for args in calls]
    for args, result in zip(calls, results):
        assert_same(result, f(*args))
    return len(names)


def test_sizes_are_padded_once_they_are_seen_to_vary():
    f = lambda w, x: jnp.tanh(centred(x) @ w * 1.01)
    fast, w = td.jit(counting := counted(f), pad=True), normal(5, 3)
    assert compiled_for(fast, f, *((w, normal(n, 5)) for n in range(10, 22))) == 3
    assert counting.runs == 2
    assert "padded as x: f32[n0,5], for n0 from 17 to 32" in fast.explain()


def test_axes_that_keep_a_distance_or_a_ratio_share_a_symbol():
    f = lambda ids, labels, sound: (ids[:-1] * labels).mean() + sound.reshape(-1, 3).max(1) * labels
    fast = td.jit(f, pad=True)
    assert compiled_for(fast, f, *((normal(n + 1), normal(n), normal(3 * n)) for n in range(4, 12))) == 2


def test_axes_that_moved_together_by_chance_part():
    f = lambda x: centred(x).max(1)
    fast = td.jit(f, pad=True)
    assert (
        compiled_for(fast, f, *((normal(*shape),) for shape in [(2, 5), (3, 6), (3, 9), (7, 2), (4, 4)])) == 3
    )


def test_a_size_that_must_be_a_multiple():
    f = lambda x: x.reshape(-1, 4).mean(0)
    assert compiled_for(td.jit(f, pad=True), f, *((normal(n),) for n in (8, 12, 20, 4, 40))) == 2


@pytest.mark.parametrize(
    ("options", "ranges"),
    [
        ({"pad": "n, ..."}, ["1 to 16", "17 to 32"]),
        ({"pad": ("n, _",)}, ["1 to 16", "17 to 32"]),
        ({"pad": [10, 4], "dynamic": "n, ..."}, ["1 to 4", "5 to 10", "21 to 30"]),
        ({"pad": {"x": "n, _", "n": np.array([30])}}, ["1 to 30"]),
        ({"pad": range(8, 33, 8)}, ["9 to 16", "17 to 24"]),
    ],
)
def test_axes_and_buckets_may_be_given(options, ranges):
    fast = td.jit(centred, **options)
    compiled_for(fast, centred, *((normal(n, 2),) for n in (3, 9, 21)))
    assert [line.split(" from ")[1] for line in fast.explain().splitlines() if "padded as" in line] == ranges


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"pad": 16}, TypeError, "pad must be True"),
        ({"pad": [8, 1.5]}, TypeError, "Buckets are a list"),
        ({"pad": [0, 8]}, ValueError, "positive sizes"),
        ({"pad": []}, ValueError, "one or more"),
        ({"pad": {"x": "n", "m": [8]}}, ValueError, "buckets for 'm'"),
        ({"pad": "n", "dynamic": "n"}, ValueError, "Both pad and dynamic"),
        ({"pad": {"z": "n"}}, ValueError, "pad has a shape for the argument 'z'"),
        ({"pad": "a, b"}, ValueError, "pad has the shape 'a, b' for x"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        td.jit(centred, **options)(normal(3))


def test_a_training_step_with_state_dropout_and_donation():
    def step(model, optimizer, x):
        loss, grads = td.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
        optimizer.update(model, grads)
        return loss

    new = lambda: (model := Net(), nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param))
    ours, theirs, fast = new(), new(), td.jit(step, pad="n, ...", donate_argnums=(0, 1))
    for rows in (5, 9, 3, 16):
        assert_same(fast(*ours, x := normal(rows, 3, seed=rows)), step(*theirs, x))
    assert_same_state(ours[0], theirs[0])
    assert len(fast.debug_state().plans) == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda n: np.arange(float(n)),
        lambda n: jnp.full(n, 2.0),
        lambda n: jnp.arange(n, dtype="bfloat16"),
        lambda n: jnp.arange(n) > 1,
        lambda n: jax.random.split(jax.random.key(0), n),
        lambda n: jax.device_put(jnp.arange(n), jax.devices()[-1]),
    ],
)
def test_results_keep_their_types_and_devices(make):
    fast = td.jit(f := lambda x: jnp.concatenate([x[1:], x]), pad="n")
    assert compiled_for(fast, jax.jit(f), *((make(n),) for n in (3, 4, 7))) <= 1
    got, expected = fast(make(5)), jax.jit(f)(make(5))
    assert (got.sharding, got.committed) == (expected.sharding, expected.committed)


def test_results_can_be_fed_back_and_donated():
    grow = td.jit(f := lambda x: jnp.append(x, x.mean()), pad="n", donate_argnums=0)
    x, expected = normal(14), normal(14)
    for _ in range(4):
        x, expected = grow(x), f(expected)
    assert_same(jax.jit(jnp.negative, donate_argnums=0)(x), -expected)


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (lambda x: abs(jnp.fft.fft(x)), r"lax::fft \(.*test_pad.py:\d+\) has no padding rule for this call"),
        (lambda x: jax.pure_callback(np.flip, x, x), r"lax::pure_callback \(.*\) has no padding rule"),
        (lambda x: x + jax.random.normal(jax.random.key(0, impl="rbg"), x.shape), "lax::random_bits"),
        (
            jax.jit(lambda x: lax.conv_general_dilated(x[None, None], x[None, None], (1,), [(x.size, 0)])),
            "convolution",
        ),
        (lambda x: lax.associative_scan(jnp.add, x), "symbolic sizes raised"),
        (lambda x: x / np.sqrt(x.shape[0]), r"symbolic sizes raised .*test_pad.py"),
        (lambda x: x if x.sum() > 0 else -x, "TracerBoolConversionError"),
        (lambda x: x / x.shape[0] ** 8, "too large for 32 bits"),
    ],
)
def test_what_has_no_rule_is_compiled_for_its_size(f, reason):
    fast = td.jit(f, pad="n", strict=True)
    compiled_for(fast, f, (normal(3),), (normal(4),))
    assert re.search(f"not padded, because .*{reason}", fast.explain())


def test_draws_that_depend_on_the_shape_are_not_padded():
    with jax.threefry_partitionable(False):
        fast = td.jit(f := lambda x: x + jax.random.normal(jax.random.key(0), x.shape), pad="n")
        compiled_for(fast, f, (normal(3),))
    assert "not padded" in fast.explain()


def test_an_empty_array_and_a_size_that_is_tested_get_their_own_programs():
    f = lambda x: x if x.shape[0] == 2 else x.sum() + x
    fast = td.jit(f, pad="n")
    compiled_for(fast, f, *((normal(n),) for n in (3, 0, 2, 1)))
    assert [plan.calls for plan in fast.debug_state().plans] == [2, 1, 1]


def test_errors_are_those_of_the_unpadded_function():
    fast = td.jit(lambda x: x[1:].max() + (x + jnp.ones(6)[: len(x)]).sum(), pad="n")
    fast(normal(4))
    with pytest.raises(ValueError, match="zero-size"):
        fast(normal(1))
    with pytest.raises(TypeError, match="incompatible shapes"):
        fast(normal(7))


def test_modes_and_transformations_see_no_padding():
    fast, x = td.jit(f := lambda x: jnp.sqrt(x**2).mean(), pad="n"), normal(5)
    fast(x)
    with Recording() as mode:
        assert_same(fast(x), jax.jit(f)(x))
    assert not mode.count("select_n")
    for transform in (jax.grad, jax.jit, jax.jacfwd):
        assert_same(transform(fast)(x), transform(f)(x))
    assert_same(jax.vmap(fast)(normal(2, 5)), jax.vmap(f)(normal(2, 5)))
    assert_same(fast.lower(x).compile()(x), f(x))
    with jax.debug_nans(True):
        assert_same(td.jit(lambda x: x / x, pad="n")(x), x / x)


def test_autocast_applies_to_a_padded_program():
    f = lambda x: x.T @ x
    fast, exact = td.jit(f, pad="n, _"), td.jit(f)
    with td.autocast("bfloat16"):
        results = [(fast(x), exact(x)) for x in (normal(5, 3), normal(7, 3))]
    for got, expected in results:
        assert_same(got, expected)
    assert not np.allclose(got, f(normal(7, 3)), rtol=1e-4) and "padded as" in fast.explain()


def test_a_selection_is_compiled_once_at_a_fixed_size_too():
    f = lambda x, y: (x[y > 0].mean(), jnp.unique(jnp.round(x)), jnp.nonzero(y > 1)[0])
    fast = td.jit(f, pad=True, strict=True)
    assert compiled_for(fast, f, *((normal(30, seed=n), normal(30, seed=n + 9)) for n in range(5))) == 1
    assert sys.getprofile() is None


def test_a_guard_on_a_selection_is_checked_after_the_run():
    def f(x):
        positive = x[x > 0]
        return x + (positive.max() if len(positive) else -7)

    fast = td.jit(f, pad=True, donate_argnums=0)
    for shift in (0, -9, 1):
        assert_same(fast(normal(6) + shift), f(normal(6) + shift))
    assert "not padded, because it takes selected0 - 1 to be at least 1" in fast.explain()
    with pytest.raises(ValueError, match="zero-size"):
        td.jit(lambda x: x[x > 9].max(), pad=True)(normal(6))
    with pytest.raises(IndexError, match="boolean index did not match"):
        td.jit(lambda x: x[x[1:] > 0], pad=True)(normal(6))


def test_a_function_that_selects_keeps_its_side_effects():
    seen = []
    fast = td.jit(lambda x: seen.append(1) or x[x > 0].sum(), pad=True)
    for seed in range(3):
        assert_same(fast(x := normal(6, seed=seed)), x[x > 0].sum())
    assert len(seen) == 3


def test_a_selection_in_a_body_is_refused_as_in_jax():
    with pytest.raises(jax.errors.NonConcreteBooleanIndexError):
        td.jit(lambda x: x[x > 0].sum() + jax.vmap(lambda row: row[row > 0].sum())(x), pad=True)(normal(3, 3))


def test_settings_are_never_stale():
    settings = {"scale": 2.0}
    fast = td.jit(f := lambda x: centred(x) * settings["scale"], pad="n")
    for size, settings["scale"] in ((3, 2.0), (4, 3.0), (3, 3.0), (4, 2.0)):
        assert_same(fast(x := normal(size)), f(x))


def test_calls_from_several_threads():
    fast, arrays = td.jit(f := lambda x: x.sum() / len(x) + x, pad=True), [normal(n) for n in range(1, 25)]
    with ThreadPoolExecutor(4) as pool:
        for x, got in zip(arrays, pool.map(fast, arrays)):
            assert_same(got, f(x))
    assert "len" not in globals()


@pytest.mark.parametrize("options", [{}, {"pad": True}, {"dynamic": True}])
def test_a_compiled_function_inside(options):
    inner = td.jit(g := lambda x: jax.nn.softmax(x @ x.T) @ centred(x), **options)
    fast = td.jit(lambda x: inner(x) + inner(x[::-1]), pad="n, _")
    compiled_for(fast, lambda x: g(x) + g(x[::-1]), (normal(3, 2),), (normal(9, 2),))
    assert "not padded" not in fast.explain()


@pytest.mark.parametrize("options", [{"pad": True}, {"pad": "n"}, {"dynamic": True}], ids=str)
@pytest.mark.parametrize(
    ("f", "is_symbolic"),
    [
        (lambda x: (jnp.arange(len(x)) < 0.6 * len(x)).sum(), True),
        (lambda x: x * (1 / 2 ** len(x)), True),
        (lambda x: x * (6 * 124_000_000 * len(x) / 1e12), True),
        (lambda x: x * ((len(x) + 1e8 + 0.5) - 1e8), True),
        (lambda x: x * divmod(x.size, 2.5)[1] * round(x.size / 3) * (x.size**-1), True),
        (lambda x: x * (2 if isinstance(len(x) / 2, float) else 3), True),
        (lambda x: x * (2 if len(x) * 0.1 > 2.5 else 3) * (1 + (len(x) < 9.5)), True),
        (lambda x: x * jnp.asarray(len(x) / 7).astype("bfloat16") * (np.float64(0.1) * x.size), False),
        (lambda x: x * (2 if type(len(x)) is int else 3), False),
        (lambda x: x[: int(0.6 * len(x))], False),
        (lambda x: x * float(f"{len(x) / 2}"), False),
    ],
)
def test_arithmetic_on_a_size_is_pythons(f, is_symbolic, options):
    fast = td.jit(f, **options)
    for size in (9, 25, 40, 26):
        assert_same(fast(x := jnp.ones(size)), f(x))
    assert not is_symbolic or "because" not in fast.explain()


@pytest.mark.parametrize("options", [{"pad": "n"}, {"dynamic": True}], ids=str)
def test_arithmetic_on_a_size_raises_as_in_python(options):
    fast = td.jit(lambda x: x * (1 / (len(x) - 4)), **options)
    assert fast(jnp.ones(5))[0] == 1
    with pytest.raises(ZeroDivisionError):
        fast(jnp.ones(4))


@pytest.mark.parametrize("options", [{"pad": "n"}, {"dynamic": True}], ids=str)
def test_a_recording_that_symbols_fail_repeats_no_effect(options, capsys):
    fast = td.jit(lambda x: print(end="a") or x * float(x[0]), **options)
    for size in (3, 4, 5):
        fast(jnp.ones(size))
    assert capsys.readouterr().out == "aaa"
    fast = td.jit(lambda x: print(end="a") or x * 2, **options)
    for size in (3, 4, 5, 6):
        fast(jnp.ones(size))
    assert (
        capsys.readouterr().out == "aa"
    )  # once to learn that jax.jit would accept it, and once for all sizes


def test_a_selection_is_padded_under_a_profiler():
    fast = td.jit(f := lambda x: x[x > 0].sum() / len(x), pad="n", strict=True)
    with cProfile.Profile():
        assert_same(fast(x := normal(6)), f(x))
