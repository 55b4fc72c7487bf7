"""Kernels that JAX cannot see into."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Recording, assert_same, normal
from jax.sharding import PartitionSpec as P

import tracedispatch as td

X = normal(4, 3)
HERE = td.Key.CPU if jax.default_backend() == "cpu" else td.Key.XLA


def by_callback(fn, calls):
    def kernel(x, *more, **params):
        run = lambda *arrays: calls.append(None) or fn(*map(np.asarray, arrays), **params)
        return jax.pure_callback(run, jax.ShapeDtypeStruct(x.shape, x.dtype), x, *more)

    return kernel


def wave(x, by=2.0):
    return jnp.sin(x * by) * x


def on_host(x, by):
    return np.sin(x * by) * x


@pytest.fixture(params=["at the device", "at XLA", "on the host", "of a custom_op"])
def opaque(request, lib):
    """`wave` as an operator with an opaque kernel, whose runs are in `.calls`."""
    calls = []
    if request.param == "of a custom_op":
        op = td.custom_op("opaque::wave(Tensor x, float by=2.0) -> Tensor")(wave)
    else:
        lib.decomposition(op := lib.define("wave(Tensor x, float by=2.0) -> Tensor"))(wave)
    if request.param == "on the host":
        lib.impl(op, HERE, host=True)(lambda x, by: calls.append(None) or on_host(x, by))
    else:
        key = td.Key.XLA if request.param == "at XLA" else HERE
        lib.impl(op, key, differentiable=False)(by_callback(on_host, calls))
    op.calls = calls
    return op


summed = lambda f: lambda x: f(x).sum()
TRANSFORMS = {
    "grad": lambda f: jax.grad(summed(f)),
    "td.grad": lambda f: td.grad(summed(f)),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x + 1,)),
    "hessian": lambda f: jax.hessian(summed(f)),
    "vmap": lambda f: jax.vmap(f, 1),
    "jit of grad": lambda f: jax.jit(jax.grad(summed(f))),
    "grad of scan": lambda f: jax.grad(lambda x: jax.lax.map(f, x).sum()),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations_come_from_the_decomposition(opaque, name):
    transform, fn = TRANSFORMS[name], lambda x: opaque(x) + 1
    expected = transform(lambda x: wave(x) + 1)(X)
    for way in (transform(td.jit(fn)), td.jit(transform(fn)), transform(fn)):
        assert_same(way(X), expected)


def test_the_kernel_runs_where_nothing_is_transformed(opaque):
    fast = td.jit(lambda x: opaque(x) + 1)
    for count, way in enumerate((fast, jax.jit(fast), lambda x: opaque(x) + 1), 1):
        assert_same(way(X), wave(X) + 1)
        assert len(opaque.calls) == count
    assert "its decomposition" not in fast.explain()
    assert set(td.opcheck(opaque, X).values()) == {"ok"}
    with pytest.raises(NotImplementedError, match="needs Python"):
        fast.export(X)


def test_within_shard_map(lib):
    lib.decomposition(op := lib.define("wave(Tensor x, float by=2.0) -> Tensor"))(wave)
    lib.impl(op, td.Key.XLA, differentiable=False)(by_callback(on_host, calls := []))
    mesh = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Auto,))
    fast = td.jit(jax.shard_map(op, mesh=mesh, in_specs=P("i"), out_specs=P("i")))
    assert_same(fast(X), wave(X))
    assert len(calls) == 4
    assert_same(jax.grad(summed(fast))(X), jax.grad(summed(wave))(X))


@pytest.mark.parametrize(
    ("name", "fn", "kernel"),
    [
        ("nn::softmax", jax.nn.softmax, lambda x, axis: np.exp(x) / np.exp(x).sum(axis, keepdims=True)),
        ("lax::tanh", jnp.tanh, lambda x, **_: np.tanh(x)),
    ],
)
def test_a_kernel_for_a_composite_or_a_primitive_reaches_unedited_code(lib, name, fn, kernel):
    lib.impl(name, HERE, differentiable=False)(by_callback(kernel, calls := []))
    program = lambda x: fn(x * 2) ** 2
    assert_same((fast := td.jit(program))(X), program(X))
    assert len(calls) == 1
    for transform in TRANSFORMS.values():
        assert_same(transform(fast)(X), transform(program)(X))


def test_an_ffi_call_with_several_results(lib):
    op = lib.define("factor(Tensor a) -> (Tensor, Tensor)")
    lib.decomposition(op)(lambda a: (jnp.linalg.cholesky(a), jnp.int32(0)))

    @lib.impl(op, td.Key.CPU, differentiable=False)
    def by_lapack(a):
        types = jax.ShapeDtypeStruct(a.shape, a.dtype), jax.ShapeDtypeStruct((), jnp.int32)
        call = jax.ffi.ffi_call("lapack_spotrf_ffi", types, input_output_aliases={0: 0})
        upper, info = call(a, uplo=np.uint8(ord("U")))  # which LAPACK, by columns, calls the upper
        return jnp.tril(upper), info

    with jax.default_device(jax.devices("cpu")[0]):
        plain, fast = lambda x: jnp.linalg.cholesky(x.T @ x), td.jit(lambda x: op(x.T @ x)[0])
        assert_same(plain(x := normal(4, 3)), fast(x))
        assert "by by_lapack" in fast.explain()
        assert_same(jax.jacfwd(fast)(x), jax.jacfwd(plain)(x), 1e-4)
        assert_same(jax.vmap(fast)(x[None]), plain(x)[None])


def test_it_may_decline_and_is_held_to_the_operators_types(lib):
    lib.decomposition(op := lib.define("wave(Tensor x, float by=2.0) -> Tensor"))(wave)
    lib.impl(op, td.Key.XLA, differentiable=False)(lambda x, by: NotImplemented if x.ndim == 2 else x[1:])
    assert_same(td.jit(op)(X), wave(X))
    with pytest.raises(td.ResultError, match=r"returned f32\[2\] for test::wave"):
        td.jit(op)(X[0])
    with pytest.raises(ValueError, match="Only a backend's kernel can be opaque"):
        lib.impl(op, td.Key.Autograd, differentiable=False)


def test_without_a_decomposition_it_is_batched_in_a_loop_and_needs_a_formula(lib):
    op = lib.define("wave(Tensor x, float by=2.0) -> Tensor")
    lib.impl(op, HERE, differentiable=False)(by_callback(on_host, []))
    assert_same(jax.vmap(td.jit(op))(X), wave(X))
    with pytest.raises(NotImplementedError, match=r"only an opaque kernel.*a decomposition, or a formula"):
        jax.grad(summed(td.jit(op)))(X)


@pytest.mark.parametrize("register", ["kernel", "decomposition", "host"])
def test_a_formula_holds_around_td_jit_and_inside_a_decomposition(lib, register):
    op, outer = lib.define("snap(Tensor x) -> Tensor"), lib.define("outer(Tensor x) -> Tensor")
    registrar = (
        lib.decomposition(op)
        if register == "decomposition"
        else lib.impl(op, td.Key.XLA, host=register == "host")
    )
    registrar(lambda x: x.round())
    lib.decomposition(outer)(lambda x: op(x))
    td.gradients.DEFAULT.formula(op)(lambda x: (op(x), lambda g: (7 * g,)))
    for way in (op, td.jit(op), jax.jit(td.jit(op)), outer, td.jit(outer)):
        assert_same(jax.value_and_grad(summed(way))(X), (X.round().sum(), jnp.full_like(X, 7)))


def test_a_mode_passes_on_a_call_whose_params_come_before_its_arrays(lib):
    op = lib.define("blend(float by, Tensor x, *, Tensor y) -> Tensor")
    lib.impl(op, td.Key.XLA)(lambda x, y, by: by * x + y)
    with Recording() as mode:
        assert_same(op(2.0, X, y=X[0]), 2 * X + X[0])
    assert op in mode.seen
