"""JAX's per-thread settings as one value, to carry them to another place or thread."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from jax._src import config, core, mesh

_Config: Any = config.config_ext.Config
_CANDIDATES = (*vars(config).values(), *vars(mesh).values(), core.axis_env_state)
_SETTINGS = list({id(item): item for item in _CANDIDATES if isinstance(item, _Config)}.values())
_READERS = [setting.get_local for setting in _SETTINGS]


def capture() -> list[Any]:
    """What this thread's `with` blocks have set: 64-bit mode, the mesh, the default device and so on."""
    return [read() for read in _READERS]


@contextmanager
def restored(captured: Sequence[Any]) -> Iterator[None]:
    before = [setting.swap_local(value) for setting, value in zip(_SETTINGS, captured)]
    try:
        yield
    finally:
        for setting, value in zip(_SETTINGS, before):
            setting.set_local(value)


def by_name() -> dict[str, Any]:
    """The settings in force, for messages."""
    named = {
        name: setting.value for name, setting in vars(config).items() if isinstance(setting, config.State)
    }
    del named["hlo_source_file_canonicalization_regex"]  # see `separate_tracing_caches`
    return named | {"mesh": mesh.get_abstract_mesh()}
