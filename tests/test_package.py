import re
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import jax
import pytest

from tracedispatch._jax import versions
from tracedispatch.native import build

ROOT = Path(__file__).parent.parent


def test_importing_changes_nothing_in_jax_and_loads_nothing_heavy():
    program = """
import sys, jax
from jax._src import config, xla_bridge
before = config.trace_context(), dict(vars(jax.lax)), dict(vars(jax.extend.core.Primitive))
from tracedispatch import *
assert before == (config.trace_context(), dict(vars(jax.lax)), dict(vars(jax.extend.core.Primitive)))
assert not xla_bridge._backends
heavy = "flax optax scipy yaml tqdm huggingface_hub safetensors tokenizers matplotlib pygraphviz torch"
assert not {*heavy.split(), "jax.experimental.pallas"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-W", "error", "-c", "import jax.extend" + program], check=True)


def test_private_jax_names_are_kept_to_one_folder():
    files = [path for path in (ROOT / "tracedispatch").rglob("*.py") if "_jax" not in path.parts]
    assert files
    assert [path.name for path in files if re.search(r"\b(jax|flax)\._src", path.read_text())] == []


def test_the_params_of_jaxs_primitives_are_read_in_one_folder():
    files = [path for path in (ROOT / "tracedispatch").rglob("*.py") if "_jax" not in path.parts]
    reading = re.compile(r"\bparams(\[|\.get\(|\.pop\()")
    assert [path.name for path in files if reading.search(path.read_text())] == []


@pytest.mark.parametrize("version", [(0, 9, 2), (0, 12, 2), (1, 0, 0)])
def test_an_untested_jax_gets_one_warning(monkeypatch, version):
    monkeypatch.setattr(jax, "__version_info__", version)
    with pytest.warns(UserWarning, match="not tested with JAX .* works with JAX 0.10.2 to") as caught:
        versions.check()
    assert len(caught) == 1


@pytest.mark.parametrize("name", ["core.Literal", "interpreters.partial_eval._cached_abstract_eval"])
def test_a_missing_private_name_is_an_error_on_import(name):
    """The first is read on import, and the second only in a call."""
    program = f"import jax; jax.__version_info__ = (9, 0, 0); del jax._src.{name}; import tracedispatch"
    error = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    last = error.splitlines()[-1]
    assert re.match(rf"ImportError: .* lacks .*{name.rpartition('.')[2]}.* works with JAX 0.10.2 to", last)


def test_the_tested_versions_are_those_that_pip_installs():
    oldest, newest = (".".join(map(str, each)) for each in (versions.OLDEST, versions.NEWEST))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert f"jax>={oldest},<={newest}" in project["dependencies"]


@pytest.mark.outside
def test_the_wheel_runs_the_demo_in_a_clean_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACEDISPATCH_BUILT", str(build.LIBRARIES))  # so that the C++ is not compiled again

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)  # the sdist, and the wheel from that
    run(sys.executable, "-m", "venv", "clean")
    programs = tmp_path / "clean" / "bin"
    run(programs / "pip", "install", *tmp_path.glob("*.whl"), f"jax=={jax.__version__}")
    assert "lax::dot_general" in run(programs / "tracedispatch", "demo", "--steps", "2", "--tokens", "2")
    check = "import jax.numpy as jnp, tracedispatch as td\n"
    check += "(sort := td.jit(jnp.sort))(jnp.ones(999))\nassert 'by native_sort' in sort.explain()\n"
    check += "print(td.__file__, td.coverage(jnp.abs, jnp.ones(2), backend='numpy').kernels)"
    assert re.fullmatch(
        r".*clean.*site-packages.* \{'lax::abs': 1\}\n", run(programs / "python", "-c", check)
    )


def test_the_reference_is_what_the_docstrings_give():
    maker = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))
    assert maker["PAGE"].read_text() == maker["reference"](), "Run `make reference`."


@pytest.mark.parametrize(
    "page", [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_the_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        titles = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles]


PAGES = [
    path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in path.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs_and_prints_what_they_say(page, capsys):
    """A `text` block right after a `python` block is its output. `...` in it stands for any text."""
    if page.name == "from-torch.md":
        pytest.importorskip("torch", reason="needs PyTorch; run `make test-torch`")
    names = {"__name__": "__main__"}
    for code, output in re.findall(
        r"```python\n(.*?)```\s*(?:```text\n(.*?)```)?", page.read_text(), re.DOTALL
    ):
        exec(compile(code, "example.py", "exec"), names)
        printed = capsys.readouterr().out
        assert re.fullmatch(".*".join(map(re.escape, output.split("..."))), printed, re.DOTALL), printed
