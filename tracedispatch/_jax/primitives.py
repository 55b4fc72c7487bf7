"""Finding JAX's primitives, and defining new ones from traceable functions."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax._src import (
    ad_util,
    config,
    core,
    custom_derivatives,
    dispatch,
    shard_map,
    sharding_impls,
    xla_bridge,
)
from jax._src.interpreters import ad, batching, mlir
from jax._src.interpreters import partial_eval as pe
from jax._src.lax import lax

from tracedispatch._jax.core import Aval, Primitive, outside_any_mesh, without_mesh
from tracedispatch._jax.jaxprs import is_jaxpr
from tracedispatch._jax.placement import COMMITTING
from tracedispatch._util.lru import LRU

Flat = Callable[..., Any]
"""Takes arrays positionally and params by keyword, as `Primitive.bind` does."""


def known_primitives() -> dict[str, Primitive]:
    """Every primitive that JAX can lower so far, by name. Where names clash, the first defined wins."""
    tables = [mlir._lowerings, *mlir._platform_specific_lowerings.values()]
    found = [
        custom_derivatives.custom_jvp_call_p,
        custom_derivatives.custom_vjp_call_p,
        shard_map.shard_map_p,
    ]
    found += [primitive for table in tables for primitive in table]
    return {primitive.name: primitive for primitive in reversed(found)}


def has_lowering(primitive: Primitive, avals: Sequence[Aval], params: dict[str, Any], platform: str) -> bool:
    """Whether JAX can compile this primitive for "cpu", "gpu" or "tpu". Its bodies are not examined."""
    if primitive in mlir._lowerings or primitive.ref_primitive or primitive.is_high(*avals, **params):
        return True
    if any(not isinstance(aval, core.ShapedArray) for aval in avals):
        return True  # operations on references and high-level types are rewritten before lowering
    platforms = xla_bridge.expand_platform_alias(platform)
    return any(primitive in mlir._platform_specific_lowerings.get(name, ()) for name in platforms)


class Target(NamedTuple):
    """What a primitive is being lowered for."""

    platform: str | None
    """None unless it is "cpu", "gpu" or "tpu"."""
    has_several_devices: bool
    """Whether XLA is to split the call over devices. Within a `shard_map` over all axes, it is not."""
    is_exported: bool


def define_primitive(
    name: str,
    *,
    multiple_results: bool,
    shapes: Callable[..., Any],
    eager: Flat,
    differentiable: Callable[[dict[str, Any]], Flat],
    batched: Callable[..., Any],
    for_platform: Callable[[Target], Flat],
    differentiated_in: Callable[[dict[str, Any]], Any] = lambda params: contextlib.nullcontext(),
    ignores_mesh: Callable[[dict[str, Any]], bool] = lambda params: False,
) -> Primitive:
    """A primitive whose rules are all given as traceable functions.

    It is differentiated as `differentiable(params)` is, in the scope `differentiated_in(params)`. It is
    compiled as `for_platform(target)` is. If it `ignores_mesh(params)`, that function sees no mesh.
    """
    primitive = core.Primitive(name)
    primitive.multiple_results = multiple_results
    # A jaxpr among its params may hold hijax primitives, such as jnp.nonzero, which its lowering expands.
    primitive.is_high = lambda *avals, **params: False  # type: ignore[method-assign]
    primitive.def_impl(eager)
    primitive.def_abstract_eval(shapes)

    def lowering(platform: str | None, ctx: Any, /, *args: Any, **params: Any) -> Any:
        module = ctx.module_context
        fn = for_platform(
            Target(platform, _is_split(module.axis_context), module.lowering_parameters.for_export)
        )
        lower = mlir.lower_fun(fn, multiple_results=multiple_results)
        if not ignores_mesh(params):
            return lower(_able_to_call_back(ctx), *args, **params)
        ctx = ctx.replace(
            avals_in=[*map(without_mesh, ctx.avals_in)], avals_out=[*map(without_mesh, ctx.avals_out)]
        )
        with outside_any_mesh():
            return lower(_able_to_call_back(ctx), *args, **params)

    mlir.register_lowering(primitive, functools.partial(lowering, None))
    for platform in ("cpu", "gpu", "tpu"):
        rule = functools.partial(lowering, platform)
        # A host kernel lowers to a callback, which must be emitted anew for each module.
        mlir.register_lowering(primitive, rule, platform=platform, cacheable=False)

    def derivative(rule: Flat, /, *args: Any, **params: Any) -> Any:
        with differentiated_in(params):
            return rule(differentiable, *args, **params)

    ad.primitive_jvps[primitive] = functools.partial(derivative, _jvp)
    ad.primitive_transposes[primitive] = functools.partial(derivative, _transpose)
    batching.primitive_batchers[primitive] = batched
    return primitive


def _is_split(axis_context: Any) -> bool:
    if isinstance(axis_context, sharding_impls.SPMDAxisContext):
        return set(axis_context.manual_axes) != set(axis_context.mesh.axis_names)
    return bool(getattr(axis_context, "num_devices", 1) > 1)


class _Posing:
    """A client that gives another platform's name."""

    def __init__(self, client: Any, platform: str) -> None:
        self._client, self.platform = client, platform

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)


def _able_to_call_back(ctx: Any) -> Any:
    """JAX lowers a callback only with a client for the target, although the host's gives the same text."""
    module = ctx.module_context
    with contextlib.suppress(RuntimeError):  # JAX cannot tell which platform an absent "gpu" is
        if len(module.platforms) > 1 or module.backend is None or module.get_backend(optional=True):
            return ctx
    return ctx.replace(module_context=module.replace(backend=_Posing(module.backend, module.platforms[0])))


def forget_types() -> None:
    """Make JAX ask the shape rules again."""
    pe._cached_abstract_eval.cache_clear()


def holds_code(params: dict[str, Any]) -> bool:
    """Whether params include a jaxpr or a function, which a cache of ours must not keep alive."""
    return any(is_jaxpr(value) or callable(value) for value in params.values())


def quick_kernel(primitive: Primitive) -> Flat | None:
    """A function that evaluates a primitive on concrete arrays without `bind`'s checks, if it has one."""
    impl = vars(primitive).get("impl")
    standard = type(primitive) is core.Primitive and not {"bind", "bind_with_trace"} & vars(primitive).keys()
    is_cast = primitive is lax.convert_element_type_p  # whose own bind only adds a sharding constraint
    if not (
        (standard or is_cast)
        and isinstance(impl, functools.partial)
        and impl.func is dispatch.apply_primitive
    ):
        return None
    compiled: LRU[Flat] = LRU(512)

    def run(*args: Any, **params: Any) -> Any:
        if config.disable_jit.value or config.debug_key_reuse.value or (is_cast and params["sharding"]):
            return primitive.bind(*args, **params)
        key = tuple(params.items())
        if (fn := compiled.get(key)) is None:
            fn = dispatch.xla_primitive_callable(primitive, **params)
            if not holds_code(params):
                compiled.put(key, fn)
        return fn(*args)

    return run


def is_leaf_equation(primitive: Primitive, params: dict[str, Any]) -> bool:
    """Whether binding an equation does nothing but hand it, with these params, to `process_primitive`."""
    if primitive is lax.convert_element_type_p:
        return params["sharding"] is None
    standard = type(primitive) is core.Primitive and "bind_with_trace" not in vars(primitive)
    return standard and primitive.name not in COMMITTING


def of_some(fn: Flat, args: Sequence[Any], chosen: Sequence[int]) -> Flat:
    """`fn` as a function of the arguments at the `chosen` positions alone."""

    def partial(*values: Any) -> Any:
        given = dict(zip(chosen, values))
        return fn(*(given.get(i, arg) for i, arg in enumerate(args)))

    return partial


def _jvp(differentiable: Flat, primals: Sequence[Any], tangents: Sequence[Any], /, **params: Any) -> Any:
    perturbed = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad_util.Zero]
    fn = of_some(differentiable(params), primals, perturbed)
    return jax.jvp(fn, [primals[i] for i in perturbed], [tangents[i] for i in perturbed])


def _transpose(differentiable: Flat, cotangent: Any, /, *args: Any, **params: Any) -> list[Any]:
    linear = [i for i, arg in enumerate(args) if ad.is_undefined_primal(arg)]
    is_zero = lambda x: type(x) is ad_util.Zero
    cotangent = jax.tree.map(ad_util.instantiate, cotangent, is_leaf=is_zero)
    zeros = [ad_util.zeros_like_aval(args[i].aval) for i in linear]
    given = dict(zip(linear, jax.vjp(of_some(differentiable(params), args, linear), *zeros)[1](cotangent)))
    return [given.get(i) for i in range(len(args))]


def has_effects(primitive: Primitive, avals: Sequence[Aval], params: dict[str, Any]) -> bool:
    """Whether a call may do more than to compute its results, as any that runs a user's Python may."""
    return "callback" in primitive.name or bool(primitive.abstract_eval(*avals, **params)[1])


@functools.cache
def tap_primitive() -> Primitive:
    """The identity, with a `label` that it hands on to its tangent and its cotangent. `role` says which."""
    tap = core.Primitive("tap")
    tap.def_impl(lambda x, **_: x)
    tap.def_abstract_eval(lambda aval, **_: aval)
    mlir.register_lowering(tap, lambda ctx, x, **_: [x])

    def jvp(primals: Any, tangents: Any, *, label: Any, role: str) -> tuple[Any, Any]:
        if role not in ("constant", "primal"):
            return tap.bind(*primals, label=label, role=role), tangents[0]
        return tap.bind(*primals, label=label, role="primal"), tap.bind(
            *tangents, label=label, role="tangent"
        )

    def transpose(cotangent: Any, x: Any, *, label: Any, role: str) -> list[Any]:
        if type(cotangent) is ad_util.Zero and role == "tangent":
            return [cotangent]
        return [tap.bind(ad_util.instantiate(cotangent), label=label, role="cotangent")]

    def batched(args: Any, axes: Any, **params: Any) -> tuple[Any, int]:
        return tap.bind(jax.numpy.moveaxis(args[0], axes[0], 0), **params), 0

    ad.primitive_jvps[tap], ad.primitive_transposes[tap] = jvp, transpose
    batching.primitive_batchers[tap] = batched
    return tap


read_tap = operator.itemgetter("label", "role")
