"""Axis rules and costs: those of a user's operator, all given in this file, and those of JAX's primitives."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, memory, normal
from jax import Array, lax
from jax._src.internal_test_util import test_harnesses
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import tracedispatch as td
from tracedispatch._jax.jaxprs import bind_equation
from tracedispatch.graph.graph import from_jaxpr
from tracedispatch.graph.nodes import Const
from tracedispatch.padding import padder
from tracedispatch.tools.axis_check import trials

W = normal(4, seed=1)
RULE = td.AxisRule("... n _, _ -> ...", reduction="sum", identity=-np.inf)


def energy(x, w):
    """The sum of exp(x) over the last two axes, weighted along the last."""
    return (jnp.exp(x) @ w).sum(-1)


def define(rule=RULE, host=False):
    @td.custom_op("rules::energy", host=host)
    def op(x: Array, w: Array) -> Array:
        return (np.exp(x) @ w).sum(-1) if host else energy(x, w)

    op.register_shape(lambda x, w: jax.ShapeDtypeStruct(x.shape[:-2], x.dtype))
    if rule is not None:
        op.register_axes(lambda x, w: rule)
        op.register_flops(lambda x, w: 3 * x.size)
    return op


@pytest.fixture(autouse=True)
def harmful_padding(monkeypatch):
    monkeypatch.setattr(padder, "filler", lambda dtype: np.nan if jnp.issubdtype(dtype, jnp.inexact) else 1)


def padded(op, spec, *shapes):
    fast = td.jit(lambda x: op(x, jnp.cos(jnp.arange(x.shape[-1]))), pad=spec)
    for shape in shapes:
        x = normal(*shape)
        assert_same(fast(x), energy(x, jnp.cos(jnp.arange(shape[-1]))))
    return fast


@pytest.mark.parametrize("host", [False, True])
def test_an_operator_is_padded_whole_along_its_parallel_and_reduced_axes(host):
    fast = padded(define(host=host), "b, n, _", (3, 5, 4), (7, 9, 4))
    assert len(fast.debug_state().plans) == 1 and "not padded" not in fast.explain()


@pytest.mark.parametrize(
    ("rule", "spec"),
    [(None, "b, _, _"), (RULE, "_, _, d"), (td.AxisRule("... n _, _ -> ...", reduction="sum"), "_, n, _")],
    ids=["no rule", "a whole axis", "no identity"],
)
def test_what_the_rule_does_not_allow_is_not_padded(rule, spec):
    define()  # a definition that is replaced leaves no rule behind
    assert "not padded" in padded(define(rule), spec, (3, 5, 4)).explain()


def test_a_size_in_a_param_is_not_replaced_by_its_capacity():
    with td.Library("rules") as library:
        op = library.define("scaled(Tensor x, *, Any by) -> Tensor")
        library.decomposition(op)(lambda x, *, by: x * by)
        library.axis_rule(op)(lambda x, *, by: td.AxisRule("... -> ..."))
        assert_same(td.jit(lambda x: op(x, by=x.shape[0]), pad="n")(x := normal(5)), x * 5)


def test_padding_holds_the_filler():
    @td.custom_op("rules::checked", host=True)
    def op(x: Array) -> Array:
        return np.asarray_chkfinite(x) * 2

    op.register_axes(lambda x: td.AxisRule("n -> n", filler=0))
    fast = td.jit(lambda x: op(x), pad="n")
    assert_same(fast(x := normal(5)), x * 2)
    assert "not padded" not in fast.explain()


@pytest.mark.parametrize(
    "shapes", [((300, 1, 4), (200, 4)), ((4000, 1, 4), (60, 4))], ids=["parallel", "reduced"]
)
def test_an_operator_runs_in_chunks_to_meet_a_memory_limit(shapes):
    """In the second case the operator sums over the only long axis."""
    x, y = (normal(*shape, seed=seed) / 2 for seed, shape in enumerate(shapes))
    pairs = (lambda x, y: x * y) if len(x) == 300 else (lambda x, y: (x * y).reshape(-1, 4))
    limit = x.nbytes + pairs(x, y).nbytes // 4

    def limited(op):
        return td.jit(lambda x, y: op(pairs(x, y), W), memory_limit=limit)

    fast = limited(define(host=True))
    assert_same(fast(x, y), energy(pairs(x, y), W), 1e-4)
    assert "in chunks" in fast.explain() and memory(fast, x, y).peak <= limit
    with pytest.raises(td.MemoryLimitError):
        limited(define(None, host=True))(x, y)


def estimated(step, *spec):
    def build(mesh):
        shaped = lambda shape, *spec: jax.ShapeDtypeStruct(
            shape, "float32", sharding=NamedSharding(mesh, P(*spec))
        )
        return step, (shaped((64, 128, 4), *spec), shaped((4,)))

    return td.estimate(build, "v5e-4", axes={"a": 4}, search=False, compiler=False)["v5e-4"]


@pytest.mark.parametrize(
    ("rule", "spec", "flops", "collectives"),
    [
        (RULE, ["a"], 3 * 64 * 128, {}),
        (RULE, [None, "a"], 3 * 64 * 128, {"all-reduce": 1}),
        (RULE, [None, None, "a"], 3 * 64 * 128 * 4, {"all-gather": 1}),
        (None, ["a"], 0, {"all-gather": 1}),
    ],
    ids=["parallel", "reduced", "whole", "no rule"],
)
def test_an_estimate_splits_an_operator_by_its_rule(rule, spec, flops, collectives):
    op = define(rule)
    row = estimated(jax.jit(lambda x, w: op(x, w)), *spec)
    assert (row.flops_per_chip, row.collectives) == (flops, collectives)


def test_an_estimate_counts_an_opaque_kernel_and_does_not_split_it():
    with td.Library("rules") as library:
        op = define()
        library.impl(op, td.Key.XLA, differentiable=False)(energy)
        row = estimated(lambda x, w: op(x, w), "a")
    assert (row.flops_per_chip, row.collectives) == (3 * 64 * 128 * 4, {"all-gather": 1})


@pytest.mark.parametrize("time", [False, True])
def test_a_profile_counts_an_operator_by_its_rule(time):
    xs = normal(5, 3, 7, 4)
    profiled = lambda op: td.profile(lambda xs: lax.map(lambda x: op(x, W), xs), xs, time=time)
    assert profiled(define()).by_op["rules::energy"].flops == 3 * xs.size
    assert profiled(define(None)).uncounted == {"rules::energy": 5}


def test_closing_a_library_removes_its_rules():
    op, x = define(None), normal(6, 6, 4)
    with td.Library("rules") as library:
        library.axis_rule("energy")(lambda x, w: RULE)
        library.flops_rule("energy")(lambda x, w: 7)
        assert td.profile(op, x, W).flops == 7 and td.opcheck(op, x, W)["axis rule"] == "ok"
    assert td.profile(op, x, W).flops is None and "axis rule" not in td.opcheck(op, x, W)


@pytest.mark.parametrize(
    ("rule", "finding"),
    [
        (td.AxisRule("b n _, _ -> b", reduction="max"), "in two parts along axis 1 of array 0"),
        (td.AxisRule("b n _, _ -> b", reduction="sum", identity=0), "padded with its identity along axis 1"),
        (td.AxisRule("n b _, _ -> b", reduction="sum"), "in two parts along axis 0"),
        (td.AxisRule("b _, _ -> b"), "does not fit"),
        (td.AxisRule("_ _ b, _ -> b"), "does not fit"),
        (td.AxisRule("b _ _ -> b"), "does not fit"),
        (td.AxisRule("... _, _ -> ..."), "does not fit"),
        ("b _ _, _ -> b", "must return a td.AxisRule"),
    ],
)
def test_opcheck_finds_a_wrong_rule(rule, finding):
    with pytest.raises(td.OpcheckError) as caught:
        td.opcheck(define(rule), normal(6, 6, 4), W)
    assert [*caught.value.failures] == ["axis rule"] and finding in caught.value.failures["axis rule"]


@pytest.mark.parametrize(
    ("signature", "reduction", "problem"),
    [
        ("a b", None, "needs one '->'"),
        ("a a -> a", None, "bad or repeated"),
        ("...a -> ...a", None, "bad or repeated"),
        ("a -> a b", None, r"\['b'\] in no operand"),
        ("a b -> a, b", None, "the same axes in all results"),
        ("a b -> a", None, r"reduces \['b'\]"),
        ("a b -> a", "mean", "needs one of sum"),
        ("a -> a", "sum", "reduces no axis"),
    ],
)
def test_a_malformed_rule_is_refused(signature, reduction, problem):
    with pytest.raises(ValueError, match=problem):
        td.AxisRule(signature, reduction=reduction)


def check_rules(fn, *args):
    """Try the axis rule of each operator that `fn` calls, and return the number of trials."""
    graph, count = from_jaxpr(jax.make_jaxpr(fn)(*args)), 0
    values = dict(zip(graph.inputs, map(jnp.asarray, args)))
    for node in graph.nodes:
        operands = [x.value if isinstance(x, Const) else values[x] for x in node.inputs]
        values.update(zip(node.outputs, bind_equation(node.op.primitive, operands, node.params)))
        for trial in trials(node, operands):
            is_short = any(x.dtype in (jnp.float16, jnp.bfloat16) for x in trial.expected)
            try:
                assert_same(trial.got, trial.expected, 2e-2 if is_short else 1e-4)
            except AssertionError as error:
                raise AssertionError(f"{node.op.name} {node.params}: {trial.what} differs") from error
            count += 1
    return count


ROWS = np.array([[3, 0], [9, 1]], np.int32)
CALLS = {
    "a pad that keeps the size": lambda x: lax.pad(x, 0.0, [(1, -1, 0), (0, 0, 0), (0, 0, 0)]),
    "a window that keeps the size": lambda x: lax.reduce_window(
        x, 0.0, lax.add, (3, 1, 1), (1, 1, 1), "SAME"
    ),
    "single rows that are joined": lambda x: lax.concatenate([x[:1], x[1:2]], 0),
    "a convolution": lambda x: lax.conv(x, x[:2, :, :2], (1,), "SAME"),
    "groups of features": lambda x: lax.conv_general_dilated(
        x, x[:, :2], (1,), "SAME", feature_group_count=2
    ),
    "a gather": lambda x: jnp.take(x, ROWS, 0, mode="clip"),
    "a scatter": lambda x: x.at[ROWS].add(x.reshape(2, 2, 4, 4)),
    "an update": lambda x: lax.dynamic_update_slice(x, lax.dynamic_slice(x, (1, 1, 1), (2, 4, 4)), (2, 2, 2)),
    "grouped attention": lambda x: td.ops.nn.attention_backward(x, x, x[:1], x[:1], x[0])[0] * x,
}


@pytest.mark.parametrize("name", CALLS)
def test_a_built_in_rule_holds(name):
    assert check_rules(CALLS[name], normal(4, 4, 4))


@pytest.mark.sweep
@pytest.mark.parametrize("group", sorted({case.group_name for case in test_harnesses.all_harnesses}))
def test_the_rules_hold_on_jaxs_own_cases(group):
    cases = [
        case
        for case in test_harnesses.all_harnesses
        if case.group_name == group and case.filter("cpu") and case.dtype in (np.float32, np.int32, np.uint32)
    ]
    for case in random.Random(0).sample(cases, min(len(cases), 12)):
        args = case.dyn_args_maker(np.random.RandomState(0))
        try:
            jax.jit(case.dyn_fun)(*args)
        except (NotImplementedError, TypeError, ValueError, jax.errors.JaxRuntimeError):
            continue  # plain JAX cannot run it
        check_rules(case.dyn_fun, *args)
