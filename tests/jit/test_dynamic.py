"""Graphs with sizes erased."""

import functools
import numbers

import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx
from helpers import Net, assert_same, assert_same_state, counted, normal

import tracedispatch as td

halved = jax.custom_vjp(lambda x: x)
halved.defvjp(lambda x: (x, jnp.ones(x.shape) / 2), lambda half, g: (g * half,))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.mean(0) + x.shape[0],
        lambda x: jnp.concatenate([x, x[1:]]).reshape(-1)[::2],
        lambda x: jax.nn.softmax(jnp.where(jnp.tri(x.shape[0], dtype=bool), x @ x.T, -1e9)) @ x,
        lambda x: jax.lax.scan(lambda c, row: (c + row, c * x.shape[0]), jnp.zeros(3), x)[1],
        lambda x: jax.lax.cond(x.sum() > 0, jax.checkpoint(jnp.cumsum), jnp.ravel, x),
        lambda x: jax.nn.relu(x) * jnp.arange(x.shape[0])[:, None],
        lambda x: x[x[:, 0].argsort()] + jax.random.normal(jax.random.key(0), x.shape),
    ],
)
def test_one_recording_serves_every_size(f):
    fast = td.jit(counting := counted(f), dynamic=True, strict=True)
    for rows in (4, 1, 7):
        assert_same(fast(x := normal(rows, 3)), f(x))
    loss = lambda f: jax.grad(lambda x: jnp.sin(f(x)).sum())
    assert_same(loss(fast)(x), loss(f)(x))
    assert counting.runs == 1
    assert "specialised from the graph for x: f32[n0,3]" in fast.explain()


def test_models_keep_their_sizes_and_get_their_composites():
    model, expected = Net(), Net()
    fast = td.jit(f := counted(lambda model, x: model(x)), dynamic=True)
    for rows in (5, 6):
        assert_same(fast(model, x := normal(rows, 3)), expected(x))
    assert_same_state(model, expected)
    assert f.runs == 1 and "nn::gelu" in fast.explain()
    dense = linen.Dense(2)
    params = dense.init(jax.random.key(0), x)
    fast = td.jit(f := counted(dense.apply), dynamic=True, strict=True)
    for rows in (5, 6, 7):
        assert_same(fast(params, x := normal(rows, 3)), dense.apply(params, x))
    assert f.runs == 2  # the first attempt takes the weights' leading sizes for symbols too


@pytest.mark.parametrize("dynamic", [("b, 2 * n", "n"), {"x": "b, 2 * n", "y": "n"}, ["b, m", None]])
def test_shapes_may_be_given(dynamic):
    f = lambda x, y: x.sum() * y
    fast = td.jit(counting := counted(f), dynamic=dynamic, strict=True)
    for rows, size in ((2, 3), (5, 3)):
        assert_same(fast(x := normal(rows, 2 * size), y=(y := normal(size))), f(x, y))
    assert counting.runs == 1


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (lambda x: x + 1 if x.shape[0] == 2 else x, "tests whether n0 is 2"),
        (lambda x: x + 1 if x.shape != (2,) else x, "tests whether n0 is 2"),
        (lambda x: x + {2: 1}.get(x.shape[0], 0), "uses n0 as a key"),
        (lambda x: x + {"rows2": 1}.get(f"rows{x.shape[0]}", 0), "turns n0 into text"),
        (lambda x: x + (str(x.shape) == "(2,)"), "turns n0 into text"),
        (lambda x: sum(x[i] for i in range(x.shape[0])), "symbolic sizes raised"),
        (lambda x: (x, x.shape[0] + 0), "returns or stores a size"),
        (lambda x: x if x.sum() > 0 else -x, "TracerBoolConversionError"),
    ],
)
def test_a_function_that_depends_on_a_size_is_recorded_for_it(f, reason):
    fast = td.jit(f, dynamic=True)
    for size in (3, 2):
        assert_same(fast(x := normal(size)), f(x))
    assert reason in fast.explain()
    with pytest.raises(td.FallbackError, match=reason):
        td.jit(f, dynamic=True, strict=True)(normal(2))


def test_a_custom_vjp_is_recorded_for_its_sizes_only_to_be_differentiated():
    fast = td.jit(f := counted(lambda x: halved(x).sum()), dynamic="n")
    assert [fast(jnp.ones(size)) for size in (2, 3)] == [2, 3]
    assert f.runs == 1, fast.explain()
    assert jax.grad(fast)(jnp.ones(3)).tolist() == [0.5] * 3 and "custom_vjp" in fast.explain()


def test_an_empty_array_is_no_case_of_a_symbol():
    fast = td.jit(f := lambda x: x[1:].sum() + jnp.zeros(x.shape)[:1], dynamic=True)
    for size in (3, 0):
        assert_same(fast(x := normal(size)), f(x))
    assert "at least 1" in fast.explain()


def test_a_traced_graph_takes_other_sizes():
    layer = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    graph = td.trace(
        f := counted(lambda x, y: layer(x).mean(0) + y.sum()), normal(4, 3), normal(4), dynamic="b, ..."
    )
    assert "%x: f32[b,3]" in str(graph)
    x, y = normal(9, 3), normal(9)
    assert_same(graph(x, y), layer(x).mean(0) + y.sum())
    assert f.runs == 1
    for bad in ((x, y[:5]), (normal(9, 4), y), (x[0], y), (x.astype(int), y)):
        with pytest.raises(TypeError, match="The graph wrapper"):
            graph(*bad)


def test_bad_shapes_are_named():
    with pytest.raises(TypeError, match="dynamic must be"):
        td.jit(jnp.sin, dynamic=(0,))
    with pytest.raises(ValueError, match="'a, b' for x"):
        td.jit(lambda x: x, dynamic="a, b")(normal(3))
    with pytest.raises(ValueError, match="argument 'z'"):
        td.jit(lambda x: x, dynamic={"z": "a"})(normal(3))


@pytest.mark.parametrize("strict", [False, True])
def test_the_functions_own_error_comes_as_it_is(strict):
    def refusing(x):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        td.jit(f := counted(refusing), dynamic=True, strict=strict)(normal(3, 2))
    assert f.runs == 1
    with pytest.raises(TypeError, match=r"\(3, 2\), \(5, 5\)"):
        td.jit(lambda x: x + jnp.ones((5, 5)), dynamic=True, strict=strict)(normal(3, 2))


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda x: x * {}["scale"], KeyError),
        (lambda x: x * (1 / 0), ZeroDivisionError),
        (lambda x: x * open("/no/such/file").read(), FileNotFoundError),  # noqa: SIM115
    ],
)
def test_a_mistake_that_symbols_cannot_cause_is_not_tried_again(mistake, error):
    with pytest.raises(error):
        td.jit(f := counted(mistake), dynamic=True)(normal(3, 2))
    assert f.runs == 1


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x * {3: 0.5}[x.shape[0]],
        lambda x: x * [1, 2, 3, 4][x.shape[0]],
        lambda x: x * x.shape[0].bit_length(),
        lambda x: x / (x.shape[0] == 3),
        lambda x: x * (1 / (x.shape[0] == 3)),
        lambda x: x * {"3": 0.5}[str(x.shape[0])],
        lambda x: x * {(3, 2): 0.5}[x.shape],
        lambda x: x * {(3, 2): 0.5}.get(x.shape, 1),
        lambda x: x * (x.shape in {(3, 2), (4, 2)}),
        jax.grad(lambda x: (lambda shape: x.sum() * {(3, 2): 0.5}.get(shape, 1))(x.shape)),
    ],
)
def test_an_error_that_a_symbol_causes_is_not_the_users(f):
    assert_same(td.jit(f, dynamic=True)(x := normal(3, 2)), f(x))


def test_a_check_that_only_symbols_fail_is_no_error():
    def checked(x):
        if x.shape[0] != 3:
            raise ValueError("three rows are needed")
        return x * 2

    assert_same(td.jit(checked, dynamic=True)(x := normal(3)), x * 2)


def test_an_edit_of_an_argument_is_warned_of_as_without_symbols():
    def noting(x, notes):
        notes.append("seen")
        return x * 2

    with pytest.warns(td.SideEffectWarning, match="a list among its arguments"):
        td.jit(noting, dynamic=True)(jnp.ones(3), [])


def test_no_traced_value_stays_in_a_cache():
    table = functools.lru_cache(lambda: jnp.arange(2.0) + 1)
    fast = td.jit(lambda x: x * table(), dynamic=True)
    assert_same(fast(jnp.ones((3, 2))), jnp.ones((3, 2)) * jnp.array([1.0, 2.0]))
    assert_same(table() * 2, jnp.array([2.0, 4.0]))


@pytest.mark.parametrize(
    ("f", "runs"),
    [
        (lambda x: x + 1 if x.shape[0] > 2 else x, 2),
        (lambda x: x if x.shape[0] - 1 < 1 else x[1:].max(), 2),
        (lambda x: x + 1 if x.shape[0] % 3 else x, 2),  # its truth is a comparison too
        (lambda x: x * max(x.shape[0], 4), 2),
        (lambda x: x + jnp.arange(9.0)[: x.shape[0]], 2),  # the first takes the length for min(n, 9)
        (lambda x: x.sum() / len(x), 2),  # the first meets Python's own len
        (lambda x: x * x.shape[0] ** -0.5, 1),
        (lambda x: x + isinstance(x.shape[0], int) + isinstance(x.shape[0], numbers.Real), 1),
    ],
)
def test_a_comparison_that_symbols_cannot_settle_becomes_a_guard(f, runs):
    fast = td.jit(counting := counted(f), dynamic=True, strict=True)
    for size in (5, 1, 2, 3, 6, 7):
        assert_same(fast(x := normal(size)), f(x))
    assert counting.runs == runs and "len" not in globals()


def test_a_guard_does_not_send_jax_past_a_test_for_equality():
    fast = td.jit(f := lambda x: x * jnp.linspace(2, 3, x.shape[0]), dynamic=True)
    for size in (1, 3, 2):
        assert_same(fast(x := normal(size)), f(x))


def test_a_traced_graph_refuses_sizes_that_its_guards_do():
    graph = td.trace(lambda x: x + 1 if x.shape[0] > 2 else x, normal(3), dynamic=True)
    assert_same(graph(x := normal(9)), x + 1)
    with pytest.raises(TypeError, match=r"takes n0 to be at least 3 \(.*test_dynamic.py"):
        graph(normal(2))


def test_a_loop_on_a_size_gets_only_so_many_graphs():
    def doubled(x):
        done = 0
        while done < x.shape[0]:
            x, done = x * 2, done + 1
        return x

    fast = td.jit(doubled, dynamic=True)
    for size in range(1, 11):
        assert_same(fast(x := normal(size)), doubled(x))
    assert len(fast.debug_state().general_graphs) == 8 and "8 graphs for other sizes" in fast.explain()


def test_an_empty_example_can_be_traced():
    assert_same(td.trace(jnp.cumsum, normal(0), dynamic=True)(x := normal(3)), jnp.cumsum(x))
