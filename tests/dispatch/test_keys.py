import jax
import jax.numpy as jnp
import pytest
from helpers import HardTanh, Recording, assert_same, composites
from jax import lax

import tracedispatch as td

X = jnp.array([0.5, -2.0])


def test_keys_run_in_their_order_whatever_the_nesting(lib):
    order = []

    def noting(key):
        def kernel(x, **params):
            order.append(key)
            return td.ops.lax.sin.redispatch(key.below, x, **params)

        return kernel

    for key in (td.Key.Autocast, td.Key.Autograd):
        lib.impl("lax::sin", key)(noting(key))
    lib.impl("lax::sin", td.Key.XLA)(lambda x, **params: order.append("backend") or lax.sin(x))

    class Python(td.Mode):
        def dispatch(self, op, args, params):
            order.append(self.key)
            return op(*args, **params)

    class Pre(Python):
        key = td.Key.PreDispatch

    with Pre(), td.including(td.Key.Autocast), td.including(td.Key.Autograd), Python():
        out = lax.sin(X)
    assert order == [td.Key.PreDispatch, td.Key.Autocast, td.Key.Autograd, td.Key.Python, "backend"]
    assert_same(out, lax.sin(X))


def test_an_excluded_key_stays_off_and_comes_back_after_an_exception():
    with HardTanh():
        with pytest.raises(ZeroDivisionError), td.excluding(td.Key.Python), td.including(td.Key.Python):
            assert jnp.tanh(3.0) < 1
            raise ZeroDivisionError
        assert jnp.tanh(3.0) == 1


def test_the_newest_kernel_wins_and_closing_restores_the_one_before(lib):
    lib.impl("lax::neg", td.Key.XLA)(lambda x: x * 10)
    with td.Mode():
        with td.Library("other") as other:
            other.impl(td.ops.lax.neg, td.Key.XLA)(lambda x: x * 100)
            assert lax.neg(1.0) == 100
        assert lax.neg(1.0) == 10
    assert lax.neg(1.0) == -1  # outside our scopes, JAX is as it was


def test_a_kernel_may_decline(lib):
    lib.impl("lax::neg", td.Key.XLA)(lambda x: x * 10 if x.ndim else NotImplemented)
    with td.Mode():
        assert_same((lax.neg(X), lax.neg(X[0])), (X * 10, X[0] * -1))


def test_a_new_kernel_reaches_a_function_that_is_already_compiled(lib):
    fast = td.jit(lambda x: lax.map(lax.neg, x))
    assert_same(fast(X), -X)
    lib.impl("lax::neg", td.Key.XLA)(lambda x: x * 10)
    assert_same(fast(X), X * 10)
    lib.close()
    assert_same(fast(X), -X)


def test_fallthrough_skips_a_key_for_one_operator(lib):
    lib.impl("lax::sin", td.Key.Python)(td.fallthrough)
    with Recording() as mode:
        lax.cos(lax.sin(X))
    assert mode.seen == [td.ops.lax.cos]


def test_python_modes_see_parts_and_pre_dispatch_modes_the_whole():
    class Whole(Recording):
        key = td.Key.PreDispatch

    with Recording() as parts, Whole() as whole:
        td.ops.nn.softmax(X)
    assert whole.seen == [td.ops.nn.softmax]
    assert parts.count("exp") == 1 and not parts.count("nn::softmax")


def test_an_operator_defined_by_its_decomposition_works_everywhere(lib):
    scale = lib.define("scale(Tensor x, Tensor? shift=None, float by=2.0) -> Tensor")
    lib.decomposition("scale")(lambda x, shift, by: x * by + (0 if shift is None else shift))
    assert td.ops.test.scale is scale is td.ops["test::scale"]
    assert_same(scale(X), X * 2)
    assert_same(jax.jit(lambda x: scale(x, x, 3.0))(X), X * 4)
    assert_same(jax.vmap(jax.grad(lambda x: scale(x * x, by=3.0)))(X), X * 6)
    assert_same(jax.linear_transpose(scale, X)(X), (X * 2,))
    assert [node.op for node in td.trace(scale, X).nodes] == [scale]
    assert not composites(td.trace(scale, X))


def test_an_operator_with_no_kernel_names_itself_and_the_backend(lib):
    empty = lib.define("empty(Tensor x) -> Tensor")
    with pytest.raises(
        td.NoKernelError, match=r"Backend \wPU cannot run test::empty on f32\[2\] .*test_keys.py"
    ):
        empty(X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: td.ops.nn.softmax(), "missing the argument 'x'"),
        (lambda: td.ops.nn.softmax(X, 0, 1), "takes 2 positional arguments but got 3"),
        (lambda: td.ops.nn.softmax(X, dim=0), "has no argument 'dim'"),
        (lambda: td.ops.nn.softmax(X, 0, axis=0), "got 'axis' twice"),
        (lambda: td.ops.nn.softmax(None), "expects Tensor for 'x'"),
        (lambda: td.including("Python"), "Expected a dispatch key"),
    ],
)
def test_a_wrong_call_is_named(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def test_an_unknown_operator_suggests_the_nearest():
    with pytest.raises(AttributeError, match="nearest are lax::dot_general"):
        _ = td.ops.lax.dot_generl
    with pytest.raises(KeyError, match="no operator 'nn::softmx'"):
        td.ops["nn::softmx"]


def test_the_dispatch_table_shows_what_would_run_and_where_it_was_registered():
    table = repr(td.ops.nn.attention.dispatch_table())
    cpu = next(line for line in table.splitlines() if line.strip().startswith("CPU"))
    assert "kernel native_attention" in cpu and "attention/native.py:" in cpu
    xla = next(line for line in table.splitlines() if line.strip().startswith("XLA"))
    assert "decomposition attention" in xla


@pytest.mark.parametrize("namespace", ["attention", "norms", "statistics", "types", "sys"])
def test_no_name_of_ours_hides_a_library(namespace):
    with td.Library(namespace) as library:
        op = library.define("scale(Tensor x) -> Tensor")
        assert getattr(td.ops, namespace).scale is op


class Whole(Recording):
    key = td.Key.PreDispatch


def test_a_pre_dispatch_mode_around_a_function_sees_its_recognised_composites():
    fn = lambda x: jax.nn.softmax(jax.nn.gelu(x))
    wrapping, around_compiled, around_eager = Whole(), Whole(), Whole()
    assert_same(wrapping(fn)(X), fn(X))
    with around_compiled:
        td.jit(fn)(X)
    with around_eager:
        fn(X)
    assert wrapping.seen == around_compiled.seen == [td.ops.nn.gelu, td.ops.nn.softmax]
    assert around_eager.count("tanh") == 1


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, td.jit, lambda f: lambda x: jax.vjp(f, x)[0]])
def test_excluding_reaches_a_mode_across_a_transformation(transform):
    def f(x):
        with td.excluding(td.Key.Python):
            hidden = jnp.tanh(x)
        return hidden + jnp.tanh(x)

    assert_same(HardTanh()(transform(f))(X), transform(lambda x: jnp.tanh(x) + jnp.clip(x, -1, 1))(X))


def test_a_fallback_serves_every_operator_that_has_no_kernel_at_its_key(lib):
    seen = []

    @lib.fallback(td.Key.Autocast)
    def note(op, args, params):
        seen.append(op.name)
        return op.redispatch(td.Key.Autocast.below, *args, **params)

    lib.impl("lax::cos", td.Key.Autocast)(td.fallthrough)
    with td.including(td.Key.Autocast):
        jax.jit(lambda x: lax.exp(lax.cos(lax.sin(x))))(X)
    lax.sin(X)
    assert seen == ["lax::sin", "lax::exp"]


def test_redispatch_skips_a_key_for_one_call_and_excluding_for_all(lib):
    @lib.impl("lax::sin", td.Key.Autocast)
    def redispatching(x, **params):
        return td.ops.lax.sin.redispatch(td.Key.Autocast.below, lax.neg(x), **params)

    @lib.impl("lax::cos", td.Key.Autocast)
    def excluding(x, **params):
        with td.excluding(td.Key.Autocast):
            return lax.sin(lax.neg(x))

    lib.impl("lax::neg", td.Key.Autocast)(lambda x: x * 10)
    with td.including(td.Key.Autocast):
        got = lax.sin(X), lax.cos(X)
    assert_same(got, (lax.sin(X * 10), lax.sin(-X)))


def test_a_handler_runs_without_the_keys_above_unless_it_restores_the_snapshot(lib):
    lib.impl("lax::neg", td.Key.Autocast)(lambda x: td.ops.lax.abs.redispatch(td.Key.Autocast.below, x))
    results = []

    class Restoring(td.Mode):
        def dispatch(self, op, args, params):
            results.append(lax.neg(X))
            with td.restore_snapshot():
                results.append(lax.neg(X))
            results.append(lax.neg(X))
            return op(*args, **params)

    with td.including(td.Key.Autocast), Restoring():
        lax.sin(X)
    assert_same(results, [-X, abs(X), -X])
    with pytest.raises(RuntimeError, match="inside the dispatch method"), td.restore_snapshot():
        pass


def test_the_python_dispatcher_selects_kernels():
    asked = []

    def select(op, keys):
        asked.append(keys)
        choices = {"lax::sin": lambda x, **params: x + x, "lax::tanh": keys[-1], "lax::exp": "Python"}
        return choices.get(op.name)

    with Recording() as mode, td.python_dispatcher(select):
        got = jax.jit(lambda x: lax.cos(lax.tanh(lax.sin(x))))(X)
        with pytest.raises(TypeError, match="chose 'Python' for lax::exp"):
            lax.exp(X)
    assert_same(got, lax.cos(lax.tanh(X * 2)))
    assert asked[0][:2] == (td.Key.PythonTLSSnapshot, td.Key.Python) and asked[0][2].is_backend
    assert mode.seen == [td.ops.lax.add, td.ops.lax.cos]  # tanh went straight to the backend


def test_a_kernel_of_the_wrong_type_is_named(lib):
    @lib.impl("lax::neg", td.Key.XLA)
    def short(x):
        return x[:1]

    with pytest.raises(td.ResultError, match=r"The kernel short returned f32\[1\] for lax::neg"), td.Mode():
        lax.neg(X)
