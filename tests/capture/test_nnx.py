import dataclasses
import functools
import gc
import importlib
import types
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.errors import TraceContextError
from helpers import Net, assert_same, assert_same_state, counted, normal

import tracedispatch as td

X = normal(8, 3)


def training_state():
    model = Net()
    metrics = nnx.MultiMetric(loss=nnx.metrics.Average("loss"))
    return model, nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param), metrics, nnx.Rngs(noise=1)


def train(model, optimizer, metrics, rngs, x, differentiate=nnx.value_and_grad):
    x = x + jax.random.normal(rngs.noise(), x.shape)
    loss, grads = differentiate(lambda model: (model(x) ** 2).mean())(model)
    optimizer.update(model, grads)
    metrics.update(loss=loss)
    return loss


@pytest.mark.parametrize("differentiate", [nnx.value_and_grad, td.value_and_grad])
@pytest.mark.parametrize("how", ["passed", "donated", "captured"])
def test_a_training_step_updates_all_state_as_nnx_jit_does(how, differentiate):
    state, expected = training_state(), training_state()
    first_weights = state[0].out.kernel[...]
    body = counted(functools.partial(train, differentiate=differentiate))
    if how == "captured":
        step = td.jit(lambda x: body(*state, x))
    else:
        step = functools.partial(td.jit(body, donate_argnums=(0, 1) if how == "donated" else ()), *state)
    reference = nnx.jit(train)
    for _ in range(3):
        assert_same(step(X), reference(*expected, X))
    assert_same_state(state, expected, 1e-4)
    assert body.runs == 1
    assert first_weights.is_deleted() == (how == "donated")


def test_a_warm_training_step_does_not_walk_the_model_again():
    state, step = training_state(), td.jit(train)
    snapshots = []
    for _ in range(3):
        step(*state, X)
        snapshots += [snapshot for snapshot, _ in step._executor._caller._snapshots._known.values()]
    assert len(snapshots) == 3 and snapshots[0] is snapshots[2]


@pytest.mark.parametrize("donated", [(), (0, 1)])
def test_a_warm_training_step_takes_the_fast_path_and_keeps_no_model_alive(donated):
    state, expected, step = training_state(), training_state(), td.jit(train, donate_argnums=donated)
    for _ in range(2):
        step(*state, X), train(*expected, X)
    with mock.patch.object(step._executor, "run", side_effect=AssertionError):
        assert_same(step(*state, X), train(*expected, X), 1e-4)
    assert_same_state(state, expected, 1e-4)
    model, weights = weakref.ref(state[0]), weakref.ref(state[0].out.kernel[...])
    del state
    gc.collect()
    assert model() is None and weights() is None


def test_the_fast_path_notices_other_kinds_of_keys_and_objects():
    def draw(holder, key):
        return jax.random.bits(key).astype(float) + (holder[...] if hasattr(holder, "shape") else 7)

    fast, usual = td.jit(draw), (nnx.Param(jnp.ones(3)), jax.random.key(0))
    others = [(usual[0], jax.random.key(0, impl="rbg")), (usual[0], jax.random.PRNGKey(1))]
    others += [(each, usual[1]) for each in (jnp.zeros(3), None, nnx.Module(), nnx.Param(jnp.arange(3)))]
    for other in others:
        for args in (usual, usual, other):
            assert_same(fast(*args), draw(*args))


def test_state_that_is_donated_but_not_changed_is_still_usable():
    model = Net()
    model.eval()
    expected = model(X)
    td.jit(lambda model, x: model(x), donate_argnums=0)(model, X)
    assert_same(model(X), expected)


@dataclasses.dataclass
class Settings:
    gain: float = 1.0


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


class Editable(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.layers = nnx.List([nnx.Linear(3, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)])
        self.table = jnp.ones(3)
        self.host_table = np.ones(3, np.float32)
        self.first, self.second = nnx.Param(jnp.ones(3), gain=1), nnx.Param(jnp.full(3, 2.0))
        self.flag, self.zero, self.act = 1, 0.0, jnp.sin
        self.gains, self.named, self.tags = [1.0], {"a": 1.0}, {"a"}
        self.settings, self.slotted, self.space = Settings(), Slotted(), types.SimpleNamespace(gain=1.0)

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        x = self.act(x) * self.table * self.host_table + getattr(self, "extra", 0.0)
        x = x * self.first.gain + sum(jax.tree.leaves(self.first.get_value())) + self.second[...]
        x = x * sum(self.gains) * self.named.get("a", 5) * len(self.tags) * np.copysign(1, self.zero)
        return x * self.settings.gain * self.slotted.gain * self.space.gain + (self.flag is True)


class Negated(nnx.Linear):
    def __call__(self, x):
        return -super().__call__(x)


EDITS = {
    "new weights": lambda m: m.layers[0].kernel.set_value(jnp.eye(3)),
    "nnx.update": lambda m: nnx.update(m, jax.tree.map(lambda x: x * 2, nnx.state(m, nnx.Param))),
    "new shape": lambda m: m.second.set_value(jnp.full((8, 3), 4.0)),
    "value becomes a tuple": lambda m: m.first.set_value((jnp.ones(3), jnp.ones(3))),
    "eval": lambda m: m.eval(),
    "replaced layer": lambda m: m.layers.__setitem__(0, nnx.Linear(3, 3, rngs=nnx.Rngs(5))),
    "appended layer": lambda m: m.layers.append(nnx.Linear(3, 3, rngs=nnx.Rngs(5))),
    "removed layer": lambda m: m.layers.pop(),
    "new class": lambda m: object.__setattr__(m.layers[0], "__class__", Negated),
    "new attribute": lambda m: setattr(m, "extra", 3.0),
    "new variable": lambda m: setattr(m, "first", nnx.Param(jnp.zeros(3), gain=1)),
    "tied variables": lambda m: setattr(m, "second", m.first),
    "metadata": lambda m: m.first.set_metadata(gain=3),
    "new dict of metadata": lambda m: nnx.update(m.first, m.first.replace(gain=3)),
    "new dict of attributes": lambda m: object.__setattr__(
        m.layers[1], "__dict__", vars(m.layers[1]) | {"rate": 0.1}
    ),
    "array attribute": lambda m: setattr(m, "table", jnp.arange(3.0)),
    "numpy attribute in place": lambda m: m.host_table.fill(2),
    "1 becomes True": lambda m: setattr(m, "flag", True),
    "0.0 becomes -0.0": lambda m: setattr(m, "zero", -0.0),
    "function": lambda m: setattr(m, "act", jnp.cos),
    "list item": lambda m: m.gains.__setitem__(0, 2.0),
    "list grows": lambda m: m.gains.append(1.0),
    "dict key": lambda m: m.named.update(b=m.named.pop("a")),
    "set": lambda m: m.tags.add("b"),
    "dataclass field": lambda m: setattr(m.settings, "gain", 2.0),
    "slot": lambda m: setattr(m.slotted, "gain", 2.0),
    "namespace": lambda m: setattr(m.space, "gain", 2.0),
}


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_a_change_between_calls_is_never_missed(edit, captured):
    model, expected, unedited = Editable(), Editable(), Editable()
    fast = td.jit(lambda x: model(x)) if captured else functools.partial(td.jit(lambda m, x: m(x)), model)
    for _ in range(2):
        assert_same(fast(X), expected(X))
        unedited(X)
    EDITS[edit](model), EDITS[edit](expected)
    after = expected(X)
    assert not np.allclose(after, unedited(X))
    assert_same(fast(X), after)


def test_new_weights_an_equal_model_and_a_return_to_training_reuse_their_plans():
    model, fn = Net(), counted(lambda model, x: model(x))
    fast = td.jit(fn)
    for switch in (model.train, model.eval) * 2:
        switch()
        fast(model, X)
        model.out.kernel[...] *= 2
        fast(nnx.clone(model), X)
    assert fn.runs == 2


def linear(seed=0):
    return nnx.Linear(3, 2, rngs=nnx.Rngs(seed))


GLOBAL = None


def uses_global(x):
    return GLOBAL(x)


class Trainer:
    def __init__(self, model):
        self.parts, self.steps = {"model": model}, 0

    def predict(self, x):
        return self.parts["model"](x)


CAPTURES = {
    "is": lambda m: m,
    "bound": lambda m: m.__call__,
    "closure": lambda m: lambda x: m(x),
    "default": lambda m: lambda x, m=m: m(x),
    "partial": lambda m: functools.partial(lambda m, x: m(x), m),
    "list": lambda m: (lambda models: lambda x: models[0](x))([m]),
    "plain object": lambda m: Trainer(m).predict,
    "helper": lambda m: (lambda helper: lambda x: helper(x))(lambda x: m(x)),
    "variables": lambda m: (lambda w, b: lambda x: x @ w[...] + b[...])(m.kernel, m.bias),
    "split state": lambda m: (lambda parts: lambda x: nnx.merge(*parts)(x))(nnx.split(m)),
    "vmap": lambda m: jax.vmap(m),
    "checkpoint": lambda m: lambda x: jax.checkpoint(m)(x),
    "scan": lambda m: lambda x: jax.lax.map(m, x),
    "jax.jit": lambda m: (lambda inner: lambda x: inner(x))(jax.jit(lambda x: m(x))),
    "td.jit": lambda m: (lambda inner: lambda x: inner(x))(td.jit(m)),
}


@pytest.mark.parametrize("how", CAPTURES)
def test_a_captured_model_is_a_live_input(how):
    model = linear()
    fn = CAPTURES[how](model)
    fn(X)  # so that JAX's caches hold the old weights
    fast = td.jit(fn)
    for x in (X, X, X[:4]):
        model.kernel[...] += 1
        assert_same(fast(x), model(x))
    fn(X)  # and hold nothing of the recording


def test_a_global_that_is_bound_late_and_bound_again(monkeypatch):
    fast = td.jit(lambda x: x if GLOBAL is None else uses_global(x))
    assert_same(fast(X), X)
    for seed in range(2):
        monkeypatch.setitem(globals(), "GLOBAL", linear(seed))
        assert_same(fast(X), linear(seed)(X))


def test_the_globals_of_an_installed_package_are_searched(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "installed_app.py").write_text(
        "model = None\ndef predict(scale, x):\n    return scale * model(x)\n"
    )
    monkeypatch.syspath_prepend(folder)
    app = importlib.import_module("installed_app")
    app.model, fast = linear(), td.jit(functools.partial(app.predict, 2))
    for _ in range(2):
        app.model.bias[...] += 1
        assert_same(fast(X), 2 * app.model(X))


def test_a_plain_object_argument_has_live_models_and_state_that_is_not_read_may_change():
    trainer, fn = Trainer(linear()), counted(lambda trainer, x: trainer.predict(x))
    fast = td.jit(fn)
    fast(trainer, X)
    trainer.steps += 1
    trainer.parts["model"].bias[...] += 1
    assert_same(fast(trainer, X), trainer.predict(X))
    assert fn.runs == 1
    trainer.parts = {"model": linear(1)}
    assert_same(fast(trainer, X), linear(1)(X))


def test_a_captured_list_that_shrinks_or_grows():
    layers = [nnx.Linear(3, 3, rngs=nnx.Rngs(seed)) for seed in range(2)]
    fn = lambda x: functools.reduce(lambda x, layer: layer(x), layers, x)
    fast = td.jit(fn)
    for edit in (lambda: None, layers.pop, layers.pop, lambda: layers.append(linear())):
        edit()
        assert_same(fast(X), fn(X))


def test_shared_variables_stay_one_variable():
    a, b = linear(), linear(1)
    b.bias = a.bias

    @td.jit
    def bump(first, second):
        first.bias[...] += 1
        second.bias[...] += 1
        a.bias[...] *= 10

    bump(a, b)
    assert a.bias is b.bias
    np.testing.assert_array_equal(a.bias[...], [20, 20])
    other = linear(2)
    bump(other, b)  # the same shapes, shared in another way
    assert (other.bias[0], a.bias[0]) == (1, 210)


def test_a_model_with_a_cycle_and_a_closure_over_itself():
    model = linear()
    model.owner = nnx.data(model)
    model.twice = lambda x: 2 * model(x)
    fast = td.jit(lambda m, x: m.owner.twice(x))
    fast(model, X)
    model.bias[...] += 1
    assert_same(fast(model, X), 2 * model(X))


def test_changes_to_the_structure_are_made_on_every_call():
    def f(model, x):
        model.sow(nnx.Intermediate, "seen", x.sum())
        model.calls = getattr(model, "calls", 0) + 1
        model.head = nnx.Linear(2, 1, rngs=nnx.Rngs(3))
        model.head.tied = model.bias
        model.bias.set_metadata(note="tied")
        if hasattr(model, "precision"):
            del model.precision

    model, expected, fast = linear(), linear(), td.jit(f)
    for x in (X, X + 1):
        fast(model, x), f(expected, x)
    assert_same_state(model, expected)
    assert model.calls == 2 and model.head.tied is model.bias and model.bias.note == "tied"
    assert not hasattr(model, "precision")
    model.head.kernel[...] += 1  # what was made inside belongs to the caller's level


def test_returned_objects():
    fast, model = td.jit(lambda model, seed: (model, model.out, Net(seed))), Net()
    same, part, new = fast(model, jax.random.key(1))
    assert same is model and part is model.out
    assert_same(new(X), Net(1)(X))
    assert fast(model, jax.random.key(1))[2] is not new


def test_a_returned_plain_object_holds_real_arrays():
    settings = Settings()
    made, same = td.jit(lambda x: (Settings(x * 2), settings))(X)
    assert_same(made.gain, X * 2)
    assert same is settings


def test_an_exception_leaves_the_state_untouched():
    def f(model, x):
        model(x)
        model.note = "half done"
        raise KeyboardInterrupt

    model = Net()
    with pytest.raises(KeyboardInterrupt):
        td.jit(f)(model, X)
    assert not hasattr(model, "note")
    assert_same(model(X), Net()(X))


def test_inside_nnx_transformations():
    model, expected = Net(), Net()
    fast = td.jit(lambda model: (model(X) ** 2).sum())
    assert_same(nnx.jit(nnx.grad(fast))(model), nnx.grad(lambda model: (model(X) ** 2).sum())(expected))
    assert_same_state(model, expected)


def test_updating_a_model_from_outside_a_jax_transformation_raises_and_leaks_nothing():
    model = Net()
    with pytest.raises(TraceContextError):
        jax.jit(td.jit(model))(X)
    assert_same_state(model, Net())


def test_nnx_transformations_inside():
    def stack(seed):
        return nnx.vmap(lambda key: nnx.Linear(3, 3, rngs=nnx.Rngs(key)))(
            jax.random.split(jax.random.key(seed), 2)
        )

    def f(layers, net, x):
        body = nnx.remat(lambda x, layer: jax.nn.gelu(layer(x)))
        x = nnx.scan(body, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, layers)
        return nnx.cond(x.sum() > -99, lambda net, x: net(x), lambda net, x: -net(x), net, x)

    net, expected = Net(), Net()
    assert_same(td.jit(f)(stack(0), net, X), f(stack(0), expected, X))
    assert_same_state(net, expected)


def test_attention_with_a_decoding_cache():
    def make():
        layer = nnx.MultiHeadAttention(2, 4, decode=True, rngs=nnx.Rngs(0))
        layer.init_cache((1, 3, 4))
        return layer

    layer, expected = make(), make()
    fast = td.jit(layer)
    for seed in range(3):
        assert_same(fast(normal(1, 1, 4, seed=seed)), expected(normal(1, 1, 4, seed=seed)))
    assert_same_state(layer, expected)


def test_variables_that_are_new_on_each_call():
    def f(model, first, second):
        first[...] += 1
        return model.bias[...] + second[...] * second.get_metadata().get("factor", 1)

    def arguments(model):
        fresh = lambda n, **metadata: nnx.Param(jnp.full_like(model.bias[...], n), **metadata)
        twice = fresh(5)
        pairs = [(fresh(1), fresh(2)), (fresh(3), fresh(4)), (twice, twice), (fresh(1), fresh(2))]
        return [*pairs, (model.bias, fresh(1)), (fresh(1), fresh(2, factor=3)), (fresh(6), fresh(7))]

    fast, ours, theirs = td.jit(f), linear(), linear()
    for given, expected in zip(arguments(ours), arguments(theirs)):
        assert_same(fast(ours, *given), f(theirs, *expected))
        assert_same(given[0][...], expected[0][...])


def test_metadata_that_a_variable_gains_or_loses_is_seen():
    layer = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
    fast = td.jit(lambda layer: layer.kernel[...] * layer.kernel.get_metadata().get("gain", 1))
    edits = [lambda v: None, lambda v: v.set_metadata(gain=2), lambda v: v.del_metadata("gain")]
    for edit, gain in zip(edits, (1, 2, 1)):
        edit(layer.kernel)
        assert_same([fast(layer) for _ in range(3)], [gain * layer.kernel[...]] * 3)
