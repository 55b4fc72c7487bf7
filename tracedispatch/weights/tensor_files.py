"""Reading and writing safetensors files, for arrays of any layout, sharding and dtype."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from tracedispatch._jax import core

_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000  # the format's own limit


def on_host(array: Any, name: str) -> np.ndarray:
    """In row-major order, since safetensors writes an array's bytes as they lie."""
    if isinstance(array, (core.Tracer, jax.ShapeDtypeStruct)):
        raise TypeError(f"{name} has no values to save. Save a real model, outside of any transformation.")
    if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
        array = multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array, order="C")


def write(path: Path, tensors: Mapping[str, np.ndarray], metadata: dict[str, str]) -> None:
    import safetensors.numpy

    path.touch()
    mode = path.stat().st_mode  # safetensors would leave the file readable by its owner alone
    try:
        safetensors.numpy.save_file(dict(tensors), path, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(f"{path.name} could not be written: {error}") from None
    path.chmod(mode)
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def by_one_process(name: str) -> Iterator[bool]:
    """Gives whether this process of a job is the one that writes. All of them leave once it has."""
    try:
        yield jax.process_index() == 0
    finally:
        if jax.process_count() > 1:
            multihost_utils.sync_global_devices(name)


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """The file, whose tensors are read one at a time."""
    import safetensors

    path.open("rb").close()  # for Python's own error if it is missing or a folder
    try:
        file = safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} {_damage(path) or f'is not a safetensors file: {error}'}.") from None
    with file:
        yield file


def _damage(path: Path) -> str | None:
    """Where a file is cut off. safetensors says only that its header does not fit."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(_LENGTH_BYTES + 1)
        length = int.from_bytes(start[:_LENGTH_BYTES], "little")
        if start.startswith(b"version h"):
            return "is a Git LFS pointer, and not the file itself"
        if start[_LENGTH_BYTES:] not in (b"{", b"") or (length > _LONGEST_HEADER and size >= _LENGTH_BYTES):
            return None
        if size < _LENGTH_BYTES + length:
            return f"is truncated: it ends within its header, after {size:,} bytes"
        try:
            header = json.loads(start[_LENGTH_BYTES:] + file.read(max(length - 1, 0)))
            ends = sorted(
                (x["data_offsets"][1], name) for name, x in header.items() if name != "__metadata__"
            )
        except (ValueError, KeyError, TypeError, IndexError):
            return None
    for end, name in ends:
        if _LENGTH_BYTES + length + end > size:
            whole = _LENGTH_BYTES + length + ends[-1][0]
            return f"is truncated: it has {size:,} of {whole:,} bytes, and the first tensor cut off is {name}"
    return None
