"""What cannot be converted gets one error that says where, and users can add what is missing."""

import functools
import random

import jax
import jax.numpy as jnp
import pytest

pytest.importorskip("torch", reason="needs PyTorch; run `make test-torch`")

import torch
from flax import nnx
from pytorch.oracle import Lambda, arrays, assert_close, function
from torch import nn

import tracedispatch as td

CALLERS = pytest.mark.parametrize(
    "wrap", [lambda fn: fn, jax.jit, td.jit], ids=["eager", "jax.jit", "td.jit"]
)


def within_blocks(fn):
    return Lambda(lambda self, x: self.blocks(x), blocks=nn.Sequential(nn.Identity(), function(fn)))


def line_of(fn):
    return rf"'blocks\.1' \(.*test_errors\.py:{fn.__code__.co_firstlineno}\)"


@CALLERS
def test_an_unsupported_operator(wrap):
    fn = lambda x: torch.linalg.matrix_exp(x)
    with pytest.raises(td.UnsupportedTorchError, match=f"aten::linalg_matrix_exp.*{line_of(fn)}"):
        wrap(td.from_torch(within_blocks(fn)))(jnp.eye(2))


@CALLERS
def test_a_branch_on_a_value(wrap, capfd):
    calls = []
    fn = lambda x: calls.append(1) or (x if x.sum() > 0 else -x)
    with pytest.raises(td.UnsupportedTorchError, match=f"__bool__.*{line_of(fn)}.*torch.cond"):
        wrap(td.from_torch(within_blocks(fn)))(jnp.eye(2))
    assert calls == [1] and capfd.readouterr().err == ""


def test_a_user_adds_an_operator():
    model, x = td.from_torch(function(torch.linalg.matrix_exp)), torch.randn(2, 2)
    with td.Library("aten") as lib:
        lib.decomposition(lib.define("linalg_matrix_exp(Tensor self) -> Tensor"))(jax.scipy.linalg.expm)
        assert_close(td.jit(model)(arrays(x)), torch.linalg.matrix_exp(x))
    with pytest.raises(td.UnsupportedTorchError):
        model(arrays(x))


def test_a_custom_operator_of_pytorchs_runs_ours_of_the_same_name():
    @torch.library.custom_op("shop::scaled", mutates_args=())
    def scaled(x: torch.Tensor, by: float) -> torch.Tensor:
        return x * by

    scaled.register_fake(lambda x, by: torch.empty_like(x))
    model = td.from_torch(function(lambda x: scaled(x, 3.0)))
    with td.Library("shop") as lib:
        op = lib.define("scaled(Tensor x, float by) -> Tensor")
        lib.impl(op, td.Key.CPU, host=True)(lambda x, by: x * by)
        assert td.jit(model)(jnp.ones(1)) == 3
        lib.impl(op, td.Key.CPU)(lambda x, by: x[None])
        with pytest.raises(td.ResultError, match="shop::scaled"):
            model(jnp.ones(1))


def test_the_operators_have_pytorchs_schemas_and_take_kernels():
    model = td.from_torch(nn.Linear(2, 2))
    assert td.ops.aten.add.Tensor.schema == td.Schema.parse(str(torch.ops.aten.add.Tensor._schema))
    assert td.ops.aten.add.Tensor(jnp.ones(1), jnp.ones(1), alpha=2) == 3
    with td.Library("aten") as lib:
        lib.impl("linear", td.Key.CPU)(lambda x, weight, bias: x * 7)
        assert td.jit(model)(jnp.ones(2)).tolist() == [7, 7]


@pytest.mark.parametrize("part", [lambda m: m, lambda m: m.forward, functools.partial])
def test_td_jit_of_a_bare_module(part):
    with pytest.raises(TypeError, match=r"Linear is a PyTorch module.*td\.from_torch"):
        td.jit(part(nn.Linear(2, 2)))


def test_the_modules_own_errors_are_raised_as_they_are():
    def fn(x):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        td.from_torch(function(fn))(jnp.ones(2))
    with pytest.raises(RuntimeError, match="linear in the module '0'"):
        td.from_torch(nn.Sequential(nn.Linear(3, 2)))(jnp.ones(2))


def test_an_index_out_of_range():
    model = td.from_torch(nn.Embedding(3, 2))
    for index in (3, -1):
        with pytest.raises(IndexError, match=f"index {index} is out of range"):
            model(jnp.array([index]))
        assert jnp.isnan(td.jit(model)(jnp.array([index]))).all()


def test_pythons_random_numbers_are_refused():
    with pytest.raises(td.UnsupportedTorchError, match="random generator"):
        td.from_torch(function(lambda x: x * random.random()))(jnp.ones(2))


def test_state_outside_the_buffers_is_warned_of():
    def forward(self, x):
        self.calls += 1
        return x * self.calls

    with pytest.warns(UserWarning, match="sets calls as it runs"):
        td.from_torch(Lambda(forward, calls=0))(jnp.ones(2))


def test_backward_hooks_are_warned_of():
    hooked = nn.Linear(2, 2)
    hooked.register_full_backward_hook(lambda module, inputs, outputs: (2 * inputs[0],))
    for module in (hooked, function(lambda x: x.register_hook(torch.neg) and x.sin())):
        with pytest.warns(UserWarning, match="backward hooks"):
            td.from_torch(module)(jnp.ones(2))


def test_edits_that_the_graph_would_ignore_are_refused():
    model = td.from_torch(nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.5)))
    with pytest.raises(AttributeError, match="Set p on the PyTorch module"):
        model[1].p = 0.1
    setattr(model, "1", nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    with pytest.raises(TypeError, match="'1' is no longer"):
        model(jnp.ones(2))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.sin, "takes a torch.nn.Module"),
        (lambda: nn.LazyLinear(2), "Call the lazy module once"),
        (lambda: torch.jit.script(nn.Linear(2, 2)), "TorchScript"),
        (lambda: nn.Linear(2, 2, device="meta"), "meta device"),
    ],
)
def test_what_cannot_be_run(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        td.from_torch(make())(jnp.ones(2))
