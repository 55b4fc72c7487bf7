"""`make notebooks` runs these with KEEP_OUTPUTS=1, which saves each notebook with its new outputs."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
# Something that each one's text says its outputs show.
SHOWN = {
    "tour": "nn::attention_backward",
    "modes": "('layers/2', 'backward')",
    "nan": "lax::div in layers/1 at In[1]:11 in the backward pass",
    "gradients": "[0. 0. 0.] [1. 2. 3.]",
    "dynamic": "recording for (batch, 3)",
    "precision": "loss 8.160, ' the code to the compiler.'",
    "memory": "added FLOPs",
    "shrinking": "times as fast as jax.jit",
    "pytorch": "model/layers/0",
    "sharding": "tensor parallelism",
    "tpu": "A time is an estimate",
}
MARKS = {
    "precision": [pytest.mark.hub],
    "shrinking": [pytest.mark.hub, pytest.mark.sweep],
    "memory": [pytest.mark.sweep],
    "pytorch": [pytest.mark.hub, pytest.mark.sweep],
}
# The folder of the virtual environment in which the Makefile installs what a notebook imports.
NEEDS = {"shrinking": "transformers", "pytorch": "pytorch"}


def outputs(notebook):
    return json.dumps([cell.get("outputs") for cell in notebook["cells"]])


@pytest.mark.outside
@pytest.mark.parametrize(
    "path",
    [pytest.param(p, marks=MARKS.get(p.stem, []), id=p.stem) for p in NOTEBOOKS],
)
def test_it_runs(path):
    import nbclient
    import nbformat

    notebook = nbformat.read(path, 4)
    folder = NEEDS.get(path.stem) and Path(sys.prefix, NEEDS[path.stem])
    if path.stem == "pytorch" and not folder.exists():
        pytest.skip("needs PyTorch; run `make notebooks`")
    env = os.environ | ({"PYTHONPATH": str(folder)} if folder else {})
    client = nbclient.NotebookClient(
        notebook, record_timing=False, resources={"metadata": {"path": path.parent}}
    )
    client.execute(env=env)
    if os.environ.get("KEEP_OUTPUTS"):
        for cell in notebook.cells[:]:  # download bars, and the libraries' notices about this machine
            cell.get("outputs", [])[:] = [o for o in cell.get("outputs", []) if o.get("name") != "stderr"]
        path.write_text(nbformat.writes(notebook).replace(f"{ROOT}{os.sep}", "") + "\n")
    assert SHOWN[path.stem] in outputs(notebook)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_is_saved_with_its_outputs_and_no_path_of_a_machine(path):
    saved = outputs(json.loads(path.read_text()))
    assert SHOWN[path.stem] in saved
    assert not re.findall(r"[\s(>\"]/\w+/\S+|\d+\.py:", saved.replace("gpt2.py", ""))
