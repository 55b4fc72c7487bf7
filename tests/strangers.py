"""Code that the product has never heard of, in Python and in C, and tools that may run beside it."""

import contextlib
import cProfile
import importlib.util
import io
import pdb
import subprocess
import sys
import sysconfig
from unittest import mock

import coverage

from tracedispatch.capture.state import observation

PACKAGE = """
import functools, types
import jax

SETTINGS, CALLS, KEPT, _current = {"scale": 1.0}, 0, [], types.SimpleNamespace(level=1, count=0)

class _Box:
    __slots__ = ("_held",)
    def get(self): return self._held
    def put(self, value): self._held = value

box = _Box()
box.put(1)
scale = lambda: SETTINGS["scale"]
cached = functools.lru_cache(1)(lambda: SETTINGS["scale"])

def forward(x): return x * SETTINGS["scale"]
def current(): return _current
def by_name(name): return getattr(_current, name)
def keep(x): KEPT.append(x)

def count():
    global CALLS
    CALLS += 1

def within(context, fn):
    global _current
    before, _current = _current, context
    try:
        return fn()
    finally:
        _current = before
"""
EXTENSION = """
#include <Python.h>
typedef struct { PyObject_HEAD long level; } Dial;
static long ticks;
static PyObject *read_(PyObject *self, PyObject *) { return PyLong_FromLong(((Dial *)self)->level); }
static PyObject *level(PyObject *self, void *) { return read_(self, nullptr); }
static PyObject *turn(PyObject *self, PyObject *) { return PyLong_FromLong(++((Dial *)self)->level); }
static PyObject *set(PyObject *self, PyObject *to) {
  ((Dial *)self)->level = PyLong_AsLong(to);
  Py_RETURN_NONE;
}
static PyObject *tick(PyObject *, PyObject *) { return PyLong_FromLong(++ticks); }
static PyMethodDef methods[] = {
  {"read", read_, METH_NOARGS}, {"turn", turn, METH_NOARGS}, {"set", set, METH_O}, {}};
static PyGetSetDef getters[] = {{"level", level}, {}};
static PyType_Slot parts[] = {{Py_tp_methods, methods}, {Py_tp_getset, getters}, {}};
static PyType_Spec spec = {"dials.Dial", sizeof(Dial), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, parts};
static PyMethodDef functions[] = {{"tick", tick, METH_NOARGS}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "dials", nullptr, -1, functions};
PyMODINIT_FUNC PyInit_dials() {
  PyObject *module = PyModule_Create(&definition);
  PyModule_AddObject(module, "Dial", PyType_FromSpec(&spec));
  return module;
}
"""


def _load(name, path):
    spec = importlib.util.spec_from_file_location(name, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def install(folder):
    """Gives what makes a new copy of an installed package, `lib`, and a new object in C, `dial`."""
    folder.mkdir()
    (folder / "unheard_of.py").write_text(PACKAGE)
    (folder / "dials.cc").write_text(EXTENSION)
    flags = ["-shared", "-fPIC", f"-I{sysconfig.get_path('include')}"]
    flags += ["-undefined", "dynamic_lookup"] * (sys.platform == "darwin")
    subprocess.run(["c++", *flags, folder / "dials.cc", "-o", folder / "dials.so"], check=True)
    dials = _load("dials", folder / "dials.so")
    return lambda: {
        "lib": _load("unheard_of", folder / "unheard_of.py"),
        "dial": dials.Dial(),
        "dials": dials,
    }


@contextlib.contextmanager
def _measured():
    (measure := coverage.Coverage(data_file=None, config_file=False)).start()
    try:
        yield
    finally:
        measure.stop()


@contextlib.contextmanager
def _debugged():
    """As after `continue`, with a breakpoint that is never reached."""
    debugger = pdb.Pdb(stdin=io.StringIO(), stdout=io.StringIO(), nosigint=True, readrc=False)
    debugger.reset()
    debugger.set_break(debugger.canonic(__file__), _load.__code__.co_firstlineno + 1)
    debugger.botframe = sys._getframe()
    debugger.set_continue()
    sys.settrace(debugger.trace_dispatch)
    try:
        yield
    finally:
        sys.settrace(None)
        debugger.clear_all_breaks()


def at_the_prompt(call):
    """The result of a call that is typed at pdb's prompt."""
    results = []
    debugger = pdb.Pdb(
        stdin=io.StringIO("!results.append(call())\ncontinue\n"),
        stdout=io.StringIO(),
        nosigint=True,
        readrc=False,
    )
    debugger.use_rawinput = False
    debugger.run("pass", {"results": results, "call": call})
    assert results, debugger.stdout.getvalue()
    return results[0]


circumstances = {
    "nothing": contextlib.nullcontext,
    "coverage.py": _measured,
    "a profiler": cProfile.Profile,
    "a debugger": _debugged,
    "a blind watcher": lambda: mock.patch.object(observation, "watching", lambda _: contextlib.nullcontext()),
}
