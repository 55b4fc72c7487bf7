"""Formulas that are not the derivative, on purpose."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array

from tracedispatch.autodiff.formulas import named, primitives
from tracedispatch.autodiff.table import GradientTable
from tracedispatch.dispatch.kinds import ROUNDING
from tracedispatch.dispatch.operator import Operator
from tracedispatch.nn.activations import operators as activations

GUIDED = GradientTable()
STRAIGHT_THROUGH = GradientTable()


@GUIDED.formula(activations.relu)
def relu(x: Array) -> Any:
    y = activations.relu(x)
    return y, lambda g: (jnp.where((y > 0) & ~(g < 0), g, 0),)


@GUIDED.formula(activations.relu6)
def relu6(x: Array) -> Any:
    y = activations.relu6(x)
    return y, lambda g: (jnp.where((y > 0) & (y < 6) & ~(g < 0), g, 0),)


def _passing(op: Operator) -> Any:
    return named(lambda x, **params: (op(x, **params), lambda g: (g,)), op)


for _op in primitives(ROUNDING):
    STRAIGHT_THROUGH.formula(_op)(_passing(_op))
