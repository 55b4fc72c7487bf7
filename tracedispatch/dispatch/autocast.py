"""The Autocast key's fallback: it casts a call's operands, and casts the results back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from tracedispatch._jax import core
from tracedispatch._jax import params as read
from tracedispatch.dispatch.context import module_path
from tracedispatch.dispatch.dispatcher import current_scope
from tracedispatch.dispatch.guards import changed_state, excluding
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.dispatch.table import register_builtin, registry
from tracedispatch.dispatch.traits import traits_of
from tracedispatch.modules.globs import is_under

Dtypes = Mapping[str, Any]
"""By operator name. None leaves an operator as it is."""

CASTABLE = frozenset(map(jnp.dtype, (jnp.float16, jnp.bfloat16, jnp.float32)))


class Policy:
    """The dtype in which each operator runs. A later module's entry comes before an earlier one's."""

    def __init__(self, name: str, dtypes: Dtypes, modules: Sequence[tuple[str, Dtypes]]) -> None:
        self.name, self.dtypes, self.modules = name, dtypes, modules
        self.paths: set[str] = set()
        """The modules that it has met. A compiled function meets them only once."""

    def dtype_for(self, op: Operator) -> Any:
        if self.modules:
            self.paths.add(path := module_path(()))
            for glob, dtypes in reversed(self.modules):
                if op.name in dtypes and is_under(path, glob):
                    return dtypes[op.name]
        return self.dtypes.get(op.name)

    def may_cast(self, op: Operator) -> bool:
        return bool(self.modules) or op.name in self.dtypes or op.schema.namespace != "lax"

    def __repr__(self) -> str:
        return self.name


def _wants_precision(op: Operator, args: Sequence[Any], params: Params) -> bool:
    precision, keeps = read.precision(params), traits_of(op.name).keeps_precision
    defaults = (None, lax.Precision.DEFAULT, lax.DotAlgorithmPreset.DEFAULT, "default")
    if any(each not in defaults for each in (precision if type(precision) is tuple else (precision,))):
        return True
    return keeps is not None and keeps(args, params)


def casts_whole(op: Operator) -> bool:
    """If not, to recognise it would only hide its parts from the policy."""
    return traits_of(op.name).autocast != "parts"


def cast_by_policy(op: Operator, args: tuple[Any, ...], params: Params) -> Any:
    scope = current_scope()
    policy: Policy | None = scope.state.held.get(Key.Autocast)
    dtype = None if policy is None else policy.dtype_for(op)
    if dtype is None and (policy is None or op.name not in policy.dtypes):
        if policy is not None and not casts_whole(op):
            return registry.at(op, None)[0].fn(*args, **params)
        return scope.dispatch_below(Key.Autocast, op, args, params)
    # The guard also keeps an autocast beyond a transformation from overruling this one.
    with excluding(Key.Autocast), changed_state(lambda state: state.excluding(Key.Autocast.above)):
        if dtype is None or (dtype.itemsize < 4 and _wants_precision(op, args, params)):
            return op(*args, **params)
        return _call_in(dtype, op, args, params)


def _call_in(dtype: Any, op: Operator, args: tuple[Any, ...], params: Params) -> Any:
    arrays, packed = op.pack(args, params)
    avals = [core.typeof(array) for array in arrays]
    floats = [i for i, aval in enumerate(avals[: traits_of(op.name).cast_arrays]) if core.is_inexact(aval)]
    present = {avals[i].dtype for i in floats}
    if present <= {dtype} or not present <= CASTABLE:
        return op(*args, **params)
    types, _ = core.abstract_eval(op.primitive, avals, packed)
    cast = [lax.convert_element_type(x, dtype) if i in floats else x for i, x in enumerate(arrays)]
    out = op.primitive.bind(*cast, **read.accumulating_in(packed, dtype))
    back = lambda x, aval: core.match_weak_type(lax.convert_element_type(x, aval.dtype), aval)
    return back(out, types[0]) if op.has_one_result else [*map(back, out, types)]


register_builtin(Key.Autocast, cast_by_policy)
