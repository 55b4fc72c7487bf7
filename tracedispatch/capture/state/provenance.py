"""Whose code a function or a class is, and what calling it may do if its code is not read."""

from __future__ import annotations

import collections.abc
import enum
import functools
import io
import pathlib
import queue
import random
import sys
import threading
import types
from concurrent import futures
from typing import Any, Literal

import numpy as np

from tracedispatch._jax.source import is_library_file
from tracedispatch.capture.state import holders

Provenance = Literal["user", "traceable", "python", "foreign"]
"""A package that is built on JAX is `traceable`: it is written to be traced, so it has no hidden effects."""

_TRACEABLE = frozenset(
    "jax jaxlib flax optax equinox numpy scipy ml_dtypes einops jaxtyping tracedispatch".split()
)
_PURE_MODULES = frozenset(
    "abc ast bisect builtins cmath collections contextlib copy dataclasses decimal difflib enum fnmatch "
    "fractions functools hashlib heapq inspect itertools json keyword math numbers operator re reprlib "
    "statistics string struct textwrap types typing unicodedata zlib".split()
)
_READING_MODULES = frozenset(
    "configparser contextvars datetime dbm genericpath glob http importlib io linecache mmap nt ntpath os "
    "pathlib posix posixpath secrets shelve socket sqlite3 subprocess time urllib uuid weakref".split()
)
_HARMLESS = frozenset(
    "join basename dirname splitext fspath timedelta Path StringIO BytesIO ref getenv".split()
)
_READING = frozenset(
    "builtins.open builtins.input builtins.eval builtins.exec builtins.globals builtins.__import__ "
    "numpy.load numpy.loadtxt numpy.genfromtxt numpy.fromfile numpy.memmap".split()
)
_ACTING = frozenset(
    "builtins.print builtins.breakpoint time.sleep numpy.save numpy.savez numpy.savez_compressed "
    "numpy.savetxt".split()
)
_WAITING: tuple[tuple[Any, str], ...] = (
    ((futures.Executor, futures.Future), "result map exception"),
    (threading.Thread, "join"),
    ((threading.Event, threading.Barrier, threading.Condition), "wait wait_for"),
    ((queue.Queue, queue.SimpleQueue), "get join"),
)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)
_VALUE_MODULES = frozenset("builtins datetime decimal fractions operator re struct types typing uuid".split())


class Hazard(enum.Enum):
    """Why using something cannot be skipped, guarded or undone."""

    ACTS = "may have an effect"
    ADVANCES = "is advanced"
    UNREADABLE = "reads state that cannot be guarded"
    WAITS = "may wait for another thread"


def package_of(thing: Any) -> str:
    """Of a module, a class or a function."""
    if isinstance(thing, types.ModuleType):
        name = thing.__name__
    elif isinstance(thing, types.FunctionType):
        name = thing.__globals__.get("__name__", "")
    else:
        name = getattr(thing, "__module__", None) or type(thing).__module__
    return str(name).partition(".")[0]


def _file_of(thing: Any) -> str:
    if isinstance(thing, types.FunctionType):
        return thing.__code__.co_filename
    module = thing if isinstance(thing, types.ModuleType) else sys.modules.get(thing.__module__ or "")
    return str((module and vars(module).get("__file__")) or "")


def provenance(thing: Any, own_package: str | None) -> Provenance:
    """Of a module, a class or a function. `own_package` is the user's, even if it is installed."""
    if isinstance(thing, type) and holders.is_stray(thing):
        return "user"
    package, filename = package_of(thing), _file_of(thing)
    is_library = is_library_file(filename) if filename else package in (*sys.stdlib_module_names, *_TRACEABLE)
    if is_library:
        return "traceable" if package in _TRACEABLE else "python"
    if package == own_package or not ("site-packages" in filename or "dist-packages" in filename):
        return "user"
    return "traceable" if package in _TRACEABLE or imports_jax(package) else "foreign"


def is_traceable_module(name: str, filename: str) -> bool:
    package = name.partition(".")[0]
    if package in _TRACEABLE:
        return is_library_file(filename) or package != "tracedispatch"
    return "-packages" in filename and imports_jax(package)


@functools.cache
def imports_jax(package: str) -> bool:
    modules = [module for name, module in sys.modules.copy().items() if name.partition(".")[0] == package]
    held = (value for module in modules for value in list(getattr(module, "__dict__", {}).values()))
    return any(type(value) is types.ModuleType and package_of(value) in ("jax", "flax") for value in held)


def hazard_of_calling(fn: Any) -> Hazard | None:
    """For a function or a class that is not the user's."""
    package, name = package_of(fn).lstrip("_"), getattr(fn, "__name__", "")
    if f"{package}.{name}" in _READING:
        return Hazard.UNREADABLE
    if f"{package}.{name}" in _ACTING or str(getattr(fn, "__module__", "")).startswith("numpy.random"):
        return Hazard.ACTS
    if package in _READING_MODULES:
        return None if name in _HARMLESS else Hazard.UNREADABLE
    if (
        package in _PURE_MODULES
        or package in _TRACEABLE
        or (isinstance(fn, type) and issubclass(fn, Exception))
    ):
        return None
    return None if package not in sys.stdlib_module_names and imports_jax(package) else Hazard.ACTS


def hazard_of_using(obj: Any, origin: Provenance) -> Hazard | None:
    """For an object of a class that is not the user's, given that its attributes are watched."""
    cls = type(obj)
    if isinstance(obj, io.IOBase):
        return Hazard.ACTS if obj.closed or obj.writable() else Hazard.ADVANCES
    if issubclass(cls, (*_GENERATORS, collections.abc.Iterator)):
        return Hazard.ADVANCES
    if cls is memoryview or issubclass(cls, collections.abc.MappingView):
        return Hazard.UNREADABLE
    if origin == "traceable":
        return Hazard.ACTS if hasattr(cls, "rvs") else None  # SciPy's distributions use NumPy's generator
    if origin == "foreign":
        return None if holders.is_plain_class(cls) else Hazard.UNREADABLE
    package = package_of(cls).lstrip("_")
    if package in _VALUE_MODULES or package in _PURE_MODULES or issubclass(cls, pathlib.PurePath):
        return None
    return Hazard.UNREADABLE if package in _READING_MODULES else Hazard.ACTS


def ways_to_wait(thing: Any) -> frozenset[str]:
    """The methods by which code that has this class, or an instance of it, may wait for another thread."""
    cls = thing if isinstance(thing, type) else type(thing)
    return next((frozenset(names.split()) for base, names in _WAITING if issubclass(cls, base)), frozenset())


def is_mutable(value: Any) -> bool:
    """Whether a value that is no array has state of its own, as a plain object has and a function has not."""
    return _is_mutable_class(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=4096)
def _is_mutable_class(cls: type) -> bool:
    if cls.__hash__ is None or issubclass(
        cls, (*_GENERATORS, collections.abc.Iterator, types.SimpleNamespace)
    ):
        return True
    if getattr(getattr(cls, "__dataclass_params__", None), "frozen", False):
        return False
    is_ours = issubclass(cls, (enum.Enum, type)) or holders.is_library_class(cls)
    if holders.is_plain_class(cls) and not is_ours and not issubclass(cls, (tuple, frozenset)):
        return True
    stateful = ("queue", "threading", "thread", "logging", "unittest")
    return holders.kind(cls) is not None or package_of(cls).lstrip("_") in stateful
