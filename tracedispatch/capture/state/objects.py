"""Following a path through each kind of value. What is of no kind that is known here is a hazard."""

from __future__ import annotations

import abc
import collections
import enum
import functools
import gc
import operator
import os
import sys
import types
import weakref
from typing import Any

import jax
import numpy as np

from tracedispatch._jax import core, nnx
from tracedispatch.capture.state import caches, holders, sources, trust
from tracedispatch.capture.state.coverage import EVERYTHING, Own
from tracedispatch.capture.state.expressions import class_member
from tracedispatch.capture.state.opaque import Opaque
from tracedispatch.capture.state.reach import Task, is_proxy
from tracedispatch.capture.state.sources import Source
from tracedispatch.capture.state.trust import CONTAINERS, NAMESPACES, Hazard
from tracedispatch.capture.state.values import BUFFERS, MISSING, SCALARS, is_array, is_jax_array, is_value

RULED = (jax.custom_jvp, jax.custom_vjp)
_MANY = 32
"""A container with more scalars than this, and nothing else, is compared as one."""
_METADATA = frozenset({"shape", "dtype", "ndim", "size"})
_DUCK_TYPING = (*_METADATA, "weak_type", "sharding", "aval", "__name__", "__match_args__")
"""What trusted code reads of objects that it knows nothing about."""
_FIELDS: dict[type, tuple[str, ...]] = {
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    functools.singledispatchmethod: ("dispatcher",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    slice: ("start", "stop", "step"),
}
_CONSTRUCTING = ("__init__", "__new__", "__post_init__")
_METHODS = (types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType)
_CACHE = type(functools.cache(len))


class Objects(Opaque):
    def __init__(self, *, narrow: bool) -> None:
        """With `narrow`, an NNX module of which only some attributes are read counts as a plain object."""
        super().__init__()
        self.objects: list[Source] = []
        """The sources that hold NNX objects."""
        self.caches: list[Source] = []
        self.has_rules = False
        """Whether it has derivative rules that are read here. JAX may run those after the recording."""
        self._narrow = narrow

    def _function(self, source: Source, fn: types.FunctionType, task: Task) -> None:
        raise NotImplementedError

    def _when_entered(self, code: types.CodeType, follow: Any) -> None:
        raise NotImplementedError

    def _visit(self, source: Source, task: Task) -> None:
        value, first = self.values[source.index], source.first
        cls = type(value)
        if not task.path and task.action == "test":
            is_plain = holders.kind(cls) == "object" and not trust.is_opaque(cls)
            first.is_transparent |= is_plain or cls in CONTAINERS
            if issubclass(cls, abc.ABCMeta) and self._is_read(value):
                self._child(first, sources.APPLIED, _registered, source.name, task)
            return
        if task.action == "append" and len(task.path) == 1:
            if isinstance(value, CONTAINERS) and _shows_additions(value, "add"):
                return self._may_change(first)
            task = task._replace(action="escape")
        if not task.path and task.action != "escape":
            if _shows_additions(value, task.action):
                self._may_change(first)
                return
            task = task.whole
        source.is_read = first.is_read = True
        if not task.path and not self._once("escaped", first.index, task.ahead):
            return
        if is_proxy(value):
            self._child(first, sources.APPLIED, _referent, source.name, task)
        elif nnx.is_object(value) and not (self._narrow and _takes_an_attribute(value, task)):
            self.objects += [first] * (not first.is_nnx)
            first.is_nnx = True
            self._loosen(task)
            self._within_nnx(value, source.name, task.whole)
        elif isinstance(value, BUFFERS):
            self._buffer(first, value, task)
        elif cls is np.void:  # a view of a row of a structured array
            self._meet(Hazard.READS, source, task)
        elif is_array(value) or trust.is_constant(cls):
            self._loosen(task)
        elif isinstance(value, types.ModuleType):
            self._module(first, value, task)
        elif isinstance(value, type):
            self._class_itself(first, value, task)
        elif cls is types.FunctionType:
            self._function(first, value, task)
        elif isinstance(value, CONTAINERS):
            self._container(first, value, task)
        elif not self._wrapper(first, value, task):
            self._object(first, value, task)

    def _may_change(self, source: Source) -> None:
        if self._once("changeable", source.index):
            self.changeable.append(source)

    def _buffer(self, source: Source, value: Any, task: Task) -> None:
        self._loosen(task)
        if task.path and task.path[0][1] in _METADATA and task.action != "store":
            return
        source.is_whole = True
        self._may_change(source)
        if isinstance(value, np.ndarray) and value.dtype.hasobject:
            self._meet(Hazard.READS, source, task)
        if type(value) not in BUFFERS and self._once("subclass", source.index):  # such as a masked array
            self._class(type(value), task.whole)
            for name in holders.attributes(value):
                self._child(source, sources.attribute_access(value, name), name, source.name, task.whole)

    def _wrapper(self, source: Source, value: Any, task: Task) -> bool:
        """Follows a value that only leads to others, as a bound method does. False if it is none."""
        cls, whole = type(value), task.whole
        apply = lambda fn, task: self._child(source, sources.APPLIED, fn, source.name, task)
        if fields := next((fields for base, fields in _FIELDS.items() if isinstance(value, base)), None):
            source.is_transparent = True
            for field in fields:
                name = source.name + f".{field}" * (field in ("args", "keywords"))
                self._child(source, sources.FIELD, field, name, whole)
            if cls not in _FIELDS or getattr(value, "__dict__", None):
                self._class(cls, whole)
                self._open(source, value)
        elif cls in _METHODS and not isinstance(value.__self__, (types.ModuleType, type(None))):
            source.is_transparent = True
            fn = getattr(value, "__func__", None)
            is_known = fn is not None and (type(fn) is not types.FunctionType or trust.trust(fn) != "opaque")
            if is_known and not isinstance(value.__self__, np.random.RandomState):
                self._child(source, sources.FIELD, "__func__", source.name, whole)
            else:
                name = value.__name__
                whole = Task(
                    ((".", name),), "append" if name == "append" else "escape", task.site, task.ahead
                )
                self._loosen(task.whole.named(name))
                self._ask(name, None)
            self._child(source, sources.FIELD, "__self__", source.name, whole)
        elif cls is _CACHE:
            self._cache(source, value, task)
        elif cls is types.MappingProxyType:
            apply(_proxied, task)
        elif isinstance(value, weakref.ref):
            apply(weakref.ref.__call__, whole)
        elif cls is types.CellType:
            apply(sources.cell_value, whole)
        elif cls is operator.attrgetter:
            for name in ".".join(value.__reduce__()[1]).split("."):
                self._reflect(name, task.ahead)
        elif cls is operator.methodcaller:
            self._reflect(EVERYTHING, task.ahead)
        elif value is os.environ:
            self._child(source, sources.ATTRIBUTE, "_data", source.name, _as_bytes(task))
        elif value is jax.config and task.path and not callable(getattr(cls, task.path[0][1], None)):
            self._step(source, sources.COMPUTED, task.path[0][1], f"{source.name}.{task.path[0][1]}", task)
        elif nnx.is_graph_definition(value) or cls is jax.tree_util.PyTreeDef:
            self._static(value, source.name, whole)
        else:
            return False
        self._loosen(task)
        return True

    def _cache(self, source: Source, cache: Any, task: Task) -> None:
        """A result of `functools.lru_cache` is an old object, and serves for as long as its entry stays."""
        wrapped, whole = cache.__wrapped__, task.whole
        self._child(source, sources.ATTRIBUTE, "__wrapped__", source.name, whole)
        if task.path:
            self._meet(Hazard.READS, source, task)  # as by `cache_info`
        if type(wrapped) is types.FunctionType and trust.trust(wrapped) == "trusted":
            return
        self.caches += [source] * self._once("cache", source.index)
        table, beside = caches.insides(cache)
        entries = self._fixed(table, source.name, None)
        is_bounded = cache.cache_parameters()["maxsize"] is not None
        for key in list(table):
            self._child(
                entries, sources.CACHED, key, f"{source.name}()", Task(action="test") if is_bounded else whole
            )
        if is_bounded:  # an entry is used again for another result once it has been evicted
            self._child(source, sources.APPLIED, caches.evictions, f"the cache of {source.name}", whole)
        for part in beside:
            self._fixed(part, f"{source.name}()", whole)

    def _module(self, source: Source, module: types.ModuleType, task: Task) -> None:
        names = vars(module)
        namespace = self._namespace(names)

        def follow(task: Task) -> None:
            name = task.path[0][1]
            if name not in names and "__getattr__" in names:
                if trust.trust_in_module(module) == "trusted":
                    return self._step(source, sources.COMPUTED, name, f"{source.name}.{name}", task)
                self._child(namespace, sources.ENTRY, "__getattr__", source.name, task.whole)
                self._loosen(task.rest)
            if name not in names and type(module) is not types.ModuleType:
                self._follow(source, task.whole)
                self._loosen(task)
            return self._step(namespace, sources.ENTRY, name, f"{source.name}.{name}", task)

        if task.path and task.path[0][0] == ".":
            follow(task)
        elif self._once("open", source.index):
            self._loosen(task)
            if type(module) is not types.ModuleType:
                self._class(type(module), task.whole)
            self._offer(loose := [name for name in names if not name.startswith("__")], follow)
            if trust.trust_in_module(module) == "read":
                source.is_open = True
                self._may_change(source)
            self._offer_to_reflection(module, loose, follow)

    def _container(self, source: Source, value: Any, task: Task) -> None:
        source.is_transparent = True
        cls, (kind, key) = type(value), task.path[0] if task.path else (".", None)
        if (cls is dict and kind != ".") or (cls in (list, tuple) and kind == "[]" and type(key) is int):
            access = sources.ENTRY if cls is dict else sources.ITEM
            return self._step(source, access, key, f"{source.name}[{key!r}]", task)
        self._loosen(task)
        whole = task.whole
        if not self._once("whole", source.index, task.ahead):
            return None
        source.is_whole = True
        self._may_change(source)
        if cls not in CONTAINERS:
            self._object(source, value, whole)
        if isinstance(value, collections.defaultdict):
            self._child(source, sources.SLOT, "default_factory", source.name, whole)
        is_dict, members = isinstance(value, dict), holders.members(value)
        if is_dict or isinstance(value, (set, frozenset)):
            for member in members:
                if type(member) not in SCALARS:
                    self._fixed(member, f"a key of {source.name}", whole)
        if not isinstance(value, (set, frozenset)) and not is_bulk(value):
            for key in members if is_dict else range(len(members)):
                name = f"{source.name}[{key!r:.40}]" if type(key) in SCALARS else f"an item of {source.name}"
                self._child(source, sources.ENTRY if is_dict else sources.ITEM, key, name, whole)
        return None

    def _object(self, source: Source, obj: Any, task: Task) -> None:
        cls = type(obj)
        is_foundations = trust.package_of(cls) in trust.FOUNDATION and trust.trust(cls) == "trusted"
        if is_foundations and not jax.tree_util.is_tree_node(cls):
            return self._foundations_object(source, obj, task)
        is_opaque = trust.is_opaque(cls) and not is_foundations
        if is_opaque and callable(obj) and trust.is_written_in_c(cls) and not trust.has_listed_methods(cls):
            self._loosen(task)
            return self._called(source, obj, task)
        source.is_transparent |= not is_opaque and not isinstance(obj, enum.Enum)
        if task.path and task.path[0][0] == ".":
            return self._attribute(source, obj, task)
        if task.path:
            self._loosen(task)
            return self._follow(source, task.whole)
        self._class(cls, task)
        if is_opaque:
            self._meet(trust.hazard_of_handing_on(obj), source, task)
            self._offer_methods(source, cls)
        bases = [base for base in cls.__mro__ if not self._is_read(base)]
        source.is_others = any(trust.package_of(base) not in sys.stdlib_module_names for base in bases)
        is_bare = lambda base: (
            trust.package_of(base) in ("builtins", "typing", "abc") or base.__module__.endswith(".abc")
        )
        is_managed = jax.tree_util.is_tree_node(cls) or not all(map(is_bare, bases))
        self._open(source, obj)
        if is_managed and not is_opaque:  # code that is not read may use any attribute
            for name, value in holders.attributes(obj).items():
                is_due = not _is_opaque_data(value) or (not self._is_read(cls) and cls not in NAMESPACES)
                if name == "_random_state" and hasattr(cls, "rvs"):  # of SciPy's methods, only that one draws
                    self._offer(["rvs"], lambda _: self._fixed(obj._random_state, source.name, task))
                else:
                    inner = task if is_due else Task(action="test")
                    self._child(
                        source, sources.attribute_access(obj, name), name, f"{source.name}.{name}", inner
                    )
        return None

    def _foundations_object(self, source: Source, obj: Any, task: Task) -> None:
        """JAX's objects and ours do not change, but they may wrap functions."""
        self._loosen(task)
        held = holders.attributes(obj)
        is_ruled = isinstance(obj, RULED)
        # The recording sees a wrapped function run. It does not see a rule or a kernel, which may run later.
        is_operator = trust.package_of(type(obj)) == "tracedispatch" and not hasattr(obj, "plan_for")
        inner = Task(ahead=task.ahead or is_ruled or is_operator)
        for name, value in held.items():
            if name == "__wrapped__" or isinstance(
                value, (types.FunctionType, types.MethodType, functools.partial)
            ):
                self._child(source, sources.attribute_access(obj, name), name, source.name, inner)
                self.has_rules |= (
                    is_ruled and type(value) is types.FunctionType and trust.trust(value) == "read"
                )

    def _attribute(self, source: Source, obj: Any, task: Task) -> None:
        """Takes one step. If code works the attribute out, the object escapes to that code."""
        cls, name = type(obj), task.path[0][1]
        owner = next((base for base in cls.__mro__ if name in vars(base)), None)
        member = vars(owner)[name] if owner else None
        if owner and trust.is_opaque(cls) and not self._is_read(owner) and owner is not object:
            return self._method(source, cls, task)
        is_slot = name in holders.slots(cls)
        if is_slot or hasattr(obj, "__dict__"):
            self._step(source, sources.attribute_access(obj, name), name, f"{source.name}.{name}", task)
        is_own = is_slot or name in getattr(obj, "__dict__", ())
        hooks: tuple[str, ...] = (
            ("__setattr__", "__delattr__") if task.action == "store" and len(task.path) == 1 else ()
        )
        hooks += ("__getattribute__", *["__getattr__"] * (not is_own))
        is_hooked = any(
            type(class_member(cls, hook, object.__init__)) is not types.WrapperDescriptorType
            for hook in hooks
        )
        is_worked_out = hasattr(type(member), "__get__") and not is_slot
        if is_hooked or is_worked_out or (not is_own and trust.is_opaque(cls)):
            self._follow(source, task.whole)
            self._loosen(task)
        self._class_attribute(
            cls, task._replace(path=task.path[:1], action="test", site=None) if is_own else task
        )
        return None

    def _open(self, source: Source, obj: Any) -> None:
        if not self._once("open", source.index):
            return
        source.is_open = True
        self._may_change(source)
        names = [name for name in holders.attributes(obj) if type(name) is str]

        def follow(task: Task) -> None:
            name = task.path[0][1]
            self._step(source, sources.attribute_access(obj, name), name, f"{source.name}.{name}", task)

        self._offer(names, follow)
        self._offer_to_reflection(Own(type(obj)), names, follow)
        for name in set(_DUCK_TYPING).intersection(names):
            follow(Task().named(name))

    def _class_itself(self, source: Source, cls: type, task: Task) -> None:
        self._loosen(task.rest)
        name = task.path[0][1] if task.path and task.path[0][0] == "." else None
        if name is not None and self._is_read(cls):
            self._class_attribute(cls, task)
            member = class_member(cls, name, MISSING)
            if member is not MISSING and not hasattr(type(member), "__get__"):
                return
        self._class(cls, task.whole)
        self._class(type(cls), task.whole)
        self._loosen(task)  # it may be its metaclass's attribute
        for method in _CONSTRUCTING if task.ahead else ():
            self._class_attribute(cls, task.whole.named(method))
        for base in cls.__mro__[:-1]:
            if not self._is_read(base) and not issubclass(base, enum.Enum):
                if name is not None and trust.has_listed_methods(base):
                    self._method(source, cls, task)
                self._called(source, base, task)
                if trust.trust(base) == "opaque" and trust.has_listed_methods(base):
                    self._offer_methods(source, cls)
                if base is cls:
                    break

    def _class_attribute(self, cls: type, task: Task) -> None:
        name = task.path[0][1]
        for base in filter(self._is_read, cls.__mro__):
            source = self._fixed(base, base.__name__, None)
            self._step(source, sources.CLASS_ATTRIBUTE, name, f"{base.__name__}.{name}", task)
            if hasattr(type(vars(base).get(name)), "__get__") and (
                len(task.path) > 1 or task.action != "test"
            ):
                self._child(source, sources.CLASS_ATTRIBUTE, name, f"{base.__name__}.{name}", task.whole)
                self._loosen(task.rest)

    def _class(self, cls: type, task: Task) -> None:
        """Follows what an instance that has escaped may use of its class."""
        if not self._once("class", cls, task.ahead):
            return
        for fn in core.pytree_functions(cls) if self._is_read(cls) and not nnx.kind(cls) else ():
            self._fixed(fn, cls.__name__, task.whole)
        for base in filter(self._is_read, cls.__mro__):
            source = self._fixed(base, base.__name__, None)
            source.is_open = True
            self._may_change(source)
            follow = functools.partial(self._class_attribute, base)
            members = {name: member for name, member in vars(base).items() if type(name) is str}
            for name, member in members.items():
                take = functools.partial(follow, task.whole.named(name))
                codes = [fn.__code__ for fn in functions_within(member)]
                is_special = name.startswith("__") and name not in ("__dict__", "__weakref__", "__class__")
                may_be_called = name not in _CONSTRUCTING and (is_special or _calls_by_name(cls))
                if name in _DUCK_TYPING or (
                    may_be_called and task.ahead if codes else is_special and callable(member)
                ):
                    take()
                for code in codes:  # Python or a framework may call it, without any line naming it
                    self._when_entered(code, take)
            if self._once("members", base):
                self._offer(
                    [name for name in members if not name.startswith("__") or name == "__init__"], follow
                )
                self._offer_to_reflection(
                    base, [name for name in members if not name.startswith(("__", "_abc"))], follow
                )

    def _static(self, root: Any, name: str, task: Task) -> None:
        """Follows a static value or a pytree's structure, with no source for the parts that cannot change."""
        pending, classes = [root], dict[type, None]()
        for value in pending:
            if (cls := type(value)) in SCALARS:
                continue
            if cls is tuple:
                pending += value
            elif cls is jax.tree_util.PyTreeDef:
                if node := value.node_data():
                    classes[node[0]] = None
                    pending += [*value.children(), *[node[1]] * (node[0] is not dict)]
            elif nnx.is_graph_definition(value):
                parts = nnx.parts_of_definition(value)
                classes.update((part, None) for part in parts if isinstance(part, type))
                pending += [part for part in parts if not isinstance(part, type)]
            elif (
                cls.__name__.startswith("_")
                and cls.__hash__ is not None
                and trust.package_of(cls) in trust.TRUSTED_PACKAGES
            ):
                pending += holders.attributes(value).values()  # a library's own record of a node's fields
            else:
                self._fixed(value, name, task)
        for cls in sorted(classes, key=id):
            self._class(cls, task)

    def _within_nnx(self, root: Any, name: str, task: Task) -> None:
        """Follows the classes and static values in an NNX object. A snapshot watches its own containers."""
        pending: list[tuple[Any, str, Any]] = [(root, name, None)]
        for value, path, attribute in pending:
            cls = type(value)
            if cls in SCALARS or not self._once("within", id(value), task.ahead):
                continue
            if (kind := holders.kind(cls)) is not None:
                self._class(cls, task)
                if kind == "object" and trust.is_opaque(cls):
                    self._fixed(value, path, task)
                is_traced = kind != "object" or jax.tree_util.is_tree_node(cls)
                for key, item in holders.contents(value).items():
                    if not (
                        type(item) in SCALARS or nnx.is_bookkeeping(key) or (is_traced and is_array(item))
                    ):
                        pending.append(
                            (item, path + holders.step(cls, key), kind in ("node", "object") and (cls, key))
                        )
            elif jax.tree_util.is_tree_node(cls):
                leaves, tree = jax.tree_util.tree_flatten(value, lambda x: holders.kind(type(x)) is not None)
                pending += [(leaf, path, None) for leaf in leaves if not is_array(leaf)]
                self._static(tree, path, task)
            elif attribute and _is_opaque_data(value):
                follow = lambda task, value=value, path=path: self._fixed(value, path, task.rest)
                self._offer(attribute[1:], follow)
                self._offer_to_reflection(Own(attribute[0]), [attribute[1]], follow)
            elif isinstance(value, np.ndarray) or not is_array(value):
                self._fixed(value, path, task)


def is_bulk(container: Any) -> bool:
    items = holders.held(container)
    is_flat = lambda item: (
        type(item) in SCALARS or (type(item) is tuple and SCALARS.issuperset(map(type, item)))
    )
    return len(items) > _MANY and all(map(is_flat, items))


def functions_within(member: Any) -> list[types.FunctionType]:
    """The functions that a member of a class runs, as far as they are read."""
    pending, found = [member], []
    for each in pending:
        if type(each) is types.FunctionType and trust.trust(each) == "read":
            found.append(each)
        if isinstance(each, (property, staticmethod, classmethod, functools.cached_property)):
            pending += [getattr(each, name, None) for name in ("fget", "fset", "fdel", "__func__", "func")]
        elif callable(each) and len(pending) < _MANY and not isinstance(each, type):
            pending += [value for name, value in holders.attributes(each).items() if name == "__wrapped__"]
    return found


def _shows_additions(value: Any, action: str) -> bool:
    """Whether adding to it shows in the value itself, or changes nothing whatever the value is."""
    if action == "tally":
        is_plain = type(value) in (dict, list, collections.Counter) or (
            type(value) is collections.defaultdict and value.default_factory in (int, float)
        )
        return is_plain and all(is_value(item) or is_jax_array(item) for item in holders.held(value))
    is_growing = type(value) is list or (type(value) is collections.deque and value.maxlen is None)
    return is_growing or is_jax_array(value) or is_value(value)


def _is_opaque_data(value: Any) -> bool:
    """Such a value counts only once a line names the attribute that holds it."""
    return (
        type(value) not in SCALARS
        and not callable(value)
        and trust.is_opaque(type(value))
        and not (is_array(value) or isinstance(value, BUFFERS))
    )


def _as_bytes(task: Task) -> Task:
    """For `os.environ`, which keeps its names encoded."""
    if os.name == "posix" and task.path and task.path[0][0] != "." and type(key := task.path[0][1]) is str:
        return task._replace(path=(("[]", os.fsencode(key)), *task.path[1:]))
    return task.whole


def _registered(cls: type) -> int:
    """How many classes an abstract base class has been told to count as its subclasses."""
    return len(abc._get_dump(cls)[0])  # type: ignore[attr-defined]


def _proxied(proxy: Any) -> Any:
    return gc.get_referents(proxy)[0]


def _referent(proxy: Any) -> Any:
    try:
        return proxy.__dir__.__self__
    except ReferenceError:
        return MISSING


def _calls_by_name(cls: type) -> bool:
    """Whether a framework, such as Linen, may call any method of a class."""
    others = {trust.package_of(base) for base in cls.__mro__ if trust.trust(base) != "read"}
    return bool(others - {"equinox", *sys.stdlib_module_names}) and not nnx.kind(cls)


def _takes_an_attribute(obj: Any, task: Task) -> bool:
    if (
        nnx.is_variable(obj)
        or not task.path
        or (len(task.path) == 1 and task.action not in ("escape", "test"))
    ):
        return False
    kind, name = task.path[0]
    return kind == "." and name in vars(obj) and not nnx.is_variable(vars(obj)[name])
