"""`td.memory`."""

from __future__ import annotations

import functools
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from tracedispatch._jax import nnx
from tracedispatch._jax.compiler import Buffer, buffers_in, memory_of
from tracedispatch._jax.tracebacks import boundary
from tracedispatch.capture.state.call import Call
from tracedispatch.dispatch.values import Value
from tracedispatch.display.plots import Plot
from tracedispatch.display.reports import Column, Shown, Table
from tracedispatch.display.units import size
from tracedispatch.modules.paths import paths_of_modules
from tracedispatch.tools.compiled import NamedProgram
from tracedispatch.tools.dry_run import dry_run, enclosing

KINDS = ("weights", "optimizer", "inputs", "saved activations", "temporaries", "results", "unused")
_NAMES_WEIGHTS = re.compile(r"param|weight|model|variables|kernel|embedding", re.IGNORECASE)


class Held(NamedTuple):
    kind: str
    module: str
    line: str | None
    bytes: int
    what: str


class MemoryProfile(Shown):
    """The arrays that are alive at a program's peak memory.

    Each entry of `by_kind`, `by_module` and `by_line` is a `MemoryProfile` of some of those arrays.
    """

    def __init__(self, arrays: Sequence[Held], course: dict[str, np.ndarray] | None = None) -> None:
        self._arrays, self._course = arrays, course

    @property
    def bytes(self) -> int:
        return sum(each.bytes for each in self._arrays)

    @property
    def peak_bytes(self) -> int:
        """The peak memory on each device. It is the same as `bytes`."""
        return self.bytes

    def _by(
        self, keys: Callable[[Held], Iterable[str]], always: Iterable[str] = ()
    ) -> dict[str, MemoryProfile]:
        groups: dict[str, list[Held]] = defaultdict(list, {key: [] for key in always})
        for each in self._arrays:
            for key in keys(each):
                groups[key].append(each)
        return {key: MemoryProfile(arrays) for key, arrays in groups.items()}

    @functools.cached_property
    def by_kind(self) -> dict[str, MemoryProfile]:
        """By "weights", "optimizer", "inputs", "saved activations", "temporaries", "results" and "unused"."""
        return self._by(lambda each: [each.kind], KINDS)

    @functools.cached_property
    def by_module(self) -> dict[str, MemoryProfile]:
        """By module path. An entry includes the modules inside it, and the root's path is ""."""
        return self._by(lambda each: enclosing(each.module))

    @functools.cached_property
    def by_line(self) -> dict[str, MemoryProfile]:
        """By the "file:line" that computed each array. Arguments are left out."""
        return self._by(lambda each: filter(None, [each.line]))

    def plot(self) -> Plot:
        """Plot the bytes of each kind of array, from the program's first instruction to its last."""
        if (course := self._course) is None:
            raise ValueError("Call plot() on the result of td.memory itself, not on one of its entries.")
        kinds = [kind for kind in KINDS if kind in course]

        def draw(axes: Any) -> None:
            steps = np.arange(len(course[kinds[0]]))
            axes.stackplot(steps, [course[kind] for kind in kinds], labels=kinds, step="post", alpha=0.8)
            axes.axhline(self.bytes, color="gray", linestyle="--", label="reserved by XLA")
            axes.set(xlabel="instructions, in XLA's order", xlim=(0, max(steps[-1], 1)))
            axes.yaxis.set_major_formatter(lambda count, _: size(count))
            axes.figure.legend(loc="outside right upper", reverse=True)

        rows = [(kind, int(course[kind].max())) for kind in kinds]
        return Plot(draw, Table("The most of each kind", [Column(""), Column("bytes", size)], rows).text())

    def _parts(self) -> Iterator[str | Table]:
        yield f"{size(self.bytes)} at the peak."
        ranked = lambda parts: sorted(
            ((k, part) for k, part in parts.items() if k and part.bytes), key=lambda x: -x[1].bytes
        )
        amount = Column("bytes", size, True)
        yield Table(
            "By kind", [Column("kind"), amount], [(k, part.bytes) for k, part in ranked(self.by_kind)]
        )
        if modules := ranked(self.by_module):
            kinds = [kind for kind in KINDS if any(part.by_kind[kind].bytes for _, part in modules)]
            rows = [
                (k, part.bytes, *(part.by_kind[kind].bytes or None for kind in kinds)) for k, part in modules
            ]
            yield Table(
                "By module", [Column("module"), amount, *(Column(kind, size) for kind in kinds)], rows, 8
            )
        if lines := ranked(self.by_line):
            largest = lambda part: max(part._arrays, key=lambda each: each.bytes).what
            rows = [(os.path.basename(line), part.bytes, largest(part)) for line, part in lines]
            yield Table("By line", [Column("line"), amount, Column("largest array")], rows, 6)


def _arguments(call: Call) -> list[tuple[str, str]]:
    """The kind and the module of each of a call's leaves."""
    is_optax = lambda x: type(x).__module__.startswith("optax")
    is_part = lambda x: is_optax(x) or nnx.is_object(x) or isinstance(x, Value)
    found = []
    for keys, part in jax.tree.leaves_with_path(call.as_given(), is_part):
        names = [jax.tree_util.keystr((key,), simple=True) for key in keys[2:]]
        module = "/".join(names[names.index("params") + 1 if "params" in names else 0 : -1])
        kind = "optimizer" if is_optax(part) else "weights" if isinstance(part, Value) else None
        found += [(kind, module)] * len(jax.tree.leaves(part, nnx.is_object))
    owners: dict[int, str] = {}
    for module, path in paths_of_modules(call.modules()):
        for _, holder in nnx.holders_of_arrays(
            module
        ):  # an inner module comes later, and so has the last word
            owners |= dict.fromkeys(map(id, (holder, *jax.tree.leaves(holder))), path)
    described = []
    for at, place in enumerate(call.places()):
        if at < call.plain and place.leaf is not None:
            kind, module = found[place.leaf]
            kind = kind or ("weights" if _NAMES_WEIGHTS.search(place.name) else "inputs")
            described.append((kind, module if kind == "weights" else ""))
            continue
        source = call.sources[at - call.plain]
        owner = owners.get(id(source if nnx.is_variable(source) else call.leaves[at]))
        is_optimizer = isinstance(source, nnx.loaded().OptState)
        described.append(("optimizer", "") if is_optimizer else ("weights", owner or ""))
    return described


def _spells(path: str, module: str) -> bool:
    """A call's path may have names that a weight's lacks: Linen's top module, and named scopes."""
    names = iter(path.split("/"))
    return path.rpartition("/")[2] == module.rpartition("/")[2] and all(x in names for x in module.split("/"))


def _described(program: NamedProgram, buffers: Sequence[Buffer], order: Sequence[str]) -> list[Held]:
    arguments, places, by_allocation = _arguments(program.call), program.call.places(), {}
    paths = sorted({path for source in program.sources for path in enclosing(source.row.module)}, key=len)
    full = functools.cache(lambda module: next((path for path in paths if _spells(path, module)), module))
    for each in buffers:
        instruction = program.instructions.get(each.instruction)
        if each.is_argument and instruction and instruction.argument is not None:
            at = program.slots[instruction.argument]
            kind, module = arguments[at]
            by_allocation[each.allocation] = Held(kind, full(module), None, 0, places[at].name)

    def held(buffer: Buffer) -> Held:
        if buffer.allocation in by_allocation:
            return by_allocation[buffer.allocation]._replace(bytes=buffer.bytes)
        source, last = program.source_of(buffer.instruction), buffer.end >= len(order) - 1
        reader = None if last else program.source_of(order[buffer.end])
        is_saved = source and reader and source.row.phase == "forward" != reader.row.phase
        kind = "results" if last else "saved activations" if is_saved else "temporaries"
        what = f"{buffer.type} from {source.row.op}" if source else buffer.type
        return Held(
            kind, source.row.module if source else "", source.line if source else None, buffer.bytes, what
        )

    return [*map(held, buffers)]


@boundary
def memory(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> MemoryProfile:
    """Compile `fn(*args, **kwargs)` as `td.jit` would, and report what fills the memory at its peak.

    Nothing is run, so arrays may be `jax.ShapeDtypeStruct`s and models from `nnx.eval_shape`.
    If `fn` is a `td.jit` function, its options apply, such as donation and `memory_limit`.
    """
    with dry_run("td.memory", fn, args, kwargs), tempfile.TemporaryDirectory() as folder:
        program = NamedProgram(fn, args, kwargs, xla_dump_to=folder)
        buffers, order = buffers_in(Path(folder))
    described = _described(program, buffers, order)
    course: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(order) + 1, np.int64))
    for buffer, each in zip(buffers, described):
        course[each.kind][buffer.start : buffer.end + 1] += buffer.bytes
    peak = int(np.argmax(sum(course.values())))
    alive = [each for buffer, each in zip(buffers, described) if buffer.start <= peak <= buffer.end]
    unused = max(memory_of(program.executable).peak - sum(each.bytes for each in alive), 0)
    return MemoryProfile([*alive, Held("unused", "", None, unused, "")], dict(course))
