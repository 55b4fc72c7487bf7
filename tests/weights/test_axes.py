"""Factors follow how a weight is used, and no use of an adapted or quantized weight rebuilds it."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from helpers import assert_same, memory, normal
from jax import lax
from weight_helpers import as_floats, lora, quantize, refusing_to_rebuild, shapes_of, trained

import tracedispatch as td

RNGS = lambda: nnx.Rngs(0)


def stack(make, count, axis=0):
    return nnx.vmap(lambda key: make(nnx.Rngs(key)), out_axes=axis)(
        jax.random.split(jax.random.key(0), count)
    )


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (lambda: nnx.LinearGeneral(512, (8, 64), use_bias=False, rngs=RNGS()), [(512, 2), (2, 8, 64)]),
        (lambda: nnx.LinearGeneral((8, 4), 6, axis=(-2, -1), rngs=RNGS()), [(8, 4, 2), (2, 6)]),
        (lambda: nnx.LinearGeneral(5, 6, batch_axis={0: 3}, rngs=RNGS()), [(3, 5, 2), (3, 2, 6)]),
        (lambda: nnx.Einsum("BTD,NDH->BTNH", (4, 12, 6), rngs=RNGS()), [(12, 2), (2, 4, 6)]),
        (lambda: nnx.Einsum("ETD,EDF->ETF", (4, 12, 6), rngs=RNGS()), [(4, 12, 2), (4, 2, 6)]),
        (lambda: nnx.Conv(32, 64, (3, 3), use_bias=False, rngs=RNGS()), [(3, 3, 32, 2), (2, 64)]),
        (lambda: nnx.ConvTranspose(5, 7, 3, transpose_kernel=True, rngs=RNGS()), [(3, 5, 2), (2, 7)]),
        (lambda: stack(lambda rngs: nnx.Linear(5, 7, rngs=rngs), 3), [(3, 5, 2), (3, 2, 7)]),
        (lambda: stack(lambda rngs: nnx.Linear(5, 7, rngs=rngs), 3, 1), [(5, 3, 2), (2, 3, 7)]),
        (lambda: eqx.nn.Conv2d(4, 6, 3, key=jax.random.key(0)), [(4, 3, 3, 2), (2, 6)]),
    ],
)
def test_a_layer_describes_its_weight(make, shapes):
    assert shapes_of(lora(make(), rank=2)) == shapes


def test_the_sizes_of_large_projections():
    heads = nnx.LinearGeneral(512, (8, 64), use_bias=False, rngs=RNGS())
    assert sum(x.size for x in td.lora_factors(lora(heads, rank=8)).values()) == 8192
    use = lambda p: jnp.einsum("BTD,NDH->BTNH", jnp.ones((1, 2, 1152)), p["w"])
    assert shapes_of(lora({"w": jnp.ones((4, 1152, 256))}, rank=8, example=use)) == [(1152, 8), (8, 4, 256)]


def test_a_convolution_changes_by_its_rank():
    conv = nnx.Conv(32, 64, (3, 3), use_bias=False, rngs=RNGS())
    change = td.merge_lora(trained(lora(conv, rank=2))).kernel[...] - conv.kernel[...]
    assert np.linalg.matrix_rank(change.reshape(-1, 64), tol=1e-4) == 2


X, IDS, IMAGES = normal(3, 8), jnp.array([[2, 0], [1, 2]]), normal(2, 5, 5, 8)
conv = lambda w, **options: lax.conv_general_dilated(
    IMAGES, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"), **options
)
scanned = lambda ws: lax.scan(lambda x, w: (jnp.tanh(x @ w), None), X, ws)[0]

USES = {
    "heads": ((4, 8, 6), lambda w: jnp.einsum("td,ndh->tnh", X, w), [(8, 2), (2, 4, 6)]),
    "a cube": ((8, 8, 8), lambda w: jnp.einsum("td,ndh->tnh", X, w), [(8, 2), (2, 8, 8)]),
    "two inputs": ((3, 6, 8), lambda w: jnp.einsum("nh,ndh->d", X, w), [(3, 8, 2), (2, 6)]),
    "on the left": ((4, 6, 8), lambda w: w @ X.T, [(8, 2), (2, 4, 6)]),
    "flattened": ((8, 4, 6), lambda w: X @ w.reshape(8, 24), [(8, 2), (2, 4, 6)]),
    "unflattened": ((8, 24), lambda w: jnp.einsum("td,dnh", X, w.reshape(8, 4, 6)), [(8, 2), (2, 24)]),
    "split": ((8, 24), lambda w: [X @ part for part in jnp.split(w, 3, 1)], [(8, 2), (2, 24)]),
    "experts": ((3, 8, 6), lambda w: jax.vmap(jnp.dot)(X, w), [(3, 8, 2), (3, 2, 6)]),
    "experts last": ((8, 6, 3), lambda w: jnp.einsum("ed,dfe->ef", X, w), [(8, 2, 3), (2, 6, 3)]),
    "routed": ((3, 8, 6), lambda w: jnp.einsum("td,tkdf->tkf", X[:2], w[IDS]), [(3, 8, 2), (3, 2, 6)]),
    "ragged": ((2, 8, 6), lambda w: lax.ragged_dot(X, w, jnp.array([1, 2])), [(2, 8, 2), (2, 2, 6)]),
    "indexed": ((2, 8, 6), lambda w: (X @ w[0]) * (X @ w[1]), [(2, 8, 2), (2, 2, 6)]),
    "unpacked": ((2, 8, 6), lambda w: [X @ part for part in w], [(2, 8, 2), (2, 2, 6)]),
    "scanned": ((8, 8, 8), scanned, [(8, 8, 2), (8, 2, 8)]),
    "scanned on 1": ((8, 8, 8), lambda w: scanned(w.swapaxes(0, 1)), [(8, 8, 2), (2, 8, 8)]),
    "fori_loop": ((3, 8, 8), lambda w: lax.fori_loop(0, 3, lambda i, x: x @ w[i], X), [(3, 8, 2), (3, 2, 8)]),
    "scanned experts": (
        (2, 3, 8, 8),
        lambda ws: lax.scan(lambda x, w: (jnp.einsum("ed,edf->ef", x, w), None), X, ws)[0],
        [(2, 3, 8, 2), (2, 3, 2, 8)],
    ),
    "checkpointed": ((8, 4, 6), jax.checkpoint(lambda w: jnp.tensordot(X, w, 1)), [(8, 2), (2, 4, 6)]),
    "in a branch": (
        (8, 4, 6),
        lambda w: lax.cond(X.sum() > 0, lambda: jnp.tensordot(X, w, 1), lambda: jnp.tensordot(-X, w, 1)),
        [(8, 2), (2, 4, 6)],
    ),
    "scaled": ((8, 4, 6), lambda w: jnp.tensordot(X, w * 0.5, 1), [(8, 2), (2, 4, 6)]),
    "convolution": ((3, 3, 8, 6), conv, [(3, 3, 8, 2), (2, 6)]),
    "grouped": ((3, 3, 4, 6), lambda w: conv(w, feature_group_count=2), [(3, 3, 4, 2), (2, 6)]),
    "flipped": ((3, 3, 6, 8), lambda w: conv(w[::-1, ::-1].swapaxes(2, 3)), [(3, 3, 8, 2), (2, 6)]),
}
REBUILT_IF_QUANTIZED = {
    "flattened",
    "unflattened",
    "routed",
    "ragged",
    "scaled",
    "convolution",
    "grouped",
    "flipped",
}


@pytest.mark.parametrize("name", USES)
def test_a_trace_shows_the_axes(name):
    shape, use, shapes = USES[name]
    run, weights = lambda p: use(p["w"]), {"w": normal(*shape) / 3}
    adapted = trained(lora(weights, rank=2, alpha=3, example=run))
    assert shapes_of(adapted) == shapes
    factors = td.lora_factors(adapted)
    score = lambda y: sum((x * normal(*x.shape)).sum() for x in jax.tree.leaves(y))
    loss = lambda prepare: (
        lambda factors: score(td.with_values(run)(prepare(td.lora(weights, factors=factors))))
    )
    expected = jax.value_and_grad(loss(td.merge_lora))(factors)
    assert_same(expected[0], score(run(as_floats(adapted))), 1e-4)
    with refusing_to_rebuild():
        assert_same(td.jit(jax.value_and_grad(loss(lambda model: model)))(factors), expected, 1e-4)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("name", USES)
def test_quantized_weights_are_right_with_an_example_and_without(name, bits):
    shape, use, _ = USES[name]
    run, weights = lambda p: use(p["w"]), {"w": normal(*shape) / 3}
    for example in (None, run):
        small = quantize(weights, bits=bits, example=example)
        assert_same(as_floats(small), weights, 0.01 if bits == 8 else 0.1)
        expected = run(as_floats(small))
        with refusing_to_rebuild(example is not None and name not in REBUILT_IF_QUANTIZED):
            assert_same(td.with_values(run)(small), expected, 1e-4)


class Layer(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        return linen.LayerNorm()(linen.Dense(64)(x)), None


@pytest.mark.parametrize("axis", [0, 1])
def test_linen_scans_on_any_axis(axis):
    model = linen.scan(Layer, variable_axes={"params": axis}, split_rngs={"params": True}, length=6)()
    x = normal(2, 64)
    variables, run = model.init(jax.random.key(0), x, None), lambda v: model.apply(v, x, None)[0]
    adapted = trained(lora(quantize(variables, bits=4, example=run), rank=2, example=run))
    assert sum(x.size for x in td.lora_factors(adapted).values()) == 1536
    expected = run(td.merge_lora(adapted))
    with refusing_to_rebuild():
        assert_same(td.jit(run)(adapted), expected, 1e-4)


class Expert(nnx.Module):
    def __init__(self, rngs):
        self.w = nnx.Param(jax.random.normal(rngs(), (8, 6)))

    def __call__(self, x):
        return jnp.dot(x, self.w)


def test_experts_under_nnx_vmap_are_a_stack():
    run = lambda experts: nnx.vmap(lambda expert: expert(X))(experts)
    adapted = trained(lora(stack(Expert, 3), rank=2, example=run))
    assert shapes_of(adapted) == [(3, 8, 2), (3, 2, 6)]
    expected = run(td.merge_lora(adapted))
    with refusing_to_rebuild():
        assert_same(run(adapted), expected)


@pytest.mark.parametrize(
    ("model", "example", "message"),
    [
        ({"a": {"w": jnp.ones((4, 8, 6))}}, None, r"axes of a/w \[4, 8, 6\].*Give example="),
        (stack(lambda rngs: nnx.Linear(4, 4, rngs=rngs), 4), None, "axes of kernel.*Give example="),
        ({"w": jnp.ones((4, 8, 6))}, lambda p: 0.0, "axes of w.*does not use it"),
        ({"w": jnp.ones((8, 8, 8))}, lambda p: (p["w"] @ X.T, X @ p["w"]), "axes of w.*disagree"),
    ],
)
def test_axes_are_never_guessed(model, example, message):
    with pytest.raises(ValueError, match=message):
        lora(model, example=example)


def test_what_an_example_may_be():
    layer = Expert(RNGS())
    assert shapes_of(lora(layer, rank=2, example=(X,))) == [(8, 2), (2, 6)]
    for model, example in ((layer, X), ({"w": X}, (X,))):
        with pytest.raises(TypeError, match="a tuple of arguments"):
            lora(model, example=example)


def test_a_trace_changes_nothing_and_finds_what_is_no_matrix():
    class Model(nnx.Module):
        def __init__(self):
            self.where, self.tok, self.norm_in = (nnx.Param(normal(n, 8)) for n in (3, 5, 8))
            self.dropout = nnx.Dropout(0.5, rngs=RNGS())

        def __call__(self, ids):
            return self.dropout(self.tok[ids] + self.where[...]) @ self.norm_in

    adapted = lora(model := Model(), example=(jnp.arange(3),))
    assert [*td.lora_factors(adapted)] == ["norm_in/down", "norm_in/up"]
    assert model.dropout.rngs.count[...] == adapted.dropout.rngs.count[...] == 0


def test_a_tied_array_gets_one_pair_and_stays_tied():
    weights = {"a": {"w": (tied := normal(8, 8))}, "b": {"w": tied}}
    for modules in (None, "b"):
        factors = td.lora_factors(adapted := trained(lora(weights, modules=modules)))
        merged = td.merge_lora(adapted)
        assert len(factors) == 2 and merged["a"]["w"] is merged["b"]["w"] and (merged["a"]["w"] != tied).all()
    # A transformation gives each path a tracer of its own.
    assert_same(
        jax.jit(lambda weights, factors: td.merge_lora(td.lora(weights, factors=factors)))(weights, factors),
        merged,
    )


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "bfloat16", "float16"])
def test_narrow_weights_get_float32_factors(dtype):
    weights = {"w": normal(8, 6).astype(dtype)}
    adapted = trained(lora(weights, rank=2))
    down, up = td.lora_factors(adapted).values()
    assert down.dtype == up.dtype == jnp.float32 and td.merge_lora(adapted)["w"].dtype == dtype
    exact = weights["w"].astype(jnp.float32) + down @ up
    assert_same(td.jit(lambda p: X @ p["w"].astype(jnp.float32))(adapted), X @ exact)
    narrow = lambda p: jnp.dot(X.astype(dtype), p["w"], preferred_element_type=jnp.float32)
    assert_same(td.jit(narrow)(adapted), X.astype(dtype).astype(jnp.float32) @ exact, 2**-7)


@pytest.mark.parametrize("convert", [lora, quantize])
@pytest.mark.parametrize("wrap", [dict, linen.FrozenDict, lambda v: {"generator": v}])
def test_other_collections_are_left_alone(convert, wrap):
    changed = convert(wrap({"params": {"kernel": normal(16, 16)}, "rotary": {"table": normal(32, 16)}}))
    kinds = [isinstance(x, td.Value) for x in jax.tree.leaves(changed, lambda x: isinstance(x, td.Value))]
    assert kinds == [True, False]


def test_embeddings_are_known_by_their_type():
    key = jax.random.key(0)
    model = {"tok": eqx.nn.Embedding(10, 8, key=key), "out": eqx.nn.Linear(8, 4, key=key)}
    assert [*td.lora_factors(lora(model))] == ["out/weight/down", "out/weight/up"]
    assert [*td.lora_factors(lora(model, modules="tok"))] == ["tok/weight/down", "tok/weight/up"]


@pytest.mark.parametrize(
    ("modules", "expected"),
    [
        (["q_proj"], "0/attn/q_proj 1/attn/q_proj q_proj"),
        (["attn.q_proj", "kq_proj"], "0/attn/q_proj 1/attn/q_proj 0/kq_proj 1/kq_proj"),
        ("layers/1", "1/attn/q_proj 1/kq_proj"),
    ],
)
def test_bare_names_choose_every_module_of_that_name(modules, expected):
    dense = lambda: {"kernel": normal(4, 4)}
    weights = {
        "layers": [{"attn": {"q_proj": dense()}, "kq_proj": dense()} for _ in range(2)],
        "q_proj": dense(),
    }
    found = {
        name.removeprefix("layers/").partition("/kernel")[0]
        for name in td.lora_factors(lora(weights, modules=modules))
    }
    assert found == {*expected.split()}


LOOKUPS = [
    lambda table, ids: table[ids],
    lambda table, ids: jnp.take(table, ids, axis=0),
    lambda table, ids: jnp.take(table, ids, axis=0, fill_value=0),
    lambda table, ids: jnp.take(table, ids, axis=1),
    lambda table, ids: td.ops.nn.embedding(table, ids),
    lambda table, ids: jax.vmap(lambda i: table[i])(ids[0]),
]


@pytest.mark.parametrize("bits", [None, 8, 4])
@pytest.mark.parametrize("lookup", LOOKUPS)
def test_a_lookup_computes_only_its_rows(lookup, bits):
    weights, ids = {"embedding": normal(100, 44)}, jnp.array([[0, 43, 99, 7], [100, -1, 7, 12]])
    adapted = trained(lora(quantize(weights, bits=bits) if bits else weights, modules="embedding"))
    run = lambda p: lookup(p["embedding"], ids)
    assert_same(td.with_values(run)(adapted), run(as_floats(adapted)))
    nodes = [node for node in td.trace(run, adapted).nodes if node.op.name != "lax::stop_gradient"]
    assert max(var.aval.size for node in nodes for var in node.outputs) < 100 * 44


@pytest.mark.optimised
def test_eight_rows_take_the_memory_of_eight_rows():
    table = lora(nnx.Embed(4096, 256, rngs=RNGS()), modules="embedding")
    assert memory(td.jit(lambda table, ids: table(ids)), table, jnp.arange(8)).temporary < 4 * 8 * 256 * 4
