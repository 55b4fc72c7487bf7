"""JAX's `Traced`, `Lowered` and `Compiled`, for a flat program that stands for a whole call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jax import stages

T = TypeVar("T")
Adapter = Callable[[Callable[..., Sequence[Any]], tuple[Any, ...], dict[str, Any]], Any]
"""Makes a call of the function by way of the flat executable."""


def _recast(stage: Any, cls: type[T], **attributes: Any) -> T:
    new = object.__new__(cls)
    for name in type(stage).__slots__:
        if hasattr(stage, name):
            setattr(new, name, getattr(stage, name))
    vars(new).update(vars(stage) if hasattr(stage, "__dict__") else {}, _flat=stage, **attributes)
    return new


class Compiled(stages.Compiled):
    _flat: Any
    _adapter: Adapter

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._adapter(self._flat, args, kwargs)


class Lowered(stages.Lowered):
    _flat: Any
    _adapter: Adapter

    def compile(self, *args: Any, **kwargs: Any) -> Compiled:
        return _recast(self._flat.compile(*args, **kwargs), Compiled, _adapter=self._adapter)


class Traced(stages.Traced):
    _flat: Any
    _adapter: Adapter
    _for_platforms: Callable[[Sequence[str]], Any]

    def lower(self, *, lowering_platforms: Any = None, **options: Any) -> Lowered:  # type: ignore[override]
        flat = self._for_platforms(lowering_platforms) if lowering_platforms else self._flat
        lowered = flat.lower(lowering_platforms=lowering_platforms, **options)
        return _recast(lowered, Lowered, _adapter=self._adapter)


def traced(flat: Any, for_platforms: Callable[[Sequence[str]], Any], adapter: Adapter) -> Traced:
    """`flat`, made so that its executable takes the function's own arguments."""
    return _recast(flat, Traced, _adapter=adapter, _for_platforms=for_platforms)
