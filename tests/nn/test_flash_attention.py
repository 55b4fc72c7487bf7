"""The flash kernels for GPUs and TPUs, run on a CPU.

Pallas has an interpret mode. cuDNN has none, so its custom call is replaced by what its manual says it does.
The cases that are marked `gpu` run the real one.
"""

import functools
import json
import re
import socket

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_same, in_processes, normal, picker
from jax._src.cudnn import fused_attention_stablehlo as jaxs_cudnn
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tracedispatch as td
from tracedispatch._jax import flash_kernels
from tracedispatch._jax.source import current_names
from tracedispatch._util.timing import Timing
from tracedispatch.bench import meshes, published
from tracedispatch.compile import tuning
from tracedispatch.compile.program import compile_graph
from tracedispatch.dispatch.table import registry
from tracedispatch.dispatch.target import Target
from tracedispatch.graph.bodies import nodes_within
from tracedispatch.graph.graph import from_jaxpr
from tracedispatch.graph.interpreter import run_node
from tracedispatch.jit import report
from tracedispatch.nn.attention import fused, tpu

LOWEST = float(jnp.finfo(jnp.bfloat16).min)


def like_cudnn(q, k, v, saved, *, scale, is_causal, window=None, bias=None, lengths=None, score_mod=None):
    """It is strict where the real one is, or is reported to be. Its backward pass trusts what was saved."""
    rows, columns, group = q.shape[1], k.shape[1], q.shape[2] // k.shape[2]
    assert q.dtype.itemsize == 2 and (is_causal or window is None) and (rows == columns or not is_causal)
    assert score_mod is None or not (is_causal or lengths is not None)
    assert bias is None or ((score_mod or bias.dtype == q.dtype) and bias.shape[2:] == (rows, columns))
    assert bias is None or rows % 2 == columns % 2 == 0
    row, column = np.ogrid[:rows, :columns]
    seen = (
        (row >= column) & (row - column < (window or rows)) if is_causal else np.ones((rows, columns), bool)
    )
    seen = seen if lengths is None else seen & (column < lengths[:, None, None, None])

    def logits_of(q, k):
        logits = jnp.einsum("btnd,bsnd->bnts", q, k.repeat(group, 2)) * scale
        return jnp.where(seen, (score_mod or jnp.add)(logits, 0 if bias is None else bias), -jnp.inf)

    mixed = lambda weights, v: jnp.einsum("bnts,bsnd->btnd", weights, v.repeat(group, 2))
    wide = lambda x: x.astype("float32")
    logits, pull_back = jax.vjp(logits_of, wide(q), wide(k))
    if saved is None:
        return mixed(jax.nn.softmax(logits), wide(v)).astype(q.dtype), jax.nn.logsumexp(logits, -1)
    grad, out, log_sum_exp = map(wide, saved)
    weights = jnp.exp(logits - log_sum_exp[..., None])
    dweights, dv = jax.vjp(mixed, weights, wide(v))[1](grad)
    mean = jnp.einsum("btnd,btnd->bnt", grad, out)[..., None]
    return [each.astype(q.dtype) for each in (*pull_back(weights * (dweights - mean)), dv)]


@pytest.fixture
def taken(monkeypatch, request):
    """The names of the variants that have run, such as "splash", "cudnn lengths" or "as written"."""
    names = set()

    def noting(module, function, name):
        is_absent = function == "cudnn" and not request.node.get_closest_marker("gpu")
        run = like_cudnn if is_absent else getattr(module, function)

        def noted(*args, **options):
            extras = [key for key in ("lengths", "bias") if options.get(key) is not None]
            jax.debug.callback(lambda: names.add(" ".join([name, *extras])))
            return run(*args, **options)

        monkeypatch.setattr(module, function, noted)

    noting(tpu, "_splash", "splash")
    noting(tpu, "_dense", "pallas")
    noting(flash_kernels, "cudnn", "cudnn")
    noting(fused, "_in_blocks", "as written")
    fused._run.clear_cache()
    yield names
    fused._run.clear_cache()


def graph_for(platform, fn, *args):
    return compile_graph(from_jaxpr(jax.make_jaxpr(fn)(*args)), Target(platform)).executable(args).graph


def as_on(platform, fn, *args):
    """`fn` as td.jit compiles it for that platform, with the kernels called directly."""
    graph, key = graph_for(platform, fn, *args), getattr(td.Key, platform.upper())

    def step(node, arrays):
        if "flash" not in node.op.name:
            return run_node(node, arrays, current_names())
        args, params = node.op.unpack(arrays, node.params)
        results = (entry.fn(*args, **params) for entry in registry.at(node.op, key))
        return next(each for each in results if each is not NotImplemented)

    names = {node.op.name for node in nodes_within(graph.nodes)}
    assert "nn::flash_attention" in names and "lax::dot_general" not in names
    return jax.jit(lambda *args: graph._schedule.run(zip(graph.inputs, args), step))


def attend(q, k, v, bias=None, mask=None, cap=None, fill=LOWEST):
    k, v = (x.repeat(q.shape[2] // x.shape[2], 2) for x in (k, v))
    logits = jnp.einsum("bthd,bshd->bhts", q, k, preferred_element_type="float32") * 0.5
    logits = logits if cap is None else cap * jnp.tanh(logits / cap)
    logits = logits if bias is None else logits + bias
    logits = logits if mask is None else jnp.where(mask, logits, fill)
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(logits).astype(q.dtype), v)


def both_passes(fn, vjp=jax.vjp):
    def run(q, k, v, *extras):
        out, pull_back = vjp(lambda *qkv: fn(*qkv, *extras), q, k, v)
        return [out, *pull_back(normal(*out.shape, seed=9, dtype=out.dtype))]

    return run


def heads(platform, rows=131, columns=131, dtype=None):
    dtype = dtype or {"tpu": jnp.float32, "gpu": jnp.bfloat16}[platform]
    shapes = (2, rows, 4, 16), (2, columns, 2, 16), (2, columns, 2, 16)
    return [normal(*shape, seed=seed, dtype=dtype) for seed, shape in enumerate(shapes)]


def assert_agree(got, expected):
    for one, two in zip(got, expected, strict=True):
        assert one.dtype == two.dtype
        one, two = np.asarray(one, float), np.asarray(two, float)
        scale = np.abs(two).max(initial=0, where=np.isfinite(two))
        np.testing.assert_allclose(one, two, 0, scale * (2e-5 if got[0].dtype == "float32" else 2e-2))


ROW, COLUMN = np.ogrid[:131, :131]
CAUSAL, WINDOW = ROW >= COLUMN, (ROW >= COLUMN) & (ROW - COLUMN < 20)
TOKENS = {
    "whole": np.ones((2, 131), int),
    "right": np.arange(131) < np.array([[100], [131]]),
    "left": np.arange(131) >= np.array([[30], [0]]),
    "packed": np.array([np.repeat([1, 2, 3, 0], [40, 50, 30, 11]), np.repeat([1, 2], [1, 130])]),
}
by_key = lambda ids: ids[:, None, None, :] > 0
by_query = lambda ids: ids[:, None, :, None] > 0
same = lambda ids: ids[:, None, :, None] == ids[:, None, None, :]
MASKS = {
    "nothing": lambda ids: {},
    "causal": lambda ids: {"mask": CAUSAL},
    "window": lambda ids: {"mask": WINDOW},
    "two-sided window": lambda ids: {"mask": (ROW - COLUMN < 9) & (COLUMN - ROW < 5)},
    "soft cap": lambda ids: {"mask": CAUSAL & by_key(ids), "cap": 2.0},
    "keys, as BERT": lambda ids: {"bias": jnp.where(by_key(ids), 0, LOWEST)},
    "keys, times -10,000": lambda ids: {"bias": (1 - by_key(ids).astype("float32")) * -1e4},
    "causal bias, as Llama": lambda ids: {"bias": jnp.where(CAUSAL & by_key(ids), 0, LOWEST)},
    "keys and queries, as Flax": lambda ids: {"mask": by_query(ids) & by_key(ids)},
    "segments": lambda ids: {"mask": same(ids)},
    "causal segments": lambda ids: {"mask": CAUSAL & same(ids) & by_key(ids)},
    "window and keys": lambda ids: {"mask": WINDOW & by_key(ids)},
    "minus infinity": lambda ids: {"mask": CAUSAL & by_key(ids), "fill": -np.inf},
    "mild bias": lambda ids: {"bias": jnp.where(CAUSAL & by_key(ids), 0, -1e4)},
    "bias for each head": lambda ids: {
        "bias": normal(1, 4, 131, 131, dtype=jnp.bfloat16),
        "mask": by_key(ids),
    },
}
WRITTEN, LENGTHS, DENSE = "as written", "cudnn lengths", "cudnn bias"
EXPECTED = {  # for each mask and each kind of tokens: what runs on a TPU, and on a GPU
    "nothing": {"whole": ("splash", "cudnn")},
    "causal": {"whole": ("splash", "cudnn")},
    "window": {"whole": ("splash", "cudnn")},
    "two-sided window": {"whole": ("splash", DENSE)},
    "soft cap": {"right": ("splash", DENSE), "left": ("splash", DENSE)},
    "keys, as BERT": {"right": ("splash", LENGTHS), "left": ("splash", DENSE)},
    "keys, times -10,000": {"right": ("splash", LENGTHS)},
    "causal bias, as Llama": {"right": ("splash", LENGTHS), "left": ("splash", DENSE)},
    "keys and queries, as Flax": {"right": ("splash", LENGTHS), "left": ("splash", DENSE)},
    "segments": {"whole": ("splash", LENGTHS), "packed": ("splash", DENSE)},
    "causal segments": {"packed": ("splash", DENSE)},
    "window and keys": {"right": ("splash", DENSE)},
    "minus infinity": {"right": ("splash", LENGTHS), "left": (WRITTEN, WRITTEN)},
    "mild bias": {"right": ("splash", LENGTHS), "left": (WRITTEN, WRITTEN)},
    "bias for each head": {"right": ("pallas", DENSE)},
}
QUICK = ("window", "causal bias, as Llama", "causal segments", "minus infinity")
on_both = pytest.mark.parametrize(
    "platform", ["tpu", "gpu", pytest.param("gpu", marks=pytest.mark.gpu, id="real cuDNN")]
)


def check(platform, run, args, taken):
    """Returns the variants that ran."""
    taken.clear()
    assert_agree(run[0](*args), run[1](*args))
    jax.effects_barrier()
    return set(taken)


def contenders(platform, fn, *args):
    return as_on(platform, fn, *args), jax.jit(fn)


@on_both
@pytest.mark.parametrize(
    "form", [form if form in QUICK else pytest.param(form, marks=pytest.mark.sweep) for form in MASKS]
)
def test_each_form_of_mask_gets_its_variant_and_jaxs_results(form, platform, taken):
    fn = both_passes(lambda q, k, v, ids: attend(q, k, v, **MASKS[form](ids)))
    arrays = heads(platform)
    if form == "soft cap" and platform == "gpu" and not flash_kernels.cudnn_has_score_mod():
        assert "cudnn" not in lowered(fn, *arrays, jnp.ones((2, 131), int), platform="cuda")
        return
    run = contenders(platform, fn, *arrays, jnp.ones((2, 131), int))
    for tokens, variants in EXPECTED[form].items():
        ran = check(platform, run, [*arrays, jnp.asarray(TOKENS[tokens], int)], taken)
        assert ran == {variants[platform == "gpu"]}, tokens


@on_both
def test_a_mask_that_is_an_argument_is_examined_as_the_program_runs(platform, taken):
    arrays, random = heads(platform), np.random.default_rng(0).random((2, 1, 131, 131)) < 0.5
    run = contenders(platform, both_passes(lambda q, k, v, mask: attend(q, k, v, mask=mask)), *arrays, random)
    random[0, 0, 7] = False
    for mask, variants in (
        (CAUSAL & by_key(TOKENS["right"]), ("splash", LENGTHS)),
        (CAUSAL & random, ("pallas", DENSE)),
        (random, ("pallas", DENSE)),
    ):
        assert check(platform, run, [*arrays, mask], taken) == {variants[platform == "gpu"]}


@on_both
def test_values_that_a_kernel_would_skip_wrongly_go_the_plain_way(platform, taken):
    fn = both_passes(lambda q, k, v: attend(q, k, v, mask=CAUSAL, fill=-1e4))
    q, k, v = heads(platform)
    run = contenders(platform, fn, q, k, v)
    assert WRITTEN not in check(platform, run, (q, k, v), taken)
    spoiled = lambda x: x.at[0, 130, 0, 0].set(jnp.nan)
    for arrays in ((q, k, spoiled(v)), (q, spoiled(k), v), (spoiled(q), k, v)):
        assert check(platform, run, arrays, taken) == {WRITTEN}
    # Every visible logit of the first queries is below the fill.
    assert check(platform, run, (q.at[..., 0].set(256), k.at[:, :3, :, 0].set(-256), v), taken) == {WRITTEN}


@on_both
@pytest.mark.parametrize("rows", [1, pytest.param(40, marks=pytest.mark.sweep)])
def test_decoding_against_a_cache(platform, rows, taken):
    def step(q, k, v, filled):
        return [attend(q, k, v, mask=jnp.arange(200) <= filled + jnp.arange(rows)[:, None])]

    args = *heads(platform, rows, 200), jnp.int32(70)
    variants = ("splash", LENGTHS) if rows == 1 else ("pallas", DENSE)
    assert check(platform, contenders(platform, step, *args), args, taken) == {variants[platform == "gpu"]}


@pytest.mark.parametrize(
    "seed",
    [
        *range(4),
        *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(4, 40)),
        *(pytest.param(seed, marks=pytest.mark.gpu, id=f"real-{seed}") for seed in range(40)),
    ],
)
def test_cudnn_at_sizes_and_with_masks_that_are_drawn(seed, taken):
    rng, pick = picker(seed)
    rows, depth = pick(1, 17, 64, 192, 257, 320, 512), pick(8, 40, 64, 80, 128, 192, 256)
    columns, dtype = pick(max(rows, 16), max(rows, 16), 77, 448), pick(jnp.bfloat16, jnp.float16)
    batch, (count, shared) = pick(1, 3), pick((1, 1), (4, 4), (6, 2), (4, 1))
    shapes = (batch, rows, count, depth), *[(batch, columns, shared, depth)] * 2
    arrays = [normal(*shape, seed=at, dtype=dtype) for at, shape in enumerate(shapes)]
    options = pick({}, {"is_causal": True}, {"is_causal": True, "local_window_size": (pick(0, 9, 130), 0)})
    options = options if rows == columns else {}
    bias = normal(pick(1, batch), pick(1, count), pick(1, rows), columns, dtype=dtype)
    ends = rng.integers(1, columns + 1, (batch, 1, 1, 1))
    right, left = np.arange(columns) < ends, np.arange(columns) >= ends - 1
    extras = pick({}, {"mask": right}, {"mask": left}, {"bias": bias}, {"bias": bias, "mask": right})
    fn = lambda q, k, v, *given: jax.nn.dot_product_attention(q, k, v, **dict(zip(extras, given)), **options)
    args = [*arrays, *map(jnp.asarray, extras.values())]
    got = as_on("gpu", both_passes(fn, td.vjp), *args)(*args)
    wide = jax.jit(both_passes(fn))(*(x.astype("float32") if x.dtype == dtype else x for x in args))
    size = max(np.abs(x).max() for x in wide[1:])  # where a query sees one key, some gradients are zero
    for one, two, scale in zip(got, wide, [np.abs(wide[0]).max(), size, size, size], strict=True):
        np.testing.assert_allclose(np.asarray(one, float), two, 0, 2e-2 * scale)
    jax.effects_barrier()
    assert taken and WRITTEN not in taken


@pytest.mark.parametrize("vjp", [jax.vjp, td.vjp], ids=["jax", "td"])
def test_a_float16_bias_for_each_head_reaches_cudnn_whatever_its_values(vjp, taken):
    args = *heads("gpu", dtype=jnp.float16), normal(1, 4, 131, 131, dtype=jnp.float16).at[..., 3].set(1e-6)
    got = as_on("gpu", both_passes(jax.nn.dot_product_attention, vjp), *args)(*args)
    wide = jax.jit(both_passes(jax.nn.dot_product_attention))(*(x.astype("float32") for x in args))
    assert_agree(got, [x.astype("float16") for x in wide])
    assert taken == {DENSE}


def test_float16_with_float32_logits(taken):
    fn = both_passes(functools.partial(jax.nn.dot_product_attention, is_causal=True))
    run = as_on("gpu", fn, *(arrays := heads("gpu", dtype=jnp.float16)))
    wide = jax.jit(fn)(*(x.astype("float32") for x in arrays))
    assert_agree(run(*arrays), [x.astype("float16") for x in wide])
    assert taken == {"cudnn"}


@on_both
def test_jaxs_own_function_with_grouped_queries_and_a_bias_as_its_mask(platform, taken):
    bias = lambda ids: jnp.where(CAUSAL & by_key(ids), 0, LOWEST)
    fn = both_passes(lambda q, k, v, ids: jax.nn.dot_product_attention(q, k, v, bias(ids)))
    args = *heads(platform), jnp.asarray(TOKENS["right"], int)
    assert check(platform, contenders(platform, fn, *args), args, taken) == {
        {"tpu": "splash", "gpu": LENGTHS}[platform]
    }


def test_a_learnt_bias_gets_its_gradient(taken):
    args = *heads("tpu"), normal(1, 4, 131, 131)
    fn = lambda *args: list(
        jax.grad(lambda *xs: jnp.sin(attend(*xs, mask=CAUSAL)).sum(), (0, 1, 2, 3))(*args)
    )
    assert check("tpu", contenders("tpu", fn, *args), args, taken) == {"pallas"}


# Programs that are lowered for devices which this machine does not have.


def lowered(fn, *args, platform):
    return td.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def flash_calls(platform, fn, *args):
    names = [node.op.name for node in nodes_within(graph_for(platform, fn, *args).nodes)]
    return names.count("nn::flash_attention"), names.count("nn::flash_attention_backward")


def layer(x, w, around=lambda f: f):
    q, k, v = jnp.einsum("bthd,nde->nbthe", x, w)
    return x + around(functools.partial(jax.nn.dot_product_attention, is_causal=True))(q * 1.5 + k, k, v)


STACKS = {
    "unrolled": (lambda x, ws: functools.reduce(layer, ws, x), (2, 2)),
    "scanned": (lambda x, ws: jax.lax.scan(lambda x, w: (layer(x, w), None), x, ws)[0], (1, 1)),
    "checkpointed": (lambda x, ws: functools.reduce(jax.checkpoint(layer), ws, x), (4, 2)),
    "attention checkpointed": (lambda x, ws: layer(x, ws[0], jax.checkpoint), (2, 1)),
    "both": (lambda x, ws: jax.lax.scan(lambda x, w: (jax.checkpoint(layer)(x, w), None), x, ws)[0], (2, 1)),
}


@pytest.mark.parametrize("grad", [jax.value_and_grad, td.value_and_grad], ids=["jax", "td"])
@pytest.mark.parametrize("stack", STACKS)
def test_the_forward_pass_runs_again_only_under_a_checkpoint(stack, grad):
    (model, calls), args = STACKS[stack], (normal(2, 128, 2, 16), normal(2, 3, 16, 16) / 4)
    step = lambda *args: jax.tree.leaves(grad(lambda *args: jnp.sin(model(*args)).sum(), (0, 1))(*args))
    assert flash_calls("tpu", step, *args) == calls
    assert_same(jax.jit(graph_for("tpu", step, *args))(*args), jax.jit(step)(*args), 1e-4)


@pytest.mark.parametrize(
    ("platform", "dtype", "calls"),
    [
        ("tpu", jnp.bfloat16, ["splash_mha_fwd", "splash_mha_dq", "splash_mha_dkv"]),
        ("cuda", jnp.bfloat16, ["__cudnn$fmhaSoftmax(", "__cudnn$fmhaSoftmaxBackward("]),
        ("cuda", jnp.float32, []),
    ],
)
def test_flaxs_attention_is_fused_by_default_but_not_in_an_export(platform, dtype, calls):
    model = nnx.MultiHeadAttention(2, 128, dtype=dtype, decode=False, rngs=nnx.Rngs(0))
    loss = lambda model, x, ids: model(x, mask=nnx.make_causal_mask(ids)).sum()
    step, args = nnx.value_and_grad(loss), (model, normal(2, 197, 128), jnp.ones((2, 197)))
    text = lowered(step, *args, platform=platform).replace('"', "")
    assert all(name in text for name in calls) and ("custom_call" in text) == bool(calls)
    exported = td.jit(lambda *args: step(*args)[0]).export(*args, platforms=platform)
    assert "custom_call" not in exported.mlir_module()


@pytest.mark.parametrize("spec", [P("data"), P("data", None, "model")])
@pytest.mark.parametrize(("platform", "kernel"), [("tpu", "splash_mha_dkv"), ("cuda", "fmhaSoftmaxBackward")])
def test_the_kernels_run_on_each_shard_of_a_mesh(platform, kernel, spec):
    mesh = Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("data", "model"))
    typed = lambda dtype, spec, *shape: jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))
    arrays = [typed(jnp.bfloat16, spec, 8, 256, count, 64) for count in (4, 2, 2)]
    fn = both_passes(lambda q, k, v, ids: attend(q, k, v, mask=jnp.tri(256, dtype=bool) & by_key(ids)))
    text = lowered(fn, *arrays, typed(jnp.int32, P("data"), 8, 256), platform=platform)
    assert kernel in text and not re.search("all_reduce|all_gather|all_to_all", text)


def test_a_users_kernel_for_attention_comes_before_ours(lib):
    lib.impl(td.ops.nn.attention, td.Key.TPU)(lambda q, k, v, *_, **__: jnp.tanh(q))
    text = lowered(attend, *heads("tpu"), platform="tpu")
    assert "tanh" in text and "custom_call" not in text


@pytest.mark.parametrize("extra", ["window", "lengths", "bias"])
def test_cudnn_is_called_as_jaxs_public_function_calls_it(extra, monkeypatch):
    monkeypatch.setattr(jaxs_cudnn, "check_cudnn_version", lambda: 91900)
    lengths, mask = jnp.array([5, 64]), jnp.asarray(CAUSAL[None, None, :64, :64])
    ours, theirs = {
        "window": ({"window": 8}, {"local_window_size": (7, 0)}),
        "lengths": ({"lengths": lengths}, {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}),
        "bias": ({"bias": mask.astype(jnp.bfloat16)}, {"mask": mask}),
    }[extra]

    def by_us(*qkv):
        run = functools.partial(flash_kernels.cudnn, *qkv, scale=0.25, is_causal=True, **ours)
        return run((qkv[0], *run(None)))

    def by_jax(*qkv):
        run = functools.partial(
            jax.nn.dot_product_attention, is_causal=True, implementation="cudnn", **theirs
        )
        return jax.vjp(run, *qkv)[1](qkv[0])

    def calls(fn):
        text = jax.jit(fn).trace(*heads("gpu", 64, 64)).lower(lowering_platforms=("cuda",)).as_text()
        return [re.sub(r"%[\w#:]+", "%", line).strip() for line in text.splitlines() if "__cudnn" in line]

    for kind in ("fwd", "bwd"):  # its custom partitioning would hide the calls in a callback
        wrapper = getattr(jaxs_cudnn, f"_dot_product_attention_{kind}_p_wrapper")
        monkeypatch.setattr(wrapper, "bind", wrapper.impl)
    monkeypatch.setattr(jaxs_cudnn, "should_export_dbias", lambda *_: False, raising=False)  # we ask for none
    assert len(calls(by_us)) == 2 and calls(by_us) == calls(by_jax)


# The check before a kernel's first use, with the CPU standing in for a GPU.


@pytest.fixture
def device(monkeypatch, tmp_path):
    """`device.kernel` is what cuDNN does, and `device.seconds` is how long it takes beside a plain 2 ms."""

    def timed(contenders, rounds):
        timed.races += 1
        return {name: Timing((2e-3 if name == "decomposition" else timed.seconds,)) for name in contenders}

    timed.kernel, timed.seconds, timed.races = like_cudnn, 1e-3, 0
    real = flash_kernels.cudnn

    def cudnn(*args, **options):  # the real call is for the lowered program, and the stand-in for the check
        return (timed.kernel if tuning.is_worthwhile(False) else real)(*args, **options)

    monkeypatch.setattr(flash_kernels, "cudnn", cudnn)
    monkeypatch.setattr(fused, "_run", fused._run.__wrapped__)
    monkeypatch.setattr(tuning, "time_alternately", timed)
    monkeypatch.setattr(tuning, "local_device", lambda key: jax.devices("cpu")[0])
    monkeypatch.setenv("TRACEDISPATCH_CACHE_DIR", str(tmp_path))
    return timed


def in_a_new_process(fn=lambda q, k, v, ids: attend(q, k, v, mask=CAUSAL & by_key(ids))):
    """The kernels that a program for a GPU calls, and what it would tell `explain()`."""
    tuning._known.cache_clear()
    registry.note_change()
    args = *heads("gpu"), jnp.ones((2, 131), int)
    program = compile_graph(from_jaxpr(jax.make_jaxpr(fn)(*args)), Target("gpu"))
    text = program.executable(args).whole.function.trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    reasons = [
        line.partition("is left out, because ")[2]
        for _, line in report._describe_segment(program, alone=True)
    ]
    return set(re.findall(r"__cudnn\$\w+", text)), [*filter(None, reasons)]


def test_a_kernel_that_is_right_and_quicker_is_used_and_not_checked_again(device):
    fn = both_passes(lambda q, k, v, ids: attend(q, k, v, mask=CAUSAL & by_key(ids)))
    calls, reasons = in_a_new_process(fn)
    assert {"__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"} <= calls and not reasons
    assert (in_a_new_process(fn), device.races) == ((calls, []), 2)


def test_a_slower_kernel_is_left_out_and_the_reason_is_kept(device, tmp_path):
    device.seconds = 3e-3
    for _ in range(2):
        assert in_a_new_process() == (set(), ["it takes 3.0 ms, against 2.0 ms"])
    stored = json.loads((tmp_path / "tuning-v1.json").read_text())
    assert device.races == 1 and [*stored["choices"].values()] == ["decomposition"]


def ignoring_lengths(*args, lengths=None, **options):
    return like_cudnn(*args, **options)


def one_key_too_many(*args, lengths=None, **options):
    return like_cudnn(*args, lengths=None if lengths is None else lengths + 1, **options)


def ignoring_the_bias(*args, bias=None, **options):
    return like_cudnn(*args, **options)


def in_base_two(*args, **options):
    out, log_sum_exp = like_cudnn(*args, **options)
    return out, log_sum_exp / np.log(2)


def refusing(*args, **options):
    raise RuntimeError("No engine supports this graph.\nMore lines")


@pytest.mark.parametrize(
    "kernel",
    [one_key_too_many, refusing]
    + [
        pytest.param(each, marks=pytest.mark.sweep)
        for each in (ignoring_lengths, ignoring_the_bias, in_base_two)
    ],
)
def test_a_kernel_that_is_wrong_or_fails_is_left_out(kernel, device):
    device.kernel = kernel
    with pytest.warns(td.TuningWarning, match="cudnn_attention"):
        calls, (reason,) = in_a_new_process()
    assert not calls and device.races == 0
    assert reason == (
        "it cannot run here (No engine supports this graph.)" if kernel is refusing else "it is wrong"
    )


def choose_as_one_of_two(port, index, folder):
    """Each process finds another kernel the quicker, and one of them also has a call of its own."""
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_cpu_collectives_implementation", None)
    jax.distributed.initialize(
        address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    lib = td.Library("race")
    op = lib.define("double(Tensor x) -> Tensor")
    lib.decomposition(op)(lambda x: 2 * x)
    lib.impl(op, td.Key.CPU)(lambda x: x + x)
    tuning.choices_file = lambda: tuning.Path(folder, f"{index}.json")
    tuning.time_alternately = lambda contenders, _: {
        name: Timing((1 + ((name == "decomposition") == index),)) for name in contenders
    }
    if index:
        td.jit(op, tune=True)(jnp.ones(3))
    (fast := td.jit(op, tune=True))(jnp.ones(2))
    tuning.Path(folder, f"{index}.txt").write_text(fast.explain().split(", by ")[1].splitlines()[0])
    jax.distributed.shutdown()


@pytest.mark.outside
def test_all_processes_of_a_job_make_the_same_choice(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    in_processes(choose_as_one_of_two, [(port, index, str(tmp_path)) for index in (0, 1)])
    assert (tmp_path / "0.txt").read_text() == (tmp_path / "1.txt").read_text()


def published_model(name):
    """The gradient of two layers in bfloat16, and the types of its weights and of its batch."""
    ids = jax.ShapeDtypeStruct((8, 256), jnp.int32)
    pytest.importorskip("tunix" if name in ("qwen3", "gemma3") else "transformers.modeling_flax_utils")
    if name == "bert":
        config = {"num_hidden_layers": 2, "vocab_size": 512}
        model, weights = published.Model("BertForMaskedLM", config, None).build(jnp.bfloat16)
        logits, batch = lambda weights, ids: model(ids, ids > 0, params=weights).logits, ids
    elif name == "vit":
        config = {"num_hidden_layers": 2}
        model, weights = published.Model("ViTForImageClassification", config, None).build(jnp.bfloat16)
        logits = lambda weights, images: model(images, params=weights).logits
        batch = jax.ShapeDtypeStruct((8, 3, 224, 224), jnp.bfloat16)
    else:
        (logits, weights), batch = getattr(meshes, name)(jnp.bfloat16), ids
    return jax.grad(lambda *args: jnp.sin(logits(*args)).astype("float32").sum()), weights, batch


@pytest.mark.sweep
@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "vit", "qwen3", "gemma3"])
def test_every_layer_of_a_published_model_is_fused(name, count, monkeypatch):
    monkeypatch.setattr(meshes, "LAYERS", 2)
    monkeypatch.setattr(meshes, "CLASSES", 512)
    monkeypatch.setitem(meshes._TUNIX, "num_layers", 2)
    step, weights, batch = published_model(name)
    mesh = Mesh(jax.devices("cpu")[:count], "data")
    on = lambda spec: lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))
    args = jax.tree.map(on(P()), weights), on(P("data"))(batch)
    for platform, kernel in (("tpu", "splash_mha_dkv"), ("cuda", "fmhaSoftmaxBackward")):
        text = lowered(step, *args, platform=platform)
        assert kernel in text and len(re.findall(r"call @_run", text)) == 4  # both passes of both layers
