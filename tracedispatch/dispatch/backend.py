"""The last key of a call: which backend it is."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import jax

from tracedispatch._jax import core
from tracedispatch._jax.source import Origin
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.operator import DefinedOperator, Operator, Params
from tracedispatch.dispatch.table import NoKernelError, register_builtin
from tracedispatch.dispatch.target import Target, sole_device


class Use(Protocol):
    """An added backend, with the options that `td.use_backend` was given."""

    @property
    def formulas(self) -> Any:
        """A table of the formulas that its kernels bring, or None."""

    @property
    def interpreted(self) -> bool:
        """Whether its kernels must get concrete arrays, so that nothing is compiled under it."""


backend_in_use: contextvars.ContextVar[Use | None] = contextvars.ContextVar("backend", default=None)


@contextlib.contextmanager
def using(use: Use | None) -> Iterator[None]:
    token = backend_in_use.set(use)
    try:
        yield
    finally:
        backend_in_use.reset(token)


class LeftOut(Exception):
    """A kernel raises it to decline a call that it could take, with the reason for `explain()`."""


def no_kernel(op: Operator, key: Key, args: Sequence[Any]) -> NoKernelError:
    types = ", ".join(core.describe(core.typeof(arg)) for arg in jax.tree.leaves(args))
    line = Origin.here().line
    return NoKernelError(
        f"{'Backend' if key.is_backend else 'Key'} {key.name} cannot run {op.name} on {types or 'no arrays'}"
        f"{f' ({line})' if line else ''}.\nIt has no kernel, decomposition or fallback that takes the call. "
        f'Register one with Library.impl("{op.name}", td.Key.{key.name}).'
    )


@functools.cache
def _sole_backend() -> Key | None:
    return (sole := sole_device()) and sole.backend


def backend_of(args: Sequence[Any]) -> Key:
    """The backend of the device that JAX would run these arguments on. It is XLA for several devices."""
    return _sole_backend() or Target.of_call(jax.tree.leaves(args)).backend


def hand_to_jax(op: Operator, args: tuple[Any, ...], params: Params) -> Any:
    """The fallback of JAX's own backends. A defined operator has no meaning there but its registrations."""
    return NotImplemented if isinstance(op, DefinedOperator) else op(*args, **params)


for _key in (Key.CPU, Key.GPU, Key.TPU, Key.XLA):
    register_builtin(_key, hand_to_jax)
