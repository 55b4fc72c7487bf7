"""Python numbers and NumPy arrays among a recording's inputs, which keep their own arithmetic.

Under `jax.jit` such an argument is an array, and in eager code it is itself. Which holds is known only when
the function first does something that `jax.jit` refuses. Until then its arithmetic is recorded both ways, as
nodes and as operations on the host. From then on the recording is *exact*, and only the host's count.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tracedispatch._jax import core
from tracedispatch._jax.source import asking_frame, is_asked_by_jax
from tracedispatch.capture.control_flow.placeholders import Known, LazyArray
from tracedispatch.capture.control_flow.steps import HostOp, Slots, kind_of
from tracedispatch.capture.state.trust import is_traceable_module
from tracedispatch.capture.state.values import is_array, is_number
from tracedispatch.graph.nodes import Atom, Node, Var

_PLAIN = (bool, int, float, complex, str, type(None), type(...), type, np.generic, np.ndarray, np.dtype)
_REFUSALS = (OverflowError, TypeError, ValueError, IndexError, NotImplementedError, AttributeError)
_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()
_IN_PLACE = frozenset("fill sort put resize partition setflags byteswap".split())


class HostValue(LazyArray):
    """Stands for the value in a slot on the host."""

    __slots__ = ("from_argument", "has_array_methods", "slot")
    is_on_host = True
    slot: int
    from_argument: bool
    has_array_methods: bool

    @property
    def host(self) -> HostArithmetic:
        return self.recorder.host  # type: ignore[no-any-return]

    @property
    def is_dual(self) -> bool:
        return self.from_argument and not self.host.exact

    def as_array(self) -> Any:
        """The same value, with JAX's arithmetic."""
        return self.recorder.value(self.recorder.atom(self))

    @property
    def __jax_array__(self) -> Any:
        return self.as_array

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """What `isinstance` asks next. Libraries that are made for tracers get the truth."""
        frame = asking_frame()
        if is_traceable_module(frame.f_globals.get("__name__", ""), frame.f_code.co_filename):
            return HostValue
        return self.host.type_of(self)

    @property
    def dtype(self) -> Any:
        if self.has_array_methods and not is_asked_by_jax():
            value = self.host.values.get(self.slot)
            if not self.is_dual:
                return getattr(value, "dtype", self.aval.dtype)
            self.host.misled |= getattr(value, "dtype", None) != self.aval.dtype
        return self.aval.dtype

    @property
    def itemsize(self) -> int:
        self.host.misled |= self.is_dual
        value = None if self.is_dual else self.host.values.get(self.slot)
        return int(getattr(value, "dtype", self.aval.dtype).itemsize)

    @property
    def nbytes(self) -> int:
        return int(self.itemsize * self.size)

    @property
    def at(self) -> Any:
        self.host.as_arrays.update([self.has_array_methods] * (not is_asked_by_jax()))
        return self.as_array().at

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.recorder.leave(f"NumPy reads {core.describe(self.aval)}"):
            return super().__array__(*args, **kwargs)
        return np.asarray(self.host.values[self.slot]).__array__(*args, **kwargs)

    def __hash__(self) -> int:
        is_refused = is_asked_by_jax() and not self.recorder.runs_python
        if is_refused or not self.recorder.leave(f"hash() reads {core.describe(self.aval)}"):
            raise TypeError("unhashable type: 'LazyArray'")
        return hash(self.host.values[self.slot])

    def __iter__(self) -> Iterator[Any]:
        if is_asked_by_jax() or self.is_dual or not self.aval.shape:
            self.host.misled |= self.is_dual and bool(self.aval.shape)
            return iter(self.as_array())
        item = lambda index: self.host.apply(operator.getitem, (self, index), {}, False)
        return map(item, range(self.aval.shape[0]))


def _forward(name: str, fn: Callable[..., Any], *, needs_array: bool = False, edits: bool = False) -> Any:
    def method(self: HostValue, /, *args: Any, **kwargs: Any) -> Any:
        from_jax = is_asked_by_jax()
        if from_jax or (needs_array and not self.has_array_methods):
            self.host.as_arrays.update([False] * (not from_jax))
            return fn(*_mapped(_as_array, (self, *args)), **_mapped(_as_array, kwargs))
        changes = (edits and self.has_array_methods and bool(self.aval.shape)) or kwargs.get(
            "out"
        ) is not None
        return self.host.apply(fn, (self, *args), kwargs, changes)

    method.__name__ = name
    return method


def _as_array(value: Any) -> Any:
    return value.as_array() if type(value) is HostValue else value


def _define_operators() -> None:
    def define(name: str, fn: Callable[..., Any], **options: bool) -> None:
        setattr(HostValue, name, _forward(name, fn, **options))

    for name in _BINARY:
        fn = getattr(operator, f"__{name}__")
        define(f"__{name}__", fn)
        define(f"__r{name}__", lambda x, y, fn=fn: fn(y, x))
        define(f"__i{name}__", getattr(operator, f"__i{name}__"), edits=True)
    for name in "eq ne lt le gt ge neg pos abs invert".split():
        define(f"__{name}__", getattr(operator, f"__{name}__"))
    define("__round__", round)
    define("__divmod__", divmod)
    define("__rdivmod__", lambda x, y: divmod(y, x))
    define("__copy__", copy.copy)
    HostValue.__deepcopy__ = lambda self, memo: self.host.apply(copy.deepcopy, (self,), {}, False)
    define("__getitem__", operator.getitem, needs_array=True)
    define("__setitem__", operator.setitem, edits=True)
    for name in {*dir(np.ndarray), *dir(int), *dir(float)} - {"dtype", "shape", "ndim", "size", "device"}:
        member = getattr(np.ndarray, name, None)
        needs_array = not hasattr(int, name) and not hasattr(float, name)
        if name in ("T", "mT", "real", "imag"):
            setattr(
                HostValue, name, property(_forward(name, operator.attrgetter(name), needs_array=needs_array))
            )
        elif not name.startswith("_") and callable(
            member or getattr(int, name, None) or getattr(float, name, None)
        ):
            call = lambda x, /, *args, _name=name, **kwargs: getattr(x, _name)(*args, **kwargs)
            define(name, call, needs_array=needs_array, edits=name in _IN_PLACE)


_define_operators()


def _mapped(fn: Callable[[Any], Any], value: Any) -> Any:
    cls = type(value)
    if cls is tuple or cls is list:
        return cls([_mapped(fn, item) for item in value])
    if cls is dict:
        return {key: _mapped(fn, item) for key, item in value.items()}
    return slice(*_mapped(fn, (value.start, value.stop, value.step))) if cls is slice else fn(value)


class _Slot(NamedTuple):
    number: int


class _Dual(NamedTuple):
    op: HostOp
    result: Atom
    nodes: list[Node]
    edits: bool


def is_host_value(value: Any) -> bool:
    """Whether it is a Python or NumPy number, or a NumPy array of them."""
    if isinstance(value, np.ndarray):
        return type(value) is np.ndarray and value.dtype.kind in "biufcV"
    return type(value) in (bool, int, float, complex) or (isinstance(value, np.generic) and is_number(value))


def _type_of(value: Any) -> Any:
    return core.typeof(
        0 if type(value) is int else value
    )  # which may be too large for JAX, and never reach it


class HostArithmetic:
    """The host's part of one recording."""

    def __init__(self, recorder: Any, *, exact: bool) -> None:
        self._recorder = recorder
        self.exact = exact
        self.careful = False
        """Whether the run may do what cannot be undone, so that it cannot be begun again."""
        self.misled = False
        """Whether the function has been told something that is untrue in eager code."""
        self.told_types = self.hid_types = self.asked_for_bool = False
        self.edited = False
        self.as_arrays: set[bool] = set()
        """What the function takes for JAX arrays: NumPy's (True), or Python's numbers (False)."""
        self.values: Slots = {}
        self.tape: list[HostOp] = []
        """The operations since the last guard."""
        self.results: list[Known] = []
        self._inputs: list[Known] = []
        self._duals: list[_Dual] = []
        self._count = 1

    def input(self, known: Known, *, from_argument: bool) -> HostValue:
        self.values[known.slot] = known.value
        self._inputs.append(known)
        return self._stand_in(
            known, known.slot, from_argument, type(known.value) not in (int, float, complex)
        )

    def _stand_in(self, atom: Atom, slot: int, from_argument: bool, has_array_methods: bool) -> HostValue:
        value = HostValue(self._recorder.scope, atom)
        value.slot, value.from_argument, value.has_array_methods = slot, from_argument, has_array_methods
        self._recorder.hand_out(value)
        return value

    def type_of(self, value: HostValue) -> type:
        self.asked_for_bool |= type(self.values.get(value.slot)) is bool
        if value.is_dual and not (self.careful and value.slot in self.values):
            self.misled = self.hid_types = True
            return HostValue
        self.told_types |= value.is_dual
        return type(self.values[value.slot])

    def apply(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], edits: bool
    ) -> Any:
        recorder, operands = self._recorder, []  # type: ignore[var-annotated]
        _mapped(operands.append, (args, kwargs))
        own = [each for each in operands if type(each) is HostValue and each.host is self]
        others = [each for each in operands if not any(each is value for value in own)]
        traced = lambda: fn(*_mapped(_as_array, args), **_mapped(_as_array, kwargs))
        if any(is_array(each) and not isinstance(each, np.ndarray) for each in others):
            is_dual = any(value.is_dual for value in own)
            reads = edits or fn is operator.getitem  # NumPy then reads the JAX array
            if not reads or (is_dual and fn is not operator.setitem):
                self.misled |= reads
                return traced()
        is_plain = all(isinstance(each, _PLAIN) for each in others)

        def mark(value: Any) -> Any:
            if any(value is each for each in own):
                return _Slot(value.slot)
            return value.copy() if type(value) is np.ndarray and not recorder.runs_python else value

        given, named = _mapped(mark, (args, kwargs))

        def compute(slots: Slots) -> Any:
            fill = lambda value: slots[value.number] if type(value) is _Slot else value
            return fn(*_mapped(fill, given), **_mapped(fill, named))

        refusal = None
        if any(value.is_dual for value in own):
            try:
                out = self._record_both(traced, compute, own, edits, is_plain)
                if not self.exact:
                    return out
            except _REFUSALS as error:
                refusal = error
                recorder.refuse()
        if (edits or not is_plain) and not recorder.leave(
            "it edits a NumPy array" if edits else "Python reads a number"
        ):
            return traced()
        try:
            value = compute(self.values)
        except _REFUSALS:
            if refusal is not None:
                raise refusal from None
            recorder.leave("its arithmetic on Python numbers raised an error")
            raise
        if recorder.runs_python or recorder.closed:
            return value
        if not is_host_value(value):
            return value if recorder.leave(f"Python reads {core.describe(own[0].aval)}") else traced()
        known = self._keep(HostOp(self._next_slot(), compute), value)
        from_argument = any(each.from_argument for each in own)
        return self._stand_in(known, known.slot, from_argument, isinstance(value, (np.ndarray, np.generic)))

    def _next_slot(self) -> int:
        self._count += 1
        return -self._count

    def _keep(self, op: HostOp, value: Any) -> Known:
        self.values[op.slot] = value
        self.tape.append(op._replace(kind=kind_of(value)))
        self.results.append(Known(_type_of(value), value, op.slot))
        return self.results[-1]

    def _record_both(
        self, traced: Callable[[], Any], compute: Any, own: list[HostValue], edits: bool, is_plain: bool
    ) -> Any:
        recorder = self._recorder
        start = len(recorder.nodes)
        # In a loop's body the result would be JAX's own tracer, with nothing on the host beside it.
        hoisted = self.careful and any(map(core.is_staging, core.ancestors(core.current_trace())))
        with core.set_current_trace(recorder.scope if hoisted else core.current_trace()):
            out = traced()
        if self.exact or not (is_plain and recorder.owns(out) and isinstance(out.atom, Var)):
            self.misled |= not self.exact
            return out
        op = HostOp(self._next_slot(), compute)
        self._duals.append(_Dual(op, out.atom, recorder.nodes[start:], edits))
        return self._stand_in(out.atom, op.slot, True, any(each.has_array_methods for each in own))

    def make_exact(self, held: list[LazyArray], *, may_cast: bool) -> bool:
        """Put the host's results in the place of the nodes'. False if later nodes need other types."""
        self.exact, duals, self._duals = True, self._duals, []
        self.edited = any(dual.edits for dual in duals)
        if self.edited and not may_cast:
            return False
        if self.edited:
            self.detach()
        dropped = {node for dual in duals for node in dual.nodes}
        nodes = [node for node in self._recorder.nodes if node not in dropped]
        used = {atom for node in nodes for atom in node.inputs}
        used.update(each.atom for each in held if type(each) is not HostValue)
        by_slot: dict[int, Known] = {}
        by_atom: dict[Atom, Known] = {}
        for op, var, made, _ in duals:
            try:
                value = op.compute(self.values)
            except _REFUSALS:
                return False
            if not is_host_value(value):
                if made and var in used:
                    return False
                continue
            known = by_slot[op.slot] = self._keep(op, value)
            known.value = value.copy() if self.edited and type(value) is np.ndarray else value
            if made and var in used:
                if (known.aval.dtype, known.aval.shape) != (var.aval.dtype, var.aval.shape):
                    return False
                if known.aval != var.aval and not may_cast:
                    return False
                by_atom[var] = (
                    known
                    if known.aval == var.aval
                    else Known(var.aval, core.constant(value, var.aval), op.slot)
                )
        for node in nodes:
            node.inputs = tuple(by_atom.get(atom, atom) for atom in node.inputs)
        for each in held:
            new = by_slot.get(each.slot) if type(each) is HostValue else by_atom.get(each.atom)
            if new is not None:
                each.atom, each.aval = new, new.aval
        self._recorder.nodes[:] = nodes
        return True

    def detach(self) -> None:
        """Give the waiting nodes copies of the NumPy arrays, which Python may edit from here on."""
        for known in (*self._inputs, *self.results):
            if type(known.value) is np.ndarray and known.value is self.values[known.slot]:
                known.value = known.value.copy()
