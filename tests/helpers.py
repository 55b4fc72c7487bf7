"""What several test files share."""

import contextlib
import functools
import importlib.util
import inspect
import itertools
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import tracedispatch as td
from tracedispatch._jax.compiler import memory_of


class Recording(td.Mode):
    def __init__(self):
        self.seen = []

    def dispatch(self, op, args, params):
        self.seen.append(op)
        return op(*args, **params)

    def count(self, name):
        return self.seen.count(td.ops[name if "::" in name else f"lax::{name}"])


class HardTanh(td.Mode):
    def dispatch(self, op, args, params):
        return jnp.clip(args[0], -1, 1) if op is td.ops.lax.tanh else op(*args, **params)


def normal(*shape, seed=0, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), dtype)


def assert_same(got, expected, tolerance=1e-5):
    """The same tree, types (weak ones too) and non-finite entries, and values to rounding."""
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected)):
        a_type, b_type = jax.typeof(a), jax.typeof(b)
        assert (a_type.shape, a_type.dtype, a_type.weak_type) == (
            b_type.shape,
            b_type.dtype,
            b_type.weak_type,
        )
        if jnp.issubdtype(b_type.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        if jnp.issubdtype(b_type.dtype, jnp.inexact):
            a, b = np.asarray(a, np.complex128), np.asarray(b, np.complex128)
            size = np.abs(b[np.isfinite(b)]).max(initial=0)
            np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance * size)
        else:
            np.testing.assert_array_equal(a, b)


def assert_same_state(got, expected, tolerance=1e-5):
    values = lambda obj: {path: v.get_value() for path, v in nnx.to_flat_state(nnx.state(obj))}
    named = lambda obj: {str(path): value for path, value in values(obj).items()}
    assert_same(named(got), named(expected), tolerance)


def composites(graph):
    """How many of each composite a graph has at its top level."""
    return Counter(node.op.schema.name for node in graph.nodes if node.op.name.startswith("nn::"))


_runs = Counter()
jax.monitoring.register_event_listener(lambda event, **_: _runs.update([event]))
_numbers = itertools.count()


class counted:
    """`fn`, with the number of times that Python has run it in `.runs`.

    It counts by way of JAX, which `td.jit` trusts. A counter of its own would be a side effect.
    """

    def __init__(self, fn):
        self.fn, self.event, self.__name__ = fn, f"/tests/run {next(_numbers)}", "wrapper"
        with contextlib.suppress(ValueError):
            self.__signature__ = inspect.signature(fn)

    def __call__(self, /, *args, **kwargs):
        jax.monitoring.record_event(self.event)
        return self.fn(*args, **kwargs)

    @property
    def runs(self):
        return importlib.import_module(__name__)._runs[self.event]

    @runs.setter
    def runs(self, count):
        importlib.import_module(__name__)._runs[self.event] = count


def level(compiled):
    (plan,) = compiled.debug_state().plans
    return plan.level


@contextlib.contextmanager
def compilations():
    """The names of the programs that XLA compiles in this scope."""
    names = []

    def listen(event, seconds, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


class Net(nnx.Module):
    """A model with every common kind of state."""

    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.linear = nnx.Linear(3, 4, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.out = nnx.Linear(4, 2, rngs=rngs)

    def __call__(self, x):
        return self.out(self.dropout(jax.nn.gelu(self.norm(self.linear(x)))))


class Pair(nnx.Module):
    """Two layers whose weights are all 1."""

    def __init__(self):
        linear = lambda *sizes: nnx.Linear(
            *sizes, use_bias=False, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0)
        )
        self.up, self.down = linear(2, 3), linear(3, 1)

    def __call__(self, x):
        return self.down(self.up(x) ** 2)


def _run_alone(function, args, env):
    """The command that calls a test module's function in a new process."""
    path = inspect.getfile(function)
    code = f"import runpy; runpy.run_path({path!r})[{function.__name__!r}](*{args!r})"
    folders = [Path(__file__).parent, Path(__file__).parents[1] / "examples", env.pop("PYTHONPATH", "")]
    env = os.environ | env | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, folders)))}
    return subprocess.Popen([sys.executable, "-c", code], env=env)


def in_processes(function, calls, **env):
    """Calls `function` with each tuple of arguments, all at once and each in a process of its own."""
    processes = [_run_alone(function, args, {"JAX_PLATFORMS": "cpu", **env}) for args in calls]
    try:
        assert [process.wait(1500) for process in processes] == [0] * len(calls)
    finally:
        for process in processes:
            process.kill()


def join_on_loopback(port, index):
    """Make this process one of a job of two, with two CPU devices each."""
    from jaxlib import _jax

    gloo = _jax.make_gloo_tcp_collectives  # which would pick an address of its own
    _jax.make_gloo_tcp_collectives = lambda **options: gloo(**options | {"hostname": "127.0.0.1"})
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    assert (jax.device_count(), jax.local_device_count()) == (4, 2)


def tpu_compiler():
    """The environment of a process that may load libtpu, which is kept off the tests' own import path."""
    folder = Path(sys.prefix, "tpu-compiler")
    if not (folder / "libtpu").is_dir() and not importlib.util.find_spec("libtpu"):
        pytest.skip("needs libtpu, the TPU compiler; `make test-outside` installs it where pip can get it")
    return {
        "PYTHONPATH": str(folder),
        "JAX_PLATFORMS": "cpu",
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    }


def noting(names):
    """The default formulas for these composites, and the set of those whose closures have been traced."""
    table, used = td.GradientTable(parent=td.gradients.DEFAULT), set()

    def formula(name, *args, **params):
        result, backward = td.gradients.DEFAULT.lookup(name)(*args, **params)
        return result, lambda g: used.add(name) or backward(g)

    for name in names:
        table.formula(name)(functools.partial(formula, name))
    return table, used


def check_composites(fn, *args, expected, tolerance=1e-5):
    """`fn` has the `expected` composites, and keeps its value and gradient."""
    graph = td.trace(fn, *args)
    assert composites(graph) == expected
    assert_same(td.jit(fn)(*args), jax.jit(fn)(*args), tolerance)
    wrt = [i for i, arg in enumerate(args) if jnp.issubdtype(arg.dtype, jnp.floating)]
    loss = lambda *args: sum(jnp.sin(out.astype(float) * 3).sum() for out in jax.tree.leaves(fn(*args)))
    table, used = noting(names := set(re.findall(r"nn::\w+", str(graph))))
    got = td.jit(td.grad(loss, wrt, table=table))(*args)
    assert_same(got, jax.jit(jax.grad(loss, wrt))(*args), 5 * tolerance)
    assert used == names
    return graph


TEST_SEED = int(os.environ.get("TEST_SEED") or 0)


def seeds(quick, every):
    """The seeds of a generated test: `every` in all, of which the first `quick` run in `make test`.

    They are consecutive, so `seed % 3` still goes through every case. Each `TEST_SEED` gives other ones.
    """
    numbers = range(first := TEST_SEED * 10_000, first + every)
    return [*numbers[:quick], *(pytest.param(n, marks=pytest.mark.sweep) for n in numbers[quick:])]


def picker(seed):
    rng = np.random.default_rng(seed)
    return rng, lambda *options: options[rng.integers(len(options))]


def memory(compiled, *args):
    """XLA's account of a `jit`'s program: its `temporary` and its `peak` bytes."""
    return memory_of(compiled.lower(*args).compile())


def limit_for(fraction, fn, *args):
    """The limit that leaves this fraction of the temporaries that `jax.jit` has."""
    temporary, peak = memory(jax.jit(fn), *args)
    return int(peak - (1 - fraction) * temporary)
