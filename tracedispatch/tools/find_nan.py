"""`td.find_nan` and `td.watch_nan`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from tracedispatch._jax import core, nnx
from tracedispatch.capture.state.call import Caller, check_callable, function_name
from tracedispatch.dispatch.with_values import call_with_values
from tracedispatch.display.reports import Shown
from tracedispatch.jit.compiled import jit
from tracedispatch.tools.blame import Blaming, blamed
from tracedispatch.tools.dry_run import Site, dry_run, output_names
from tracedispatch.tools.ranges import Range, on_host

P = ParamSpec("P")
R = TypeVar("R")

_NAMED = 3


@dataclasses.dataclass(frozen=True, repr=False)
class NanReport(Shown):
    """Where a NaN or an infinity that reaches the outputs comes from."""

    op: str | None
    """The operator that produced it, or None if an input held it. `source` is then the input's first use."""
    module: str
    source: str | None
    phase: str
    iteration: tuple[int | None, ...]
    inputs: tuple[Range, ...]
    """The range of each of the operator's operands, or the range of the input that held it."""
    is_nan: bool
    path: str | None
    """The name of the argument or weight that already held it, if one did."""
    became_nan: Site | None
    """If an infinity later turned into NaN, the call where that happened."""
    reaches: tuple[str, ...]
    """The names of the results and updated variables that it made non-finite."""

    def _parts(self) -> Iterator[str]:
        what = "NaN" if self.is_nan else "an infinity"
        if self.op is None:
            yield f"{self.path or 'A constant'} holds {what} from the start: {self.inputs[0]}"
        elif self.op == "lax::shard_map":
            yield f"{what.capitalize()} comes out of shard_map ({self.source}), whose inside is hidden."
        else:
            yield f"{Site(self.op, self.module, self.source, self.phase, self.iteration)} made {what}."
            yield from (f"  operand {number}: {each}" for number, each in enumerate(self.inputs))
        if self.became_nan:
            yield f"It became NaN in {self.became_nan}."
        yield f"It reaches {_listed(self.reaches)}."


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + f" and {len(names) - _NAMED} more" * (len(names) > _NAMED)


def find_nan(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> NanReport | None:
    """Find the operator that put a NaN or an infinity into the outputs of `fn(*args, **kwargs)`.

    The outputs are the result and the updated state. If they are finite, this returns None, so a NaN that is
    masked away is ignored. If several reach the outputs, the earliest is reported. No state is changed.
    """
    with dry_run("td.find_nan", fn, args, kwargs) as dry, jax.debug_nans(False), jax.debug_infs(False):
        dry.need_values("td.find_nan")
        leaves = [jnp.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in dry.call.leaves]
        blaming = Blaming()
        for leaf, place in zip(leaves, dry.call.places()):
            blaming.taint_of(leaf, place.name)
        with blaming:
            outputs, changes = dry.run(leaves)
        reached: dict[int, list[str]] = {}
        for output, name in zip(outputs, output_names(dry.call, changes, len(outputs))):
            if (taint := blaming.taint_of(output)) is not None:
                for number in blamed(taint, ~np.isfinite(on_host(output))):  # type: ignore[arg-type]
                    reached.setdefault(number, []).append(name)
    return _report(blaming, reached) if reached else None


def _report(blaming: Blaming, reached: dict[int, list[str]]) -> NanReport:
    culprits = blaming.culprits

    def root(number: int) -> int:
        cause = culprits[number].cause
        return number if cause is None or culprits[cause].is_constant else cause

    first = min(map(root, reached), key=blaming.rank)
    heirs = sorted(number for number in reached if root(number) == first)
    culprit = culprits[first]
    site = culprit.site or Site("", "", None, "forward", ())
    if not culprit.path and blaming.is_only_a_derivative(first):
        site = site._replace(phase="backward")
    return NanReport(
        None if culprit.path else site.op or None,
        *site[1:],
        culprit.inputs,
        culprit.is_nan,
        culprit.path,
        next((culprits[number].site for number in heirs if number != first), None),
        tuple(dict.fromkeys(name for number in heirs for name in reached[number])),
    )


class NonFiniteError(FloatingPointError):
    """A step under `td.watch_nan` gave a NaN or an infinity. Its changes to NNX state were not made."""

    def __init__(
        self, fn: Callable[..., Any], step: int, outputs: Sequence[str], arguments: Any, keywords: Any
    ) -> None:
        super().__init__(
            f"Step {step} of {function_name(fn)}() made {_listed(outputs)} non-finite. The state is as it "
            "was before that step, and this error's find_nan() names the operator."
        )
        self._fn = fn
        self.step = step
        """The number of steps that succeeded before it."""
        self.arguments: tuple[Any, ...] = arguments
        """The positional arguments of the failed call, including its batch."""
        self.keywords: dict[str, Any] = keywords

    def find_nan(self) -> NanReport | None:
        """Run `td.find_nan` on the failed call. Do so before the model changes again.

        It returns None if the step is finite when it runs one operator at a time, and fails only compiled.
        """
        return find_nan(self._fn, *self.arguments, **self.keywords)


class _Spoiled(Exception):
    pass


def watch_nan(step: Callable[P, R], /, **options: Any) -> Callable[P, R]:
    """Compile `step` with `td.jit(**options)`, and raise `NonFiniteError` if a call's outputs are not finite.

    The outputs are the result and the updated state. Each call waits for them. Arguments cannot be donated,
    since the state from before a bad step has to survive it.
    """
    check_callable(step, "td.watch_nan")
    if donating := options.keys() & {"donate_argnums", "donate_argnames"}:
        raise TypeError(f"td.watch_nan keeps the arguments of a bad step, so it cannot take {min(donating)}.")

    @functools.wraps(step, updated=())
    def checked(*args: Any, **kwargs: Any) -> Any:
        call = Caller(step, keyed=False)(args, kwargs)
        outputs, changes = call.run(call_with_values, call.leaves)
        floats = [number for number, output in enumerate(outputs) if core.is_inexact(core.typeof(output))]
        finite = jnp.array([jnp.isfinite(outputs[number]).all() for number in floats], bool)
        if not finite.all():
            names = output_names(call, changes, len(outputs))
            raise _Spoiled([names[number] for number, ok in zip(floats, np.asarray(finite)) if not ok])
        return call.deliver(changes, outputs)

    compiled, done = jit(checked, **options), 0

    @functools.wraps(step, updated=())
    def watched(*args: P.args, **kwargs: P.kwargs) -> R:
        nonlocal done
        try:
            result = compiled(*args, **kwargs)
        except _Spoiled as spoiled:
            kept = jax.tree.map(
                lambda x: x.copy() if core.is_numpy(x) else x, (args, kwargs), is_leaf=nnx.is_object
            )
            raise NonFiniteError(step, done, spoiled.args[0], *kept) from None
        done += 1
        return result  # type: ignore[no-any-return]

    return watched
