"""Giving each call of a module its own part of a stacked replacement, also within a scan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tracedispatch._jax import bodies, jaxprs
from tracedispatch._jax.primitives import read_tap, tap_primitive
from tracedispatch._jax.source import current_names
from tracedispatch.graph.bodies import graph_of, nodes_within
from tracedispatch.graph.graph import Graph, from_jaxpr
from tracedispatch.graph.interpreter import Schedule, run_node
from tracedispatch.graph.nodes import Node, named

_TURN = "turn"


class Turns:
    """A call that is being recorded gets a mark for its number, and `numbered` fills the marks in."""

    def __init__(self, *, is_recording: bool) -> None:
        self._is_recording = is_recording
        self._lengths: dict[str, int] = {}
        self._calls: Counter[str] = Counter()

    def pick(self, path: str, old: Any, new: Any) -> Any:
        """What replaces `old` in this call."""
        if _is_listed(old, new):
            self._lengths[path] = len(new)
            return new[min(self._next(path), len(new) - 1)]
        pairs = [*zip(jax.tree.leaves(old), jax.tree.leaves(new))]
        is_stack = lambda x, stack: (
            isinstance(x, jax.Array) and np.shape(stack)[1:] == x.shape != np.shape(stack)
        )
        is_alike = pairs and jax.tree.structure(old) == jax.tree.structure(new)
        if not is_alike or not all(is_stack(*each) for each in pairs):
            return new
        self._lengths[path] = len(pairs[0][1])
        mark = lambda: tap_primitive().bind(jnp.zeros((), np.int32), label=path, role=_TURN)
        number = mark() if self._is_recording else self._next(path)
        return jax.tree.map(lambda stack: jnp.asarray(stack)[number], new)

    def _next(self, path: str) -> int:
        self._calls[path] += 1
        return self._calls[path] - 1

    def numbered(self, graph: Graph) -> Graph:
        if paths := [path for path in self._lengths if path not in self._calls]:
            run = lambda *args: self._run(graph, args, dict.fromkeys(paths, np.int32(0)), 1)[0]
            graph = from_jaxpr(jaxprs.stage(run, [var.aval for var in graph.inputs]))
        self.check()
        return graph

    def _run(self, graph: Graph, args: Sequence[Any], counts: dict[str, Any], times: int) -> Any:
        """The graph's results, and the counts of calls after it. Enclosing scans run it `times` times."""
        names, counts = current_names(), dict(counts)

        def step(node: Node, operands: list[Any]) -> Sequence[Any]:
            if _is_mark(node):
                number = counts[path := read_tap(node.params)[0]]
                counts[path] = number + np.int32(1)
                self._calls[path] += times
                return [number]
            if not any(map(_is_mark, nodes_within([node]))):
                return run_node(node, operands, names)
            with node.origin.located(names):
                results, after = self._run_bodies(node, operands, counts, times)
            counts.update(after)
            return results  # type: ignore[no-any-return]

        return Schedule(graph.nodes, graph.outputs).run(zip(graph.inputs, args), step), counts

    def _run_bodies(self, node: Node, operands: list[Any], counts: dict[str, Any], times: int) -> Any:
        if (body := bodies.called_body(node.op.primitive, node.params)) is not None:
            return self._run(graph_of(body), operands, counts, times)
        if node.kind != "scan":
            raise NotImplementedError(
                f"A stack of replacements, one for each call, cannot be used inside {named(node)}. "
                "Give one replacement for all calls."
            )
        loop, before = bodies.scan(operands, node.params), self._calls.copy()

        def iteration(state: Any, slices: Any) -> Any:
            self._calls = before.copy()  # JAX may trace it twice
            given = [*loop.consts, *state[0], *slices]
            results, after = self._run(graph_of(loop.body), given, state[1], times * loop.length)
            return (results[: len(loop.carry)], after), results[len(loop.carry) :]

        (carry, after), ys = lax.scan(
            iteration, ([*loop.carry], counts), [*loop.xs], loop.length, loop.reverse
        )
        return [*carry, *ys], after

    def check(self) -> None:
        for path, length in self._lengths.items():
            if self._calls[path] != length:
                raise ValueError(
                    f"{path!r} is given a stack of {length} replacements, one for each call, "
                    f"but its number of calls is {self._calls[path]}."
                )


def _is_listed(old: Any, new: Any) -> bool:
    """Whether `new` is a list of things like `old`, as `td.capture` gives for calls whose types differ."""
    is_alike = lambda each: jax.tree.structure(each) == jax.tree.structure(old)
    return isinstance(new, list) and bool(new) and not is_alike(new) and all(map(is_alike, new))


def _is_mark(node: Node) -> bool:
    return node.op.primitive is tap_primitive() and read_tap(node.params)[1] == _TURN
