"""Steps that were written for one device, and shardings for them as people write them by hand."""

import functools
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tracedispatch as td
from tracedispatch.bench import published
from tracedispatch.estimate.hlo import work_in

RANDOM = np.random.default_rng(0)
OPTIMIZER = optax.sgd(0.05, 0.9)
WIDTH, HEADS, INNER, TOKENS, CLASSES = 128, 8, 512, 64, 1024


class Case(NamedTuple):
    step: Any
    """From the weights, the optimizer's state and a batch to the next two and the loss."""
    args: tuple[Any, ...]
    megatron: dict[str, int]
    """For a pattern of weights' names, the axis that tensor parallelism splits."""


def training(loss, weights, batch, megatron):
    def step(weights, state, batch):
        value, gradients = jax.value_and_grad(loss)(weights, batch)
        updates, state = OPTIMIZER.update(gradients, state)
        return optax.apply_updates(weights, updates), state, value

    return Case(step, (weights, OPTIMIZER.init(weights), batch), megatron)


def ids(batch):
    return RANDOM.integers(CLASSES, size=(batch, TOKENS), dtype=np.int32)


def weight(*shape):
    return jnp.asarray(RANDOM.standard_normal(shape, np.float32) / shape[-2] ** 0.5)


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def from_transformers(name, **config):
    return published.Model(name, config, lambda *_: {}).build(jnp.float32)


ENCODER = {
    "hidden_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "intermediate_size": INNER,
}
BERTS_AXES = {"(query|key|value|intermediate)": -1, "output.*dense.*kernel": 0, "word_embeddings": 0}


def llama(batch):
    model, weights = from_transformers(
        "LlamaForCausalLM", **ENCODER, vocab_size=CLASSES, max_position_embeddings=TOKENS
    )
    loss = lambda weights, ids: cross_entropy(model(ids, params=weights).logits[:, :-1], ids[:, 1:])
    return training(loss, weights, ids(batch), {"([qkv]|gate|up)_proj|lm_head": -1, "(o|down)_proj|embed": 0})


def bert(batch):
    model, weights = from_transformers(
        "BertForMaskedLM", **ENCODER, vocab_size=CLASSES, max_position_embeddings=TOKENS
    )
    logits = lambda weights, ids: model(ids, params=weights, train=True, dropout_rng=jax.random.key(1)).logits
    return training(
        lambda weights, ids: cross_entropy(logits(weights, ids), ids), weights, ids(batch), BERTS_AXES
    )


def images(batch, side):
    return RANDOM.standard_normal((batch, 3, side, side), np.float32), RANDOM.integers(
        8, size=batch, dtype=np.int32
    )


def vit(batch):
    model, weights = from_transformers(
        "ViTForImageClassification", **ENCODER, image_size=64, patch_size=8, num_labels=8
    )
    loss = lambda weights, batch: cross_entropy(model(batch[0], params=weights).logits, batch[1])
    return training(loss, weights, images(batch, 64), BERTS_AXES)


def resnet(batch):
    sizes = {"embedding_size": 32, "hidden_sizes": [64, 128], "depths": [1, 1], "layer_type": "basic"}
    model, variables = from_transformers("ResNetForImageClassification", **sizes, num_labels=8)

    def loss(weights, batch):
        output, _ = model(batch[0], params=variables | {"params": weights}, train=True)
        return cross_entropy(output.logits, batch[1])

    axes = {"layer_0.*(convolution|normalization)": -1, "layer_1.*convolution": -2}
    return training(loss, variables["params"], images(batch, 64), axes)


def attended(x, layer):
    query, key, value = (jnp.einsum("btd,dhe->bthe", x, layer[name]) for name in ("query", "key", "value"))
    return jnp.einsum(
        "bthe,hed->btd", jax.nn.dot_product_attention(query, key, value, is_causal=True), layer["out"]
    )


def attention_weights(*stack):
    found = {name: weight(*stack, WIDTH, HEADS, WIDTH // HEADS) / 4 for name in ("query", "key", "value")}
    return found | {"out": weight(*stack, HEADS, WIDTH // HEADS, WIDTH) / 4}


def language_model(layers, weights, batch, axes):
    def loss(weights, ids):
        x = jax.nn.standardize(layers(weights["embedding"][ids], weights["layers"]))
        return cross_entropy(x[:, :-1] @ weights["head"], ids[:, 1:])

    weights = {"layers": weights, "embedding": weight(CLASSES, WIDTH), "head": weight(WIDTH, CLASSES)}
    return training(
        loss, weights, ids(batch), axes | {"query|key|value": -2, "out": -3, "embedding": 0, "head": 1}
    )


def scanned(batch):
    def layer(x, w):
        x += attended(jax.nn.standardize(x), w)
        return x + jax.nn.gelu(jax.nn.standardize(x) @ w["up"]) @ w["down"], None

    weights = attention_weights(3) | {"up": weight(3, WIDTH, INNER), "down": weight(3, INNER, WIDTH)}
    layers = lambda x, weights: jax.lax.scan(jax.checkpoint(layer), x, weights)[0]
    return language_model(layers, weights, batch, {"up": -1, "down": -2})


def experts(batch, count=8, room=16):
    """As in GShard: each token goes to one expert, which has room for so many of each sequence."""

    def layer(x, w):
        x += attended(jax.nn.standardize(x), w)
        gates = jax.nn.softmax((normed := jax.nn.standardize(x)) @ w["router"])
        chosen = jax.nn.one_hot(gates.argmax(-1), count)
        dispatch = chosen[..., None] * jax.nn.one_hot(chosen.cumsum(1).astype(int) - 1, room)
        hidden = jax.nn.gelu(
            jnp.einsum("becd,edf->becf", jnp.einsum("btec,btd->becd", dispatch, normed), w["up"])
        )
        outputs = jnp.einsum("becf,efd->becd", hidden, w["down"])
        return x + jnp.einsum("btec,becd->btd", dispatch * gates[..., None], outputs)

    own = lambda: {
        "router": weight(WIDTH, count),
        "up": weight(count, WIDTH, INNER),
        "down": weight(count, INNER, WIDTH),
    }
    weights = [attention_weights() | own() for _ in range(2)]
    return language_model(
        lambda x, weights: functools.reduce(layer, weights, x), weights, batch, {"up": -1, "down": -2}
    )


def from_torch(batch):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.Qwen3Config(
        **ENCODER, num_key_value_heads=HEADS, head_dim=16, vocab_size=CLASSES, use_cache=False
    )
    graph, weights, rest = nnx.split(td.from_torch(transformers.Qwen3ForCausalLM(config)), nnx.Param, ...)
    loss = lambda weights, ids: cross_entropy(
        nnx.merge(graph, weights, rest, copy=True)(ids).logits[:, :-1], ids[:, 1:]
    )
    return training(loss, weights, ids(batch), {"([qkv]|gate|up)_proj|lm_head|embed": 0, "(o|down)_proj": 1})


def waves(now, before, speed):
    """Twenty steps of the wave equation on a torus, and its energy."""

    def step(state, _):
        now, before = state
        around = sum(jnp.roll(now, shift, axis) for shift in (-1, 1) for axis in (0, 1))
        return (2 * now - before + speed * (around - 4 * now), now), None

    (now, before), _ = jax.lax.scan(step, (now, before), length=20)
    return now, before, ((now - before) ** 2).sum()


def by_hand(case):
    """Data parallelism, FSDP and Megatron's tensor parallelism, where the batch allows them."""
    mesh = Mesh(jax.devices(), "x")

    def along(x, axis):
        is_split = axis is not None and x.ndim >= max(axis + 1, -axis) and x.shape[axis] % mesh.size == 0
        return NamedSharding(mesh, P(*[None] * (axis % x.ndim), "x") if is_split else P())

    def megatron(path, x):
        found = (
            axis for pattern, axis in case.megatron.items() if re.search(pattern, jax.tree_util.keystr(path))
        )
        return along(x, next(found, None))

    state, batch = case.args[:2], case.args[2]
    rows, whole = (jax.tree.map(lambda x: along(x, axis), batch) for axis in (0, None))  # noqa: B023
    longest = lambda x: along(x, int(np.argmax(x.shape)) if x.ndim > 1 else None)
    return {
        "data": (*jax.tree.map(lambda x: along(x, None), state), rows),
        "fsdp": (*jax.tree.map(longest, state), rows),
        "megatron": (*jax.tree.map_with_path(megatron, state), whole),
    }


def work_of(step, *args):
    return work_in(step.lower(*args).compile().as_text())


def measured(case):
    """By XLA's account, for each way: its share of one device's FLOPs, and the bytes of its collectives."""
    ways = {
        name: jax.jit(case.step, in_shardings=x, out_shardings=(*x[:2], None))
        for name, x in by_hand(case).items()
    }
    # XLA cannot count the FLOPs in our kernels, so the step is compiled as it is written.
    ways["as written"] = td.jit(case.step, shard=True, optimize=False)
    ways["chosen"] = td.jit(case.step, shard=True)
    alone, works = (
        work_of(jax.jit(case.step), *case.args),
        {name: work_of(x, *case.args) for name, x in ways.items()},
    )
    return {name: (work.flops / alone.flops, work.sent) for name, work in works.items()}, ways["chosen"]


def least_sent_by_hand(found):
    """Of the ways by hand that share the work well. With one example, data parallelism only repeats it."""
    ways = [found[name] for name in ("data", "fsdp", "megatron")]
    return min(sent for share, sent in ways if share <= max(0.16, min(ways)[0]))
