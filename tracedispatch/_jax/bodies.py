"""The params of the primitives that hold jaxprs: where the bodies are, and how to put others in."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax._src import config, core, pjit, shard_map, sharding_impls
from jax._src.interpreters import partial_eval as pe

from tracedispatch._jax import jaxprs
from tracedispatch._jax.core import Primitive
from tracedispatch._jax.jaxprs import Jaxpr

Params = dict[str, Any]
Body = Callable[..., Sequence[Any]]

_flatten = (getattr(shard_map, "ft", None) or shard_map.FlatTree).flatten

# Primitives whose result is that of one body run on their arguments, and the params that may hold it.
_CALLS = {
    "jit": ("jaxpr",),
    "remat2": ("jaxpr",),
    "closed_call": ("call_jaxpr",),
    "eval_jaxpr": ("call_jaxpr", "jaxpr"),
    "composite": ("call_jaxpr", "jaxpr"),
    "xla_metadata_call": ("call_jaxpr", "jaxpr"),
    "compute_on": ("jaxpr",),
    "program_order": ("call_jaxpr",),
    "custom_vmap_call": ("call",),
    "linear_call": ("callee",),
    "remat_opt": ("fwd_jaxpr",),
    "compiled_if_alone": ("jaxpr",),
}
_BODY_PARAMS = {
    **_CALLS,
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
    "custom_linear_solve": ("jaxprs",),
}
WITH_BODIES = frozenset(_BODY_PARAMS)

CUSTOM_DERIVATIVES = frozenset({"custom_jvp_call", "custom_vjp_call"})
WITH_OWN_RULES = frozenset({"custom_linear_solve", "linear_call", "remat_opt", "custom_vmap_call"})
"""Primitives that transpose or batch their bodies in their own way."""


def called_body(primitive: Primitive, params: Params) -> Jaxpr:
    """The body of a call-like primitive, or None for any other."""
    return next((params[name] for name in _CALLS.get(primitive.name, ()) if name in params), None)


def only_body(primitive: Primitive, params: Params) -> Jaxpr:
    """As `called_body`, and also that of a call whose body may be read but not replaced."""
    if primitive.name in CUSTOM_DERIVATIVES:
        return primal_body(params)
    return body_of(params) if primitive.name == "on_each_shard" else called_body(primitive, params)


@contextlib.contextmanager
def scope_of_bodies(primitive: Primitive, params: Params) -> Iterator[None]:
    """What must be in force while a primitive's bodies are traced: for a `shard_map`, its manual axes."""
    if primitive.name != "shard_map":
        yield
        return
    mesh, axes = params["mesh"], params["newly_manual_axes"]
    manual = jax.sharding.use_abstract_mesh(shard_map._as_manual_mesh(mesh, axes))
    with shard_map._extend_axis_env(mesh, axes), manual, config._check_vma(params["check_vma"]):
        yield


def map_bodies(primitive: Primitive, params: Params, fn: Callable[[Jaxpr], Jaxpr]) -> Params:
    """`params` with each body replaced by one of the same type."""
    new = dict(params)
    if primitive.name == "shard_map":
        with scope_of_bodies(primitive, params):
            return new | {"jaxpr": fn(params["jaxpr"])}
    for name in _BODY_PARAMS[primitive.name]:
        if name not in params:
            continue
        if isinstance(old := params[name], tuple):
            items = [None if body is None else fn(body) for body in old]
            new[name] = getattr(old, "_make", tuple)(items)
        else:
            new[name] = fn(old)
    return new


def body_of(params: Params) -> Jaxpr:
    """Of a `jit`, a `shard_map` or another primitive that has just one, called so."""
    return params["jaxpr"]


def primal_body(params: Params) -> Jaxpr:
    """The function of a `custom_jvp_call` or a `custom_vjp_call`."""
    return params["call_jaxpr"]


def branches(params: Params) -> Sequence[Jaxpr]:
    return params["branches"]  # type: ignore[no-any-return]


def branches_by_platform(params: Params) -> bool:
    return "branches_platforms" in params


def donated(params: Params) -> list[int]:
    """The positions of the arguments that a call donates."""
    return [index for index, flag in enumerate(params.get("donated_invars", ())) if flag]


def checkpoint_policy(params: Params) -> Any:
    return params["policy"]


def checkpoint_barrier(params: Params) -> Sequence[bool] | None:
    """For the backward half of a checkpoint, which operands go through a barrier. None for any other."""
    flags = params["prevent_cse"]
    flags = flags if isinstance(flags, tuple) else (flags,) * len(params["jaxpr"].invars)
    return flags if params["differentiated"] else None


def is_saved_by(policy: Any, primitive: Primitive, avals: Sequence[Any], params: Params) -> bool:
    """Whether a checkpoint policy saves or offloads a call's results."""
    return pe.ensure_enum(policy(primitive, *avals, **params)) is not pe.Recompute


def result_memory_spaces(params: Params) -> Sequence[Any]:
    """Of a `compute_on`."""
    return params["out_memory_spaces"]  # type: ignore[no-any-return]


class While(NamedTuple):
    test: Jaxpr
    body: Jaxpr
    test_consts: Sequence[Any]
    body_consts: Sequence[Any]
    carry: Sequence[Any]


def while_loop(args: Sequence[Any], params: Params) -> While:
    groups = _split(args, [params["cond_nconsts"], params["body_nconsts"]])
    return While(params["cond_jaxpr"], params["body_jaxpr"], *groups)


class Scan(NamedTuple):
    body: Jaxpr
    consts: Sequence[Any]
    carry: Sequence[Any]
    xs: Sequence[Any]
    length: int
    reverse: bool
    unroll: Any

    @property
    def order(self) -> range:
        """The index of each iteration."""
        return range(self.length)[:: -1 if self.reverse else 1]


def scan(args: Sequence[Any], params: Params) -> Scan:
    if "ft_in" in params:
        sizes = [len(group) for group in params["ft_in"].unpack()[:2]]
    else:
        sizes = [params["num_consts"], params["num_carry"]]
    consts, carry, xs = _split(args, sizes)
    return Scan(params["jaxpr"], consts, carry, xs, params["length"], params["reverse"], params["unroll"])


def manual_axes(params: Params) -> frozenset[str]:
    """Those that a `shard_map` maps over."""
    return frozenset(params["newly_manual_axes" if "newly_manual_axes" in params else "manual_axes"])


def shard_count(params: Params) -> int:
    """How many times a `shard_map` runs its body."""
    return math.prod(params["mesh"].shape[axis] for axis in manual_axes(params))


def solver(args: Sequence[Any], params: Params) -> tuple[Jaxpr, list[Any]]:
    """The body that a `custom_linear_solve` runs, and its arguments."""
    _, _, own, _, right_side = _split(args, params["const_lengths"])
    return params["jaxprs"].solve, [*own, *right_side]


def _split(values: Sequence[Any], sizes: Sequence[int]) -> list[list[Any]]:
    parts, start = [], 0
    for size in sizes:
        parts.append(list(values[start : start + size]))
        start += size
    return [*parts, list(values[start:])]


def is_plain_jit(primitive: Primitive, params: Params) -> bool:
    """Whether this is a `jit` that says nothing about placement, so that its body can stand in for it."""
    if primitive is not pjit.jit_p:
        return False
    shardings, layouts = (
        params["in_shardings"] + params["out_shardings"],
        params["in_layouts"] + params["out_layouts"],
    )
    return not _constrains(shardings, layouts)


def _constrains(shardings: Sequence[Any], layouts: Sequence[Any]) -> bool:
    return shardings.count(sharding_impls.UNSPECIFIED) != len(shardings) or layouts.count(None) != len(
        layouts
    )


def place(values: Sequence[Any], params: Params, side: str, as_array: Callable[[Any], Any]) -> list[Any]:
    """Give `values` the shardings and layouts that a `jit` asks of its inputs ("in") or outputs ("out")."""
    shardings, layouts = params[f"{side}_shardings"], params[f"{side}_layouts"]
    chosen = [i for i in range(len(values)) if _constrains([shardings[i]], [layouts[i]])]
    placed = list(values)
    if chosen:
        count = len(chosen)
        asked = tuple(shardings[i] for i in chosen), tuple(layouts[i] for i in chosen)
        free = (sharding_impls.UNSPECIFIED,) * count, (None,) * count
        ins = asked if side == "in" else free
        identity = _identity(tuple(core.typeof(values[i]) for i in chosen))
        changed = {"in_shardings": ins[0], "in_layouts": ins[1], "donated_invars": (False,) * count}
        changed |= {"out_shardings": asked[0], "out_layouts": asked[1], "jaxpr": identity}
        for i, value in zip(
            chosen, pjit.jit_p.bind(*(as_array(values[i]) for i in chosen), **params | changed)
        ):
            placed[i] = value
    return placed


@core.cache()
def _identity(avals: tuple[Any, ...]) -> Jaxpr:
    return jaxprs.stage(lambda *xs: xs, avals, "place")


def rebind(
    primitive: Primitive,
    args: Sequence[Any],
    params: Params,
    enter: Callable[[Jaxpr], Body],
    retype: Callable[[Any], Any] = lambda aval: aval,
) -> Any:
    """Bind a primitive again with each body retraced through `enter(body)`.

    The new bodies may close over values, which are passed in as the primitive passes its own constants.
    `retype` gives the types of their inputs.
    """
    name = primitive.name
    stage = lambda body: jaxprs.stage_hoisted(enter(body), [*map(retype, body.in_avals)])
    if name == "cond":
        return _rebind_cond(primitive, args, params, stage)
    if name == "shard_map":
        return _rebind_shard_map(primitive, args, params, enter(params["jaxpr"]))

    hoisted: list[list[Any]] = []

    def retrace(body: Jaxpr) -> Jaxpr:
        new, consts = stage(body)
        hoisted.append(consts)
        return jaxprs.like(body, new)

    new = map_bodies(primitive, params, retrace)
    first = hoisted[0]
    if name == "while":
        test_consts, rest = _split(args, [params["cond_nconsts"]])
        new["cond_nconsts"] += len(first)
        new["body_nconsts"] += len(hoisted[1])
        return primitive.bind(*first, *test_consts, *hoisted[1], *rest, **new)
    if name == "custom_linear_solve":
        *groups, right_side = _split(args, params["const_lengths"])
        extra = iter(hoisted)
        groups = [old if body is None else next(extra) + old for old, body in zip(groups, params["jaxprs"])]
        new["const_lengths"] = type(params["const_lengths"])(*map(len, groups))
        return primitive.bind(*(value for group in groups for value in group), *right_side, **new)
    if first:
        if name == "scan":
            _add_scan_consts(new, len(first))
        elif name == "jit":
            new["in_shardings"] = (sharding_impls.UNSPECIFIED,) * len(first) + params["in_shardings"]
            new["in_layouts"] = (None,) * len(first) + params["in_layouts"]
            new["donated_invars"] = (False,) * len(first) + params["donated_invars"]
        elif name == "remat2":
            if isinstance(params["prevent_cse"], tuple):
                new["prevent_cse"] = (False,) * len(first) + params["prevent_cse"]
        elif name == "remat_opt":
            new["num_consts"] += len(first)
        elif name == "linear_call":
            new["num_callee_consts"] += len(first)
        elif name == "custom_vmap_call":
            raise NotImplementedError(
                "A handler inside a jax.custom_batching.custom_vmap function used an array from outside it, "
                "which that function's batching rule could not be given. Create the array in the handler."
            )
    return primitive.bind(*first, *args, **new)


def _add_scan_consts(params: Params, count: int) -> None:
    if "ft_in" in params:
        from jax._src import flattree

        consts, carries, xs = params["ft_in"].unpack()
        params["ft_in"] = flattree.pack((flattree.nones(count + len(consts)), carries, xs))
    else:
        params["num_consts"] += count


def _rebind_cond(primitive: Primitive, args: Sequence[Any], params: Params, stage: Any) -> Any:
    staged = [*map(stage, params["branches"])]
    consts = [value for _, own in staged for value in own]
    branches = [branch for branch, _ in staged]
    if consts:  # all branches must take the same inputs
        avals = [core.typeof(value) for value in (*consts, *args[1:])]
        sizes = [len(own) for _, own in staged]

        def widened(index: int) -> Jaxpr:
            def branch(*values: Any) -> list[Any]:
                groups = _split(values, sizes)
                return jaxprs.evaluate(staged[index][0], groups[index] + groups[-1])

            return jaxprs.stage(branch, avals)

        branches = [widened(index) for index in range(len(staged))]
    return primitive.bind(args[0], *consts, *args[1:], **params | {"branches": tuple(branches)})


def _rebind_shard_map(primitive: Primitive, args: Sequence[Any], params: Params, body: Body) -> list[Any]:
    shard = lambda *shards: _flatten(list(body(*shards))).with_aux(params["out_specs"])
    return list(primitive.bind(*args, **primitive.get_bind_params(params) | {"subfuns": (shard,)}))


def unchanged_operands(
    primitive: Primitive, args: Sequence[Any], params: Params, body: Jaxpr
) -> Sequence[Any]:
    """For a body's first inputs, the operands that it gets as they are whenever it runs. Others are None."""
    if primitive.name == "shard_map":
        return [arg if not any(spec) else None for arg, spec in zip(args, params["in_specs"])]
    if primitive.name == "scan":
        return scan(args, params).consts
    if primitive.name == "while":
        loop = while_loop(args, params)
        return loop.test_consts if body is loop.test else loop.body_consts
    return args[1:] if primitive.name == "cond" else args if primitive.name == "remat2" else ()
