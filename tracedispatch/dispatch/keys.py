"""Dispatch keys. Each is one concern that can act on an operator call; the highest acts first."""

from __future__ import annotations

from typing import ClassVar


class Key:
    """A dispatch key. The built-in ones are attributes of this class, listed here from the highest down.

    A call has exactly one backend key, which is the lowest. A kernel that is registered at `XLA` runs on
    every device that has no kernel of its own for that operator.
    """

    PythonDispatcher: ClassVar[Key]
    PreDispatch: ClassVar[Key]
    PythonTLSSnapshot: ClassVar[Key]
    Autocast: ClassVar[Key]
    Autograd: ClassVar[Key]
    Python: ClassVar[Key]
    Tracer: ClassVar[Key]
    CPU: ClassVar[Key]
    GPU: ClassVar[Key]
    TPU: ClassVar[Key]
    XLA: ClassVar[Key]

    __slots__ = ("name", "priority")

    def __init__(self, name: str, priority: int = 0) -> None:
        self.name = name
        self.priority = priority
        _KEYS.append(self)

    @property
    def is_backend(self) -> bool:
        return self.priority == 0

    @property
    def is_added(self) -> bool:
        """Whether it is the key of a backend made by `gen-backend`, and not a built-in key."""
        return getattr(Key, self.name, None) is not self

    @property
    def below(self) -> KeySet:
        """All lower keys. A kernel passes these to `op.redispatch` to pass its call on."""
        return frozenset(key for key in _KEYS if key.priority < self.priority)

    @property
    def above(self) -> KeySet:
        return frozenset(key for key in _KEYS if key.priority > self.priority)

    def __repr__(self) -> str:
        return f"Key.{self.name}"


KeySet = frozenset[Key]

_KEYS: list[Key] = []
_ORDER = ("PythonDispatcher", "PreDispatch", "PythonTLSSnapshot", "Autocast", "Autograd", "Python", "Tracer")
for _rank, _name in enumerate(_ORDER):
    setattr(Key, _name, Key(_name, len(_ORDER) - _rank))
for _name in ("CPU", "GPU", "TPU", "XLA"):
    setattr(Key, _name, Key(_name))

_PLATFORMS = {"cpu": Key.CPU, "gpu": Key.GPU, "cuda": Key.GPU, "rocm": Key.GPU, "tpu": Key.TPU}


def all_keys() -> list[Key]:
    """Every key, highest first."""
    return list(_KEYS)


def backend_for(platform: str | None) -> Key:
    """The backend key of one of JAX's platforms."""
    return _PLATFORMS.get(platform or "", Key.XLA)


def check_key(key: object) -> Key:
    if not isinstance(key, Key):
        raise TypeError(f"Expected a dispatch key such as td.Key.CPU, got {key!r}.")
    return key
