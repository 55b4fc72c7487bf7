"""The row on the first call in a restarted process, with JAX's compilation cache on and warm.

Each call is made by a new process, which has imported everything and built its model before the clock starts.
"""

from __future__ import annotations

import functools
import os
import subprocess
import sys
import tempfile

import jax
from flax import nnx

from tracedispatch.bench.benchmark import OURS
from tracedispatch.bench.contenders import adamw, training_step
from tracedispatch.bench.runner import Contender, Contenders, Row
from tracedispatch.jit.compiled import jit
from tracedispatch.models.gpt2 import GPT2, Config, next_token_loss

GPT_TRAIN = Config(vocabulary=1024, positions=1024, width=256, layers=4, heads=4)
"""The model of the rows `gpt-prefill` and `gpt-train`."""
_JITS = {"nnx.jit": nnx.jit, OURS: jit}


def _make_first_call(name: str) -> None:
    """What a new process does. It makes its call when it gets a line, and prints the loss."""
    model = GPT2(GPT_TRAIN, nnx.Rngs(0))
    ids = jax.random.randint(jax.random.key(0), (2, GPT_TRAIN.positions + 1), 0, GPT_TRAIN.vocabulary)
    args = model, adamw(model), ids
    jax.block_until_ready(nnx.state(args[:2]))
    print("ready", flush=True)
    if sys.stdin.readline():
        loss = _JITS[name](training_step(next_token_loss, nnx.value_and_grad))(*args)  # type: ignore[operator]
        jax.block_until_ready(nnx.state(args[:2]))
        print(float(loss), flush=True)


class _Processes:
    """One waiting process for each contender. They use the CPU, since this one may hold the accelerator."""

    def __init__(self) -> None:
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._waiting: dict[str, subprocess.Popen[str]] = {}
        self._ending: list[subprocess.Popen[str]] = []

    def start(self) -> None:
        while self._ending:
            self._ending.pop().communicate()
        self._folder = self._folder or tempfile.TemporaryDirectory()
        settings = {
            "JAX_PLATFORMS": "cpu",
            "JAX_COMPILATION_CACHE_DIR": self._folder.name,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        for name in _JITS.keys() - self._waiting.keys():
            command, pipe = [sys.executable, "-m", __name__, name], subprocess.PIPE
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=os.environ | settings)
            _line_from(process)
            self._waiting[name] = process

    def call(self, name: str) -> float:
        self._ending.append(process := self._waiting.pop(name))
        print(file=process.stdin, flush=True)
        return float(_line_from(process))

    def contenders(self) -> Contenders:
        return {
            name: Contender(functools.partial(self.call, name), "ours" if name == OURS else "baseline")
            for name in _JITS
        }


def _line_from(process: subprocess.Popen[str]) -> str:
    if not (line := process.stdout and process.stdout.readline()):
        raise RuntimeError(f"The process that was to make a first call ended with status {process.wait()}.")
    return line


_processes = _Processes()
ROWS = (
    Row(
        "first-call-restart",
        "the first call of gpt-train in a new process on the CPU, with JAX's compilation cache warm",
        _processes.contenders,
        most_rounds=7,
        before=_processes.start,
    ),
)

if __name__ == "__main__":
    _make_first_call(sys.argv[1])
