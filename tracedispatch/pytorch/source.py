"""What a converted model keeps of the PyTorch module: a copy without weights, and its captured graphs."""

from __future__ import annotations

import inspect
import re
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import torch

from tracedispatch._jax import core, sizes
from tracedispatch._util.lru import LRU
from tracedispatch.dispatch.operator import definitions
from tracedispatch.dispatch.values import Value
from tracedispatch.pytorch import aten, containers  # noqa: F401  (defines the operators)
from tracedispatch.pytorch.aten.promotion import cast
from tracedispatch.pytorch.aten.random import Stream, drawing_from
from tracedispatch.pytorch.converting import Converted
from tracedispatch.pytorch.exporting import (
    Capture,
    Entry,
    Signature,
    TensorType,
    copy_with,
    named_tensors,
    objects_among,
)
from tracedispatch.pytorch.tensors import narrowed, to_numpy, to_tensor, torch_dtype

T = TypeVar("T")
_SIGNATURES = 64
_exporting = threading.Lock()
"""Export changes PyTorch's global state while it runs."""


def in_own_thread(fn: Callable[[], T]) -> T:
    """`td.jit` does not watch another thread's Python, and the caller's `torch.no_grad()` is not in force."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            with _exporting, jax.enable_x64(is_wide):
                future.set_result(fn())
        except BaseException as error:
            future.set_exception(error)

    is_wide = bool(jax.config.jax_enable_x64)
    threading.Thread(target=run, name="td.from_torch", daemon=True).start()
    return future.result()


def without_weights(module: torch.nn.Module) -> torch.nn.Module:
    """A copy whose parameters and buffers are on the meta device."""
    empties: dict[int, torch.Tensor] = {}
    for _, tensor in named_tensors(module):
        empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        empties[id(tensor)] = _like(tensor, empty)
    tensors = {name: empties[id(tensor)] for name, tensor in named_tensors(module)}
    return copy_with(module, tensors, lambda x: x.detach().clone() if x.is_meta else x.detach().cpu().clone())  # type: ignore[no-any-return]


def _like(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    return torch.nn.Parameter(new, old.requires_grad) if isinstance(old, torch.nn.Parameter) else new


def _is_array(value: Any) -> bool:
    return isinstance(value, (jax.Array, np.ndarray, torch.Tensor, Value, jax.ShapeDtypeStruct))


def _as_array(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return jnp.asarray(to_numpy(value, "An argument"))
    if isinstance(value, np.ndarray):
        return jnp.asarray(narrowed(value, "An argument"))
    if isinstance(value, Value):
        raise TypeError(
            f"{type(value).__name__} is a td.Value. Call the model under td.jit, td.grad or td.with_values."
        )
    if isinstance(value, jax.ShapeDtypeStruct):
        raise TypeError(
            "A weight or an argument has a shape but no values, as in a module on the meta device. Such a "
            "model can be given to td.estimate or nnx.eval_shape, but not run."
        )
    return cast(value, jnp.result_type(value)) if core.typeof(value).weak_type else value


def _with_python_ints(method: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
    """`jit` makes an array of a Python int, but a module may treat a tensor in another way.

    An example is transformers' `logits_to_keep`. So the number's value is needed where an int is declared.
    """
    is_traced_int = lambda x: (
        isinstance(x, core.Tracer) and x.weak_type and not x.ndim and x.dtype.kind == "i"
    )
    if not any(map(is_traced_int, (*args, *kwargs.values()))):
        return args, kwargs
    parameters = inspect.signature(method).parameters

    def given(name: str, value: Any) -> Any:
        if not is_traced_int(value) or (parameter := parameters.get(name)) is None:
            return value
        words = re.findall(r"\w+", str(parameter.annotation))
        takes_tensor = any(word.endswith("Tensor") for word in words)
        return (
            int(value) if type(parameter.default) is int or ("int" in words and not takes_tensor) else value
        )

    names = [name for name, each in parameters.items() if each.kind < each.VAR_POSITIONAL] + [""] * len(args)
    return tuple(map(given, names, args)), {name: given(name, value) for name, value in kwargs.items()}


class Source:
    """One PyTorch module or submodule. Copies of the NNX model share it."""

    __slots__ = ("__weakref__", "_dtypes", "_graphs", "modules", "names", "skeleton")

    def __init__(self, skeleton: torch.nn.Module) -> None:
        self.skeleton = skeleton
        self._dtypes = {name: tensor.dtype for name, tensor in named_tensors(skeleton)}
        self.names = tuple(self._dtypes)
        """The paths of the parameters and buffers."""
        self.modules = tuple(path for path, _ in skeleton.named_modules())
        self._graphs: LRU[list[Converted]] = LRU(_SIGNATURES)

    def __deepcopy__(self, memo: Any) -> Source:
        return self

    def __reduce__(self) -> Any:
        return Source, (self.skeleton,)

    def __repr__(self) -> str:
        return f"<{type(self.skeleton).__module__}.{type(self.skeleton).__name__}>"

    def call(
        self,
        entry: Entry,
        state: Sequence[Any],
        names: Mapping[str, int],
        training: Sequence[bool],
        arguments: tuple[Sequence[Any], Mapping[str, Any]],
        stream: Stream | None,
        *,
        taps: bool = False,
        checks: bool = True,
    ) -> tuple[Any, dict[int, Any]]:
        """The result, and the new values of those arrays of `state` that the call changes."""
        if isinstance(entry, str):
            method = getattr(self.skeleton, "forward" if entry == "__call__" else entry)
            arguments = _with_python_ints(method, *arguments)
        leaves, template = containers.flatten(arguments, _is_array)
        before = {number: self._dtypes[name] for name, number in names.items()}
        # Outside the 64-bit mode, the float32 arguments of a module in float64 stand for float64 too.
        is_double = {dtype for dtype in before.values() if dtype.is_floating_point} == {torch.float64}
        for at, x in enumerate(leaves, len(state)):
            before[at] = x.dtype if isinstance(x, torch.Tensor) else torch.float64 if is_double else None
        arrays = [*map(_as_array, (*state, *leaves))]
        types = tuple(_type_of(array, before.get(at)) for at, array in enumerate(arrays))
        signature = Signature(entry, template, types, tuple(names.items()), tuple(training), taps)
        graph = self._graph_for(signature, arrays)
        with drawing_from(stream):
            outputs = graph.program(*arrays, checks=checks)
        result, assigned, objects = containers.unflatten(
            graph.outputs.containers, outputs[len(graph.written) :]
        )
        for old, new in zip(objects_among(*arguments), objects):
            vars(old).update(vars(new))
        return result, dict(zip(graph.written, outputs)) | dict(zip(graph.outputs.assigned, assigned))

    def _graph_for(self, signature: Signature, arrays: Sequence[Any]) -> Converted:
        """A graph with symbolic sizes serves all the sizes that satisfy export's conditions."""
        erased = lambda each: tuple(-1 if axis in each.varying else n for axis, n in enumerate(each.shape))
        types = tuple(each._replace(shape=erased(each)) for each in signature.types)
        operators = frozenset(name for name in definitions if name.startswith("aten::"))
        key = signature._replace(types=types), operators, jax.config.jax_enable_x64
        graphs = self._graphs.get_or_make(key, list)
        if (graph := next((each for each in graphs if each.conditions.hold_for(arrays)), None)) is None:
            graph = in_own_thread(lambda: Converted(Capture(self.skeleton, signature)))
            graphs.append(graph)
            for message in graph.warnings:
                warnings.warn(message, stacklevel=5)
            if not graph.conditions.hold_for(arrays):
                raise TypeError("The PyTorch module needs the value of a symbolic size.")
        return graph

    def exceptions_to_mode(self, mode: bool) -> dict[str, bool]:
        """A class may have a `train` of its own, for example to keep its batch norms in eval mode."""
        if all(type(each).train is torch.nn.Module.train for each in self.skeleton.modules()):
            return {}

        def ask() -> dict[str, bool]:
            module = without_weights(self.skeleton)
            module.train(mode)
            return {path: each.training for path, each in module.named_modules() if each.training != mode}

        return in_own_thread(ask)

    def rebuilt(self, state: Sequence[Any], names: Mapping[str, int], training: Sequence[bool]) -> Any:
        """A PyTorch module with these weights and buffers."""
        tensors: dict[int, torch.Tensor] = {}
        for name, old in named_tensors(self.skeleton):
            if (number := names[name]) not in tensors:
                tensors[number] = _like(old, to_tensor(_as_array(state[number]), old.dtype))
        module = copy_with(self.skeleton, {name: tensors[at] for name, at in names.items()}, torch.clone)
        for each, is_training in zip(module.modules(), training):
            each.training = is_training
        return module


def _type_of(array: Any, before: torch.dtype | None) -> TensorType:
    varying = tuple(axis for axis, size in enumerate(array.shape) if sizes.is_symbolic(size))
    shape = tuple(sizes.example_of(size) for size in array.shape)
    if any(shape[axis] < 2 for axis in varying):
        raise TypeError("torch.export cannot keep a size of 0 or 1 symbolic.")
    return TensorType(shape, torch_dtype(array.dtype, before), varying)
