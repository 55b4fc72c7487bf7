"""`td.compare`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tracedispatch._jax import core
from tracedispatch.dispatch.guards import including
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.display.reports import Column, Shown, Table
from tracedispatch.graph.graph import interpret
from tracedispatch.jit.compiled import jit
from tracedispatch.modes.mode import Mode
from tracedispatch.rewrite.cleanup import remove_dead_code
from tracedispatch.rewrite.recognition import recognise
from tracedispatch.tools.dry_run import DryRun, Outcome, Site, dry_run, enclosing, output_names
from tracedispatch.tools.ranges import on_host

_WAYS = ("interpreted", "compiled", "eager")
_ROWS, _COLUMNS = 32, 2048
_BLOCK = 512


class _Sample(NamedTuple):
    """An array, or for a large one random sums of its rows, which keep lengths and distances on average."""

    values: np.ndarray
    exceptions: tuple[int, ...]
    """A checksum of where it is NaN, +inf and -inf."""

    @staticmethod
    def of(array: np.ndarray) -> _Sample:
        flat, exceptions = array.ravel(), tuple[int, ...]()
        if not (finite := np.isfinite(flat)).all():
            exceptions = tuple(
                hash(test.tobytes()) for test in (np.isnan(flat), flat == np.inf, flat == -np.inf)
            )
            flat = np.where(finite, flat, 0)
        wide = np.complex128 if flat.dtype.kind == "c" else np.float64
        if flat.size <= _ROWS * _COLUMNS:
            return _Sample(flat.astype(wide), exceptions)
        random, sums = np.random.default_rng(0), np.zeros((_ROWS, _COLUMNS), wide)
        for start in range(0, flat.size, _BLOCK * _COLUMNS):
            block = flat[start : start + _BLOCK * _COLUMNS].astype(wide)
            rows = np.pad(block, (0, -block.size % _COLUMNS)).reshape(-1, _COLUMNS)
            sums = sums + random.normal(size=(_ROWS, len(rows))) @ rows
        return _Sample(sums, exceptions)

    def error(self, reference: _Sample) -> float:
        if self.exceptions != reference.exceptions or self.values.shape != reference.values.shape:
            return math.inf
        distance = float(np.linalg.norm(self.values - reference.values))
        return distance and distance / float(
            max(np.linalg.norm(reference.values), np.linalg.norm(self.values))
        )


def _samples(values: Sequence[Any]) -> list[_Sample]:
    return [_Sample.of(array) for array in map(on_host, values) if array is not None]


def _error(got: Sequence[_Sample], expected: Sequence[_Sample]) -> float:
    return max((a.error(b) for a, b in zip(got, expected)), default=0.0)


class _Observing(Mode):
    """Sees each result as the program does: whole composites, after autocast and the backend."""

    key = Key.PreDispatch

    def __init__(self, note: Callable[[Site, list[_Sample]], None], compiled: bool) -> None:
        self._note, self._compiled = note, compiled

    def dispatch(self, op: Operator, args: tuple[Any, ...], params: Params) -> Any:
        out = op(*args, **params)
        is_number = lambda aval: core.is_array_type(aval) and isinstance(aval.dtype, np.dtype)
        results = [x for x in ([out] if op.has_one_result else out) if is_number(core.typeof(x))]
        if results and not jax.sharding.get_abstract_mesh().manual_axes:
            site = Site.here(op)
            note = lambda *values: self._note(site, _samples(values))
            if self._compiled:
                jax.debug.callback(note, *results, ordered=True)
            else:
                note(*results)
        return out


class Step(NamedTuple):
    """One operator call, with the error of its result, which includes the errors of the calls before it."""

    op: str
    module: str
    source: str | None
    phase: str
    iteration: tuple[int | None, ...]
    error: float


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison(Shown):
    """The result of `td.compare`.

    The error between two arrays is `norm(a - b) / max(norm(a), norm(b))`. It is infinite if their NaNs or
    infinities are in different places.
    """

    names: tuple[str, str]
    tolerance: float
    steps: Sequence[Step]
    outputs: dict[str, float]
    """The error of each result, and of each piece of updated state."""
    parted: Site | None
    """If the runs took different branches, the reference's first call that differs. `steps` ends there."""

    @property
    def first(self) -> Step | None:
        """The first call whose error is above the tolerance."""
        return next((step for step in self.steps if step.error > self.tolerance), None)

    @property
    def error(self) -> float:
        return max(self.outputs.values(), default=0.0)

    @functools.cached_property
    def by_module(self) -> dict[str, float]:
        """The largest error within each module."""
        found: dict[str, float] = {}
        for step in self.steps:
            found.update((path, max(found.get(path, 0.0), step.error)) for path in enclosing(step.module))
        return found

    def _parts(self) -> Iterator[str | Table]:
        yield f"{self.names[1]} against {self.names[0]}: the outputs differ by {self.error:.2g}."
        if (first := self.first) is not None:
            yield f"The first error above {self.tolerance:g} is {first.error:.2g}, from {Site(*first[:-1])}."
        else:
            yield f"No operator's error is above {self.tolerance:g}."
        if self.parted is not None:
            yield f"The runs take different courses from {self.parted}."
        error = Column("error", "{:.1e}".format, True)
        if modules := [item for item in self.by_module.items() if item[0]]:
            yield Table("By module", [Column("module"), error], modules, 12)
        if len(self.outputs) > 1:
            worst = sorted(self.outputs.items(), key=lambda item: -item[1])
            yield Table("By output", [Column("output"), error], worst, 5)


def compare(
    fn: Callable[..., Any],
    /,
    *args: Any,
    reference: Any = "interpreted",
    candidate: Any = "compiled",
    tolerance: float = 1e-3,
    **kwargs: Any,
) -> Comparison:
    """Run `fn(*args, **kwargs)` in two ways, and compare the result of every operator.

    `reference` and `candidate` may each be "interpreted" (one operator at a time, with XLA's own kernels),
    "eager" (the same with this package's kernels), "compiled" (under `td.jit`), or a scope to run in:
    `td.autocast(...)`, `td.use_backend(...)` or a mode.
    """
    for way in (reference, candidate):
        if not (way in _WAYS if isinstance(way, str) else isinstance(way, contextlib.AbstractContextManager)):
            raise ValueError(f"A way to run is one of {_WAYS} or a scope such as td.autocast(), got {way!r}.")
    expected: list[tuple[Site, list[_Sample]]] = []
    steps: list[Step] = []
    parted: list[Site] = []

    def check(site: Site, samples: list[_Sample]) -> None:
        if not parted:
            known, wanted = expected[len(steps)] if len(steps) < len(expected) else (site, None)
            if wanted is None or (known.op, known.module, known.source) != (
                site.op,
                site.module,
                site.source,
            ):
                parted.append(known)
            else:
                where = site if None in known.iteration else known
                steps.append(Step(*where, _error(samples, wanted)))

    with dry_run("td.compare", fn, args, kwargs) as dry:
        dry.need_values("td.compare")
        run = _runner(dry)
        wanted, changes = _run(dry, run, reference, lambda *seen: expected.append(seen))  # type: ignore[arg-type]
        got, _ = _run(dry, run, candidate, check)
        names = output_names(dry.call, changes, len(wanted))
    parted += [site for site, _ in expected[len(steps) : len(steps) + 1]]
    errors: dict[str, float] = {}
    for name, a, b in zip(names, got, wanted):
        errors[name] = max(errors.get(name, 0.0), _error(_samples([a]), _samples([b])))
    if len(got) != len(wanted):
        errors["the number of outputs"] = math.inf
    titles = [type(way).__name__ if isinstance(way, Mode) else str(way) for way in (reference, candidate)]
    return Comparison((titles[0], titles[1]), tolerance, steps, errors, next(iter(parted), None))


def _runner(dry: DryRun) -> Callable[..., Outcome]:
    if dry.recorded is None:
        return dry.run
    graph, changes = recognise(remove_dead_code(dry.recorded[0])), dry.recorded[1]
    return lambda leaves: (interpret(graph, leaves), changes)


def _run(dry: DryRun, run: Callable[..., Outcome], way: Any, note: Callable[..., None]) -> Outcome:
    dry.restore()
    if way != "compiled":
        plain = including(Key.XLA) if way == "interpreted" else contextlib.nullcontext()
        with plain if isinstance(way, str) else way, _Observing(note, compiled=False):
            return run(dry.call.leaves)
    found: list[Any] = []

    def outputs(leaves: Sequence[Any], observed: bool) -> list[Any]:
        with _Observing(note, compiled=True) if observed else contextlib.nullcontext():
            results, changes = run(leaves)
        found.append(changes)
        return results

    # Reading every result keeps XLA from fusing, so the outputs come from a run that nothing reads.
    compiled = jit(outputs, side_effects="once")
    if any(isinstance(x, jax.Array) and len(x.sharding.device_set) > 1 for x in dry.call.leaves):
        _run(dry, run, "eager", note)  # a program of several devices cannot call back in order
    else:
        jax.block_until_ready(compiled(dry.call.leaves, True))
    jax.effects_barrier()
    dry.restore()
    return compiled(dry.call.leaves, False), found[-1]
