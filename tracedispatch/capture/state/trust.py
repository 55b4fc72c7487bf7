"""What is known of code that is not read. All that no list here names is taken to do anything at all.

Python code is *read*, by its bytecode, wherever it is installed. Only the packages below are *trusted*
instead. The standard library and code in C are *opaque*, but for the parts that are listed. So a missing
entry costs speed and never gives a wrong result.
"""

from __future__ import annotations

import argparse
import collections.abc
import enum
import functools
import importlib.util
import io
import os
import random
import sys
import sysconfig
import threading
import types
from collections import OrderedDict, defaultdict
from typing import Any, Literal

import numpy as np

from tracedispatch._jax.source import JAX_FOLDER, is_engine_file
from tracedispatch.capture.state import holders

Trust = Literal["read", "trusted", "opaque"]


class Hazard(enum.Enum):
    """Why using something cannot be guarded, skipped or undone."""

    OUTPUT = "has an effect"
    DRAWS = "is advanced "  # a generator of random numbers, which can be put back
    ADVANCES = "is advanced"
    READS = "reads state that cannot be guarded"
    UNKNOWN = "reads state that cannot be guarded, or may have an effect"
    WAITS = "may wait for another thread"

    @property
    def reads(self) -> bool:
        """Whether a result may be stale unless Python runs."""
        return self in (Hazard.READS, Hazard.UNKNOWN, Hazard.WAITS)

    @property
    def lasts(self) -> bool:
        """Whether it may do what cannot be undone."""
        return self not in (Hazard.READS, Hazard.DRAWS)


def _words(text: str) -> set[str]:
    return set(text.split())


FOUNDATION = frozenset({"jax", "jaxlib", "tracedispatch"})
TRUSTED_PACKAGES = {
    # Written to be traced by jax.jit, so what they compute follows from their arguments.
    *_words("flax optax equinox chex einops lineax optimistix diffrax jaxtyping"),
    # The same, with stacks and counters of their own that they keep in order under jax.jit.
    *_words("haiku keras optree numpyro blackjax"),
    # Arithmetic on the host. What reads a file or draws a number is listed below, or is seen as it runs.
    *_words("numpy scipy ml_dtypes opt_einsum"),
    # Called by those, to describe values.
    *_words("typing_extensions treescope wadler_lindig"),
}
PURE_MODULES = _words(
    "abc ast bisect builtins cmath collections collections_abc contextlib copy copyreg dataclasses difflib "
    "enum fnmatch fractions functools hashlib heapq inspect itertools json keyword math numbers operator re "
    "reprlib sre statistics string struct textwrap types typing unicodedata weakref weakrefset zlib"
)
PURE_FUNCTIONS = _words(
    "posixpath.join posixpath.basename posixpath.dirname posixpath.splitext posix.fspath datetime.timedelta "
    "io.StringIO io.BytesIO thread.allocate_lock thread.lock threading.RLock argparse.Namespace "
    "random.Random sys.intern os.getenv pathlib.Path warnings.catch_warnings py_warnings.catch_warnings"
)
VALUE_CLASSES = _words(
    "builtins.range builtins.ellipsis builtins.NotImplementedType builtins.code "
    "builtins.int builtins.float builtins.complex builtins.str builtins.bytes builtins.getset_descriptor "
    "builtins.member_descriptor collections._tuplegetter re.Pattern struct.Struct datetime.timedelta "
    "decimal.Decimal types.GenericAlias types.UnionType typing.Union typing.TypeVar typing.Generic "
    "operator.itemgetter functools.KeyWrapper numpy.dtype numpy.generic "
    "tokenizers.CompiledTokenizer"
)
"""Their instances never change, or not in a way that a result could show."""
QUERIES = {
    "tokenizers.Tokenizer": _words("token_to_id id_to_token get_vocab_size"),
    "sentencepiece.SentencePieceProcessor": _words(
        "piece_to_id PieceToId id_to_piece IdToPiece pad_id bos_id eos_id unk_id vocab_size GetPieceSize"
    ),
    "tiktoken.Encoding": _words("encode_single_token"),
    "contextvars.ContextVar": _words("get"),
    "threading.Event": _words("is_set"),
    "logging.Logger": _words("isEnabledFor getEffectiveLevel"),
}
"""Methods that read hidden state and have no effect, so that a guard can ask them again."""
QUERY_NAMES = frozenset().union(*QUERIES.values())

_LOGGING = (
    "debug info warning warn error exception critical fatal log vlog warning_once warning_advice info_once"
)
METHODS: dict[str, dict[Hazard | None, set[str]]] = {
    "pathlib.PurePath": {
        None: _words("name stem suffix parent parts joinpath with_name with_suffix as_posix")
    },
    "logging.Logger": {Hazard.OUTPUT: _words(_LOGGING), None: _words("name getChild")},
    "io._IOBase": {Hazard.OUTPUT: _words("write writelines flush")},
    "queue.Queue": {Hazard.OUTPUT: _words("put put_nowait")},
    **{name: {None: _words("acquire release")} for name in ("thread.lock", "thread.RLock")},
    "unittest.TestCase": {},
    **{name: {} for name in QUERIES if not name.startswith("logging")},
}
"""Classes whose instances do nothing unless a method is named. One that is not listed is `UNKNOWN`."""
EFFECTS = {
    Hazard.OUTPUT: {
        *_words("builtins.print time.sleep warnings.warn logging.getLogger pprint.pprint numpy.save"),
        *_words("numpy.savez numpy.savez_compressed numpy.savetxt"),
        *(f"{py}warnings.{name}" for py in ("", "py_") for name in ("simplefilter", "filterwarnings")),
        *(f"{package}.{name}" for package in ("logging", "absl") for name in _LOGGING.split()),
    },
    Hazard.READS: _words(
        "time.time time.time_ns time.perf_counter time.perf_counter_ns time.monotonic time.monotonic_ns "
        "datetime.datetime datetime.date builtins.globals inspect.currentframe inspect.stack numpy.load "
        "numpy.loadtxt numpy.genfromtxt numpy.fromfile jax.load jax.fromfile "
        "numpy.get_printoptions numpy.geterr"
    ),
}
_EXCEPTIONS = _words(
    "builtins.open builtins.input builtins.eval builtins.exec builtins.__import__ builtins.breakpoint "
    "builtins.print builtins.globals inspect.currentframe inspect.stack contextlib.chdir numpy.memmap "
    "numpy.fromfile numpy.save numpy.savez numpy.savez_compressed numpy.savetxt jax.load jax.fromfile "
    "numpy.load numpy.seed numpy.get_state numpy.set_state numpy.ranf numpy.sample"
)
"""The members of trusted packages and pure modules that are neither."""
REFLECTING = frozenset(
    _words(
        "getattr hasattr setattr delattr vars dir __getattribute__ __setattr__ __getstate__ asdict astuple"
    )
    | _words("attrgetter methodcaller getmembers __dict__")
)
"""The functions that get at attributes which the bytecode does not name."""
_WAITING = {
    "concurrent.Executor": _words("submit map"),
    "concurrent.Future": _words("result exception"),
    "threading.Thread": _words("start join"),
    **{f"threading.{name}": _words("wait wait_for") for name in ("Event", "Barrier", "Condition")},
    **{f"queue.{name}": _words("get join") for name in ("Queue", "SimpleQueue")},
}
_UNREAD_PACKAGES = frozenset("sentencepiece tiktoken absl numpy ml_dtypes IPython ipykernel".split())
"""Python around C, or what JAX itself calls. Like the standard library, they are known only by the lists."""
CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
NAMESPACES = (types.SimpleNamespace, argparse.Namespace, threading.local)
_TRANSPARENT = (*CONTAINERS, *NAMESPACES, *argparse.Namespace.__bases__, OrderedDict, defaultdict)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)
_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")
_NUMPY_FOLDER = os.path.join(os.path.dirname(np.__file__), "")
_C_MEMBERS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType)


def package_of(thing: Any) -> str:
    """Of a module, a class or a function."""
    if isinstance(thing, types.ModuleType):
        name = thing.__name__
    elif isinstance(thing, types.FunctionType):
        name = thing.__globals__.get("__name__", "")
    else:
        name = getattr(thing, "__module__", None) or type(thing).__module__
    return str(name).partition(".")[0]


def listed_name(thing: Any) -> str:
    """As in the lists above: the package without its underscore, and the name."""
    return f"{package_of(thing).lstrip('_')}.{getattr(thing, '__name__', '')}"


@functools.cache
def _folder_of(package: str) -> str | None:
    spec = importlib.util.find_spec(package)
    return spec.origin.removesuffix("__init__.py") if spec and spec.origin else None


def _is_standard(filename: str) -> bool:
    return filename.startswith((_STANDARD_LIBRARY, "<frozen")) and not is_installed(filename)


def is_foundation(filename: str) -> bool:
    """Whether a file is JAX's or the engine's."""
    return filename.startswith(JAX_FOLDER) or is_engine_file(filename)


@functools.cache
def is_unwatched(filename: str) -> bool:
    """Whether nothing is to be learnt from a call of this file's functions."""
    return is_foundation(filename) or (_is_standard(filename) and filename != random.__file__)


@functools.cache
def trust_in(module: str, filename: str) -> Trust:
    """A name alone is not enough, since a user's script may be called `random.py`."""
    package = module.partition(".")[0]
    if is_foundation(filename) or package == "jaxlib":
        return "trusted"
    if _is_standard(filename) or (not filename and package in sys.stdlib_module_names):
        return "trusted" if package.lstrip("_") in PURE_MODULES else "opaque"
    if package in TRUSTED_PACKAGES and filename.startswith(_folder_of(package) or "\0"):
        return "trusted"
    return "opaque" if package in _UNREAD_PACKAGES else "read"


def trust_in_module(module: types.ModuleType) -> Trust:
    return trust_in(module.__name__, vars(module).get("__file__") or "")


def trust_in_code(code: types.CodeType, scope: dict[str, Any]) -> Trust:
    module, filename = str(scope.get("__name__")), code.co_filename
    if filename.startswith(
        ("<generated_flatten", "<generated_unflatten")
    ):  # Equinox writes these for a module
        return "trusted"
    if filename == "<string>":  # a method that Python has written for a dataclass or a named tuple
        if module.startswith("namedtuple_"):
            return "trusted"
        filename = scope.get("__file__") or filename
    return trust_in(module, filename)


@holders.per_class
def is_written_in_c(cls: type) -> bool:
    is_own = lambda name, member: type(member) in _C_MEMBERS and member.__objclass__ is cls
    members = (each for each in vars(cls).items() if each[0] not in ("__dict__", "__weakref__"))
    has_state = cls.__basicsize__ > (cls.__base__ or cls).__basicsize__ + 8 * (2 + len(holders.slots(cls)))
    new = vars(cls).get("__new__")
    return has_state or type(new) is types.BuiltinFunctionType or any(is_own(*each) for each in members)


def trust(thing: Any) -> Trust:
    """In a function or a class."""
    if type(thing) is types.FunctionType:
        return trust_in_code(thing.__code__, thing.__globals__)
    if isinstance(thing, type):
        return _trust_in_class(thing)
    package = package_of(getattr(thing, "__objclass__", thing))
    is_listed = package.lstrip("_") in PURE_MODULES or package in TRUSTED_PACKAGES or package in FOUNDATION
    # A function in C that does not say where it is from has its type's module, `builtins`.
    is_nameless = type(thing).__module__ == "builtins" and getattr(thing, "__module__", "") is None
    return "trusted" if is_listed and not is_nameless else "opaque"


@holders.per_class
def _trust_in_class(cls: type) -> Trust:
    home = sys.modules.get(name := str(cls.__module__))
    if is_written_in_c(cls):
        package = name.partition(".")[0]
        if package == "builtins" and cls.__flags__ & holders.HEAP_TYPE and not issubclass(cls, BaseException):
            return "opaque"  # an extension's class that names no module
        return (
            "trusted" if package.lstrip("_") in {*PURE_MODULES, *TRUSTED_PACKAGES, *FOUNDATION} else "opaque"
        )
    if home is None or holders.is_stray(cls):
        return "read"
    return trust_in(name, vars(home).get("__file__") or "")


def is_installed(filename: str) -> bool:
    return "-packages" + os.sep in filename


def is_traceable_module(name: str, filename: str) -> bool:
    """Whether a module is written for tracers, so that it may be told of them."""
    return trust_in(name, filename) == "trusted" and not _is_standard(filename)


def may_compute_with_arguments(filename: str) -> bool:
    """False for Python's and NumPy's files, which make no use of a bool that only JAX would give it."""
    return not _is_standard(filename) and not filename.startswith(_NUMPY_FOLDER)


def hazard_of_calling(fn: Any) -> Hazard | None:
    """For a function or a class whose code is not read."""
    name = listed_name(fn)
    if hazard := next((hazard for hazard, names in EFFECTS.items() if name in names), None):
        return hazard
    is_error = isinstance(fn, type) and issubclass(fn, BaseException)
    is_pure = trust(fn) == "trusted" and name not in _EXCEPTIONS
    return None if is_pure or is_error or name in PURE_FUNCTIONS else Hazard.UNKNOWN


def listed_as(cls: type, table: Any) -> str | None:
    return next((name for name in map(listed_name, cls.__mro__) if name in table), None)


def has_listed_methods(cls: type) -> bool:
    """Whether it matters which methods are called on a new instance."""
    return not issubclass(cls, io.IOBase) and bool(listed_as(cls, METHODS) or listed_as(cls, _WAITING))


def is_query(cls: type, name: str) -> bool:
    return name in QUERIES.get(listed_as(cls, QUERIES) or "", ())


def is_opaque(cls: type) -> bool:
    """Whether an instance may have state or behaviour that neither its attributes nor read code show."""
    return any(map(_hides_something, cls.__mro__[:-1]))


@holders.per_class
def _hides_something(cls: type) -> bool:
    if cls in _TRANSPARENT or issubclass(cls, enum.Enum) or listed_name(cls) in VALUE_CLASSES:
        return False
    return is_written_in_c(cls) or trust(cls) == "opaque"


def is_constant(cls: type) -> bool:
    return is_written_in_c(cls) and (
        cls is object or any(listed_name(b) in VALUE_CLASSES for b in cls.__mro__[:-1])
    )


def hazard_of_method(cls: type, name: str) -> Hazard | None:
    """For an opaque class."""
    if name in _WAITING.get(listed_as(cls, _WAITING) or "", ()):
        return Hazard.WAITS
    if (known := listed_as(cls, METHODS)) == "unittest.TestCase":
        return None if name.startswith(("assert", "fail")) else Hazard.UNKNOWN
    listed = METHODS.get(known or "", {}).items()
    return next((hazard for hazard, names in listed if name in names), Hazard.UNKNOWN)


def hazard_of_handing_on(obj: Any) -> Hazard | None:
    """For an opaque object that an operator, a loop or a trusted function may get."""
    if isinstance(obj, _GENERATORS):
        return Hazard.READS if isinstance(obj, random.SystemRandom) else Hazard.DRAWS
    if isinstance(obj, io.IOBase):
        is_log = obj in (sys.stdout, sys.stderr) or obj.closed or not obj.readable()
        return Hazard.OUTPUT if is_log else Hazard.UNKNOWN
    if isinstance(obj, collections.abc.Iterator):
        return Hazard.ADVANCES
    return None if listed_as(type(obj), METHODS) else Hazard.UNKNOWN


def hazard_of_entering(frame: types.FrameType) -> tuple[Hazard, str] | None:
    """What code that is not read shows of itself as it starts, whoever has called it."""
    code, scope = frame.f_code, frame.f_globals
    if code.co_filename == random.__file__:
        is_unseeded = code.co_qualname == "Random.seed" and frame.f_locals.get("a") is None
        is_fresh = is_unseeded or code.co_qualname.startswith("SystemRandom.")
        return (Hazard.READS, "a generator without a seed") if is_fresh else None
    if code.co_name == "<module>" or _is_standard(code.co_filename):
        return None
    name = f"{str(scope.get('__name__')).partition('.')[0]}.{code.co_name}"
    if "mtrand" in code.co_names and frame.f_locals.get("seed") is None:  # how SciPy finds its generator
        return Hazard.DRAWS, "NumPy's global generator"
    return (Hazard.UNKNOWN, f"the file that {name} opens") if "open" in code.co_names else None


def may_show_a_hazard(code: types.CodeType) -> bool:
    return code.co_filename == random.__file__ or "open" in code.co_names or "mtrand" in code.co_names


def is_mutable(value: Any) -> bool:
    """Whether a value that is no array has state of its own, as a plain object has and a function has not."""
    return _is_mutable_class(type(value))


@holders.per_class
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
