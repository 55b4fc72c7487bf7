"""Watching a forward pass while it is exported: which module and line make each call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.fx.traceback
from torch.overrides import TorchFunctionMode

from tracedispatch._jax.source import current_traceback
from tracedispatch.pytorch import containers, markers
from tracedispatch.pytorch.autograd import Gradients
from tracedispatch.pytorch.errors import Site, UnsupportedTorchError

SITE = "tracedispatch_site"
"""The key, in a node's custom metadata, of the number of its site."""
_WITH_BODIES = (torch.ops.higher_order.cond, torch.ops.higher_order.while_loop)


def is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def _is_in_body() -> bool:
    """Dynamo traces the bodies of `torch.cond` and `torch.while_loop`, and allows no side effect there."""
    return torch.compiler.is_dynamo_compiling()


class Watcher(TorchFunctionMode):
    def __init__(self, *, taps: bool, uses_autograd: bool) -> None:
        """With `taps`, each module's inputs and outputs pass through a marker."""
        super().__init__()
        self.gradients = Gradients(uses_autograd=uses_autograd)
        self.sites: list[Site] = []
        self.taps: list[tuple[str, bool, containers.Template]] = []
        """For each marker: its module's path, whether it is at the inputs, and their containers."""
        self.failure: tuple[BaseException, str, Site] | None = None
        """The last error of a PyTorch function, with that function's name."""
        self.has_hooks = False
        """Whether the forward pass gives a tensor a backward hook."""
        self._has_taps = taps
        self._running: list[tuple[str, list[Any]]] = [("", [])]
        """The modules that have been entered, each with its inputs and their tapped copies."""
        self._draws: dict[int, torch.Tensor] = {}

    def follow(self, module: torch.nn.Module) -> None:
        for path, each in module.named_modules():
            if path:
                each.register_forward_pre_hook(functools.partial(self._enter, path), prepend=True)
                each.register_forward_hook(self._leave, always_call=True)

    def _enter(self, path: str, module: Any, args: Any) -> Any:
        if _is_in_body():
            return None
        self._running.append((path, copies := []))
        if not self._has_taps:
            return None
        tapped = self._tapped(args[0] if len(args) == 1 else args, is_input=True)
        tapped = (tapped,) if len(args) == 1 else tapped
        copies += [(old, new, new._version) for old, new in zip(args, tapped) if is_tensor(old)]
        return tapped

    def _leave(self, module: Any, args: Any, output: Any) -> Any:
        if _is_in_body():
            return None
        for old, new, version in self._running[-1][1]:
            if new._version != version:  # the module works in place
                old.copy_(new)
        output = self._tapped(output, is_input=False) if self._has_taps else None
        self._running.pop()
        return output

    def _tapped(self, value: Any, *, is_input: bool) -> Any:
        """An object, such as a cache, must stay the same one. A tap sees None in its place."""
        leaves, template = containers.flatten(value, lambda x: is_tensor(x) or containers.is_object(x))
        if not (tensors := [*filter(is_tensor, leaves)]):
            return value
        seen = containers.unflatten(template, [x if is_tensor(x) else None for x in leaves])
        self.taps.append((self._running[-1][0], is_input, containers.flatten(seen, is_tensor)[1]))
        new = iter(markers.tap(tensors, len(self.taps) - 1))
        return containers.unflatten(template, [next(new) if is_tensor(x) else x for x in leaves])

    def _watched(self, body: torch.fx.GraphModule) -> Callable[..., Any]:
        """Export runs Dynamo's graph of a body. That is when its `no_grad`s and Functions can be seen."""
        if self._has_taps and any(node.meta.get("nn_module_stack") for node in body.graph.nodes):
            raise UnsupportedTorchError(
                "td.capture and td.patch cannot reach a submodule that is called within torch.cond or "
                "torch.while_loop. Use them on that submodule, or write the branch with torch.where."
            )
        for node in body.graph.find_nodes(op="call_function", target=torch._C._autograd._get_data_attr):
            node.target = torch.detach  # Dynamo's form of `.data` does not reach a mode
        body.recompile()

        def run(*operands: Any) -> Any:
            self.gradients.note(operands)
            with self:
                result = body(*operands)
            return self.gradients.with_backward_passes(result)

        return run

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if _is_in_body():
            return func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", str(func))
        if (
            name in ("lt", "__lt__")
            and id(args[0]) in self._draws
            and not is_tensor(args[-1])
            and args[-1] == 0
        ):
            # LayerDrop's `if torch.rand([]) < rate`, whose outcome is known at its usual rate of 0.
            return torch.tensor(False)
        if func in _WITH_BODIES:
            args = [self._watched(each) if isinstance(each, torch.fx.GraphModule) else each for each in args]
        self.has_hooks |= name == "register_hook"
        self.sites.append(site := Site(self._running[-1][0], current_traceback()))
        try:
            with torch.fx.traceback.annotate({SITE: len(self.sites) - 1}):
                result = self.gradients.call(func, args, kwargs or {})
        except Exception as error:
            self.failure = error, name, site
            raise
        if func is torch.rand and not result.ndim:
            self._draws[id(result)] = result
        return result
