"""The rows on models that others wrote: the Flax classes of transformers 4, at their published widths.

Weights are random, and most models have fewer layers. PyTorch runs its twin class on the same weights.
"""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from tracedispatch.autodiff.grad import value_and_grad
from tracedispatch.bench.benchmark import OURS
from tracedispatch.bench.contenders import on_arrays
from tracedispatch.bench.kernels import reading
from tracedispatch.bench.memory import gradients
from tracedispatch.bench.runner import Contender, Contenders, Row
from tracedispatch.dispatch.values import Value, plain
from tracedispatch.jit.compiled import jit
from tracedispatch.tools.profile import profile
from tracedispatch.weights.quantization import quantize

RATE = 1e-4
CACHE = 256
"""The positions in a decoder's cache, of which half are filled before it is timed."""

Inputs = Callable[[Any, int], dict[str, np.ndarray]]


class Model(NamedTuple):
    name: str
    """Of its PyTorch class. The Flax class has `Flax` before it."""
    config: dict[str, Any]
    inputs: Inputs
    """From the configuration and the batch size, as PyTorch takes them."""

    def build(self, dtype: Any) -> tuple[Any, Any]:
        """The Flax model, and weights for it."""
        import transformers

        transformers.logging.set_verbosity_error()  # each Flax class says that version 5 drops it
        kind = getattr(transformers, f"Flax{self.name}")
        model = kind(kind.config_class(**self.config), dtype=dtype, _do_init=False)
        random = np.random.default_rng(0)

        def weight(path: Any, like: Any) -> Array:
            spread = math.prod(like.shape[:-1]) ** -0.5 if like.ndim == 4 else 0.02
            centre = like.ndim == 1 and path[-1].key in ("scale", "weight", "var")
            return jnp.asarray(centre + spread * random.standard_normal(like.shape, np.float32), dtype)

        return model, jax.tree.map_with_path(weight, model.params_shape_tree)


def _ids(config: Any, *shape: int) -> np.ndarray:
    return np.random.default_rng(1).integers(config.vocab_size, size=shape, dtype=np.int32)


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(2).standard_normal(shape, np.float32)


def _text(length: int) -> Inputs:
    return lambda config, batch: {"input_ids": _ids(config, batch, length)}


def _padded_text(config: Any, batch: int, length: int = 256) -> dict[str, np.ndarray]:
    is_token = np.arange(length) < np.linspace(length, length // 2, batch)[:, None]
    return {"input_ids": _ids(config, batch, length), "attention_mask": is_token.astype(np.int32)}


def _images(config: Any, batch: int) -> dict[str, np.ndarray]:
    return {"pixel_values": _normal(batch, 3, 224, 224)}


def _speech(config: Any, batch: int) -> dict[str, np.ndarray]:
    return {"input_features": _normal(batch, 80, 3000), "decoder_input_ids": _ids(config, batch, 32)}


def _sizes(width: int, layers: int, heads: int, inner: int, **more: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
    return sizes | {"intermediate_size": inner} | more


def _smol_lm(layers: int) -> Model:
    more = {"num_key_value_heads": 3, "vocab_size": 49152, "max_position_embeddings": 2048}
    return Model("LlamaForCausalLM", _sizes(576, layers, 9, 1536, **more), _text(512))


def _stepping(step: Callable[..., Any], compile: Callable[..., Any], state: Any, *args: Any) -> Contender:
    """`step(state, *args)` gives a result and the next state. Each contender donates a state of its own."""
    compiled, held = compile(step, donate_argnums=0), [jax.tree.map(jnp.copy, state)]

    def call() -> Any:
        result, held[0] = jax.block_until_ready(compiled(held[0], *args))
        return result

    lower, counted = (lambda: compiled.lower(held[0], *args)), (lambda: profile(step, held[0], *args))
    return Contender(call, "ours" if compile is jit else "baseline", lower, counted)


def _in_pytorch(
    method: str, model: Model, flax_model: Any, params: Any, *args: Any, ways: Sequence[str] = ()
) -> Contenders:
    if jax.default_backend() != "cpu" or importlib.util.find_spec("torch") is None:
        return {}
    from tracedispatch.bench import pytorch

    make = functools.partial(pytorch.from_transformers, model.name, flax_model.config, params)
    return {
        name: getattr(pytorch, method)(make(), pytorch.WAYS[name], *args) for name in ways or pytorch.WAYS
    }


def _logits(flax_model: Any, params: Any, inputs: dict[str, Array]) -> Array:
    return flax_model(**inputs, params=params).logits  # type: ignore[no-any-return]


def forward(model: Model, batch: int, dtype: Any = jnp.float32) -> Contenders:
    flax_model, params = model.build(dtype)
    inputs = model.inputs(flax_model.config, batch)
    found = on_arrays(functools.partial(_logits, flax_model), params, jax.tree.map(jnp.asarray, inputs))
    return found | _in_pytorch("forward", model, flax_model, params, inputs)


def forward_in_int8(model: Model, batch: int) -> Contenders:
    """With int8 activations, beside the float32 model. PyTorch runs its own dynamic quantization."""
    flax_model, params = model.build(jnp.float32)
    inputs, logits = model.inputs(flax_model.config, batch), functools.partial(_logits, flax_model)
    arrays, small = jax.tree.map(jnp.asarray, inputs), quantize(params, activations=True, report=None)
    found = on_arrays(logits, params, arrays)
    return {
        "jax.jit": found["jax.jit"],
        f"{OURS}, float32": found[OURS]._replace(role="other"),
        OURS: on_arrays(logits, small, arrays)[OURS],
    } | _in_pytorch("forward_in_int8", model, flax_model, params, inputs, ways=["PyTorch eager"])


def training(model: Model, batch: int, dtype: Any = jnp.float32, *, drops: bool = False) -> Contenders:
    """An SGD step on the cross-entropy, with fixed batch statistics. With `drops`, dropout is on."""
    flax_model, params = model.build(dtype)
    inputs = model.inputs(flax_model.config, batch)
    *shape, classes = jax.eval_shape(functools.partial(_logits, flax_model), params, inputs).shape
    labels = np.random.default_rng(3).integers(classes, size=shape, dtype=np.int32)
    fixed = {name: tree for name, tree in params.items() if name == "batch_stats"}
    trained = {name: tree for name, tree in params.items() if name not in fixed}

    def loss(params: Any, fixed: Any, inputs: dict[str, Array], labels: Array) -> Array:
        mode: Any = {"train": True, "dropout_rng": jax.random.key(inputs["input_ids"][0, 0])} if drops else {}
        logits = _logits(flax_model, params | fixed, inputs | mode)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()  # type: ignore[no-any-return]

    def contender(compile: Callable[..., Any], differentiate: Callable[..., Any]) -> Contender:
        def step(params: Any, *rest: Any) -> tuple[Array, Any]:
            value, slopes = differentiate(loss)(params, *rest)
            return value, jax.tree.map(lambda weight, slope: weight - RATE * slope, params, slopes)

        return _stepping(step, compile, trained, fixed, *jax.tree.map(jnp.asarray, (inputs, labels)))

    found = {
        "jax.jit": contender(jax.jit, jax.value_and_grad),
        OURS: contender(jit, value_and_grad),
        f"{OURS}, jax.value_and_grad": contender(jit, jax.value_and_grad)._replace(role="other"),
    }
    if drops:  # PyTorch would draw other masks
        return found
    return found | _in_pytorch("training", model, flax_model, params, inputs, labels, RATE)


def loss_and_gradient(model: Model, batch: int, dtype: Any = jnp.float32) -> Contenders:
    """Of a language model, on each next token."""
    flax_model, params = model.build(dtype)

    def loss(params: Any, ids: Array) -> Array:
        logits = flax_model(ids, params=params).logits[:, :-1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()  # type: ignore[no-any-return]

    return gradients(loss, params, jnp.asarray(model.inputs(flax_model.config, batch)["input_ids"]))


def padded(model: Model, length: int, bucket: int, *, with_gradient: bool) -> Contenders:
    """`td.jit` pads for itself. `jax.jit` is handed the bucket's size and a mask."""
    flax_model, params = model.build(jnp.float32)
    ids = _ids(flax_model.config, 2 if with_gradient else 1, bucket)
    mask = np.broadcast_to(np.arange(bucket) < length, ids.shape).astype(np.int32)
    logits = lambda params, ids, mask: flax_model(ids, mask, params=params).logits
    loss = lambda *args: -jax.nn.log_softmax(logits(*args))[:, 0].mean()
    fn = jax.grad(loss) if with_gradient else logits
    by_hand = functools.partial(jax.jit(fn), params, jnp.asarray(ids), jnp.asarray(mask))
    short = jnp.asarray(ids[:, :length]), jnp.asarray(mask[:, :length])
    ours = functools.partial(jit(fn, pad=(None, "_, n", "_, n")), params, *short)
    if with_gradient:  # some are zero but for rounding, so the largest is compared
        largest = lambda call: lambda: max(jax.tree.leaves(jax.block_until_ready(call())), key=jnp.size)
        return {"jax.jit": Contender(largest(by_hand), "baseline"), OURS: Contender(largest(ours), "ours")}
    return {
        "jax.jit": Contender(lambda: np.asarray(by_hand())[:, :length], "baseline"),
        OURS: Contender(ours, "ours"),
    }


def decoding(model: Model, batch: int, dtype: Any = jnp.float32, *, bits: Sequence[int] = ()) -> Contenders:
    """The logits of one token after half a cache of others. Each call decodes that same position."""
    flax_model, params = model.build(dtype)
    ids = _ids(flax_model.config, batch, CACHE // 2 + 1)
    prompt, token, mask = ids[:, :-1], ids[:, -1:], jnp.ones((batch, CACHE), jnp.int32)

    def run(cache: Any, params: Any, ids: Any, start: int) -> Any:
        positions = jnp.broadcast_to(start + jnp.arange(ids.shape[1]), ids.shape)
        return flax_model(ids, mask, positions, params=params, past_key_values=cache)

    def step(cache: Any, params: Any, token: Array) -> tuple[Array, Any]:
        out = run(cache, params, token, CACHE // 2)
        return out.logits, jax.tree.map(lambda new: new if new.ndim else new - 1, out.past_key_values)

    prefill = lambda params: run(flax_model.init_cache(batch, CACHE), params, prompt, 0).past_key_values
    args = jax.jit(prefill)(params), params, jnp.asarray(token)
    own = lambda: lambda *args: step(*args)

    def limit(weights: Any) -> Contender:
        """Of a table of embeddings a token needs one row, unless the table also makes the logits."""
        tied = flax_model.config.vocab_size if flax_model.config.tie_word_embeddings else None
        found = jax.tree.leaves_with_path(weights, lambda x: isinstance(x, Value))
        read = [x for path, x in found if path[-1].key != "embedding" or x.shape[0] == tied]
        return reading(sum(x.nbytes for x in jax.tree.leaves((read, args[0]))))

    name = jnp.dtype(dtype).name
    if bits:  # beside float weights with the values of the first form, so that the results agree
        small = quantize(params, bits=bits[0], report=None)
        floats = jax.tree.map(plain, small, is_leaf=lambda x: isinstance(x, Value))
        with_weights = lambda weights, role: _stepping(own(), jit, args[0], weights, args[2])._replace(
            role=role
        )
        others = {f"int{each}": quantize(floats, bits=each, report=None) for each in bits[1:]}
        forms = {name: floats, **others, f"int{bits[0]}": small}
        return {
            f"{OURS}, {name}": with_weights(floats, "baseline"),
            **{f"{OURS}, {form}": with_weights(weights, "other") for form, weights in others.items()},
            OURS: with_weights(small, "ours"),
            **{f"reading {form}": limit(weights) for form, weights in forms.items()},
        }
    found = {"jax.jit": _stepping(own(), jax.jit, *args), OURS: _stepping(own(), jit, *args)}
    found[f"reading {name}"] = limit(params)
    return found | _in_pytorch("decoding", model, flax_model, params, prompt, token)


_WHISPER = {"d_model": 384, "encoder_layers": 4, "decoder_layers": 4}  # the class's defaults, too
_MODELS = {
    "gpt2": (Model("GPT2LMHeadModel", {"n_layer": 4}, _text(512)), 1, "GPT-2, 4 layers, on 512 tokens"),
    "llama": (_smol_lm(8), 1, "SmolLM2-135M's Llama, 8 layers, on 512 tokens"),
    "bert": (
        Model("BertForSequenceClassification", _sizes(384, 6, 12, 1536), _padded_text),
        8,
        "MiniLM-L6's BERT, on 256 padded tokens",
    ),
    "vit": (
        Model("ViTForImageClassification", {"num_hidden_layers": 4, "num_labels": 1000}, _images),
        4,
        "ViT-Base, 4 layers, on images of 224 x 224",
    ),
    "resnet": (
        Model("ResNetForImageClassification", {"num_labels": 1000}, _images),
        4,
        "ResNet-50, on images of 224 x 224",
    ),
    "whisper": (
        Model("WhisperForConditionalGeneration", _WHISPER, _speech),
        1,
        "Whisper tiny, on 30 seconds of sound and 32 tokens",
    ),
}
_TRANSFORMERS = [name for name in _MODELS if name != "resnet"]


def missing() -> str | None:
    """Why these rows cannot run."""
    if importlib.util.find_spec("transformers") and importlib.metadata.version("transformers").startswith(
        "4."
    ):
        return None
    return "the hf- rows need transformers 4: pip install 'transformers<5'"


def _rows() -> Iterator[Row]:
    for name, (model, batch, description) in _MODELS.items():
        yield Row(f"hf-{name}", description, functools.partial(forward, model, batch=batch))
        yield Row(f"hf-{name}-train", "its SGD step", functools.partial(training, model, batch=batch))
        if name in _TRANSFORMERS:
            build = functools.partial(forward_in_int8, model, batch=batch)
            yield Row(f"hf-{name}-int8", "its forward pass with int8 activations", build, tolerance=0.25)
    bert = _MODELS["bert"][0]._replace(inputs=functools.partial(_padded_text, length=512))
    build = functools.partial(training, bert, batch=4, drops=True)
    yield Row("hf-bert-dropout-train", "hf-bert's SGD step on 512 padded tokens, with its dropout", build)
    long = functools.partial(loss_and_gradient, _smol_lm(8)._replace(inputs=_text(1024)), batch=1)
    yield Row("hf-llama-memory", "the gradient of that Llama's loss on 1,024 tokens", long)
    for name, length, bucket, what in (("gpt2", 500, 512, "logits"), ("bert", 250, 256, "gradient")):
        build = functools.partial(padded, _MODELS[name][0], length, bucket, with_gradient=what == "gradient")
        yield Row(
            f"hf-{name}-padded", f"hf-{name}'s {what} on {length} tokens, which are padded to {bucket}", build
        )
    for suffix, dtype in (("", jnp.float32), ("-bf16", jnp.bfloat16)):
        description = f"SmolLM2-135M's Llama in {jnp.dtype(dtype).name}: a token, with a cache of {CACHE}"
        build = functools.partial(decoding, _smol_lm(30), batch=1, dtype=dtype)
        yield Row(f"hf-decode{suffix}", description, build)
    distilled = Model("GPT2LMHeadModel", {"n_layer": 6}, _text(512))
    build = functools.partial(decoding, distilled, batch=1, bits=[8])
    yield Row("hf-decode-int8", f"distilgpt2's shape in int8: a token, with a cache of {CACHE}", build)
    wide = _sizes(2048, 4, 32, 8192, num_key_value_heads=8, vocab_size=32000, max_position_embeddings=CACHE)
    build = functools.partial(
        decoding, Model("LlamaForCausalLM", wide, _text(512)), batch=1, dtype=jnp.bfloat16, bits=[4, 8]
    )
    yield Row("hf-decode-wide", "the same for 4 layers of Llama 3.2 1B, in 4 bits, int8 and bfloat16", build)


ROWS = tuple(_rows())
GROUPS = {
    "published models' forward passes": [f"hf-{name}" for name in _MODELS],
    "published models' training steps": [f"hf-{name}-train" for name in _MODELS],
    "published transformers with int8 activations": [f"hf-{name}-int8" for name in _TRANSFORMERS],
}
"""The rows whose speeds are averaged."""
