"""Comparing a converted model with the PyTorch module that it came from."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from torch.nn.attention import SDPBackend, sdpa_kernel

import tracedispatch as td
from tracedispatch.pytorch import containers
from tracedispatch.pytorch.tensors import jax_dtype, to_numpy


def arrays(tree):
    return jax.tree.map(lambda x: jnp.asarray(to_numpy(x, "x")) if torch.is_tensor(x) else x, tree)


class Lambda(torch.nn.Module):
    """A module whose forward pass is `fn(self, ...)`, with these submodules, parameters and buffers."""

    def __init__(self, fn, **parts):
        super().__init__()
        self.fn = fn
        for name, part in parts.items():
            is_buffer = type(part) is torch.Tensor
            self.register_buffer(name, part) if is_buffer else setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.fn(self, *args, **kwargs)


def function(fn):
    return Lambda(lambda self, *args, **kwargs: fn(*args, **kwargs))


def leaves(result):
    return containers.flatten(result, lambda x: isinstance(x, (torch.Tensor, jax.Array)))[0]


def assert_close(got, want, what="", tolerance=1e-4, floor=0.0):
    """To within `tolerance` of the largest element, or of `floor` if that is more."""
    assert (got.shape, got.dtype) == (tuple(want.shape), jax_dtype(want.dtype)), what
    want = to_numpy(want, what).astype(np.float64)
    scale = np.abs(want[np.isfinite(want)]).max(initial=floor)
    np.testing.assert_allclose(np.asarray(got, np.float64), want, 0, tolerance * scale, err_msg=what)


def by_name(state):
    return {".".join(path): variable[...] for path, variable in nnx.to_flat_state(state)}


def assert_agrees(module, *args, wrap=td.jit, **kwargs):
    """Every result, and the gradients of a random sum of the results for all parameters and float inputs."""
    model = td.from_torch(module)
    given = arrays((args, kwargs))
    inputs = [x for x in jax.tree.leaves((args, kwargs)) if torch.is_tensor(x)]
    floats = [at for at, x in enumerate(inputs) if x.is_floating_point()]
    tracked = lambda x: x.requires_grad_().clone() if torch.is_tensor(x) and x.is_floating_point() else x
    args, kwargs = jax.tree.map(tracked, (args, kwargs))
    # PyTorch's fused kernel has a wrong gradient for a row whose keys are all hidden by a finite bias.
    with sdpa_kernel(SDPBackend.MATH):
        result = module(*args, **kwargs)
    wanted = leaves(result)
    scored = [at for at, y in enumerate(wanted) if y.is_floating_point() and y.isfinite().all()]
    weights = [torch.randn(wanted[at].shape) for at in scored]
    total = sum((wanted[at] * weight).sum() for at, weight in zip(scored, weights))
    if torch.is_tensor(total) and total.requires_grad:
        total.backward()
    flat, tree = jax.tree.flatten(given)
    places = [at for at, x in enumerate(flat) if isinstance(x, jax.Array)]
    varied, weights = [places[at] for at in floats], arrays(weights)

    def loss(model, chosen, others):
        args, kwargs = tree.unflatten((dict(enumerate(flat)) | others | dict(zip(varied, chosen))).values())
        result = model(*args, **kwargs)
        found = leaves(result)
        return sum((found[at] * weight).sum() for at, weight in zip(scored, weights)) + 0.0, (result, found)

    others = {at: flat[at] for at in places if at not in varied}
    run = wrap(nnx.grad(loss, argnums=(0, 1), has_aux=True))
    (slopes, of_inputs), (got, found) = run(model, [flat[at] for at in varied], others)
    assert type(got) is type(result) or torch.is_tensor(result)
    for at, (x, y) in enumerate(zip(found, wanted, strict=True)):
        assert_close(x, y, f"result {at}")
    gradient = lambda x: torch.zeros_like(x) if x.grad is None else x.grad
    parameters = dict(module.named_parameters(remove_duplicate=False))
    # A gradient that is zero in theory, as a key's bias has, is rounding error of the size of the others.
    floor = 0.01 * max((float(gradient(x).abs().max()) for x in parameters.values()), default=0)
    assert len(by_name(slopes)) == len([*module.parameters()])
    for name, slope in by_name(slopes).items():
        assert_close(slope, gradient(parameters[name]), f"the gradient of {name}", floor=floor)
    for at, slope in zip(floats, of_inputs):
        assert_close(slope, gradient(inputs[at]), f"the gradient of input {at}")
    return model
