"""`td.quantize`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tracedispatch._jax import core
from tracedispatch.dispatch.values import Value
from tracedispatch.display.reports import Column, Report, Table
from tracedispatch.display.units import counted, size
from tracedispatch.nn.products.int4 import PER_WORD
from tracedispatch.weights.finding import Copy, Names, Reporter, Weight, bytes_in, show
from tracedispatch.weights.int4 import Int4, stored_order, to_int4
from tracedispatch.weights.int8 import to_int8
from tracedispatch.weights.placement import placed, sharding_of
from tracedispatch.weights.roles import Shape, Use, axes, long_axes, of_matrix, swapped
from tracedispatch.weights.rotated import block_for, to_rotated
from tracedispatch.weights.uses import uses_of

_GROUP_SIZE = 32


def quantize(
    model: Any,
    /,
    *,
    bits: int = 8,
    activations: bool = False,
    group_size: int | None = None,
    modules: str | Sequence[str] | None = None,
    example: Any = None,
    report: Reporter | None = show,
) -> Any:
    """Return a copy of a model or of a pytree of weights, with its matrices stored in 8 or 4 bits.

    An NNX model is called as before. Any other tree is used under `td.jit` or `td.with_values`. If no weight
    would change, this raises a `ValueError`.

    Args:
        activations: Whether each matmul with such a weight also rounds its input to int8 as it runs, and
            multiplies integers. That is quicker on many rows, and needs no calibration data. Only for 8 bits.
        group_size: With 4 bits, how many weights share a scale and an offset: a multiple of 8, by default 32.
        modules: Names of the modules to quantize, or globs of their paths. By default, all matrices are.
        example: As for `td.lora`. It shows along which axes the scales are best placed, and is never needed.
        report: A function that gets the table of changed and skipped weights. The default prints the table,
            and None prints nothing.
    """
    if type(bits) is not int or bits not in (4, 8):
        raise ValueError(f"bits must be 8 or 4, got {bits!r}.")
    if type(activations) is not bool:
        raise ValueError(f"activations must be True or False, got {activations!r}.")
    if activations and bits != 8:
        raise ValueError("activations=True is for bits=8. With 4 bits, matmuls keep their inputs as floats.")
    if group_size is not None and bits != 4:
        raise ValueError("group_size is for bits=4. In 8 bits, each row and each column has a scale.")
    if group_size is not None and (type(group_size) is not int or group_size < 1 or group_size % PER_WORD):
        raise ValueError(f"group_size must be a positive multiple of {PER_WORD}, got {group_size!r}.")
    copy, holders, changed, skipped = Copy(model), dict[Names, Any](), [], []
    chosen, uses, made = copy.chosen_paths(modules), uses_of(copy, example), dict[Any, Any]()
    shapes = {weight.path: weight.shape for weight in copy.parameters}
    for weight in copy.parameters:
        value, use = weight.value, uses[weight]
        places = [place for place in weight.places if place.path in chosen]
        if not (reason := _why_not(weight, use) if places else "not chosen"):
            convert = _converter(weight, use, shapes, bits, activations, group_size or _GROUP_SIZE)
            abstract = jax.eval_shape(convert, value)
            reason = "too small to gain" if bytes_in(abstract) >= bytes_in(value) else None
        if reason:
            skipped.append((weight.path, str([*weight.shape]), bytes_in(value), reason))
            continue
        if is_new := (key := (id(value), use)) not in made:  # two variables may hold one array
            made[key] = _placed_as(
                abstract if type(value) is jax.ShapeDtypeStruct else convert(value), sharding_of(value)
            )
        holder, is_variable = weight.holding(made[key]), weight.variable is not None
        holders |= {place.names: holder for place in (weight.places if is_variable else places)}
        for place in places[:1] if is_variable else places:
            sizes = (bytes_in(value), bytes_in(abstract)) if is_new and place is places[0] else (0, 0)
            changed.append((place.path, str([*weight.shape]), *sizes))
    if not changed:
        reasons = ", ".join(dict.fromkeys(row[-1] for row in skipped))
        raise ValueError(
            f"td.quantize would change nothing: each weight of this {type(model).__name__} is {reasons}."
            if skipped
            else f"td.quantize found no weights in this {type(model).__name__}. Pass its parameters."
        )
    if report is not None:
        report(
            _report(
                f"int{bits}{', with int8 activations' * activations}",
                changed,
                sorted(skipped, key=lambda row: -row[2]),
            )
        )
    return copy.with_places(holders)


def _placed_as(quantized: Any, sharding: Any) -> Any:
    """With its arrays placed as a weight of this sharding is."""
    order = stored_order(quantized.roles) if isinstance(quantized, Int4) else range(quantized.ndim)
    return jax.tree.map(lambda array: placed(array, sharding, order), quantized)


def _why_not(weight: Weight, use: Use) -> str | None:
    if isinstance(value := weight.value, Value):
        return f"already a {type(value).__name__}"
    if use.why_no_matrix:
        return use.why_no_matrix
    if value.dtype.itemsize == 1:
        return "already in 8 bits"
    has_values = type(value) is core.ConcreteArray or core.is_numpy(value)
    return "not finite" if has_values and core.is_evaluating() and not jnp.isfinite(value).all() else None


def _converter(
    weight: Weight, use: Use, shapes: dict[str, Shape], bits: int, activations: bool, group_size: int
) -> Callable[[Any], Any]:
    """Where the roles are unknown, the scales go where they usually serve. The result is right anyway."""
    shape, roles = weight.shape, use.roles
    if bits == 8:
        if roles is None:
            groups = [[axis] for axis in range(_looks_stacked(weight.path, shapes), len(shape))][::-1]
        else:
            groups = [axes(roles, "o"), axes(roles, "i")]
        convert = functools.partial(to_rotated, blocks=_blocks(shape, use, groups)) if activations else None
        # A weight with four axes is a convolution's, which would have to undo the rotation on each call.
        convert = convert if convert and sum(map(len, groups)) < 4 else to_int8
        return functools.partial(convert, groups=tuple(map(tuple, groups)))
    if (roles := roles or of_matrix(shape)) is None:
        inner = long_axes(shape)[_looks_stacked(weight.path, shapes) : -1]
        at = max(inner[::-1], key=lambda axis: min(shape[axis], group_size))
        roles = "s" * at + "i" + "o" * (len(shape) - at - 1)
    if use.is_table and _longest(roles, "i", shape) < _longest(roles, "o", shape):
        roles = swapped(roles)  # a group within one entry, which is also what a tied output layer sums over
    at = _longest(roles, "i", shape)
    return functools.partial(to_int4, roles=f"{roles[:at]}g{roles[at + 1 :]}", group_size=group_size)


def _blocks(shape: Shape, use: Use, groups: list[list[int]]) -> tuple[int, ...]:
    """Rotate the axis that a matmul sums over. Where that is unknown, rotate one on each side.

    A table is rotated within its entries, so a lookup reads only its own. A tied output layer sums over them.
    """
    best = lambda side: max(side, key=lambda axis: (block_for(shape[axis]), shape[axis], axis))
    first, others = groups[0], [axis for group in groups[1:] for axis in group]
    sides = [others] if use.roles else [first, others]
    if use.is_table:  # the roles may be those of a tied output layer, whose outputs are the entries
        sides = [max(first, others, key=lambda side: max(side, default=-1))]
    chosen = [best(side) for side in sides if side]
    return tuple(block_for(size) if axis in chosen else 1 for axis, size in enumerate(shape))


def _longest(roles: str, role: str, shape: Shape) -> int:
    return max(axes(roles, role)[::-1], key=shape.__getitem__)


def _looks_stacked(path: str, shapes: dict[str, Shape]) -> bool:
    """Whether a weight seems a stack of layers, such as a kernel [12, 512, 512] beside a bias [12, 512].

    In a stack, all the weights of the nearest module that has several share their leading size.
    """
    around, others = path, [shapes[path]]
    while around and len(others) < 2:
        around = around.rpartition("/")[0]
        others = [shape for each, shape in shapes.items() if not around or each.startswith(around + "/")]
    is_alike = len({shape[:1] for shape in others}) == 1 and min(map(len, others)) >= 2
    return is_alike and len(shapes[path]) >= 3


def _report(form: str, changed: Sequence[Any], skipped: Sequence[Any]) -> Report:
    before, after = (sum(row[at] for row in changed) + sum(row[2] for row in skipped) for at in (2, 3))
    names = [Column("weight"), Column("shape")]
    parts: list[Any] = [
        f"{counted(len(changed), 'weight')} in {form}, {len(skipped):,} skipped: "
        f"{size(before)} to {size(after)}.",
        Table("Changed", [*names, Column("before", size, True), Column("after", size)], changed, 6),
        Table("Skipped", [*names, Column("bytes", size), Column("because")], skipped, 4),
    ]
    return Report(parts if skipped else parts[:2])
