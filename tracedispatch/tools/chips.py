"""The published limits of accelerators. docs/accelerators.md has the sources."""

from __future__ import annotations

from typing import Any, NamedTuple


class Chip(NamedTuple):
    name: str
    flops: float
    """Each second, in dense bfloat16 matmuls."""
    memory: float
    """In bytes."""
    bandwidth: float
    """Of its memory, in bytes each second."""
    interconnect: float
    """The bytes each second that it can send to other chips, over all its links."""
    kinds: tuple[str, ...]
    """How its `device_kind` starts."""


_GB, _GIB = 1e9, 2**30
CHIPS = {
    chip.name: chip
    for chip in (
        Chip("v4", 275e12, 32 * _GIB, 1200 * _GB, 270 * _GB, ("TPU v4",)),
        Chip("v5e", 197e12, 16 * _GIB, 819 * _GB, 180 * _GB, ("TPU v5 lite", "TPU v5e")),
        Chip("v5p", 459e12, 95 * _GIB, 2765 * _GB, 540 * _GB, ("TPU v5",)),
        Chip("v6e", 920e12, 32 * _GIB, 1640 * _GB, 360 * _GB, ("TPU v6 lite", "TPU v6e")),
        Chip("A100", 312e12, 80 * _GIB, 2039 * _GB, 300 * _GB, ("NVIDIA A100-SXM4-80GB",)),
        Chip("A100-40GB", 312e12, 40 * _GIB, 1555 * _GB, 300 * _GB, ("NVIDIA A100-SXM4-40GB",)),
        Chip("H100", 990e12, 80 * _GIB, 3350 * _GB, 450 * _GB, ("NVIDIA H100 80GB HBM3", "NVIDIA H100 SXM")),
        Chip("H200", 990e12, 141 * _GB, 4800 * _GB, 450 * _GB, ("NVIDIA H200",)),
    )
}
_OTHER_MODELS = ("TPU v4 lite", "NVIDIA H200 NVL")


def chip_named(name: str) -> Chip:
    for chip in CHIPS.values():
        if chip.name.lower() == str(name).lower():
            return chip
    raise ValueError(f"There is no chip {name!r}. The chips are {', '.join(CHIPS)}.")


def chip_of(device: Any) -> Chip | None:
    """None for a device whose limits are not in the table."""
    kind = "" if device.device_kind.startswith(_OTHER_MODELS) else device.device_kind
    return next((chip for chip in CHIPS.values() if kind.startswith(chip.kinds)), None)
