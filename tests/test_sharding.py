"""Training across devices and processes, against one device under plain Flax."""

import contextlib
import io
import re
import socket
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import Recording, assert_same, in_processes, join_on_loopback, normal
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tracedispatch as td
from tracedispatch._util.agreement import difference
from tracedispatch.bench.contenders import training_step
from tracedispatch.estimate.hlo import work_in
from tracedispatch.models.gpt2 import GPT2, Config, next_token_loss

IDS = np.random.default_rng(0).integers(0, 32, (8, 17), np.int32)


def tensor_parallel(name, x):
    if re.search("(qkv|up).*(kernel|bias)", name):
        return P(*[None] * (x.ndim - 1), "model")
    return P("model") if re.search("(projection|down).*kernel", name) else P()


LAYOUTS = {
    "data-parallel": ({"data": -1}, lambda name, x: P()),
    "fully sharded": ({"data": -1}, lambda name, x: P("data") if x.ndim else P()),
    "tensor-parallel": ({"data": 2, "model": -1}, tensor_parallel),
}


def new_state():
    model = GPT2(Config(vocabulary=32, positions=16, width=32, layers=1, heads=4), nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.sgd(0.2, 0.9), wrt=nnx.Param)


def laid_out(layout):
    axes, spec_of = LAYOUTS[layout]
    mesh = Mesh(np.reshape(jax.devices(), [*axes.values()]), tuple(axes))
    put = lambda x, spec: jax.make_array_from_callback(
        x.shape, NamedSharding(mesh, spec), np.asarray(x).__getitem__
    )
    place = lambda path, x: put(x, spec_of(jax.tree_util.keystr(path), x))
    return *jax.tree.map_with_path(place, new_state()), put(IDS, P("data"))


def train(layouts):
    plain = nnx.jit(training_step(next_token_loss, nnx.value_and_grad))
    state = new_state()
    expected = [float(plain(*state, IDS)) for _ in range(4)]
    assert expected[-1] < expected[0] - 0.1
    for layout in layouts:
        ours, theirs = laid_out(layout), laid_out(layout)
        step = td.jit(training_step(next_token_loss, td.value_and_grad), donate_argnums=(0, 1))
        work, plain_work = (work_in(f.lower(*theirs).compile().as_text()) for f in (step, plain))
        assert 0 < work.sent <= plain_work.sent, (layout, work, plain_work)
        assert work.collectives.total() <= plain_work.collectives.total(), (layout, work, plain_work)
        np.testing.assert_allclose([float(step(*ours)) for _ in range(4)], expected, rtol=1e-5)
        for _ in range(4):
            plain(*theirs)
        for a, b in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
            assert a.sharding.is_equivalent_to(b.sharding, a.ndim), layout


def train_on_eight_devices():
    jax.config.update("jax_num_cpu_devices", 8)
    assert jax.device_count() == 8
    train(LAYOUTS)


@pytest.mark.outside
def test_training_on_eight_devices():
    in_processes(train_on_eight_devices, [()])


def use_the_tools():
    """On arrays of which each process holds a part."""
    model, optimizer, ids = laid_out("fully sharded")
    whole, step = new_state()[0], training_step(next_token_loss, td.value_and_grad)
    assert not ids.is_fully_addressable and td.find_nan(step, model, optimizer, ids) is None
    spoiled = lambda model, ids: jnp.log(model(ids[:, 1:]).at[-1].set(-1.0).clip(-1.0) + 0.99)
    found, expected = td.find_nan(spoiled, model, ids), td.find_nan(spoiled, whole, IDS)
    assert (found.op, found.inputs[0].min) == ("lax::log", expected.inputs[0].min)
    by_shard = jax.shard_map(
        lambda x: jnp.sqrt(x - 1.0), mesh=ids.sharding.mesh, in_specs=P("data"), out_specs=P("data")
    )
    assert td.find_nan(by_shard, ids).op == "lax::sqrt"
    assert td.profile(step, model, optimizer, ids).flops == td.profile(step, *new_state(), IDS).flops
    assert td.profile(step, model, optimizer, ids, time="compiled").seconds > 0
    assert td.memory(step, model, optimizer, ids).peak_bytes > 0
    compared = td.compare(next_token_loss, model, ids, candidate=td.autocast(jnp.bfloat16))
    assert "lax::dot_general" in repr(compared)
    captured, expected = (td.capture(next_token_loss, *args) for args in ((model, ids), (whole, IDS)))
    assert [*captured.outputs] == [*expected.outputs]
    assert "[8,16,32]" in repr(captured) + captured._repr_html_()
    assert td.compare(next_token_loss, model, ids).first is None
    linear, rows = nnx.Linear(17, 3, rngs=nnx.Rngs(0)), {"in_specs": (P(), P("data")), "out_specs": P("data")}
    mapped = jax.shard_map(lambda linear, x: linear(x), mesh=ids.sharding.mesh, **rows)
    assert_same(td.capture(mapped, linear, ids).outputs[""], linear(IDS).reshape(4, 2, 3))
    with td.Logging("sin", values=True, file=(log := io.StringIO())):
        jnp.sin(ids)
    assert f"{np.sin(IDS).max():.4g}" in log.getvalue()
    assert td.benchmark(next_token_loss, model, ids, rounds=1)["td.jit"].median > 0


def train_as_one_of_two(port, index):
    join_on_loopback(port, index)
    train(["data-parallel", "fully sharded"])
    model, _, ids = laid_out("data-parallel")
    branching = td.jit(lambda model, ids: loss if (loss := next_token_loss(model, ids)) > 1 else -loss)
    assert float(branching(model, ids)) == pytest.approx(float(next_token_loss(new_state()[0], IDS)))
    spread = jnp.tile(ids.astype(float), 1000)
    assert not spread.is_fully_addressable and difference(spread, spread, 1e-4) is None
    assert difference(spread.at[-1, -1].set(jnp.nan), spread, 1e-4)
    use_the_tools()
    jax.distributed.shutdown()


@pytest.mark.outside
def test_training_in_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    in_processes(train_as_one_of_two, [(port, 0), (port, 1)])


def loss(w, x):
    hidden = jax.nn.gelu(jax.nn.standardize(x) @ w)
    heads = hidden.reshape(len(x), -1, 2, 8)
    return jax.nn.log_softmax(jax.nn.dot_product_attention(heads, heads, heads, is_causal=True)).sum()


WAYS = {
    "a mode": lambda loss: jax.jit(Recording()(jax.grad(loss, (0, 1)))),
    "formulas": lambda loss: td.jit(td.grad(loss, (0, 1))),
    "safe formulas": lambda loss: td.jit(td.grad(loss, (0, 1), table=td.gradients.SAFE)),
    "rewrites": lambda loss: td.jit(jax.grad(loss, (0, 1))),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ["automatic", "explicit", "shard_map"])
def test_shardings_are_kept_and_no_collective_is_added(kind, way):
    mesh = Mesh(
        jax.devices("cpu"), "data", axis_types=(AxisType.Explicit if kind == "explicit" else AxisType.Auto,)
    )
    args = jax.device_put(
        (normal(16, 16), normal(4, 6, 16)), tuple(NamedSharding(mesh, s) for s in (P(), P("data")))
    )
    by_shard = jax.shard_map(
        lambda w, x: jax.lax.psum(loss(w, x), "data"), mesh=mesh, in_specs=(P(), P("data")), out_specs=P()
    )
    fn = by_shard if kind == "shard_map" else loss
    with jax.set_mesh(mesh) if kind == "explicit" else contextlib.nullcontext():
        ours, plain = (f.lower(*args).compile() for f in (WAYS[way](fn), jax.jit(jax.grad(fn, (0, 1)))))
        got, expected = ours(*args), plain(*args)
    assert_same(got, expected, 1e-4)
    assert all(a.sharding.is_equivalent_to(b.sharding, a.ndim) for a, b in zip(got, expected))
    work, plain_work = work_in(ours.as_text()), work_in(plain.as_text())
    if way == "safe formulas" and kind != "shard_map":
        # The one exception: the devices agree on whether a product's operands are finite, and branch on it.
        assert work.collectives.keys() == {"all-reduce"} and "conditional(" in ours.as_text()
    else:
        assert (work.collectives, work.sent) == (Counter({"all-reduce": 1}), plain_work.sent)
