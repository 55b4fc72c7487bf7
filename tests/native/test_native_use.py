"""Where `td.jit` uses the native kernels, and that all else holds with them."""

import functools
import os
import subprocess
import sys
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from helpers import assert_same, memory, normal
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tracedispatch as td
from tracedispatch.native import build, calls

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="these kernels are the CPU's")

X, W, B = normal(2, 80, 128), normal(128, 128, seed=1) / 11, normal(128, seed=2)
Q = (W * 300).astype(jnp.int8)


def steps_of(fn, *args, tolerance=1e-5):
    """Those of each native matmul or convolution."""
    fast = td.jit(fn)
    assert_same(fast(*args), jax.jit(fn)(*args), tolerance)
    (group,) = fast.debug_state().plans[0].groups
    return [" ".join(node.params["steps"]) for node in group.graph.nodes if "steps" in node.params]


def twice(x, w, b):
    y = x @ w + b
    return y, jax.nn.relu(y)


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x, w, b: x + jax.nn.gelu(x @ w + b), ["add gelu_tanh add"]),
        (lambda x, w, b: jax.nn.relu6(b * (x @ w.T - b)), ["sub mul relu6"]),
        (lambda x, w, b: (jax.nn.silu(x @ w) * (x @ w.T)) @ w + x, ["silu mul", "add"]),
        (lambda x, w, b: x @ w + x @ w.T, ["add"]),
        (lambda x, w, b: jnp.einsum("btd,dhk->bthk", x, w.reshape(128, 4, 32)) + b.reshape(4, 32), ["add"]),
        (twice, ["add"]),
        (lambda x, w, b: b - x @ w, []),
        (lambda x, w, b: (y := x @ w) * y, []),
        (lambda x, w, b: x @ w + x[..., :1], []),
        (lambda x, w, b: x @ w[:, :80] + b[:80, None], []),
        (lambda x, w, b: (x @ w).astype(jnp.bfloat16).astype(float) + b, []),
        (lambda x, w, b: jnp.dot(x, w, precision="BF16_BF16_F32") + b, []),
        (lambda x, w, b: x[:0] @ w + b, []),
    ],
)
def test_which_steps_join_a_matmul(fn, expected):
    assert steps_of(fn, X, W, B) == expected


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x, w, scale: x @ (w * scale), ["mul"]),
        (lambda x, w, scale: x @ (w * scale[:, None]).T, ["mul"]),
        (lambda x, w, scale: (w * scale[:, None]) @ x[0], ["mul"]),
        (lambda x, w, scale: x @ w.astype(float) * scale, ["mul"]),
        (lambda x, w, scale: x @ (w * scale[:, None]), []),  # its scales are not the columns'
    ],
)
def test_int8_weights_are_read_as_they_are(fn, expected):
    assert steps_of(fn, normal(1, 256), jnp.tile(Q, (2, 2)), normal(256)) == expected


@pytest.mark.parametrize(
    ("fn", "shapes", "is_native"),
    [
        (jnp.dot, [(2000, 100), (100,)], False),
        (jnp.dot, [(2000,), (2000, 100)], False),
        (jnp.dot, [(512,), (512, 512)], True),
        (jnp.dot, [(192, 576), (576,)], True),
        (jax.grad(lambda x, w, b: jnp.tanh(x @ w + b).sum()), [(128, 128), (128, 128), (128,)], False),
        (jnp.sort, [(256, 2)], False),
    ],
)
def test_what_xla_does_quicker_is_left_to_it(fn, shapes, is_native):
    text = td.jit(fn).lower(*(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)).as_text()
    assert ("custom_call" in text) == is_native


@pytest.mark.parametrize(("classes", "native"), [(2000, 1), (50_000, 2)])
def test_small_weights_are_streamed_if_the_others_push_them_out_of_the_cache(classes, native):
    args = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(1, 576), (576, 192), (576, classes)]]
    text = td.jit(lambda x, small, large: (x @ small, x @ large)).lower(*args).as_text()
    assert (text.count("custom_call"), text.count("stablehlo.dot_general")) == (native, 2 - native)


@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.parametrize("fn", [jax.nn.gelu, lambda x: x @ x], ids=["gelu", "matmul"])
def test_some_calls_are_worth_taking_only_with_vectors_wider_than_xlas(fn, is_wide, monkeypatch):
    monkeypatch.setattr(calls, "has_wider_vectors", lambda: is_wide)
    like = jax.ShapeDtypeStruct((500 + is_wide,) * 2, jnp.float32)  # so that no compiled kernel is shared
    assert ("custom_call" in td.jit(fn).lower(like).as_text()) == is_wide


def test_a_weight_gradient_is_not_transposed_afterwards():
    fn = jax.grad(lambda w, x: jnp.sin(x @ w).sum())
    fast, args = td.jit(fn), (normal(256, 512) / 16, normal(2, 550, 256))
    assert_same(fast(*args), jax.jit(fn)(*args))
    assert "2 x prim::matmul, by native_matmul" in fast.explain()
    assert "transpose" not in fast.lower(*args).as_text()


class Block(nnx.Module):
    def __init__(self, rngs):
        self.convs = nnx.List(
            nnx.Conv(32, 32, window, feature_group_count=groups, use_bias=groups > 1, rngs=rngs)
            for window, groups in (((3, 3), 1), ((3, 3), 32))
        )
        self.norm = nnx.BatchNorm(32, use_running_average=True, rngs=rngs)
        self.norm.mean[...], self.norm.var[...], self.norm.scale[...] = B[:32], 1 + B[32:64] ** 2, B[64:96]

    def __call__(self, x):
        return nnx.relu(x + self.convs[1](nnx.relu6(self.norm(self.convs[0](x)))))


def test_a_convolution_takes_in_its_batch_norm_and_its_residual():
    block = Block(nnx.Rngs(0))
    assert steps_of(lambda x: block(x), normal(2, 12, 12, 32)) == ["sub mul add relu6", "add add relu"]


def everything(x, w):
    """A loss that has each kind of native kernel."""
    h = linen.LayerNorm().apply({"params": {"scale": w[0], "bias": w[1]}}, x)
    heads = jax.nn.gelu(h, approximate=False).reshape(4, 128, 4, 32)
    h = jax.nn.dot_product_attention(heads, heads, heads, is_causal=True).reshape(x.shape) @ w + w[2]
    h = lax.conv_general_dilated(h, w[:3, None], (1,), "SAME", None, None, ("NWC", "WIO", "NWC"), 128)
    return optax.softmax_cross_entropy_with_integer_labels(
        9 * jnp.sort(h), jnp.arange(512).reshape(4, 128) % 7
    )


ARGS = normal(4, 128, 128), W
KERNELS = "layer_norm gelu attention matmul depthwise sort cross_entropy".split()


def test_all_kernels_run_in_both_passes():
    fast, loss = td.jit(everything), lambda *args: everything(*args).mean()
    assert_same(fast(*ARGS), jax.jit(everything)(*ARGS))
    assert [name for name in KERNELS if f"by native_{name}\n" not in fast.explain()] == []
    fast = td.jit(td.grad(loss, (0, 1)))
    assert_same(fast(*ARGS), jax.jit(jax.grad(loss, (0, 1)))(*ARGS), 1e-3)  # near-ties may sort the other way
    for name in ("layer_norm", "gelu", "attention", "cross_entropy"):
        assert f"by native_{name}_backward" in fast.explain()


TRANSFORMS = {
    "jvp": lambda f: jax.jvp(f, ARGS, ARGS),
    "grad": lambda f: jax.grad(lambda *args: f(*args).sum(), 1)(*ARGS),
    "staged grad": lambda f: jax.jit(jax.grad(lambda *args: f(*args).sum(), 1))(*ARGS),
    "vmap": lambda f: jax.vmap(f, (0, None))(jnp.stack([ARGS[0], -ARGS[0]]), W),
    "scan": lambda f: lax.map(lambda w: f(ARGS[0], w), jnp.stack([W, -W])),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_jax_transforms_them(name):
    assert_same(TRANSFORMS[name](td.jit(everything)), TRANSFORMS[name](jax.jit(everything)), 1e-3)


@pytest.mark.parametrize("by_jax", [False, True])
def test_an_export_has_none(by_jax):
    fast = td.jit(everything)
    expected = fast(*ARGS)
    assert calls.TARGET_PREFIX in fast.lower(*ARGS).as_text()
    exported = jax.export.export(jax.jit(fast))(*ARGS) if by_jax else fast.export(*ARGS)
    assert "custom_call" not in exported.mlir_module()
    assert_same(jax.export.deserialize(exported.serialize()).call(*ARGS), expected)


def test_they_are_kept_from_other_platforms_and_from_shardings_that_are_not_known():
    fast = td.jit(everything)
    for traced in (fast.trace(*ARGS), jax.jit(fast).trace(*ARGS)):
        assert calls.TARGET_PREFIX not in traced.lower(lowering_platforms=("tpu",)).as_text()
    split = jax.device_put(ARGS[0], NamedSharding(Mesh(np.array(jax.devices()[:2]), ("i",)), P("i")))
    assert calls.TARGET_PREFIX in fast.lower(split, W).as_text()
    assert calls.TARGET_PREFIX not in jax.jit(fast).lower(split, W).as_text()
    assert_same(fast(split, W), jax.jit(everything)(*ARGS))


@pytest.mark.parametrize("name", ["nn::gelu", "lax::tanh", "lax::add", "lax::dot_general"])
def test_a_users_kernel_for_a_step_is_not_passed_over(lib, name):
    fn = lambda x, w, b: jax.nn.gelu(x @ w + b)
    args = normal(512, 128), W, B
    lib.impl(name, td.Key.CPU)(lambda *arrays, **params: jnp.full((512, 128), jnp.nan, float))
    assert jnp.isnan(td.jit(fn)(*args)).all()


@pytest.mark.parametrize(
    "fn",
    [
        jnp.sort,
        functools.partial(jnp.argsort, axis=0, descending=True),
        lambda x: jnp.median(x[1:], axis=1),
        lambda x: jnp.nanquantile(x, jnp.array([0.1, 0.5]), axis=0),
        lambda x: jnp.lexsort((x[1], x[2] > 0)),
        lambda x: jnp.sort(x)[:, -200:],
        lambda x: lax.top_k(x, 300),
        lambda x: lax.top_k(x.astype(jnp.bfloat16).T, 2, axis=0),
        lambda x: jax.random.permutation(jax.random.key(0), x, axis=1),
    ],
)
def test_what_is_made_of_sorts(fn):
    x = jnp.round(9 * normal(5, 700)).at[0, ::9].set(jnp.nan)
    fast = td.jit(fn)
    jax.tree.map(
        np.testing.assert_array_equal,
        *(jax.tree.map(lambda y: y.astype(float), f(x)) for f in (fast, jax.jit(fn))),
    )
    assert "by native_" in fast.explain()


def test_the_ties_of_an_unstable_sort_are_left_to_xla():
    fast = td.jit(functools.partial(jnp.argsort, stable=False))
    fast(normal(999))
    assert "native" not in fast.explain()


def test_empty_arrays_go_to_xla():
    fn = lambda x: (jnp.sort(x, 0), lax.top_k(x, 0), x.T @ x + 1, jax.nn.gelu(x))
    assert_same(td.jit(fn)(jnp.ones((0, 700))), fn(jnp.ones((0, 700))))


def test_without_them_the_kernels_in_jax_run_and_explain_says_so(without_native):
    fast = td.jit(everything)
    assert_same(fast(*ARGS), jax.jit(everything)(*ARGS))
    assert "by native" not in fast.explain() and "by sum_of_shifts" in fast.explain()
    assert "the native ones are not used, because TRACEDISPATCH_NATIVE is off" in fast.explain()


def test_the_setting_picks_an_instruction_set(monkeypatch):
    monkeypatch.setenv(calls.SETTING, build.BASELINE)
    assert calls.chosen.__wrapped__().instruction_set == build.BASELINE
    monkeypatch.setenv(calls.SETTING, "avx1024")
    with pytest.raises(ValueError, match=f"'avx1024'. Here it can be .*{build.BASELINE} or off"):
        calls.chosen.__wrapped__()


def test_the_best_instruction_set_of_the_processor_is_chosen():
    features = np._core._multiarray_umath.__cpu_features__
    best = "avx512" if features.get("AVX512_SKX") else "avx2" if features.get("AVX2") else build.BASELINE
    cpu = Path("/proc/cpuinfo")
    has_amx = cpu.exists() and "amx_bf16" in cpu.read_text()
    assert next(iter(calls.available())) == ("amx" if has_amx else best)


def test_libraries_of_other_sources_or_damaged_ones_are_not_used(tmp_path, monkeypatch):
    monkeypatch.delenv(calls.SETTING, raising=False)
    monkeypatch.setattr(build, "LIBRARIES", tmp_path)
    monkeypatch.setattr(calls, "available", calls.available.__wrapped__)
    (tmp_path / f"{build.BASELINE}-x86_64-000000000000.so").write_text("old")
    assert "they are not built" in calls.chosen.__wrapped__()
    (tmp_path / build.file_names()[build.BASELINE]).write_text("damaged")
    assert "they cannot be loaded" in calls.chosen.__wrapped__()


@pytest.mark.outside
def test_without_a_compiler_the_wheel_is_pure_python(tmp_path):
    command = [sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, build.PACKAGE.parent]
    done = subprocess.run(
        command,
        env=os.environ | {"CXX": "no-such-compiler", "TRACEDISPATCH_REQUIRE_NATIVE": ""},
        capture_output=True,
        text=True,
    )
    assert "The native kernels are left out, because the C++ compiler no-such" in done.stdout + done.stderr
    assert [path.name.split("-", 2)[2] for path in tmp_path.glob("*.whl")] == ["py3-none-any.whl"]


def test_weak_types_keys_and_strict_promotion():
    def fn(x, w, keys):
        weak = jnp.broadcast_to(x, (300, 256))
        heads = weak.reshape(1, 300, 4, 64)
        attended = td.ops.nn.attention(*[heads.swapaxes(1, 2)] * 3)
        square = keys.reshape(16, 32)
        return lax.sort(weak), lax.top_k(weak, 256), jax.nn.gelu(weak), weak[:1] @ w + 1, attended, square.T

    args = 0.5, normal(256, 512), jax.random.split(jax.random.key(0), 512)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_same(td.jit(fn)(*args), jax.jit(fn)(*args))


def test_sizes_that_are_symbols_are_left_to_xla():
    fn = lambda x: jnp.sort(x.T @ x + B)
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 128"), jnp.float32)
    assert_same(jax.export.export(jax.jit(td.jit(fn)))(like).call(X[0]), fn(X[0]))


def test_with_64_bit_mode():
    with jax.enable_x64(True):
        fast = td.jit(everything)
        assert_same(fast(*ARGS), jax.jit(everything)(*ARGS))
        assert "by native_cross_entropy" in fast.explain()


@pytest.mark.parametrize("differentiate", [jax.grad, td.grad], ids=["jax", "td"])
def test_a_product_holds_no_slopes_from_the_forward_pass(differentiate):
    def loss(weights, x):
        for up, down in weights:
            x = x + jnp.tanh(x @ up) @ down
        return jnp.square(x).mean()

    args = [(normal(128, 512), normal(512, 128))] * 8, normal(1024, 128)
    ours, plain = td.jit(differentiate(loss)), jax.jit(jax.grad(loss))
    assert memory(ours, *args).temporary < 1.25 * memory(plain, *args).temporary
    assert "native_matmul" in ours.explain()


@pytest.mark.parametrize("shape", [(1, 4_000_000), (40_000, 256)])
def test_layer_norms_long_sums_are_accurate(shape):
    x, g = (np.random.default_rng(seed).random(shape, np.float32) for seed in (0, 1))
    normed = (x - x.mean(1, float, keepdims=True)) / np.sqrt(x.var(1, float, keepdims=True) + 1e-6)
    norm = functools.partial(td.ops.nn.layer_norm, epsilon=1e-6, fast_variance=False)
    backward = functools.partial(td.ops.nn.layer_norm_backward, epsilon=1e-6, fast_variance=False)
    fast = td.jit(lambda x, g: (norm(x, None, None), backward(g, x, None)))
    out, (_, _, dbias) = fast(x, g)
    assert "native_layer_norm_backward" in fast.explain()
    np.testing.assert_allclose(out, normed, rtol=0, atol=1e-6)
    np.testing.assert_allclose(dbias, g.sum(0, float), rtol=5e-7)


@pytest.mark.parametrize(("is_amd", "expected"), [(True, "avx512_bf16"), (False, "avx512")])
def test_bfloat16_instructions_are_the_default_only_where_they_gain(is_amd, expected, monkeypatch):
    library = lambda name: types.SimpleNamespace(instruction_set=name, gains_by_bfloat16=lambda: is_amd)
    monkeypatch.setattr(
        calls, "available", lambda: {name: library(name) for name in ("avx512", "avx512_bf16")}
    )
    monkeypatch.delenv(calls.SETTING, raising=False)
    assert calls.chosen.__wrapped__().instruction_set == expected
