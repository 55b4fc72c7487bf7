"""The options of `td.jit` that say how a graph is compiled."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal

import jax

from tracedispatch.dispatch.keys import Key, backend_for
from tracedispatch.rewrite.rewrite import Rewrite


class FallbackError(RuntimeError):
    """A function under `td.jit(strict=True)` cannot be compiled as a whole."""

    @staticmethod
    def _of(name: str, fallback: str) -> FallbackError:
        return FallbackError(f"td.jit({name}) is strict, but would have to {fallback}.")


class MemoryLimitError(RuntimeError):
    """A function cannot keep to the `memory_limit` that `td.jit` was given.

    Attributes:
        least: The lowest peak that was reached, in bytes. None if the function is not compiled.
    """

    def __init__(self, message: str, least: int | None = None) -> None:
        super().__init__(message)
        self.least = least


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompileOptions:
    for_xla: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The options that are passed to `jax.jit` unchanged, such as `compiler_options`."""
    optimize: bool | Literal["all"] = True
    strict: bool = False
    tune: bool = False
    rewrites: tuple[Rewrite, ...] = ()
    memory_limit: int | None = None
    shard: bool | tuple[Any, ...] = False
    """The devices over which shardings are to be chosen, or True for all of them."""

    @property
    def needs_graphs(self) -> bool:
        """Whether an option works only on graphs, so that the function may never fall back to eager JAX."""
        return bool(self.rewrites) or self.memory_limit is not None or bool(self.shard)

    @property
    def device(self) -> Any:
        """The device asked for with `device=` or `backend=`, if one is."""
        backend = self.for_xla.get("backend")
        return self.for_xla.get("device") or (jax.local_devices(backend=backend)[0] if backend else None)

    @property
    def devices(self) -> tuple[Any, ...]:
        """Those of `shard`. There are none without that option."""
        return tuple(jax.devices()) if self.shard is True else self.shard or ()

    def tuning_device(self, backend: Key) -> Any:
        """Where a backend's kernels are timed. None without `tune`, or if there is no such device."""
        if not self.tune:
            return None
        for each in (self.device, *jax.local_devices()):
            if each and backend_for(each.platform) is backend:
                return each
        # JAX_PLATFORMS may leave the CPU out, but then no program is compiled for it.
        return jax.local_devices(backend="cpu")[0] if backend is Key.CPU else None
