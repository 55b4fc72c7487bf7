"""Keeping what a forward pass tells autograd, which `torch.export` leaves out of its graph.

`torch.no_grad()`, `.data` and the backward pass of a `torch.autograd.Function` each become a marker.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.cond import CondAutogradOp
from torch._higher_order_ops.while_loop import WhileLoopAutogradOp
from torch.autograd.function import BackwardCFunction
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import CheckpointFunction

from tracedispatch.pytorch import markers
from tracedispatch.pytorch.errors import UnsupportedTorchError

_IN_PLACE = frozenset(
    f"__{name}__" for name in "setitem iadd isub imul idiv itruediv ifloordiv imod ipow".split()
)
_TRANSPARENT = (CheckpointFunction, CondAutogradOp, WhileLoopAutogradOp)
"""The Functions whose gradient is that of their forward pass."""


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def is_differentiable(x: Tensor) -> bool:
    return bool(x.is_floating_point() or x.is_complex())


def _set_grad_enabled(is_enabled: bool) -> None:
    with torch._C.DisableTorchFunction():  # or export would move what follows into a subgraph
        torch._C._set_grad_enabled(is_enabled)


@contextlib.contextmanager
def _grad_enabled(is_enabled: bool) -> Iterator[None]:
    before = torch.is_grad_enabled()
    _set_grad_enabled(is_enabled)
    try:
        yield
    finally:
        _set_grad_enabled(before)


def _written(name: str, args: Any, kwargs: Any) -> Tensor | None:
    is_in_place = name.endswith("_") and not name.endswith(("__", "requires_grad_", "detach_"))
    target = args[0] if args and (is_in_place or name in _IN_PLACE or kwargs.get("inplace")) else None
    return next(iter(tensors_in(kwargs.get("out", target))), None)


class Gradients:
    """Runs each call that a forward pass makes."""

    def __init__(self, *, uses_autograd: bool) -> None:
        """If it `uses_autograd`, the weights and inputs require gradients, so a Function's backward is found.

        Otherwise any float is taken to need a gradient, and a Function cannot be differentiated.
        """
        self.uses_autograd = uses_autograd
        self._by_edge: dict[tuple[Any, int], Tensor] = {}
        """Each tensor, by its place in autograd's graph."""
        self._replaced: dict[int, tuple[Tensor, Tensor]] = {}
        self._detached: dict[int, tuple[Tensor, Tensor]] = {}
        """Each detached tensor, with the one whose memory it shares."""

    def call(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if func is torch._C._set_grad_enabled:
            return _set_grad_enabled(*args)
        args, kwargs = self.with_backward_passes((args, kwargs))
        name, field = getattr(func, "__name__", ""), getattr(func, "__self__", None)
        if field is Tensor.requires_grad and name == "__set__":
            return None if args[0].grad_fn else func(*args)
        if field is Tensor.data:  # export would take the result for a constant
            if name == "__set__":
                return self._overwrite(args[0], lambda: args[0].copy_(args[1]))
            func, name = Tensor.detach, "detach"
        tracked = [*filter(self._is_tracked, tensors_in((args, kwargs)))]
        # The forward pass of a Function runs with both kinds of gradient off, and gets a marker of its own.
        in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        is_off = not (torch.is_grad_enabled() or in_function)
        if (target := _written(name, args, kwargs)) is not None:
            if shared := self._detached.get(id(target if target._base is None else target._base)):
                if torch.is_grad_enabled() and any(each is not target for each in tracked):
                    raise UnsupportedTorchError(
                        "It writes a value that needs a gradient to a detached tensor."
                    )
                return self._overwrite(shared[1], lambda: func(*args, **kwargs))
            if is_off and tracked and target.is_floating_point():
                return self._overwrite(target, lambda: func(*args, **kwargs))
        result = func(*args, **kwargs)
        if name == "detach" and tracked:
            self._detached[id(result)] = result, args[0]
        elif is_off and tracked and tensors_in(result):
            result = pytree.tree_map_only(Tensor, lambda x: self._stopped(x, tracked), result)
        elif in_function and tracked and not self.uses_autograd and tensors_in(result):
            why = "The backward pass of a torch.autograd.Function could not be captured"
            refuse = lambda x: markers.without_backward(x, tracked, why) if is_differentiable(x) else x
            result = pytree.tree_map_only(Tensor, refuse, result)
        self.note(result)
        return result

    def _is_tracked(self, x: Tensor) -> bool:
        return bool(x.requires_grad) if self.uses_autograd else is_differentiable(x)

    def note(self, tree: Any) -> None:
        self._by_edge.update(((x.grad_fn, x.output_nr), x) for x in tensors_in(tree) if x.grad_fn)

    def _stopped(self, x: Tensor, arguments: list[Tensor]) -> Tensor:
        if not is_differentiable(x) or any(x is each for each in arguments):
            return x
        if not (x._is_view() and self._is_tracked(x._base)):
            return markers.stop_gradient(x)
        detached = x.detach()
        self._detached[id(detached)] = detached, x._base
        return detached

    def _overwrite(self, tensor: Tensor, write: Callable[[], Any]) -> Any:
        """A write that autograd does not see changes a tensor's values, and leaves it its gradient."""
        with _grad_enabled(False):
            old = tensor.clone()
            result = write()
            tensor.copy_(markers.straight_through(old, tensor))
        return result

    def with_backward_passes(self, tree: Any) -> Any:
        """`tree`, with a marker around each result of a `torch.autograd.Function`."""
        is_due = lambda x: id(x) in self._replaced or _is_of_function(x)
        if not any(map(is_due, tensors_in(tree))):
            return tree
        return pytree.tree_map_only(Tensor, lambda x: self._with_backward(x) if is_due(x) else x, tree)

    def _with_backward(self, output: Tensor) -> Tensor:
        if id(output) not in self._replaced:
            context = output.grad_fn
            with _grad_enabled(True):
                marked = self._marked(output, context)
            self._replaced[id(output)] = output, marked
            self._by_edge[context, output.output_nr] = output
        return self._replaced[id(output)][1]

    def _marked(self, output: Tensor, context: Any) -> Tensor:
        edges = [edge for edge in context.next_functions if edge[0] is not None]
        found = [getattr(edge[0], "variable", self._by_edge.get(edge)) for edge in edges]
        inputs = self.with_backward_passes([x for x in found if x is not None])
        try:
            if any(x is None or x.grad_fn not in (None, edge[0]) for x, edge in zip(found, edges)):
                raise RuntimeError("one of its inputs has been changed in place")
            cotangent = markers.cotangent(output)
            given = [torch.zeros(each.shape, dtype=each.dtype) for each in context._input_metadata]
            given[output.output_nr] = cotangent
            results = context.apply(*given)
            results = results if isinstance(results, tuple) else (results,)
            gradients = [each for each, is_needed in zip(results, context.needs_input_grad) if is_needed]
            pairs = [
                (x, g.sum_to_size(x.shape).to(x.dtype)) for x, g in zip(inputs, gradients) if g is not None
            ]
        except Exception as error:
            why = f"The backward pass of {context._forward_cls.__name__} could not be captured: {error}"
            return markers.without_backward(output, inputs, why.partition("\n")[0])
        return markers.with_backward(output, [x for x, _ in pairs], cotangent, [g for _, g in pairs])


def _is_of_function(x: Tensor) -> bool:
    return isinstance(x.grad_fn, BackwardCFunction) and x.grad_fn._forward_cls not in _TRANSPARENT
