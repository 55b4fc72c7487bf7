"""GPUs that XLA compiles for although they are absent. That takes JAX's CUDA plugin, but no driver."""

from __future__ import annotations

import functools
import importlib.util
from typing import Any

_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 19 }
gpu_device_info {
  name: "NVIDIA H100 80GB HBM3"
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.19.0"
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  shared_memory_per_core: 233472 shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}
"""
DESCRIPTIONS = {"H100": _H100}
"""XLA's figures for each GPU that it can be asked about, as a `GpuTargetConfigProto`."""


def has_cuda_plugin() -> bool:
    return importlib.util.find_spec("jax_cuda13_plugin") is not None


@functools.cache
def compile_only_gpus(name: str, count: int) -> list[Any]:
    if not has_cuda_plugin():
        raise ImportError(
            'This needs XLA\'s GPU compiler, which runs without a GPU: pip install "jax[cuda13]"'
        )
    from jax.experimental import topologies

    found = topologies.get_topology_desc(
        name, "cuda", target_config=DESCRIPTIONS[name], topology=f"1x1x{count}"
    )
    return found.devices  # type: ignore[no-any-return]
