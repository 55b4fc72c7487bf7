"""What the tests of quantized and adapted weights share."""

import contextlib
from unittest import mock

import jax
from helpers import normal

import tracedispatch as td
from tracedispatch.weights.adapted import LoRA
from tracedispatch.weights.int4 import Int4
from tracedispatch.weights.int8 import Int8
from tracedispatch.weights.rotated import RotatedInt8

quantize = lambda model, **options: td.quantize(model, report=None, **options)
lora = lambda model, **options: td.lora(model, report=None, **options)


def as_floats(model):
    return jax.tree.map(td.materialize, model, is_leaf=lambda x: isinstance(x, td.Value))


def values_in(model):
    leaves = jax.tree.leaves(model, lambda x: isinstance(x, td.Value))
    return [leaf for leaf in leaves if isinstance(leaf, td.Value)]


def shapes_of(adapted):
    return [x.shape for x in td.lora_factors(adapted).values()]


def trained(adapted):
    """With factors that change the weights."""
    factors = td.lora_factors(adapted)
    for seed, (name, x) in enumerate(factors.items()):
        factors[name] = x + 0.1 * normal(*x.shape, seed=seed)
    return td.lora(adapted, factors=factors)


@contextlib.contextmanager
def refusing_to_rebuild(refuses=True):
    with contextlib.ExitStack() as stack:
        for cls in (LoRA, Int8, Int4, RotatedInt8) if refuses else ():
            error = AssertionError(f"a whole {cls.__name__} was rebuilt")
            stack.enter_context(mock.patch.object(cls, "materialize", _raising(error)))
        yield


def _raising(error):
    def materialize(self):
        raise error

    return materialize
