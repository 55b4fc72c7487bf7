"""`td.capture` and `td.patch`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tracedispatch._jax import core, nnx
from tracedispatch._jax.primitives import read_tap, tap_primitive
from tracedispatch.capture.state.call import Call, Caller, check_callable
from tracedispatch.capture.state.changes import Changes
from tracedispatch.dispatch.context import context
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.dispatch.with_values import call_with_values
from tracedispatch.display.reports import Column, Shown, Table
from tracedispatch.graph.bodies import walk
from tracedispatch.graph.graph import Graph, interpret
from tracedispatch.graph.recording import record_if_possible
from tracedispatch.modes.mode import Mode
from tracedispatch.modules.globs import check_globs, is_at, read_globs, unmatched
from tracedispatch.modules.paths import naming_modules
from tracedispatch.tools.dry_run import DryRun, Outcome, dry_run
from tracedispatch.tools.ranges import Range
from tracedispatch.tools.taps import INPUT, scopes_in, tap_operators, tap_scopes, tapping, untapped
from tracedispatch.tools.turns import Turns

P = ParamSpec("P")
R = TypeVar("R")


def _is_at(site: str, glob: str) -> bool:
    """As for modules. What follows a colon, "input" or an operator's name, must be the same in both."""
    (path, _, part), (wanted, _, named) = site.partition(":"), glob.partition(":")
    return part == named and is_at(path, wanted)


class _Taps:
    """Replaces and marks the outputs of modules while a function is traced or run."""

    def __init__(self, marked: Sequence[str], replace: Mapping[str, Any] | None) -> None:
        if not isinstance(replace, Mapping | None):
            raise TypeError(f'Replacements must be a mapping such as {{"blocks/0": 0.0}}, got {replace!r}.')
        self._marked = marked
        self._replace = {read_globs(glob)[0]: value for glob, value in (replace or {}).items()}
        self.globs = [*marked, *self._replace]
        self.paths: set[str] = set()
        self.sites: list[tuple[str, Any, list[Any]]] = []
        """For each traced call of a module: its path, its output's tree, and those leaves that are static."""
        self.turns = Turns(is_recording=True)

    def __call__(self, path: str, output: Any) -> Any:
        self.paths.add(path)
        for glob, new in self._replace.items():
            if _is_at(path, glob):
                own = new(output) if callable(new) else self.turns.pick(path, output, new)
                output = _replaced(path, output, own)
        if not any(_is_at(path, glob) for glob in self._marked):
            return output
        leaves, tree = jax.tree.flatten(output, nnx.is_object)
        self.sites.append((path, tree, [None if isinstance(x, jax.Array) else x for x in leaves]))
        mark = lambda x, leaf: tap_primitive().bind(x, label=(len(self.sites) - 1, leaf), role="constant")
        return tree.unflatten([mark(x, i) if isinstance(x, jax.Array) else x for i, x in enumerate(leaves)])

    def record(self, call: Call) -> tuple[Graph, Changes] | None:
        """The call's graph with its named scopes tapped too. None if the function reads values."""
        if (recorded := record_if_possible(call)) is None:
            self.sites.clear()
            self.turns = Turns(is_recording=False)
            return None
        graph, changes = recorded
        if missing := [glob for glob in unmatched(self.globs, self.paths, _is_at) if ":" not in glob]:
            scopes = scopes_in(graph) - self.paths
            self.paths |= scopes
            graph = tap_scopes(graph, [s for s in scopes if any(is_at(s, glob) for glob in missing)], self)
        if names := _operators_in(self.globs):
            if _operators_in(self._replace) and any(node.origin.is_backward for node in walk(graph.nodes)):
                raise NotImplementedError(
                    "An operator's result cannot be replaced in a function that takes a gradient. Patch the "
                    "loss, and take the gradient of that."
                )
            graph = tap_operators(graph, names, self)
        self.check()
        return self.turns.numbered(graph), changes

    def check(self) -> None:
        for glob in self.globs:
            alike = {path for path in self.paths if path.partition(":")[2] == glob.partition(":")[2]}
            if not alike and (names := _operators_in([glob])):
                raise ValueError(
                    f"No module matches {glob!r}: no operator is called {names.pop()!r} here, or the "
                    "function needs an array's value in Python. td.trace shows the operators."
                )
            check_globs([glob], alike, _is_at)


def _operators_in(globs: Iterable[str]) -> set[str]:
    return {glob.partition(":")[2] for glob in globs} - {"", INPUT}


def _replaced(path: str, old: Any, new: Any) -> Any:
    """`new` with the types of `old`, to which it is broadcast."""

    def like(before: Any, after: Any) -> Any:
        if not isinstance(before, jax.Array):
            return before
        return core.match_weak_type(jnp.full_like(before, after), core.typeof(before))

    try:
        is_one = core.is_array_like(new)
        return (
            jax.tree.map(functools.partial(like, after=new), old) if is_one else jax.tree.map(like, old, new)
        )
    except (TypeError, ValueError) as error:
        types = lambda tree: jax.tree.map(
            lambda x: core.describe(core.typeof(x)) if core.is_array_like(x) else x, tree
        )
        raise ValueError(f"{path!r} returns {types(old)}, which {types(new)} cannot replace.") from error


@contextlib.contextmanager
def _tapped(call: Call, taps: _Taps) -> Iterator[Call]:
    """Yields the call again, taken apart while its modules have their subclasses."""
    with tapping(taps), naming_modules(call.modules()):
        yield call.again()


def patch(fn: Callable[P, R], replace: Mapping[str, Any]) -> Callable[P, R]:
    """Return a version of `fn` in which the outputs of some modules are replaced.

    `replace` maps a glob of module paths to a new value, or to a function of the module's own output, as in
    `{"blocks/0/mlp": 0.0}`. The `outputs` of `td.capture` are such a mapping. The returned function can be
    compiled and differentiated.
    """
    check_callable(fn, "td.patch")
    _Taps((), replace)

    @functools.wraps(fn, updated=())
    def patched(*args: P.args, **kwargs: P.kwargs) -> R:
        with _tapped(Caller(fn, keyed=False)(args, kwargs), taps := _Taps((), replace)) as call:
            if (recorded := taps.record(call)) is None:
                outputs, changes = call.run(call_with_values, call.leaves)
                taps.check()
                taps.turns.check()
            else:
                outputs, changes = interpret(recorded[0], call.leaves), recorded[1]
            result = call.deliver(changes, outputs)
        return untapped(result)  # type: ignore[no-any-return]

    return patched


@dataclasses.dataclass
class _Value:
    output: Any
    in_loop: bool
    grad: Any = None


class _Collecting(Mode):
    def __init__(self) -> None:
        self.values: dict[tuple[int, int], list[_Value]] = defaultdict(list)
        self.order: list[tuple[int, int]] = []
        """Each site that has run, with the number of its earlier runs."""
        self._waiting: dict[tuple[int, int], list[_Value]] = defaultdict(list)
        self._by_shard: dict[Any, tuple[Callable[[Any], None], dict[int, list[Any]], int]] = {}
        self.has_backward = False

    def dispatch(self, op: Operator, args: tuple[Any, ...], params: Params) -> Any:
        if op.primitive is not tap_primitive():
            return op(*args, **params)
        (x,), (label, role), where = args, read_tap(params), context()
        note = functools.partial(self._note, label, role, where.recomputed, bool(where.iteration))
        if not isinstance(x, core.Tracer):
            note(x)
        elif axes := jax.sharding.get_abstract_mesh().manual_axes:
            new = note, defaultdict[int, list[Any]](list), lax.axis_size(axes)
            shards = self._by_shard.setdefault((label, role, where.recomputed), new)[1]
            jax.debug.callback(lambda at, x: shards[int(at)].append(np.array(x)), lax.axis_index(axes), x)
        else:
            raise NotImplementedError("td.capture cannot take values out of this transformation.")
        return x

    def _note(self, label: Any, role: str, is_recomputed: bool, in_loop: bool, x: Any) -> None:
        if role == "cotangent" and self._waiting[label]:
            self._waiting[label].pop().grad, self.has_backward = x, True
        elif role in ("constant", "primal") and not is_recomputed:
            self.order.append((label[0], len(self.values[label])))
            self.values[label].append(value := _Value(x, in_loop))
            self._waiting[label] += [value] * (role == "primal")

    def __exit__(self, *exception: Any) -> None:
        """Within `shard_map` there are no arrays to take, so each device has sent its own."""
        super().__exit__(*exception)
        if self._by_shard:
            jax.effects_barrier()
        for note, shards, count in self._by_shard.values():
            shards = (
                _of_all_processes(shards) if 0 < len(shards) < count and jax.process_count() > 1 else shards
            )
            for parts in zip(*(shards[at] for at in sorted(shards))):
                note(jnp.stack(parts))

    def by_path(self, taps: _Taps, pick: Callable[[_Value], Any]) -> dict[str, Any]:
        calls, looped = defaultdict(list), set()
        for site, run in dict.fromkeys(self.order):
            path, tree, rest = taps.sites[site]
            found = [self.values.get((site, leaf), ())[run : run + 1] for leaf in range(len(rest))]
            calls[path].append(tree.unflatten([pick(v[0]) if v else x for v, x in zip(found, rest)]))
            looped |= {path for values in found if values and values[0].in_loop}
        return {
            path: each[0] if len(each) == 1 and path not in looped else _stacked(each)
            for path, each in calls.items()
        }


def _of_all_processes(shards: dict[int, list[Any]]) -> dict[int, list[Any]]:
    from jax.experimental import multihost_utils

    own = np.array([*shards]), np.array([*shards.values()])
    places, values = multihost_utils.process_allgather(own, tiled=True)
    return {int(at): [*each] for at, each in zip(places, values)}


def _stacked(calls: list[Any]) -> Any:
    flats = [jax.tree.flatten(call) for call in calls]
    if not all(isinstance(x, jax.Array) for flat, _ in flats for x in flat):
        return calls
    types = {(tree, *((x.shape, x.dtype) for x in flat)) for flat, tree in flats}
    return jax.tree.map(lambda *xs: jnp.stack(xs), *calls) if len(types) == 1 else calls


class _Perturbing(Mode):
    """Makes every marked value depend on `zero`, so that the backward pass reaches it."""

    def __init__(self, zero: Any) -> None:
        self._zero = zero

    def dispatch(self, op: Operator, args: tuple[Any, ...], params: Params) -> Any:
        if op.primitive is tap_primitive() and core.is_inexact(aval := core.typeof(args[0])):
            args = (core.match_weak_type(args[0] + self._zero.astype(aval.dtype), aval),)
        return op(*args, **params)


def _gradient(value: _Value) -> Any:
    if not core.is_inexact(core.typeof(value.output)):
        return None
    return jnp.zeros_like(value.output) if value.grad is None else value.grad


@dataclasses.dataclass(frozen=True, repr=False)
class Captured(Shown):
    result: Any
    """What the function returned."""
    outputs: dict[str, Any]
    """Each module's output, by its path.

    The outputs of a module that ran several times are stacked, or in a list if their shapes or dtypes differ.
    """
    grads: dict[str, Any]
    """With `grads=True`, the gradients with respect to `outputs`."""

    def _parts(self) -> Iterator[Table]:
        def summary(tree: Any) -> str:
            return "; ".join(str(Range.of(x)) for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))

        columns = [Column("module"), Column("output"), *[Column("gradient")] * bool(self.grads)]
        rows = [
            (path or "(root)", summary(x), summary(self.grads.get(path))) for path, x in self.outputs.items()
        ]
        yield Table("", columns, rows)


def capture(
    fn: Callable[..., Any],
    /,
    *args: Any,
    modules: str | Sequence[str] = "**",
    grads: bool = False,
    replace: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Captured:
    """Run `fn(*args, **kwargs)`, and return the outputs of its modules. No state is changed.

    Args:
        modules: Globs of the paths of modules or of `jax.named_scope`s. `*` matches within one name, and `**`
            any number of names. "blocks/0:input" selects that module's input, and "blocks/0:softmax" the
            results of that operator inside it.
        grads: Also return the gradients with respect to those outputs. They come from the function's own
            backward pass if it has one, and otherwise from differentiating its scalar result.
        replace: Outputs to replace during the run, as for `td.patch`.
    """
    taps = _Taps(read_globs(modules), replace)
    with dry_run("td.capture", fn, args, kwargs) as outer, _tapped(outer.call, taps) as call:
        outer.need_values("td.capture")
        outer.call = call
        recorded = taps.record(call)
        run = functools.partial(_run, outer, recorded)
        with _Collecting() as seen:
            outputs, changes = run()
        taps.check()
        taps.turns.check()
        if grads and not seen.has_backward:
            number = _loss_among(outputs, changes, call.name)
            outer.restore()
            taps.turns = Turns(is_recording=False)
            with _Collecting() as seen:
                jax.grad(lambda zero: _Perturbing(zero)(run)()[0][number])(-0.0)
        result = outer.result(outputs, changes)
    gradients = seen.by_path(taps, _gradient) if grads else {}
    return Captured(untapped(result), seen.by_path(taps, lambda value: value.output), gradients)


def _run(dry: DryRun, recorded: tuple[Graph, Changes] | None) -> Outcome:
    if recorded is None:
        return dry.run()
    dry.keep(const.value for const in recorded[0].constants)
    return interpret(recorded[0], dry.call.leaves), recorded[1]


def _loss_among(outputs: Sequence[Any], changes: Changes, name: str) -> int:
    numbers: Collection[int] = changes.outputs_in(changes.result_leaves[0]) if changes.result_leaves else ()
    for number in numbers if len(numbers) == 1 else ():
        if core.is_inexact(aval := core.typeof(outputs[number])) and not aval.shape:
            return number
    raise TypeError(f"With grads=True, {name} must take a gradient itself, or return a scalar loss first.")
