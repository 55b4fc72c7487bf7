"""A first run on an accelerator: checks against plain JAX, fused attention, and a part of the benchmark."""

from __future__ import annotations

import functools
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from tracedispatch._util.agreement import difference
from tracedispatch.autodiff.grad import grad
from tracedispatch.bench.benchmark import measure_call
from tracedispatch.bench.results import Benchmark
from tracedispatch.bench.runner import Disagreement, check_agreement, measure_row
from tracedispatch.bench.suite import ROWS
from tracedispatch.bench.sweep import Job
from tracedispatch.compile.tuning import TuningWarning
from tracedispatch.dispatch.table import registry
from tracedispatch.jit.compiled import jit
from tracedispatch.tools.conformance import check_backend
from tracedispatch.tools.find_nan import find_nan
from tracedispatch.tools.memory import memory
from tracedispatch.tools.profile import profile

FAILED, SKIPPED = "FAILED", "SKIPPED"
MODELS = ("gpt-train", "gpt-prefill", "gpt-decode", "bert-train", "resnet", "vit-train", "resnet-train")


def _normal(*shape: int, dtype: Any = jnp.float32) -> jax.Array:
    return jnp.asarray(np.random.default_rng(shape).normal(size=shape), dtype)


def _expect(holds: Any, otherwise: str) -> None:
    if not holds:
        raise Disagreement(otherwise)


def _layer(x: jax.Array, w: jax.Array) -> jax.Array:
    return jax.nn.log_softmax(jax.nn.gelu(jax.nn.standardize(x) @ w))[:, 0].sum()


def gradients() -> None:
    args = _normal(64, 128), _normal(128, 128) / 11
    with jax.default_matmul_precision("highest"):
        pairs = zip(jit(grad(_layer, (0, 1)))(*args), jax.jit(jax.grad(_layer, (0, 1)))(*args))
        _expect(
            not (how := next(filter(None, (difference(*each, 1e-4) for each in pairs)), None)),
            f"it differs {how}",
        )


def reading_values() -> None:
    def halved(x: jax.Array) -> jax.Array:
        while jnp.abs(x).max() > 0.3:
            x = x / 2
        return x[x > 0]

    check_agreement({"eager JAX": halved(x := _normal(256)), "td.jit": jit(halved)(x)})


def an_operator_on_the_host() -> None:
    square = jnp.array([[2.0, 1], [0, 3]])
    root = jit(lambda a: jax.scipy.linalg.sqrtm(a @ a).real)(square)
    check_agreement({"the root": square, "td.jit": root})
    _expect(root.device == jax.devices()[0], f"its result is on {root.device}")


def finding_a_nan() -> None:
    report = find_nan(jax.jit(lambda x: jnp.exp(jnp.log(x)).sum()), _normal(256))
    _expect(report and report.op == "lax::log", f"td.find_nan gives {report}")


def the_compiled_profile() -> None:
    found = profile(_layer, _normal(1024, 1024), _normal(1024, 1024), time="compiled")
    matmuls = [part.seconds for part in found.by_op.values() if (part.flops or 0) >= 2 * 1024**3]
    _expect(matmuls and all(matmuls), "the matmul has no time")


def the_memory_profile() -> None:
    found = memory(_layer, _normal(1024, 1024), _normal(1024, 1024))
    _expect(found.peak_bytes - found.by_kind["unused"].bytes >= 2**23, "the arguments are missing")


def the_pallas_backend() -> None:
    _expect((report := check_backend("pallas")).ok, str(report))


CHECKS = (
    *(gradients, reading_values, an_operator_on_the_host),
    *(finding_a_nan, the_compiled_profile, the_memory_profile, the_pallas_backend),
)


class _Form(NamedTuple):
    """A way to call `jax.nn.dot_product_attention`. The sizes are for an accelerator."""

    options: Callable[[jax.Array], dict[str, Any]]
    """From the segment id of each token, which is 0 for padding."""
    segments: Sequence[tuple[int, float]] = ((1, 1.0),)
    """Each id with the share of the sequence up to its end."""
    length: int = 2048
    depth: int = 64
    key_heads: int = 8
    dtype: Any = jnp.bfloat16
    decodes: bool = False


def _causal(ids: jax.Array) -> dict[str, Any]:
    return {"is_causal": True}


def _causal_bias(ids: jax.Array) -> dict[str, Any]:
    visible = jnp.tri(ids.shape[1], dtype=bool) & (ids[:, None, None, :] > 0)
    return {"bias": jnp.where(visible, 0, jnp.finfo(jnp.bfloat16).min)}


def _keys(ids: jax.Array) -> dict[str, Any]:
    return {"mask": ids[:, None, None, :] > 0}


def _packed(ids: jax.Array) -> dict[str, Any]:
    return {"is_causal": True, "mask": ids[:, None, :, None] == ids[:, None, None, :]}


FORMS = {
    "causal": _Form(_causal),
    "padded-right": _Form(_causal_bias, ((1, 0.8), (0, 1.0)), key_heads=2),
    "padded-left": _Form(_causal_bias, ((0, 0.2), (1, 1.0)), key_heads=2),
    "window": _Form(lambda _: {"is_causal": True, "local_window_size": (255, 0)}, depth=256, key_heads=1),
    "packed": _Form(_packed, ((1, 0.3), (2, 0.4), (3, 1.0))),
    "odd-float16": _Form(_keys, ((1, 0.9), (0, 1.0)), length=577, dtype=jnp.float16),
    "decoding": _Form(_keys, ((1, 0.6), (0, 1.0)), length=8192, depth=128, key_heads=2, decodes=True),
}


def attention(name: str, rounds: int) -> Benchmark:
    """Both passes beside `jax.jit`, with the batch split over the devices. A wrong kernel is a failure."""
    form, platform, devices = FORMS[name], jax.default_backend(), jax.local_devices()
    batch, length = (1, form.length // 8) if platform == "cpu" else (4, form.length)
    dtype = {"cpu": jnp.float32, "tpu": jnp.bfloat16}.get(platform, form.dtype)
    ids, ends = zip(*form.segments)
    shape = lambda length, heads: (batch * len(devices), length, heads, form.depth)
    key, value = _normal(2, *shape(length, form.key_heads), dtype=dtype)
    query = _normal(*shape(1 if form.decodes else length, 8), dtype=dtype)
    tokens = np.tile(np.take(ids, np.searchsorted(ends, np.arange(length) / length, "right")), (len(key), 1))
    args = jax.device_put([query, key, value, tokens], NamedSharding(Mesh(devices, "data"), jax.P("data")))

    def step(*arrays: jax.Array) -> Any:
        attend = functools.partial(jax.nn.dot_product_attention, **form.options(arrays[3]))
        out, pull_back = jax.vjp(attend, *arrays[:3])
        return out if form.decodes else (out, pull_back(arrays[0]))

    registry.note_change()  # so that no program is left from before the checks
    with warnings.catch_warnings(action="error", category=TuningWarning):
        (fast := jit(step))(*args)
    chosen = [" ".join(line.split()[1:]) for line in fast.explain().splitlines() if "attention" in line]
    found = measure_call(fast, args, {}, rounds, None, row=f"attention-{name}")
    _expect(not (wrong := [note for note in found.notes if note.startswith("Mind that")]), "".join(wrong))
    found.notes.append(f"Attention, {name}: {'; '.join(chosen)}.")
    return found


def jobs(rounds: int, seconds: float) -> list[Job]:
    """None is begun after that many seconds, and one that fails does not stop the others."""
    end = time.monotonic() + seconds

    def guarded(name: str, job: Callable[[], Benchmark | None]) -> Benchmark:
        if time.monotonic() > end:
            return Benchmark([], [f"{SKIPPED} {name}: the time was up."])
        try:
            return job() or Benchmark([], [f"Passed: {name}."])
        except Exception as error:  # on a new device, any error is a finding
            return Benchmark([], [f"{FAILED} {name}: {type(error).__name__}: {str(error)[:2000]}"])

    found: list[Any] = [(check.__name__.replace("_", " "), check) for check in CHECKS]
    found += [(f"attention-{name}", functools.partial(attention, name, rounds)) for name in FORMS]
    found += [(name, functools.partial(measure_row, ROWS[name], rounds, ["eager JAX"])) for name in MODELS]
    return [(name, functools.partial(guarded, name, job)) for name, job in found]
