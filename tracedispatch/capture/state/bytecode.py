"""What each line of a function does with the values that it names, such as reading `config.sizes["width"]`.

The instructions are run on a stack of expressions. At a jump, and at any instruction that is not known here,
all on that stack *escapes*: any part of it may then be read or changed. So a new version of Python can only
make the result less exact.
"""

from __future__ import annotations

import collections
import dis
import re
import sys
import weakref
from collections.abc import Iterator
from types import CodeType
from typing import Any, Literal, NamedTuple

from tracedispatch._util.lru import LRU
from tracedispatch.capture.state.expressions import Call, Constant, Expression, Name, Operation, Part
from tracedispatch.capture.state.trust import QUERY_NAMES, REFLECTING

Step = tuple[str, Any]
"""An attribute `(".", name)`, an item `("[]", key)`, or `("get", key)` for a call of `.get(key)`."""
Action = Literal["escape", "test", "store", "add", "tally", "append"]
"""To "test" a value is to look only at which object it is. To "add" is to count it up, and to "tally" is to
count up an item of it whose key is not written out. A path that ends in "append" ends in that method."""


class Use(NamedTuple):
    root: Literal["global", "cell", "module", "any"]
    """With "any", the path starts at a local or a result, which may be any object that has escaped."""
    path: tuple[Step, ...]
    action: Action


class Probe(NamedTuple):
    """An operation whose meaning depends on its operands, which are looked at just before it runs."""

    kind: Literal["reflect", "query", "type", "key", "invert", "combine", "array method", "operator"]
    name: str
    operands: tuple[Expression, ...] | None
    """None if the function is handed on, and not called here."""


class Line:
    def __init__(self) -> None:
        self.uses: dict[Use, None] = {}
        self.attributes: list[tuple[str, Expression]] = []
        """Each that it takes, with what it is taken of."""
        self.probes: list[Probe] = []
        self.arithmetic: list[Probe] = []
        """The operations that mean one thing for a Python bool and another for an array of one."""


_APPENDING = frozenset({"append", "appendleft", "extend"})
_FORMATTING = frozenset({"format", "format_map"})
_OPERATORS = frozenset({"invert", "inv", "add", "iadd", "mul", "imul"})
_ARRAY_METHODS = frozenset(
    "astype shape dtype ndim size sum any all reshape item T at mean max min squeeze ravel flatten".split()
)
_IDLE = frozenset(
    "EXTENDED_ARG NOP PRECALL PUSH_NULL KW_NAMES RESUME NOT_TAKEN MAKE_CELL COPY_FREE_VARS".split()
)
_MAKING_ONE = (
    *("BUILD_", "UNARY_", "FORMAT_", "CONVERT_VALUE", "BINARY_SLICE", "CONTAINS_OP", "TO_BOOL"),
    *("LOAD_CLOSURE", "LOAD_COMMON_CONSTANT", "MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE"),
)


class _Sum(NamedTuple):
    """The result of `target += ...`. If it is only stored in the target, the target's value is not needed."""

    target: Expression


class _Tuple(NamedTuple):
    items: list[Any]


class _TypeOf(NamedTuple):
    """The result of `type(value)`. If it is only shown, nothing hangs on it."""

    value: Any


def _public(value: Any) -> Expression:
    return None if type(value) in (_Sum, _Tuple, _TypeOf) else value  # type: ignore[no-any-return]


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if type(value) is tuple else (value,)


def _last_name(value: Any) -> Any:
    if type(value) is Name and value.kind != "local":
        return value.name
    return value.key if type(value) is Part and value.kind == "." else None


def _is_attributes(value: Any) -> bool:
    return type(value) is Part and _last_name(value) == "__dict__"


class _Reader:
    def __init__(self, code: CodeType) -> None:
        self.lines: dict[int, Line] = collections.defaultdict(Line)
        self._code, self._stack, self._line = code, list[Any](), code.co_firstlineno
        steps = [*dis.get_instructions(code)]
        line_of = lambda step: (step.positions and step.positions.lineno) or code.co_firstlineno
        self._stores: dict[str, set[int]] = collections.defaultdict(set)
        for step in steps:
            if step.opname.startswith(("STORE_FAST", "STORE_DEREF", "STORE_GLOBAL")):
                for name in _as_tuple(step.argval)[: 1 if "LOAD" in step.opname else 2]:
                    self._stores[name].add(line_of(step))
        self._imported, imports = _imports_in(steps, code)
        handlers = {each.target for each in dis.Bytecode(code).exception_entries}  # type: ignore[attr-defined]
        for step in steps:
            if step.is_jump_target or step.offset in handlers:
                self._flush()
            self._line = line_of(step)
            if step.opname not in _IDLE and step.offset not in imports:
                self._run(step)
        self._flush()

    def _pop(self, count: int) -> list[Any]:
        """What was pushed before the last flush is unknown."""
        return [self._stack.pop() if self._stack else None for _ in range(count)][::-1]

    def _flush(self) -> None:
        self._escape(*self._pop(len(self._stack)))

    def _escape(self, *values: Any) -> None:
        for value in values:
            self._use(value, "escape")

    def _name(self, kind: Any, name: str) -> Any:
        if kind == "local" and name in self._imported:
            module, *attribute = self._imported[name]
            value = Name("module", module, self._line, True, True)
            return Part(value, ".", attribute[0], self._line) if attribute else value
        stores = self._stores.get(name, ())
        return Name(kind, name, self._line, self._line not in stores, not stores)

    def _probe(self, kind: Any, name: str, operands: Any) -> None:
        known = None if operands is None else tuple(map(_public, operands))
        line = self.lines[self._line]
        (line.probes if kind in ("reflect", "query", "type", "key") else line.arithmetic).append(
            Probe(kind, name, known)
        )

    def _use(self, value: Any, action: Action, *, is_called: bool = False) -> None:
        if type(value) is _Sum:
            return self._use(value.target, "escape")
        if type(value) is _TypeOf:
            return self._probe("type", "type", [value.value])
        if type(value) is _Tuple:
            for item in value.items:
                self._use(item, "test" if action == "test" else "escape")
        if type(value) not in (Name, Part):
            return None
        if action == "escape" and not is_called:
            self._handed_on(value)
        if action == "escape" and type(value) is Part and _last_name(value) in _APPENDING:
            action = "append"
        return self._emit(value, action, value.line)

    def _emit(self, value: Any, action: Action, line: int) -> None:
        path: list[Step] = []
        while type(value) is Part:
            if type(value.key) is Constant or value.kind == ".":
                path.insert(0, (value.kind, value.key if value.kind == "." else value.key.value))
            else:  # any item may be meant
                self._note(path, action, line)
                path, action = [], "tally" if action == "add" and not path else "escape"
            value = value.of
        if type(value) is Name and value.kind != "local":
            self.lines[line].uses[Use(value.kind, (("[]", value.name), *path), action)] = None
        if type(value) is not Name or value.kind in (
            "local",
            "cell",
        ):  # a cell may be a running function's local
            self._note(path, action, line)

    def _note(self, path: list[Step], action: Action, line: int) -> None:
        if loose := from_first_attribute(tuple(path)):
            self.lines[line].uses[Use("any", loose, action)] = None

    def _handed_on(self, value: Any) -> None:
        if (name := _last_name(value)) == "get" and _is_attributes(getattr(value, "of", None)):
            self._handed_on(value.of)
        elif _is_attributes(value):
            self._probe("reflect", name, (value.of,))
        elif name in _FORMATTING and type(value) is Part:
            self._probe("reflect", "format", (value.of,))
        elif name in REFLECTING:
            self._probe("reflect", name, None)
        elif name in QUERY_NAMES and type(value) is Part:
            self._probe("query", name, (value.of, None))
        elif name == "type" and type(value) is Name:
            self._probe("type", name, None)
        elif name in _OPERATORS:
            self._probe("operator", name, (value,))

    def _part(self, of: Any, kind: Any, key: Any) -> Part:
        if _public(of) is None:
            self._escape(None if type(of) is _TypeOf and key == "__name__" else of)
            of = None
        if _is_attributes(of) and kind != ".":
            self._probe("reflect", "getattr", (of.of, key))
        elif _is_attributes(of) and key != "get":
            self._handed_on(of)
        if kind != "[]":
            self.lines[self._line].attributes.append((key if kind == "." else "get", of))
        if kind != "." and not (type(key) is Constant and type(key.value) in (str, int)):
            self._escape(key)
            self._probe("key", kind, [key])
            key = Operation("key", (_public(key),))
        return Part(of, kind, key, of.line if type(of) in (Name, Part) else self._line)

    def _store(self, target: Name | Part, value: Any) -> None:
        old: Any = value.target if type(value) is _Sum else None
        is_same = type(old) is type(target) and (
            old[:2] == target[:2] if type(old) is Name else old[0] is target[0]
        )
        if is_same:
            return self._use(old, "add")
        self._escape(value)
        return self._use(target, "store")

    def _call(self, fn: Any, args: list[Any]) -> Any:
        name = _last_name(fn)
        receiver = fn.of if type(fn) is Part else None
        if name in ("isinstance", "issubclass") and receiver is None and len(args) == 2:
            self._use(args[1], "test")
            args = args[:1]
        elif name in _FORMATTING and type(fn) is Part:
            self._probe("reflect", "format", (receiver,))
        elif name in REFLECTING:
            self._probe("reflect", name, args)
        elif name == "type" and receiver is None and len(args) == 1:
            self._escape(*args)
            return _TypeOf(args[0])
        elif name in _OPERATORS:
            self._probe("operator", name, (fn, *args))
        if name in QUERY_NAMES and type(fn) is Part:
            self._probe("query", name, (receiver, *args))
        if name == "get" and type(fn) is Part and 1 <= len(args) <= 2:
            self._escape(*args[1:], Part(None, ".", name, fn.line))
            return self._part(receiver, "get", args[0])
        self._use(fn, "escape", is_called=True)
        self._escape(*(each for each in args if name != "print" or type(each) is not _TypeOf))
        return Call(_public(fn))

    def _run(self, step: dis.Instruction) -> None:
        op, name, push = step.opname, step.argval, self._stack.append
        if op in ("LOAD_CONST", "LOAD_SMALL_INT") or (
            op == "LOAD_COMMON_CONSTANT" and sys.version_info >= (3, 15)
        ):
            push(Constant(name))
        elif op.startswith(("LOAD_FAST", "STORE_FAST")):
            for kind, each in zip(re.findall("LOAD|STORE", op), _as_tuple(name)):
                push(self._name("local", each)) if kind == "LOAD" else self._escape(*self._pop(1))
        elif (
            op.endswith(("_GLOBAL", "_DEREF"))
            and op.count("_") == 1
            and op.startswith(("LOAD", "STORE", "DEL"))
        ):
            kind = "global" if "GLOBAL" in op else "cell" if name in self._code.co_freevars else "local"
            place = self._name(kind, name)
            push(place) if op.startswith("LOAD") else self._store(
                place, self._pop(1)[0] if "STORE" in op else None
            )
        elif op in ("LOAD_ATTR", "LOAD_METHOD"):
            push(part := self._part(self._pop(1)[0], ".", name))
            if name in _ARRAY_METHODS:
                self._probe("array method", name, (part.of,))
        elif op in ("STORE_ATTR", "DELETE_ATTR"):
            *value, of = self._pop(1 + (op == "STORE_ATTR"))
            self._store(self._part(of, ".", name), value[0] if value else None)
        elif op == "BINARY_SUBSCR" or (op == "BINARY_OP" and step.argrepr == "[]"):
            of, key = self._pop(2)
            push(self._part(of, "[]", key))
        elif op in ("STORE_SUBSCR", "DELETE_SUBSCR"):
            *value, of, key = self._pop(2 + (op == "STORE_SUBSCR"))
            self._store(self._part(of, "[]", key), value[0] if value else None)
        elif op in ("CALL", "CALL_KW"):
            fn, *args = self._pop(step.argval + 1 + (op == "CALL_KW"))
            push(self._call(fn, args[: step.argval]))
        elif op in ("COPY", "SWAP") and len(self._stack) >= name:
            stack = self._stack
            if op == "COPY":
                push(stack[-name])
            else:
                stack[-1], stack[-name] = stack[-name], stack[-1]
        elif op == "BUILD_TUPLE":
            push(_Tuple(self._pop(name)))
        elif op in ("BINARY_OP", "COMPARE_OP", "IS_OP") or op.startswith(_MAKING_ONE):
            push(self._operation(step, self._pop(1 - dis.stack_effect(step.opcode, step.arg))))
        else:
            self._other(step)

    def _operation(self, step: dis.Instruction, operands: list[Any]) -> Any:
        symbol = step.argrepr if step.opname == "BINARY_OP" else step.opname
        if symbol in ("+", "+=", "*", "*=", "UNARY_INVERT"):
            self._probe("invert" if len(operands) == 1 else "combine", symbol, operands)
        if symbol == "CONTAINS_OP":
            self._probe("key", "in", operands[:1])
            if _is_attributes(operands[1]):
                operands[1] = self._part(operands[1], "[]", operands[0])
        if symbol in ("+=", "-=") and type(operands[0]) in (Name, Part):
            self._escape(operands[1])
            return _Sum(operands[0])
        if symbol == "IS_OP" and any(
            type(each) is Constant and type(each.value) is bool for each in operands
        ):
            self._probe("type", "is", [each for each in operands if type(each) is not Constant])
        for each in operands:
            if type(each) is not _TypeOf or not symbol.startswith("FORMAT_"):
                self._use(each, "test" if symbol == "IS_OP" else "escape")
        return Operation(symbol, tuple(map(_public, operands)))

    def _other(self, step: dis.Instruction) -> None:
        op, name = step.opname, step.argval
        if op.endswith("_NONE") and "JUMP" in op:
            self._use(self._pop(1)[0], "test")
        elif op == "IMPORT_NAME":
            level = self._pop(2)[0]
            dots = "." * (level.value if type(level) is Constant else 0)
            self._escape(*(self._name("module", dots + each) for each in {name, name.partition(".")[0]}))
        elif op == "MATCH_CLASS":
            self._probe("reflect", "match", None)
        elif step.opcode in dis.hasname:
            self._escape(self._part(None, ".", name))
            if op not in ("LOAD_SUPER_ATTR", "IMPORT_FROM"):
                self._escape(self._name("global", name))
        elif step.opcode in dis.hasfree:
            self._escape(self._name("cell", name))
        self._flush()
        if op == "LOAD_SUPER_ATTR":
            self._stack.append(Part(None, ".", name, self._line))


def _imports_in(steps: list[dis.Instruction], code: CodeType) -> tuple[dict[str, tuple[str, ...]], set[int]]:
    """The locals that only imports assign, each with its module and attribute, and those imports' offsets.

    Such a local is as good as a global. Otherwise all of `torch` would escape for one `isinstance`.
    """
    steps, statements = [step for step in steps if step.opname != "EXTENDED_ARG"], []
    for at, step in enumerate(steps):
        if step.opname == "IMPORT_NAME" and type(level := steps[at - 2].argval) is int:
            names = steps[at - 1].argval
            shape = ["IMPORT_FROM", "STORE_FAST"] * len(names) + ["POP_TOP"] if names else ["STORE_FAST"]
            if [each.opname for each in steps[at + 1 : at + 1 + len(shape)]] == shape:
                meant = [("." * level + step.argval, name) for name in names or ()]
                targets = [
                    each for each in steps[at + 1 : at + 1 + len(shape)] if each.opname == "STORE_FAST"
                ]
                pairs = [*zip(targets, meant or [(step.argval.partition(".")[0],)])]
                statements.append((steps[at - 2 : at + 1 + len(shape)], pairs))
    meanings: dict[str, set[Any]] = collections.defaultdict(set)
    known = {target.offset: meaning for _, pairs in statements for target, meaning in pairs}
    for step in steps:
        for name in _as_tuple(step.argval) if step.opname.startswith("STORE_FAST") else ():
            meanings[name].add(known.get(step.offset))
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    is_sure = lambda name: len(meanings[name]) == 1 and name not in parameters
    plain = [(run, pairs) for run, pairs in statements if all(is_sure(each.argval) for each, _ in pairs)]
    imported = {target.argval: meaning for _, pairs in plain for target, meaning in pairs}
    return imported, {step.offset for run, _ in plain for step in run}


def from_first_attribute(path: tuple[Step, ...]) -> tuple[Step, ...]:
    """The items of a container that has escaped have escaped too, so only attributes tell anything more."""
    return next((path[at:] for at, (kind, _) in enumerate(path) if kind == "."), ())


_known: LRU[tuple[CodeType, dict[int, Line]]] = LRU(8192)


_originals: dict[int, CodeType] = {}


def note_copy(copy: CodeType, original: CodeType) -> bool:
    """Have code with hooks in it count as the code that it was made from. False if their functions differ."""
    copies, originals = ([code for code, _ in nested_code(each)] for each in (copy, original))
    if [each.co_firstlineno for each in copies[1:]] != [each.co_firstlineno for each in originals[1:]]:
        return False
    for new, old in zip(copies, originals):
        _originals[id(new)] = old
        weakref.finalize(new, _originals.pop, id(new))
    return True


def original_of(code: CodeType) -> CodeType:
    return _originals.get(id(code), code)


def lines_of(code: CodeType) -> dict[int, Line]:
    """By their numbers. Nested functions have their own."""
    return _known.get_or_make(id(code), lambda: (code, dict(_Reader(code).lines)))[1]


def nested_code(
    code: CodeType, free: frozenset[str] | None = None
) -> Iterator[tuple[CodeType, frozenset[str]]]:
    """A function's code and that of the functions in it, each with the names that mean its closure there."""
    yield code, (free := frozenset(code.co_freevars) if free is None else free.intersection(code.co_freevars))
    for inner in code.co_consts:
        if type(inner) is CodeType:
            yield from nested_code(inner, free)
