"""The debugging switches that stop inlining."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator


class _Switches(threading.local):
    fusion_groups = True
    autodiff_subgraphs = True


switches = _Switches()


@contextlib.contextmanager
def inlining(*, fusion_groups: bool | None = None, autodiff_subgraphs: bool | None = None) -> Iterator[None]:
    """For debugging: keep small groups in the plans and gradients that are made in this scope.

    Args:
        fusion_groups: If False, a lone node between interpreted ones is compiled, not interpreted with them.
        autodiff_subgraphs: If False, 2 to 4 neighbouring formulas share a `custom_vjp` too, as 5 or more do.
    """
    before = switches.fusion_groups, switches.autodiff_subgraphs
    asked = (old if new is None else new for old, new in zip(before, (fusion_groups, autodiff_subgraphs)))
    switches.fusion_groups, switches.autodiff_subgraphs = asked
    try:
        yield
    finally:
        switches.fusion_groups, switches.autodiff_subgraphs = before
