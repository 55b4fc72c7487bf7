"""How an NNX model holds adapted weights, so that NNX's own gradients and optimizer see only the factors.

An `Adapter` module takes the place of the weight's variable. Its factors are `nnx.LoRAParam`s, and every
other parameter of the model is `Frozen`.
"""

from __future__ import annotations

import functools
import inspect
import threading
import types
from collections.abc import Callable
from typing import Any, NoReturn

import jax
from flax import nnx

from tracedispatch._jax import nnx as insides
from tracedispatch.dispatch.values import MakesValues, Value, ValueTracer, plain, unwrap, wrap
from tracedispatch.dispatch.with_values import accepting_values, accepts_values, substitute
from tracedispatch.weights.adapted import LoRA

_THAWED = "thawed_type"
_CALLS = ("__call__", "_run", "_infer")
"""A model from `td.from_torch` reads its layers' weights in the last two. `_infer` is without dropout."""


class Frozen(nnx.Variable):  # type: ignore[type-arg]
    """A parameter of a model from `td.lora` that does not train. It is not an `nnx.Param`.

    A filter that is to select all weights, as in `nnx.StateAxes`, must name it: `(nnx.Param, td.Frozen)`.
    """

    def get_value(self, **options: Any) -> Any:
        value = insides.read_value(self)
        if self.has_metadata(_THAWED) or isinstance(value, Value):
            return thawed(self, wrap(value) if accepts_values() else value).get_value(**options)
        return super().get_value(**options)


class _ReadOnly(Frozen):
    """What a method gets for an adapter or a value. It exists only for that read, so a write is refused."""

    def set_value(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("A weight that is adapted or quantized cannot be assigned to.")


class Spy(nnx.Param):  # type: ignore[type-arg]
    """Reports the shape with which it is read. A trace does not show which axes `nnx.vmap` took away."""

    def get_value(self, **options: Any) -> Any:
        self.get_metadata("report")(insides.read_value(self).shape)
        return super().get_value(**options)


def frozen(variable: Any, value: Any) -> Any:
    """A new variable with this value, which remembers the class of a parameter."""
    kind = {} if type(variable) is nnx.Param or isinstance(variable, Frozen) else {_THAWED: type(variable)}
    return Frozen.from_metadata(value, variable.get_metadata() | kind)


def thawed(variable: Any, value: Any) -> Any:
    """A new variable with this value, of the class that `variable` had before it was frozen."""
    metadata = variable.get_metadata()
    cls = metadata.pop(_THAWED, nnx.Param) if isinstance(variable, Frozen) else type(variable)
    return cls.from_metadata(value, metadata)


class Adapter(nnx.Module, MakesValues):
    """A weight and its factors. It is read as a variable is."""

    def __init__(
        self, base: Any, down: Any, up: Any, settings: LoRA, key: Any = None, count: Any = None
    ) -> None:
        """The arguments are variables, but for `settings`."""
        self.base, self.down, self.up = base, down, up
        self.roles, self.scale, self.rate = settings.full_roles, settings.scale, settings.rate
        self.key, self.count = nnx.data(key), nnx.data(count)
        self.deterministic = False
        self.unties = False
        """Whether the base is also used elsewhere without these factors, as PEFT adapts a tied weight."""

    def set_view(self, deterministic: bool | None = None) -> None:
        """For `nnx.view`.

        Args:
            deterministic: Whether to turn the dropout before the factors off.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def weight(self) -> LoRA:
        """Without dropout."""
        base, down, up = (unwrap(insides.read_value(each)) for each in (self.base, self.down, self.up))
        return LoRA(base, down, up, self.roles, self.scale, self.rate).replace()  # which checks their shapes

    def as_variable(self) -> Any:
        """For one read. Where values do not act as arrays, it has to hold the whole sum."""
        weight = self.weight()
        if not accepts_values():
            return _ReadOnly.from_metadata(plain(weight), self.base.get_metadata())
        if self.key is not None and not (self.deterministic or _running.infers):
            keys, counts = self.key.get_value(), self.count.get_value()
            drawn = jax.vmap(jax.random.fold_in)(keys.ravel(), counts.ravel())
            weight = weight.replace(key=drawn.reshape(keys.shape))
            self.count.set_value(counts + 1)
        return _ReadOnly.from_metadata(wrap(weight), self.base.get_metadata())

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "dtype", "ndim", "size", "sharding", "get_metadata", "has_metadata"):
            return getattr(self.base, name)
        if name in ("value", "get_value", "T", "mT", "astype", "reshape", "transpose", "swapaxes", "squeeze"):
            return getattr(self.as_variable(), name)
        return object.__getattribute__(self, name)

    def __jax_array__(self) -> Any:
        return self.as_variable().get_value()


def _of_the_variable(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.as_variable(), name)(*args)


for _name in "getitem neg add sub mul truediv matmul pow radd rsub rmul rtruediv rmatmul".split():
    setattr(Adapter, f"__{_name}__", _of_the_variable(f"__{_name}__"))


class _Running(threading.local):
    methods = 0
    """How many methods of adapted modules this thread is in."""
    infers = False


_running = _Running()


def _with_values(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def run(*args: Any, **kwargs: Any) -> Any:
        before = _running.methods, _running.infers
        _running.methods, _running.infers = before[0] + 1, before[1] or method.__name__ == "_infer"
        try:
            if accepts_values():
                return method(*args, **kwargs)
            with accepting_values():
                return substitute(method(*args, **kwargs), ValueTracer, plain, lambda _: False)
        finally:
            _running.methods, _running.infers = before

    return run


def _attribute(item: Any) -> Any:
    """Within a method, a weight is a true variable, which any function of JAX's takes."""
    if type(item) is Adapter and _running.methods:
        return item.as_variable()
    if (
        _running.methods
        and insides.is_variable(item)
        and isinstance(value := insides.read_value(item), Value)
    ):
        metadata = frozen(item, value).get_metadata()
        return _ReadOnly.from_metadata(wrap(value) if accepts_values() else plain(value), metadata)
    return item


@functools.cache
def adapted_class(cls: Any, owns_weights: bool) -> Any:
    """A subclass whose calls let values act as arrays, as PyTorch's `parametrize` makes one for each layer.

    A value works only if no JAX transformation lies between it and the scope that accepts it. `nnx.grad` and
    `nnx.scan` are such transformations, so the scope has to begin inside the module's own call. For a module
    that owns weights, every method counts, such as `Embed.attend`.
    """
    own = (base for base in cls.__mro__ if base not in nnx.Module.__mro__)
    names = {name for base in own for name in vars(base) if owns_weights and not name.startswith("__")}
    methods = {name: inspect.getattr_static(cls, name, None) for name in (*names, *_CALLS)}
    members: dict[str, Any] = {
        name: _with_values(fn) for name, fn in methods.items() if inspect.isfunction(fn)
    }
    if owns_weights:
        members["__getattribute__"] = lambda self, name: _attribute(cls.__getattribute__(self, name))
    elif not members:
        return cls
    members["__reduce_ex__"] = lambda self, _: (_blank, (cls, owns_weights), self.__getstate__())
    members |= {"_unadapted": cls, "__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return types.new_class(
        cls.__name__, (cls,), insides.subclass_options(cls), lambda body: body.update(members)
    )


def _blank(cls: type, owns_weights: bool) -> Any:
    return insides.blank(adapted_class(cls, owns_weights))


def unadapted_class(cls: type) -> Any:
    return vars(cls).get("_unadapted", cls)
