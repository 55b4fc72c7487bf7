"""XLA's analyses of cost and memory, its cache, and the TPU compiler as a library."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax._src import cloud_tpu_init, compilation_cache, hardware_utils, lru_cache
from jax.sharding import AbstractMesh
from jaxlib import _hlo, _jax  # type: ignore[attr-defined]

KEEPING_BARRIERS = {"xla_disable_hlo_passes": "cse_barrier_expander,small-while-loop-hoisting"}
"""In JAX 0.10, the CPU's compiler drops barriers and then merges what is recomputed with its first run.

A barrier that is kept ends the process if its loop is compiled as one kernel, as small loops are.
"""
_SPAN = re.compile(r"^ +(\S+\}):(\d+)-(\d+)$", re.MULTILINE)
_ALLOCATION = re.compile(r"^allocation (\d+): (.*)\n((?: value: .*\n)+)", re.MULTILINE)
_VALUE = re.compile(r"<\d+ ([^\s{]+)(\{[\d,]*\})?[^>]*> \(size=(\d+),offset=(\d+)\): ([^{\n]*)")


class Memory(NamedTuple):
    """In bytes, by XLA's analysis of the compiled program."""

    temporary: int
    peak: int
    """The temporary buffers, the arguments and the results."""


def memory_of(compiled: Any) -> Memory:
    sizes = compiled.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return Memory(sizes.temp_size_in_bytes, sizes.temp_size_in_bytes + held)


def needed_by(error: jax.errors.JaxRuntimeError) -> int | None:
    """The bytes that a compiler has refused to give, or 0 if it does not say. None for other errors."""
    if "RESOURCE_EXHAUSTED" not in str(error) or not re.search("hbm|memory", str(error).lower()):
        return None
    found = re.search(r"([\d.]+)([GT])\b", str(error))
    return round(float(found[1]) * 2 ** {"G": 30, "T": 40}[found[2]]) if found else 0


def compiled_with_memory(jitted: Any, args: Sequence[Any]) -> tuple[Any, Memory]:
    """A `jax.jit` compiled for `args`. A TPU's compiler refuses what does not fit, and then this is None."""
    try:
        with able_to_compile_for(args):
            compiled = jitted.lower(*args).compile()
    except jax.errors.JaxRuntimeError as error:
        if not (needed := needed_by(error)):
            raise
        return None, Memory(needed, needed)
    return compiled, memory_of(compiled)


def able_to_compile_for(args: Iterable[Any]) -> AbstractContextManager[None]:
    """The scope in which to lower a program for its memory. If its GPUs are absent, cuDNN is left out."""
    shardings = (getattr(arg, "sharding", None) for arg in args if isinstance(arg, jax.ShapeDtypeStruct))
    concrete = (
        x for x in shardings if x is not None and not isinstance(getattr(x, "mesh", None), AbstractMesh)
    )
    device = next((next(iter(each.device_set)) for each in concrete), None)
    if device is None or device.platform == "tpu" or device.client.runtime_type != "compile_only_runtime":
        return nullcontext()
    from tracedispatch._jax.flash_kernels import standing_in

    return standing_in()


class Buffer(NamedTuple):
    """A stretch of memory, while one array or several that overwrite each other are in it."""

    instruction: str
    type: str
    bytes: int
    start: int
    end: int
    """Both are places in the order of the instructions."""
    allocation: int
    is_argument: bool


def buffers_in(dump: Path) -> tuple[list[Buffer], list[str]]:
    """From the folder of a compilation with `xla_dump_to`: its buffers, and its instructions in order."""
    files = [*dump.glob("*-buffer-assignment.txt"), *dump.glob("*-live-range.txt")]
    text = "".join(path.read_text("utf-8") for path in files)
    if "BufferLiveRange" not in text:
        raise NotImplementedError("This device's compiler does not say where it keeps its arrays.")
    order = re.findall(r"^ +\d+:(\S+)$", text, re.MULTILINE)
    spans = {name: (int(start), int(end)) for name, start, end in _SPAN.findall(text)}
    found: list[Buffer] = []
    for number, traits, values in _ALLOCATION.findall(text):
        if re.search(r"\b(constant|thread-local)\b", traits):
            continue
        places, is_argument = defaultdict(list), "parameter" in traits
        for name, index, size, offset, kind in _VALUE.findall(values):
            span = spans[name + (index or "{}")]
            places[offset, size].append(Buffer(name, kind, int(size), *span, int(number), is_argument))
        in_turn = [sorted(each, key=lambda buffer: (buffer.start, buffer.end)) for each in places.values()]
        if is_argument:  # once it is donated, other arrays may be in it
            whole = min((each[0] for each in in_turn), key=lambda buffer: (-buffer.bytes, buffer.start))
            found.append(whole._replace(start=0, end=len(order)))
        else:
            found += (buffer for each in in_turn for buffer in _apart(each))
    return found, order


def _apart(buffers: list[Buffer]) -> Iterator[Buffer]:
    """Those at one address. One that is made in the place of its operand takes over from it."""
    held, *later = buffers
    for each in later:
        if each.end > held.end:
            yield from [held._replace(end=min(held.end, each.start - 1))] * (held.start < each.start)
            held = each
    yield held


def flops_in(text: str) -> float:
    """Of a module, with each loop's body counted once."""
    # XLA's parser takes the order of the text for the schedule, and ends the process if that is no valid one.
    text = text.replace(", is_scheduled=true", "", 1)
    client = jax.local_devices(backend="cpu")[0].client
    found = _jax.hlo_module_cost_analysis(client, _hlo.hlo_module_from_text(text))
    return max(float(found.get("flops", 0)), 0)


def persistent_cache() -> Any:
    """JAX's compilation cache, with its `get(key)` and `put(key, data)`. None unless the user has it on."""
    if not (jax.config.jax_compilation_cache_dir and jax.config.jax_enable_compilation_cache):
        return None
    return compilation_cache._get_cache(jax.local_devices()[0].client)


def forget_entry(cache: Any, key: str) -> None:
    """JAX's cache never writes over an entry, so one that is damaged must go first."""
    (cache.path / f"{key}{lru_cache._CACHE_SUFFIX}").unlink(missing_ok=True)


def prepare_libtpu() -> bool:
    """Whether libtpu is installed. Without a TPU, it is told not to ask a metadata server about one."""
    if not hardware_utils.num_available_tpu_chips_and_device_id()[0]:
        os.environ["TPU_SKIP_MDS_QUERY"] = "1"
        os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
        os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
        os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")  # its lock guards chips, and there are none
    return cloud_tpu_init.get_tpu_library_path() is not None
