"""The published limits of accelerators. docs/accelerators.md has the sources."""

from __future__ import annotations

from typing import Any, NamedTuple


class Torus(NamedTuple):
    """What a generation of TPUs is like, and how its chips are joined."""

    rank: int
    """The number of its axes. A chip has two links for each."""
    pod: int
    """The chips of the largest slice."""
    cores: int
    """The TensorCores of a chip, which is what Cloud TPU's names count."""
    devices: int
    """What JAX shows of a chip. Two cores that share their memory are one device."""
    tile: int
    """The side of the matrix unit."""
    host: float
    """The bytes each second to its host."""
    doubled: tuple[str, ...]
    """How the names begin of the dtypes that it multiplies at twice the rate."""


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
    torus: Torus | None = None

    @property
    def devices(self) -> int:
        """How many devices JAX shows for one chip."""
        return self.torus.devices if self.torus else 1


_GB, _GIB = 1e9, 2**30
_V4 = Torus(rank=3, pod=4096, cores=2, devices=1, tile=128, host=16 * _GB, doubled=())
_V5E = Torus(rank=2, pod=256, cores=1, devices=1, tile=128, host=16 * _GB, doubled=("int8",))
_V5P = _V4._replace(pod=6144, doubled=("int8",))
_V6E = _V5E._replace(tile=256, host=32 * _GB)
_7X = Torus(rank=3, pod=9216, cores=2, devices=2, tile=256, host=32 * _GB, doubled=("float8",))
CHIPS = {
    chip.name: chip
    for chip in (
        Chip("v4", 275e12, 32 * _GIB, 1200 * _GB, 270 * _GB, ("TPU v4",), _V4),
        Chip("v5e", 197e12, 16 * _GIB, 819 * _GB, 180 * _GB, ("TPU v5 lite", "TPU v5e"), _V5E),
        Chip("v5p", 459e12, 95 * _GIB, 2765 * _GB, 540 * _GB, ("TPU v5",), _V5P),
        Chip("v6e", 920e12, 32 * _GIB, 1640 * _GB, 360 * _GB, ("TPU v6 lite", "TPU v6e"), _V6E),
        Chip("tpu7x", 2307e12, 192 * _GIB, 7380 * _GB, 540 * _GB, ("TPU7x",), _7X),
        Chip("A100", 312e12, 80 * _GIB, 2039 * _GB, 300 * _GB, ("NVIDIA A100-SXM4-80GB",)),
        Chip("A100-40GB", 312e12, 40 * _GIB, 1555 * _GB, 300 * _GB, ("NVIDIA A100-SXM4-40GB",)),
        Chip("H100", 990e12, 80 * _GIB, 3350 * _GB, 450 * _GB, ("NVIDIA H100 80GB HBM3", "NVIDIA H100 SXM")),
        Chip("H100-PCIe", 756e12, 80 * _GIB, 2000 * _GB, 300 * _GB, ("NVIDIA H100 PCIe",)),
        Chip("H200", 990e12, 141 * _GB, 4800 * _GB, 450 * _GB, ("NVIDIA H200",)),
        Chip("B200", 2250e12, 180 * _GB, 8000 * _GB, 900 * _GB, ("NVIDIA B200",)),
    )
}
_OTHER_MODELS = ("TPU v4 lite", "NVIDIA H200 NVL")


def chip_named(name: str) -> Chip:
    for chip in CHIPS.values():
        if chip.name.lower() == str(name).lower():
            return chip
    raise ValueError(f"There is no chip {name!r}. The chips are {', '.join(CHIPS)}.")


def chip_of(device: Any) -> Chip | None:
    """None for a device whose limits are not in the table, such as a MIG slice of a card."""
    kind = device.device_kind
    if kind.startswith(_OTHER_MODELS) or "MIG" in kind.split():
        return None
    return next((chip for chip in CHIPS.values() if kind.startswith(chip.kinds)), None)
