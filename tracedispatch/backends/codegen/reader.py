"""Reading a backend file. What comes out holds only identifiers, operators' names and parsed schemas."""

from __future__ import annotations

import dataclasses
import difflib
import keyword
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from tracedispatch.backends.codegen import signatures
from tracedispatch.backends.codegen.document import BackendFileError, Problem, load
from tracedispatch.backends.codegen.names import ENTERED, Names
from tracedispatch.backends.codegen.signatures import Signature
from tracedispatch.backends.registry.backend import taken_by
from tracedispatch.dispatch.dispatcher import all_operators
from tracedispatch.dispatch.library import check_definable
from tracedispatch.dispatch.schema import Schema

_LISTS = ("supported", "autograd", "full_codegen", "ir_gen", "symint")
_FLAGS = ("host", "use_out_as_primary", "device_guard")
_KEYS = (
    "backend",
    "cpp_namespace",
    "namespace",
    "class_name",
    "non_native",
    "extra_headers",
    *_LISTS,
    *_FLAGS,
)
_KINDS = {"str": "text", "seq": "a list", "map": "a mapping", "bool": "true or false", "null": "nothing"}
_KINDS |= {"int": "a number", "float": "a number"}
_IN_USE = {"ABC", "Any", "Array", "Backward", "Callable", "Kernels", "NDArray", "abstractmethod", "cases"}
_IN_USE |= {"bool", "float", "int", "list", "str", "tuple"}
"""The generated modules need these names for something else."""
_MODULES_IN_USE = {
    *sys.stdlib_module_names,
    "jax",
    "flax",
    "numpy",
    "scipy",
    "tracedispatch",
    "lax",
    "nn",
    "prim",
}
_MOST_HINTS = 1000


class Kernel(NamedTuple):
    op: str
    method: str
    signature: Signature
    has_formula: bool


@dataclasses.dataclass(frozen=True)
class BackendFile:
    backend: str
    namespace: str
    class_name: str
    kernels: tuple[Kernel, ...]
    full_codegen: tuple[str, ...]
    ir_gen: tuple[str, ...]
    non_native: tuple[Schema, ...]
    imports: tuple[str, ...]
    flags: tuple[str, ...]
    """Those of `host`, `use_out_as_primary` and `device_guard` that are on."""
    warnings: tuple[Problem, ...] = dataclasses.field(compare=False)

    @property
    def methods(self) -> list[tuple[str, Signature]]:
        """All that the class of kernels must have."""
        found = []
        for kernel in self.kernels:
            signature = kernel.signature
            if "host" in self.flags and kernel.op.startswith(f"{self.namespace}::"):
                types = tuple((name, "Any") for name, _ in signature.arrays)
                found.append((f"{kernel.method}_shape", signature._replace(arrays=types, returns="Any")))
            if "use_out_as_primary" in self.flags:
                signature = signature._replace(
                    params=(*signature.params, ("out", signature.returns)), returns="Any"
                )
            if kernel.has_formula:
                signature = signature._replace(returns=f"tuple[{signature.returns}, Backward]")
            found.append((kernel.method, signature))
        return sorted(found)


def read_backend_file(path: Path, *, skip_unknown: bool = False) -> BackendFile:
    reader = _Reader(path, skip_unknown)
    file = reader.read()
    if reader.problems:
        raise BackendFileError(path, sorted(reader.problems, key=lambda problem: problem[0] or 0))
    return file


def _kind(node: Any) -> str:
    return node.tag.removeprefix("tag:yaml.org,2002:")  # type: ignore[no-any-return]


def _line(node: Any) -> int:
    return node.start_mark.line + 1  # type: ignore[no-any-return]


def _is_name(text: str) -> bool:
    return bool(re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,59}", text)) and not keyword.iskeyword(text)


def _quoted(text: str) -> str:
    return repr(text if len(text) <= 80 else text[:77] + "...")


class _Reader:
    def __init__(self, path: Path, skip_unknown: bool) -> None:
        self.problems: list[Problem] = []
        self._warnings: list[Problem] = []
        self._skip_unknown = skip_unknown
        top = load(path)
        if not isinstance(top, yaml.MappingNode):
            raise BackendFileError(
                path, [((top and _line(top)) or 1, "must be a mapping, starting as `backend: toy`")]
            )
        self._nodes: dict[str, Any] = {}
        for key, value in top.value:
            written = key.value.strip() if isinstance(key.value, str) else "?"
            name = "namespace" if written == "cpp_namespace" else written
            if written not in _KEYS:
                near = difflib.get_close_matches(written[:64], _KEYS, 1)
                hint = f"Did you mean {near[0]}?" if near else f"The keys are {', '.join(_KEYS)}."
                self._refuse(key, f"unknown key {_quoted(written)}. {hint}")
            elif name in self._nodes:
                self._refuse(key, f"the key {written} is repeated, after line {_line(self._nodes[name])}")
            else:
                self._nodes[name] = value

    def _refuse(self, node: Any, cause: str) -> None:
        self.problems.append((_line(node), cause))

    def _has_kind(self, node: Any, kind: str, what: str) -> bool:
        shape = {"seq": yaml.SequenceNode, "map": yaml.MappingNode}.get(kind, yaml.ScalarNode)
        if not (fits := _kind(node) == kind and isinstance(node, shape)):
            got = _KINDS.get(_kind(node)) if _kind(node) != kind else None
            self._refuse(
                node, f"{what} must be {_KINDS[kind]}, not {got or 'a value tagged ' + _quoted(node.tag)}"
            )
        return fits

    def _given(self, key: str, kind: str) -> Any:
        node = self._nodes.get(key)
        return (
            node if node is not None and _kind(node) != "null" and self._has_kind(node, kind, key) else None
        )

    def _name(self, key: str, default: str | None = None) -> str:
        if (node := self._given(key, "str")) is None:
            if default is None and (key not in self._nodes or _kind(self._nodes[key]) == "null"):
                shown = "cpp_namespace (or namespace)" if key == "namespace" else key
                self.problems.append((1, f"the required key {shown} is missing"))
            return default or "unnamed"
        name: str = node.value.strip().replace("::", "_" if key == "namespace" else "::")
        if not _is_name(name):
            self._refuse(
                node, f"{key} must be a name of letters, digits and underscores, not {_quoted(name)}"
            )
        elif name in {"namespace": _MODULES_IN_USE, "class_name": _IN_USE}.get(key, ()):
            self._refuse(node, f"{key} cannot be {name}, which is the name of something else")
        return name

    def _flag(self, key: str) -> bool | None:
        node = self._given(key, "bool")
        return node and node.value.lower() in ("true", "yes", "on")  # type: ignore[no-any-return]

    def _entries(self, key: str) -> dict[str, Any]:
        items = node.value if (node := self._given(key, "seq")) else ()
        texts = [item for item in items if self._has_kind(item, "str", f"each entry of {key}")]
        return dict(reversed({item.value.strip(): item for item in reversed(texts)}.items()))

    def _imports(self) -> tuple[str, ...]:
        node = self._nodes.get("extra_headers")
        is_text = isinstance(node, yaml.ScalarNode) and _kind(node) == "str"
        lines = dict.fromkeys(node.value.splitlines(), node) if is_text else self._entries("extra_headers")  # type: ignore[union-attr]
        modules = set()
        for text, item in lines.items():
            module = text.strip().removeprefix("import ").strip()
            if module.startswith("#include"):
                self._warnings.append((_line(item), f"{_quoted(module)} is for C++, and is left out"))
            elif all(_is_name(part.lstrip("_")) for part in module.split(".")):
                modules.add(module)
            elif module:
                self._refuse(item, f"extra_headers takes the names of modules to import, not {_quoted(text)}")
        return tuple(sorted(modules))

    def _schemas(self, namespace: str) -> dict[str, Schema]:
        found: dict[str, Schema] = {}
        for item in node.value if (node := self._given("non_native", "seq")) else ():
            if not self._has_kind(item, "map", "each entry of non_native"):
                continue
            texts = [value for key, value in item.value if key.value == "func"]
            others = [key for key, _ in item.value if key.value not in ("func", "opkind", "properties")]
            if len(texts) != 1 or others:
                self._refuse(item, "each entry of non_native must have the one key func, with a schema")
            elif self._has_kind(texts[0], "str", "func"):
                try:
                    schema = check_definable(Schema.parse(texts[0].value.strip()), namespace)
                except ValueError as error:
                    self._refuse(texts[0], str(error).partition("\n")[0][:300])
                    continue
                if not _is_name(schema.name.lstrip("_")) or schema.name in _IN_USE or schema.name[:2] == "__":
                    self._refuse(item, f"an operator cannot be called {_quoted(schema.name)}")
                elif found.setdefault(schema.full_name, schema) != schema:
                    self._refuse(item, f"{schema.full_name} has two different schemas")
        return found

    def _operators(self, own: dict[str, Schema]) -> dict[str, dict[str, Any]]:
        """For each list, its operators' full names, each with its first entry."""
        written = {key: self._entries(key) for key in _LISTS}
        names = Names([name for entries in written.values() for name in entries], own)
        found: dict[str, dict[str, Any]] = {key: {} for key in _LISTS}
        unknown: dict[str, Any] = {}
        for key, entries in written.items():
            for name, item in entries.items():
                if (full := names.find(name)) is None:
                    unknown.setdefault(name, item)
                elif full in ENTERED:
                    self._refuse(item, f"{full} can have no kernel: a backend gets the operators in its body")
                else:
                    found[key].setdefault(full, item)
        for number, (name, item) in enumerate(unknown.items()):
            near = names.nearest(name) if number < _MOST_HINTS else ()
            cause = f"unknown operator {_quoted(name)}" + f". The nearest: {', '.join(near)}" * bool(near)
            (self._warnings if self._skip_unknown else self.problems).append((_line(item), cause))
        if unknown and not self._skip_unknown:
            self.problems.append(
                (max(map(_line, unknown.values())), "--skip-unknown leaves unknown operators out")
            )
        family = lambda name: (names.find(name) or name).partition(".")[0]
        supported = {
            each: item
            for name, item in written["supported"].items()
            for each in (family(name), name.partition(".")[0])
        }
        for name, item in written["autograd"].items():
            if other := supported.get(family(name)) or supported.get(name.partition(".")[0]):
                self._refuse(
                    item, f"{_quoted(name)} is under both autograd and supported (line {_line(other)})"
                )
        return found

    def read(self) -> BackendFile:
        backend, namespace = self._name("backend"), self._name("namespace")
        if "backend" in self._nodes and (owner := taken_by(backend, namespace)):
            self._refuse(self._nodes["backend"], f"the backend {backend} exists already: {owner}")
        flags = {key: self._flag(key) for key in _FLAGS}
        if flags["use_out_as_primary"] and flags["host"] is False:
            self._refuse(
                self._nodes["host"], "use_out_as_primary needs host kernels: JAX arrays cannot be filled"
            )
        flags["host"] = flags["host"] or flags["use_out_as_primary"]
        own = self._schemas(namespace)
        listed = self._operators(own)
        by_hand = {*listed["supported"], *listed["autograd"], *own}
        for name, item in listed["symint"].items():
            if name not in by_hand and name not in listed["full_codegen"]:
                self._refuse(item, f"{name} is under symint, so it must be under supported or autograd too")
        kernels = [
            _kernel(name, own, name in listed["symint"], name in listed["autograd"])
            for name in sorted(by_hand)
        ]
        file = BackendFile(
            backend.lower(),
            namespace,
            self._name("class_name", f"{backend[0].upper()}{backend[1:]}NativeFunctions"),
            tuple(kernels),
            tuple(sorted(listed["full_codegen"].keys() - by_hand)),
            tuple(sorted(listed["ir_gen"])),
            tuple(own[name] for name in sorted(own)),
            self._imports(),
            tuple(key for key in _FLAGS if flags[key]),
            tuple(sorted(self._warnings)),
        )
        self._check_clashes(file)
        return file

    def _check_clashes(self, file: BackendFile) -> None:
        node, methods = self._nodes.get("non_native") or self._nodes.get("supported"), file.methods
        for (name, signature), after in zip(methods, [*(name for name, _ in methods[1:]), None]):
            names = [each.lstrip("*") for each, _ in (*signature.arrays, *signature.params)]
            if name == after:
                self._refuse(node, f"two operators would share the method {name}. Rename one of them")
            elif len(set(names)) < len(names):
                self._refuse(node, f"the method {name} would have two arguments of one name")


def _kernel(name: str, own: dict[str, Schema], symint: bool, has_formula: bool) -> Kernel:
    op = None if name in own else all_operators().get(name)
    schema = own.get(name) or (op.schema if op and not name.startswith("lax::") else None)
    method = re.sub(r"\W", "_", name.partition("::")[2]) + "_symint" * symint
    signature = signatures.of_schema(schema) if schema else signatures.of_primitive(name, op)
    return Kernel(name, method + "_" * keyword.iskeyword(method), signature, has_formula)
