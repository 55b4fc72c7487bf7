"""`tracedispatch bench`."""

from __future__ import annotations

from argparse import Namespace

from tracedispatch.bench.runner import environment, format_result, measure
from tracedispatch.bench.suite import ROWS
from tracedispatch.cli import UsageError


def run(options: Namespace) -> None:
    if unknown := [name for name in options.rows if name not in ROWS]:
        raise UsageError(f"there is no row {unknown[0]!r}. The rows are {', '.join(ROWS)}.")
    rows = [ROWS[name] for name in options.rows or ROWS]
    if options.list:
        print("\n".join(f"{row.name:<22} {row.description}" for row in rows))
        return
    print(f"{environment()}. {options.rounds} rounds, contenders in turn.")
    for row in rows:
        print(f"\n{row.name}: {row.description}", flush=True)
        print("\n".join(format_result(measure(row.build(), options.rounds))), flush=True)
