"""Writing a file whole or not at all."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Gives a file to write, which takes the place of `path` if the block ends without an error.

    Whoever reads `path` gets the old file or the new one, even after an interruption.
    """
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        yield (draft := Path(folder) / path.name)
        draft.replace(path)


def write_at_once(path: Path, text: str) -> None:
    with drafting(path) as draft:
        draft.write_text(text, "utf-8")
