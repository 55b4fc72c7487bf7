"""Build the kernels with the sanitizers in a folder, and test them. Further arguments go to pytest."""

import os
import subprocess
import sys
from pathlib import Path

import jax

from tracedispatch.native import build, calls

FLAGS = ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-DTD_SANITIZED"]


def runtime(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    os.environ["CXX"] = "g++"
    build.build(folder, jax.ffi.include_dir(), FLAGS, calls.available())
    settings = {
        "SANITIZED_KERNELS": str(folder),
        # Python was not built with the sanitizer, which must be loaded first, and C++'s exceptions with it.
        "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        # Python and XLA leak at exit, and XLA has an `operator delete` of its own.
        "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0:malloc_context_size=0",
    }
    tests = Path(__file__).with_name("test_native_kernels.py")
    sys.exit(
        subprocess.call([sys.executable, "-m", "pytest", tests, *sys.argv[2:]], env=os.environ | settings)
    )
