"""A call taken apart into a list of arrays and a hashable rest, and its results put together again."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import jax

from tracedispatch._jax import core, nnx
from tracedispatch._jax.core import Aval
from tracedispatch._jax.structure import Interned
from tracedispatch._util.lru import LRU
from tracedispatch.capture.state import holders
from tracedispatch.capture.state.changes import Changes, Updates, lent
from tracedispatch.capture.state.containers import key_signature
from tracedispatch.capture.state.guards import Forecast, Guards, Inputs
from tracedispatch.capture.state.history import History
from tracedispatch.capture.state.loans import borrowing, loans, lock, wait_for
from tracedispatch.capture.state.search import Guess, Search
from tracedispatch.capture.state.snapshot import Snapshot, Snapshots
from tracedispatch.capture.state.templates import Layout
from tracedispatch.capture.state.trust import is_mutable
from tracedispatch.capture.state.values import Static, all_traced, is_traced

_ARRAY, _OBJECT, _PLAIN = "array", "object", "plain object"
_MAX_SIGNATURES = 64
_MAX_VARIANTS = 8
_read_aval = attrgetter("aval")

Invoke = Callable[[Callable[..., Any], Sequence[Any], tuple[Any, ...], dict[str, Any]], Any]
"""Calls a function, given its NNX objects, its arguments and its keywords."""


_NO_GUARDS = Guards(Search([]))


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
        self,
        fn: Callable[..., Any],
        *,
        capture: bool = True,
        keyed: bool = True,
        updates: Updates = "all",
        history: History | None = None,
        types_have_meshes: bool = True,
    ) -> None:
        """`capture` looks for NNX objects beyond the arguments. `keyed` requires a hashable `spec`.

        Given a `history`, plain Python state is guarded too, and a mutable argument is part of that state.
        Without `types_have_meshes`, an array has the same type before and after it is put on automatic axes.
        """
        self._types_have_meshes = types_have_meshes
        self.fn = fn
        self.history = history
        self._updates = updates
        self._keyed = keyed
        self._capture = capture
        self._snapshots = Snapshots()
        self._guards: LRU[tuple[Hashable, list[Guards]]] = LRU(_MAX_SIGNATURES)

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any], inputs: Inputs = "none") -> Call:
        return Call(self, tuple(args), kwargs, inputs)


class Call:
    """One call. `leaves` are its arrays: the plain arguments', the NNX objects', the guards' inputs."""

    def __init__(self, caller: Caller, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: Inputs) -> None:
        self._caller, self._inputs = caller, inputs
        self.args, self.kwargs = args, kwargs
        self.has_keywords = bool(kwargs)
        self._flat, self._tree = jax.tree_util.tree_flatten((args, kwargs), nnx.is_object)
        self._marks: tuple[Any, ...] | None = None
        self._snapshot: Snapshot | None = None
        self.leaves: list[Any] = self._flat
        self._passed: list[Any] = []
        self.plain_objects: list[Any] = []
        """The mutable arguments that are no pytrees."""
        if not all_traced(self._flat):
            self._marks = marks = tuple(map(self._mark, range(len(self._flat))))
            self.leaves = [x for x, mark in zip(self._flat, marks) if mark is _ARRAY]
            self._passed = [x for x, mark in zip(self._flat, marks) if mark is _OBJECT]
            if _PLAIN in marks:
                self.plain_objects = [x for x, mark in zip(self._flat, marks) if mark is _PLAIN]
        self.plain = len(self.leaves)
        """How many of `leaves` are plain arguments."""
        self._places: list[Place] | None = None
        self.roots = self._passed
        self.guards: Guards = _NO_GUARDS
        self.values: list[Any] = []
        """Of the guards' sources."""
        self._sources: list[Any] = []
        self._signature: Hashable = self._tree, self._marks
        with lock:
            state = self._read_state()
            while loans and wait_for(self.claims):
                state = self._read_state()
        if state:
            self.leaves = self.leaves + state
        self.spec: Hashable = (self._signature, self.guards.names, self._structure)
        """Everything about the call but its arrays and the plain state that it reads."""

    def _mark(self, index: int) -> Any:
        value = self._flat[index]
        if is_traced(value):
            return _ARRAY
        if nnx.is_object(value):
            return _OBJECT
        history = self._caller.history
        if type(value) is bool and history is not None and history.traces_bools:
            return _ARRAY
        if type(value) is StaticArg:
            value = value.value
        elif history is not None and (history.of_locals or is_mutable(value)):
            return _PLAIN
        try:
            return Static(value, or_identity=not self._caller._keyed)
        except TypeError as error:
            raise TypeError(
                f"The argument {self._flat_places()[index].name} of {self.name} is static, so it must be "
                f"hashable, but this {type(value).__name__} is not ({error}). Pass an immutable value such "
                "as a tuple or a frozen dataclass, or register the type as a pytree."
            ) from None

    @property
    def _structure(self) -> Any:
        return self._snapshot and self._snapshot.structure

    def _read_state(self) -> list[Any]:
        """Find the guards that hold, or make them. Returns the leaves that are not plain arguments."""
        caller, history = self._caller, self._caller.history
        if not caller._capture:
            return self._take(_NO_GUARDS, [])
        signature = self._tree, self._marks, self._inputs
        make: Any = lambda: (Interned.of((self._tree, self._marks)), [])
        self._signature, known = caller._guards.get(signature) or caller._guards.put(signature, make())
        starts = [caller.fn, *self.plain_objects]
        for guards in known:
            if (history is None or guards.version == history.version) and (values := guards.check(starts)):
                state = self._take(guards, values)
                if guards.structure is self._structure:
                    if guards is not known[0]:
                        known.sort(key=lambda each: each is not guards)
                    return state
        guards, values = self._search()
        state = self._take(guards, values)
        guards.structure = self._structure
        self._remember(known, guards)
        return state

    def _remember(self, known: list[Guards], guards: Guards) -> None:
        known[:] = [guards, *(each for each in known[: _MAX_VARIANTS - 1] if each.version == guards.version)]

    def search(self, by: type[Search] = Search, **options: Any) -> Search:
        """From the function and its arguments."""
        marked = [*zip(self._flat_places(), self._marks, self._flat)] if self._marks else []
        names = ["self", *(place.name for place, mark, _ in marked if mark is _PLAIN)]
        fixed = [(place.name, value) for place, mark, value in marked if mark is _OBJECT]
        fixed += [(place.name, mark.value) for place, mark, _ in marked if type(mark) is Static]
        narrow = self.history is not None and self.history.of_locals
        starts = [self.fn, *self.plain_objects]
        return by(starts, names, [*fixed, ("an argument", self._tree)], narrow=narrow, **options)

    def _search(self, after: tuple[Guards, bool] | None = None) -> tuple[Guards, list[Any]]:
        guess: Any = self.search(Guess)
        if (history := self.history) is None:
            return Guards(guess), guess.values
        found = self.search(guess=guess)
        for entry in history.coverage:
            found.include(entry)
        for body in self.plain_objects if history.of_locals else ():  # so that its locals are inputs at once
            found.include_all(body.__code__, body.__globals__, ahead=False)
        found.settle()
        return Guards(found, history, self._inputs, Forecast.of(guess), after), found.values

    def _take(self, guards: Guards, values: list[Any]) -> list[Any]:
        self.guards, self.values = guards, values
        if guards.objects:
            self.roots = self._passed + [values[source.index] for source in guards.objects]
        else:
            self.roots = self._passed
        state: list[Any] = []
        self._snapshot = None
        if self.roots:
            if loans:
                wait_for(lambda: set(map(id, self.roots)))
            self._snapshot, self._sources, state = self._caller._snapshots.take(self.roots)
        return state + [values[source.index] for source in guards.inputs] if guards.inputs else state

    def claims(self) -> frozenset[Hashable]:
        """All that it reads and that a recording may put tracers in."""
        values = self.values
        places = ((id(values[each.parent.index]), each.key) for each in self.guards.sources if each.parent)
        return frozenset([*map(id, self.objects()), *places])

    def state_left(self, *, has_written: bool) -> tuple[Guards, list[Any]]:
        """After a recording: the guards on all that it came to, as it has left that, and their values."""
        return self._search((self.guards, has_written))

    def take_guards(self, guards: Guards, values: list[Any]) -> None:
        """Go on with other guards that have the same leaves. Later calls get them too."""
        self.guards, self.values, guards.structure = guards, values, self._structure
        if entry := self._caller._guards.get((self._tree, self._marks, self._inputs)):
            self._remember(entry[1], guards)

    def host_signature(self) -> Hashable:
        """What tells calls apart in eager code but not under `jax.jit`: host types, and the order of keys."""
        plain = self.leaves[: self.plain]
        kinds = [None if type(x) is core.ConcreteArray else _host_type(x) for x in plain]
        is_flat = self._tree.num_nodes - self._tree.num_leaves == 3 and not self.kwargs
        return tuple(kinds), () if is_flat else key_signature((self.args, self.kwargs))

    @property
    def history(self) -> History | None:
        return self._caller.history

    @property
    def keeps_updates(self) -> bool:
        return self._caller._updates != "none"

    @property
    def name(self) -> str:
        return function_name(self._caller.fn)

    @property
    def has_static_bools(self) -> bool:
        """Whether `jax.jit` would trace an argument that is a Python bool here."""
        if self.history is None or self.history.of_locals or self.history.traces_bools:
            return False
        return bool in map(type, self._flat)

    def tracing_caches(self) -> contextlib.AbstractContextManager[Any]:
        """With its usual ones, JAX would skip Python that it has traced before, and keep what is lent now."""
        is_private = self.roots or self.guards.inputs or (self.history and self.guards.forecast.has_callees)
        return core.private_tracing_caches() if is_private else contextlib.nullcontext()

    @property
    def is_plain(self) -> bool:
        """Whether all its leaves are arguments."""
        return not self.roots and not self.guards.inputs

    def layout(self) -> tuple[list[int], list[int], list[int], dict[int, Any]]:
        """Which pytree leaves are arrays, NNX objects and plain objects; and the static ones' values."""
        marks = list(enumerate(self._marks or [_ARRAY] * len(self._flat)))
        where = lambda wanted: [index for index, mark in marks if mark is wanted]
        statics = {at: self._flat[at] for at, mark in marks if type(mark) is Static}
        return where(_ARRAY), where(_OBJECT), where(_PLAIN), statics

    @property
    def snapshots(self) -> Snapshots:
        return self._caller._snapshots

    def avals(self) -> tuple[Aval, ...]:
        try:
            avals = tuple(map(_read_aval, self.leaves))
        except AttributeError:
            avals = tuple(map(self._aval, range(len(self.leaves))))
        return avals if self._caller._types_have_meshes else tuple(map(core.without_automatic_mesh, avals))

    def _aval(self, index: int) -> Aval:
        value = self.leaves[index]
        try:
            return core.typeof(0 if type(value) is int and self._inputs != "none" else value)
        except (TypeError, OverflowError) as error:
            problem = f"has the dtype {value.dtype}" if hasattr(value, "dtype") else f"is {value!r}"
            raise TypeError(
                f"The argument {self.places()[index].name} of {self.name} {problem}, which JAX cannot "
                "compute with. Convert it to a numeric or boolean array."
            ) from error

    def check_integers(self) -> None:
        """Raise for an integer that is too large for JAX. Python may have one, so long as it keeps it."""
        self._inputs = "none"
        self.avals()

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
        return places + [Place(source.name, source.name, None, None) for source in self.guards.inputs]

    def _root_places(self) -> list[Place]:
        passed = [place for place, mark in zip(self._flat_places(), self._marks or ()) if mark is _OBJECT]
        return passed + [Place(name, name, None, None) for name in self.guards.names]

    def modules(self) -> dict[str, Any]:
        """The NNX modules that it is passed or captures, by name."""
        named = zip(self._root_places(), self.roots) if self.roots else ()
        return {place.name: root for place, root in named if isinstance(root, nnx.loaded().Module)}

    def again(self) -> Call:
        """The same call, with its NNX objects read anew."""
        caller = Caller(self.fn, keyed=self._caller._keyed)
        return caller(*self.as_given())

    def originals(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The caller's own arguments, containers included."""
        if not self._marks:
            return self.args, self.kwargs
        own = lambda arg: arg.value if type(arg) is StaticArg else arg
        return (*map(own, self.args),), {name: own(arg) for name, arg in self.kwargs.items()}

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
            next(arrays) if mark is _ARRAY else mark.value if type(mark) is Static else value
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
        with self.lending(leaves, consumed) as describe:
            return describe(invoke(self._caller.fn, self.roots, *self.arguments(leaves)))

    @contextlib.contextmanager
    def lending(
        self, leaves: Sequence[Any], consumed: Collection[int] = ()
    ) -> Iterator[Callable[..., tuple[list[Any], Changes]]]:
        """Put other arrays in the call's state. Yields what describes a result, as `run` does."""
        objects, inputs = self.objects(), self.guards.inputs
        first_input, values = len(leaves) - len(inputs), self.values
        with contextlib.ExitStack() as stack:
            # Without captures the objects are a transformation's own copies, which no other thread can see.
            if self._caller._capture:
                places = ((id(values[each.parent.index]), each.key) for each in self.guards.lent_places)
                stack.enter_context(borrowing(frozenset([*map(id, objects), *places])))
            installed = stack.enter_context(lent(objects, self.layouts, leaves[self.plain :]))
            if inputs:
                stack.enter_context(self.guards.lent(values, leaves[first_input:]))
            forced = {index - self.plain for index in consumed}
            state = objects, installed, self.layouts, forced, self._caller._updates
            yield lambda result, **options: Changes.describe(result, *state, **options)

    def deliver(self, changes: Changes, outputs: Sequence[Any]) -> Any:
        """Make the changes to this call's NNX objects, and return the function's result."""
        return (
            changes.deliver(self.objects(), outputs)
            if changes.touches_objects
            else changes.apply([], outputs)
        )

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
        return self._sources if self._snapshot else ()

    def holder_names(self) -> list[str]:
        """How the user's code gets to each holder, by number."""
        if self._snapshot is None:
            return []
        names = [root.name for root in self._root_places()]
        return [names[root] + path for root, path in self._snapshot.holder_paths]

    def objects(self) -> list[Any]:
        return self._snapshot.objects(self.roots) if self._snapshot else []


def _host_type(value: Any) -> Any:
    return None if isinstance(value, core.Tracer) else (type(value), getattr(value, "dtype", None))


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
