import dataclasses
import enum
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
from helpers import Net, Recording, assert_same, counted, normal
from jax.experimental import checkify
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import tracedispatch as td
from tracedispatch.jit import executor

X = jnp.asarray(programs.X)


@pytest.mark.parametrize("program", programs.ALL)
def test_every_construct_compiles_to_one_group(program):
    fast = td.jit(programs.with_tanh(program))
    got, expected = fast(X), program(jnp.tanh, X)
    assert_same(got, expected)
    assert got.sharding.is_equivalent_to(expected.sharding, 1)
    assert fast.explain().count("group:") == 1 and "compiled by XLA" in fast.explain()


def layers(x):
    return jax.nn.softmax(jax.nn.gelu(td.ops.nn.layer_norm(x)))


@pytest.mark.parametrize(
    "transform",
    [
        *(jax.jit, td.jit, jax.jacfwd, jax.jacrev, jax.hessian, jax.checkpoint),
        lambda f: lambda x: jax.vmap(f)(jnp.stack([x, -x])),
        lambda f: lambda x: jax.lax.map(f, jnp.stack([x, -x])),
        lambda f: lambda x: checkify.checkify(f)(x)[1],
        lambda f: lambda x: td.grad(lambda x: f(x)[0])(x),
    ],
)
def test_transformations_work_on_a_compiled_function(transform):
    assert_same(transform(td.jit(layers))(X), transform(layers)(X))


def test_one_plan_for_each_spec():
    fn = counted(lambda x, how="a": x * 2)
    fast = td.jit(fn)
    calls = [(X,), (X[:2],), (X.astype(jnp.bfloat16),), (2.0,), (jnp.float32(2),), (X, "b"), (X, None)]
    for args in calls * 2:
        assert_same(fast(*args), jnp.multiply(args[0], 2))
    assert fn.runs == len(calls)
    fast(X + 1), fast(programs.X), fast(5.0)
    assert fn.runs == len(calls)
    with jax.default_matmul_precision("high"):
        fast(X)
    assert fn.runs == len(calls) + 1
    fast.clear_cache()
    fast(X)
    assert fn.runs == len(calls) + 2


def test_static_values_that_compare_equal_get_their_own_plans():
    @dataclasses.dataclass(frozen=True)
    class Holder:
        value: object

    fast = td.jit(lambda s: repr(s), static_argnums=0)
    for value in [1, True, 1.0, 0.0, -0.0, (1,), (True,), Holder(1), Holder(1.0), Holder(0.0), Holder(-0.0)]:
        assert fast(value) == repr(value)


def test_leaves_that_are_not_arrays_or_numbers_are_static():
    Level = enum.IntEnum("Level", "LOW HIGH")

    def f(x, options, *, flag):
        y = options["act"](x) * options["gain"]
        return {
            "y": y if flag and options["level"] is Level.HIGH else -y,
            "name": options["name"],
            "none": None,
        }

    options = {"act": jnp.sin, "gain": 2, "name": "first", "level": Level.HIGH}
    for flag in (True, False):
        got = td.jit(f)(X, options, flag=flag)
        assert got.pop("name") == "first"
        assert_same(got, {"y": f(X, options, flag=flag)["y"], "none": None})


def test_equinox_modules():
    key = jax.random.key(0)
    model = eqx.nn.Sequential([eqx.nn.MLP(3, 8, 4, 2, key=key), eqx.nn.Dropout(0.5)])
    fast = td.jit(lambda model, x: model(x, key=key))
    for variant in (model, eqx.nn.inference_mode(model)):
        assert_same(fast(variant, X), variant(X, key=key))


def test_linen_variables():
    model, x = nn.Sequential([nn.Dense(4), nn.BatchNorm(use_running_average=False), nn.gelu]), normal(8, 3)
    variables = td.jit(model.init)(jax.random.key(0), x)
    assert_same(variables, model.init(jax.random.key(0), x))
    fast = td.jit(model.apply, static_argnames="mutable")
    assert_same(
        fast(variables, x, mutable=("batch_stats",)), model.apply(variables, x, mutable=("batch_stats",))
    )


def test_a_mutable_array_argument_is_updated():
    ref = jax.new_ref(X)

    @td.jit
    def double(ref):
        ref[...] *= 2

    double(ref), double(ref)
    assert_same(ref[...], X * 4)


def test_a_closed_over_tracer_is_not_kept_in_a_plan():
    box = []
    fast = td.jit(lambda x: x * box[-1])

    def f(scale):
        box.append(scale)
        return fast(X).sum()

    for _ in range(2):
        assert_same(jax.grad(f)(jnp.float32(2)), X.sum())


def test_as_a_decorator_with_options_and_on_methods():
    class Scaler:
        @td.jit(static_argnames="count")
        def repeat(self, x, count):
            """Doubles."""
            for _ in range(count):
                x = x * 2
            return x

    assert_same(Scaler().repeat(X, 2), X * 4)
    assert_same(Scaler().repeat(X, count=3), X * 8)
    assert Scaler.repeat.__doc__ == "Doubles."


def test_donation():
    fast = td.jit(lambda x, y: (x + 1, y + 1), donate_argnames="y")
    x, y = X + 0, X + 0
    assert_same(fast(x, y), (X + 1, X + 1))
    assert y.is_deleted() and not x.is_deleted()


def test_shardings():
    split, whole = (NamedSharding(programs.mesh(), spec) for spec in (P("i"), P()))
    fast = td.jit(
        lambda x, how: {"a": x, "b": x * 2}, in_shardings=split, out_shardings={"a": split, "b": whole}
    )
    for run in (fast, Recording()(fast)):
        out = run(programs.X, "static")
        assert (out["a"].sharding, out["b"].sharding) == (split, whole)


def test_explicit_shardings_are_kept():
    with jax.set_mesh(jax.make_mesh((2,), ("i",), axis_types=(jax.sharding.AxisType.Explicit,))):
        x = jax.device_put(normal(4, 3), P("i"))
        fn = lambda x: jax.nn.softmax(jax.nn.gelu(x))
        assert jax.typeof(td.jit(fn)(x)) == jax.typeof(fn(x))
        assert_same(
            td.jit(td.grad(lambda x: (fn(x) ** 2).sum()))(x), jax.grad(lambda x: (fn(x) ** 2).sum())(x)
        )


def test_lower_gives_jaxs_own_lowered():
    lowered = td.jit(jnp.tanh).lower(jax.ShapeDtypeStruct((3,), jnp.float32))
    assert isinstance(lowered, jax.stages.Lowered) and "tanh" in lowered.as_text()


def test_a_mode_sees_the_graph_as_recorded_without_running_python_again():
    fn = counted(lambda x: jnp.sin(x) + jnp.sin(x))
    fast = td.jit(fn)
    fast(X)
    with Recording() as mode:
        fast(X)
    assert (mode.count("sin"), fn.runs) == (2, 1)


def test_disable_jit_runs_the_function_itself():
    with jax.disable_jit():
        assert td.jit(lambda x: float(x))(jnp.float32(2)) == 2


def test_eight_threads_on_a_cold_function_make_one_plan():
    model, x = Net(), normal(8, 3)
    model.eval()
    expected, fn = model(x), counted(lambda model, x: model(x))
    fast = td.jit(fn)
    with ThreadPoolExecutor(8) as pool:
        for out in pool.map(lambda _: fast(model, x), range(32)):
            assert_same(out, expected)
    assert fn.runs == 1


def test_neither_a_dropped_model_nor_a_dropped_function_is_kept_alive():
    fast, model = td.jit(lambda model, x: model(x)), Net()
    fast(model, normal(8, 3))
    weights = weakref.ref(model.linear.kernel[...])
    del model
    gc.collect()
    assert weights() is None
    plan = weakref.ref(fast._executor.plans[0])
    del fast
    gc.collect()
    assert plan() is None


def test_an_error_in_the_users_code_is_raised_as_it_is():
    def f(x):
        raise NotImplementedError("mine")

    fn = counted(f)
    with pytest.raises(NotImplementedError, match="mine"):
        td.jit(fn)(X)
    assert fn.runs == 1


def step(x, batch, options=None):
    return x


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: td.jit(step)(X, {"text": np.array(["a"])}),
            TypeError,
            r"batch\['text'\] of step has the dtype <U1",
        ),
        (lambda: td.jit(step)(X, batch=np.array([None])), TypeError, "batch of step has the dtype object"),
        (lambda: td.jit(step)(X, 2**70), TypeError, "batch of step is 1180591620717411303424"),
        (lambda: td.trace(step, X, np.array(["a"])), TypeError, "batch of step has the dtype"),
        (lambda: td.trace(step, X, X, [1, {2}]), TypeError, r"options\[1\] of step is static.*hashable.*set"),
        (lambda: td.jit(step, static_argnums=2)(X, X, [1]), TypeError, "options of step is static.*list"),
        (lambda: td.jit(step, static_argnums=1)(X, X), TypeError, "batch of step is static"),
        (lambda: td.jit(step, static_argnums=3), ValueError, "static_argnums has 3, but step takes 3"),
        (lambda: td.jit(step, static_argnames="option"), ValueError, "'option', which step does not take"),
        (lambda: td.jit(step, static_argnums="x"), TypeError, "static_argnums must be"),
        (lambda: td.jit(step, static_argnums=0, donate_argnames="x"), ValueError, "'x' cannot be both"),
        (lambda: td.jit(step, statc_argnums=0), TypeError, "no option 'statc_argnums'"),
        (lambda: td.jit(X), TypeError, "td.jit takes a function"),
        (lambda: td.jit(step)(X), TypeError, "missing 1 required positional argument: 'batch'"),
    ],
)
def test_a_wrong_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_run_of_like_calls_misses_no_change(lib):
    fast = td.jit(f := counted(lambda x, y=None: jnp.sin(x) if y is None else (x, y["a"] * 2)))
    x, elsewhere = normal(3), jax.device_put(normal(3), jax.devices()[-1])
    changes = [
        lambda f: f(normal(4)),
        lambda f: f(x.astype(jnp.bfloat16)),
        lambda f: f(np.ones(3, np.float32)),
        lambda f: f(x, {"a": x}),
        lambda f: f(x, y={"a": x}),
        lambda f: jax.grad(lambda x: f(x).sum())(x),
        lambda f: HardSine()(f)(x),
    ]
    for change in changes:
        for _ in range(3):
            assert_same(fast(x), jnp.sin(x))
        assert_same([change(fast) for _ in range(3)], [change(f)] * 3)
    assert [fast(each).devices() for each in (x, x, x, elsewhere)][-1] == elsewhere.devices()
    runs = (fast(x), fast(x), f.runs)[-1]
    with jax.disable_jit():
        fast(x)
    fast.clear_cache()
    fast(x), fast(x), fast(x)
    assert f.runs == runs + 2 and fast.debug_state().plans[0].calls == 3
    lib.impl(td.ops.lax.sin, td.Key.CPU)(lambda x, **params: x)
    assert_same(fast(x), x if jax.default_backend() == "cpu" else jnp.sin(x))


class HardSine(td.Mode):
    def dispatch(self, op, args, params):
        return args[0] if op is td.ops.lax.sin else op(*args, **params)


def test_a_plan_in_steady_use_outlasts_those_that_come_and_go(monkeypatch):
    monkeypatch.setattr(executor, "MAX_PLANS", 3)
    seen = []
    fast = td.jit(lambda x, label: seen.append(label) or x, static_argnums=1, side_effects="once")
    for label in "a b a c a d a e a b".split():
        fast(1.0, label)
    assert "".join(seen) == "abcdeb"


def test_a_librarys_primitive_with_an_open_jaxpr():
    import optimistix

    solve = lambda y: optimistix.root_find(lambda y, _: y**2 - 2, optimistix.Newton(1e-5, 1e-5), y).value
    assert_same(td.jit(solve)(jnp.ones(2)), jnp.full(2, 2**0.5, jnp.float32))
