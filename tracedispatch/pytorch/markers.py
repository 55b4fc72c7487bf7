"""PyTorch operators of our own, which carry into an exported graph what export would otherwise drop."""

from __future__ import annotations

from typing import Any

import torch

_library = torch.library.Library("tracedispatch", "DEF")


def _marker(schema: str) -> Any:
    """It returns new tensors like its first argument. It is only ever run on fake tensors."""
    name = _library.define(schema)
    like = lambda x, *_: [*map(torch.empty_like, x)] if isinstance(x, list) else torch.empty_like(x)
    _library.impl(name, like, "Meta")
    return getattr(torch.ops.tracedispatch, name).default


stop_gradient = _marker("stop_gradient(Tensor x) -> Tensor")
straight_through = _marker("straight_through(Tensor old, Tensor new) -> Tensor")
"""The values of `new`, with the gradient going to `old`."""
cotangent = _marker("cotangent(Tensor output) -> Tensor")
"""Stands for the gradient of a result of a `torch.autograd.Function`."""
with_backward = _marker(
    "with_backward(Tensor output, Tensor[] inputs, Tensor cotangent, Tensor[] gradients) -> Tensor"
)
"""`output`, whose `cotangent` gives the `gradients` of the `inputs`."""
without_backward = _marker("without_backward(Tensor output, Tensor[] inputs, str why) -> Tensor")
"""`output`, which it is an error to differentiate."""
tap = _marker("tap(Tensor[] tensors, int number) -> Tensor[]")
"""A module's inputs or outputs, for `td.capture` and `td.patch`."""
