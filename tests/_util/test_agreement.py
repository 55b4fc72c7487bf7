import jax.numpy as jnp
import numpy as np
import pytest

from tracedispatch._util.agreement import difference

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.complex64])
@pytest.mark.parametrize("size", [4, 100_000])
def test_one_nan_is_a_difference_at_any_size(size, dtype):
    ones = jnp.ones(size, dtype)
    spoilt = ones.at[size // 2].set(NAN)
    assert difference(spoilt, ones, 1e-4) and difference(ones, spoilt, 1e-4)
    assert difference(spoilt, spoilt, 1e-4) is None


@pytest.mark.parametrize(
    ("got", "expected", "how"),
    [
        ([0.0], [1e-39], "by up to 1e-39"),
        ([2e-38], [1.5e-38], "by up to 5e-39"),
        ([0j], [3e38 + 3e38j], "by up to 4.24e+38"),
        ([INF, 1.0], [-INF, 1.0], "by up to inf"),
        ([INF, 1.5], [INF, 1.0], "by up to 0.5"),
        ([INF, 1.00001], [INF, 1.0], None),
        ([], [], None),
    ],
)
def test_the_ends_of_the_range_of_float32(got, expected, how):
    assert difference(jnp.array(got), jnp.array(expected), 1e-4) == how
