"""`td.Rewrite`, and its pattern, for which example types have to be guessed and near misses explained."""

from __future__ import annotations

import inspect
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import numpy as np

from tracedispatch._jax import core, jaxprs
from tracedispatch._jax.source import calling_line, error_summary
from tracedispatch.capture.state.call import function_name
from tracedispatch.capture.state.values import is_traced
from tracedispatch.display.units import counted
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Node, Var, named
from tracedispatch.rewrite.constants import Evaluator
from tracedispatch.rewrite.forms import MAX_DEPTH, Reader, result_index, result_params
from tracedispatch.rewrite.matching import Example
from tracedispatch.rewrite.patterns import Pattern, TooLong, Type, type_of

_SIZES = (8, 7, 256)
_RANKS = (2, 3, 4, 1, 5, 0)
_DTYPES = (np.dtype("float32"), np.dtype("int32"), np.dtype("bool"))
_NEARBY_VALUES = 24
_MAX_GUESSES = 2000
_serials = itertools.count()


class Rewrite:
    """For `td.jit(fn, rewrites=[...])`: where `fn` computes `pattern`, compute `replacement` instead.

    Both are plain JAX functions of the same arrays, and give one array. The pattern fits any shapes and
    dtypes for which it computes the same as the program. The replacement may return NotImplemented to
    decline.

    Args:
        when: From the arrays' types, which have `.shape` and `.dtype`, whether to rewrite.
        example: Arrays, or their types, that the pattern takes. Needed only where `explain()` asks for them.
        name: What `explain()` calls it, in place of the pattern's name.
    """

    def __init__(
        self,
        pattern: Callable[..., Any],
        replacement: Callable[..., Any],
        *,
        when: Callable[..., Any] | None = None,
        example: Sequence[Any] | None = None,
        name: str | None = None,
    ) -> None:
        functions = {"pattern": pattern, "replacement": replacement}
        functions |= {} if when is None else {"when": when}
        for role, fn in functions.items():
            if not callable(fn):
                raise TypeError(f"td.Rewrite takes a function for {role}, got a {type(fn).__name__}.")
        self.pattern, self.replacement, self.when = pattern, replacement, when
        self.name = name or function_name(pattern)
        if self.name == "<lambda>":
            self.name = f"<lambda> ({os.path.basename(calling_line() or 'unknown line')})"
        self._example = None if example is None else _read_example(example)
        self._count = _count_arrays(pattern) if self._example is None else len(self._example)
        self._serial = next(_serials)
        if not self._count:
            raise TypeError(f"The pattern {self.name} must name its arrays, as in `lambda x, y: ...`.")
        for role, fn in functions.items():
            if (signature := _signature(fn)) is not None:
                try:
                    signature.bind(*range(self._count))
                except TypeError as error:
                    raise TypeError(
                        f"The pattern {self.name} has {counted(self._count, 'array')}, which its {role} "
                        f"cannot be called with: {error}."
                    ) from None

    def __repr__(self) -> str:
        return f"td.Rewrite({self.name})"


def _signature(fn: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(fn)
    except (TypeError, ValueError):
        return None


def _count_arrays(fn: Callable[..., Any]) -> int:
    """The number of positional parameters without a default."""
    parameters = signature.parameters.values() if (signature := _signature(fn)) else ()
    by_position = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    return sum(each.kind in by_position and each.default is each.empty for each in parameters)


def _read_example(example: Any) -> tuple[Type, ...]:
    if not isinstance(example, (list, tuple)) or not all(map(is_traced, example)):
        raise TypeError(
            f"example must be a tuple of arrays or of jax.ShapeDtypeStruct, got {example!r:.200}."
        )
    avals = [each if isinstance(each, jax.ShapeDtypeStruct) else core.typeof(each) for each in example]
    return tuple((aval.shape, aval.dtype, aval.weak_type) for aval in avals)


class _NotOneArray(TypeError):
    pass


class UsersPattern(Pattern):
    """A rewrite's pattern, whose author need not say what types it takes.

    It is traced for made-up types. If it refuses them all, or if its operators depend on the sizes, it is
    also traced for the types that each graph has.
    """

    def __init__(self, rewrite: Rewrite) -> None:
        super().__init__(None, self._one_array, (), call=rewrite.replacement, when=rewrite.when)
        self.rewrite = rewrite
        self._failure: Exception | None = None
        self._examples: dict[tuple[str, ...], Example] = {}
        self._unused: int | None = None
        self._made_up_suffice: bool | None = None
        """Whether the examples for made-up types serve for any graph."""

    @property
    def never_traced(self) -> Exception | None:
        """One of the pattern's errors, if it has refused all the types that were tried."""
        return None if self._examples else self._failure

    def _one_array(self, *arrays: Any) -> Any:
        if not core.is_array_like(out := self.rewrite.pattern(*arrays)):
            raise _NotOneArray(f"it must return one array, not a {type(out).__name__}")
        return out

    def _try(self, types: Sequence[Type]) -> Example | None:
        """Trace the pattern for these types, and keep the trace as an example if it uses all arguments."""
        if isinstance(traced := self.trace(types), Exception):
            is_fatal = isinstance(traced, _NotOneArray | jax.errors.JAXTypeError)
            self._failure = traced if is_fatal or self._failure is None else self._failure
            return None
        used = {atom for node in traced.nodes for atom in node.inputs}
        if unused := [index for index, var in enumerate(traced.inputs) if var not in used]:
            self._unused = unused[0]
            return None
        example = Example(traced)
        return self._examples.setdefault(example.operators, example)

    def _try_made_up_types(self) -> bool:
        """Whether the pattern takes some of them, and has the same operators for any size."""
        count = self.rewrite._count
        alike = lambda size, rank, dtypes: self._try([((size,) * rank, dtype, False) for dtype in dtypes])
        if (given := self.rewrite._example) is not None and self._try(given) is None:
            self._refuse(traced if isinstance(traced := self.trace(given), Exception) else None)
        floats = [_DTYPES[0]] * count
        ranks = [rank for rank in _RANKS if alike(_SIZES[0], rank, floats)]
        mixed = (dtypes for dtypes in itertools.product(_DTYPES, repeat=min(count, 3)))
        single = ([*floats[:i], dtype, *floats[i + 1 :]] for i in range(count) for dtype in _DTYPES)
        for dtypes in mixed if count <= 3 else (*single, [_DTYPES[1]] * count):
            alike(_SIZES[0], next(iter(ranks), _RANKS[0]), dtypes)
        if not ranks:
            return len(self._examples) == 1
        return len({alike(size, ranks[0], floats) for size in _SIZES} - {None}) == 1

    def examples(self, graph: Graph) -> Sequence[Example]:
        """The traces to compare with this graph."""
        count = self.rewrite._count
        if self._made_up_suffice is None:
            self._made_up_suffice = self._try_made_up_types()
        if not self._made_up_suffice:
            atoms = [atom for node in graph.nodes for atom in node.inputs if core.is_array_type(atom.aval)]
            found = [self._try([each] * count) for each in dict.fromkeys(map(type_of, atoms))]
            if not any(found) and not self._examples:
                nearby = dict.fromkeys(map(_types_before, reversed(graph.nodes)))
                guesses = (types for each in nearby for types in itertools.product(each, repeat=count))
                for types in dict.fromkeys(itertools.islice(guesses, _MAX_GUESSES)):
                    self._try(types)
        is_fatal = isinstance(self._failure, _NotOneArray | TooLong | jax.errors.JAXTypeError)
        if not self._examples and (is_fatal or self._unused is not None):
            self._refuse(self._failure if is_fatal else None)
        return list(self._examples.values())

    def _refuse(self, error: Exception | None) -> NoReturn:
        name = f"The pattern {self.rewrite.name}"
        if error is None:
            raise ValueError(
                f"{name} computes nothing from its argument {self._unused}, so that cannot be found."
            )
        if isinstance(error, _NotOneArray | TooLong):
            raise ValueError(f"{name} cannot be sought: {error}.") from None
        raise ValueError(f"{name} cannot be traced on arrays: {error_summary(error)}") from error

    def difference(
        self, traced: Graph, expected: Reader, result: Var, actual: Reader, constants: Evaluator
    ) -> str:
        if expected.form(traced.outputs[0]) is None:
            return f"the pattern has an effect, holds a tracer, or is over {MAX_DEPTH} operators deep"
        pairs = next((each.found for each in Example(traced).proposals(result, constants)), {})
        for var in (var for node in traced.nodes for var in node.outputs if var in pairs):
            found, index = pairs[var], min(result_index(var), len(pairs[var].outputs) - 1)
            if not found.origin.is_plain:
                return f"{named(found)} carries an instruction for XLA"
            if expected.form(var) not in map(actual.form, found.outputs):
                return f"{named(found)} {_how_it_differs(found, index, var, constants)}"
        return "its result has another shape, layout or dtype than the pattern's"


def _how_it_differs(found: Node, index: int, var: Var, constants: Evaluator) -> str:
    wanted = var.producer
    assert wanted is not None
    numbers = lambda node: [
        f"{float(x):.7g}" for atom in node.inputs if (x := constants.scalar(atom)) is not None
    ]
    if (ours := numbers(wanted)) and (theirs := numbers(found)) != ours and len(theirs) == len(ours):
        return f"has {', '.join(theirs)} where the pattern has {', '.join(ours)}"
    given, asked = result_params(found, index), result_params(wanted, result_index(var))
    if any(jaxprs.nested(found.params)):
        return "has another body or derivative rule than the pattern's"
    for name in (name for name in asked if name in given and given[name] != asked[name]):
        return f"has {name}={given[name]} where the pattern has {asked[name]}"
    return "takes other constants than the pattern's, or its operands in another layout or dtype"


def _types_before(node: Node) -> tuple[Type, ...]:
    """Up to six types, of the nearest values that a node depends on."""
    atoms = list(node.inputs)
    for atom in itertools.islice(atoms, _NEARBY_VALUES):
        atoms += atom.producer.inputs if atom.producer else ()
    types = dict.fromkeys(type_of(atom) for atom in atoms[:_NEARBY_VALUES] if core.is_array_type(atom.aval))
    return tuple(types)[:6]
