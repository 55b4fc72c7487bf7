"""The kernels for convolution, pooling, products and sorting, each against the plain lowering."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_same, normal, picker, seeds
from jax import lax

import tracedispatch as td
from tracedispatch.compile.kernel_selection import offer_to_kernels
from tracedispatch.dispatch.kernel_selection import insisting
from tracedispatch.nn.convolution import cpu as cpu_convolution

pytestmark = [
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="these kernels are the CPU's"),
    pytest.mark.usefixtures("without_native"),
]


def spoiled(rng, array):
    flat = np.array(array).ravel()
    flat[rng.integers(flat.size, size=2)] = rng.permutation([np.nan, np.inf, -np.inf])[:2]
    return jnp.asarray(flat.reshape(array.shape))


def kernels_for(fn, *args):
    """For each call in `fn` that has kernels: its inputs' types, its plain form, and those kernels."""
    for node in offer_to_kernels(td.trace(fn, *args), td.Key.CPU).nodes:
        entries = node.op.dispatch_table()[td.Key.CPU]
        if entries[0].kind == "kernel":

            def run(entry, *arrays, node=node):
                args, params = node.op.unpack(arrays, node.params)
                with insisting():
                    out = entry.fn(*args, **params)
                return None if out is NotImplemented else out

            named = {e.name: jax.jit(functools.partial(run, e)) for e in entries if e.kind == "kernel"}
            plain = jax.jit(functools.partial(run, entries[-2]))
            yield [atom.aval for atom in node.inputs], plain, named


def convolution(seed):
    rng, pick = picker(seed)
    rank, groups = pick(1, 2, 2), pick(1, 2, 3, 3)
    features, outputs = groups * pick(1, 1, 2), groups * pick(1, 1, 2)
    each = lambda *options: tuple(pick(*options) for _ in range(rank))
    window, dilation, strides = each(1, 2, 3, 3, 4), each(1, 1, 2), each(1, 1, 2, 3)
    space = [(size - 1) * step + pick(2, 3, 6) for size, step in zip(window, dilation)]
    padding = pick("SAME", "VALID", each((0, 1), (2, 0), (-1, 2), (5, 5)))
    spread = None if isinstance(padding, str) else each(1, 2, 3)
    shapes = (pick(1, 2, 3), features, *space), (outputs, features // groups, *window)
    numbers = lax.ConvDimensionNumbers(*(tuple(map(int, rng.permutation(rank + 2))) for _ in range(3)))
    x, w = (normal(*shape).transpose(np.argsort(spec)) for shape, spec in zip(shapes, numbers))
    return (
        lambda x, w: lax.conv_general_dilated(x, w, strides, padding, spread, dilation, numbers, groups),
        x,
        w,
    )


def with_gradients(fn):
    def both(*args):
        out, pull_back = jax.vjp(fn, *args)
        return out, pull_back(jnp.cos(out))

    return both


def zeroed(array):
    return jnp.where(jnp.isfinite(array), array, jnp.nan)


@pytest.mark.parametrize("seed", seeds(3, 120))
def test_convolutions_and_their_gradients(seed):
    fn, *args = convolution(seed)
    rng, taken = np.random.default_rng(seed), 0
    for types, plain, kernels in kernels_for(with_gradients(fn), *args):
        x, w = (normal(*aval.shape, seed=seed) for aval in types)
        bad_x, bad_w = spoiled(rng, x), spoiled(rng, w)
        for name, kernel in kernels.items():
            if (got := kernel(x, w)) is not None:
                taken += 1
                assert_same(got, plain(x, w))
                assert_same(zeroed(kernel(bad_x, w)), zeroed(plain(bad_x, w)))
                # A weight that is not finite spoils all that it meets. XLA's own ways differ on whether
                # it meets the padding, so there the value of the other terms is right too.
                met = plain(jnp.ones_like(x), (~jnp.isfinite(bad_w)).astype(w.dtype)) > 0
                got, others = kernel(x, bad_w), plain(x, jnp.where(jnp.isfinite(bad_w), bad_w, 0))
                assert not jnp.isfinite(got)[met].any(), name
                assert_same(jnp.where(jnp.isfinite(got), got, others), others)
    assert taken >= 3
    assert_same(td.jit(with_gradients(fn))(*args), jax.jit(with_gradients(fn))(*args))


X, W = normal(2, 7, 6, 4), normal(3, 3, 1, 4, seed=1)


def conv(x, w, strides=(1, 1), **options):
    groups = x.shape[-1] // w.shape[2]
    return lax.conv_general_dilated(
        x, w, strides, "SAME", None, None, ("NHWC", "HWIO", "NHWC"), groups, **options
    )


def chosen(fn, *args, tolerance=1e-5, eager=False):
    fast = td.jit(fn)
    assert_same(fast(*args), (fn if eager else jax.jit(fn))(*args), tolerance)
    lines = (line.split(", by ")[1] for line in fast.explain().splitlines() if ", by " in line)
    return {name for line in lines for name in line.split(" or ")} - {"its decomposition"}


@pytest.mark.parametrize(
    ("fn", "args", "expected"),
    [
        (conv, (X, W), {"sum_of_shifts"}),
        (jax.grad(lambda *a: conv(*a, (2, 2)).std(), (0, 1)), (X, W), {"sum_of_shifts", "sum_of_windows"}),
        (td.grad(lambda *a: conv(*a).std(), (0, 1)), (X, W), {"sum_of_shifts", "sum_of_windows"}),
        (lambda x, w: lax.map(lambda _: conv(x, w), jnp.ones(9)), (X, W), {"sum_of_shifts"}),
        (
            with_gradients(conv),
            (X, normal(1, 1, 4, 3)),
            {"product_of_patches", "sum_of_products", "product_of_windows"},
        ),
        (conv, (normal(2, 5, 5, 10), normal(3, 3, 5, 6)), {"product_of_patches"}),
        (conv, (X, normal(3, 3, 4, 4)), set()),
        (conv, (X, normal(15, 15, 1, 4)), set()),
        (conv, ((X * 3).astype(int), (W * 3).astype(int)), set()),
        (conv, (X * 1j, W + 1j), set()),
        (conv, (X[:0], W), set()),
        (
            functools.partial(conv, preferred_element_type="float32"),
            [a.astype("bfloat16") for a in (X, W)],
            set(),
        ),
    ],
)
def test_which_kernel_a_convolution_gets(fn, args, expected):
    assert chosen(fn, *args) == expected


def test_large_inputs_are_not_copied_whole(monkeypatch):
    monkeypatch.setattr(cpu_convolution, "_MOST_COPIED", 4000)
    assert chosen(conv, normal(5, 4, 3, 12), normal(3, 3, 6, 2)) == {"product_of_patches"}
    monkeypatch.setattr(cpu_convolution, "_MOST_PADDED", 0)
    assert chosen(functools.partial(conv, strides=(2, 3)), normal(2, 8, 2, 4), normal(4, 5, 1, 8))


@pytest.mark.parametrize("seed", seeds(3, 120))
def test_shifts_of_an_input_without_a_padded_copy(seed, monkeypatch):
    monkeypatch.setattr(cpu_convolution, "_MOST_PADDED", 0)
    monkeypatch.setattr(cpu_convolution, "_compiled", cpu_convolution._run)  # which may hold a copying trace
    fn, x, w = convolution(seed)
    ((_, plain, kernels),) = kernels_for(fn, x, w)
    for each in (x, spoiled(np.random.default_rng(seed), x)):
        assert_same(zeroed(kernels["sum_of_shifts"](each, w)), zeroed(plain(each, w)))


def test_bfloat16_sums_in_float32():
    x, w = (a.astype(jnp.bfloat16) for a in (X, W))
    assert_same(td.jit(conv)(x, w), conv(x.astype(float), w.astype(float)).astype(jnp.bfloat16), 2**-8)


def test_jax_transforms_the_kernels():
    fn = lambda x, w: with_gradients(lambda x, w: nnx.max_pool(conv(x, w), (2, 2), (2, 2)))(x, w)[1][1]
    transformed = lambda f: (
        jax.jvp(f, (X, W), (X, W)),
        jax.vmap(jax.grad(lambda x: f(x, W).std()))(X[:, None]),
    )
    assert_same(transformed(td.jit(fn)), transformed(jax.jit(fn)), 1e-4)


def test_the_kernels_are_kept_from_other_platforms_and_give_way_to_the_users(lib):
    fn = with_gradients(conv)
    text = lambda platform: td.jit(fn).trace(X, W).lower(lowering_platforms=(platform,)).as_text()
    assert [text(platform).count("stablehlo.convolution") for platform in ("cpu", "tpu")] == [0, 3]
    lib.impl(td.ops.lax.conv_general_dilated, td.Key.CPU)(lambda x, w, **params: jnp.zeros_like(x))
    assert not td.jit(conv)(X, normal(1, 1, 4, 4)).any() and not td.jit(conv)(X, W).any()


@pytest.mark.optimised
@pytest.mark.parametrize("seed", seeds(4, 80))
def test_pooling_gradients(seed):
    rng, pick = picker(seed)
    each = lambda *options: (pick(*options), pick(*options))
    window, strides, padding = each(2, 2, 3), each(1, 2, 2, 3), pick("SAME", "VALID", each((0, 1), (2, 2)))
    x = jnp.round(normal(2, *each(3, 4, 7), 2, seed=seed, dtype=pick(jnp.float32, jnp.float32, jnp.bfloat16)))
    for pool in (nnx.max_pool, nnx.avg_pool):
        calls = list(kernels_for(with_gradients(lambda x, pool=pool: pool(x, window, strides, padding)), x))
        types, plain, kernels = calls[-1]
        (kernel,), g = kernels.values(), jnp.round(4 * normal(*types[0].shape)).astype(x.dtype)
        for args in ((g, x), (g, spoiled(rng, x)), (spoiled(rng, g), x), (g, jnp.full_like(x, -jnp.inf))):
            assert_same(kernel(*args[: len(types)]), plain(*args[: len(types)]))


def test_which_kernel_a_pooling_gradient_gets():
    gradient = lambda pool, *how: jax.grad(lambda x: (pool(x, *how) ** 2).sum())
    assert chosen(gradient(nnx.max_pool, (2, 2), (2, 2)), X) == {"select_by_slices"}
    assert chosen(gradient(nnx.avg_pool, (3, 3), (2, 2)), X) == {"sum_of_slices"}
    assert not chosen(gradient(nnx.max_pool, (8, 8), None, "SAME"), X)
    assert not chosen(gradient(nnx.min_pool, (2, 2)), X)


def scores(seed, dtype=jnp.float32):
    """With ties, both zeros, both infinities and NaNs of both signs. Some rows have little else."""
    rng = np.random.default_rng(seed)
    odd = rng.choice([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1e-42], (4, 131))
    rows = np.where(rng.random((4, 131)) < [[0.02], [0.1], [0.9], [0]], odd, rng.integers(-9, 9, (4, 131)))
    return jnp.asarray([*rows, rng.choice([0.0, -0.0, 1e-42], 131)], dtype)


SORTS = {
    "last": lambda x: jnp.sort(x)[:, -9:],
    "first": lambda x: jnp.sort(x)[..., 2:30:3],
    "one": lambda x: jnp.sort(x)[:, -7],
    "two uses": lambda x: (y := jnp.sort(x))[:, -2:] - y[:, -20, None],
    "descending": lambda x: jnp.sort(x, descending=True)[:, :9],
    "reversed": lambda x: jnp.argsort(x)[:, ::-1][:, :25],
    "indices": lambda x: jnp.argsort(x.T, axis=0)[:25],
    "a row": lambda x: jnp.argsort(-x[2], descending=True)[:5],
    "gradient": jax.grad(lambda x: (jnp.sort(x)[:, -9:] * jnp.arange(9)).sum().astype(float)),
}


@pytest.mark.parametrize("dtype", [jnp.float32, pytest.param(jnp.bfloat16, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", SORTS)
def test_the_end_of_a_sort(name, dtype):
    fast, plain = td.jit(SORTS[name]), jax.jit(SORTS[name])
    for seed in range(10):
        got, expected = fast(x := scores(seed, dtype)), plain(x)
        assert_same(got, expected)
        np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))
    assert name == "gradient" or "by_top_k" in fast.explain()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jnp.sort(x)[:, 60:70],
        lambda x: (y := jnp.sort(x))[:, :3] + y[:, -3:],
        lambda x: (y := jnp.sort(x), y[:, :3]),
        lambda x: jnp.sort(x)[:2],
        lambda x: jnp.lexsort((x[0], x[3]))[:3],
        lambda x: jnp.sort(x[:, :20])[:, :3],
        lambda x: jnp.sort(x[3].astype(int))[:3],
    ],
)
def test_other_sorts_are_left_alone(fn):
    assert not chosen(fn, scores(0))


@pytest.mark.parametrize("widths", [(33, 70), (70, 33)])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_dense_layers_weight_gradient(widths, dtype):
    layer = lambda x, w: jnp.dot(x, w, precision=("default", "highest"))
    fn = lambda x, g: jax.vjp(functools.partial(layer, x), jnp.zeros(widths, dtype))[1](g)
    x, g = (spoiled(np.random.default_rng(n), normal(3, 25, n, dtype=dtype)) for n in widths)
    tolerance = 1e-5 if dtype is jnp.float32 else 2**-8
    # In bfloat16, `jax.jit` of JAX 0.11.2 is 1.5% from the exact sum here. Eager JAX rounds only the result.
    assert chosen(fn, x, g, tolerance=tolerance, eager=True) == {"narrow_operand_first"}
    assert not chosen(fn, x[:, :2], g[:, :2], tolerance=tolerance)
