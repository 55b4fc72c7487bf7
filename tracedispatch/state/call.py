"""A call taken apart into a list of arrays and a hashable rest, and its results put together again."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Callable, Collection, Hashable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import jax

from tracedispatch._jax import core, nnx
from tracedispatch._jax.core import Aval
from tracedispatch._util.lru import LRU
from tracedispatch.state import holders
from tracedispatch.state.captures import Captures
from tracedispatch.state.changes import Changes, Updates, lent
from tracedispatch.state.snapshot import Snapshot, Snapshots
from tracedispatch.state.templates import Layout
from tracedispatch.state.values import Static, all_traced, is_traced

lock = threading.RLock()
"""Held while NNX state is read or written, and throughout a recording, which puts tracers in that state."""

_ARRAY, _OBJECT = "array", "object"
_MAX_CAPTURES = 64
_read_aval = attrgetter("aval")

Invoke = Callable[[Callable[..., Any], Sequence[Any], tuple[Any, ...], dict[str, Any]], Any]
"""Calls a function, given its NNX objects, its arguments and its keywords."""


class StaticArg:
    """Wraps an argument that is static as a whole."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


class Place(NamedTuple):
    """Where an array of a call is."""

    name: str
    owner: str
    """The name of the argument or captured object that it is in."""
    argument: int | str | None
    """The position or keyword of its argument; None if it was captured."""
    leaf: int | None
    """Its index among the call's pytree leaves, an NNX object being one leaf."""


class Caller:
    """Takes apart the calls of one function, remembering what makes the next one quick."""

    def __init__(
        self, fn: Callable[..., Any], *, capture: bool = True, keyed: bool = True, updates: Updates = "all"
    ) -> None:
        """`capture` looks for NNX objects beyond the arguments. `keyed` requires a hashable `spec`."""
        self.fn = fn
        self._updates = updates
        self._keyed = keyed
        self._capture = capture
        self._snapshots = Snapshots()
        self._captures: LRU[Captures] = LRU(_MAX_CAPTURES)

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        return Call(self, tuple(args), kwargs)

    def _captured(self, statics: tuple[Static, ...]) -> Captures:
        found = self._captures.get(statics)
        if found is None or not found.unchanged():
            starts = [self.fn, *(static.value for static in statics)] if self._capture else []
            with lock:
                found = self._captures.put(statics, Captures(starts))
        return found


class Call:
    """One call. `leaves` are its arrays: the plain arguments', then those in NNX objects."""

    def __init__(self, caller: Caller, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._caller = caller
        self.args = args
        self.has_keywords = bool(kwargs)
        self._flat, self._tree = jax.tree_util.tree_flatten((args, kwargs), nnx.is_object)
        self._marks: tuple[Any, ...] | None = None
        self._snapshot: Snapshot | None = None
        self.leaves: list[Any] = self._flat
        self.roots: list[Any] = []
        statics: tuple[Static, ...] = ()
        if not all_traced(self._flat):
            self._marks = tuple(map(self._mark, range(len(self._flat))))
            self.leaves = [x for x, mark in zip(self._flat, self._marks) if mark is _ARRAY]
            self.roots = [x for x, mark in zip(self._flat, self._marks) if mark is _OBJECT]
            statics = tuple(mark for mark in self._marks if type(mark) is Static)
        self.plain = len(self.leaves)
        """How many of `leaves` are plain arguments."""
        self._places: list[Place] | None = None
        self.captures = caller._captured(statics)
        self.roots += self.captures.roots
        structure = None
        if self.roots:
            with lock:
                self._snapshot, state = caller._snapshots.take(self.roots)
            self.leaves = self.leaves + state
            structure = self._snapshot.structure
        self.spec: Hashable = (self._tree, self._marks, self.captures.names, structure)
        """Everything about the call but its arrays."""

    def _mark(self, index: int) -> Any:
        value = self._flat[index]
        if is_traced(value):
            return _ARRAY
        if nnx.is_object(value):
            return _OBJECT
        value = value.value if type(value) is StaticArg else value
        try:
            return Static(value, or_identity=not self._caller._keyed)
        except TypeError as error:
            raise TypeError(
                f"The argument {self._flat_places()[index].name} of {self.name} is static, so it must be "
                f"hashable, but this {type(value).__name__} is not ({error}). Pass an immutable value such "
                "as a tuple or a frozen dataclass, or register the type as a pytree."
            ) from None

    @property
    def name(self) -> str:
        return function_name(self._caller.fn)

    @property
    def is_plain(self) -> bool:
        """Whether it has no static argument and no NNX object."""
        return self._marks is None and not self.roots

    def avals(self) -> tuple[Aval, ...]:
        try:
            return tuple(map(_read_aval, self.leaves))
        except AttributeError:
            return tuple(map(self._aval, range(len(self.leaves))))

    def _aval(self, index: int) -> Aval:
        value = self.leaves[index]
        try:
            return core.typeof(value)
        except (TypeError, OverflowError) as error:
            problem = f"has the dtype {value.dtype}" if hasattr(value, "dtype") else f"is {value!r}"
            raise TypeError(
                f"The argument {self.places()[index].name} of {self.name} {problem}, which JAX cannot "
                "compute with. Convert it to a numeric or boolean array."
            ) from error

    def _flat_places(self) -> list[Place]:
        positional = parameter_names(self._caller.fn)
        skeleton = self.as_given()
        places = []
        for index, (path, _) in enumerate(jax.tree_util.tree_leaves_with_path(skeleton, nnx.is_object)):
            argument = path[1].key if path[0].idx else path[1].idx
            name = argument if path[0].idx else positional.get(argument, f"args[{argument}]")
            places.append(Place(name + jax.tree_util.keystr(path[2:]), name, argument, index))
        return places

    def places(self) -> list[Place]:
        """Where each of `leaves` is."""
        if self._places is None:
            self._places = self._find_places()
        return self._places

    def _find_places(self) -> list[Place]:
        flat = self._flat_places()
        marks = self._marks or [_ARRAY] * len(flat)
        places = [place for place, mark in zip(flat, marks) if mark is _ARRAY]
        if self._snapshot is not None:
            roots = self._root_places()
            for root, path in zip(self._snapshot.leaf_roots, self._snapshot.paths):
                places.append(roots[root]._replace(name=roots[root].name + path))
        return places

    def _root_places(self) -> list[Place]:
        passed = [place for place, mark in zip(self._flat_places(), self._marks or ()) if mark is _OBJECT]
        return passed + [Place(name, name, None, None) for name in self.captures.names]

    def modules(self) -> dict[str, Any]:
        """The NNX modules that it is passed or captures, by name."""
        named = zip(self._root_places(), self.roots) if self.roots else ()
        return {place.name: root for place, root in named if isinstance(root, nnx.loaded().Module)}

    def again(self) -> Call:
        """The same call, with its NNX objects read anew."""
        caller = Caller(self.fn, keyed=self._caller._keyed)
        return caller(*self.as_given())

    def as_given(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = self._tree.unflatten(self._flat)
        return args, kwargs

    def statics(self) -> list[tuple[str, Any]]:
        """The static arguments' names and values."""
        marked = zip(self._flat_places(), self._marks or ())
        return [(place.name, mark.value) for place, mark in marked if type(mark) is Static]

    def arguments(self, leaves: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The call's arguments with other arrays in them. NNX objects are the same objects."""
        arrays = iter(leaves)
        marks: Sequence[Any] = self._marks or [_ARRAY] * len(self._flat)
        flat = [
            next(arrays) if mark is _ARRAY else value if mark is _OBJECT else mark.value
            for value, mark in zip(self._flat, marks)
        ]
        args, kwargs = self._tree.unflatten(flat)
        return args, kwargs

    def run(
        self, invoke: Invoke, leaves: Sequence[Any], consumed: Collection[int] = ()
    ) -> tuple[list[Any], Changes]:
        """Run the function on other arrays, and leave all NNX state as it was.

        Returns the arrays that it produced, and how they make up its result and its changes to that state.
        State among the `consumed` leaves counts as changed, so that it is replaced after donation.
        """
        args, kwargs = self.arguments(leaves)
        if self._snapshot is None:
            return Changes.describe(invoke(self._caller.fn, self.roots, args, kwargs), [], [])
        plain, objects = self.plain, self.objects()
        # Without captures the objects are a transformation's own copies, which no other thread can see.
        guard = lock if self._caller._capture else contextlib.nullcontext()
        with guard, lent(objects, self._snapshot.structure.layouts, leaves[plain:]) as installed:
            result = invoke(self._caller.fn, self.roots, args, kwargs)
            forced = {index - plain for index in consumed}
            layouts = self._snapshot.structure.layouts
            return Changes.describe(result, objects, installed, layouts, forced, self._caller._updates)

    def deliver(self, changes: Changes, outputs: Sequence[Any]) -> Any:
        """Make the changes to this call's NNX objects, and return the function's result."""
        if not changes.touches_objects:
            return changes.apply([], outputs)
        with lock:
            objects = self.objects()
            try:
                return changes.apply(objects, outputs)
            except KeyboardInterrupt:
                changes.apply(objects, outputs)  # so that no model is left half updated
                raise

    @property
    def fn(self) -> Callable[..., Any]:
        return self._caller.fn

    @property
    def tree(self) -> Any:
        return self._tree

    @property
    def layouts(self) -> Sequence[Layout]:
        """The class and items of each holder in the NNX objects, by number."""
        return self._snapshot.structure.layouts if self._snapshot else ()

    @property
    def sources(self) -> Sequence[Any]:
        """For each of the last `leaves`, which are in NNX objects, its variable or a box around it."""
        return self._snapshot.sources if self._snapshot else ()

    def holder_names(self) -> list[str]:
        """How the user's code gets to each holder, by number."""
        if self._snapshot is None:
            return []
        names = [root.name for root in self._root_places()]
        return [names[root] + path for root, path in self._snapshot.holder_paths]

    def objects(self) -> list[Any]:
        return self._snapshot.objects(self.roots) if self._snapshot else []


def function_name(fn: Any) -> str:
    inner = getattr(fn, "func", fn) if holders.kind(type(fn)) is None else fn
    return str(getattr(inner, "__name__", type(inner).__name__))


def parameter_names(fn: Callable[..., Any]) -> dict[int, str]:
    """The names of a function's positional parameters, by position."""
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        return {}
    return dict(
        enumerate(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    )


def check_callable(fn: Any, api: str) -> None:
    if not callable(fn):
        raise TypeError(f"{api} takes a function as its first argument, got a {type(fn).__name__}.")
