"""A mode that prints each call."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Sequence
from typing import Any, TextIO

import jax

from tracedispatch._jax import core
from tracedispatch.dispatch.context import context
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.dispatch.values import type_of
from tracedispatch.display.reports import printable
from tracedispatch.modes.mode import Mode
from tracedispatch.modules.globs import check_globs, is_under, read_globs
from tracedispatch.tools.ranges import Range


class Logging(Mode):
    """A mode that prints each operator call with its types and your line, indented under its module.

    Args:
        ops: A glob for the operators to print, such as "dot*".
        modules: Globs for the modules to print.
        values: Whether to print the range of each result too.
    """

    module_paths = True

    def __init__(
        self,
        ops: str = "*",
        *,
        modules: str | Sequence[str] | None = None,
        values: bool = False,
        file: TextIO | None = None,
    ) -> None:
        self._ops, self._values, self._file = ops, values, file
        self._globs = () if modules is None else read_globs(modules)
        self._paths: set[str] = set()
        self._open: list[str] = []

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._open = []
        if exception[0] is None and self._paths:
            check_globs(self._globs, self._paths, is_under)

    def dispatch(self, op: Operator, args: tuple[Any, ...], params: Params) -> Any:
        out = op(*args, **params)
        where = context()
        self._paths.add(path := where.module)
        is_chosen = any(fnmatch.fnmatchcase(name, self._ops) for name in (op.name, op.schema.name))
        if not is_chosen or (self._globs and not any(is_under(path, glob) for glob in self._globs)):
            return out
        names = ["backward"] * (where.phase == "backward") + [*filter(None, path.split("/"))]
        shared = max(count for count in range(len(names) + 1) if names[:count] == self._open[:count])
        for depth, name in enumerate(names[shared:], shared):
            self._print(depth, f"{name}:")
        self._open = names
        operands = ", ".join(core.describe(type_of(array)) for array in op.pack(args, params)[0])
        results = ", ".join(map(self._describe, [out] if op.has_one_result else out))
        iterations = [f"iteration {', '.join(map(str, where.iteration))}"] if where.iteration else []
        notes = [
            *filter(None, [os.path.basename(where.source or "")]),
            *iterations,
            *["recomputed"] * where.recomputed,
        ]
        self._print(
            len(names), f"{op.name}({operands}) -> {results}" + f"  # {', '.join(notes)}" * bool(notes)
        )
        return out

    def _describe(self, value: Any) -> str:
        is_readable = self._values and isinstance(value, jax.Array) and not isinstance(value, core.Tracer)
        return str(Range.of(value)) if is_readable else core.describe(type_of(value))

    def _print(self, depth: int, text: str) -> None:
        print("  " * depth + printable(text), file=self._file)
