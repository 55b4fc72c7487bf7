"""The flat dict of a model's factors, and how its names and shapes say what each pair means.

A pair is named `<path>/down` and `<path>/up`. The paths of a weight that is tied in a plain tree are joined
by `=`. An NNX variable needs only one of its paths; if the factors are for just some of them, those end in
`=`. The roles of the axes follow from the shapes. Where the shapes allow other roles, as they do for a weight
[8, 8, 8] with the roles "oio", the name ends in `@oio`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tracedispatch.weights.adapted import LoRA, fits
from tracedispatch.weights.finding import Copy, Place, Weight
from tracedispatch.weights.layers import described, is_pytorch
from tracedispatch.weights.roles import Shape


class ScaledFactors(dict[str, Any]):
    """Factors that remember each pair's `alpha / rank`, through `jax.tree.map` and Optax too."""

    def __init__(self, factors: Any = (), scales: tuple[tuple[str, float], ...] = ()) -> None:
        super().__init__(factors)
        self.scales = scales

    def copy(self) -> ScaledFactors:
        return ScaledFactors(self, self.scales)

    def __or__(self, other: Any) -> ScaledFactors:  # type: ignore[override]
        return ScaledFactors({**self, **other}, self.scales)


jax.tree_util.register_pytree_with_keys(
    ScaledFactors,
    lambda x: ([(jax.tree_util.DictKey(name), x[name]) for name in sorted(x)], (tuple(sorted(x)), x.scales)),
    lambda static, arrays: ScaledFactors(zip(static[0], arrays), static[1]),
)


class Pair(NamedTuple):
    """The factors for one weight, at some of its places."""

    weight: Weight
    places: Sequence[Place]
    down: Any
    up: Any
    roles: str
    scale: float | None = None


def name_of(weight: Weight, value: LoRA) -> str:
    unties = getattr(weight.holder, "unties", False)
    paths = [
        place.path for place in (weight.places if weight.variable is None or unties else weight.places[:1])
    ]
    is_implied = _implied_roles(weight, weight.places[0], value.down.shape, value.up.shape) == value.roles
    return "=".join(paths) + "=" * unties + ("" if is_implied else f"@{value.roles}")


def _implied_roles(weight: Weight, place: Place, down: Shape, up: Shape) -> str | None:
    """The first roles that these shapes fit: PyTorch's, a split into leading and trailing axes, any other."""
    count = weight.ndim
    splits = (
        "s" * stack + "i" * at + "o" * (count - stack - at)
        for stack in (0, 1)
        for at in range(1, count - stack)
    )
    told = described(place.layer, place.names[-1], weight.shape).roles if is_pytorch(place.layer) else None
    others = map("".join, itertools.product("ios", repeat=count))
    return next(
        (
            roles
            for roles in itertools.chain([told] if told else [], splits, others)
            if fits(roles, weight.shape, down, up)
        ),
        None,
    )


def pairs_in(copy: Copy, factors: Mapping[str, Any]) -> Iterator[Pair]:
    if not isinstance(factors, Mapping):
        raise TypeError(f"factors= takes a dict from td.lora_factors, got a {type(factors).__name__}.")
    if not factors:
        raise ValueError("These factors do not fit: they are empty.")
    # A parameter has the last word, since Linen's other collections may have arrays at the same paths.
    ordered = sorted(copy.weights, key=lambda weight: weight.is_parameter)
    known = {place.path: (weight, place) for weight in ordered for place in weight.places}
    scales = dict(getattr(factors, "scales", ()))
    for key in factors:
        name, _, part = str(key).rpartition("/")
        paths, _, roles = (name, "", "") if name in known or "@" not in name else name.rpartition("@")
        found = [
            known.get(path) for path in ([paths] if paths in known else paths.removesuffix("=").split("="))
        ]
        if (
            part not in ("down", "up")
            or not all(found)
            or not {f"{name}/down", f"{name}/up"} <= factors.keys()
        ):
            raise ValueError(
                f"These factors do not fit: {key!r} is not one of a pair for a weight of this model."
            )
        if part == "up":
            continue
        down, up = factors[f"{name}/down"], factors[f"{name}/up"]
        named = [*filter(None, found)]
        for weight, place in named:
            shapes = np.shape(down), np.shape(up)
            own = roles or _implied_roles(*named[0], *shapes)
            is_pair = (
                own and len(own) == weight.ndim and {"i", "o"} <= {*own} and fits(own, weight.shape, *shapes)
            )
            if not own or not is_pair or weight.why_no_matrix in ("not floating-point", "a vector"):
                raise ValueError(
                    f"The factors for {place.path} have the shapes {shapes[0]} and {shapes[1]}, which do not "
                    f"make its {weight.shape}."
                )
            yield Pair(
                weight,
                [place] if weight.variable is None or "=" in paths else weight.places,
                down,
                up,
                own,
                scales.get(name),
            )
