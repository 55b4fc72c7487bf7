import jax.numpy as jnp
import pytest

from tracedispatch.bench import runner, suite
from tracedispatch.models.gpt2 import Config
from tracedispatch.timing import Timing, time_alternately


def test_contenders_take_turns_in_a_rotating_order():
    order = []
    timings = time_alternately({name: lambda name=name: order.append(name) for name in "abc"}, 3)
    assert "".join(order) == "abcbcacab"
    assert [len(timing.samples) for timing in timings.values()] == [3, 3, 3]


def test_speed_is_the_first_median_over_each_other():
    result = runner.Result({"plain": 1, "ours": 2}, {"plain": Timing((0.2, 0.3, 9)), "ours": Timing((0.1,))})
    assert list(runner.format_result(result))[2].split() == [
        "ours",
        "100.0",
        "ms",
        "0%",
        "3.00x",
        "0.33x",
        "2.00",
        "s",
    ]


@pytest.mark.parametrize("wrong", [1.1, jnp.nan])
def test_contenders_that_disagree_are_not_timed(wrong):
    with pytest.raises(runner.Disagreement, match="ours differs from plain"):
        runner.measure({"plain": lambda: jnp.ones(2), "ours": lambda: jnp.array([1, wrong])}, 1)


@pytest.mark.parametrize("row", [suite.forward, suite.training])
def test_the_transformer_rows_agree_at_a_small_size(row):
    contenders = row(Config(vocabulary=16, positions=256, width=8, layers=1, heads=2))
    assert list(runner.measure(contenders, 1).timings) == list(contenders)


def test_the_early_exit_row_agrees_and_skips_a_block():
    contenders = suite.early_exit(Config(vocabulary=16, positions=8, width=8, layers=3, heads=2))
    runner.measure(contenders, 1)
    (plan,) = contenders["td.jit"].func.debug_state().plans
    assert [guard.outcomes for guard in plan.guards] == [(False,), (True,)]
