import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def test_importing_changes_nothing_in_jax_and_loads_nothing_heavy():
    program = """
import sys, jax
from jax._src import config, xla_bridge
before = config.trace_context(), dict(vars(jax.lax)), dict(vars(jax.extend.core.Primitive))
import tracedispatch
assert before == (config.trace_context(), dict(vars(jax.lax)), dict(vars(jax.extend.core.Primitive)))
assert not xla_bridge._backends
assert not {"flax", "optax", "huggingface_hub", "safetensors", "tokenizers", "tqdm"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", "import jax.extend" + program], check=True)


def test_private_jax_names_are_kept_to_one_folder():
    files = [path for path in (ROOT / "tracedispatch").rglob("*.py") if "_jax" not in path.parts]
    assert files
    assert [path.name for path in files if re.search(r"\b(jax|flax)\._src", path.read_text())] == []


PAGES = [
    path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in path.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs_and_prints_what_they_say(page, capsys):
    """A `text` block right after a `python` block is its output. `...` in it stands for any text."""
    names = {"__name__": "__main__"}
    for code, output in re.findall(
        r"```python\n(.*?)```\s*(?:```text\n(.*?)```)?", page.read_text(), re.DOTALL
    ):
        exec(compile(code, "example.py", "exec"), names)
        printed = capsys.readouterr().out
        assert re.fullmatch(".*".join(map(re.escape, output.split("..."))), printed, re.DOTALL), printed
