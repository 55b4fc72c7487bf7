"""TPU slices and GPU hosts by name, as devices to trace or compile for, which hold nothing."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tracedispatch._jax.compiler import prepare_libtpu
from tracedispatch.dispatch.chips import CHIPS, Chip, chip_of
from tracedispatch.sharding.gpus import DESCRIPTIONS, compile_only_gpus, has_cuda_plugin

_NAME = re.compile(r"([a-z][a-z0-9]*)(?:[:=]([1-9]\d{0,3}(?:x[1-9]\d{0,3}){1,2})|-([1-9]\d{0,4}))", re.ASCII)
_ALIASES = {"v5litepod": "v5e", "v7x": "tpu7x"}
_SQUARES = ((1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16))
_PARTS_OF_A_CUBE = ((2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4))
_MOST_CHIPS = 16 * 24 * 24
_GPUS = {name.lower(): name for name, chip in CHIPS.items() if not chip.torus}
_GPUS_OF_A_HOST = (1, 2, 4, 8)
_RESERVED = 2**28
"""What the runtime keeps of a TPU's memory: the compiler offers 15.75 GiB of a v5e's 16."""
_GPU_SHARE = 0.75
"""The share of a GPU's memory that JAX allocates by default."""
_CPU = Chip("CPU", 1e10, 2**36, 2e10, 1.25e9, ())
"""Round figures for one core on 10-gigabit Ethernet. They serve only to rank shardings."""
_EXAMPLES = (
    'Give a topology such as "v5e:2x2" or "v4:2x2x2", a Cloud name such as "v6e-8" or "v5p-128", '
    'or the GPUs of one host, such as "H100-8".'
)


class UnknownTarget(ValueError):
    """A slice or a mesh that cannot be made."""


class Slice(NamedTuple):
    generation: str
    shape: tuple[int, ...]
    is_stand_in: bool = False
    """Whether it takes the place of devices whose figures are not known."""

    @property
    def chips(self) -> int:
        return math.prod(self.shape)

    @property
    def chip(self) -> Chip | None:
        """None for a generation that only libtpu may know."""
        return _CPU if self.is_cpu else CHIPS.get(self.generation)

    @property
    def devices(self) -> int:
        return self.chips * (self.chip.devices if self.chip else 1)

    @property
    def capacity(self) -> int:
        """The bytes that a program can use on each device."""
        assert self.chip
        memory = self.chip.memory // self.chip.devices
        return int(memory * _GPU_SHARE if self.is_gpu else memory - _RESERVED)

    @property
    def is_cpu(self) -> bool:
        return self.generation == _CPU.name

    @property
    def is_gpu(self) -> bool:
        return self.generation in _GPUS.values()

    @property
    def has_compiler(self) -> bool:
        """Whether the compiler for these devices is installed."""
        return self.generation in DESCRIPTIONS and has_cuda_plugin() if self.is_gpu else prepare_libtpu()

    def __str__(self) -> str:
        return f"{self.generation}:{'x'.join(map(str, self.shape))}"


def read_slice(name: str) -> Slice:
    """Only what passes here may reach libtpu, which ends the process on a size of 0."""
    text = str(name).strip().lower()
    model, _, count = (text, "", "1") if text in _GPUS else text.rpartition("-")
    if model in _GPUS:
        if count not in map(str, _GPUS_OF_A_HOST):
            raise UnknownTarget(f"There is no target {name!r}: a host has 1, 2, 4 or 8 GPUs. {_EXAMPLES}")
        return Slice(_GPUS[model], (int(count),))
    if not (found := _NAME.fullmatch(text)) or found[1] in _GPUS:
        raise UnknownTarget(f"{name!r} is not a TPU slice. {_EXAMPLES}")
    generation = _ALIASES.get(found[1], found[1])
    torus = CHIPS[generation].torus if generation in CHIPS else None
    offered = _offered(generation)
    cores = torus.cores if torus else 2
    if found[2]:
        shape = tuple(map(int, found[2].split("x")))
        sides = sorted((*shape, 1)[: max(len(shape), len(offered[0]))])
        if any(sorted(each) == sides for each in offered):
            return Slice(generation, shape)
        wanted = cores * math.prod(shape)
    elif shapes := [each for each in offered if cores * math.prod(each) == int(found[3])]:
        return Slice(generation, min(shapes, key=sum))
    else:
        wanted = int(found[3])
    near = min(offered, key=lambda each: (abs(cores * math.prod(each) - wanted), sum(each)))
    raise UnknownTarget(
        f"There is no slice {name!r}. The nearest is {Slice(generation, near)}, which Cloud TPU calls "
        f"{generation}-{cores * math.prod(near)}. {_EXAMPLES}"
    )


def slice_of(devices: Sequence[Any]) -> Slice:
    """What these devices are, for the cost model. GPUs count as joined by one switch, even across hosts."""
    first, count = devices[0], len(devices)
    if first.platform not in ("gpu", "tpu"):
        return Slice(_CPU.name, (count,), is_stand_in=True)
    chip = chip_of(first)
    if first.platform == "gpu":
        return Slice(chip.name if chip else "A100", (count,), chip is None)
    is_known = chip is not None and count % chip.devices == 0
    chip = chip if chip and is_known else CHIPS["v4"]
    assert chip.torus
    chips, rank = count // chip.devices, chip.torus.rank
    sides = tuple(len(set(each)) for each in zip(*(getattr(x, "coords", ()) for x in devices)))[:rank]
    offered = sorted((each for each in _offered(chip.name) if math.prod(each) == chips), key=sum)
    shapes = [*[sides] * (len(sides) == rank and math.prod(sides) == chips), *offered, (chips, 1, 1)[:rank]]
    return Slice(chip.name, shapes[0], not is_known)


@functools.cache
def _offered(generation: str) -> list[tuple[int, ...]]:
    """The shapes of Cloud TPU's slices. From 64 chips on, a 3-D torus is made of cubes of 4 x 4 x 4."""
    torus = CHIPS[generation].torus if generation in CHIPS else None
    if generation in ("v2", "v3"):
        return [*_SQUARES, (16, 32), (32, 32)]
    if torus and torus.rank == 2:
        return [*_SQUARES]
    cubes = itertools.combinations_with_replacement(range(4, 257, 4), 3)
    return [
        *[(1, 1, 1)] * (generation == "tpu7x"),
        *_PARTS_OF_A_CUBE,
        *(shape for shape in cubes if math.prod(shape) <= (torus.pod if torus else _MOST_CHIPS)),
    ]


class _Memory(str):
    @property
    def kind(self) -> str:
        return str(self)


class _Client(NamedTuple):
    platform: str
    platform_version: str = ""
    runtime_type: str = "absent"

    def process_index(self) -> int:
        return 0


class AbsentDevice:
    """Enough of a device to be in a mesh that programs are traced for. Nothing can be put on it."""

    process_index = slice_index = 0

    def __init__(self, chip: Chip, number: int) -> None:
        self.id, self.device_kind = number, chip.kinds[0]
        self.platform = "tpu" if chip.torus else "gpu"
        self.client = _Client("tpu" if chip.torus else "cuda")
        self.num_cores = chip.torus.cores // chip.devices if chip.torus else None

    def default_memory(self) -> _Memory:
        return _Memory("device")

    def addressable_memories(self) -> list[_Memory]:
        return [*map(_Memory, ("device", "pinned_host", "unpinned_host"))]

    def __repr__(self) -> str:
        return f"AbsentDevice({self.device_kind}, id={self.id})"


@functools.cache
def absent_devices(target: Slice) -> list[Any]:
    if (chip := target.chip) is None:
        known = ", ".join(name for name, each in CHIPS.items() if each.torus)
        raise UnknownTarget(
            f"Without libtpu there are figures only for {known}, not for {target.generation}."
        )
    return [AbsentDevice(chip, number) for number in range(target.chips * chip.devices)]


@functools.cache
def devices_of(target: Slice) -> list[Any]:
    if target.is_gpu:
        if target.generation not in DESCRIPTIONS:
            raise UnknownTarget(f"Of the GPUs, XLA's compiler is used only for {', '.join(DESCRIPTIONS)}.")
        return compile_only_gpus(target.generation, target.chips)
    if not prepare_libtpu():
        raise ImportError(
            "This needs libtpu, the TPU compiler, which runs on x86-64 Linux without a TPU. "
            'In a clone of tracedispatch, run: pip install ".[tpu]"'
        )
    from jax.experimental import topologies

    options: dict[str, Any] = {"chips_per_host_bounds": (1, 1, 1)} if target.chips == 1 else {}
    if target.generation == "v4":
        options["chip_config_name"] = "megacore"  # one device for each chip, as on Cloud TPU
    try:
        return topologies.get_topology_desc(str(target), "tpu", **options).devices  # type: ignore[no-any-return]
    except jax.errors.JaxRuntimeError as error:
        raise UnknownTarget(f"libtpu does not know the slice {target} ({error}). {_EXAMPLES}") from None


def mesh_of(devices: list[Any], axes: Mapping[str, int] | None) -> jax.sharding.Mesh:
    """With automatic shardings. One axis may have the size -1, for the devices that the others leave."""
    axes = {"data": -1} if axes is None else dict(axes)
    given = math.prod(size for size in axes.values() if size != -1)
    sizes = [len(devices) // max(given, 1) if size == -1 else size for size in axes.values()]
    if min(sizes, default=0) < 1 or math.prod(sizes) != len(devices):
        raise UnknownTarget(f"The axes {axes} do not make a mesh of {len(devices)} devices.")
    if isinstance(devices[0], AbsentDevice) or devices[0].platform != "tpu":
        return jax.sharding.Mesh(np.array(devices).reshape(sizes), tuple(axes))
    from jax.experimental import mesh_utils

    return jax.sharding.Mesh(
        mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True), tuple(axes)
    )
