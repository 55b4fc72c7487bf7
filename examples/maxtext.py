"""`td.estimate` beside the training rates that MaxText has published. No TPU is used.

python examples/maxtext.py

The model is our own, in MaxText's shapes: bfloat16 with float32 weights, AdamW and a gated SiLU.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tracedispatch as td

VOCABULARY, DEPTH = 32_000, 128
BATCH = ("data", "fsdp")
POLICIES = {
    "full": None,
    "minimal": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    "offloaded": jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["query", "key", "value"],
        offload_src="device",
        offload_dst="pinned_host",
    ),
}


class Run(NamedTuple):
    slice: str
    name: str
    width: int
    heads: int
    hidden: int
    layers: int
    sequences: int
    """For each chip."""
    policy: str
    tensor: int
    rate: float
    """The published TFLOP/s for each chip."""
    length: int = 2048
    key_heads: int | None = None

    @property
    def seconds(self) -> float:
        """Of a published step. MaxText counted 6 FLOPs for each weight and token, and all of attention."""
        attention = 2 * (self.heads + (self.key_heads or self.heads)) * DEPTH
        weights = self.width * (self.layers * (attention + 3 * self.hidden) + VOCABULARY)
        each_token = 6 * weights + 12 * self.layers * self.length * self.heads * DEPTH
        return self.sequences * self.length * each_token / (self.rate * 1e12)

    @property
    def batch(self) -> int:
        return self.sequences * int(self.slice.partition("-")[2]) // (2 if "v5p" in self.slice else 1)

    @property
    def axes(self) -> dict[str, int]:
        return {"data": 1, "fsdp": -1, "tensor": self.tensor}


RUNS = [  # from MaxText's README and configs, at commit e591f30
    Run("v5e-256", "16B", 4096, 64, 28672, 32, 6, "full", 1, 120),
    Run("v5e-256", "32B", 8192, 64, 28672, 32, 4, "full", 1, 132),
    Run("v5e-256", "64B", 8192, 64, 28672, 64, 2, "full", 1, 118),
    Run("v5e-256", "128B", 8192, 128, 57344, 64, 1, "offloaded", 16, 110),
    Run("v5p-128", "32B", 8192, 64, 28672, 32, 6, "minimal", 4, 328),
    Run("v5p-128", "64B", 8192, 64, 28672, 64, 3, "minimal", 4, 323),
    Run("v5p-256", "128B", 8192, 128, 57344, 64, 1, "minimal", 8, 315),
    Run("v5p-1024", "256B", 16384, 128, 57344, 64, 1, "minimal", 8, 308),
    Run("v5p-1024", "512B", 16384, 128, 57344, 128, 2, "full", 8, 294),
]
UNSEEN = Run("v6e-256", "Llama 2 70B", 8192, 64, 28672, 80, 4, "full", 1, 419.2, length=4096, key_heads=8)
"""From Google's tpu-recipes. No constant is fitted to it."""


def norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-6) * scale).astype(x.dtype)


def rotated(x: jax.Array) -> jax.Array:
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** -jnp.linspace(0, 1, DEPTH // 2, endpoint=False)
    first, second = jnp.split(x, 2, -1)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def loss(run: Run, keep: Any, weights: dict[str, Any], ids: jax.Array) -> jax.Array:
    """`keep(x, *spec)` constrains a sharding."""
    product = lambda letters, x, w: jnp.einsum(letters, x, w.astype(x.dtype))
    stream = lambda x: keep(x, BATCH, None, "tensor")

    def layer(x: jax.Array, w: dict[str, jax.Array]) -> tuple[jax.Array, None]:
        normed = stream(norm(x, w["first"]))
        query, key, value = (
            checkpoint_name(keep(product("btd,dhe->bthe", normed, w[name]), BATCH, None, "tensor"), name)
            for name in ("query", "key", "value")
        )
        mixed = jax.nn.dot_product_attention(rotated(query), rotated(key), value, is_causal=True)
        x = stream(x + product("bthe,hed->btd", mixed, w["out"]))
        normed = stream(norm(x, w["second"]))
        gate, up = (stream(product("btd,df->btf", normed, w[name])) for name in ("gate", "up"))
        return stream(x + product("btf,fd->btd", jax.nn.silu(gate) * up, w["down"])), None

    x = stream(weights["embedding"].astype(jnp.bfloat16)[ids[:, :-1]])
    x, _ = jax.lax.scan(jax.checkpoint(layer, policy=POLICIES[run.policy]), x, weights["layers"])
    logits = stream(product("btd,dv->btv", norm(x, weights["last"]), weights["head"])).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()


def training(mesh: Mesh, batch: int, run: Run = RUNS[1], sharded: bool = True) -> tuple[Any, tuple[Any, ...]]:
    """Unless it is `sharded` as MaxText's was, it has no annotation, and `td.jit` chooses."""
    keep = lambda x, *spec: jax.lax.with_sharding_constraint(x, P(*spec)) if sharded else x

    def array(shape: tuple[int, ...], *spec: Any, dtype: Any = jnp.float32) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)) if sharded else None)

    n, d, h, f = run.layers, run.width, run.heads, run.hidden
    layers = dict.fromkeys(("key", "value"), array((n, d, run.key_heads or h, DEPTH), None, "fsdp", "tensor"))
    layers["query"] = array((n, d, h, DEPTH), None, "fsdp", "tensor")
    layers |= dict.fromkeys(("gate", "up"), array((n, d, f), None, "fsdp", "tensor"))
    layers |= dict.fromkeys(("first", "second"), array((n, d)))
    layers["out"] = array((n, h, DEPTH, d), None, "tensor", None, "fsdp")
    layers["down"] = array((n, f, d), None, "tensor", "fsdp")
    weights = {"layers": layers, "last": array((d,)), "head": array((d, VOCABULARY), "fsdp", "tensor")}
    weights["embedding"] = array((VOCABULARY, d), "tensor", "fsdp")
    adamw = optax.adamw(3e-4)
    state = optax.tree_map_params(adamw, lambda _, w: w, jax.eval_shape(adamw.init, weights), weights)

    @td.jit(donate_argnums=(0, 1), shard=not sharded)
    def step(weights: Any, state: Any, ids: jax.Array) -> tuple[Any, Any, jax.Array]:
        value, gradients = jax.value_and_grad(functools.partial(loss, run, keep))(weights, ids)
        updates, state = adamw.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state, value

    return step, (weights, state, array((batch, run.length + 1), BATCH, dtype=jnp.int32))


def estimated(run: Run, sharded: bool = True) -> Any:
    """MaxText has its own flash kernel, and computes its loss whole."""
    build, axes = functools.partial(training, run=run, sharded=sharded), run.axes if sharded else None
    return td.estimate(
        build, run.slice, axes=axes, batch=run.batch, search=False, compiler=False, flash_attention=True
    )[run.slice]


def fits() -> tuple[np.ndarray, list[float]]:
    """The constants that suit all runs, and each run's ratio by those that suit the others."""
    from scipy.optimize import least_squares

    from tracedispatch.estimate.modelled import Modelled
    from tracedispatch.estimate.steps import Step
    from tracedispatch.sharding import slices
    from tracedispatch.sharding.cost import cost_of
    from tracedispatch.sharding.model import Constants, Model

    @functools.cache
    def modelled(run: Run) -> Modelled:
        mesh = slices.mesh_of(slices.absent_devices(target := slices.read_slice(run.slice)), run.axes)
        step = Step(functools.partial(training, run=run), mesh, run.batch, flash=True)
        return Modelled.of(step, True, target)

    @functools.cache
    def ratio(run: Run, *constants: float) -> float:
        found = modelled(run)
        model = Model(found.links, found.model.logits, found.model.causal, Constants(*constants))
        cost = cost_of(found.program, found.shardings, model)
        return cost.seconds.total() / run.seconds

    def fitted(runs: list[Run]) -> np.ndarray:
        errors = lambda constants: [math.log(ratio(run, *constants)) for run in runs]
        return least_squares(errors, [0.9, 0.5], bounds=(0, 1), ftol=1e-3).x

    return fitted(RUNS), [ratio(run, *fitted([each for each in RUNS if each != run])) for run in RUNS]


if __name__ == "__main__":
    constants, left_out = fits()
    print("Fitted: matmul {:.2f}, overlap {:.2f}".format(*constants))
    print("| Slice | Model | Peak, GiB | Published, s | At least, s | Expected, s | Ratio | Left out |")
    print("|---|---|---|---|---|---|---|---|")
    for run, alone in zip([*RUNS, UNSEEN], [*left_out, None]):
        row = estimated(run)
        alone = alone or row.expected_seconds / run.seconds
        times = (run.seconds, row.estimated_seconds, row.expected_seconds, row.expected_seconds / run.seconds)
        cells = [f"{row.peak_bytes / 2**30:.1f} of {row.capacity / 2**30:.1f}", *(f"{x:.2f}" for x in times)]
        print(f"| `{run.slice}` | {run.name} | {' | '.join(cells)} | {alone:.2f} |")
    print("\n| Slice | Model | Published mesh | Chosen mesh | Peak, GiB | Time over the published mesh's |")
    print("|---|---|---|---|---|---|")
    for run in [*RUNS, UNSEEN]:
        rows = published, chosen = estimated(run), estimated(run, sharded=False)
        meshes = (" x ".join(map(str, row.axes.values())) for row in rows)
        cells = [
            *meshes,
            f"{chosen.peak_bytes / 2**30:.1f}",
            f"{chosen.expected_seconds / published.expected_seconds:.2f}",
        ]
        print(f"| `{run.slice}` | {run.name} | {' | '.join(cells)} |")
