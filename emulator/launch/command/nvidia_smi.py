"""A stand-in for `nvidia-smi` on the command's PATH, since shell scripts count GPUs with it.

It lists the virtual GPUs. Its first argument is their number.
"""

from __future__ import annotations

import argparse
import shlex
import sys
import uuid
from pathlib import Path

_NAME = "dryrank virtual GPU"


def install(folder: Path, gpus: int) -> None:
    folder.mkdir()
    words = shlex.join([sys.executable, "-I", "-S", __file__, str(gpus)])
    (folder / "nvidia-smi").write_text(f'#!/bin/sh\nexec {words} "$@"\n')
    (folder / "nvidia-smi").chmod(0o700)


def main(count: int, argv: list[str]) -> None:
    parser = argparse.ArgumentParser("nvidia-smi", allow_abbrev=False)
    parser.add_argument("--query-gpu")
    parser.add_argument("--format", default="csv")
    parser.add_argument("-i", "--id")
    parser.add_argument("-L", "--list-gpus", action="store_true")
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        print(f"dryrank's nvidia-smi only lists GPUs, and ignores {unknown[0]}", file=sys.stderr)
        return
    chosen = [n for n in range(count) if args.id is None or str(n) in args.id.split(",")]
    fields = [field.strip() for field in (args.query_gpu or "").split(",") if field]
    if fields and "noheader" not in args.format:
        print(", ".join(fields))
    for index in chosen:
        name = f"GPU-{uuid.UUID(int=index)}"
        known = {"index": index, "count": count, "name": _NAME, "uuid": name}
        values = (str(known.get(field.removeprefix("gpu_"), "[N/A]")) for field in fields)
        print(", ".join(values) or f"GPU {index}: {_NAME} (UUID: {name})")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
