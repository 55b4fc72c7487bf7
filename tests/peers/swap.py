"""A pytest plugin for other projects' tests. Only their own files see the swap; JAX and Flax do not."""

import contextlib
import functools
import importlib
import json
import sys
import types

import jax
import pytest
from flax import nnx

import tracedispatch as td

jax.config.update("jax_num_cpu_devices", 4)

NAMES = ("jit", "grad", "value_and_grad", "vjp")
_settings = {}


def pytest_addoption(parser):
    parser.addoption("--way", choices=["plain", "swapped", "mode"], required=True)
    parser.addoption("--outcomes", metavar="FILE")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        _settings["outcomes"] = config.getoption("outcomes")
    if config.getoption("way") == "swapped":
        tests = str(config.rootpath / "tests")
        for module in (jax, nnx):
            swap(module, tests)
        if hasattr(nnx, "compat"):
            swap(nnx.compat, tests, graph=True, graph_updates=True)


def swap(module, folder, **options):
    ours = {name: getattr(td, name) for name in NAMES}
    if options:
        ours = {name: functools.partial(fn, **options) for name, fn in ours.items()}

    class Swapped(types.ModuleType):
        def __getattribute__(self, name):
            if name in ours and sys._getframe(1).f_code.co_filename.startswith(folder):
                return ours[name]
            return super().__getattribute__(name)

        def __reduce__(self):
            return importlib.import_module, (self.__name__,)

    module.__class__ = Swapped


class Unchanged(td.Mode):
    def dispatch(self, op, args, params):
        return op(*args, **params)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    with Unchanged() if item.config.getoption("way") == "mode" else contextlib.nullcontext():
        return (yield)


def pytest_runtest_logreport(report):
    if _settings.get("outcomes") and (report.when == "call" or not report.passed):
        with open(_settings["outcomes"], "a") as file:
            print(json.dumps([report.nodeid, report.outcome, report.longreprtext]), file=file)


def pytest_collectreport(report):
    if report.failed:
        pytest.exit(f"{report.nodeid} cannot be collected:\n{report.longreprtext}", returncode=2)
