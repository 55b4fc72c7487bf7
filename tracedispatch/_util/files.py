"""Writing a file whole or not at all."""

from __future__ import annotations

import tempfile
from pathlib import Path


def write_at_once(path: Path, text: str) -> None:
    """Whoever reads the file gets the old one or the new one, even after an interruption."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        (draft := Path(folder) / path.name).write_text(text, "utf-8")
        draft.replace(path)
