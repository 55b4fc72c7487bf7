"""The devices that a call runs on, or that a graph is compiled for."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, Mesh, Sharding

from tracedispatch._jax import core
from tracedispatch.dispatch.keys import Key, backend_for

_PLATFORMS = {"cuda": "gpu", "rocm": "gpu"}


class Target(NamedTuple):
    """A description of devices, which need not be present: `Target("tpu", "TPU v5 lite", mesh)`."""

    platform: str | None
    """Such as "cpu", "gpu" or "tpu". None if the program must serve several platforms, as an export may."""
    device_kind: str | None = None
    mesh: AbstractMesh | None = None
    """None for one device."""

    @property
    def backend(self) -> Key:
        """The key whose kernels the program gets. On a mesh, they run on each shard."""
        return backend_for(self.platform)

    @property
    def platform_or_default(self) -> str:
        """The platform, or this machine's if the program must serve several."""
        return self.platform or jax.default_backend()

    @property
    def lowering_platform(self) -> str:
        """`platform_or_default`, as `lowering_platforms` names it."""
        if self.platform_or_default != "gpu":
            return self.platform_or_default
        return "rocm" if jax.export.default_export_platform() == "rocm" else "cuda"

    def __str__(self) -> str:
        """Such as "GPU", or "8 GPUs in a mesh of data=4, model=2"."""
        name = self.platform.upper() if self.platform else None
        if self.mesh is None:
            return name or "any device"
        axes = ", ".join(f"{axis}={size}" for axis, size in self.mesh.shape.items())
        return f"{self.mesh.size} {name or 'device'}s in a mesh of {axes}"

    @staticmethod
    def of_device(device: Any) -> Target:
        return Target(device.platform, device.device_kind)

    @staticmethod
    def of_call(arrays: Sequence[Any]) -> Target:
        """Where JAX would run a call on these arrays: where they are committed, or else by default."""
        if sole := sole_device():
            return sole
        if found := Target.named_by(x for x in arrays if type(x) is core.ConcreteArray):
            return found
        default = _default(jax.config.jax_default_device)
        mesh = jax.sharding.get_abstract_mesh()
        return _of_mesh(mesh, default) if mesh.size > 1 else default

    @staticmethod
    def named_by(items: Iterable[Any]) -> Target | None:
        """The devices of the first item that names any: a sharding, or an array or a shape that has one."""
        for item in items:
            if type(item) is core.ConcreteArray:
                item = item.committed and item.sharding
            elif type(item) is jax.ShapeDtypeStruct:
                item = item.sharding
            if isinstance(item, Sharding) and (found := _of_sharding(item)):
                return found
        return None

    def on_platforms(self, platforms: Sequence[str]) -> Target:
        """The same mesh on other platforms, named as `jax.export` names them."""
        names = {_PLATFORMS.get(name, name) for name in platforms}
        platform = names.pop() if len(names) == 1 else None
        return self if not platforms or platform == self.platform else Target(platform, None, self.mesh)


@functools.cache
def sole_device() -> Target | None:
    """The CPU, if it is the only device there is. Then no call has to be examined."""
    is_sole = jax.default_backend() == "cpu" and jax.device_count() == 1
    return Target.of_device(jax.devices()[0]) if is_sole else None


@functools.lru_cache(64)
def _default(device: Any) -> Target:
    """JAX's setting `jax_default_device` may be a device, a platform's name or None."""
    is_device = hasattr(device, "platform")
    return Target.of_device(device if is_device else jax.local_devices(backend=device)[0])


def _of_mesh(mesh: Mesh | AbstractMesh, otherwise: Target) -> Target:
    """An abstract mesh may not say what its devices are."""
    device = mesh.devices.flat[0] if isinstance(mesh, Mesh) else mesh.abstract_device
    platform = getattr(device, "platform", None)
    one = Target(_PLATFORMS.get(platform, platform), device.device_kind) if device and platform else otherwise
    return one._replace(mesh=mesh.abstract_mesh)


@functools.lru_cache(256)
def _of_sharding(sharding: Sharding) -> Target | None:
    mesh = getattr(sharding, "mesh", None)
    if sharding.num_devices == 1:
        return None if isinstance(mesh, AbstractMesh) else Target.of_device(next(iter(sharding.device_set)))
    return _of_mesh(Mesh([*sharding.device_set], "devices") if mesh is None else mesh, _default(None))
