"""`td.context()`: where in the user's program the call being handled is."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Literal, NamedTuple

from tracedispatch._jax import source
from tracedispatch._jax.intercept import ENTRY_CODE
from tracedispatch.modules.paths import resolve

MARK = "td.excluding:"
"""Starts the name of a scope that carries `td.excluding` through JAX's transformations."""
REWRITTEN = "td.rewrite"
"""The name of the scope around what a user's rewrite has put in."""
RECOMPUTED = "rematted_computation"


class Position(NamedTuple):
    """What JAX forgets when it traces a body: the names around it, and the loops that it is in."""

    names: tuple[Any, ...] = ()
    iteration: tuple[int | None, ...] = ()


class _Thread(threading.local):
    position = Position()


_thread = _Thread()


@contextmanager
def _at(position: Position) -> Iterator[None]:
    before, _thread.position = _thread.position, position
    try:
        yield
    finally:
        _thread.position = before


def in_iteration(index: int | None) -> Any:
    """Within this scope, calls are in one more loop. Under tracing the index is None."""
    position = _thread.position
    return _at(position._replace(iteration=(*position.iteration, index)))


def from_here(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, keeping the present position when JAX traces it as a body, which starts an empty name stack."""
    position, names = _thread.position, source.current_names().stack

    def placed(*args: Any) -> Any:
        inner = source.current_names().stack
        # A custom derivative's functions may be called without a new name stack.
        outer = () if inner[: len(names)] == names else names
        with _at(position._replace(names=position.names + outer)):
            return fn(*args)

    return placed


class Context:
    """Where in the user's program an operator call is. The fields stay valid after the handler returns."""

    def __init__(self) -> None:
        position = _thread.position
        self._names = names_here()
        self._traceback = source.replayed_traceback()
        self._frames = _callers(sys._getframe())
        self.iteration = position.iteration
        """One index for each enclosing loop, outermost first. An index is None where the loop is traced."""

    @property
    def module(self) -> str:
        """The path of the module that made the call, such as "blocks/0/qkv". It is "" outside any.

        Linen modules and named scopes always appear. NNX modules need `module_paths = True` on the mode.
        """
        return path_in(self._names)

    @property
    def source(self) -> str | None:
        """The user's line, as "file:line". For the backward pass it is the forward line."""
        if line := source.user_line(self._traceback):
            return line
        return next((source.line_of(code, at) for code, at in self._frames if _is_users(code)), None)

    @property
    def phase(self) -> Literal["forward", "backward"]:
        return "backward" if "transpose" in source.transform_names(self._names) else "forward"

    @property
    def recomputed(self) -> bool:
        """Whether this is forward work that the backward pass does again, as under `jax.checkpoint`."""
        return RECOMPUTED in source.scope_names(self._names)

    def __repr__(self) -> str:
        fields = ("module", "source", "phase", "iteration")
        return f"Context({', '.join(f'{name}={getattr(self, name)!r}' for name in fields)})"


def path_in(stack: tuple[Any, ...]) -> str:
    """The module that a name stack spells. `einsum` names a scope for its subscripts, which is no module."""
    names = source.scope_names(stack)
    return resolve(
        [n for n in names if n not in (RECOMPUTED, REWRITTEN) and not n.startswith(MARK) and "->" not in n]
    )


def names_here() -> tuple[Any, ...]:
    return _thread.position.names + source.current_names().stack  # type: ignore[no-any-return]


def module_path(further: tuple[Any, ...]) -> str:
    """The module that a call would be in if it were made here, under these further names."""
    return path_in(names_here() + further)


def _is_users(code: Any) -> bool:
    return not source.is_library_file(code.co_filename)


def _callers(frame: FrameType | None) -> list[tuple[Any, int]]:
    """The frames that led to the dispatcher, innermost first: those of handlers are left out."""
    frames: list[tuple[Any, int]] = []
    while frame is not None:
        if frame.f_code is ENTRY_CODE:
            frames.clear()
        frames.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return frames


def context() -> Context:
    """In a mode's, kernel's or value's handler, return the module, line and phase of the current call."""
    return Context()
