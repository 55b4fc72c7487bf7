"""The JAX versions that this package is tested with, and what happens under any other."""

from __future__ import annotations

import ast
import importlib
import inspect
import pkgutil
import warnings
from collections.abc import Iterator
from types import ModuleType

import jax

OLDEST, NEWEST = (0, 10, 2), (0, 12, 1)
"""pyproject.toml asks for the same."""


def check() -> None:
    """Load the modules that use private names. Under an untested JAX, also look for the rest of those."""
    oldest, newest = (".".join(map(str, version)) for version in (OLDEST, NEWEST))
    advice = f'It works with JAX {oldest} to {newest}: pip install "jax>={oldest},<={newest}"'
    is_tested = OLDEST <= jax.__version_info__[:3] <= NEWEST
    try:
        for module in _modules():
            if not is_tested:
                look_up_private_names(module)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"tracedispatch needs a private name that JAX {jax.__version__} lacks ({error}). {advice}"
        ) from error
    if not is_tested:
        warnings.warn(
            f"tracedispatch uses JAX's internals, and is not tested with JAX {jax.__version__}. {advice}",
            stacklevel=2,
        )


def _modules() -> Iterator[ModuleType]:
    package = importlib.import_module(__name__.rpartition(".")[0])
    for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        yield importlib.import_module(found.name)


def look_up_private_names(module: ModuleType) -> None:
    """Read each attribute of JAX's modules that this module's functions would read only when called."""
    private = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, ModuleType) and value.__name__.startswith(("jax._src", "jaxlib"))
    }
    nodes = ast.walk(ast.parse(inspect.getsource(module)))
    for function in (node for node in nodes if isinstance(node, ast.FunctionDef)):
        for node in ast.walk(function):
            match node:
                case ast.Attribute(value=ast.Name(id=name), attr=attribute) if name in private:
                    getattr(private[name], attribute)


def updates_bfloat16_in_place() -> bool:
    """On a CPU. Before, XLA widened all of an array to float32 and rounded it again, to replace one slice."""
    return jax.__version_info__[:3] >= (0, 11, 2)


def logsumexp_pulls_back_by_softmax() -> bool:
    """Newer versions give it a rule of its own, which differs in a row that has an infinity."""
    from jax._src.ops import special

    return isinstance(getattr(special, "_logsumexp_impl", None), jax.custom_jvp)
