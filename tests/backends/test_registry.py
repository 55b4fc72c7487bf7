import importlib
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, compilations, normal

import tracedispatch as td
from tracedispatch.cli import main


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Generates and imports the backend "toy", and gives the list to which its kernels may append."""
    monkeypatch.syspath_prepend(tmp_path)

    def build(keys, methods):
        (tmp_path / "toy.yaml").write_text("backend: toy\nnamespace: toy_backend\n" + textwrap.dedent(keys))
        assert main(["gen-backend", "-s", str(tmp_path / "toy.yaml"), "-o", str(tmp_path)]) == 0
        (tmp_path / "toy_backend/kernels.py").write_text(
            "import jax, jax.numpy as jnp, numpy as np, tracedispatch as td\n"
            "from .interface import ToyNativeFunctions\nran = []\n"
            "class Kernels(ToyNativeFunctions):\n" + textwrap.indent(textwrap.dedent(methods), "    ")
        )
        importlib.invalidate_caches()
        return importlib.import_module("toy_backend.kernels").ran

    yield build
    sys.modules["toy_backend"].BACKEND.close()
    for name in [name for name in sys.modules if name.startswith("toy_backend")]:
        del sys.modules[name]


def block(scope, f):
    def within(*args):
        with scope:
            return f(*args)

    return within


@pytest.mark.parametrize("host", ["true", "false"])
def test_every_way_in_reaches_the_kernel_and_none_outlives_the_scope(build, host):
    build(f"supported: [tanh]\nhost: {host}", "def tanh(self, x, **params): return x.clip(-1, 1)")
    toy, x = td.use_backend("toy"), jnp.array([0.5, 3.0])
    f = lambda x: jax.lax.scan(lambda c, _: (jnp.tanh(c), None), x, length=5)[0] + 1
    fast, theirs = td.jit(f), jax.jit(f)
    expected = fast(x)
    for way in (
        *(block(toy, each) for each in (f, fast, theirs)),
        *(
            outer(inner)
            for outer in (lambda f: f, jax.jit, td.jit, jax.vmap)
            for inner in (toy(f), block(toy, f))
        ),
    ):
        assert way(x).tolist() == [1.5, 2]
    with compilations() as compiled, td.use_backend("toy"):
        fast(x)
    assert not compiled and "has kernels for lax::tanh" in fast.explain()
    assert_same((fast(x), theirs(x)), (expected, expected))


def test_the_way_down_and_the_coverage(build):
    build(
        "supported: [logistic, softmax]\nfull_codegen: [neg, mish]\nir_gen: [gelu]",
        """
        def logistic(self, x, **params): return 1 / (1 + jnp.exp(-x))
        def softmax(self, x, *, axis): return jax.nn.softmax(x) if axis == x.ndim - 1 else NotImplemented
        """,
    )
    f, x = lambda x: -jax.nn.gelu(jax.nn.silu(jax.nn.softmax(x @ x))), normal(9, 9)
    assert_same(td.use_backend("toy")(f)(x), f(x))
    found = td.coverage(f, x, backend="toy")
    assert found.kernels == {"nn::softmax": 1, "lax::logistic": 1, "lax::neg": 1}
    assert (found.decomposed, found.next) == ({"nn::silu": 1}, ["lax::dot_general", "lax::mul", "nn::gelu"])
    assert "lax::exp" in td.coverage(lambda x: jax.nn.softmax(x, 0), x, backend="toy").on_xla
    strict = td.use_backend("toy", strict=True)
    assert_same(strict(lambda x: -jax.nn.softmax(x))(x), -jax.nn.softmax(x))
    for way in (strict(f), block(strict, td.jit(f))):
        with pytest.raises(
            td.NoKernelError, match=r'"toy" cannot run lax::dot_general on f32\[9,9\].*test_registry'
        ):
            way(x)
    with pytest.raises(ValueError, match="The backends are numpy, pallas, toy"):
        td.use_backend("tyo")


@pytest.mark.parametrize("host", ["true", "false"])
def test_a_kernel_under_autograd_brings_its_gradient(build, host):
    build(f"autograd: [sin]\nhost: {host}", "def sin(self, x, **params): return x + 1, lambda g: (7 * g,)")
    toy, x, f = td.use_backend("toy"), jnp.zeros(2), lambda x: jnp.sin(x).sum()
    fast, theirs = td.jit(td.value_and_grad(f)), jax.jit(td.value_and_grad(f))
    assert theirs(x)[1].tolist() == [1, 1]
    for way in (
        block(toy, td.value_and_grad(f)),
        block(toy, fast),
        block(toy, theirs),
        jax.value_and_grad(toy(f)),
    ):
        value, gradient = way(x)
        assert (value, gradient.tolist()) == (2, [7, 7])
    assert theirs(x)[1].tolist() == fast(x)[1].tolist() == [1, 1]
    report = td.check_backend("toy")
    assert report.failed == ["lax::sin"] and not report.ok


def test_buffers_own_operators_and_the_device_guard(build):
    ran = build(
        """
        supported: [neg]
        non_native:
          - func: total(Tensor[] xs, float by=2.0) -> Tensor
        use_out_as_primary: true
        device_guard: true
        """,
        """
        def neg(self, x, *, out, **params):
            ran.append(jax.config.jax_default_device)
            np.negative(x, out=out)
        def total(self, xs, *, by, out): out[...] = by * sum(x.sum() for x in xs)
        def total_shape(self, xs, *, by): return jax.ShapeDtypeStruct((), xs[0].dtype)
        def cases(self):
            def total(): assert td.ops.toy_backend.total([jnp.ones(3)]) == 6
            return [total]
        """,
    )
    f = lambda x: td.ops.toy_backend.total([-x, jnp.ones(1)])
    x = jax.device_put(jnp.ones(4), jax.devices()[-1])
    with td.use_backend("toy"):
        assert (-x).devices() == x.devices() and ran == [jax.devices()[-1]]
        assert f(x) == td.jit(f)(x) == -6
    with pytest.raises(td.NoKernelError):
        f(x)
    assert td.check_backend("toy").ok


def test_only_a_symint_kernel_gets_symbolic_sizes(build):
    ran = build(
        "supported: [sin, cos]\nsymint: [cos]",
        """
        def sin(self, x, **params): return ran.append("sin") or jnp.sin(x)
        def cos_symint(self, x, **params): return ran.append(str(x.shape[0])) or jnp.cos(x)
        """,
    )
    f = block(td.use_backend("toy"), lambda x: jnp.sin(x) + jnp.cos(x))
    jax.export.export(jax.jit(f))(jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32))
    assert ran == ["n"]


def test_the_conformance_check_finds_each_kind_of_fault(build, capsys):
    build(
        "supported: [max, neg, abs, sin, exp, fft]\nautograd: [softmax]\nhost: true",
        """
        def max(self, x, y, **params): return np.fmax(x, y)
        def neg(self, x, **params): return -x[:1]
        def abs(self, x, **params): return NotImplemented
        def sin(self, x, **params): return np.sin(x)
        def exp(self, x, **params): raise KeyError("oops")
        def fft(self, x, **params): return np.fft.fft(x)
        def softmax(self, x, *, axis):
            y = np.exp(x.astype(float) - x.max(axis, keepdims=True))
            return y / y.sum(axis, keepdims=True), lambda g: (g,)
        """,
    )
    assert main(["check-backend", "toy"]) == 1
    lines = capsys.readouterr().out.splitlines()
    for start in (
        "toy: 1 of 7 kernels agree",
        "FAILED lax::exp: KeyError",
        "FAILED lax::max: result 0 is 0.0 at (13,), where XLA has nan",
        "FAILED lax::neg: ResultError",
        "FAILED nn::softmax: gradient 0",
        "UNCHECKED lax::abs: it declines",
        "UNCHECKED lax::fft: it has no case",
    ):
        assert any(line.startswith(start) for line in lines), start


@pytest.mark.outside
def test_the_walk_through(tmp_path):
    """It follows docs/backends.md from an empty folder, and installs the backend where only it looks."""
    page = (Path(__file__).parents[2] / "docs/backends.md").read_text()
    blocks = dict(re.findall(r"```\w+ title=(\S+)\n(.*?)```", page, re.DOTALL))
    site, work = tmp_path / "site", tmp_path / "work"
    work.mkdir()

    def python(*args, cwd=work):
        env = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.run(
            [sys.executable, *args], cwd=cwd, env=env, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    (work / "toy.yaml").write_text(blocks["toy.yaml"])
    python("-m", "tracedispatch", "gen-backend", "-s", "toy.yaml")
    (work / "toy_backend/kernels.py").write_text(blocks["toy_backend/kernels.py"])
    python("-m", "tracedispatch", "gen-backend", "-s", "toy.yaml", "--impl-path", "toy_backend/kernels.py")
    python("-m", "pip", "install", "--quiet", "--target", str(site), ".")
    assert "3 of 3 kernels agree" in python("-m", "tracedispatch", "check-backend", "toy", cwd=tmp_path)
    assert python("-c", blocks["model.py"], cwd=tmp_path) == blocks["output"]
