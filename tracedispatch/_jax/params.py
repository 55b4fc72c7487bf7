"""Reading the params of JAX's leaf primitives, whose names are JAX's to change. `bodies` reads the others."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from jax import lax

Params = dict[str, Any]
Ints = tuple[int, ...]
T = TypeVar("T")


def _reader(record: type[T]) -> Callable[[Params], T]:
    """A function that reads params into `record`, whose fields have the params' own names."""
    read = operator.itemgetter(*record._fields)  # type: ignore[attr-defined]
    return lambda params: record(*read(params))


class Matmul(NamedTuple):
    """Each pair has the axes of the left operand, then those of the right."""

    contracting: tuple[Ints, Ints]
    batch: tuple[Ints, Ints]


class Convolution(NamedTuple):
    window_strides: Ints
    padding: Any
    rhs_dilation: Ints
    lhs_dilation: Ints
    dimension_numbers: Any
    feature_group_count: int
    batch_group_count: int
    precision: Any
    preferred_element_type: Any


class Window(NamedTuple):
    dimensions: Ints
    strides: Ints
    padding: Any
    dilation: Ints
    base_dilation: Ints


class Gather(NamedTuple):
    dimension_numbers: Any
    slice_sizes: Ints
    mode: Any
    fill_value: Any


class Scatter(NamedTuple):
    dimension_numbers: Any
    mode: Any


class Sort(NamedTuple):
    dimension: int
    num_keys: int
    is_stable: bool


convolution, gather, scatter, sort = _reader(Convolution), _reader(Gather), _reader(Scatter), _reader(Sort)


def replacing(params: Params, record: Any) -> Params:
    """`params`, with the fields of a record that one of the readers here gave."""
    names = {"dimensions": "window_dimensions", "strides": "window_strides", "dilation": "window_dilation"}
    fields = {names.get(name, name): value for name, value in record._asdict().items()}
    return params | {name: value for name, value in fields.items() if name in params}


def with_any_indices(params: Params) -> Params:
    """The params of a gather or a scatter, without the promises that its indices are sorted and unique."""
    return params | {"indices_are_sorted": False, "unique_indices": False}


def axes_worked_on(params: Params) -> Ints:
    """The axes that a reduction, a squeeze, a reversal, a sort or a similar operator works along."""
    axes = next((params[name] for name in ("axes", "dimensions", "dimension", "axis") if name in params), -1)
    return tuple(axes) if isinstance(axes, Sequence) else (int(axes),)


def matmul(params: Params) -> Matmul:
    contracting, batch = ((tuple(left), tuple(right)) for left, right in params["dimension_numbers"])
    return Matmul(contracting, batch)


def summed_terms(params: Params, left_shape: Ints) -> int:
    """How many products a matmul adds up for each element of its result."""
    return math.prod(left_shape[axis] for axis in matmul(params).contracting[0])


def top_k(params: Params) -> int:
    return params["k"]  # type: ignore[no-any-return]


def is_ragged_in_rows(params: Params) -> bool:
    """Whether a ragged matmul groups its left operand's first axis, and has only the usual options."""
    usual = "ragged_dot_dimension_numbers", "precision", "preferred_element_type"
    is_plain = all(value is None for name, value in params.items() if name not in usual)
    return is_plain and tuple(params[usual[0]].lhs_ragged_dimensions) == (0,)


def ragged_matmul(params: Params) -> tuple[Matmul, Ints, bool]:
    """A ragged matmul's axes, its right operand's axes of groups, and whether the ragged axis is summed."""
    numbers = params["ragged_dot_dimension_numbers"]
    axes = matmul({"dimension_numbers": numbers.dot_dimension_numbers})
    return axes, tuple(numbers.rhs_group_dimensions), numbers.lhs_ragged_dimensions[0] in axes.contracting[0]


def window(params: Params) -> Window:
    """The window of a pooling operator, or of its gradient, which has no dilation."""
    ones = (1,) * len(params["window_dimensions"])
    dilations = params.get("window_dilation", ones), params.get("base_dilation", ones)
    return Window(params["window_dimensions"], params["window_strides"], params["padding"], *dilations)


def spans(params: Params) -> list[slice]:
    """What a `slice` takes of each axis."""
    starts = params["start_indices"]
    return [*map(slice, starts, params["limit_indices"], params["strides"] or [1] * len(starts))]


def split_spans(params: Params) -> tuple[int, list[slice]]:
    """The axis of a `split`, and what each result takes of it."""
    sizes = params["sizes"]
    return params["axis"], [slice(sum(sizes[:i]), sum(sizes[: i + 1]), 1) for i in range(len(sizes))]


permutation: Callable[[Params], Ints] = operator.itemgetter("permutation")
broadcast_axes: Callable[[Params], Ints] = operator.itemgetter("broadcast_dimensions")
reduced_axes: Callable[[Params], Ints] = operator.itemgetter("axes")
reversed_axes: Callable[[Params], Ints] = operator.itemgetter("dimensions")
slice_sizes: Callable[[Params], Ints] = operator.itemgetter("slice_sizes")
iota_axis: Callable[[Params], int] = operator.itemgetter("dimension")
exponent: Callable[[Params], int] = operator.itemgetter("y")
new_dtype: Callable[[Params], Any] = operator.itemgetter("new_dtype")
fft_lengths: Callable[[Params], Sequence[int]] = operator.itemgetter("fft_lengths")
pad_widths: Callable[[Params], Sequence[Ints]] = operator.itemgetter("padding_config")
kept_bits: Callable[[Params], tuple[int, int]] = operator.itemgetter("exponent_bits", "mantissa_bits")
svd_vectors: Callable[[Params], tuple[bool, bool]] = operator.itemgetter("compute_uv", "full_matrices")
"""Whether an SVD computes its vectors, and whether it computes all of them."""


def computes_eigenvectors(params: Params) -> bool:
    return any(value for name, value in params.items() if "vectors" in name)


def scatter_applies_function(params: Params) -> bool:
    return params["update_jaxpr"] is not None


def reshape_transposes(params: Params) -> bool:
    return reshape_order(params) is not None


def sorted_axis(params: Params) -> int:
    """Of a `sort` or a `top_k`."""
    return int(params["dimension"] if "dimension" in params else params.get("axis", -1))


def precision(params: Params) -> Any:
    return params.get("precision")


def out_sharding(params: Params) -> Any:
    """The sharding that a call asks for its result, or None."""
    return params.get("out_sharding")


def cast_sharding(params: Params) -> Any:
    return params["sharding"]


def out_dtype(params: Params) -> Any:
    """The dtype that an elementwise call asks for its result, or None."""
    return params.get("out_dtype")


def accumulator(params: Params) -> Any:
    """The dtype that a matmul or a convolution asks for its result, or None."""
    return params["preferred_element_type"]


def accumulating_in(params: Params, dtype: Any) -> Params:
    """`params`, with `dtype` for the result if they name one."""
    return params | {"preferred_element_type": dtype} if "preferred_element_type" in params else params


def affecting_values(params: Params) -> Params:
    """The params of an elementwise call or a reduction, other than its axes and its weak type."""
    return {name: value for name, value in params.items() if name not in ("weak_type", "axes")}


def estimated_flops(params: Params) -> int | None:
    """What the author of a Pallas call says that it costs."""
    return getattr(params.get("cost_estimate"), "flops", None)


def kernel_grid(params: Params) -> tuple[Any, ...]:
    """The grid of a Pallas call. A size that depends on values is no int."""
    return tuple(params["grid_mapping"].grid)


def is_reversed(params: Params) -> bool:
    """Whether a cumulative operator runs from the end of its axis."""
    return bool(params["reverse"])


def reshape_order(params: Params) -> Ints | None:
    """The transposition that a `reshape` begins with. None if it has none, and for any other primitive."""
    return params["dimensions"] if "new_sizes" in params else None


def selects_largest(params: Params) -> bool:
    """Whether this derivative of pooling is that of a maximum, and not of a minimum."""
    return bool(params["select_prim"].name == "ge")


def with_shape(params: Params, shape: Ints) -> Params:
    """The params of `random_bits` or `random_split`, for a draw of another shape."""
    return params | {"shape": shape}


def resized(params: Params, old: Ints, new: Ints, result: Ints) -> Params:
    """The params for a call that gives the shape `result`, with its first operand `new` for `old`."""
    changed: Params = {name: result for name in ("shape", "new_sizes") if name in params}
    for name in params.keys() & {"slice_sizes", "limit_indices"}:
        sizes = zip(params[name], old, new)
        changed[name] = tuple(after if size == before else size for size, before, after in sizes)
    return params | changed


def at_full_precision(params: Params) -> Params:
    """`params`, asking for the highest precision if they leave it open, since an accelerator would round."""
    is_default = "precision" in params and params["precision"] is None
    return params | {"precision": (lax.Precision.HIGHEST,) * 2} if is_default else params
