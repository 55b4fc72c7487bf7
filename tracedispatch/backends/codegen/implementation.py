"""Checking a class of kernels against its backend file, from its syntax tree alone."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from pathlib import Path

from tracedispatch.backends.codegen.document import BackendFileError, Problem
from tracedispatch.backends.codegen.generate import definition
from tracedispatch.backends.codegen.reader import BackendFile
from tracedispatch.backends.codegen.signatures import Signature

Members = dict[str, tuple[Path, ast.stmt]]


def check_implementation(file: BackendFile, path: Path) -> None:
    """Raise with every kernel that is missing, or that cannot be called as the dispatcher will call it."""
    tree = _parse(path)
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    derives = lambda cls: any(ast.unparse(base).rpartition(".")[2] == file.class_name for base in cls.bases)
    candidates = [cls for cls in classes if cls.name == "Kernels"] or [
        cls for cls in classes if derives(cls) or cls.name == file.class_name
    ]
    if not candidates:
        raise BackendFileError(path, [(1, f"has no class Kernels({file.class_name})")])
    members, problems = _members(candidates[-1], tree, path, set()), list[Problem]()
    for method, signature in file.methods:
        where, node = members.get(method, (path, candidates[-1]))
        fault = "is missing" if method not in members else _fault(node, signature)
        if fault:
            elsewhere = f" ({where.name}:{node.lineno})" * (where != path)
            line = (node if where == path else candidates[-1]).lineno
            problems.append((line, f"{method}{elsewhere} {fault}. Expected: {definition(method, signature)}"))
    if problems:
        raise BackendFileError(path, problems)


def _parse(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes())
    except OSError as error:
        raise BackendFileError(path, [(None, f"cannot be read: {error.strerror}")]) from None
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        cause = f"is not valid Python: {getattr(error, 'msg', error)}"
        raise BackendFileError(path, [(getattr(error, "lineno", None), cause)]) from None


def _members(cls: ast.ClassDef, tree: ast.Module, path: Path, seen: set[tuple[Path, str]]) -> Members:
    """Its own, and those of the bases that are in its module or imported from one beside it."""
    found: Members = {}
    seen = seen | {(path, cls.name)}
    for base in reversed(cls.bases):
        for other, module, where in _classes(ast.unparse(base), tree, path):
            if (where, other.name) not in seen and where.name != "interface.py":
                found |= _members(other, module, where, seen)
    for node in cls.body:
        found |= dict.fromkeys(_bound_by(node), (path, node))
    return found


def _bound_by(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef):
        return [node.name]
    names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
    return [name.id for name in names if isinstance(name.ctx, ast.Store)]


def _classes(name: str, tree: ast.Module, path: Path) -> Iterator[tuple[ast.ClassDef, ast.Module, Path]]:
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and node.name == name:
            yield node, tree, path
        elif isinstance(node, ast.ImportFrom):
            beside = path.with_name(f"{(node.module or '').rpartition('.')[2]}.py")
            for alias in node.names if beside.is_file() else ():
                if (alias.asname or alias.name) == name:
                    module = _parse(beside)
                    own = (each for each in module.body if isinstance(each, ast.ClassDef))
                    yield from ((each, module, beside) for each in own if each.name == alias.name)


def _fault(node: ast.stmt, signature: Signature) -> str | None:
    if not isinstance(node, ast.FunctionDef):
        return None  # only running it would tell what an assignment gives
    if [ast.unparse(statement) for statement in node.body] == ["return NotImplemented"]:
        return "is still the starter's stub"
    args, is_static = node.args, "staticmethod" in map(ast.unparse, node.decorator_list)
    positional = [arg.arg for arg in (*args.posonlyargs, *args.args)]
    required = positional[: len(positional) - len(args.defaults)]
    count = sum(name[0] != "*" for name, _ in signature.arrays) + (not is_static)
    is_variadic = any(name[0] == "*" for name, _ in signature.arrays)
    params = {name for name, _ in signature.params}
    by_name = {*positional[max(count, len(args.posonlyargs)) :], *(arg.arg for arg in args.kwonlyargs)}
    needed = [
        *required[count:],
        *(arg.arg for arg, value in zip(args.kwonlyargs, args.kw_defaults) if not value),
    ]
    if args.vararg is None and (is_variadic or len(positional) < count):
        return "takes too few arrays"
    if twice := params.intersection(positional[len(args.posonlyargs) : count]):
        return f"takes {min(twice)} in the place of an array"
    if args.kwarg is None and (params - by_name or signature.has_more_params):
        return f"does not take {min(params - by_name, default='**params')}"
    extra = [name for name in needed if name not in params]
    # JAX passes a primitive more params than the signature names, but never more arrays.
    if extra and not (is_variadic or (signature.has_more_params and extra[0] not in positional)):
        return f"needs {extra[0]}, which it will not get"
    return None
