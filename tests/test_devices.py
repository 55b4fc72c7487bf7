"""Programs for GPUs and TPUs: lowered here, compiled by the TPU compiler, and run where there is a device."""

import functools
import types
import warnings

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_same, in_processes, normal, tpu_compiler
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import tracedispatch as td
from tracedispatch.bench import device, suite
from tracedispatch.cli import main
from tracedispatch.estimate.builders import default_of
from tracedispatch.sharding import slices

IMAGE, KERNEL = normal(4, 8, 8, 8), normal(3, 3, 1, 8)


def depthwise(x, w):
    layout = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=layout, feature_group_count=8)


@pytest.mark.parametrize("around", [lambda f: f, jax.jit], ids=["alone", "within jax.jit"])
def test_a_cpu_rewrite_reaches_no_other_device(around):
    with jax.default_device(jax.devices("cpu")[0]):
        fast = around(td.jit(depthwise))
        fast(IMAGE, KERNEL)
        text = lambda platform: fast.trace(IMAGE, KERNEL).lower(lowering_platforms=(platform,)).as_text()
        kept = {platform: "stablehlo.convolution" in text(platform) for platform in ("cpu", "tpu", "cuda")}
    assert kept == {"cpu": False, "tpu": True, "cuda": True}


def test_a_cpu_rewrite_reaches_no_export_for_another_device_and_no_sharded_program():
    split = NamedSharding(Mesh(jax.devices("cpu"), "data"), PartitionSpec("data"))
    shape = jax.ShapeDtypeStruct(IMAGE.shape, IMAGE.dtype, sharding=split)
    for text in (
        td.jit(depthwise).export(IMAGE, KERNEL, platforms="tpu").mlir_module(),
        td.jit(depthwise).export(IMAGE, KERNEL, platforms=["cpu", "cuda"]).mlir_module(),
        td.jit(depthwise).lower(shape, KERNEL).as_text(),
        td.jit(depthwise, in_shardings=(split, None)).lower(IMAGE, KERNEL).as_text(),
        jax.jit(td.jit(depthwise)).lower(shape, KERNEL).as_text(),
    ):
        assert "stablehlo.convolution" in text


def attend(query, key, value):
    return jax.nn.dot_product_attention(query, key, value, is_causal=True)


def both_passes(*arrays):
    out, pull_back = td.vjp(attend, *arrays)
    return out, pull_back(out)


def heads(dtype, length=256):
    return [normal(2, length, count, 64, seed=seed, dtype=dtype) for seed, count in enumerate((4, 2, 2))]


def suite_step(row, mesh, **settings):
    return row.step(mesh, max(default_of(row.build, "batch"), mesh.size), **settings)


@pytest.mark.outside
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("row", suite.MODELS, ids=lambda row: row.name)
def test_the_suite_lowers(row, platform):
    step, args = suite_step(row, Mesh(jax.devices("cpu")[:1], "data"))
    text = step.trace(*args).lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.dot_general" in text and "callback" not in text


def on_chips(target):
    return slices.mesh_of(slices.devices_of(slices.read_slice(target)), None)


def compile_the_suite(target):
    mesh = on_chips(target)
    for row in suite.MODELS:
        step, args = suite_step(row, mesh)
        (found,) = td.estimate(lambda _, made=(step, args): made, target).values()
        assert found.fits and found.flops_per_chip > 0 and not found.fallbacks, row.name


def compile_the_pallas_kernels(target):
    everywhere = NamedSharding(on_chips(target), PartitionSpec())
    nn, pallas = td.ops.nn, td.use_backend("pallas")
    masked = lambda q, k, v, bias: nn.attention(q, k, v, bias, bias > 0, softcap=30.0)
    cases = [
        (nn.softmax, [(37, 1000)], 2),
        (nn.layer_norm, [(4, 300, 768), (768,), (768,)], 2),
        (nn.rms_norm, [(300, 5000), (5000,)], 2),
        (functools.partial(nn.attention, is_causal=True), [(2, 4, 1024, 64)] * 3, 3),
        (masked, [(2, 200, 128), (1, 130, 128), (1, 130, 128), (200, 130)], 3),
    ]

    def kernels_in(fn, shapes, dtype):
        def run(*arrays):
            out, pull_back = jax.vjp(lambda *some: fn(*some, *arrays[3:]), *arrays[:3])
            return out, pull_back(out)

        arrays = [jax.ShapeDtypeStruct(shape, dtype, sharding=everywhere) for shape in shapes]
        return jax.jit(run).lower(*arrays).compile().as_text().count('custom_call_target="tpu_custom_call"')

    for dtype in (jnp.float32, jnp.bfloat16):
        for fn, shapes, count in cases:
            assert kernels_in(pallas(fn), shapes, dtype) == count, (fn, dtype)


@pytest.mark.outside
@pytest.mark.parametrize("target", ["v5e-1", "v6e-1"])
@pytest.mark.parametrize("check", [compile_the_suite, compile_the_pallas_kernels])
def test_the_tpu_compiler_takes_it(check, target):
    in_processes(check, [(target,)], **tpu_compiler())


on_a_device = pytest.mark.parametrize(
    "kernel",
    [
        pytest.param("cudnn_attention", marks=pytest.mark.gpu),
        pytest.param("splash_attention", marks=pytest.mark.tpu),
    ],
)


@on_a_device
def test_attention_is_fused_and_right_on_the_device(kernel, tmp_path, monkeypatch):
    monkeypatch.setenv("TRACEDISPATCH_CACHE_DIR", str(tmp_path))
    arrays = heads(jnp.bfloat16, 1024)
    with warnings.catch_warnings(action="error", category=td.TuningWarning):
        assert_same((fast := td.jit(both_passes))(*arrays), jax.jit(both_passes)(*arrays), 3e-2)
    assert f"by {kernel}_backward" in fast.explain()


def check_the_device(tmp_path, *options):
    status = main(["check-device", "--json", str(path := tmp_path / "device.json"), *options])
    return status, td.load_benchmark(path)


@on_a_device
def test_the_command_for_a_new_device_on_the_device(kernel, tmp_path):
    status, results = check_the_device(tmp_path)
    assert status == 0, results.notes


@pytest.mark.outside
def test_the_command_for_a_new_device(tmp_path, monkeypatch):
    monkeypatch.setattr(device, "MODELS", ("gpt-decode",))
    monkeypatch.setattr(device, "FORMS", {name: device.FORMS[name] for name in ("causal", "padded-left")})
    status, results = check_the_device(tmp_path, "--rounds", "1")
    assert status == 0, results.notes
    assert sum(note.startswith("Passed") for note in results.notes) == len(device.CHECKS)
    assert {"gpt-decode", "attention-causal"} <= {row.row for row in results.rows}
    assert any("Attention, causal: " in note and "nn::attention_backward" in note for note in results.notes)


def test_a_check_that_fails_is_kept_in_the_file_and_what_is_late_is_skipped(tmp_path, monkeypatch):
    def wrong():
        monkeypatch.setattr(device, "grad", lambda *args: lambda x, w: (x, w))
        try:
            device.gradients()
        finally:
            monkeypatch.setattr(device, "time", types.SimpleNamespace(monotonic=lambda: float("inf")))

    monkeypatch.setattr(device, "CHECKS", (wrong,))
    status, results = check_the_device(tmp_path)
    assert status == 1 and results.notes[0].startswith("FAILED wrong: Disagreement: it differs by up to")
    assert "SKIPPED gpt-train: the time was up." in results.notes
