"""Operator signatures, in the grammar of PyTorch's schemas."""

from __future__ import annotations

import ast
import dataclasses
import math
import re
from typing import Any, NoReturn

_TYPES = frozenset(
    {
        *("Tensor", "int", "SymInt", "float", "SymFloat", "bool", "SymBool", "complex", "str", "Scalar"),
        *("ScalarType", "Layout", "Device", "DeviceIndex", "MemoryFormat", "Generator", "Storage", "Stream"),
        *("Dimname", "QScheme", "Any", "None", "NoneType"),
    }
)
_GENERICS = {"Dict": 2, "Future": 1, "RRef": 1, "Await": 1}
_TOKEN = re.compile(
    r"""\s*(?P<token>
        (?P<number>[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?j?|-inf\b)
      | (?P<name>[A-Za-z_][A-Za-z_0-9]*)
      | (?P<string>"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')
      | \.\.\.|->|::|\S
    )""",
    re.VERBOSE | re.ASCII,
)
_MAX_DEPTH = 32
_MAX_LENGTH = 5_000


class SchemaError(ValueError):
    """A schema that cannot be parsed. `column` counts from 1."""

    def __init__(self, problem: str, text: str, column: int) -> None:
        line = re.sub(r"\s", " ", text)
        super().__init__(f"{problem} at column {column} of this schema:\n  {line}\n  {' ' * (column - 1)}^")
        self.column = column


@dataclasses.dataclass(frozen=True)
class Argument:
    """One argument or result of a schema. `default` is its canonical text, or None if there is no default."""

    type: str
    name: str | None = None
    default: str | None = None
    keyword_only: bool = False

    @property
    def holds_arrays(self) -> bool:
        return "Tensor" in self.type

    @property
    def mutated(self) -> bool:
        return "!" in self.type

    @property
    def optional(self) -> bool:
        return self.type.endswith("?")

    @property
    def is_list(self) -> bool:
        return "[" in self.type

    @property
    def default_value(self) -> Any:
        """The default as a Python value. Lists are tuples, and a bare word such as `Mean` is a string."""
        assert self.default is not None
        value = _value(self.default)
        size = re.search(r"\[(\d+)\]\??$", self.type)
        if size and value is not None and not isinstance(value, tuple):
            return (value,) * int(size[1])  # `int[2] stride=1` is (1, 1)
        return float(value) if self.type.rstrip("?") == "float" and type(value) is int else value

    def __str__(self) -> str:
        named = f"{self.type} {self.name}" if self.name else self.type
        return named if self.default is None else f"{named}={self.default}"


def _value(text: str) -> Any:
    def read(node: ast.expr) -> Any:
        if isinstance(node, ast.List):
            return tuple(map(read, node.elts))
        word = ast.unparse(node)
        if word in ("inf", "-inf", "nan"):
            return float(word)
        return word if isinstance(node, ast.Name) else ast.literal_eval(node)

    return read(ast.parse(text, mode="eval").body)


@dataclasses.dataclass(frozen=True)
class Schema:
    """A parsed signature such as `mylib::scale.by(Tensor x, *, float by=2.0) -> Tensor`.

    `str(schema)` is canonical: two spellings of one signature print alike and compare equal.
    """

    namespace: str | None
    name: str
    overload: str | None
    arguments: tuple[Argument, ...]
    returns: tuple[Argument, ...]
    any_arguments: bool = False
    any_returns: bool = False

    @staticmethod
    def parse(text: str) -> Schema:
        """Read PyTorch's grammar, or raise `SchemaError`."""
        if not isinstance(text, str):
            raise TypeError(f"A schema is a string, got {type(text).__name__}.")
        return _Parser(text).schema()

    @property
    def full_name(self) -> str:
        prefix = f"{self.namespace}::" if self.namespace else ""
        return prefix + self.name + (f".{self.overload}" if self.overload else "")

    @property
    def mutates(self) -> bool:
        return any(argument.mutated for argument in self.arguments)

    def __str__(self) -> str:
        parts = [str(a) for a in self.arguments if not a.keyword_only]
        if keywords := [str(a) for a in self.arguments if a.keyword_only]:
            parts += ["*", *keywords]
        results = [*map(str, self.returns), *["..."] * self.any_returns]
        bare = len(results) == 1 and not results[0].startswith("(")
        returns = results[0] if bare else f"({', '.join(results)})"
        return f"{self.full_name}({', '.join(parts + ['...'] * self.any_arguments)}) -> {returns}"


class _Parser:
    """Recursive descent. Types and defaults are returned as canonical text."""

    def __init__(self, text: str) -> None:
        if len(text) > _MAX_LENGTH:  # finding the tokens can take the square of the length
            raise SchemaError(f"More than {_MAX_LENGTH:,} characters start", text[:80] + "...", 1)
        self.text = text
        self.tokens = list(_TOKEN.finditer(text))
        self.position = 0

    def peek(self, kind: str = "token") -> str | None:
        return self.tokens[self.position][kind] if self.position < len(self.tokens) else None

    def fail(self, problem: str, position: int | None = None) -> NoReturn:
        position = self.position if position is None else position
        at = self.tokens[position].start("token") if position < len(self.tokens) else len(self.text.rstrip())
        raise SchemaError(problem, self.text, at + 1)

    def expected(self, what: str) -> NoReturn:
        found = self.peek()
        self.fail(f"Expected {what} but found {'the end' if found is None else repr(found)}")

    def accept(self, token: str) -> bool:
        found = self.peek() == token
        self.position += found
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            self.expected(repr(token))

    def take(self, kind: str, what: str) -> str:
        token = self.peek(kind) or self.expected(what)
        self.position += 1
        return token

    def more(self, closing: str, first: bool) -> bool:
        """Whether another item of a comma-separated list follows."""
        if self.accept(closing):
            return False
        if not first and not self.accept(","):
            self.expected(f"',' or {closing!r}")
        return True

    def schema(self) -> Schema:
        namespace, name = None, self.take("name", "an operator name")
        if self.accept("::"):
            namespace, name = name, self.take("name", "an operator name")
        overload = self.take("name", "an overload name") if self.accept(".") else None
        self.expect("(")
        arguments, any_arguments = self.arguments()
        self.expect("->")
        returns, any_returns = self.returns()
        if self.peek() is not None:
            self.expected("the end")
        return Schema(namespace, name, overload, arguments, returns, any_arguments, any_returns)

    def arguments(self) -> tuple[tuple[Argument, ...], bool]:
        found: list[Argument] = []
        keyword_only = False
        while self.more(")", first=not found):
            if self.accept("..."):
                self.expect(")")
                return tuple(found), True
            if not keyword_only and self.accept("*"):
                keyword_only = True
                self.expect(",")
            kind = self.type()
            start = self.position
            name = self.take("name", "an argument name")
            default = self.default() if self.accept("=") else None
            if any(argument.name == name for argument in found):
                self.fail(f"The argument {name!r} is repeated", start)
            if default is None and not keyword_only and found and found[-1].default is not None:
                self.fail(f"The argument {name!r} has no default but follows one that has", start)
            found.append(Argument(kind, name, default, keyword_only))
        return tuple(found), False

    def returns(self) -> tuple[tuple[Argument, ...], bool]:
        if self.accept("..."):
            return (), True
        if not self.accept("("):
            return (self.result(),), False
        found: list[Argument] = []
        while self.more(")", first=not found):
            if self.accept("..."):
                self.expect(")")
                return tuple(found), True
            found.append(self.result())
        return tuple(found), False

    def result(self) -> Argument:
        kind = self.type()
        return Argument(kind, self.take("name", "a name") if self.peek("name") else None)

    def types(self, depth: int) -> list[str]:
        found: list[str] = []
        while self.more(")", first=not found):
            found.append(self.type(depth + 1))
        return found

    def type(self, depth: int = 0) -> str:
        start = self.position
        if depth > _MAX_DEPTH:
            self.fail("The type is nested too deeply")
        if self.accept("("):
            text = f"({', '.join(self.types(depth))})"
        elif (text := self.take("name", "a type")) in _GENERICS:
            self.expect("(")
            if len(inner := self.types(depth)) != _GENERICS[text]:
                self.fail(f"{text} takes {_GENERICS[text]} type(s), got {len(inner)}", start)
            text += f"({', '.join(inner)})"
        elif text not in _TYPES and not re.fullmatch(r"t\d?|tVal", text):  # the last are type variables
            self.fail(f"Unknown type {text!r}", start)
        text += self.alias()
        while True:
            if not text.endswith("?") and self.accept("?"):
                text += "?"
            elif self.accept("["):
                size = self.peek("number") or ""
                if size and not (size.isdigit() and len(size) < 5):
                    self.expected("a list size")
                self.position += bool(size)
                self.expect("]")
                text += f"[{int(size) if size else ''}]{self.alias()}"
            else:
                return text

    def alias(self) -> str:
        if self.accept("!"):
            return "!"
        if not self.accept("("):
            return ""
        text = self.alias_sets() + "!" * self.accept("!")
        if self.accept("->"):
            text += f" -> {self.alias_sets()}"
        self.expect(")")
        return f"({text})"

    def alias_sets(self) -> str:
        names: list[str] = []
        while not names or self.accept("|"):
            names.append("*" if self.accept("*") else self.take("name", "an alias name"))
        return "|".join(names)

    def default(self, depth: int = 0) -> str:
        if depth > _MAX_DEPTH:
            self.fail("The default is nested too deeply")
        if self.accept("["):
            items: list[str] = []
            while self.more("]", first=not items):
                items.append(self.default(depth + 1))
            return f"[{', '.join(items)}]"
        token = self.peek("number") or self.peek("string") or self.peek("name") or self.expected("a default")
        try:
            value = _value(token)
        except (SyntaxError, ValueError):
            self.fail(f"Cannot read the default {token}")
        if isinstance(value, complex) and math.isinf(value.imag):
            self.fail(f"The default {token} is too large")
        quoted = self.peek("string")
        self.position += 1
        if isinstance(value, complex):
            return f"{value.imag!r}j"
        if quoted:
            return '"' + value.encode("unicode_escape").decode().replace('"', '\\"') + '"'
        return value if isinstance(value, str) else repr(value)
