"""Keeping threads from each other's tracers. A recording borrows the objects that it puts them in."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator, Set
from contextlib import contextmanager

lock = threading.RLock()
"""Held briefly, while state is read or written. It is never held while the user's function runs."""

_returned = threading.Condition(lock)
loans: list[tuple[int, Set[Hashable]]] = []
"""Each borrower's thread, and what it has."""


def wait_for(claims: Callable[[], Set[Hashable]]) -> bool:
    """With the lock held, wait until no other thread has any of these. Returns whether one had."""
    me, waited = threading.get_ident(), False
    while any(thread != me and not held.isdisjoint(claims()) for thread, held in loans):
        _returned.wait()
        waited = True
    return waited


@contextmanager
def borrowing(claims: Set[Hashable]) -> Iterator[None]:
    if not claims:
        yield
        return
    loan = threading.get_ident(), claims
    with lock:
        wait_for(lambda: claims)
        loans.append(loan)
    try:
        yield
    finally:
        with lock:
            loans.remove(loan)
            _returned.notify_all()
