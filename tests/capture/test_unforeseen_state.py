"""State in forms that no list names, and calls under other tools. Eager JAX is the oracle."""

import abc
import collections
import contextlib
import dataclasses
import functools
import gc
import hashlib
import importlib
import io
import json
import os
import random
import sqlite3
import sys
import threading
import types
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.stats
import tokenizers
from flax import linen, nnx
from helpers import assert_same, compilations, counted, level
from strangers import at_the_prompt, circumstances

import tracedispatch as td

pytestmark = [
    pytest.mark.filterwarnings("error::tracedispatch.SideEffectWarning"),
    pytest.mark.filterwarnings("ignore::tracedispatch.PerformanceWarning"),
]

ONE = jnp.float32(1)
MODULES = "configparser contextvars ctypes dataclasses decimal logging weakref".split()
WRAPS = {"accepted": lambda fn: fn, "branching": lambda fn: lambda x: fn(x if x > 0 else -x)}


class Thing:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Dynamic:
    def __init__(self):
        self._table = {"lr": 1}

    def __getattr__(self, name):
        return self._table[name]


def tokenizer(*words):
    model = {
        "type": "WordLevel",
        "vocab": {word: n for n, word in enumerate(("a", *words))},
        "unk_token": "a",
    }
    made = tokenizers.Tokenizer.from_str(json.dumps({"model": model}))
    return made if hasattr(made, "token_to_id") else made.compile()


def registered(setting):
    """A pytree whose hooks only JAX holds."""
    cls = type("Scaled", (), {})
    flatten = lambda node: ((setting["lr"],), None)
    jax.tree_util.register_pytree_node(cls, flatten, lambda _, leaves: cls())
    return cls


# Each has what sets the state up, an expression that reads it, and a statement that makes it `value`.
GUARDED = {
    "behind a cache": ("get = functools.cache(lambda: Thing(lr=1))", "get().lr", "get().lr = value"),
    "a cache that is cleared": (
        "c = {'lr': 1}; get = functools.lru_cache(lambda: c['lr']); get()",
        "get()",
        "c['lr'] = value; get.cache_clear()",
    ),
    "a cache that is refilled": (
        "c = {'lr': 1}; get = functools.lru_cache(1)(lambda n: c['lr'])",
        "get(0)",
        "c['lr'] = value; get(1); get(0); c['lr'] = -1",
    ),
    "a cached property": (
        "t = type('T', (), {'lr': functools.cached_property(lambda self: self.base)})(); t.base = 1; t.lr",
        "t.lr",
        "t.base = value; del t.lr; t.lr",
    ),
    "a weak proxy": ("t = Thing(lr=1); p = weakref.proxy(t)", "p.lr", "t.lr = value"),
    "a weak proxy in a local": (
        "t = Thing(lr=1); p = [weakref.proxy(t)]",
        "next(iter(p)).lr",
        "t.lr = value",
    ),
    "a weak dictionary": ("t = Thing(); d = weakref.WeakKeyDictionary({t: 1})", "d[t]", "d[t] = value"),
    "a sparse matrix": (
        "A = scipy.sparse.csr_array(np.ones((1, 1)))",
        "A.toarray()[0, 0]",
        "A.data[0] = value",
    ),
    "a masked array": (
        "A = np.ma.array(np.ones(9), mask=np.arange(9) > 0)",
        "A.count()",
        "A.mask = np.arange(9) >= value",
    ),
    "a view of what may change": (
        "A = np.ones(1); B = A.view(); B.setflags(write=False)",
        "B[0]",
        "A[0] = value",
    ),
    "a context variable": ("v = contextvars.ContextVar('v', default=1)", "v.get()", "v.set(value)"),
    "a query": (
        "g = logging.Logger('g', 1)",
        "sum(not g.isEnabledFor(n)\nfor n in range(9))",
        "g.setLevel(value); g._cache.clear()",
    ),
    "either of two": ("a, b = Thing(lr=1), Thing(lr=0); on = True", "(a if on else b).lr", "a.lr = value"),
    "a computed attribute": ("d = Dynamic()", "d.lr", "d._table['lr'] = value"),
    "all attributes": ("t = Thing(lr=1)", "sum(vars(t).values())", "t.lr = value"),
    "one of its attributes": ("t = Thing(lr=1, dial=dial)", "t.__dict__.get('l' + 'r')", "t.lr = value"),
    "an attribute that comes later": (
        "t = Thing(dial=dial)",
        "t.__dict__['lr'] if 'lr' in t.__dict__ else 1",
        "t.lr = value",
    ),
    "a long list of pairs": ("L = [(0, 'a')] * 60_000 + [(1, 'b')]", "max(L)[0]", "L[-1] = value, 'c'"),
    "a method caller": (
        "t = Thing(lr=1); ask = importlib.import_module('operator').methodcaller('__getattribute__', 'lr')",
        "ask(t)",
        "t.lr = value",
    ),
    "a metaclass": ("M = type('M', (type,), {'lr': 1}); T = M('T', (), {})", "T.lr", "M.lr = value"),
    "another class": ("t = type('T', (), {'lr': 1})()", "t.lr", "t.__class__ = type('U', (), {'lr': value})"),
    "a property that comes later": (
        "t = type('T', (), {})(); t.lr = 1",
        "t.lr",
        "type(t).lr = property(lambda _, value=value: value)",
    ),
    "a format that is a setting": ("t = Thing(lr=1); text = '{0.lr}'", "int(text.format(t))", "t.lr = value"),
    "a slice": ("s = slice([1])", "s.stop[0]", "s.stop[0] = value"),
    "a format": ("t = Thing(lr=1)", "int('{0.lr}'.format(t))", "t.lr = value"),
    "a copy": ("t = dataclasses.make_dataclass('T', ['lr'])(1)", "dataclasses.replace(t).lr", "t.lr = value"),
    "reflection by another name": ("t = Thing(lr=1); look = getattr", "look(t, 'l' + 'r')", "t.lr = value"),
    "a chain of maps": ("d = {'lr': 1}; c = collections.ChainMap({}, d)", "c['lr']", "d['lr'] = value"),
    "a default factory": (
        "c = {'lr': 1}; T = dataclasses.make_dataclass('T', [('lr', int, dataclasses.field(default_factory="
        "lambda: c['lr']))])",
        "T().lr",
        "c['lr'] = value",
    ),
    "an operator": (
        "T = type('T', (), {'__neg__': lambda self: c['lr']}); t, c = T(), {'lr': 1}",
        "-t",
        "c['lr'] = value",
    ),
    "a method that is replaced": (
        "T = type('T', (), {'__call__': lambda self: 1}); t = type('U', (T,), {})()",
        "t()",
        "type(t).__call__ = lambda self, value=value: value",
    ),
    "a single dispatch": (
        "c = {'lr': 1}; g = functools.singledispatch(abs); g.register(int, lambda n: c['lr']); g(0)",
        "g(0)",
        "c['lr'] = value",
    ),
    "a pytree's hook": ("c = {'lr': 1}; T = registered(c)", "jax.tree.leaves(T())[0]", "c['lr'] = value"),
    "a body that JAX has traced": (
        "c = {'lr': 1}; body = lambda y, _: (y * c['lr'], None); jax.lax.scan(body, ONE, length=1)",
        "jax.lax.scan(body, ONE, length=1)[0]",
        "c['lr'] = value",
    ),
    "an installed package": ("", "lib.forward(1)", "lib.SETTINGS['scale'] = value"),
    "a context that the call enters": (
        "t = Thing(lr=1)",
        "lib.within(t, lambda: lib.current().lr)",
        "t.lr = value",
    ),
    "a model that only a package holds": (
        "lib.SETTINGS['scale'] = p = nnx.Param(ONE)",
        "lib.scale()[...]",
        "p[...] = ONE * value",
    ),
}
UNGUARDED = {
    "a file": (
        "(p := folder / 'lr').write_text('1')",
        "float((folder / 'lr').read_text())",
        "p.write_text(str(value))",
    ),
    "a file that NumPy opens": (
        "np.savetxt(p := str(folder / 'lr'), [1])",
        "np.genfromtxt(p)",
        "np.savetxt(p, [value])",
    ),
    "a folder": (
        "(folder / '0').touch()",
        "len(os.listdir(folder))",
        "[p.unlink() for p in folder.iterdir()]; [(folder / str(n)).touch() for n in range(value)]",
    ),
    "a stream": ("s = io.StringIO('1')", "int(s.getvalue())", "s.seek(0); s.write(str(value))"),
    "a parser": (
        "c = configparser.ConfigParser({'lr': '1'})",
        "c.getint('DEFAULT', 'lr')",
        "c['DEFAULT']['lr'] = str(value)",
    ),
    "a database": (
        "db = sqlite3.connect(':memory:'); db.execute('create table t as select 1 as lr')",
        "db.execute('select lr from t').fetchone()[0]",
        "db.execute('update t set lr = ?', [value])",
    ),
    "a row of a structured array": (
        "A = np.ones(1, [('lr', 'f4')]); row = A[0]",
        "row['lr']",
        "A['lr'] = value",
    ),
    "an error": ("e = ValueError(1)", "e.args[0]", "e.args = [value]"),
    "a C number": ("n = ctypes.c_int(1)", "n.value", "n.value = value"),
    "a view of a dict": ("d = {'lr': 1}; v = d.values()", "sum(v)", "d['lr'] = value"),
    "a context of decimals": ("c = decimal.Context(prec=1)", "c.prec", "c.prec = value"),
    "a logger": (
        "logging.getLogger('g').setLevel(1)",
        "logging.getLogger('g').level",
        "logging.getLogger('g').setLevel(value)",
    ),
    "a method in C": ("dial.set(1)", "dial.read()", "dial.set(value)"),
    "a bound method in C": ("dial.set(1); read = dial.read", "read()", "dial.set(value)"),
    "a getter in C": ("dial.set(1); t = Thing(dial=dial)", "(lambda t: t.dial.level)(t)", "dial.set(value)"),
    "a subclass of a C class": ("d = type('D', (type(dial),), {})(); d.set(1)", "d.read()", "d.set(value)"),
    "a C object in a model": (
        "dial.set(1); m = nnx.Module(); m.dial = dial",
        "(lambda m: m.dial.read())(m)",
        "dial.set(value)",
    ),
}


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("name", [*GUARDED, *UNGUARDED])
def test_a_read_is_current(name, wrap, stranger, tmp_path):
    setup, expression, change = (GUARDED | UNGUARDED)[name]
    names = {key: value for key, value in globals().items() if not key.startswith("__")} | stranger()
    names |= {name: importlib.import_module(name) for name in MODULES}
    exec(
        f"{setup}\nf = lambda x: x * ({expression})",
        names := names | {"folder": tmp_path, "__name__": "case"},
    )
    fast = td.jit(fn := counted(WRAPS[wrap](names["f"])))
    assert [fast(ONE * 2) for _ in range(3)] == [2] * 3
    runs = fn.runs
    assert fast(ONE) == 1 and (fn.runs == runs) == (name in GUARDED), fast.explain()
    for names["value"] in (5, 3, 7, 3):
        exec(change, names)
        assert [fast(ONE * 2) for _ in range(2)] == [2 * names["value"]] * 2


def test_an_event_and_a_transposed_matrix():
    event, held = threading.Event(), [np.array([[0, 1], [0, 0]], "f4")]
    fast = td.jit(lambda x: x @ held[0] * (2 if event.is_set() else 1))
    assert fast(jnp.ones(2)).tolist() == [0, 1]
    held[0] = held[0].T
    assert fast(jnp.ones(2)).tolist() == [1, 0]
    event.set()
    assert fast(jnp.ones(2)).tolist() == [2, 0] and "every call" not in fast.explain()


@pytest.mark.parametrize("ask", [lambda t, name: t.token_to_id(name), lambda t, name: t.token_to_id("<p>")])
def test_a_tokenizer_in_a_loop_is_current_without_python(ask):
    words = tokenizer("b")
    body = lambda _, y: y + (ask(words, "<p>") or -1)
    fast = td.jit(fn := counted(lambda x: jax.lax.fori_loop(0, 3, body, x)))
    with warnings.catch_warnings(action="error", category=td.PerformanceWarning):
        assert [fast(ONE) for _ in range(3)] == [-2] * 3 and fn.runs == 1
        words = tokenizer("b", "<p>")
        assert [fast(ONE) for _ in range(3)] == [7] * 3 and fn.runs == 2


def test_python_on_every_call_of_accepted_code_gets_one_warning(tmp_path):
    (path := tmp_path / "lr").write_text("2")
    f = lambda x: x * float(path.read_text())
    with pytest.warns(td.PerformanceWarning, match=r'path.read_text reads .*side_effects="once"') as caught:
        fast = td.jit(f)
        assert [fast(x).sum() for x in (ONE, ONE, jnp.ones(2))] == [2, 2, 4]
    caught = [each for each in caught if each.category is td.PerformanceWarning]
    assert [(each.filename, each.lineno) for each in caught] == [(__file__, f.__code__.co_firstlineno)]
    with warnings.catch_warnings(action="error", category=td.PerformanceWarning):
        assert td.jit(WRAPS["branching"](f))(ONE) == td.jit(f, side_effects="once")(ONE) == 2


@pytest.mark.parametrize("start", [0, 1])
def test_a_store_of_the_value_that_is_there(start):
    class Stopper:
        bad = start

        @td.jit
        def note(self, loss):
            if loss < 1:
                self.bad = 0
            else:
                self.bad += 1

    stopper, seen = Stopper(), []
    for loss in (0.5, 2, 0.5, 2, 0.5, 0.5, 2, 2, 0.5, 2, 0.5):
        stopper.note(jnp.float32(loss))
        seen.append(stopper.bad)
    assert seen == [0, 1, 0, 1, 0, 0, 1, 2, 0, 1, 0]


@pytest.mark.parametrize(
    ("make", "reset", "spoil"),
    [
        (set, lambda held: held.clear(), lambda held: held.add(1)),
        (lambda: {1}, lambda held: held.add(1), lambda held: held.clear()),
        (lambda: {"n": 0}, lambda held: held.update(n=0), lambda held: held.update(n=1)),
        (dict, lambda held: held.pop("n", None), lambda held: held.update(n=1)),
        (lambda: [1, 2], lambda held: held.sort(), lambda held: held.reverse()),
        (lambda: np.zeros(2), lambda held: np.copyto(held, 0), lambda held: held.fill(1)),
    ],
)
def test_a_call_that_changed_nothing_the_first_time(make, reset, spoil):
    held = make()
    fast = td.jit(WRAPS["branching"](lambda x: (reset(held), x)[1]))
    for _ in range(3):
        fast(ONE)
        assert repr(held) == repr(make())
        spoil(held)


def test_the_effects_of_a_package_and_of_an_extension(stranger):
    lib, dial, dials = stranger().values()
    digest, first = hashlib.sha256(), dials.tick()
    fast = td.jit(WRAPS["branching"](lambda x: (lib.count(), x)[1]))
    other = td.jit(lambda x: (digest.update(b"a"), x * dial.turn() * (dials.tick() - first))[1])
    assert [fast(ONE) * other(ONE) for _ in range(5)] == [1, 4, 9, 16, 25]
    assert lib.CALLS == 5 and digest.digest() == hashlib.sha256(b"aaaaa").digest()


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda: np.random.default_rng().normal(),
        lambda: lambda: random.Random().random(),
        lambda: lambda: os.urandom(3)[0] + random.SystemRandom().random(),
        lambda: lambda: scipy.stats.norm.rvs(),
        lambda: lambda: scipy.sparse.random(1, 1, density=1).data[0],
        lambda: functools.partial(lambda sobol: sobol.random(1)[0, 0], scipy.stats.qmc.Sobol(1)),
    ],
)
def test_random_numbers_are_new(make):
    draw = make()
    fast = td.jit(WRAPS["branching"](lambda x: x + draw()))
    assert len({float(fast(ONE)) for _ in range(4)}) == 4


def test_what_only_looks_random_or_strange_costs_nothing():
    def f(x):
        with contextlib.suppress(KeyError), jax.named_scope("f"):
            noise = np.random.default_rng(0).normal() + random.Random(0).random() + scipy.stats.norm.pdf(0)
        return x + noise + isinstance(x, sqlite3.Row) + len(json.dumps({"a": os.path.join("b", "c")}))

    fast = td.jit(fn := counted(WRAPS["branching"](f)))
    assert [fast(ONE) for _ in range(3)] == [f(ONE)] * 3 and fn.runs == 1, fast.explain()


def test_a_method_of_the_same_name_on_another_object_costs_nothing(tmp_path):
    def f(x, reads):
        given = [tmp_path, Thing(exists=lambda: True)]
        chosen = given[not reads]
        return x * chosen.exists()

    fast = td.jit(fn := counted(f))
    assert [fast(ONE, False) for _ in range(3)] == [1] * 3 and fn.runs == 1 and fast(ONE, True) == 1
    tmp_path.rmdir()
    assert fast(ONE, True) == 0


def test_an_equal_array_that_is_made_anew_needs_no_new_plan():
    held = Thing()
    fast = td.jit(fn := counted(lambda x: x * held.ids))
    for _ in range(4):
        held.ids = jnp.array([2, 3])
        assert fast(ONE).tolist() == [2, 3] and fn.runs == 1
    for held.ids in (jnp.array([2, 4]), jnp.array([2.0, 4.5]), jnp.array([[2, 4]])):
        assert_same(fast(ONE), ONE * held.ids)


def test_the_contexts_of_a_trusted_library():
    dense = linen.Dense(1, kernel_init=linen.initializers.ones)
    params, fast = dense.init(jax.random.key(0), ONE[None]), td.jit(dense.apply)
    assert fast(params, ONE[None]) == 1
    with linen.intercept_methods(lambda method, args, kwargs, _: 2 * method(*args, **kwargs)):
        assert fast(params, ONE[None]) == 2
    assert fast(params, ONE[None]) == 1


def test_a_tool_that_has_ignored_a_function_does_not_hide_it():
    class Scaler:
        def __mul__(self, x):
            return x * config["lr"]

    config, scaler, layer = {"lr": 1}, Scaler(), nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    td.trace(lambda x: layer(scaler * x), ONE[None])
    fast = td.jit(lambda x: scaler * x)
    for config["lr"] in (1, 2):
        assert fast(ONE) == config["lr"]


def test_a_lock_and_a_class_that_is_registered_later():
    lock, base, thing = threading.Lock(), abc.ABCMeta("Base", (), {"__module__": __name__}), Thing()
    locked, based = td.jit(lambda x: x * lock.locked()), td.jit(lambda x: x * isinstance(thing, base))
    assert locked(ONE) == based(ONE) == 0
    lock.acquire(), base.register(Thing)
    assert locked(ONE) == based(ONE) == 1


def test_a_number_among_the_arguments_is_itself_as_a_key_and_as_a_seed():
    counts = collections.defaultdict(int)

    def f(x, n):
        random.seed(n)
        counts[n] += 1
        return float(x)

    def count(x, n):
        counts[n] += 1
        return x if x > 0 else -x

    for fast in (td.jit(count), td.jit(f)):
        for n in (0, 1, 1):
            fast(ONE, n)
    assert counts == {0: 2, 1: 4} and {*map(type, counts)} == {int}
    assert random.random() == random.Random(1).random()


def test_a_dict_keeps_its_order_after_a_print(capsys):
    def f(w, d):
        print(end="a")
        return sum(w[i] * d[k] for i, k in enumerate(d)).item()

    fast = td.jit(f)
    assert [fast(jnp.array([1, 0.01]), {"recon": 1, "kl": 100}) for _ in range(3)] == [2] * 3
    assert capsys.readouterr().out == "aaa"


@pytest.mark.parametrize("options", [{}, {"dynamic": True}, {"pad": True}], ids=str)
def test_a_first_call_writes_a_file_once(tmp_path, options):
    def f(x, table):
        with (tmp_path / "log").open("a") as file:
            file.write("a")
        return float(x[0]) * isinstance(table["b"], int)

    assert td.jit(f, **options)(jnp.ones(2), {"b": 1, "a": 2}) == 1 and (tmp_path / "log").read_text() == "a"


@pytest.mark.parametrize("transform", [jax.vmap, jax.jit])
def test_an_effect_is_not_repeated_under_a_transformation(transform, capsys):
    kept = []
    fast = td.jit(lambda x: (print(end="a"), kept.append(x * 2), x * 3)[2])
    assert transform(fast)(jnp.ones(2)).tolist() == [3, 3] and (capsys.readouterr().out, len(kept)) == (
        "a",
        1,
    )


@pytest.mark.parametrize("prints", [False, True])
def test_the_type_of_a_number(prints, capsys):
    def f(x, lr):
        if prints:
            print(end="a")
        return (x * 2 if type(lr) == float else x).sum().item()  # noqa: E721

    fast = td.jit(f)
    assert [fast(jnp.ones(3), 0.1) for _ in range(3)] == [6] * 3 and capsys.readouterr().out == "aaa" * prints


def test_the_type_of_a_setting_that_keeps_changing():
    config = {"lr": 0.0}
    fast = td.jit(lambda x: x * config["lr"] if type(config["lr"]) is float else x)
    for config["lr"] in (2.0, 3.0, 4.0, 5.0, 6.0):
        assert fast(ONE) == config["lr"]


@pytest.mark.parametrize("convert", [td.lora, td.quantize])
def test_no_tracer_stays_in_a_weight(convert):
    model = convert(nnx.Linear(64, 64, rngs=nnx.Rngs(0)), report=None)
    before, fast = jax.tree.leaves(nnx.state(model)), td.jit(lambda m, x: float(m(x).sum()))
    for _ in range(3):
        fast(model, jnp.ones(64))
        assert [*map(type, jax.tree.leaves(nnx.state(model)))] == [*map(type, before)]


def test_no_tracer_stays_where_no_recording_came(stranger):
    lib = stranger()["lib"]
    fast = td.jit(lambda x: lib.keep(x * 2) if float(x) > 3 else None)
    for x in range(6):
        fast(ONE * x)
    assert lib.KEPT == [8, 10] and not any(isinstance(each, jax.core.Tracer) for each in lib.KEPT)


@pytest.mark.parametrize("prints", [False, True])
def test_a_model_that_is_found_only_as_the_function_runs_is_updated(prints, stranger, capsys):
    lib = stranger()["lib"]
    lib.SETTINGS["scale"] = count = nnx.Variable(ONE)

    def f(x):
        if prints:
            print(end="a")
        lib.scale()[...] += x

    fast = td.jit(f)
    for _ in range(3):
        fast(ONE)
    assert count[...] == 4 and not isinstance(count.get_value(), jax.core.Tracer)
    count[...] += 1


def test_a_rule_that_is_defined_in_the_function_is_current():
    config = {"scale": 1.0}

    def f(x):
        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), lambda _, g: (g * config["scale"],))
        return identity(x)

    fast = td.jit(f)
    for config["scale"] in (1.0, 2.0, 3.0, 4.0):
        assert jax.grad(fast)(ONE) == config["scale"]


def test_a_module_that_the_function_is_the_first_to_import(tmp_path, monkeypatch):
    (tmp_path / "first_imported.py").write_text("scale = 1\n")
    monkeypatch.syspath_prepend(tmp_path)

    def f(x):
        import first_imported

        return x * first_imported.scale

    fast = td.jit(fn := counted(f))
    assert [fast(ONE), fast(ONE)] == [1, 1] and fn.runs == 1
    sys.modules["first_imported"].scale = 2
    assert fast(ONE) == 2


def test_a_stream_in_python_is_no_part_of_a_function_that_prints():
    class Notebook(io.TextIOBase):
        def write(self, text):
            written.append((text, os.getpid()))

    written, fast = [], td.jit(lambda x: print(end="a") or x)
    with contextlib.redirect_stdout(Notebook()):
        fast(ONE), fast(ONE)
    assert len(written) == 1 and level(fast) == 1


COLLECTED = []


def note_collected(reference):
    COLLECTED.append(None)


def test_what_the_garbage_collector_calls_is_no_part_of_a_function(request):
    request.addfinalizer(functools.partial(gc.set_threshold, *gc.get_threshold()))
    gc.collect()
    gc.set_threshold(200_000)  # more than td.jit allocates before the function runs
    COLLECTED.clear()
    cycle = Thing()
    cycle.itself, reference = cycle, weakref.ref(cycle, note_collected)
    del cycle
    compiled = td.jit(lambda x: x * len([[] for _ in range(400_000)]))
    assert compiled(ONE) == 400_000
    assert reference() is None and COLLECTED and "COLLECTED" not in compiled.explain()


def test_what_is_merely_reachable_is_not_looked_at():
    unused = types.SimpleNamespace(many=[Thing(n=n) for n in range(60_000)], db=sqlite3.connect(":memory:"))
    fast = td.jit(lambda x: x if x.ndim == 0 else helper(x))
    helper = lambda x: x * len(unused.many) * unused.db.total_changes
    fast(ONE)
    unused.many.clear()
    with compilations() as compiled:
        assert fast(ONE) == 1 and level(fast) == 1 and not compiled


def _scenario(call):
    config, log, seen = {"lr": 1.0}, [], []
    scaled = td.jit(lambda x: x * config["lr"])
    added = td.jit(lambda x, a, b: x * (a + b))
    inverted = td.jit(lambda x, done: x * ~done)
    switched = td.jit(lambda x, train: x * 2 if train is True else x)
    logged = td.jit(lambda x: log.append(x + 1) if x > 0 else None)
    for config["lr"] in (1.0, 3.0):
        for fast, args in ((scaled, ()), (added, (True, True)), (inverted, (True,)), (switched, (True,))):
            seen.append(float(call(functools.partial(fast, ONE * 2, *args))))
        call(functools.partial(logged, ONE))
        call = lambda fn: fn()
    assert seen == [2, 2, 0, 4, 6, 2, 0, 4] and log == [2, 2]
    assert not any(isinstance(each, jax.core.Tracer) for each in log)


@pytest.mark.parametrize("name", circumstances)
def test_the_answer_does_not_depend_on_other_tools(name):
    with circumstances[name]():
        before = sys.gettrace(), sys.getprofile()
        _scenario(lambda fn: fn())
        assert (sys.gettrace(), sys.getprofile()) == before


def test_the_answer_does_not_depend_on_a_first_call_at_the_debuggers_prompt():
    _scenario(at_the_prompt)


def test_a_debugger_may_take_over_in_the_middle(stranger):
    lib, before, tracer = stranger()["lib"], sys.gettrace(), lambda *_: None
    helper = lambda x: (lib.keep(x * 2), lib.forward(x))[1]
    fast = td.jit(lambda x: (jax.monitoring.record_event("/stop"), helper(x))[1])
    jax.monitoring.register_event_listener(
        stop := lambda event, **_: event == "/stop" and sys.settrace(tracer)
    )
    try:
        for lib.SETTINGS["scale"] in (1, 2, 3):
            assert fast(ONE) == lib.SETTINGS["scale"] and sys.gettrace() is tracer
            sys.settrace(before)
    finally:
        jax.monitoring.unregister_event_listener(stop)
        sys.settrace(before)
    assert lib.KEPT == [2] * 3 and not any(isinstance(each, jax.core.Tracer) for each in lib.KEPT)


def test_another_tracer_still_sees_the_lines_of_a_recording():
    def f(x):
        y = x + 1
        return y

    def tracer(frame, event, arg):
        seen.extend([frame.f_lineno - first] * (event == "line" and frame.f_code is f.__code__))
        return tracer

    seen, first, before = [], f.__code__.co_firstlineno, sys.gettrace()
    sys.settrace(tracer)
    try:
        assert_same(td.jit(f)(ONE), ONE + 1)
    finally:
        sys.settrace(before)
    assert seen == [1, 2]


def test_a_guarded_lookup_that_fails_in_another_way_gets_a_new_plan(monkeypatch):
    def f(x):
        try:
            return x * jnp.linalg.absent
        except KeyError:
            return x + 1
        except (TypeError, AttributeError) as error:
            return x + (2 if isinstance(error, TypeError) else 3)

    fast = td.jit(f)
    for lookup in ({}.__getitem__, [].__getitem__, functools.partial(getattr, 0), {}.__getitem__):
        with monkeypatch.context() as patch:
            patch.setitem(vars(jnp.linalg), "__getattr__", lookup)
            got, expected = fast(ONE), f(ONE)
        assert_same(got, expected)


def test_only_the_user_s_own_settings_are_listed_as_guarded():
    @dataclasses.dataclass(frozen=True)
    class Config:
        scale: int

    class Net(nnx.Module):
        def __init__(self):
            self.config, self.linear = Config(2), nnx.Linear(1, 1, rngs=nnx.Rngs(0))

    offset = 3
    loss = lambda net: net.linear(jnp.ones(1)).sum() * net.config.scale + offset
    fast = td.jit(lambda net: nnx.grad(loss)(net))
    fast(Net())
    assert fast.debug_state().plans[0].guarded == ("offset",)
