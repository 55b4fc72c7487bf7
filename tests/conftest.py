import gc
import math
import os
import random
from collections import defaultdict

import jax
import pytest
from jax._src import compiler

import tracedispatch as td
from tracedispatch.autodiff import recomputation
from tracedispatch.compile import graph_cache
from tracedispatch.dispatch.table import registry
from tracedispatch.native import calls

jax.config.update("jax_num_cpu_devices", 4)
# Tracing makes many objects and few cycles. At Python's threshold, collections take 5% of the time.
gc.set_threshold(100_000)
recomputation.LEAST_DROPPED = 0  # so that small programs test that pass too

# Most of the time goes to compiling tiny programs. The last flag is unknown to newer versions of XLA.
UNOPTIMISED = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
    *["--xla_cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11)),
]
# XLA's defaults for those of the flags that change the code it generates.
OPTIMISED = {
    "xla_backend_optimization_level": 3,
    "xla_llvm_disable_expensive_passes": False,
    **({"xla_cpu_use_fusion_emitters": True} if jax.__version_info__ < (0, 11) else {}),
}
# The tests whose outcome may depend on the version of Python.
OF_CAPTURE = ("tests/capture/", "tests/jit/", "tests/_jax/", "tests/padding/test_pad.py")


def pytest_addoption(parser):
    parser.addoption("--unoptimised", action="store_true", help="have XLA compile quickly, not well")
    parser.addoption("--xla-cache", metavar="DIR", help="keep what XLA compiles, for the next run")
    parser.addoption("--sample", type=int, metavar="SEED", help="run one case of each sweep")
    parser.addoption("--half", type=int, choices=(0, 1), help="run half of the cases, but all of capture's")


def pytest_configure(config):
    """XLA reads its flags when the first backend starts, so nothing above may start one."""
    if config.getoption("unoptimised"):
        os.environ["XLA_FLAGS"] = " ".join([*UNOPTIMISED, os.environ.get("XLA_FLAGS", "")])
    if folder := config.getoption("xla_cache"):
        jax.config.update("jax_compilation_cache_dir", os.path.abspath(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        graph_cache.MIN_NODES = math.inf  # the passes are what is tested, so they are not to be skipped
    jax.config.update("jax_default_matmul_precision", None if jax.default_backend() == "cpu" else "highest")


@pytest.hookimpl(trylast=True)  # after -m, so that the case that is kept is one that runs
def pytest_collection_modifyitems(config, items):
    left_out = set()
    if (seed := config.getoption("sample")) is not None:
        sweeps = defaultdict(list)
        for item in items:
            if item.get_closest_marker("sweep"):
                sweeps[item.nodeid.partition("[")[0]].append(item)
        for name, cases in sweeps.items():
            left_out |= set(cases) - {random.Random(f"{seed} {name}").choice(cases)}
    if (half := config.getoption("half")) is not None:
        # By name, since the two halves run on versions of JAX that may not collect the same cases.
        shared = (item for item in items if not item.nodeid.startswith(OF_CAPTURE))
        left_out |= {
            item
            for item in shared
            if random.Random(item.nodeid).randrange(2) != half and not item.get_closest_marker("skipif")
        }
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_terminal_summary(terminalreporter):
    if terminalreporter.stats.get("failed"):
        terminalreporter.write_line(f"Generated tests ran with TEST_SEED={os.environ.get('TEST_SEED') or 0}.")


@pytest.fixture(autouse=True)
def _optimised_where_marked(request):
    """XLA reads its flags once, so they are overridden for each program that a marked test compiles."""
    if not (request.config.getoption("unoptimised") and request.node.get_closest_marker("optimised")):
        yield
        return
    original = compiler.get_compile_options

    def get_compile_options(*args, env_options_overrides=None, **kwargs):
        return original(*args, env_options_overrides=OPTIMISED | dict(env_options_overrides or {}), **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "get_compile_options", get_compile_options)
        yield


@pytest.fixture(autouse=True, scope="module")
def _older_objects_are_not_scanned():
    """JAX's caches grow to millions of objects, and every full collection would go through them."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def stranger(tmp_path_factory):
    from strangers import install

    return install(tmp_path_factory.mktemp("strangers") / "site-packages")


@pytest.fixture
def lib():
    with td.Library("test") as library:
        yield library


@pytest.fixture
def without_native(monkeypatch):
    """As where the C++ kernels are not built, so that those in plain JAX run."""
    monkeypatch.setenv(calls.SETTING, "off")
    calls.chosen.cache_clear()
    registry.note_change()
    yield
    calls.chosen.cache_clear()
    registry.note_change()


def pytest_runtest_setup(item):
    for device in ("gpu", "tpu"):
        if item.get_closest_marker(device) and jax.default_backend() != device:
            pytest.skip(f"needs a {device.upper()}; run `make test-device` on one")
