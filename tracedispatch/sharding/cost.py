"""The time and the memory of a sharded program on one device, by a model of how XLA fuses and overlaps."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tracedispatch._jax import partitioning
from tracedispatch.dispatch.kinds import VIEWS
from tracedispatch.graph.nodes import Atom, named
from tracedispatch.sharding.links import Parts
from tracedispatch.sharding.model import FUSED, PICKS, Model, edges, is_heavy, is_kernel
from tracedispatch.sharding.partition import Collective, Split, elements, resharding
from tracedispatch.sharding.program import COLLECTIVES, Block, Op, Program, shape_of
from tracedispatch.sharding.propagation import Sharding, Shardings

_ON_CHIP = 2**27
"""The most that any TPU can keep out of main memory between a loop's iterations."""
_LINEAR = VIEWS | {"add", "add_any", "convert_element_type", "same"}


class Sums(dict[str, float]):
    def __missing__(self, name: str) -> float:
        return 0.0

    def total(self) -> float:
        return sum(self.values())


@dataclasses.dataclass
class Cost:
    seconds: Sums = dataclasses.field(default_factory=Sums)
    """The time spent on "compute", on "memory", and on waiting for each collective."""
    busy: Sums = dataclasses.field(default_factory=Sums)
    """The seconds of each collective, waited for or not."""
    collectives: Counter[str] = dataclasses.field(default_factory=Counter)
    sent: Sums = dataclasses.field(default_factory=Sums)
    """The bytes of each collective."""
    totals: Sums = dataclasses.field(default_factory=Sums)
    """The "flops", those "in kernels", and the least seconds of "compute" and each axis."""
    peak: int = 0
    at_peak: list[tuple[Atom, int]] = dataclasses.field(default_factory=list)
    """The arrays that make up the peak, each with its bytes."""
    touched: list[float] = dataclasses.field(default_factory=list)
    """The bytes of each input that have to be read."""
    written: float = 0
    after: list[tuple[Collective, Atom]] = dataclasses.field(default_factory=list)
    """The all-reduces of values that a loop only accumulates. XLA does them once, after the loop."""

    def add(self, other: Cost, times: int) -> None:
        for name in ("seconds", "busy", "collectives", "sent", "totals"):
            for key, each in getattr(other, name).items():
                getattr(self, name)[key] += times * each


@dataclasses.dataclass(eq=False)
class _Buffer:
    bytes: int
    start: int
    end: int
    atom: Atom
    touched: float = 0
    is_given: bool = False


class _Value(NamedTuple):
    reads: dict[_Buffer, float]
    """The bytes of each buffer that a fusion reads to compute it. A stored array has only its own."""
    bytes: int
    sharding: Sharding
    is_stored: bool
    is_late: bool
    """Whether it waits for a matmul."""
    atom: Atom


def cost_of(program: Program, shardings: Shardings, model: Model) -> Cost:
    return _Run(model, shardings, program.main, None, program.donated).cost


def feeding(block: Block, loop: Op | None) -> set[Atom]:
    """The arrays that a matmul waits for, in this iteration or the next."""
    found: set[Atom] = set()
    for _ in range(2 if loop else 1):
        if loop:
            carried = zip(block.inputs[loop.consts :], block.outputs[: loop.carries])
            found.update(result for given, result in carried if given in found)
        for op in reversed(block.ops):
            if is_heavy(op) or not found.isdisjoint(op.outputs):
                found.update(op.inputs)
    return found


def added_up(block: Block, loop: Op, uses: Counter[Atom]) -> set[Atom]:
    """The terms of the sums that a loop carries and does not otherwise read."""
    carried = zip(block.inputs[loop.consts :], block.outputs[: loop.carries])
    starts = {result: given for given, result in carried if uses[given] == 1 and not uses[result]}
    found: set[Atom] = set()
    for op in reversed(block.ops):
        is_sum = op.kind in ("add", "add_any") and starts.get(op.outputs[0]) in op.inputs
        if is_sum or (op.kind in _LINEAR and op.outputs[0] in found):
            found.update(x for x in op.inputs if uses[x] == 1)
    return found


class _Run:
    """One pass through a block, in the program's order. `caller` is None for the program's own."""

    def __init__(
        self,
        model: Model,
        shardings: Shardings,
        block: Block,
        caller: Op | None,
        donated: Collection[int] = (),
    ) -> None:
        self.model, self.shardings, self.cost, self.now = model, shardings, Cost(), 0
        self._loop = caller if caller and caller.kind == "loop" else None
        self._feeding = feeding(block, self._loop)
        self._uses = Counter(x for op in block.ops for x in set(op.inputs))
        self._added_up = added_up(block, self._loop, self._uses) if self._loop else set()
        self._combined: set[Parts] = set()
        self._buffers: list[_Buffer] = []
        self._inner: dict[int, Cost] = {}
        """Of the blocks that the operator at each position runs."""
        self._values: dict[Atom, _Value] = {}
        self._resharded: dict[tuple[Atom, Sharding, str], _Value] = {}
        self._waits: list[tuple[str, float, float, str]] = []
        self._vector = self._streamed = 0.0
        self._last, self._phase = len(block.ops) + 1, "forward"
        carried = range(caller.consts, caller.consts + caller.carries) if caller else ()
        given = [self._given(x, caller is None, at in carried) for at, x in enumerate(block.inputs)]
        self._reusable = set(given) if caller else {given[at] for at in donated}
        results = set(block.outputs)
        for self.now, op in enumerate(block.ops, 1):
            self._phase = op.phase
            self._do(op)
            for var in results.intersection(op.outputs):
                self._values[var] = self._stored(self._values[var])
        self._finish(block, caller, given, [given[at] for at in donated])

    def _given(self, atom: Atom, is_held: bool, is_late: bool = False) -> _Buffer:
        sharding = self.shardings[atom]
        size = self.model.bytes(atom, sharding)
        self._buffers.append(buffer := _Buffer(size * is_held, 0, self._last, atom, is_given=True))
        self._values[atom] = _Value({buffer: size}, size, sharding, True, is_late, atom)
        return buffer

    def _value(self, atom: Atom) -> _Value:
        if atom not in self._values:
            self._given(atom, True)  # a constant
        return self._values[atom]

    def _new(self, atom: Atom, sharding: Sharding, is_late: bool) -> _Value:
        size = self.model.bytes(atom, sharding)
        self._buffers.append(buffer := _Buffer(size, self.now, self.now, atom))
        return _Value({buffer: size}, size, sharding, True, is_late, atom)

    def _read(self, values: Sequence[_Value], most: float = math.inf) -> float:
        reads = _merged(values)
        for buffer, size in reads.items():
            buffer.end = max(buffer.end, self.now)
            buffer.touched = max(buffer.touched, min(size, most))
        return sum(min(size, most) for size in reads.values())

    def _stored(self, value: _Value) -> _Value:
        if value.is_stored:
            return value
        self._streamed += self._read([value]) + value.bytes
        return self._new(value.atom, value.sharding, value.is_late)

    def _work(self) -> float:
        model = self.model
        streamed = self._streamed / model.bandwidth / model.constants.memory
        return self.cost.seconds.total() + max(streamed, self._vector)

    def _wait(self, name: str, seconds: float, atom: Atom, is_late: bool) -> None:
        when = "ahead" if not is_late else "between" if atom in self._feeding else "behind"
        self._waits.append((name, seconds, self._work(), when))
        self.cost.busy[name] += seconds

    def _send(self, each: Collective, atom: Atom, is_late: bool, widest: int = 16) -> None:
        if not each.group or not (itemsize := min(self.model.itemsize(atom), widest)):
            return
        each = self.model.as_run(each)
        least, seconds = self.model.seconds(each, itemsize)
        is_new = True
        if each.kind == "all-reduce" and atom in self._added_up:
            return self.cost.after.append((each, atom))
        if each.kind == "all-reduce" and atom not in self._feeding:  # XLA combines these into one
            is_new = each.group not in self._combined
            self._combined.add(each.group)
            seconds = seconds if is_new else least / self.model.constants.link
        axes = [*dict.fromkeys(part.axis for part in each.group)]
        self.cost.collectives[each.kind] += is_new
        name = f"{each.kind} over {', '.join(axes)}"
        self.cost.sent[name] += each.elements * itemsize * (2 if each.kind == "all-reduce" else 1)
        self.cost.totals[f"over {', '.join(sorted(axes))}"] += least
        self._wait(name, seconds, atom, is_late)

    def _moved(self, value: _Value, atom: Atom, to: Sharding, summed: Parts = (), widest: int = 16) -> _Value:
        if to == value.sharding and not summed:
            return value
        size = self.model.bytes(atom, to)
        if not (steps := resharding(shape_of(atom), value.sharding, to, summed)) or not value.reads:
            reads = {buffer: min(each, size) for buffer, each in value.reads.items()}
            return _Value(reads, size, to, False, value.is_late, atom)
        self._read([self._stored(value)])
        for step in steps:
            self._send(step, atom, value.is_late, widest)
        return self._new(atom, to, value.is_late)

    def _operand(self, atom: Atom, to: Sharding, widest: int = 16) -> _Value:
        if (value := self._value(atom)).sharding == to:
            return value
        if (key := (atom, to, self._phase)) not in self._resharded:
            self._resharded[key] = self._moved(value, atom, to, widest=widest)
        return self._resharded[key]

    def _do(self, op: Op) -> None:
        if op.blocks:
            return self._enter(op)
        if op.kind == "same":
            return self._same(op)
        model, arrays = self.model, [*op.inputs, *op.outputs]
        given = [self.shardings[x] for x in arrays]
        if op.flops is None and op.kind not in COLLECTIVES and any(map(shape_of, op.outputs)):
            model.notes[f"{named(op.node)} has no count of its FLOPs, so only its bytes count."] = None
        if op.factors is None and op.kind not in COLLECTIVES and any(map(any, given[: len(op.inputs)])):
            model.notes[f"{named(op.node)} cannot be split, so each device does all of it."] = None
        split = model.split(op, given, lambda atom, to: (atom, to, self._phase) in self._resharded)
        operands = [self._operand(x, to, model.widest_sent(op)) for x, to in zip(op.inputs, split.shardings)]
        made = split.shardings[len(op.inputs) :]
        results = self._fused(op, operands, made) if op.kind in FUSED else self._kernel(op, operands, split)
        self._count(op, split)
        for var, value in zip(op.outputs, results):
            if value.reads and (edge := edges(op, split)):
                self._send(edge, var, value.is_late)
            value = self._moved(value, var, self.shardings[var], split.summed)
            is_shared = self._uses[var] > 1 and value.bytes and sum(value.reads.values()) > value.bytes
            self._values[var] = self._stored(value) if is_shared else value

    def _same(self, op: Op) -> None:
        (atom,), (var,), model = op.inputs, op.outputs, self.model
        value = self._operand(atom, sharding := self.shardings[var])
        if partitioning.is_on_host(atom.aval) != partitioning.is_on_host(var.aval):
            self._read([value])
            size = model.itemsize(var) * elements(shape_of(var), sharding)
            rate = model.links.torus.host / model.links.chip.devices
            self._wait("transfers with the host", size / rate, var, partitioning.is_on_host(var.aval))
            value = self._new(var, sharding, value.is_late)
        self._values[var] = value

    def _fused(self, op: Op, operands: list[_Value], made: Sequence[Sharding]) -> list[_Value]:
        reads, results = _merged(operands), []
        for var, sharding in zip(op.outputs, made):
            size = self.model.bytes(var, sharding)
            share = size / max(operands[0].bytes, 1) if op.kind in PICKS else 1
            is_view = op.kind in ("reshape", "squeeze", "transpose", "name", "stop_gradient", "pvary")
            own = {buffer: each * share for buffer, each in reads.items()} if share < 1 else reads
            is_late = any(each.is_late for each in operands)
            results.append(_Value(own, size, sharding, is_view and operands[0].is_stored, is_late, var))
        return results

    def _kernel(self, op: Op, operands: list[_Value], split: Split) -> list[_Value]:
        model, made = self.model, split.shardings[len(op.inputs) :]
        is_late = is_heavy(op) or any(each.is_late for each in operands)
        if op.kind == "dynamic_update_slice" or op.kind.startswith("scatter"):
            return [self._updated(operands, is_late)]
        results = [self._new(x, to, is_late) for x, to in zip(op.outputs, made)]
        if op.kind in COLLECTIVES:
            self._read([*map(self._stored, operands)])
            names = partitioning.collective_axes(op.node.params)
            group = tuple(part for name in names for part in model.links.parts[name])
            for at, var in enumerate(op.outputs):
                most = max(
                    elements(shape_of(var), made[at]), elements(shape_of(op.inputs[at]), split.shardings[at])
                )
                self._send(Collective(COLLECTIVES[op.kind], group, most), var, is_late)
            return results
        written = sum(each.bytes for each in results)
        moved = written + self._read(operands, written if op.kind == "gather" else math.inf)
        if not is_heavy(op):
            self._streamed += moved
            return results
        least, compute = model.matmul_seconds(op, split)
        memory = moved / model.bandwidth / model.constants.memory
        self.cost.seconds["compute" if compute >= memory else "memory"] += max(compute, memory)
        self.cost.totals["compute"] += least
        return results

    def _updated(self, operands: list[_Value], is_late: bool) -> _Value:
        """A scatter or an update works in place, unless the array is an argument that is not donated."""
        whole = self._stored(operands[0])
        if any(each.is_given and each not in self._reusable for each in whole.reads):
            whole = self._stored(whole._replace(is_stored=False))
        self._read([whole], 0)
        self._streamed += 2 * self._read(operands[1:])
        return whole._replace(is_late=is_late)

    def _count(self, op: Op, split: Split) -> None:
        self.cost.totals["flops"] += (flops := self.model.flops_of(op, split))
        self.cost.totals["in kernels"] += flops * (is_kernel(op) or op.kind == "ragged_dot_general")
        if not is_heavy(op):
            seconds = flops / self.model.vector_flops
            if any(x in self.model.logits for x in op.inputs):
                self.cost.seconds["compute"] += seconds
            else:
                self._vector += seconds

    def _enter(self, op: Op) -> None:
        model, sliced = self.model, op.consts + op.carries if op.kind == "loop" else len(op.inputs)
        inner, block = max(
            ((_Run(model, self.shardings, block, op).cost, block) for block in op.blocks),
            key=lambda x: x[0].seconds.total(),
        )
        self.cost.add(inner, op.trips)
        for each, atom in inner.after:
            self._send(each, atom, True)
        is_read_again = sum(inner.touched[: op.consts]) > _ON_CHIP
        for at, (atom, var) in enumerate(zip(op.inputs, block.inputs)):
            to = (
                self.shardings[atom]
                if op.kind == "shard_map"
                else ((),) * (at >= sliced) + self.shardings[var]
            )
            value, is_carried = (
                self._stored(self._operand(atom, to)),
                op.consts <= at < op.consts + op.carries,
            )
            for buffer in value.reads:
                times = op.trips if at >= sliced or (at < op.consts and is_read_again) else 1
                buffer.touched = max(buffer.touched, times * inner.touched[at])
                buffer.end = max(buffer.end, self.now - is_carried)
        self._inner[self.now] = inner
        for at, (var, result) in enumerate(zip(op.outputs, block.outputs)):
            made = ((),) * (op.kind == "loop" and at >= op.carries) + self.shardings[result]
            made = self.shardings[var] if op.kind == "shard_map" else made
            value = self._new(var, made, True)
            self._values[var] = self._moved(value, var, self.shardings[var])

    def _finish(self, block: Block, caller: Op | None, given: list[_Buffer], donated: list[_Buffer]) -> None:
        self.now, cost, spare = self._last, self.cost, Counter(each.bytes for each in donated)
        for at, atom in enumerate(block.outputs):
            to = self.shardings[atom]
            if self._loop and at < self._loop.carries:
                to = self.shardings[block.inputs[self._loop.consts + at]]
            for buffer in self._stored(self._operand(atom, to)).reads:
                if buffer.end < self.now:
                    buffer.end = self.now
                    cost.written += buffer.bytes
                    if caller or spare[buffer.bytes]:  # it is written where the caller keeps it
                        spare[buffer.bytes] -= 1
                        buffer.bytes = 0
        changes = [0] * (self.now + 2)
        for buffer in self._buffers:
            changes[buffer.start] += buffer.bytes
            changes[max(buffer.start - 1, buffer.end) + 1] -= buffer.bytes
        held = [*itertools.accumulate(changes)]
        for at, inner in self._inner.items():
            held[at] += inner.peak
        cost.peak, cost.touched = max(held), [each.touched for each in given]
        at = held.index(cost.peak)
        cost.at_peak = [(x.atom, x.bytes) for x in self._buffers if x.bytes and x.start <= at <= x.end]
        cost.at_peak += self._inner[at].at_peak if at in self._inner else []
        work = self._work()
        rest = work - cost.seconds.total()
        cost.seconds["compute" if self._vector >= rest else "memory"] += rest
        self._overlap(work)

    def _overlap(self, work: float) -> None:
        """A weight's collective runs during the work before it, and a gradient's during the work after it."""
        is_cycle = self._loop is not None and self._loop.trips > 1
        constants = self.model.constants
        hidden = {"ahead": 0.0, "behind": 0.0, "between": 0.0}
        order = [x for x in self._waits if x[3] == "ahead"] + [
            x for x in self._waits[::-1] if x[3] != "ahead"
        ]
        for name, seconds, before, when in order:
            room = work if is_cycle or when == "between" else before if when == "ahead" else work - before
            room = min(room - hidden[when], work - sum(hidden.values()))
            hidden[when] += (gain := max(min(constants.overlap * seconds, room), 0))
            self.cost.seconds[name] += seconds - gain


def _merged(values: Sequence[_Value]) -> dict[_Buffer, float]:
    if len(values) == 1:
        return values[0].reads
    found: dict[_Buffer, float] = {}
    for value in values:
        for buffer, size in value.reads.items():
            found[buffer] = max(found.get(buffer, 0), size)
    return found
