"""From the names in a backend file, which may be PyTorch's, to operators."""

from __future__ import annotations

import difflib
from collections.abc import Collection

from tracedispatch._jax.bodies import WITH_BODIES
from tracedispatch.backends.codegen.signatures import PRIMITIVES
from tracedispatch.dispatch.dispatcher import all_operators
from tracedispatch.dispatch.traits import all_traits

# PyTorch's operators that compute the same function. A kernel still takes our arguments.
_RENAMED = {
    "lax::and": "bitwise_and logical_and",
    "lax::or": "bitwise_or logical_or",
    "lax::xor": "bitwise_xor logical_xor",
    "lax::not": "bitwise_not logical_not",
    "lax::shift_left": "bitwise_left_shift __lshift__",
    "lax::shift_right_arithmetic": "bitwise_right_shift __rshift__",
    "lax::max": "maximum clamp_min",
    "lax::min": "minimum clamp_max",
    "lax::rem": "fmod",
    "lax::logistic": "sigmoid",
    "lax::erf_inv": "erfinv",
    "lax::sign": "sgn",
    "lax::conj": "conj_physical _conj_copy",
    "lax::copy": "clone",
    "lax::convert_element_type": "_to_copy",
    "lax::select_n": "where",
    "lax::dot_general": "mm bmm mv dot matmul",
    "lax::conv_general_dilated": "convolution _convolution convolution_overrideable",
    "lax::reduce_sum": "sum",
    "lax::reduce_prod": "prod",
    "lax::reduce_max": "amax max",
    "lax::reduce_min": "amin min",
    "lax::reduce_and": "all",
    "lax::reduce_or": "any",
    "lax::concatenate": "cat",
    "lax::reshape": "view view_copy _unsafe_view",
    "lax::transpose": "permute permute_copy t t_copy transpose_copy",
    "lax::broadcast_in_dim": "expand expand_copy",
    "lax::squeeze": "squeeze_copy",
    "lax::slice": "slice_copy narrow_copy",
    "lax::split": "split_copy split_with_sizes_copy",
    "lax::rev": "flip",
    "lax::pad": "constant_pad_nd",
    "lax::top_k": "topk",
}
_RENAMED |= {name: traits.pytorch for name, traits in all_traits() if traits.pytorch}
FROM_PYTORCH = {theirs: ours for ours, names in _RENAMED.items() for theirs in names.split()}

_FALSE_FRIENDS = {"gather", "scatter", "copy", "cummax", "cummin", "dropout", "triangular_solve", "svd", "qr"}
"""PyTorch's take or return something else."""
_OVERLOADS = {"", "Tensor", "Scalar", "Tensor_Tensor", "Tensor_Scalar", "self", "int", "stable", "correction"}
_OVERLOADS |= {"dim", "dims", "dim_int", "dim_IntList", "IntList", "values", "memory_format", "unary", "all"}
"""Those that leave the meaning as it is, unlike `div.Tensor_mode` or `round.decimals`."""
_WITH_INDICES = {"max.dim", "min.dim"}

ENTERED = {f"lax::{name}" for name in (*WITH_BODIES, "custom_jvp_call", "custom_vjp_call", "shard_map")}
"""No backend gets these, only the operators in their bodies."""


class Names:
    """A file is taken for PyTorch's if it has an overload's name. `max` is then its reduction."""

    def __init__(self, written: Collection[str], own: Collection[str]) -> None:
        """`own` are the full names of the operators that the file defines."""
        known = [*own, *PRIMITIVES, *(name for name in all_operators() if name.startswith(("lax::", "nn::")))]
        self._full = {*known, *all_operators()}
        self._short = {name.partition("::")[2]: name for name in reversed(known)}
        self._is_pytorchs = any(
            "." in name and name not in self._short and name not in self._full for name in written
        )

    def find(self, name: str) -> str | None:
        if name in self._full:
            return name
        base, _, overload = name.removeprefix("aten::").partition(".")
        overload = overload.removesuffix("out").removesuffix("_")
        if name in self._short and not (
            self._is_pytorchs and (name in FROM_PYTORCH or name in _FALSE_FRIENDS)
        ):
            return self._short[name]
        if overload not in _OVERLOADS or base in _FALSE_FRIENDS or f"{base}.{overload}" in _WITH_INDICES:
            return None
        return FROM_PYTORCH.get(base) or self._short.get(base)

    def nearest(self, name: str) -> list[str]:
        base = name.rpartition("::")[2].partition(".")[0].strip("_")[:64]
        known = FROM_PYTORCH | self._short
        return list(dict.fromkeys(known[each] for each in difflib.get_close_matches(base, known)))
