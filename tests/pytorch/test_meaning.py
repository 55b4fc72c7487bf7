"""Where PyTorch and JAX mean different things, the converted model means what PyTorch does."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("torch", reason="needs PyTorch; run `make test-torch`")

import torch
import torch.nn.functional as F
from pytorch.op_samples import Call, check
from pytorch.oracle import Lambda, arrays, assert_agrees, assert_close, function
from torch import nn
from torch.utils.checkpoint import checkpoint

import tracedispatch as td


def floats(*shape):
    return torch.randn(shape, requires_grad=True)


def check_all(functions, *args):
    check([Call(fn, args) for fn in functions])


def test_in_place_operators_on_views():
    def rows_and_columns(x):
        y = x.t()[1:]
        y.mul_(2)
        x[0] += y[0, 1:2]
        x.diagonal().zero_()
        x.view(-1)[::4] = 7
        return x, y

    def through_a_mask(x):
        x[x < 0] = 0.5
        x[torch.tensor([0, 0, 2]), torch.tensor([1, 1, 0])] += 1
        return x

    def in_chunks(x):
        x.detach().clone().chunk(3)[1].add_(1)
        return x[1:].as_strided((2, 2), (1, 3)), x.t().unfold(0, 2, 1)

    check_all([rows_and_columns, through_a_mask, in_chunks], floats(3, 3))


def test_type_promotion():
    dtypes = torch.bool, torch.uint8, torch.int8, torch.int64, torch.bfloat16, torch.float16, torch.float32
    tensors = [torch.tensor([1, 3]).to(dtype) for dtype in dtypes]
    others = [*tensors[1::2], torch.tensor(2), torch.tensor(0.1, dtype=torch.float64), 2, 0.1, True]
    # The graph's dtypes come from PyTorch, so the operators are also called without one.
    check([Call(lambda x, others: [x * y for y in others], (x, others)) for x in tensors])
    for x in tensors:
        for y in others:
            assert_close(td.ops.aten.div.Tensor(arrays(x), arrays(y)), x / y, tolerance=1e-2)


def test_a_number_beside_a_half_keeps_its_precision():
    x = torch.linspace(0.001, 0.5, 50, dtype=torch.float16)
    assert_close(td.from_torch(function(lambda x: x * 100_000.3))(arrays(x)), x * 100_000.3, tolerance=0)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_division_of_negative_numbers(dtype):
    by_mode = lambda mode: lambda x, y: torch.div(x, y, rounding_mode=mode)
    functions = [*map(by_mode, (None, "floor", "trunc")), torch.remainder, torch.fmod, lambda x, y: x // -2]
    check_all(
        functions, torch.tensor([-7, 7, -7, 7, 0, 6]).to(dtype), torch.tensor([2, -2, -2, 2, 3, -3]).to(dtype)
    )


def test_gradients_at_kinks_and_ties():
    x = torch.tensor([-3.0, -1, -0.5, 0, 0, 0.5, 1, 3, 6, 6], requires_grad=True)
    activations = F.relu, F.relu6, F.leaky_relu, F.elu, F.selu, F.celu, F.hardtanh, F.hardswish, F.hardsigmoid
    others = [
        *(torch.abs, F.softplus, F.logsigmoid, F.softsign, F.hardshrink, F.softshrink, F.mish),
        *(torch.max, torch.median, lambda x: x.max(0), lambda x: x.amax(), lambda x: x.cummax(0)),
        lambda x: (
            x.clamp(-1, 1),
            x.clamp(min=0),
            x.clamp(x.flip(0), 3 + 0 * x),
            torch.maximum(x, x.flip(0)),
        ),
        lambda x: (x[3:5].norm(), x.norm(1), x.norm(3), x[3:5].std(), F.normalize(x[3:5], dim=0, eps=0.1)),
        lambda x: (F.max_pool1d(x[None], 3, 1), F.threshold(x, 0.5, 2), F.prelu(x, x[:1])),
        lambda x: (
            F.l1_loss(x, x.abs()),
            F.smooth_l1_loss(x, 0 * x),
            F.huber_loss(x, 0 * x),
            x.prod(),
            x.cumprod(0),
        ),
        lambda x: (x**2, x**0, torch.cdist(x[:, None], x[:, None], 2), torch.atan2(x, x)),
        lambda x: F.binary_cross_entropy_with_logits(x, x.detach().sigmoid().round()),
        lambda x: x.scatter(0, torch.tensor([1, 1]), x[3:5]),
    ]
    check_all([*activations, *others], x)


def test_ceil_mode_and_align_corners():
    pools = [
        lambda x: F.max_pool2d(x, 2, 2, 1, ceil_mode=True),
        lambda x: F.max_pool2d(x, (3, 2), 2, 1, (1, 2), True, True),
        lambda x: [F.avg_pool2d(x, 3, 2, 1, True, counts) for counts in (True, False)],
        lambda x: (F.adaptive_avg_pool2d(x, (3, 4)), F.adaptive_max_pool2d(x, (2, 4))),
    ]
    resize = lambda mode, aligns, **more: lambda x: F.interpolate(x, (7, 4), None, mode, aligns, **more)
    resizes = [resize("bilinear", True), resize("bilinear", False), resize("nearest", None)]
    smooth = [
        resize(mode, aligns, antialias=True) for mode in ("bilinear", "bicubic") for aligns in (True, False)
    ]
    check_all([*pools, *resizes, *smooth], floats(1, 2, 5, 6))


def test_what_follows_a_convolution_with_its_channels_last():
    def forward(self, x):
        y = self.norm(self.conv(x)).relu_()
        y = F.pad(y * self.scale + x[:, :1] - x[0, 0, 0], (0, 1, 2, 0), value=0.5)
        pooled = F.max_pool2d(y, (3, 2), 2, 1, ceil_mode=True), F.avg_pool2d(y, (3, 2), 2, 1, True, False)
        return pooled, y + y[None], F.pad(y, (0, 0, 0, 0, 1, 0)), torch.where(y > 1, y.flip(1), 0), y.sum(1)

    parts = {"conv": nn.Conv2d(2, 3, (1, 3), padding=(0, 1), bias=False), "norm": nn.BatchNorm2d(3)}
    assert_agrees(Lambda(forward, **parts, scale=nn.Parameter(torch.randn(3, 1, 1))), torch.randn(2, 2, 4, 5))


def test_padding_idx_and_ignore_index():
    labels, weights = torch.tensor([0, 2, -100, 2]), torch.tensor([1.0, 2, 3])
    check_all([lambda table: F.embedding(labels.relu(), table, 2, scale_grad_by_freq=True)], floats(3, 2))
    loss = lambda **options: lambda x, labels, weights: F.cross_entropy(x, labels, weights, **options)
    ignoring = lambda x, labels, _: F.cross_entropy(x, labels.relu(), ignore_index=2)
    check_all(
        [loss(), loss(label_smoothing=0.2), loss(reduction="none"), ignoring], floats(4, 3), labels, weights
    )


def test_attention_with_a_row_that_sees_no_key():
    mask = torch.rand(4, 5) < 0.6
    mask[1] = False
    bias = torch.zeros(4, 5).masked_fill(~mask, -torch.inf)
    attend = lambda *args: F.scaled_dot_product_attention(*args, enable_gqa=True)
    check(
        [Call(attend, (floats(2, 4, 4, 8), floats(2, 2, 5, 8), floats(2, 2, 5, 8), m)) for m in (mask, bias)]
    )


@pytest.mark.parametrize("axis", [2, 1], ids=["grouped", "interleaved"])
def test_keys_that_are_repeated_for_each_head(axis):
    repeated = lambda x: x.unsqueeze(axis).expand(2, 2, 2, 5, 8).reshape(2, 4, 5, 8)
    attend = lambda query, x, bias: F.scaled_dot_product_attention(
        query, repeated(x), repeated(x.sin()), bias
    )
    inputs = torch.randn(2, 4, 3, 8), torch.randn(2, 2, 5, 8), torch.randn(4, 3, 5)
    model = assert_agrees(function(attend), *inputs)
    assert ("f32[2,4,5,8]" in str(td.trace(model, *arrays(inputs)))) == (axis == 1)


def test_attentions_dropout_is_unbiased():
    model = td.from_torch(function(lambda x: F.scaled_dot_product_attention(x, x, x * 0 + 1, dropout_p=0.5)))
    result = model(jnp.zeros((200, 16, 2)))
    assert abs(result.mean() - 1) < 0.03 and abs(result.std() - 0.25) < 0.03


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x, scale):
        context.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -context.scale * gradient, None


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(context, x, y):
        context.save_for_backward(x)
        return x.round(), x * y

    @staticmethod
    def backward(context, first, second):
        return first * (context.saved_tensors[0].abs() < 1) + 5 * second, 2 * second


def stopped(self, x):
    y = self.layer(x)
    with torch.no_grad():
        scale, row = y.abs().max(), y[0]
    scale += y.sum()
    return y / scale + row + y.detach() * y.data


def overwritten(self, x):
    y, z, w = self.layer(x), x * 2, x * 3
    y.data.round_()
    with torch.no_grad():
        z[0].clamp_(0, 0.1)
    w.data = w.sign()
    return y * z * w


def with_functions(self, x):
    first, second = Rounded.apply(Reversed.apply(self.layer(x), 3.0), self.layer.bias)
    return first * second, Reversed.apply(first, 2.0)


def checkpointed(self, x):
    return checkpoint(self.layer, checkpoint(self.layer, x, use_reentrant=True).sin(), use_reentrant=False)


@pytest.mark.parametrize("forward", [stopped, overwritten, with_functions, checkpointed])
def test_what_the_forward_pass_tells_autograd(forward):
    assert_agrees(Lambda(forward, layer=nn.Linear(3, 3)), torch.randn(2, 3))


def test_a_backward_pass_that_cannot_be_captured_is_refused_only_when_it_is_needed():
    class Clipped(Reversed):
        @staticmethod
        def backward(context, gradient):
            return gradient if gradient.sum() > 0 else -gradient, None

    model = td.from_torch(function(lambda x: Clipped.apply(x, 1).sum()))
    assert model(jnp.ones(2)) == 2
    with pytest.raises(td.UnsupportedTorchError, match="backward pass of Clipped"):
        jax.grad(model)(jnp.ones(2))


def test_autocast_within_the_module():
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.layer(x)

    module, x = Lambda(forward, layer=nn.Linear(3, 3)), torch.randn(2, 3)
    assert_close(td.from_torch(module)(arrays(x)), module(x), tolerance=2e-2)


def test_item_and_cond_stay_compiled():
    def forward(x, at):
        y = x[at.item()] * x.max().item()
        return torch.cond(y.sum() > 0, lambda y: y.sin(), lambda y: y * 2, (y,))

    run = jax.jit(td.from_torch(function(forward)))
    for x in (torch.rand(3, 2), torch.rand(3, 2) - torch.tensor([[0], [2], [0]])):
        assert_close(run(arrays(x), 1), forward(x, torch.tensor(1)))


def frozen_square(x):
    with torch.no_grad():
        square = x * x
    return square * x


@pytest.mark.parametrize(
    "branch",
    [
        lambda self, x: self.layer(x),
        lambda self, x: frozen_square(self.layer(x)),
        lambda self, x: x.data * self.layer(x),
        lambda self, x: Reversed.apply(self.layer(x), 3.0) * x,
    ],
    ids="submodule no_grad data function".split(),
)
def test_a_branch_has_its_gradient(branch):
    def forward(self, x):
        x = Reversed.apply(x, 2.0)
        return torch.cond(x.abs().sum() > 0, lambda x: branch(self, x), lambda x: x * 2, (x,))

    assert_agrees(Lambda(forward, layer=nn.Linear(3, 3)), floats(2, 3))


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: torch.while_loop(
            lambda i, x: i < 3, lambda i, x: (i + 1, self.layer(x).tanh()), (torch.tensor(0), x)
        ),
        lambda self, x: torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x * i + 1), (0, x)),
        lambda self, x: torch.while_loop(lambda x: x.sum() > 100, lambda x: (x / 2,), (x,)),
        lambda self, x: torch.while_loop(
            lambda x: x.abs().sum() < 100,
            lambda x: (torch.cond(x.sum() > 0, lambda x: -2 * x, lambda x: -3 * x, (x,)),),
            (x,),
        ),
    ],
    ids="submodule counter never nested".split(),
)
def test_a_while_loop(forward):
    module, x = Lambda(forward, layer=nn.Linear(3, 3)), torch.rand(2, 3)
    with torch.no_grad():
        want = module(x)[-1]
    model = td.from_torch(module)
    for run in (model, td.jit(model)):
        assert_close(run(arrays(x))[-1], want)


def test_each_iteration_of_a_loop_draws_anew():
    def forward(x):
        draw = lambda i, old, new: (i + 1, new.clone(), torch.rand_like(new) - torch.rand_like(new))
        return torch.while_loop(lambda i, old, new: i < 2, draw, (torch.tensor(0), x, x + 1))[1:]

    run = td.jit(td.from_torch(function(forward)))
    draws = np.array([run(jnp.zeros(4)) for _ in range(2)])
    assert len(np.unique(draws)) == draws.size and draws.all()


def test_a_shape_that_depends_on_values():
    model = td.from_torch(function(lambda x: x[x > 0].cumsum(0)))
    for run in (model, td.jit(model)):
        assert [run(jnp.array(x)).tolist() for x in ([1.0, -1, 2], [-1.0, -1, 2])] == [[1, 3], [2]]


def test_int64_is_int32_unless_64_bit_mode_is_on():
    module = Lambda(lambda self, x: (x * self.big, x / 2), big=torch.tensor(2**40))
    with pytest.raises(OverflowError, match=r"big holds 1099511627776.*jax_enable_x64"):
        td.from_torch(module)
    with jax.enable_x64():
        product, half = td.from_torch(module)(jnp.array([3]))
    assert (product.tolist(), product.dtype, half.dtype) == ([3 * 2**40], np.int64, np.float32)
    with pytest.raises(OverflowError, match="argument holds 4294967296"):
        td.from_torch(nn.Identity())(np.array([2**32]))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * x,
        lambda x: x**2,
        lambda x: x << 20,
        lambda x: (x * 1e5).long(),
        lambda x: (x * 20_000).sum(),
        lambda x: x.float() * (x[0].item() * x[1].item() % 7),
        lambda x: x.float() * x[0].item() ** 2,
        lambda x: x.float() * (x[0].item() * 30_000 + x[1].item() * 30_000),
        lambda x: x.float() * math.floor(x.float().max().item() * 1e5),
        lambda x: torch.cond(x[0] > 9, lambda b: b * 2**30, lambda b: b * 1, ((x > 0).long(),)) * 4,
    ],
    ids="mul pow shift cast sum item-mul item-pow item-add item-floor after-branch".split(),
)
def test_a_result_that_does_not_fit_in_int32_is_an_error(fn):
    model, small, large = td.from_torch(function(fn)), jnp.array([3, 4]), jnp.array([70_000, 70_000])
    with pytest.raises(OverflowError, match="does not fit in int32"):
        model(large)
    for run in (jax.jit(model), td.jit(model)):
        assert_close(run(small), fn(torch.tensor([3, 4])))
        with pytest.raises(Exception, match="does not fit in int32"):
            jax.block_until_ready(run(large))


def test_a_loops_python_integer_that_does_not_fit_in_int32_is_an_error():
    def power(x):
        return (
            x.float() * torch.while_loop(lambda n, i: i < 2, lambda n, i: (n * x[0].item(), i + 1), (1, 0))[0]
        )

    model = td.from_torch(function(power))
    for run in (model, td.jit(model)):
        assert_close(run(jnp.array([3, 4])), power(torch.tensor([3, 4])))
        with pytest.raises(
            Exception, match="does not fit in int32"
        ):  # JAX's, since a loop is always compiled
            jax.block_until_ready(run(jnp.array([70_000, 1])))


def on_two_devices(fn, x):
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    return td.jit(fn)(jax.device_put(x, jax.NamedSharding(mesh, jax.P("data"))))


def on_explicit_axes(fn, x):
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))):
        return jax.jit(fn)(jax.device_put(x, jax.P("data")))


def exported(fn, x):
    return td.jit(fn).export(x).call(x)


def square_in_a_branch(x):
    return torch.cond(x.max() > 0, lambda x: x * x % 7, lambda x: x % 7, (x,))


def square_in_a_loop(x):
    return torch.while_loop(lambda x: x.max() > 6, lambda x: (x * x % 7,), (x,))[0]


@pytest.mark.parametrize("run", [on_two_devices, on_explicit_axes, exported])
@pytest.mark.parametrize("hashed", [lambda x: x * x % 7, square_in_a_branch, square_in_a_loop])
def test_a_program_that_cannot_raise_makes_what_depends_on_an_overflow_invalid(run, hashed):
    fn = lambda x: (hashed(x), hashed(x).sin(), x.sin())
    model = td.from_torch(function(fn))
    for got, want in zip(run(lambda x: model(x), jnp.array([3, 10])), fn(torch.tensor([3, 10])), strict=True):
        assert_close(got, want)
    codes, floats, unrelated = run(lambda x: model(x), large := jnp.array([3, 70_000]))
    assert codes.tolist() == [-(2**31)] * 2 and np.isnan(floats).all()
    assert_close(unrelated, torch.tensor([3, 70_000]).sin())
    with pytest.raises(Exception, match="does not fit in int32"):
        jax.block_until_ready(jax.jit(model)(large))


@pytest.mark.parametrize("run", [on_two_devices, exported])
def test_an_overflow_that_cannot_raise_reaches_the_gradient(run):
    model = td.from_torch(function(lambda weight, x: (weight * (x * x % 7)).sum()))
    gradient = lambda x: jax.grad(lambda weight: model(weight, x))(jnp.ones(2))
    assert run(gradient, jnp.array([3, 10])).tolist() == [2, 2]
    assert np.isnan(run(gradient, jnp.array([3, 70_000]))).all()


def test_a_constant_that_does_not_fit_in_int32_is_an_error():
    with pytest.raises(OverflowError, match=r"aten::add.*test_meaning.py.*does not fit"):
        jax.jit(td.from_torch(function(lambda x: x + 2**31)))(jnp.array([-5]))


def test_positions_from_a_mask_need_no_check():
    model = td.from_torch(function(lambda ids: (ids != 1).cumsum(0) * (ids != 1) + torch.arange(3)))
    assert "callback" not in jax.jit(model).lower(jnp.arange(3)).as_text()
