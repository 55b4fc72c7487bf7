"""JAX's traces, tracers and abstract values."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

import jax
import numpy as np
from jax._src import ad_util, array, config, core, dtypes, literals, mesh, tree_util, util
from jax._src.interpreters import ad, pxla
from jax._src.interpreters import partial_eval as pe
from jax._src.lax import lax
from jax._src.state.types import AbstractRef

Aval: TypeAlias = Any
Trace: TypeAlias = Any
Primitive: TypeAlias = Any

Tracer: Any = core.Tracer
ShapedArray: Any = core.ShapedArray
ShardingTypeError = core.ShardingTypeError
ConcreteArray: Any = array.ArrayImpl
"""The exact type of an ordinary device array. It has an `aval` attribute, which is quick to read."""

HostArray: Any = literals.TypedNdArray

eval_trace: Trace = core.eval_trace
set_current_trace = core.set_current_trace
typeof = core.typeof
canonicalize = dtypes.canonicalize_value
tracing_context = config.trace_context
"""The settings that change what tracing produces (64-bit mode, the mesh, ...), as a hashable value."""

type_and_place = operator.attrgetter("aval", "_sharding", "_committed")
"""Of a `ConcreteArray`."""

KeyArray: Any = jax.random.key_data.__globals__["prng"].PRNGKeyArray  # its module has moved between versions
key_type_and_place = operator.attrgetter(
    "_impl", "_base_array.__class__", "_base_array.aval", "_base_array._sharding", "_base_array._committed"
)
"""Of a `KeyArray`. It raises AttributeError unless the key's data is a `ConcreteArray`."""

thread = core.trace_ctx
"""Its `trace` is the current one."""
_recordings = itertools.count()


def current_trace() -> Trace:
    """The trace that the next primitive goes to."""
    # While a rule runs, JAX 0.12 leaves no current trace and JAX 0.10 leaves the evaluating one.
    return thread.trace or eval_trace


def swap_trace(trace: Trace) -> Trace:
    """Make `trace` current and return the one that was. It is `set_current_trace` for hot paths."""
    if (previous := thread.trace) is not trace:
        thread.set_trace(trace)
    return previous


def is_evaluating() -> bool:
    return thread.trace is eval_trace


def ancestors(trace: Trace) -> list[Trace]:
    """`trace` and those beneath it, innermost first."""
    chain = []
    while trace is not None:
        chain.append(trace)
        trace = getattr(trace, "parent_trace", None)
    return chain


def is_autodiff(trace: Trace) -> bool:
    return isinstance(trace, (ad.JVPTrace, ad.LinearizeTrace))


def is_staging(trace: Trace) -> bool:
    return isinstance(trace, pe.DynamicJaxprTrace)


def trace_of(tracer: Any) -> Trace:
    return tracer._trace


def folding_constants() -> bool:
    """Whether `jax.ensure_compile_time_eval` is in force."""
    return bool(config.eager_constant_folding.value)


def jit_is_disabled() -> bool:
    return bool(config.disable_jit.value)


def pytree_functions(cls: type) -> tuple[Any, ...]:
    """Those that take a registered class apart and put it together."""
    entry = tree_util._registry.get(cls)
    return () if entry is None else (entry.to_iter, entry.from_iter)


def private_tracing_caches() -> AbstractContextManager[Any]:
    """Within this scope JAX reuses no earlier trace of a function, and later code reuses none made in it.

    JAX caches the trace of `checkpoint(layer)` or `scan(layer, ...)` by the identity of `layer`, together
    with the weights that it held then.
    """
    return separate_tracing_caches(str(next(_recordings)))


def separate_tracing_caches(name: str) -> AbstractContextManager[Any]:
    """Within this scope JAX uses the tracing caches called `name`.

    Their key includes a regular expression that only tidies file names, so a comment added to it separates
    the caches and changes nothing else.
    """
    setting = config.hlo_source_file_canonicalization_regex
    return setting(f"{setting.value or ''}(?#{name})")


def abstract_eval(primitive: Primitive, avals: list[Aval], params: dict[str, Any]) -> tuple[list[Aval], bool]:
    """The types of a primitive's results, and whether it has effects."""
    if primitive.ref_allocating or not is_hashable(params):
        out, effects = primitive.abstract_eval(*avals, **params)
    else:
        out, effects = pe._cached_abstract_eval(primitive, *avals, **params)
    return list(out) if primitive.multiple_results else [out], bool(effects)


def is_hashable(params: dict[str, Any]) -> bool:
    try:
        hash(tuple(params.values()))
    except TypeError:
        return False
    return True


def has_abstract_eval(primitive: Primitive) -> bool:
    return (
        "abstract_eval" in vars(primitive)
        or type(primitive).abstract_eval is not core.Primitive.abstract_eval
    )


def is_ref(value: Any) -> bool:
    """Whether `value` is a mutable array reference."""
    return isinstance(value, core.Ref)


def is_concrete_ref(value: Any) -> bool:
    return isinstance(value, jax.Ref) and not isinstance(value, Tracer)


def is_ref_type(aval: Aval) -> bool:
    return isinstance(aval, AbstractRef)


def is_numpy(value: Any) -> bool:
    """Whether `value` is a NumPy array of the user's, not one to which JAX has attached a type."""
    return isinstance(value, np.ndarray) and not isinstance(value, HostArray)


def is_inexact(aval: Aval) -> bool:
    """Whether values of this type can carry a gradient."""
    return isinstance(aval, ShapedArray) and dtypes.issubdtype(aval.dtype, np.inexact)


def is_partitioned(aval: Aval) -> bool:
    """Whether the type itself says that the value is split over devices."""
    return any(axis is not None for axis in aval.sharding.spec) or bool(aval.sharding.mesh.manual_axes)


def without_mesh(aval: Aval, shape: Sequence[int] | None = None) -> Aval:
    """The type of such an array, or of one with another `shape`, in a program for one device."""
    with outside_any_mesh():
        return ShapedArray(tuple(aval.shape if shape is None else shape), aval.dtype, aval.weak_type)


def without_automatic_mesh(aval: Aval) -> Aval:
    """An array's type names its mesh even if the axes are automatic, which says nothing of its split."""
    is_named = type(aval) is ShapedArray and aval.sharding.mesh.axis_names
    return _off_mesh(aval) if is_named and aval.sharding.mesh.are_all_axes_auto else aval


@functools.lru_cache(4096)
def _off_mesh(aval: Aval) -> Aval:
    with outside_any_mesh():
        return aval.update(sharding=None)


def are_same_types(first: Sequence[Aval], second: Sequence[Aval]) -> bool:
    """Whether values of the first types may stand for values of the second, as JAX judges it."""
    return [*map(without_automatic_mesh, first)] == [*map(without_automatic_mesh, second)]


@contextmanager
def outside_any_mesh() -> Iterator[None]:
    """Trace as for one device, even within a `shard_map`."""
    with jax.sharding.use_abstract_mesh(mesh.empty_abstract_mesh), config._check_vma(False):
        yield


def constant(value: Any, aval: Aval) -> Any:
    """`value` as a host constant that JAX reads with exactly the type `aval`, weak or not."""
    return literals.TypedNdArray(np.asarray(value, aval.dtype), aval)


def as_array(value: Any) -> Any:
    """`value` as a JAX array of the same type: Python and NumPy constants are staged."""
    return value if isinstance(value, (jax.Array, Tracer, core.Ref, core.Token)) else lax.stage(value)


def match_weak_type(value: Any, aval: Aval) -> Any:
    """`value` with the weak or strong type of `aval`."""
    if isinstance(aval, ShapedArray) and typeof(value).weak_type != aval.weak_type:
        return lax._convert_element_type(value, aval.dtype, weak_type=aval.weak_type)
    return value


def describe(aval: Aval) -> str:
    """A type in JAX's short notation, such as `f32[8,128]`."""
    text: str = aval.str_short(short_dtypes=True)
    return text


def with_shape(value: Any) -> Any:
    """`value`, or for a Python number a constant of the same type that has `.shape` and `.dtype`."""
    if isinstance(value, (int, float, complex)):
        return constant(value, typeof(value))
    return value


def is_typed_number(value: Any) -> bool:
    """Whether `value` is a NumPy scalar, or a Python number to which JAX has attached a dtype."""
    if isinstance(value, np.generic):
        return value.dtype.kind in "biufcV"
    return isinstance(value, (literals.TypedInt, literals.TypedFloat, literals.TypedComplex))


def zeros(aval: Aval) -> Any:
    return ad_util.zeros_like_aval(aval)


def result_type(like: Any, operands: Sequence[Aval]) -> Aval:
    """The type of a result with the shape and dtype of `like`. Under `shard_map` it varies as they do."""
    aval = ShapedArray(tuple(like.shape), dtypes.canonicalize_dtype(like.dtype))
    if not (split := [operand for operand in operands if operand.mat.varying]):
        return aval
    varying = frozenset().union(*(operand.mat.varying for operand in split))
    sharding = jax.sharding.NamedSharding(split[0].sharding.mesh, aval.sharding.spec)
    return aval.update(sharding=sharding, manual_axis_type=aval.mat.update(varying=varying))


def match_varying(value: Any, aval: Aval) -> Any:
    """`value`, marked as varying over the `shard_map` axes that `aval` varies over."""
    missing = aval.mat.varying - typeof(value).mat.varying
    return core.pvary(value, tuple(missing)) if missing else value


def vary_together(values: Sequence[Any]) -> Sequence[Any]:
    """Under `shard_map`, make all operands vary over the same axes, as JAX does before a bind."""
    if config._check_vma.value and all(map(core.valid_jaxtype, values)):
        return list(core.auto_insert_reshard(*values))
    return values


add_cotangents = ad_util.add_jaxvals


def without_tangent(value: Any) -> Any:
    """As `lax.stop_gradient`, but for any dtype: a `custom_vjp` gives even an integer a tangent."""
    return ad_util.stop_gradient_p.bind(value)


def is_array_type(aval: Aval) -> bool:
    return isinstance(aval, ShapedArray)


is_array_like = core.valid_jaxtype


def is_key_type(aval: Aval) -> bool:
    return isinstance(aval, ShapedArray) and dtypes.issubdtype(aval.dtype, dtypes.prng_key)


def key_impl(aval: Aval) -> str:
    """The name of the generator of keys of this type."""
    return str(aval.dtype._impl.name)


def is_default_key_type(aval: Aval) -> bool:
    return key_impl(aval) == "threefry2x32"


def has_counter_based_bits(aval: Aval) -> bool:
    """Whether what is drawn from such a key depends on each element's flat index, and not on the shape."""
    return is_default_key_type(aval) and bool(config.threefry_partitionable.value)


def put_like(data: np.ndarray, like: Any) -> Any:
    """`data` as an array with the device and the weak type of another, on one device. Nothing is compiled."""
    aval = like.aval.update(shape=data.shape)
    return pxla.batched_device_put(aval, like.sharding, [data], [*like.devices()], like.committed)


class _Cache:
    """What JAX takes for one of its own caches."""

    def __init__(self, clear: Callable[[], None]) -> None:
        self.cache_clear = clear

    def cache_info(self) -> None:
        return None


def on_clearing_caches(clear: Callable[[], None]) -> object:
    """Have `jax.clear_caches()` call `clear`, for as long as the object that this returns is kept."""
    util.register_cache(cache := _Cache(clear), "tracedispatch")
    return cache
