import dataclasses
import json
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from helpers import Net, assert_same_state, normal
from jax.sharding import NamedSharding, PartitionSpec

import tracedispatch as td
from tracedispatch._util.timing import Timing
from tracedispatch.bench import benchmark, sweep
from tracedispatch.bench.results import Benchmark, Measurement
from tracedispatch.cli import main

X, W = normal(4, 16), normal(16, 16, seed=1) / 4


def ten_products(x, w):
    return jax.lax.scan(lambda x, _: (x @ w, None), x, length=10)[0]


def test_the_costs_of_a_loop_count_every_turn(tmp_path):
    results = td.benchmark(ten_products, X, W, rounds=3, items=4, xprof=tmp_path)
    assert [row.contender for row in results.rows] == ["jax.jit", "td.jit"] and not results.notes
    for row in results.rows:
        assert (row.flops, row.model_flops, len(row.samples), row.chips) == (20_480, 20_480, 3, 1)
        assert 0 < row.compile < row.first_call and row.peak_bytes >= 2 * X.nbytes + W.nbytes
    assert results["jax.jit"].speed == 1 and "float32 products" in repr(results)
    assert list(tmp_path.rglob("*.xplane.pb"))


def test_a_small_function_is_timed_by_the_slope_over_repeats(monkeypatch):
    """Each call costs 1 s, and each of its iterations 2 ms."""
    timed = lambda calls, _: {name: Timing((1 + 2e-3 * int(f.args[0]),)) for name, f in calls.items()}
    monkeypatch.setattr(benchmark, "time_alternately", timed)
    monkeypatch.setattr(benchmark, "_SMALL", float("inf"))
    row = td.benchmark(jnp.matmul, X, W, rounds=1)["td.jit"]
    assert row.on_device == pytest.approx(2e-3) and row.flops_per_second == pytest.approx(2048 / 2e-3)


def test_model_flops_leave_out_recomputation():
    loss = lambda w, x: jax.checkpoint(lambda x: jnp.sin(x @ w))(x).sum()
    row = td.benchmark(jax.value_and_grad(loss), W, X, rounds=1)["td.jit"]
    assert 2048 <= row.flops - row.model_flops <= 2048 + 2 * X.size


@pytest.mark.parametrize(
    "compile",
    [lambda f: f, lambda f: td.jit(f, donate_argnums=(0, 1, 2)), lambda f: nnx.jit(f, donate_argnums=2)],
)
def test_timing_a_training_step_changes_nothing(compile):
    def step(model, optimizer, x):
        loss, gradients = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
        optimizer.update(model, gradients)
        return loss, x + 1

    state = lambda: (model := Net(), nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param))
    ours, x = state(), normal(5, 3)
    assert not td.benchmark(compile(step), *ours, x, rounds=2).notes
    assert_same_state(ours, state())
    assert not x.is_deleted()


def test_code_that_jax_refuses_races_eager_jax():
    results = td.benchmark(lambda x: x[x > 0].sum(), X, rounds=1)
    assert [row.contender for row in results.rows] == ["eager JAX", "td.jit"] and not results.notes


def test_a_wrong_kernel_is_pointed_out(lib):
    lib.impl(td.ops.nn.softmax, td.Key.XLA)(lambda x, axis: x)
    (note,) = td.benchmark(jax.nn.softmax, X, rounds=1).notes
    assert "td.jit differs from jax.jit" in note


def test_rates_are_for_each_chip():
    row = Measurement("r", "c", (1.0, 2.0, 9.0), 1, 5, 2, flops=800, model_flops=400, items=16, chips=4)
    assert (row.median, row.trace, row.items_per_second, row.flops_per_second, row.mfu) == (
        2,
        1,
        2,
        100,
        None,
    )
    row = dataclasses.replace(row, peak_flops=200.0)
    assert (row.share_of_peak, row.mfu) == (0.5, 0.25)


def sharded(mesh, batch=4, dtype=jnp.float32):
    return jnp.matmul, (
        jax.device_put(jnp.ones((batch, 16), dtype), NamedSharding(mesh, PartitionSpec("data"))),
        W.astype(dtype),
    )


def test_a_sweep_is_saved_loaded_and_drawn(tmp_path):
    count = jax.device_count()
    batches = [count, 2 * count]
    results = td.sweep(sharded, batch=batches, dtype="bfloat16", rounds=1, save=(path := tmp_path / "a.json"))
    found = [
        (row.batch, row.dtype, row.chips, row.flops) for row in results.rows if row.contender == "td.jit"
    ]
    assert found == [(batch, "bfloat16", count, 512 * batch) for batch in batches]
    loaded = td.load_benchmark(path)
    assert (loaded.rows, loaded.environment) == (results.rows, results.environment)
    assert loaded.environment["jax"] == jax.__version__ and json.loads(path.read_text())["format"] == 1
    assert "<svg" in loaded.plot()._repr_html_()


def test_a_sweep_keeps_its_rows_through_an_interrupt_and_a_lack_of_memory(tmp_path):
    def build(batch):
        if batch == 2:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: too large")
        if batch == 3:
            raise KeyboardInterrupt
        return jnp.sin, (jnp.ones(batch),)

    results = td.sweep(build, batch=[1, 2, 3, 4], rounds=1, save=tmp_path / "a.json")
    for each in (results, td.load_benchmark(tmp_path / "a.json")):
        assert [row.batch for row in each.rows] == [1, 1]
        assert each.notes == ["build, batch 2 ran out of memory.", sweep.INTERRUPTED]


FORMAT_1 = {
    "format": 1,
    "environment": {"jax": "0.0.1"},
    "notes": ["a note"],
    "rows": [
        {
            "row": "r",
            "contender": "td.jit",
            "samples": [4.0],
            "speed": 1.5,
            "first_call": 9,
            "compile": 3,
            "batch": 2,
            "dtype": "float32",
            "on_device": None,
            "temporary_bytes": 8,
            "peak_bytes": 16,
            "flops": 80,
            "model_flops": 40,
            "items": 2,
            "chips": 1,
            "peak_flops": 100.0,
        }
    ],
}


def test_results_in_format_1_open_and_compare(tmp_path):
    (path := tmp_path / "old.json").write_text(json.dumps(FORMAT_1))
    (old,) = td.load_benchmark(path).rows
    assert dataclasses.asdict(old) == FORMAT_1["rows"][0] | {"samples": (4.0,)}
    report = repr(Benchmark([dataclasses.replace(old, samples=(2.0,))]).compare(path))
    assert (
        re.search(r"r, batch 2, float32 +td.jit +4.00 s +2.00 s +2.00x", report) and "jax was 0.0.1" in report
    )


def with_row(**fields):
    return json.dumps(FORMAT_1 | {"rows": [FORMAT_1["rows"][0] | fields]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(FORMAT_1)[:-9], "cannot be read as benchmark results"),
        ("[]", "it lacks the format"),
        pytest.param(" " * 2**24 + json.dumps(FORMAT_1), "larger than 16", id="too large"),
        ('{"format": 2}', "needs a newer tracedispatch"),
        (with_row(samples=[]), "[] for its samples"),
        (with_row(speed=float("nan")), "nan for its speed"),
        (with_row(chips=0), "0 for its chips"),
        (with_row(row=None), "None for its row"),
    ],
)
def test_a_damaged_file_is_refused_before_anything_runs(tmp_path, capsys, text, message):
    (path := tmp_path / "old.json").write_text(text)
    assert main(["bench", "--compare", str(path)]) == 2
    assert message in capsys.readouterr().err


@pytest.fixture
def users_file(tmp_path, monkeypatch):
    (tmp_path / "my_steps.py").write_text(
        "import jax.numpy as jnp\nsize = 3\nlone = lambda: jnp.sin\n"
        "build = lambda batch: (jnp.sin, (jnp.ones(batch),))"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def test_the_command_on_a_users_function(users_file, tmp_path, capsys):
    command = ["bench", "my_steps:build", "--batch", "2", "--rounds", "1", "--json", "a.json"]
    assert main(command) == 0
    assert main([*command, "--compare", "a.json", "--plot", "a.png"]) == 0
    assert "Against the older results" in capsys.readouterr().out
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere:build", "cannot import nowhere"),
        ("my_steps:size", "my_steps has no function 'size'"),
        ("my_steps:lone", "must return a function and a tuple of its arguments"),
        ("my_steps:build", "cannot be called with no arguments: missing a required argument: 'batch'"),
        ("call --batch 2", "no batch or dtype to sweep"),
        ("call --json no/such/folder.json", "cannot write to"),
        ("bert --target t4", "'t4' is not a TPU slice"),
        ("bert --target v5e-3", "There is no slice 'v5e-3'"),
        ("bert --target v5e-4 --json a.json", "--target measures nothing"),
    ],
)
def test_a_mistake_on_the_command_line(users_file, capsys, arguments, message):
    assert main(["bench", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
