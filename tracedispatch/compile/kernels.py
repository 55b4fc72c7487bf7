"""The process-wide cache of compiled fusion groups. Equal groups have one key, and share one kernel."""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from tracedispatch._jax import structure
from tracedispatch.capture.state.values import Static
from tracedispatch.compile.kernel_selection import Chosen, on_backend, tuning_on
from tracedispatch.dispatch.table import compilation_key
from tracedispatch.dispatch.target import Target
from tracedispatch.graph.graph import Graph, interpret
from tracedispatch.graph.key import GraphKey
from tracedispatch.graph.nodes import Atom, Const


class Placement(NamedTuple):
    """What `jax.jit` is told about a graph's inputs and outputs."""

    donated: tuple[int, ...] = ()
    inputs: tuple[Any, ...] | None = None
    outputs: tuple[Any, ...] | None = None

    @property
    def has_shardings(self) -> bool:
        return bool(self.inputs or self.outputs)

    @staticmethod
    def reusing(
        inputs: Sequence[Atom],
        outputs: Sequence[Atom],
        spare: Collection[Atom],
        shardings: Mapping[Atom, Any] = {},
    ) -> Placement:
        """Donate each `spare` input whose buffer an output of the same shape and dtype can reuse.

        `shardings` has one for each input and output, or is empty.
        """
        shard = lambda atom: shardings[atom].shard_shape(atom.aval.shape) if shardings else None
        kind_of = lambda atom: (atom.aval.shape, atom.aval.dtype, shard(atom))
        wanted = Counter(map(kind_of, outputs if spare else ()))
        found, spare = [], set(spare)
        for position, atom in enumerate(inputs):
            if atom in spare and wanted[kind := kind_of(atom)]:
                wanted[kind] -= 1
                found.append(position)
        ends = (
            tuple(shardings[atom] for atom in atoms) if shardings else None for atoms in (inputs, outputs)
        )
        return Placement(tuple(found), *ends)

    def jit(self, fn: Callable[..., list[Any]], name: str, **options: Any) -> Any:
        run = lambda *args: fn(*args)
        run.__name__ = run.__qualname__ = name
        if self.inputs is not None:
            options["in_shardings"] = self.inputs
        if self.outputs is not None:
            options["out_shardings"] = list(self.outputs)
        return jax.jit(run, donate_argnums=self.donated, **options)


def placed(values: Sequence[Any], shardings: Sequence[Any] | None) -> Sequence[Any]:
    if shardings is None:
        return values
    return [value if to is None else jax.device_put(value, to) for value, to in zip(values, shardings)]


class Kernel:
    """A fusion group's compiled code, and the graph from which the interpreter can run it too."""

    _keys = itertools.count(1)

    def __init__(
        self, graph: Graph, target: Target, placement: Placement, options: dict[str, Any], tune_on: Any
    ) -> None:
        self.key = next(self._keys)
        self.graph = graph
        self.chosen: Chosen = {}
        run = on_backend(graph, target, self.chosen, tuning_on(tune_on))
        self.compiled = placement.jit(run, graph.name, **options)


# A kernel stays for as long as some plan uses it.
_by_structure: weakref.WeakValueDictionary[Hashable, Kernel] = weakref.WeakValueDictionary()
_by_key: weakref.WeakValueDictionary[int, Kernel] = weakref.WeakValueDictionary()


def kernel_for(
    graph: Graph, target: Target, placement: Placement, options: dict[str, Any], tune_on: Any
) -> Kernel:
    """The kernel that all graphs equal to `graph` share. Only evaluate it: derivative rules may differ."""
    graph_key = GraphKey(graph.nodes, graph.outputs, graph.inputs)
    constants = tuple(structure.EXACT.constant(a.value) for a in graph_key.operands if isinstance(a, Const))
    given = tuple((name, _frozen(value)) for name, value in sorted(options.items()))
    key = (
        graph_key.key,
        constants,
        target,
        placement,
        given,
        tune_on,
        compilation_key(),
    )
    if (kernel := _by_structure.get(key)) is None:
        kernel = _by_structure[key] = Kernel(graph, target, placement, options, tune_on)
        _by_key[kernel.key] = kernel
    return kernel


def _frozen(option: Any) -> Static:
    return Static(tuple(sorted(option.items())) if isinstance(option, dict) else option, or_identity=True)


def run_fallback(key: int, args: Sequence[Any]) -> list[Any]:
    """Run a fusion group in the interpreter. `debug_state()` and `explain()` give the groups' keys."""
    if (kernel := _by_key.get(key)) is None:
        raise KeyError(
            f"No fusion group has the key {key!r}. A key lasts as long as some td.jit plan uses its group."
        )
    return interpret(kernel.graph, list(args))
