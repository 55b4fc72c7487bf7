"""JAX's own operator cases, which ship in its wheel: under a mode, interpreted, compiled, differentiated."""

import random
import re
import warnings

import jax
import numpy as np
import pytest
from helpers import Recording, assert_same, seeds
from jax._src.internal_test_util import test_harnesses
from jax.extend.core import jaxprs_in_params

import tracedispatch as td

CASES = sorted(
    (case for case in test_harnesses.all_harnesses if case.filter("cpu")), key=lambda case: case.fullname
)
SHARES = 64  # the sweep is split into this many tests


def assert_identical(got, expected, way):
    assert jax.tree.structure(got) == jax.tree.structure(expected), way
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected)):
        assert jax.typeof(a) == jax.typeof(b), f"{way}: {jax.typeof(a)} is not {jax.typeof(b)}"
        if jax.dtypes.issubdtype(jax.typeof(b).dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        a, b = np.asarray(a), np.asarray(b)
        if a.dtype.kind == "V":  # NumPy does not know that bfloat16 has NaN
            a, b = a.astype(np.float32), b.astype(np.float32)
        np.testing.assert_array_equal(a, b, err_msg=way)


def agrees_with_one(got, references, way):
    """XLA rounds fused and separate operators differently, so either plain answer will do, to the bit."""
    *others, last = references
    for reference in others:
        try:
            return assert_identical(got, reference(), way)
        except AssertionError:
            pass
    assert_identical(got, last(), way)


def is_inexact(x):
    return hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, np.inexact)


def check_kernel(run, fn, args, way):
    """A kernel adds in another order than XLA. Sums of small integers are exact in any order."""
    assert_same(run(*args), jax.jit(fn)(*args))
    integers = [np.round(np.asarray(x)).astype(x.dtype) if is_inexact(x) else x for x in args]
    assert_identical(run(*integers), jax.jit(fn)(*integers), f"{way} on integers")


def check(case):
    """Whether plain JAX runs the case. If it does, all three ways must give its answer."""
    args = case.dyn_args_maker(np.random.RandomState(0))
    fn = lambda *args: case.dyn_fun(*args)
    try:
        compiled = jax.jit(fn)(*args)
    except (NotImplementedError, TypeError, ValueError, jax.errors.JaxRuntimeError):
        return False

    def unfused():
        with jax.disable_jit():
            return jax.tree.map(jax.numpy.asarray, fn(*args))

    references = [lambda: compiled, lambda: jax.tree.map(jax.numpy.asarray, fn(*args)), unfused]
    mode = Recording()
    graph = td.trace(fn, *args)
    fast = td.jit(fn, strict=True, bailout_depth=0)
    for run, way in [(fast, "td.jit"), (graph, "interpreter")]:
        try:
            agrees_with_one(run(*args), references, way)
        except AssertionError:
            if not re.search(r"composite: .*, by \w+", str(fast.explain())):
                raise
            check_kernel(run, fn, args, way)
            plain = td.jit(fn, strict=True, bailout_depth=0, optimize=False)
            agrees_with_one(plain(*args), references, "td.jit without kernels")
    agrees_with_one(mode(jax.jit(fn))(*args), references, "mode")
    # Of a loop or branch, only what runs is seen. Every other equation must be, and in order.
    eqns = jax.make_jaxpr(fn)(*args).eqns
    seen = iter(op.primitive for op in mode.seen)
    assert all(eqn.primitive in seen for eqn in eqns if not any(jaxprs_in_params(eqn.params)))
    return True


def check_all(cases, check=check, least=0.9):
    failures, ran = [], 0
    with warnings.catch_warnings(), jax.default_device(jax.devices("cpu")[0]):
        warnings.simplefilter("ignore")  # the cases ask for 64-bit and complex-to-real casts on purpose
        for case in cases:
            try:
                ran += check(case)
            except Exception as error:
                failures.append(f"{case.fullname}: {type(error).__name__}: {str(error)[:400]}")
    jax.clear_caches()
    assert not failures, "\n".join(failures)
    print(f"plain JAX runs {ran} of {len(cases)}")
    assert ran >= least * len(cases)


@pytest.mark.parametrize("seed", seeds(1, 2))
def test_a_sample(seed):
    check_all(random.Random(seed).sample(CASES, 50))


def test_the_cases_of_depthwise_convolution():
    cases = [case for case in CASES if case.fullname.startswith("conv_general_dilated_depthwise")]
    assert cases
    check_all(cases)


@pytest.mark.sweep
@pytest.mark.parametrize("share", range(SHARES))
def test_all(share):
    check_all(CASES[share::SHARES])


def check_gradient(case):
    """Whether plain JAX differentiates the case. If it does, the default table must give its gradients."""
    args = case.dyn_args_maker(np.random.RandomState(0))
    wrt = [index for index, arg in enumerate(args) if is_inexact(arg)]

    def loss(*args):
        results = filter(is_inexact, jax.tree.leaves(case.dyn_fun(*args)))
        weights = lambda y: np.cos(np.arange(y.size)).reshape(y.shape).astype(y.dtype)
        return sum((y * weights(y)).real.sum().astype(float) for y in results) + 0.0

    try:
        expected = jax.jit(jax.grad(loss, wrt))(*args)
    except (NotImplementedError, TypeError, ValueError, AssertionError, jax.errors.JaxRuntimeError):
        return False
    tolerance = 2e-5 if all(args[index].dtype.itemsize >= 4 for index in wrt) else 0.03
    assert_same(jax.jit(td.grad(loss, wrt))(*args), expected, tolerance)
    safe = jax.jit(td.grad(loss, wrt, table=td.gradients.SAFE))(*args)
    finite = lambda got, like: jax.numpy.where(np.isfinite(like), got, like)
    assert_same(jax.tree.map(finite, safe, expected), expected, tolerance)
    return True


FLOATING = [case for case in CASES if case.dtype and jax.dtypes.issubdtype(case.dtype, np.inexact)]


@pytest.mark.sweep
@pytest.mark.parametrize("share", range(SHARES))
def test_gradients(share):
    check_all(FLOATING[share::SHARES], check_gradient, least=0.5)
