"""The `tracedispatch` command."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any


class UsageError(Exception):
    """A mistake of the user's, which is reported without a traceback."""


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "yes", "no", "1", "0"):
        raise argparse.ArgumentTypeError(f"expected true or false, got {text!r}")
    return text.lower() in ("true", "yes", "1")


def _comma_separated(read: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [read(part.strip()) for part in text.split(",")]


def _dtype(text: str) -> str:
    if text not in ("float32", "bfloat16", "float16"):
        raise argparse.ArgumentTypeError(f"expected float32, bfloat16 or float16, got {text!r}")
    return text


def _axes(text: str) -> dict[str, int]:
    pairs = (part.partition("=") for part in text.split(","))
    return {name.strip(): -1 if size == "-1" else _positive(size) for name, _, size in pairs}


def import_users(module: str) -> Any:
    """A module that is installed, or in the working folder."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(module)
    except (ImportError, SyntaxError, ValueError, TypeError) as error:
        raise UsageError(f"cannot import {module}: {error}") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tracedispatch",
        description="A dispatcher and graph executor for unmodified JAX and Flax programs.",
    )
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="inspect, compile, train and sample a GPT")
    demo.add_argument("--model", help="a causal model on Hugging Face or in a folder (default: a new GPT)")
    demo.add_argument("--prompt", help="the text to continue")
    demo.add_argument("--steps", type=_positive, help="training steps (default: 500, or 5 with --model)")
    demo.add_argument(
        "--tokens", type=_positive, help="tokens to generate (default: 200, or 20 with --model)"
    )

    _add_benchmark(commands.add_parser("bench", help="time models under plain JAX and under tracedispatch"))

    device = commands.add_parser("check-device", help="check, tune and time on this GPU or TPU, in minutes")
    device.add_argument(
        "--json", metavar="FILE", default="device.json", help="the results (default: device.json)"
    )
    device.add_argument(
        "--rounds", type=_positive, default=7, help="timed calls of each contender (default: 7)"
    )
    device.add_argument(
        "--seconds", type=_positive, default=450, help="start no check after this long (default: 450)"
    )

    ops = commands.add_parser("ops", help="show what runs for each operator, and where it was registered")
    ops.add_argument(
        "pattern", nargs="?", default="*", help="a name, a part of one, or a glob such as 'nn::*'"
    )
    ops.add_argument("--tables", action="store_true", help="print whole tables however many operators match")

    _add_generator(commands.add_parser("gen-backend", help="generate a backend's modules from its YAML file"))
    check = commands.add_parser("check-backend", help="compare each of a backend's kernels with XLA")
    check.add_argument("name", help="the backend")
    for command in (ops, check):
        command.add_argument(
            "--import",
            dest="imports",
            action="append",
            default=[],
            metavar="MODULE",
            help="import this module first",
        )
    return parser


def _add_benchmark(bench: argparse.ArgumentParser) -> None:
    bench.add_argument(
        "rows", nargs="*", metavar="ROW", help="rows of the suite (default: all), or your module:function"
    )
    bench.add_argument(
        "--rounds", type=_positive, default=15, help="timed calls of each contender (default: 15)"
    )
    bench.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="NAME",
        help="leave out this contender, such as 'eager JAX', wherever speeds do not depend on it",
    )
    bench.add_argument("--list", action="store_true", help="list the rows and stop")
    several: Callable[[Any], dict[str, Any]] = lambda read: {
        "type": _comma_separated(read),
        "action": "extend",
        "default": [],
    }
    bench.add_argument("--batch", **several(_positive), metavar="N,...", help="sweep these batch sizes")
    bench.add_argument("--dtype", **several(_dtype), metavar="NAME,...", help="sweep these dtypes")
    bench.add_argument("--axes", type=_axes, metavar="NAME=N,...", help="the mesh (default: data=-1)")
    bench.add_argument("--json", metavar="FILE", help="save the results, after each row")
    bench.add_argument("--compare", metavar="FILE", help="compare with the results saved in this file")
    bench.add_argument("--plot", metavar="FILE", help="plot the results, as .png, .svg or .pdf")
    bench.add_argument("--xprof", metavar="FOLDER", help="write a trace for XProf")
    bench.add_argument(
        "--target",
        **several(str),
        metavar="SLICE,...",
        help="estimate for TPU slices, such as v5e:2x2 or v5p-128",
    )
    bench.add_argument("--rank", action="store_true", help="rank the ways to shard the step on each target")
    bench.add_argument(
        "--no-search",
        dest="search",
        action="store_false",
        help="do not look for the largest batch on a target",
    )


def _add_generator(parser: argparse.ArgumentParser) -> None:
    def add(name: str, *short: str, **options: Any) -> None:
        parser.add_argument(*short, *dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"]), **options)

    switch = {"type": _boolean, "nargs": "?", "const": True, "default": False, "metavar": "BOOL"}
    add("source-yaml", "-s", required=True, metavar="FILE", help="the backend file")
    add("output-dir", "-o", default=".", metavar="FOLDER", help="where its package goes (default: here)")
    add("impl-path", metavar="FILE", help="check the class of kernels in this file, without running it")
    add("dry-run", **switch, help="list the files that would be written")
    add("skip-unknown", **switch, help="leave out the operators that have no counterpart")
    add(
        "register",
        choices=("import", "call"),
        default="import",
        help="register the kernels on import, or when register() is called",
    )


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        return (
            importlib.import_module(f"tracedispatch.cli.{options.command.replace('-', '_')}").run(options)
            or 0
        )
    except UsageError as error:
        print(f"tracedispatch {options.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
