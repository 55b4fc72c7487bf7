"""Whether two ways of computing an array gave the same one."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np


def difference(got: Any, expected: Any, tolerance: float) -> str | None:
    """How two arrays differ, in words that follow "differs". None if they agree.

    `tolerance` is a share of the largest finite element of `expected`, and is for inexact dtypes only.
    """
    a, b = jnp.asarray(got), jnp.asarray(expected)
    if a.shape != b.shape:
        return f"in having the shape {a.shape}, not {b.shape}"
    if not jnp.issubdtype(b.dtype, jnp.inexact):
        return None if (a == b).all() else f"in {int((a != b).sum())} of {b.size} elements"
    # A device flushes tiny differences to zero, so it compares only what is spread over several processes.
    on_host = a.is_fully_addressable and b.is_fully_addressable
    xp: Any = np if on_host else jnp
    if on_host:
        a, b = (np.asarray(x).astype(complex if jnp.iscomplexobj(x) else float) for x in (a, b))
    bound = tolerance * xp.abs(b).max(initial=0, where=xp.isfinite(b))
    # Element by element: XLA's maximum of a large array may pass over a NaN.
    close = xp.isclose(a, b, rtol=0, atol=bound, equal_nan=True)
    if close.all():
        return None
    return f"by up to {float(xp.abs(xp.where(close, 0, a) - xp.where(close, 0, b)).max()):.3g}"
