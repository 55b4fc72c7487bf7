import hashlib
import json
import os
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
from helpers import assert_same, normal
from jax import lax
from jax._src.lru_cache import LRUCache

import tracedispatch as td
from tracedispatch.compile import graph_cache, passes
from tracedispatch.graph.serialization import Serializer

X = normal(8, 3)
HIT = "the passes were skipped"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(graph_cache, "MIN_NODES", 0)
    monkeypatch.setattr(graph_cache, "persistent_cache", partial(LRUCache, str(tmp_path), max_size=-1))
    return tmp_path


def is_hit(fn, *args, **options):
    """Whether a new `td.jit` of `fn` skips the passes. Its result must be JAX's either way."""
    fast = td.jit(fn, **options)
    assert_same(fast(*args), jax.jit(fn)(*args))
    return HIT in fast.explain()


def repeated(x):
    return jnp.sin(x) + jnp.sin(x) + jax.nn.softmax(x)


@pytest.mark.parametrize("program", programs.DIFFERENTIABLE)
def test_changed_bodies_are_read_back(folder, program):
    fn = jax.grad(lambda x: program(lambda y: jnp.sin(y) * jnp.sin(y) + jax.nn.relu(y), x).sum())
    has_digest = program is not programs.mutable_array
    assert [is_hit(fn, programs.X) for _ in range(2)] == [False, has_digest]


def unrolled(x):
    for step in range(100):
        x = jax.nn.relu(x @ x.T @ x / 9 + step / 100) + jnp.cos(x) / 10
    return x


def loss(x, weights):
    return -jax.nn.log_softmax(x @ weights)[jnp.arange(len(x)), jnp.arange(len(x))].mean()


def attend(x):
    return (jax.nn.dot_product_attention(x, x / 2, x, is_causal=True) ** 2).mean()


def dropped(x, key):
    return jnp.where(jax.random.bernoulli(jax.random.fold_in(key, 1), 0.5, x.shape), repeated(x), 0)


@pytest.mark.parametrize(
    ("fn", "args", "line"),
    [
        (unrolled, [X / 9], "run as a scan"),
        (jax.value_and_grad(loss, (0, 1)), [normal(1024, 8), normal(8, 4096)], "in chunks"),
        (jax.grad(attend), [normal(2, 128, 2, 32)], "attention_backward"),
        (lambda x: repeated(lax.pad(x, 0.0, [(np.int64(1), np.int32(2), 0)] * 2)), [X], "softmax"),
        (dropped, [X, jax.random.key(0)], "softmax"),
    ],
)
def test_what_the_passes_add_is_read_back_and_explained(folder, fn, args, line):
    assert not is_hit(fn, *args)
    fast = td.jit(fn)
    assert_same(fast(*args), jax.jit(fn)(*args))
    assert HIT in fast.explain()
    assert line in fast.explain()


def test_a_graph_from_the_cache_is_differentiated_by_this_process_s_rules(folder):
    def with_slope(slope):
        f = jax.custom_jvp(lambda x: x + 1)
        f.defjvp(lambda xs, ts: (f(*xs), slope * ts[0]))
        return lambda x: lax.scan(lambda c, _: (f(jnp.sin(c) + jnp.sin(c)), None), x, None, 9)[0].sum()

    assert not is_hit(with_slope(2.0), X)
    fast = td.jit(fn := with_slope(3.0))
    assert_same(fast(X), fn(X))
    assert HIT in fast.explain()
    assert_same(jax.grad(fast)(X), jax.grad(fn)(X))
    assert_same(jax.grad(fast.export(X).call)(X), jax.grad(fn)(X))


LARGE = normal(300, 3)
TABLES = [jnp.asarray(LARGE).at[150, 1].add(k) for k in range(2)]
KEYS = [*map(jax.random.key, range(2))]
EDITS = {
    "number": lambda k: lambda x: repeated(x) * (2.0 + k),
    "sign of zero": lambda k: lambda x: 1 / (repeated(x) ** 2 * (0.0, -0.0)[k]),
    "operator": lambda k: lambda x: (jnp.sin, jnp.cos)[k](repeated(x)),
    "param": lambda k: lambda x: jnp.cumsum(repeated(x), k),
    "wiring": lambda k: lambda x: lax.sub(*(x, repeated(x))[:: (1, -1)[k]]),
    "device array": lambda k: lambda x: repeated(x) @ TABLES[k].T,
    "numpy array": lambda k: lambda x: repeated(x) @ (np.array(LARGE) + k * np.eye(300, 3, dtype="f4")).T,
    "key": lambda k: lambda x: dropped(x, KEYS[k]),
    "body": lambda k: lambda x: lax.fori_loop(0, 9, lambda _, c: repeated(c) / (2 + k), x),
    "dtype": lambda k: lambda x: repeated(x).astype((jnp.int32, jnp.int8)[k]),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_function_is_never_stale(folder, edit):
    assert [is_hit(EDITS[edit](k), X) for k in (0, 1, 0, 1)] == [False, False, True, True]


def sealed_again(entry, key, change):
    stored = json.loads(entry.partition(b"\n")[2])
    change(stored)
    text = json.dumps(stored)
    return f"{hashlib.sha256((key + text).encode()).hexdigest()}\n{text}".encode()


def swap_operator(stored):
    stored["graphs"] = json.loads(json.dumps(stored["graphs"]).replace("sin", "cos"))


DAMAGE = {
    "empty": lambda entry, key, other: b"",
    "truncated": lambda entry, key, other: entry[:-20],
    "flipped": lambda entry, key, other: entry.replace(b"sin", b"cos"),
    "binary": lambda entry, key, other: bytes(range(255, 0, -1)),
    "another graph's": lambda entry, key, other: other,
    "another format": lambda entry, key, other: sealed_again(entry, key, dict.clear),
    "wrong digest": lambda entry, key, other: sealed_again(entry, key, swap_operator),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_or_foreign_entry_is_replaced(folder, damage):
    is_hit(repeated, X)
    (path,) = folder.glob("*-cache")
    is_hit(lambda x: -repeated(x), X)
    (other,) = set(folder.glob("*-cache")) - {path}
    assert is_hit(repeated, X)
    path.write_bytes(DAMAGE[damage](path.read_bytes(), path.name.removesuffix("-cache"), other.read_bytes()))
    assert not is_hit(repeated, X)
    assert is_hit(repeated, X)


def test_a_failure_to_write_does_not_fail_the_call(folder, monkeypatch):
    def put(*args):
        raise RuntimeError("the lock is held")

    monkeypatch.setattr(graph_cache, "_sealed", put)
    assert not is_hit(repeated, X) and not [*folder.glob("*-cache")]


def test_nothing_is_cached_that_a_user_s_code_went_into(folder, lib):
    rewrite = td.Rewrite(lambda x: jnp.sin(x), lambda x: jnp.cos(x - np.pi / 2))
    called_back = lambda x: jax.pure_callback(np.sin, x, repeated(x))
    lib.define("twice(Tensor x) -> Tensor")
    lib.impl("twice", td.Key.XLA)(lambda x: 2 * x)
    for _ in range(2):
        assert not is_hit(repeated, X, rewrites=[rewrite])
        assert not is_hit(called_back, X)
        assert not is_hit(lambda x: td.ops.test.twice(repeated(x)), X)
    assert not [*folder.iterdir()]


def test_a_user_s_kernel_is_not_hidden_by_an_older_entry(folder, lib):
    fn = lambda x, w: jax.nn.gelu(x @ w)
    args = normal(256, 256), normal(256, 256)
    assert [is_hit(fn, *args) for _ in range(2)] == [False, True]
    lib.impl("nn::gelu", td.Key.CPU)(lambda x, **_: jnp.zeros_like(x))
    assert not td.jit(fn)(*args).any()


def test_using_the_cache_in_the_middle_of_a_recording_is_no_side_effect(folder, caplog):
    def fn(x):
        y = repeated(x)
        return jnp.sin(y) if y.sum() > 0 else jnp.cos(y)

    caplog.set_level("DEBUG", graph_cache.__name__)
    for state in ("cold", "warm", "damaged"):
        graph_cache._source_digest.cache_clear()
        for path in folder.glob("*-cache") if state == "damaged" else ():
            path.write_bytes(b"")
        fast = td.jit(fn, strict=True)
        for _ in range(2):
            assert_same(fast(X), fn(X))
        assert fast.debug_state().plans[0].python_runs == 1
        assert (HIT in fast.explain()) == (state == "warm")
    assert "is replaced" in caplog.text


def test_lowering_skips_the_passes_too(folder, monkeypatch):
    text = td.jit(unrolled).lower(X).as_text()
    monkeypatch.setattr(passes, "roll_loops", None)
    monkeypatch.setattr(passes, "recognise_in", None)
    assert td.jit(unrolled).lower(X).as_text() == text


def test_a_digest_leaves_out_names_and_lines():
    first = lambda x: repeated(x)
    second = lambda y: repeated(y)
    assert Serializer(td.trace(first, X)).digest == Serializer(td.trace(second, X)).digest
    assert Serializer(td.trace(first, X)).digest != Serializer(td.trace(first, X[:4])).digest


RESTART = """
import sys, jax
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
import numpy as np, tracedispatch as td
def model(x):
    for layer in range(12):
        x = jax.nn.softmax(x @ x.T / (1 + layer)) @ jax.nn.gelu(x)
    return x
fast = td.jit(model)
print(np.asarray(fast(np.eye(4, dtype="f4"))).tolist(), "the passes were skipped" in fast.explain())
"""


def test_a_restarted_process_skips_the_passes_and_xla(tmp_path):
    def run(seed):
        command, env = [sys.executable, "-c", RESTART, tmp_path], os.environ | {"PYTHONHASHSEED": seed}
        printed = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
        return *printed.strip().rsplit(" ", 1), set(tmp_path.iterdir())

    values, was_hit, files = run("1")
    assert was_hit == "False"
    assert run("2") == (values, "True", files)
