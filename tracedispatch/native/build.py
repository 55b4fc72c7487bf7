"""Compiling the kernels: one library for each instruction set of this kind of processor.

The build back end runs this file before the package is installed, so it imports only the standard library.
"""

from __future__ import annotations

import hashlib
import os
import platform
import shlex
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PACKAGE = Path(__file__).parent.parent
LIBRARIES = PACKAGE / "native" / "lib"

_AVX2 = ["-mavx2", "-mfma"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
_NARROW = [*_AVX512, "-mavx512bf16", "-mavx512vnni"]
_X86 = {
    "amx": [*_NARROW, "-mamx-tile", "-mamx-bf16"],
    "avx512": _AVX512,
    "avx512_bf16": _NARROW,  # the default on AMD's cores alone
    "avx2": _AVX2,
}
_MACHINE = platform.machine().lower()
BASELINE = "neon" if _MACHINE in ("aarch64", "arm64") else "portable"
"""The instruction set that every processor of this kind has."""
INSTRUCTION_SETS: dict[str, list[str]] = (_X86 if _MACHINE == "x86_64" else {}) | {BASELINE: []}
"""Each with its flags, the best first."""

# Never -ffast-math: the kernels keep NaNs and infinities, and one rounds by adding a large number.
_FLAGS = ["-std=c++17", "-O2", "-ffp-contract=fast", "-fPIC", "-fvisibility=hidden", "-pthread", "-Wno-psabi"]


class BuildError(RuntimeError):
    """There is no C++ compiler, or it failed."""


def file_names() -> dict[str, str]:
    """By instruction set. They hold a digest of the sources, so that a stale library is not loaded."""
    sources = sorted(path for pattern in ("*.cc", "*.h") for path in PACKAGE.rglob(pattern))
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:12]
    return {name: f"{name}-{_MACHINE}-{digest}.so" for name in INSTRUCTION_SETS}


def build(
    folder: Path, xla_headers: str, flags: Sequence[str] = (), names: Iterable[str] = INSTRUCTION_SETS
) -> None:
    """Put the libraries that `folder` lacks there, and remove those of other sources."""
    wanted = file_names()
    folder.mkdir(parents=True, exist_ok=True)
    for stale in (path for path in folder.glob("*.so") if path.name not in wanted.values()):
        stale.unlink()
    compiler = shlex.split(os.environ.get("CXX") or sysconfig.get_config_var("CXX") or "c++")
    common = [*compiler, *_FLAGS, *flags, f"-I{PACKAGE}", "-isystem", xla_headers]
    missing = (name for name in names if not (folder / wanted[name]).exists())
    if not (names := [name for name in missing if _knows(compiler, INSTRUCTION_SETS[name])]):
        return
    binding = PACKAGE / "native" / "binding.cc"
    kernels = [
        path.relative_to(PACKAGE).as_posix() for path in sorted(PACKAGE.rglob("*.cc")) if path != binding
    ]
    with tempfile.TemporaryDirectory(dir=folder) as work, ThreadPoolExecutor(os.cpu_count()) as pool:
        # As one file, since the standard headers take as long as a kernel.
        Path(work, "all.cc").write_text("".join(f'#include "{path}"\n' for path in kernels))
        jobs = [
            [*common, *INSTRUCTION_SETS[name], "-c", f"{work}/all.cc", "-o", f"{work}/{name}.o"]
            for name in names
        ]
        list(pool.map(_run, [*jobs, [*common, "-c", str(binding), "-o", f"{work}/binding.o"]]))
        for name in names:
            _run([*common, "-shared", f"{work}/binding.o", f"{work}/{name}.o", "-o", f"{work}/{name}"])
            os.replace(f"{work}/{name}", folder / wanted[name])


def _knows(compiler: Sequence[str], flags: Sequence[str]) -> bool:
    """An older compiler lacks the newer instruction sets, and builds the others."""
    try:
        _run([*compiler, *flags, "-x", "c++", "-fsyntax-only", os.devnull])
    except BuildError:
        if not flags:
            raise
        return False
    return True


def _run(command: Sequence[str]) -> None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"the C++ compiler {command[0]} cannot be run: {error.strerror}") from error
    if done.returncode:
        raise BuildError(f"the C++ compiler failed:\n{done.stderr[:4000]}")
