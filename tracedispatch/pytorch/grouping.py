"""Giving attention its keys and values as they were before transformers repeated them for each query head.

The attention kernels take grouped queries. Without this, decoding would copy its whole cache for each token.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node

_aten = torch.ops.aten
_RESHAPES = _aten.view.default, _aten._unsafe_view.default
_COPIES = _aten.clone.default, _aten.alias.default


def _sizes(node: Node) -> list[str]:
    """As text, since comparing symbolic sizes would add to export's guards."""
    return [*map(str, node.meta["val"].shape)]


def _past_copies(node: Node) -> Node:
    is_whole = lambda: node.target is _aten.slice.Tensor and _sizes(node) == _sizes(node.args[0])
    while node.target in _COPIES or is_whole():
        node = node.args[0]
    return node


def _before_repeating(node: Node) -> Node | None:
    """The x of `x[:, :, None].expand(batch, heads, count, length, size).reshape(batch, -1, length, size)`."""
    merged = _past_copies(node)
    if (
        merged.target not in _RESHAPES
        or (expanded := _past_copies(merged.args[0])).target is not _aten.expand.default
    ):
        return None
    inserted = _past_copies(expanded.args[0])
    if inserted.target is not _aten.unsqueeze.default or inserted.args[1] != 2:
        return None
    x, wide, result = _sizes(inserted.args[0]), _sizes(expanded), _sizes(merged)
    is_repeat = len(x) == 4 and wide[:2] + wide[3:] == x and result[:1] + result[2:] == x[:1] + x[2:]
    return inserted.args[0] if is_repeat else None


def group_queries(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=_aten.scaled_dot_product_attention.default):
        query, *repeated = node.args[:3]
        originals: list[Any] = [*map(_before_repeating, repeated)]
        if all(originals) and all(_sizes(each)[-3:-2] == _sizes(query)[-3:-2] for each in repeated):
            node.args = (query, *originals, *node.args[3:])
            node.update_kwarg("enable_gqa", True)
    graph.eliminate_dead_code()
