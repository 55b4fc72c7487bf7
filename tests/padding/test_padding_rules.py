"""Each padding rule against plain JAX, at the edges of its buckets, with padding that shows if it leaks."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from helpers import assert_same, compilations, normal, picker, seeds
from jax import lax

import tracedispatch as td
from tracedispatch.padding import padder

KEY = jax.random.key(3)
W, TAPS, TABLE = normal(4, 4, seed=1), normal(3, 4, 4, seed=2), normal(24, 4, seed=3)
PLACES = np.array([0, -1, 2, 5, 7, -3, 40, -40])


@pytest.fixture(autouse=True)
def harmful_padding(monkeypatch):
    monkeypatch.setattr(padder, "filler", lambda dtype: np.nan if jnp.issubdtype(dtype, jnp.inexact) else 1)


def conv(x, stride=1, padding="SAME", taps=TAPS, **options):
    numbers = "NWC", "WIO", "NWC"
    return lax.conv_general_dilated(x[None], taps, (stride,), padding, dimension_numbers=numbers, **options)[
        0
    ]


def attend(x, mask=None, fill=-1e9, bias=0):
    x = jnp.tile(x, (1, 4))
    logits = x @ jnp.cos(x).T / 4 + bias
    return jax.nn.softmax(logits if mask is None else jnp.where(mask, logits, fill)) @ x


def heads(x, **options):
    x = x.reshape(1, -1, 2, 2)
    return jax.nn.dot_product_attention(x, jnp.sin(x), jnp.cos(x), **options)


def rnn(x, reverse):
    return lax.scan(lambda h, row: (jnp.tanh(h @ W + row), h * 2), jnp.ones(4), x, reverse=reverse)


def n(x):
    return x.shape[0]


def ties(x):
    return jnp.round(x[:, 0])


def halvings(row):
    return lax.while_loop(lambda s: ~(s[0] < 0.1), lambda s: (s[0] / 2, s[1] + 1), (abs(row[0]), 0))[1]


DIFFERENTIABLE = {
    "statistics": lambda x: (x.sum(0), x.mean(), x.var(0), jnp.linalg.norm(x)),
    "extremes": lambda x: ((-abs(x)).max(0), abs(x).min(), jnp.ptp(x)),
    "normalisers": lambda x: (jax.nn.softmax(x, 0), jax.nn.logsumexp(x), jax.nn.standardize(x, 0)),
    "products": lambda x: (x.T @ x, x @ x.T @ x, jnp.einsum("ia,ib,ic->abc", x, x, x)),
    "attention": attend,
    "causal attention": lambda x: attend(x, jnp.tri(n(x), dtype=bool), -jnp.inf),
    "rows that are all masked": lambda x: attend(x, (x[:, :1] > 0) & (x[:, 1] > 0)),
    "a mild fill": lambda x: attend(x, jnp.tri(n(x), dtype=bool), -2.0),
    "a bias": lambda x: attend(x, bias=x[:, 0] * x[:, 1:2]),
    "heads": lambda x: (heads(x), heads(x, is_causal=True)),
    "layer norm": lambda x: linen.LayerNorm().apply({"params": {"scale": x.sum(0), "bias": x[0]}}, x),
    "cross-entropy": lambda x: optax.softmax_cross_entropy_with_integer_labels(x, x.argmin(1)).mean(),
    "convolution": lambda x: conv(x, taps=TAPS * x.mean()),
    "strided convolution": lambda x: (conv(x, 2, taps=TAPS * x.mean()), conv(x, 3, rhs_dilation=(2,))),
    "causal convolution": lambda x: conv(x, 1, [(2, 0)], TAPS[:, :1] * x[0], feature_group_count=4),
    "transposed convolution": lambda x: lax.conv_transpose(x[None], TAPS * x[0], (2,), "SAME"),
    "a batch of convolutions": lambda x: lax.conv(x[:, None], x.mean(0)[None, None, :2], (1,), "VALID"),
    "filters": lambda x: (
        jnp.convolve(x[:, 0], W[0]),
        jnp.convolve(x[:, 0], x[:, 1]),
        jnp.correlate(x.ravel(), x[:, 1]),
    ),
    "max pool": lambda x: [linen.max_pool(-abs(x), (3,), (stride,), "SAME") for stride in (1, 2)],
    "average pool": lambda x: linen.avg_pool(x, (2,), (2,), "SAME", count_include_pad=False),
    "cumulative": lambda x: (x.cumsum(0), lax.cumsum(x, reverse=True), jnp.cumsum(x)),
    "sorts": lambda x: (jnp.sort(x, 0), jnp.sort(x.ravel(), descending=True)),
    "medians": lambda x: (jnp.median(x, 0), jnp.quantile(x, 0.3)),
    "slices": lambda x: (x[-1], x[1:], x[:-1], x[::2], x[-3:], x[:3], x[n(x) // 2 :], x[::-1]),
    "reversal": lambda x: (jnp.flip(x), jnp.diff(x, axis=0)),
    "rolls": lambda x: (jnp.roll(x, 2, 0), jnp.roll(x, -5), jnp.roll(x, x.argmax(), 0)),
    "concatenation": lambda x: (
        jnp.concatenate([x, W, 2 * x, W]),
        jnp.stack([x, -x], 1),
        jnp.tile(x, (3, 1)),
    ),
    "splits": lambda x: [*jnp.split(jnp.concatenate([x, x**2]), 2), *jnp.split(x, 2, 1)],
    "pads": lambda x: (jnp.pad(x, 2, constant_values=3), jnp.pad(x, ((n(x), -n(x) % 4), (0, 0)))),
    "interior pads": lambda x: lax.pad(x, 2.0, [(1, 1, 2), (0, 0, 0)]),
    "reshapes": lambda x: (x.T.ravel(), x.reshape(2, -1), (x @ x.T).ravel(), x.T.reshape(-1, 2)),
    "repeats": lambda x: jnp.repeat(x, 2, 0),
    "gathers": lambda x: (x[PLACES], jnp.take(x, PLACES, 0, fill_value=7), TABLE[x.argmax(1)] * x),
    "along an axis": lambda x: jnp.take_along_axis(x, x.argsort(0), 0),
    "a table of positions": lambda x: x + (TABLE * x[0])[: n(x)],
    "dynamic slices": lambda x: [lax.dynamic_slice_in_dim(x, x.argmax(), size) for size in (1, n(x))],
    "dynamic updates": lambda x: (
        lax.dynamic_update_slice_in_dim(x, W[:1], x.argmax(), 0),
        lax.dynamic_update_slice_in_dim(TABLE, x, x.argmax(), 0),
    ),
    "scatters": lambda x: (x.at[PLACES].add(1), x.at[-1].set(0), x.at[PLACES].max(0.1, mode="clip")),
    "scattered slices": lambda x: (x.at[:-1].set(x[1:]), TABLE.at[: n(x)].add(x), x.at[::2, 1].set(3)),
    "segments": lambda x: jax.ops.segment_sum(x, x.argmax(1), 4),
    "scan": lambda x: rnn(x, False),
    "reversed scan": lambda x: rnn(x, True),
    "scan over layers": lambda x: lax.scan(lambda h, w: (h @ w - h.mean(0), h.max()), x, TAPS),
    "branches": lambda x: lax.cond(x.sum() > 0, lambda: x - x.mean(), lambda: jnp.flip(x, 0)),
    "checkpoint": jax.checkpoint(lambda x: jnp.sin(x - x.mean(0))),
    "sizes as numbers": lambda x: (x / len(x), x * n(x) ** -0.5, jnp.arange(n(x)) * x[:, 0], x * (n(x) % 3)),
    "linspace": lambda x: x[:, 0] * jnp.linspace(0, 1, n(x)),
    "triangles": lambda x: (jnp.tril(x @ x.T), jnp.trace(x @ x.T), jnp.eye(n(x)) @ x),
    "dropout": lambda x: x.T * jax.random.bernoulli(KEY, 0.5, x.T.shape),
    "a batch of matrices": lambda x: jnp.linalg.solve(9 * jnp.eye(4) + x[:, None] * W / 3, x[..., None]),
    "roots": lambda x: jnp.sqrt(abs(x)).mean() + jnp.log(x**2).sum(),
}
OTHERS = {
    "global pool": lambda x: linen.avg_pool(x, (n(x),)),
    "a product of elements": lambda x: jnp.prod(1 + x / 9, 0),
    "arguments of extremes": lambda x: ((-abs(x)).argmax(0), abs(x).argmin(), (x - jnp.inf).argmax(0)),
    "logic": lambda x: ((x > -9).all(), (x > 9).any(0), jnp.isnan(x).sum(), (x > 0).max(0)),
    "integers": lambda x: [f(-abs(ties(x)).astype(int) - 2) for f in (jnp.max, jnp.prod, jnp.sort, jnp.mean)],
    "bits": lambda x: [
        lax.reduce(ties(x).astype(int), 0, f, [0]) for f in (lax.bitwise_or, lambda a, b: a | b)
    ],
    "more cumulative": lambda x: [
        f(x, reverse=reverse)
        for f in (lax.cummax, lax.cummin, lax.cumprod, lax.cumlogsumexp)
        for reverse in (False, True)
    ],
    "stable sorts": lambda x: (
        jnp.argsort(ties(x)),
        jnp.argsort(jnp.log(x), 0),
        jnp.lexsort((x[:, 1], ties(x))),
    ),
    "top k": lambda x: (lax.top_k(x.ravel(), 3), lax.top_k(ties(x), n(x)), lax.top_k(x.ravel() - jnp.inf, 2)),
    "with NaN": lambda x: [f(jnp.where(x > 1, jnp.nan, x)) for f in (jnp.nanmean, jnp.nanmedian, jnp.nanmax)],
    "an infinity under a filter": lambda x: jnp.isfinite(
        jnp.correlate(x.ravel().at[-1].set(jnp.inf), x[:, 1])
    ),
    "draws": lambda x: (
        jax.random.normal(KEY, (n(x), 3, n(x))),
        jax.random.categorical(KEY, x, 0),
        jax.random.randint(KEY, (2, n(x)), 0, n(x)),
        jax.vmap(jax.random.uniform)(jax.random.split(KEY, n(x))),
    ),
    "gamma draws": lambda x: [jax.random.gamma(KEY, 1 + abs(alpha)) for alpha in (x, x.T)],
    "keys": lambda x: jax.random.split(KEY, (2, n(x)))[:, ::-1],
    "a loop for each row": jax.vmap(halvings),
    "a loop to a size": lambda x: lax.fori_loop(0, n(x), lambda i, total: total / 2 + x[i], jnp.zeros(4)),
    "searches": lambda x: (jnp.searchsorted(jnp.sort(W[0]), x[:, 0]), jnp.bincount(x.argmax(1), length=4)),
    "pooled tangents": lambda x: jax.jvp(lambda x: linen.max_pool(x, (3,), (2,), "SAME"), (x,), (x**2,)),
    "transforms of rows": lambda x: jnp.fft.rfft(x),
    "low precision": lambda x: (x.astype("bfloat16") * (1 / n(x)) * n(x) ** 0.5, jnp.full(x.shape, 2.0)),
}
SELECTING = {
    "a mask": lambda x: (x[x > 0], x[x[:, 0] > 0], x[:, x[0] > 0]),
    "nothing selected": lambda x: (x[x > 9], x[x > 9].sum(), x[x > 9].mean()),
    "all selected": lambda x: x[x > -9].cumsum(),
    "one mask for two": lambda x: (lambda kept: x[kept] @ W + x[kept, :1])(x[:, 0] > 0),
    "statistics of a selection": lambda x: (x[x > -1].mean(), jnp.sort(x[x > 0]), x[x > -1].var()),
    "a selection of a selection": lambda x: (lambda y: y[y < 1])(x[x > 0]),
    "a mask to set": lambda x: (x.at[x > 0].set(0), (lambda m: x.at[m].add(x[m] ** 2))(x < 0)),
    "nonzero": lambda x: (
        jnp.nonzero(x > 0),
        jnp.where(ties(x)),
        jnp.argwhere(x > 1),
        jnp.flatnonzero(x > 0),
    ),
    "unique": lambda x: jnp.unique(ties(x), return_index=True, return_inverse=True, return_counts=True),
    "unique rows": lambda x: jnp.unique(jnp.sign(x[:, :2]), axis=0),
    "the gradient of a selection": jax.grad(lambda x: jnp.sqrt(x[x > 0]).sum()),
    "our gradient of a selection": td.grad(lambda x: jax.nn.gelu(x[x > 0]).sum()),
}
SIZES = (5, 1, 2, 8, 9, 16, 13)


def check(f, sizes=SIZES, oracle=None, tolerance=2e-5, exact=(1, 2)):
    """All sizes but the `exact` ones, whose guards may fail, must run padded."""
    fast = td.jit(f, pad={"x": "n, _", "n": [8, 16]}, strict=True)
    for size in sizes:
        x = normal(size, 4, seed=size)
        assert_same(fast(x), (oracle or jax.jit(f))(x), tolerance)
    unpadded = [plan for plan in fast.explain().split("\nplan ") if "not padded" in plan]
    assert all(any(f"f32[{size},4]\n" in plan for size in exact) for plan in unpadded), fast.explain()
    return fast


def loss_of(f):
    weighed = lambda y: (jnp.sin(y.ravel()) * jnp.cos(jnp.arange(y.size))).sum()
    return lambda x: sum(map(weighed, jax.tree.leaves(f(x))))


@pytest.mark.parametrize("name", [*DIFFERENTIABLE, *OTHERS])
def test_a_rule(name):
    f = (DIFFERENTIABLE | OTHERS)[name]
    check(lambda x: f(x))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_the_rules_in_a_gradient(name):
    loss = loss_of(DIFFERENTIABLE[name])
    oracle = jax.jit(jax.grad(loss))  # compiled for each size, which is most of the work, so both share it
    check(lambda x: jax.grad(loss)(x), (5, 8, 3), oracle, tolerance=1e-4)
    check(lambda x: td.grad(loss)(x), (5, 8, 3), oracle, tolerance=1e-4)


@pytest.mark.parametrize("name", SELECTING)
def test_a_selection(name):
    fast = check(lambda x: SELECTING[name](x), oracle=SELECTING[name], exact=())
    x = normal(11, 4)
    with compilations() as names:
        fast(x)
    assert not names


@pytest.mark.parametrize("grad", [lambda f: f, jax.grad, td.grad])
@pytest.mark.parametrize("masks", ["none", "causal", "given", "both", "a bias"])
def test_attention_stays_one_operator(masks, grad):
    def f(x):
        x, size = jnp.tile(x, (1, 16)), len(x)
        causal, given = jnp.tri(size, dtype=bool), (x[:, :1] > -1) & (x[:, 1] > -1)
        mask = {"causal": causal, "given": given, "both": causal & given}.get(masks)
        return jnp.sin(attend(x / 4, mask, bias=x[:, 0] * x[:, 1:2] if masks == "a bias" else 0)).sum()

    fast = td.jit(lambda x: grad(f)(x), pad="n, _")
    for size in (33, 50, 64):
        assert_same(fast(x := normal(size, 4)), jax.jit(jax.grad(f) if grad is td.grad else grad(f))(x), 1e-4)
    assert "x nn::attention," in fast.explain() and len(fast.debug_state().plans) == 1


@pytest.mark.parametrize("seed", seeds(4, 60))
def test_attention_called_by_name_on_padded_batches_queries_and_keys(seed):
    _, pick = picker(seed)
    params = {
        "is_causal": pick(True, False),
        "fill": pick(-np.inf, -1e9, -2.0, -1e38),
        "softcap": pick(None, 2.0),
    }
    has_bias, has_mask, is_square, rows = (pick(True, False) for _ in range(4))

    def f(q, k):
        k = q * 2 if is_square else k
        scores = q[..., :1] * k[:, None, :, 0]
        extras = (
            (scores if rows else scores[:1, :1]) if has_bias else None,
            (scores > -0.1).at[..., 0].set(True) if has_mask else None,
        )
        return td.ops.nn.attention(q, k, -k, *extras, **params), td.ops.nn.attention_backward(
            q, q, k, -k, *extras, **params
        )

    fast = td.jit(f, pad=("b, t, _", "b, s, _"))
    for batch, queries, keys in ((2, 5, 7), (1, 16, 1), (3, 1, 16)):
        args = normal(batch, queries, 4), normal(batch, keys, 4, seed=1)
        flat = lambda tree: jnp.concatenate([x.ravel() for x in jax.tree.leaves(tree)])
        assert_same(flat(fast(*args)), flat(f(*args)))
    assert "not padded" not in fast.explain()


STEPS = [
    lambda x, y: x - x.mean(0),
    lambda x, y: x / (1 + abs(x).max(1, keepdims=True)),
    lambda x, y: x.T,
    lambda x, y: jnp.concatenate([x, x[::-1] ** 2]),
    lambda x, y: jnp.concatenate([y.T @ y[:, :1] * x[:1], x]),
    lambda x, y: jnp.tanh(x @ x.T),
    lambda x, y: x.reshape(x.shape[::-1]),
    lambda x, y: jnp.stack([x, -x], 1).reshape(-1, x.shape[1]),
    lambda x, y: x[::2],
    lambda x, y: x[-3:, ::-2],
    lambda x, y: x[x.shape[0] // 3 :],
    lambda x, y: jnp.roll(x, 3, 1),
    lambda x, y: jnp.sort(x, 0),
    lambda x, y: lax.cumsum(x, 1, reverse=True) / x.shape[1],
    lambda x, y: jax.nn.softmax(x, 0),
    lambda x, y: jnp.pad(x, ((1, -x.shape[0] % 3), (0, 1)), constant_values=0.5),
    lambda x, y: x.at[1::2, :-1].multiply(2, unique_indices=True),
    lambda x, y: x.at[y.argmax(0), 0].add(y.sum(0)),
    lambda x, y: x[y.argmax(1)],
    lambda x, y: lax.dynamic_update_slice(x, -x[: x.shape[0] // 2 + 1, :1], (y.argmax(), y.argmin())),
    lambda x, y: lax.reduce_window(x, -jnp.inf, lax.max, (3, 2), (2, 1), "SAME"),
    lambda x, y: lax.conv(x[None, None], y[0, 0] * W[None, None, :3, :2], (1, 2), "SAME")[0, 0],
    lambda x, y: lax.scan(lambda c, row: (jnp.sin(c + row),) * 2, x.mean(0), x, reverse=True)[1],
    lambda x, y: x * jax.random.uniform(KEY, x.shape),
    lambda x, y: jnp.einsum("ab,cd->ad", x, y) / y.size,
]


@pytest.mark.parametrize("seed", seeds(8, 200))
def test_a_generated_program_on_two_padded_axes(seed):
    rng, pick = picker(seed)
    steps = [pick(*STEPS) for _ in range(4)]

    def chain(x):
        y = x
        for step in steps:
            x = step(x, y)
        return x

    f = lambda x: (chain(x), jax.grad(loss_of(chain))(x))
    fast = td.jit(f, pad={"x": "n, m", "n": [4, 7], "m": [5]})
    with jax.enable_x64(True):
        for shape in [(6, 4), *((pick(0, 1, 2, 4, 5, 7), pick(1, 2, 3, 5)) for _ in range(3))]:
            x = jnp.asarray(rng.normal(size=shape))
            try:
                expected = jax.jit(f)(x)
            except (TypeError, ValueError, IndexError, ZeroDivisionError) as error:
                with pytest.raises(type(error)):
                    fast(x)
            else:
                # A gradient may be zero but for rounding, so it is measured on the scale of the input.
                joined = lambda pair, x=x: (pair[0], jnp.stack([pair[1], x]))
                assert_same(joined(fast(x)), joined(expected), 1e-6)
        assert "padded as" in fast.explain().split("\nplan ")[1], fast.explain()
