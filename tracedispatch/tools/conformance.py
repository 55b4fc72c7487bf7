"""`td.check_backend`: each of a backend's kernels against XLA."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tracedispatch._jax import core, jaxprs
from tracedispatch.backends.registry.backend import Backend, Use, find_backend
from tracedispatch.backends.registry.use_backend import scoped
from tracedispatch.dispatch.dispatcher import all_operators, operators_within
from tracedispatch.dispatch.guards import including
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.kinds import POINTWISE
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.display.reports import Column, Shown, Table
from tracedispatch.display.units import counted
from tracedispatch.modes.mode import Mode
from tracedispatch.tools.ranges import on_host

_MOST_CASES = 24


class _Case(NamedTuple):
    op: Operator
    arrays: Sequence[Any]
    params: Params

    def __call__(self, *arrays: Any) -> list[Any]:
        return jaxprs.bind_equation(self.op.primitive, arrays, self.params)

    def __str__(self) -> str:
        params = (f"{name}={value}" for name, value in self.params.items() if value is not None)
        return ", ".join([*(core.describe(core.typeof(x)) for x in self.arrays), *params])[:200]


class _Gathering(Mode):
    key = Key.PreDispatch

    def __init__(self, wanted: Collection[str]) -> None:
        self._wanted = wanted
        self.cases: dict[str, _Case] = {}

    def dispatch(self, op: Operator, args: tuple[Any, ...], params: Params) -> Any:
        if op.name in self._wanted:
            case = _Case(op, *op.pack(args, params))
            self.cases.setdefault(f"{op.name} {case}", case)
        return op(*args, **params)


class Outcome(NamedTuple):
    passed: int
    declined: int
    failures: tuple[str, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class Conformance(Shown):
    backend: str
    outcomes: dict[str, Outcome]

    @property
    def failed(self) -> list[str]:
        return [name for name, outcome in self.outcomes.items() if outcome.failures]

    @property
    def unchecked(self) -> list[str]:
        """The kernels that were not tested: they had no test case or no reference, or declined every case."""
        return [name for name, outcome in self.outcomes.items() if not (outcome.passed or outcome.failures)]

    @property
    def ok(self) -> bool:
        return not (self.failed or self.unchecked)

    def _parts(self) -> Iterator[str | Table]:
        good = len(self.outcomes) - len(self.failed) - len(self.unchecked)
        cases = counted(sum(outcome.passed for outcome in self.outcomes.values()), "case")
        yield f"{self.backend}: {good} of {counted(len(self.outcomes), 'kernel')} agree with XLA, in {cases}."
        yield from (f"FAILED {name}: {self.outcomes[name].failures[0]}" for name in self.failed)
        for name in self.unchecked:
            why = (
                "it declines every case"
                if self.outcomes[name].declined
                else "it has no case. Add one to cases()"
            )
            yield f"UNCHECKED {name}: {why}."
        columns = [Column("operator"), *(Column(title, str) for title in ("passed", "declined", "failed"))]
        partly = [
            (name, *o[:2], len(o.failures)) for name, o in self.outcomes.items() if o.failures or o.declined
        ]
        if partly:
            yield Table("", columns, partly, len(partly))


def check_backend(name: str) -> Conformance:
    """Compare each kernel of a backend with XLA, including the backward pass of those under `autograd`.

    To add test cases, give the backend's `Kernels` class a method `cases()`. It returns functions without
    arguments that call the operators. XLA has no reference for an operator that the backend defines itself,
    so a case for such an operator must assert the right answer.
    """
    with jax.default_matmul_precision("highest"):  # an accelerator's default is too coarse for a reference
        return _conformance(find_backend(name))


def _conformance(backend: Backend) -> Conformance:
    from tracedispatch.tools.conformance_cases import programs  # which builds arrays

    wanted = {*backend.supported, *backend.autograd} & all_operators().keys()
    own = {name for name in wanted if name.startswith(f"{backend.namespace}::")}
    results: dict[str, list[Any]] = defaultdict(list)
    found: list[_Case] = []
    extra = list(getattr(backend.kernels, "cases", list)())
    for program in (*extra, *programs()):
        if program in extra and _self_checked(backend, program, own, results):
            continue
        if program in extra or _calls_any(program, wanted):
            with including(Key.XLA), _Gathering(wanted) as gathering:
                program()
            found += gathering.cases.values()
    for case in found:
        if len(results[case.op.name]) < _MOST_CASES:
            results[case.op.name].append(_check(backend, case))
    outcome = lambda each: Outcome(
        each.count(True), each.count(None), tuple(x for x in each if type(x) is str)
    )
    return Conformance(backend.name, {name: outcome(results[name]) for name in sorted(wanted)})


def _calls_any(program: Any, wanted: Collection[str]) -> bool:
    return any(op.name in wanted for op in operators_within({"jaxpr": jax.make_jaxpr(program)()}))


def _self_checked(
    backend: Backend, program: Any, own: Collection[str], results: dict[str, list[Any]]
) -> bool:
    """Run a case of the author's on the backend, if it calls operators that XLA does not have."""
    verdict: Any = True
    with scoped(Use(backend)), _Gathering(own) as gathering:
        try:
            program()
        except Exception as error:  # whatever a kernel raises is a finding
            verdict = f"{type(error).__name__}: {error}"
    for name in (names := {case.op.name for case in gathering.cases.values()}):
        results[name].append(verdict)
    return bool(names)


def _check(backend: Backend, case: _Case) -> bool | str | None:
    """True, a description of the fault, or None if the kernel declines."""
    takers: list[str] = []
    use = Use(backend, observer=lambda op, args, params, taker: takers.extend([taker] * (op is case.op)))
    with_gradients = case.op.name in backend.autograd
    expected = _named_results(case, lambda: including(Key.XLA), with_gradients)
    try:
        got = _named_results(case, use.scope, with_gradients)
    except Exception as error:  # whatever a kernel raises is a finding
        return f"{type(error).__name__}: {error} (on {case})"
    if "kernel" not in takers:
        return None
    faults = ((name, _difference(got[name], expected[name], case.op)) for name in expected)
    return next((f"{name} {fault} (on {case})" for name, fault in faults if fault), True)


def _named_results(case: _Case, scope: Callable[[], Any], with_gradients: bool) -> dict[str, Any]:
    is_inexact = lambda x: core.is_inexact(core.typeof(x))

    def run(*arrays: Any) -> tuple[list[Any], list[Any]]:
        with scope():
            results = case(*arrays)
        return [*filter(is_inexact, results)], results

    if not with_gradients:
        return {f"result {number}": x for number, x in enumerate(run(*case.arrays)[1])}
    outs, pull_back, results = jax.vjp(run, *case.arrays, has_aux=True)
    gradients = pull_back([np.cos(np.arange(y.size)).reshape(y.shape).astype(y.dtype) for y in outs])
    named = {f"result {number}": x for number, x in enumerate(results)}
    return named | {f"gradient {number}": x for number, x in enumerate(gradients) if is_inexact(x)}


def _difference(got: Any, expected: Any, op: Operator) -> str | None:
    bits = lambda x: on_host(jax.random.key_data(x) if core.is_key_type(core.typeof(x)) else x)
    a, b = bits(got), bits(expected)
    assert a is not None and b is not None
    if not core.is_inexact(core.typeof(expected)):
        wrong = a != b
    else:
        tolerance = float(jnp.finfo(expected.dtype).eps) ** 0.7
        # The rounding of a sum goes by its terms, and that of a single function by its own result.
        scale = 1 if op.primitive.name in POINTWISE else np.abs(b[np.isfinite(b)]).max(initial=0)
        wrong = ~np.isclose(a, b, tolerance, tolerance * scale, equal_nan=True)
    if not wrong.any():
        return None
    index = tuple(map(int, np.argwhere(wrong)[0]))
    return f"is {a[index]} at {index}, where XLA has {b[index]}"
