"""A converted module is an ordinary NNX model."""

import collections
import copy
import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

pytest.importorskip("torch", reason="needs PyTorch; run `make test-torch`")

import torch
from flax import nnx
from pytorch.oracle import Lambda, arrays, assert_agrees, assert_close, by_name, function
from torch import nn

import tracedispatch as td


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 2))


def normalising():
    return nn.Sequential(nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3), nn.ReLU(inplace=True))


def tied():
    forward = lambda self, ids: self.head(self.tokens(ids).tanh())
    module = Lambda(forward, tokens=nn.Embedding(9, 4), head=nn.Linear(4, 9, bias=False))
    module.head.weight = module.tokens.weight
    return module


@pytest.mark.parametrize("wrap", [lambda fn: fn, nnx.jit, td.jit], ids=["eager", "nnx.jit", "td.jit"])
def test_results_and_gradients(wrap):
    assert_agrees(mlp(), torch.randn(3, 4), wrap=wrap)


def test_under_jaxs_own_transformations():
    module, x = mlp(), torch.randn(5, 3, 4)
    model = td.from_torch(module)
    assert_close(jax.jit(model)(arrays(x)), module(x))
    assert_close(jax.jit(lambda model, x: model(x))(model, arrays(x)), module(x))
    assert_close(jax.vmap(model)(arrays(x)), module(x))
    assert_close(jax.jacfwd(model)(arrays(x[0])), torch.func.jacrev(module)(x[0]))
    module(x).sum().backward()
    slopes = td.grad(lambda model: model(arrays(x)).sum())(model)
    assert_close(by_name(slopes)["0.weight"], module[0].weight.grad)


def test_sharded_weights_and_inputs():
    module, x = mlp(), torch.randn(4, 4)
    model, mesh = (
        td.from_torch(module),
        jax.make_mesh((2, 2), ("data", "tensor"), (jax.sharding.AxisType.Auto,) * 2),
    )
    split = lambda array, *spec: jax.device_put(array, jax.NamedSharding(mesh, jax.P(*spec)))
    model[0].weight[...] = split(model[0].weight[...], "tensor")
    result = td.jit(model)(split(arrays(x), "data"))
    assert len(result.sharding.device_set) == 4
    assert_close(result, module(x))


def test_the_state_has_pytorchs_paths_and_layouts():
    module = normalising()
    model = td.from_torch(module)
    assert isinstance(model, nnx.Module) and model[0].bias is None and model[0].out_channels == 3
    assert by_name(nnx.state(model, nnx.Param)).keys() == dict(module.named_parameters()).keys()
    assert by_name(nnx.state(model, nnx.BatchStat)).keys() == dict(module.named_buffers()).keys()
    assert_close(nnx.state(model)["0"]["weight"][...], module[0].weight)
    assert [layer.torch_layer for layer in model] == ["Conv", None, None]


def test_tied_weights_stay_tied_through_training_and_back():
    model = assert_agrees(tied(), torch.tensor([1, 5, 5]))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    loss = lambda model: model(jnp.array([1, 2])).sum()
    td.jit(lambda model, optimizer: optimizer.update(model, td.grad(loss)(model)))(model, optimizer)
    back = model.to_torch()
    assert model.head.weight is model.tokens.weight and back.head.weight is back.tokens.weight
    assert_close(model(jnp.array([3])), back(torch.tensor([3])))


def test_training_follows_pytorchs_and_leaves_the_original_alone():
    module, batches = normalising(), torch.randn(3, 4, 2, 5, 5)
    before, twin, model = copy.deepcopy(module.state_dict()), copy.deepcopy(module), td.from_torch(module)
    optimizer, theirs = (
        nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param),
        torch.optim.SGD(twin.parameters(), 0.1),
    )

    @td.jit(donate_argnums=(0, 1))
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: (model(x) ** 2).mean())(model))

    for x in batches:
        step(model, optimizer, arrays(x))
        theirs.zero_grad()
        (twin(x) ** 2).mean().backward()
        theirs.step()
    assert_close(model.eval()(arrays(x)), twin.eval()(x))
    back = model.to_torch()
    assert type(back) is nn.Sequential and not back.training and back[1].num_batches_tracked == 3
    torch.testing.assert_close(back.state_dict(), twin.state_dict())
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert module.training and all(each.grad is None for each in module.parameters())


def test_later_changes_to_the_module_do_not_reach_the_model():
    module, x = nn.Sequential(nn.Linear(2, 2), nn.LeakyReLU(0.5)), torch.randn(9, 2)
    model, wanted = td.from_torch(module), module(x)
    module[0].weight.data.zero_()
    module[1].negative_slope = 0.1
    assert_close(model(arrays(x)), wanted)


def test_dropout_draws_from_the_stream():
    module, x = nn.Sequential(nn.Dropout(0.25)), jnp.ones(4000)
    model = td.from_torch(module, rngs=nnx.Rngs(1))
    first, second = model(x), td.jit(model)(x)
    assert set(np.unique(first)) == {0, np.float32(1 / 0.75)} and abs((first == 0).mean() - 0.25) < 0.03
    assert (first != second).any() and model.rngs.dropout.count[...] == 2
    np.testing.assert_array_equal(td.from_torch(module, rngs=nnx.Rngs(1))(x), first)
    np.testing.assert_array_equal(nnx.view(model, deterministic=True)(x), x)
    with pytest.raises(ValueError, match=r"rngs=model\.rngs"):
        model[0](x)
    assert (model[0](x, rngs=model.rngs) == 0).any()


def test_inside_an_nnx_module_it_follows_train_and_eval():
    outer, x = nnx.Sequential(td.from_torch(nn.Dropout(0.5))), jnp.ones(99)
    run = td.jit(outer)
    outer.eval()
    assert run(x).min() == 1
    outer.train()
    assert run(x).min() == 0


def test_a_submodule_keeps_its_own_mode():
    module, x = normalising(), torch.randn(4, 2, 5, 5)
    model = td.from_torch(module)
    model[1].eval(), module[1].eval()
    assert_close(model(arrays(x)), module(x))
    assert_close(model[0](arrays(x)), module[0](x))
    assert model[1].num_batches_tracked[...] == 0


def test_a_modules_own_train_method_is_followed():
    class Backbone(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[1].eval()
            return self

    model = td.from_torch(Backbone(*normalising()).eval()).train()
    assert [layer.training for layer in model] == [True, False, True]


def test_buffers_that_are_assigned_or_changed_in_place():
    def forward(self, x):
        self.total = self.total + x.sum()
        self.last[0] = x[-1]
        return self.total * x

    model = td.from_torch(Lambda(forward, total=torch.zeros(()), last=torch.zeros(2)))
    run = td.jit(model)
    assert [run(jnp.array([1.0, 2.0])).tolist() for _ in range(2)] == [[3, 6], [6, 12]]
    assert model.last[...].tolist() == [2, 0]


def test_a_frozen_parameter_has_no_gradient():
    module = mlp()
    module[0].requires_grad_(False)
    model = assert_agrees(module, torch.randn(3, 4))
    assert set(by_name(nnx.state(model, "frozen"))) == {"0.weight", "0.bias"}
    assert [each.requires_grad for each in model.to_torch().parameters()] == [False] * 2 + [True] * 4


def test_pytorch_runs_once_for_each_signature():
    shapes = []
    model = td.from_torch(function(lambda x, by=1: shapes.append((*x.shape, by)) or x * by))
    for size, by in [(2, 1), (2, 1), (3, 1), (2, 5), (2, 1)]:
        assert td.jit(nnx.clone(model), static_argnames="by")(jnp.ones(size), by=by).sum() == size * by
    assert shapes == [(2, 1), (3, 1), (2, 5)]


def test_an_int_stays_one_under_td_jit():
    class Last(nn.Module):
        def forward(self, x, keep: int | torch.Tensor = 0, shift=None):
            return (x[-keep:] if isinstance(keep, int) else x[keep]) + shift

    run = td.jit(td.from_torch(Last()))
    assert [run(jnp.arange(4), keep, shift=10).tolist() for keep in (1, 2, 1)] == [[13], [12, 13], [13]]
    assert run(jnp.arange(4), jnp.int32(1), 20) == 21


def test_a_module_in_float64():
    model = assert_agrees(mlp().double(), torch.randn(3, 4, dtype=torch.float64))
    assert model.to_torch()[0].weight.dtype == torch.float64


def test_the_same_containers_come_back():
    pair = collections.namedtuple("Pair", "first second")

    @dataclasses.dataclass
    class Result:
        parts: dict
        label: str

    forward = lambda given: Result({"z": pair(torch.cat([*given.values()]), None), "a": [given["a"], 3]}, "x")
    model = td.from_torch(function(forward))
    given = {"b": jnp.zeros(1), "a": jnp.ones(1)}
    result = model(given)
    assert type(result) is Result and [*result.parts] == ["z", "a"] and result.parts["a"][1] == 3
    assert result.parts["z"].first.tolist() == [0, 1]  # in the dict's own order
    compiled = jax.jit(lambda x: model({"a": x}))(jnp.ones(1))
    assert compiled.label == "x" and type(compiled.parts["z"]) is pair


def test_bfloat16_weights_and_a_model_that_is_cast():
    module, x = mlp(), torch.randn(3, 4).bfloat16()
    cast = td.from_torch(module)
    nnx.update(cast, jax.tree.map(lambda x: x.astype(jnp.bfloat16), nnx.state(cast, nnx.Param)))
    for model in (cast, td.from_torch(module.bfloat16())):
        assert_close(model(arrays(x)), module(x), tolerance=3e-2)
        torch.testing.assert_close(model.to_torch().state_dict(), module.state_dict(), rtol=0, atol=0)


def test_copies_and_pickles_run():
    module, x = mlp(), torch.randn(3, 4)
    model = td.from_torch(module)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), nnx.merge(*nnx.split(model))):
        assert_close(other(arrays(x)), module(x))


def test_the_callers_no_grad_does_not_reach_the_graph():
    module, x = mlp(), torch.randn(3, 4)
    with torch.inference_mode():
        model = td.from_torch(module)
        model(arrays(x))
    assert_close(jax.grad(lambda x: model(x).sum())(arrays(x)), torch.func.grad(lambda x: module(x).sum())(x))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 3, 2, bidirectional=True),
        pytest.param(lambda: nn.GRU(4, 3, batch_first=True), marks=pytest.mark.sweep),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval(),
        lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 2, 2)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)),
        lambda: nn.InstanceNorm1d(3, affine=True, track_running_stats=True),
        lambda: nn.Sequential(shared := nn.Linear(4, 4), nn.PReLU(), shared),
    ],
    ids="lstm gru transformer weight_norm spectral_norm instance_norm shared".split(),
)
def test_pytorchs_own_layers(make):
    assert_agrees(make(), torch.randn(2, 3, 4))
