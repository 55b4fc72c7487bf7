"""The primitive for a kernel that JAX cannot see into: an opaque one, or one that runs on the host.

It is lowered as the kernel. Its derivatives and its batching are those of the operator that it stands for.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tracedispatch._jax import core, jaxprs
from tracedispatch._jax.core import Aval, Primitive
from tracedispatch._jax.jaxprs import Jaxpr
from tracedispatch._jax.primitives import Target, define_primitive
from tracedispatch._util.lru import LRU
from tracedispatch.dispatch import costs
from tracedispatch.dispatch.keys import Key, backend_for
from tracedispatch.dispatch.operator import DefinedOperator, Operator, Params
from tracedispatch.dispatch.table import Registration
from tracedispatch.dispatch.traits import declare

NAME = "kernel_call"


class KernelCall:
    """The primitive's one param. A subclass is hashable, and works on flat lists of arrays."""

    ignores_mesh = False
    """Whether it is lowered as for one device, although its operands are shards."""

    def types(self, avals: Sequence[Aval]) -> list[Aval]:
        raise NotImplementedError

    def lowered(self, platform: str | None, *arrays: Any) -> Sequence[Any]:
        raise NotImplementedError

    def reference(self, *arrays: Any) -> Sequence[Any]:
        """The same results, in a way that JAX can transform."""
        raise NotImplementedError

    def portable(self, platform: str | None, *arrays: Any) -> Sequence[Any]:
        """As it is lowered for an export, or for several devices."""
        return self.lowered(platform, *arrays)

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """What the reference is transformed in."""
        return contextlib.nullcontext()

    def evaluate(self, *arrays: Any) -> Sequence[Any]:
        return jax.jit(lambda *arrays: self.bind(*arrays))(*arrays)  # type: ignore[no-any-return]

    def batched(self, arrays: Sequence[Any], axes: Sequence[int | None]) -> Sequence[Any]:
        """With the batch first in each result."""
        with self.scope():
            return jax.vmap(self.reference, tuple(axes))(*arrays)

    def bind(self, *arrays: Any, **shown: Any) -> list[Any]:
        """`shown` are further params, for whoever reads the jaxpr."""
        return list(_primitive().bind(*arrays, call=self, **shown))


def _batched(arrays: Sequence[Any], axes: Sequence[Any], *, call: KernelCall, **_: Any) -> tuple[Any, Any]:
    results = call.batched(arrays, axes)
    return results, [0] * len(results)


def _lowered(target: Target, *arrays: Any, call: KernelCall, **_: Any) -> Sequence[Any]:
    lower = call.portable if target.is_exported or target.has_several_devices else call.lowered
    return lower(target.platform, *arrays)


@functools.cache
def _primitive() -> Primitive:
    return define_primitive(
        NAME,
        multiple_results=True,
        shapes=lambda *avals, call, **_: call.types(avals),
        eager=lambda *arrays, call, **_: call.evaluate(*arrays),
        differentiable=lambda own: own["call"].reference,
        differentiated_in=lambda own: own["call"].scope(),
        batched=_batched,
        for_platform=lambda target: functools.partial(_lowered, target),
        ignores_mesh=lambda own: own["call"].ignores_mesh,
    )


def one_by_one(fn: Callable[..., Any], arrays: Sequence[Any], axes: Sequence[int | None]) -> Any:
    """Map `fn` over the batch in a loop."""

    def element(slices: list[Any]) -> Any:
        return fn(*(array if x is None else x for array, x in zip(arrays, slices)))

    return jax.lax.map(
        element, [None if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes)]
    )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Opaque(KernelCall):
    name: str
    op: Operator
    params: Params
    kernel: Jaxpr

    def types(self, avals: Sequence[Aval]) -> list[Aval]:
        return list(self.kernel.out_avals)

    def lowered(self, platform: str | None, *arrays: Any) -> Sequence[Any]:
        return self.evaluate(*arrays)

    def evaluate(self, *arrays: Any) -> Sequence[Any]:
        return jaxprs.evaluate(self.kernel, arrays)

    def reference(self, *arrays: Any) -> Sequence[Any]:
        return jaxprs.bind_equation(self.op.primitive, arrays, self.params)

    def __repr__(self) -> str:
        return self.name


class Plain(NamedTuple):
    """What stands in for a kernel of `backend`. `run` takes the same arguments as the kernel."""

    backend: Key
    run: Callable[..., Any]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _OnShard(_Opaque):
    """A call within a `shard_map`, whose kernel was chosen and traced as for one device."""

    results: Sequence[Aval]
    ignores_mesh = True

    def types(self, avals: Sequence[Aval]) -> list[Aval]:
        return list(self.results)

    def lowered(self, platform: str | None, *arrays: Any) -> Sequence[Any]:
        return jaxprs.evaluate(self.kernel, arrays)

    def evaluate(self, *arrays: Any) -> Sequence[Any]:
        return KernelCall.evaluate(self, *arrays)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Shipped(_Opaque):
    """One of our kernels for a platform. Where it cannot go, the operator's form in plain JAX is used."""

    plain: Plain

    def lowered(self, platform: str | None, *arrays: Any) -> Sequence[Any]:
        is_at_home = backend_for(platform) is self.plain.backend
        return self.evaluate(*arrays) if is_at_home else self.portable(platform, *arrays)

    def portable(self, platform: str | None, *arrays: Any) -> Sequence[Any]:
        return jax.tree.leaves(self.plain.run(*self.op.unpack(arrays, self.params)))

    def reference(self, *arrays: Any) -> Sequence[Any]:
        has_formula = isinstance(self.op, DefinedOperator) and self.op._own_derivative(self.params)
        return super().reference(*arrays) if has_formula else self.portable(None, *arrays)


def stands_for(*, call: KernelCall, **_: Any) -> tuple[Operator, Params] | None:
    """From the primitive's params, the operator and the params of an opaque kernel's call."""
    return (call.op, call.params) if isinstance(call, _Opaque) else None


def _flops(ins: Sequence[Aval], outs: Sequence[Aval], *, call: KernelCall, **_: Any) -> int | None:
    """An opaque kernel costs what its operator does. It gets no axis rule, since XLA cannot split it."""
    return costs.flops(call.op, ins, outs, call.params) if isinstance(call, _Opaque) else None


declare(f"lax::{NAME}", flops=lambda ins, outs, params: _flops(ins, outs, **params))


def call_opaque(
    run: Callable[..., Any],
    entry: Registration,
    op: Operator,
    args: Sequence[Any],
    params: Params,
    plain: Plain | None = None,
    traces: LRU[Any] | None = None,
) -> Any:
    """`run(args, params)` as one primitive, or NotImplemented if it declines.

    One of our own kernels comes with `plain`. `traces` keeps what `run` gave for earlier calls,
    so that equal layers are traced once.
    """
    arrays, packed = op.pack(args, params)
    avals, returned = [core.typeof(array) for array in arrays], []

    def flat(*arrays: Any) -> list[Any]:
        returned.append(out := run(*op.unpack(arrays, packed)))
        results = [*map(core.as_array, jax.tree.leaves(out))] if _is_arrays(out) else []
        # Under shard_map, a callback's results do not say that they vary as its operands do.
        return [core.match_varying(x, core.result_type(x, avals)) for x in results]

    def trace() -> tuple[Jaxpr, Any, Any]:
        kernel, out = jaxprs.stage(flat, avals, entry.name), returned[0]
        return (kernel, jax.tree.structure(out), None) if _is_arrays(out) else (kernel, None, out)

    key = entry, op, *avals, *packed.items(), core.tracing_context()
    kernel, tree, refusal = trace() if traces is None else traces.get_or_make(key, trace)
    if tree is None:
        return refusal  # NotImplemented, or something for the check of the results to refuse
    fields = entry.name, op, packed, kernel
    results = (_Shipped(*fields, plain) if plain else _Opaque(*fields)).bind(*arrays, kernel=kernel)
    return tree.unflatten(results)


def call_on_shard(run: Callable[..., Any], op: Operator, args: Sequence[Any], params: Params) -> Any:
    """`run(args, params)` as one primitive. `run` sees arrays of the same shapes, but no mesh."""
    arrays, packed = op.pack(args, params)
    avals = [core.typeof(array) for array in arrays]
    with core.outside_any_mesh():
        flat = lambda *arrays: jax.tree.leaves(run(*op.unpack(arrays, packed)))
        kernel = jaxprs.stage(flat, [*map(core.without_mesh, avals)], op.schema.name)
    types, _ = core.abstract_eval(op.primitive, avals, packed)
    results = _OnShard(op.name, op, packed, kernel, types).bind(*arrays, kernel=kernel)
    return results[0] if op.has_one_result else results


def _is_arrays(out: Any) -> bool:
    return out is not None and all(map(core.is_array_like, jax.tree.leaves(out)))
