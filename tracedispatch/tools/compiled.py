"""The program that `td.jit` makes of a call, with the module of each instruction in its metadata."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tracedispatch._jax import bodies, hlo, source
from tracedispatch.dispatch import context, costs
from tracedispatch.graph.bodies import map_bodies
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Node
from tracedispatch.graph.rewriter import Rewriter
from tracedispatch.jit import ahead
from tracedispatch.jit.compiled import Compiled, jit
from tracedispatch.modes.counting import Names, Row, Walk, phase_in

_MARK = re.compile(r"/td\.(\d+)\b")
_HEAVY = ("dot", "convolution", "custom-call")


class Source(NamedTuple):
    """A node of the optimised graph."""

    row: Row
    line: str | None


class Instruction(NamedTuple):
    opcode: str
    names: list[str]
    """Its operands, and the computations that it calls."""
    mark: int | None
    argument: int | None
    """Of one of the program's parameters, its number among `inputs`."""


class NamedProgram:
    """A call's executable, with the source of each HLO instruction. Create it inside `dry_run`."""

    def __init__(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], **compiler_options: Any
    ) -> None:
        if isinstance(inner := getattr(fn, "__func__", None), Compiled):
            fn, args = inner, (fn.__self__, *args)  # type: ignore[attr-defined]
        executor = (fn if isinstance(fn, Compiled) else jit(fn))._executor
        self.call, whole = ahead.planned(executor, args, kwargs)
        self.inputs = whole.segment.sharded(whole.inputs(self.call.leaves))[1]
        self.slots = whole.kept or range(len(self.call.leaves))
        self.donated = whole.segment.placement.donated
        program = ahead.program_for(executor, whole, self.call, ()).executable(self.inputs)
        self.constants = [const.value for const in program.graph.constants]
        self.sources: list[Source] = []
        graph = self._marked(program.graph, (), 1)
        # JAX's persistent cache goes by the name. It would give a program with other metadata, and no dump.
        # A program that is run has one name in all processes.
        digest = hashlib.sha256(repr((self.sources, compiler_options)).encode()).hexdigest()
        self.name = f"{re.sub(r'[^A-Za-z0-9_]', '', executor.name)}_{digest[:12]}"
        named = Graph(graph.inputs, graph.nodes, graph.outputs, self.name)
        self.executable = program.runners[0].jit(named, **compiler_options).lower(*self.inputs).compile()
        self._computations: dict[str, list[str]] = {}
        self.instructions: dict[str, Instruction] = {}
        for name, computation in hlo.computations_in(self.executable.as_text()).items():
            found = {each[1:]: _read(instruction) for each, instruction in computation.instructions.items()}
            self._computations[name[1:]] = [*found]
            self.instructions |= found

    def _marked(self, graph: Graph, outer: Names, calls: int) -> Graph:
        rewriter, around = Rewriter(), context.path_in(outer)

        def replace(node: Node) -> Any:
            names = outer + node.origin.name_stack.stack
            path, copy = context.path_in(names), rewriter.copy(node)
            times = calls * (bodies.scan(node.inputs, node.params).length if node.kind == "scan" else 1)
            times *= bodies.shard_count(node.params) if node.kind == "shard_map" else 1
            entered = map_bodies(copy, lambda body: self._marked(body, names, times))
            row = Row(node.op.name, path, phase_in(names), calls, 0, 0)
            if entered is copy:
                counts = [each.flops for each in Walk([node]).rows]
                types = ([atom.aval for atom in atoms] for atoms in (node.inputs, node.outputs))
                flops = None if counts and {*counts} == {None} else calls * sum(filter(None, counts))
                row = row._replace(flops=flops, bytes=calls * costs.traffic(node.op, *types))
            self.sources.append(Source(row, node.origin.line))
            scopes = path.removeprefix(around).strip("/"), row.phase, f"td.{len(self.sources) - 1}"
            origin = node.origin.with_names(source.scopes(filter(None, scopes)))
            return rewriter.add(entered.with_inputs(entered.inputs, origin=origin))

        return rewriter.run(graph, replace)

    def shares(self, name: str) -> dict[int, float]:
        """The sources of an instruction, by number, with the share of each.

        A fusion around a matmul is the matmul's. Any other is divided evenly among its instructions.
        """
        own = self.instructions[name]
        called = [each for used in own.names for each in self._computations.get(used, ())]
        inner = [self.instructions[each] for each in called] if own.opcode == "fusion" else []
        marked = [
            each for each in inner if each.mark is not None and each.opcode not in ("constant", "parameter")
        ]
        counts = Counter(each.mark for each in [x for x in marked if x.opcode in _HEAVY] or marked or [own])
        return {mark: count / counts.total() for mark, count in counts.items() if mark is not None}

    def source_of(self, name: str) -> Source | None:
        """The source of an instruction. One that XLA has added, such as a copy, gets its operand's."""
        for _ in range(8):
            if (instruction := self.instructions.get(name)) is None:
                break
            if (mark := instruction.mark) is not None or (
                mark := max(self.shares(name), default=None)
            ) is not None:
                return self.sources[mark]
            name = next(iter(instruction.names), "")
        return None


def _read(given: hlo.Instruction) -> Instruction:
    opcode, metadata = given.opcode, given.attributes.partition("metadata={")[2]
    marks, argument = _MARK.findall(metadata), re.search(r'op_name="args\[(\d+)\]', metadata)
    number = int(argument[1]) if argument and opcode == "parameter" else None
    return Instruction(
        opcode,
        [name[1:] for name in (*given.operands, *given.names)],
        int(marks[-1]) if marks else None,
        number,
    )
