"""XLA's analyses of cost and memory, and the TPU compiler as a library."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import jax
from jax._src import cloud_tpu_init, hardware_utils
from jaxlib import _hlo, _jax  # type: ignore[attr-defined]

KEEPING_BARRIERS = {"xla_disable_hlo_passes": "cse_barrier_expander,small-while-loop-hoisting"}
"""In JAX 0.10, the CPU's compiler drops barriers and then merges what is recomputed with its first run.

A barrier that is kept ends the process if its loop is compiled as one kernel, as small loops are.
"""


class Memory(NamedTuple):
    """In bytes, by XLA's analysis of the compiled program."""

    temporary: int
    peak: int
    """The temporary buffers, the arguments and the results."""


def memory_of(compiled: Any) -> Memory:
    sizes = compiled.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return Memory(sizes.temp_size_in_bytes, sizes.temp_size_in_bytes + held)


def flops_in(text: str) -> float:
    """Of a module, with each loop's body counted once."""
    # XLA's parser takes the order of the text for the schedule, and ends the process if that is no valid one.
    text = text.replace(", is_scheduled=true", "", 1)
    client = jax.local_devices(backend="cpu")[0].client
    found = _jax.hlo_module_cost_analysis(client, _hlo.hlo_module_from_text(text))
    return max(float(found.get("flops", 0)), 0)


def prepare_libtpu() -> bool:
    """Whether libtpu is installed. Without a TPU, it is told not to ask a metadata server about one."""
    if not hardware_utils.num_available_tpu_chips_and_device_id()[0]:
        os.environ["TPU_SKIP_MDS_QUERY"] = "1"
        os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
        os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
        os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")  # its lock guards chips, and there are none
    return cloud_tpu_init.get_tpu_library_path() is not None
