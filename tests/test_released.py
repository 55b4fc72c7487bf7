"""Programs and files from a release keep working. That release wrote them, by `released_programs.py`."""

import ast
import json
import os
import platform
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import released_programs as programs
from helpers import assert_same, in_processes
from safetensors.numpy import load_file

import tracedispatch as td
from tracedispatch import cli
from tracedispatch.compile import tuning

RELEASED = Path(__file__).parent / "released"


@pytest.fixture(params=sorted(RELEASED.glob("*/interface.json")), ids=lambda path: path.parent.name)
def release(request):
    return request.param.parent


def parameters(text):
    """The names that may be passed by position, and each name's kind and default."""
    spec = ast.parse(f"def f{text}: ...").body[0].args
    ordered = [each.arg for each in (*spec.posonlyargs, *spec.args)]
    defaults = dict(zip(ordered[::-1], spec.defaults[::-1]))
    defaults |= {each.arg: default for each, default in zip(spec.kwonlyargs, spec.kw_defaults) if default}
    kinds = {"by position": spec.posonlyargs, "either way": spec.args, "by name": spec.kwonlyargs}
    kinds |= {"rest": filter(None, [spec.vararg]), "other names": filter(None, [spec.kwarg])}
    shown = lambda name: ast.unparse(defaults[name]) if name in defaults else None
    return ordered, {each.arg: (kind, shown(each.arg)) for kind, names in kinds.items() for each in names}


def takes_all_calls(now, before):
    if not before.startswith("(") or not now.startswith("("):
        return now == before or not before
    (order, kinds), (old_order, old_kinds) = parameters(now), parameters(before)
    optional = all(kinds[name][1] is not None for name in kinds.keys() - old_kinds.keys())
    return optional and order[: len(old_order)] == old_order and old_kinds.items() <= kinds.items()


@pytest.mark.parametrize(
    ("now", "fine"),
    [
        ("(a, b=1, c=2, *, d=3)", True),
        ("(a, b=2)", False),
        ("(a, *, b=1)", False),
        ("(a, c=2, b=1)", False),
        ("(a, b=1, *, c)", False),
        ("", False),
    ],
)
def test_the_check_of_signatures(now, fine):
    assert takes_all_calls(now, "(a, b=1)") is fine


def test_every_name_takes_what_it_took(release):
    before, now = json.loads((release / "interface.json").read_text()), programs.interface()
    assert sorted(before.keys() - now.keys()) == []
    assert {name: now[name] for name in before if not takes_all_calls(now[name], before[name])} == {}


def test_functions_are_not_hidden_by_the_packages_of_their_names():
    import tracedispatch.estimate.estimate
    import tracedispatch.jit.compiled

    assert tracedispatch.jit(abs)(-2.0) == 2
    assert callable(tracedispatch.estimate)


def test_tuning_choices_are_used_without_timing_again(release, tmp_path, monkeypatch):
    stored = (release / "tuning-v1.json").read_text()
    if f"JAX {jax.__version__} " not in stored:
        pytest.skip("the choices are for the two ends of the JAX range")
    here = stored.replace("cpu x86_64 x2 |", f"cpu {platform.machine()} x{os.cpu_count()} |")
    (tmp_path / "tuning-v1.json").write_text(here)
    monkeypatch.setenv("TRACEDISPATCH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "time_alternately", lambda *_: pytest.fail("a stored choice was not found"))
    step, args = programs.tuned_step()
    tuned = td.jit(step, tune=True)
    assert_same(tuned(*args), td.jit(step, optimize=False)(*args), 1e-4)
    assert "prim::sort_end, by by_top_k" in tuned.explain()  # which so short a sort gets only by tuning
    assert (tmp_path / "tuning-v1.json").read_text() == here


def test_benchmark_results_open_whole(release, tmp_path):
    results = td.load_benchmark(release / "benchmark.json")
    assert {row.batch for row in results.rows} == {2, 4}
    assert "td.jit" in str(results.compare(results))
    results.save(tmp_path / "again.json")
    read = lambda path: json.loads(path.read_text())
    assert read(tmp_path / "again.json") == read(release / "benchmark.json")


def test_an_export_takes_the_state_as_it_is_laid_out_now(release):
    step, (model, x) = programs.exported_step()
    exported = jax.export.deserialize(bytearray((release / "export.bin").read_bytes()))
    result, state = exported.call(step.export_state(model, x), x)
    assert_same(result, step(model, x))
    assert_same(state, step.export_state(model, x))


@pytest.mark.parametrize(
    "path", sorted(RELEASED.glob("*/factors-*")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_stored_factors_give_the_same_model(path, tmp_path):
    model, run, _ = programs.adapted_models()[path.stem.removeprefix("factors-")]
    stored = load_file(path.with_name(path.name.replace("factors", "results")))
    expected = [jax.numpy.asarray(stored[name]) for name in sorted(stored)]
    adapted = td.lora(model, factors=load_file(path))
    assert_same(td.lora_factors(adapted), jax.tree.map(jax.numpy.asarray, load_file(path)), 0)
    td.save_weights(adapted, tmp_path / "weights")
    td.save_lora(adapted, tmp_path)
    for each in (
        adapted,
        td.merge_lora(adapted),
        td.load_weights(model, tmp_path / "weights"),
        td.load_lora(model, tmp_path),
    ):
        assert_same(jax.tree.leaves(td.jit(run)(each)), expected)


def _use_the_stored_backend():
    import stored_backend  # noqa: F401

    x = programs.waves(3, 4)
    loss = lambda x: (jax.nn.softmax(jax.nn.silu(jax.nn.relu(-x))) * x).sum()
    with td.use_backend("stored"):
        got = td.jit(td.value_and_grad(loss))(x)
        np.testing.assert_array_equal(td.ops["stored_backend::twice"](x), 2 * x)
    assert_same(got, jax.value_and_grad(loss)(x))
    assert {"lax::neg", "nn::relu", "nn::softmax"} <= td.coverage(loss, x, backend="stored").kernels.keys()


def test_a_generated_module_runs(release):
    in_processes(_use_the_stored_backend, [()], PYTHONPATH=str(release), PYTHONDONTWRITEBYTECODE="1")


def test_a_backend_file_generates_an_interface_that_its_kernels_still_fit(release, tmp_path):
    shutil.copytree(release, tmp_path, dirs_exist_ok=True)
    source, kernels = tmp_path / "stored.yaml", tmp_path / "stored_backend" / "kernels.py"
    command = ["gen-backend", "-s", source, "-o", tmp_path, "--impl-path", kernels]
    assert not cli.main([*map(str, command)])
    methods = lambda folder: re.findall(r"def .*", (folder / "stored_backend" / "interface.py").read_text())
    assert methods(tmp_path) == methods(release) != []
