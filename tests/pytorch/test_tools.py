"""The tools and the options of `td.jit`, on converted models."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

pytest.importorskip("torch", reason="needs PyTorch; run `make test-torch`")

import torch
from flax import nnx
from pytorch.architectures import build
from pytorch.oracle import Lambda, arrays, assert_close, function
from torch import nn

import tracedispatch as td


@pytest.fixture(scope="module")
def llama():
    module, inputs = build("LlamaForCausalLM", use_cache=False, num_hidden_layers=1)
    return module, td.from_torch(module), inputs["input_ids"]


def logits(model, ids):
    return model(ids).logits


def residual():
    block = lambda: Lambda(lambda self, x: x + self.mlp(x), mlp=nn.Sequential(nn.Linear(4, 4), nn.ReLU(True)))
    return nn.Sequential(block(), block())


def test_whole_operators_reach_the_composites(llama):
    _, model, ids = llama
    step = td.jit(td.grad(lambda model, ids: model(ids, labels=ids).loss))
    step(model, jnp.tile(arrays(ids), 8))
    assert "nn::attention_backward" in step.explain() and "nn::softmax_cross_entropy" in step.explain()


def test_a_profile_has_pytorchs_paths(llama):
    _, model, ids = llama
    by_module = td.profile(logits, model, arrays(ids)).by_module
    assert by_module["model/layers/0/mlp/up_proj"].flops == 2 * ids.numel() * 32 * 48


def test_a_mode_sees_paths_lines_and_whole_operators():
    class Seen(td.Mode):
        key, module_paths = td.Key.PreDispatch, True

        def dispatch(self, op, args, params):
            seen.append((op.name, td.context().module, td.context().source.rpartition("/")[2].split(":")[0]))
            return op(*args, **params)

    seen, outer = [], nnx.Sequential(td.from_torch(residual()))
    with Seen():
        outer(jnp.ones(4))
    assert ("aten::linear", "layers/0/1/mlp/0", "test_tools.py") in seen


def test_capture_and_patch_work_as_hooks_do():
    module, x = residual(), torch.randn(3, 4)
    model = td.from_torch(module)
    found = td.capture(
        lambda model, x: model(x).sum(), model, arrays(x), modules=["*/mlp/0", "1:input"], grads=True
    )
    inner = module[0](x).detach().requires_grad_()
    module[1](inner).sum().backward()
    assert_close(found.outputs["1/mlp/0"], module[1].mlp[0](inner))  # before the ReLU overwrites it
    assert_close(found.outputs["1:input"], inner)
    assert_close(found.grads["1:input"], inner.grad)
    assert_close(td.patch(model, {"0/mlp": 0.0})(arrays(x)), module[1](x))


def test_patch_refuses_to_miss_a_submodule_in_a_branch():
    def with_branch(branch):
        forward = lambda self, x: self.layer(torch.cond(x.sum() > 0, branch(self), torch.neg, (x,)))
        return td.patch(td.from_torch(Lambda(forward, layer=nn.Linear(3, 3))), {"layer": 0.0})

    assert not with_branch(lambda self: lambda x: x * 2)(jnp.ones(3)).any()
    with pytest.raises(td.UnsupportedTorchError, match=r"cannot reach a submodule.*torch.cond"):
        with_branch(lambda self: self.layer)(jnp.ones(3))


def test_capture_gives_a_modules_own_containers(llama):
    module, model, ids = llama
    outputs = td.capture(logits, model, arrays(ids), modules=["model", "model/layers/*/self_attn"]).outputs
    assert_close(outputs["model"].last_hidden_state, module.model(ids).last_hidden_state)
    assert outputs["model/layers/0/self_attn"][1] is None


def test_find_nan_names_the_module_and_pytorchs_line():
    fn = lambda x: x.log()
    model = td.from_torch(
        nn.Sequential(nn.Identity(), Lambda(lambda self, x: self.inner(x), inner=function(fn)))
    )
    report = str(td.find_nan(model, -jnp.ones(2)))
    assert "1/inner" in report and f"test_tools.py:{fn.__code__.co_firstlineno}" in report


def test_quantized_weights_reach_the_matmul(llama):
    module, model, ids = llama
    small = td.quantize(model, modules="model/layers/*/mlp", report=None)
    program = td.jit(logits).lower(small, arrays(ids)).as_text()
    assert program.count("xi8>") >= 3
    back = small.to_torch()
    assert not torch.equal(back.model.layers[0].mlp.up_proj.weight, module.model.layers[0].mlp.up_proj.weight)
    assert_close(td.jit(logits)(small, arrays(ids)), back(ids).logits)


def test_pad_compiles_once_for_a_bucket(llama):
    module, model, _ = llama
    run = td.jit(lambda model, ids, mask: model(ids, mask, labels=ids)[:2], pad=True)
    for length in (5, 9, 12, 16, 1):
        ids = torch.randint(96, (2, length))
        mask = (torch.arange(length) >= torch.tensor([[0], [length // 3]])).long()
        wanted = module(ids, mask, labels=ids)
        loss, found = run(model, arrays(ids), arrays(mask))
        assert_close(loss, wanted.loss)
        assert_close(found, wanted.logits)
        if length == 16:
            assert "2 plans" in run.explain() and "not padded" not in run.explain()


def test_pad_follows_a_branch_on_a_size():
    fn = lambda x: (
        (x * 2 if x.shape[0] > 5 else x - 1 if x.shape[0] == 4 else x + x.shape[0]).softmax(0)[1:] * x.sum()
    )
    run = td.jit(td.from_torch(function(fn)), pad=True)
    for length in (2, 3, 4, 5, 6, 7, 3):
        assert_close(run(arrays(x := torch.randn(length))), fn(x))
    assert "padded as" in run.explain()


def test_a_memory_limit():
    module, x = nn.Sequential(nn.Linear(8, 1024), nn.Tanh(), nn.Linear(1024, 8)), torch.randn(2048, 8)
    run, model = td.jit(lambda model, x: model(x), memory_limit="2MiB"), td.from_torch(module)
    assert_close(run(model, arrays(x)), module(x))
    assert run.lower(model, arrays(x)).compile().memory_analysis().temp_size_in_bytes < 2 * 2**20


def test_an_export_runs_without_the_model(llama):
    module, model, ids = llama
    exported = td.jit(lambda ids: logits(model, ids)).export(arrays(ids), platforms=["cpu", "tpu"])
    assert_close(jax.export.deserialize(exported.serialize()).call(arrays(ids)), module(ids).logits)


@pytest.mark.parametrize(
    "convert", [td.from_torch, lambda module: nnx.eval_shape(lambda: td.from_torch(module))]
)
def test_an_estimate_from_the_meta_device(convert):
    with torch.device("meta"):
        module = nn.Sequential(nn.Linear(2**16, 2**17), nn.Dropout(), nn.Linear(2**17, 2**16))

    def training(mesh):
        model = convert(module)
        optimizer = nnx.eval_shape(lambda model: nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param), model)
        step = lambda model, optimizer, x: optimizer.update(model, nnx.grad(lambda m: m(x).sum())(model))
        return step, (model, optimizer, jax.ShapeDtypeStruct((8, 2**16), np.float32))

    found = td.estimate(training, "v5e-1", compiler=False)["v5e-1"]
    assert not found.fits and found.peak_bytes >= 2 * 2**33 * 4
