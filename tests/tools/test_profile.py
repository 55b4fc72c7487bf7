import csv
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from helpers import Pair, normal
from jax import lax
from jax.sharding import PartitionSpec

import tracedispatch as td
from tracedispatch.bench.contenders import training_step
from tracedispatch.bench.suite import class_loss
from tracedispatch.models.convnets import ResNet
from tracedispatch.models.gpt2 import GPT2, Config, next_token_loss

DOT, CONV = "lax::dot_general", "lax::conv_general_dilated"


def shape(*sizes, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(sizes, dtype)


def abstract_training(make):
    return nnx.eval_shape(lambda: (model := make(), nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)))


@pytest.mark.parametrize("time", [False, True])
def test_a_loop_counts_every_turn(time):
    f = jax.jit(lambda x, w: lax.scan(lambda c, _: (c @ w, None), x, length=10)[0])
    matmuls = td.profile(f, normal(4, 16), normal(16, 16), time=time).by_op[DOT]
    assert (matmuls.flops, matmuls.calls, matmuls.bytes) == (20_480, 10, 10 * 4 * (64 + 256 + 64))
    assert (matmuls.seconds is not None) == time


def test_what_depends_on_values_is_run_or_else_said_to_be_a_guess():
    def f(x, n):
        x = lax.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, c[1] @ c[1]), (0, x))[1]
        return lax.cond(n > 5, lambda: x @ x @ x, lambda: x)

    exact = td.profile(f, jnp.eye(2), jnp.array(3))
    assert (exact.by_op[DOT].calls, exact.notes) == (3, ())
    guessed = td.profile(f, shape(2, 2), shape(dtype=jnp.int32))
    assert "while loop is counted as one iteration" in str(guessed) and "costliest branch" in str(guessed)
    reads = lambda x: x @ x if x.sum() > 0 else x
    assert td.profile(reads, jnp.eye(2)).by_op[DOT].flops == 16
    assert DOT not in td.profile(reads, -jnp.eye(2)).by_op


@pytest.mark.parametrize("time", [False, True])
def test_modules_and_phases_are_apart(time):
    model, x = Pair(), jnp.array([[1.0, 2.0]])
    assert td.profile(lambda x: model(x), x, time=time).by_module["up"].flops == 12
    loss = lambda model, x: (nnx.remat(lambda m, x: m(x))(model, x) ** 2).sum()
    up = td.profile(nnx.jit(nnx.grad(loss, argnums=(0, 1))), model, x, time=time).by_module["up"].by_phase
    assert {name: part.flops for name, part in up.items()} == {
        "forward": 12,
        "backward": 24,
        "recomputation": 12,
    }


def test_linen_named_scopes_and_two_models_have_paths():
    model, x = linen.Sequential([linen.Dense(3, use_bias=False), jnp.tanh]), jnp.ones((1, 2))
    variables = model.init(jax.random.key(0), x)
    assert td.profile(model.apply, variables, x).by_module["Sequential/layers_0"].flops == 12
    scoped = jax.named_scope("gram")(lambda x: jnp.einsum("ab,cb->ac", x, x))
    assert {path: part.flops for path, part in td.profile(scoped, x).by_module.items()} == {"": 4, "gram": 4}
    both = td.profile(lambda teacher, student: teacher(x) - student.up(x).sum(), Pair(), Pair()).by_module
    assert {"teacher/up", "teacher/down", "student/up"} <= both.keys() and "student/down" not in both


@pytest.mark.parametrize("differentiate", [nnx.value_and_grad, td.value_and_grad])
def test_a_gpt_step_matches_the_count_by_hand(differentiate):
    batch, length, width, layers, words = 2, 48, 32, 2, 100
    state = abstract_training(lambda: GPT2(Config(words, length, width, layers, 4), nnx.Rngs(0)))
    step = training_step(next_token_loss, differentiate)
    matmuls = td.profile(step, *state, shape(batch, length + 1, dtype=jnp.int32)).by_op[DOT]
    dense = 2 * batch * length * width * (12 * width * layers + words)
    attention = layers * 4 * batch * length * length * width
    assert matmuls.by_phase["forward"].flops == dense + attention
    assert matmuls.by_phase["backward"].flops == 2 * (dense + attention)
    assert matmuls.by_phase["recomputation"].flops == (attention // 2) * (differentiate is td.value_and_grad)
    assert matmuls.model_flops == 3 * (dense + attention // 2)


@pytest.mark.parametrize("size", [32, 70])
def test_a_resnet_step_matches_the_count_by_hand(size):
    widths = (8, 8, 16, 32, 64)
    state = abstract_training(lambda: ResNet(nnx.Rngs(0), widths))
    found = td.profile(training_step(class_loss, nnx.value_and_grad), *state, shape(2, size, size, 3))
    side = -(-size // 2)
    stem, rest, side = 2 * 2 * side**2 * 49 * 3 * 8, 0, -(-side // 2)
    for before, width in zip((8, *widths), widths):
        side = side if before == width else -(-side // 2)
        rest += 2 * 2 * side**2 * width * (9 * before + 9 * width + before * (before != width))
    assert found.by_op[CONV].flops == 2 * stem + 3 * rest  # the images get no gradient
    assert found.by_op[DOT].flops == 3 * 2 * 2 * 64 * 10


@pytest.mark.parametrize(
    ("f", "sizes", "op", "flops"),
    [
        (jnp.fft.rfft, (3, 1024), "fft", 3 * 2.5 * 1024 * 10),
        (jnp.fft.fft2, (16, 64), "fft", 5 * 1024 * 10),
        (jnp.linalg.cholesky, (2, 30, 30), "cholesky", 2 * 9000),
        (lambda a: jnp.linalg.solve(a, a), (30, 30), "lu", 18000),
        (lambda a: jnp.linalg.solve(a, a), (30, 30), "triangular_solve", 2 * 27000),
        (lambda a: jnp.linalg.svd(a, compute_uv=False), (60, 30), "svd", 4 * 60 * 900 - 36000),
        (lambda x: lax.conv(x, jnp.ones((5, 4, 3)), (1,), "VALID"), (2, 4, 10), CONV[5:], 2 * 2 * 8 * 60),
    ],
)
def test_formulas(f, sizes, op, flops):
    found = td.profile(f, shape(*sizes))
    assert (found.by_op[f"lax::{op}"].flops, found.uncounted) == (flops, {})


def test_an_operator_without_a_formula_is_uncounted():
    found = td.profile(lambda x: jax.pure_callback(np.sin, shape(3), x) * 2, jnp.ones(3))
    assert found.uncounted == {"lax::pure_callback": 1} and found.by_op["lax::pure_callback"].flops is None
    assert found.flops == 3 and "uncounted" in str(found)


@pytest.mark.parametrize("time", [False, True])
def test_every_shard_is_counted(time):
    mesh, rows = jax.make_mesh((4,), "x", (jax.sharding.AxisType.Auto,)), PartitionSpec("x")
    f = jax.jit(jax.shard_map(lambda x: x @ jnp.ones((5, 5)), mesh=mesh, in_specs=rows, out_specs=rows))
    assert td.profile(f, jnp.ones((8, 5)), time=time).by_op[DOT].flops == 2 * 8 * 25


def test_static_numbers_and_an_autocast_around_it():
    f = jax.jit(lambda x, n: x[:n] @ x.T, static_argnums=1)
    plain = td.profile(f, shape(4, 4), 2).by_op[DOT]
    with td.autocast():
        narrow = td.profile(f, shape(4, 4), 2).by_op[DOT]
    assert (plain.flops, narrow.flops, plain.bytes) == (64, 64, 2 * narrow.bytes)


def test_exports(tmp_path):
    f = jax.named_scope('=cmd|"x"')(lambda x: jnp.tanh(x @ x))
    with pytest.raises(ValueError, match="time=True"):
        td.profile(f, jnp.eye(2)).to_chrome_trace(tmp_path / "trace.json")
    found = td.profile(f, jnp.eye(2), time=True)
    found.to_csv(tmp_path / "costs.csv")
    first, _ = csv.DictReader((tmp_path / "costs.csv").read_text().splitlines())
    assert (first["op"], first["module"], first["flops"]) == (DOT, '\'=cmd|"x"', "16")
    found.to_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["ph"] for event in events] == [*"BBXXEE"]
    assert events[-1]["ts"] == pytest.approx(found.seconds * 1e6)
    with pytest.raises(TypeError, match="needs real arrays"):
        td.profile(f, shape(2, 2), time=True)


def test_the_roofline_puts_each_operator_under_a_chips_roof():
    x = jax.ShapeDtypeStruct((4096, 4096), jnp.float32)
    profile = td.profile(lambda x: x @ x + x, x)
    rows = [line.split() for line in repr(profile.roofline("v5e")).splitlines()[2:]]
    # A matmul is bound by the chip's 197 TFLOP/s, and a sum by its 819 GB/s over 12 bytes for each FLOP.
    assert rows == [["lax::dot_general", "682.67", "197.0", "T"], ["lax::add", "0.08", "68.2", "G"]]
    with pytest.raises(ValueError, match="The chips are v4, v5e"):
        profile.roofline("v99")


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize(("space", "forward"), [((8,), 480), ((8, 6), 5760)])
def test_each_gradient_of_a_transposed_convolution_costs_what_it_does(space, forward, padding):
    x, w = jnp.ones((1, *space, 3)), jnp.ones((*[2] * len(space), 3, 5))
    loss = lambda x, w: (jax.lax.conv_transpose(x, w, [2] * len(space), padding) ** 2).sum()
    for argnums in (0, 1):
        assert td.profile(jax.grad(loss, argnums), x, w).by_op[CONV].flops == 2 * forward


def test_model_flops_leave_out_what_a_window_or_a_bias_hides():
    heads = [jax.ShapeDtypeStruct((1, 4096, 8, 64), jnp.float32)] * 3
    attend, matmuls = jax.nn.dot_product_attention, 4 * 4096**2 * 8 * 64

    def needed(**options):
        found = td.profile(lambda *qkv: attend(*qkv, **{k: v() for k, v in options.items()}), *heads)
        return found.by_op["lax::dot_general"].model_flops

    causal = lambda: jnp.tri(4096, dtype=bool)[None, None]
    assert needed() == matmuls
    assert needed(is_causal=lambda: True) == needed(bias=lambda: jnp.where(causal(), 0, -1e9)) == matmuls / 2
    assert needed(bias=lambda: jnp.where(causal(), 0, -1.0)) == matmuls
    in_window = needed(is_causal=lambda: True, local_window_size=lambda: (127, 0))
    assert in_window == pytest.approx(4 * 4096 * 128 * 8 * 64, rel=0.02)
