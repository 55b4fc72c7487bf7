"""Letting `jax.set_mesh` and `jax.get_mesh` work under a mode, which JAX takes for a transformation.

They ask the object that holds the current trace whether that is the evaluating one. While some mode is
entered, that object has a subclass which gives those two another answer.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

from jax._src import core, sharding_impls

_ASKING = (sharding_impls.set_mesh.__init__.__code__, sharding_impls.get_mesh.__code__)
_JAXS: Any = type(core.trace_ctx)
_lock = threading.Lock()
_users = 0


class _Context(_JAXS):
    __slots__ = ()

    def is_top_level(self) -> bool:
        if getattr(self.trace, "concrete", False) and sys._getframe(1).f_back.f_code in _ASKING:  # type: ignore[union-attr]
            return self.axis_env is core.top_axis_env
        return _JAXS.is_top_level(self)  # type: ignore[no-any-return]


@contextlib.contextmanager
def allowing_meshes() -> Iterator[None]:
    _count(1)
    try:
        yield
    finally:
        _count(-1)


def _count(step: int) -> None:
    global _users
    with _lock:
        _users += step
        core.trace_ctx.__class__ = _Context if _users else _JAXS
