"""`tracedispatch gen-backend`."""

from __future__ import annotations

import sys
from argparse import Namespace
from pathlib import Path

from tracedispatch.backends.codegen import generate
from tracedispatch.backends.codegen.document import BackendFileError
from tracedispatch.backends.codegen.implementation import check_implementation
from tracedispatch.backends.codegen.reader import read_backend_file
from tracedispatch.cli import UsageError


def run(options: Namespace) -> None:
    source, folder = Path(options.source_yaml), Path(options.output_dir)
    try:
        file = read_backend_file(source, skip_unknown=options.skip_unknown)
        if file.warnings:
            print(
                BackendFileError(source, [(line, f"skipped: {cause}") for line, cause in file.warnings]),
                file=sys.stderr,
            )
        if options.impl_path is not None:
            check_implementation(file, Path(options.impl_path))
        texts = generate.plan(file, folder, on_import=options.register == "import")
        if not options.dry_run:
            generate.write(texts, folder)
    except BackendFileError as error:
        raise UsageError(f"nothing was written.\n{error}") from None
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error}") from None
    for path in texts:
        print(f"{'would write' if options.dry_run else 'wrote'} {path}")
