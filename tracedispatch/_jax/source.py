"""Where an operator came from: its traceback, its name stack and the settings it ran under."""

from __future__ import annotations

import dis
import functools
import importlib.util
import itertools
import os
import sys
import sysconfig
import textwrap
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from traceback import extract_tb
from typing import Any, NamedTuple

import jax
from jax._src import core, source_info_util, traceback_util
from jax._src.lib import xla_client

from tracedispatch import models

JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_NUMPY_FOLDER = os.path.join(JAX_FOLDER, "_src", "numpy", "")
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MODELS = os.path.join(models.__path__[0], "")
_get_traceback = xla_client.Traceback.get_traceback
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "equinox", "numpy")


class Origin(NamedTuple):
    """What JAX keeps beside an equation, so that replaying it is like running the original line."""

    traceback: Any
    name_stack: Any
    settings: Any

    @staticmethod
    def here() -> Origin:
        info = source_info_util._source_info_context.context
        return Origin(info.traceback or _get_traceback(), info.name_stack, current_settings())

    @staticmethod
    def of(eqn: Any) -> Origin:
        return Origin(eqn.source_info.traceback, eqn.source_info.name_stack, eqn.ctx)

    def inside(self, caller: Origin) -> Origin:
        """This origin, for an equation of a body that `caller` runs. A library's body has no user's line."""
        traceback = self.traceback if user_line(self.traceback) else caller.traceback
        return Origin(traceback, caller.name_stack + self.name_stack, self.settings)

    def with_names(self, entries: Sequence[Any]) -> Origin:
        return self._replace(name_stack=source_info_util.NameStack(tuple(entries)))

    def within_scopes_of(self, others: Iterable[Origin]) -> Origin:
        """With the outer names that all share: "block/attention" and "block/mlp" give "block"."""
        stacks = {self.name_stack.stack, *(other.name_stack.stack for other in others)}
        common = itertools.takewhile(lambda entries: len(set(entries)) == 1, zip(*stacks))
        return self if len(stacks) == 1 else self.with_names([entries[0] for entries in common])

    def without_scopes(self) -> Origin:
        """With only the transformations' names, which tell a backward pass from a forward one."""
        return self.with_names(
            [x for x in self.name_stack.stack if isinstance(x, source_info_util.Transform)]
        )

    def as_forward(self) -> Origin:
        return self.with_names([x for x in self.name_stack.stack if transform_names([x]) != ["transpose"]])

    @property
    def line(self) -> str | None:
        """The user's line, as `file:number`."""
        return user_line(self.traceback)

    @property
    def is_plain(self) -> bool:
        """Whether the operator carries no instruction for XLA, which a replacement would lose."""
        return not self.settings.xla_metadata and "device_host" not in _settings_text(self.settings)

    @property
    def is_backward(self) -> bool:
        return "transpose" in transform_names(self.name_stack.stack)

    def located(self, outer_names: Any) -> AbstractContextManager[Any]:
        """Attribute the operators run in this scope to this origin, under the name stack `outer_names`."""
        return source_info_util.user_context(self.traceback, name_stack=outer_names + self.name_stack)

    def configured(self) -> AbstractContextManager[Any]:
        """Restore the settings, such as the mesh and XLA metadata."""
        return self.settings.manager


@functools.lru_cache(maxsize=64)
def _settings_text(settings: Any) -> str:
    return repr(settings)  # the attribute that holds the compute type differs between versions


current_traceback = _get_traceback
current_names = source_info_util.current_name_stack


def without_names() -> AbstractContextManager[Any]:
    """Start from an empty name stack, so that what is recorded can be replayed under any other."""
    return source_info_util.reset_name_stack()


def restored_names(names: Any) -> AbstractContextManager[Any]:
    return source_info_util.set_name_stack(names)


def attributed_to(traceback: Any) -> AbstractContextManager[Any]:
    """The operators in this scope count as called from there. With None, from where they are."""
    return source_info_util.user_context(traceback)


def replayed_traceback() -> Any:
    """The traceback of the equation that is being replayed or transposed, if one is."""
    return source_info_util._source_info_context.context.traceback


def scope_names(stack: Sequence[Any]) -> list[str]:
    return [entry.name for entry in stack if isinstance(entry, source_info_util.Scope)]


def scopes(names: Iterable[str]) -> list[Any]:
    return [*map(source_info_util.Scope, names)]


def transform_names(stack: Sequence[Any]) -> list[str]:
    return [entry.name for entry in stack if isinstance(entry, source_info_util.Transform)]


def line_of(code: Any, instruction: int) -> str:
    """As `file:number`."""
    return f"{shown_name(code.co_filename)}:{xla_client.Traceback.code_addr2line(code, instruction)}"


current_settings = core.JaxprEqnContext


def user_line(traceback: Any) -> str | None:
    """The innermost line of `traceback` that is not in a library, as `file:number`."""
    if traceback is not None:
        for code, instruction in zip(*traceback.raw_frames()):
            if not is_library_file(code.co_filename) and not _is_pytorchs(code.co_filename):
                return line_of(code, instruction)
    return None


def _is_pytorchs(filename: str) -> bool:
    """The line of a converted model is the one that calls PyTorch."""
    torch = sys.modules.get("torch")
    return torch is not None and filename.startswith(os.path.join(torch.__path__[0], ""))


def shown_name(filename: str) -> str:
    """A notebook's cell is "In[3]", as in its tracebacks. Its file is a temporary one."""
    shell = (ipython := sys.modules.get("IPython")) and ipython.get_ipython()
    name_of = getattr(getattr(shell, "compile", None), "format_code_name", None)
    return str(cell[1]) if name_of and (cell := name_of(filename)) else filename


def calling_line() -> str | None:
    """The innermost of the user's lines that is running."""
    return user_line(_get_traceback())


def asking_frame(depth: int = 1) -> Any:
    """The frame that called the running method, or one so much further out, past `isinstance`.

    A stand-in for an array or a size gives JAX one answer and other code another, so it must know who asks.
    """
    frame: Any = sys._getframe(depth + 1)
    while frame.f_code.co_name == "__instancecheck__":
        frame = frame.f_back
    return frame


def is_asked_by_jax() -> bool:
    """Whether JAX or the engine called the running method."""
    filename = asking_frame(2).f_code.co_filename
    return bool(filename.startswith(JAX_FOLDER) or is_engine_file(filename))


def warn_at(line: str, message: str, category: type[Warning]) -> None:
    """Warn, as from a line that is given as `file:number`."""
    filename, _, number = line.rpartition(":")
    warnings.warn_explicit(message, category, filename or line, int(number) if number.isdigit() else 0)


def is_numpy_function(jaxpr: Any) -> bool:
    """Whether a body is one of `jax.numpy`'s. JAX caches those with the line of their first caller."""
    return _NUMPY_FOLDER in (jaxpr.debug_info.func_src_info or "")


def checks_numpy_arguments(frame: Any) -> bool:
    """Whether a frame is where `jax.numpy` refuses what is no array."""
    return bool(frame.f_code.co_filename == _NUMPY_FOLDER + "util.py")


def users_instruction(error: BaseException) -> str | None:
    """The name of the instruction that made this error, if that is in the user's own code."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or is_library_file((code := last.tb_frame.f_code).co_filename):
        return None
    return dis.opname[code.co_code[last.tb_lasti]]


def is_raised_by_user(error: BaseException) -> bool:
    """Whether a `raise` or an `assert` in the user's own code made this error."""
    return users_instruction(error) == "RAISE_VARARGS"


def is_engine_file(filename: str) -> bool:
    """Whether a file is this package's. Its models are written as a user's are, and count as such."""
    return filename.startswith(_PACKAGE) and not filename.startswith(_MODELS)


@functools.cache
def is_library_file(filename: str) -> bool:
    """Whether a file belongs to Python, to JAX and its usual companions, or to this package's engine."""
    if filename.startswith(_PACKAGE):
        return is_engine_file(filename)
    if filename.startswith((*_library_folders(), "<frozen")):
        return True
    installed = "site-packages" in filename or "dist-packages" in filename
    return not installed and filename.startswith(sysconfig.get_path("stdlib"))


@functools.cache
def _library_folders() -> tuple[str, ...]:
    specs = (importlib.util.find_spec(name) for name in _LIBRARIES)
    return tuple(os.path.dirname(spec.origin) + os.sep for spec in specs if spec and spec.origin)


def error_summary(error: Exception) -> str:
    """An error in one line, with the user's."""
    frames = [frame for frame in extract_tb(error.__traceback__) if not is_library_file(frame.filename)]
    line = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "unknown line"
    message = textwrap.shorten(str(error).strip().partition("\n")[0], 140)
    return f"{type(error).__name__}: {message} ({line})"


def with_whole_tracebacks(fn: Callable[[], Any]) -> Any:
    """Errors that are caught within `fn` keep JAX's frames. One that leaves it loses them, as usual."""
    return traceback_util.api_boundary(fn)()
