"""`td.use_backend`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

from tracedispatch._jax import core
from tracedispatch.backends.registry.backend import Use, find_backend
from tracedispatch.dispatch.backend import using
from tracedispatch.modes.scoped import Scoped


def use_backend(name: str, *, strict: bool = False, float64: bool = False) -> Scoped:
    """Run operators on the named backend, in a `with` statement or as `td.use_backend(name)(fn)`.

    An operator that the backend lacks is decomposed, and whatever is still missing runs on XLA.

    Args:
        strict: Raise `NoKernelError` where an operator would go to XLA.
        float64: Run NumPy kernels in float64, and pass their results on unrounded. Nothing is compiled.
    """
    backend = find_backend(name)
    if float64 and not backend.host:
        raise ValueError(f"float64=True is for backends whose kernels take NumPy arrays, unlike {name}.")
    return scoped(Use(backend, bool(strict), bool(float64)))


def scoped(use: Use) -> Scoped:
    return Scoped(repr(use), functools.partial(_within, use))


@contextlib.contextmanager
def _within(use: Use) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if use.formulas is not None:  # td.grad traces them in, and JAX must not keep that for other callers
            name = f"backend {id(use.formulas)} {use.strict} {use.float64}"
            stack.enter_context(
                core.private_tracing_caches() if use.observer else core.separate_tracing_caches(name)
            )
        with using(use), use.scope():
            yield
