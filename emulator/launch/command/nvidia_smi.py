"""A stand-in for `nvidia-smi` on the command's PATH, since shell scripts count GPUs with it.

It lists the virtual GPUs. Its first arguments are their number, name, MiB and capability.
"""

from __future__ import annotations

import argparse
import shlex
import sys
import uuid
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from emulator.network.hardware import Gpu


def install(folder: Path, gpus: int, gpu: Gpu) -> None:
    folder.mkdir()
    facts = gpus, gpu.name, gpu.memory >> 20, "{}.{}".format(*gpu.capability)
    words = shlex.join([sys.executable, "-I", "-S", __file__, *map(str, facts)])
    (folder / "nvidia-smi").write_text(f'#!/bin/sh\nexec {words} "$@"\n')
    (folder / "nvidia-smi").chmod(0o700)


def main(count: int, product: str, mebibytes: str, capability: str, argv: list[str]) -> None:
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
    memory = mebibytes if "nounits" in args.format else f"{mebibytes} MiB"
    for index in chosen:
        name = f"GPU-{uuid.UUID(int=index)}"
        known = {"index": index, "count": count, "name": product, "uuid": name}
        known |= {"memory.total": memory, "compute_cap": capability}
        values = (str(known.get(field.removeprefix("gpu_"), "[N/A]")) for field in fields)
        print(", ".join(values) or f"GPU {index}: {product} (UUID: {name})")


if __name__ == "__main__":
    count, product, mebibytes, capability, *rest = sys.argv[1:]
    main(int(count), product, mebibytes, capability, rest)
