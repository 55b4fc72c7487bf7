"""Naming NNX modules in JAX's name stack, without editing them or replacing any function.

While it is on, Python tells us of each function call. A module's method runs in a `jax.named_scope`, which
JAX then carries into compiled bodies and the backward pass. JAX may reuse a traced body for another module,
so a name says nothing that is true of one call alone:

    blocks/0      a path from the enclosing module
    $1/qkv        a path from the second module that was handed to the enclosing transformation
    @a|b          the names of the modules that are being handed to a transformation
    /head         a path from the root
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import CodeType, FrameType
from typing import Any

import jax

from tracedispatch._jax import core, nnx, source

Hook = Callable[[Any, str], AbstractContextManager[Any]]

_PREFIX = "nnx:"
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_transforms = [os.path.join("nnx", "transforms", ""), os.path.join("", "traceback_util")]
"""Parts of the names of the files whose functions hand their arguments on to a transformed function."""


def has_transforms(filename: str) -> None:
    """Each function in this file that takes `*args` is the entry of a transformation."""
    _transforms.append(filename)


_layers: set[CodeType] = set()


def has_layers(*methods: Any) -> None:
    """These methods of the package's own modules count as a user's do."""
    _layers.update(method.__code__ for method in methods)


def resolve(names: Sequence[str]) -> str:
    """The path that a stack of scope names spells. The user's own scopes are no part of a module's path."""
    module: list[str] = []
    scopes: list[str] = []
    handed: list[list[str]] = []

    def follow(name: str) -> list[str]:
        first, *rest = name.split("/")
        if first.startswith("$") and int(first[1:]) < len(handed):
            return handed[int(first[1:])] + rest
        outer = module if is_within else scopes
        return [part for part in (rest if name.startswith("/") else [*outer, first, *rest]) if part]

    is_within = False
    for name in names:
        if name.startswith(_PREFIX + "@"):
            handed = [follow(each) for each in name[len(_PREFIX) + 1 :].split("|")]
        elif name.startswith(_PREFIX):
            module, scopes, is_within = follow(name[len(_PREFIX) :]), [], True
        else:
            scopes.append(name)
    return "/".join(module + scopes)


class _Call:
    """A running function that has modules among its arguments."""

    def __init__(self, frame: FrameType | None, role: str, modules: list[Any], paths: list[str]) -> None:
        self.frame, self.role, self.modules, self.paths = frame, role, modules, paths
        self.scope = ExitStack()

    @functools.cached_property
    def _index(self) -> dict[int, tuple[int, str]]:
        found: dict[int, tuple[int, str]] = {}
        within = [
            (m, number, path) for number, top in enumerate(self.modules) for m, path in modules_in(top, "")
        ]
        for module, number, path in sorted(within, key=lambda each: each[2].count("/")):
            found.setdefault(id(module), (number, path))
            found.setdefault(nnx.lineage(module), (number, path))
        return found

    def find(self, module: Any) -> tuple[int, str] | None:
        """Which argument holds `module`, or the module that it is a copy of, and under what path."""
        return self._index.get(id(module)) or self._index.get(nnx.lineage(module))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.depth = 0
        self.calls: list[_Call] = []
        self.hooks: list[Hook] = []


_thread = _Thread()


def _locate(module: Any) -> tuple[str, str]:
    """A module's name in a scope, and its path from the root."""
    calls = _thread.calls[::-1]
    innermost = {call.role: call for call in _thread.calls}
    # A plain function opens no scope, so a name cannot be relative to it.
    for call in sorted(calls, key=lambda call: call.role == "function"):
        if found := call.find(module):
            number, rest = found
            path = call.paths[number] + rest
            if call.role == "function" or call is not innermost[call.role]:
                return path or "/", path
            return rest[1:] if call.role == "method" else f"${number}{rest}", path
    if "method" not in innermost:
        return "", ""
    return type(
        module
    ).__name__, f"{innermost['method'].paths[0]}/{type(module).__name__}"  # made on the spot


@functools.lru_cache(maxsize=16384)
def _role(code: CodeType) -> str | None:
    """What sort of function this may be, or None if its calls never matter."""
    if code.co_flags & _SUSPENDS or (code.co_name.startswith("__") and code.co_name != "__call__"):
        return None
    if code in _layers or not source.is_library_file(code.co_filename):
        is_method = code.co_name == "__call__" or code.co_varnames[: code.co_argcount][:1] == ("self",)
        return "method" if is_method else "function"
    if code.co_flags & inspect.CO_VARARGS and any(part in code.co_filename for part in _transforms):
        return "transform"
    is_layer = os.path.join("nnx", "nn", "") in code.co_filename or code.co_qualname == "Sequential.__call__"
    return "method" if is_layer and code.co_varnames[:1] == ("self",) else None


def _started(frame: FrameType, role: str) -> None:
    code, values, nnx_api = frame.f_code, frame.f_locals, nnx.loaded()
    if nnx_api is None:
        return
    if role == "transform":
        args = values.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount], ())
    else:
        args = [values.get(name) for name in code.co_varnames[: code.co_argcount]]
    modules = [arg for arg in args if isinstance(arg, nnx_api.Module)]
    if not modules:
        return
    if role == "method":
        role, modules = ("method", modules[:1]) if modules[0] is args[0] else ("function", modules)
    names, paths = map(list, zip(*map(_locate, modules)))
    call = _enter(frame, role, modules, paths)
    if role != "function":
        call.scope.enter_context(jax.named_scope(_PREFIX + "@" * (role == "transform") + "|".join(names)))


def _enter(frame: FrameType | None, role: str, modules: list[Any], paths: list[str]) -> _Call:
    call = _Call(frame, role, modules, paths)
    for hook, module, path in ((hook, *pair) for hook in _thread.hooks for pair in zip(modules, paths)):
        call.scope.enter_context(hook(module, path))
    _thread.calls.append(call)
    return call


def _finished(frame: FrameType) -> None:
    if (calls := _thread.calls) and calls[-1].frame is frame:
        calls.pop().scope.close()


def _profiler(frame: FrameType, event: str, _: Any) -> None:
    if event == "call":
        if role := _role(frame.f_code):
            _started(frame, role)
    elif event == "return":
        _finished(frame)


@contextmanager
def _profiling() -> Iterator[None]:
    if sys.getprofile() is not None:
        raise RuntimeError("On Python 3.11, module_paths needs sys.setprofile, which a profiler is using.")
    sys.setprofile(_profiler)
    try:
        yield
    finally:
        sys.setprofile(None)


class _Monitor:
    """`sys.monitoring`, which is much cheaper than a profile function but is shared by all threads."""

    def __init__(self) -> None:
        self.api: Any = getattr(sys, "monitoring", None)
        self._lock = threading.Lock()
        self._users = 0
        self._tool = 0

    def _start(self, code: CodeType, _: int) -> Any:
        if (role := _role(code)) is None:
            return self.api.DISABLE
        return _started(sys._getframe(1), role) if _thread.depth else None

    def _return(self, code: CodeType, *_: Any) -> Any:
        return self.api.DISABLE if _role(code) is None else _finished(sys._getframe(1))

    def _unwind(self, *_: Any) -> None:
        _finished(sys._getframe(1))

    @contextmanager
    def watching(self) -> Iterator[None]:
        api, events = self.api, self.api.events
        callbacks = {
            events.PY_START: self._start,
            events.PY_RETURN: self._return,
            events.PY_UNWIND: self._unwind,
        }
        with self._lock:
            if not self._users:
                free = [tool for tool in (4, 3, 5, 2, 1, 0) if api.get_tool(tool) is None]
                if not free:
                    raise RuntimeError("module_paths needs a sys.monitoring tool id, and all are in use.")
                self._tool = free[0]
                api.use_tool_id(self._tool, "tracedispatch")
                for event, callback in callbacks.items():
                    api.register_callback(self._tool, event, callback)  # type: ignore[arg-type]
                api.set_events(self._tool, sum(callbacks))
                api.restart_events()  # an earlier holder of the tool's number may have turned some off
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    api.set_events(self._tool, 0)
                    for event in callbacks:
                        api.register_callback(self._tool, event, None)
                    api.free_tool_id(self._tool)


_monitor = _Monitor()


def _outermost(modules: Mapping[str, Any]) -> dict[str, Any]:
    inner = {id(each) for top in modules.values() for each, path in modules_in(top, "") if path}
    distinct = {id(module): (name, module) for name, module in reversed(list(modules.items()))}
    return dict(pair for number, pair in distinct.items() if number not in inner)


def paths_of_modules(roots: Mapping[str, Any]) -> list[tuple[Any, str]]:
    """Every module in `roots` with the path that `naming_modules` gives it, the outer ones first."""
    tops = _outermost(roots)
    within = (each for name, top in tops.items() for each in modules_in(top, name if len(tops) > 1 else ""))
    return [(module, path.strip("/")) for module, path in within]


def can_name_modules() -> bool:
    return bool(_monitor.api or _thread.depth or sys.getprofile() is None)


@contextmanager
def entering_modules(hook: Hook) -> Iterator[None]:
    """While modules are named, `hook(module, path)` is a scope around each function that is handed one."""
    _thread.hooks.append(hook)
    try:
        yield
    finally:
        _thread.hooks.pop()


def modules_in(module: Any, path: str) -> Iterator[tuple[Any, str]]:
    """A module and all within it, each with the shortest of its paths."""
    seen, pending = set(), [(module, path)]
    for module, path in pending:
        if id(module) not in seen:
            seen.add(id(module))
            yield module, path
            pending += [(child, f"{path}/{name}") for name, child in nnx.child_modules(module)]


@contextmanager
def naming_modules(roots: Mapping[str, Any] | None = None) -> Iterator[None]:
    """Within this scope, the methods of NNX modules run in named scopes.

    Paths start at the module in `roots`. If it has several, none within another, they start with their names.
    """
    with ExitStack() as stack:
        if not _thread.depth:
            # What JAX traced earlier has no names, so it must be traced again, once.
            stack.enter_context(core.separate_tracing_caches("module paths"))
            stack.enter_context(_monitor.watching() if _monitor.api else _profiling())
        _thread.depth += 1
        running = len(_thread.calls)
        try:
            if tops := _outermost(roots or {}):
                located = [_locate(module)[1] for module in tops.values()]
                paths = located if len(tops) == 1 or any(located) else [f"/{name}" for name in tops]
                stack.enter_context(_enter(None, "function", [*tops.values()], paths).scope)
            yield
        finally:
            _thread.depth -= 1
            del _thread.calls[running:]
