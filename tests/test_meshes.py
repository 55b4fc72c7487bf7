"""Kernels and the other optimisations on a mesh, against `jax.jit` on the same mesh."""

import contextlib
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_same, compilations, normal
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tracedispatch as td
from tracedispatch.bench import meshes
from tracedispatch.compile import graph_cache, repeats
from tracedispatch.estimate.hlo import work_in
from tracedispatch.native import calls

needs_native = pytest.mark.skipif(not calls.is_loaded(), reason="the native kernels are not built")


def in_sweep_but(quick, *choices):
    marks = lambda case: () if case in quick else pytest.mark.sweep
    return [pytest.param(*case, marks=marks(case)) for case in itertools.product(*choices)]


def mesh_of(kind="automatic", **sizes):
    types = (AxisType.Explicit if kind == "explicit" else AxisType.Auto,) * len(sizes)
    return Mesh(np.reshape(jax.devices("cpu"), [*sizes.values()]), tuple(sizes), axis_types=types)


def placed(mesh, *pairs):
    return [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in pairs]


def in_force(mesh):
    return jax.set_mesh(mesh) if mesh.explicit_axes else contextlib.nullcontext()


def native_kernels(compiled):
    return set(
        re.findall(r'custom_call_target="tracedispatch_(\w+)_(?:avx|amx|portable|neon)', compiled.as_text())
    )


def compared(fn, args, tolerance=2e-4, more_bytes=0, **options):
    """Both compiled programs, after checking that ours gives the same results and sends no more."""
    ours, plain = td.jit(fn, **options).lower(*args).compile(), jax.jit(fn).lower(*args).compile()
    got, expected = ours(*args), plain(*args)
    assert_same(got, expected, tolerance)
    for a, b in zip(*map(jax.tree.leaves, (got, expected)), strict=True):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim)
    work, plain_work = work_in(ours.as_text()), work_in(plain.as_text())
    assert work.sent <= plain_work.sent + more_bytes
    assert work.collectives.keys() <= plain_work.collectives.keys() or work.sent < plain_work.sent / 10
    return ours, plain


def attend(q, k, v):
    return jnp.sin(jax.nn.dot_product_attention(q, k, v, is_causal=True)).sum()


def heads(batch=4, keys=4):
    return normal(batch, 64, 4, 16), normal(batch, 64, keys, 16) / 2, normal(batch, 64, keys, 16) / 3


KINDS = ["automatic", "explicit", "shard_map", "shard_map over one axis"]
SPLITS = {
    "batch": ({"data": 4}, P("data")),
    "heads": ({"data": 1, "model": 4}, P(None, None, "model")),
    "both": ({"data": 2, "model": 2}, P("data", None, "model")),
    "batch over two axes": ({"data": 2, "model": 2}, P(("data", "model"))),
    "nothing": ({"data": 4}, P()),
}


@needs_native
@pytest.mark.parametrize(
    ("kind", "split"),
    in_sweep_but({*itertools.product(KINDS, ["both"]), ("explicit", "nothing")}, KINDS, SPLITS),
)
def test_attention_runs_on_each_shard(kind, split):
    sizes, spec = SPLITS[split]
    mesh, fn = mesh_of(kind, **sizes), jax.grad(attend, (0, 1, 2))
    if kind.startswith("shard_map"):
        axes = set(sizes) if kind == "shard_map" else {"data"}
        names = [[x for x in (part if isinstance(part, tuple) else [part]) if x in axes] for part in spec]
        own = P(*(tuple(each) or None for each in names))
        fn = jax.shard_map(fn, mesh=mesh, in_specs=own, out_specs=own, axis_names=axes)
    with in_force(mesh):
        ours, _ = compared(lambda *xs: (fn(*xs), attend(*xs)), placed(mesh, *((x, spec) for x in heads())))
    assert native_kernels(ours) == {"attention", "attention_backward"}


@needs_native
def test_keys_that_all_heads_share_get_the_sum_of_the_shards_gradients():
    q, k, v = heads(keys=1)
    args = placed(mesh_of(model=4), (q, P(None, None, "model")), (k, P()), (v, P()))
    ours, _ = compared(jax.grad(attend, (0, 1, 2)), args)
    assert "attention_backward" in native_kernels(ours)


@pytest.mark.parametrize("kind", ["automatic", "explicit"])
def test_a_split_sequence_keeps_the_decomposition(kind):
    q, k, v = heads()
    with in_force(mesh := mesh_of(kind, data=4)):
        ours, _ = compared(attend, placed(mesh, (q, P(None, "data")), (k, P()), (v, P())))
    assert not native_kernels(ours)


@needs_native
def test_shardings_are_followed_into_loops_and_through_constraints():
    mesh = mesh_of(data=2, model=2)

    def layers(weights, x):
        def layer(x, w):
            y = jax.lax.with_sharding_constraint(x @ w, NamedSharding(mesh, P("data", None, "model")))
            y = y.reshape(4, 64, 4, 16)
            return jax.nn.dot_product_attention(y, y, y).reshape(x.shape), None

        return jax.lax.scan(jax.checkpoint(layer), x, weights)[0].sum()

    args = placed(mesh, (normal(9, 64, 64) / 8, P(None, None, "model")), (normal(4, 64, 64), P("data")))
    ours, _ = compared(jax.grad(layers), args)
    assert native_kernels(ours) == {"attention", "attention_backward"}


@needs_native
@pytest.mark.parametrize("kind", ["automatic", "explicit"])
def test_layer_norm_runs_on_each_shard_with_its_weights_gathered(kind):
    graph, state = nnx.split(nnx.LayerNorm(256, rngs=nnx.Rngs(0)))
    loss = lambda state, x: jax.nn.gelu(nnx.merge(graph, state)(x)).sum()
    with in_force(mesh := mesh_of(kind, data=4)):
        args = placed(
            mesh, (state, P("data") if kind == "automatic" else P()), (normal(4, 256, 256), P("data"))
        )
        ours, _ = compared(jax.value_and_grad(loss, (0, 1)), args)
    assert native_kernels(ours) >= {"layer_norm", "layer_norm_backward"}


def test_a_kernel_sees_one_shard_and_each_layout_gets_its_own_program(lib):
    op, seen = lib.define("scaled_rows(Tensor x) -> Tensor"), set()
    lib.decomposition(op)(lambda x: x / x.sum(-1, keepdims=True))
    op.register_axes(lambda x: td.AxisRule("... _ -> ... _"))

    @lib.impl(op, td.Key.CPU, differentiable=False)
    def kernel(x):
        seen.add(x.shape)
        return x / x.sum(-1, keepdims=True)

    fn, x = td.jit(op), abs(normal(8, 4, 8))
    for spec, shapes in [
        (P("data"), {(2, 4, 8)}),
        (P(None, "data"), {(8, 1, 8)}),
        (P(None, None, "data"), set()),
    ]:
        seen.clear()
        (arg,) = placed(mesh_of(data=4), (x, spec))
        assert_same(got := fn(arg), x / x.sum(-1, keepdims=True), 1e-5)
        assert seen == shapes and got.sharding.is_equivalent_to(arg.sharding, 3)


@pytest.mark.parametrize("devices", ["abstract", "of the CPU"])
def test_a_pallas_kernel_is_lowered_for_the_shards_of_absent_tpus(lib, devices):
    from jax.experimental import pallas as pl

    op = lib.define("doubled(Tensor x) -> Tensor")
    lib.decomposition(op)(lambda x: 2 * x)
    op.register_axes(lambda x: td.AxisRule("... -> ..."))

    def double(x, out):
        out[...] = 2 * x[...]

    lib.impl(op, td.Key.TPU, differentiable=False)(
        lambda x: pl.pallas_call(double, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)
    )
    mesh = AbstractMesh((4, 2), ("data", "model")) if devices == "abstract" else mesh_of(data=4, model=1)
    x = jax.ShapeDtypeStruct((32, 128), jnp.float32, sharding=NamedSharding(mesh, P("data")))
    text = td.jit(lambda x: op(jnp.sin(x))).trace(x).lower(lowering_platforms=("tpu",)).as_text()
    assert re.search(r"tpu_custom_call.*tensor<8x128xf32>", text)


def test_an_export_for_a_mesh_has_no_native_kernel():
    args = placed(mesh_of(data=4), *((x, P("data")) for x in heads()))
    exported = td.jit(jax.grad(attend)).export(*args)
    assert "tracedispatch_" not in exported.mlir_module()
    assert_same(exported.call(*args), jax.grad(attend)(*args), 2e-4)


def test_transformations_around_a_program_on_a_mesh():
    args, fn = placed(mesh_of(data=4), *((x, P("data")) for x in heads())), td.jit(attend)
    assert_same(fn(*args), attend(*args), 2e-4)
    for around in (jax.grad, jax.jit, lambda f: jax.jit(jax.grad(f))):
        assert_same(around(fn)(*args), around(attend)(*args), 2e-4)


def test_explain_names_the_mesh():
    fn = td.jit(attend)
    fn(*placed(mesh_of(data=2, model=2), *((x, P("data")) for x in heads())))
    assert "compiled by XLA for 4 CPUs in a mesh of data=2, model=2" in str(fn.explain())


def temporary(compiled):
    return compiled.memory_analysis().temp_size_in_bytes


def next_token(weights, x, ids, constrained=lambda logits: logits):
    logits = constrained(x @ weights)[:, :-1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()


def by_hand(weights, x, ids):
    """On flat rows, with indices that count them."""
    rows = jax.nn.log_softmax(x.reshape(ids.size, -1) @ weights)
    return -rows[jnp.arange(ids.size), ids.ravel()].mean()


HEADS = {
    "data-parallel": ({"data": 4}, P(), P("data")),
    "fully sharded": ({"data": 4}, P("data"), P("data")),
    "split vocabulary": ({"model": 4}, P(None, "model"), P()),
    "both": ({"data": 2, "model": 2}, P("data", "model"), P("data")),
    "an idle axis": ({"data": 2, "model": 2}, P(), P("data")),
}


def head(mesh, weights, rows, dtype=jnp.float32):
    ids = jax.random.randint(jax.random.key(0), (4, 1024), 0, 4096)
    arrays = (normal(16, 4096) / 4).astype(dtype), normal(4, 1024, 16).astype(dtype), ids
    return placed(mesh, *zip(arrays, (weights, rows, rows)))


@pytest.mark.parametrize(
    ("form", "layout"),
    in_sweep_but(
        {("next token", "fully sharded"), ("constrained", "both")},
        ["next token", "constrained", "by hand"],
        HEADS,
    ),
)
def test_the_loss_is_chunked_on_each_shard(form, layout):
    sizes, weights, rows = HEADS[layout]
    mesh = mesh_of(**sizes)
    spec = NamedSharding(mesh, P(*(rows or [None]), None, *weights[1:]))
    constrained = lambda *xs: next_token(*xs, lambda logits: jax.lax.with_sharding_constraint(logits, spec))
    loss = {"next token": next_token, "constrained": constrained, "by hand": by_hand}[form]
    # Over a split vocabulary, the backward pass sums each row's maximum and total again. An all-reduce counts
    # twice, and by hand each of 16 chunks picks from all rows.
    more = 4096 * 2 * 4 * (18 if form == "by hand" else 2) * (len(weights) == 2)
    ours, plain = compared(jax.value_and_grad(loss, (0, 1)), head(mesh, weights, rows), more_bytes=more)
    assert temporary(ours) < 0.3 * temporary(plain)


@pytest.mark.parametrize(
    "kind", in_sweep_but({("explicit",)}, ["explicit", "shard_map", "bfloat16", "split sequence"])
)
def test_the_loss_is_chunked_in_other_kinds_of_program(kind):
    mesh, fn = mesh_of(kind, data=4), jax.value_and_grad(next_token, (0, 1))
    args = head(mesh, P(), P("data"), jnp.bfloat16 if kind == "bfloat16" else jnp.float32)
    if kind == "shard_map":
        whole = jax.value_and_grad(lambda *xs: jax.lax.pmean(next_token(*xs), "data"), (0, 1))
        fn = jax.shard_map(
            whole, mesh=mesh, in_specs=(P(), P("data"), P("data")), out_specs=(P(), (P(), P("data")))
        )
    elif kind == "split sequence":
        loss = lambda w, x, ids: optax.softmax_cross_entropy_with_integer_labels(x @ w, ids).mean()
        args, fn = (
            head(mesh_of(data=2, sequence=2), P(), P("data", "sequence")),
            jax.value_and_grad(loss, (0, 1)),
        )
    with in_force(mesh):
        ours, plain = compared(fn, args, 2e-2 if kind == "bfloat16" else 2e-4)
    assert temporary(ours) < 0.3 * temporary(plain)


def test_the_last_chunk_waits_for_the_loop():
    """If their collectives ran side by side, CPU devices could run out of threads and hang."""
    args = head(mesh_of(model=4), P(None, "model"), P())
    entry = td.jit(jax.grad(next_token)).lower(*args).compile().as_text().partition("\nENTRY")[2]
    after_loop, collectives = set(), []
    for name, rest in re.findall(r"(%\S+) = (.*)", entry):
        if " while(" in rest or after_loop.intersection(re.findall(r"%[\w.-]+", rest)):
            after_loop.add(name)
        collectives += [name] * (" all-reduce(" in rest)
    assert collectives and after_loop.issuperset(collectives)


def recurrence(w, xs):
    h = xs[0]
    for t in range(1, len(xs)):
        h = jnp.tanh(jnp.sin(h @ w) * 0.5 + jnp.cos(xs[t]) * h - h * h / 4)
    return (h * h).sum()


@pytest.mark.parametrize(("spec", "is_rolled"), [(P(None, "data"), True), (P("data"), False)])
@pytest.mark.parametrize("kind", ["automatic", "explicit"])
def test_a_loop_is_rolled_unless_it_steps_along_a_split_axis(kind, spec, is_rolled):
    if kind == "explicit" and not is_rolled:
        spec, is_rolled = P(), True  # JAX refuses to index an explicitly split axis
    with in_force(mesh := mesh_of(kind, data=4)):
        args = placed(mesh, (normal(8, 8) / 3, P()), (normal(40, 4, 8), spec))
        ours, _ = compared(jax.value_and_grad(recurrence, (0, 1)) if is_rolled else recurrence, args)
    assert (" while(" in ours.as_text()) == is_rolled


@pytest.mark.parametrize("layout", ["fully sharded", "tensor-parallel"])
def test_equal_blocks_share_a_kernel(monkeypatch, layout):
    for name, value in {"MIN_NODES": 20, "_ALWAYS_NODES": 0, "WORK_PER_OVERHEAD": 0}.items():
        monkeypatch.setattr(repeats, name, value)

    def loss(weights, x):
        for up, down in weights:
            x = x + jnp.tanh(x @ up) @ down
        return (x * x).mean()

    def step(weights, x):
        value, slopes = jax.value_and_grad(loss)(weights, x)
        return jax.tree.map(lambda w, g: w - 0.1 * g, weights, slopes), value

    mesh = mesh_of(data=2, model=2)
    specs = (P("data"), P(None, "data")) if layout == "fully sharded" else (P(None, "model"), P("model"))
    pair = lambda seed: placed(
        mesh, *zip((normal(8, 16, seed=seed) / 8, normal(16, 8, seed=seed) / 8), specs)
    )
    weights, (x,) = [*map(pair, range(12))], placed(mesh, (normal(4, 8), P("data")))
    expected, fast = jax.jit(step)(weights, x), td.jit(step, donate_argnums=0)
    got = fast(weights, x)
    assert_same(got, expected, 1e-5)
    for a, b in zip(*map(jax.tree.leaves, (got, expected))):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim)
    assert re.search(r"group: +1\d x", fast.explain()) and weights[5][0].is_deleted()
    assert_same(fast(got[0], x), jax.jit(step)(expected[0], x), 1e-5)


@pytest.mark.parametrize("axis", [0, 1], ids=["the split axis", "another axis"])
def test_padding_stays_on_the_devices(axis):
    mesh, traces = mesh_of(data=4), []

    def fn(w, x):
        y = jax.lax.with_sharding_constraint(x @ w, NamedSharding(mesh, P("data")))
        return jax.nn.softmax(y, axis), y.mean()

    fast = td.jit(lambda w, x: fn(w, x), pad=(None, "n, _, _" if axis == 0 else "_, n, _"))
    for size in (20, 24, 28):
        shape = (size, 3, 8) if axis == 0 else (4, size + 1, 8)
        args = placed(mesh, (normal(8, 8), P()), (normal(*shape), P("data")))
        with jax.transfer_guard_device_to_host("disallow_explicit"), compilations() as compiled:
            got = fast(*args)
        traces.append(len(compiled))
        assert_same(got, expected := jax.jit(fn)(*args), 1e-5)
        assert all(a.sharding.is_equivalent_to(b.sharding, a.ndim) for a, b in zip(got, expected))
    assert "1 plan" in fast.explain() and "padded as" in fast.explain()
    assert traces[1:] == [2, 2]  # one to pad and one to cut


@pytest.mark.sweep
@pytest.mark.parametrize("layout", meshes.LAYOUTS)
@pytest.mark.parametrize("model", meshes.MODELS, ids=lambda model: model.__name__)
def test_language_models_that_others_wrote(monkeypatch, model, layout):
    name = f"mesh-{model.__name__}-{layout}"
    for reason, rows in meshes.needs():
        if reason and any(row.name == name for row in rows):
            pytest.skip(reason)
    for size, value in {"LAYERS": 1, "TOKENS": 512, "CLASSES": 4096}.items():
        monkeypatch.setattr(meshes, size, value)
    monkeypatch.setitem(meshes._TUNIX, "num_layers", 1)
    fn, *args = meshes.step(model, layout, 4, jnp.float32)
    ours, plain = compared(fn, args, 1e-4, more_bytes=2048 * 2 * 4 * 4)  # a few sums for each row
    assert " while(" in ours.as_text()
    assert temporary(ours) < temporary(plain)
    assert not calls.is_loaded() or native_kernels(ours) >= {"attention", "attention_backward"}


def test_a_restarted_program_and_symbolic_sizes_on_a_mesh(monkeypatch):
    class Cache(dict):
        put = dict.__setitem__

    monkeypatch.setattr(graph_cache, "persistent_cache", lambda cache=Cache(): cache)  # noqa: B008
    monkeypatch.setattr(graph_cache, "MIN_NODES", 0)
    mesh = mesh_of(data=4)
    fn = jax.grad(lambda q, k, v, w: attend(q @ w, k, v), (0, 3))
    for spec in (P("data"), P("data"), P(None, None, "data")):
        compared(fn, placed(mesh, *((x, spec) for x in heads()), (normal(16, 16) / 4, P())))
    x, w = placed(mesh, (normal(8, 6, 16), P("data")), (normal(16, 16), P()))
    (n,), layer = jax.export.symbolic_shape("n"), lambda x, w: jax.nn.softmax(x @ w)
    exported = td.jit(layer).export(jax.ShapeDtypeStruct((8, n, 16), x.dtype, sharding=x.sharding), w)
    for form in (exported.call, td.jit(layer, dynamic=True)):
        assert_same(form(x, w), layer(x, w), 1e-5)
