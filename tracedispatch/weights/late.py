"""The modules that load Flax, imported at their first use, so that the package itself stays light."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["errors", "nnx", "variables"]


class _Late:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(self._name), name)


if TYPE_CHECKING:
    from flax import errors, nnx

    from tracedispatch.weights import variables
else:
    errors, nnx, variables = map(_Late, ("flax.errors", "flax.nnx", "tracedispatch.weights.variables"))
