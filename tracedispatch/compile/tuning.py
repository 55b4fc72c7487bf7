"""Checking and timing an operator's kernels on the device, and remembering the outcome.

Under `tune=True` the quickest of all kernels is chosen. By default only the kernels that were written for
devices on which we could not measure them are tried, each against the decomposition, before their first use.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
import platform
import threading
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tracedispatch._jax import core
from tracedispatch._jax.compiler import memory_of
from tracedispatch._jax.core import Aval
from tracedispatch._jax.distributed import agreed
from tracedispatch._util.agreement import difference
from tracedispatch._util.files import write_at_once
from tracedispatch._util.timing import time_alternately
from tracedispatch.dispatch.backend import LeftOut
from tracedispatch.dispatch.kernel_selection import implemented, insisting, is_worthwhile, run_entry
from tracedispatch.dispatch.keys import Key, backend_for
from tracedispatch.dispatch.operator import DefinedOperator, Operator, Params
from tracedispatch.dispatch.table import Registration
from tracedispatch.dispatch.traits import traits_of
from tracedispatch.display.units import duration

FORMAT = 1
_ROUNDS = 7
_MARGIN = 1.03  # by which a kernel must beat the plain lowering
_lock = threading.RLock()


class TuningWarning(UserWarning):
    """A kernel failed or gave a wrong answer, or the file of choices could not be used."""


def choices_file() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tracedispatch"
    return Path(os.environ.get("TRACEDISPATCH_CACHE_DIR") or cache) / f"tuning-v{FORMAT}.json"


class _Verdict(NamedTuple):
    name: str
    """The quickest of the kernels that are right, or "decomposition"."""
    reason: str = ""
    """For the decomposition: why no kernel is used."""


def _load(path: Path, warn: bool) -> dict[str, _Verdict]:
    try:
        stored = json.loads(path.read_bytes())
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            raise ValueError(f"its format is not {FORMAT}")
        choices, reasons = tables = stored.get("choices"), stored.get("reasons", {})
        if not all(
            isinstance(each, dict) and all(isinstance(x, str) for x in each.values()) for each in tables
        ):
            raise ValueError("it has no table of choices")
        return {key: _Verdict(name, reasons.get(key, "")) for key, name in choices.items()}  # type: ignore[union-attr]
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        if warn:
            warnings.warn(f"{path} is ignored, and tuning starts anew: {error}", TuningWarning, stacklevel=2)
        return {}


@functools.cache
def _known(path: Path) -> dict[str, _Verdict]:
    return _load(path, warn=True)


def _store(path: Path, key: str, verdict: _Verdict) -> None:
    """Other processes see the old file or the new one, and what they have added is kept."""
    _known(path)[key] = verdict
    verdicts = (_load(path, warn=False) | {key: verdict}).items()
    choices = {call: each.name for call, each in verdicts}
    reasons = {call: each.reason for call, each in verdicts if each.reason}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_at_once(path, json.dumps({"format": FORMAT, "choices": choices, "reasons": reasons}, indent=1))
    except OSError as error:
        warnings.warn(f"The tuning choices last only for this process: {error}", TuningWarning, stacklevel=2)


def tuned(
    device: Any, op: Operator, args: Sequence[Any], params: Params, entries: Sequence[Registration]
) -> Registration | None:
    """The quickest of a call's kernels and its decomposition. None if there is nothing to choose."""
    named = _contenders(entries)
    return named[verdict.name] if (verdict := _verdict(device, op, args, params, named)) else None


def check_on_device(
    kernel: Callable[..., Any], backend: Key, op: Operator, args: Sequence[Any], params: Params
) -> None:
    """Raise `LeftOut` unless `kernel` is right and quicker than the decomposition for this form of call.

    It passes unchecked if this machine has no such device, since the program cannot run here then.
    """
    if is_worthwhile(False) or (device := local_device(backend)) is None:
        return
    entries = [entry for entry in implemented(op, backend) if entry.fn is kernel or entry.kind != "kernel"]
    verdict = _verdict(device, op, args, params, _contenders(entries))
    if verdict is None or verdict.name == "decomposition":
        raise LeftOut(verdict.reason if verdict and verdict.reason else "it could not be checked")


def local_device(backend: Key) -> Any:
    return next((each for each in jax.local_devices() if backend_for(each.platform) is backend), None)


def _contenders(entries: Sequence[Registration]) -> dict[str, Registration]:
    """The kernels by name, the last to be tried first, and then the decomposition."""
    named = {entry.name: entry for entry in reversed(entries) if entry.kind == "kernel"}
    plain = next((entry for entry in entries if entry.kind == "decomposition"), None)
    return named if plain is None else named | {"decomposition": plain}


def _verdict(
    device: Any, op: Operator, args: Sequence[Any], params: Params, named: dict[str, Registration]
) -> _Verdict | None:
    """The stored verdict on a call, or else a new one. All processes of a job get the same."""
    if "decomposition" not in named or len(named) == 1 or not isinstance(op, DefinedOperator):
        return None
    arrays, packed = op.pack(args, params)
    avals = [core.typeof(array) for array in arrays]
    if not all(map(_can_be_made_up, avals)):
        return None
    kernels = [entry for entry in reversed(named.values()) if entry.kind == "kernel"]
    form = f"{op.name}({', '.join([*map(core.describe, avals), *(f'{k}={v}' for k, v in packed.items())])})"
    machine = f"{device.device_kind} {platform.machine()} x{os.cpu_count()}"
    call, path = f"{machine} | JAX {jax.__version__} | {form} | ", choices_file()
    names = ", ".join(entry.name for entry in kernels)

    def declines(entry: Registration) -> bool:
        return not jax.eval_shape(functools.partial(_results, entry, op, packed), *avals)

    def decide() -> _Verdict | None:
        if (stored := _known(path).get(call + names)) and stored.name in named:
            return stored
        # A choice among fewer kernels stands for as long as none of the newer ones would take the call.
        for earlier, stored in _known(path).items():
            if earlier.startswith(call) and stored.name in named:
                timed = earlier.removeprefix(call).split(", ")
                if all(entry.name in timed or (entry.is_shipped and declines(entry)) for entry in kernels):
                    return stored
        if (verdict := _quickest(device, op, avals, packed, named)) is None:
            message = f"{op.name} is not tuned: its decomposition, which checks the kernels, has no room."
            warnings.warn(message, TuningWarning, stacklevel=2)
        else:
            _store(path, call + names, verdict)
        return verdict

    topic = hashlib.sha256(f"{device.device_kind} | {form} | {names}".encode()).hexdigest()
    with _lock, core.set_current_trace(core.eval_trace), jax.default_device(device), insisting():
        found = json.loads(agreed(f"tracedispatch/tuning/{topic}", lambda: json.dumps(decide())))
    return found and _Verdict(*found)


def _results(entry: Registration, op: Operator, packed: Params, *arrays: Any) -> list[Any]:
    """None at all if it declines."""
    out = run_entry(entry, op, *op.unpack(arrays, packed))
    return [] if out is NotImplemented else jax.tree.leaves(out)


def _can_be_made_up(aval: Aval) -> bool:
    sized = core.is_array_type(aval) and all(isinstance(size, int) for size in aval.shape)
    return sized and isinstance(aval.dtype, np.dtype) and not core.is_partitioned(aval)


def _made_up(avals: Sequence[Aval]) -> list[Any]:
    random = np.random.default_rng(0)
    made_up = lambda a: random.uniform(-1, 1, a.shape) if core.is_inexact(a) else random.random(a.shape) < 0.9
    return [jnp.asarray(made_up(aval), aval.dtype) for aval in avals]


def _room_on(device: Any) -> int:
    """The bytes that a call may take: what an accelerator has free, or half of the host's."""
    if limit := (stats := device.memory_stats() or {}).get("bytes_limit"):
        return int(limit - stats.get("bytes_in_use", 0))
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2 if hasattr(os, "sysconf") else 2**33


def _has_room(device: Any, plain: Any, avals: Sequence[Any]) -> bool:
    try:
        return memory_of(plain.lower(*avals).compile()).peak <= _room_on(device)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return False


def _shortened(device: Any, plain: Any, avals: Sequence[Aval]) -> Sequence[Aval] | None:
    """The types with their longest axes halved until the decomposition has room."""
    while (longest := max((size for aval in avals for size in aval.shape), default=0)) > 1:
        avals = [a.update(shape=tuple(n // 2 if n == longest else n for n in a.shape)) for a in avals]
        try:
            plain.eval_shape(*avals)
        except (TypeError, ValueError):  # its params have the sizes too
            return None
        if _has_room(device, plain, avals):
            return avals
    return None


def _quickest(
    device: Any, op: Operator, avals: Sequence[Aval], packed: Params, named: dict[str, Registration]
) -> _Verdict | None:
    """None if the decomposition has no room at any size, so that no kernel can be checked."""
    compiled = {name: jax.jit(functools.partial(_results, x, op, packed)) for name, x in named.items()}
    plain = compiled.pop("decomposition")
    is_whole = _has_room(device, plain, avals)
    if trial_inputs := traits_of(op.name).trial_inputs:
        cases, arrays = [*trial_inputs(avals, packed, True)], next(iter(trial_inputs(avals, packed, False)))
    elif (types := avals if is_whole else _shortened(device, plain, avals)) is not None:
        cases = [_made_up(types)]
        arrays = cases[0] if is_whole else _made_up(avals)
    else:
        return None
    expected = [plain(*case) for case in cases]
    # Accelerators round the operands of a float32 matmul to fewer bits by default.
    is_coarse = device.platform != "cpu" or any(core.is_inexact(x) and x.dtype.itemsize < 4 for x in avals)
    agrees = functools.partial(_agrees, is_coarse)
    contenders = {"decomposition": functools.partial(plain, *arrays)} if is_whole else {}
    fault = "it does not take this call"
    for name, kernel in compiled.items():
        try:
            if not jax.block_until_ready(kernel(*arrays)):
                continue
            got = (kernel(*case) for case in cases)
            if all(len(one) == len(two) and all(map(agrees, one, two)) for one, two in zip(got, expected)):
                contenders[name] = functools.partial(kernel, *arrays)
                continue
            fault = "is wrong"
        except Exception as error:  # a device's compiler or library may refuse a call in any way
            fault = f"cannot run here ({str(error).partition(chr(10))[0]})"
        warnings.warn(
            f"The kernel {name} of {op.name} {fault}, so it is not used.", TuningWarning, stacklevel=2
        )
        fault = f"it {fault}"
    if not contenders.keys() - {"decomposition"}:
        return _Verdict("decomposition", fault)
    seconds = {name: timing.median for name, timing in time_alternately(contenders, _ROUNDS).items()}
    without = seconds.pop("decomposition", float("inf"))
    if seconds[quickest := min(seconds, key=seconds.__getitem__)] * _MARGIN < without:
        return _Verdict(quickest)
    return _Verdict("decomposition", f"it takes {duration(seconds[quickest])}, against {duration(without)}")


def _agrees(is_coarse: bool, got: Any, expected: Any) -> bool:
    tolerance = 3e-2 if is_coarse or expected.dtype.itemsize < 4 else 1e-4
    return got.dtype == expected.dtype and not difference(got, expected, tolerance)
