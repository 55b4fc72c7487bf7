"""Running PyTorch's own operator samples (`op_db`) through `td.from_torch`, with PyTorch as the oracle."""

import functools
import random
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.utils import _pytree as pytree

from tracedispatch.pytorch.from_torch import from_torch
from tracedispatch.pytorch.tensors import jax_dtype, to_numpy

TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 4e-3}


@functools.cache
def op_infos():
    from torch.testing._internal.common_methods_invocations import op_db

    return {".".join(filter(None, (info.name, info.variant_test_name))): info for info in op_db}


def samples_of(info, dtype, limit):
    """Each as a function and its tensors. If there are more than `limit`, a fixed choice of them."""
    if dtype not in info.supported_dtypes("cpu"):
        return []
    torch.manual_seed(0)
    wants_gradient = dtype.is_floating_point and info.supports_autograd
    samples = [*info.sample_inputs("cpu", dtype, requires_grad=wants_gradient)]
    chosen = random.Random(0).sample(samples, limit) if len(samples) > limit else samples
    return [Call(info.op, (each.input, *each.args), each.kwargs) for each in chosen]


class Call:
    def __init__(self, fn, args, kwargs=None):
        self.fn = fn
        self.leaves, self.tree = pytree.tree_flatten((args, kwargs or {}), lambda x: type(x) is torch.Size)
        copy = lambda x: (
            x.detach().clone(memory_format=torch.contiguous_format).requires_grad_(x.requires_grad)
        )
        self.tensors = [copy(x) for x in self.leaves if isinstance(x, torch.Tensor)]

    def __call__(self, tensors):
        tensors = iter(tensors)
        leaves = [next(tensors).clone() if isinstance(x, torch.Tensor) else x for x in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.tree)
        return [x for x in pytree.tree_leaves(self.fn(*args, **kwargs)) if isinstance(x, torch.Tensor)]

    def __repr__(self):
        brief = [f"{x.dtype}{[*x.shape]}" if isinstance(x, torch.Tensor) else x for x in self.leaves]
        return str(pytree.tree_unflatten(brief, self.tree))


class Calls(torch.nn.Module):
    """Many calls in one module, since each export has a fixed cost."""

    def __init__(self, calls):
        super().__init__()
        self.run = lambda inputs: [call(tensors) for call, tensors in zip(calls, inputs)]

    def forward(self, inputs):
        return self.run(inputs)


def as_array(tensor):
    return jnp.asarray(to_numpy(tensor, "a sample"))


def in_pytorch(calls, *, precise=False):
    """The results, random cotangents of those that have gradients, and the gradients, each by its number."""
    widened = lambda x: x.detach().double().requires_grad_(x.requires_grad)
    inputs = [[widened(x) if precise and x.dtype == torch.float32 else x for x in c.tensors] for c in calls]
    results = [(call, y) for call, tensors in zip(calls, inputs) for y in call(tensors)]
    flat = [(call, x) for call, tensors in zip(calls, inputs) for x in tensors]
    is_real = lambda x: x.requires_grad and not x.is_complex()
    varied = {at: pair for at, pair in enumerate(flat) if is_real(pair[1])}
    generator = torch.Generator().manual_seed(0)
    draw = lambda y: torch.randn(y.shape, generator=generator).to(y.dtype)
    weights = {at: draw(y) for at, (_, y) in enumerate(results) if is_real(y)}
    if not (varied and weights):
        return results, {}, {}
    ends = [results[at][1] for at in weights], [x for _, x in varied.values()]
    gradients = torch.autograd.grad(*ends, [*weights.values()], materialize_grads=True)
    return results, weights, {at: (call, g) for (at, (call, _)), g in zip(varied.items(), gradients)}


def check(calls):
    """Asserts that the values, the dtypes and the gradients are PyTorch's."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results, weights, gradients = in_pytorch(calls)
        model = from_torch(Calls(calls))

        def run(arrays, cotangents):
            def forward(*chosen):
                flat = iter((dict(enumerate(arrays)) | dict(zip(gradients, chosen))).values())
                found = [y for ys in model([[next(flat) for _ in c.tensors] for c in calls]) for y in ys]
                return [found[at] for at in weights], found

            _, pull_back, found = jax.vjp(forward, *(arrays[at] for at in gradients), has_aux=True)
            return [*found, *pull_back(cotangents)]

        given = [as_array(x) for call in calls for x in call.tensors], [*map(as_array, weights.values())]
        try:
            found = jax.jit(run)(*given)
        except jax.errors.ConcretizationTypeError:  # a shape depends on values
            found = run(*given)
    for at, (got, (call, want)) in enumerate(zip(found, [*results, *gradients.values()], strict=True)):
        what = f"{'the result' if at < len(results) else 'a gradient'} of {call}"
        assert (got.shape, got.dtype) == (tuple(want.shape), jax_dtype(want.dtype)), what
        if not jnp.issubdtype(got.dtype, jnp.inexact):
            np.testing.assert_array_equal(got, to_numpy(want, what), what)
            continue
        try:
            assert_close(got, want, want.dtype, what)
        except AssertionError:
            if want.dtype != torch.float32:
                raise
            # PyTorch's own rounding may be the larger, as in a layer norm of one element.
            precise, _, slopes = in_pytorch(calls, precise=True)
            assert_close(got, [*precise, *slopes.values()][at][1], want.dtype, what)


def assert_close(got, want, dtype, what):
    """Relative to the largest element, if that is not far above the others."""
    want = want.detach().clone().resolve_conj()
    want = want.numpy() if want.is_complex() else want.double().numpy()
    sizes, tolerance = np.abs(want[np.isfinite(want)]), TOLERANCES.get(dtype, 1e-4)
    scale = max(min(sizes.max(), 10 * np.median(sizes)), 0.1) if sizes.size else 0
    np.testing.assert_allclose(np.asarray(got, want.dtype), want, tolerance, tolerance * scale, err_msg=what)
