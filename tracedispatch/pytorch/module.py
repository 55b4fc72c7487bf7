"""The NNX modules that `td.from_torch` makes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn, Self

import jax
import jax.numpy as jnp
from flax import nnx

from tracedispatch._jax import core
from tracedispatch.dispatch.values import Value, ValueTracer, plain
from tracedispatch.modules.paths import has_layers
from tracedispatch.tools.taps import within_tapped

if TYPE_CHECKING:
    import torch

    from tracedispatch.pytorch.exporting import Entry
    from tracedispatch.pytorch.source import Source

FROZEN = "frozen"
"""The tag of a parameter that has `requires_grad=False`."""


class Buffer(nnx.Variable):
    """A PyTorch buffer. The running statistics of a batch norm are `nnx.BatchStat`s instead."""


class _ReadOnly:
    """A model's `config`. Its graphs were captured with these settings, so they cannot be changed."""

    def __init__(self, config: Any) -> None:
        vars(self)["_config"] = config

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_config"), name)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"Set config.{name} on the PyTorch module, before td.from_torch.")

    def __repr__(self) -> str:
        return repr(self._config)


class TorchModule(nnx.Module):
    """A PyTorch module as an NNX one. Its submodules, parameters and buffers keep their names."""

    def __init__(self, source: Source, torch_layer: str | None) -> None:
        self._source = source
        self.torch_layer = torch_layer
        """One of "Linear", "Embedding", "Conv", "ConvTranspose" and transformers' "Conv1D", or else None."""
        self.deterministic = not source.skeleton.training  # the attribute that NNX's train() and eval() set

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """As the PyTorch module is called. `rngs=` gives the random stream, in place of the model's own."""
        return self._run("__call__", args, kwargs)

    def _run(self, entry: Entry, args: Any, kwargs: dict[str, Any]) -> Any:
        rngs = kwargs.pop("rngs", None) or vars(self).get("rngs")
        stream = (lambda: rngs.dropout()) if isinstance(rngs, nnx.Rngs) else rngs
        variables, names = self._variables()
        state = [_unless_frozen(each) for each in variables]
        with within_tapped(self) as taps:
            result, changed = self._source.call(
                entry, state, names, self._training(), (args, kwargs), stream, taps=taps
            )
        for number, value in changed.items():
            variables[number].set_value(jax.lax.stop_gradient(value))
        return result

    def _infer(self, entry: Entry, /, *args: Any, **kwargs: Any) -> Any:
        """For `generate`: in eval mode, with no change to a buffer, and with integers known to be small."""
        variables, names = self._variables()
        state, training = [*map(_read, variables)], [False] * len(self._training())
        return self._source.call(entry, state, names, training, (args, kwargs), None, checks=False)[0]

    def _at(self, path: str, *, is_module: bool) -> Any:
        found: Any = self
        for name in path.split(".") if path else ():
            found = vars(found).get(name) if isinstance(found, TorchModule) else None
        if not (isinstance(found, TorchModule) if is_module else _is_variable(found)):
            raise TypeError(
                f"{path!r} is no longer what td.from_torch made. To replace a part of a model, do so in "
                "PyTorch first, or put the model inside an NNX module of your own."
            )
        return found

    def _variables(self) -> tuple[list[nnx.Variable], dict[str, int]]:
        """Each variable once, and the number of the one at each of PyTorch's paths."""
        found = {name: self._at(name, is_module=False) for name in self._source.names}
        distinct = {id(each): each for each in found.values()}
        numbers = {key: number for number, key in enumerate(distinct)}
        return [*distinct.values()], {name: numbers[id(each)] for name, each in found.items()}

    def _training(self) -> list[bool]:
        modules = [self._at(path, is_module=True) for path in self._source.modules]
        for module, (path, made_from) in zip(modules, self._source.skeleton.named_modules()):
            if module._source.skeleton is not made_from:
                raise TypeError(f"{path!r} has been replaced. Do that in PyTorch, before td.from_torch.")
        return [module.training for module in modules]

    @property
    def training(self) -> bool:
        return not self.deterministic

    def train(self, mode: bool = True, **attributes: Any) -> Self:  # type: ignore[override]
        """Turn dropout on, and have batch norm use and update the batch's statistics."""
        (super().train if mode else super().eval)(**attributes)
        for path, is_training in self._source.exceptions_to_mode(mode).items():
            self._at(path, is_module=True).deterministic = not is_training
        return self

    def eval(self, **attributes: Any) -> Self:  # type: ignore[override]
        return self.train(False, **attributes)

    def set_view(self, deterministic: bool | None = None, use_running_average: bool | None = None) -> None:
        """For `nnx.view`. A batch norm follows `use_running_average`, and all else `deterministic`."""
        wanted = use_running_average if "running_mean" in vars(self) else deterministic
        if wanted is not None:
            self.deterministic = wanted

    def to_torch(self) -> torch.nn.Module:
        """A copy of the PyTorch module, on the CPU, with this model's weights, buffers and mode.

        Quantized weights become floats, and LoRA's factors are merged into theirs.
        """
        variables, names = self._variables()
        state = [plain(_read(each)) for each in variables]
        module = self._source.rebuilt(state, names, self._training())
        return module  # type: ignore[no-any-return]

    def generate(self, inputs: Any = None, /, **options: Any) -> jax.Array:
        """Generate tokens as transformers' `generate` does, with a static cache and a compiled loop.

        Dropout is off. Sampling draws from the model's stream, or from `key=`. An option that is not
        implemented raises an error, whether it is given here or in the model's `generation_config`.
        """
        if (
            not hasattr(self._source.skeleton, "generation_config")
            or not self._source.skeleton.can_generate()
        ):
            raise TypeError(
                f"{type(self._source.skeleton).__name__} cannot generate. Load a model of transformers "
                "with a language modelling head, as AutoModelForCausalLM does."
            )
        from tracedispatch.pytorch.generation.generate import generate

        return generate(self, inputs, options)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """The PyTorch module's settings, and its own methods, such as CLIP's `get_text_features`."""
            if name.startswith("_") or "_source" not in vars(self):
                raise AttributeError(name)
            skeleton = self._source.skeleton
            value = inspect.getattr_static(skeleton, name, self)
            if name in ("config", "generation_config") and value is not self:
                return _ReadOnly(value) if name == "config" else value
            if inspect.isfunction(value) and (name == "forward" or not _is_housekeeping(value)):
                return functools.partial(TorchModule._method, self, name)
            if name in vars(skeleton) and isinstance(value, (bool, int, float, str, tuple)):
                return value
            if skeleton._parameters.get(name, self) is None:  # such as the bias of a layer without one
                return None
            raise AttributeError(
                f"The NNX model of {type(skeleton).__name__} has no attribute {name!r}. For PyTorch's own "
                "methods, use model.to_torch()."
            )

        def __setattr__(self, name: str, value: Any) -> None:
            if "_source" in vars(self) and name not in vars(self) and not name.startswith("_"):
                skeleton = self._source.skeleton
                parts = skeleton._parameters | skeleton._buffers | skeleton._modules
                if name in vars(skeleton) or parts.get(name, self) is None:
                    raise AttributeError(f"Set {name} on the PyTorch module, before td.from_torch.")
            super().__setattr__(name, value)

    def _method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(name, args, kwargs)


has_layers(TorchModule.__call__, TorchModule._method)


class TorchContainer(TorchModule):
    """A `Sequential`, or a list or a dict of modules or parameters."""

    def _keys(self) -> list[str]:
        skeleton = self._source.skeleton
        return [*skeleton._modules, *skeleton._parameters]

    def __len__(self) -> int:
        return len(self._keys())

    def __getitem__(self, key: int | str | slice) -> Any:
        if isinstance(key, slice):
            return [vars(self)[name] for name in self._keys()[key]]
        return vars(self)[key if isinstance(key, str) else self._keys()[key]]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._keys() if hasattr(self._source.skeleton, "keys") else self[:])


def _is_housekeeping(method: Any) -> bool:
    """Whether it is one that all models inherit, such as `to` or `resize_token_embeddings`."""
    home = str(method.__module__)
    return home.startswith(("torch.", "transformers.")) and not home.startswith("transformers.models.")


def _is_variable(found: Any) -> bool:
    """`td.lora` puts a module in a weight's place, which is read as a variable is."""
    return isinstance(found, nnx.Variable) or (isinstance(found, nnx.Module) and hasattr(found, "shape"))


def _read(variable: Any) -> Any:
    return variable.get_value() if isinstance(variable, nnx.Variable) else variable[...]


def _unless_frozen(variable: Any) -> Any:
    """A frozen weight has no gradient, but the LoRA factors that stand in its place do."""
    value = _read(variable)
    is_frozen = getattr(variable, "tag", None) == FROZEN and isinstance(value, core.Tracer)
    return (
        jax.lax.stop_gradient(value) if is_frozen and not isinstance(value, (Value, ValueTracer)) else value
    )


def convert(module: torch.nn.Module, rngs: nnx.Rngs | None) -> TorchModule:
    from tracedispatch.pytorch.source import in_own_thread, without_weights

    model = _convert(module, in_own_thread(lambda: without_weights(module)), "", {})
    model.rngs = nnx.Rngs(dropout=0 if rngs is None else rngs.dropout())
    return model  # type: ignore[no-any-return]


def _convert(module: Any, skeleton: Any, prefix: str, made: dict[int, Any]) -> Any:
    """`made` has what each module and tensor became, so that shared ones stay shared."""
    from torch import nn

    from tracedispatch.pytorch.source import Source

    containers = nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict
    cls = TorchContainer if isinstance(module, containers) else TorchModule
    node = made[id(module)] = cls(Source(skeleton), _layer_of(module))
    has_statistics = isinstance(module, nn.modules.batchnorm._NormBase)
    parts = {**module._parameters, **module._buffers, **module._modules}
    for name, part in ((name, part) for name, part in parts.items() if part is not None):
        if name in vars(node):
            raise ValueError(f"td.from_torch needs the name of {prefix}{name} for itself. Rename that part.")
        if id(part) in made:
            pass
        elif name in module._modules:
            _convert(part, skeleton._modules[name], f"{prefix}{name}.", made)
        elif name in module._buffers:
            made[id(part)] = (nnx.BatchStat if has_statistics else Buffer)(_values(part, prefix + name))
        else:
            tag: dict[str, Any] = {} if part.requires_grad else {"tag": FROZEN}
            made[id(part)] = nnx.Param(_values(part, prefix + name), **tag)
        setattr(node, name, made[id(part)])
    return node


def _values(tensor: torch.Tensor, name: str) -> Any:
    from tracedispatch.pytorch.tensors import jax_dtype, to_numpy

    if not tensor.is_meta:
        return jnp.asarray(to_numpy(tensor, name))
    shape, dtype = tuple(tensor.shape), jax_dtype(tensor.dtype)
    # `nnx.eval_shape` takes only arrays out of its function. Under `jit`, the NaN shows the mistake.
    filler = jnp.nan if tensor.is_floating_point() else 0
    return jax.ShapeDtypeStruct(shape, dtype) if core.is_evaluating() else jnp.full(shape, filler, dtype)


def _layer_of(module: Any) -> str | None:
    """Which layer's layout its `weight` has."""
    from torch import nn

    kinds = {
        "Linear": isinstance(module, nn.Linear),
        "Embedding": isinstance(module, (nn.Embedding, nn.EmbeddingBag)),
        "ConvTranspose": isinstance(module, nn.modules.conv._ConvTransposeNd),
        "Conv": isinstance(module, nn.modules.conv._ConvNd),
        "Conv1D": type(module).__name__ == "Conv1D" and hasattr(module, "nf"),
    }
    return next((kind for kind, applies in kinds.items() if applies), None)
