"""What scripts do with `jax.jit` and `nnx.jit`, and the executor's own options."""

import gc
import re
import subprocess
import sys
import threading
import warnings
import weakref

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from helpers import Net, Recording, assert_same, assert_same_state, counted, normal
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tracedispatch as td

X = normal(8, 3)


def test_ahead_of_time_with_static_arguments_and_pytrees():
    def f(tree, power, *, scale):
        return {"y": tree["x"] ** power * scale}

    fast, plain = (
        jit(f, static_argnums=1, compiler_options={"xla_embed_ir_in_executable": True})
        for jit in (td.jit, jax.jit)
    )
    abstract = {"x": jax.ShapeDtypeStruct(X.shape, X.dtype)}
    traced = fast.trace(abstract, 2, scale=1.0)
    compiled = traced.lower().compile()
    assert isinstance(traced, jax.stages.Traced) and isinstance(compiled, jax.stages.Compiled)
    assert "integer_pow" in str(traced.jaxpr) and compiled.cost_analysis()["flops"] > 0
    assert compiled.memory_analysis().output_size_in_bytes >= X.nbytes
    assert_same(compiled({"x": X}, scale=3.0), plain({"x": X}, 2, scale=3.0))
    assert fast.eval_shape(abstract, 2, scale=1.0) == plain.eval_shape(abstract, 2, scale=1.0)
    with pytest.raises(TypeError, match="another structure"):
        compiled({"x": X}, 3, scale=3.0)
    with pytest.raises(TypeError, match="types differ"):
        compiled({"x": X[:2]}, scale=3.0)
    with pytest.raises(Exception, match="no_such_option"):
        td.jit(jnp.sin, compiler_options={"no_such_option": 1})(X)


def test_an_executable_updates_state_and_eval_shape_does_not():
    model, expected, fast = Net(), Net(), td.jit(lambda model, x: model(x), donate_argnums=0)
    assert fast.eval_shape(model, X).shape == (8, 2)
    compiled = fast.lower(nnx.eval_shape(Net), X).compile()
    for _ in range(2):
        assert_same(compiled(model, X), expected(X))
    assert_same_state(model, expected)


def test_under_cached_partial():
    model, expected = Net(), Net()
    step = nnx.cached_partial(td.jit(f := counted(lambda model, x: model(x))), model)
    for _ in range(2):
        assert_same(step(X), expected(X))
    assert f.runs == 1
    with jax.disable_jit():
        assert_same(step(X), expected(X))
    assert_same_state(model, expected)


READS = [lambda y: y, lambda y: y if y.sum() > 0 else -y, lambda y: y * float(y.sum())]


@pytest.mark.parametrize("read", READS)
def test_without_update_state_nothing_is_written_back(read):
    def f(model, x):
        return read(model(x)), model

    model, fast = Net(), td.jit(f, update_state=False)
    for _ in range(2):
        y, returned = fast(model, X)
        assert_same(y, f(expected := Net(), X)[0])
        assert_same_state(returned, expected)
        assert_same_state(model, Net())
    assert "updates" not in fast.explain()


@pytest.mark.parametrize("option", ["graph", "graph_updates"])
@pytest.mark.parametrize("value", [True, False])
def test_graph_options_keep_what_nnx_keeps(option, value):
    def f(model, x):
        model.seen = 1
        return model(x)

    ours, theirs = Net(), Net()
    assert_same(td.jit(f, **{option: value})(ours, X), nnx.jit(f, **{option: value})(theirs, X))
    assert_same_state(ours, theirs)
    assert hasattr(ours, "seen") == hasattr(theirs, "seen") == value


@pytest.fixture
def rows():
    return NamedSharding(Mesh(jax.devices("cpu"), ("rows",)), P("rows"))


@pytest.mark.parametrize("read", READS)
def test_shardings_hold_at_every_level(rows, read):
    everywhere = rows.update(spec=P())
    fast = td.jit(lambda x, y: (read(x * 2), y + 1), in_shardings=rows, out_shardings=(everywhere, None))
    for x in (X, -X, X):
        first, second = fast(x, x)
        assert_same((first, second), (read(x * 2), x + 1))
        assert first.sharding.is_equivalent_to(everywhere, 2) and second.sharding.is_equivalent_to(rows, 2)


def test_state_shardings(rows):
    everywhere = rows.update(spec=P())
    by_kind = nnx.StateSharding({nnx.BatchStat: rows, ...: everywhere})
    for model in (Net(), td.jit(Net, out_shardings=by_kind)()):
        y = td.jit(lambda model, x: model(x), in_shardings=(by_kind, rows))(model, X)
        assert_same(y, Net()(X))
        assert model.norm.mean.get_value().sharding == rows
    assert model.out.kernel.get_value().sharding == everywhere and model.norm.var.get_value().sharding == rows


def test_the_persistent_compilation_cache_serves_a_new_process(tmp_path):
    script = f"""
import jax, numpy as np, tracedispatch as td
jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.monitoring.register_event_listener(lambda event, **_: print(event))
td.jit(lambda x: x * 2 if x.sum() > 0 else x)(jax.device_put(np.ones(3)))
"""
    run = lambda: subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    cold, warm = run().stdout, run().stdout
    assert cold.count("cache_misses") == warm.count("cache_hits") >= 2 and "cache_misses" not in warm


def test_explain_gives_the_cause_of_each_recompilation():
    model = Net()
    fast = td.jit(lambda x, flag=True: model(x[:, :3]))
    fast(normal(8, 128), flag=True)
    fast(normal(9, 128), flag=True)
    fast(normal(9, 128), flag=False)
    model.dropout.deterministic = True
    fast(normal(9, 128), flag=False)
    with jax.default_matmul_precision("highest"):
        fast(normal(9, 128), flag=False)
    causes = [re.sub(r" \(.*test_drop_in.py:\d+\)$", "!", plan.cause) for plan in fast.debug_state().plans]
    assert causes == [
        "",
        "argument x changed from f32[8,128] to f32[9,128]!",
        "argument flag changed from True to False!",
        "model.dropout.deterministic changed from False to True!",
        "JAX's default_matmul_precision changed from None to highest!",
    ]
    assert all(cause[:-1] in fast.explain() for cause in causes)
    assert "updates:   model.norm.mean, model.norm.var, model.dropout.rngs.count" in fast.explain()


def test_one_warning_when_recompiling_runs_away():
    fast = td.jit(lambda x, label: x)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for number in range(40):
            fast(X, str(number))
    (warning,) = caught
    assert warning.category is td.RecompilationWarning and warning.filename == __file__
    assert "argument label changed from '14' to '15'" in str(warning.message)


def test_without_optimisation_the_graph_runs_as_recorded():
    f = lambda x: jax.nn.gelu(x) + jax.nn.gelu(x)
    plain, fast = td.jit(f, optimize=False), td.jit(f)
    assert_same(plain(X), fast(X))
    (group,), (optimised,) = plain.plan_for(X).groups, fast.plan_for(X).groups
    assert [node.kind for node in group.graph.nodes].count("tanh") == 2 and len(optimised.graph.nodes) == 2
    assert fast.is_optimized and not plain.is_optimized


def test_run_async_keeps_order_settings_and_errors():
    started = threading.Event()

    def f(model, x):
        assert started.wait(60)
        return model(x)

    model, expected, fast = Net(), Net(), td.jit(f)
    futures = [fast.run_async(model, X + iteration) for iteration in range(3)]
    assert not futures[0].done()
    started.set()
    assert_same([future.result() for future in futures], [expected(X + iteration) for iteration in range(3)])
    assert_same_state(model, expected)
    with pytest.raises(TypeError, match="dot_general"):
        fast.run_async(model, X.T).result()
    with jax.enable_x64():
        wide = td.jit(lambda: jnp.zeros(1)).run_async()
    assert wide.result().dtype == jnp.float64
    with Recording() as mode:
        td.jit(jnp.sin).run_async(X).result()
    assert mode.count("sin") == 1


@pytest.mark.parametrize("read", READS)
def test_a_dropped_function_frees_its_plans(read):
    table = normal(8, 3, seed=5)
    fast = td.jit(lambda x, table=table: read(x + table))
    fast(X), fast(-X), fast.run_async(X).result()
    held = [weakref.ref(each) for each in (table, fast._executor.plans[0], fast._executor.segments)]
    del fast, table
    gc.collect()
    assert [each() for each in held] == [None] * 3


@pytest.mark.parametrize("nodes", [3_000, pytest.param(50_000, marks=pytest.mark.sweep)])
def test_a_long_graph_meets_no_recursion_limit(nodes):
    def chain(x):
        for _ in range(nodes // 2):
            x = jax.lax.neg(jax.lax.add(x, x))
        return x

    assert len(td.trace(chain, X).nodes) == nodes
    assert td.jit(chain, optimize=False).lower(X).as_text().count("stablehlo.negate") == nodes // 2
    assert "stablehlo.while" in td.jit(chain).lower(X).as_text()
