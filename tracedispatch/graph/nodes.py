"""The parts of a graph: values, and the operator calls between them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

from tracedispatch._jax import core, structure
from tracedispatch._jax.core import Aval
from tracedispatch._jax.primitives import holds_code
from tracedispatch._jax.source import Origin
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.dispatch.table import compilation_key


class Var:
    """An input of a graph or a result of one of its nodes."""

    __slots__ = ("aval", "name", "producer")

    def __init__(self, aval: Aval, producer: Node | None = None, name: str | None = None) -> None:
        self.aval = aval
        self.producer = producer
        self.name = name

    def __repr__(self) -> str:
        return f"Var({self.name or ''}: {core.describe(self.aval)})"


class Const:
    """A value from outside the graph. `recipe`, if known, is an equal value of another graph."""

    __slots__ = ("__weakref__", "aval", "recipe", "value")
    producer = None

    def __init__(self, value: Any, recipe: Atom | None = None) -> None:
        self.value = value
        self.aval = core.typeof(value)
        self.recipe = recipe

    def __repr__(self) -> str:
        return f"Const({core.describe(self.aval)})"


Atom = Var | Const


def is_traced_constant(atom: Atom) -> bool:
    """Whether `atom` is a value of a transformation around the graph."""
    return isinstance(atom, Const) and isinstance(atom.value, core.Tracer)


class Node:
    """One call of an operator. `inputs` and `params` are as in a jaxpr's equation."""

    __slots__ = ("__weakref__", "effectful", "inputs", "kind", "op", "origin", "outputs", "params")

    def __init__(
        self,
        op: Operator,
        inputs: Sequence[Atom],
        params: Params,
        avals: Sequence[Aval],
        effectful: bool,
        origin: Origin,
    ) -> None:
        self.op = op
        self.kind: str = op.primitive.name
        """The primitive's name: "add" for `lax::add`, and the full name for a defined operator."""
        self.inputs = tuple(inputs)
        self.params = params
        self.outputs = tuple([Var(aval, self) for aval in avals])
        self.effectful = effectful
        self.origin = origin

    @property
    def key(self) -> Hashable:
        """All that tracing this call depends on. None if its params hold code, which no cache is to keep."""
        if holds_code(self.params):
            return None
        call = structure.EXACT.call(self.op.primitive, self.params), *(atom.aval for atom in self.inputs)
        return call, self.origin.settings, compilation_key()

    def with_inputs(
        self, inputs: Sequence[Atom], params: Params | None = None, origin: Origin | None = None
    ) -> Node:
        avals = [var.aval for var in self.outputs]
        params = self.params if params is None else params
        return Node(self.op, inputs, params, avals, self.effectful, origin or self.origin)

    def __repr__(self) -> str:
        return f"Node({self.op.name})"


class Block(Protocol):
    """A graph or a body, as what reads them needs it."""

    @property
    def inputs(self) -> Sequence[Var]: ...
    @property
    def nodes(self) -> Sequence[Node]: ...
    @property
    def outputs(self) -> Sequence[Atom]: ...


def named(node: Node) -> str:
    """For a message: its operator and the user's line."""
    return f"{node.op.name} ({node.origin.line or 'unknown line'})"
