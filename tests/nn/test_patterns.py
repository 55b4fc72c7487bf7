import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import check_composites, composites, normal
from jax import lax

import tracedispatch as td
from tracedispatch.graph.graph import from_jaxpr
from tracedispatch.nn.activations import operators as activations
from tracedispatch.rewrite.axis_patterns import AxisPattern
from tracedispatch.rewrite.constants import Evaluator

X = normal(2, 5, 8)
W, B = normal(8, seed=1), normal(8, seed=2)


@pytest.mark.parametrize("custom_jvp", [False, True])
@pytest.mark.parametrize("axis", [-1, 0, 1])
def test_softmax(axis, custom_jvp):
    with jax.softmax_custom_jvp(custom_jvp):
        check_composites(lambda x: jax.nn.softmax(x, axis), X, expected={"softmax": 1})


@pytest.mark.parametrize("approximate", [True, False])
def test_gelu(approximate):
    check_composites(lambda x: jax.nn.gelu(x, approximate), X, expected={"gelu": 1})


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize("bias", [True, False])
def test_layer_norm_of_linen_and_nnx(fast, scale, bias):
    options = {"epsilon": 1e-2, "use_fast_variance": fast, "use_scale": scale, "use_bias": bias}

    def both(x, w, b):
        params = {name: value for name, value, on in (("scale", w, scale), ("bias", b, bias)) if on}
        layer = nnx.LayerNorm(8, rngs=nnx.Rngs(0), **options)
        for name, value in params.items():
            getattr(layer, name).set_value(value)
        return nn.LayerNorm(**options).apply({"params": params}, x), layer(x)

    graph = check_composites(both, X, W, B, expected={"layer_norm": 2})
    assert len(graph.nodes) == 2


def layer_norm(x, w, b, **options):
    return nn.LayerNorm(**options).apply({"params": {"scale": w, "bias": b}}, x)


ALL_THREE = {"softmax": 1, "gelu": 1, "layer_norm": 1}


def all_three(x, w, b):
    return jax.nn.softmax(jax.nn.gelu(layer_norm(x, w, b)))


def test_bfloat16():
    check_composites(
        all_three, *(a.astype(jnp.bfloat16) for a in (X, W, B)), expected=ALL_THREE, tolerance=0.03
    )


def test_float64():
    with jax.enable_x64():
        check_composites(
            all_three, *(a.astype(jnp.float64) for a in (X, W, B)), expected=ALL_THREE, tolerance=1e-12
        )


@pytest.mark.parametrize("axis", [0, 1])
def test_under_vmap(axis):
    check_composites(jax.vmap(all_three, (axis, None, None)), X, W, B, expected=ALL_THREE)


@pytest.mark.parametrize(
    "wrap",
    [
        jax.checkpoint,
        lambda f: lambda x: lax.map(f, x),
        lambda f: lambda x: lax.cond(x.sum() < 99, f, jnp.sin, x),
    ],
)
def test_inside_bodies(wrap):
    graph = check_composites(lambda x, w, b: wrap(lambda x: all_three(x, w, b))(x), X, W, B, expected={})
    assert all(f"nn::{name}(" in str(graph) for name in ALL_THREE)


@jax.custom_jvp
def _softmax(x):  # the same name and body as JAX's own, and another rule
    shifted = jnp.exp(x - jnp.max(x, -1, initial=-jnp.inf, keepdims=True))
    return shifted / jnp.sum(shifted, -1, keepdims=True)


@_softmax.defjvp
def _softmax_jvp(primals, tangents):
    return _softmax(*primals), 2 * tangents[0]


def gelu_like(x, cubic=0.044715, outer=None):
    cdf = 0.5 * (1.0 + jnp.tanh(np.float32(np.sqrt(2 / np.pi)) * (x + cubic * x**3)))
    return (x if outer is None else outer) * cdf, cdf


def softmax_like(x, summed=-1):
    shifted = jnp.exp(x - lax.stop_gradient(jnp.max(x, -1, initial=-jnp.inf, keepdims=True)))
    return shifted / shifted.sum(summed, keepdims=True)


def test_the_near_misses_below_do_match_when_left_as_they_are():
    check_composites(lambda x: softmax_like(gelu_like(x)[0]), X, expected={"gelu": 1, "softmax": 1})


@pytest.mark.parametrize(
    "fn",
    [
        _softmax,
        lambda x: gelu_like(x, cubic=0.0447)[0],
        lambda x: gelu_like(x, outer=x + 1)[0],
        gelu_like,  # an inner value is used elsewhere
        lambda x: softmax_like(x, summed=1),
        lambda x: jax.nn.softmax(x, (1, 2)),
        lambda x: jax.nn.softmax(x, where=x > -1),
        lambda x: nn.LayerNorm(reduction_axes=(1, 2), use_scale=False, use_bias=False).apply({}, x),
        lambda x: nn.LayerNorm(reduction_axes=1, use_scale=False, use_bias=False).apply({}, x),
    ],
)
def test_near_misses_are_left_alone(fn):
    x = normal(2, 8, 8)
    found = composites(td.trace(fn, x))
    assert set(found) <= {"mean"}
    check_composites(fn, x, expected=found)


def test_a_weight_along_another_axis_stays_outside_the_layer_norm():
    fn = lambda x, b: nn.LayerNorm(use_scale=False, feature_axes=1).apply({"params": {"bias": b}}, x)
    graph = check_composites(fn, normal(2, 8, 8), B, expected={"layer_norm": 1})
    assert graph.nodes[-1].op is td.ops.lax.add


IDS = jnp.array([[1, 0, 7, 7, -2], [3, 3, 2, 0, 5]])
IMAGES, KERNEL = normal(2, 6, 5, 4), normal(3, 3, 1, 8)


def stats(module, *args):
    return module.init_with_output({"params": jax.random.key(0), "dropout": jax.random.key(1)}, *args)[0]


def frozen_batch_norm(x):
    layer = nnx.BatchNorm(8, use_running_average=True, rngs=nnx.Rngs(0))
    layer.mean[...], layer.var[...], layer.scale[...] = B, W**2, W
    return layer(x)


def centred(x):
    return x - x.mean(-1, keepdims=True)


def picked(x, ids):
    return jnp.take_along_axis(x, ids[..., None], -1)


def conv(x, kernel, groups=4):
    return lax.conv_general_dilated(x, kernel, (2, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), groups)


# name of the composite, then after a space what tells the case from others: function, arguments
AS_WRITTEN = {
    **{op.schema.name: (getattr(jax.nn, op.schema.name), 3 * X) for op in activations.ALL},
    "leaky_relu with a slope": (lambda x: jax.nn.leaky_relu(x, 0.2), X),
    "elu with alpha": (lambda x: jax.nn.elu(x, 0.5), X),
    "celu with alpha": (lambda x: jax.nn.celu(x, 0.5), X),
    "relu under vmap": (jax.vmap(jax.nn.relu, 1), X),
    "silu by hand": (lambda x: jax.nn.sigmoid(x) * x, X),
    "gelu of GPT-2": (lambda x: 0.5 * x * (1.0 + jnp.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))), X),
    "gelu of BERT": (lambda x: x * 0.5 * (1.0 + lax.erf(x / 2**0.5)), X),
    "softmax by hand": (lambda x: (e := jnp.exp(x - x.max(1, keepdims=True))) / e.sum(1, keepdims=True), X),
    "log_softmax": (lambda x: jax.nn.log_softmax(x, 1), X),
    "logsumexp": (lambda x: jax.nn.logsumexp(x, (0, 2), keepdims=True), X),
    "logsumexp of all": (jax.scipy.special.logsumexp, X),
    "mean": (lambda x: x.mean((0, 1)), X),
    "mean in bfloat16": (lambda x: x.mean(1), X.astype(jnp.bfloat16)),
    "var": (lambda x: x.var(1, ddof=1), X),
    "var by hand": (lambda x: jnp.square(centred(x)).mean(-1), X),
    "std": (lambda x: x.std(keepdims=True), X),
    "vector_norm": (lambda x: jnp.linalg.norm(x, axis=1), X),
    "vector_norm of all": (jnp.linalg.norm, X),
    "vector_norm by hand": (lambda x: jnp.sqrt((x**2).sum(-1)), X),
    "vector_norm of one": (lambda x: jnp.linalg.norm(x, axis=-1), X[..., :1]),
    "hypot": (jnp.hypot, X, X + 1),
    "layer_norm by hand": (
        lambda x, w, b: w * (centred(x) / jnp.sqrt(x.var(-1)[..., None] + 1e-5)) + b,
        X,
        W,
        B,
    ),
    "layer_norm by rsqrt": (
        lambda x: (y := centred(x)) * lax.rsqrt((y * y).mean(-1, keepdims=True) + 0.1),
        X,
    ),
    "rms_norm of Linen": (lambda x, w: nn.RMSNorm().apply({"params": {"scale": w}}, x), X, W),
    "rms_norm of NNX": (lambda x: nnx.RMSNorm(8, use_scale=False, rngs=nnx.Rngs(0))(x), X),
    "rms_norm by hand": (lambda x, w: x * lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6) * w, X, W),
    "batch_norm of NNX": (frozen_batch_norm, X),
    "batch_norm on axis 1": (
        functools.partial((norm := nn.BatchNorm(True, axis=1)).apply, norm.init(jax.random.key(0), X)),
        X,
    ),
    "dropout of Linen": (lambda x: stats(nn.Dropout(0.25, (1,), deterministic=False), x), X),
    "dropout of NNX": (lambda x: nnx.Dropout(0.1, rngs=nnx.Rngs(0))(x), X),
    "embedding of Linen": (
        lambda w, ids: nn.Embed(8, 3).apply({"params": {"embedding": w}}, ids),
        normal(8, 3),
        IDS,
    ),
    "embedding by index": (lambda w, ids: w[ids], normal(8, 3), IDS),
    "nll_loss": (lambda x, ids: -picked(x, ids), X, IDS),
    "softmax_cross_entropy": (optax.softmax_cross_entropy_with_integer_labels, X, IDS),
    "softmax_cross_entropy of one row": (optax.softmax_cross_entropy_with_integer_labels, X[:1], IDS[:1]),
    "softmax_cross_entropy dense": (optax.softmax_cross_entropy, X, jax.nn.one_hot(IDS, 8)),
    "softmax_cross_entropy by hand": (
        lambda x, ids: jax.nn.logsumexp(x, -1) - picked(x, ids)[..., 0],
        X,
        IDS,
    ),
    "max_pool": (lambda x: nnx.max_pool(x, (2, 2), (2, 2), "SAME"), IMAGES),
    "avg_pool": (lambda x: nn.avg_pool(x, (3, 2)), IMAGES),
    "depthwise_conv": (conv, IMAGES, KERNEL),
}


@pytest.mark.parametrize("name", AS_WRITTEN)
def test_a_form_is_recognised(name):
    fn, *args = AS_WRITTEN[name]
    check_composites(fn, *args, expected={name.split()[0]: 1}, tolerance=0.01 if "bfloat16" in name else 1e-5)


def test_a_pattern_that_was_first_sought_under_a_mesh_is_found_without_one():
    pattern = AxisPattern(td.ops.nn.hard_tanh, jax.nn.hard_tanh, {"lt"})
    with jax.sharding.use_abstract_mesh(
        jax.sharding.AbstractMesh((4,), ("a",), (jax.sharding.AxisType.Auto,))
    ):
        assert pattern.example
    graph = from_jaxpr(jax.make_jaxpr(jax.nn.hard_tanh)(X))
    assert any(pattern.matches(pattern.example, graph.outputs[0], Evaluator(limit=1)))


def test_batch_norm_in_training():
    variables = {"params": {"scale": W, "bias": B}, "batch_stats": {"mean": B, "var": W}}
    check_composites(
        lambda x: nn.BatchNorm(False).apply(variables, x, mutable=True),
        X,
        expected={"batch_norm": 1, "mean": 2},
    )


surrogate = jax.custom_jvp(jax.nn.relu.fun)  # JAX's own body, and another rule
surrogate.defjvps(lambda g, y, x: g * jax.nn.sigmoid(x))


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (surrogate, [X]),
        (lambda x: jnp.maximum(x, 0), [X]),  # whose slope at 0 is a half
        (lambda x: x * jax.nn.sigmoid(1.702 * x), [X]),
        (lambda x: jnp.where(x > 0, x, 0.1 * x), [X]),
        (lambda x: x.sum(1) / 4, [X]),
        (lambda x: jnp.sqrt((x**2).sum(-1) + 1e-6), [X]),
        (lambda x: jnp.sqrt((x * x[::-1] + 9).sum(-1)), [X]),
        (lambda x, ids: -jnp.take_along_axis(x, ids[:, None], 1), [X, IDS[:, :1] * jnp.ones(8, int) % 5]),
        (lambda x: nn.avg_pool(x, (2, 2), padding="SAME", count_include_pad=False), [IMAGES]),
        (lambda x, kernel: conv(x, kernel, groups=2), [IMAGES, normal(3, 3, 2, 8)]),
    ],
)
def test_other_near_misses_are_left_alone(fn, args):
    check_composites(fn, *args, expected={})


Q, K, V = (normal(2, 6, 4, 8, seed=seed) for seed in range(3))
TRIANGLE = np.tri(6, dtype=bool)
PADDING = jnp.array([[1, 1, 1, 1, 0, 0], [0, 1, 1, 1, 1, 1]], bool)
BIAS = normal(1, 4, 6, 6, seed=4)


def one_query_by_head(q, k, v):
    return jax.nn.softmax(q[:, :, :1] @ k.mT) @ v


def by_hand(q, k, v, edit=lambda logits: logits, axis=-1, weights=lambda w: w):
    q, k, v = (x.transpose(0, 2, 1, 3) for x in (q, k, v))
    return weights(jax.nn.softmax(edit(q @ k.swapaxes(-1, -2) / jnp.sqrt(8)), axis)) @ v


def flax_masks(padding):
    return nn.combine_masks(nn.make_causal_mask(padding), nn.make_attention_mask(padding, padding))


def keys_first(q, k, v):
    logits = jnp.where(TRIANGLE.T, jnp.einsum("bshd,bthd->hbst", k, q), -jnp.inf)
    return jnp.einsum("hbst,bshe->ebth", jax.nn.softmax(logits, 2), v)


def grouped(q, k, v):
    logits = jnp.einsum("btkgd,bskd->bkgts", q.reshape(2, 6, 2, 2, 8), k[:, :, :2])
    return jnp.einsum("bkgts,bskd->btkgd", jax.nn.softmax(logits), v[:, :, :2])


sdpa = jax.nn.dot_product_attention
# name: function, more arguments, whether it is causal, the shape of the mask that is left
ATTENTIONS = {
    "jax": (sdpa, (), False, None),
    "jax causal": (functools.partial(sdpa, is_causal=True), (), True, None),
    "jax bias": (functools.partial(sdpa, scale=0.3), (BIAS,), False, None),
    "jax padding": (lambda q, k, v, p: sdpa(q, k, v, mask=p[:, None, None]), (PADDING,), False, (2, 1, 1, 6)),
    "jax both": (
        lambda q, k, v, p: sdpa(q, k, v, mask=p[:, None, None], is_causal=True),
        *((PADDING,), True, (2, 1, 6, 6)),
    ),
    "jax window": (functools.partial(sdpa, local_window_size=(2, 0)), (), True, (1, 1, 6, 6)),
    "jax grouped": (lambda q, k, v: sdpa(q, k[:, :, :2], v[:, :, :2], is_causal=True), (), True, None),
    "jax one key head": (lambda q, k, v: sdpa(q, k[:, :, :1], v[:, :, :1], is_causal=True), (), True, None),
    "jax cross": (lambda q, k, v: sdpa(q[:, :3], k, v, is_causal=True), (), True, None),
    "jax unbatched": (lambda q, k, v: sdpa(q[0], k[0], v[0], is_causal=True), (), True, None),
    "jax under vmap": (jax.vmap(functools.partial(sdpa, is_causal=True)), (), True, None),
    "nnx": (
        lambda q, k, v: nnx.dot_product_attention(q, k, v, mask=nnx.make_causal_mask(PADDING)),
        (),
        True,
        None,
    ),
    "linen": (
        lambda q, k, v: nn.dot_product_attention(q, k, v, mask=nn.make_causal_mask(PADDING)),
        (),
        True,
        None,
    ),
    "linen masks": (
        lambda q, k, v, p, b: nn.dot_product_attention(q, k, v, b, flax_masks(p)),
        *((PADDING, BIAS), True, (2, 1, 6, 6)),
    ),
    "by hand": (functools.partial(by_hand, edit=lambda x: jnp.where(TRIANGLE, x, -jnp.inf)), (), True, None),
    "inverted": (functools.partial(by_hand, edit=lambda x: jnp.where(~TRIANGLE, -1e9, x)), (), True, None),
    "small fill": (functools.partial(by_hand, edit=lambda x: jnp.where(TRIANGLE, x, 0.5)), (), True, None),
    "additive": (
        functools.partial(by_hand, edit=lambda x: x + np.float32(-1e4) * ~TRIANGLE),
        (),
        False,
        None,
    ),
    "anticausal": (
        functools.partial(by_hand, edit=lambda x: jnp.where(TRIANGLE.T, x, -1e9)),
        *((), False, (1, 1, 6, 6)),
    ),
    "one ahead": (
        functools.partial(by_hand, edit=lambda x: jnp.where(jnp.tri(6, k=1, dtype=bool), x, -1e9)),
        *((), False, (1, 1, 6, 6)),
    ),
    "soft cap": (
        functools.partial(by_hand, edit=lambda x: jnp.where(TRIANGLE, jnp.tanh(x / 2) * 2, -1e9)),
        (),
        True,
        None,
    ),
    "grouped by hand": (grouped, (), False, None),
    "repeated heads": (
        lambda q, k, v: by_hand(q, *(x[:, :, :2].repeat(2, 2) for x in (k, v))),
        (),
        False,
        None,
    ),
    "keys first": (keys_first, (), True, None),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(name):
    fn, more, causal, mask_shape = ATTENTIONS[name]
    graph = check_composites(fn, Q, K, V, *more, expected={"attention": 1})
    (node,) = (node for node in graph.nodes if node.op is td.ops.nn.attention)
    (*_, mask), params = node.op.unpack(node.inputs, node.params)
    assert (params["is_causal"], mask and mask.aval.shape) == (causal, mask_shape)


@pytest.mark.parametrize("name", ["jax causal", "linen"])
def test_attention_in_bfloat16(name):
    check_composites(
        ATTENTIONS[name][0],
        *(x.astype(jnp.bfloat16) for x in (Q, K, V)),
        expected={"attention": 1},
        tolerance=0.03,
    )


@pytest.mark.parametrize(
    "options",
    [
        {"axis": -2},
        {"edit": lambda x: 5 * jnp.tanh(jnp.where(TRIANGLE, x, -9.0) / 5)},
        {"edit": lambda x: -5 * jnp.tanh(x / 5)},
        {"edit": lambda x: x * BIAS},
        {"edit": lambda x: jnp.where(TRIANGLE, x, BIAS)},
        {"edit": lambda x: jnp.where(TRIANGLE, x, -3.0) * 2},
        {"edit": lambda x: jnp.where(TRIANGLE, x, -3.0) + BIAS},
        {"edit": lambda x: jnp.where(PADDING[0], jnp.where(TRIANGLE, x, -3.0), -2.0)},
        {"edit": lambda x: jnp.where(x > 0, x, -1e9)},
        {"edit": lambda x: x + x},
        {"edit": lambda x: lax.optimization_barrier(x)},
        {"weights": lambda w: w * TRIANGLE},
        {"weights": lambda w: w.swapaxes(-1, -2)},
    ],
)
def test_what_is_nearly_attention_keeps_only_its_softmax(options):
    check_composites(functools.partial(by_hand, **options), Q, K, V, expected={"softmax": 1})


def test_attention_whose_weights_are_returned_is_no_match():
    def with_weights(q, k, v):
        kept = []
        return by_hand(q, k, v, weights=lambda w: kept.append(w) or w), kept[0]

    check_composites(with_weights, Q, K, V, expected={"softmax": 1})


def dropped(weights):
    return weights * TRIANGLE


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (
            functools.partial(by_hand, weights=dropped),
            r"lax::mul \(.*test_patterns.py:\d+\) changes its weights",
        ),
        (functools.partial(by_hand, edit=jnp.sin), r"lax::sin \(.*\) is not a constant scale"),
        (functools.partial(by_hand, axis=-2), "the second matmul does not sum over the softmax's axis"),
        (lambda *arrays: one_query_by_head(*(x.swapaxes(1, 2) + 1 for x in arrays)), "it has one query"),
        (lambda *arrays: by_hand(*(x.astype(jnp.float16) for x in arrays)), "its logits are in float16"),
        (jax.grad(lambda q, k, v: (sdpa(q, k, v) ** 2).sum()), "a backward pass uses the values inside it"),
        (
            td.grad(lambda q, k, v: (by_hand(q, k, v, weights=dropped) ** 2).sum()),
            "lax::mul .* changes its weights",
        ),
        (lambda *qkv: lax.map(lambda _: by_hand(*qkv, edit=jnp.sin), jnp.ones(9)), "lax::sin"),
        (sdpa, None),
        (td.grad(lambda q, k, v: (sdpa(q, k, v) ** 2).sum()), None),
        (lambda q, k, v: jax.nn.softmax(q[0, 0] @ k[0, 0].T), None),
    ],
)
def test_explain_says_why_attention_is_not_recognised(fn, reason):
    fast = td.jit(fn)
    fast.plan_for(Q, K, V)
    lines = [line for line in fast.explain().splitlines() if "not recognised" in line]
    assert len(lines) == bool(reason)
    assert not reason or re.search(rf"test_patterns.py:\d+\), because {reason}", lines[0]), lines
