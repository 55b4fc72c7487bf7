"""Choosing modules by globs of their paths."""

from __future__ import annotations

import difflib
import fnmatch
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any


def read_globs(modules: Any) -> tuple[str, ...]:
    globs = (modules,) if isinstance(modules, str) else modules
    if not isinstance(globs, (tuple, list)) or not globs or not all(isinstance(g, str) for g in globs):
        raise TypeError(f'modules must be a glob such as "blocks/*/mlp", or a list of them, got {modules!r}.')
    return tuple(glob.strip("/") for glob in globs)


def is_under(path: str, glob: str) -> bool:
    """Whether `glob` matches a module's path, or that of a module around it."""
    return not glob or fnmatch.fnmatchcase(path, glob) or fnmatch.fnmatchcase(path, glob + "/*")


def is_at(path: str, glob: str) -> bool:
    """Whether `glob` matches this very module. `*` stays within one name, and `**` is any number of names."""
    return path == glob or _spells(path.split("/") if path else [], glob.split("/"))


def _spells(names: Sequence[str], globs: Sequence[str]) -> bool:
    if not globs:
        return not names
    if globs[0] == "**":
        return any(_spells(names[start:], globs[1:]) for start in range(len(names) + 1))
    return bool(names) and fnmatch.fnmatchcase(names[0], globs[0]) and _spells(names[1:], globs[1:])


def unmatched(globs: Iterable[str], paths: Collection[str], matches: Callable[[str, str], bool]) -> list[str]:
    return [glob for glob in globs if not any(matches(path, glob) for path in paths)]


def nearest(glob: str, paths: Collection[str]) -> str:
    """A sentence on what may have been meant."""
    near = difflib.get_close_matches(glob, {*paths} - {""}, n=5, cutoff=0)
    return f"The nearest paths are {', '.join(near)}." if near else "No module ran at all."


def check_globs(globs: Iterable[str], paths: Collection[str], matches: Callable[[str, str], bool]) -> None:
    for glob in unmatched(globs, paths, matches):
        raise ValueError(f"No module matches {glob!r}. {nearest(glob, paths)}")
