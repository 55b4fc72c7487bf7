"""Finding the NNX objects that a function uses without being passed them."""

from __future__ import annotations

import dis
import functools
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tracedispatch._jax import nnx
from tracedispatch._jax.source import is_library_file
from tracedispatch.state import holders
from tracedispatch.state.values import is_array

_UNBOUND = object()
_LEADS_NOWHERE = frozenset({type(None), bool, int, float, complex, str, bytes, object})


class _Link(NamedTuple):
    """One step from an object to another. `read` takes the step again; it is None if that cannot change."""

    label: str
    value: Any
    read: Callable[[], Any] | None = None
    is_name: bool = False


class Captures:
    """The NNX objects that some functions are, are bound to, or name in their closures and globals.

    The search goes on through the helper functions, containers and plain objects so named. Only the steps
    that lead to an NNX object are watched, so other outside state stays as it was at recording.
    """

    def __init__(self, starts: Sequence[Any]) -> None:
        self._package: str | None = None
        """That of the first function met outside the libraries: the user's own, even if it is installed."""
        visited = {id(start): start for start in starts}
        edges = [(0, _Link("self", start), "self") for start in starts]
        queue = [(start, "self") for start in visited.values()]
        for obj, path in queue:
            for link in self._links(obj):
                name = link.label if link.is_name else path + link.label
                edges.append((id(obj), link, name))
                if id(link.value) not in visited and _may_lead_on(link.value):
                    visited[id(link.value)] = link.value
                    queue.append((link.value, name))

        found = [(name, link.value) for _, link, name in edges if nnx.is_object(link.value)]
        self.names = tuple(name for name, _ in found)
        self.roots = [root for _, root in found]

        parents = defaultdict(list)
        for parent, link, _ in edges:
            parents[id(link.value)].append(parent)
        leading, pending = set(), [id(root) for root in self.roots]
        while pending:
            if (number := pending.pop()) not in leading:
                leading.add(number)
                pending += parents[number]
        self._watched = [
            (link.read, link.value)
            for _, link, _ in edges
            # A name or container that holds nothing yet may be given a model later.
            if link.read and (id(link.value) in leading or (link.is_name and _is_empty(link.value)))
        ]
        named = {id(link.value) for _, link, _ in edges if link.is_name}
        self._sizes = [
            (obj, len(obj))
            for number, obj in visited.items()
            if isinstance(obj, (list, dict)) and (number in leading or (number in named and not obj))
        ]

    def unchanged(self) -> bool:
        for container, size in self._sizes:
            if len(container) != size:
                return False
        for read, value in self._watched:  # noqa: SIM110  (a generator would cost each call more)
            if read() is not value:
                return False
        return True

    def _links(self, obj: Any) -> Iterator[_Link]:
        kind = holders.kind(type(obj))
        if isinstance(obj, types.FunctionType):
            yield from self._names_in(obj)
        elif isinstance(obj, types.MethodType):
            yield from (_Link("", obj.__self__), _Link("", obj.__func__))
        elif isinstance(obj, functools.partial):
            yield from (_Link("", obj.func), _Link(".args", obj.args), _Link(".keywords", obj.keywords))
        elif isinstance(obj, (staticmethod, classmethod, property)):
            yield _Link("", obj.fget if isinstance(obj, property) else obj.__func__)
        elif isinstance(obj, type):
            for base in obj.__mro__:
                if not holders.is_library_class(base) and (
                    not self._package or self._is_users(base.__module__)
                ):
                    yield from (_entry(vars(base), name, f".{name}") for name in vars(base))
        elif isinstance(obj, (list, tuple)):
            if not _LEADS_NOWHERE.issuperset(map(type, obj)):
                for index, item in enumerate(obj):
                    read = functools.partial(obj.__getitem__, index) if kind == "list" else None
                    yield _Link(f"[{index}]", item, read)
        elif kind == "dict":
            if not _LEADS_NOWHERE.issuperset(map(type, obj.values())):
                yield from (_entry(obj, key, f"[{key!r}]") for key in obj)
        elif kind in ("node", "variable"):
            yield _Link("", type(obj))
        elif kind == "object":
            yield _Link("", type(obj))
            for name, value in holders.attributes(obj).items():
                yield _Link(f".{name}", value, functools.partial(_attribute, obj, name))
        elif type(obj).__name__ in ("State", "FrozenDict") and type(obj).__module__.startswith("flax."):
            yield from (_Link("", value) for value in holders.attributes(obj).values())
        elif callable(obj):
            yield _Link("", getattr(obj, "__wrapped__", None))

    def _is_users(self, module: str | None) -> bool:
        """Whether a module's globals are worth searching: not those of other people's installed packages."""
        filename = getattr(sys.modules.get(module or ""), "__file__", None) or ""
        if filename and is_library_file(filename):
            return False
        installed = "site-packages" in filename or "dist-packages" in filename
        return not installed or (module or "").partition(".")[0] == self._package

    def _names_in(self, fn: types.FunctionType) -> Iterator[_Link]:
        named = []
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or ()):
            named.append(_Link(name, _cell(cell), functools.partial(_cell, cell), is_name=True))
        yield from (_Link(".defaults", fn.__defaults__), _Link(".defaults", fn.__kwdefaults__))
        if is_library_file(fn.__code__.co_filename):
            yield from (link for link in named if not _is_empty(link.value))
            return
        package = str(fn.__globals__.get("__name__")).partition(".")[0]
        self._package = self._package or package
        if package == self._package or self._is_users(fn.__globals__.get("__name__")):
            global_names, attribute_names = _names(fn.__code__)
            named += [
                _entry(fn.__globals__, name, name, is_name=True)
                for name in global_names
                if name in fn.__globals__ or name not in fn.__builtins__  # type: ignore[attr-defined]
            ]
            for link in named:  # grows while it is read, for `package.module.model`
                module = link.value
                if isinstance(module, types.ModuleType) and self._is_users(module.__name__):
                    known = {id(other.value) for other in named if isinstance(other.value, types.ModuleType)}
                    named += [
                        _entry(vars(module), name, f"{link.label}.{name}", is_name=True)
                        for name in attribute_names
                        if name in vars(module) and id(vars(module)[name]) not in known
                    ]
        yield from named


def _may_lead_on(value: Any) -> bool:
    return (
        type(value) not in _LEADS_NOWHERE and not is_array(value) and not isinstance(value, types.ModuleType)
    )


def _is_empty(value: Any) -> bool:
    return value is None or value is _UNBOUND


def _entry(mapping: Any, key: Any, label: str, is_name: bool = False) -> _Link:
    read = functools.partial(mapping.get, key, _UNBOUND)
    return _Link(label, read(), read, is_name)


def _attribute(obj: Any, name: str) -> Any:
    try:
        return object.__getattribute__(obj, name)
    except AttributeError:
        return _UNBOUND


def _cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNBOUND


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals that some code reads, nested functions included, and all the names that it uses."""
    loaded = [i.argval for i in dis.get_instructions(code) if i.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    used = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner_loaded, inner_used = _names(constant)
            loaded += inner_loaded
            used += inner_used
    return tuple(dict.fromkeys(loaded)), tuple(dict.fromkeys(used))
