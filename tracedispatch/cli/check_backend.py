"""`tracedispatch check-backend`."""

from __future__ import annotations

from argparse import Namespace

from tracedispatch.backends.registry.backend import find_backend
from tracedispatch.cli import UsageError, import_users
from tracedispatch.tools.conformance import check_backend


def run(options: Namespace) -> int:
    for module in options.imports:
        import_users(module)
    try:
        find_backend(options.name)
    except (ValueError, TypeError, ImportError) as error:
        raise UsageError(str(error)) from None
    print(report := check_backend(options.name))
    return 0 if report.ok else 1
