"""Two of Python's functions refuse a symbolic size only because it is no int: `len` and `operator.index`.

When code that would cope with a symbol has met one, its module sees a form that lets symbols through, for as
long as it is recorded again. For any other value that form is the same.
"""

from __future__ import annotations

import operator
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from traceback import walk_tb
from types import SimpleNamespace
from typing import Any

from jax._src.lax import convolution

from tracedispatch._jax import core
from tracedispatch._jax.sizes import is_symbolic

_users: Counter[tuple[int, str]] = Counter()
_lock = threading.Lock()


def _length(value: Any) -> Any:
    is_open = isinstance(value, core.Tracer) and value.shape and is_symbolic(value.shape[0])
    return value.shape[0] if is_open else len(value)


def _index(value: Any) -> Any:
    return value if is_symbolic(value) else operator.index(value)


_FORMS = {"len": _length, "operator": SimpleNamespace(**vars(operator) | {"index": _index})}


class Shadow:
    def __init__(self, module: dict[str, Any], name: str) -> None:
        self.module, self.name, self.key = module, name, (id(module), name)

    @staticmethod
    def for_error(error: BaseException) -> Shadow | None:
        if str(error).startswith(
            "padding argument to conv_general_dilated"
        ):  # as in a strided one's gradient
            return Shadow(vars(convolution), "operator")
        if "'Size' object cannot be interpreted" not in str(error):
            return None
        *_, (frame, _) = walk_tb(error.__traceback__)
        is_builtin = "len" in frame.f_code.co_names and frame.f_globals.get("len", _length) is _length
        return Shadow(frame.f_globals, "len") if is_builtin else None


@contextmanager
def shadowing(shadows: Sequence[Shadow]) -> Iterator[None]:
    with _lock:
        for each in shadows:
            _users[each.key] += 1
            each.module[each.name] = _FORMS[each.name]
    try:
        yield
    finally:
        with _lock:
            for each in shadows:
                _users[each.key] -= 1
                if _users[each.key]:
                    continue
                del _users[each.key]
                if each.name == "len":
                    del each.module["len"]
                else:
                    each.module["operator"] = operator
