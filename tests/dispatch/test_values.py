import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
from flax import nnx
from helpers import Recording, assert_same, counted, normal
from jax import lax

import tracedispatch as td

X = jnp.asarray(programs.X)
W = normal(3, 3)


class Boxed(td.Value):
    """An array with no rules."""

    def __init__(self, array):
        self.array = array

    @property
    def aval(self):
        return jax.typeof(self.array)

    def materialize(self):
        return self.array


class Doubling(td.Value):
    """Has no plain form, so it can only be used by its rules: a product with it is doubled."""

    stacks = True

    def __init__(self, array):
        self.array = array

    def aval(self):
        return jax.typeof(self.array)

    @classmethod
    def dispatch(cls, op, args, params):
        arrays = [arg.array if isinstance(arg, Doubling) else arg for arg in args]
        if op is td.ops.lax.dot_general:
            return 2 * op(*arrays, **params)
        return Doubling(op(*arrays, **params)) if op is td.ops.lax.neg else NotImplemented


WAYS = {"eager": td.with_values, "jax.jit": lambda f: jax.jit(td.with_values(f)), "td.jit": td.jit}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("program", programs.ALL)
def test_a_value_with_no_rule_is_its_array_in_every_construct(program, way):
    got = WAYS[way](lambda x: program(jnp.tanh, x) + 0)(Boxed(X))
    assert_same(got, program(jnp.tanh, X))


# Under tracing these need plain arrays, as the manual says. `nested` hands the value to a custom derivative.
NEED_ARRAYS = (
    programs.custom_vmap,
    programs.sharded_jit,
    programs.platform_dependent,
    programs.batched_while,
    programs.nested,
)


@pytest.mark.parametrize("way", ["eager", "td.jit"])
@pytest.mark.parametrize("program", programs.ALL)
def test_a_value_keeps_its_rules_in_the_bodies_that_close_over_it(program, way):
    def f(w, x):
        return program(lambda y: y * (X @ w)[0], x)

    if way == "td.jit" and program in NEED_ARRAYS:
        with pytest.raises(TypeError, match="A plain array is needed here, but Doubling has no materialize"):
            td.jit(f)(Doubling(W), X)
    else:
        assert_same(WAYS[way](f)(Doubling(W), X), f(2 * W, X))


FLOWS = {
    "scan carry": lambda w: X @ lax.scan(lambda w, _: (-w, X @ w), w, length=3)[0],
    "scanned layers": lambda w: lax.scan(lambda x, row: (x * (x @ row), None), X, w)[0],
    "while carry": lambda w: X @ lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, -c[1]), (0, w))[1],
    "cond": lambda w: X @ lax.cond(X[0] > 0, lambda w: -w, lambda w: w, w),
    "jit": lambda w: X @ jax.jit(lambda w: -w)(w),
    "checkpoint": lambda w: jax.checkpoint(lambda w: X @ w)(w),
    "grad": lambda w: jax.grad(lambda x: jnp.sin(x @ w).sum())(X),
    "td.grad": lambda w: td.grad(lambda x, w: jnp.sin(x @ w).sum())(X, w),
    "td.jit": lambda w: X @ td.jit(lambda w: -w)(w),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("flow", FLOWS)
def test_a_value_passes_through_control_flow_as_itself(flow, way):
    assert_same(WAYS[way](FLOWS[flow])(Doubling(W)), FLOWS[flow](2 * W))


def test_values_come_back_as_values_and_new_contents_need_no_new_plan():
    fn = counted(lambda tree: {"out": -tree["w"]})
    fast = td.jit(fn)
    for w in (W, W + 1):
        out = fast({"w": Doubling(w)})["out"]
        assert type(out) is Doubling
        assert_same(out.array, -w)
    assert fn.runs == 1
    assert_same(td.trace(lambda w: X @ w, Doubling(W))(Doubling(W + 1)), 2 * X @ (W + 1))


def test_the_gradient_of_a_value_is_a_value():
    gradient = td.grad(lambda w: (X @ w).sum())(Doubling(W))
    assert type(gradient) is Doubling
    assert_same(gradient.array, jax.grad(lambda w: 2 * (X @ w).sum())(W))


@pytest.mark.parametrize("way", ["eager", "td.jit"])
def test_values_inside_an_nnx_model(way):
    model = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
    model.kernel.set_value(Doubling(W))
    value = model.kernel.get_raw_value()
    assert_same(WAYS[way](model)(X), 2 * X @ W)
    assert_same(WAYS[way](lambda model: model(X))(model), 2 * X @ W)
    assert_same(td.grad(lambda x: model(x).sum())(X), 2 * W.sum(1))
    assert model.kernel.get_raw_value() is value


def test_a_class_that_registers_itself():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class Scaled(td.Value):
        array: jax.Array
        by: float
        aval = property(lambda self: jax.typeof(self.array))

        def materialize(self):
            return self.array * self.by

    assert_same(td.jit(jnp.sin)(Scaled(X, 2.0)), jnp.sin(X * 2))


def noting(log):
    class Noting(td.Value):
        aval = jax.typeof(X)

        @classmethod
        def dispatch(cls, op, args, params):
            log.append(cls.__name__)
            return NotImplemented

    return Noting


def test_values_are_tried_left_to_right_once_each_a_subclass_first_and_in_lists(lib):
    log = []
    Base, Other = (type(name, (noting(log),), {}) for name in ("Base", "Other"))
    Derived = type("Derived", (Base,), {})
    join = lib.define("join(Tensor first, Tensor? second, Tensor[] rest) -> Tensor")
    lib.impl(join, td.Key.XLA)(lambda first, second, rest: first)
    with pytest.raises(TypeError, match=r"Other, Derived, Base declined test::join .*test_values.py"):
        join(Other(), None, [Base(), X, Other(), Derived()])
    assert log == ["Other", "Derived", "Base"]


def test_a_mode_comes_before_values_and_can_hand_a_call_to_them():
    class Declining(td.Mode):
        def dispatch(self, op, args, params):
            return NotImplemented if op is td.ops.lax.neg else op(*args, **params)

    with Recording() as outer, Declining():
        out = td.with_values(lax.neg)(Doubling(X))
        with pytest.raises(TypeError, match="Declining returned NotImplemented for lax::neg"):
            lax.neg(X)
    assert_same(out.array, -X)
    assert outer.count("neg") == 1  # the value's own negation of its array, and not the declined call


def test_a_value_that_lies_about_its_type_is_named():
    class Short(Boxed):
        def materialize(self):
            return self.array[:2]

    class Wrong(Boxed):
        @classmethod
        def dispatch(cls, op, args, params):
            return X[:2]

    with pytest.raises(TypeError, match=r"Short.materialize\(\) gave f32\[2\], but its aval is f32\[3\]"):
        td.with_values(lax.sin)(Short(X))
    with pytest.raises(td.ResultError, match=r"Wrong.dispatch returned f32\[2\] for lax::sin"):
        td.with_values(lax.sin)(Wrong(X))


def test_python_can_read_a_value_in_eager_code():
    read = td.with_values(lambda one, x: (float(one), bool(one), np.asarray(x).tolist()))
    assert read(Boxed(jnp.float32(2)), Boxed(X)) == (2.0, True, X.tolist())


@pytest.mark.parametrize(
    "use", [jnp.sin, lambda w: W @ w, lambda w: w * 2, lambda w: w[0], lambda w: w.T, jax.jit(jnp.sum)]
)
def test_a_value_in_eager_code_points_to_with_values(use):
    with pytest.raises((TypeError, AttributeError), match=r"Boxed is a td.Value.*td.with_values"):
        use(Boxed(W))


def test_a_values_own_operators_still_serve():
    own = type("Own", (Boxed,), {"__rmatmul__": lambda self, x: x @ self.array})
    assert_same(W @ own(W), W @ W)


def test_a_value_that_is_kept_from_a_call_says_so():
    td.with_values((kept := []).append)(Boxed(W))
    with pytest.raises(
        jax.errors.UnexpectedTracerError, match=r"Boxed was kept from a call of td.with_values"
    ):
        kept[0] + 1
