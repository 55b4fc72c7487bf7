import subprocess
import sys
from pathlib import Path

import pytest

from tracedispatch.backends.codegen import generate
from tracedispatch.backends.codegen.reader import read_backend_file
from tracedispatch.cli import main

BUILT_IN = Path(generate.__file__).parent.parent
HEAD = "backend: toy\ncpp_namespace: toy_backend\n"
CLEAN = HEAD + "supported:\n  - tanh\n  - dot_general\n  - not\nautograd:\n  - softmax\n"
EVERY_KEY = """\
backend: Toy
cpp_namespace: at::toy
class_name: ToyOps
supported: [add.Tensor, add.out, cat, sort.stable, "lax::iota", native_layer_norm, "lax::fft"]
autograd: [_softmax, scale]
full_codegen: [abs, gelu, add.Scalar]
ir_gen: [silu]
symint: [cat]
non_native:
  - func: scale(Tensor x, Tensor? from=None, float by=2.0, str lambda='a') -> Tensor
use_out_as_primary: true
device_guard: true
extra_headers: |
  import os.path
  #include <torch/extension.h>
"""


@pytest.fixture
def run(tmp_path, capsys):
    def run(text, *options):
        (tmp_path / "toy.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        status = main(
            ["gen-backend", "-s", str(tmp_path / "toy.yaml"), "-o", str(tmp_path / "out"), *options]
        )
        return status, capsys.readouterr().err

    return run


def written(tmp_path):
    return {path.name: path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["numpy", "pallas"])
def test_the_committed_modules_are_not_stale(name, tmp_path):
    folder = BUILT_IN / name
    for path, text in generate.modules(read_backend_file(folder / f"{name}.yaml")).items():
        assert (folder / path.name).read_text() == text, "Run `make backends`."
    options = ["-s", str(folder / f"{name}.yaml"), "-o", str(tmp_path), "--dry_run"]
    assert main(["gen-backend", *options, "--impl_path", str(folder / "kernels.py")]) == 0


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        b"\xfe\xff" + CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n"),
        "# für später\n---\n" + CLEAN.replace("\n", "   # why\n\n"),
        "autograd: ['nn::softmax']\nsupported: [ \"not\" , ' tanh ', dot_general, tanh, lax::tanh,]\n" + HEAD,
        CLEAN.replace("cpp_namespace: ", "namespace  :   ") + "symint:\nfull_codegen: []\nhost: no\n",
    ],
)
def test_a_file_as_people_save_it_gives_the_same_modules(run, tmp_path, saved):
    assert run(saved) == (0, "")
    got = written(tmp_path)
    assert run(CLEAN) == (0, "") and written(tmp_path) == got


BOMB = "a: &a [x, x, x, x]\n" + "".join(
    f"{b}: &{b} [{f'*{a},' * 9}]\n" for a, b in zip("abcdefghi", "bcdefghij")
)
BAD = [
    ("", 1, "must be a mapping"),
    ("- add\n", 1, "must be a mapping"),
    ("backend: toy\n", 1, "cpp_namespace (or namespace) is missing"),
    ("namespace: toy\nbackend:\n", 1, "backend is missing"),
    (HEAD + "suported: []\n", 3, "Did you mean supported?"),
    (HEAD + "namespace: other\n", 3, "repeated, after line 2"),
    (HEAD + "supported: add\n", 3, "must be a list, not text"),
    (HEAD + "supported:\n  - add\n  - {a: b}\n", 5, "must be text, not a mapping"),
    (HEAD + "device_guard: 3\n", 3, "must be true or false, not a number"),
    (HEAD + "supported:\n  - tanh\n  - sofmax\n", 5, "unknown operator 'sofmax'. The nearest: nn::softmax"),
    (HEAD + "supported: [scan]\n", 3, "gets the operators in its body"),
    (
        HEAD + "supported: [add.Tensor]\nautograd: [add.out]\n",
        4,
        "under both autograd and supported (line 3)",
    ),
    (HEAD + "supported: [sigmoid]\nautograd: [logistic]\n", 4, "under both"),
    (HEAD + "symint: [add]\n", 3, "must be under supported"),
    ("backend: CPU\nnamespace: mine\n", 1, "exists already"),
    ("backend: numpy\nnamespace: mine\n", 1, "exists already"),
    (HEAD + "supported: [add\nautograd: x: y\n", 4, "not valid YAML"),
    (HEAD + "---\n" + HEAD, 3, "not valid YAML"),
    (HEAD.encode() + b"# caf\xe9\n", 3, "not text in UTF-8"),
    (HEAD + "supported: !!python/object/apply:os.getcwd []\n", 3, "a value tagged"),
    (HEAD + "supported: " + "[" * 100, 3, "nested more than"),
    (HEAD + "supported: " + "[" * 100_000, 3, "nest"),  # some builds of libyaml stop it themselves
    (BOMB, 6, "counting those that aliases stand for"),
    (HEAD + "supported: &a [*a]\n", 3, "alias within"),
    (HEAD + "class_name: 'A: pass; import os'\n", 3, "letters, digits and underscores"),
    ("backend: toy\nnamespace: ../up\n", 2, "letters, digits and underscores"),
    ("backend: toy\nnamespace: json\n", 2, "the name of something else"),
    (HEAD + "extra_headers: ['os; print(1)']\n", 3, "names of modules"),
    (HEAD + "non_native:\n  - func: f(Tensor x -> Tensor\n", 4, "Expected"),
    (HEAD + "non_native:\n  - func: f(Tensor(a!) x) -> Tensor\n", 4, "mutates"),
    (
        HEAD + "supported: [lax::add]\nnon_native:\n  - func: add(Tensor x) -> Tensor\n",
        5,
        "share the method add",
    ),
    (HEAD + "use_out_as_primary: true\nhost: false\n", 4, "needs host kernels"),
]


@pytest.mark.parametrize(("text", "line", "cause"), BAD, ids=range(len(BAD)))
def test_a_bad_file_gets_its_line_and_cause(run, tmp_path, text, line, cause):
    status, message = run(text)
    assert status == 2 and not (tmp_path / "out").exists()
    assert any(
        f"toy.yaml:{line}: " in each and cause.lower() in each.lower() for each in message.splitlines()
    )


def test_a_huge_or_missing_file_and_a_folder_that_cannot_be_written(run, tmp_path):
    assert "larger than 5 MB" in run(HEAD + "#" * 5_000_000)[1]
    assert "cannot be read" in run(CLEAN, "-s", str(tmp_path / "none.yaml"))[1]
    assert "cannot write to" in run(CLEAN, "-o", str(tmp_path / "toy.yaml"))[1]


def test_pytorchs_names(run, tmp_path):
    text = (
        HEAD
        + "supported: [add.Tensor, max, maximum, max.dim, gather, div.Tensor_mode, add_.Tensor, mean.dim]\n"
    )
    status, message = run(text)
    assert status == 2 and message.count("unknown operator '") == 4
    assert run(text, "--skip-unknown")[0] == 0
    kernels = lambda: [k.op for k in read_backend_file(tmp_path / "toy.yaml", skip_unknown=True).kernels]
    assert kernels() == ["lax::add", "lax::max", "lax::reduce_max", "nn::mean"]
    run(HEAD + "supported: [max, gather]\n")
    assert kernels() == ["lax::gather", "lax::max"]


def test_nothing_of_the_users_is_overwritten(run, tmp_path):
    assert run(CLEAN, "--dry-run") == (0, "") and not written(tmp_path)
    assert run(HEAD + "autograd: [softmax]\n", "--dry-run", "False") == (0, "")
    package = tmp_path / "out/toy_backend"
    (package / "kernels.py").write_text("mine")
    assert run(CLEAN, "--register", "call") == (0, "") and written(tmp_path)["kernels.py"] == b"mine"
    assert not written(tmp_path)["__init__.py"].endswith(b"\nregister()\n")
    (package / "interface.py").write_text("mine too")
    before = written(tmp_path)
    assert "not a generated file" in run(CLEAN)[1] and written(tmp_path) == before


def test_every_fault_of_an_implementation_is_reported_at_once(run, tmp_path):
    (path := tmp_path / "kernels.py").write_text(
        "raise SystemExit('never run')\n"
        "class Base:\n"
        "    def sin(self, x, **params): ...\n"
        "class Kernels(Base, ToyNativeFunctions):\n"
        "    def add(self, x, **params): ...\n"
        "    def tanh(self, x): ...\n"
        "    def softmax(self, x, dim): ...\n"
        "    def neg(self, x, y, **params): ...\n"
        "    def cos(self, x, **params): return NotImplemented\n"
        "    @staticmethod\n"
        "    def gelu(x, approximate): ...\n"
    )
    status, message = run(
        HEAD + "supported: [sin, add, tanh, softmax, neg, cos, gelu, exp]\n", "--impl-path", str(path)
    )
    assert status == 2 and not written(tmp_path)
    assert [line.partition("kernels.py:")[2].partition(". Exp")[0] for line in message.splitlines()[1:]] == [
        "5: add takes too few arrays",
        "9: cos is still the starter's stub",
        "4: exp is missing",
        "8: neg needs y, which it will not get",
        "7: softmax does not take axis",
        "6: tanh does not take **params",
    ]
    assert "Expected: def softmax(self, x: Array, /, *, axis: int) -> Array:" in message


def test_text_stays_text(run, tmp_path):
    default = '\'""" + str(1 / 0) + """\''
    assert run(f"{HEAD}non_native:\n  - func: >-\n      f(Tensor x, str s={default}) -> Tensor\n") == (0, "")
    show = "import toy_backend, tracedispatch as td; print(td.ops.toy_backend.f.schema.arguments[1].default)"
    shown = subprocess.run([sys.executable, "-c", show], cwd=tmp_path / "out", capture_output=True, text=True)
    assert "1 / 0" in shown.stdout


@pytest.mark.outside
def test_the_output_is_clean_under_ruff_and_mypy(run, tmp_path):
    for text in (EVERY_KEY, CLEAN, "backend: bare\nnamespace: bare\n"):
        assert run(text)[0] == 0
    root = BUILT_IN.parent.parent
    for command in (
        ["ruff", "check", "--no-cache", "--isolated", "--select", "E,F,W,I,B,UP,SIM,RUF"],
        ["ruff", "format", "--no-cache", "--isolated", "--diff"],
        ["mypy", "--strict", "--follow-imports=silent", f"--cache-dir={tmp_path}/cache", "--config-file="],
    ):
        packages = [str(tmp_path / "out" / name) for name in ("at_toy", "toy_backend", "bare")]
        subprocess.run([sys.executable, "-m", *command, *packages], check=True, cwd=root)
