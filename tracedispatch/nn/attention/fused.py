"""What the flash kernels for GPUs and TPUs share: one layout, and the tests that say when they are exact.

A flash kernel skips hidden keys, which is right only if they would have had no weight and no NaN. That
depends on values, so the program tests them as it runs. It takes the first of the kernel's variants that
suits the mask, and otherwise attention as written, a block of queries at a time.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracedispatch.nn.attention import operators as plain
from tracedispatch.nn.attention.flash import as_plain, both, within
from tracedispatch.nn.composites import along_last, present
from tracedispatch.rewrite.masks import HIDING, Window

_UNDERFLOW = 104.0
"""In float32, `exp` gives zero for a logit that is this far below the largest."""
_MOST_MARGIN = 3e4
"""How far below zero every kernel puts a hidden logit. cuDNN's limit in float16 is the tightest."""
_ABSORBS = 2.0**26
"""In float32, adding a logit does not change a bias that is this many times as large."""
_BLOCK = 128


class Visibility:
    """Which keys each query sees. The arrays broadcast to the logits, [batch, key head, group, T, S]."""

    def __init__(
        self, query: Array, key: Array, bias: Array | None, mask: Array | None, settings: Any
    ) -> None:
        self.batch, self.rows, self.columns = query.shape[0], query.shape[-2], key.shape[-2]
        self.bias, self._fill = bias, settings["fill"]
        own = Window(*settings["window"] or ())
        self.is_window = (
            bias is None and mask is None and own.leaves_each_query_a_key(self.rows, self.columns)
        )
        """Whether `window` is the whole mask."""
        self.window = own if self.is_window else own & Window(*settings["expected_window"] or ())
        """No visible key should be outside it."""
        self.guess = self.window & Window(
            None, 0 if settings["may_be_causal"] and not self.is_window else None
        )
        """The window to try first."""
        self.is_alike_for_heads = all(each.shape[1:3] == (1, 1) for each in present(bias, mask))
        self._allowed = both(mask, self.inside(own))
        added = jnp.zeros((1, 1, 1, 1, self.columns), np.float32) if bias is None else bias.astype(np.float32)
        self.added = added if self._allowed is None else jnp.where(self._allowed, added, self._fill)
        """What a logit becomes if the product of its query and key is zero."""
        self.visible = self.added > HIDING
        self.is_blind = ~self.visible.any(-1, keepdims=True)
        """The queries that see no key."""

    def inside(self, window: Window) -> Array | None:
        found = within(window, lax.iota(np.int32, self.rows), self.columns)
        return None if found is None else along_last(found, 5)

    def stays_inside(self, window: Window) -> Any:
        inside = None if self.is_window else self.inside(window)
        return True if inside is None else (inside | ~self.visible).all()

    def _is_pattern(self, pattern: Array) -> Array:
        """Whether the mask is `pattern` within `guess`, for each query that sees a key, and adds nothing."""
        pattern = both(pattern, self.inside(self.guess))  # type: ignore[assignment]
        is_same = jnp.where(pattern, self.added == 0, ~self.visible)
        return (is_same | self.is_blind).all() & pattern.any(-1).all()

    def lengths(self) -> tuple[Array, Array]:
        """Whether the mask hides just the keys at the end of each sequence, and how many it leaves."""
        position = along_last(lax.iota(np.int32, self.columns), 5)
        lengths = jnp.where(self.visible, position + 1, 1).max((-2, -1), keepdims=True)
        return self._is_pattern(position < lengths), jnp.broadcast_to(lengths.ravel(), self.batch)

    def segments(self) -> tuple[Array, Array, Array]:
        """Whether a query sees just the keys with its own id, and those ids, [batch, T] and [batch, S].

        That covers packed sequences, and padding anywhere: a key that no query sees has the id -1.
        """
        visible = self.visible[:, 0, 0]
        is_used, position = visible.any(1), lax.iota(np.int32, self.columns)[None]
        of_keys = jnp.zeros(is_used.shape, np.int32)
        if visible.shape[1] == self.columns:
            # A segment begins at a key whose query does not see the used key before it.
            latest = lax.cummax(jnp.where(is_used, position, 0), axis=1)
            before = jnp.pad(latest[:, :-1], ((0, 0), (1, 0)))
            sees_before = jnp.take_along_axis(visible, before[..., None], 2)[..., 0]
            of_keys = jnp.cumsum(is_used & ~sees_before, 1, np.int32)
        of_keys = jnp.where(is_used, of_keys, -1)
        nearest = jnp.minimum(lax.iota(np.int32, self.rows), self.columns - 1)[None]
        seen = jnp.where(self.is_blind[:, 0, 0, :, 0], nearest, lax.argmax(visible, 2, np.int32))
        of_queries = jnp.take_along_axis(of_keys, seen, 1)
        applies = self._is_pattern(of_queries[:, None, None, :, None] == of_keys[:, None, None, None])
        return applies, *(jnp.broadcast_to(ids, (self.batch, ids.shape[1])) for ids in (of_queries, of_keys))  # type: ignore[return-value]

    def hides_fully(self, reach: Array) -> Array:
        """Whether hidden keys have no weight beside visible ones, for logits between ±`reach`."""
        if self.is_window:
            margin = _MOST_MARGIN if self._allowed is None else min(-self._fill, _MOST_MARGIN)
            return 2 * reach + _UNDERFLOW < margin
        lowest_peak = jnp.where(self.is_blind, jnp.inf, self.added.max(-1, keepdims=True)).min()
        highest_hidden = jnp.where(self.visible | self.is_blind, -jnp.inf, self.added).max()
        margin = jnp.minimum(lowest_peak, 0) - jnp.maximum(highest_hidden, -_MOST_MARGIN)
        return (
            (self.added < jnp.inf).all() & (2 * reach + _UNDERFLOW < margin) & self.stays_inside(self.window)
        )

    def even_rows(self, reach: Array) -> tuple[Array, Array]:
        """The blind queries that give every key the same weight: by the mask's fill, and by their bias.

        The second kind still has a gradient for its logits.
        """
        never = jnp.zeros_like(self.is_blind)
        peak = self.added.max(-1, keepdims=True)
        is_even = self.is_blind & (self.added == peak).all(-1, keepdims=True) & (peak > -jnp.inf)
        by_bias = never if self.bias is None else is_even & (-peak > reach * _ABSORBS)
        if self._allowed is None:
            return never, by_bias
        return is_even & ~self._allowed.any(-1, keepdims=True), by_bias & self._allowed.all(-1, keepdims=True)


class Call(NamedTuple):
    """The query is [batch, key head, group, T, D], and key and value are [batch, key head, 1, S, D or E]."""

    query: Array
    key: Array
    value: Array
    keys: Visibility
    scale: float
    softcap: float | None
    precision: Any
    bias_gradient: bool


class Saved(NamedTuple):
    """What a backward kernel gets beside its `Call`."""

    grad: Array
    out: Array
    log_sum_exp: Array


class Variant(NamedTuple):
    """One way to call a kernel. For a query that sees no key, it may give anything finite."""

    applies: Any
    """A bool, which may be traced."""
    run: Callable[[Saved | None], Sequence[Array]]
    """Gives the output and the log-sum-exp, or if it gets `Saved` the cotangents."""


Variants = Callable[[Call, Saved | None], Sequence[Variant]]
"""A kernel: its variants for a call, the quickest first."""


def _laid_out(lead: Sequence[int], *arrays: Any) -> list[Any]:
    """Query, key, value, bias, mask and any arrays like the query, with the three leading axes of `Call`."""
    arrays = tuple(None if each is None else along_last(each, len(lead) + 2) for each in arrays)
    shared = len(lead)  # from this axis on, the queries share their keys and values
    while shared > 1 and arrays[1].shape[shared - 1] == arrays[2].shape[shared - 1] == 1:
        shared -= 1
    first = min(1, len(lead))
    spans = slice(0, first), slice(first, shared), slice(shared, len(lead))

    def merged(array: Array, is_whole: Sequence[bool]) -> Array:
        own = array.shape[:-2]
        parts = [
            lead[at] if whole or math.prod(own[at]) > 1 else own[at] for at, whole in zip(spans, is_whole)
        ]
        array = jnp.broadcast_to(array, (*(size for part in parts for size in part), *array.shape[-2:]))
        return array.reshape(*map(math.prod, parts), *array.shape[-2:])

    wholes = {1: (True, True, False), 2: (True, True, False), 3: (False,) * 3, 4: (False,) * 3}
    return [None if x is None else merged(x, wholes.get(at, (True,) * 3)) for at, x in enumerate(arrays)]


def _in_blocks(query: Array, key: Array, value: Array, bias: Any, mask: Any, settings: Any) -> list[Array]:
    """The decomposition, with the logits of only one block of queries alive, also in its backward pass."""
    wide_key, wide_value = key.astype(np.float32), value.astype(np.float32)  # their cotangents are long sums

    @jax.checkpoint
    def one_row(row: Array) -> list[Array]:
        part = lambda x: (
            x if x is None or x.shape[-2] == 1 else lax.dynamic_slice_in_dim(x, row, 1, x.ndim - 2)
        )
        allowed, own = as_plain(part(mask), row[None], key.shape[-2], is_every_row=False, **settings)
        results = plain.with_log_sum_exp(
            part(query).astype(np.float32), wide_key, wide_value, part(bias), allowed, **own
        )
        return [each[..., 0, :] for each in results]

    rows = query.shape[-2]
    size = min(rows, _BLOCK)
    every = jnp.minimum(lax.iota(np.int32, -(-rows // size) * size), rows - 1)
    out, log_sum_exp = (jnp.moveaxis(each[:rows], 0, -2) for each in lax.map(one_row, every, batch_size=size))
    return [out.astype(query.dtype), log_sum_exp]


def _even_cotangents(call: Call, grad: Array, by_mask: Array, by_bias: Array) -> list[Any]:
    """What the queries with even weights add to the cotangents of query, key and value."""
    count, grad = call.keys.columns, grad.astype(np.float32)
    dvalue = jnp.where(by_mask | by_bias, grad, 0).sum((2, 3), keepdims=True) / count
    if call.keys.bias is None:
        return [0, 0, dvalue]
    # The cotangent of the logit (t, s) is grad[t] · (value[s] - mean(value)) / count.
    query, key, value = (each.astype(np.float32) for each in call[:3])
    grad = jnp.where(by_bias, grad, 0) * (call.scale / count)
    centred = value - value.mean(-2, keepdims=True)
    product = functools.partial(jnp.einsum, precision=call.precision)
    dquery = product("bhgte,bhed->bhgtd", grad, product("bhxse,bhxsd->bhed", centred, key))
    return [dquery, product("bhxse,bhed->bhxsd", centred, product("bhgte,bhgtd->bhed", grad, query)), dvalue]


def _largest_norm(x: Array) -> Array:
    """Of the rows of `x`. It is infinite if any is not finite, since XLA's maximum may pass over a NaN."""
    squares = jnp.square(x.astype(np.float32)).sum(-1)
    return jnp.sqrt(jnp.where(jnp.isnan(squares), jnp.inf, squares).max())


def _guarded(
    variants: Variants, arrays: Sequence[Any], saved: Saved | None, settings: Any
) -> Sequence[Array]:
    query, key, value, bias, mask = arrays
    bias_gradient = settings.pop("bias_gradient", False)
    keys, scale = Visibility(query, key, bias, mask, settings), plain.default_scale(query, settings["scale"])
    call = Call(query, key, value, keys, scale, settings["softcap"], settings["precision"], bias_gradient)
    if not (tried := variants(call, saved)):
        return []
    reach = _largest_norm(query) * _largest_norm(key) * abs(scale)
    is_exact = sum(map(_largest_norm, (value, *(saved or ())[:1]))) + reach < jnp.inf
    reach = reach if call.softcap is None else jnp.minimum(reach, abs(call.softcap))
    is_exact &= keys.hides_fully(reach)
    by_mask, by_bias = keys.even_rows(reach)
    if call.softcap is not None or bias_gradient:
        by_bias = jnp.zeros_like(by_bias)
    if not keys.is_window:
        is_exact &= (by_mask | by_bias | ~keys.is_blind).all()

    def as_written() -> list[Array]:
        if saved is None:
            return _in_blocks(*arrays, settings)  # type: ignore[call-arg]
        forward = lambda *some: _in_blocks(*some, *arrays[len(some) :], settings)[0]  # type: ignore[call-arg]
        return list(jax.vjp(forward, *arrays[: 3 + bias_gradient])[1](saved.grad))

    def by_kernel(variant: Variant) -> list[Array]:
        if keys.is_window:
            return list(variant.run(saved))
        if saved is None:
            out, log_sum_exp = variant.run(None)
            mean = value.mean(-2, np.float32, keepdims=True).astype(out.dtype)
            even = keys.added.max(-1, keepdims=True) + math.log(keys.columns)
            return [jnp.where(keys.is_blind, mean, out), jnp.where(keys.is_blind, even, log_sum_exp)]
        # With no cotangent, and weights of at most 1, a blind query adds nothing in the kernel.
        grad = jnp.where(keys.is_blind, 0, saved.grad)
        return list(variant.run(Saved(grad, saved.out, jnp.where(keys.is_blind, reach, saved.log_sum_exp))))

    choice = jnp.int32(len(tried))
    for index, variant in reversed([*enumerate(tried)]):
        choice = jnp.where(is_exact & variant.applies, index, choice)
    results = lax.switch(choice, [*(functools.partial(by_kernel, each) for each in tried), as_written])
    if saved is None or keys.is_window:
        return results  # type: ignore[no-any-return]

    def with_even_rows(*results: Array) -> list[Array]:
        more = _even_cotangents(call, saved.grad, by_mask, by_bias)
        return [(each + term).astype(each.dtype) for each, term in zip(results, more)]

    is_needed = (choice < len(tried)) & keys.is_blind.any()
    return [*lax.cond(is_needed, with_even_rows, lambda *same: list(same), *results[:3]), *results[3:]]


@functools.partial(jax.jit, static_argnums=(0, 1))  # so that equal layers are traced once
def _run(variants: Variants, settings: Any, *arrays: Any) -> list[Array]:
    lead, operands = arrays[-5].shape[:-2], arrays[-5:]
    laid_out = _laid_out(lead, *operands, *arrays[:-5])
    saved = Saved(*laid_out[5:]) if laid_out[5:] else None
    results = _guarded(variants, laid_out[:5], saved, dict(settings))
    if saved is None or not results:
        return [each.reshape(*lead, *each.shape[-2:]) for each in results]
    lay_out = lambda *some: _laid_out(lead, *some, *operands[len(some) :])[: len(some)]
    return list(jax.vjp(lay_out, *operands[: len(results)])[1](list(results)))


def run(variants: Variants, settings: Any, *arrays: Any) -> list[Array]:
    """The results of `nn::flash_attention` or its backward operator, whichever has these arguments.

    The list is empty if the kernel has no variant for the call.
    """
    plain.check_attention(*arrays[-5:])
    return _run(variants, tuple(settings.items()), *arrays)  # type: ignore[no-any-return]


def padded(array: Array, axis: int, size: int, value: Any = 0) -> Array:
    """`array` with `value` added at the end of an axis, up to `size`."""
    widths = [(0, size - own if at == axis % array.ndim else 0) for at, own in enumerate(array.shape)]
    return jnp.pad(array, widths, constant_values=value)
