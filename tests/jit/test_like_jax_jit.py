"""The corners of `jax.jit`, `nnx.jit` and `nnx.grad`, and what their errors show."""

import collections
import dataclasses
import functools
import operator
import pickle
import traceback
from pathlib import Path

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import Net, Recording, assert_same, normal
from jax import lax
from jax.experimental import serialize_executable
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tracedispatch as td
from tracedispatch.jit import executor

X = normal(8, 3)
Pair = collections.namedtuple("Pair", "done x")


@pytest.fixture
def rows():
    return NamedSharding(Mesh(jax.devices("cpu"), ("rows",)), P("rows"))


@pytest.mark.parametrize(
    "options",
    [{"donate_argnums": 0, "donate_argnames": "b"}, {"donate_argnames": "b"}, {"donate_argnums": 0}],
)
@pytest.mark.parametrize("by_keyword", [False, True])
def test_the_same_arguments_are_donated(options, by_keyword):
    def deleted(jit):
        a, b, fn = X + 1, X + 2, jit(lambda a, b: (a + 1, b + 1), **options)
        fn(a=a, b=b) if by_keyword else fn(a, b)
        return a.is_deleted(), b.is_deleted()

    assert deleted(td.jit) == deleted(jax.jit)


def test_numpy_integers_are_positions_and_none_is_no_sharding():
    for position in (np.int64(1), np.array([1]), np.array(1)):
        assert td.jit(lambda x, n: x[:n], static_argnums=position)(X, 2).shape == (2, 3)
    assert td.grad(lambda x, y: x * y, np.int64(1))(2.0, 3.0) == 2
    assert_same(td.jit(lambda x: x + 1, in_shardings=None, out_shardings=None)(x=X), X + 1)


def choose(flag, x):
    return lax.cond(~flag, lambda: x, lambda: -x)


LIBRARY = {"__name__": "optax.steps"}
LIBRARY_SOURCE = """
def discount(done, x):
    return x * ~done

def steps(done, x):
    for _ in range(2):
        try:
            raise KeyError
        except KeyError:
            yield [x, x * ~done][1]

def switch(train, x, mask=None, bias=None):
    assert (mask is None) + (bias is None) == 2
    return x[~0] * ~(x > 0) if train is True else x
"""
exec(compile(LIBRARY_SOURCE, str(Path(optax.__file__).with_name("steps.py")), "exec"), LIBRARY)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Episode:
    done: bool


@pytest.mark.parametrize(
    ("fn", "given"),
    [
        (choose, lambda flag: flag),
        (lambda flag, x: choose(flag, x) * 2, lambda flag: flag),
        (lambda flags, x: jnp.where(~flags["a"][0], x, 0), lambda flag: {"a": [flag]}),
        (lambda pair, x: x * ~pair.done, lambda flag: Pair(flag, 1.0)),
        (lambda episode, x: x * ~(episode.done | False), Episode),
        (lambda flags, x: x * jnp.array([~each for each in flags]), lambda flag: [flag] * 3),
        (lambda flag, x: x * (flag + flag), lambda flag: flag),
        (lambda flags, x: x * ~(flags[0] != flags[1]), lambda flag: (flag, True)),
        (lambda flags, x: x * ~flags.get("a", False), lambda flag: {"a": flag}),
        (lambda flag, x: x * flag.astype(x.dtype), lambda flag: flag),
        (lambda flag, x: x * ~(lambda: flag)(), lambda flag: flag),
        (lambda flags, x: x * ~next(iter(flags)), lambda flag: (flag,)),
        (lambda flag, x: x * ~(flag if x.ndim else x), lambda flag: flag),
        (lambda flag, x: x * (next(iter([flag])) + [flag].pop()), lambda flag: flag),
        (lambda flag, x: x * operator.invert(flag), lambda flag: flag),
        (lambda flags, x: x * jax.tree.map(operator.inv, flags)["a"], lambda flag: {"a": flag}),
        (lambda flag, x: x * operator.add(flag, flag), lambda flag: flag),
        (lambda flags, x: x * functools.reduce(operator.add, flags), lambda flag: [flag] * 2),
        (lambda flag, x: print(end="") or choose(flag, x), lambda flag: flag),
        (lambda flag, x: LIBRARY["discount"](flag, x), lambda flag: flag),
        (lambda flag, x: sum(LIBRARY["steps"](flag, x)), lambda flag: flag),
        (lambda flag, x: td.jit(choose)(flag, x), lambda flag: flag),
        (lambda flag, x: td.grad(lambda x: choose(flag, x).sum())(x), lambda flag: flag),
    ],
)
@pytest.mark.parametrize("options", [{}, {"dynamic": True}])
def test_arithmetic_on_a_bool_is_an_arrays(fn, given, options):
    fast = td.jit(fn, **options)
    for flag in (True, False, True):
        assert_same(fast(given(flag), X), jax.jit(fn)(given(flag), X))


def test_a_bool_that_is_only_a_switch_stays_itself():
    def fn(x, train):
        mask = x > 0
        return jnp.where(~mask, x + x, 0).sum(keepdims=train) if train is True else x

    fast = td.jit(fn, strict=True)
    for train in (True, False):
        assert_same(fast(X, train), fn(X, train))
        switch = lambda train, x: LIBRARY["switch"](train, x * ~np.isnan(np.ones(3)))
        assert_same(td.jit(switch, strict=True)(train, X), switch(train, X))
    assert_same(td.jit(choose).lower(True, X).compile()(False, X), X)
    assert_same(td.jit(choose, static_argnums=0)(True, X), jax.jit(choose, static_argnums=0)(True, X))


def test_the_stages_have_the_structure_of_the_call():
    # XLA cannot serialise what it has loaded from its persistent cache, so the program is a new one.
    new = float(np.random.default_rng().uniform(1, 2))
    of_trees = lambda tree, n, *, scale: {"y": tree["x"] * n * new * scale, "z": (tree["x"], tree["x"])}
    args, kwargs = ({"x": X, "unused": X[0]}, 2), {"scale": 3.0}
    ours, jaxs = (jit(of_trees, static_argnums=1).trace(*args, **kwargs) for jit in (td.jit, jax.jit))
    assert ours.out_info == jaxs.out_info
    for step in ("lower", "compile"):
        ours, jaxs = getattr(ours, step)(), getattr(jaxs, step)()
        assert (ours.args_info, ours.out_tree, ours.in_avals) == (
            jaxs.args_info,
            jaxs.out_tree,
            jaxs.in_avals,
        )
    assert ours.input_shardings == jaxs.input_shardings
    stored = serialize_executable.serialize(ours)
    loaded = serialize_executable.deserialize_and_load(*stored, execution_devices=jax.devices()[:1])
    exported = jax.export.export(td.jit(of_trees, static_argnums=1))(*args, **kwargs)
    for run in (ours, loaded, exported.call):
        assert_same(run(args[0], **kwargs), of_trees(*args, **kwargs))


def test_eval_shape_has_the_shardings_of_the_results(rows):
    ours, jaxs = (jit(jnp.sin, out_shardings=rows).eval_shape(X) for jit in (td.jit, jax.jit))
    assert ours == jaxs and ours.sharding == rows


def test_a_function_keeps_its_name_and_attributes():
    def layer(x):
        """Doubles."""
        return 2 * x

    layer.width, layer.lower = 3, None
    for fn in (td.jit(layer), td.grad(layer), td.jit(td.value_and_grad(layer))):
        assert (fn.__name__, fn.__doc__, fn.width) == ("layer", "Doubles.", 3)
    assert "jit_layer" in td.jit(layer).lower(X).as_text()
    assert td.jit(functools.partial(layer)).__name__ == "layer"


def test_clearing_jaxs_caches_drops_the_plans():
    (fast := td.jit(jnp.sin))(X)
    jax.clear_caches()
    assert not fast.debug_state().plans
    assert_same(fast(X), jnp.sin(X))


def test_a_plan_in_steady_use_outlasts_the_others(monkeypatch):
    monkeypatch.setattr(executor, "MAX_PLANS", 4)
    fast = td.jit(lambda x: x + 1)
    for n in range(1, 10):
        fast(X), fast(X), fast(jnp.ones(n))
    assert fast.plan_for(X).calls == 18


def test_pickling():
    (fast := td.jit(lambda x, n: x[:n], static_argnums=1, keep_unused=True))(X, 1)
    assert_same(cloudpickle.loads(cloudpickle.dumps(fast))(X, 2), X[:2])
    assert_same(pickle.loads(pickle.dumps(td.jit(np.transpose)))(X), X.T)


def test_a_mesh_may_be_set_under_a_mode(rows):
    kind = type(jax._src.core.trace_ctx)
    for scope in (mode := Recording(), td.autocast()):
        with scope, jax.set_mesh(rows.mesh):
            assert jax.sharding.get_mesh() == rows.mesh
            assert jnp.sin(jax.device_put(X, P("rows"))).sharding.is_equivalent_to(rows, 2)
            with pytest.raises(ValueError, match="outside of"):
                jax.jit(lambda: jax.set_mesh(rows.mesh))()
    assert mode.count("sin") == 1 and type(jax._src.core.trace_ctx) is kind


def test_jaxs_own_checks_pass_with_the_rule_for_softmax():
    with jax.enable_checks(True), jax.softmax_custom_jvp(True):
        first = lambda x: jax.nn.softmax(x)[0, 0]
        assert_same(td.jit(td.value_and_grad(first))(X), jax.value_and_grad(first)(X))


@pytest.mark.parametrize("form", ["filters", "graph", "tree", "state"])
def test_shardings_for_a_model_in_each_form(rows, form):
    make, everywhere = lambda: nnx.Sequential(nnx.Linear(8, 3, rngs=nnx.Rngs(0))), rows.update(spec=P())
    filters = {nnx.PathContains("kernel"): rows, ...: everywhere}
    prefix = {
        "filters": lambda: nnx.StateSharding(filters),
        "graph": lambda: nnx.prefix(make(), filters, graph=True),
        "tree": lambda: nnx.prefix(make(), filters, graph=False),
        "state": lambda: jax.tree.map(lambda x: rows if x.ndim == 2 else everywhere, nnx.state(make())),
    }[form]()
    model, apply = make(), td.jit(lambda model, x: model(x), in_shardings=(prefix, everywhere))
    for _ in range(2):
        assert_same(apply(model, X.T), make()(X.T))
    assert len(apply.debug_state().plans) == 1
    for each in (model, td.jit(make, out_shardings=prefix)()):
        assert (each.layers[0].kernel.sharding, each.layers[0].bias.sharding) == (rows, everywhere)


def test_shardings_that_do_not_fit_a_model_are_refused(rows):
    with pytest.raises(ValueError, match="has nothing for bias"):
        td.jit(lambda model: 0, in_shardings=({"kernel": rows},))(nnx.Linear(8, 3, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match="Inconsistent aliasing"):
        td.jit(lambda a, b: 0, in_shardings=(rows, rows.update(spec=P())))(shared := nnx.Param(X), shared)


@pytest.mark.parametrize(("graph", "updates"), [(True, True), (True, False), (False, False)])
def test_flaxs_options_and_the_decorator_form(graph, updates):
    model, loss = nnx.Linear(3, 2, rngs=nnx.Rngs(0)), lambda model, x: (model(x) ** 2).sum()
    expected = nnx.grad(loss, graph=graph, graph_updates=updates)(model, X)
    assert_same(td.grad(graph=graph, graph_updates=updates)(loss)(model, X), expected)
    with nnx.set_graph_mode(graph), nnx.set_graph_updates(updates):
        both = td.value_and_grad(argnums=0)(loss)
    assert_same(both(model, X)[1], expected)
    assert_same(
        td.vjp(graph=graph)(loss)(model, X)[1](1.0),
        nnx.vjp(loss, model, X, graph=graph, graph_updates=False)[1](1.0),
    )


def shown(fn, *args):
    with pytest.raises(TypeError, match="dot_general") as caught:
        fn(*args)
    return [frame.filename for frame in traceback.extract_tb(caught.value.__traceback__)]


@pytest.mark.parametrize(
    "wrap",
    [
        td.jit,
        td.grad,
        lambda fn: td.jit(td.grad(fn)),
        lambda fn: td.jit(fn).lower,
        Recording(),
        td.autocast(),
    ],
)
def test_a_traceback_has_the_users_frames_and_few_of_ours(wrap):
    loss, is_ours = lambda model, x: model(x).sum(), lambda name: name.startswith(td.__path__[0])
    files = shown(wrap(loss), Net(), X.T)
    assert sum(map(is_ours, files)) <= 1 and len(files) <= len(shown(nnx.grad(loss), Net(), X.T))
    assert any(name.endswith("helpers.py") for name in files)
    before = jax.config.jax_traceback_filtering
    jax.config.update("jax_traceback_filtering", "off")
    try:
        assert sum(map(is_ours, shown(wrap(loss), Net(), X.T))) > 1
    finally:
        jax.config.update("jax_traceback_filtering", before)


def test_a_write_to_a_variable_with_a_ref_outlasts_the_gradient():
    def loss(x, last):
        last[...] = lax.stop_gradient(2 * x)
        return x**2

    assert td.grad(loss)(3.0, last := nnx.Variable(jnp.zeros(()), ref=True)) == 6 == last[...]
