"""`td.from_torch`. PyTorch and Flax are imported when it is called."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from flax import nnx

    from tracedispatch.pytorch.module import TorchModule


def from_torch(module: torch.nn.Module, *, rngs: nnx.Rngs | None = None) -> TorchModule:
    """Return a PyTorch module as an `nnx.Module`, with a copy of its weights. The module is not changed.

    Call it as the module is called, with JAX arrays in place of tensors. Each new signature is captured with
    `torch.export`, and after that PyTorch does not run. A module on the meta device gives a model that has
    shapes but no values, for `td.estimate`.

    Args:
        rngs: Dropout and other random operators draw from its stream `dropout`. By default, `nnx.Rngs(0)`.
    """
    if importlib.util.find_spec("torch") is None:
        raise ImportError("td.from_torch needs PyTorch: pip install 'tracedispatch[torch]'.")
    import torch
    from flax import nnx

    from tracedispatch.pytorch.exporting import named_tensors
    from tracedispatch.pytorch.module import convert

    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"td.from_torch takes a torch.nn.Module, got a {type(module).__name__}.")
    if not isinstance(rngs, nnx.Rngs | None):
        raise TypeError(f"rngs must be an nnx.Rngs, got a {type(rngs).__name__}.")
    module = getattr(module, "_orig_mod", module)  # of torch.compile
    if any(isinstance(each, torch.jit.ScriptModule) for each in module.modules()):
        raise TypeError("td.from_torch cannot capture TorchScript. Give it the module that was scripted.")
    for name, tensor in named_tensors(module):
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} has no shape yet. Call the lazy module once, before td.from_torch.")
        if name == "rngs" or name.startswith("rngs."):
            raise ValueError("The module has a part called rngs, which is the name of the random stream.")
    return convert(module, rngs)
