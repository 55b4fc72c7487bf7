"""JAX's default random numbers: the Threefry-2x32 cipher with 20 rounds. A key is two 32-bit integers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .interface import Array

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def _encrypt(keys: Array, high: Any, low: Any) -> tuple[Array, Array]:
    schedule = [keys[..., 0], keys[..., 1], keys[..., 0] ^ keys[..., 1] ^ _PARITY]
    a, b = high + schedule[0], low + schedule[1]
    for step in range(1, 6):
        for rotation in _ROTATIONS[(step - 1) % 2]:
            a = a + b
            b = a ^ (b << rotation | b >> 32 - rotation)
        a, b = a + schedule[step % 3], b + schedule[(step + 1) % 3] + step
    return a, b


def _halves(numbers: Array) -> tuple[Array, Array]:
    return (numbers >> 32).astype(np.uint32), numbers.astype(np.uint32)


def _blocks(keys: Array, shape: Sequence[int]) -> tuple[Array, Array]:
    """Each key's encryption of the counters 0, 1, 2 and so on."""
    counters = np.arange(math.prod(shape), dtype=np.uint64).reshape(shape)
    return _encrypt(keys.reshape(*keys.shape[:-1], *[1] * len(shape), 2), *_halves(counters))


class Threefry:
    def random_seed(self, seeds: Array, /, *, impl: Any, **params: Any) -> Array:
        if impl.name != "threefry2x32":
            return NotImplemented
        return np.stack(_halves(seeds.astype(f"u{max(seeds.dtype.itemsize, 4)}").astype(np.uint64)), -1)

    def random_fold_in(self, keys: Array, data: Array, /, **params: Any) -> Array:
        return np.stack(_encrypt(keys, np.uint32(0), data.astype(np.uint32)), -1)

    def random_split(self, keys: Array, /, *, shape: Any, **params: Any) -> Array:
        return np.stack(_blocks(keys, shape), -1) if _counts_each_element() else NotImplemented

    def random_bits(self, keys: Array, /, *, bit_width: Any, shape: Any, **params: Any) -> Array:
        if not _counts_each_element():
            return NotImplemented
        a, b = _blocks(keys, shape)
        return a.astype(np.uint64) << 32 | b if bit_width == 64 else (a ^ b).astype(f"uint{bit_width}")


def _counts_each_element() -> bool:
    """JAX's default. Its older layout of the counters gives other numbers."""
    return bool(getattr(jax.config, "jax_threefry_partitionable", True))
