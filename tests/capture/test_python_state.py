"""Plain Python state under `td.jit`. Eager JAX is the oracle, and `jax.jit` for what it accepts."""

import array
import collections
import copy
import dataclasses
import enum
import functools
import io
import logging
import math
import operator
import os
import queue
import random
import sys
import threading
import time
import tracemalloc
import types
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_same, compilations, counted, level

import tracedispatch as td

pytestmark = pytest.mark.filterwarnings("error::tracedispatch.SideEffectWarning")

ONE = jnp.float32(1)
SCALE = 1.0


def floats(values):
    values = list(values)
    assert not any(isinstance(value, jax.core.Tracer) for value in values)
    return [pytest.approx(float(value), rel=1e-5) for value in values]


def calls(fast, *inputs):
    return floats(fast(jnp.float32(x)) for x in inputs)


def branching(fn):
    return lambda x, *args: fn(x if x > 0 else -x, *args)


# Reads. Each case gives a function of the setting, and a function that changes it.

READS = []


@READS.append
def a_global():
    return lambda: SCALE, lambda value: globals().update(SCALE=value)


@READS.append
def a_closure():
    def put(value):
        nonlocal scale
        scale = value

    scale = 1.0
    return lambda: scale, put


@READS.append
def a_nested_item():
    config = {"a": [0, {"b": 1.0}]}
    return lambda: config["a"][1]["b"], functools.partial(config["a"][1].__setitem__, "b")


@READS.append
def a_key_that_is_computed():
    config, key = {"ab": 1.0}, "a"
    return lambda: config.get(key + "b"), functools.partial(config.__setitem__, "ab")


@READS.append
def a_key_that_comes_later():
    config = {}
    return lambda: config.get("scale", 1.0), functools.partial(config.__setitem__, "scale")


@READS.append
def an_attribute_through_a_helper():
    config = types.SimpleNamespace(inner=types.SimpleNamespace(scale=1.0))
    helper = lambda given: given.inner.scale
    return lambda: helper(config), functools.partial(setattr, config.inner, "scale")


@READS.append
def an_attribute_by_way_of_a_new_object():
    config = types.SimpleNamespace(scale=1.0)
    return lambda: types.SimpleNamespace(held=config).held.scale, functools.partial(setattr, config, "scale")


@READS.append
def an_attribute_by_its_name():
    config, name = types.SimpleNamespace(scale=1.0), "SCALE"
    return lambda: getattr(config, name.lower()), functools.partial(setattr, config, "scale")


@READS.append
def a_dataclass_as_a_dict():
    config = dataclasses.make_dataclass("Config", ["scale"])(1.0)
    return lambda: sum(dataclasses.asdict(config).values()), functools.partial(setattr, config, "scale")


@READS.append
def a_class_attribute_through_a_property():
    class Base:
        factor = 1.0

    class Config(Base):
        __slots__ = ()
        scale = property(lambda self: self.factor)

    config = Config()
    return lambda: config.scale, functools.partial(setattr, Base, "factor")


@READS.append
def an_attribute_that_hides_the_classs():
    config = type("Config", (), {"scale": 1.0, "get": lambda self: self.scale})()
    return config.get, functools.partial(setattr, config, "scale")


@READS.append
def an_attrgetter():
    config, get = types.SimpleNamespace(scale=1.0), operator.attrgetter("scale")
    return lambda: get(config), functools.partial(setattr, config, "scale")


@READS.append
def an_object_as_text():
    config = types.SimpleNamespace(scale=1.0)
    return lambda: float(f"{config}"[-4:-1]), functools.partial(setattr, config, "scale")


@READS.append
def a_slot():
    config = type("Config", (), {"__slots__": ("scale",)})()
    config.scale = 1.0
    return lambda: config.scale, functools.partial(setattr, config, "scale")


@READS.append
def a_dict_with_attributes():
    config = type("Config", (dict,), {"__getattr__": dict.__getitem__})(scale=1.0)
    return lambda: config.scale, functools.partial(config.__setitem__, "scale")


@READS.append
def another_module():
    settings = types.ModuleType("settings")
    settings.scale = 1.0
    return lambda: settings.scale, functools.partial(setattr, settings, "scale")


@READS.append
def a_module_imported_inside():
    def read():
        from imported_settings import scale

        return scale

    settings = sys.modules["imported_settings"] = types.ModuleType("imported_settings")
    settings.scale = 1.0
    return read, functools.partial(setattr, settings, "scale")


@READS.append
def a_partial():
    read = functools.partial(lambda scale: scale, scale=1.0)
    return read, functools.partial(read.keywords.__setitem__, "scale")


@READS.append
def a_default():
    read = lambda scale=1.0: scale
    return read, lambda value: setattr(read, "__defaults__", (value,))


@READS.append
def a_function_that_is_defined_anew():
    helpers = [lambda: 1.0]
    return lambda: helpers[0](), lambda value: helpers.__setitem__(0, lambda: value)


@READS.append
def a_deque():
    recent = collections.deque([1.0], maxlen=1)
    return lambda: max(recent), recent.append


@READS.append
def a_set():
    members = {1.0}
    return lambda: sum(members), lambda value: (members.clear(), members.add(value))


@READS.append
def a_long_list():
    items = [0.0] * 99 + [1.0]
    return lambda: sum(items), functools.partial(items.__setitem__, 99)


@READS.append
def a_named_tuple():
    box = [NamedTuple("Config", [("scale", float)])(1.0)]
    return lambda: box[0].scale, lambda value: box.__setitem__(0, box[0]._replace(scale=value))


@READS.append
def a_numpy_array_edited_in_place():
    table = np.ones((2, 2))[:, 0]
    return lambda: jnp.asarray(table).mean(), table.fill


@READS.append
def a_python_array():
    table = array.array("d", [1.0])
    return lambda: table[0], functools.partial(table.__setitem__, 0)


@READS.append
def jax_arrays_that_are_replaced():
    box = {"params": {"w": ONE}}
    return lambda: sum(jax.tree.leaves(box["params"])), lambda value: box.update(
        params={"w": jnp.float32(value)}
    )


@READS.append
def the_environment():
    put = lambda value: os.environ.update(TEST_SCALE=str(value))
    put(1.0)
    return lambda: float(os.getenv("TEST_SCALE")), put


@READS.append
def a_threads_own():
    local = threading.local()
    local.scale = 1.0
    return lambda: local.scale, functools.partial(setattr, local, "scale")


@READS.append
def a_model_in_a_deque():
    models = collections.deque([nnx.Param(ONE)])
    return lambda: models[0][...], lambda value: models[0].set_value(jnp.float32(value))


@READS.append
def a_global_in_a_submodule():
    class Inner(nnx.Module):
        def __call__(self):
            return SCALE

    return nnx.Sequential(Inner()), lambda value: globals().update(SCALE=value)


@READS.append
def a_numpy_constant_in_a_models_configuration():
    class Model(nnx.Module):
        def __init__(self):
            self.config = types.SimpleNamespace(table=np.ones(1))

        def __call__(self):
            return self.config.table[0]

    return (model := Model()), model.config.table.fill


@READS.append
def a_global_in_linen():
    class Model(nn.Module):
        def setup(self):
            self.scale = SCALE

        def __call__(self):
            return self.scale

    return lambda: Model().apply({}), lambda value: globals().update(SCALE=value)


@READS.append
def a_global_in_a_scan_and_a_custom_derivative():
    scaled = jax.custom_jvp(lambda x: x * SCALE)
    scaled.defjvp(lambda primals, tangents: (scaled(*primals), *tangents))
    read = lambda: jax.lax.scan(lambda c, _: (scaled(c), None), ONE, length=1)[0]
    return read, lambda value: globals().update(SCALE=value)


@pytest.fixture(autouse=True)
def _scale(monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 1.0)
    monkeypatch.setenv("TEST_SCALE", "")


@pytest.mark.parametrize("wrap", [lambda fn: fn, branching], ids=["accepted", "branching"])
@pytest.mark.parametrize("case", READS, ids=lambda case: case.__name__)
def test_reads_are_current_and_python_is_skipped_while_they_are(case, wrap):
    read, put = case()
    fast = td.jit(fn := counted(wrap(lambda x: x * read())))
    assert calls(fast, 2, 2, 2) == [2] * 3 and fn.runs == 1
    for value in (3.0, 0.5, 7.0, 3.0, 9.0):
        put(value)
        assert calls(fast, 2, 3) == [2 * value, 3 * value]


def test_a_setting_changes_between_branches():
    config = {"lr": 0.5}
    fast = td.jit(lambda g: config["lr"] * (g / n if (n := abs(g)) > 1 else g))
    first = calls(fast, 2)
    config["lr"] = 0.05
    assert first + calls(fast, 2, 0.5, 2) == [0.5, 0.05, 0.025, 0.05]
    assert "the state config['lr'] changed from 0.5 to 0.05" in fast.explain()
    assert "guarded:   config['lr'] (0.05)" in fast.explain()


@pytest.mark.parametrize("kind", [float, int, np.float64, jnp.float32, lambda n: np.full((), n)])
def test_what_keeps_changing_becomes_an_input(kind):
    state = types.SimpleNamespace(value=None)
    fast = td.jit(fn := counted(lambda x: x * (state.value * 2 + 1)))
    for n in range(20):
        state.value = value = kind(n)
        assert calls(fast, 2) == [4 * n + 2] and state.value is value
    assert fn.runs <= 5 and "state.value (an input)" in fast.explain()
    assert fast.debug_state().plans[-1].level == 1
    state.value = kind(50)
    assert jax.grad(fast)(ONE) == jax.vmap(fast)(ONE[None]) == fast.lower(ONE).compile()(ONE) == 101


def test_a_float_that_is_an_input_keeps_its_precision_and_may_decide():
    clock = {"now": 0.0}
    fast = td.jit(fn := counted(lambda x: x * min(clock["now"] - 1.7e9, 9.0)))
    for n in range(1, 14):
        clock["now"] = 1.7e9 + n
        assert calls(fast, 1) == [min(n, 9)]
    assert fn.runs == 4


def test_an_input_that_python_needs_is_its_own_value():
    state = {"rate": 0.0}
    f = lambda x: x * math.sqrt(state["rate"]) * isinstance(state["rate"], float) / state["rate"]
    fast = td.jit(f)
    for state["rate"] in (1.0, 4.0, 9.0, 16.0, 25.0):
        assert calls(fast, 1) == floats([f(ONE)])
    state["rate"] = 0.0
    assert np.isnan(fast(ONE))


def test_arithmetic_that_fails_on_a_later_call_raises_as_in_python():
    state = {"n": 0.0}
    fast = td.jit(lambda x: x * (1 / state["n"]))
    for state["n"] in (1.0, 2.0, 4.0, 5.0):
        assert calls(fast, 1) == [1 / state["n"]]
    state["n"] = 0.0
    with pytest.raises(ZeroDivisionError):
        fast(ONE)


def test_state_that_is_named_but_never_reached_may_change():
    config = {"verbose": False, "step": "0", "other": 0}

    def f(x):
        if config["verbose"]:
            return x * len(config["step"])
        return x

    fast = td.jit(fn := counted(f))
    for n in range(20):
        config.update(step=str(n), other=n)
        assert calls(fast, 2) == [2]
    assert fn.runs == 1
    config["verbose"] = True
    for config["step"] in ("abc", "abcd", "abc", "a"):
        assert calls(fast, 1, 1) == [len(config["step"])] * 2


def test_what_an_inner_compiled_function_reads_is_guarded_though_it_does_not_run():
    config = {"scale": 1}
    inner = td.jit(lambda x: x * config["scale"])
    inner(ONE)
    outer = td.jit(lambda x: inner(x) + 1)
    for config["scale"] in (1, 2, 3):
        assert calls(outer, 1) == [config["scale"] + 1]


def test_what_a_derivative_rule_reads_is_current():
    config = {"scale": 1}
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (g * config["scale"],))
    fast = td.jit(lambda x: identity(x))
    for config["scale"] in (1.0, 2.0, 3.0, 4.0, 5.0, 6.0):
        assert jax.grad(fast)(ONE) == config["scale"]


def test_state_that_never_settles_is_read_by_python():
    words = []
    fast = td.jit(lambda x: x * len(" ".join(words)))
    with pytest.warns(td.PerformanceWarning, match="keeps changing"):
        for n in range(1, 20):
            words.append("a")
            assert calls(fast, 1) == [2 * n - 1]
    assert "what it reads keeps changing" in fast.explain() and len(fast.debug_state().plans) < 12


def test_what_cannot_be_guarded_is_read_by_python(tmp_path):
    path = tmp_path / "scale"
    for read in (lambda: float(path.read_text()), lambda: np.loadtxt(path)):
        fast = td.jit(lambda x, read=read: x * read())
        for value in (1, 2, 3):
            path.write_text(str(value))
            assert calls(fast, 1) == [value]
        assert "reads state that cannot be guarded" in fast.explain()
    clock = td.jit(lambda x: x + time.perf_counter_ns() % 2**20)
    assert len({float(clock(ONE)) for _ in range(3)}) == 3


def test_objects_are_told_apart_by_identity_even_when_they_keep_changing():
    class Mode:
        pass

    fast_mode, state = Mode(), {}
    fast = td.jit(lambda x: x * (2 if state["mode"] is fast_mode else 1))
    for state["mode"] in (Mode(), Mode(), Mode(), Mode(), fast_mode, Mode(), fast_mode):
        assert calls(fast, 1) == [2 if state["mode"] is fast_mode else 1]


def test_guards_run_none_of_the_users_code():
    class Lazy(dict):
        def __iter__(self):
            raise AssertionError

        keys = values = items = __len__ = __iter__

    table = Lazy({str(n): n for n in range(40)})
    fast = td.jit(fn := counted(lambda x: x * dict.get(table, "3")))
    assert calls(fast, 1, 2) == [3, 6] and fn.runs == 1
    table["3"] = 5
    assert calls(fast, 1) == [5]


def test_only_the_functions_that_ran_are_guarded_in_a_large_package(tmp_path, monkeypatch):
    helpers = "".join(
        f"def f{n}(x):\n    return x * SCALE if x is not None else f{n + 1}(x)\n" for n in range(600)
    )
    (tmp_path / "vendored").mkdir()
    (tmp_path / "vendored" / "__init__.py").write_text("import jax\nSCALE = 1\n" + helpers)
    monkeypatch.syspath_prepend(tmp_path)
    import vendored

    fast = td.jit(lambda x: vendored.f0(x) * SCALE)
    assert calls(fast, 2) == [2] and level(fast) == 1
    vendored.SCALE = 3
    assert calls(fast, 2) == [6]


def test_a_refilled_buffer():
    buffer = np.zeros(3, np.float32)

    def f(x):
        results = []
        for value in (1, 2, 3):
            buffer[:] = value
            results.append(jax.jit(lambda x: (x * buffer).mean())(x))
        return [float(result) for result in results]

    fast = td.jit(f)
    assert [fast(ONE) for _ in range(4)] == [[1, 2, 3]] * 4


@pytest.mark.parametrize("reads", [False, True])
def test_a_large_constant_is_not_copied_on_each_call(reads):
    table = np.ones(2**22, np.float32)
    fast = td.jit(lambda x: (x * (float(x) if reads else 1) * table).sum())
    for _ in range(3):
        fast(ONE)
    tracemalloc.start()
    try:
        assert fast(ONE) == 2**22 and tracemalloc.get_traced_memory()[1] < table.nbytes / 8
    finally:
        tracemalloc.stop()
    table[0] = 3
    assert fast(ONE) == 2**22 + 2


# Side effects of code that jax.jit refuses.


class Descent:
    def __init__(self):
        self.n, self.w = 0, jnp.float32(2)

    def step(self):
        self.n += 1
        self.w -= 0.5
        return self.w

    compiled = td.jit(step)


@pytest.mark.parametrize("bind", [lambda obj: obj.compiled, lambda obj: td.jit(obj.step)])
def test_a_plain_object_is_updated(bind):
    step = bind(obj := Descent())
    assert floats([step(), step(), step(), step(), obj.w]) == [1.5, 1, 0.5, 0, 0] and obj.n == 4


SINKS = {
    "list": lambda: (sink := [], sink.append, lambda: sink),
    "deque": lambda: (sink := collections.deque(), lambda y: sink.append((y,)), lambda: [y for (y,) in sink]),
    "dict": lambda: (
        sink := {},
        lambda y: sink.setdefault(len(sink), {"y": y}),
        lambda: jax.tree.leaves(sink),
    ),
    "queue": lambda: (sink := queue.Queue(), sink.put, lambda: sink.queue),
    "object": lambda: (
        sink := [],
        lambda y: sink.append(types.SimpleNamespace(y=y)),
        lambda: [o.y for o in sink],
    ),
    "closure": lambda: (sink := [], lambda y: sink.append(lambda: y), lambda: [get() for get in sink]),
    "variable": lambda: (
        sink := [],
        lambda y: sink.append(nnx.Param(y)),
        lambda: [v.get_value() for v in sink],
    ),
}


@pytest.mark.parametrize(
    "options", [{}, {"dynamic": True}, {"graph": False}, {"side_effects": "always"}], ids=str
)
@pytest.mark.parametrize("sink", SINKS)
def test_what_is_stored_is_a_real_array(sink, options):
    _, store, stored = SINKS[sink]()
    fast = td.jit(lambda x: (store(x * 2), x)[1], **options)
    assert calls(fast, 1, 2, 3, 4) == [1, 2, 3, 4]
    assert floats(stored()) == [2, 4, 6, 8]


def test_a_global_array_is_updated():
    def f(x):
        global SCALE
        SCALE = SCALE * x

    fast = td.jit(f)
    for _ in range(3):
        fast(jnp.float32(2))
    assert floats([SCALE]) == [8]


@pytest.mark.parametrize("size", [None, 8])
def test_no_tracer_is_left_in_a_cache(size):
    table = functools.lru_cache(size)(lambda n: jnp.float32(2) * n)
    assert calls(td.jit(lambda x: x * table(3)), 1, 2, 3) == [6, 12, 18] and floats([table(3)]) == [6]


def test_no_tracer_is_left_by_an_error():
    history = []

    def f(x):
        history.append(x * 2)
        raise KeyError("late")

    fast = td.jit(f)
    for x in (1, 2):
        with pytest.raises(KeyError, match="late"):
            fast(jnp.float32(x))
    assert floats(history) == [2, 4]


@pytest.mark.parametrize("make", [iter, lambda items: (item for item in items)])
def test_an_iterator_arrives_as_itself(make):
    fast, numbers = td.jit(lambda x, numbers: x * next(numbers)), make([1, 2, 3])
    assert floats(fast(ONE, numbers) for _ in range(3)) == [1, 2, 3]


@pytest.mark.parametrize(
    ("seed", "draw"),
    [
        (random.seed, lambda: random.random()),
        (np.random.seed, lambda: np.random.normal()),
        ((generator := random.Random()).seed, generator.random),
    ],
)
def test_random_numbers_are_drawn_on_every_call(seed, draw):
    seed(0)
    expected = [draw() for _ in range(4)]
    seed(0)
    fast = td.jit(lambda x, n: draw() * bool(n * 2 + x))
    assert floats(fast(jnp.float32(x), 1) for x in (1, 1, -1, 1)) == expected


def test_a_generator_as_an_argument():
    fast, ours, theirs = td.jit(lambda rng: jnp.asarray(rng.normal())), *map(np.random.default_rng, (0, 0))
    assert floats(fast(ours) for _ in range(3)) == [theirs.normal() for _ in range(3)]


def test_a_counter_on_one_branch_runs_python_on_that_branch_alone():
    skipped = 0

    def f(x):
        nonlocal skipped
        if jnp.isnan(x):
            skipped += 1
        return x

    fast = td.jit(fn := counted(f))
    for x in (1, np.nan, 2, np.nan, np.nan, 3):
        fast(jnp.float32(x))
    assert (skipped, fn.runs) == (3, 4)
    assert "on one branch, because it changes skipped" in fast.explain()


def test_no_guard_is_kept_that_came_after_a_draw():
    def f(x, numbers):
        if x > 0:
            x = x + next(numbers)
        return -x if x > 2 else x

    fast, ours, theirs = td.jit(f), iter(range(9)), iter(range(9))
    for x in map(jnp.float32, (-1, 1, 1, 1, 1, -1)):
        assert fast(x, ours) == f(x, theirs)


def test_an_addition_that_does_not_show_in_the_container():
    recent, groups, key = collections.deque([1], 1), {"a": []}, "a"

    def extend(x):
        groups[key] += [1]
        return x

    assert calls(td.jit(branching(extend)), 1, 1, 1) and groups == {"a": [1, 1, 1]}
    fast = td.jit(branching(lambda x: recent.append(1) or x))
    for _ in range(3):
        fast(ONE)
        assert recent[0] == 1
        recent.append(2)


def test_a_read_of_a_constant_is_refused_by_jax_jit_too():
    obj = Descent()
    fast = td.jit(lambda: setattr(obj, "n", obj.n + 1) or (obj.w * obj.n).item())
    assert [fast() for _ in range(3)] == [2, 4, 6]


def test_a_write_that_changed_nothing_the_first_time():
    state = types.SimpleNamespace(seen=True)
    fast = td.jit(branching(lambda x: setattr(state, "seen", True) or x))
    for _ in range(3):
        fast(ONE)
        assert state.seen
        state.seen = False


def test_output_happens_once_for_each_call_and_in_order(capsys, caplog):
    def f(x, n):
        print("start", end=" ")
        logging.getLogger("test").warning("logged")
        scale = n * 2**20 / 2**20 + (np.arange(2) * n).sum() * 0
        if x * scale > 0:
            print("positive", end=" ")
        return x

    fast = td.jit(f)
    for x in (1, -1, 1, -1):
        fast(jnp.float32(x), 5000)
    assert capsys.readouterr().out == "start positive start " * 2 and caplog.messages == ["logged"] * 4


def test_output_that_is_never_reached_does_not_make_python_run():
    def f(x):
        if x > 100:
            print("large")
        return x

    fast = td.jit(fn := counted(f))
    assert calls(fast, 1, 2, 3) == [1, 2, 3] and fn.runs == 1


def test_a_debugger_keeps_its_place_and_nothing_is_lost(capsys):
    def f(x):
        print("hello", end=" ")
        return x if x > 0 else -x

    fast, before, tracer = td.jit(f), sys.gettrace(), lambda *_: None
    sys.settrace(tracer)
    try:
        calls(fast, 1, 1)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)
    assert capsys.readouterr().out == "hello " * 2


numpy_sine = jax.custom_jvp(lambda x: jnp.asarray(np.sin(x)))
numpy_sine.defjvp(lambda primals, tangents: (numpy_sine(*primals), jnp.cos(*primals) * tangents[0]))

FALLBACKS = [
    lambda x, n: numpy_sine(x),
    lambda x, n: x * len(x.sharding.device_set),
    lambda x, n: jax.lax.scan(lambda c, _: (c + x if n > 1 else c, None), 0.0, length=2)[0],
    lambda x, n: x * {1: 10, 2: 20}[n],
]


@pytest.mark.parametrize("prints", [False, True])
@pytest.mark.parametrize("inner", FALLBACKS)
def test_effects_happen_once_on_the_call_that_falls_back(inner, prints):
    log, out = [], io.StringIO()
    note = (lambda: (log.append(1), out.write("a"))) if prints else (lambda: log.append(1))
    fast = td.jit(lambda x, n: (note(), inner(x, n))[1])
    for n in (1, 2, 1):
        assert floats([fast(ONE, n)]) == [inner(ONE, n)]
    assert log == [1] * 3 and out.getvalue() == "aaa" * prints


def test_a_loop_that_needs_its_length_for_a_gradient_does_not_repeat_an_effect():
    looping = lambda x, n: jax.grad(lambda x: jax.lax.fori_loop(0, n, lambda _, y: y * x, x))(x)
    out, numbers = io.StringIO(), iter(range(1, 9))
    assert td.jit(lambda x, n: out.write("a") * looping(x, n))(ONE, 2) == 3 and out.getvalue() == "a"
    assert td.jit(lambda x, n: next(numbers) * looping(x, n))(ONE, 2) == 3
    assert td.jit(lambda x, n: next(numbers) * looping(x, n), side_effects="always")(ONE, 2) == 6


def test_a_call_that_cannot_go_on_after_an_effect_is_not_begun_again():
    out = io.StringIO()
    fast = td.jit(lambda x, n: out.write("a") * x * float.__add__(n, 1.0))
    with pytest.raises(TypeError) as caught:
        fast(ONE, 2.0)
    assert out.getvalue() == "a" and "Its next call runs in eager JAX" in caught.value.__notes__[0]
    assert fast(ONE, 2.0) == 3 and out.getvalue() == "aa"


def test_lists_and_dicts_arrive_as_themselves():
    def f(x, items, table):
        items.append(x * 2 if x > 0 else x)
        table["n"] += 1
        return len(items), list(table), items

    fast, items, table = td.jit(f), [], {"n": 0, "a": 0}
    for count in (1, 2, 3, 4):
        got = fast(ONE, items, table)
        assert got[:2] == (count, ["n", "a"]) and got[2] is items
    assert floats(items) == [2] * 4 and table == {"n": 4, "a": 0} and type(table["n"]) is int


def test_a_list_with_two_names_is_one_list():
    def f(x, given):
        given.append(0)
        return len(items) if x > 0 else 0

    items, fast = [], td.jit(f)
    assert [fast(ONE, items) for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize("prints", [False, True])
def test_the_order_of_keys(prints):
    def f(x, table):
        if prints:
            print(end="")
        values = list(table.values())
        return {"z": values[0], "a": values[1]} if x > 0 else {}

    fast = td.jit(f)
    for table in ({"b": 1, "a": 2}, {"a": 2, "b": 1}, {"b": ONE, "a": 2 * ONE}, {"a": 2 * ONE, "b": ONE}) * 2:
        assert list(fast(ONE, table).items()) == list(f(ONE, table).items())


def test_the_order_of_keys_in_one_of_two_nodes_of_a_class():
    Box = collections.namedtuple("Box", "held")
    fast = td.jit(lambda plain, boxed: plain.held * next(iter(boxed.held.values())), side_effects="always")
    for keys in ("ab", "ab", "ab", "ba", "ba", "ba", "ab"):
        table = {key: ONE * ord(key) for key in keys}
        assert fast(Box(ONE), Box(table)) == ord(keys[0])


@pytest.mark.parametrize("prints", [False, True])
@pytest.mark.parametrize(
    ("f", "inputs"),
    [
        (lambda x, step: x if step * 524288 > 10**9 else -x, [5000, 1, 10**12, 5000]),
        (lambda x, share: len(jnp.zeros(100)[: int(share * 100)]), [0.29, 0.3, 0.29]),
        (lambda x, n: x * (n * 524288 / 2**30) * bool(x), [5000, 6000]),
        (lambda x, n: (n // 2, n / 2, 2**n, -n % 3, n > 1) if x > 0 else None, [3, -1, 0, 3]),
        (lambda x, n: (isinstance(n, int), bool(x)), [1, 1.0, np.int32(1), jnp.asarray(1)]),
        (lambda x, t: x * np.diff(t)[0] * bool(x), [1.7e9 + np.arange(2), 1.7e9 + np.arange(2) * 2] * 2),
        (lambda x, t: x * (t[1] - t.min()) * bool(x), [1.7e9 + np.arange(2), 1.7e9 + np.arange(2) * 2] * 2),
        (lambda x, t: (t * 2, jnp.asarray(t) * 2) if x > 0 else None, [np.arange(2.0), np.arange(2.0) + 1]),
        (lambda x, t: (x * (t / 255.0)).astype(jnp.bfloat16) * bool(x), [np.arange(2, dtype=np.uint8)] * 2),
        (lambda x, t: x * sum(t) + t.item(0) * bool(x), [1.7e9 + np.arange(2) * -3.4e9] * 2),
        (lambda x, n: (divmod(n, 0.25), copy.deepcopy(n), round(n, 1)) if x > 0 else x, [0.29, 0.5]),
        (lambda x, t: (t[x.astype(int)], t.nbytes) if x > 0 else x, [1.7e9 + np.arange(2)] * 2),
        (lambda x, n: 1 / jnp.asarray(n) if x > 0 else x, [0.0, 2.0]),
    ],
)
def test_python_and_numpy_keep_their_arithmetic(f, inputs, prints):
    out = io.StringIO()
    fast = td.jit((lambda *args: (out.write("a"), f(*args))[1]) if prints else f)
    for given in inputs:
        got, expected = jax.tree.leaves(fast(ONE, given)), jax.tree.leaves(f(ONE, given))
        assert [*map(type, got)] == [*map(type, expected)]
        for a, b in zip(got, expected):
            np.testing.assert_array_equal(np.asarray(a), np.asarray(b), strict=True)
    assert out.getvalue() == "a" * len(inputs) * prints


def test_a_decision_by_a_number_needs_no_python_for_other_numbers():
    fast = td.jit(fn := counted(lambda x, step: x * (step % 7) if step % 5 == 0 else -x))
    assert floats(fast(ONE, step) for step in range(20)) == [n % 7 if n % 5 == 0 else -1 for n in range(20)]
    assert fn.runs == 2 and level(fast) == 2


def test_a_function_written_for_jax_jit_may_still_take_numpy_for_jax():
    fast = td.jit(lambda x, n: x.at[0].set(n.astype(x.dtype)) * float(x[1]))
    for _ in range(3):
        assert fast(np.array([1.0, 2.0], np.float32), 3).tolist() == [6, 4]


@pytest.mark.parametrize("prints", [False, True])
def test_the_caller_sees_an_edit_of_a_numpy_argument(prints):
    def f(x, table):
        if prints:
            print(end="")
        before = x * table
        table += 1
        view = table[1:]
        view[0] = 10 * table[0]
        return before, x * table

    fast, ours, theirs = td.jit(f), np.zeros(2), np.zeros(2)
    for _ in range(3):
        assert_same(fast(ONE, ours), f(ONE, theirs))
        assert ours.tolist() == theirs.tolist()


@pytest.mark.parametrize(
    "make",
    [Descent, set, collections.deque, bytearray, lambda: types.SimpleNamespace(n=0), lambda: iter([1])],
)
def test_results_are_not_shared(make):
    fast = td.jit(lambda x: (x, make()))
    first, second, third = (fast(ONE)[1] for _ in range(3))
    assert first is not second and second is not third


def test_an_outside_object_is_returned_as_itself():
    fast = td.jit(lambda obj: (obj, obj.w * 2))
    for obj in [Descent() for _ in range(5)] * 2:
        assert fast(obj)[0] is obj


def test_a_returned_closure():
    def counter(x):
        count = 0

        def add():
            nonlocal count
            count += 1
            return count

        return add

    fast = td.jit(lambda x: (lambda y: lambda: y)(x * 3))
    assert floats([get() for get in [fast(jnp.float32(x)) for x in (1, 2, 3)]]) == [3, 6, 9]
    fast = td.jit(counter)
    assert [fast(ONE)() for _ in range(3)] == [1, 1, 1]


@dataclasses.dataclass
class Batch:
    x: jax.Array
    weight: float


def test_a_new_plain_object_on_every_call():
    fast = td.jit(fn := counted(lambda batch: batch.x * batch.weight))
    assert floats(fast(Batch(ONE * n, n / 2)) for n in range(20)) == [n * n / 2 for n in range(20)]
    assert fn.runs == 3


def test_a_callback_goes_to_the_object_of_its_own_call():
    class Meter:
        def __init__(self):
            self.seen = []

        def note(self, x):
            self.seen.append(float(x))

        @td.jit
        def run(self, x):
            jax.debug.callback(self.note, x)

    meters = [Meter() for _ in range(6)]
    for n, meter in enumerate(meters):
        meter.run(ONE * n)
    jax.effects_barrier()
    assert [meter.seen for meter in meters] == [[n] for n in range(6)]


def test_a_pure_method_and_an_equinox_model_stay_one_graph():
    class Scaler:
        by = 2.0

        @td.jit
        def apply(self, x):
            return x * self.by

    scaler, model = Scaler(), eqx.nn.MLP(2, 2, 4, 1, key=jax.random.key(0))
    fast = td.jit(lambda model, x: model(x))
    for _ in range(3):
        assert scaler.apply(ONE) == 2
        assert_same(fast(model, jnp.ones(2)), model(jnp.ones(2)))
    for compiled in (Scaler.apply, fast):
        assert [(plan.level, plan.python_runs) for plan in compiled.debug_state().plans] == [(1, 1)]


def test_a_module_that_counts_its_steps_is_not_compiled_for_each():
    class Counting(nnx.Module):
        def __init__(self):
            self.n = 0

        @td.jit
        def __call__(self, x):
            self.n += 1
            return x * self.n if x > 0 else x

    model = Counting()
    assert calls(model, 1, 1, 1) == [1, 2, 3]
    with compilations() as compiled:
        assert calls(model, 1, 1, 1) == [4, 5, 6]
    assert not compiled


@pytest.mark.parametrize("transform", [td.jit, jax.grad, lambda fn: td.Mode()(fn)])
def test_effects_under_other_transformations(transform):
    obj = types.SimpleNamespace(n=0)

    @td.jit
    def inner(x, obj):
        obj.n += 1
        return x * obj.n

    fast = transform(lambda x: inner(x, obj))
    assert calls(fast, 1, 1, 1, 1) == [1, 2, 3, 4] and obj.n == 4


def test_strict_refuses_a_function_whose_python_must_run():
    log = []
    f = branching(lambda x: log.append(1) or x)
    with pytest.raises(td.FallbackError, match="because it changes log"):
        td.jit(f, strict=True)(ONE)
    assert not log
    assert calls(td.jit(f, strict=True, side_effects="once"), 1, 2) == [1, 2] and log == [1]


# What jax.jit accepts.


def test_a_trace_counter_counts_traces_and_gets_one_warning():
    traces = collections.Counter()

    def make(name):
        def f(x):
            traces[name] += 1
            return x * 2

        return td.jit(f)

    first, second = make("first"), make("second")
    with pytest.warns(td.SideEffectWarning) as caught:
        for x in (ONE, jnp.ones(2), 1.0) * 3:
            first(x), second(x)
    caught = [each for each in caught if each.category is td.SideEffectWarning]
    assert traces == {"first": 3, "second": 3} and len(caught) == 2
    line = make.__code__.co_firstlineno + 2
    assert (caught[0].filename, caught[0].lineno) == (__file__, line)
    assert f"test_python_state.py:{line}" in str(caught[0].message) and '"always"' in str(caught[0].message)


@pytest.mark.parametrize("options", [{}, {"dynamic": True}], ids=str)
def test_a_counter_that_is_read_is_traced_once_until_the_user_sets_it(options):
    state = {"n": 0}

    def f(x):
        state["n"] = state["n"] + 1
        return x * state["n"]

    fast, ones = td.jit(f, **options), jnp.ones(2)
    with pytest.warns(td.SideEffectWarning, match=r"changes state\['n'\]"):
        assert [fast(ones)[0] for _ in range(3)] == [1, 1, 1]
    state["n"] = 10
    assert [fast(ones)[0] for _ in range(2)] == [11, 11]


def test_a_counter_that_is_read_still_counts_traces_after_many():
    state = types.SimpleNamespace(n=0)

    def f(x):
        state.n = state.n + 1
        return x

    fast = td.jit(f)
    with pytest.warns(td.SideEffectWarning):
        for size in [*range(8)] * 2:
            fast(jnp.ones(size))
    assert state.n == 8


def test_what_one_plan_writes_is_current_for_another():
    state = {"scale": 1}

    def f(x, writes):
        if writes:
            state["scale"] = 5
        return x * state["scale"]

    fast = td.jit(f, side_effects="once")
    assert floats([fast(ONE, False), fast(ONE, True), fast(ONE, False)]) == [1, 5, 5]


@pytest.mark.parametrize(("side_effects", "count"), [("always", 4), ("once", 1)])
@pytest.mark.parametrize("wrap", [lambda fn: fn, branching])
def test_the_option_chooses_for_any_code(side_effects, count, wrap, capsys):
    log = []
    fast = td.jit(wrap(lambda x: (log.append(1), print(end="a"), x)[2]), side_effects=side_effects)
    assert calls(fast, 1, 2, 3, 4) == [1, 2, 3, 4]
    assert len(log) == len(capsys.readouterr().out) == count


def test_once_leaves_no_tracer():
    history = []
    fast = td.jit(lambda x: history.append(x * 2) or x, side_effects="once")
    assert calls(fast, 1, 2, 3) == [1, 2, 3] and floats(history) == [2] and level(fast) == 1


def test_a_wrong_option():
    with pytest.raises(ValueError, match="side_effects must be"):
        td.jit(abs, side_effects=True)


def test_random_numbers_in_accepted_code_get_a_warning():
    fast = td.jit(lambda x: x * random.random())
    with pytest.warns(td.SideEffectWarning, match="random.random is advanced"):
        assert fast(ONE) == fast(ONE)


class Colour(enum.Enum):
    RED = 1


def updating(params, x):
    params["b"] = params["b"] + x
    return params


@pytest.mark.parametrize(
    ("f", "args"),
    [
        (lambda n: (n * 524288, ~(n > 1), 1 / (n - 5000), n.astype(jnp.int8), n[None]), [5000]),
        (lambda t: (t[1] - t[0], t.at[0].set(0), t.dtype == jnp.float32, t.sort()), [1.7e9 + np.arange(2)]),
        (lambda table: list(table.values()), [{"b": ONE, "a": 2 * ONE}]),
        (updating, [{"b": ONE, "a": ONE}, 2.0]),
        (lambda x: x * Colour.RED.value, [np.ones(2)]),
    ],
)
def test_accepted_code_is_as_under_jax_jit(f, args):
    before, fast = repr(args), td.jit(fn := counted(f))
    for _ in range(2):
        assert_same(fast(*args), jax.jit(f)(*args))
    assert fn.runs == 1 and repr(args) == before


def test_a_function_with_effects_can_still_be_lowered():
    obj, fast = Descent(), td.jit(lambda obj, x: setattr(obj, "n", obj.n + 1) or x * 2)
    fast(obj, ONE)
    assert "multiply" in fast.lower(obj, ONE).as_text()


# Threads.


@pytest.mark.parametrize("leaves", [False, True])
def test_a_function_may_wait_for_another_threads_call(leaves):
    ours, theirs = (nnx.Linear(1, 1, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    inner, x = td.jit(lambda model, x: model(x)), jnp.ones(1)

    def f(model, y):
        y = model(y) * (float(y[0]) if leaves else 1)
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(inner, theirs, y).result(60) + pool.submit(inner, model, x).result(60)

    fast = td.jit(f)
    for _ in range(3):
        assert_same(fast(ours, x), theirs(ours(x)) + ours(x))


def test_a_wait_that_is_never_reached_leaves_the_function_compiled():
    def f(x, in_parallel=False):
        if in_parallel:
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(jnp.sin, x).result(60)
        return jnp.sin(x)

    fast = td.jit(f)
    assert_same(fast(ONE), jnp.sin(ONE))
    assert "Python runs once for each plan" in fast.explain()
    assert_same(fast(ONE, True), jnp.sin(ONE))


def test_an_effect_before_a_wait_happens_once(capsys):
    def f(x):
        print("begun")
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(jnp.sin, x * 2).result(60)

    assert_same(td.jit(f)(ONE), jnp.sin(ONE * 2))
    assert capsys.readouterr().out == "begun\n"


def test_recordings_in_two_threads_do_not_wait_for_each_other():
    barrier = threading.Barrier(2)

    def call(seed):
        model = nnx.Linear(1, 1, rngs=nnx.Rngs(seed))
        fast = td.jit(lambda x: (barrier.wait(60), model(x))[1], side_effects="once")
        assert_same(fast(jnp.ones(1)), model(jnp.ones(1)))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(call, (0, 1)))


def test_threads_never_see_what_another_has_lent():
    state = {"scale": 0.0}
    fast = td.jit(lambda x: (x * state["scale"]).mean())
    for state["scale"] in (1.0, 2.0, 3.0):
        fast(ONE)
    with ThreadPoolExecutor(8) as pool:
        assert floats(pool.map(fast, [jnp.ones(1 + n % 12) for n in range(48)])) == [3] * 48
    assert type(state["scale"]) is float
