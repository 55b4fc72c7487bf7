"""What a release offers and stores, through its public names alone.

With a release's package on the path, `python tests/released_programs.py tests/released/NAME` writes the files
that later releases are tested with. Run it with the oldest JAX first, and then with the newest.
"""

import inspect
import json
import os
import re
import sys
from importlib import import_module
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from safetensors.numpy import save_file

import tracedispatch as td
from tracedispatch import cli

MODELS = "convnets decoding encoders gpt2 pretrained small"
BACKEND = """\
backend: stored
namespace: stored_backend
host: true
supported: [lax::neg, nn::relu]
autograd: [_softmax]
full_codegen: [silu]
ir_gen: [gelu]
non_native:
  - func: twice(Tensor x) -> Tensor
"""
KERNELS = """\
import numpy as np

from .interface import StoredNativeFunctions


class Kernels(StoredNativeFunctions):
    def neg(self, x, /, **params):
        return -x

    def relu(self, x, /):
        return np.maximum(x, 0)

    def softmax(self, x, /, *, axis):
        y = np.exp(x.astype(np.float32) - x.max(axis, keepdims=True))
        y /= y.sum(axis, keepdims=True)
        return y, lambda g: (y * (g - (g * y).sum(axis, keepdims=True)),)

    def twice(self, x, /):
        return 2 * x

    def twice_shape(self, x, /):
        return x
"""


def waves(*shape):
    return jnp.asarray(np.cos(np.arange(np.prod(shape))).reshape(shape), jnp.float32)


def exported_step():
    """A function that updates NNX state, and its arguments."""
    model = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    return td.jit(lambda model, x: jax.nn.softmax(model(x))), (model, waves(3, 4))


def tuned_step():
    """A function with a call of each operator that has kernels for a CPU, and its arguments."""

    def loss(image, dense, depthwise, wide, query):
        layout = "NHWC", "HWIO", "NHWC"
        x = jax.lax.conv_general_dilated(image, dense, (1, 1), "SAME", dimension_numbers=layout)
        x = td.ops.nn.depthwise_conv(x, depthwise)
        x = nnx.avg_pool(nnx.max_pool(x, (2, 2), (2, 2)), (3, 3), padding="SAME")
        attended = jax.nn.dot_product_attention(query, query, query, is_causal=True)
        return jnp.tanh(x.reshape(-1, 4) @ wide).mean() + attended.mean()

    def step(*args):
        return td.grad(loss, range(5))(*args), jnp.sort(args[0].ravel())[-2:]

    return step, (waves(2, 8, 8, 2), waves(3, 3, 2, 4), waves(3, 3, 1, 4), waves(4, 16), waves(1, 16, 1, 8))


def interface():
    """Each public name, with its parameters as the manual or the source writes them."""
    found, section = {}, ""
    page = Path(td.__file__).parents[1].joinpath("docs/reference.md").read_text("utf-8")
    for title, call, members in re.findall(r"(?ms)^### (\S+)$|^```py\n(.*?)```|^(- `.*?`)(?::|$)", page):
        section = title or section
        found.setdefault(section, "")
        if call:
            found[section] = " ".join(call[len(section) :].split())
        for name, parameters in re.findall(r"`([\w, ]+)(.*?)`", " ".join(members.split())):
            found |= {f"{section}.{each}": parameters for each in name.split(", ")}
    for module in (import_module(f"tracedispatch.models.{name}") for name in MODELS.split()):
        for name, value in vars(module).items():
            if not name.startswith("_") and getattr(value, "__module__", None) == module.__name__:
                found[f"{module.__name__}.{name}"] = _parameters(value)
    found |= {op.name: str(op.schema) for op in td.ops if op.schema.namespace in ("nn", "prim")}
    commands = next(each for each in cli._parser()._actions if each.dest == "command").choices
    for command, parser in commands.items():
        found |= {
            f"{command} {n}": "" for each in parser._actions for n in each.option_strings or [each.dest]
        }
    return found


def _parameters(value):
    if isinstance(value, type) and issubclass(value, Exception):
        return ""
    signature = inspect.signature(value.__init__ if isinstance(value, type) else value)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return re.sub(r"<[^<>]*>+", "...", str(inspect.Signature(bare)))


class Layers(nnx.Module):
    """Its weights have the shapes whose axes an earlier release guessed."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(12, 16, rngs=rngs)
        self.heads = nnx.LinearGeneral(16, (4, 4), rngs=rngs)
        self.mix = nnx.Einsum("tnh,ndh->td", (4, 16, 4), rngs=rngs)
        self.conv = nnx.Conv(1, 6, (3, 3), use_bias=False, rngs=rngs)
        self.wide = nnx.Conv(6, 8, (3, 3), use_bias=False, rngs=rngs)
        self.first = self.second = nnx.Linear(16, 16, rngs=rngs)
        self.stack = nnx.vmap(lambda key: nnx.Linear(16, 16, rngs=nnx.Rngs(key)))(
            jax.random.split(jax.random.key(0), 3)
        )

    def __call__(self):
        x = self.second(self.first(self.mix(self.heads(self.embed(jnp.arange(5))))))
        x = nnx.scan(lambda layer, x: layer(x), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(self.stack, x)
        return self.embed.attend(x), self.wide(self.conv(x[None, :, :, None]))


def adapted_models():
    """By name: a model, a function that runs it, and the options with which it was adapted."""
    filled = lambda model: jax.tree.map(lambda x: waves(*x.shape) / 4, model)
    layers = Layers()
    nnx.update(layers, filled(nnx.state(layers)))
    square, x = waves(8, 8), waves(3, 8)
    tree = {"a": square, "c": square, "cube": waves(8, 8, 8), "heads": waves(4, 8, 6)}
    use_tree = lambda p: (
        x @ p["a"] @ p["c"].T,
        *(jnp.einsum("td,ndh->tnh", x, p[name]) for name in ("cube", "heads")),
    )
    variables = {"params": {"dense": {"kernel": waves(8, 6)}}, "rotary": {"table": waves(3, 8)}}
    use_variables = lambda v: (x * v["rotary"]["table"]) @ v["params"]["dense"]["kernel"]
    dense = nnx.Linear(32, 24, rngs=nnx.Rngs(0))
    nnx.update(dense, filled(nnx.state(dense)))
    return {
        "nnx": (layers, Layers.__call__, {"modules": "*"}),
        "tree": (tree, use_tree, {}),
        "half_of_a_tie": (tree, use_tree, {"modules": "c"}),
        "linen": (variables, use_variables, {}),
        "int8": (td.quantize(dense, report=None), lambda model: model(waves(2, 32)), {}),
    }


def write_factors(folder):
    """Factors as that release's manual saved them, and what each model computes with them."""
    for name, (model, run, options) in adapted_models().items():
        factors = td.lora_factors(td.lora(model, rank=2, report=None, **options))
        rng = np.random.default_rng(0)
        factors = {key: rng.normal(size=x.shape).astype(x.dtype) / 4 for key, x in factors.items()}
        save_file(jax.device_get(factors), folder / f"factors-{name}.safetensors")
        results = jax.tree.leaves(td.jit(run)(td.lora(model, factors=factors)))
        save_file(
            {str(at): np.array(x) for at, x in enumerate(results)}, folder / f"results-{name}.safetensors"
        )


def write(folder):
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    os.environ["TRACEDISPATCH_CACHE_DIR"] = "."
    step, args = tuned_step()
    td.jit(step, tune=True)(*args)
    if Path("interface.json").exists():
        return
    write_factors(Path())
    Path("interface.json").write_text(json.dumps(interface(), indent=0) + "\n")
    Path("stored.yaml").write_text(BACKEND)
    assert not cli.main(["gen-backend", "-s", "stored.yaml"])
    Path("stored_backend/kernels.py").write_text(KERNELS)
    builder = lambda batch: (jnp.matmul, (waves(batch, 8), waves(8, 8)))
    td.sweep(builder, batch=[2, 4], rounds=3, save="benchmark.json")
    jax.config.update("jax_traceback_in_locations_limit", 0)  # they would hold this machine's paths
    step, args = exported_step()
    Path("export.bin").write_bytes(step.export(*args, platforms=["cpu", "cuda", "tpu"]).serialize())


if __name__ == "__main__":
    write(Path(sys.argv[1]))
