"""The rows on several devices: language models' gradients with FSDP, and with tensor parallelism.

They use four devices. A CPU gives as many with `JAX_NUM_CPU_DEVICES=4`.
"""

from __future__ import annotations

import functools
import importlib.util
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tracedispatch.bench import published
from tracedispatch.bench.contenders import on_arrays
from tracedispatch.bench.runner import Contenders, Row

DEVICES, TOKENS, CLASSES = 4, 1024, 32768
LAYERS, WIDTH, HEADS, KEY_HEADS, INNER = 4, 512, 8, 4, 1536

Logits = Callable[[Any, Array], Array]
"""From the weights and the tokens."""
Built = tuple[Logits, Any]


def _from_transformers(name: str, config: dict[str, Any], dtype: Any) -> Built:
    model, weights = published.Model(name, config | {"vocab_size": CLASSES}, lambda *_: {}).build(dtype)
    return lambda weights, ids: model(ids, params=weights).logits, weights


def llama(dtype: Any) -> Built:
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "intermediate_size": INNER}
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": KEY_HEADS}
    return _from_transformers("LlamaForCausalLM", sizes | heads | {"max_position_embeddings": TOKENS}, dtype)


def gpt2(dtype: Any) -> Built:
    return _from_transformers("GPT2LMHeadModel", {"n_layer": LAYERS, "n_embd": WIDTH, "n_head": HEADS}, dtype)


def _from_tunix(make: Callable[..., Any], config: Any) -> Built:
    graph, shapes = nnx.split(nnx.eval_shape(lambda: make(config, rngs=nnx.Rngs(0))))
    random = np.random.default_rng(0)
    weight = lambda x: jnp.asarray(
        (x.ndim == 1) + 0.02 * random.standard_normal(x.shape, np.float32), x.dtype
    )

    def logits(weights: Any, ids: Array) -> Array:
        positions = jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape)
        mask = jnp.tri(ids.shape[1], dtype=bool) & (ids >= 0)[:, None]
        return nnx.merge(graph, weights)(ids, positions, None, mask)[0]  # type: ignore[no-any-return]

    return logits, jax.tree.map(weight, shapes)


_TUNIX = {"num_layers": LAYERS, "embed_dim": WIDTH, "hidden_dim": INNER, "head_dim": WIDTH // HEADS}
_TUNIX |= {"num_heads": HEADS, "num_kv_heads": KEY_HEADS}


def qwen3(dtype: Any) -> Built:
    model = importlib.import_module("tunix.models.qwen3.model")
    own = {"vocab_size": CLASSES, "rope_theta": 1_000_000, "norm_eps": 1e-6, "dtype": dtype}
    return _from_tunix(model.Qwen3, model.ModelConfig(**_TUNIX, **own, param_dtype=dtype))


def gemma3(dtype: Any) -> Built:
    model = importlib.import_module("tunix.models.gemma3.model")
    config = model.ModelConfig(**_TUNIX, num_embed=CLASSES, sliding_window_size=512, param_dtype=dtype)
    return _from_tunix(model.Gemma3, config)


def fully_sharded(name: str, shape: tuple[int, ...]) -> int | None:
    """The axis of a weight that the devices split: its longest."""
    return int(np.argmax(shape)) if len(shape) > 1 else None


def tensor_parallel(name: str, shape: tuple[int, ...]) -> int | None:
    """As in Megatron-LM, the devices split the vocabulary, the heads and the feed-forward layers' width."""
    if re.search("wpe|norm|ln_", name) or len(shape) < 2:
        return None
    if len(shape) > 2:
        return next(axis for axis, size in enumerate(shape) if size in (HEADS, KEY_HEADS))
    if shape[0] == shape[1]:  # GPT-2 stores its kernels transposed
        return int(bool(re.search("q_proj|c_proj", name)))
    return 1 if re.search("[kv]_proj", name) else int(np.argmax(shape))


LAYOUTS = {"fsdp": (fully_sharded, "FSDP"), "tp": (tensor_parallel, "tensor parallelism")}


def step(model: Callable[[Any], Built], layout: str, batch: int, dtype: Any) -> tuple[Any, ...]:
    """The gradient of the loss on each next token, and its arguments on the devices."""
    if jax.device_count() < DEVICES:
        raise ValueError(f"This row needs {DEVICES} devices. On a CPU, set JAX_NUM_CPU_DEVICES={DEVICES}.")
    mesh, (logits, weights) = Mesh(jax.devices()[:DEVICES], layout), model(dtype)

    def placed(x: Any, axis: int | None) -> Array:
        spec = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, layout)
        return jax.device_put(x, NamedSharding(mesh, spec))  # type: ignore[no-any-return]

    def loss(weights: Any, ids: Array) -> Array:
        scores = logits(weights, ids)[:, :-1]
        return optax.softmax_cross_entropy_with_integer_labels(scores, ids[:, 1:]).mean()  # type: ignore[no-any-return]

    place = lambda path, x: placed(x, LAYOUTS[layout][0](jax.tree_util.keystr(path), x.shape))
    ids = np.random.default_rng(1).integers(CLASSES, size=(batch, TOKENS), dtype=np.int32)
    tokens = placed(ids, 0 if layout == "fsdp" else None)
    return jax.value_and_grad(loss), jax.tree.map_with_path(place, weights), tokens


def _contenders(
    model: Callable[[Any], Built], layout: str, batch: int, dtype: Any = jnp.float32
) -> Contenders:
    return on_arrays(*step(model, layout, batch, dtype))


MODELS = {
    llama: ("transformers", "transformers' Llama"),
    gpt2: ("transformers", "transformers' GPT-2"),
    qwen3: ("tunix", "Tunix's Qwen3"),
    gemma3: ("tunix", "Tunix's Gemma 3"),
}


def needs() -> Iterator[tuple[str | None, tuple[Row, ...]]]:
    """Groups of these rows, each with the reason why it cannot run here, if there is one."""
    too_few = f"the mesh- rows need {DEVICES} devices: on a CPU, set JAX_NUM_CPU_DEVICES={DEVICES}"
    yield too_few if jax.device_count() < DEVICES else None, ROWS
    without_tunix = None if importlib.util.find_spec("tunix") else "Qwen3 and Gemma 3 need google-tunix"
    for model, (package, _) in MODELS.items():
        own = tuple(row for row in ROWS if row.name.startswith(f"mesh-{model.__name__}-"))
        yield published.missing() if package == "transformers" else without_tunix, own


def _rows() -> Iterator[Row]:
    for model, (_, title) in MODELS.items():
        for layout, (_, how) in LAYOUTS.items():
            size = f"{LAYERS} layers, {WIDTH} wide, on {TOKENS:,} tokens"
            description = f"the gradient of {title}, {size}, with {how} over {DEVICES} devices"
            build = functools.partial(_contenders, model, layout, batch=DEVICES)
            yield Row(f"mesh-{model.__name__}-{layout}", description, build, most_rounds=5)


ROWS = tuple(_rows())
