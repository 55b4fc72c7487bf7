"""What the package takes to be true of JAX and Flax, held against the installed ones' own source."""

import importlib
import inspect
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from helpers import HardTanh, assert_same, normal
from jax._src import core
from jax._src.interpreters import mlir
from jax.experimental import compute_on

import tracedispatch as td
from tracedispatch._jax import bodies, concretization, intercept


def test_every_primitive_with_a_body_is_entered_or_is_known_to_stay_whole():
    by_hook = {"call", "custom_jvp_call", "custom_vjp_call", "shard_map"}
    whole = {"reduce", "reduce_window", "select_and_scatter", "core_map", "pallas_call", "mpmd_map"}
    whole |= {"run_scoped"}  # occurs only inside a Pallas kernel
    importlib.import_module("jax.experimental.pallas")  # or its primitives would count only after other tests
    takes = lambda entry: inspect.signature(entry.rule).parameters
    found = {p.name for p, entry in mlir._lowerings.items() if {"jaxpr", "call_jaxpr"} & takes(entry).keys()}
    assert "scan" in found or "jit" in found
    assert not {name for name in found if "pallas" not in name} - by_hook - whole - bodies.WITH_BODIES


def test_every_hook_of_a_trace_is_intercepted():
    assert not {name for name in vars(core.Trace) if name.startswith("process_")} - {
        *vars(intercept.Interceptor)
    }


def test_the_functions_that_ask_for_values_still_have_their_names():
    source = "".join(path.read_text() for path in Path(jax.__file__).parent.glob("_src/**/*.py"))
    assert not [name for name in (*concretization._ASKERS, "_item", "tile") if f"def {name}(" not in source]


def test_a_variable_holds_nothing_else():
    assert set(nnx.Variable.__slots__) == {"_raw_value", "_trace_state", "_var_metadata"}


@pytest.mark.parametrize("space", [jax.memory.Space.Device, jax.memory.Space.Host])
@pytest.mark.parametrize("around", [lambda f: f, jax.jit, td.jit], ids=["eager", "jax.jit", "td.jit"])
def test_a_function_that_is_computed_on_the_host_is_entered(around, space):
    decorator = getattr(compute_on, "compute_on2", compute_on.compute_on)
    on_host, x = decorator(compute_type="device_host", out_memory_spaces=space), jnp.array([0.5, 3.0])
    got, expected = around(HardTanh()(on_host(jnp.tanh)))(x), around(on_host(lambda x: x.clip(-1, 1)))(x)
    assert_same(got, expected)
    assert jax.typeof(got) == jax.typeof(expected)
    assert td.profile(on_host(jnp.tanh), x).by_op["lax::tanh"].flops == 2
    if space is jax.memory.Space.Device:
        slope = td.grad(lambda x: on_host(jnp.round)(x).sum(), table=td.gradients.STRAIGHT_THROUGH)
        assert_same(around(slope)(x), jnp.ones(2))


@pytest.mark.optimised
def test_the_marker_turns_xlas_optimisations_back_on():
    """Only optimised code fuses a product and a sum into one instruction, which rounds once."""
    fn, args = lambda a, b, c: a * b + c, [normal(4096, seed=seed) for seed in range(3)]
    optimised = jax.jit(fn, compiler_options={"xla_backend_optimization_level": 3})
    assert (jax.jit(fn)(*args) == optimised(*args)).all()
