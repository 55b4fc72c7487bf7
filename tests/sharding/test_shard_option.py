"""`td.jit(shard=...)` on the test suite's four devices, against the same code on one."""

import functools
import gc
import re
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import sharded_models
from flax import nnx
from helpers import Recording, assert_same, normal
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tracedispatch as td
from tracedispatch.sharding.search import Search

MOMENTUM = optax.sgd(0.1, 0.9)


class Net(nnx.Module):
    def __init__(self, width=64, hidden=1024):
        rngs = nnx.Rngs(0)
        self.up = nnx.Linear(width, hidden, use_bias=False, rngs=rngs)
        self.down = nnx.Linear(hidden, width, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(hidden, rngs=rngs), nnx.Dropout(0.25, rngs=rngs)

    def __call__(self, x):
        return self.down(self.dropout(nnx.gelu(self.norm(self.up(x)))))


def new_state(**sizes):
    model = Net(**sizes)
    return model, nnx.Optimizer(model, MOMENTUM, wrt=nnx.Param)


def train(model, optimizer, x):
    loss, gradients = nnx.value_and_grad(lambda model: ((model(x) - x) ** 2).mean())(model)
    optimizer.update(model, gradients)
    return loss


def numbers(tree):
    is_key = lambda x: jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return [np.asarray(jax.random.key_data(x) if is_key(x) else x) for x in jax.tree.leaves(tree)]


def mlp(weights, x):
    for up, down in weights:
        x += jax.nn.gelu(x @ up) @ down
    return x


def mlp_weights(layers=2, width=64, hidden=512):
    return [(normal(width, hidden) / 16, normal(hidden, width) / 32) for _ in range(layers)]


def shards(x):
    """Into how many parts each axis is cut."""
    sharding, shape = (x.sharding, x.shape) if hasattr(x, "shape") else x
    return tuple(n // own for n, own in zip(shape, sharding.shard_shape(shape)))


def chosen_shards(step, *args):
    return jax.tree.map(lambda x, to: shards((to, x.shape)), args, step.shardings_for(*args))


@pytest.fixture
def searches(monkeypatch):
    made, init = [], Search.__init__
    monkeypatch.setattr(Search, "__init__", lambda *args, **kwargs: made.append(1) or init(*args, **kwargs))
    return made


@pytest.mark.parametrize("donated", [(), (0, 1)])
@pytest.mark.parametrize("rows", [4096, 5])
def test_nnx_training_has_one_devices_draws_and_statistics_and_compiles_once(rows, donated, searches, caplog):
    ours, theirs, x = new_state(), new_state(), normal(rows, 64)
    step, plain = td.jit(train, shard=True, donate_argnums=donated), nnx.jit(train)
    losses = [step(*ours, x)]
    placed = [leaf.sharding for leaf in jax.tree.leaves(ours)]
    with jax.log_compiles(), jax.transfer_guard_device_to_device("disallow"):
        losses += [step(*ours, np.asarray(x)) for _ in range(2)]
    assert "Compiling" not in caplog.text and len(searches) == len(step.debug_state().plans) == 1
    assert [leaf.sharding for leaf in jax.tree.leaves(ours)] == placed and {
        x.num_devices for x in placed
    } == {4}
    assert_same(losses, [plain(*theirs, x) for _ in range(3)], 1e-4)
    assert_same(numbers(ours), numbers(theirs), 1e-4)
    assert shards(ours[0].up.kernel[...]) == ((1, 1) if rows == 4096 else (1, 4))


def test_a_large_batch_is_split_and_a_single_example_splits_the_hidden_features():
    step, weights = td.jit(mlp, shard=True), mlp_weights()
    assert chosen_shards(step, weights, normal(256, 64)) == ([((1, 1), (1, 1))] * 2, (4, 1))
    assert chosen_shards(step, weights, normal(1, 64)) == ([((1, 4), (4, 1))] * 2, (1, 1))
    for rows in (256, 1):
        assert_same(step(weights, x := normal(rows, 64)), mlp(weights, x), 1e-5)


def test_the_graph_decides_and_not_the_order_of_the_axes():
    """All arrays are square, and the examples are columns."""
    step = td.jit(lambda up, down, x: (down @ jnp.tanh(up @ x)).T, shard=True)
    assert chosen_shards(step, *[normal(256, 256)] * 3) == ((1, 1), (1, 1), (1, 4))


def test_a_size_that_does_not_divide_stays_whole():
    step, args = td.jit(mlp, shard=True), (mlp_weights(1, 63, 511), normal(3, 63))
    assert chosen_shards(step, *args) == ([((1, 1), (1, 1))], (1, 1))
    assert_same(step(*args), mlp(*args), 1e-5)


def test_experts_go_to_different_devices():
    def mixture(up, down, x):
        return jnp.einsum("etf,efd->td", jax.nn.gelu(jnp.einsum("td,edf->etf", x, up)), down).sum()

    args = normal(8, 63, 255), normal(8, 255, 63), normal(5, 63)
    assert chosen_shards(td.jit(jax.grad(mixture, (0, 1)), shard=True), *args) == (
        (4, 1, 1),
        (4, 1, 1),
        (1, 1),
    )


def test_a_loop_is_not_split_along_the_axis_that_it_steps_through():
    scanned = lambda weights, x: jax.lax.scan(lambda x, w: (mlp([w], x), None), x, weights)[0]
    step, args = (
        td.jit(scanned, shard=True),
        ((normal(4, 64, 512) / 16, normal(4, 512, 64) / 32), normal(1, 64)),
    )
    assert chosen_shards(step, *args)[0] == ((1, 1, 4), (1, 4, 1))
    assert_same(step(*args), scanned(*args), 1e-5)


def test_a_stencil_is_split_and_exchanges_only_its_edges():
    step, args = td.jit(sharded_models.waves, shard=True), (normal(256, 256), normal(256, 256), 0.1)
    assert_same(step(*args), jax.jit(sharded_models.waves)(*args), 1e-4)
    work, alone = (sharded_models.work_of(f, *args) for f in (step, jax.jit(sharded_models.waves)))
    assert work.flops < 0.27 * alone.flops and work.sent < 20 * 4 * 256 * 4 + 100


def test_work_without_large_arguments_is_split_too():
    def estimate_pi(key):
        return 4 * ((jax.random.uniform(key, (2**16, 2)) ** 2).sum(1) < 1).mean()

    step, key = td.jit(estimate_pi, shard=True), jax.random.key(3)
    assert step(key) == estimate_pi(key)
    assert (
        sharded_models.work_of(step, key).flops
        < 0.3 * sharded_models.work_of(jax.jit(estimate_pi), key).flops
    )


@pytest.mark.parametrize("kind", ["rbg", "unsafe_rbg", "not partitionable"])
def test_other_generators_draw_what_they_do_on_one_device(kind):
    noisy = lambda key, x: jnp.tanh(x @ x.T) + jax.random.normal(key, (256, 256))
    with jax.threefry_partitionable(kind != "not partitionable"):
        args = jax.random.key(0, impl=kind if "rbg" in kind else None), normal(256, 64)
        assert_same(td.jit(noisy, shard=True)(*args), jax.jit(noisy)(*args), 1e-4)


def test_attention_in_scanned_layers_gets_its_kernels():
    case = sharded_models.scanned(8)
    step = td.jit(case.step, shard=True)
    assert_same(step(*case.args), jax.jit(case.step)(*case.args), 1e-4)
    composites = re.findall(r"nn::attention\w*, by \w+", str(step.explain()))
    assert len(composites) == 2 and not any(each.endswith("by its") for each in composites)


@pytest.mark.parametrize("way", ["placed", "in_shardings", "constraint", "set_mesh"])
def test_given_shardings_stay_and_the_rest_is_filled_in(way):
    mesh, weights, x = Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b")), mlp_weights(1), normal(64, 64)
    rows, expected = NamedSharding(mesh, P("b")), mlp(weights, x)
    constrained = lambda to: lambda weights, x: mlp(weights, jax.lax.with_sharding_constraint(x, to))
    fn = {"constraint": constrained(rows), "set_mesh": constrained(P("b"))}.get(way, mlp)
    step = td.jit(fn, shard=True, in_shardings=(None, rows) if way == "in_shardings" else None)
    x = jax.device_put(x, rows) if way == "placed" else x
    with jax.set_mesh(mesh if way == "set_mesh" else None):
        got, chosen, work = (
            step(weights, x),
            step.shardings_for(weights, x),
            sharded_models.work_of(step, weights, x),
        )
    assert_same(got, expected, 1e-5)
    assert {each.mesh for each in jax.tree.leaves(chosen)} == {mesh}
    assert chosen[1].is_equivalent_to(rows, 2) or way in ("constraint", "set_mesh")
    assert work.flops < 0.27 * sharded_models.work_of(jax.jit(mlp), weights, np.asarray(x)).flops


def test_out_shardings_and_a_shard_map_stay():
    mesh = Mesh(jax.devices(), "a")
    summed = jax.shard_map(lambda x: jax.lax.psum(x, "a"), mesh=mesh, in_specs=P("a"), out_specs=P())
    fn, args = lambda weights, x: summed(mlp(weights, x)), (mlp_weights(), normal(64, 64))
    got = td.jit(fn, shard=True, out_shardings=(to := NamedSharding(mesh, P(None, "a"))))(*args)
    assert got.sharding == to
    assert_same(got, mlp(*args).reshape(4, 16, 64).sum(0), 1e-4)


def test_explicit_axes_leave_nothing_to_choose():
    mesh = Mesh(jax.devices(), "a", axis_types=(AxisType.Explicit,))
    x, step = jax.device_put(normal(8, 4), NamedSharding(mesh, P("a"))), td.jit(jnp.sin, shard=True)
    assert step(x).sharding.is_equivalent_to(x.sharding, 2) and "none is chosen" in step.explain()


def test_a_second_function_takes_the_weights_where_they_are():
    state, x = new_state(), normal(5, 64)
    td.jit(train, shard=True)(*state, x)
    state[0].eval()
    before = jax.tree.leaves(state[0])
    got = td.jit(lambda model, x: model(x), shard=True)(state[0], x := normal(512, 64))
    assert all(a is b for a, b in zip(before, jax.tree.leaves(state[0])))
    assert_same(got, state[0](np.asarray(x)), 1e-4)


def test_weights_that_are_only_read_move_once():
    model, x = Net(), np.asarray(normal(5, 64))
    model.eval()
    expected, weights = model(x), mlp_weights()
    predict, plain = td.jit(lambda x: model(x), shard=True), td.jit(mlp, shard=True)
    assert_same([predict(x), plain(weights, x)], [expected, mlp(weights, x)], 1e-5)
    assert shards(model.up.kernel[...]) == (1, 4)
    with jax.transfer_guard_device_to_device("disallow"):
        predict(x), plain(weights, x)
    other = jax.tree.map(jnp.negative, weights)
    assert_same(plain(other, x), mlp(other, x), 1e-5)
    gone = weakref.ref(other[0][0])
    del other
    gc.collect()
    assert gone() is None and not plain._executor.plans[0].whole.segment.choices[0].placer._copies


def test_state_comes_back_as_it_went_in_whatever_the_order_of_the_results(searches):
    adam = optax.adam(1e-3)

    def step(weights, state, x):
        gradients = jax.grad(lambda weights: mlp(weights, x).var())(weights)
        updates, state = adam.update(gradients, state)
        return state, optax.apply_updates(weights, updates)

    weights, x = mlp_weights(), normal(1024, 64)
    size = sum(each.nbytes for each in jax.tree.leaves(weights))
    step, state = td.jit(step, shard=True, donate_argnums=(0, 1), memory_limit=12 * size), adam.init(weights)
    wanted = step.shardings_for(weights, state, x)[:2]
    for _ in range(2):
        state, weights = step(weights, state, x)
        assert jax.tree.map(lambda x: x.sharding, (weights, state)) == wanted


def descend(weights, x):
    gradients = jax.grad(lambda weights: mlp(weights, x).var())(weights)
    return jax.tree.map(lambda w, g: w - g, weights, gradients)


def test_a_memory_limit_splits_the_weights_before_anything_is_recomputed():
    weights, x, free = mlp_weights(6, 128, 1024), normal(256, 128), td.jit(mlp, shard=True)
    assert chosen_shards(free, weights, x)[0] == [((1, 1), (1, 1))] * 6
    step = td.jit(mlp, shard=True, memory_limit=(limit := 0.5 * td.memory(free, weights, x).peak_bytes))
    assert_same(step(weights, x), mlp(weights, x), 1e-4)
    assert not any((1, 1) in layer for layer in chosen_shards(step, weights, x)[0])
    assert td.memory(step, weights, x).peak_bytes <= limit and "added FLOPs" not in step.explain()


def test_recomputation_is_added_if_no_sharding_fits():
    weights, x = mlp_weights(6, 32, 256), normal(4096, 32)
    limit = 0.6 * td.memory(td.jit(descend, shard=True), weights, x).peak_bytes
    step = td.jit(descend, shard=True, memory_limit=limit)
    assert_same(step(weights, x), descend(weights, x), 1e-4)
    assert td.memory(step, weights, x).peak_bytes <= limit and "added FLOPs" in step.explain()


def test_if_nothing_fits_the_error_has_the_least_peak_and_what_fills_it():
    with pytest.raises(
        td.MemoryLimitError, match=r"(?s)on each of 4 devices.*least peak.*weights\[0\]"
    ) as caught:
        td.jit(descend, shard=True, memory_limit="100KiB")(weights := mlp_weights(), normal(4, 64))
    whole = sum(each.nbytes for each in jax.tree.leaves(weights))
    assert whole / 4 < caught.value.least < whole


def test_a_model_is_created_and_loaded_already_split(tmp_path):
    step, x = td.jit(train, shard=True), normal(5, 64)
    shapes = nnx.eval_shape(new_state)
    shardings = step.shardings_for(*shapes, jax.ShapeDtypeStruct(x.shape, x.dtype))
    model, optimizer = jax.jit(new_state, out_shardings=shardings[:2])()
    assert shards(model.up.kernel[...]) == (1, 4)
    td.save_weights(Net(), path := tmp_path / "net.safetensors")
    placed = jax.tree.map(lambda x, to: x.update(sharding=to), shapes[0], shardings[0])
    loaded = td.load_weights(placed, path)
    assert [x.sharding for x in jax.tree.leaves(loaded)] == jax.tree.leaves(shardings[0])
    with jax.transfer_guard_device_to_device("disallow"):
        loss = step(loaded, optimizer, np.asarray(x))
    assert_same(loss, train(*new_state(), x), 1e-5)


def test_shardings_for_has_the_arguments_structure():
    step = td.jit(lambda weights, name, x, *, unused: mlp(weights, x), shard=True, static_argnums=1)
    (weights, name, x), named = step.shardings_for(mlp_weights(1), (1, 2), normal(256, 64), unused=normal(3))
    assert (name, shards((x, (256, 64))), len(weights[0])) == (None, (4, 1), 2) and named[
        "unused"
    ].is_fully_replicated
    with pytest.raises(ValueError, match="Give it shard=True"):
        td.jit(mlp).shardings_for(mlp_weights(), normal(4, 64))


@pytest.mark.parametrize("devices", [slice(1, 3), slice(0, 1), slice(3, 4)], ids=str)
def test_some_of_the_devices(devices):
    args = mlp_weights(), normal(256, 64)
    got = td.jit(mlp, shard=jax.devices()[devices])(*args)
    assert got.devices() == set(jax.devices()[devices])
    assert_same(got, mlp(*args), 1e-5)


def test_bad_options():
    for bad in ("data", 4, [], [0, 1]):
        with pytest.raises(TypeError, match="shard must be True, False or a list of devices"):
            td.jit(mlp, shard=bad)
    with pytest.raises(TypeError, match=r"give it mesh\.devices"):
        td.jit(mlp, shard=Mesh(jax.devices(), "a"))
    with pytest.raises(ValueError, match="different devices"):
        td.jit(mlp, shard=jax.devices()[:1] * 2)
    with pytest.raises(ValueError, match="cannot be combined"):
        td.jit(mlp, shard=True, backend="cpu")
    x = jax.device_put(normal(4, 64), NamedSharding(Mesh(jax.devices(), "a"), P("a")))
    with pytest.raises(ValueError, match="Use the same devices for both"):
        td.jit(mlp, shard=jax.devices()[:2])(mlp_weights(), x)


def compiled_first(fn):
    return lambda *args: fn.lower(*args).compile()(*args)


AROUND = {
    "grad": lambda f: jax.grad(lambda weights, x: f(weights, x).var()),
    "td.grad": lambda f: td.grad(lambda weights, x: f(weights, x).var()),
    "vmap": lambda f: lambda weights, x: jax.vmap(f, (None, 0))(weights, jnp.stack([x, -x])),
    "jit": jax.jit,
    "td.jit": td.jit,
    "a mode": lambda f: Recording()(f),
    "autocast": lambda f: td.autocast(jnp.bfloat16)(f),
    "ahead of time": compiled_first,
    "eval_shape": lambda f: lambda *args: f.eval_shape(*args).shape,
}


@pytest.mark.parametrize("name", AROUND)
def test_transformations_around_it(name):
    args = mlp_weights(), normal(256, 64)
    got, expected = (AROUND[name](td.jit(mlp, shard=shard))(*args) for shard in (True, False))
    assert_same(got, expected, 2e-2 if name == "autocast" else 1e-5)


def branching(model, optimizer, x):
    loss = train(model, optimizer, x)
    return loss if loss > 1 else -loss


def logging(model, optimizer, x):
    print(f"loss {float(loss := train(model, optimizer, x)):.3f}")
    return loss


@pytest.mark.parametrize("fn", [branching, logging])
def test_a_step_that_reads_its_values(fn, caplog):
    ours, theirs, x, step = new_state(), new_state(), normal(4096, 64), td.jit(fn, shard=True)
    assert_same([step(*ours, x) for _ in range(5)], [fn(*theirs, x) for _ in range(5)], 1e-4)
    assert_same(numbers(ours), numbers(theirs), 1e-4)
    assert ours[0].up.kernel[...].sharding.num_devices == 4 and "data=4" in step.explain()
    with jax.log_compiles():
        step(*ours, x)
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("option", ["pad", "dynamic"])
def test_sizes_that_vary(option):
    weights, step = mlp_weights(), td.jit(mlp, shard=True, **{option: (None, "rows, _")})
    for rows in (200, 203, 256):
        assert_same(got := step(weights, x := normal(rows, 64)), mlp(weights, x), 1e-5)
    assert got.sharding.num_devices == 4


def test_mutable_arrays_and_callbacks():
    def counted(total, weights, x):
        total[...] += mlp(weights, x).sum()
        jax.debug.callback(seen.append, x.shape[0])

    seen, total, args = [], jax.new_ref(0.0), (mlp_weights(), normal(256, 64))
    with pytest.raises(ValueError, match="cannot shard the mutable array total"):
        td.jit(counted, shard=True)(total, *args)
    total = jax.new_ref(jax.device_put(0.0, NamedSharding(Mesh(jax.devices(), "a"), P())))
    td.jit(counted, shard=True)(total, *args)
    jax.effects_barrier()
    assert seen == [256] and total[...] == pytest.approx(float(mlp(*args).sum()), rel=1e-4)


def test_looking_leaves_the_model_where_it_is():
    state, x, step = new_state(), normal(512, 64), td.jit(train, shard=True)
    before = jax.tree.leaves(state)
    assert td.memory(step, *state, x).peak_bytes < 0.5 * td.memory(train, *state, x).peak_bytes
    assert td.profile(step, *state, x, time="compiled").seconds > 0 and td.find_nan(step, *state, x) is None
    step.shardings_for(*state, x), step.lower(*state, x), td.benchmark(step, *state, x, rounds=1)
    assert all(a is b for a, b in zip(before, jax.tree.leaves(state), strict=True))


def test_an_export_is_for_all_the_devices():
    step, args = td.jit(mlp, shard=True), (mlp_weights(), normal(256, 64))
    exported = step.export(*args)
    assert exported.nr_devices == 4
    assert_same(exported.call(*jax.device_put(args, step.shardings_for(*args))), mlp(*args), 1e-5)


def test_explain_shows_the_choice_in_words_and_as_a_picture():
    step = td.jit(lambda weights, x: mlp([*weights.values()], x), shard=True)
    step(dict(zip(["<b>.1", "<b>.2"], mlp_weights())), normal(1, 64))
    text, html = step.explain(), step.explain()._repr_html_()
    assert "tensor=4 (tensor parallelism): an estimated" in text and "runner-up:" in text
    assert re.search(r"weights\['<b>\.\*'\]\[\*\]: 2 x f32\[64,512\] P\(None, 'tensor'\)", text)
    assert "sends:     1.0 KiB by all-reduce over tensor" in text
    assert sharded_models.work_of(step, dict(enumerate(mlp_weights())), normal(1, 64)).sent == 1024
    assert html.count("<svg") == 3 and html.count("<path") == 6 and "<b>.*" not in html


def test_the_ranking_and_the_estimate_are_of_what_would_run():
    shape = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.bfloat16)
    args = [(shape((8192, 32768)), shape((32768, 8192)))] * 16, shape((4096, 8192))
    build = lambda mesh: (td.jit(descend, shard=[*mesh.devices.flat], donate_argnums=0), args)
    best = td.rank_shardings(build, "v5e-16").best
    row = td.estimate(build, "v5e-16", compiler=False)["v5e-16"]
    assert (
        row.fits
        and row.axes == best.axes
        and row.expected_seconds == pytest.approx(best.expected_seconds, rel=0.05)
    )
    assert row.axes["tensor"] > 1 and not td.estimate(build, "v5e-1", compiler=False)["v5e-1"].fits
    fixed = td.estimate(build, "v5e-16", axes={"x": 2, "y": 8}, compiler=False)["v5e-16"]
    assert fixed.axes == {"x": 2, "y": 8} and fixed.flops_per_chip < 1.05 * fixed.flops / 16
