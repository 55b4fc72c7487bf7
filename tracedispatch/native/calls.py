"""Loading the library that suits this processor, and calling its kernels through `jax.ffi`."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tracedispatch._jax import core

SETTING = "TRACEDISPATCH_NATIVE"
TARGET_PREFIX = "tracedispatch_"
REAL = (np.dtype(jnp.float32), np.dtype(jnp.bfloat16))


class Kernels:
    """One library. Loading it runs its code, so the processor must have its instruction set."""

    def __init__(self, instruction_set: str, path: Path) -> None:
        self.instruction_set = instruction_set
        self._library = ctypes.CDLL(str(path))
        self._registered: set[str] = set()

    def can_run(self, instruction_set: str) -> bool:
        return bool(self._library.tracedispatch_can_run(instruction_set.encode()))

    def gains_by_bfloat16(self) -> bool:
        return bool(self._library.tracedispatch_gains_by_bfloat16())

    def target(self, kernel: str) -> str:
        """All have one handler. Each gets a name of its own, which profiles show."""
        name = f"{TARGET_PREFIX}{kernel}_{self.instruction_set}"
        if name not in self._registered:
            handler = jax.ffi.pycapsule(self._library.tracedispatch_handler)
            jax.ffi.register_ffi_target(name, handler, platform="cpu")
            self._registered.add(name)
        return name


@functools.cache
def available() -> dict[str, Kernels]:
    """The libraries that are built and that this processor can run, the best first."""
    from tracedispatch.native import build

    paths = {name: build.LIBRARIES / file for name, file in build.file_names().items()}
    if not paths[build.BASELINE].exists():
        return {}
    baseline = Kernels(build.BASELINE, paths[build.BASELINE])
    return {
        name: Kernels(name, path) for name, path in paths.items() if path.exists() and baseline.can_run(name)
    }


@functools.cache
def chosen() -> Kernels | str:
    """The library in use, or why there is none."""
    if (wanted := os.environ.get(SETTING, "").strip().lower()) == "off":
        return f"{SETTING} is off"
    try:
        found = available()
    except OSError as error:
        return f"they cannot be loaded: {error}"
    if wanted and wanted not in found:
        raise ValueError(f"{SETTING} is {wanted!r}. Here it can be {' or '.join([*found, 'off'])}.")
    if not found:
        return "they are not built; install the package again where there is a C++ compiler"
    if not wanted and "avx512_bf16" in found and found["avx512_bf16"].gains_by_bfloat16():
        wanted = "avx512_bf16"
    return found[wanted or next(iter(found))]


def is_loaded() -> bool:
    return isinstance(chosen(), Kernels)


def has_wider_vectors() -> bool:
    """Whether the kernels use AVX-512, so that more calls are worth taking.

    XLA's own loops keep to 256 bits, the default of its flag `xla_cpu_prefer_vector_width`.
    """
    library = chosen()
    return isinstance(library, Kernels) and library.instruction_set.startswith(("avx512", "amx"))


def takes(*arrays: Any, dtypes: Sequence[Any] | None = REAL) -> bool:
    """Whether the kernels are there, and these arrays or types are whole, of known size, and not empty."""

    def fits(aval: Any) -> bool:
        is_sized = all(isinstance(size, int) and 0 < size < 2**31 for size in aval.shape)
        is_typed = isinstance(aval.dtype, np.dtype) and (dtypes is None or aval.dtype in dtypes)
        return is_sized and is_typed and not core.is_partitioned(aval)

    avals = (each if isinstance(each, core.ShapedArray) else core.typeof(each) for each in arrays)
    return all(map(fits, avals)) and is_loaded()


def call(
    kernel: str,
    results: Any,
    *arrays: Any,
    options: Sequence[int] = (),
    numbers: Sequence[float] = (),
    in_place: bool = False,
) -> Any:
    """Run the `TD_KERNEL` of this name. `results` is a `jax.ShapeDtypeStruct`, or a list of them.

    With `in_place`, the first result is in the first array's buffer. XLA copies that if it is still needed.
    """
    library = chosen()
    assert isinstance(library, Kernels)
    wanted, tree = jax.tree.flatten(results)
    shapes = [number for each in (*arrays, *wanted) for number in (len(each.shape), *each.shape)]
    # XLA would copy an array only to give its axes of size 1 other places in the layout. A flat one has none.
    flat = [jax.ShapeDtypeStruct((each.size,), each.dtype) for each in wanted]
    given = [*map(jnp.ravel, arrays)]
    if in_place:  # it would be copied before and after the call, if it had two shapes
        given[0], flat[0] = arrays[0], wanted[0]
    made = jax.ffi.ffi_call(library.target(kernel), flat, input_output_aliases={0: 0} if in_place else None)(
        *given,
        kernel=kernel,
        shapes=np.array(shapes, np.int64),
        options=np.array(options, np.int64),
        numbers=np.array(numbers, np.float64),
    )
    return tree.unflatten(each.reshape(like.shape) for each, like in zip(made, wanted))
