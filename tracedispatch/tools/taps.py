"""Handing what each module returns to a function, which may put something else in its place.

An NNX module has no hook for this, so for the length of a call it gets a subclass of its own, which knows
its path. Flax's transformations copy a module with its class, and JAX never takes two such for equal.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax

from tracedispatch._jax import core, jaxprs, nnx
from tracedispatch.dispatch.context import path_in
from tracedispatch.graph.bodies import map_bodies, walk
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.graph.rewriter import Rewriter
from tracedispatch.modes.counting import phase_in
from tracedispatch.modules.paths import entering_modules, modules_in
from tracedispatch.rewrite.recognition import Composites, recognise
from tracedispatch.tools.dry_run import enclosing

Tap = Callable[[str, Any], Any]
"""From a module's path and its output, what to go on with."""

_taps: contextvars.ContextVar[tuple[Tap, ...]] = contextvars.ContextVar("taps", default=())


INPUT = "input"


def _with_inputs_tapped(path: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A module's input is its positional argument, or the tuple of them."""
    tapped = _tapped(f"{path}:{INPUT}", args[0] if len(args) == 1 else args)
    return (tapped,) if len(args) == 1 else tuple(tapped)


def _tapped(path: str, output: Any) -> Any:
    for tap in reversed(_taps.get()):
        output = tap(path, output)
    return output


_within: contextvars.ContextVar[str] = contextvars.ContextVar("within", default="")


@contextlib.contextmanager
def within_tapped(module: Any) -> Iterator[bool]:
    """For a module that runs its submodules without calling them. Yields whether their values are wanted."""
    path = vars(type(module)).get("_tapped_path")
    token = _within.set(path or "")
    try:
        yield path is not None and bool(_taps.get())
    finally:
        _within.reset(token)


def tap_submodule(path: str, value: Any, *, is_input: bool) -> Any:
    """Within `within_tapped`, what to go on with in place of a submodule's input or output."""
    return _tapped(f"{_within.get()}/{path}".strip("/") + f":{INPUT}" * is_input, value)


@functools.cache  # Flax registers each subclass as a pytree, for good
def _subclass(cls: Any, path: str) -> Any:
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _tapped(path, cls.__call__(self, *_with_inputs_tapped(path, args), **kwargs))

    names = {name: getattr(cls, name) for name in ("__module__", "__qualname__")}
    members = {"__call__": functools.wraps(cls.__call__)(__call__), "_untapped": cls, "_tapped_path": path}
    return type(cls)(cls.__name__, (cls,), names | members, **nnx.subclass_options(cls))


@contextlib.contextmanager
def _subclassed(module: Any, path: str) -> Iterator[None]:
    changed = []
    try:
        for each, where in modules_in(module, path):
            if callable(each) and "_untapped" not in vars(type(each)):
                object.__setattr__(each, "__class__", _subclass(each.__class__, where.strip("/")))
                changed.append(each)
        yield
    finally:
        _restore(changed)


def untapped(result: Any) -> Any:
    """`result`, in which a module that the function copied gets its own class back."""
    for leaf in jax.tree.leaves(result, nnx.is_object):
        if nnx.kind(type(leaf)) == "node":
            _restore([module for module, _ in modules_in(leaf, "")])
    return result


def _restore(modules: Sequence[Any]) -> None:
    for module in modules:
        if cls := vars(type(module)).get("_untapped"):
            object.__setattr__(module, "__class__", cls)


class _LinenCalls:
    """Linen's paths start with the top module, which a module inside `nn.scan` cannot reach."""

    top: str | None = None

    def __call__(self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module, before = context.module, self.top
        if module.scope is None:
            return method(*args, **kwargs)
        self.top = top = before if module.path and before else module.name or type(module).__name__
        path, is_call = "/".join([top, *module.path]), context.method_name == "__call__"
        try:
            output = method(*(_with_inputs_tapped(path, args) if is_call else args), **kwargs)
        finally:
            self.top = before
        return _tapped(path, output) if is_call else output


@contextlib.contextmanager
def tapping(tap: Tap) -> Iterator[None]:
    """Within this scope, while modules are named, `tap` gets the output of each NNX and Linen module."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(core.private_tracing_caches())
        if not _taps.get():
            stack.enter_context(entering_modules(_subclassed))
            if linen := sys.modules.get("flax.linen"):
                stack.enter_context(linen.intercept_methods(_LinenCalls()))
        stack.callback(_taps.reset, _taps.set((*_taps.get(), tap)))
        yield


def scopes_in(graph: Graph) -> set[str]:
    """The paths of the modules and named scopes in which a graph's operators are."""
    return {
        path for node in walk(graph.nodes) for path in enclosing(path_in(node.origin.name_stack.stack))
    } - {""}


def tap_scopes(graph: Graph, scopes: Collection[str], tap: Tap, outer: tuple[Any, ...] = ()) -> Graph:
    """For a `jax.named_scope`, which returns nothing, the output is what is made in it and used after it."""
    around = lambda node: enclosing(path_in(outer + node.origin.name_stack.stack))
    users, ends = graph.users(), dict[Node, list[tuple[str, list[Atom]]]]()
    paths = {node: () if node.origin.is_backward else around(node) for node in graph.nodes}
    for scope in sorted(set(scopes).difference(enclosing(path_in(outer))), key=len, reverse=True):
        for run in _runs(graph, {node for node, path in paths.items() if scope in path}):
            is_later = lambda user: user not in run and not (user and user.origin.is_backward)  # noqa: B023
            if made := [var for node in run for var in node.outputs if any(map(is_later, users[var]))]:
                ends.setdefault(next(reversed(run)), []).append((scope, [*made]))
    rewriter = Rewriter()

    def replace(node: Node) -> Sequence[Atom]:
        names = outer + node.origin.name_stack.stack
        copy = map_bodies(rewriter.copy(node), lambda body: tap_scopes(body, scopes, tap, names))
        rewriter.rename(zip(node.outputs, rewriter.add(copy)))
        for scope, made in ends.get(node, ()):
            whole = lambda *xs, scope=scope: jax.tree.leaves(tap(scope, xs[0] if len(xs) == 1 else xs))
            staged = jaxprs.stage(whole, [atom.aval for atom in made])
            rewriter.rename(zip(made, rewriter.splice(staged, [*map(rewriter.copy_of, made)], node.origin)))
        return [*map(rewriter.copy_of, node.outputs)]

    return rewriter.run(graph, replace)


def tap_operators(graph: Graph, names: Collection[str], tap: Tap) -> Graph:
    """Hand on the results of the operators with these names, as "path:name" for each module around them."""
    wanted = Composites(
        lambda op, root: op.schema.name in names and not root.origin.is_backward, insists=True
    )
    return _tapping_operators(recognise(graph, wanted), names, tap, ())


def _tapping_operators(graph: Graph, names: Collection[str], tap: Tap, outer: tuple[Any, ...]) -> Graph:
    rewriter = Rewriter()

    def replace(node: Node) -> Sequence[Atom]:
        stack = outer + node.origin.name_stack.stack
        inside = lambda body: _tapping_operators(body, names, tap, stack)
        made = rewriter.add(map_bodies(rewriter.copy(node), inside))
        if node.op.schema.name not in names or phase_in(stack) != "forward":
            return made

        def whole(*xs: Any) -> list[Any]:
            value = xs[0] if len(xs) == 1 else xs
            for path in reversed(enclosing(path_in(stack))):
                value = tap(f"{path}:{node.op.schema.name}", value)
            return jax.tree.leaves(value)

        with node.origin.configured():
            return rewriter.splice(jaxprs.stage(whole, [atom.aval for atom in made]), made, node.origin)

    return rewriter.run(graph, replace)


def _runs(graph: Graph, chosen: Collection[Node]) -> list[dict[Node, None]]:
    return [
        dict.fromkeys(run) for inside, run in itertools.groupby(graph.nodes, chosen.__contains__) if inside
    ]
