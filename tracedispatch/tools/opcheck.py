"""`td.opcheck`: whether the parts of a defined operator agree with each other."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tracedispatch._jax import core, jaxprs
from tracedispatch._util.agreement import difference
from tracedispatch.autodiff.table import DEFAULT
from tracedispatch.dispatch.backend import backend_of
from tracedispatch.dispatch.defined import decomposition
from tracedispatch.dispatch.host import HostKernel
from tracedispatch.dispatch.kernel_selection import implemented
from tracedispatch.dispatch.operator import DefinedOperator, Operator, Params
from tracedispatch.dispatch.table import registry
from tracedispatch.graph.graph import from_jaxpr
from tracedispatch.tools.axis_check import trials


class OpcheckError(AssertionError):
    """An operator failed `td.opcheck`. `failures` maps the name of each failed check to what it found."""

    def __init__(self, op: Operator, failures: dict[str, str]) -> None:
        super().__init__(
            f"{op.name} failed:" + "".join(f"\n  {name}: {why}" for name, why in failures.items())
        )
        self.failures = failures


def opcheck(op: Operator, /, *args: Any, **params: Any) -> dict[str, str]:
    """Check an operator's schema, shape rule, kernels, batching, gradient and axis rule on these arguments.

    Returns each check's outcome, or raises `OpcheckError` with all that failed. The gradient is compared with
    finite differences, so choose arguments away from kinks.
    """
    if not isinstance(op, DefinedOperator):
        raise TypeError(f"td.opcheck takes an operator made by td.custom_op or Library.define, got {op!r}.")
    op = op._latest
    arrays, packed = op.pack(args, params)
    case = _Case(op, [jnp.asarray(array) for array in arrays], packed)
    checks = {
        "schema": case.schema,
        "shape rule": case.shapes,
        "kernels": case.kernels,
        "batching": case.batching,
        "gradient": case.gradient,
    }
    if registry.at(op, "axes"):
        checks["axis rule"] = case.axes
    outcomes, failures = {}, {}
    for name, check in checks.items():
        try:
            with jax.default_matmul_precision("highest"):  # an accelerator's default hides errors, or is one
                outcomes[name] = check() or "ok"
        except Exception as error:  # whatever a user's rule raises is that check's finding
            failures[name] = (
                str(error) if isinstance(error, AssertionError) else f"{type(error).__name__}: {error}"
            )
    if failures:
        raise OpcheckError(op, failures)
    return outcomes


def _compare(got: Sequence[Any], expected: Sequence[Any], what: str) -> None:
    types = lambda arrays: ", ".join(core.describe(core.typeof(a).strip_weak_type()) for a in arrays)
    if types(got) != types(expected):
        raise AssertionError(f"{what} gives {types(got)}, not {types(expected)}")
    for a, b in zip(got, expected):
        tolerance = float(jnp.finfo(b.dtype).eps) ** 0.6 if core.is_inexact(core.typeof(b)) else 0
        if how := difference(a, b, tolerance):
            raise AssertionError(f"{what} differs {how}")


class _Case:
    def __init__(self, op: DefinedOperator, arrays: list[Any], params: Params) -> None:
        self.op, self.arrays, self.params = op, arrays, params
        self.entries = implemented(op, backend_of(arrays))

    def call(self, *arrays: Any) -> list[Any]:
        return jax.tree.leaves(self.op.primitive.bind(*arrays, **self.params))

    def _direct(self, fn: Callable[..., Any]) -> Any:
        """A kernel's own answer, before the dispatcher holds it to the shape rule."""
        on_host = isinstance(fn, HostKernel)
        args, params = self.op.unpack([np.array(x) if on_host else x for x in self.arrays], self.params)
        out = (fn.fn if isinstance(fn, HostKernel) else fn)(*args, **params)
        after = jax.tree.leaves(args)
        if on_host and any(np.asarray(a).tobytes() != b.tobytes() for a, b in zip(self.arrays, after)):
            raise AssertionError("the kernel changes an argument in place")
        return out

    def schema(self) -> None:
        returns = self.op.schema.returns
        for entry in self.entries:
            if (out := self._direct(entry.fn)) is NotImplemented or any(result.is_list for result in returns):
                continue
            count = len(out) if isinstance(out, (list, tuple)) else 1
            if count != len(returns) or (self.op.has_one_result and isinstance(out, (list, tuple))):
                raise AssertionError(
                    f"{entry.name} returns {count} result(s), but the schema is {self.op.schema}"
                )

    def shapes(self) -> None:
        _compare(jax.jit(self.call)(*self.arrays), self.call(*self.arrays), "under jax.jit it")

    def kernels(self) -> str | None:
        if len(self.entries) < 2:
            return "only one"
        args, params = self.op.unpack(self.arrays, self.params)
        results = [(e, out) for e in self.entries if (out := e.fn(*args, **params)) is not NotImplemented]
        for entry, out in results[:-1]:
            _compare(
                jax.tree.leaves(out),
                jax.tree.leaves(results[-1][1]),
                f"beside {results[-1][0].name}, {entry.name}",
            )
        return None

    def batching(self) -> None:
        count = len(self.arrays)
        # The second element must stay in the operator's domain: the same entries, nudged and reversed.
        others = [jnp.flip(x) * 0.99 if core.is_inexact(core.typeof(x)) else x for x in self.arrays]
        for chosen in dict.fromkeys([tuple(range(count)), *((i,) for i in range(count))]):
            second = [others[i] if i in chosen else x for i, x in enumerate(self.arrays)]
            expected = [jnp.stack(pair) for pair in zip(self.call(*self.arrays), self.call(*second))]
            for axis in (0, -1):
                batch = [
                    jnp.stack([x, others[i]], axis) if i in chosen else x for i, x in enumerate(self.arrays)
                ]
                axes = tuple(axis if i in chosen else None for i in range(count))
                _compare(jax.vmap(self.call, axes)(*batch), expected, f"vmap with in_axes={axes}")

    def axes(self) -> None:
        (node,) = from_jaxpr(jaxprs.stage(self.call, [*map(core.typeof, self.arrays)])).nodes
        for trial in trials(node, self.arrays):
            _compare(trial.got, trial.expected, trial.what)

    def gradient(self) -> str | None:
        if decomposition(self.op, self.params) is None and not DEFAULT.lookup(self.op):
            return "no formula"
        perturbed = [i for i, x in enumerate(self.arrays) if core.is_inexact(core.typeof(x))]
        if not perturbed or not any(core.is_inexact(core.typeof(out)) for out in self.call(*self.arrays)):
            return "nothing to differentiate"
        with jax.enable_x64():
            wide = [
                x.astype(jnp.promote_types(x.dtype, jnp.float64)) if i in perturbed else x
                for i, x in enumerate(self.arrays)
            ]
            for index in perturbed:
                self._slope(wide, index)
        return None

    def _slope(self, arrays: list[Any], index: int) -> None:
        random = np.random.default_rng(index)

        def outputs(x: Any) -> list[Any]:
            results = self.call(*arrays[:index], x, *arrays[index + 1 :])
            return [out for out in results if core.is_inexact(core.typeof(out))]

        def noise(like: Any) -> Any:
            real, imaginary = random.normal(size=(2, *like.shape))
            return jnp.asarray(real + 1j * imaginary if jnp.iscomplexobj(like) else real, like.dtype)

        x = arrays[index]
        base = outputs(x)
        weights = [noise(out) for out in base]
        total = lambda x: sum((out * weight).real.sum() for out, weight in zip(outputs(x), weights))
        gradient = jax.grad(total)(x)
        epsilon = max(float(jnp.finfo(out.dtype).eps) for out in base)  # a kernel may insist on float32
        step = epsilon ** (1 / 3)
        rounding = sum(float(jnp.abs(out * w).sum()) for out, w in zip(base, weights)) * epsilon / step
        # Along a random direction the terms can cancel and hide an error of scale; along their signs, not.
        for heading in (noise(x), jnp.sign(gradient).conj()):
            direction = heading * jnp.maximum(jnp.abs(x), 1e-2)
            measured = float(total(x + step * direction) - total(x - step * direction)) / (2 * step)
            terms = (gradient * direction).real
            if not abs(float(terms.sum()) - measured) <= 10 * (step * float(jnp.abs(terms).sum()) + rounding):
                raise AssertionError(
                    f"for array argument {index} the slope is {float(terms.sum()):.6g}, "
                    f"but finite differences give {measured:.6g}"
                )
