"""Where in a PyTorch model an operator was called, and the error for what cannot be captured."""

from __future__ import annotations

from typing import Any, NamedTuple

from tracedispatch._jax.source import user_line


class UnsupportedTorchError(NotImplementedError):
    """A PyTorch module does something that `td.from_torch` cannot run, such as branching on a value."""


class Site(NamedTuple):
    """The module that made a call, by its dotted path, and the Python stack at that moment."""

    path: str = ""
    traceback: Any = None

    @property
    def line(self) -> str | None:
        return user_line(self.traceback)

    def __str__(self) -> str:
        module = f"the module {self.path!r}" if self.path else "the top module"
        return f"{module} ({self.line})" if self.line else module
