import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import Net, assert_same, assert_same_state, normal

import tracedispatch as td

X = normal(5, 3)

LOAD = """
import sys, jax, numpy
exported = jax.export.deserialize(bytearray(open("model.bin", "rb").read()))
numpy.save("y.npy", exported.call(numpy.load("x.npy")))
assert exported.platforms == ("cpu", "cuda", "tpu") and not {"tracedispatch", "flax"} & set(sys.modules)
"""


def test_plain_jax_in_a_new_process_runs_an_export(tmp_path):
    model = Net()
    model.eval()
    attend = lambda x: jax.nn.dot_product_attention(*[model(x)[:, None]] * 3, is_causal=True)
    exported = td.jit(attend).export(jax.ShapeDtypeStruct(X.shape, X.dtype), platforms=["cpu", "cuda", "tpu"])
    (tmp_path / "model.bin").write_bytes(exported.serialize())
    np.save(tmp_path / "x.npy", X)
    subprocess.run([sys.executable, "-c", LOAD], cwd=tmp_path, check=True)
    assert_same(jnp.asarray(np.load(tmp_path / "y.npy")), attend(X))


def test_an_exported_training_step_takes_and_returns_its_state():
    @td.jit(static_argnames="power")
    def step(model, optimizer, batch, power):
        loss, gradients = td.value_and_grad(lambda model: (model(batch["x"]) ** power).mean())(model)
        optimizer.update(model, gradients)
        return loss

    make = lambda: (model := Net(), nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param))
    arguments = *make(), {"x": X}, 2
    exported, state = (
        jax.export.deserialize(step.export(*arguments).serialize()),
        step.export_state(*arguments),
    )
    assert_same_state(arguments[:2], make())
    for _ in range(2):
        loss, state = exported.call(state, {"x": X})
        assert_same((loss, state), (step(*arguments), step.export_state(*arguments)))


def test_an_export_can_be_differentiated():
    fn = lambda x: jax.nn.softmax(x)[0, 0]
    assert_same(jax.grad(td.jit(fn).export(X).call)(X), jax.grad(fn)(X))


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: x if x.sum() > 0 else -x, "a condition reads"),
        (lambda x: x[x > 0], "boolean mask"),
        (lambda x: jax.scipy.linalg.schur(x[:3]), "lax::schur"),
        (lambda x: jax.pure_callback(np.sin, x, x), "pure_callback"),
    ],
)
def test_what_needs_python_is_refused_with_its_line(fn, reason):
    fast = td.jit(fn)
    for _ in range(2):  # before a call, and after one
        with pytest.raises(
            NotImplementedError, match=f"test_export.py:{fn.__code__.co_firstlineno}"
        ) as caught:
            fast.export(X, platforms="tpu")
        fast(X)
    assert reason in str(caught.value)


def test_other_refusals():
    with pytest.raises(NotImplementedError, match="An export can update only"):
        td.jit(Net()).export(X)
    with pytest.raises(ValueError, match="platforms must be some of cpu, cuda"):
        td.jit(jnp.sin).export(X, platforms="v5e")
