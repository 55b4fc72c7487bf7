"""`td.jit(fn, memory_limit=...)`, by XLA's account and against plain JAX's results."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_same, assert_same_state, compilations, limit_for, memory, normal, picker, seeds
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import tracedispatch as td
from tracedispatch.bench.contenders import training_step
from tracedispatch.models.gpt2 import GPT2, Config, next_token_loss

POINTS = normal(1009, 3)
WS, X = normal(16, 48, 48) / 7, normal(1021, 48, seed=1)


def fitted(fraction, fn, *args, tolerance=2e-5):
    limit = limit_for(fraction, fn, *args)
    fast = td.jit(fn, memory_limit=limit)
    assert_same(fast(*args), jax.jit(fn)(*args), tolerance)
    assert memory(fast, *args).peak <= limit
    return fast


def energy(points):
    squares = jnp.square(points[:, None] - points).sum(-1)
    return (jnp.exp(-squares) / jnp.sqrt(1 + squares)).mean()


def layer(x, w):
    return x + jnp.tanh(jnp.sin(x @ w) @ w.T) / 4


def deep(ws, x):
    return jnp.square(functools.reduce(layer, list(ws), x)).mean()


def centred(ws, x):
    """Every layer mixes the rows, so no chunk of them can go through alone."""
    mixed = lambda x, w: layer(jnp.cumsum(x, 0) / 32 - x.mean(0), w)
    return jnp.square(jnp.tanh(functools.reduce(lambda x, w: jnp.tanh(mixed(x, w)), list(ws), x))).mean()


def scanned(ws, x):
    return jnp.square(lax.scan(lambda x, w: (layer(x, w), None), x, ws)[0]).mean()


def test_all_pairs_run_in_chunks():
    text = fitted(0.05, jax.value_and_grad(energy), POINTS).explain()
    assert re.search(r"memory: +the peak is .* within the limit of .* added FLOPs", text)
    assert re.search(r"runs the chain of f32\[1009,1009.*test_memory_limit.py:\d+\) in chunks", text)


def test_sixteen_layers_in_a_fifth():
    fitted(0.2, jax.value_and_grad(deep), WS, X)


def test_a_scan_keeps_only_its_carries():
    assert "recomputes each iteration" in fitted(0.3, jax.value_and_grad(scanned), WS, X).explain()


def distances(x, y):
    return jnp.sqrt(jnp.square(x[:, None] * 1.1 - y).sum(-1) * 0.7 + 0.3)


SELECTIONS = {
    "the nearest": lambda x, y: distances(x, y).min(1).mean(),
    "both ways": lambda x, y: (d := distances(x, y)).min(1).mean() + d.min(0).mean(),
    "of all": lambda x, y: distances(x, y).max(),
    "a threshold": lambda x, y: (
        jnp.where((d := distances(x, y)) >= lax.top_k(d, 3)[0][:, -1:], d, 0).sum(0).var()
    ),
    "a difference": lambda x, y: (((d := distances(x, y)) - d.max(0) == 0) * d).sum(1).var(),
}


def least_for(fn, *args):
    with pytest.raises(td.MemoryLimitError) as caught:
        td.jit(fn, memory_limit=1)(*args)
    return td.jit(fn, memory_limit=int(1.1 * caught.value.least))


@pytest.mark.optimised
@pytest.mark.parametrize("loss", SELECTIONS.values(), ids=SELECTIONS)
def test_a_value_is_compared_with_the_maximum_of_the_same_copy(loss):
    step, args = jax.value_and_grad(loss, (0, 1)), (POINTS[:601], POINTS[:457] + 1)
    assert_same(least_for(step, *args)(*args), jax.jit(step)(*args), 2e-5)


@pytest.mark.optimised
def test_a_result_and_its_maximum_are_of_one_copy():
    fn = lambda x, y: (d := distances(x, y), d.max(0), (d / d.max(0)).var(1))
    whole, highest, _ = least_for(fn, POINTS, POINTS[:457])(POINTS, POINTS[:457])
    np.testing.assert_array_equal(whole.max(0), highest)


@pytest.mark.optimised
def test_the_nearest_of_all_pairs_runs_in_chunks():
    fitted(0.1, jax.grad(SELECTIONS["the nearest"]), POINTS, POINTS[:700] + 1)


def pooled(images, taps):
    features = jnp.tanh(lax.conv(images, taps, (1, 1), "SAME"))
    return lax.reduce_window(features, -jnp.inf, lax.max, (1, 1, 4, 4), (1, 1, 4, 4), "VALID").mean()


def test_a_convolution_and_its_pooling_run_in_chunks_of_the_batch():
    """The gradient of the taps is a convolution that sums over the batch."""
    fast = fitted(0.1, jax.grad(pooled, 1), normal(64, 1, 16, 16), normal(16, 1, 3, 3) / 3, tolerance=1e-4)
    assert "in chunks" in fast.explain()


COLUMNS = np.arange(400) * 7 % 432
BY_ROWS = {
    "a gather of columns": lambda a: a[:, COLUMNS],
    "scatters of columns": lambda a: a.at[:, 3].set(2.0).at[:, COLUMNS].add(1.0),
    "a stack": lambda a: jnp.stack([a, a * a], 1),
    "a tile": lambda a: jnp.tile(a, (1, 2)),
    "a transform": lambda a: abs(jnp.fft.rfft(a)) ** 2 / 999,
    "factorisations": lambda a: jnp.linalg.cholesky(jnp.eye(4) + (b := a.reshape(-1, 27, 4, 4)) @ b.mT),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.sweep] * (at > 0)) for at, name in enumerate(BY_ROWS)]
)
def test_an_operator_runs_in_chunks_along_a_parallel_axis(name):
    step = jax.value_and_grad(lambda x, y: jnp.sin(BY_ROWS[name](x @ y.T)).mean(), (0, 1))
    assert "in chunks" in fitted(0.3, step, POINTS[:457], POINTS[:432] + 1, tolerance=1e-4).explain()


def test_what_cannot_be_cut_is_recomputed():
    text = fitted(0.4, jax.value_and_grad(centred), WS, X, tolerance=1e-4).explain()
    assert re.search(r"recomputes \d+ arrays", text)
    assert re.search(r"added FLOPs \([1-9]\d*%\)", text)


def test_a_limit_that_is_met_already_changes_nothing():
    fast = td.jit(energy, memory_limit="1 GiB")
    assert_same(fast(POINTS), energy(POINTS))
    assert "within the limit of 1.0 GiB, as it stands" in fast.explain().replace("1.00", "1.0")


def test_the_error_has_the_least_peak_and_the_largest_arrays():
    fn = lambda x: jnp.fft.fft2(x[:, :1] * x[:, 1]).real.max()
    with pytest.raises(td.MemoryLimitError, match=r"memory limit of .* The least") as caught:
        td.jit(fn, memory_limit="100kB")(POINTS)
    assert re.search(r"c64\[1009,1009\] from lax::\w+ \(.*test_memory_limit.py:\d+\)", str(caught.value))
    assert_same(td.jit(fn, memory_limit=caught.value.least)(POINTS), fn(POINTS), 1e-4)


def test_the_least_peak_is_near_what_can_be_reached():
    step = jax.value_and_grad(energy)
    with pytest.raises(td.MemoryLimitError) as caught:
        td.jit(step, memory_limit=1000)(POINTS)
    assert caught.value.least < limit_for(0.05, step, POINTS)


@pytest.mark.parametrize(
    ("limit", "size"), [("2MiB", 2**21), (" 2.5  mb ", 2_500_000), (3e6, 3 * 10**6), (np.int64(2**22), 2**22)]
)
def test_sizes(limit, size):
    fn = lambda x: x + 1
    td.jit(fn, memory_limit=limit)(jnp.zeros(size // 8))
    with pytest.raises(td.MemoryLimitError):
        td.jit(fn, memory_limit=limit)(jnp.zeros(size // 8 + 1))


@pytest.mark.parametrize("limit", [0, -1, True, float("nan"), float("inf"), "", "12 G", "1,5GB", "lots", [1]])
def test_bad_limits(limit):
    with pytest.raises(ValueError, match="memory_limit must be a positive number of bytes"):
        td.jit(energy, memory_limit=limit)


def test_later_calls_compile_nothing_and_each_shape_is_fitted():
    fast = fitted(0.1, step := jax.grad(energy), POINTS)
    with compilations() as names:
        fast(POINTS)
    assert not names
    assert memory(fast, normal(1500, 3)).peak <= limit_for(0.1, step, POINTS)


def test_random_draws_stay_as_they_are():
    def loss(ws, x, key):
        for w, each in zip(ws, jax.random.split(key, len(ws))):
            x = layer(jnp.where(jax.random.bernoulli(each, 0.9, x.shape), x, 0), w)
        return jnp.square(x).mean()

    fitted(0.5, jax.value_and_grad(loss), WS[:8], X, jax.random.key(0))


def test_effects_happen_once_and_in_order():
    seen = []

    def loss(ws, x):
        for index, w in enumerate(ws):
            x = layer(x, w)
            jax.debug.callback(lambda *pair: seen.append(pair), index, x[0, 0], ordered=True)
        return jnp.square(x).mean()

    step = jax.grad(loss)
    runs = []
    for compiled in (jax.jit(step), td.jit(step, memory_limit=limit_for(0.4, step, WS, X))):
        runs.append((compiled(WS, X), jax.effects_barrier() or seen[:]))
        seen.clear()
    assert len(runs[0][1]) == len(WS)
    assert_same(*runs[::-1], 1e-4)


def test_a_mutable_array_is_read_when_it_was():
    def step(ws, x):
        scale = jax.new_ref(jnp.float32(1))

        def loss(ws):
            y = x
            for w in ws:
                scale[...] *= 0.9
                y = layer(y * scale[...], w)
            return jnp.square(y).mean()

        return jax.grad(loss)(ws)

    fitted(0.4, step, WS, X)


def test_a_training_step_with_dropout_and_donated_state():
    def state():
        config = Config(vocabulary=64, positions=128, width=32, layers=3, heads=2, dropout=0.1)
        return (model := GPT2(config, nnx.Rngs(0))), nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)

    step, ids = training_step(next_token_loss, nnx.value_and_grad), jnp.arange(8 * 129).reshape(8, 129) % 64
    ours, theirs = state(), state()
    temporary, peak = memory(td.jit(step, donate_argnums=(0, 1)), *ours, ids)
    fast, plain = td.jit(step, donate_argnums=(0, 1), memory_limit=peak - temporary // 2), nnx.jit(step)
    for _ in range(2):
        assert_same(fast(*ours, ids), plain(*theirs, ids))
    assert_same(nnx.state(ours[0], nnx.Param), nnx.state(theirs[0], nnx.Param), 1e-3)
    assert_same_state(ours[0].dropout, theirs[0].dropout)
    assert memory(fast, *ours, ids).peak <= peak - temporary // 2


def test_a_failure_leaves_donated_arguments_alone():
    x = normal(1000)
    with pytest.raises(td.MemoryLimitError):
        td.jit(jnp.sin, donate_argnums=0, memory_limit=100)(x)
    assert not x.is_deleted()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["automatic", "explicit"])
def test_shardings_stay_and_the_limit_is_for_each_device(kind):
    mesh = jax.make_mesh((4,), ("data",), axis_types=(kind,))
    put = lambda x, *spec: jax.device_put(x, NamedSharding(mesh, P(*spec)))
    step, args = jax.grad(deep, (0, 1)), (put(WS), put(normal(4096, 48), "data"))
    with jax.set_mesh(mesh):
        for ours, theirs in zip(fitted(0.4, step, *args)(*args), jax.jit(step)(*args)):
            assert ours.sharding.is_equivalent_to(theirs.sharding, ours.ndim)


def test_inside_a_shard_map():
    mesh = jax.make_mesh((4,), ("data",), axis_types=(AxisType.Auto,))
    local = jax.grad(lambda points: lax.pmean(energy(points), "data"))
    step = jax.shard_map(local, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    fitted(0.3, step, jax.device_put(normal(2048, 3), NamedSharding(mesh, P("data"))))


def test_both_sides_of_a_guard():
    def fn(points):
        return energy(points) if points.sum() > 0 else jax.grad(energy)(points).max()

    fast = td.jit(fn, memory_limit="1MiB")
    for points in (POINTS + 1, POINTS - 1):
        assert_same(fast(points), fn(points), 1e-4)
    assert fast.explain().count("within the limit") == 3  # with the segment before the guard


def test_a_barrier_in_a_small_loop():
    def loss(x):
        inner = lambda x, _: (
            lax.scan(jax.checkpoint(lambda x, _: (jnp.sin(x), None)), x, length=20)[0],
            None,
        )
        return lax.scan(inner, x, length=20)[0].sum()

    assert_same(td.jit(jax.grad(loss), memory_limit="1MiB")(jnp.ones(2)), jax.grad(loss)(jnp.ones(2)))


def test_a_transformation_around_it_gets_the_same_answer():
    fast = td.jit(energy, memory_limit="1MiB")
    assert_same(jax.grad(fast)(POINTS), jax.grad(energy)(POINTS), 2e-5)
    assert "the limit is not applied" in fast.explain()


def test_an_export_is_refused():
    with pytest.raises(NotImplementedError, match="cannot be exported with a memory_limit"):
        td.jit(energy, memory_limit="1MiB").export(POINTS)


STEPS = [
    jnp.tanh,
    lambda a: jax.nn.softmax(a, 0) * 9,
    lambda a: jax.nn.log_softmax(a, 1),
    lambda a: a - a.mean(0),
    lambda a: jnp.maximum(a * 1.1 + 0.3, a.mean(0)),
    lambda a: a / (1 + jnp.abs(a).max(1, keepdims=True)),
    lambda a: a.T,
    lambda a: a[1:] - a[:-1] / 2,
    lambda a: a[:, ::-1],
    lambda a: jnp.pad(a, ((2, 1), (0, 3)), constant_values=0.5),
    lambda a: jnp.tril(a),
    lambda a: jnp.cumsum(a, 1) / 20,
    lambda a: jnp.sin(a.reshape(-1)).reshape(a.shape),
    lambda a: a * jnp.cos(a @ jnp.cos(a[0]) / 50)[:, None],
    lambda a: a + jnp.take_along_axis(a, (jnp.arange(len(a)) * 7 % 400)[:, None], 1),
    lambda a: a.at[jnp.arange(300), jnp.arange(300) * 3 % 299].add(a[0, :300]),
    lambda a: jnp.concatenate([a[:, 100:], a[:, :100] ** 2 / 4], 1),
    lambda a: jnp.where(jnp.arange(len(a))[:, None] % 3 == 0, a, jax.nn.silu(a)),
]
ENDS = [jnp.mean, lambda a: jax.nn.logsumexp(a), lambda a: a.max(0).mean(), lambda a: a.var(1).sum()]


@pytest.mark.optimised
@pytest.mark.parametrize("seed", seeds(3, 150))
def test_generated_chains_give_the_right_answer_at_the_least_peak(seed):
    rng, pick = picker(seed)
    steps, end = [pick(*STEPS) for _ in range(rng.integers(2, 6))], pick(*ENDS)
    loss = lambda x, y: (
        end(functools.reduce(lambda a, step: step(a), steps, x @ y.T)) + (x * y[0]).mean() + y.mean()
    )
    step, args = jax.value_and_grad(loss, (0, 1)), (normal(457, 3, seed=seed), normal(431, 3, seed=seed + 1))
    with jax.enable_x64():
        args = [x.astype(jnp.float64) for x in args]
        assert_same(least_for(step, *args)(*args), step(*args), 1e-9)  # jax.jit loses some ties, as NaN
