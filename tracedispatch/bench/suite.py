"""The rows of the benchmark."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tracedispatch.autodiff.grad import value_and_grad
from tracedispatch.bench import (
    compiling,
    converted,
    fine_tuning,
    kernels,
    mechanics,
    memory,
    meshes,
    published,
    restart,
    solvers,
)
from tracedispatch.bench.contenders import Work, inference, training, training_step
from tracedispatch.bench.runner import Contenders, Row
from tracedispatch.jit.compiled import jit
from tracedispatch.models.convnets import ConvNeXt, MobileNet, ResNet
from tracedispatch.models.decoding import Decoder
from tracedispatch.models.encoders import Bert, ViT
from tracedispatch.models.gpt2 import GPT2, Config, next_token_loss
from tracedispatch.models.small import LSTM, Deep

TRANSFORMER = restart.GPT_TRAIN
DECODER = Config(vocabulary=50257, positions=256, width=256, layers=4, heads=4)


def tokens(config: Config, *shape: int) -> Callable[[int], Array]:
    return lambda batch: jax.random.randint(jax.random.key(0), (batch, *shape), 0, config.vocabulary)


def normal(*shape: int) -> Callable[[int], Array]:
    return lambda batch: jax.random.normal(jax.random.key(0), (batch, *shape))


def _padded(batch: int, length: int = 512) -> Array:
    lengths = jnp.linspace(length // 2, length, batch)[:, None]
    return jnp.where(jnp.arange(length) < lengths, 1 + tokens(TRANSFORMER, length)(batch) % 999, 0)


def logits(model: Any, x: Array) -> Array:
    return model(x)  # type: ignore[no-any-return]


def class_loss(model: Any, x: Array) -> Array:
    loss: Array = optax.softmax_cross_entropy_with_integer_labels(model(x), jnp.arange(len(x)) % 10).mean()
    return loss


def _cast(tree: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree)


@dataclasses.dataclass(frozen=True)
class Task:
    """A model at work on a batch. A `dtype` is that of its weights, its state and its inputs."""

    make: Callable[[nnx.Rngs], Any]
    data: Callable[[int], Array]
    fn: Callable[..., Array] = logits
    rate: float | None = None
    """With a learning rate, it is trained on the loss `fn`."""
    adam: bool = False
    """Most rows use SGD: Adam turns the rounding of a gradient near zero into a whole step."""
    decodes: bool = False

    def trained(
        self, loss: Callable[..., Array] = class_loss, rate: float = 1e-3, adam: bool = False
    ) -> Task:
        return dataclasses.replace(self, fn=loss, rate=rate, adam=adam)

    def _model(self, batch: int, dtype: Any) -> Any:
        model = self.make(nnx.Rngs(0))
        if self.rate is None:
            model.eval()
        for _, layer in nnx.iter_modules(model):
            if isinstance(layer, nnx.Embed):
                layer.dtype = dtype  # fixed when it was made; it would cast its weights back to float32
        return _cast(Decoder(model, batch, nnx.Rngs(1)) if self.decodes else model, dtype)

    def _rule(self) -> Any:
        return optax.adamw(self.rate) if self.adam else optax.sgd(self.rate, 0.9)

    def contenders(self, batch: int, dtype: Any = jnp.float32) -> Contenders:
        model, x = self._model(batch, dtype), _cast(self.data(batch), dtype)
        copy = lambda: jax.tree.map(jnp.copy, model)
        if self.rate is None:
            found = inference(self.fn, Work(lambda: (copy(),), [x], (0,) if self.decodes else ()))
        else:
            found = training(self.fn, copy, x, rule=self._rule())
        if (
            dtype != jnp.float32
            or jax.default_backend() != "cpu"
            or importlib.util.find_spec("torch") is None
        ):
            return found
        from tracedispatch.bench import pytorch

        return found | pytorch.contenders(copy(), x, self.rate)

    def step(self, mesh: Mesh, batch: int, dtype: Any = jnp.float32) -> tuple[Any, tuple[Any, ...]]:
        """From shapes alone, with the batch split over the mesh and the state donated."""

        def state() -> tuple[Any, ...]:
            model = self._model(batch, dtype)
            return (
                (model,) if self.rate is None else (model, nnx.Optimizer(model, self._rule(), wrt=nnx.Param))
            )

        x = jax.eval_shape(lambda: _cast(self.data(batch), dtype))
        x = jax.ShapeDtypeStruct(
            x.shape, x.dtype, sharding=NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        )
        if self.rate is None:
            return jit(self.fn, donate_argnums=(0,) if self.decodes else ()), (*nnx.eval_shape(state), x)
        return jit(training_step(self.fn, value_and_grad), donate_argnums=(0, 1)), (*nnx.eval_shape(state), x)


def train_gpt(config: Config) -> Task:
    task = Task(functools.partial(GPT2, config), tokens(config, config.positions + 1))
    return task.trained(next_token_loss, adam=True)


def decode(config: Config) -> Task:
    return Task(functools.partial(GPT2, config), tokens(config), Decoder.sample, decodes=True)


def _row(name: str, description: str, task: Task, batch: int) -> Row:
    return Row(name, description, functools.partial(task.contenders, batch=batch), step=task.step)


def _both(name: str, description: str, task: Task, batch: int, rate: float = 1e-3) -> tuple[Row, Row]:
    trained = _row(f"{name}-train", "its SGD step", task.trained(rate=rate), batch)
    return _row(name, description, task, batch), trained


_GPT, _images = "GPT-2 with 4 layers, 256 wide", lambda size: normal(size, size, 3)
_PREFILL = Task(functools.partial(GPT2, TRANSFORMER), tokens(TRANSFORMER, 1024))
MODELS = (
    _row("gpt-prefill", f"{_GPT}, on sequences of 1,024 tokens", _PREFILL, 2),
    _row("gpt-train", "its AdamW step", train_gpt(TRANSFORMER), 2),
    _row(
        "gpt-decode",
        f"{_GPT}: a token from the top 50 of 50,257, with a donated cache of 256",
        decode(DECODER),
        8,
    ),
    *_both("bert", "BERT with 4 layers, 256 wide, on 512 padded tokens", Task(Bert, _padded), 4),
    *_both("vit", "ViT with 4 layers, 192 wide, on images of 224 x 224", Task(ViT, _images(224)), 8),
    # Its first gradient is large, and in float32 good to only 1%. A longer step would part the contenders.
    *_both("mobilenet", "MobileNet on images of 32 x 32", Task(MobileNet, _images(32)), 16, rate=1e-5),
    *_both("convnext", "ConvNeXt with 6 blocks on images of 64 x 64", Task(ConvNeXt, _images(64)), 8),
    *_both("resnet", "ResNet-18 on images of 96 x 96", Task(ResNet, _images(96)), 8),
    _row(
        "lstm-train",
        "SGD step of an LSTM, 256 wide, on 64 steps",
        Task(LSTM, normal(64, 256)).trained(),
        32,
    ),
    _row("tiny-train", "AdamW step of 12 MLP blocks, 16 wide", Task(Deep, normal(16)).trained(adam=True), 8),
)
ROWS = {
    row.name: row
    for row in (
        *published.ROWS,
        *converted.ROWS,
        *fine_tuning.ROWS,
        *MODELS,
        *kernels.ROWS,
        *solvers.ROWS,
        *memory.ROWS,
        *meshes.ROWS,
        *compiling.ROWS,
        *restart.ROWS,
        *mechanics.ROWS,
    )
}
