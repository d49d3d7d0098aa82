"""Runs test files of a PyTorch source tree under `pytest --dryrank`, each in a process of its own.

    python -m tests.pytorch_tree.runner DIR [FILE...] [-- PYTEST ARGUMENTS]

Nothing is copied from the tree, and nothing is written to it.
"""

import argparse
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.loopback import can_isolate, on_loopback
from tests.pytorch_tree.expectations import TORCH, TREE, Expectations, listed_files

ROOT = Path(__file__).parents[2]
# The tree's own settings and conftest.py need plugins that only PyTorch's CI has.
PYTEST = [
    *("-m", "pytest", "-c", os.devnull, "--noconftest", "-p", "no:cacheprovider"),
    *("-o", "python_functions=", "-o", "python_classes="),  # as unittest collects
    *("-p", "tests.pytorch_tree.plugin"),
]


def is_as_listed(tree):
    version = tree / "version.txt"
    is_tree = version.exists() and version.read_text().startswith(TREE)
    return is_tree and importlib.metadata.version("torch").startswith(TORCH)


def run_file(tree, file, is_real, more):
    """Returns whether the file gave what is expected, and the number of each outcome."""
    folder, expected = tree / "test/distributed", Expectations.of(file)
    with tempfile.TemporaryDirectory() as scratch:
        counts = Path(scratch, "counts.json")
        command = [sys.executable, *PYTEST, f"--rootdir={folder}", folder / file]
        command += [f"--tree-file={file}", f"--tree-counts={counts}"]
        if not is_real:
            command += ["--dryrank", f"--dryrank-gpus={expected.gpus}"]
            command += ["--tree-is-listed"] if is_as_listed(tree) else []
        variables = {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "1", "TMPDIR": scratch}
        done = subprocess.run(
            (on_loopback if can_isolate() else list)([*command, *more]),
            cwd=scratch,
            env=os.environ | variables | {"GLOO_SOCKET_IFNAME": "lo"},
        )
        return done.returncode == 0, json.loads(counts.read_text()) if counts.exists() else None


def parse(words):
    parser = argparse.ArgumentParser(prog="make test-pytorch", description=__doc__)
    parser.add_argument("tree", type=Path, metavar="PYTORCH")
    parser.add_argument("files", nargs="*", metavar="FILES", default=listed_files())
    parser.add_argument("--real", action="store_true", help="without dryrank, for comparison")
    options = parser.parse_intermixed_args(words)
    folder = options.tree / "test/distributed"
    if not folder.is_dir():
        parser.error(f"{options.tree} is not a PyTorch source tree: it has no test/distributed")
    if missing := [file for file in options.files if not (folder / file).is_file()]:
        parser.error(f"{folder} has no {', '.join(missing)}")
    is_known = is_as_listed(options.tree) and set(options.files) <= set(listed_files())
    if not is_known and not can_isolate():
        parser.error(
            "tests that are not listed may name other hosts, so they run only in a network "
            "namespace, which this machine cannot make"
        )
    return options


def main(words):
    split = words.index("--") if "--" in words else len(words)
    options, lines, has_passed = parse(words[:split]), [], True
    for file in options.files:
        start = time.monotonic()
        is_right, counts = run_file(options.tree.resolve(), file, options.real, words[split + 1 :])
        has_passed &= is_right
        outcomes = ", ".join(f"{name}: {count}" for name, count in sorted((counts or {}).items()))
        lines.append(
            f"{'ok' if is_right else 'FAILED':6}  {file}  {time.monotonic() - start:.0f} s  "
            + ("pytest died" if counts is None else outcomes)
        )
    print("", *lines, sep="\n")
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
