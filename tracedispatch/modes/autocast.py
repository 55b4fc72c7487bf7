"""`td.autocast`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp

from tracedispatch.dispatch.autocast import CASTABLE, Policy, casts_whole
from tracedispatch.dispatch.dispatcher import find_operator
from tracedispatch.dispatch.guards import changed_state
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.operator import Operator
from tracedispatch.dispatch.traits import all_traits, traits_of
from tracedispatch.modes.scoped import Scoped
from tracedispatch.modules.globs import check_globs, is_under, read_globs
from tracedispatch.modules.paths import naming_modules

Entries = tuple[tuple[str, Any], ...]


def autocast(
    dtype: Any = jnp.bfloat16,
    *,
    ops: Mapping[Operator | str, Any] | None = None,
    modules: Mapping[str, Any] | None = None,
) -> Scoped:
    """Run matmuls and convolutions in `dtype`, and reductions, softmax, norms and losses in float32.

    Operands are cast and results are cast back, so every array that the program sees keeps its dtype.
    A matmul keeps its dtype if it asks for a higher precision, or sums too few terms to gain, as an outer
    product does. float16 needs loss scaling. Use the result in a `with` statement, or call it on a function.

    Args:
        ops: Maps an operator or its name to the dtype to run it in, or to None to leave it as written.
        modules: Maps a glob of module paths to the `dtype` for those modules, to None to leave them as
            written, or to a mapping like `ops`. For example, `{"head": jnp.float32}`.
    """
    if not isinstance(modules, Mapping | None):
        raise TypeError(f'modules must be a mapping such as {{"head": jnp.float32}}, got {modules!r}.')
    own = _by_operator(ops or {})
    within = tuple(
        (read_globs(glob)[0], _by_operator(entry) if isinstance(entry, Mapping) else _all_in(entry, own))
        for glob, entry in (modules or {}).items()
    )
    policy = _policy(f"td.autocast({_dtype(dtype)})", (*_all_in(dtype, ()), *own), within)
    return Scoped(policy.name, functools.partial(_casting, policy), casts_whole)


@functools.lru_cache(maxsize=256)  # equal policies are one object, so that they share compiled code
def _policy(name: str, dtypes: Entries, modules: tuple[tuple[str, Entries], ...]) -> Policy:
    return Policy(name, dict(dtypes), [(glob, dict(entries)) for glob, entries in modules])


def _dtype(dtype: Any) -> Any:
    with contextlib.suppress(TypeError):
        if dtype is None or jnp.dtype(dtype) in CASTABLE:
            return None if dtype is None else jnp.dtype(dtype)
    raise ValueError(f"td.autocast takes bfloat16, float16, float32 or None for a dtype, got {dtype!r}.")


def _all_in(dtype: Any, own: Entries) -> Entries:
    by_rule = {"low": dtype, "float32": None if dtype is None else jnp.float32}
    ruled = [
        (name, _dtype(by_rule[each.autocast])) for name, each in all_traits() if each.autocast in by_rule
    ]
    return (*ruled, *(dict.fromkeys(dict(own)).items() if dtype is None else ()))


def _by_operator(ops: Mapping[Operator | str, Any]) -> Entries:
    if not isinstance(ops, Mapping) or not all(isinstance(op, (Operator, str)) for op in ops):
        raise TypeError(f'ops must be a mapping such as {{"lax::dot_general": jnp.float32}}, got {ops!r}.')
    dtypes = {
        (op if isinstance(op, Operator) else find_operator(op)).name: _dtype(to) for op, to in ops.items()
    }
    backward = {traits_of(name).backward: to for name, to in dtypes.items()}
    return tuple((name, to) for name, to in (backward | dtypes).items() if name)


@contextlib.contextmanager
def _casting(policy: Policy) -> Iterator[None]:
    naming = naming_modules() if policy.modules else contextlib.nullcontext()
    with naming, changed_state(lambda state: state.including(Key.Autocast, policy)):
        yield
    if policy.paths:
        check_globs((glob for glob, _ in policy.modules), policy.paths, is_under)
