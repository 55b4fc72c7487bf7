"""Capturing one signature of a module with `torch.export`, on fake tensors."""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
import pickle
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, PendingUnbackedSymbolNotFound

from tracedispatch.dispatch.operator import definitions
from tracedispatch.pytorch import containers
from tracedispatch.pytorch.autograd import is_differentiable
from tracedispatch.pytorch.errors import UnsupportedTorchError
from tracedispatch.pytorch.watching import SITE, Watcher, is_tensor

Entry = str | Callable[..., Any]
"""The name of the method to run, or a function of the module and the arguments."""

_NEEDS_VALUE = (
    GuardOnDataDependentSymNode,
    PendingUnbackedSymbolNotFound,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)


class TensorType(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    varying: tuple[int, ...] = ()
    """The axes whose size is a symbol. For those, `shape` has an example."""


class Signature(NamedTuple):
    """All that a captured graph depends on."""

    entry: Entry
    arguments: containers.Template
    types: tuple[TensorType, ...]
    """Of the variables, and then of the arguments' arrays."""
    names: tuple[tuple[str, int], ...]
    """The path of each parameter and buffer, with the number of its variable. Tied ones have the same."""
    training: tuple[bool, ...]
    """For each module, in the order of `modules()`."""
    taps: bool


class Outputs(NamedTuple):
    """What a graph's outputs are."""

    containers: containers.Template
    """Of the result, the values that were assigned to variables, and the arguments that are objects."""
    assigned: tuple[int, ...]


def named_tensors(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Parameters and buffers. A tied one is listed under each of its names."""
    yield from module.named_parameters(remove_duplicate=False)
    yield from module.named_buffers(remove_duplicate=False)


def holder_of(module: torch.nn.Module, name: str) -> tuple[dict[str, Any], str]:
    """The dict that holds a parameter or a buffer, and its key there."""
    path, _, key = name.rpartition(".")
    owner = module.get_submodule(path)
    return owner._parameters if key in owner._parameters else owner._buffers, key


def constants_of(module: torch.nn.Module) -> list[torch.Tensor]:
    """The tensors that are plain attributes, or are in lists and dicts."""
    state = {id(tensor) for _, tensor in named_tensors(module)}
    values = [x for each in module.modules() for name, x in vars(each).items() if name != "_modules"]
    return [x for x in torch.utils._pytree.tree_leaves(values) if is_tensor(x) and id(x) not in state]


def copy_with(module: torch.nn.Module, tensors: Mapping[str, Any], constant: Callable[[Any], Any]) -> Any:
    """A deep copy that has these parameters and buffers, and `constant(x)` for any other tensor."""
    memo = {id(x): constant(x) for x in constants_of(module)}
    memo |= {id(old): tensors[name] for name, old in named_tensors(module)}
    made = copy.deepcopy(module, memo)
    for name, tensor in tensors.items():  # which may no longer be tied as they were
        holder, key = holder_of(made, name)
        holder[key] = tensor
    return made


def objects_among(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    return [each for each in (*args, *kwargs.values()) if containers.is_object(each)]


class _Call(torch.nn.Module):
    """A module with no state, which takes the variables and the arguments as a flat list of tensors."""

    def __init__(self, run: Callable[[Sequence[torch.Tensor]], Any]) -> None:
        super().__init__()
        self.run = run

    def forward(self, tensors: Sequence[torch.Tensor]) -> Any:
        return self.run(tensors)


@contextlib.contextmanager
def _exporting() -> Iterator[None]:
    with warnings.catch_warnings(), torch.fx.traceback.preserve_node_meta():
        warnings.filterwarnings("ignore", category=FutureWarning, module="copyreg")  # of export's own code
        try:
            yield
        except _NEEDS_VALUE as error:
            raise UnsupportedTorchError(f"torch.export needs a tensor's value to go on: {error}") from None


class Capture:
    """The exported graph of one signature, in ATen's functional operators."""

    def __init__(self, skeleton: torch.nn.Module, signature: Signature) -> None:
        self._skeleton, self.signature = skeleton, signature
        self.warnings: list[str] = []
        """What the forward pass does that the graph leaves out."""
        self._has_drawn = False
        with _exporting():
            exported = self._export_by_any_means()
            if (
                self._has_drawn
            ):  # perhaps in another thread, such as a data loader's that is filling its queue
                exported = self._export_by_any_means()
            if self._has_drawn:
                raise UnsupportedTorchError(
                    f"{type(skeleton).__name__} draws from Python's or NumPy's random generator, so every "
                    "call would get the same numbers. Draw with torch.rand, or turn that off with eval(). "
                    "If it is another thread that draws, give that thread a generator of its own."
                )
            self.exported = _decomposed(exported)

    def _export_by_any_means(self) -> Any:
        """Autograd refuses some calls, such as a loss whose class weights require a gradient."""
        try:
            return self._export(uses_autograd=True)
        except RuntimeError as error:
            if isinstance(error, UnsupportedTorchError):
                raise
        return self._export(uses_autograd=False)

    def _export(self, *, uses_autograd: bool) -> Any:
        types = self.signature.types
        self.watcher = Watcher(taps=self.signature.taps, uses_autograd=uses_autograd)
        with fake_tensor.FakeTensorMode():
            tensors = [torch.empty(each.shape, dtype=each.dtype) for each in types]
        shapes = [dict.fromkeys(each.varying, torch.export.Dim.AUTO) for each in types]
        return torch.export.export(
            _Call(self._run), (tensors,), dynamic_shapes=(shapes,) if any(shapes) else None
        )

    def _run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Each capture has its own copy of the module, so nothing that the forward pass stores is kept."""
        signature, watcher = self.signature, self.watcher
        state = {name: tensors[number] for name, number in signature.names}
        module = copy_with(self._skeleton, state, lambda constant: constant)
        for each, training in zip(module.modules(), signature.training):
            each.training = training
        given = tensors[len({number for _, number in signature.names}) :]
        for tensor in (*module.parameters(), *given) if watcher.gradients.uses_autograd else ():
            tensor.requires_grad_(is_differentiable(tensor))
        given = [each.clone() for each in given]  # which the module may change in place
        args, kwargs = containers.unflatten(signature.arguments, given)
        watcher.gradients.note(given)
        watcher.follow(module)
        entry, before, generators = signature.entry, _plain_state(module), _python_generators()
        method = getattr(module, entry) if isinstance(entry, str) else functools.partial(entry, module)
        try:
            with watcher:
                result = method(*args, **kwargs)
        except Exception as error:  # here, or export would print the graph so far
            raise self._explained(error) from None
        self._has_drawn = generators != _python_generators()
        self.warnings = [*_left_out(module, before, watcher)]
        now = {number: operator.getitem(*holder_of(module, name)) for name, number in signature.names}
        assigned = {number: x for number, x in now.items() if x is not tensors[number]}
        everything = result, [*assigned.values()], objects_among(args, kwargs)
        is_leaf = lambda x: isinstance(x, (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool))
        leaves, template = containers.flatten(everything, is_leaf)
        if entry != "__call__" and not leaves and not isinstance(result, (int, float, str, tuple)):
            raise UnsupportedTorchError(
                f"{entry} gives no tensor, and what it changes in the module would be lost. Call it on the "
                "PyTorch module, before td.from_torch."
            )
        self.outputs = Outputs(template, tuple(assigned))
        return watcher.gradients.with_backward_passes(leaves)  # type: ignore[no-any-return]

    def _explained(self, error: Exception) -> Exception:
        """An error of the model's own, such as one for a wrong shape, is raised as it is."""
        if self.watcher.failure is None or self.watcher.failure[0] is not error:
            return error
        _, name, site = self.watcher.failure
        summary = str(error).strip().partition("\n")[0]
        if isinstance(error, _NEEDS_VALUE) or name in ("numpy", "__array__"):
            return UnsupportedTorchError(
                f"torch.export cannot capture {name} in {site}, because it needs a tensor's value to go on, "
                "as `if x.sum() > 0` does. Write a branch with torch.where or torch.cond."
            )
        if isinstance(error, (NotImplementedError, fake_tensor.UnsupportedOperatorException)):
            return UnsupportedTorchError(f"torch.export cannot capture {name} in {site}: {summary}")
        error.add_note(f"This was raised by {name} in {site}.")
        return error


def _python_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _plain_state(module: torch.nn.Module) -> dict[str, Any]:
    """What a hook computes before each call, as for `weight_norm`, is no state."""
    return {
        f"{path}.{name}".lstrip("."): value
        for path, each in module.named_modules()
        for name, value in vars(each).items()
        if type(value) in (int, float) or (is_tensor(value) and len(each._forward_pre_hooks) <= bool(path))
    }


def _left_out(module: torch.nn.Module, before: dict[str, Any], watcher: Watcher) -> Iterator[str]:
    owner = type(module).__name__
    if changed := [name for name, x in _plain_state(module).items() if _differ(before.get(name, x), x)]:
        yield (
            f"{owner} sets {', '.join(changed[:3])} as it runs. Only buffers are kept from one call to the "
            "next, so each call starts from the old value."
        )
    if watcher.has_hooks or any(
        each._backward_hooks or each._backward_pre_hooks for each in module.modules()
    ):
        yield f"{owner} has backward hooks, which do not run. Its gradients are those without the hooks."


def _differ(old: Any, new: Any) -> bool:
    return old is not new and (is_tensor(old) or is_tensor(new) or old != new)


def name_of(target: Any) -> str:
    """Of a PyTorch operator, as our dispatcher has it: "aten::add.Tensor"."""
    return str(target.name()) if hasattr(target, "name") else str(target)


@functools.cache
def _core_decompositions() -> dict[Any, Any]:
    return dict(torch.export.default_decompositions().items())


def _decomposed(exported: Any) -> Any:
    """With PyTorch's decompositions for every operator that the dispatcher has no definition of."""
    _keep_sites_under_autocast(exported.graph_module)
    is_missing = lambda op: isinstance(op, torch._ops.OpOverload) and name_of(op) not in definitions
    table = {op: fn for op, fn in _core_decompositions().items() if is_missing(op)}
    for node in exported.graph.nodes:  # of a library that was loaded since
        if is_missing(node.target) and node.target.namespace != "aten" and node.target._can_decompose():
            table[node.target] = node.target.decompose
    for _ in range(3):
        for node in exported.graph.find_nodes(op="placeholder"):
            node.meta.pop("custom", None)  # with a `torch.cond`, export finds its own notes inconsistent
        exported = exported.run_decompositions(table)
        # Export leaves out the decompositions of some core operators, and of those that are rarely used.
        left = {node.target for node in exported.graph.nodes if is_missing(node.target)} - table.keys()
        more = {op: fn for op in left if (fn := torch._decomp.decomposition_table.get(op))}
        if not (more := {op: fn for op, fn in more.items() if op.namespace == "aten" and _has_tensors(op)}):
            break
        table |= more
    return exported


def _has_tensors(op: Any) -> bool:
    return any("Tensor" in str(each.type) for each in op._schema.returns)


def _keep_sites_under_autocast(module: torch.fx.GraphModule) -> None:
    """The nodes of a `with torch.autocast` are inlined with the metadata of the node that calls them."""
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.wrap_with_autocast):
        body = getattr(module, node.args[4].target)
        inner = (each.meta.get("custom", {}) for each in body.graph.nodes if each.op == "call_function")
        node.meta["custom"] = next((each for each in inner if SITE in each), {})
