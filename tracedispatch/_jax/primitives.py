"""Finding JAX's primitives, and defining new ones from traceable functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import ad_util, core, custom_derivatives, shard_map, xla_bridge
from jax._src.interpreters import ad, batching, mlir

from tracedispatch._jax.core import Aval, Primitive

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


def define_primitive(
    name: str,
    *,
    multiple_results: bool,
    shapes: Callable[..., Any],
    eager: Flat,
    reference: Flat,
    for_platform: Callable[[str | None], Flat],
) -> Primitive:
    """A primitive that is differentiated and batched as `reference` is, and compiled as `for_platform` says.

    `for_platform` gets "cpu", "gpu" or "tpu", or None for any other platform and for several devices.
    """
    primitive = core.Primitive(name)
    primitive.multiple_results = multiple_results
    primitive.def_impl(eager)
    primitive.def_abstract_eval(shapes)

    def lowering(platform: str | None, ctx: Any, *args: Any, **params: Any) -> Any:
        alone = getattr(ctx.module_context.axis_context, "num_devices", 1) == 1
        fn = for_platform(platform if alone else None)
        return mlir.lower_fun(fn, multiple_results=multiple_results)(ctx, *args, **params)

    mlir.register_lowering(primitive, functools.partial(lowering, None))
    for platform in ("cpu", "gpu", "tpu"):
        mlir.register_lowering(primitive, functools.partial(lowering, platform), platform=platform)
    ad.primitive_jvps[primitive] = functools.partial(_jvp, reference)
    ad.primitive_transposes[primitive] = functools.partial(_transpose, reference)
    batching.primitive_batchers[primitive] = functools.partial(_batch, reference, multiple_results)
    return primitive


def _of_some(fn: Flat, args: Sequence[Any], chosen: Sequence[int], params: dict[str, Any]) -> Flat:
    """`fn` as a function of the arguments at the `chosen` positions alone."""

    def partial(*values: Any) -> Any:
        given = dict(zip(chosen, values))
        return fn(*(given.get(i, arg) for i, arg in enumerate(args)), **params)

    return partial


def _jvp(reference: Flat, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad_util.Zero]
    fn = _of_some(reference, primals, moving, params)
    return jax.jvp(fn, [primals[i] for i in moving], [tangents[i] for i in moving])


def _transpose(reference: Flat, cotangent: Any, *args: Any, **params: Any) -> list[Any]:
    linear = [i for i, arg in enumerate(args) if ad.is_undefined_primal(arg)]
    is_zero = lambda x: type(x) is ad_util.Zero
    cotangent = jax.tree.map(ad_util.instantiate, cotangent, is_leaf=is_zero)
    zeros = [ad_util.zeros_like_aval(args[i].aval) for i in linear]
    given = dict(zip(linear, jax.vjp(_of_some(reference, args, linear, params), *zeros)[1](cotangent)))
    return [given.get(i) for i in range(len(args))]


def _batch(reference: Flat, multiple: bool, args: Sequence[Any], axes: Sequence[Any], **params: Any) -> Any:
    out = jax.vmap(functools.partial(reference, **params), in_axes=tuple(axes))(*args)
    return out, [0] * len(out) if multiple else 0
