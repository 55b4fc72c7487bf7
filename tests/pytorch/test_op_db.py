"""Every core ATen operator, on PyTorch's own samples: values, dtypes and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("torch", reason="needs PyTorch; run `make test-torch`")

import torch
from pytorch.op_samples import Call, check, op_infos, samples_of
from pytorch.oracle import function

import tracedispatch as td

aten = torch.ops.aten


def core_operators():
    """Their names, without the overloads. PyTorch tags them."""
    names = (
        name[6:].partition(".") for name in torch._C._dispatch_get_all_op_names() if name[:6] == "aten::"
    )
    tags = lambda name, overload: getattr(
        getattr(getattr(aten, name), overload or "default", None), "tags", ()
    )
    return sorted({name for name, _, overload in names if torch.Tag.core in tags(name, overload)})


def functional(names):
    return " ".join(f"nn.functional.{name}" for name in names.split())


ENTRIES = {
    "_cdist_forward": "cdist",
    "_embedding_bag": functional("embedding_bag"),
    "_fft_c2r": "fft.irfft fft.irfft2",
    "_fft_r2c": "fft.rfft fft.rfft2",
    "_log_softmax": "log_softmax log_softmax.with_dtype",
    "_native_batch_norm_legit_no_training": functional("batch_norm"),
    "_pdist_forward": functional("pdist"),
    "_softmax": "softmax softmax.with_dtype",
    "_to_copy": "to",
    "alias": "alias_copy",
    "as_strided": "as_strided",
    "convolution": functional(
        " ".join(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in "123")
    ),
    "div": "div.no_rounding_mode div.trunc_rounding div.floor_rounding",
    "index": "__getitem__",
    "max": "max.reduction_with_dim max.reduction_no_dim",
    "min": "min.reduction_with_dim min.reduction_no_dim",
    "scatter_reduce": " ".join(f"scatter_reduce.{how}" for how in "sum prod mean amin amax".split()),
    "upsample_bilinear2d": functional("interpolate.bilinear"),
    "upsample_nearest2d": functional("interpolate.nearest"),
    **{f"_adaptive_avg_pool{rank}d": functional(f"adaptive_avg_pool{rank}d") for rank in "23"},
    **{f"max_pool{rank}d_with_indices": functional(f"max_pool{rank}d") for rank in "23"},
    **{f"reflection_pad{rank}d": functional("pad.reflect") for rank in "123"},
    **{f"replication_pad{rank}d": functional("pad.replicate pad.replicate_negative") for rank in "23"},
}
"""The entries of `op_db` for each operator that has none of its own name."""


def backward_of_norm(name, forward):
    def run(x, weight):
        result, mean, factor = forward(x, weight)
        sizes = (
            ([6, 4], mean, factor, weight, weight) if name == "layer" else (mean, factor, weight, 2, 6, 4, 3)
        )
        return getattr(aten, f"native_{name}_norm_backward")(result.sin(), x, *sizes, [True] * 3)

    return run


_POOL = [3, 2], [2, 2], [1, 1]
DIRECT = {
    "_adaptive_avg_pool2d_backward": lambda x: aten._adaptive_avg_pool2d_backward(x[..., :4, :3].sin(), x),
    "_local_scalar_dense": lambda x: x * x.sum().item(),
    "avg_pool2d_backward": lambda x: aten.avg_pool2d_backward(
        aten.avg_pool2d(x, *_POOL, True, False), x, *_POOL, True, False, None
    ),
    "col2im": lambda x: aten.col2im(x, [3, 3], [2, 1], [1, 1], [0, 0], [1, 2]),
    "convolution_backward": lambda x: aten.convolution_backward(
        x[:, :2, :2], x, x[:, :, :3].sin(), [2], [1], [0], [1], False, [0], 1, [True] * 3
    ),
    "copy": lambda x: aten.copy(x, x[0, 0].gt(0)),
    "embedding_dense_backward": lambda x: aten.embedding_dense_backward(x, x.argmax(-1), 5, 1, True),
    "max_pool2d_with_indices_backward": lambda x: aten.max_pool2d_with_indices_backward(
        (pooled := aten.max_pool2d_with_indices(x, *_POOL))[0], x, *_POOL, [1, 1], False, pooled[1]
    ),
    "native_group_norm_backward": lambda x: backward_of_norm(
        "group", lambda x, w: aten.native_group_norm(x, w, w, 2, 6, 4, 3, 1e-5)
    )(x, x[0, :, 0].clone()),
    "native_layer_norm_backward": lambda x: backward_of_norm(
        "layer", lambda x, w: aten.native_layer_norm(x, [6, 4], w, w, 1e-5)
    )(x, x[0]),
    "sym_is_contiguous": lambda x: x * aten.sym_is_contiguous(x.mT),
    "sym_numel": lambda x: x * aten.sym_numel(x),
    "sym_size": lambda x: x * aten.sym_size(x, 1),
    "sym_storage_offset": lambda x: x * aten.sym_storage_offset(x[1]),
    "sym_stride": lambda x: x * aten.sym_stride(x, 1),
}
"""A call on floats of [2, 6, 4], for each operator that `op_db` does not have."""

UNREPEATABLE = {
    "empty": (lambda: torch.empty(4000).mul(0).nan_to_num(), 0, 0),
    "empty_strided": (lambda: torch.empty_strided((40, 100), (1, 40)).mul(0).nan_to_num(), 0, 0),
    "native_dropout": (lambda: aten.native_dropout(torch.ones(4000), 0.2, True)[0], 1, 0.5),
    "rand": (lambda: torch.rand(4000), 0.5, 12**-0.5),
    "randn": (lambda: torch.randn(4000), 0, 1),
    "randperm": (lambda: torch.randperm(4000)[:2000] / 4000, 0.5, 12**-0.5),
}
"""Those whose values are random or unspecified, each with its mean and its standard deviation."""

REFUSED = {"resize_": lambda x: x.clone().resize_(99)}
SAMPLE = "add convolution scatter_reduce slice_scatter var".split()


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        *((name, 1) for name in SAMPLE),
        *(pytest.param(name, 8, marks=pytest.mark.sweep) for name in core_operators()),
    ],
)
def test_a_core_operator(name, limit):
    if name in DIRECT:
        return check([Call(DIRECT[name], (torch.randn(2, 6, 4),))])
    if name in REFUSED:
        with pytest.raises(td.UnsupportedTorchError, match=name.rstrip("_")):
            td.from_torch(function(REFUSED[name]))(jnp.ones(3))
        return None
    if name in UNREPEATABLE:
        fn, mean, deviation = UNREPEATABLE[name]
        result = td.jit(td.from_torch(function(fn)))()
        assert (result.shape, result.dtype) == (fn().shape, np.float32)
        return np.testing.assert_allclose([result.mean(), result.std()], [mean, deviation], atol=0.05)
    counts = {torch.float32: 2 * limit, torch.int64: limit // 2, torch.bool: limit // 4}
    if name == "topk":  # PyTorch does not say which of equal elements it takes, and the integers have many
        counts = {torch.float32: 2 * limit}
    for entry in ENTRIES.get(name, name if name in op_infos() else functional(name)).split():
        calls = [
            call for dtype, count in counts.items() for call in samples_of(op_infos()[entry], dtype, count)
        ]
        assert calls
        check(calls)
    jax.clear_caches()
    return None


OTHERS = (
    "addbmm angle digamma i0 index_copy kthvalue lcm logcumsumexp median searchsorted std_mean take var_mean "
    "_upsample_bilinear2d_aa "
) + functional(
    "adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d bilinear binary_cross_entropy "
    "binary_cross_entropy_with_logits cross_entropy instance_norm layer_norm max_unpool2d nll_loss"
)


@pytest.mark.sweep
@pytest.mark.parametrize("entry", OTHERS.split())
def test_an_operator_outside_the_core(entry):
    check(samples_of(op_infos()[entry], torch.float32, 6))


def test_draws_from_given_distributions():
    draw = lambda weights: (
        torch.multinomial(weights, 2000, True),
        torch.normal(weights.repeat(1000, 1), 0.5),
    )
    chosen, normal = td.from_torch(function(draw))(jnp.array([[1.0, 0, 3]]))
    np.testing.assert_allclose(np.bincount(chosen[0]) / 2000, [0.25, 0, 0.75], atol=0.04)
    np.testing.assert_allclose([normal.mean(0), normal.std(0)], [[1, 0, 3], [0.5] * 3], atol=0.06)
