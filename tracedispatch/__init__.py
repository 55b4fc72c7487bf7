"""PyTorch's dispatcher and graph executor, for unmodified JAX and Flax programs."""

import importlib as _importlib
import typing as _typing

from tracedispatch import estimate as _estimate  # noqa: F401
from tracedispatch import nn as _nn  # noqa: F401  (defines the operators)
from tracedispatch import ops
from tracedispatch.autodiff import gradients
from tracedispatch.autodiff.grad import grad, value_and_grad, vjp, with_gradients
from tracedispatch.autodiff.last_resort import NoGradientError
from tracedispatch.autodiff.table import GradientTable
from tracedispatch.backends.registry.use_backend import use_backend
from tracedispatch.capture.attempt import SideEffectWarning
from tracedispatch.compile.kernels import run_fallback
from tracedispatch.compile.options import FallbackError, MemoryLimitError
from tracedispatch.compile.tuning import TuningWarning
from tracedispatch.dispatch.axes import AxisRule
from tracedispatch.dispatch.context import context
from tracedispatch.dispatch.custom_op import custom_op
from tracedispatch.dispatch.guards import excluding, including
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.library import Library
from tracedispatch.dispatch.operator import Operator
from tracedispatch.dispatch.python_keys import python_dispatcher, restore_snapshot
from tracedispatch.dispatch.results import ResultError
from tracedispatch.dispatch.schema import Schema, SchemaError
from tracedispatch.dispatch.table import NoKernelError, fallthrough
from tracedispatch.dispatch.values import Value
from tracedispatch.dispatch.values import plain as materialize
from tracedispatch.dispatch.with_values import with_values
from tracedispatch.graph.graph import Graph
from tracedispatch.jit.compiled import jit
from tracedispatch.jit.executor import PerformanceWarning, RecompilationWarning
from tracedispatch.jit.trace import trace
from tracedispatch.modes.autocast import autocast
from tracedispatch.modes.mode import Mode
from tracedispatch.rewrite.rewrite import Rewrite
from tracedispatch.rewrite.switches import inlining
from tracedispatch.tools.opcheck import OpcheckError, opcheck

if _typing.TYPE_CHECKING:
    from tracedispatch.bench.benchmark import benchmark
    from tracedispatch.bench.results import load_benchmark
    from tracedispatch.bench.sweep import sweep
    from tracedispatch.estimate.estimate import estimate
    from tracedispatch.estimate.ranking import rank_shardings
    from tracedispatch.pytorch.errors import UnsupportedTorchError
    from tracedispatch.pytorch.from_torch import from_torch
    from tracedispatch.tools.capture import capture, patch
    from tracedispatch.tools.compare import compare
    from tracedispatch.tools.conformance import check_backend
    from tracedispatch.tools.coverage import coverage
    from tracedispatch.tools.find_nan import NonFiniteError, find_nan, watch_nan
    from tracedispatch.tools.logging import Logging
    from tracedispatch.tools.memory import memory
    from tracedispatch.tools.profile import profile
    from tracedispatch.weights.files import load_weights, save_weights
    from tracedispatch.weights.low_rank import lora, lora_factors, merge_lora
    from tracedispatch.weights.peft_files import load_lora, save_lora
    from tracedispatch.weights.quantization import quantize
    from tracedispatch.weights.variables import Frozen as Frozen  # not in __all__, since it loads Flax
else:
    # Python names a subpackage here when it first loads it, which would hide the function of that name.
    del capture, estimate, memory

    # The tools load when they are first used, to keep the import short.
    _HOMES = {
        "bench.benchmark": ("benchmark",),
        "estimate.estimate": ("estimate",),
        "estimate.ranking": ("rank_shardings",),
        "bench.results": ("load_benchmark",),
        "bench.sweep": ("sweep",),
        "pytorch.errors": ("UnsupportedTorchError",),
        "pytorch.from_torch": ("from_torch",),
        "tools.capture": ("capture", "patch"),
        "tools.compare": ("compare",),
        "tools.conformance": ("check_backend",),
        "tools.coverage": ("coverage",),
        "tools.find_nan": ("NonFiniteError", "find_nan", "watch_nan"),
        "tools.logging": ("Logging",),
        "tools.memory": ("memory",),
        "tools.profile": ("profile",),
        "weights.files": ("load_weights", "save_weights"),
        "weights.peft_files": ("load_lora", "save_lora"),
        "weights.quantization": ("quantize",),
        "weights.variables": ("Frozen",),
        "weights.low_rank": ("lora", "lora_factors", "merge_lora"),
    }

    def __getattr__(name: str) -> _typing.Any:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(_importlib.import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]


__version__ = "0.1.0"

__all__ = [
    "AxisRule",
    "FallbackError",
    "GradientTable",
    "Graph",
    "Key",
    "Library",
    "Logging",
    "MemoryLimitError",
    "Mode",
    "NoGradientError",
    "NoKernelError",
    "NonFiniteError",
    "OpcheckError",
    "Operator",
    "PerformanceWarning",
    "RecompilationWarning",
    "ResultError",
    "Rewrite",
    "Schema",
    "SchemaError",
    "SideEffectWarning",
    "TuningWarning",
    "UnsupportedTorchError",
    "Value",
    "autocast",
    "benchmark",
    "capture",
    "check_backend",
    "compare",
    "context",
    "coverage",
    "custom_op",
    "estimate",
    "excluding",
    "fallthrough",
    "find_nan",
    "from_torch",
    "grad",
    "gradients",
    "including",
    "inlining",
    "jit",
    "load_benchmark",
    "load_lora",
    "load_weights",
    "lora",
    "lora_factors",
    "materialize",
    "memory",
    "merge_lora",
    "opcheck",
    "ops",
    "patch",
    "profile",
    "python_dispatcher",
    "quantize",
    "rank_shardings",
    "restore_snapshot",
    "run_fallback",
    "save_lora",
    "save_weights",
    "sweep",
    "trace",
    "use_backend",
    "value_and_grad",
    "vjp",
    "watch_nan",
    "with_gradients",
    "with_values",
]
