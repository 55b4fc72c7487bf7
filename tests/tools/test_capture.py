import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from helpers import Pair, assert_same, normal
from jax import lax

import tracedispatch as td

X = np.array([[1.0, 2.0]], np.float32)
loss = lambda model, x: model(x).sum()
WAYS = {
    "eager": loss,
    "nnx.jit": nnx.jit(loss),
    "td.jit": td.jit(loss),
    "remat": nnx.remat(loss),
    "own backward": nnx.jit(nnx.grad(nnx.remat(loss))),
    "td.grad": td.jit(td.grad(loss)),
    "merged": lambda model, x: jax.jit(lambda state: loss(nnx.merge(nnx.graphdef(Pair()), state), x))(
        nnx.state(model)
    ),
    "reads values": lambda model, x: loss(model, x) if x.sum() > 0 else 0.0,
}


@pytest.mark.parametrize("f", WAYS.values(), ids=WAYS)
def test_outputs_and_gradients(f):
    model = Pair()
    f(model, X)
    found = td.capture(f, model, X, grads=True)
    assert found.outputs["up"].tolist() == [[3, 3, 3]] and found.grads["up"].tolist() == [[6, 6, 6]]
    assert found.outputs["down"].tolist() == [[27]] and found.grads["down"].tolist() == [[1]]
    assert type(model.up) is nnx.Linear and type(model) is Pair
    assert_same(jax.tree.leaves(found.result), jax.tree.leaves(f(model, X)))


def test_a_loop_gives_stacks_and_like_layers_stay_apart():
    model = nnx.Sequential(*(nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for seed in (0, 1)))
    call = nnx.jit(lambda layer, x: layer(x))

    def f(x):
        x = lax.scan(lambda c, _: (model.layers[0](c), None), x, length=3)[0]
        return call(model.layers[1], call(model.layers[0], x)).sum()

    found = td.capture(f, X, modules="layers/*", grads=True)
    values, slopes = [X], [jnp.ones((1, 2)) @ model.layers[1].kernel[...].T]
    for _ in range(4):
        values.append(model.layers[0](values[-1]))
        slopes.append(slopes[-1] @ model.layers[0].kernel[...].T)
    assert_same(found.outputs, {"layers/0": jnp.stack(values[1:]), "layers/1": model.layers[1](values[-1])})
    assert_same(found.grads["layers/0"], jnp.stack(slopes[3::-1]))


def test_trees_vmap_and_outputs_that_no_gradient_reaches():
    cell, x = nnx.LSTMCell(2, 3, rngs=nnx.Rngs(0)), normal(4, 2)
    run = jax.vmap(lambda x: cell((jnp.ones(3), jnp.ones(3)), x))
    found = td.capture(lambda x: run(x)[0][0].sum(), x, modules="", grads=True)
    assert_same(found.outputs[""], run(x))
    assert_same(found.grads[""], ((jnp.ones((4, 3)), jnp.zeros((4, 3))), jnp.zeros((4, 3))))


class Linen(linen.Module):
    @linen.compact
    def __call__(self, x):
        dense = lambda n, name: linen.remat(linen.Dense)(
            n, False, kernel_init=linen.initializers.ones, name=name
        )
        return dense(1, "down")(dense(3, "up")(x) ** 2).sum()


def plain(x):
    with jax.named_scope("up"):
        y = x @ jnp.ones((2, 3))
    return (y**2).sum()


@pytest.mark.parametrize("way", [lambda f: f, jax.jit])
def test_linen_and_plain_functions(way):
    variables = Linen().init(jax.random.key(0), X)
    for f, path in ((way(lambda x: Linen().apply(variables, x)), "Linen/up"), (way(plain), "up")):
        assert f(X) == 27
        found = td.capture(f, X, grads=True)
        assert found.outputs[path].tolist() == [[3, 3, 3]] and found.grads[path].tolist() == [[6, 6, 6]]
        assert td.patch(f, {path: 2.0})(X) == 12 and f(X) == 27
        assert td.profile(f, X).by_module[path].by_op["lax::dot_general"].flops == 12


def test_a_named_scope_in_a_loop():
    iteration = lambda c, _: (jax.named_scope("double")(lambda c: 2 * c)(c) + 1, None)
    found = td.capture(lambda x: lax.scan(iteration, x, length=3)[0], jnp.float32(1), grads=True)
    assert found.outputs["double"].tolist() == [2, 6, 14] and found.grads["double"].tolist() == [4, 2, 1]


@pytest.mark.parametrize("way", [lambda f: f, nnx.jit, td.jit])
def test_patching_reaches_the_gradient(way):
    model, ablate = Pair(), {"up": lambda y: y.at[:, 0].set(0)}
    for f in (td.patch(nnx.value_and_grad(loss), ablate), nnx.value_and_grad(td.patch(loss, ablate))):
        value, grads = way(f)(model, X)
        assert value == 18 and grads["up"]["kernel"][...].tolist() == [[0, 6, 6], [0, 12, 12]]
    assert td.capture(loss, model, X, replace=ablate).outputs["down"] == 18
    assert loss(model, X) == 27


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"No module matches 'upp'. The nearest paths are up, down"):
        td.capture(loss, Pair(), X, modules=["down", "upp"])
    with pytest.raises(ValueError, match=r"No module matches 'u/\*'"):
        td.patch(loss, {"u/*": 0})(Pair(), X)
    with pytest.raises(ValueError, match=r"'up' returns f32\[1,3\], which f32\[2\] cannot replace"):
        td.patch(loss, {"up": jnp.ones(2)})(Pair(), X)
    with pytest.raises(TypeError, match="scalar loss"):
        td.capture(Pair(), X, grads=True)


class Attending(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs)

    def __call__(self, x):
        return x + self.attention(x)


def stack_of_layers(seed):
    return nnx.vmap(lambda key: Attending(nnx.Rngs(key)))(jax.random.split(jax.random.key(seed), 3))


def through(layers, x):
    return nnx.scan(lambda layer, x: layer(x), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(layers, x)


@pytest.mark.parametrize("f", WAYS.values(), ids=WAYS)
def test_a_modules_input(f):
    found = td.capture(f, Pair(), X, modules=["down:input", "up"], grads=True)
    assert found.outputs.keys() == {"down:input", "up"} and found.outputs["down:input"].tolist() == [
        [9, 9, 9]
    ]
    assert found.grads["down:input"].tolist() == [[1, 1, 1]]
    assert td.capture(f, Pair(), X, modules="down", replace={"down:input": 2.0}).outputs["down"] == 6


def test_attentions_probabilities():
    model, x = Attending(nnx.Rngs(0)), normal(1, 5, 4)
    (found,) = td.capture(model, x, modules="attention:softmax").outputs.values()
    q, k = model.attention.query(x), model.attention.key(x)
    assert_same(found.reshape(1, 2, 5, 5), jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 2**0.5))
    own_value = x + model.attention.out(model.attention.value(x))
    assert_same(td.patch(model, {"attention:softmax": jnp.eye(5).reshape(found.shape[2:])})(x), own_value)
    with pytest.raises(ValueError, match="no operator is called 'softmux'"):
        td.capture(model, x, modules="attention:softmux")
    with pytest.raises(NotImplementedError, match="Patch the loss"):
        td.patch(nnx.grad(loss), {":softmax": 0.0})(model, x)


@pytest.mark.parametrize("site", ["attention", "attention:input", "attention:softmax"])
def test_what_is_captured_in_a_scan_can_be_patched_in(site):
    layers, x, other = stack_of_layers(0), normal(1, 5, 4), normal(1, 5, 4, seed=1)
    found = td.capture(through, layers, other, modules=site).outputs
    assert len(found[site]) == 3
    expected = x
    for at in range(3):
        layer = jax.tree.map(lambda leaf, at=at: leaf[at], layers)
        expected = td.patch(layer, {site: found[site][at]})(expected)
    for way in (lambda f: f, td.jit):
        assert_same(way(td.patch(through, found))(layers, x), expected)
    with pytest.raises(ValueError, match=r"a stack of 2 replacements, .* its number of calls is 3"):
        td.patch(through, {site: found[site][:2]})(layers, x)


@pytest.mark.parametrize("reads", [False, True])
def test_all_that_is_captured_can_be_patched_in(reads):
    def twice(model, x):
        return model(x) * model(x + 1).sum() * model(jnp.vstack([x, x])).sum() if not reads or x.sum() else x

    found = td.capture(twice, Pair(), X, modules="up").outputs
    assert_same(td.patch(twice, found)(Pair(), 2 * X), twice(Pair(), X))
    assert_same(td.patch(loss, td.capture(loss, Pair(), X).outputs)(Pair(), 2 * X), loss(Pair(), X))


@pytest.mark.parametrize("way", [lambda f: f, jax.jit])
def test_within_shard_map_each_device_gives_its_own(way):
    model, x, mesh = Pair(), normal(8, 2), jax.sharding.Mesh(jax.devices("cpu"), ("rows",))
    spread = jax.shard_map(lambda x: model(x), mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows"))
    found = td.capture(way(lambda x: spread(x).sum()), x, modules="up", grads=True)
    whole = td.capture(loss, model, x, modules="up", grads=True)
    for ours, expected in ((found.outputs, whole.outputs), (found.grads, whole.grads)):
        assert_same(ours["up"], expected["up"].reshape(4, 2, 3))
