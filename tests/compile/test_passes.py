import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, normal
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tracedispatch as td
from tracedispatch._jax import jaxprs
from tracedispatch.compile import passes
from tracedispatch.compile.passes import Stage, register_pass
from tracedispatch.compile.program import compile_graph
from tracedispatch.dispatch.table import registry
from tracedispatch.dispatch.target import Target
from tracedispatch.graph.bodies import nodes_within
from tracedispatch.graph.rewriter import Rewriter

X = normal(8, 3)
WEIGHTS = np.array([1, 2, 3], np.float32)


@pytest.fixture
def targets(monkeypatch):
    """Adds a pass that makes each sine a weighted cosine, and gives the targets that it has been run for."""
    monkeypatch.setattr(passes, "PASSES", [*passes.PASSES])
    seen = []

    @register_pass(before="clean_up")
    def cosines_for_sines(graph, context):
        rewriter = Rewriter()

        def replace(node):
            if node.kind != "sin":
                return None
            seen.append(context.target)
            with node.origin.configured():
                new = jaxprs.stage(lambda x: [jnp.cos(x) * WEIGHTS], [node.inputs[0].aval])
            return rewriter.splice_for(node, new)

        return rewriter.edit(graph, replace)

    yield seen
    registry.note_change()


def replaced(x):
    return jnp.cos(x) * WEIGHTS


def on_shards(f):
    mesh = Mesh(jax.devices(), "rows")
    return jax.shard_map(f, mesh=mesh, in_specs=P("rows"), out_specs=P("rows"))


AROUND = {
    "nothing": lambda f: f,
    "scan": lambda f: lambda x: lax.scan(lambda c, _: (f(c), None), x, None, 9)[0],
    "while": lambda f: lambda x: lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, f(c[1])), (0, x))[1],
    "cond": lambda f: lambda x: lax.cond(x.sum() < 99, f, jnp.negative, x),
    "checkpoint": jax.checkpoint,
    "shard_map": on_shards,
    "all at once": lambda f: AROUND["scan"](on_shards(jax.checkpoint(AROUND["cond"](f)))),
}


@pytest.mark.parametrize("around", AROUND)
def test_a_pass_from_outside_works_in_every_body(targets, around):
    fast = td.jit(AROUND[around](jnp.sin))
    assert_same(fast(X), jax.jit(AROUND[around](replaced))(X))
    assert "cosines_for_sines" in fast.explain()
    assert_same(td.jit(AROUND[around](jnp.sin), optimize=False)(X), jax.jit(AROUND[around](jnp.sin))(X))


@pytest.mark.parametrize("around", ["scan", "cond", "checkpoint", "shard_map"])
def test_a_changed_body_can_still_be_differentiated(targets, around):
    gradient = lambda f: jax.grad(lambda x: f(x).sum())(X / 9)
    assert_same(gradient(td.jit(AROUND[around](jnp.sin))), gradient(jax.jit(AROUND[around](replaced))))


def test_a_body_with_rules_of_its_own_is_left_alone(targets):
    sine = jax.custom_jvp(jnp.sin)
    sine.defjvp(lambda xs, ts: (sine(*xs), ts[0]))
    assert_same(td.jit(sine)(X), jnp.sin(X))


def test_a_pass_needs_a_place_in_the_list():
    with pytest.raises(ValueError, match=r"no pass called 'cleanup'.*clean_up"):
        register_pass(before="cleanup")(lambda graph, context: graph)


def test_every_tool_gets_its_program_from_the_same_passes(targets):
    fn = lambda x: jnp.sin(x)
    assert_same(td.jit(fn).lower(X).compile()(X), replaced(X))
    assert_same(td.jit(fn).export(X).call(X), replaced(X))
    assert "cosine" in td.jit(fn).export(X, platforms="tpu").mlir_module()
    td.memory(fn, X)
    assert "lax::cos" in td.profile(fn, X, time="compiled").by_op
    assert [target.platform for target in targets] == ["cpu", "cpu", "tpu", "cpu", "cpu"]
    targets.clear()
    td.estimate(lambda mesh: (fn, (jax.ShapeDtypeStruct((8, 3), "float32"),)), ["v5e-4"], compiler=False)
    assert {(target.platform, target.mesh.size) for target in targets} == {("tpu", 4)}


def test_a_target_names_the_mesh_wherever_that_comes_from(targets):
    mesh, kind = Mesh(jax.devices(), "rows"), jax.devices()[0].device_kind
    rows, fn = NamedSharding(mesh, P("rows")), lambda x: jnp.sin(x)
    td.jit(fn)(X)
    td.jit(fn)(jax.device_put(X, rows))
    td.jit(fn, out_shardings=rows)(X)
    td.jit(on_shards(fn))(X)
    td.jit(fn).lower(jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=rows))
    assert targets == [Target("cpu", kind), *[Target("cpu", kind, mesh.abstract_mesh)] * 4]


@pytest.mark.parametrize(
    ("target", "is_native"),
    [
        (Target("cpu"), True),
        (Target("gpu", "NVIDIA H100"), False),
        (Target("tpu", "TPU v5 lite", AbstractMesh((256,), ("data",))), False),
    ],
)
def test_a_graph_is_compiled_for_devices_that_are_absent(target, is_native):
    program = compile_graph(td.trace(lambda x: jnp.sort(x), x := normal(64, 512)), target)
    assert (
        any(node.kind != "sort" for node in nodes_within(program.after(Stage.KERNELS).nodes[-1:]))
        == is_native
    )
    assert program.jitted([x]).trace(x).lower(lowering_platforms=(target.platform.replace("gpu", "cuda"),))


def test_lowering_gives_the_rolled_loop_that_a_call_runs_and_keeps_each_step_s_rule():
    def with_slope(slope):
        f = jax.custom_jvp(lambda x: x * 0.99)
        f.defjvp(lambda xs, ts: (f(*xs), slope * ts[0]))
        return f

    def unrolled(x):
        for step in range(80):
            with jax.named_scope("solver"), jax.named_scope(f"step{step}"):
                x = with_slope(0.5 if step == 50 else 1.0)(x + jnp.tanh(x @ X[:3]) / 50)
        return x.sum()

    fast = td.jit(unrolled)
    assert_same(fast(X), unrolled(X))
    assert "run as a scan" in fast.explain()
    assert "stablehlo.while" in fast.lower(X).as_text()
    assert_same(jax.grad(fast.export(X).call)(X), jax.grad(unrolled)(X))
    profile = td.profile(fast, X, time="compiled")
    assert "lax::scan" in profile.by_op
    assert profile.by_module["solver"].flops > 0.9 * profile.flops  # no one step gets the work of all
    assert all(each.flops < profile.flops / 20 for path, each in profile.by_module.items() if "step" in path)
