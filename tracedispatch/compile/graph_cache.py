"""Keeping optimised graphs in JAX's compilation cache, so that a restarted process skips the passes.

The key is the digest of the graph that this process has just recorded, so an edited function is never stale.
An entry is JSON behind a checksum. One that is damaged, or was written for another key, is replaced.
"""

from __future__ import annotations

import functools
import hashlib
import logging
import os
from collections.abc import Callable
from pathlib import Path

import jax
import jaxlib

from tracedispatch._jax.compiler import forget_entry, persistent_cache
from tracedispatch._jax.descriptions import NoDescription, digest_of, tracing_settings
from tracedispatch.compile.passes import PASSES, Context
from tracedispatch.dispatch.table import registry
from tracedispatch.graph.bodies import nodes_within
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.serialization import OWN_NAMESPACES, Serializer
from tracedispatch.native import calls as native

MIN_NODES = 100
"""The passes take a few milliseconds on a smaller graph."""

_PACKAGE = Path(__file__).parents[1]
_log = logging.getLogger(__name__)


def cached(graph: Graph, context: Context, optimise: Callable[[], Graph]) -> tuple[Graph, bool]:
    """The optimised graph, and whether it came from the cache rather than from calling `optimise`."""
    cache = persistent_cache()
    if (
        cache is None
        or not _runs_only_our_code(context)
        or sum(1 for _ in nodes_within(graph.nodes)) < MIN_NODES
    ):
        return optimise(), False
    try:
        serializer = Serializer(graph)
    except NoDescription as reason:
        _log.debug("The graph %s is not cached, because %s.", graph.name, reason)
        return optimise(), False
    key = f"tracedispatch-{digest_of([serializer.digest, *_circumstances(context)])}"
    is_damaged = False
    try:
        if (entry := cache.get(key)) is not None:
            return serializer.read(_unsealed(key, entry)), True
    except Exception as error:  # whatever is wrong with an entry or its folder, the passes can do without it
        _log.debug("The cache entry %s is replaced: %r", key, error)
        is_damaged = True
    optimised = optimise()
    try:
        if jax.process_index() == 0:  # as with JAX's own entries
            if is_damaged:
                forget_entry(cache, key)
            cache.put(key, _sealed(key, serializer.write(optimised)))
    except Exception as error:  # such as a full disk, or a lock that another process holds
        _log.debug("The graph %s is not cached: %r", graph.name, error)
    return optimised, False


def _runs_only_our_code(context: Context) -> bool:
    """A user's rewrite, kernel, backend or pass may have been edited since an entry was written."""
    has_own_passes = all(each.run.__module__.startswith("tracedispatch.") for each in PASSES)
    is_plain = context.rewriting is None and context.ambient is None and bool(context.options.optimize)
    return is_plain and has_own_passes and not registry.has_additions_to(OWN_NAMESPACES)


def _circumstances(context: Context) -> list[object]:
    """All that the passes depend on beside the graph."""
    kernels = getattr(native.chosen(), "instruction_set", None)
    passes = [each.name for each in PASSES if each.when(context)]
    versions = _source_digest(), jax.__version__, jaxlib.__version__
    return [
        *versions,
        repr(context.target),
        repr(context.layout),
        kernels,
        os.cpu_count(),
        passes,
        tracing_settings(),
    ]


@functools.cache
def _source_digest() -> str:
    """A version number would not tell an edited checkout from the one that wrote an entry."""
    digest = hashlib.sha256()
    for path in sorted(_PACKAGE.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _sealed(key: str, text: str) -> bytes:
    return f"{hashlib.sha256((key + text).encode()).hexdigest()}\n{text}".encode()


def _unsealed(key: str, entry: bytes) -> str:
    text = entry.decode().partition("\n")[2]
    if _sealed(key, text) != entry:
        raise ValueError("its checksum is wrong")
    return text
