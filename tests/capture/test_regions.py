"""Functions that run their Python on every call, around compiled regions."""

import contextlib
import functools
import importlib
import json
import linecache
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_same, assert_same_state, compilations, counted, normal

import tracedispatch as td
from tracedispatch.capture import graph_breaks
from tracedispatch.models import scripts
from tracedispatch.models.gpt2 import Config

pytestmark = pytest.mark.filterwarnings("error::tracedispatch.SideEffectWarning")

TINY = Config(vocabulary=16, positions=4, width=8, layers=1, heads=2)
X = normal(3)


@pytest.mark.parametrize(
    "value_and_grad", [nnx.value_and_grad, pytest.param(td.value_and_grad, marks=pytest.mark.sweep)]
)
@pytest.mark.parametrize(
    "bind",
    [
        lambda trainer: td.jit(trainer.step),
        lambda trainer: functools.partial(td.jit(scripts.Trainer.step), trainer),
        lambda trainer: td.jit(scripts.step_function(trainer)),
        lambda trainer: td.jit(trainer.step_to_a_float),
        lambda trainer: td.jit(trainer.step_that_logs_once),
    ],
    ids=["bound", "passed", "function", "item", "logs once"],
)
def test_a_training_step_is_neither_traced_nor_compiled_after_ten_calls(bind, value_and_grad):
    ours, theirs = scripts.Trainer(TINY, counted(value_and_grad)), scripts.Trainer(TINY)
    step, ids = bind(ours), jnp.arange(8).reshape(2, 4)
    reference = nnx.jit(
        lambda model, optimizer: (
            vars(theirs).update(model=model, optimizer=optimizer) or theirs.pure_step(ids)
        )
    )
    state = theirs.model, theirs.optimizer
    expected = [float(reference(*state)) for _ in range(25)]
    losses = [float(step(ids)) for _ in range(10)]
    traces = ours.value_and_grad.runs
    with compilations() as compiled:
        losses += [float(step(ids)) for _ in range(15)]
    assert not compiled and ours.value_and_grad.runs == traces
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    assert_same_state((ours.model, ours.optimizer), state, 1e-4)
    assert len(ours.log) in (0, 1, 5)


def _work(x):
    for _ in range(12):
        x = jnp.sin(x) * 1.5
    return x


class Base:
    def __call__(self, x):
        self.log.append("base")
        return work(x)


class Derived(Base):
    def __init__(self, log):
        self.log = log

    def __call__(self, x, *, scale=2):
        return super().__call__(x) * scale


def by_methods(x, log):
    return Derived(log)(x)


def with_loops(x, log):
    total = 0
    for n in range(5):
        if n == 1:
            continue
        x = work(x)
        total += n
        log.append(total)
        if n == 3:
            break
    else:
        log.append("never")
    return x, total


def with_exceptions(x, log):
    try:
        y = work(x)
        if len(log) % 3:
            raise KeyError(len(log))
        y = work(y)
    except KeyError as error:
        log.append(str(error))
    finally:
        log.append("finally")
    with contextlib.suppress(ZeroDivisionError):
        y = work(y)
        log.append(1 // (len(log) % 2))
    return y


def with_closures(x, log):
    def later():
        return y * len(log)

    y = work(x)
    first = later()
    log.append(1)
    y = work(y)
    return first, later(), [y + n for n in range(2)]


def with_aliases(x, log):
    same = log
    parts = {"z": work(x), "a": []}
    inner = parts["a"]
    same.append(len(log))
    inner.append(work(x))
    return list(parts), parts["a"]


def with_unbound_names(x, log):
    y: jax.Array = work(x)
    if len(log) % 2:
        z = y + 1
    log.append(1)
    try:
        return z
    except UnboundLocalError:
        return (w := work(y)), w


def with_python_numbers(x, log):
    rate = 0.5 * (1 + math.cos(len(log)))
    y = work(x * rate)
    log.append(json.dumps({"rate": rate}))
    y = work(y + len(log))
    return y, rate


def by_a_wrapper(x, log):
    log.append(float(work(x).sum()) > 0)
    return (lambda y: work(y))(x)


work = counted(_work)


@pytest.mark.parametrize(
    "f",
    [
        by_methods,
        with_loops,
        with_exceptions,
        with_closures,
        with_aliases,
        with_unbound_names,
        with_python_numbers,
        by_a_wrapper,
    ],
)
def test_a_function_that_is_cut_is_the_same_function(f):
    fast, ours, theirs = td.jit(f, side_effects="always"), [], []
    for n in range(16):
        expected = f(X + n, theirs)
        work.runs = 0
        got = fast(X + n, ours)
        assert [*map(type, jax.tree.leaves(got))] == [*map(type, jax.tree.leaves(expected))]
        assert_same(
            *(jax.tree.map(lambda x: len(x) if type(x) is str else x, each) for each in (got, expected)), 1e-4
        )
        assert ours == theirs
    assert work.runs == 0 and "is compiled" in fast.explain()


def test_an_error_in_a_region_has_the_users_line():
    def f(x, log):
        log.append(1)
        y = work(x)
        return y @ jnp.ones(3)

    fast, log = td.jit(f, side_effects="always"), []
    for _ in range(5):
        fast(X, log)
    with pytest.raises(TypeError, match="dot_general") as caught:
        fast(X[:2], log)
    assert f.__code__.co_firstlineno + 2 in [entry.lineno for entry in caught.traceback] and len(log) == 6


def test_a_dataset_is_not_guarded():
    data, at = {"x": np.ones((2**18, 3), np.float32)}, [0]

    def f():
        batch = jnp.asarray(data["x"][:2])
        y = work(batch)
        at[0] += 1
        return y.sum().item()

    fast = td.jit(f)
    for n in range(8):
        data["x"][0] = n
        assert fast() == pytest.approx(f(), rel=1e-4)
    (region,) = fast._executor.regions.regions
    assert "data['x']" not in region.executor.plans[-1].facts.state


def test_source_that_was_edited_since_is_not_used(tmp_path, monkeypatch):
    text = "def f(x):\n    return x + 1\n"
    (path := tmp_path / "edited.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    f = importlib.import_module("edited").f
    assert graph_breaks.definition_of(f) is not None
    path.write_text(text.replace("1", "22"))
    linecache.checkcache()
    assert graph_breaks.definition_of(f) is None


def test_a_function_without_source_runs_in_segments():
    names = {"work": _work, "log": []}
    exec("def f(x):\n    log.append(1)\n    return work(x).sum().item()", names)
    fast = td.jit(names["f"])
    assert [fast(X) for _ in range(4)] == [pytest.approx(float(_work(X).sum()), rel=1e-4)] * 4
    assert len(names["log"]) == 4 and "region" not in fast.explain() and "segment" in fast.explain()
