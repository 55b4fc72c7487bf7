import jax
import pytest

import tracedispatch as td

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", None if jax.default_backend() == "cpu" else "highest")


@pytest.fixture
def lib():
    with td.Library("test") as library:
        yield library
