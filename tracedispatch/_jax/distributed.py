"""Agreeing on a value among the processes of a job, through the key-value store of `jax.distributed`."""

from __future__ import annotations

from collections.abc import Callable

import jax
from jax._src import distributed


def agreed(key: str, decide: Callable[[], str]) -> str:
    """The value that the first process to finish `decide` gave for `key`.

    No process waits for another, so it does not matter which of them ask, or in what order.
    """
    if (client := distributed.global_state.client) is None:
        return decide()
    try:
        return client.key_value_try_get(key)  # type: ignore[no-any-return]
    except jax.errors.JaxRuntimeError as error:
        if "NOT_FOUND" not in str(error):
            raise
    value = decide()
    try:
        client.key_value_set(key, value)
    except jax.errors.JaxRuntimeError as error:
        if "ALREADY_EXISTS" not in str(error):
            raise
    return client.key_value_try_get(key)  # type: ignore[no-any-return]
