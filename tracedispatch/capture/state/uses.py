"""What a function's bytecode does with the names in it, such as reading `config.sizes["width"]`."""

from __future__ import annotations

import dis
import itertools
from collections.abc import Collection, Iterator, Sequence
from types import CodeType
from typing import Any

from tracedispatch._util.lru import LRU

Site = tuple[str, str, int]
"""A file, a function in it, and a line."""

ANY_NAME = "*"
"""Stands for the attributes that code finds by reflection."""

_REFLECTING = frozenset(
    "getattr hasattr setattr delattr vars dir __dict__ __getattribute__ asdict astuple fields attrgetter "
    "methodcaller getmembers format_map dumps".split()
)
_ATTRIBUTE = frozenset({"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"})
_GLOBAL = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"})
_CELL = frozenset({"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"})
_CONSTANT = frozenset({"LOAD_CONST", "LOAD_SMALL_INT"})
_IDLE = frozenset({"EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL"})
_APPENDING = frozenset({"append", "appendleft", "extend"})
_VIEWS = frozenset({"keys", "values", "items"})


class Use:
    """All that code does with one value, and with the parts of it that it names."""

    __slots__ = (
        "_whole",
        "adds",
        "attributes",
        "escapes",
        "is_shown",
        "items",
        "loads",
        "lookups",
        "stores",
        "tallies",
    )

    def __init__(self, *, escapes: bool = False, adds: bool = False) -> None:
        self.attributes: dict[str, Use] = {}
        self.items: dict[Any, Use] = {}
        self.lookups: dict[Any, Use] = {}
        """The keys that it gives to `.get`."""
        self.escapes = escapes
        """Whether the value is handed on, to a call, an operator or a local, where any of it may be read."""
        self.adds = adds
        """Whether it is counted up or appended to. That alone has no bearing on a result."""
        self.tallies = False
        """Whether items of it are counted up, under keys that are not written out."""
        self.is_shown = False
        """Whether it is made into text, which may tell any of its attributes."""
        self.loads: set[Site] = set()
        self.stores: set[Site] = set()
        self._whole: Use | None = None

    @property
    def reads(self) -> bool:
        return bool(self.escapes or self.attributes or self.items or self.lookups)

    @property
    def whole(self) -> Use:
        """This use, for a value of which any part may be read."""
        if self._whole is None:
            self._whole = Use(escapes=True)
            self._whole.loads, self._whole.stores = self.loads, self.stores
        return self._whole

    def all_attributes(self) -> Iterator[tuple[str, Use]]:
        """At any depth."""
        yield from self.attributes.items()
        for inner in (*self.attributes.values(), *self.items.values()):
            yield from inner.all_attributes()


def _part(parts: dict[Any, Use], key: Any) -> Use:
    return parts.get(key) or parts.setdefault(key, Use())


class Uses:
    """The uses in a function and in those nested in it."""

    def __init__(self, code: CodeType) -> None:
        self.globals: dict[str, Use] = {}
        self.cells: dict[str, Use] = {}
        self.loose: dict[str, Use] = {}
        """The attributes that it takes of locals and of results. Any object that has escaped may be meant."""
        self.imports: list[tuple[str, int]] = []
        """Each module's name, and the number of dots before it."""
        self.iterates = False
        """Whether it may go through a dict."""
        self.codes: list[CodeType] = []
        self._scan(code, code.co_freevars)

    def _scan(self, code: CodeType, free: Collection[str]) -> None:
        self.codes.append(code)
        steps = [each for each in dis.get_instructions(code) if each.opname not in _IDLE]
        added = _targets_of_addition(steps)
        tallies = _tallies(steps, added)
        use: Use | None = None  # of the value on top of the stack, if it has a name
        is_loose, resume = False, 0
        for at, step in enumerate(steps):
            if at < resume:
                continue
            op, name, ahead = step.opname, step.argval, steps[at + 1 : at + 4]
            site = code.co_filename, code.co_qualname, (step.positions and step.positions.lineno) or 0
            if op == "COPY" and ahead[0].opname in _ATTRIBUTE and ahead[0].positions in added:
                continue
            if use is not None and (skipped := _take_item(use, step, ahead, added, site)):
                resume, use = at + skipped[0], skipped[1]
                continue
            if use is not None and at - 1 in tallies:
                use.adds = use.tallies = True
                use.stores.add(site)
                use = None
            if op in ("STORE_ATTR", "DELETE_ATTR"):
                if step.positions not in added:
                    _part(self.loose, name).stores.add(site)
                    if use is not None:
                        use.escapes |= is_loose
                        _part(use.attributes, name).stores.add(site)
                use = None
                continue
            parts = None
            if op in _ATTRIBUTE:
                self.iterates |= name in _VIEWS
                if use is not None and _take_method(use, name, ahead, site):
                    use = None
                if use is not None and not is_loose:
                    parts, use = use.attributes, None
                else:
                    parts, is_loose = self.loose, True
            elif op in _GLOBAL or (op in _CELL and name in free):
                parts, is_loose = self.globals if op in _GLOBAL else self.cells, False
            elif op in ("STORE_GLOBAL", "DELETE_GLOBAL") and step.positions not in added:
                _part(self.globals, name).stores.add(site)
            elif op in ("STORE_DEREF", "DELETE_DEREF") and name in free and step.positions not in added:
                _part(self.cells, name).stores.add(site)
            elif op == "IMPORT_NAME":
                self.imports.append((name, steps[at - 2].argval))
            elif op == "GET_ITER":
                self.iterates |= steps[at - 1].opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
            if op == "MATCH_CLASS" or (parts is not None and name in _REFLECTING):
                self._note_loose(_reflected(steps, at), site)
            if use is not None:
                use.escapes = True
                use.is_shown |= op.startswith(("FORMAT_", "CONVERT_VALUE"))
                use.is_shown |= steps[at - 2].argval in ("str", "repr")
            use = None if parts is None else _load(_part(parts, name), step, added, site)
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                self._scan(inner, set(free).intersection(inner.co_freevars))

    def _note_loose(self, name: str, site: Site) -> None:
        use = _part(self.loose, name)
        use.escapes = True
        use.loads.add(site)


def _targets_of_addition(steps: Sequence[dis.Instruction]) -> set[Any]:
    """Where in the source `+=` and `-=` have their left sides. The load and the store are both put there."""
    kept = [step for step in steps if step.opname != "SWAP"]
    stores = (after for step, after in itertools.pairwise(kept) if step.argrepr in ("+=", "-="))
    return {step.positions for step in stores if step.positions and step.positions.col_offset is not None}


def _tallies(steps: Sequence[dis.Instruction], added: Collection[Any]) -> set[int]:
    """For each `container[key] += ...`, the step that loads the container: the last to begin there."""
    start = lambda step: step.positions and (step.positions.lineno, step.positions.col_offset)
    found = set()
    for at, step in enumerate(steps):
        if _is_subscript(step) and step.positions in added:
            earlier = (each for each in range(at - 1, -1, -1) if steps[each].positions != step.positions)
            found.add(next((each for each in earlier if start(steps[each]) == start(step)), -2))
    return found


def _load(use: Use, step: dis.Instruction, added: Collection[Any], site: Site) -> Use | None:
    use.loads.add(site)
    if step.positions not in added:
        return use
    use.adds = True
    use.stores.add(site)
    return None


def _is_subscript(step: dis.Instruction) -> bool:
    return step.opname == "BINARY_SUBSCR" or (step.opname == "BINARY_OP" and step.argrepr == "[]")


def _take_item(
    use: Use, key: dis.Instruction, ahead: Sequence[dis.Instruction], added: Collection[Any], site: Site
) -> tuple[int, Use | None] | None:
    """If an item is taken or set here, the number of steps in that, and the item's use."""
    is_constant = key.opname in _CONSTANT and type(key.argval) in (str, int)
    if len(ahead) == 3 and ahead[0].opname == ahead[1].opname == "COPY" and ahead[2].positions in added:
        if is_constant:
            return 4, _load(_part(use.items, key.argval), ahead[2], added, site)
    elif is_constant and _is_subscript(ahead[0]):
        return 2, _load(_part(use.items, key.argval), ahead[0], (), site)
    elif is_constant and ahead[0].opname in ("STORE_SUBSCR", "DELETE_SUBSCR"):
        _part(use.items, key.argval).stores.add(site)
        return 2, None
    return None


def _take_method(use: Use, name: str, ahead: Sequence[dis.Instruction], site: Site) -> bool:
    """Notes the methods of containers that read little or nothing of them."""
    if name in _APPENDING:
        use.adds = True
        use.stores.add(site)
        return True
    shape = ["constant" if step.opname in _CONSTANT else step.opname for step in ahead]
    if name == "get" and (shape[:2] == ["constant", "CALL"] or shape == ["constant", "constant", "CALL"]):
        item = _part(use.lookups, ahead[0].argval)
        item.escapes = True
        item.loads.add(site)
        return True
    return False


def _reflected(steps: Sequence[dis.Instruction], at: int) -> str:
    """The attribute that the reflection at this step is after, if that is written out."""
    if steps[at].argval in ("getattr", "hasattr") and isinstance(steps[at + 1].argval, str):
        rest = [step for step in steps[at + 2 : at + 10] if step.opname != "LOAD_ATTR"]
        after = [step.opname for step in rest[1:3]]
        if after[:1] == ["CALL"] or (after[1:] == ["CALL"] and after[0].startswith("LOAD_")):
            return rest[0].argval if rest[0].opname == "LOAD_CONST" else ANY_NAME  # type: ignore[no-any-return]
    return ANY_NAME


_known: LRU[tuple[CodeType, Uses]] = LRU(4096)


def uses_in(code: CodeType) -> Uses:
    """By identity, since equal code may be in two files, or have two qualified names."""
    return _known.get_or_make(id(code), lambda: (code, Uses(code)))[1]
