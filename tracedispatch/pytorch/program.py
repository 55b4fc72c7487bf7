"""Running an exported graph on JAX arrays. Nothing of PyTorch's runs here."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tracedispatch._jax import core, source
from tracedispatch._jax.sizes import is_symbolic
from tracedispatch.autodiff.autograd import has_own_formula
from tracedispatch.dispatch.dispatcher import current_scope
from tracedispatch.dispatch.keys import Key, all_keys
from tracedispatch.dispatch.operator import DefinedOperator, definitions
from tracedispatch.dispatch.results import ResultError
from tracedispatch.dispatch.table import registry
from tracedispatch.pytorch import layout, overflow
from tracedispatch.pytorch.aten.promotion import cast
from tracedispatch.pytorch.aten.registry import DECOMPOSITIONS
from tracedispatch.pytorch.errors import Site, UnsupportedTorchError


class Ref(NamedTuple):
    """The value of an earlier step, or an input."""

    number: int


class Step(NamedTuple):
    number: int
    name: str
    fn: Callable[..., Any] | None
    """None for the dispatcher's operator of that name."""
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    site: Site
    shape: tuple[int | None, ...] | None = None
    """Of its result in PyTorch, if that is one tensor. None stands for a symbolic size."""
    dtype: Any = None
    check: overflow.Check | None = None
    is_pure: bool = True
    """False if it draws random numbers, or if its result's shape depends on values."""
    is_pointwise: bool = False
    draws: bool = False
    """Whether it draws random numbers."""

    def with_inner_steps(self) -> Iterator[Step]:
        """Itself, and those of its bodies if it is a branch or a loop."""
        yield self
        for body in self.args:
            if isinstance(body, Program):
                yield from body.all_steps()


def refs_in(value: Any) -> Iterator[int]:
    if type(value) is Ref:
        yield value.number
    elif isinstance(value, (list, tuple)):
        for each in value:
            yield from refs_in(each)


def missing(name: str, site: Site, schema: str = "its schema") -> UnsupportedTorchError:
    namespace = name.partition("::")[0]
    return UnsupportedTorchError(
        f"td.from_torch does not support the operator {name}, which is called in {site}. To add it:\n"
        f'  lib = td.Library("{namespace}")\n'
        f"  lib.decomposition(lib.define({schema!r}))(function_in_jax)"
    )


def _runner(op: DefinedOperator, is_pure: bool) -> Callable[..., Any]:
    """The operator's decomposition, so that graphs hold JAX's primitives and our composites.

    The operator itself is called where that makes a difference: if it has a kernel or a gradient formula, or
    if a mode wants to see whole operators.
    """
    keys, decompositions = current_scope().keys, registry.at(op, None)
    is_watched = Key.PreDispatch in keys or Key.PythonDispatcher in keys
    if not decompositions or has_own_formula(op) or any(registry.at(op, key) for key in all_keys()):
        return op

    def watched(*args: Any, **keywords: Any) -> Any:
        varies = any(isinstance(x, jax.Array) or is_symbolic(x) for x in jax.tree.leaves(keywords))
        return (decompositions[0].fn if varies else op)(*args, **keywords)

    return watched if is_watched and is_pure else decompositions[0].fn


class Program:
    """A list of steps. `inputs` are the numbers of the values that it is given."""

    def __init__(self, inputs: Sequence[int], steps: Sequence[Step], outputs: Sequence[Any]) -> None:
        self._inputs, self._steps, self._outputs = inputs, steps, list(outputs)
        last = {n: step.number for step in steps for n in refs_in((step.args, [*step.keywords.values()]))}
        self._freed: dict[int, list[int]] = {}
        for number in last.keys() - set(refs_in(self._outputs)):
            self._freed.setdefault(last[number], []).append(number)
        self._runs = [(path, [*run]) for path, run in itertools.groupby(steps, lambda step: step.site.path)]

    def all_steps(self) -> Iterator[Step]:
        return itertools.chain.from_iterable(step.with_inner_steps() for step in self._steps)

    def __call__(self, *inputs: Any, checks: bool = True) -> list[Any]:
        """The outputs. Those that depend on an integer which has wrapped around are made invalid."""
        outputs, flags = self._run(inputs, checks)
        if not flags:
            return outputs
        behind = {number: {number} for number in flags}  # the flagged steps that each value depends on
        reached = lambda value: set[int]().union(*(behind.get(number, ()) for number in refs_in(value)))
        for step in self._steps:
            behind[step.number] = reached((Ref(step.number), step.args, [*step.keywords.values()]))
        return [
            overflow.invalid_if(overflow.any_of(map(flags.get, sorted(reached(ref)))), output)
            for ref, output in zip(self._outputs, outputs)
        ]

    def flagged(self, *inputs: Any) -> overflow.Flagged:
        """For a branch or a loop, whose step hands the flag on to the program around it."""
        outputs, flags = self._run(inputs, checks=True)
        return overflow.Flagged(outputs, overflow.any_of(flags.values()))

    def _run(self, inputs: Sequence[Any], checks: bool) -> tuple[list[Any], dict[int, Any]]:
        """The outputs, and the flags that steps have given, by their numbers."""
        values = dict(zip(self._inputs, inputs, strict=True))
        flags: dict[int, Any] = {}
        runner = functools.cache(lambda name, is_pure: _runner(definitions[name][-1], is_pure))

        def read(value: Any) -> Any:
            if type(value) is Ref:
                return values[value.number]
            return type(value)(map(read, value)) if type(value) in (list, tuple) else value

        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            for path, steps in self._runs:
                with jax.named_scope(path.replace(".", "/")) if path else contextlib.nullcontext():
                    for step in steps:
                        if step.fn is None and step.name not in definitions:
                            raise missing(step.name, step.site)
                        keywords = {name: read(value) for name, value in step.keywords.items()}
                        fn = step.fn or runner(step.name, step.is_pure)
                        values[step.number] = _run_step(step, fn, read(step.args), keywords, checks)
                        if type(values[step.number]) is overflow.Flagged:
                            values[step.number], wrapped = values[step.number]
                            if any(each.check == "always" for each in step.with_inner_steps()):
                                flags[step.number] = wrapped
                        for number in self._freed.get(step.number, ()):
                            del values[number]
        return layout.plain(read(self._outputs)), flags


def _in_any_layout(step: Step, fn: Callable[..., Any], args: Any, keywords: dict[str, Any]) -> Any:
    result: Any = NotImplemented
    if fn is operator.getitem:
        result = fn(*args)
    elif step.is_pointwise and step.shape is not None and not step.check:
        result = layout.pointwise(fn, len(step.shape), args, keywords)
    elif fn is DECOMPOSITIONS.get(step.name):
        result = layout.by_own_rule(step.name, args, keywords)
    return fn(*layout.plain(args), **keywords) if result is NotImplemented else result


def _conformed(step: Step, result: Any) -> Any:
    """With the dtype that PyTorch gives. A user's operator may have the wrong shape."""
    is_last = type(result) is layout.ChannelsLast
    array = result.array if is_last else jnp.asarray(result) if type(result) is np.ndarray else result
    shape = (array.shape[0], array.shape[-1], *array.shape[1:-1]) if is_last else jnp.shape(array)
    wanted = step.shape or ()
    if len(wanted) != len(shape) or any(want is not None and want != got for want, got in zip(wanted, shape)):
        raise ResultError(f"{step.name} gave the shape {shape}, but PyTorch gives {wanted}.")
    return layout.ChannelsLast(cast(array, step.dtype)) if is_last else cast(array, step.dtype)


def _run_step(step: Step, fn: Callable[..., Any], args: Any, keywords: dict[str, Any], checks: bool) -> Any:
    try:
        with source.attributed_to(step.site.traceback):
            result = _in_any_layout(step, fn, args, keywords)
            result = result if step.shape is None else _conformed(step, result)
            is_due = step.check == "always" or (step.check and not isinstance(result, core.Tracer))
            if checks and is_due and isinstance(layout.plain(result), jax.Array):  # Python's ints are exact
                return overflow.checked(
                    step.name, layout.plain(result), fn, layout.plain(args), keywords, str(step.site)
                )
            return result
    except Exception as error:
        if type(error) is NotImplementedError:
            raise UnsupportedTorchError(
                f"td.from_torch cannot run {step.name} in {step.site}: {error}"
            ) from None
        if isinstance(error, OverflowError) and step.name not in str(error):
            raise OverflowError(f"{step.name} in {step.site}: {error}") from None
        error.add_note(f"This was raised by {step.name} in {step.site}.")
        raise
