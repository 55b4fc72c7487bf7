"""A graph as text: one line for each node, with its types, its telling params and the user's line."""

from __future__ import annotations

import enum
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tracedispatch._jax import core, jaxprs
from tracedispatch.graph.builder import read_jaxpr
from tracedispatch.graph.nodes import Atom, Block, Const, Node, Var

# Params that only repeat the result's type, or that are JAX's own bookkeeping.
_UNTELLING = frozenset(
    {
        *(
            "shape",
            "new_sizes",
            "new_dtype",
            "dtype",
            "weak_type",
            "preferred_element_type",
            "ft_in",
            "ft_out",
        ),
        *("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "symbolic_zeros", "num_consts", "ctx_mesh"),
        *("in_layouts", "out_layouts", "donated_invars", "keep_unused", "inline", "compiler_options_kvs"),
    }
)
_WIDTH = 100


def format_graphs(graphs: dict[str, Block]) -> str:
    """By name. A variable that the graphs share has one name."""
    printer = _Printer()
    return "\n".join(
        line for name, graph in graphs.items() for line in printer.lines(graph, f"graph {name}", "")
    )


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Var, str] = {}
        self.numbers = itertools.count()

    def declare(self, variables: Sequence[Var]) -> list[str]:
        for var in variables:
            if var not in self.names:
                self.names[var] = f"%{var.name or next(self.numbers)}"
        return [f"{self.names[var]}: {core.describe(var.aval)}" for var in variables]

    def use(self, value: Atom | list[Any] | None) -> str:
        if isinstance(value, Var):
            return self.names[value]
        if isinstance(value, Const):
            is_number = isinstance(value.value, (np.ndarray, np.generic, int, float, complex))
            if is_number and not value.aval.shape:
                return str(np.asarray(value.value, value.aval.dtype)[()])
            return f"const {core.describe(value.aval)}"
        return "None" if value is None else f"[{', '.join(map(self.use, value))}]"

    def lines(self, graph: Block, title: str, indent: str) -> Iterator[str]:
        inputs = self.declare(graph.inputs)
        if len(header := f"{indent}{title}({', '.join(inputs)}):") <= _WIDTH:
            yield header
        else:
            yield from (f"{indent}{title}(", *(f"{indent}    {text}," for text in inputs), f"{indent}):")
        for node in graph.nodes:
            yield from self.node(node, indent + "  ")
        yield f"{indent}  return {', '.join(map(self.use, graph.outputs))}".rstrip()

    def node(self, node: Node, indent: str) -> Iterator[str]:

        args, params = node.op.unpack(node.inputs, node.params)
        bodies = [(name, body) for name, value in params.items() for body in jaxprs.nested({name: value})]
        hidden = _UNTELLING | {name for name, _ in bodies}
        shown = [f"{k}={_value(v)}" for k, v in params.items() if k not in hidden and v is not None]
        call = f"{node.op.name}({', '.join([*map(self.use, args), *shown])})"
        results = ", ".join(self.declare(node.outputs))
        line = node.origin.line
        comment = f"  # {os.path.basename(line)}" if line else ""
        yield f"{indent}{results} = {call}{comment}" if results else f"{indent}{call}{comment}"
        for name, body in bodies:
            yield from self.lines(read_jaxpr(body), name, indent + "  ")


def _value(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_value, value))}{',' * (len(value) == 1)})"
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, float):
        return f"{value:.7g}"
    text = " ".join(str(getattr(value, "__name__", value)).split())
    return text if len(text) <= 60 else text[:57] + "..."
