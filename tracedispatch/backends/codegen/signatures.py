"""What a kernel takes and returns."""

from __future__ import annotations

import keyword
from typing import NamedTuple

from tracedispatch.dispatch.operator import Operator
from tracedispatch.dispatch.schema import Argument, Schema

UNARY = (
    "abs acos acosh asin asinh atan atanh bessel_i0e bessel_i1e cbrt ceil clz conj copy cos cosh digamma erf "
    "erf_inv erfc exp exp2 expm1 floor imag is_finite lgamma log log1p log2 logistic neg not "
    "one_minus_square population_count real rsqrt sign sin sinh sqrt square tan tanh"
)
BINARY = (
    "add add_any and atan2 complex div eq ge gt le lt max min mul ne nextafter or pow rem shift_left "
    "shift_right_arithmetic shift_right_logical sub xor"
)
_WINDOW = "window_dimensions window_strides padding"

# The arrays, and the params that every supported JAX has. Others differ, and arrive in `**params`.
_PRIMITIVES = {
    UNARY: "x;",
    BINARY: "x y;",
    "argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum": "x; axes",
    "cumlogsumexp cummax cummin cumprod cumsum": "x; axis reverse",
    "reduce_window_max reduce_window_min reduce_window_sum": f"x; {_WINDOW} base_dilation window_dilation",
    "scatter scatter-add scatter-max scatter-min scatter-mul": "x indices updates; dimension_numbers mode",
    "bitcast_convert_type convert_element_type": "x; new_dtype",
    "concatenate": "*arrays; dimension",
    "broadcast_in_dim": "x; shape broadcast_dimensions",
    "cholesky": "x;",
    "clamp": "low x high;",
    "conv_general_dilated": "x kernel; window_strides padding lhs_dilation rhs_dilation dimension_numbers "
    "feature_group_count batch_group_count",
    "dot_general": "x y; dimension_numbers",
    "dynamic_slice": "x *starts; slice_sizes",
    "dynamic_update_slice": "x update *starts;",
    "empty": "; shape dtype",
    "gather": "x indices; dimension_numbers slice_sizes mode fill_value",
    "integer_pow": "x; y",
    "iota": "; dtype shape dimension",
    "pad": "x value; padding_config",
    "polynomial": "x *coefficients;",
    "random_bits": "keys; bit_width shape",
    "random_fold_in": "keys data;",
    "random_seed": "seeds; impl",
    "random_split": "keys; shape",
    "reshape": "x; new_sizes dimensions",
    "rev squeeze": "x; dimensions",
    "round": "x; rounding_method",
    "select_and_scatter_add": f"source x; select_prim {_WINDOW}",
    "select_n": "which *cases;",
    "slice": "x; start_indices limit_indices strides",
    "sort": "*arrays; dimension num_keys;",
    "split": "x; sizes axis;",
    "stack": "*arrays; axis",
    "tile": "x; reps",
    "top_k": "x; k axis;",
    "transpose": "x; permutation",
    "unstack": "x; axis;",
}
"""A second semicolon marks those that return a list."""
PRIMITIVES = {f"lax::{name}": text for names, text in _PRIMITIVES.items() for name in names.split()}

_TYPES = {"int": "int", "SymInt": "int", "float": "float", "bool": "bool", "str": "str"}


class Signature(NamedTuple):
    arrays: tuple[tuple[str, str], ...]
    """Names and types. The last name may start with a star."""
    params: tuple[tuple[str, str], ...]
    has_more_params: bool
    returns: str

    @property
    def parameters(self) -> list[str]:
        """As they are written in a method."""
        fixed = [f"{name}: {kind}" for name, kind in self.arrays if name[0] != "*"]
        rest = [f"{name}: {kind}" for name, kind in self.arrays if name[0] == "*"] or ["*"] * bool(
            self.params
        )
        params = [f"{name}: {kind}" for name, kind in self.params]
        return ["self", *fixed, "/", *rest, *params, *["**params: Any"] * self.has_more_params]


def of_primitive(name: str, op: Operator | None) -> Signature:
    several = op is not None and not op.has_one_result
    arrays, params, *listed = PRIMITIVES.get(name, "*arrays;" + ";" * several).split(";")
    return Signature(
        tuple((each, "Array") for each in arrays.split()),
        tuple((each, "Any") for each in params.split()),
        True,
        "list[Array]" if listed else "Array",
    )


def of_schema(schema: Schema) -> Signature:
    named = [(argument.name or "", argument) for argument in schema.arguments]
    is_usable = lambda name: (
        name.isidentifier() and not keyword.iskeyword(name) and name not in ("self", "params")
    )
    params = [(name, _type(argument)) for name, argument in named if not argument.holds_arrays]
    arrays = [(name, _type(argument)) for name, argument in named if argument.holds_arrays]
    return Signature(
        tuple((name if is_usable(name) else f"array_{i}", kind) for i, (name, kind) in enumerate(arrays)),
        tuple(param for param in params if is_usable(param[0])),
        not all(is_usable(name) for name, _ in params),
        "Array" if len(schema.returns) == 1 and not schema.returns[0].is_list else "list[Array]",
    )


def _type(argument: Argument) -> str:
    if argument.holds_arrays:
        kind = "list[Array]" if argument.is_list else "Array"
    else:
        kind = _TYPES.get(argument.type.rstrip("?"), "Any")
    return f"{kind} | None" if argument.optional and kind != "Any" else kind
