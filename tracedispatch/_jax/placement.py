"""Keeping a program for several devices on them while it is run one operator at a time.

A compiled program has one set of devices. Run on their own, `new_ref` and callbacks commit their results to
a single device, or give them a sharding that later operators refuse. So these are put on the program's mesh.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax._src import sharding_impls
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tracedispatch._jax.core import ConcreteArray, eval_trace, set_current_trace

COMMITTING = frozenset({"new_ref", "pure_callback", "io_callback"})


class _Thread(threading.local):
    mesh: Mesh | None = None


_thread = _Thread()


def find_mesh(items: Iterable[Any]) -> Mesh | None:
    """The first mesh of several devices among arrays, shardings, meshes and tuples of them."""
    for item in items:
        if isinstance(item, tuple):
            found = find_mesh(item)
        else:
            item = item.sharding if type(item) is ConcreteArray else item
            found = item.mesh if isinstance(item, NamedSharding) else item
        if isinstance(found, Mesh) and found.size > 1:
            return found
    return None


@contextmanager
def running_on(mesh: Mesh | None) -> Iterator[None]:
    before = _thread.mesh
    _thread.mesh = before or mesh
    try:
        yield
    finally:
        _thread.mesh = before


def on_the_mesh(values: Sequence[Any], neighbours: Sequence[Any]) -> list[Any]:
    """`values`, replicated on the mesh of `neighbours` or of the running program, unless they are on it."""
    mesh = find_mesh(neighbours) or _thread.mesh
    if mesh is None:
        return list(values)

    def placed(value: Any) -> Any:
        if not isinstance(value, (ConcreteArray, np.ndarray)) or find_mesh([value]):
            return value
        everywhere = NamedSharding(mesh, PartitionSpec())
        on_one_device = isinstance(value, np.ndarray) or len(value.sharding.device_set) == 1
        with set_current_trace(eval_trace):
            return jax.device_put(value if on_one_device else np.asarray(value), everywhere)

    return [placed(value) for value in values]


def is_on_one_device(sharding: Any) -> bool:
    """The public name of this class is deprecated, and older versions lack the function that replaces it."""
    return isinstance(sharding, sharding_impls.SingleDeviceSharding)
