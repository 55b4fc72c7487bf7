"""Tests marked `outside` use the real TPU compiler, each in a process of its own."""

import functools
import types

import jax
import jax.numpy as jnp
import pytest
from helpers import in_processes, tpu_compiler
from jax.sharding import NamedSharding, PartitionSpec

import tracedispatch as td
from tracedispatch.dispatch.chips import CHIPS, chip_of
from tracedispatch.estimate import hlo
from tracedispatch.sharding import slices


@pytest.mark.parametrize(
    ("name", "topology"),
    [
        ("v5e:2x2", "v5e:2x2"),
        ("v5litepod-8", "v5e:2x4"),
        ("V6e-256", "v6e:16x16"),
        ("v5e-1", "v5e:1x1"),
        ("v4-8", "v4:2x2x1"),
        ("v5p-128", "v5p:4x4x4"),
        ("v5p-256", "v5p:4x4x8"),
        ("v5p-12288", "v5p:16x16x24"),
        ("v5p-1408", "v5p:4x4x44"),
        ("v4-32", "v4:2x2x4"),
        ("tpu7x-8", "tpu7x:2x2x1"),
        ("tpu7x-2", "tpu7x:1x1x1"),
        ("v5e:8x4", "v5e:8x4"),
    ],
)
def test_the_names_of_slices(name, topology):
    assert str(slices.read_slice(name)) == topology


@pytest.mark.parametrize(
    "name",
    [
        *("", "v5e", "v5e:0x0", "v5e:2x2x2", "v5p-7", "v5e-12", "v4:999x999x999", None),
        *("v5e-512", "v6e-2", "v6e:32x32", "v5p-4", "v5p-96", "v5p:3x4x4", "v4-16384", "h100-16", "b200:2x2"),
        *("v5p-16384", "v5p-17920", "H100-3"),
    ],
)
def test_a_name_that_is_no_slice(name):
    with pytest.raises(ValueError, match="Give a topology such as"):
        slices.read_slice(name)


def test_the_nearest_slice_is_named():
    with pytest.raises(ValueError, match="The nearest is v5e:16x16, which Cloud TPU calls v5e-256"):
        slices.read_slice("v5e-512")


def test_without_libtpu_the_compiler_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(slices, "prepare_libtpu", lambda: False)
    with pytest.raises(ImportError, match=r'pip install ".\[tpu\]"'):
        td.estimate(lambda mesh: None, "v5e:4x8", compiler=True)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("TPU7x", "tpu7x"),
        ("TPU v5", "v5p"),
        ("NVIDIA B200", "B200"),
        ("NVIDIA H100 PCIe", "H100-PCIe"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 80GB HBM3 MIG 3g.40gb", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA H100 NVL", None),
    ],
)
def test_the_chip_of_a_device(kind, name):
    assert chip_of(types.SimpleNamespace(device_kind=kind)) == CHIPS.get(name)


def test_axes_that_make_no_mesh():
    with pytest.raises(ValueError, match="do not make a mesh of 4 devices"):
        slices.mesh_of(jax.devices("cpu"), {"data": -1, "model": 3})


def nested_loops(x, w):
    inner = lambda x, _: (jax.lax.scan(lambda x, _: (x @ w, None), x, length=7)[0] @ w, None)
    return jax.lax.scan(inner, x, length=5)[0]


def test_the_work_of_a_compiled_program_counts_every_turn():
    work = lambda fn: hlo.work_in(
        jax.jit(fn).lower(jnp.ones((64, 64)), jnp.ones((64, 64))).compile().as_text()
    )
    nested = work(nested_loops)
    assert nested.flops == pytest.approx(5 * 8 * 2 * 64**3, rel=1e-3) and not nested.uncounted_loops
    assert (
        work(lambda x, w: jax.lax.while_loop(lambda x: x.sum() < 9, lambda x: x @ w, x)).uncounted_loops == 1
    )


def test_the_work_of_a_compiled_program_has_one_branch_and_the_size_of_each_group():
    mesh = slices.mesh_of(jax.devices("cpu"), {"a": 2, "b": 2})
    gathered = lambda x: jax.lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec("a")))
    either = lambda x, at: jax.lax.switch(at, [lambda x, n=n: gathered(x**n) for n in (2, 3, 4)], x)
    work = hlo.work_in(jax.jit(either).lower(shaped(mesh, (64, 64), "a", "b"), 0).compile().as_text())
    assert work.transfers == {("all-gather", 2): 32 * 64 * 4}


def shaped(mesh, shape, *spec):
    return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=NamedSharding(mesh, PartitionSpec(*spec)))


def check_small_steps():
    build = lambda mesh: (nested_loops, (shaped(mesh, (4096, 1024), "data"), shaped(mesh, (1024, 1024))))
    flops = 5 * 8 * 2 * 4096 * 1024**2
    found = td.estimate(build, ["v5e:2x2", "v6e-8", "v4-8", "v5p-16"])
    for (name, row), chips in zip(found.items(), (4, 8, 4, 8), strict=True):
        chip = CHIPS[name.partition("-")[0].partition(":")[0]]
        assert (row.chips, row.fits, row.flops, row.collectives) == (chips, True, flops, {})
        assert row.flops_per_chip == pytest.approx(flops / chips, rel=0.01)
        assert row.estimated_seconds >= 0.99 * flops / chips / chip.flops
        assert 0.9 * chip.memory < row.capacity <= 1.01 * chip.memory
    assert "A time is an estimate" in repr(found)

    build = lambda mesh: (jnp.matmul, (shaped(mesh, (512, 1024), None, "k"), shaped(mesh, (1024, 512), "k")))
    (row,) = td.estimate(build, "v5e-4", axes={"k": -1}).values()
    assert (row.collectives, row.collective_bytes) == ({"all-reduce": 1}, 2 * 4 * 512**2)

    def gigabytes(mesh, batch):  # each example takes a quarter of a GiB, and so does its result
        return jnp.sin, (shaped(mesh, (batch, 2**13, 2**13), "data"),)

    (row,) = td.estimate(gigabytes, "v5e-1").values()
    assert (row.batch, row.fits) == (1, True) and 28 <= row.largest_batch <= 31

    with pytest.raises(ValueError, match="libtpu does not know the slice v9z:2x2x2"):
        td.estimate(gigabytes, "v9z:2x2x2")


def check_the_host_fallback():
    def model(decompose, x, w):
        return jnp.tanh(jnp.abs(decompose(jnp.tanh(x @ w))[0]) @ w)

    for name, decompose in (("eig", jnp.linalg.eig), ("schur", jax.scipy.linalg.schur)):
        step = td.jit(functools.partial(model, decompose))
        mesh = slices.mesh_of(slices.devices_of(slices.read_slice("v5e-1")), None)
        shapes = [shaped(mesh, (128, 128))] * 2
        (row,) = td.estimate(lambda mesh, step=step, shapes=shapes: (step, shapes), "v5e-1").values()
        assert row.fits and [each.split()[0] for each in row.fallbacks] == [f"lax::{name}"]
        assert "test_estimate.py" in row.fallbacks[0]
        text = step.lower(*shapes).as_text()
        assert (text.count("stablehlo.dot_general"), text.count("stablehlo.tanh")) == (2, 2)


def check_seven_billion_parameters():
    import resource

    import large_gpt
    from flax import nnx

    model = nnx.eval_shape(lambda: large_gpt.GPT(nnx.Rngs(0)))
    count = sum(leaf.size for leaf in jax.tree.leaves(model))
    assert 6.9e9 < count < 7.1e9
    one, sixteen = td.estimate(large_gpt.training, ["v5e-1", "v5e-16"], search=False).values()
    assert not one.fits and one.peak_bytes >= 12 * count
    assert sixteen.fits and 12 * count / 16 < sixteen.peak_bytes < sixteen.capacity
    assert sixteen.flops == pytest.approx(8 * count * 16 * 1024, rel=0.05)  # with the recomputation
    assert sixteen.collectives["all-gather"] >= 2 * large_gpt.CONFIG.layers
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 < count


@pytest.mark.outside
@pytest.mark.parametrize(
    "check", [check_small_steps, check_the_host_fallback, check_seven_billion_parameters]
)
def test_with_the_tpu_compiler(check):
    in_processes(check, [()], **tpu_compiler())
