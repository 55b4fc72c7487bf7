"""Defining an ATen operator from its decomposition into JAX."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from tracedispatch.dispatch.library import Library

REGISTERS_FOR_CALLER = True
F = TypeVar("F", bound=Callable[..., Any])

library = Library("aten")
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}
"""Those that come with the package, by the operator's name."""
_PLACEMENT = frozenset("layout device pin_memory non_blocking memory_format generator".split())
"""Arguments that say where and how a tensor is stored, which is for XLA to decide."""


def overload(name: str) -> Any:
    """PyTorch's operator with a name such as "add.Tensor"."""
    packet, _, which = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), which or "default")


def aten(names: str) -> Callable[[F], F]:
    """Decorator for the decomposition of these overloads. It gets the schema's arguments by position."""

    def define(fn: F) -> F:
        for name in names.split():
            op = library.define(str(overload(name)._schema))
            order = [each for each in op.schema.arguments if each.name not in _PLACEMENT]
            DECOMPOSITIONS[op.name] = library.decomposition(op)(_in_schema_order(fn, order))
        return fn

    return define


def _in_schema_order(fn: Callable[..., Any], order: list[Any]) -> Callable[..., Any]:
    def decomposition(*arrays: Any, **keywords: Any) -> Any:
        remaining = iter(arrays)
        return fn(*(next(remaining) if each.holds_arrays else keywords[each.name] for each in order))

    decomposition.__name__ = getattr(fn, "__name__", "decomposition")
    return decomposition
