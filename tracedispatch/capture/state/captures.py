"""Finding the state that a function uses without being passed it as arrays: NNX objects and plain Python.

The search follows what the user's bytecode names, through helper functions, classes, containers and objects.
It errs on the side of finding too much.
"""

from __future__ import annotations

import argparse
import array
import collections
import enum
import functools
import gc
import importlib.util
import operator
import os
import sys
import threading
import types
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from tracedispatch._jax import nnx
from tracedispatch.capture.state import holders, sources
from tracedispatch.capture.state.provenance import (
    Hazard,
    Provenance,
    hazard_of_calling,
    hazard_of_using,
    imports_jax,
    package_of,
    provenance,
    ways_to_wait,
)
from tracedispatch.capture.state.sources import MISSING, Access, Source
from tracedispatch.capture.state.uses import ANY_NAME, Use, Uses, uses_in
from tracedispatch.capture.state.values import is_array, is_jax_array

MAX_SOURCES = 50_000
MAX_FUNCTIONS = 500
"""A package that is built on JAX, and of which more functions than this can be reached, is a library."""
_MAX_INSTALLED_FUNCTIONS = 100
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, type(MISSING)})
CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
BUFFERS = (np.ndarray, bytearray, array.array)

_WHOLE, _ADDS = Use(escapes=True), Use(adds=True)
_MANY = 32
"""A container with more scalars than this, and nothing else, is compared as one."""
_METADATA = frozenset({"shape", "dtype", "ndim", "size"})
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace, threading.local)
_WRAPPING = (collections.UserDict, collections.UserList, collections.ChainMap)
_CONSTRUCTING = frozenset({"__init__", "__new__", "__post_init__"})
_FIELDS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    functools.singledispatchmethod: ("dispatcher",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
}
RULED = (jax.custom_jvp, jax.custom_vjp)


class Captures:
    """Every source that some values lead to."""

    def __init__(
        self,
        roots: Sequence[Any],
        names: Sequence[str] = ("self",),
        fixed: Iterable[tuple[str, Any]] = (),
        *,
        narrow: bool = False,
        libraries: set[str] | None = None,
    ) -> None:
        """`roots` may be other objects in another call, and the `fixed` ones are the same in all.

        With `narrow`, an NNX module of which only some attributes are read counts as a plain object.
        `libraries` are the packages whose code is not to be read. Those that prove too large are added.
        """
        self._libraries = set() if libraries is None else libraries
        fixed = list(fixed)
        while not self._search(roots, names, fixed, narrow):
            pass

    def _search(
        self, roots: Sequence[Any], names: Sequence[str], fixed: list[tuple[str, Any]], narrow: bool
    ) -> bool:
        """False if it has met a library, and is to begin again."""
        known = len(self._libraries)
        self._functions: collections.Counter[str] = collections.Counter()
        self.sources: list[Source] = []
        self.values: list[Any] = []
        self.uses: list[Uses] = []
        self._narrow = narrow
        self._package: str | None = None
        """That of the first code met outside the libraries: the user's own, even if it is installed."""
        self._first: dict[int, Source] = {}
        self._seen: set[tuple[int, int]] = set()
        self._waiting: list[tuple[Source, frozenset[str], Use]] = []
        self._modules: set[int] = set()
        self._queue: collections.deque[tuple[Source, Use]] = collections.deque()
        self._loose: dict[str, dict[int, Use]] = {}
        self._offered: dict[str, list[Any]] = collections.defaultdict(list)
        """For each attribute of the objects that have escaped, the functions that follow it."""
        for index, (name, root) in enumerate(zip(names, roots)):
            self._follow(self._add(None, sources.ROOT, index, name, root), _WHOLE)
        for name, value in fixed:
            self._within_nnx(value, name) if nnx.is_object(value) else self._static(value, name)
        while self._queue and len(self.sources) < MAX_SOURCES:
            source, use = self._queue.popleft()
            try:
                self._visit(source, use)
            except Exception:  # a proxy that refuses to be looked at, say
                source.hazard = Hazard.UNREADABLE
            if len(self._libraries) > known:
                return False
        if self._queue:
            if large := [name for name, _ in self._functions.most_common() if _may_be_a_library(name)]:
                self._libraries.add(large[0])
                return False
            self.sources[0].hazard = Hazard.UNREADABLE
        for source, ways, use in self._waiting:
            if not ways.isdisjoint(use.attributes.keys() | self._loose.keys()):
                source.hazard = Hazard.WAITS
        self._offered.clear()
        return True

    @property
    def roots(self) -> list[Any]:
        """The NNX objects."""
        return [self.values[source.index] for source in self.sources if source.is_nnx]

    def _add(self, parent: Source | None, access: Access | None, key: Any, name: str, value: Any) -> Source:
        source = Source(len(self.sources), parent, access, key, name)
        self.sources.append(source)
        self.values.append(value)
        # An array in a tuple is replaced by way of the tuple's holder, so each way to a tuple counts.
        if not is_value(value) and not is_array(value) and not isinstance(value, (tuple, types.MethodType)):
            source.first = self._first.setdefault(id(value), source)
        return source

    def _follow(self, source: Source, use: Use) -> None:
        source.loads |= use.loads
        source.stores |= use.stores
        source.inherits |= not (use.loads or use.stores)
        source.is_read |= use.reads or not use.adds
        if type(self.values[source.index]) not in SCALARS and (use.reads or use.adds):
            self._queue.append((source, use))

    def _child(self, parent: Source, access: Access, key: Any, name: str, use: Use = _WHOLE) -> Source:
        if (source := parent.children.get((access, key))) is None:
            value = access.get(self.values[parent.index], key)
            source = parent.children[access, key] = self._add(parent, access, key, name, value)
        self._follow(source, use)
        return source

    def _fixed(self, value: Any, name: str, use: Use | None = _WHOLE) -> Source:
        source = self._first.get(id(value))
        if source is None or source.access is not None:
            source = self._add(None, None, id(value), name, value)
        if use is not None:
            self._follow(source, use)
        return source.first

    def _namespace(self, names: dict[str, Any]) -> Source:
        source = self._fixed(names, "", None)
        source.is_namespace = True
        return source

    def _provenance(self, thing: Any) -> Provenance:
        if self._libraries and package_of(thing) in self._libraries:
            return "traceable"
        origin = provenance(thing, self._package)
        if self._package is None and provenance(thing, package_of(thing)) == "user":
            self._package = package_of(thing)
            return "user"
        return origin

    def _visit(self, source: Source, use: Use) -> None:
        value, first = self.values[source.index], source.first
        cls = type(value)
        if nnx.is_object(value) and not (self._narrow and _takes_only_attributes(value, use)):
            source.is_nnx = source.is_read = True
            self._loosen(use)
            self._within_nnx(value, source.name)
            return
        if (first.index, id(use)) in self._seen:
            return
        self._seen.add((first.index, id(use)))
        if ways := ways_to_wait(value):
            self._waiting.append((first, ways, use))
        if isinstance(value, BUFFERS):
            source.is_read = True
            source.is_whole |= bool(
                use.escapes or use.adds or use.items or not _METADATA.issuperset(use.attributes)
            )
            source.hazard = Hazard.UNREADABLE if getattr(value, "dtype", None) == np.dtype(object) else None
        elif is_array(value) or isinstance(value, np.generic):
            return
        elif isinstance(value, types.ModuleType):
            self._module(first, value, use)
        elif isinstance(value, type):
            self._class_itself(first, value, use)
        elif cls is types.FunctionType:
            self._function(first, value, use)
        elif fields := next((fields for base, fields in _FIELDS.items() if isinstance(value, base)), None):
            first.is_transparent = True
            self._loosen(use)
            for field in fields:
                self._child(
                    first, sources.FIELD, field, first.name + f".{field}" * (field in ("args", "keywords"))
                )
        elif isinstance(value, (types.BuiltinFunctionType, types.MethodWrapperType)):
            self._builtin(first, value)
        elif isinstance(value, CONTAINERS):
            self._container(first, value, use)
        else:
            source.is_read = True
            self._object(first, value, use)

    def _function(self, source: Source, fn: types.FunctionType, use: Use) -> None:
        source.is_transparent = True
        self._attributes(source, fn, use)
        if not use.escapes or (source.index, 0) in self._seen:
            return
        self._seen.add((source.index, 0))
        is_users = self._provenance(fn) == "user"
        uses = uses_in(fn.__code__) if is_users else None
        for index, name in enumerate(fn.__code__.co_freevars):
            if inner := uses.cells.get(name) if uses else _WHOLE:
                self._child(source, sources.CELL, index, name, inner)
        for field in ("__defaults__", "__kwdefaults__"):
            if getattr(fn, field) and (is_users or source.access is sources.ROOT):
                self._child(source, sources.SLOT, field, f"{source.name}.defaults")
        if uses is None:
            if source.key != "__func__":  # what a method does is judged by its object
                self._called(source, fn)
            return
        source.is_whole = True
        self.uses.append(uses)
        self._functions[package := package_of(fn)] += 1
        most = _MAX_INSTALLED_FUNCTIONS if "-packages" in fn.__code__.co_filename else MAX_FUNCTIONS
        if self._functions[package] == most and _may_be_a_library(package):
            self._libraries.add(package)
        self._open(source, fn)
        namespace = self._namespace(fn.__globals__)
        for name, inner in uses.globals.items():
            named = self._child(namespace, sources.ENTRY, name, name, inner)
            if self.values[named.index] is MISSING and name in fn.__builtins__:  # type: ignore[attr-defined]
                named.hazard = hazard_of_calling(fn.__builtins__[name])  # type: ignore[attr-defined]
        for name, level in uses.imports:
            full = importlib.util.resolve_name("." * level + name, fn.__globals__.get("__package__") or "_")
            for each in {full, full.partition(".")[0]}:
                self._child(self._namespace(sys.modules), sources.ENTRY, each, each)
        for name, inner in uses.loose.items():
            self._ask_for(name, inner)

    def _called(self, source: Source, fn: Any) -> None:
        source.hazard = hazard_of_calling(fn)
        if fn is os.getenv:
            self._fixed(os.environ, "os.environ")

    def _builtin(self, source: Source, fn: Any) -> None:
        owner = fn.__self__
        if owner is None or isinstance(owner, (types.ModuleType, type)):
            self._called(source, owner if isinstance(owner, type) else fn)
        else:
            source.is_transparent = True
            self._child(
                source, sources.FIELD, "__self__", source.name, _ADDS if fn.__name__ == "append" else _WHOLE
            )

    def _module(self, source: Source, module: types.ModuleType, use: Use) -> None:
        origin = self._provenance(module)
        namespace = self._namespace(vars(module)) if origin == "user" else source

        def follow(name: str, inner: Use) -> None:
            label = f"{source.name}.{name}"
            if origin == "user":
                self._child(namespace, sources.ENTRY, name, label, inner)
                return
            value = vars(module).get(name, sys.modules.get(f"{module.__name__}.{name}", MISSING))
            if (
                origin == "traceable"
                and isinstance(value, types.FunctionType)
                and not hazard_of_calling(value)
            ):
                return
            if (sources.COMPUTED, name) not in source.children:
                child = self._add(source, sources.COMPUTED, name, label, value)
                child.is_fixed = callable(value) or type(value) is types.ModuleType or value is MISSING
                child.hazard = Hazard.ACTS if value is MISSING and origin == "foreign" else None
                source.children[sources.COMPUTED, name] = child
            self._follow(source.children[sources.COMPUTED, name], inner)

        for name, inner in use.attributes.items():
            follow(name, inner)
        if use.escapes and (origin != "traceable" or module in (np, np.random)):
            names = [name for name in vars(module) if not name.startswith("__")]
            is_imported = source.parent is not None and self.values[source.parent.index] is sys.modules
            self._offer(source, names, follow, reflects=origin == "user" and not is_imported)

    def _container(self, source: Source, value: Any, use: Use) -> None:
        source.is_transparent = True
        is_plain = holders.is_library_class(type(value))
        if not is_plain:
            self._object(source, value, use.whole)
        is_dict = isinstance(value, dict)
        keyed = is_dict or (not isinstance(value, (set, frozenset)) and not use.lookups)
        if is_plain and keyed and not use.escapes and not use.attributes and _shows_additions(value, use):
            for key, inner in (*use.items.items(), *use.lookups.items()):
                if is_dict or type(key) is int:
                    self._child(
                        source,
                        sources.ENTRY if is_dict else sources.ITEM,
                        key,
                        f"{source.name}[{key!r}]",
                        inner,
                    )
            return
        self._loosen(use)
        if source.is_whole:
            return
        source.is_whole = source.is_read = True
        if not isinstance(value, (list, tuple, collections.deque)):
            for key in holders.members(value):
                if type(key) not in SCALARS:
                    self._fixed(key, f"a key of {source.name}")
        if isinstance(value, (set, frozenset)) or is_bulk(value):
            return
        access = sources.ENTRY if is_dict else sources.ITEM
        for key in holders.members(value) if is_dict else range(len(holders.members(value))):
            self._child(source, access, key, f"{source.name}[{key!r:.40}]")

    def _object(self, source: Source, obj: Any, use: Use) -> None:
        cls = type(obj)
        origin = self._provenance(cls)
        if origin == "user" or isinstance(obj, _NAMESPACES) or nnx.is_object(obj):
            bases = [base for base in cls.__mro__ if self._provenance(base) != "user"]
            if bases[0] is not object and not isinstance(obj, (*_NAMESPACES, *CONTAINERS, enum.Enum)):
                source.hazard = hazard_of_using(obj, "traceable")
            source.is_transparent = holders.is_plain_class(cls) or isinstance(
                obj, (*_NAMESPACES, *CONTAINERS)
            )
            is_managed = not nnx.is_object(obj) and (_is_managed(bases, obj) or use.is_shown)
            if not is_managed and not (use.escapes or use.items or use.lookups or use.adds):
                self._attributes(source, obj, use)
                return
            self._loosen(use)
            source.is_others = is_managed and _calls_by_name(bases)
            self._class(cls, everything=source.is_others)
            self._all_attributes(source, obj) if is_managed else self._open(source, obj)
        elif (origin == "foreign" or obj is jax.config) and _takes_only_data(obj, use):
            for name, inner in use.attributes.items():
                self._child(source, sources.COMPUTED, name, f"{source.name}.{name}", inner)
        else:
            self._loosen(use)
            self._others_object(source, obj, origin, use)

    def _others_object(self, source: Source, obj: Any, origin: Provenance, use: Use) -> None:
        cls = type(obj)
        if cls is types.MappingProxyType:
            self._child(source, sources.APPLIED, _proxied, source.name)
        elif cls in (operator.attrgetter, operator.methodcaller):
            self._ask_for(ANY_NAME, use.whole)
        elif cls is weakref.ref:
            self._child(source, sources.APPLIED, weakref.ref.__call__, f"{source.name}()")
        elif callable(obj) and "__wrapped__" in getattr(obj, "__dict__", ()) and not isinstance(obj, RULED):
            self._child(source, sources.ATTRIBUTE, "__wrapped__", source.name)
        elif obj is os.environ:
            self._child(source, sources.ATTRIBUTE, "_data", source.name)
        elif isinstance(obj, _WRAPPING):
            self._all_attributes(source, obj)
        elif nnx.is_graph_definition(obj) or cls is jax.tree_util.PyTreeDef:
            self._static(obj, source.name)
        else:
            source.hazard = hazard_of_using(obj, origin)
            if origin == "python":
                methods = (getattr(cls, name, None) for name in use.attributes)
                calls = (hazard_of_calling(each) for each in methods if isinstance(each, types.FunctionType))
                source.hazard = source.hazard or next(filter(None, calls), None)
            elif package_of(cls) in ("jax", "jaxlib", "tracedispatch", "numpy", "scipy"):
                for name, value in holders.attributes(obj).items():
                    if isinstance(value, (types.FunctionType, types.MethodType, functools.partial)):
                        self._child(
                            source, sources.attribute_access(obj, name), name, f"{source.name}.{name}"
                        )
            elif source.hazard is None:
                source.is_transparent, source.is_others = holders.is_plain_class(cls), True
                self._all_attributes(source, obj)

    def _all_attributes(self, source: Source, obj: Any) -> None:
        source.is_open = True
        for name in holders.attributes(obj):
            self._child(source, sources.attribute_access(obj, name), name, f"{source.name}.{name}")

    def _attributes(self, source: Source, obj: Any, use: Use) -> None:
        """Follows the attributes that `use` names. If code works one out, the object escapes to that code."""
        cls = type(obj)
        for name, inner in use.attributes.items():
            self._child(source, sources.attribute_access(obj, name), name, f"{source.name}.{name}", inner)
            found = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
            is_worked_out = hasattr(type(found), "__get__") and name not in holders.slots(cls)
            if is_worked_out or hasattr(cls, "__getattr__") or "__getattribute__" in vars(cls):
                self._queue.append((source, use.whole))
                self._loosen(use)
            else:
                self._class_attribute(cls, name, inner)

    def _open(self, source: Source, obj: Any) -> None:
        source.is_open = True

        def follow(name: str, use: Use) -> None:
            self._child(source, sources.attribute_access(obj, name), name, f"{source.name}.{name}", use)

        self._offer(source, holders.attributes(obj), follow)

    def _class_itself(self, source: Source, cls: type, use: Use) -> None:
        self._loosen(use)
        if self._provenance(cls) != "user":
            self._called(source, cls)
            return
        self._class(cls, everything=_calls_by_name(cls.__mro__[1:]))
        for name, inner in (
            *use.attributes.items(),
            *((name, _WHOLE) for name in _CONSTRUCTING if use.escapes),
        ):
            self._class_attribute(cls, name, inner)

    def _class_attribute(self, cls: type, name: str, use: Use) -> None:
        for base in cls.__mro__:
            if self._provenance(base) == "user":
                label = f"{base.__name__}.{name}"
                self._child(self._fixed(base, base.__name__, None), sources.CLASS_ATTRIBUTE, name, label, use)

    def _class(self, cls: type, *, everything: bool = False) -> None:
        """Follows what an instance that has escaped may use of its class."""
        for base in cls.__mro__:
            if self._provenance(base) != "user":
                continue
            source = self._fixed(base, base.__name__, None)
            if (source.index, everything) in self._seen:
                continue
            self._seen.add((source.index, everything))
            source.is_open = True

            def follow(name: str, use: Use, source: Source = source, base: type = base) -> None:
                self._child(source, sources.CLASS_ATTRIBUTE, name, f"{base.__name__}.{name}", use)

            members = dict(vars(base))
            for member, value in members.items():
                is_code = isinstance(value, (types.FunctionType, *_FIELDS))
                if is_code and (everything or (member.startswith("__") and member not in _CONSTRUCTING)):
                    follow(member, _WHOLE)
            self._offer(
                source, [each for each in members if not each.startswith("__") or each == "__init__"], follow
            )

    def _static(self, root: Any, name: str) -> None:
        """Follows a static value or a pytree's structure, with no source for the parts that cannot change."""
        pending, classes = [root], set()
        for value in pending:
            if (cls := type(value)) in SCALARS:
                continue
            if cls is tuple:
                pending += value
            elif cls is jax.tree_util.PyTreeDef:
                if node := value.node_data():
                    classes.add(node[0])
                    pending += [*value.children(), *[node[1]] * (node[0] is not dict)]
            elif nnx.is_graph_definition(value):
                parts = nnx.parts_of_definition(value)
                classes.update(part for part in parts if isinstance(part, type))
                pending += [part for part in parts if not isinstance(part, type)]
            elif (
                cls.__name__.startswith("_")
                and cls.__hash__ is not None
                and self._provenance(cls) == "traceable"
            ):
                pending += holders.attributes(value).values()  # a library's own record of a node's fields
            else:
                self._fixed(value, name)
        for cls in sorted(classes, key=id):
            self._class(cls, everything=_calls_by_name(cls.__mro__[1:]))

    def _within_nnx(self, root: Any, name: str) -> None:
        """Follows the classes and static values in an NNX object. A snapshot watches its own containers."""
        pending = [(root, name)]
        for value, path in pending:
            cls = type(value)
            if cls in SCALARS or id(value) in self._modules:
                continue
            kind = holders.kind(cls)
            if kind is None:
                if jax.tree_util.is_tree_node(cls):
                    is_holder = lambda x: holders.kind(type(x)) is not None
                    leaves, tree = jax.tree_util.tree_flatten(value, is_holder)
                    pending += [(leaf, path) for leaf in leaves if not is_array(leaf)]
                    self._static(tree, path)
                elif isinstance(value, np.ndarray) or not is_array(value):
                    self._fixed(value, path)
                continue
            self._modules.add(id(value))
            if (id(cls), -1) not in self._seen:
                self._seen.add((id(cls), -1))
                self._class(cls)
            items = holders.contents(value).items()
            is_traced = kind != "object" or jax.tree_util.is_tree_node(cls)
            for key, item in items:
                if type(item) in SCALARS or nnx.is_bookkeeping(key) or (is_traced and is_array(item)):
                    continue
                pending.append((item, path + holders.step(cls, key)))

    def _offer(self, source: Source, names: Iterable[str], follow: Any, *, reflects: bool = True) -> None:
        """Have `follow(name, use)` called for each use that any code has for one of these attributes."""
        if (source.index, -2) in self._seen:
            return
        self._seen.add((source.index, -2))
        for name in list(names):
            for asked in (name, ANY_NAME)[: 1 + reflects]:
                self._offered[asked].append(take := functools.partial(follow, name))
                for use in list(self._loose.get(asked, {}).values()):
                    take(use)

    def _ask_for(self, name: str, use: Use) -> None:
        if id(use) not in self._loose.setdefault(name, {}):
            self._loose[name][id(use)] = use
            for take in list(self._offered.get(name, ())):
                take(use)

    def _loosen(self, use: Use) -> None:
        """The parts that `use` names cannot be followed from here, so they may be any object's."""
        for name, inner in use.all_attributes():
            self._ask_for(name, inner.whole)


def is_value(value: Any) -> bool:
    """Whether an equal value would do as well."""
    return type(value) in SCALARS or isinstance(value, np.generic)


def is_bulk(container: Any) -> bool:
    items = holders.held(container)
    return len(items) > _MANY and SCALARS.issuperset(map(type, items))


def _shows_additions(container: Any, use: Use) -> bool:
    """Whether adding to it always shows in the container itself. A full deque may look as it did."""
    if use.adds and getattr(container, "maxlen", None) is not None:
        return False
    return not use.tallies or all(is_value(item) or is_jax_array(item) for item in holders.held(container))


def _may_be_a_library(package: str) -> bool:
    return hasattr(sys.modules.get(package), "__path__") and imports_jax(package)


def _proxied(proxy: Any) -> Any:
    return gc.get_referents(proxy)[0]


def _is_managed(bases: Sequence[type], obj: Any) -> bool:
    """Whether other people's code may read any attribute of a user's object."""
    if jax.tree_util.is_tree_node(type(obj)):
        return True
    is_bare = lambda base: (
        base in _NAMESPACES or package_of(base) in ("builtins", "typing", "abc", "collections")
    )
    return not all(map(is_bare, bases)) or isinstance(obj, _WRAPPING)


def _calls_by_name(bases: Sequence[type]) -> bool:
    """Whether a framework, such as Linen, may call any method of a class with these bases."""
    others = [base for base in bases if provenance(base, None) in ("traceable", "foreign")]
    return any(package_of(base) != "equinox" for base in others) and not any(map(nnx.kind, others))


def _takes_only_attributes(obj: Any, use: Use) -> bool:
    if nnx.is_variable(obj) or use.escapes or use.items or use.lookups or use.adds:
        return False
    is_read = lambda name: name in vars(obj) and not nnx.is_variable(vars(obj)[name])
    return all(is_read(name) and not inner.stores for name, inner in use.attributes.items())


def _takes_only_data(obj: Any, use: Use) -> bool:
    if use.escapes or use.items or use.lookups or use.adds:
        return False
    return not any(
        callable(getattr(type(obj), name, None)) or inner.stores for name, inner in use.attributes.items()
    )
