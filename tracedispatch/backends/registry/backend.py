"""Backends that are added to JAX's own: registering their kernels, and finding them by name."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from tracedispatch import backends
from tracedispatch._jax import core, jaxprs, sizes
from tracedispatch._jax.source import Origin
from tracedispatch.autodiff.autograd import with_formula
from tracedispatch.autodiff.table import GradientTable
from tracedispatch.backends.registry.host import HostCall
from tracedispatch.dispatch import kernel_call
from tracedispatch.dispatch.backend import backend_in_use
from tracedispatch.dispatch.dispatcher import Dispatcher, all_operators, current_scope
from tracedispatch.dispatch.kernel_selection import Selection
from tracedispatch.dispatch.keys import Key, all_keys
from tracedispatch.dispatch.library import Library
from tracedispatch.dispatch.operator import Operator, Params
from tracedispatch.dispatch.table import NoKernelError, registry

ENTRY_POINTS = "tracedispatch.backends"
_BUILT_IN = {name: f"{backends.__name__}.{name}" for name in ("numpy", "pallas")}
_JAXS = ("cpu", "gpu", "tpu", "cuda", "rocm")

_BOOKKEEPING = frozenset(
    {"stage", "stop_gradient", "name", "optimization_barrier", "tap", "pvary", "platform_index", "device_put"}
    | {"sharding_constraint", "reshard", "random_wrap", "random_unwrap", "random_clone", kernel_call.NAME}
    | {"debug_print", "debug_callback", "pure_callback", "io_callback", "pallas_call"}
)
"""These compute nothing or hold code of their own, so no backend is asked for them."""

Observer = Callable[[Operator, Sequence[Any], Params, str], None]
"""Is told of each call, and whether a "kernel", a "decomposition" or "XLA" took it."""

_registered: dict[str, Backend] = {}
_lock = threading.RLock()


@dataclasses.dataclass(frozen=True)
class Use:
    backend: Backend
    strict: bool = False
    float64: bool = False
    observer: Observer | None = None

    @property
    def formulas(self) -> GradientTable | None:
        return self.backend.formulas

    @property
    def interpreted(self) -> bool:
        return self.float64 or self.observer is not None

    def note(self, op: Operator, args: Sequence[Any], params: Params, taker: str) -> None:
        if self.observer is not None:
            self.observer(op, args, params, taker)

    def scope(self) -> Any:
        """Makes this the backend of the current scope."""
        scope = current_scope()
        if scope.recorder is not None:  # which comes before any backend, so the kernels need a level above it
            scope = Dispatcher(scope.beneath, scope.state.without(Key.Tracer))
        selection = Selection(_Noting(self), None, self)
        return core.set_current_trace(scope.with_state(scope.state.including(self.backend.key, selection)))

    def __repr__(self) -> str:
        options = "".join(f", {name}=True" for name in ("strict", "float64") if getattr(self, name))
        return f'td.use_backend("{self.backend.name}"{options})'


@dataclasses.dataclass(frozen=True)
class _Noting:
    """Equal for equal uses, so that they share compiled code."""

    use: Use

    def __call__(self, op: Operator, entry: Any) -> None:
        if entry.kind == "decomposition":
            self.use.note(op, (), {}, "decomposition")


@dataclasses.dataclass(eq=False)
class Backend:
    """What `tracedispatch gen-backend` makes of a backend file. The fields are that file's keys."""

    name: str
    namespace: str
    kernel_class: type
    _: dataclasses.KW_ONLY
    supported: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """From operators' names to methods' names, as is `autograd`."""
    autograd: Mapping[str, str] = dataclasses.field(default_factory=dict)
    full_codegen: Sequence[str] = ()
    ir_gen: Sequence[str] = ()
    non_native: Sequence[str] = ()
    host: bool = False
    use_out_as_primary: bool = False
    device_guard: bool = False

    def register(self) -> None:
        """It takes the place of an earlier backend from the same namespace, as after a reload."""
        with _lock:
            if (earlier := _registered.get(self.name)) is self:
                return
            if owner := taken_by(self.name, self.namespace):
                raise ValueError(f"The backend {self.name} exists already: {owner}.")
            self.kernels = self.kernel_class()
            self.key: Key = next((k for k in all_keys() if k.name == self.name), None) or Key(self.name)
            self.formulas = GradientTable() if self.autograd else None
            if earlier is not None:
                earlier.close()
            self._library = Library(self.namespace)
            self._register_kernels()
            _registered[self.name] = self

    def close(self) -> None:
        """Undo `register`."""
        if _registered.get(self.name) is self:
            del _registered[self.name]
            self._library.close()

    def _register_kernels(self) -> None:
        library, methods = self._library, {**self.supported, **self.autograd}
        for op in map(library.define, self.non_native):
            if self.host:
                library.shape_rule(op)(getattr(self.kernels, f"{methods[op.name]}_shape"))
        operators = all_operators()  # a file may list primitives that this version of JAX lacks
        for name in operators.keys() & {*self.ir_gen, *self.full_codegen}:
            if name in self.ir_gen or not registry.at(operators[name], None):
                library.impl(name, self.key)(self._whole(operators[name]))
        for name in operators.keys() & methods.keys():
            library.impl(name, self.key)(kernel := Kernel(self, operators[name], methods[name]))
            if name in self.autograd and self.formulas is not None:
                self.formulas.formula(name, when=kernel.accepts)(kernel.formula)
        library.fallback(self.key)(self._on_xla)

    @property
    def use(self) -> Use:
        use = backend_in_use.get()
        return use if isinstance(use, Use) and use.backend is self else Use(self)

    def _whole(self, op: Operator) -> Callable[..., Any]:
        def whole_on_xla(*args: Any, **params: Any) -> Any:
            if op.name not in self.full_codegen:
                return self._on_xla(op, args, params)
            self.use.note(op, args, params, "kernel")
            return op(*args, **params)

        return whole_on_xla

    def _on_xla(self, op: Operator, args: tuple[Any, ...], params: Params) -> Any:
        avals = [core.typeof(array) for array in op.pack(args, params)[0]]
        moves_keys = any(map(core.is_key_type, avals)) and not op.primitive.name.startswith("random_")
        if op.primitive.name not in _BOOKKEEPING and not moves_keys:
            if (use := self.use).strict:
                raise self.refusal(op, avals)
            use.note(op, args, params, "XLA")
        return op(*args, **params)

    def refusal(self, op: Operator, avals: Sequence[Any]) -> NoKernelError:
        types, line = ", ".join(map(core.describe, avals)) or "no arrays", Origin.here().line
        is_listed = op.name in self.supported or op.name in self.autograd
        cure = (
            "Its kernel declines the call"
            if is_listed
            else f"Add {op.schema.name} to `supported` in its file"
        )
        return NoKernelError(
            f'Backend "{self.name}" cannot run {op.name} on {types}{f" ({line})" if line else ""}.\n'
            f"{cure}. Without strict=True it would run on XLA."
        )


class Kernel:
    """One method of a backend's class, as the dispatcher and the gradient table call it."""

    def __init__(self, backend: Backend, op: Operator, method: str) -> None:
        self.backend, self.op, self.__name__ = backend, op, method
        self.has_formula = op.name in backend.autograd

    def run(self, args: Sequence[Any], params: Params) -> Any:
        """The method itself."""
        out = getattr(self.backend.kernels, self.__name__)(*args, **params)
        # Some primitives have one result in one version of JAX, and a list of one in another.
        return [out] if hasattr(out, "shape") and not self.op.has_one_result else out

    def _takes_sizes(self, arrays: Sequence[Any]) -> bool:
        shapes = (size for array in arrays for size in getattr(array, "shape", ()))
        return self.__name__.endswith("_symint") or not any(map(sizes.is_symbolic, shapes))

    def accepts(self, /, *args: Any, **params: Any) -> bool:
        """Whether a kernel with a formula takes arguments of these types. A host kernel cannot be asked."""
        types, packed = self.op.pack(args, params)
        if not self._takes_sizes(types) or self.backend.host:
            return self._takes_sizes(types)
        probe = lambda *arrays: [] if self.run(*self.op.unpack(arrays, packed)) is NotImplemented else [0]
        return bool(jaxprs.stage(probe, types).out_avals)

    def formula(self, /, *args: Any, **params: Any) -> Any:
        use = self.backend.use
        use.note(self.op, args, params, "kernel")
        if self.backend.host:
            return HostCall.of(self, use, args, params).with_backward(args, params)
        return self.run(args, params)

    def __call__(self, /, *args: Any, **params: Any) -> Any:
        op, use = self.op, self.backend.use
        arrays, packed = op.pack(args, params)
        if not self._takes_sizes(arrays):
            return NotImplemented
        with _on_device_of(arrays) if self.backend.device_guard else contextlib.nullcontext():
            if self.has_formula:
                types, named = op.unpack([*map(core.typeof, arrays)], packed)
                return (
                    with_formula(self.formula, op, packed)(*arrays)
                    if self.accepts(*types, **named)
                    else NotImplemented
                )
            if self.backend.host:
                out = HostCall.of(self, use, args, params)(*arrays)
            else:
                out = self.run(*op.unpack([*map(core.as_array, arrays)], packed))
        if out is not NotImplemented:
            use.note(op, args, params, "kernel")
        return out


def _on_device_of(arrays: Sequence[Any]) -> Any:
    devices = {
        device for x in arrays if type(x) is core.ConcreteArray and x.committed for device in x.devices()
    }
    return jax.default_device(devices.pop()) if len(devices) == 1 else contextlib.nullcontext()


def _installed() -> dict[str, str]:
    """The module of each backend that can be loaded by name."""
    from importlib.metadata import entry_points  # which is slow to import

    return {point.name.lower(): point.module for point in entry_points(group=ENTRY_POINTS)} | _BUILT_IN


def taken_by(name: str, namespace: str) -> str | None:
    """Who has this name, unless nobody or that very namespace does."""
    name = name.lower()
    if name in _JAXS or any(key.name.lower() == name and not key.is_backend for key in all_keys()):
        return "it is a dispatch key"
    if name in _BUILT_IN:
        return None if namespace == f"{name}_backend" else f"it is {name}_backend"
    owner = _registered[name].namespace if name in _registered else _installed().get(name, namespace)
    return None if owner.rpartition(".")[2] == namespace else f"it is {owner}"


def find_backend(name: str) -> Backend:
    if not isinstance(name, str):
        raise TypeError(f'A backend is given by its name, such as "numpy", got {name!r}.')
    if (name := name.lower()) not in _registered and (module := _installed().get(name)):
        importlib.import_module(module).register()
    if name not in _registered:
        known = sorted({*_registered, *_installed()})
        raise ValueError(
            f"There is no backend {name!r}. The backends are {', '.join(known)}. "
            "Install the package of yours, or import it first."
        )
    return _registered[name]
