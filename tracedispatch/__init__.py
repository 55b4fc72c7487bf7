"""PyTorch's dispatcher and graph executor, for unmodified JAX and Flax programs."""

from tracedispatch import backends as _backends  # noqa: F401  (registers the kernels)
from tracedispatch import ops
from tracedispatch.api.grad import grad, value_and_grad, with_gradients
from tracedispatch.api.jit import jit
from tracedispatch.api.trace import trace
from tracedispatch.autodiff import gradients
from tracedispatch.autodiff.table import GradientTable
from tracedispatch.dispatch.keys import Key
from tracedispatch.dispatch.library import Library
from tracedispatch.dispatch.modes import Mode
from tracedispatch.dispatch.operator import Operator
from tracedispatch.dispatch.results import ResultError
from tracedispatch.dispatch.schema import Schema, SchemaError
from tracedispatch.dispatch.scope import excluding, including
from tracedispatch.dispatch.table import NoKernelError, fallthrough
from tracedispatch.graph.graph import Graph

__version__ = "0.1.0"

__all__ = [
    "GradientTable",
    "Graph",
    "Key",
    "Library",
    "Mode",
    "NoKernelError",
    "Operator",
    "ResultError",
    "Schema",
    "SchemaError",
    "excluding",
    "fallthrough",
    "grad",
    "gradients",
    "including",
    "jit",
    "ops",
    "trace",
    "value_and_grad",
    "with_gradients",
]
