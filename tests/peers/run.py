"""Run Flax's and JAX's own tests with our transformations swapped in, and under a mode that changes nothing.

    python tests/peers/run.py FOLDER [--way swapped|mode] [arguments for pytest]

The source packages of the installed versions are kept in FOLDER. A test may fail only if it also fails with
plain JAX, or, when swapped, if differences.toml lists it. A listed test must fail.
"""

import argparse
import fnmatch
import importlib.metadata
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

HERE = Path(__file__).resolve().parent
SUITES = {
    "flax": ["tests/nnx", "tests/linen/linen_transforms_test.py", "tests/linen/partitioning_test.py"],
    "jax": ["tests/api_test.py", "tests/custom_api_test.py", "tests/pjit_test.py"],
}


def source_of(package, folder):
    name = f"{package}-{importlib.metadata.version(package)}"
    if not (archive := folder / f"{name}.tar.gz").exists():
        options = ["--quiet", "--no-deps", "--no-binary", package, "--dest", folder]
        subprocess.run(
            [sys.executable, "-m", "pip", "download", *options, name.replace("-", "==")], check=True
        )
    with tarfile.open(archive) as file:  # without the package itself, so that the installed one is tested
        tests = [each for each in file if each.name.startswith(f"{name}/tests/")]
        file.extractall(folder, tests, filter="data")
    return folder / name


def outcomes(source, way, arguments):
    """Each test's outcome and error, by its name."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report")
        report.touch()
        options = ["-p", "swap", f"--way={way}", f"--outcomes={report}", "-c", os.devnull, "--rootdir=."]
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-n",
            "auto",
            "--tb=no",
            "-rN",
            "--disable-warnings",
            *options,
            *arguments,
        ]
        path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
        status = subprocess.run(command, cwd=source, env=os.environ | {"PYTHONPATH": path}).returncode
        if status not in (0, 1):
            sys.exit(f"pytest could not run the tests in {source}.")
        return {name: rest for name, *rest in map(json.loads, report.read_text().splitlines())}


def check(source, paths, way, arguments):
    """Prints the counts, and returns what is amiss."""
    reports = outcomes(source, way, [*paths, *arguments])
    found = {name: outcome for name, (outcome, _) in reports.items()}
    failed = {name for name, outcome in found.items() if outcome == "failed"}
    listed = tomllib.loads((HERE / "differences.toml").read_text()).values() if way == "swapped" else []
    patterns = [f"*::{each}" for entry in listed for each in entry.get("tests", ())]
    errors = [entry["error"] for entry in listed if "error" in entry]
    intended = {name for name in found if any(fnmatch.fnmatchcase(name, each) for each in patterns)}
    intended |= {name for name in failed if any(each in reports[name][1] for each in errors)}
    rest = sorted(failed - intended)
    plain = outcomes(source, "plain", rest) if rest else {}
    anyway = {name for name in rest if plain[name][0] == "failed"}
    count = [*found.values()].count
    print(
        f"{source.name}, {way}: {count('passed')} pass, {len(failed & intended)} differ as intended, "
        f"{len(anyway)} fail with plain JAX too, {count('skipped')} skip themselves"
    )
    stale = sorted(name for name in intended if found[name] == "passed")
    return [f"FAILS, {way}: {name}" for name in rest if name not in anyway] + [
        f"LISTED BUT PASSES: {name}" for name in stale
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--way", choices=["swapped", "mode"])
    options, arguments = parser.parse_known_args()
    faults = []
    for package, paths in SUITES.items():
        source = source_of(package, options.folder.resolve())
        if not (paths := [path for path in paths if (source / path).exists()]):
            print(f"SKIPPED: the source package {source.name} has no tests.")
            continue
        for way in [options.way] if options.way else ["swapped", "mode"]:
            faults += check(source, paths, way, arguments)
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
