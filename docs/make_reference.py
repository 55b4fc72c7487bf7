"""Writes reference.md from the docstrings. What it lists is the public interface."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

PAGE = Path(__file__).with_name("reference.md")
HEAD = """# Reference

<!-- Written from the docstrings by `make reference`. -->

The names on this page keep working in later releases. So do the command-line tools, the
[composites](compiling.md#composites), [GPT-2 and its loaders](models.md), and the modules that `gen-backend`
writes. All other modules of the package are private. The `params` of a `lax` operator are those of the
installed JAX, and may change with it. [Getting started](getting-started.md#terms) defines the terms.
"""
RETURNED = (
    *("jit.compiled.Compiled", "jit.trace.TracedGraph", "graph.nodes.Node", "graph.phases.Phases"),
    *(f"jit.report.{name}State" for name in ("Debug", "Plan", "Group", "Guard")),
    "pytorch.module.TorchModule",
    *("dispatch.context.Context", "dispatch.operator.DefinedOperator", "dispatch.schema.Argument"),
    *(
        "tools.profile.Profile",
        "tools.memory.MemoryProfile",
        "tools.find_nan.NanReport",
        "tools.capture.Captured",
    ),
    *("tools.compare.Comparison", "tools.compare.Step", "tools.coverage.Coverage"),
    *("tools.conformance.Conformance", "display.plots.Plot"),
    *("bench.results.Benchmark", "bench.results.Measurement", "estimate.results.Estimate"),
    "estimate.results.Ranking",
)
SHADOWED = {
    "capture": "tools.capture.capture",
    "jit": "jit.compiled.jit",
    "estimate": "estimate.estimate.estimate",
    "memory": "tools.memory.memory",
}
"""The functions that have the name of a subpackage."""
INTERNAL = {"Node.key", "Node.kind", "Node.origin", "Node.with_inputs", "Benchmark.tables"}
NOT_CONSTRUCTED = ("Error", "Graph", "Key", "Operator", "Schema")


def signature(name: str, item: Any) -> str:
    function = item.members.get("__init__") if item.is_class else item
    if function is None or not function.is_function:
        return name
    kinds, parts = griffe.ParameterKind, []
    given = [each for each in function.parameters if each.name not in ("self", "cls")]
    for each, before, after in zip(given, [None, *given], [*given[1:], None]):
        starred = (kinds.keyword_only, kinds.var_positional)
        parts += ["*"] * (each.kind is kinds.keyword_only and not (before and before.kind in starred))
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(each.kind)
        default = "" if stars or each.default is None else f"={each.default}".replace("UNSET", "...")
        parts.append(f"{stars or ''}{each.name}{default}")
        parts += ["/"] * (each.kind is kinds.positional_only and not (after and after.kind is each.kind))
    return f"{name}({', '.join(parts)})"


def text(item: Any) -> str:
    summary, _, arguments = (item.docstring.value if item.docstring else "").partition("\nArgs:\n")
    return (
        summary
        + "\n" * bool(arguments)
        + re.sub(r"(?m)^(\w[\w, ]*):", r"- `\1`:", textwrap.dedent(arguments))
    )


def section(name: str, item: Any, is_called: bool) -> Iterator[str]:
    if not item.docstring and is_called:
        raise ValueError(f"{name} has no docstring.")
    yield f"### {name}\n"
    if is_called and not name.endswith(NOT_CONSTRUCTED) and (call := signature(name, item)) != name:
        yield "```py\n" + textwrap.fill(call, 110, subsequent_indent="    ") + "\n```\n"
    yield from [text(item) + "\n"] * bool(item.docstring)
    members = item.members.values() if item.is_class else ()
    shown = [m for m in members if not m.name.startswith("_") and f"{name}.{m.name}" not in INTERNAL]
    if bare := [f"`{signature(m.name, m)}`" for m in shown if not m.docstring]:
        yield textwrap.fill(f"- {', '.join(bare)}", 120, subsequent_indent="  ")
    for member in (m for m in shown if m.docstring):
        yield f"- `{signature(member.name, member)}`: " + textwrap.indent(text(member), "  ").lstrip()
    yield from [""] * bool(shown)


def reference() -> str:
    package = griffe.load("tracedispatch", search_paths=[PAGE.parents[1]])
    resolved = lambda item: item.final_target if item.is_alias else item
    exported = lambda name: package[SHADOWED.get(name, name)]
    lines = [HEAD, "## In `tracedispatch`\n"]
    for name in sorted(map(str, package.exports), key=str.lower):
        lines += section(f"td.{name}", resolved(exported(name)), True)
    lines.append("## What they return\n")
    for path in sorted(RETURNED, key=lambda path: package[path].name):
        lines += section(package[path].name, package[path], False)
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
