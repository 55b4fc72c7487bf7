"""A graph as a picture that folds by module.

A fold needs only what earlier ones make, so the folds of one level never form a cycle. A module that is
called twice, or has a backward pass, has a fold for each run. Folds are `<details>`, so need no script.
"""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

from tracedispatch._jax import core, jaxprs
from tracedispatch.dispatch.context import path_in
from tracedispatch.display import diagrams
from tracedispatch.display.diagrams import Box, diagram
from tracedispatch.display.reports import view
from tracedispatch.display.units import counted
from tracedispatch.graph.builder import read_jaxpr
from tracedispatch.graph.nodes import Block, Node, Var

_MOST_BOXES = 24
_MOST_LOOSE = 5
_MOST_INPUTS = 4

_STYLE = """<style>
.td-level{display:flex;gap:16px;align-items:flex-start}.td-level>svg{flex:none}
.td-folds>details[open]{border-left:2px solid rgba(128,128,128,.35);padding-left:8px}
.td-folds summary{white-space:nowrap}
</style>"""
_ON_CLICK = (
    "const box=event.target.closest('[data-opens]');if(!box)return;"
    "const folds=box.closest('.td-level').querySelector('.td-folds').children,fold=folds[box.dataset.opens];"
    "const open=!fold.open;for(const each of folds)each.open=false;fold.open=open;"
    "if(open)fold.firstChild.scrollIntoView({block:'nearest',inline:'nearest'})"
)


class _Placed(NamedTuple):
    node: Node
    path: tuple[str, ...]


class _Fold(NamedTuple):
    name: str
    members: Sequence[_Placed]
    depth: int
    """How many names of its members' paths are spelled by the folds around them."""
    parts: Sequence[_Fold] | None = None
    """Given for a fold that only gathers other folds."""

    @property
    def is_leaf(self) -> bool:
        return not self.name


def picture(graph: Block, name: str) -> str:
    heading = f"graph {name}: {counted(len(graph.nodes), 'operator')}. Click a thick box to unfold it."
    level = _whole(graph, ()) if graph.nodes else ""
    return view(f'{diagrams.STYLE}{_STYLE}<p>{escape(heading)}</p><div onclick="{_ON_CLICK}">{level}</div>')


def _whole(graph: Block, names: tuple[object, ...]) -> str:
    depth = len(_path(names))
    placed = [_Placed(node, _path(names + node.origin.name_stack.stack)) for node in graph.nodes]
    return _level(_folds(placed, depth), names)


def _path(names: tuple[object, ...]) -> tuple[str, ...]:
    return tuple(filter(None, path_in(names).split("/")))


def _runs(placed: Sequence[_Placed], depth: int) -> list[tuple[tuple[str, ...], list[_Placed]]]:
    """A node joins its module's last run, unless it needs something that a later run makes."""
    runs: list[tuple[tuple[str, ...], list[_Placed]]] = []
    latest: dict[object, int] = {}
    makers: dict[object, int] = {}
    for each in placed:
        names = each.path[depth : depth + 1]
        needed = [makers.get(atom, 0) for atom in each.node.inputs if isinstance(atom, Var)]
        key = names, each.node.origin.is_backward
        if latest.get(key, -1) < (max(needed, default=0) if names else max(len(runs) - 1, 0)):
            latest[key] = len(runs)
            runs.append((names, []))
        runs[latest[key]][1].append(each)
        makers.update(dict.fromkeys(each.node.outputs, latest[key]))
    return runs


def _folds(placed: Sequence[_Placed], depth: int) -> list[_Fold]:
    runs, folds = _runs(placed, depth), []
    for names, run in runs:
        if names:
            folds.append(_Fold(names[0], run, depth + 1, _folds(run, depth + 1)))
        elif len(run) > _MOST_LOOSE and len(runs) > 1 and len(placed) > _MOST_BOXES:
            folds.append(_Fold(_summary(run), run, depth))
        else:
            folds += [_Fold("", [each], depth) for each in run]
    opened = [each for fold in folds for each in _without_container(fold)]
    return opened if len(opened) <= _MOST_BOXES else folds


def _without_container(fold: _Fold) -> list[_Fold]:
    """A container such as `blocks` has no operators of its own, so its modules may take its place."""
    if not fold.parts or any(part.depth == fold.depth for part in fold.parts):
        return [fold]
    return [part._replace(name=f"{fold.name}/{part.name}") for part in fold.parts]


def _summary(run: Sequence[_Placed]) -> str:
    return f"{run[0].node.op.schema.name} … {run[-1].node.op.schema.name}"


def _gathered(folds: Sequence[_Fold]) -> Sequence[_Fold]:
    """At most `_MOST_BOXES` folds that hold these."""
    if len(folds) <= _MOST_BOXES:
        return folds
    count = max(math.ceil(len(folds) / _MOST_BOXES), _MOST_BOXES // 2)
    name = lambda fold: fold.name.partition(" … ")[0] or fold.members[0].node.op.schema.name
    runs = (folds[start : start + count] for start in range(0, len(folds), count))
    return [
        _Fold(
            f"{name(run[0])} … {name(run[-1])}", [m for each in run for m in each.members], run[0].depth, run
        )
        if len(run) > 1
        else run[0]
        for run in runs
    ]


def _level(folds: Sequence[_Fold], names: tuple[object, ...]) -> str:
    folds = _gathered(folds)
    makers = {var: i for i, fold in enumerate(folds) for each in fold.members for var in each.node.outputs}
    boxes, insides, arrows = list[Box](), list[str](), dict[tuple[int, int], None]()
    named: dict[Var, list[int]] = {}
    for index, fold in enumerate(folds):
        for atom in (atom for each in fold.members for atom in each.node.inputs if isinstance(atom, Var)):
            if makers.get(atom, index) != index:
                arrows[makers[atom], index] = None
            elif atom.name and fold.is_leaf:
                named.setdefault(atom, []).append(index)
        box, inside = _box(fold), "".join(_inside(fold, names))
        boxes.append(box._replace(opens=len(insides)) if inside else box)
        if inside:
            title = box.lines[0] + " (backward)" * (box.colour == "backward")
            insides.append(f"<details><summary>{escape(title)}</summary>{inside}</details>")
    for var, users in itertools.islice(named.items(), _MOST_INPUTS):
        arrows.update(dict.fromkeys((len(boxes), user) for user in users))
        boxes.append(Box([_shortened(var.name or ""), core.describe(var.aval)], tip=var.name or ""))
    return (
        f'<div class="td-level">{diagram(boxes, arrows)}<div class="td-folds">{"".join(insides)}</div></div>'
    )


def _shortened(name: str) -> str:
    return name if len(name) <= 32 else "…" + name[-31:]


def _box(fold: _Fold) -> Box:
    last = fold.members[-1].node
    colour = "backward" if last.origin.is_backward else "forward"
    if not fold.is_leaf:
        return Box([_shortened(fold.name), counted(len(fold.members), "operator")], colour, fold.name)
    types = ", ".join(core.describe(var.aval) for var in last.outputs)
    line = os.path.basename(last.origin.line or "")
    return Box([last.op.name.removeprefix("lax::"), _shortened(types)], colour, f"{types}\n{line}")


def _inside(fold: _Fold, names: tuple[object, ...]) -> Iterator[str]:
    if not fold.is_leaf:
        yield _level(fold.parts or _folds(fold.members, fold.depth), names)
    elif (node := fold.members[0].node).kind != "custom_jvp_call":
        for body in map(read_jaxpr, jaxprs.nested(node.params)):
            yield _whole(body, names + node.origin.name_stack.stack) if body.nodes else ""
