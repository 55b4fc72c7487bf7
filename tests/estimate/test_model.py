"""Estimates from the graph, against XLA's partitioner, published measurements and plain arithmetic."""

import functools
import importlib

import equinox as eqx
import jax
import jax.numpy as jnp
import maxtext
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax import lax
from jax.experimental import pallas as pl
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import tracedispatch as td
from tracedispatch.cli import main
from tracedispatch.dispatch.chips import CHIPS
from tracedispatch.estimate.compiler import Compilation
from tracedispatch.estimate.hlo import work_in
from tracedispatch.estimate.steps import Step
from tracedispatch.sharding import gpus, slices
from tracedispatch.sharding.model import Constants

estimating = importlib.import_module("tracedispatch.estimate.estimate")
BF16 = jnp.bfloat16


def shaped(mesh, shape, *spec, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))


def keep(x, *spec):
    return lax.with_sharding_constraint(x, P(*spec))


def builder(fn, *arrays, dtype=jnp.float32):
    return lambda mesh: (fn, tuple(shaped(mesh, *each, dtype=dtype) for each in arrays))


def row(build, target="v5e-4", **options):
    return td.estimate(build, target, **{"search": False, "compiler": False} | options)[target]


@pytest.mark.parametrize("run", maxtext.RUNS, ids=lambda run: f"{run.slice}-{run.name}")
def test_maxtexts_published_runs(run):
    found = maxtext.estimated(run)
    assert found.fits and found.method == "graph"
    assert found.estimated_seconds < run.seconds
    assert 0.8 < found.expected_seconds / run.seconds < 1.25
    assert 0.8 < found.expected_mfu * CHIPS[run.slice[:3]].flops / (run.rate * 1e12) < 1.25


def test_a_run_on_another_chip_fits_and_takes_longer_than_its_bound():
    found = maxtext.estimated(maxtext.UNSEEN)
    assert found.fits and found.estimated_seconds < found.expected_seconds < maxtext.UNSEEN.seconds


@pytest.mark.sweep
def test_the_constants_are_those_that_fit_and_hold_for_a_run_that_is_left_out():
    constants, left_out = maxtext.fits()
    np.testing.assert_allclose(constants, Constants()[:2], atol=0.02)
    assert all(0.8 < ratio < 1.25 for ratio in left_out)


def mlp(x, up, down):
    return keep(jax.nn.gelu(x @ up) @ down, "a")


def descent(loss):
    return lambda x, *ws: [w - g for w, g in zip(ws, jax.grad(lambda ws: (loss(x, *ws) ** 2).sum())(ws))]


def heads(x, w):
    split = (x @ w).reshape(8, 32, 4, 16)
    return jax.nn.dot_product_attention(split, split, split).reshape(256, 64)


def convolved(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))


X, BOTH = ((256, 64), "a"), ("a", "b")
AS_XLA = {
    "rows": (jnp.matmul, X, ((64, 128),)),
    "a split sum": (jnp.matmul, ((256, 64), None, "b"), ((64, 128), "b")),
    "gathered weights": (lambda x, w: keep(x @ w, BOTH), ((256, 64), BOTH), ((64, 128), BOTH)),
    "a split bias": (
        lambda x, w, b, v: keep(jnp.tanh(x @ w + b) @ v, BOTH),
        ((4096, 64), BOTH),
        ((64, 128), None, BOTH),
        ((128,), BOTH),
        ((128, 64), None, BOTH),
    ),
    "tensor-parallel": (mlp, X, ((64, 128), None, "b"), ((128, 64), "b")),
    "data-parallel training": (descent(mlp), X, ((64, 128),), ((128, 64),)),
    "tensor-parallel training": (descent(mlp), X, ((64, 128), None, "b"), ((128, 64), "b")),
    "heads": (heads, X, ((64, 64), None, "b")),
    "a convolution's gradient": (
        descent(convolved),
        ((8, 12, 12, 16), "a"),
        ((3, 3, 16, 32), None, None, None, "b"),
    ),
    "a softmax across devices": (lambda x, w: jax.nn.softmax(x @ w), X, ((64, 128), None, "b")),
    "a transposition": (lambda x, w: keep(keep(x @ w, "a"), None, "a"), X, ((64, 128),)),
    "a scan": (
        lambda x, w: lax.scan(lambda x, w: (keep(x @ w, BOTH), None), x, w)[0],
        ((256, 64), BOTH),
        ((9, 64, 64), None, BOTH),
    ),
    "a split table": (lambda w: w[jnp.arange(256) * 7 % 128] @ jnp.ones((64, 64)), ((128, 64), "b")),
}


@pytest.mark.parametrize("case", AS_XLA)
def test_it_partitions_as_xla_does(case):
    fn, *arrays = AS_XLA[case]
    build, axes = builder(jax.jit(fn), *arrays), {"a": 2, "b": 2}
    with jax.default_matmul_precision("highest"):  # as a CPU multiplies
        found = row(build, axes=axes, flash_attention=False)
        step = Step(build, slices.mesh_of(jax.devices("cpu"), axes), None)
        work = work_in(step.lower().compile().as_text())
    assert found.collectives.keys() == work.collectives.keys()
    assert found.collective_bytes == pytest.approx(work.sent, rel=0.01)
    assert found.flops_per_chip == pytest.approx(work.flops, rel=0.1)
    assert found.estimated_seconds <= found.expected_seconds


def gather(axes, target, shape=(2048, 8192)):
    return row(builder(lambda x: keep(x), (shape, "y"), dtype=BF16), target, axes=axes)


def test_an_all_gather_takes_what_was_measured():
    """The scaling book has 560 µs by its model and 680 µs measured, and 8 µs for a small one."""
    found = gather({"x": 8, "y": 4}, "v5e-32")
    assert found.bounds["interconnect"] == pytest.approx(560e-6, rel=0.01)
    assert found.expected_seconds == pytest.approx(680e-6, rel=0.05)
    assert found.bound_by == "all-gather over y"
    assert gather({"x": 8, "y": 4}, "v5e-32", (256, 256)).expected_seconds == pytest.approx(8e-6, rel=0.4)


@pytest.mark.parametrize(
    ("target", "group", "links"),
    [
        ("v5e:8x16", 8, 45e9),
        ("v5e:8x16", 16, 90e9),  # it wraps around
        ("v5e:16x16", 256, 180e9),
        ("v5p:2x4x4", 4, 90e9),
        ("v5p:4x4x4", 4, 180e9),
        ("v5p:4x4x4", 64, 540e9),
    ],
)
def test_a_collective_goes_by_its_group_and_its_links(target, group, links):
    seconds = gather({"x": -1, "y": group}, target).bounds["interconnect"]
    assert seconds == pytest.approx(2**25 * (group - 1) / group / links)


def test_the_collectives_of_a_shard_map():
    def seconds(collective):
        def build(mesh):
            fn = jax.shard_map(collective, mesh=mesh, in_specs=P("y"), out_specs=P("y"))
            return fn, (shaped(mesh, (16 * 1024, 1024), "y"),)

        found = row(build, "v5e-256", axes={"x": 16, "y": 16})
        return *found.collectives, found.bounds["interconnect"] * 90e9 / 2**22

    ring = [(i, (i + 1) % 16) for i in range(16)]
    assert seconds(lambda x: lax.psum(x, "y")) == ("all-reduce", pytest.approx(2 * 15 / 16))
    assert seconds(lambda x: lax.psum_scatter(x, "y", tiled=True)) == (
        "reduce-scatter",
        pytest.approx(15 / 16),
    )
    assert seconds(lambda x: lax.all_gather(x, "y", tiled=True)) == ("all-gather", pytest.approx(15))
    assert seconds(lambda x: lax.all_to_all(x, "y", 0, 1, tiled=True)) == ("all-to-all", pytest.approx(4))
    assert seconds(lambda x: lax.ppermute(x, "y", ring)) == ("collective-permute", pytest.approx(2))


def layers(x, ws):
    return lax.scan(lambda x, w: (keep(x @ w, "data"), None), x, ws)[0]


def test_gathers_hide_behind_enough_work_and_bound_a_step_with_little():
    of = lambda rows: row(
        builder(layers, ((rows * 16, 8192), "data"), ((32, 8192, 8192), None, "data"), dtype=BF16), "v5e-16"
    )
    few, many = of(128), of(16384)
    assert (few.bound_by, many.bound_by) == ("all-gather over data", "compute")
    assert many.expected_parts["all-gather over data"] < few.expected_parts["all-gather over data"] / 2
    assert few.expected_mfu < 0.1 < 0.7 < many.expected_mfu


def test_float32_weights_are_gathered_as_they_are_multiplied():
    build = builder(layers, ((64, 256), "data"), ((9, 256, 256), None, "data"))
    assert row(build).collective_bytes == 9 * 256 * 256 * 2


def test_accumulated_gradients_are_reduced_once():
    def step(xs, w):
        add = lambda total, x: (total + jax.grad(lambda w: jnp.sin(x @ w).sum())(w), None)
        return w - lax.scan(add, jnp.zeros_like(w), xs)[0]

    found = row(builder(step, ((20, 256, 64), None, "data"), ((64, 64),)))
    assert (found.collectives, found.collective_bytes) == ({"all-reduce": 1}, 2 * 4 * 64 * 64)


def test_decoding_is_bound_by_reading_the_weights():
    found = row(builder(layers, ((1, 8192),), ((32, 8192, 8192),), dtype=BF16), "v5e-1")
    assert found.bound_by == "memory"
    assert found.estimated_seconds == pytest.approx(32 * 8192**2 * 2 / 819e9, rel=0.01)


def test_precision_and_int8_change_the_rate():
    seconds = lambda dtype, **options: row(
        builder(functools.partial(jnp.matmul, **options), *[((8192, 8192),)] * 2, dtype=dtype), "v5e-1"
    ).bounds["compute"]
    assert seconds(BF16) == seconds(jnp.float32) == pytest.approx(2 * 8192**3 / 197e12)
    assert seconds(jnp.float32, precision="highest") == pytest.approx(6 * seconds(BF16))
    assert seconds(jnp.int8) == pytest.approx(seconds(BF16) / 2)


def tiled_matmul(x, w):
    def kernel(x, w, out):
        out[...] = x[...] @ w[...]

    rows = pl.BlockSpec((128, 512), lambda i: (i, 0))
    specs = {"in_specs": [rows, pl.BlockSpec((512, 512), lambda i: (0, 0))], "out_specs": rows}
    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), grid=(len(x) // 128,), **specs)(
        x, w
    )


def experts(x, w):
    return lax.ragged_dot(x, w, jnp.full(8, 128))


@pytest.mark.parametrize(
    ("fn", "weights", "matmuls"),
    [
        (tiled_matmul, (512, 512), 1),
        (experts, (8, 512, 512), 1),
        (jax.grad(lambda x, w: jnp.sin(experts(x, w)).sum(), (0, 1)), (8, 512, 512), 3),
        (lambda x, w: lax.cond(x[0, 0] > 0, lambda: x @ w, lambda: x @ w @ w), (512, 512), 2),
    ],
    ids=["Pallas", "ragged", "ragged gradient", "branches"],
)
def test_flops_that_are_easily_missed(fn, weights, matmuls):
    found = row(builder(fn, ((1024, 512),), (weights,)), "v5e-1")
    assert found.flops == pytest.approx(matmuls * 2 * 1024 * 512**2, rel=0.01)
    assert found.flops_per_chip == pytest.approx(found.flops, rel=0.01)


@pytest.mark.parametrize("differentiate", [jax.grad, td.grad])
def test_a_flash_kernel_is_assumed_if_that_is_asked_for(differentiate):
    attend = lambda *qkv: jax.nn.dot_product_attention(*qkv, is_causal=True).astype(float).sum()
    build = builder(differentiate(attend, (0, 1, 2)), *[((16, 2048, 16, 128),)] * 3, dtype=BF16)
    flash, plain = row(build, "v5p-8", flash_attention=True), row(build, "v5p-8", flash_attention=False)
    logits = 16 * 16 * 2048**2
    assert flash.peak_bytes < logits * 2 < plain.peak_bytes
    assert flash.flops_per_chip < 0.7 * plain.flops_per_chip
    assert flash.expected_seconds < plain.expected_seconds
    assert "flash kernel" in flash.notes[0] and not plain.notes


def long_attention(jit, *spec):
    loss = lambda *qkv: jnp.sin(jax.nn.dot_product_attention(*qkv, is_causal=True)).astype(float).sum()
    return builder(jit(jax.grad(loss, (0, 1, 2))), *[((8, 8192, 32, 128), *spec)] * 3, dtype=BF16)


@pytest.mark.parametrize("target", ["v5e-8", "A100-40GB-8"])
def test_attention_is_counted_as_it_would_run(target):
    logits = 32 * 8192**2 * 4  # on each chip
    fused = row(long_attention(td.jit, "data"), target)
    assert fused.fits and fused.peak_bytes < logits / 8
    assert fused.flops_per_chip == pytest.approx(7 * 2 * 32 * 8192**2 * 128 / 2, rel=0.05)
    for build in (long_attention(jax.jit, "data"), long_attention(td.jit, None, "data")):
        found = row(build, target)
        assert found.peak_bytes > 2 * logits and found.fits == (target != "v5e-8")


def residual_blocks(limit, layers=6):
    def loss(weights, x):
        for up, down in weights:
            x = x + jnp.tanh(x @ up) @ down
        return (x * x).mean()

    def build(mesh):
        weights = [(shaped(mesh, (256, 1024)), shaped(mesh, (1024, 256)))] * layers
        return td.jit(jax.grad(loss), memory_limit=limit), (weights, shaped(mesh, (2**16, 256), "data"))

    return build


@pytest.mark.parametrize("target", ["v5e-8", "H100-8"])
def test_a_memory_limit_is_applied(target):
    free, limited = (row(residual_blocks(limit), target) for limit in (None, "200MiB"))
    assert limited.peak_bytes <= 200 * 2**20 < free.peak_bytes
    assert limited.fits and limited.flops_per_chip > free.flops_per_chip


def test_a_step_that_cannot_keep_to_its_limit_does_not_fit():
    found = row(builder(td.jit(jnp.sin, memory_limit="1KiB"), ((1024, 1024),)))
    assert not found.fits and "cannot keep to its memory limit" in found.notes[0]


def test_gpus_exchange_through_a_switch():
    found = row(builder(jnp.matmul, ((8192, 8192), None, "data"), ((8192, 8192), "data")), "h100-8")
    assert (found.chips, found.capacity, found.collectives) == (8, 60 * 2**30, {"all-reduce": 1})
    assert found.bounds["interconnect"] == pytest.approx(2 * 7 / 8 * 4 * 8192**2 / 450e9)
    assert found.bounds["compute"] == pytest.approx(2 * 8192**3 / 8 / 495e12)  # at the rate of TF32


@pytest.mark.outside
@pytest.mark.skipif(not gpus.has_cuda_plugin(), reason="needs JAX's CUDA plugin: run `make test-cuda`")
def test_xlas_gpu_compiler_gives_the_memory():
    found = lambda build: td.estimate(build, "H100-8", search=False)["H100-8"]
    fused, plain = (found(long_attention(jit, "data")) for jit in (td.jit, jax.jit))
    assert fused.method == "GPU compiler" and fused.peak_bytes < plain.peak_bytes / 4
    free, limited = (found(residual_blocks(limit, 3)) for limit in (None, "150MiB"))
    assert limited.peak_bytes <= 150 * 2**20 < free.peak_bytes


def test_jaxs_own_flash_attention_in_a_shard_map():
    from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash
    from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_mask as masks

    kernel = splash.make_splash_mha(
        masks.MultiHeadMask([masks.FullMask((1024, 1024))] * 4), head_shards=1, q_seq_shards=1
    )

    def build(mesh):
        fn = jax.shard_map(
            jax.vmap(kernel), mesh=mesh, in_specs=P("data"), out_specs=P("data"), check_vma=False
        )
        return fn, (shaped(mesh, (8, 4, 1024, 128), "data", dtype=BF16),) * 3

    found = row(build)
    assert found.flops_per_chip == pytest.approx(2 * 4 * 4 * 1024**2 * 128, rel=0.1)
    assert not found.collectives


def test_memory_counts_donation_and_finds_the_largest_batch():
    def gigabytes(mesh, batch, donated=()):  # each example takes a quarter of a GiB, and so does its result
        return jax.jit(jnp.sin, donate_argnums=donated), (shaped(mesh, (batch, 2**13, 2**13), "data"),)

    found = row(gigabytes, "v5e-1", search=True)
    assert (found.batch, found.peak_bytes) == (1, 2**29) and 28 <= found.largest_batch <= 31
    assert row(functools.partial(gigabytes, donated=0), "v5e-1").peak_bytes == 2**28
    too_much = row(gigabytes, "v5e-1", batch=64)
    assert not too_much.fits and too_much.expected_seconds is None


def test_chips_cores_and_devices():
    seen = []

    def build(mesh):
        seen.append(mesh.size)
        return jnp.matmul, (shaped(mesh, (2**16, 4096), "data"), shaped(mesh, (4096, 4096)))

    found = td.estimate(build, ["v5e-8", "v5p-8", "tpu7x-8", "v5p-12288"], compiler=False)
    assert [each.chips for each in found.values()] == [8, 4, 4, 6144] and seen == [8, 4, 8, 6144]
    seven = found["tpu7x-8"]
    assert seven.flops_per_chip == seven.flops / 4 and 0.99 < seven.capacity / (192 * 2**30) < 1
    assert seven.bounds["compute"] == pytest.approx(seven.flops / 4 / 2307e12)
    assert "graph" in repr(found) and "expected time" in found._repr_html_()


def test_a_model_with_flaxs_own_annotations_under_nnx_jit():
    def build(mesh):
        def state():
            init = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "data"))
            model = nnx.Linear(4096, 4096, use_bias=False, kernel_init=init, rngs=nnx.Rngs(0))
            return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

        @nnx.jit(donate_argnums=(0, 1))
        def step(model, optimizer, x):
            optimizer.update(model, nnx.grad(lambda model: jnp.sin(model(x)).sum())(model))

        with jax.set_mesh(mesh):
            return step, (*nnx.eval_shape(state), shaped(mesh, (8, 4096)))

    found, weights = row(build), 4096**2 * 4 // 4
    assert 3 * weights < found.peak_bytes < 4.1 * weights and not found.collectives


def eagerly(mesh):
    with jax.set_mesh(mesh):
        return jnp.sin, (jnp.arange(4.0),)


def test_a_step_under_equinoxs_jit():
    model = eqx.filter_eval_shape(eqx.nn.Linear, 64, 32, use_bias=False, key=jax.random.key(0))
    build = lambda mesh: (eqx.filter_jit(lambda f, x: jax.vmap(f)(x)), (model, shaped(mesh, (8, 64), "data")))
    assert row(build).flops_per_chip == 2 * 2 * 64 * 32


def test_what_it_cannot_know_or_do_is_said():
    looping = builder(lambda x: lax.while_loop(lambda x: x.sum() < 9, lambda x: x @ x, x), ((64, 64),))
    assert "count as one (" in row(looping).notes[0]
    assert "cannot be split" in row(builder(tiled_matmul, ((1024, 512), "data"), ((512, 512),))).notes[0]
    assert row(builder(jnp.linalg.eig, ((8, 8),))).fallbacks[0].startswith("lax::eig")
    with pytest.raises(TypeError, match="puts an array on the slice, which is not here"):
        row(lambda mesh: (jnp.sin, (jax.device_put(np.ones(4), NamedSharding(mesh, P("data"))),)))
    with pytest.raises(TypeError, match="puts an array on the slice"):
        row(eagerly)
    with pytest.raises(ValueError, match="only for v4, v5e, v5p, v6e, tpu7x, not for v3"):
        row(looping, "v3-8")


def test_the_compilers_rows_with_the_cpu_standing_in(monkeypatch):
    monkeypatch.setattr(estimating, "devices_of", lambda target: jax.devices("cpu"))
    monkeypatch.setattr(estimating, "_capacity", lambda mesh: 2**30)
    build = builder(jnp.matmul, ((512, 1024), None, "data"), ((1024, 512), "data"))
    compiled, modelled = row(build, compiler=True), row(build)
    assert (compiled.method, modelled.method) == ("TPU compiler", "graph")
    for name in ("collectives", "collective_bytes", "flops", "bound_by"):
        assert getattr(compiled, name) == getattr(modelled, name)
    assert compiled.bounds["interconnect"] == modelled.bounds["interconnect"]
    assert compiled.expected_seconds >= compiled.estimated_seconds
    step = Step(build, slices.mesh_of(jax.devices("cpu"), None), None)
    assert not Compilation(step, 1000).fits


RUN = maxtext.RUNS[4]


def test_a_model_without_shardings_gets_those_that_its_authors_chose():
    ranking = td.rank_shardings(
        functools.partial(maxtext.training, run=RUN, sharded=False), RUN.slice, batch=RUN.batch
    )
    fitting = [each.expected_seconds for each in ranking.values() if each.fits]
    assert fitting[1:] == sorted(fitting[1:]) and fitting[0] <= 1.01 * fitting[1]
    assert ranking.best is next(iter(ranking.values()))
    assert not ranking["data=64,fsdp=1,tensor=1"].fits
    assert ranking["data=1,fsdp=2,tensor=32"].expected_seconds > 1.2 * ranking.best.expected_seconds
    published, by_hand = ranking["data=1,fsdp=16,tensor=4"], maxtext.estimated(RUN)
    assert published.expected_seconds == pytest.approx(by_hand.expected_seconds, rel=0.03)
    assert published.peak_bytes == pytest.approx(by_hand.peak_bytes, rel=0.03)
    chosen = published.shardings
    assert chosen["weights['layers']['query']"] == P(None, "fsdp", "tensor", None)
    assert chosen["weights['layers']['out']"] == P(None, "tensor", None, "fsdp")
    assert chosen["ids"] == P(("data", "fsdp"), None)


def linens(mesh, batch):
    model = linen.Sequential([linen.Dense(4096), linen.relu, linen.Dense(1024)])
    x = jax.ShapeDtypeStruct((batch, 1024), jnp.float32)
    return jax.jit(model.apply), (jax.eval_shape(model.init, jax.random.key(0), x), x)


def test_a_ranking_follows_the_batch_and_the_builders_own_axes():
    assert td.rank_shardings(linens, "v5e-8", batch=2**16).best.axes == {"data": 8, "fsdp": 1, "tensor": 1}
    assert td.rank_shardings(linens, "v5e-8", batch=8).best.axes["fsdp"] == 1
    assert [*td.rank_shardings(linens, "v5e-8", batch=1)] == ["data=1,fsdp=1,tensor=8"]
    own = td.rank_shardings(builder(jnp.matmul, ((2**14, 1024), "fsdp"), ((1024, 1024),)), "v5e-4")
    assert own.best.axes["fsdp"] == 4 and own.best.shardings is None and "fits" in repr(own)
    assert td.rank_shardings(lambda mesh: linens(mesh, 2**16), "v5e-4").best.axes["data"] == 4


def test_the_command(capsys):
    assert main(["bench", "bert", "--target", "v5e-4", "--batch", "8", "--no-search"]) == 0
    assert "expected time" in capsys.readouterr().out
    assert main(["bench", "bert", "--target", "v5e-4", "--batch", "8", "--rank"]) == 0
    assert "data  fsdp  tensor" in capsys.readouterr().out


def test_our_pallas_backend_in_a_shard_map():
    def build(mesh):
        attend = td.use_backend("pallas")(td.ops.nn.attention)
        fn = jax.shard_map(attend, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
        return fn, (shaped(mesh, (8, 4, 4096, 128), "data", dtype=BF16),) * 3

    found = row(build, flash_attention=False)
    assert found.flops_per_chip == pytest.approx(2 * 4 * 4 * 4096**2 * 128, rel=0.1)
    assert found.peak_bytes < 2 * 4 * 4096**2 and not found.notes
