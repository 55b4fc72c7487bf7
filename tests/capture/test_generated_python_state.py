"""Seeded programs that mix arrays, branches, Python state and changes between calls, against eager JAX."""

import collections
import contextlib
import io
import linecache
import random
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import seeds
from strangers import circumstances

import tracedispatch as td
from tracedispatch.capture import regions, uncached
from tracedispatch.capture.state import trust

pytestmark = [
    pytest.mark.filterwarnings("error::tracedispatch.SideEffectWarning"),
    pytest.mark.filterwarnings("ignore::tracedispatch.PerformanceWarning"),
]

# Whole numbers, so that nothing hangs on rounding. {a} and {b} are arrays, {k} a constant, {n} a number.
NUMBERS = [
    *("G", "cfg['rate']", "cfg.get('late', 1)", "obj.count", "obj.shared", "obj.twice", "recent[-1]"),
    *("helper()", "len(items)", "table[0]", "settings.level", "n", "m", "n * 524288 // 2**20", "(n + m) % 3"),
    *("list(given.values())[0]", "int(times[1] - times[0])", "net.steps"),
]
EFFECTFUL_NUMBERS = ["next(ticks)", "rng.randrange(3)"]
STRANGE_NUMBERS = [
    *("lib.scale()", "lib.SETTINGS['scale']", "lib.current().level", "lib.cached()", "lib.box.get()"),
    *("lib.within(obj, lambda: lib.current().count)", "lib.by_name('level')", "dial.read()", "dial.level"),
]
STRANGE_EFFECTS = ["lib.count()", "lib.box.put({k})", "dial.turn()", "dial.set({k})", "lib.keep({a})"]
STRANGE_CHANGES = [
    *("lib.SETTINGS['scale'] += 1", "lib.current().level += 1", "lib.cached.cache_clear()", "lib.box.put(5)"),
    "dial.turn()",
]
ARRAYS = [
    "{a} + {n}",
    "{a} + {n}",
    "{a} - {b}",
    "{a} + obj.w",
    "{a} + table",
    "{a} + net.w[...]",
    "inner({a})",
]
LEAVING = ["{a} + float({b}[0])", "{a} + {b}[{b} > 0].size"]
EFFECTS = [
    *("G = G + 1", "obj.count += 1", "cfg['rate'] = {k}", "obj.flag = True", "obj.w = {a}", "net.steps += 1"),
    *(
        "log.append(({k}, {n}))",
        "log.append({a})",
        "items.append({k})",
        "recent.append({k})",
        "table[0] += 1",
    ),
    *("print({k}, {n}, file=out)", "given['b'] = {k}", "times[1] += 1", "note({a})", "seen.add({k})"),
]
CONDITIONS = ["{a}[0] > {k}", "{a}[0] > {k}", "{n} > {k}", "obj.flag"]
CHANGES = [
    *("G += 1", "cfg['rate'] += 1.0", "cfg['late'] = 2", "obj.count = 0", "type(obj).shared += 1"),
    *("obj.flag = False", "obj.w = obj.w + 1", "recent.append(2)", "table[1] += 1", "settings.level += 1"),
    *("helper.keywords['by'] += 1", "items.clear()", "net.w[...] += 1", "cfg = dict(cfg)", "seen.clear()"),
    *("given = dict(reversed(given.items()))", "times[1] += 1", "obj.shared = 4"),
]
WORLD = """
import functools
class Thing:
    shared = 1
    twice = property(lambda self: 2 * self.count)
G, cfg, obj, net, log, items, seen = 1, {"rate": 1.0}, Thing(), Net(), [], [], set()
obj.count, obj.flag, obj.w = 0, False, jnp.ones(2)
recent, table, given = collections.deque([1], 2), np.ones(2), {"b": 1, "a": 2}
times, ticks, rng, out = 1.7e9 + np.arange(2), (n % 3 for n in range(9999)), random.Random(0), io.StringIO()
settings = types.ModuleType("settings")
settings.level = 0
helper = functools.partial(lambda by: by + G, by=0)
inner = jit(lambda a: a + cfg["rate"] if a[1] > 0 else -a)
def note(a):
    b = a + 1
    log.append(b)
"""


class Net(nnx.Module):
    """One class for all programs. JAX keeps every pytree class for good, and Python's `abc` has each of them
    remember all the others, so a class for each program takes memory as the square of their number."""

    def __init__(self):
        self.w, self.steps = nnx.Param(jnp.ones(2)), 0


def source(choose, kind, is_strange):
    """A "pure" program has no effects. A "refused" one has a branch that every call comes to."""
    numbers = NUMBERS[:8] + NUMBERS[9:11] if kind == "pure" else NUMBERS + EFFECTFUL_NUMBERS
    numbers, effects = numbers + STRANGE_NUMBERS * 2 * is_strange, EFFECTS + STRANGE_EFFECTS * 2 * is_strange
    arrays = ARRAYS + LEAVING * (choose.random() < 0.25)
    pick = choose.choice
    fill = lambda text: text.format(a=pick("xy"), b=pick("xy"), k=choose.randrange(3), n=pick(numbers))

    def statement(depth):
        what = pick(["assign"] * 3 + ["effect"] * 2 * (kind != "pure") + ["if", "for"][: 2 - depth])
        if what == "assign":
            return [pick([f"{pick('xy')} = {fill(pick(arrays))}"] * 4 + ["net.w[...] = x"])]
        if what == "effect":
            return [fill(pick(effects))]
        head = f"if {fill(pick(CONDITIONS))}:" if what == "if" else "for _ in range(2):"
        return [head, *(f"    {line}" for line in statement(depth + 1))]

    body = [statement(0) for _ in range(choose.randint(2, 4))]
    if kind == "refused":
        branch = [f"if x[0] > {choose.randrange(2)}:", *(f"    {line}" for line in statement(1))]
        body.insert(choose.randint(0, len(body)), branch)
    result = "return x, y" if kind == "pure" else fill(pick(["return x, y", "return {{'y': y, 'n': {n}}}"]))
    lines = ["global G", *(line for lines in body for line in lines), result]
    return "\n    ".join(["def program(x, y, n, m, items, given, times):", *lines]) + "\n"


def world(text, jit, stranger):
    names = {"jit": jit, "__name__": "generated"} | {m.__name__: m for m in (collections, io, random, types)}
    names |= {"jnp": jnp, "np": np, "Net": Net} | (stranger() if stranger else {})
    linecache.cache["<generated>"] = len(text), None, (WORLD + text).splitlines(True), "<generated>"
    exec(compile(WORLD + text, "<generated>", "exec"), names)
    return names


def plain(value):
    """Comparable with `==`, types and the order of keys included."""
    assert not isinstance(value, jax.core.Tracer)
    if isinstance(value, (jax.Array, np.ndarray, np.generic)):
        return isinstance(value, jax.Array), str(value.dtype), value.tolist()
    if isinstance(value, (dict, list, tuple, collections.deque)):
        return [*map(plain, value.items() if isinstance(value, dict) else value)]
    return type(value), value


def state(names):
    named = [names[name] for name in "G cfg log items seen recent table given times".split()]
    net, rest = names["net"], (names["out"].getvalue(), names["rng"].getstate()[1][-1])
    if lib := names.get("lib"):
        named += [lib.CALLS, lib.KEPT, lib.box.get(), names["dial"].read()]
    return plain([*named, vars(names["obj"]), net.w.get_value(), net.steps, *rest])


ARRAY_ARGUMENTS = [jnp.array(pair, jnp.float32) for pair in ((2, 1), (-1, 1), (1, -2))]


def check(seed, monkeypatch, stranger=None, circumstance=contextlib.nullcontext):
    choose = random.Random(seed)
    kind = choose.choice(["pure", "refused", "refused", "always"])
    monkeypatch.setattr(uncached, "_MANY_OPERATORS", choose.choice([1, 99]))
    monkeypatch.setattr(regions, "_FEWEST_OPERATORS", 1)
    text = source(choose, kind, bool(stranger))
    theirs, ours = world(text, lambda f: f, stranger), world(text, td.jit, stranger)
    fast = td.jit(ours["program"], side_effects="always" if kind == "always" else "auto")
    changes, story = (
        choose.sample(CHANGES + STRANGE_CHANGES * 3 * bool(stranger), 3),
        [f"seed {seed}, {kind}", text],
    )
    for _ in range(6):
        given = *choose.choices(ARRAY_ARGUMENTS, k=2), choose.choice([5000, 2]), choose.choice([0.0, 1.0])
        story.append(f"call {given}")
        call = lambda fn, names, given=given: fn(*given, names["items"], names["given"], names["times"])
        with circumstance():
            got = call(fast, ours)
        assert plain(got) == plain(call(theirs["program"], theirs)), "\n".join(story)
        assert state(ours) == state(theirs), "\n".join(story)
        for change in [change for change in changes if choose.random() < 0.4]:
            story.append(change)
            exec(change, ours)
            exec(change, theirs)


@pytest.mark.parametrize("seed", [2886, 11481, 13009, 18672])
def test_programs_that_meet_rare_cases(seed, monkeypatch):
    check(seed, monkeypatch)


@pytest.mark.parametrize("hundred", seeds(1, 200))
def test_results_state_and_the_order_of_effects_are_eager_jaxs(hundred, monkeypatch):
    for seed in range(100 * hundred, 100 * hundred + 100):
        check(seed, monkeypatch)


@pytest.mark.parametrize("fifty", seeds(1, 40))
def test_callees_that_the_product_has_never_heard_of(fifty, monkeypatch, stranger):
    for seed in range(50 * fifty, 50 * fifty + 50):
        check(seed, monkeypatch, stranger)


@pytest.mark.parametrize("twenty", seeds(1, 20))
@pytest.mark.parametrize("name", ["a blind watcher", "coverage.py"])
def test_the_same_programs_in_other_circumstances(name, twenty, monkeypatch, stranger):
    for seed in range(20 * twenty, 20 * twenty + 20):
        check(seed, monkeypatch, stranger, circumstances[name])


@contextlib.contextmanager
def trusting_less(choose):
    """With about half of the entries gone from each list of what is known."""
    some = lambda items: {each for each in sorted(items) if choose.random() < 0.5}
    forget = lambda: [fn.cache_clear() for fn in vars(trust).values() if hasattr(fn, "cache_clear")]
    with pytest.MonkeyPatch.context() as patch:
        for name in ("TRUSTED_PACKAGES", "PURE_MODULES", "PURE_FUNCTIONS", "VALUE_CLASSES"):
            patch.setattr(trust, name, some(getattr(trust, name)))
        for name in ("QUERIES", "METHODS"):
            patch.setattr(trust, name, {key: getattr(trust, name)[key] for key in some(getattr(trust, name))})
        patch.setattr(trust, "EFFECTS", {hazard: some(names) for hazard, names in trust.EFFECTS.items()})
        forget()
        try:
            yield
        finally:
            forget()


@pytest.mark.parametrize("thirty", seeds(1, 30))
def test_no_result_depends_on_the_lists_of_what_is_trusted(thirty, monkeypatch, stranger):
    for seed in range(30 * thirty, 30 * thirty + 30):
        with trusting_less(random.Random(seed)):
            check(seed, monkeypatch, stranger)
