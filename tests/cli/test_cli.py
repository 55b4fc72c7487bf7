import re
import subprocess
import sys

import pytest

from tracedispatch.cli import main


def losses(output):
    return map(float, re.search(r"loss ([\d.]+) -> ([\d.]+)", output).groups())


def test_the_demo_watches_trains_writes_and_times():
    command = [
        sys.executable,
        "-m",
        "tracedispatch",
        "demo",
        "--steps",
        "20",
        "--tokens",
        "4",
        "--prompt",
        "Ships",
    ]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    first, last = losses(output)
    assert last < first - 1
    for part in ("lax::dot_general", "20/20", "1 plan.", "2 x nn::attention", "\n  Ships", "nnx.jit_partial"):
        assert part in output


@pytest.mark.hub
@pytest.mark.sweep
def test_the_demo_on_real_weights(capsys):
    assert (
        main(["demo", "--model", "distilbert/distilgpt2", "--prompt", "The compiler traced the model and"])
        == 0
    )
    output = capsys.readouterr().out
    first, last = losses(output)
    assert last < first
    assert "The compiler traced the model and the code to the compiler." in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo", "--model", "./no/such/folder"], "./no/such/folder does not exist"),
        (["demo", "--prompt", ""], "--prompt is empty"),
        (["bench", "nothing"], "no row 'nothing'. The rows are hf-gpt2"),
    ],
)
def test_a_mistake_is_reported_without_a_traceback(arguments, message, capsys):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


def test_a_count_must_be_positive(capsys):
    with pytest.raises(SystemExit):
        main(["demo", "--steps", "0"])
    assert "--steps: expected a whole number of at least 1" in capsys.readouterr().err


def test_listing_the_benchmark(capsys):
    assert main(["bench", "--list"]) == 0
    assert "gpt-train" in capsys.readouterr().out


def test_ops_lists_operators_and_shows_the_table_of_one(capsys):
    assert main(["ops", "nn::*"]) == 0
    assert re.search(r"nn::attention +.*CPU kernel at .*attention/cpu.py:\d+", capsys.readouterr().out)
    assert main(["ops", "tanh"]) == 0
    assert re.search(
        r"^lax::tanh\(.*\n  Python +fallback modes_then_values", capsys.readouterr().out, re.DOTALL
    )
    assert main(["ops", "sofmax"]) == 2
    assert "The nearest are softmax" in capsys.readouterr().err
