"""Each C++ kernel against plain JAX, on every instruction set that the machine has, and at any size.

`make test-sanitized` runs this file on libraries that were built with the sanitizers.
"""

import contextlib
import functools
import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from helpers import assert_same, picker, seeds
from jax import lax

import tracedispatch as td
from tracedispatch.native import build, calls
from tracedispatch.nn.activations import native as activations
from tracedispatch.nn.attention import native as attention
from tracedispatch.nn.convolution import native as convolution
from tracedispatch.nn.convolution.geometry import described
from tracedispatch.nn.experts import ragged
from tracedispatch.nn.losses import native as losses
from tracedispatch.nn.norms import native as norms
from tracedispatch.nn.products import epilogues, int4, int8
from tracedispatch.nn.products.native import multiply
from tracedispatch.nn.slice_updates import native as slice_updates
from tracedispatch.nn.sorting import native as sorting

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="these kernels are the CPU's")
BF16, F32 = jnp.bfloat16, jnp.float32
nn = td.ops.nn
# For the whole process, since XLA takes only one library's handler under each name.
if folder := os.environ.get("SANITIZED_KERNELS"):
    build.LIBRARIES = Path(folder)


def libraries():
    found = calls.available()
    assert found, "The native kernels are not built. Install the package where there is a C++ compiler."
    return found.values()


def check(kernel, plain, *cases, tolerance=1e-5, compare=None):
    """For each tuple of arguments. They are buffers of their own, so the sanitizer knows their bounds."""
    plain = jax.jit(plain)
    expected = [plain(*args) for args in cases]
    for library in libraries():
        with mock.patch.object(calls, "chosen", lambda library=library: library):
            run = jax.jit(lambda *args: kernel(*args))
            text = run.lower(*cases[0]).as_text()
            assert (
                library.instruction_set in text or not np.asarray(expected[0]).any()
            )  # no tap meets the input
            for args, wanted in zip(cases, expected):
                (compare or functools.partial(assert_close, tolerance=tolerance))(run(*args), wanted)


def assert_close(got, expected, tolerance):
    """Whether a spoiled sum is infinite or NaN depends on the order of its terms."""
    spoiled = lambda x: np.where(np.isfinite(x), x, np.nan).astype(x.dtype)
    assert_same(
        *(jax.tree.map(lambda x: spoiled(np.asarray(x)), each) for each in (got, expected)), tolerance
    )


def assert_identical(got, expected):
    for a, b in zip(got, expected, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = (
            np.asarray(x, float if jnp.issubdtype(x.dtype, jnp.floating) else None)
            for x in map(np.asarray, (a, b))
        )
        np.testing.assert_array_equal(a, b)
        np.testing.assert_array_equal(np.signbit(a[a == 0]), np.signbit(b[a == 0]))


def random(rng, *shape, dtype=F32):
    return (rng.normal(size=shape) * (40 if dtype == jnp.int8 else 1)).astype(dtype)


def spoiled(rng, args, index):
    bad = np.array(args[index])
    bad.flat[rng.integers(bad.size)] = rng.choice([np.nan, np.inf, -np.inf])
    return (*args[:index], bad, *args[index + 1 :])


def wide(*arrays):
    return [x if x is None or x.dtype == bool else x.astype(F32) for x in arrays]


def tolerance_of(dtype):
    return 2**-7 if dtype == BF16 else 1e-5


def random_steps(rng, shape, dtype):
    steps = [str(step) for step in rng.choice(epilogues.STEPS, rng.integers(4))]
    shapes = [
        shape[-1:] if rng.random() < 0.5 else shape for step in steps if step not in epilogues.ACTIVATIONS
    ]
    return steps, [random(rng, *each, dtype=dtype) for each in shapes]


@pytest.mark.parametrize("seed", seeds(24, 400))
def test_matmul(seed):
    rng, pick = picker(seed)
    few = seed % 2
    rows = pick(1, 1, 2, 4, 5, 11, 12) if few else pick(1, 13, 48, 49, 131)
    batch, depth, columns = 1 if few else pick(1, 1, 3), pick(1, 7, 64, 385, 803), pick(1, 15, 64, 97, 531)
    flips = pick(0, 0, 1), pick(0, 1)
    dtype = pick(F32, F32, BF16)
    left = random(rng, batch, *(rows, depth)[:: 1 - 2 * flips[0]], dtype=pick(dtype, dtype, jnp.int8))
    right = random(rng, batch, *(depth, columns)[:: 1 - 2 * flips[1]], dtype=(F32, BF16, jnp.int8)[seed % 3])
    # An int8 operand comes with a scale. Without it, relu6 would keep only the sums whose terms cancel.
    if jnp.int8 in (left.dtype, right.dtype):
        left, right = (x if x.dtype == jnp.int8 else (x / 64).astype(x.dtype) for x in (left, right))
    numbers = ((2 - flips[0],), (1 + flips[1],)), ((0,), (0,))
    steps, operands = random_steps(rng, (batch, rows, columns), dtype)
    args = left, right, *operands
    check(
        lambda left, right, *operands: multiply(left, right, numbers, dtype, steps, operands),
        lambda *args: epilogues.apply_steps(
            lax.dot_general(*wide(*args[:2]), numbers), steps, args[2:]
        ).astype(dtype),
        args,
        *(spoiled(rng, args, i) for i, x in enumerate(args) if x.dtype != jnp.int8),
        tolerance=3 * tolerance_of(dtype),
    )


@pytest.mark.parametrize("seed", seeds(12, 300))
def test_int4_matmul(seed):
    rng, pick = picker(seed)
    transposed, dtype = bool(seed % 2), pick(F32, F32, BF16)
    rows = pick(13, 49, 131) if seed % 3 == 0 else pick(1, 1, 2, 7, 12)
    batch, groups, words, columns = (
        pick(1, 1, 3),
        pick(1, 5, 26),
        pick(1, 3, 4, 8),
        pick(1, 15, 97, 531, 2100),
    )
    codes = rng.integers(2**32, size=(batch, groups * words, columns), dtype=np.uint32)
    scales, offsets = (random(rng, batch, groups, columns, dtype=BF16) for _ in range(2))
    x = random(rng, batch, rows, columns if transposed else 8 * groups * words, dtype=dtype)
    options, args = {"transposed": transposed, "precision": None, "dtype": None}, (x, codes, scales, offsets)

    def plain(x, *weight):
        weight = int4.unpacked(*weight, 1)
        return (x.astype(F32) @ (weight.mT if transposed else weight)).astype(dtype)

    kernel = functools.partial(int4.native_int4_matmul, **options)
    check(kernel, plain, args, *(spoiled(rng, args, i) for i in (0, 2, 3)), tolerance=tolerance_of(dtype))


@pytest.mark.parametrize("words", [4, 12])
def test_int4_matmul_of_one_row_is_as_exact_as_float32(words):
    """Its inputs become three bytes each. The first cases have the largest sums of each of those."""
    rng = np.random.default_rng(0)
    codes = rng.integers(2**32, size=(2, 5 * words, 2100), dtype=np.uint32)
    codes[..., :9] = 2**32 - 1
    scales = random(rng, 2, 5, 2100, dtype=BF16)
    weight = codes, scales, (-7.5 * scales).astype(BF16)
    x = random(rng, 2, 1, 40 * words)
    even = [np.full_like(x, each / 2**21) for each in (2**22 - 0.25, 0.25 - 2**22, 0x3F7F7F, 0x3F8080, 0)]
    uneven = [x, x * 2.0**-90, x * 2.0**100, x * np.exp(4 * random(rng, *x.shape))]
    exact = np.asarray(int4.unpacked(*weight, 1), np.float64)
    options = {"transposed": False, "precision": None, "dtype": None}
    for library in libraries():
        with mock.patch.object(calls, "chosen", lambda library=library: library):
            run = jax.jit(lambda *args: int4.native_int4_matmul(*args, **options))
            for row in even + uneven:
                wanted = row @ exact
                ours, plain = (
                    abs(np.asarray(y) - wanted).max() for y in (run(row, *weight), jnp.matmul(row, exact))
                )
                assert ours <= 2 * plain + 2**-20 * abs(wanted).max()
            for bad in (np.nan, np.inf):
                row = np.where(np.arange(x.size).reshape(x.shape) == 37, F32(bad), x)
                assert np.isfinite(run(row, *weight)).mean((1, 2)).tolist() == [0, 1]


@pytest.mark.parametrize("seed", seeds(12, 300))
def test_int8_matmul(seed):
    """A row whose rotated elements are whole numbers up to 127, times a power of two, is rounded exactly."""
    rng, pick = picker(seed)
    transposed, rounds, dtype = bool(seed % 2), seed % 6 < 5, pick(F32, F32, BF16)
    batch, rows = pick(1, 1, 3), pick(1, 6, 12) if seed % 3 == 0 else pick(7, 13, 49, 301)
    depth, columns = pick(1, 7, 24, 96, 192, 802, 1600), pick(1, 15, 48, 64, 98, 576, 1088)
    blocks = [pick(np.gcd(size, 64), np.gcd(size, 64), np.gcd(size, 4)).item() for size in (depth, columns)]
    whole = rng.integers(-127, 128, (batch, rows, depth)).astype(F32)
    whole[..., 0] = 127
    whole *= rng.choice([0, 0.25, 1, 1, 8], (batch, rows, 1))
    whole[..., 1:] += (abs(whole[..., 1:]) < abs(whole[..., :1]) / 2) * whole[..., :1] / 127 / 4
    scales = np.ldexp(rng.choice([-1, 1], (batch, depth)), rng.integers(-9, -6, (batch, depth))).astype(dtype)
    x = np.asarray(int8.rotated(whole, blocks[0]) / scales[:, None].astype(F32) / 2**14)
    codes = rng.integers(-128, 128, (batch, *(depth, columns)[:: 1 - 2 * transposed]), np.int8)
    steps, operands = random_steps(rng, (batch, rows, columns), dtype)
    outer = (random(rng, batch, columns) / blocks[0] / (depth * blocks[1]) ** 0.5).astype(dtype)
    args = x, codes, scales, outer, *operands
    options = {"blocks": tuple(blocks), "transposed": transposed, "rounds": rounds}
    check(
        lambda *a: int8.native_int8_matmul(*a[:4], a[4:], epilogues.numbered(steps), **options, dtype=dtype),
        lambda *a: epilogues.apply_steps(
            decomposed(nn.int8_matmul, *a[:4], **options, dtype=None), steps, a[4:]
        ).astype(dtype),
        args,
        *(spoiled(rng, args, i) for i in (0, 0, 2, 3)),
        tolerance=3 * tolerance_of(dtype),
    )


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_a_row_that_is_not_finite_gives_nan_in_int8_even_after_a_relu(bad):
    rng, options = np.random.default_rng(0), {"blocks": (1, 1), "transposed": False, "rounds": True}
    x, codes = random(rng, 1, 13, 8), rng.integers(-128, 128, (1, 8, 48), np.int8)
    x[0, 5, 3] = bad
    relu = epilogues.numbered(["relu"])
    kernel = lambda *args: int8.native_int8_matmul(*args, [], relu, **options, dtype=F32)
    compare = lambda got, _: np.testing.assert_array_equal(np.isnan(got[0]).all(1), np.arange(13) == 5)
    check(kernel, lambda x, *_: x, (x, codes, np.ones((1, 8), F32), np.ones((1, 48), F32)), compare=compare)


@pytest.mark.parametrize("depth", [2**17, 2**17 + 4096])
def test_the_largest_sums_of_codes_do_not_overflow(depth):
    x, codes = np.full((1, 7, depth), 127, BF16), np.tile(np.int8([-128, 127]), (1, depth, 1))
    args = x, codes, np.ones((1, depth), F32), np.ones((1, 2), F32)
    options = {"blocks": (1, 1), "transposed": False, "rounds": True, "dtype": "float32"}

    def compare(*results):
        for each in results:
            np.testing.assert_allclose(each[0, 0], [-128 * 127 * depth, 127 * 127 * depth], 1e-3)

    kernel = functools.partial(int8.native_int8_matmul, **options)
    check(kernel, functools.partial(decomposed, nn.int8_matmul, **options), args, compare=compare)


@pytest.mark.parametrize(
    "sizes",
    [(4200, 400, 70), (3, 70_001, 33), (2, 33, 70_001), (1, 99, 4099), (1, 2050, 8200), (20, 30_000, 20)],
)
@pytest.mark.parametrize("axis", [0, 1])
def test_large_matmuls_of_integers_are_exact(sizes, axis):
    rng, numbers = np.random.default_rng(0), (((1,), (axis,)), ((), ()))
    left, right = (
        rng.integers(-3, 4, shape).astype(F32) for shape in (sizes[:2], sizes[1:][:: 1 - 2 * axis])
    )
    check(
        lambda *a: multiply(*a, numbers, F32),
        lambda *a: lax.dot_general(*a, numbers),
        (left, right),
        tolerance=0,
    )


@pytest.mark.parametrize("seed", seeds(8, 64))
def test_matmuls_that_amx_takes_in_parts(seed):
    rng, pick = picker(seed)
    rows, depth, columns = pick(65, 131, 160), pick(257, 803), pick(130, 531)
    flips, dtypes = (seed % 2, seed // 2 % 2), [(F32, F32), pick((F32, BF16), (BF16, F32), (F32, jnp.int8))]
    shapes = (rows, depth)[:: 1 - 2 * flips[0]], (depth, columns)[:: 1 - 2 * flips[1]]
    args = [random(rng, *shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes[seed // 4 % 2])]
    numbers = ((1 - flips[0],), (flips[1],)), ((), ())
    check(
        lambda *args: multiply(*args, numbers, F32),
        lambda *args: lax.dot_general(*wide(*args), numbers),
        args,
        *(spoiled(rng, args, i) for i, x in enumerate(args) if x.dtype != jnp.int8),
    )


@pytest.mark.parametrize("exponents", [(-3, 3), (-126, -100), (-126, 127), (100, 127)])
def test_a_matmul_keeps_every_bit_of_float32_at_any_magnitude(exponents):
    rng, numbers = np.random.default_rng(0), (((1,), (0,)), ((), ()))
    x = np.ldexp(rng.uniform(1, 2, (160, 160)), rng.integers(*exponents, (160, 160))).astype(F32)
    x[3, 5] = np.inf if exponents[1] > 100 else 0
    identity = np.eye(160, dtype=F32)
    check(
        lambda *args: [multiply(*args, numbers, F32)],
        lambda *args: [lax.dot_general(*args, numbers)],
        (x, identity),
        (identity, x),
        compare=assert_identical,
    )


@pytest.mark.parametrize(("rows", "depth", "columns"), [(48, 20_000, 96), (1, 100_000, 48)])
def test_a_long_sum_is_as_accurate_as_float32_allows(rows, depth, columns):
    rng, numbers = np.random.default_rng(0), (((1,), (0,)), ((), ()))
    left, right = rng.random((rows, depth)).astype(F32), rng.random((depth, columns)).astype(F32)
    exact = left.astype(float) @ right.astype(float)
    compare = lambda got, _: np.testing.assert_allclose(got, exact, rtol=1e-6)
    check(lambda *args: multiply(*args, numbers, F32), jnp.matmul, (left, right), compare=compare)


def attention_problem(seed):
    rng, pick = picker(seed)
    lead = pick((), (2,), (2, 3), (1, 2, 2), (2, 1, 2, 2))
    some = lambda: tuple(pick(1, size) for size in lead)[pick(0, 0, 1) :]
    shared = tuple(pick(1, size, size) for size in lead)
    rows, keys = pick((1, 70), (5, 1), (49, 49), (100, 37), (97, 211), (401, 401))
    depth, features, dtype = pick(1, 7, 16, 72), pick(1, 9, 64, 81), pick(F32, F32, F32, BF16)
    shapes = (*lead, rows, features), (*lead, rows, depth), (*shared, keys, depth), (*shared, keys, features)
    fill = pick(-np.inf, -1e9, -1e4, -2.0, float(jnp.finfo(F32).min))
    distance = np.arange(rows)[:, None] - np.arange(keys)
    masks = [
        rng.random((*some(), rows, keys)) < 0.7,
        rng.random((*some(), rows, 1)) < 0.9,
        np.arange(keys) < rng.integers(keys + 1, size=(*some(), 1, 1)),  # padding
        np.arange(keys) >= keys // 2,  # on the left
        abs(distance) < 20,  # a sliding window
        distance > 3,  # the first rows see nothing
    ]
    as_bias = np.where(pick(*masks), 0, fill).astype(F32)
    bias = pick(
        None, None, as_bias, as_bias, random(rng, *some(), pick(1, rows), pick(1, keys, keys), dtype=dtype)
    )
    mask = pick(None, pick(*masks))
    settings = attention._Settings(
        pick(1, -1, 1) * depth**-0.5, fill, pick(None, None, 1.5, 50.0), seed % 2 == 0
    )
    return rng, settings, (*(random(rng, *shape, dtype=dtype) for shape in shapes), bias, mask)


def check_attention(settings, *cases, tolerance=1e-5):
    def kernel(grad, *arrays):
        out = attention.forward.__wrapped__(settings, *arrays)
        return out, attention.backward.__wrapped__(settings, grad, *arrays)

    def plain(*args):
        (grad, *arrays), params = wide(*args), settings._asdict() | {"precision": None}
        del params["gain"]
        pulled = decomposed(nn.attention_backward, grad, *arrays, **params)
        out = decomposed(nn.attention, *arrays, **params).astype(args[1].dtype)
        return out, [each.astype(like.dtype) for each, like in zip(pulled, args[1:])]

    first = []

    def compare(got, expected):
        assert_close(got[0], expected[0], tolerance)
        assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, expected)
        # A cotangent may be zero but for rounding, and may be all that a NaN has spared. So all are
        # measured on one scale, together with those of the first case.
        first.extend(() if first else expected[1])
        flat = lambda arrays: np.concatenate([np.asarray(x, F32).ravel() for x in (*arrays, *first)])
        assert_close(flat(got[1]), flat(expected[1]), tolerance)

    check(kernel, plain, *cases, compare=compare)


@pytest.mark.parametrize("seed", seeds(20, 400))
def test_attention_and_its_gradient(seed):
    rng, settings, args = attention_problem(seed)
    cases = [spoiled(rng, args, index) for index in range(5) if args[index] is not None]
    # Where all of a row's logits have 10,000 added, float32 keeps three of their decimals.
    is_coarse = args[4] is not None and settings.fill == -1e4
    check_attention(settings, args, *cases, tolerance=max(2 * tolerance_of(args[1].dtype), 2e-3 * is_coarse))


@pytest.mark.parametrize("seed", seeds(8, 160))
def test_attention_with_few_queries(seed):
    rng, pick = picker(seed)
    rows, keys, dtype = 1 + seed % 8, pick(1, 13, 64, 333), pick(F32, BF16)
    lead, depth, features = pick((1, 37), (3, 5), (2, 2, 3)), pick(7, 64, 88), pick(1, 64, 81)
    shared = (*lead[:-1], pick(1, lead[-1]))
    shapes = (*lead, rows, features), (*lead, rows, depth), (*shared, keys, depth), (*shared, keys, features)
    bias, mask = pick(None, random(rng, *lead, 1, keys)), pick(None, rng.random((rows, keys)) < 0.7)
    settings = attention._Settings(depth**-0.5, pick(-np.inf, -1e9), pick(None, 1.5), seed % 3 == 0)
    args = *(random(rng, *shape, dtype=dtype) for shape in shapes), bias, mask
    cases = [spoiled(rng, args, index) for index in (1, 2, 3)]
    check_attention(settings, args, *cases, tolerance=2 * tolerance_of(dtype))


@pytest.mark.parametrize("seed", seeds(8, 200))
def test_update_slice(seed):
    rng, pick = picker(seed)
    shape = pick((), (9,), (2, 40, 3, 8), (3, 1, 50), (70, 1000))
    part, dtype = [pick(1, size, size, (size + 1) // 2) for size in shape], pick(F32, BF16)
    x, update = random(rng, *shape, dtype=dtype), random(rng, *part, dtype=dtype)
    starts = lambda: [np.int32(pick(0, size // 3, size, -1, 2**31 - 1)) for size in shape]
    both = lambda fn: lambda x, *rest: (fn(x, *rest), x)  # the array is still needed, and must not change
    kernel, plain = both(slice_updates.native_update_slice), both(slice_updates.update_slice)
    check(kernel, plain, *((x, update, starts()) for _ in range(4)), compare=assert_identical)


@pytest.mark.parametrize("seed", seeds(6, 200))
def test_attention_in_ranges(seed):
    rng, settings, (grad, q, k, v, bias, _) = attention_problem(seed)
    pick, rows, keys = picker(seed + 1000)[1], np.arange(q.shape[-2])[:, None], np.arange(k.shape[-2])[None]
    lead = tuple(pick(1, size) for size in q.shape[:-2])
    shift = rng.integers(-30, 30, (*lead, 1, 1))
    sets = [
        (keys, rows - 20, rows + pick(0, 40)),
        ((keys + shift) // 50, rows // 50, rows // 50),
        (rng.integers(-3, 3, keys.shape), rng.integers(-4, 1, rows.shape), np.full(rows.shape, 2**31 - 1)),
        (keys < shift + 40, np.ones((1, 1)), np.ones((1, 1))),
    ]
    ranges, mask = [], True
    for labels, low, high in (sets[i] for i in rng.permutation(4)[: pick(1, 1, 2, 3)]):
        ranges += [labels.astype(np.int32), np.concatenate([low, high], -1).astype(np.int32)]
        mask = mask & (low <= labels) & (labels <= high)

    def run(grad, q, k, v, bias, mask, ranges):
        out = attention.forward.__wrapped__(settings, q, k, v, bias, mask, None, ranges)
        return [out, *attention.backward.__wrapped__(settings, grad, q, k, v, bias, mask, None, ranges)]

    # The dense mask's kernel is checked against plain JAX above, and must give the very same bits.
    cases = [(grad, q, k, v, bias), spoiled(rng, (grad, q, k, v, bias), 3)]
    for library, args in itertools.product(libraries(), cases):
        with mock.patch.object(calls, "chosen", lambda library=library: library):
            ranged, dense = jax.jit(lambda *a: (run(*a[:5], None, a[6]), run(*a[:6], ())))(
                *args, mask, ranges
            )
            assert_identical(ranged, dense)


@pytest.mark.parametrize("queries", [1, 2, 9])
def test_attention_stays_accurate_over_many_keys(queries):
    rng = np.random.default_rng(0)
    q, k, v = random(rng, queries, 4), random(rng, 2**18, 4), random(rng, 2**18, 4) + 3
    exact = scipy.special.softmax(q.astype(float) @ k.T.astype(float) / 2, -1) @ v
    kernel = functools.partial(attention.forward.__wrapped__, attention._Settings(0.5, -np.inf, None, False))
    compare = lambda got, _: np.testing.assert_allclose(got, exact, rtol=3e-7)
    check(kernel, lambda *a: a[0], (q, k, v, None, None), compare=compare)


def test_a_shared_bias_gets_an_accurate_gradient_from_many_queries():
    rng, count = np.random.default_rng(0), 2**17
    q, k, v = np.zeros((count, 1), F32), np.zeros((2, 1), F32), np.array([[0], [1]], F32)
    grad, settings = rng.random((count, 1), F32), attention._Settings(1.0, -np.inf, None, False)
    kernel = lambda *args: attention.backward.__wrapped__(settings, *args, None)[3]
    exact = np.array([-0.25, 0.25]) * grad.sum(dtype=float)
    compare = lambda got, _: np.testing.assert_allclose(got, exact, rtol=2e-7)
    check(kernel, lambda *a: a[0], (grad, q, k, v, np.zeros(2, F32)), compare=compare)


@pytest.mark.parametrize("seed", seeds(4, 100))
def test_attention_with_dropout(seed):
    rng, settings, (grad, *arrays) = attention_problem(seed)
    shape = *(picker(seed)[1](1, size) for size in grad.shape[:-1]), arrays[1].shape[-2]
    settings, keep = settings._replace(gain=1.25), rng.random(shape) < 0.8
    params = settings._asdict() | {"precision": None}

    def kernel(grad, keep, *arrays):
        out = attention.forward.__wrapped__(settings, *arrays, keep)
        return out, attention.backward.__wrapped__(settings, grad, *arrays, keep)[:3]

    def plain(*args):
        out = decomposed(nn.attention_with_dropout, *wide(*args[1:]), **params)
        pulled = decomposed(nn.attention_with_dropout_backward, *wide(*args), **params)
        return jax.tree.map(lambda x: x.astype(grad.dtype), (out, pulled[:3]))

    def compare(*both):  # on one scale, since a cotangent may be zero but for rounding
        flat = (np.concatenate([np.asarray(x, F32).ravel() for x in jax.tree.leaves(each)]) for each in both)
        is_coarse = arrays[3] is not None and settings.fill == -1e4
        assert_close(*flat, max(2 * tolerance_of(grad.dtype), 2e-3 * is_coarse))

    check(kernel, plain, (grad, keep, *arrays), compare=compare)


@pytest.mark.parametrize("seed", seeds(6, 200))
def test_ragged_matmuls(seed):
    rng, pick = picker(seed)
    form, dtype = [*ragged._FORMS][seed % 3], pick(F32, F32, BF16)
    size = {"m": pick(1, 30, 200), "k": pick(1, 17, 70), "n": pick(1, 33, 100), "g": pick(1, 3, 7)}
    shapes = [[size[letter] for letter in each] for each in form.split("->")[0].split(",")]
    arrays = [random(rng, *shape, dtype=dtype) for shape in shapes]
    # Some groups are empty, and the sizes may fall short of the rows or run past them.
    sizes = rng.integers(2 * size["m"] // size["g"] + 2, size=size["g"]) * (rng.random(size["g"]) < 0.7)
    args = *arrays, sizes.astype(np.int32)
    kernel = functools.partial(ragged.multiply, form=form, dtype=F32)
    plain = lambda *args: ragged.ragged_matmul(
        *wide(*args[:2]), args[2], form=form, precision=None, dtype="float32"
    )
    check(kernel, plain, args, *(spoiled(rng, args, index) for index in (0, 1, 1, 1)))


def test_a_key_whose_logit_outweighs_its_mask_is_not_skipped():
    rng = np.random.default_rng(0)
    grad, q, k, v = (np.round(random(rng, 64, 8)) for _ in range(4))
    k[60] = 4000 * q[3]
    bias = np.where(np.tri(64, dtype=bool), 0, -1e4).astype(F32)
    np.testing.assert_allclose(nn.attention(q, k, v, bias, scale=1.0)[3], v[60])
    check_attention(attention._Settings(1.0, -np.inf, None, False), (0 * grad, q, k, v, bias, None))


def test_values_whose_plain_sum_would_overflow():
    q, v = np.zeros((40, 4), F32), np.full((40, 3), 1e38, F32)
    settings = attention._Settings(1.0, -np.inf, None, False)
    check(functools.partial(attention.forward.__wrapped__, settings), lambda *a: a[2], (q, q, v, None, None))


def test_attention_on_a_long_sequence_with_one_head():
    rng = np.random.default_rng(0)
    args = *(random(rng, 3001, 8) for _ in range(4)), None, None
    check_attention(attention._Settings(0.3, -np.inf, None, True), args)


def convolutions(seed):
    """A convolution and the two of its gradient, each with its params and operands."""
    rng, pick = picker(seed)
    rank, kind, dtype = pick(1, 2, 2, 3), seed % 3, pick(F32, F32, BF16)
    each = lambda *options: tuple(pick(*options) for _ in range(rank))
    groups = [1, pick(3, 17, 70), pick(1, 2)][kind]
    features, outputs = (groups, groups) if kind == 1 else (groups * pick(1, 3, 18), groups * pick(1, 5, 67))
    is_unit = kind == 2 or rng.random() < 0.3
    window, dilation, strides = each(1, 2, 3, 4), each(1, 2 - is_unit), each(1, 1 if is_unit else pick(2, 3))
    space = [(size - 1) * step + pick(1, 3, 30 // rank**2 + 2) for size, step in zip(window, dilation)]
    padding = pick("SAME", "VALID", each((0, 1), (2, 0), (-1, 2), (5, 5)))
    spread = None if isinstance(padding, str) or kind == 2 else each(1, 2, 3)
    shapes = (pick(1, 2, 3), features, *space), (outputs, features // groups, *window)
    numbers = lax.ConvDimensionNumbers(*(tuple(map(int, rng.permutation(rank + 2))) for _ in range(3)))
    x, w = (np.zeros(shape, dtype).transpose(np.argsort(spec)) for shape, spec in zip(shapes, numbers))
    fn = lambda x, w: lax.conv_general_dilated(x, w, strides, padding, spread, dilation, numbers, groups)
    for eqn in jax.make_jaxpr(lambda x, w: jax.vjp(fn, x, w)[1](fn(x, w)))(x, w).eqns[1:]:
        if eqn.primitive is lax.conv_general_dilated_p:
            yield rng, eqn.params, [random(rng, *var.aval.shape, dtype=dtype) for var in eqn.invars]


@pytest.mark.parametrize("seed", seeds(15, 300))
def test_convolutions_by_every_method_that_can(seed):
    tried = 0
    for rng, params, args in convolutions(seed):
        conv, dtype = described(*args, **params), args[0].dtype
        params = params | {"preferred_element_type": None}
        plain = lambda *args, params=params, dtype=dtype: lax.conv_general_dilated_p.bind(
            *wide(*args), **params
        ).astype(dtype)
        for method in convolution.methods(conv):
            # With the roles exchanged the image may meet only padding, on which XLA's own ways differ.
            is_exchanged = method is convolution._weight_gradient and conv.is_spread
            cases = args, spoiled(rng, args, 0)
            kernel, tried = functools.partial(convolution.run.__wrapped__, method, conv), tried + 1
            check(kernel, plain, *cases[: 1 if is_exchanged else 2], tolerance=tolerance_of(dtype))
    assert tried or len(conv.space) == 3  # only filters, of up to two dimensions, have groups of any size


@pytest.mark.parametrize("seed", seeds(6, 60))
def test_convolutions_with_steps(seed):
    rng, pick = picker(seed)
    channels, window, dtype = pick(9, 70), pick(1, 3), pick(F32, BF16)
    groups = (1, channels)[seed % 2]
    x, w = (
        random(rng, 2, 9, 11, channels, dtype=dtype),
        random(rng, window, window, channels // groups, channels, dtype=dtype),
    )
    conv = lambda x, w: lax.conv_general_dilated(
        x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), groups
    )
    found = described(x, w, **jax.make_jaxpr(conv)(x, w).eqns[0].params)
    steps, operands = random_steps(rng, x.shape, dtype)
    check(
        functools.partial(convolution.run.__wrapped__, convolution._forward, found, steps=steps),
        lambda x, w, *operands: epilogues.apply_steps(conv(*wide(x, w)), steps, operands).astype(dtype),
        (x, w, *operands),
        tolerance=tolerance_of(dtype),
    )


def test_a_long_filter_keeps_small_results_and_the_places_of_nans():
    rng = np.random.default_rng(0)
    x, taps = rng.random((1, 1, 20_011)).astype(F32), rng.random((1, 1, 3001)).astype(F32)
    x[..., :5000] *= 1e12
    x[..., 15_000] = np.nan
    conv = lambda x, taps: lax.conv(x, taps, (1,), "VALID")
    found = described(x, taps, **jax.make_jaxpr(conv)(x, taps).eqns[0].params)
    exact = np.correlate(x.ravel().astype(float), taps.ravel().astype(float))
    compare = lambda got, _: np.testing.assert_allclose(got.ravel(), exact, rtol=2e-6)
    check(
        functools.partial(convolution.run.__wrapped__, convolution._filtered, found),
        conv,
        (x, taps),
        compare=compare,
    )


DTYPES = "float32 bfloat16 float16 float64 int8 int16 int32 int64 uint8 uint32 uint64 bool".split()


def with_ties(rng, shape, dtype):
    dtype = jnp.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        pool = rng.integers(limits.min, limits.max, 300, dtype, endpoint=True)
        return rng.choice(np.append(pool, np.array([limits.min, limits.max, 0] * 9, dtype)), shape)
    tiny = float(jnp.finfo(dtype).tiny)
    odd = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, tiny, -tiny, tiny / 4, -tiny / 4]
    return rng.choice([*odd * 9, *rng.normal(size=300) * 100], shape).astype(dtype)


@pytest.mark.parametrize("seed", seeds(len(DTYPES), 240))
def test_sorts_and_top_k(seed):
    rng, pick = picker(seed)
    shape, axis = pick(((1,), 0), ((3, 47), 1), ((301, 2, 3), 0), ((2, 5003), 1), ((9, 49, 2), 1))
    dtypes = DTYPES[seed % len(DTYPES)], *rng.choice(DTYPES, pick(0, 1, 2))
    params = {"dimension": axis, "num_keys": pick(1, len(dtypes)), "is_stable": True}
    with jax.enable_x64(True):
        arrays = [with_ties(rng, shape, dtype) for dtype in dtypes] + [
            np.arange(np.prod(shape)).reshape(shape)
        ]
        sort = lambda fn: lambda *arrays: fn(arrays, **params)
        check(sort(sorting.native_sort), sort(sorting.sort), arrays, compare=assert_identical)
        k = min(shape[axis], pick(1, 40, 300, 6000))
        top = lambda fn: functools.partial(fn, k=k, axis=axis)
        check(top(sorting.native_top_k), top(sorting.top_k), arrays[:1], compare=assert_identical)


def test_a_sort_of_millions():
    x = np.random.default_rng(0).normal(size=2_000_003).astype(F32)
    compare = lambda got, _: np.testing.assert_array_equal(got[0], np.sort(x))
    check(
        lambda x: sorting.native_sort([x], dimension=0, num_keys=1, is_stable=True),
        jnp.sum,
        [x],
        compare=compare,
    )


@pytest.fixture
def at_any_size(monkeypatch):
    for module in (activations, norms, losses):
        monkeypatch.setattr(module, "suits_native_pass", lambda *arrays: True)
    monkeypatch.setattr(calls, "has_wider_vectors", lambda: True)
    monkeypatch.setattr(norms, "_LEAST_ROW", 1)
    monkeypatch.setattr(losses, "_LEAST_CLASSES", 1)


def decomposed(op, *args, **params):
    return next(entry for entry in op.dispatch_table()[td.Key.CPU] if entry.kind == "decomposition").fn(
        *args, **params
    )


@pytest.mark.parametrize("name", epilogues.ACTIVATIONS)
def test_activations_are_accurate_element_by_element(name):
    edges = [
        0,
        1e-30,
        -1e-30,
        1e-5,
        6,
        87,
        -87,
        -89,
        100,
        -100,
        1e18,
        -1e18,
        3e38,
        -3e38,
        np.inf,
        -np.inf,
        np.nan,
    ]
    x = np.concatenate([np.linspace(-12, 12, 4001), edges]).astype(F32)[None]
    apply = lambda x: epilogues.apply_steps(x, [name], [])
    with jax.enable_x64(True), np.errstate(invalid="ignore"):
        z = x.astype(float)
        without_cancelling = z * scipy.special.expit(np.sqrt(8 / np.pi) * (z + 0.044715 * z**3))
        exact = without_cancelling if name == "gelu_tanh" else np.asarray(apply(z))
    # Far out, a power of x is rounded before it is exponentiated.
    bound = (1e-6 + 2e-7 * np.minimum(abs(x), 13) ** (3 if name == "gelu_tanh" else 2)) * abs(exact) + 1e-35

    def compare(got, _):
        with np.errstate(invalid="ignore"):
            assert ((abs(got - exact) <= bound) | (got == exact) | (np.isnan(got) & np.isnan(exact))).all()

    times_one = lambda x: multiply(jnp.ones((1, 1)), x, (((1,), (0,)), ((), ())), F32, [name])
    check(times_one, apply, [x], compare=lambda got, plain: compare(np.asarray(got, float), plain))


@pytest.mark.parametrize("seed", seeds(6, 60))
def test_gelu_layer_norm_and_cross_entropy(seed, at_any_size):
    rng, pick = picker(seed)
    shape, dtype = (
        [(1, 1), (3, 5), (37, 131), (2, 3, 64), (2, 40_001), (900, 77)][seed % 6],
        pick(F32, F32, BF16),
    )
    x, grad, weight = (
        random(rng, *shape, dtype=dtype),
        random(rng, *shape, dtype=dtype),
        random(rng, shape[-1]),
    )
    labels = rng.integers(-shape[-1] - 2, shape[-1] + 2, shape[:-1], np.int32)
    gelu, norm = {"approximate": seed % 2 == 0}, {"epsilon": 0.01, "fast_variance": pick(True, False)}
    for kernel, op, args, params in [
        (activations.native_gelu, nn.gelu, (x,), gelu),
        (activations.native_gelu_backward, nn.gelu_backward, (grad, x), gelu),
        (norms.native_layer_norm, nn.layer_norm, (x, pick(weight, None), pick(-weight, None)), norm),
        (norms.native_layer_norm_backward, nn.layer_norm_backward, (grad, x, pick(weight, None)), norm),
        (losses.native_cross_entropy, nn.softmax_cross_entropy, (9 * x, labels), {}),
        (
            losses.native_cross_entropy_backward,
            nn.softmax_cross_entropy_backward,
            (grad[..., 0], 9 * x, labels),
            {},
        ),
    ]:

        def plain(*args, op=op, params=params):
            types = jax.eval_shape(functools.partial(decomposed, op, **params), *args)
            exact = decomposed(
                op, *(x if x is None or x.dtype != BF16 else x.astype(F32) for x in args), **params
            )
            return jax.tree.map(lambda x, like: x.astype(like.dtype), exact, types)

        bad = [spoiled(rng, args, i) for i, x in enumerate(args) if x is not None and x.dtype.kind != "i"]
        check(functools.partial(kernel, **params), plain, args, *bad, tolerance=tolerance_of(dtype))


def test_calls_from_several_threads_and_side_by_side_give_the_same_bits():
    rng, numbers = np.random.default_rng(0), (((1,), (0,)), ((), ()))
    settings, x = attention._Settings(0.1, -np.inf, None, True), random(rng, 300, 300)

    def work(x):  # XLA runs independent calls on the pool that each of them wants helpers from
        products = [multiply(x[:rows], x + rows, numbers, F32) for rows in (1, 3, 100, 200, 300)]
        return [*products, *attention.backward.__wrapped__(settings, x, x, x, x, None, None)]

    for library in libraries():
        with (
            mock.patch.object(calls, "chosen", lambda library=library: library),
            ThreadPoolExecutor(6) as pool,
        ):
            run = jax.jit(lambda x: work(x))
            first = run(x)
            for again in pool.map(lambda _, run=run: jax.block_until_ready(run(x)), range(18)):
                assert_identical(again, first)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux has threads moved")
def test_threads_may_run_on_the_same_cores_after_helping():
    x = random(np.random.default_rng(0), 256, 256)
    ours, xlas = jax.jit(lambda x: multiply(x, x, (((1,), (0,)), ((), ())), F32)), jax.jit(lambda x: x @ x)
    for _ in range(300):  # in turn, which is when Linux most often wakes a helper on its caller's core
        jax.block_until_ready([ours(x), xlas(x)])
    time.sleep(0.1)  # a helper that came late may still be moving
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            assert os.sched_getaffinity(int(thread.name)) == os.sched_getaffinity(0)


def valid_calls():
    f, sliding = lambda *shape: np.ones(shape, F32), [1, 1, 1, 0] * 2 + [2, 1, 1, 0]
    integers, qkv = np.zeros(3, np.int32), [f(2, 3, 2, 2, 4), f(2, 5, 2, 1, 4), f(2, 5, 2, 1, 6)]
    extras, grad = [f(2, 2, 2, 3, 5), np.ones((2, 2, 2, 3, 5), bool)], f(2, 3, 2, 2, 6)
    image, slid, masked = f(2, 2, 2, 5, 3), f(2, 2, 2, 4, 3), [1, 1, 1, 0, 1]
    extras += [np.zeros((2, 2, 2, 1, 5), np.int32), np.zeros((2, 2, 2, 3, 2), np.int32)]
    return {
        "matmul": ([f(2, 3, 4), f(2, 4, 5), f(5)], [f(2, 3, 5)], [0, 0, 0]),
        "int8_matmul": (
            [f(2, 3, 4), np.ones((2, 4, 6), np.int8), f(2, 4), f(2, 6)],
            [f(2, 3, 6)],
            [0, 1, 4, 2],
        ),
        "attention": ([*qkv, *extras], [grad], masked),
        "attention_backward": ([*qkv, *extras, grad], [qkv[0], f(2, 5, 2, 2, 4), f(2, 5, 2, 2, 6)], masked),
        "attention_bias_backward": ([*qkv, *extras, grad], extras[:1], masked),
        "convolution": ([image, f(2, 3, 3)], [slid], sliding),
        "convolution_weights_backward": ([image, slid], [f(2, 3, 3)], sliding),
        "depthwise": ([image, f(2, 3)], [slid], sliding),
        "depthwise_weights_backward": ([image, slid], [f(2, 2, 3)], sliding),
        "filter": ([f(2, 2, 3, 9), f(2, 1, 2, 3)], [f(2, 2, 2, 7)], []),
        "sort": ([f(2, 3), f(2, 3)], [f(2, 3), f(2, 3)], [1]),
        "top_k": ([f(2, 3)], [f(2, 2), np.zeros((2, 2), np.int32)], []),
        "gelu": ([f(3)], [f(3)], [0]),
        "gelu_backward": ([f(3), f(3)], [f(3)], [0]),
        "layer_norm": ([f(2, 3), f(3), f(3)], [f(2, 3)], [0]),
        "layer_norm_backward": ([f(2, 3), f(3), f(2, 3)], [f(2, 3), f(4, 2, 3)], [0]),
        "logsumexp": ([f(3, 2)], [f(3)], []),
        "cross_entropy_backward": ([f(3, 2), integers, f(3)], [f(3, 2)], [0]),
    }


@pytest.mark.parametrize("kernel", valid_calls())
def test_the_binding_refuses_what_does_not_fit(kernel):
    inputs, outputs, options = valid_calls()[kernel]
    count = len(inputs)

    def call(arrays, options=options, count=count):
        results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays[count:]]
        made = calls.call(kernel, results, *arrays[:count], options=options, numbers=[1, -1e9, 0, 1])
        return jax.block_until_ready(made)

    arrays, axis = [*inputs, *outputs], 0 if kernel in ("top_k", "logsumexp") else -1  # they take any row
    changes = [lambda x: x[..., :0], lambda x: x.astype(np.complex64), lambda x: np.concatenate([x, x], axis)]
    changes += [lambda x: x.astype(np.uint8)]
    with mock.patch.object(calls, "chosen", lambda: next(iter(libraries()))):
        call(arrays)
        for index, change in ((index, change) for index in range(len(arrays)) for change in changes):
            if index >= count and change is changes[0]:
                continue  # XLA makes no call for an empty result
            with pytest.raises(Exception, match=f"The kernel {kernel} refused a call"):
                call([change(x) if i == index else x for i, x in enumerate(arrays)])
        with pytest.raises(Exception, match="refused a call"):
            call([*inputs[:-1], *outputs], count=len(inputs) - 1)
        if options:
            with pytest.raises(Exception, match="an option is out of range"):
                call(arrays, [2**40, *options[1:]])
