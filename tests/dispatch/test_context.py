import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from helpers import assert_same, counted, normal
from jax import lax

import tracedispatch as td

X = normal(2, 3)


class Where(td.Mode):
    def __init__(self, name="dot_general", module_paths=False):
        self.op, self.module_paths, self.contexts = td.ops[f"lax::{name}"], module_paths, []

    def dispatch(self, op, args, params):
        if op is self.op:
            self.contexts.append(td.context())
        return op(*args, **params)

    def read(self, *fields):
        rows = [tuple(getattr(context, field) for field in fields) for context in self.contexts]
        return [row[0] if len(fields) == 1 else row for row in rows]


def product(x):
    y = x * 2
    return jnp.sin(y @ y.T).sum()


PLACES = {
    "eager": lambda mode, fn: mode(fn),
    "around jit": lambda mode, fn: mode(jax.jit(fn)),
    "inside jit": lambda mode, fn: jax.jit(mode(fn)),
    "around td.jit": lambda mode, fn: mode(td.jit(fn)),
    "under another mode": lambda mode, fn: mode(td.Mode()(fn)),
}


@pytest.mark.parametrize("grad", [jax.grad, td.grad])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, lambda f: lambda x: lax.map(f, x[None])[0]])
@pytest.mark.parametrize("place", PLACES)
def test_the_line_and_the_phase(place, wrap, grad):
    mode = Where()
    PLACES[place](mode, grad(wrap(product)))(X)
    line = f"{__file__}:{product.__code__.co_firstlineno + 2}"
    assert mode.read("source", "phase") == [(line, "forward"), (line, "backward"), (line, "backward")]


def test_recomputation_is_told_from_the_rest_of_the_backward_pass():
    with Where() as mode:
        jax.grad(jax.checkpoint(product))(X)
    assert mode.read("phase", "recomputed") == [
        ("forward", False),
        ("backward", True),
        *[("backward", False)] * 2,
    ]


def test_the_turn_of_each_enclosing_loop():
    def f(x):
        inner = lambda x: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, jnp.sin(c[1])), (0, x))[1]
        return jnp.sin(lax.scan(lambda c, _: (inner(c), None), x, length=2, reverse=True)[0])

    concrete, traced = Where("sin"), Where("sin")
    concrete(f)(X), jax.jit(traced(f))(X)
    assert concrete.read("iteration") == [(1, 0), (1, 1), (0, 0), (0, 1), ()]
    assert traced.read("iteration") == [(None, None), ()]


def test_linen_paths_need_no_opting_in():
    class Outer(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(2, name="head")(nn.Dense(3, name="body")(x)).sum()

    variables = Outer().init(jax.random.key(0), X)
    with Where() as mode:
        jax.jit(jax.grad(Outer().apply))(variables, X)
    assert mode.read("module") == ["Outer/body", "Outer/head", "Outer/head", "Outer/head", "Outer/body"]


class Block(nnx.Module):
    def __init__(self, rngs):
        self.qkv = nnx.Linear(3, 3, rngs=rngs)

    def __call__(self, x):
        return jnp.tanh(self.qkv(x))


call = lambda block, x: block(x)
CALLS = {
    "direct": call,
    "merge": lambda block, x: nnx.merge(*nnx.split(block))(x),
    "nnx.remat": nnx.remat(call),  # one function for both blocks, so JAX may trace it only once
    "nnx.jit": nnx.jit(call),
    "jax.jit": jax.jit(call),
    "td.jit": td.jit(call),
    "closure": lambda block, x: lax.map(lambda row: block(row), x),
}


class Model(nnx.Module):
    def __init__(self, how="direct"):
        rngs = nnx.Rngs(0)
        self.how = how
        self.blocks = nnx.List([Block(rngs), Block(rngs)])
        self.embed = nnx.Embed(4, 3, rngs=rngs)

    def __call__(self, x):
        for block in self.blocks:
            x = CALLS[self.how](block, x)
        return self.embed.attend(x).sum()


PATHS = ["blocks/0/qkv", "blocks/1/qkv", "embed"]


def distinct(paths):
    return list(dict.fromkeys(paths))


@pytest.mark.parametrize("how", CALLS)
def test_nnx_paths_forward_and_backward(how):
    model = Model(how)
    expected = nnx.grad(call)(model, X)  # which also fills JAX's caches without names
    with Where(module_paths=True) as mode:
        assert_same(nnx.grad(call)(model, X), expected)
    rows = mode.read("module", "phase", "recomputed")
    assert distinct(path for path, phase, _ in rows if phase == "forward") == PATHS
    assert distinct(path for path, phase, again in rows if phase == "backward" and not again) == PATHS[::-1]


@pytest.mark.parametrize("compile_it", [nnx.jit, td.jit])
def test_a_compiled_function_is_traced_once_more_for_its_paths_and_nothing_stays_behind(compile_it):
    model, fn = Model(), counted(call)
    fast = compile_it(fn)
    fast(model, X)
    for _ in range(2):
        with Where(module_paths=True) as mode:
            fast(model, X)
        assert mode.read("module") == PATHS
    with Where() as mode:
        fast(model, X)
    assert fn.runs == 2 and mode.read("module") == [""] * 3
    assert sys.getprofile() is None
    assert not hasattr(sys, "monitoring") or sys.monitoring.get_tool(4) is None


def test_scanned_layers_and_a_function_that_reaches_into_a_model():
    class Stack(nnx.Module):
        def __init__(self):
            self.layers = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 2))

        def __call__(self, x):
            return nnx.scan(call, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(self.layers, x)

    stack, model = Stack(), Model()
    with Where(module_paths=True) as mode:
        stack(X)
        (lambda model: model.blocks[1](X))(model)
    assert mode.read("module", "iteration") == [
        ("layers/qkv", (0,)),
        ("layers/qkv", (1,)),
        ("blocks/1/qkv", ()),
    ]


def test_an_exception_in_a_module_leaves_no_name_behind():
    model = Model()
    with Where(module_paths=True) as mode:
        with pytest.raises(TypeError):
            model(normal(2, 5))
        mode.contexts.clear()
        X @ X.T
    assert mode.read("module") == [""]


def test_a_module_s_call_may_give_self_another_name():
    class Scale(nnx.Module):
        def __call__(module, x):
            return 2 * x

    assert td.profile(nnx.Sequential(Scale()), jnp.ones(3)).by_module["layers/0"].flops == 3
