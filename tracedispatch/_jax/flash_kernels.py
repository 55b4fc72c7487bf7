"""The two passes of JAX's flash attention kernels. Its public functions offer them only as a `custom_vjp`."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax._src.cudnn import fused_attention_stablehlo as _cudnn

from tracedispatch._jax.core import separate_tracing_caches

_stands_in = contextvars.ContextVar("stands_in", default=False)
_HAS_SCORE_MOD = "score_mod" in inspect.signature(_cudnn._dot_product_attention_fwd_impl).parameters


@contextlib.contextmanager
def standing_in() -> Iterator[None]:
    """Within this scope, `cudnn` is traced as an operator with the same buffers, but meaningless values.

    cuDNN loads a kernel while XLA compiles, which needs a GPU. Without one, XLA can still count the memory.
    """
    token = _stands_in.set(True)
    try:
        with separate_tracing_caches("without cuDNN"):
            yield
    finally:
        _stands_in.reset(token)


def cudnn_has_score_mod() -> bool:
    return _HAS_SCORE_MOD


def cudnn(
    query: Array,
    key: Array,
    value: Array,
    saved: Sequence[Array] | None,
    *,
    scale: float,
    is_causal: bool,
    window: int | None = None,
    bias: Array | None = None,
    lengths: Array | None = None,
    score_mod: Callable[[Array, Array], Array] | None = None,
) -> Sequence[Array]:
    """The output and the log-sum-exp [B, N, T]. With `saved`, the gradients instead.

    `saved` is the output's cotangent, the output and the log-sum-exp.
    Arrays are [B, T, N, H]. `window` counts the keys that a query sees, and `lengths` those of each sequence.
    A `score_mod(logits, bias)` must add the bias itself, and cuDNN allows no other mask beside it.
    JAX's own checks are left out: they ask the default backend, which may not be the target GPU.
    """
    if _stands_in.get():
        held, *_ = lax.optimization_barrier(((query, key, value), saved, bias))
        if saved is None:
            return lax.optimization_barrier((-held[0], held[0][..., 0].swapaxes(1, 2).astype(jnp.float32)))
        return lax.optimization_barrier([-each for each in held])  # type: ignore[no-any-return]
    unused, for_score_mod = jnp.zeros(0, query.dtype), ()
    if score_mod is not None:
        bias, for_score_mod = None, (bias,)  # type: ignore[assignment]
    counts = (unused, unused) if lengths is None else (jnp.full_like(lengths, query.shape[1]), lengths)
    kind = "_".join(["PADDING"] * (lengths is not None) + ["CAUSAL"] * is_causal) or "NO_MASK"
    arrays = query, key, value, unused if bias is None else bias, *counts, *[unused] * 4
    params: dict[str, Any] = {
        "scale": scale,
        "seed": 42,
        "dropout_rate": 0.0,
        "variadic_args": (bias is not None, False),
        "mask_type": _cudnn.MaskType[kind],
        "layout": _cudnn.AttentionLayout.BTNH.value,
        "sliding_window_length": window,
    }
    if _HAS_SCORE_MOD:
        params |= {"score_mod_args": for_score_mod, "score_mod": score_mod}
    forward = lambda: _cudnn._dot_product_attention_fwd_impl(*arrays, **params, is_training=True)
    if saved is None:
        return forward()  # type: ignore[no-any-return]
    grad, out, log_sum_exp = saved
    if score_mod is not None:  # XLA looks for the forward call that makes the backward one's operands
        out, log_sum_exp = forward()
    return _cudnn._dot_product_attention_bwd_impl(*arrays, log_sum_exp, out, grad, **params)  # type: ignore[no-any-return]


def splash_backward(
    kernel: Any, query: Array, key: Array, value: Array, segment_ids: Any, saved: Sequence[Array]
) -> Sequence[Array]:
    """The gradients of a `SplashAttentionKernel` with a static mask. `saved` is as for `cudnn`."""
    from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash

    grad, out, log_sum_exp = saved
    masks = kernel.dq_mask_info, kernel.dkv_mask_info
    residuals = query, key, value, segment_ids, None, out, log_sum_exp, *masks
    return splash._splash_attention_bwd(**kernel.kwargs, res=residuals, do=grad)[3:6]
