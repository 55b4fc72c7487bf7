"""What the passes and the tools need to know of an operator. It is declared beside the operator, in `nn`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from tracedispatch._jax.core import Aval
from tracedispatch.dispatch.axes import Rule

Flops = Callable[[Sequence[Aval], Sequence[Aval], dict[str, Any]], float | None]
"""From the types of a call's arrays and results, and its params. A multiply-add is 2."""


class Traits(NamedTuple):
    autocast: Literal["low", "float32", "parts"] | None = None
    """Whether autocast runs it in the low precision or in float32, or casts each of its parts."""
    cast_arrays: int | None = None
    """How many of its first arrays autocast casts. None is for all of them."""
    keeps_precision: Callable[[Sequence[Any], dict[str, Any]], bool] | None = None
    """From a call's arguments and params, whether autocast must leave it alone after all."""
    backward: str | None = None
    """The name of the operator that is its backward pass."""
    pointwise: bool = False
    """Whether it is cheap enough to compute again, rather than to save."""
    axes: Rule | None = None
    """How its axes flow. Without it, padding, chunking and sharding use a composite's decomposition."""
    matmul: bool = False
    """Whether its time goes by its FLOPs, and not by the size of its result."""
    flops: Flops | None = None
    """Without it, a composite costs what its decomposition does."""
    traffic: Literal["all", "slice", "none"] = "all"
    """Whether it reads all of its operands, or only as much as it returns, or moves no data at all."""
    begins_at: frozenset[str] = frozenset()
    """If a composite is recognised only for its gradient formula: the primitives that it starts with."""
    function: Callable[..., Any] | None = None
    """The function of JAX's by which a gradient table may name it."""
    pytorch: str = ""
    """PyTorch's other names for it, which a backend file may use."""
    samples: Callable[[], Iterable[Callable[[], Any]]] | None = None
    """Gives functions that call it, on which `td.check_backend` tries a kernel."""
    trial_inputs: Callable[[Sequence[Aval], dict[str, Any], bool], Iterable[list[Any]]] | None = None
    """From a call's types and params, the arrays on which tuning tries a kernel, if random ones will not do.

    With the last argument true they are for checks, and may be smaller. Otherwise the first is timed.
    """


_NONE = Traits()
_declared: dict[str, Traits] = {}


def declare(*names: str, **traits: Any) -> None:
    for name in names:
        _declared[name] = traits_of(name)._replace(**traits)


def primitives(*groups: str) -> list[str]:
    """The names of the operators for JAX's primitives: "add sub" gives "lax::add" and "lax::sub"."""
    return [f"lax::{name}" for group in groups for name in group.split()]


def axis_rule(*groups: str) -> Callable[[Rule], Rule]:
    """Decorator that declares a function as the `axes` of these primitives."""

    def register(rule: Rule) -> Rule:
        declare(*primitives(*groups), axes=rule)
        return rule

    return register


def traits_of(name: str) -> Traits:
    return _declared.get(name, _NONE)


def all_traits() -> Iterable[tuple[str, Traits]]:
    return _declared.items()
