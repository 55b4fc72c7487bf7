"""Taking out of a jaxpr what its types say of the mesh, so that passes need know only one kind of program.

With explicit axes every array's type has a sharding, and within a `shard_map` it says along which axes the
array varies. JAX has checked both by the time that a program is recorded. What is left to do with them is
done by a few sharding constraints and collectives. The result has the same values, but not the derivatives.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax import lax
from jax._src import config, pjit
from jax._src import linear_util as lu
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from tracedispatch._jax import bodies, core, jaxprs
from tracedispatch._jax import params as read
from tracedispatch._jax.core import Aval
from tracedispatch._jax.intercept import is_jaxs_own
from tracedispatch._jax.jaxprs import Jaxpr
from tracedispatch._jax.params import Params
from tracedispatch._jax.partitioning import spec_of
from tracedispatch._jax.source import Origin, current_names

_INVARIANT = core.typeof(0).mat
_RESULT_SHARDINGS = ("sharding", "out_sharding")


class KeepsTypes(Exception):
    """The jaxpr has something that cannot do without its types."""


def says_more_than_shape(aval: Aval) -> bool:
    aval = getattr(aval, "inner_aval", aval)
    return core.is_array_type(aval) and (bool(aval.sharding.mesh.explicit_axes) or aval.mat != _INVARIANT)


def decides_sharding(kind: str, params: Params) -> bool:
    """Whether a call brings a weight and an activation together. Other calls just pass shardings on."""
    if kind == "dot_general":
        return not read.matmul(params).batch[0]
    if kind == "gather":  # of whole rows, as from an embedding
        return bool(read.gather(params).dimension_numbers.offset_dims)
    if kind == "scatter-add":
        return bool(read.scatter(params).dimension_numbers.update_window_dims)
    return kind in ("conv_general_dilated", "ragged_dot_general")


def without_idle_shardings(primitive: Any, params: Params) -> Params:
    """On a mesh, JAX's transposes give their results a sharding even if that says nothing."""
    is_idle = lambda x: isinstance(x, NamedSharding) and not any(x.spec) and not x.mesh.explicit_axes
    idle = [key for key in _RESULT_SHARDINGS if is_idle(params.get(key))]
    return params | dict.fromkeys(idle) if idle and primitive.name != "sharding_constraint" else params


def constrained_here(x: Any, params: Params) -> Any:
    """A `sharding_constraint` that has been moved into a `shard_map`, and so loses the manual axes."""
    mesh, sharding = jax.sharding.get_abstract_mesh(), params["sharding"]
    if not mesh.manual_axes or not isinstance(sharding, NamedSharding):
        return pjit.sharding_constraint_p.bind(x, **params)
    if mesh.are_all_axes_manual:
        return x
    kept = lambda names: tuple(name for name in names if name not in mesh.manual_axes) or None
    parts = (
        PartitionSpec.UNCONSTRAINED if each is None else kept(each)
        for each in spec_of(sharding, x.ndim) or ()
    )
    return lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec(*parts)))


def with_automatic_axes() -> AbstractContextManager[Any]:
    """Within this scope, no mesh with explicit axes is in force. Only a `shard_map` needs one at all."""
    mesh = jax.sharding.get_abstract_mesh()
    is_dropped = mesh.explicit_axes and not mesh.manual_axes
    return jax.sharding.use_abstract_mesh(AbstractMesh((), ()) if is_dropped else _automatic(mesh))


def erased(jaxpr: Jaxpr, mesh: AbstractMesh) -> Jaxpr:
    """A jaxpr with the same types at its ends, but only automatic axes and unchecked `shard_map`s within."""

    def entered(x: Any) -> Any:
        """An array on explicit axes may have a type without a mesh, until `jax.jit` reads its sharding."""
        aval = core.typeof(x)
        if not (mesh.explicit_axes and core.is_array_type(aval) and aval.sharding.mesh.empty):
            return _untyped(x)
        return _resharded(x, NamedSharding(_automatic(mesh), PartitionSpec()))

    def run(*args: Any) -> list[Any]:
        results = _evaluate(jaxpr, *map(entered, args))
        return [*map(_retyped, results, jaxpr.out_avals)]

    try:
        return jaxprs.stage(run, jaxpr.in_avals)
    except (TypeError, ValueError, NotImplementedError, core.ShardingTypeError) as error:
        raise KeepsTypes(str(error)) from error


def _automatic(value: Any) -> Any:
    """A param, with automatic axes for the explicit ones of any mesh in it."""
    if type(value) is tuple:
        return tuple(map(_automatic, value))
    if isinstance(value, NamedSharding):
        return value.update(mesh=_automatic(value.mesh))
    if not isinstance(value, (Mesh, AbstractMesh)) or value.empty or not value.explicit_axes:
        return value
    types = tuple(AxisType.Auto if each is AxisType.Explicit else each for each in value.axis_types)
    return value.update(axis_types=types)


def _plain_type(aval: Aval) -> Aval:
    if not says_more_than_shape(aval):
        return aval
    if core.is_ref_type(aval) or aval.mat.unreduced or aval.mat.reduced:
        raise KeepsTypes(f"it has a value of the type {aval}")
    sharding = NamedSharding(_automatic(aval.sharding.mesh), PartitionSpec())
    return aval.update(sharding=sharding, manual_axis_type=_INVARIANT)


def _untyped(x: Any) -> Any:
    if not says_more_than_shape(aval := core.typeof(x)):
        return x
    if aval.mat != _INVARIANT:
        raise KeepsTypes("it is called within a shard_map")
    plain = _plain_type(aval)
    if type(x) is not core.ConcreteArray and not isinstance(x, core.Tracer):
        return core.constant(x, plain)
    return _resharded(x, plain.sharding)


def _retyped(x: Any, aval: Aval) -> Any:
    return _resharded(x, aval.sharding) if says_more_than_shape(aval) else x


def _resharded(x: Any, to: NamedSharding) -> Any:
    with jax.sharding.use_abstract_mesh(to.mesh):
        return jax.reshard(x, to)


def _evaluate(jaxpr: Jaxpr, *args: Any, consts: Sequence[Any] | None = None) -> list[Any]:
    consts = jaxprs.constants(jaxpr) if consts is None else consts
    values = dict(zip(jaxpr.constvars, map(_untyped, consts), strict=True))
    values.update(zip(jaxpr.invars, args, strict=True))

    def value_of(var: Any) -> Any:
        if not isinstance(var, jaxprs.Literal):
            return values[var]
        return core.constant(var.val, _plain_type(var.aval)) if says_more_than_shape(var.aval) else var.val

    for eqn in jaxpr.eqns:
        origin = Origin.of(eqn)
        with origin.located(current_names()), origin.configured(), with_automatic_axes():
            results = _bind(eqn, [*map(value_of, eqn.invars)])
        for var, result in zip(eqn.outvars, results, strict=True):
            if says_more_than_shape(core.typeof(result)) or result.shape != _plain_type(var.aval).shape:
                raise KeepsTypes(f"{eqn.primitive.name} gives its result the type {core.typeof(result)}")
            values[var] = result
    return [core.as_array(value_of(var)) for var in jaxpr.outvars]


def _bind(eqn: Any, args: Sequence[Any]) -> Sequence[Any]:
    primitive, name = eqn.primitive, eqn.primitive.name
    params: Params = {key: _automatic(value) for key, value in eqn.params.items()}
    if name == "pvary":
        return [*map(core.as_array, args)]
    if name == "reshard" and eqn.outvars[0].aval.sharding.mesh.explicit_axes:
        before, after = eqn.invars[0].aval, eqn.outvars[0].aval
        return [core.as_array(args[0]) if _only_splits(before, after) else _constrained(args[0], after)]
    if name == "psum_invariant":
        return lax.psum(args, params["axes"])  # type: ignore[no-any-return]
    if name == "all_gather_invariant":
        axis, tiled = params["all_gather_dimension"], params["tiled"]
        return [lax.all_gather(*args, params["axis_name"], axis=axis, tiled=tiled)]
    if name == "custom_jvp_call" and is_jaxs_own(params):
        return _with_its_rule(eqn, args)
    if name in bodies.CUSTOM_DERIVATIVES or bodies.is_plain_jit(primitive, params):
        return _evaluate(bodies.only_body(primitive, eqn.params), *args)
    if name == "shard_map" or name in bodies.WITH_BODIES - bodies.WITH_OWN_RULES:
        params |= {"check_vma": False} if name == "shard_map" else {}
        enter = lambda body: functools.partial(_evaluate, body)
        return bodies.rebind(primitive, args, params, enter, _plain_type)  # type: ignore[no-any-return]
    if any(map(says_more_than_shape, (x.aval for body in jaxprs.nested(params) for x in body.invars))):
        raise KeepsTypes(f"the body of {name} cannot be traced again")
    if name != "sharding_constraint":
        params |= {key: None for key in _RESULT_SHARDINGS if key in params}
    results = jaxprs.bind_equation(primitive, args, params)
    if decides_sharding(name, params):
        return [_constrained(x, var.aval) for x, var in zip(results, eqn.outvars)]
    return results


def _with_its_rule(eqn: Any, args: Sequence[Any]) -> Sequence[Any]:
    """A function such as `softmax` is recognised by its derivative rule, so that is kept too."""
    body, rule = bodies.primal_body(eqn.params), eqn.params["jvp_jaxpr_fun"]

    def erased_rule(*zeros: bool) -> tuple[Jaxpr, list[Any], Any]:
        with Origin.of(eqn).configured(), config._check_vma(any(x.mat.varying for x in body.in_avals)):
            typed, consts, out_zeros = rule.call_wrapped(*zeros)
        run = functools.partial(_evaluate, typed, consts=consts)
        return *jaxprs.stage_open(run, [_plain_type(var.aval) for var in typed.invars]), out_zeros

    _, jvp = eqn.primitive.get_bind_params(
        eqn.params | {"jvp_jaxpr_fun": lu.wrap_init(erased_rule, debug_info=rule.debug_info)}
    )["subfuns"]
    primal = lu.wrap_init(functools.partial(_evaluate, body), debug_info=body.debug_info)
    params = eqn.primitive.get_bind_params(eqn.params) | {"subfuns": (primal, jvp)}
    return eqn.primitive.bind(*args, **params)  # type: ignore[no-any-return]


def _only_splits(before: Aval, after: Aval) -> bool:
    """Whether each device already has its part. `jax.numpy` reshards so to make two operands agree."""
    old, new = (spec_of(aval.sharding, aval.ndim) or () for aval in (before, after))
    return all((b or ())[: len(a or ())] == a for a, b in zip(old, new))


def _constrained(x: Any, aval: Aval) -> Any:
    if not (mesh := aval.sharding.mesh).explicit_axes:
        return x
    free = PartitionSpec.UNCONSTRAINED if mesh.auto_axes else None
    spec = PartitionSpec(*(free if part is None else part for part in aval.sharding.spec))
    return lax.with_sharding_constraint(x, NamedSharding(_automatic(mesh), spec))
