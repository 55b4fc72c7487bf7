"""The gradient of a matrix function, also where eigenvalues or singular values repeat.

The usual gradient of a factorisation divides the cotangent of a rotation of two vectors by the gap between
their values. For V f(w) Vᵀ that is a divided difference of f, and at a repeat it is 0 / 0. L'Hôpital's rule
gives the limit: both are differentiated by the values, with the vectors held still.

A limit is used only if it explains the numerator to rounding, for the actual cotangent and for a random one.
The second fails if the result depends on which vectors were chosen, and then the quotient stays as it is.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from tracedispatch._jax import core, jaxprs
from tracedispatch._jax import params as read
from tracedispatch._jax.primitives import of_some
from tracedispatch.autodiff.closures import perturbed_arrays
from tracedispatch.autodiff.formulas import pull_back
from tracedispatch.autodiff.grad import with_gradients
from tracedispatch.autodiff.safe import cleared
from tracedispatch.autodiff.table import SAFE, shipped
from tracedispatch.dispatch.kinds import SMOOTH
from tracedispatch.graph.graph import Graph
from tracedispatch.graph.interpreter import Schedule
from tracedispatch.graph.nodes import Atom, Node
from tracedispatch.nn.matrix_functions.operators import Steps, matrix_function

_ROUNDINGS = 16
"""A numerator is taken to be exact to so many roundings of the cotangents that it is made of."""

_dot = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def _as_columns(vectors: Sequence[Array]) -> list[Array]:
    return [vectors[0], *(each.mT for each in vectors[1:])]


def _rows_and_columns(x: Array) -> tuple[Array, Array]:
    return x[..., :, None], x[..., None, :]


def _denominators(values: Array, vectors: Sequence[Array]) -> list[Array]:
    """The gaps. For an SVD also the sums, and the values themselves if the matrix is not square."""
    first, second = _rows_and_columns(values)
    if len(vectors) == 1:
        return [second - first]
    return [second - first, second + first, *(second for each in vectors if _is_tall(each))]


def _is_tall(vectors: Array) -> bool:
    return vectors.shape[-2] != vectors.shape[-1]


def _numerators(vectors: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]:
    within = [_dot(each.mT, cotangent) for each, cotangent in zip(vectors, cotangents)]
    left, *right = [(each - each.mT) / 2 for each in within]
    if not right:
        return [left]
    outside = (g - _dot(each, p) for each, g, p in zip(vectors, cotangents, within) if _is_tall(each))
    return [left + right[0], left - right[0], *outside]


def _assembled(vectors: Sequence[Array], of_values: Array, quotients: Sequence[Array]) -> Array:
    left, right = vectors[0], vectors[-1]
    middle = jnp.where(_diagonal(of_values), of_values[..., None, :], sum(quotients[:2]))
    gradient = _dot(_dot(left, middle), right.mT)
    for outside in quotients[2:]:
        gradient += _dot(outside, right.mT) if _is_tall(left) else _dot(left, outside.mT)
    return gradient


def _diagonal(values: Array) -> Array:
    return lax.expand_dims(jnp.eye(values.shape[-1], dtype=bool), range(values.ndim - 1))


def _for_limits(join: Graph, count: int) -> Callable[..., Array]:
    """`join` at full precision, and such that what a clamp holds still has no tangent after any function."""
    of_values: set[Atom] = {join.inputs[0]}
    of_vectors: set[Atom] = set(join.inputs[1 : 1 + count])
    for node in join.nodes:
        for group in (of_values, of_vectors):
            group.update(() if group.isdisjoint(node.inputs) else node.outputs)

    def step(node: Node, arrays: list[Any]) -> list[Any]:
        bind = lambda *xs: jaxprs.bind_equation(node.op.primitive, xs, read.at_full_precision(node.params))
        moving = [at for at, x in enumerate(node.inputs) if x in of_values and core.is_inexact(x.aval)]
        is_smooth = node.kind in SMOOTH and core.is_inexact(node.outputs[0].aval)
        if not (moving and is_smooth and of_vectors.isdisjoint(node.inputs)):
            return bind(*arrays)

        def rule(xs: Sequence[Any], ts: Sequence[Any]) -> Any:
            tangents = [ts[at] for at in moving]
            y, (t,) = jax.jvp(of_some(bind, xs, moving), [xs[at] for at in moving], tangents)
            return y, [jnp.where(functools.reduce(jnp.logical_and, (each == 0 for each in tangents)), 0, t)]

        (careful := jax.custom_jvp(bind)).defjvp(rule)
        return careful(*arrays)  # type: ignore[no-any-return]

    return lambda *args: Schedule(join.nodes, join.outputs).run(zip(join.inputs, args), step)[0]


class _Limit(NamedTuple):
    value: Array
    miss: Array
    """How far it is from explaining the numerator."""
    scale: Array
    """The size of what the numerator is made of."""
    is_smooth: Array


def _limits(join: Any, values: Array, factors: Sequence[Array], others: Any, g: Array) -> list[_Limit]:
    """One for each quotient, from its slopes as the values move together and as they move apart."""
    vectors = _as_columns(factors)

    def terms(values: Array) -> Any:
        cotangents = _as_columns(pull_back(lambda *xs: join(values, *xs, *others), factors, g))
        return _numerators(vectors, cotangents), _denominators(values, vectors), cotangents

    ones = jnp.ones_like(values)
    ranks = jnp.cumsum(ones, axis=-1)
    (tops, bottoms, cotangents), slopes = jax.linearize(terms, values)
    (together, by_together, moved), (apart, by_apart, _) = slopes(ones), slopes(ranks)
    size, slope = (sum(jnp.linalg.norm(each, axis=-2) for each in group) for group in (cotangents, moved))
    size += jnp.abs(values) * slope
    epsilon, found = jnp.finfo(values.dtype).eps, []
    for at, (top, bottom) in enumerate(zip(tops, bottoms)):
        paired: Any = lambda x, at=at: sum(_rows_and_columns(x)) if at < 2 else x[..., None, :]
        if at == 0:  # the mean of the slopes at both values
            value, rest = (apart[0] - paired(ranks) / 2 * together[0]) / by_apart[0], together[0]
        else:
            value = together[at] / by_together[at]
            rest = apart[at] / by_apart[at] - value
        is_repeat = jnp.abs(bottom) <= _ROUNDINGS * epsilon * paired(jnp.abs(values))
        is_smooth = ~is_repeat | (jnp.abs(rest) <= epsilon ** (1 / 3) * paired(slope))
        found.append(_Limit(value, jnp.abs(top - bottom * value), paired(size), is_smooth))
    return found


def _random(like: Array, seed: int) -> Array:
    draws = jax.random.uniform(jax.random.key(seed, impl="threefry2x32"), like.shape, like.dtype, -1, 1)
    return jnp.ones_like(like) * draws


def _shaken(x: Array, seed: int) -> Array:
    """An array that is differentiated may hide a function of the values, whose slope would be missed."""
    return x + jnp.where(x < 0, -1, 1) * jnp.maximum(jnp.abs(x), 1) * jnp.abs(_random(x, seed)) / 8


@shipped(SAFE).formula(matrix_function)
def by_divided_differences(matrix: Array, others: Sequence[Array], *, steps: Steps) -> Any:
    values, *factors = steps.factorise(matrix)
    vectors, join = _as_columns(factors), lambda *xs: steps.join(*xs)[0]
    types = (var.aval for node in steps.join.nodes for var in node.outputs)
    epsilon = max(float(jnp.finfo(aval.dtype).eps) for aval in (values, *filter(core.is_inexact, types)))

    def backward(g: Array) -> Any:
        of_values, *rest = pull_back(with_gradients(join, SAFE), [values, *factors, *others], g)
        of_vectors, of_others = _as_columns(rest[: len(factors)]), rest[len(factors) :]
        bottoms = _denominators(values, vectors)
        quotients = [top / bottom for top, bottom in zip(_numerators(vectors, of_vectors), bottoms)]
        reach = epsilon ** (1 / 3) * jnp.maximum(jnp.abs(values).max(-1, keepdims=True), 1)[..., None]
        near = [jnp.abs(bottom) <= reach for bottom in bottoms]
        near[:2] = [each & ~_diagonal(values) for each in near[:2]]
        perturbed = perturbed_arrays.get()[1:]

        def with_limits() -> list[Array]:
            limits = functools.partial(_limits, _for_limits(steps.join, len(factors)), values, factors)
            shaken = [
                _shaken(x, seed) if is_perturbed and core.is_inexact(core.typeof(x)) else x
                for seed, (x, is_perturbed) in enumerate(zip(others, perturbed), 1)
            ]
            probe = _random(g, 0) * jnp.abs(jnp.where(jnp.isfinite(g), g, 0)).max(initial=0)
            chosen = []
            for usual, is_near, own, other in zip(quotients, near, limits(others, g), limits(shaken, probe)):
                noise = _ROUNDINGS * epsilon * jnp.maximum(own.scale, other.scale)
                holds = (own.miss <= noise) & (other.miss <= noise) & other.is_smooth
                chosen.append(jnp.where(is_near & holds, own.value, usual))
            return chosen

        is_needed = functools.reduce(jnp.logical_or, (each.any() for each in near))
        gradient = _assembled(vectors, of_values, lax.cond(is_needed, with_limits, lambda: quotients))
        idle = (of_values == 0).all(-1) & (sum(jnp.abs(each).sum((-2, -1)) for each in of_vectors) == 0)
        return cleared(gradient, idle[..., None, None]), of_others

    return join(values, *factors, *others), backward
