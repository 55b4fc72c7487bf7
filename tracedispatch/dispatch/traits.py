"""What the engines and the tools need to know of an operator. Each operator's home declares it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from tracedispatch._jax.core import Aval

Flops = Callable[[Sequence[Aval], Sequence[Aval], dict[str, Any]], float | None]
"""From the types of a call's arrays and results, and its params. A multiply-add is 2."""


class Traits(NamedTuple):
    autocast: Literal["low", "float32", "parts"] | None = None
    """Whether autocast runs it in the low precision or in float32, or casts each of its parts."""
    cast_arrays: int | None = None
    """How many of its first arrays autocast casts, unless all."""
    keeps_precision: Callable[[Sequence[Any], dict[str, Any]], bool] | None = None
    """From a call's arguments and params, whether autocast must leave it alone after all."""
    backward: str | None = None
    """The name of the operator that is its backward pass."""
    pointwise: bool = False
    """Whether it is cheap enough to compute again, rather than to save."""
    row_axes: int | None = None
    """If it takes each row of a batch on its own: how many of its result's last axes a row has."""
    matmul: bool = False
    """Whether its time goes by its FLOPs, and not by the size of its result."""
    flops: Flops | None = None
    """Without it, a composite costs what its decomposition does."""
    begins_at: frozenset[str] = frozenset()
    """If it is recognised only for a formula's sake: the primitives that it begins with."""
    function: Callable[..., Any] | None = None
    """The function of JAX's by which a gradient table may name it."""
    pytorch: str = ""
    """PyTorch's other names for it, which a backend file may use."""
    samples: Callable[[], Iterable[Callable[[], Any]]] | None = None
    """Gives functions that call it, on which `td.check_backend` tries a kernel."""


_NONE = Traits()
_declared: dict[str, Traits] = {}


def declare(*names: str, **traits: Any) -> None:
    for name in names:
        _declared[name] = traits_of(name)._replace(**traits)


def traits_of(name: str) -> Traits:
    return _declared.get(name, _NONE)


def all_traits() -> Iterable[tuple[str, Traits]]:
    return _declared.items()
