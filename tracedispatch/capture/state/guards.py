"""Guards on plain Python state: a key for what a function reads, and a quick test that it still holds."""

from __future__ import annotations

import functools
import hashlib
import threading
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import starmap
from operator import call, eq, is_
from typing import Any, Literal, NamedTuple

import numpy as np

from tracedispatch._jax import core, nnx
from tracedispatch._jax.structure import ByIdentity, Interned
from tracedispatch.capture.state import holders, sources
from tracedispatch.capture.state.history import History
from tracedispatch.capture.state.objects import is_bulk
from tracedispatch.capture.state.reach import is_proxy
from tracedispatch.capture.state.search import Guess, Search
from tracedispatch.capture.state.sources import Access, Source
from tracedispatch.capture.state.trust import CONTAINERS, Hazard
from tracedispatch.capture.state.values import (
    BUFFERS,
    MISSING,
    Static,
    is_array,
    is_jax_array,
    is_number,
    is_value,
    raw,
)
from tracedispatch.capture.state.writes import Write, is_writable

Inputs = Literal["none", "arrays", "all"]
"""Which of the values that keep changing become inputs. "arrays" are JAX's."""

Test = Callable[[Any], bool]
_WORKED_OUT = (sources.COMPUTED, sources.APPLIED, sources.ASKED)
_FEW_ELEMENTS = 64
_SHARED_INTEGERS = 256
"""Up to this, equal integers are one object."""


class Forecast(NamedTuple):
    """What a `Guess` takes a function to do. It only chooses among ways that all give the right result."""

    waits: str | None = None
    """How it may wait for another thread, which could use neither placeholders nor lent objects."""
    lasting: str | None = None
    """What it may do that cannot be undone."""
    probes: frozenset[str] = frozenset()
    opens_files: bool = False
    has_callees: bool = True
    """False only if it can come to no Python that is read but its own."""

    @staticmethod
    def of(guess: Guess) -> Forecast:
        waits = (str(met) for met in guess.hazards if met.hazard is Hazard.WAITS)
        lasting = (str(met) for met in guess.hazards if met.hazard.lasts)
        opens_files = any(met.value is open for met in guess.hazards)
        probes = frozenset(guess.probes)
        return Forecast(next(waits, None), next(lasting, None), probes, opens_files, guess.has_callees)


class Guards:
    """The sources of one search. `check` gives their values in a later call, if they are alike."""

    def __init__(
        self,
        search: Search,
        history: History | None = None,
        inputs: Inputs = "none",
        forecast: Forecast = Forecast(),  # noqa: B008
        after: tuple[Guards, bool] | None = None,
    ) -> None:
        """Without a history, only the ways to NNX objects are to hold.

        `after` a recording, it has the guards from before it, and whether it wrote anything.
        """
        self.sources, self.objects, self.has_rules = search.sources, search.objects, search.has_rules
        self.forecast = forecast
        self.inputs: list[Source] = []
        self.names = tuple(source.name for source in self.objects)
        self.facts: dict[Hashable, Hashable] = {}
        """For each guarded source's path, what a plan is specialised to."""
        self.varying: set[int] = set()
        """The objects that may be others in each call, by index."""
        self.structure: Any = None
        """That of the NNX objects which were searched."""
        self._history, self._after = history, after
        self._kinds = "arrays" if inputs == "all" and history and history.pins_numbers else inputs
        self._changing: set[Hashable] = set()
        self._values = values = list(search.values)
        self._getters: list[tuple[Any, ...]] = []
        """Each is a function and its arguments. A tuple takes fewer cache misses than a `partial` does."""
        self._expected: list[Any] = []
        self._tests: list[Callable[[], bool]] = []
        self._moving: list[tuple[int, int, Any, Any, Test]] = []
        self._twins: list[tuple[int, int]] = []
        self._loose: set[int] = set()
        self._with_attributes: set[int] = set()
        for source in self.sources:
            self._guard(source, values[source.index])
        kept = [s.index for s in self.sources if s.is_transparent and s.first is s and not s.is_nnx]
        is_distinct = lambda index: not isinstance(values[index], (tuple, types.MethodType))
        self._distinct = list(filter(is_distinct, kept)) if self.varying else []
        for index in self._loose:
            values[index] = None
        if history is not None:
            self.inputs.sort(key=lambda source: history.ranks.setdefault(source.path, len(history.ranks)))
        self.key: Hashable = Interned.of(frozenset(self.facts.items()))
        self.version, self._after = history.version if history else 0, None

    def _guard(self, source: Source, value: Any) -> None:
        index, parent = source.index, source.parent
        if not source.is_read and source.access is not None and not issubclass(type(value), CONTAINERS):
            return
        fact: Any
        test: Test
        if source.first.is_nnx:
            fact, test, moves = "an NNX object", nnx.is_object, source.access is not None
        elif is_proxy(value):
            fact, test, moves = ByIdentity(value), _anything, False
        else:
            fact, test, moves = self._settle(source, value)
        if moves:
            self._loose.add(index)
        if source.first is not source and (source.first.index in self._loose or source.first.is_nnx):
            fact, test, moves = source.first.path, _anything, source.access is not None
            self._twins.append((index, source.first.index))
            self._loose.update([index] * moves)
        if source.access is not None or source.is_whole or source.is_open:
            self.facts[source.path] = fact
        if source.access is None or (index == 0 and not moves):  # the function itself never changes
            pass
        elif moves or parent is None or parent.index in self._loose or source.access in _WORKED_OUT:
            is_same = not moves and (is_proxy(value) or not (is_value(value) or isinstance(value, BUFFERS)))
            step = functools.partial(is_, value) if is_same else test if moves else _equal_to(value, test)
            self._moving.append((index, parent.index if parent else -1, source.access.get, source.key, step))
            if not is_same:
                return
        else:
            self._guard_place(self._values[parent.index], source.access, source.key, value)
        if source.is_transparent and holders.kind(type(value)) == "object":
            self._expect(type(value), type, value)
        if test is not _anything and not source.is_nnx:
            self._guard_insides(source, value, test)

    def _expect(self, value: Any, *getter: Any) -> None:
        self._getters.append(getter)
        self._expected.append(value)

    def _guard_place(self, holder: Any, access: Access, key: Any, value: Any) -> None:
        """In a holder that stays the same. Where it can, the test runs no Python."""
        if access is sources.ENTRY or access is sources.CACHED:
            self._expect(value, dict.get, holder, key, MISSING)
        elif access is sources.ATTRIBUTE and not isinstance(holder, threading.local):
            attributes = self._attributes_of(holder)
            self._expect(value, type(attributes).get, attributes, key, MISSING)
        elif access is sources.CLASS_ATTRIBUTE:
            self._expect(value, types.MappingProxyType.get, vars(holder), key, MISSING)
        elif access is sources.CELL:
            self._expect(value, sources.cell_value, holder.__closure__[key])
        elif access is not sources.FIELD and not (access is sources.ITEM and isinstance(holder, tuple)):
            self._expect(value, access.get, holder, key)

    def _attributes_of(self, obj: Any) -> dict[str, Any]:
        if id(obj) not in self._with_attributes:
            self._with_attributes.add(id(obj))
            self._expect(obj.__dict__, getattr, obj, "__dict__")
        return obj.__dict__  # type: ignore[no-any-return]

    def _guard_insides(self, source: Source, value: Any, test: Test) -> None:
        cls = type(value)
        is_code = cls is types.FunctionType or isinstance(value, type)
        if cls is types.FunctionType and source.is_open:
            self._expect(value.__code__, getattr, value, "__code__")
        if is_code and source.is_open and (size := len(vars(value))) <= _SHARED_INTEGERS:
            self._expect(size, len, vars(value))
        elif (
            source.is_open
            and holders.kind(cls) == "object"
            and not holders.slots(cls)
            and hasattr(value, "__dict__")
        ):
            self._expect(True, eq, self._attributes_of(value).keys(), frozenset(vars(value)))
        elif cls is dict and source.is_whole and not value:
            self._expect(0, len, value)
        elif cls is not tuple and (source.is_open or not is_code):
            self._tests.append(functools.partial(test, value))

    def _settle(self, source: Source, value: Any) -> tuple[Any, Test, bool]:
        """What a plan takes a source to be, a test of its insides, and whether it may be another object."""
        history, cls = self._history, type(value)
        if history is None:
            return None, self._shape(source, value)[1] if not isinstance(value, BUFFERS) else _anything, False
        shape = functools.cache(lambda: self._shape(source, value))
        fact: Callable[[], Hashable]
        if is_value(value):
            fact = lambda: Static(value)
        elif isinstance(value, BUFFERS):
            fact = lambda: shape()[0]
        elif _is_small_array(value):
            fact = functools.cache(lambda: _contents(value))
        else:
            fact = lambda: ByIdentity(value)
        changes = source.access is not None and self._keeps_changing(history, source, value, fact)
        if changes and self._can_be_input(source, value):
            self.inputs.append(source)
            is_host = not is_array(value) or isinstance(value, np.ndarray)
            dtype = getattr(value, "dtype", None)
            test: Test = lambda x: type(x) is cls and getattr(x, "dtype", None) == dtype
            return (
                ("an input", cls, dtype) if is_host else "an input",
                test if is_host else is_jax_array,
                True,
            )
        if changes and source.is_transparent and (not history.pins_objects or isinstance(value, CONTAINERS)):
            self.varying.add(source.index)
            outline, holds = shape()
            return (cls, outline), lambda x: type(x) is cls and holds(x), True
        if _is_small_array(value) and source.access is not None:
            expected = fact()
            return expected, lambda x: x is value or (_is_small_array(x) and _contents(x) == expected), True
        if is_value(value) or isinstance(value, BUFFERS):
            return fact(), shape()[1], False
        return (fact(), cls, shape()[0]), shape()[1], False

    def _keeps_changing(self, history: History, source: Source, value: Any, fact: Any) -> bool:
        if self._after is None:
            changes = history.keeps_changing(source, value, fact, not self.forecast.lasting)
        elif not (changes := source.path in self._after[0]._changing):
            history.note_left(source, fact, self._after[1])
        self._changing.update([source.path] * changes)
        return changes

    def _can_be_input(self, source: Source, value: Any) -> bool:
        if isinstance(value, np.ndarray) or is_number(value):
            fits = self._kinds == "all" and (
                is_number(value) or (core.is_array_like(value) and source.is_whole)
            )
        else:
            fits = self._kinds != "none" and is_jax_array(value)
        while source.parent is not None and isinstance(self._values[source.parent.index], tuple):
            source = source.parent
        if source.access is None or source.access.put is None:
            return False
        while source.parent is not None:
            if source.access in (*_WORKED_OUT, sources.CACHED):
                return False
            source = source.parent
        return fits

    def _shape(self, source: Source, value: Any) -> tuple[Hashable, Test]:
        """What matters of a value beyond its children, and a test that is at least as strict."""
        if isinstance(value, BUFFERS):
            return self._buffer(source, value)
        outline, tests = self._outline(source, value)
        if source.is_open and isinstance(value, type):
            size = len(vars(value))
            outline = frozenset(
                name for name, member in vars(value).items() if hasattr(type(member), "__get__")
            )
            tests.append(lambda x: len(x.__dict__) == size)
        elif source.is_open and hasattr(value, "__dict__"):
            names = frozenset(vars(value))
            tests.append(lambda x: x.__dict__.keys() == names)
        if (
            source.is_open
            and not isinstance(value, (type, types.FunctionType))
            and holders.slots(type(value))
        ):
            filled = holders.attributes(value).keys()
            tests.append(lambda x: holders.attributes(x).keys() == filled)
        if len(tests) < 2:
            return outline, tests[0] if tests else _anything
        first, *others = tests
        return outline, lambda x: first(x) and others[0](x) and others[-1](x)

    def _outline(self, source: Source, value: Any) -> tuple[Hashable, list[Test]]:
        if type(value) is types.FunctionType:
            code, scope = value.__code__, value.__globals__
            # Equal code would not do, since the lines that have run are those of these very code objects.
            return (ByIdentity(code), id(scope)), [lambda x: x.__code__ is code and x.__globals__ is scope]
        if isinstance(value, (types.BuiltinFunctionType, types.MethodWrapperType)) and source.is_transparent:
            name = value.__name__
            return name, [lambda x: x.__name__ == name]
        if not source.is_whole or not isinstance(value, CONTAINERS):
            return None, []
        is_exact = type(value) in CONTAINERS
        keys: Any = list if is_exact else holders.members
        held: Any = (dict.values if type(value) is dict else iter) if is_exact else holders.held
        size: Any = len if is_exact else lambda x: len(holders.members(x))
        if isinstance(value, (set, frozenset)):
            members = frozenset(keys(value))
            return members, [lambda x: (x if is_exact else frozenset(keys(x))) == members]
        count, names = size(value), keys(value) if isinstance(value, dict) else None
        outline = count if names is None else tuple(names)
        tests: list[Test] = [(lambda x: size(x) == count) if names is None else lambda x: keys(x) == names]
        if not is_bulk(value):
            return outline, tests
        items = holders.held(value)
        return (outline, repr(items)), [*tests, lambda x: all(map(is_, held(x), items))]

    def _buffer(self, source: Source, value: Any) -> tuple[Hashable, Test]:
        layout = lambda x: (x.dtype, x.shape, x.strides) if isinstance(x, np.ndarray) else len(x)
        expected = layout(value)
        if not source.is_whole or (isinstance(value, np.ndarray) and value.dtype.hasobject):
            return expected, lambda x: layout(x) == expected
        if not is_writable(value):
            return (
                ByIdentity(value),
                expected,
            ), lambda x: x is value and layout(x) == expected and not is_writable(x)
        saved = bytes(raw(value))
        # `startswith` compares with any buffer, and copies nothing.
        return (
            expected,
            hashlib.blake2b(saved).digest(),
        ), lambda x: layout(x) == expected and saved.startswith(raw(x))

    def check(self, roots: Sequence[Any]) -> list[Any] | None:
        """The value of each source, or None if a guard fails."""
        try:
            if not all(map(is_, starmap(call, self._getters), self._expected)):
                return None
            if self._tests and not all(map(call, self._tests)):
                return None
            if not self._moving:
                return self._values
            values = self._values.copy()
            for index, parent, get, key, test in self._moving:
                values[index] = value = get(roots if parent < 0 else values[parent], key)
                if not test(value):
                    return None
        except RuntimeError:  # another thread is changing a container
            return None
        if self._twins and not all(values[index] is values[first] for index, first in self._twins):
            return None
        if self._distinct and len({id(values[index]) for index in self._distinct}) < len(self._distinct):
            return None
        return values

    @functools.cached_property
    def lent_places(self) -> list[Any]:
        """The inputs, and the tuples that they are in."""
        found = list(self.inputs)
        for source in found:
            if source.access is sources.ITEM and source.parent and source.parent.parent:
                found.append(source.parent)
        return found

    def has_leaves_of(self, other: Guards) -> bool:
        paths = lambda guards: [source.path for source in (*guards.objects, *guards.inputs)]
        return paths(self) == paths(other)

    def depend_on(self, writes: Sequence[Write], values: Sequence[Any]) -> bool:
        """Whether any of these writes is to something that is guarded."""
        whole = {id(values[each.index]) for each in self.sources if each.is_whole}
        read = {
            (id(values[each.parent.index]), each.key) for each in self.sources if each.parent and each.is_read
        }
        is_code = lambda write: isinstance(write.holder, (type, types.ModuleType, types.FunctionType))
        return any(id(w.holder) in whole or (id(w.holder), w.key) in read or is_code(w) for w in writes)

    @contextmanager
    def lent(self, values: list[Any], stand_ins: Sequence[Any]) -> Iterator[list[Any]]:
        """Put `stand_ins` where the inputs are. Yields the sources' values as they are then."""
        now, replaced = values.copy(), {}
        try:
            for source, value in zip(self.inputs, stand_ins):
                while value is not None:
                    assert source.parent is not None and source.access and source.access.put
                    now[source.index] = value
                    if (value := source.access.put(now[source.parent.index], source.key, value)) is None:
                        replaced[source.index] = source
                    source = source.parent
            yield now
        finally:
            for index, source in replaced.items():
                holder = now[source.parent.index]  # type: ignore[union-attr]
                if source.access.get(holder, source.key) is now[index]:  # type: ignore[union-attr]
                    source.access.put(holder, source.key, values[index])  # type: ignore[union-attr, misc]


def _is_small_array(value: Any) -> bool:
    """Such an array is compared by its contents. Code often makes an equal one anew before each call."""
    if type(value) is not core.ConcreteArray or value.size > _FEW_ELEMENTS or core.is_key_type(value.aval):
        return False
    return bool(value.is_fully_addressable and not value.is_deleted())


def _contents(array: Any) -> Hashable:
    return *core.type_and_place(array), np.asarray(array).tobytes()


def _anything(value: Any) -> bool:
    return True


def _equal_to(expected: Any, test: Test) -> Test:
    if is_value(expected):
        static = Static(expected)
        return lambda x: x is expected or (type(x) is type(expected) and Static(x) == static)
    cls = type(expected)
    return lambda x: type(x) is cls and test(x)
