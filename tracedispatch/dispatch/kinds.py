"""Families of JAX's primitives, by name."""

from __future__ import annotations

ROUNDING = frozenset({"floor", "ceil", "round", "sign"})
"""Their derivative is zero wherever they have one."""

SMOOTH = frozenset(
    {"add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "max", "min", "clamp", "select_n"}
    | {"pow", "integer_pow", "square", "sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "log", "log1p"}
    | {
        "sin",
        "cos",
        "tan",
        "asin",
        "acos",
        "atan",
        "atan2",
        "sinh",
        "cosh",
        "tanh",
        "asinh",
        "acosh",
        "atanh",
    }
    | {"logistic", "erf", "erfc", "erf_inv", "lgamma", "digamma", "bessel_i0e", "bessel_i1e"}
    | {"real", "imag", "conj", "complex", "convert_element_type"}
)
"""The pointwise primitives that pass a gradient on, kinks and all."""

COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})

POINTWISE = SMOOTH | ROUNDING | COMPARISONS | {"and", "or", "not", "is_finite", "stop_gradient"}

ELEMENTWISE = POINTWISE | {
    "xor",
    "lt_to",
    "le_to",
    "eq_to",
    "one_minus_square",
    "log2",
    "nextafter",
    "copy",
    "name",
    "pvary",
    "reduce_precision",
    "shift_left",
    "shift_right_logical",
    "shift_right_arithmetic",
}
"""With those that no pass fuses or recomputes."""

VIEWS = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "rev"})
"""Each element of the result is one of the operand's."""
