"""JAX's `Traced`, `Lowered` and `Compiled`, for a flat program that stands for a whole call."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jax import stages

T = TypeVar("T")
Adapter = Callable[[Callable[..., Sequence[Any]], tuple[Any, ...], dict[str, Any]], Any]
"""Makes a call of the function by way of the flat executable."""


def _recast(stage: Any, cls: type[T], **attributes: Any) -> T:
    new = object.__new__(cls)
    for name in (name for base in type(stage).__mro__ for name in getattr(base, "__slots__", ())):
        if hasattr(stage, name):
            setattr(new, name, getattr(stage, name))
    vars(new).update(getattr(stage, "__dict__", {}), _jaxs=stage, **attributes)
    return new


class Compiled(stages.Compiled):
    _jaxs: Any
    _adapter: Adapter

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        def flat(*arrays: Any) -> Sequence[Any]:
            args, kwargs = self.in_tree.unflatten(arrays)
            return self.out_tree.flatten_up_to(self._jaxs(*args, **kwargs))  # type: ignore[no-any-return]

        return self._adapter(flat, args, kwargs)


class Lowered(stages.Lowered):
    _jaxs: Any
    _adapter: Adapter

    def compile(self, *args: Any, **kwargs: Any) -> Compiled:
        return _recast(self._jaxs.compile(*args, **kwargs), Compiled, _adapter=self._adapter)


class Traced(stages.Traced):
    _jaxs: Any
    _adapter: Adapter
    _for_platforms: Callable[[Sequence[str]], Any]

    def lower(self, *, lowering_platforms: Any = None, **options: Any) -> Lowered:  # type: ignore[override]
        own = self._for_platforms(lowering_platforms) if lowering_platforms else self._jaxs
        lowered = own.lower(lowering_platforms=lowering_platforms, **options)
        return _recast(lowered, Lowered, _adapter=self._adapter)


def traced(trace: Callable[[Sequence[str]], Any], trees: tuple[Any, Any] | None, adapter: Adapter) -> Traced:
    """`trace(platforms)` is flat. Its stages get the `trees` of the arguments and the result, if given."""

    def shaped(platforms: Sequence[str]) -> Any:
        found = trace(platforms)
        if trees is not None:
            found = copy.copy(found)
            found._in_tree, found.out_tree = trees
        return found

    return _recast(shaped(()), Traced, _adapter=adapter, _for_platforms=shaped)
