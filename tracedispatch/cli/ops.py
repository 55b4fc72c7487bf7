"""`tracedispatch ops`."""

from __future__ import annotations

import difflib
import fnmatch
from argparse import Namespace

from tracedispatch.cli import UsageError, import_users
from tracedispatch.dispatch.dispatcher import all_operators
from tracedispatch.dispatch.operator import Operator

_MOST_TABLES = 3


def run(options: Namespace) -> None:
    for module in options.imports:
        import_users(module)
    operators, pattern = dict(sorted(all_operators().items())), options.pattern
    short = lambda name: name.partition("::")[2]
    names = [
        name for name in operators if any(fnmatch.fnmatchcase(each, pattern) for each in (name, short(name)))
    ]
    names = names or [name for name in operators if pattern in name]
    if not names:
        nearest = difflib.get_close_matches(short(pattern) or pattern, map(short, operators))
        raise UsageError(
            f"no operator matches {pattern!r}." + f" The nearest are {', '.join(nearest)}." * bool(nearest)
        )
    if options.tables or len(names) <= _MOST_TABLES:
        print("\n\n".join(repr(operators[name].dispatch_table()) for name in names))
    else:
        print("\n".join(f"{name:<40} {_summary(operators[name])}" for name in names))


def _summary(op: Operator) -> str:
    own = {
        entry: f"decomposition at {entry.where}"
        if entry.kind == "decomposition"
        else f"{key.name} kernel at {entry.where}"
        for key, entries in op.dispatch_table().items()
        for entry in entries
        if entry.kind != "fallback"
    }
    return "; ".join(own.values()) or "JAX's own rules"
