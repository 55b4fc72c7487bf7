"""The numbers in an exported graph: symbolic sizes, the results of `item()`, and what export assumed of them.

A symbolic size is one of JAX's. The result of `item()` stays an array, so that the call can be compiled.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import sympy
import torch
from jax import Array

from tracedispatch._jax.core import Tracer, match_weak_type, typeof


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array)


def _item(x: Array) -> Array:
    """Weakly typed, which is how type promotion knows it for a number."""
    x = x.reshape(())
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32)) if jnp.issubdtype(x.dtype, jnp.floating) else x
    return x if x.dtype == jnp.bool_ else match_weak_type(x, typeof(x).update(weak_type=True))  # type: ignore[no-any-return]


def _equal(a: Any, b: Any) -> Any:
    """`==` on a symbolic size is false unless it always holds. The inequalities are guarded."""
    return (a >= b) & (a <= b)


def _choose(condition: Any, a: Any, b: Any) -> Any:
    return jnp.where(condition, a, b) if _is_array(condition) else a if condition else b


def _whole(of_number: Callable[[Any], Any], of_array: Callable[[Array], Array]) -> Callable[[Any], Any]:
    return lambda x: _item(of_array(x).astype(int)) if _is_array(x) else of_number(x)


def _assert(condition: Any, message: str = "An assertion of the model failed.") -> None:
    """A compiled program cannot raise, so there it is not checked."""
    if not isinstance(condition, Tracer) and not condition:
        raise RuntimeError(message)


_aten = torch.ops.aten
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{
        fn: fn
        for name in "getitem add sub mul truediv floordiv mod pow neg lt le gt ge and_ or_".split()
        for fn in [getattr(operator, name)]
    },
    operator.eq: _equal,
    operator.ne: lambda a, b: (a < b) | (a > b),
    math.floor: _whole(math.floor, jnp.floor),
    math.ceil: _whole(math.ceil, jnp.ceil),
    math.trunc: _whole(math.trunc, jnp.trunc),
    torch.sym_int: _whole(int, jnp.trunc),
    torch.sym_float: lambda x: x * 1.0,
    torch.sym_not: lambda x: _choose(x, False, True),
    torch.sym_ite: _choose,
    torch.sym_max: lambda a, b: _choose(a >= b, a, b),
    torch.sym_min: lambda a, b: _choose(a <= b, a, b),
    torch.sym_sum: sum,
    torch._sym_sqrt: lambda x: x**0.5,
    _aten.sym_size.int: lambda x, dim: x.shape[dim],
    _aten.sym_numel.default: lambda x: math.prod(x.shape),
    _aten._local_scalar_dense.default: _item,
    _aten._assert_scalar.default: _assert,
    _aten._assert_async.msg: _assert,
    _aten._assert_async.default: _assert,
}
IGNORED = (
    _aten._assert_tensor_metadata.default,
    _aten.sym_constrain_range_for_size.default,
    _aten.sym_constrain_range.default,
)
"""They repeat what the types or other assertions say."""

_BY_CLASS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": lambda *xs: functools.reduce(FUNCTIONS[torch.sym_max], xs),
    "Min": lambda *xs: functools.reduce(FUNCTIONS[torch.sym_min], xs),
    "Equality": _equal,
    "Unequality": FUNCTIONS[operator.ne],
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "And": lambda *xs: all(xs),
    "Or": lambda *xs: any(xs),
    "Not": operator.not_,
    "BooleanTrue": lambda: True,
}


def _evaluate(expression: Any, sizes: dict[Any, Any]) -> Any:
    if expression.is_Symbol:
        return sizes[expression]
    if expression.is_Integer:
        return int(expression)
    if (fn := _BY_CLASS.get(type(expression).__name__)) is None:
        raise TypeError(f"The PyTorch module computes {expression} from a size, which needs its value.")
    return fn(*(_evaluate(each, sizes) for each in expression.args))


class SizeConditions:
    """What export took to be true of the symbolic sizes. The graph is right only for sizes that agree."""

    def __init__(self, examples: Sequence[torch.Tensor], varying: Sequence[Sequence[int]]) -> None:
        self._places = [(at, axis) for at, axes in enumerate(varying) for axis in axes]
        sizes = [examples[at].shape[axis] for at, axis in self._places]
        symbolic = [size.node for size in sizes if isinstance(size, torch.SymInt)]
        self._expressions = [n.node.expr if isinstance(n, torch.SymInt) else sympy.Integer(n) for n in sizes]
        self._conditions: list[Any] = []
        if symbolic:
            env = symbolic[0].shape_env
            symbols = {each for each in self._expressions if each.is_Symbol}
            asserted = (each for group in env.deferred_runtime_asserts.values() for each in group)
            guards = (env.replace(each.expr) for each in (*env.guards, *asserted))
            self._conditions = [each for each in guards if each.free_symbols <= symbols]
            for symbol in symbols:  # export takes a size not to be 0 or 1, and has no guard for that
                bounds = env.var_to_range[symbol]
                self._conditions.append(sympy.GreaterThan(symbol, bounds.lower, evaluate=False))
                if bounds.upper.is_Integer:
                    self._conditions.append(sympy.LessThan(symbol, bounds.upper, evaluate=False))

    def hold_for(self, arrays: Sequence[Array]) -> bool:
        """Under `td.jit`, each comparison of a symbolic size becomes a guard."""
        given = [(each, arrays[at].shape[axis]) for each, (at, axis) in zip(self._expressions, self._places)]
        if not all(each.free_symbols for each, _ in given):
            raise TypeError("The PyTorch module works for only one value of a symbolic size.")
        sizes = {each: size for each, size in reversed(given) if each.is_Symbol}
        return all(_equal(_evaluate(each, sizes), size) for each, size in given) and all(
            _evaluate(each, sizes) for each in self._conditions
        )
