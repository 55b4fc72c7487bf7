"""What `td.ops` is made of."""

from __future__ import annotations

import types
from collections.abc import Iterator

from tracedispatch.dispatch.dispatcher import all_operators, find_operator
from tracedispatch.dispatch.operator import Operator, definitions

_KEYWORDS = ("and", "or", "not", "while")


class Overloads:
    """The operators that share a name, as attributes: `ops.aten.add.Tensor` is `ops["aten::add.Tensor"]`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, overload: str) -> Operator:
        if overload.startswith("_"):
            raise AttributeError(overload)
        if f"{self._name}.{overload}" not in definitions:
            raise AttributeError(
                f"There is no overload {overload!r}. The overloads are {', '.join(dir(self))}."
            )
        return find_operator(f"{self._name}.{overload}")

    def __dir__(self) -> list[str]:
        return sorted(name.partition(".")[2] for name in definitions if name.startswith(f"{self._name}."))


class Namespace:
    """The operators of one library, as attributes. For a Python keyword, add an underscore: `lax.while_`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Operator:
        if name.startswith("__"):
            raise AttributeError(name)
        try:
            op = find_operator(f"{self._name}::{name[:-1] if name[:-1] in _KEYWORDS else name}")
        except KeyError as error:
            if any(each.startswith(f"{self._name}::{name}.") for each in definitions):
                return Overloads(f"{self._name}::{name}")  # type: ignore[return-value]
            raise AttributeError(error.args[0]) from None
        if self._name == "lax":  # JAX's primitives are never redefined
            setattr(self, name, op)
        return op

    def __dir__(self) -> list[str]:
        return sorted(op.schema.name for op in all_operators().values() if op.schema.namespace == self._name)

    def __repr__(self) -> str:
        return f"<operators {self._name}::*>"


class Operators(types.ModuleType):
    def __getitem__(self, name: str) -> Operator:
        return find_operator(name)

    def __iter__(self) -> Iterator[Operator]:
        return (op for _, op in sorted(all_operators().items()))

    def __getattr__(self, name: str) -> Namespace:
        if not name.startswith("_") and any(op.schema.namespace == name for op in self):
            return Namespace(name)
        raise AttributeError(f"No operator is defined in the namespace {name!r}.")
