"""A YAML file as nodes that know their lines. No object is built from it, so no tag can run anything."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import yaml

from tracedispatch.display.reports import printable

MAX_BYTES = 5_000_000
_MAX_DEPTH = 16
_MAX_NODES = 100_000
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

Problem = tuple[int | None, str]
"""A line, and what is wrong there."""


class BackendFileError(ValueError):
    """All that is wrong with a file, a line of text for each problem."""

    def __init__(self, path: Path, problems: Sequence[Problem]) -> None:
        lines = (f"{path}{f':{line}' if line else ''}: {printable(cause)}" for line, cause in problems)
        super().__init__("\n".join(lines))


def load(path: Path) -> yaml.Node | None:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BackendFileError(path, [(None, f"cannot be read: {error.strerror}")]) from None
    if len(data) > MAX_BYTES:
        raise BackendFileError(path, [(None, "is larger than 5 MB, which no backend file needs")])
    try:
        if excess := _excess(data):
            raise BackendFileError(path, [excess])
        return yaml.compose(data, _Loader)  # type: ignore[no-any-return]
    except yaml.MarkedYAMLError as error:
        mark, cause = error.problem_mark, ", ".join(filter(None, (error.context, error.problem)))
        raise BackendFileError(
            path, [(mark.line + 1 if mark else None, f"is not valid YAML: {cause}")]
        ) from None
    except yaml.reader.ReaderError as error:
        cause = f"is not text in UTF-8, or in UTF-16 with a byte order mark: {error.reason}"
        raise BackendFileError(path, [(data.count(b"\n", 0, error.position) + 1, cause)]) from None


def _excess(data: bytes) -> Problem | None:
    """Read the file as a flat stream, and count each alias as all that it stands for."""
    opened: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    count = 0
    for event in yaml.parse(data, _Loader):
        line = event.start_mark.line + 1 if event.start_mark else None
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                return line, "has an alias within the value that it stands for"
            count += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = (count := count + 1) - before
        elif isinstance(event, yaml.ScalarEvent):
            count += 1
        if len(opened) > _MAX_DEPTH:
            return line, f"is nested more than {_MAX_DEPTH} deep"
        if count > _MAX_NODES:
            return line, f"has more than {_MAX_NODES:,} values, counting those that aliases stand for"
    return None
