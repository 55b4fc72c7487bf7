"""`td.Rewrite`. A marked replacement is wrong on purpose, so that its result shows where it fired."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import Recording, assert_same, normal
from jax import lax
from jax.sharding import PartitionSpec as P

import tracedispatch as td

X = normal(3, 4)


def minus_one(x):
    return jnp.exp(x) - 1


def marked(pattern):
    """A replacement that can be told from its pattern, in values and in gradients."""
    return functools.wraps(pattern)(lambda *arrays: pattern(*arrays) * 3)


def marking(pattern, **options):
    return td.Rewrite(pattern, marked(pattern), **options)


def said(fast):
    return "\n".join(re.findall(r"rewrite: +(.*)", fast.explain()))


def check(program, pattern, *args, tolerance=1e-5, **options):
    """`program(f, *args)` with `pattern` for `f`, once rewritten, is what it is with the replacement."""
    fast = td.jit(functools.partial(program, pattern), rewrites=[marking(pattern)], **options)
    assert_same(fast(*args), jax.jit(functools.partial(program, marked(pattern)))(*args), tolerance)
    assert "fired" in said(fast)
    return fast


def call(f, *args):
    return f(*args)


def test_it_mends_a_loss_of_precision_and_says_where():
    x = jnp.array([1e-9, 1.0])
    fast = td.jit(lambda x: 2 * (jnp.exp(x) - 1), rewrites=[td.Rewrite(minus_one, jnp.expm1)])
    np.testing.assert_allclose(fast(x), 2 * np.expm1([1e-9, 1.0]), rtol=1e-6)
    assert re.fullmatch(r"minus_one fired 1 time at .*test_rewrites.py:\d+", said(fast))


def swapped_halves(x):
    half = x.shape[-1] // 2
    return jnp.concatenate([-x[..., half:], x[..., :half]], -1)


ANY_SHAPE = {
    "pointwise": minus_one,
    "slices": swapped_halves,
    "strides": lambda x: jnp.stack([x[..., 1::2], x[..., ::2]], -1).reshape(x.shape),
    "split": lambda x: jax.nn.silu(jnp.split(x, 2, -1)[0]) * jnp.split(x, 2, -1)[1],
    "a size as a number": lambda x: x / jnp.sqrt(x.shape[-1]) + x.size,
    "positions": lambda x: x * jnp.arange(x.shape[-1], dtype=x.dtype),
    "a NumPy table": lambda x: x + np.linspace(0, 1, x.shape[-1]).astype(x.dtype),
    "a loop over a size": lambda x: sum(x[..., i] for i in range(x.shape[-1])),
    "a mean": lambda x: x - x.mean(-1, keepdims=True),
    "every axis": lambda x: jnp.sqrt((x * x).sum()),
    "a view at the end": lambda x: jnp.cumsum(x, -1).T,
    "a later result": lambda x: jnp.argsort(x),
    "library functions": lambda x: jax.nn.softmax(jax.nn.relu(x)),
}


@pytest.mark.parametrize("name", ANY_SHAPE)
def test_a_pattern_fits_any_shape_rank_and_dtype(name):
    pattern = ANY_SHAPE[name]
    fast = td.jit(lambda x: pattern(x * 2), rewrites=[marking(pattern)])
    for x in (normal(6), normal(1, 2), normal(2, 1, 3, 10), normal(3, 4, dtype=jnp.bfloat16)):
        assert_same(fast(x), jax.jit(marked(pattern))(x * 2), 1e-5 if x.dtype == jnp.float32 else 2e-2)


def conv(x, kernel):
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


W, IDS = normal(4, 5, seed=1), jnp.array([2, 0, 2])
SEVERAL = {
    "matmuls": (lambda a, b, c: a @ b + a @ c, normal(2, 3, 4), W, W + 1),
    "a chain": (lambda a, b, c: (a @ b) @ c, X, W, normal(5)),
    "a bias": (lambda x, w, b: jax.nn.relu(x @ w + b), X, W, normal(5)),
    "einsum": (lambda q, k: jnp.einsum("...td,...sd->...ts", q, k), normal(2, 3, 4), normal(2, 5, 4)),
    "broadcasts": (lambda x, y: x[:, None] * y[None] + 1, normal(3), normal(5)),
    "a mask": (lambda keep, x: jnp.where(keep, x, 0).sum(-1), X > 0, X),
    "indices": (lambda table, ids: jnp.tanh(table[ids]), W, IDS),
    "integers": (lambda a, b: a // b + a % b, IDS + 7, IDS + 1),
    "a convolution": (lambda x, k: jnp.tanh(conv(x, k)), normal(1, 5, 5, 2), normal(3, 3, 2, 4)),
    "closed-over weights": (lambda x, b: x @ W + b, X, normal(5)),
    "a fixed size": (lambda x: x.reshape(-1, 15).max(-1), normal(5, 6)),
    "a loop": (lambda x: lax.fori_loop(0, 9, lambda i, y: jnp.sin(y), x), X),
    "random numbers": (lambda key, x: x + jax.random.normal(key, x.shape), jax.random.key(0), X),
}


@pytest.mark.parametrize("name", SEVERAL)
def test_a_pattern_of_arrays_of_different_types(name):
    check(call, *SEVERAL[name])


@pytest.mark.parametrize(
    "program",
    [lambda x: 2 + x * x, lambda x: x**2 + 2, lambda x: x * 2.0 + 2.0, lambda x: x.T.T * x[0] + x],
    ids=["commuted", "a square", "numbers", "views"],
)
def test_arguments_may_be_one_value_or_numbers(program):
    fast = td.jit(program, rewrites=[marking(lambda a, b, c: a * b + c)])
    assert_same(fast(X), 3 * program(X))


def test_a_replacement_gets_its_arguments_as_the_user_had_them():
    seen = []
    rewrite = td.Rewrite(lambda x, w: x * w + 1, lambda x, w: seen.append((w.shape, w.dtype)) or x * w + 1)
    td.jit(lambda x, w: x * w + 1, rewrites=[rewrite])(X, X[0])
    td.jit(lambda x, w: x * w.astype(float) + 1, rewrites=[rewrite])(X, X.astype(jnp.bfloat16))
    assert seen == [((4,), jnp.float32), ((3, 4), jnp.float32)]


def in_shard_map(f, x):
    mesh = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(f, mesh=mesh, in_specs=P(None, "i"), out_specs=P(None, "i"))(x)


PLACES = {
    "scan": lambda f, x: lax.scan(lambda c, row: (f(c * row) / 9, f(row)), x[0], jnp.tile(x, (3, 1))),
    "while": lambda f, x: lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, f(s[1] / 9)), (0, x)),
    "cond": lambda f, x: lax.cond(x.sum() < 99, f, jnp.sin, x),
    "checkpoint": lambda f, x: jax.checkpoint(f)(x),
    "nested": lambda f, x: lax.map(jax.checkpoint(jax.jit(lambda y: lax.switch(1, [jnp.cos, f], y))), x),
    "vmap": lambda f, x: jax.vmap(f, 1)(x),
    "an inner td.jit": lambda f, x: td.jit(f)(x) + 1,
    "twice in a row": lambda f, x: f(f(x / 9) / 9),
    "shard_map": in_shard_map,
    "td.grad": lambda f, x: td.grad(lambda x: jnp.sin(f(x)).sum())(x),
    "td.grad of a scan": lambda f, x: td.grad(lambda x: jnp.sin(lax.map(f, x)).sum())(x),
}


@pytest.mark.parametrize("place", PLACES)
def test_it_is_found_inside(place):
    check(PLACES[place], minus_one, X)
    assert_same(td.jit(PLACES[place], static_argnums=0)(minus_one, X), PLACES[place](minus_one, X))


@pytest.mark.parametrize("place", ["scan", "while", "cond", "checkpoint", "shard_map", "td.grad of a scan"])
def test_constants_of_a_pattern_or_a_replacement_in_a_body(place):
    ones = lambda x: np.ones(x.shape, np.float32)
    fast = td.jit(
        functools.partial(PLACES[place], minus_one),
        rewrites=[
            td.Rewrite(minus_one, lambda x: minus_one(x) * (ones(x) + 1) + minus_one(x) * jnp.ones(()))
        ],
    )
    assert_same(fast(X), PLACES[place](marked(minus_one), X))
    check(PLACES[place], lambda x: jnp.exp(x) - ones(x), X)


@pytest.mark.parametrize("options", [{"optimize": False}, {"dynamic": True}, {"strict": True}], ids=str)
def test_it_holds_with_other_options(options):
    for pattern in (swapped_halves, ANY_SHAPE["strides"]):
        fast = check(call, pattern, X, **options)
        assert_same(fast(normal(7, 4)), 3 * pattern(normal(7, 4)))


def under_a_mode(f):
    return Recording()(f)


AROUND = [jax.jit, td.jit, jax.vmap, jax.jacfwd, jax.jacrev, under_a_mode, td.autocast()]


@pytest.mark.parametrize("around", [*AROUND, lambda f: td.grad(lambda x: f(x).sum())])
def test_transformations_get_the_rewritten_function(around):
    fast = td.jit(minus_one, rewrites=[marking(minus_one)])
    assert_same(around(fast)(X), around(marked(minus_one))(X))


def test_an_export_and_a_lowering_have_it():
    fast = td.jit(minus_one, rewrites=[td.Rewrite(minus_one, jnp.expm1)])
    for text in (fast.lower(X).as_text(), fast.export(X, platforms="tpu").mlir_module()):
        assert "exponential_minus_one" in text


@pytest.mark.parametrize("read", [lambda y: y.sum() > 0, lambda y: float(y.sum()) > 0], ids=["guard", "lazy"])
def test_it_fires_on_every_call_of_a_function_that_reads_values(read):
    pattern = lambda x: jax.nn.relu(x) * 0.5 + 1
    program = lambda f, x: f(x) if read(x) else -f(x * 2)
    fast = td.jit(functools.partial(program, pattern), rewrites=[marking(pattern)])
    for x in [X, -X] * 20:
        assert_same(fast(x), program(marked(pattern), x))
    assert "fired" in said(fast)


def test_it_does_not_reach_other_functions_through_jaxs_caches():
    inner = jax.jit(td.grad(lambda x: minus_one(x).sum()))
    assert_same(td.jit(inner, rewrites=[marking(minus_one)])(X), 3 * jnp.exp(X))
    assert_same(td.jit(inner)(X), jnp.exp(X))
    assert_same(inner(X), jnp.exp(X))


def test_a_formula_applies_inside_a_replacement():
    rewrite = td.Rewrite(lambda x: jnp.maximum(x, 0), jax.nn.relu)
    slope = td.grad(lambda x: -jnp.maximum(x, 0).sum(), table=td.gradients.GUIDED)
    assert_same(td.jit(slope, rewrites=[rewrite])(X), jnp.zeros_like(X))


def test_layers_of_flax_are_found_and_composites_after_them():
    dense = lambda x, w, b: x @ w + b
    linen, layer = nn.Dense(5), nnx.Linear(4, 5, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    variables = linen.init(jax.random.key(0), X)
    program = lambda x, by: jax.nn.softmax(by * linen.apply(variables, x) + by * layer(x))
    fast = td.jit(lambda x: program(x, 1), rewrites=[marking(dense)])
    assert_same(fast(X), program(X, 3))
    assert "1 x nn::softmax" in fast.explain()


def test_a_pattern_that_calls_a_composite_fits_it_however_it_is_written():
    by_hand = lambda x: 0.5 * x * (1.0 + jnp.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) + x
    fast = td.jit(by_hand, rewrites=[marking(lambda x: td.ops.nn.gelu(x) + x)])
    assert_same(fast(X), 3 * by_hand(X))


def test_the_first_rewrite_has_the_first_pick():
    whole, part = marking(minus_one), td.Rewrite(jnp.exp, lambda x: jnp.exp(x) + 5)
    assert_same(td.jit(minus_one, rewrites=[whole, part])(X), 3 * minus_one(X))
    assert_same((fast := td.jit(minus_one, rewrites=[part, whole]))(X), jnp.exp(X) + 4)
    assert "because it overlaps another match" in said(fast)


def test_a_condition_and_a_replacement_may_decline():
    wide = lambda x: x.shape[-1] > 4
    declining = lambda x: marked(minus_one)(x) if wide(x) else NotImplemented
    for rewrite, reason in (
        (marking(minus_one, when=wide), "its condition does not hold for f32[3,4]"),
        (td.Rewrite(minus_one, declining), "its replacement declined f32[3,4]"),
    ):
        fast = td.jit(lambda x, y: (minus_one(x), minus_one(y)), rewrites=[rewrite])
        assert_same(fast(X, W), (minus_one(X), 3 * minus_one(W)))
        assert reason in said(fast) and "fired 1 time" in said(fast)


def straight_through(slope):
    rounded = jax.custom_vjp(lambda x: jnp.round(x))
    rounded.defvjp(lambda x: (jnp.round(x), None), lambda _, g: (slope * g,))
    return lambda x: rounded(x) + 1


def test_a_users_derivative_rule_is_part_of_the_pattern():
    check(call, straight_through(2.0), X)


SQUARE = normal(4, 4)
NEAR_MISSES = [
    (minus_one, lambda x: jnp.exp(x) - 1.001, r"lax::sub \(.*\) has 1.001 where the pattern has 1$"),
    (minus_one, lambda x: jnp.exp(x) + 1, r"lax::add \(.*\) is in the place of the pattern's lax::sub"),
    (minus_one, lambda x: jnp.exp(x) - x, "has an array where the pattern has 1$"),
    (minus_one, lambda x: ((e := jnp.exp(x)) - 1) * e, r"lax::mul \(.*\) uses a value inside it"),
    (minus_one, lambda x: jnp.exp(x).astype(jnp.bfloat16) - 1, "another layout or dtype"),
    (minus_one, jax.grad(lambda x: (minus_one(x) ** 2).sum()), "td.grad rewrites before it differentiates"),
    (swapped_halves, lambda x: jnp.concatenate([-x[:, 1:], x[:, :1]], -1), "has spans=0:4, 1:4 where the"),
    (lambda x: x - x.max(-1, keepdims=True), lambda x: x - x.max(0, keepdims=True), r"has axes=\(0,\)"),
    (lambda x: x - x.max(-1, keepdims=True), lambda x: x - x.max(-1), "another layout"),
    (lambda x: x * jnp.tanh(x), lambda x: x * jnp.tanh(x + 1), "takes another value"),
    (lambda x: x * jnp.tanh(x), lambda x: x * jnp.tanh(x.T), "another layout"),
    (lambda x: x @ x + 1, lambda x: x @ x.T + 1, "another layout"),
    (lambda x: x @ x + 1, lambda x: jnp.matmul(x, x, precision="highest") + 1, "has precision="),
    (lambda x: x @ SQUARE + 1, lambda x: x @ (SQUARE.T.copy()) + 1, "other constants|is in the place"),
    (lambda x: x * np.arange(4.0), lambda x: x * np.arange(1.0, 5.0), "other constants"),
    (straight_through(2.0), straight_through(3.0), "another body or derivative rule"),
    (minus_one, jnp.sin, "nothing in the graph is like its pattern"),
]


@pytest.mark.parametrize(("pattern", "program", "reason"), NEAR_MISSES, ids=range(len(NEAR_MISSES)))
def test_a_near_miss_is_left_alone_and_explained(pattern, program, reason):
    fast = td.jit(program, rewrites=[marking(pattern)])
    assert_same(fast(SQUARE), program(SQUARE), 1e-2)
    assert "fired" not in said(fast) and re.search(reason, said(fast)), said(fast)


@pytest.mark.parametrize(
    ("replacement", "got"),
    [
        (lambda x: x[0], r"f32\[4\]"),
        (lambda x: x.astype(jnp.bfloat16), r"bf16\[3,4\]"),
        (lambda x: None, "None"),
        (lambda x: (x, x), "a tuple"),
    ],
)
@pytest.mark.parametrize("place", [call, PLACES["checkpoint"], PLACES["td.grad"]])
def test_a_replacement_of_another_type_is_an_error(replacement, got, place):
    fast = td.jit(functools.partial(place, minus_one), rewrites=[td.Rewrite(minus_one, replacement)])
    for _ in range(2):
        with pytest.raises(
            td.ResultError, match=rf"minus_one returned {got} .*test_rewrites.py.* f32\[3,4\]"
        ):
            fast(X)


@pytest.mark.parametrize(
    ("pattern", "error", "message"),
    [
        (lambda x: (x + 1, x - 1), ValueError, "must return one array, not a tuple"),
        (lambda x: x, ValueError, "computes nothing from its argument 0"),
        (lambda x, y: x + 1, ValueError, "computes nothing from its argument 1"),
        (lambda x: x + 1 if x.sum() > 0 else x, ValueError, "cannot be traced on arrays"),
        (lambda x: functools.reduce(jnp.add, [x] * 2000), ValueError, "more than 1,000 operators"),
        (lambda x: jnp.no_such_function(x), AttributeError, "no_such_function"),
    ],
)
def test_a_pattern_that_cannot_be_sought_is_an_error(pattern, error, message):
    with pytest.raises(error, match=message):
        td.jit(minus_one, rewrites=[marking(pattern)])(X)


def test_a_pattern_for_types_that_are_not_guessed_asks_for_an_example():
    def pattern(x, y):
        assert x.shape[0] == 11 and y.ndim == 3
        return x.sum() + y

    fast = td.jit(minus_one, rewrites=[marking(pattern)])
    fast(X)
    assert "pattern needs example=, since it raises AssertionError" in said(fast)
    example = jax.ShapeDtypeStruct((11,), jnp.float32), normal(1, 1, 2)
    args = normal(11, 2), normal(2, 2, 2)
    assert_same(td.jit(pattern, rewrites=[marking(pattern, example=example)])(*args), 3 * pattern(*args))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: td.Rewrite(minus_one, 3), "takes a function for replacement"),
        (lambda: td.Rewrite(minus_one, lambda x, y: x), "has 1 array, which its replacement cannot"),
        (lambda: td.Rewrite(minus_one, jnp.expm1, when=lambda: True), "which its when cannot"),
        (lambda: td.Rewrite(lambda *xs: xs[0], lambda *xs: xs[0]), "must name its arrays"),
        (lambda: td.Rewrite(minus_one, jnp.expm1, example=X), "example must be a tuple"),
        (lambda: td.jit(minus_one, rewrites=[(minus_one, jnp.expm1)]), "must be a list of td.Rewrite"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(TypeError, match=message):
        make()
