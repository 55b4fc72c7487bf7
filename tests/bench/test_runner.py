import functools

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from helpers import assert_same
from jax.sharding import Mesh

import tracedispatch as td
from tracedispatch._util.timing import Timing, time_alternately
from tracedispatch.bench import compiling, mechanics, restart, runner, suite
from tracedispatch.models import convnets, encoders, small
from tracedispatch.models.decoding import Decoder
from tracedispatch.models.gpt2 import GPT2, Config


def test_contenders_take_turns_and_each_follows_every_other():
    def order():
        calls = []
        timings = time_alternately({name: lambda name=name: calls.append(name) for name in "abc"}, 15)
        assert [len(timing.samples) for timing in timings.values()] == [15, 15, 15]
        return "".join(calls)

    calls = order()
    assert all(sorted(calls[at : at + 3]) == [*"abc"] for at in range(0, 45, 3))
    assert all(calls.count(pair) >= 3 for pair in ("ab", "ac", "ba", "bc", "ca", "cb"))
    assert order() == calls  # the processes of one job must call in the same order


@pytest.mark.parametrize("wrong", [1.1, jnp.nan])
def test_contenders_that_disagree_are_not_timed(wrong):
    with pytest.raises(runner.Disagreement, match="ours differs from plain"):
        runner.measure({"plain": lambda: jnp.ones(2), "ours": lambda: jnp.array([1, wrong])}, 1)


@pytest.mark.parametrize(
    ("ours", "message"),
    [
        (lambda: jnp.ones(()), r"the shape \(\), not \(2,\)"),
        (lambda: jnp.ones((3, 2)), r"the shape \(3, 2\)"),
        (lambda: jnp.ones(3), r"the shape \(3,\)"),
        (lambda: [jnp.ones(2)] * 2, "ours gives 2 results, and plain 1"),
    ],
)
def test_contenders_whose_results_have_other_shapes_disagree(ours, message):
    with pytest.raises(runner.Disagreement, match=message):
        runner.measure({"plain": lambda: jnp.ones(2), "ours": ours}, 1)


@pytest.mark.parametrize(("roles", "speed"), [(["other", "baseline", "baseline", "ours"], 3), ([], 9)])
def test_the_baseline_is_the_quickest_plain_form_or_else_the_first(monkeypatch, roles, speed):
    timings = {name: Timing((seconds, 99, 0.1)) for name, seconds in zip("abcd", (9, 4, 3, 1))}
    monkeypatch.setattr(runner, "time_alternately", lambda *_: timings)
    contenders = dict.fromkeys(timings, int) | {n: runner.Contender(int, r) for n, r in zip(timings, roles)}
    assert runner.measure(contenders, 1)[-1].speed == speed


def test_a_limit_is_timed_but_not_compared():
    limit = runner.Contender(lambda: jnp.zeros(3), "limit")
    rows = runner.measure({"plain": lambda: jnp.ones(2), "reading": limit}, 2)
    assert [(row.contender, len(row.samples)) for row in rows] == [("plain", 2), ("reading", 2)]


TINY = Config(vocabulary=64, positions=8, width=8, layers=1, heads=2)
IDS = jnp.array([[3, 1, 4, 0], [1, 5, 0, 0]])
images = lambda model, **sizes: suite.Task(functools.partial(model, **sizes), suite.normal(32, 32, 3))
SMALL_ROWS = {
    "decode": suite.decode(TINY),
    "tiny-train": suite.Task(functools.partial(small.Deep, layers=1), suite.normal(16)).trained(),
    "gpt-train": suite.train_gpt(TINY),
    "mobilenet": images(convnets.MobileNet, blocks=[(8, 2)]),
    "mobilenet-train": images(convnets.MobileNet, blocks=[(8, 2)]).trained(),
    "bert": suite.Task(functools.partial(encoders.Bert, width=8, layers=1), lambda _: IDS).trained(),
    "vit": images(encoders.ViT, size=32, width=6, layers=1).trained(),
    "convnext": images(convnets.ConvNeXt, widths=(4, 8), depth=1).trained(),
    "resnet": images(convnets.ResNet, widths=(4, 8)).trained(),
    "lstm": suite.Task(functools.partial(small.LSTM, width=4), suite.normal(6, 4)).trained(),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(name, dtype, marks=[] if (name, dtype) == ("decode", "float32") else pytest.mark.sweep)
        for name in SMALL_ROWS
        for dtype in ("float32", "bfloat16")
    ],
)
def test_the_contenders_agree_at_a_small_size(name, dtype):
    contenders = SMALL_ROWS[name].contenders(2, jnp.dtype(dtype))
    rows = runner.measure(contenders, 1)
    assert [row.contender for row in rows] == list(contenders)
    assert all(row.peak_bytes and row.flops for row in rows if row.contender in ("td.jit", "flat jax.jit"))


@pytest.mark.parametrize("name", SMALL_ROWS)
def test_a_row_in_bfloat16_multiplies_in_bfloat16(name):
    class Operands(td.Mode):
        def dispatch(self, op, args, params):
            if op in (td.ops.lax.dot_general, td.ops.lax.conv_general_dilated):
                dtypes.update(arg.dtype.name for arg in args)
            return op(*args, **params)

    task, dtypes = SMALL_ROWS[name], set()
    _, (model, *_, x) = task.step(Mesh(jax.devices()[:1], "chips"), 2, jnp.bfloat16)
    nnx.eval_shape(Operands()(task.fn), model, x)
    assert dtypes == {"bfloat16"}


def test_decoding_with_a_cache_gives_the_logits_of_the_whole_sequence():
    model = GPT2(TINY, nnx.Rngs(0))
    step = td.jit(Decoder(model, 2, nnx.Rngs(1)))
    assert_same(jnp.stack([step(column) for column in IDS.T], axis=1), td.jit(model)(IDS))


def test_the_early_exit_row_agrees_and_skips_a_block():
    contenders = mechanics.early_exit(Config(vocabulary=16, positions=8, width=8, layers=3, heads=2))
    runner.measure(contenders, 1)
    (plan,) = contenders["td.jit"].func.debug_state().plans
    assert [guard.outcomes for guard in plan.guards] == [(False,), (True,)]


def test_only_a_contender_that_no_speed_depends_on_can_be_skipped():
    build = lambda: {
        role: runner.Contender(lambda: jnp.ones(1), role) for role in ("other", "baseline", "ours")
    }
    result = runner.measure_row(runner.Row("row", "", build), 1, skipped=["other", "baseline"])
    assert [row.contender for row in result.rows] == ["baseline", "ours"]


@pytest.mark.sweep
@pytest.mark.parametrize("spoiled", [False, True])
def test_the_rows_of_the_tools(spoiled):
    config = Config(vocabulary=16, positions=128, width=8, layers=1, heads=2)
    assert [call() for call in mechanics.finding_nan(spoiled, config).values()] == [spoiled] * 2
    assert len(runner.measure(mechanics.profiling(config), 1)) == 2


@pytest.mark.sweep
@pytest.mark.sweep
def test_restarted_processes_agree_on_the_first_loss():
    rows = runner.measure_row(restart.ROWS[0], rounds=1).rows
    assert [row.contender for row in rows] == ["nnx.jit", "td.jit"]


def test_the_rows_on_compiling_agree_at_a_small_size():
    small = (
        compiling.training(1, 8),
        compiling.lengths(4, 20),
        compiling.unrolled("rnn", 3),
        compiling.unrolled("diffusion", 3),
    )
    assert [len(runner.measure(contenders, 1, 1)) for contenders in small] == [2, 2, 3, 3]
