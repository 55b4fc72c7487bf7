"""Leaving this package's frames out of a traceback, as JAX leaves out its own."""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any, TypeVar, cast

from jax._src import config, traceback_util

from tracedispatch._jax.source import is_engine_file

F = TypeVar("F", bound=Callable[..., Any])

_NOTE = (
    "The frames of tracedispatch and JAX are left out of this traceback. "
    "Set JAX_TRACEBACK_FILTERING=off to see them."
)


def _is_shown(frame: FrameType) -> bool:
    name = frame.f_code.co_filename
    return not is_engine_file(name) and name != contextlib.__file__ and traceback_util.include_filename(name)


def hide_frames(error: BaseException | None) -> None:
    """For an error that is leaving the package. An outer part of it may yet need to know who raised it."""
    if not isinstance(error, Exception) or config.traceback_filtering.value == "off":
        return
    if any(is_engine_file(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(sys._getframe(2))):
        return
    if _shorten(error, set()) and not any(
        "JAX_TRACEBACK" in note for note in getattr(error, "__notes__", ())
    ):
        with contextlib.suppress(AttributeError):  # a frozen dataclass
            error.add_note(_NOTE)


def _shorten(error: BaseException | None, seen: set[int]) -> bool:
    if error is None or id(error) in seen or type(error).__name__ == "UnfilteredStackTrace":
        return False
    seen.add(id(error))
    steps, step = [], error.__traceback__
    while step is not None:
        steps.append(step)
        step = step.tb_next
    shown = [each for each in steps if _is_shown(each.tb_frame)]
    for each in reversed(shown):
        step = TracebackType(step, each.tb_frame, each.tb_lasti, each.tb_lineno)
    error.with_traceback(step)
    _shorten(error.__cause__ or error.__context__, seen)
    return len(shown) < len(steps)


def boundary(fn: F) -> F:
    """Decorator for a function that users call, and that calls theirs."""

    @functools.wraps(fn)
    def hiding_frames(*args: Any, **kwargs: Any) -> Any:
        try:
            return fn(*args, **kwargs)
        except Exception as error:
            hide_frames(error)
            raise

    return cast(F, hiding_frames)
