"""Seeded programs with data-dependent control flow, called on changing inputs, against eager JAX."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_same, seeds

import tracedispatch as td

# Whole numbers, so that no decision hangs on rounding. {a} and {b} are variables, {k} a constant.
EXPRESSIONS = [
    "{a} + {b} * {k}",
    "jnp.roll({a}, 1) - {k}",
    "jnp.where({a} > {k}, {b}, -{a})",
    "jax.nn.relu({a} - {b})",
    "jax.lax.scan(lambda c, x: (c + x, c), {b}[0], {a})[1]",
    "jax.grad(lambda x: (x * x).sum() if x[0] > {k} else (x * {b}).sum())({a})",
    "inner({a}, {b})",
    "{a} + {b}[: n + 1].sum()",
    "{a} + {b}[: 1 + int({a}[0]) % 2].sum()",
    "{a} + jax.random.randint(state.rngs(), (4,), 0, 3)",
    "{a} + state.total[...]",
]
LEAVING = ["{a} + float({b}.sum())", "{a} + {b}[{a} > {k}].sum()", "jnp.asarray(np.sort(np.asarray({a})))"]
CONDITIONS = ["{a}.sum() > {b}.sum()", "{a}[0] > {k}", "n == {k}", "{a}[1] > 0 and not ({b} < -{k}).any()"]


def source(seed):
    choose = random.Random(seed)
    expressions = EXPRESSIONS + LEAVING * (seed % 3 == 0)
    fill = lambda text: text.format(a=choose.choice("xyz"), b=choose.choice("xyz"), k=choose.randrange(3))

    def block(depth):
        lines = []
        for _ in range(choose.randint(1, 3) + (depth == 0)):
            kind = choose.choice(
                ["assign"] * 3 + ["state", "effect"] + ["if", "if", "while", "for"] * (depth < 2)
            )
            inside = lambda: [f"    {line}" for line in block(depth + 1)]
            condition = fill(choose.choice(CONDITIONS))
            if kind == "assign":
                lines.append(f"{choose.choice('xyz')} = ({fill(choose.choice(expressions))}) % 7 - 3")
            elif kind == "state":
                lines.append(fill("state.total[...] = (state.total[...] + {a}) % 5"))
            elif kind == "effect":
                lines.append(fill("jax.debug.callback(log, {a}, ordered=True)"))
            elif kind == "if":
                ending = choose.choice([[], ["else:", *inside()], ["    return x - y, z"]])
                lines += [f"if {condition}:", *inside(), *ending]
            elif kind == "while":
                lines += ["for _ in range(3):", f"    if not ({condition}): break", *inside()]
            else:
                lines += ["for _ in range(n):", *inside()]
        return lines

    body = ["z = x * y", *block(0), "return x + y, z"]
    return "\n    ".join(["def program(state, x, y, n):", *body])


class State(nnx.Module):
    def __init__(self):
        self.total = nnx.Variable(jnp.zeros(4))
        self.rngs = nnx.Rngs(0)


def build(text, jit):
    logged = []
    names = {"jax": jax, "jnp": jnp, "np": np, "log": lambda x: logged.append(x.tolist())}
    names["inner"] = jit(lambda a, b: a - b if a[2] > b[2] else a * b)
    exec(text, names)
    return names["program"], logged


@pytest.mark.parametrize("seed", seeds(6, 150))
def test_every_call_agrees_with_eager_jax(seed):
    text = source(seed)
    print(text)
    (plain, expected_log), (program, log) = build(text, lambda f: f), build(text, td.jit)
    fast = td.jit(program, bailout_depth=[12, 2][seed % 2], donate_argnums=[(), 0][seed % 5 == 1])
    ours, theirs, numbers = State(), State(), np.random.default_rng(seed)
    for _ in range(8):
        x, y = jnp.asarray(numbers.integers(-3, 4, (2, 4)), jnp.float32)
        n = int(numbers.integers(3))
        assert_same(fast(ours, x, y, n), plain(theirs, x, y, n), 0)
        assert_same(jax.tree.leaves(ours), jax.tree.leaves(theirs), 0)
        jax.effects_barrier()
        assert log == expected_log
    assert "eagerly" not in fast.explain()
