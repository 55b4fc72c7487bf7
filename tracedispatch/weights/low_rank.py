"""`td.lora`, `td.lora_factors` and `td.merge_lora`."""

from __future__ import annotations

import contextlib
import functools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from tracedispatch._jax import core
from tracedispatch._jax.nnx import check_can_change, read_value
from tracedispatch.dispatch.values import plain
from tracedispatch.display.reports import Column, Report, Table
from tracedispatch.display.units import counted
from tracedispatch.weights.adapted import RANK, LoRA, factor_axes, factor_shapes, widened_float
from tracedispatch.weights.factors import Pair, ScaledFactors, name_of, pairs_in
from tracedispatch.weights.finding import Copy, Names, Reporter, Weight, show
from tracedispatch.weights.late import errors, nnx, variables
from tracedispatch.weights.layers import is_pytorch, why_not_in_peft
from tracedispatch.weights.placement import picked, placed, row_major, sharding_of
from tracedispatch.weights.roles import Use, axes, of_matrix
from tracedispatch.weights.uses import uses_of

_SPECS = ("out_sharding", "optimizer_sharding")
_PLACING = (*_SPECS, "sharding_rules", "mesh")


def lora(
    model: Any,
    /,
    *,
    rank: int = 8,
    alpha: float | None = None,
    dropout: float | None = None,
    modules: str | Sequence[str] | None = None,
    train: str | Sequence[str] | None = None,
    example: Any = None,
    factors: Mapping[str, Any] | None = None,
    seed: int = 0,
    key: Array | None = None,
    report: Reporter | None = show,
) -> Any:
    """Return a copy of a model or of a pytree of weights, whose matrices are `weight + scale * down @ up`.

    `up` starts at zero, so the copy computes what the model does until the factors are trained. In an NNX
    model the factors are `nnx.LoRAParam`s and all other parameters are frozen, so `nnx.Optimizer` trains the
    factors alone. Any other tree is used under `td.jit` or `td.with_values`, and trained through `factors=`.

    Args:
        alpha: The scale is `alpha / rank`. Without `alpha` it is 1, or what the given factors had.
        dropout: The rate of dropout on the input of the factors. `model.eval()` turns it off.
        modules: Names of the modules to adapt, such as `["q_proj", "v_proj"]`, or globs of their paths. By
            default, all matrices but embeddings are adapted.
        train: Modules of an NNX model to train in full instead, such as a new classifier.
        example: A tuple of arguments for the model, or a function of the weights that calls it. Its trace
            shows which axes of each weight are inputs, outputs and stacked layers. It is needed for a weight
            of more than two axes that no Flax layer describes.
        factors: A dict from `td.lora_factors` to use instead of new factors. It then determines the rank and
            which weights are adapted.
        seed: For the first values of `down`, and for an NNX model's dropout.
        key: For dropout where the model cannot keep a random state: a new key on each step.
        report: A function that gets the table of adapted and skipped weights. The default prints the table,
            and None prints nothing.
    """
    _check(rank, alpha, dropout)
    copy = Copy(model)
    trained = set() if train is None else copy.chosen(train)
    if not all(weight.is_in_module for weight in trained):
        raise TypeError(
            "train= is for an NNX model. For a tree, differentiate those weights beside the factors."
        )
    if factors is not None:
        pairs = [*pairs_in(copy, factors)]
    else:
        pairs, table = _new_pairs(copy, rank, modules, trained, example, seed)
    if alpha is not None:
        pairs = [pair._replace(scale=float(alpha) / _rank(pair)) for pair in pairs]
    is_step = factors is not None and any(map(core.is_autodiff, core.ancestors(core.current_trace())))
    state = _state_for_a_step(pairs) if is_step else None
    holders = adapters(pairs, dropout, seed, key, state)
    if factors is None and report is not None:
        report(table)
    return copy.with_places(with_the_rest_frozen(copy, holders, trained), state)


def _state_for_a_step(pairs: Sequence[Pair]) -> Callable[[Any], Any]:
    """A loss that is differentiated calls `td.lora` anew on each step, and must not repeat its dropout.

    If the model is an argument of the gradient, the copy shares its state. If it is captured, Flax forbids
    changing that state, so the copy's random keys are mixed with the factors, which differ on each step.
    """

    @functools.cache
    def checksum() -> Array:
        floats = (lax.stop_gradient(pair.up).astype(jnp.float32) for pair in pairs)
        return sum(lax.bitcast_convert_type(x, jnp.uint32).sum() for x in floats)  # type: ignore[return-value]

    def state(variable: Any) -> Any:
        with contextlib.suppress(errors.TraceContextError):
            check_can_change(variable)
            return variable
        if not isinstance(variable, nnx.RngKey):
            return variable.copy()
        keys = variable.get_value()
        return variable.copy(
            jax.vmap(jax.random.fold_in, (0, None))(keys.ravel(), checksum()).reshape(keys.shape)
        )

    return state


def _check(rank: Any, alpha: Any, dropout: Any) -> None:
    is_real = lambda x: isinstance(x, numbers.Real) and not isinstance(x, bool) and math.isfinite(x)
    if type(rank) is not int or rank < 1:
        raise ValueError(f"rank must be a positive int, got {rank!r}.")
    if alpha is not None and not (is_real(alpha) and alpha > 0):
        raise ValueError(f"alpha must be a positive number, got {alpha!r}.")
    if dropout is not None and not (is_real(dropout) and 0 <= dropout < 1):
        raise ValueError(f"dropout must be a number from 0 up to but not including 1, got {dropout!r}.")


def _rank(pair: Pair) -> int:
    return int(pair.down.shape[factor_axes(pair.roles)[0].index(RANK)])


def _is_normalised(weight: Weight) -> bool:
    """These layers rewrite every `nnx.Param` inside them on each call, and would pass over a frozen one."""
    return any(
        isinstance(m, (nnx.WeightNorm, nnx.SpectralNorm)) for place in weight.places for m in place.modules
    )


def _why_not(weight: Weight, use: Use, is_named: bool) -> str | None:
    if isinstance(weight.value, LoRA):
        return "already adapted"
    if isinstance(weight.holder, nnx.LoRAParam):
        return "a factor"
    if _is_normalised(weight):
        return "normalised on each call"
    if use.why_no_matrix:
        return use.why_no_matrix
    if is_named:
        return None
    if use.is_table:
        return "an embedding"
    place = weight.places[0]
    return why_not_in_peft(place.modules, place.names[-1]) if is_pytorch(place.layer) else None


def _new_pairs(
    copy: Copy, rank: int, modules: Any, trained: set[Weight], example: Any, seed: int
) -> tuple[list[Pair], Report]:
    chosen, uses = copy.chosen(modules), uses_of(copy, example)
    pairs, changed, skipped = [], [], []
    for number, weight in enumerate(copy.parameters):
        reason = _why_not(weight, uses[weight], modules is not None) if weight in chosen else "not chosen"
        if reason := "trained in full" if weight in trained else reason:
            skipped.append((weight.path, str([*weight.shape]), reason))
            continue
        if (roles := uses[weight].roles or of_matrix(weight.shape)) is None:
            raise _ambiguous(weight, example)
        if roles == "oi" and weight.shape[0] == weight.shape[1] and not is_pytorch(weight.places[0].layer):
            roles = "io"  # either way makes the same weights, and stored factors' shapes imply this one
        (first, second), dtype = (
            factor_shapes(roles, weight.shape, rank),
            widened_float(weight.abstract.dtype),
        )
        down = jax.random.normal(jax.random.fold_in(jax.random.key(seed), number), first, dtype)
        down /= math.sqrt(math.prod(weight.shape[axis] for axis in axes(roles, "i")))
        pairs.append(Pair(weight, weight.places, down, jnp.zeros(second, dtype), roles))
        changed.append((weight.path, str([*weight.shape]), math.prod(first) + math.prod(second)))
    if not changed:
        reasons = ", ".join(dict.fromkeys(row[-1] for row in skipped)) or "missing"
        raise ValueError(
            f"td.lora would change nothing: each weight of this {type(copy.original).__name__} is {reasons}."
        )
    names = [Column("weight"), Column("shape")]
    total = sum(row[2] for row in changed) + sum(math.prod(weight.shape) for weight in trained)
    parts: list[Any] = [
        f"{counted(len(changed), 'weight')} adapted, {len(skipped):,} skipped: {total:,} to train.",
        Table("Adapted", [*names, Column("factors", "{:,}".format)], changed, 6),
        Table("Skipped", [*names, Column("because")], skipped, 4),
    ]
    return pairs, Report(parts if skipped else parts[:2])


def _ambiguous(weight: Weight, example: Any) -> ValueError:
    problem = (
        f"td.lora cannot tell which axes of {weight.path} {[*weight.shape]} are inputs, outputs or stacked "
        "layers"
    )
    if example is not None:
        return ValueError(
            f"{problem}: the example= does not use it in a matmul or a convolution, or does so in ways that "
            "disagree. Give an example that uses it, or leave it out with modules=."
        )
    return ValueError(
        f"{problem}. Give example=, whose trace shows that: a tuple of arguments for a callable model, such "
        "as example=(x,), or a function of the weights, such as example=lambda p: model.apply(p, x)."
    )


def adapters(
    pairs: Iterable[Pair],
    dropout: float | None = None,
    seed: int = 0,
    key: Any = None,
    state: Callable[[Any], Any] | None = None,
) -> dict[Names, Any]:
    """The holders that put these factors on their weights. An adapted weight keeps the settings not given."""
    holders: dict[Names, Any] = {}
    made: dict[Any, Any] = {}
    for number, (weight, places, down, up, roles, scale) in enumerate(pairs):
        if (tie := (weight, id(down))) not in made:
            old = weight.value if isinstance(weight.value, LoRA) else LoRA(weight.value, down, up, roles)
            down, up = (
                placed(x, sharding_of(old.base), own) for x, own in zip((down, up), factor_axes(roles))
            )
            rate = old.rate if dropout is None else float(dropout)
            value = LoRA(old.base, down, up, roles, old.scale if scale is None else scale, rate)
            has_state = weight.is_in_module and (
                state is None or getattr(weight.holder, "key", None) is not None
            )
            if dropout and key is None and not has_state:
                raise ValueError(
                    f"{weight.path} has nowhere to keep a random state, so its dropout would draw the same "
                    "mask on every step. Give td.lora a new key= on each step, such as jax.random.key(step)."
                )
            keys = None
            if rate and (key is not None or (has_state and getattr(weight.holder, "key", None) is None)):
                shape = [size if role == "s" else 1 for size, role in zip(weight.shape, roles)]
                start = jax.random.fold_in(jax.random.key(seed), 2**31) if key is None else _typed(key)
                keys = jax.random.split(jax.random.fold_in(start, number), shape)
            made[tie] = holder_for(weight, value.replace(key=keys), state)
        holders |= {place.names: made[tie] for place in places}
    return holders


def _typed(key: Any) -> Array:
    return key if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(key)  # type: ignore


def holder_for(weight: Weight, value: LoRA, state: Callable[[Any], Any] | None = None) -> Any:
    """What holds an adapted weight in a copy of its model. In a module, its key starts a stream."""
    if not weight.is_in_module:
        return weight.holding(value)
    variable, old = weight.variable, weight.holder if isinstance(weight.holder, variables.Adapter) else None
    metadata = {
        name: x
        for name, x in variable.get_metadata().items()
        if name in (*_PLACING, *variable.required_metadata)
    }

    def factor(array: Array, own: Sequence[int]) -> Any:
        specs = {
            name: picked(tuple(metadata[name]), own)
            for name in _SPECS
            if isinstance(metadata.get(name), (tuple, list, jax.P))
        }
        return nnx.LoRAParam.from_metadata(
            array, {k: x for k, x in metadata.items() if k not in _SPECS} | specs
        )

    stream: list[Any] = []
    if value.key is not None:
        stream = [
            nnx.RngKey(value.key, tag="lora"),
            nnx.RngCount(jnp.zeros(value.key.shape, jnp.uint32), tag="lora"),
        ]
    elif old is not None and old.key is not None and value.rate:
        stream = [state(each) if state else each.copy() for each in (old.key, old.count)]
    down, up = map(factor, (value.down, value.up), factor_axes(value.roles))
    adapter = variables.Adapter(variables.frozen(variable, value.base), down, up, value, *stream)
    if old is not None:
        adapter.deterministic, adapter.unties = old.deterministic, old.unties
    return adapter


def with_the_rest_frozen(copy: Copy, holders: Mapping[Names, Any], trained: set[Weight]) -> dict[Names, Any]:
    """`holders`, and a `Frozen` variable for each other parameter of an NNX module that is not to train."""
    found = dict(holders)
    # In a model that is adapted already, a parameter that is not frozen was left so on purpose.
    is_new = not any(isinstance(weight.holder, variables.Adapter) for weight in copy.parameters)
    for weight in (each for each in copy.parameters if each.is_in_module):
        given = [holders[place.names] for place in weight.places if place.names in holders]
        adapted = [each for each in given if isinstance(each, variables.Adapter)]
        variable = given[0] if given else weight.holder
        if adapted:  # a tied weight may have other factors, or none, at its other places
            for adapter in adapted:
                adapter.base = adapted[0].base
                adapter.unties |= sum(each is adapter for each in given) < len(weight.places)
            variable = weight.holder if isinstance(weight.holder, variables.Adapter) else adapted[0].base
        elif isinstance(variable, variables.Adapter):
            continue
        elif weight in trained:
            variable = variables.thawed(variable, read_value(variable))
        elif is_new and not isinstance(variable, nnx.LoRAParam) and not _is_normalised(weight):
            variable = variables.frozen(variable, read_value(variable))
        elif not given:
            continue
        found |= {
            p.names: variable
            for p in weight.places
            if not isinstance(holders.get(p.names), variables.Adapter)
        }
    return found


def adapted_weights(copy: Copy, api: str) -> list[Weight]:
    if not (found := [weight for weight in copy.weights if isinstance(weight.value, LoRA)]):
        raise ValueError(f"{api} takes what td.lora returns, but no weight here has factors.")
    return found


def lora_factors(adapted: Any, /) -> dict[str, Array]:
    """The factors of a model from `td.lora`, as a flat dict that Optax can train and `td.lora` takes back."""
    factors, scales = dict[str, Any](), []
    for weight in adapted_weights(Copy(adapted), "td.lora_factors"):
        name = name_of(weight, value := weight.value)
        factors |= {f"{name}/down": row_major(value.down), f"{name}/up": row_major(value.up)}
        scales += [(name, value.scale)] * (value.scale != 1)
    return ScaledFactors(factors, tuple(scales)) if scales else factors


def merge_lora(adapted: Any, /) -> Any:
    """Return a copy with the factors added into their weights, which become floats if they were quantized.

    An NNX model's parameters are no longer frozen.
    """
    holders: dict[Weight, Any] = {}
    for weight in adapted_weights(copy := Copy(adapted), "td.merge_lora"):
        value = weight.value
        merged = placed(plain(value), sharding_of(value), range(weight.ndim))
        holders[weight] = merged if weight.variable is None else variables.thawed(weight.variable, merged)
    for weight in copy.parameters:
        if isinstance(weight.holder, variables.Frozen):
            holders[weight] = variables.thawed(weight.holder, read_value(weight.holder))
    return copy.with_holders(holders)
