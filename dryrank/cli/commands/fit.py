"""`dryrank fit`."""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from collections.abc import Iterator

from dryrank.cli.outputs import check_output_options
from dryrank.cli.terminal import ExitStatus, print_err
from dryrank.files.kinds import with_checksum
from dryrank.files.streams import write
from dryrank.files.writing import write_output
from dryrank.fitting import nccl_tests
from dryrank.fitting.machine import FittedCluster, MeasuredTime, fit_machine
from dryrank.fitting.results import read_hardware_result
from dryrank.inputs.options import one_of
from emulator.diagnosis import wording
from emulator.errors import InputError
from emulator.scenario import cluster

_MAX_LOG_BYTES = 256 << 20
_POOR_MEDIAN_ERROR = 0.25
_WHAT_TO_MEASURE = {
    "network_latency": "all_reduce from 8 bytes up, both on one node and on three or more",
    "network_bandwidth": "all_reduce or all_to_all up to 1 GiB, on three or more nodes",
    "launch": "all_reduce from 8 bytes up, on one node",
    "local_latency": "all_reduce from 8 bytes up, both on two ranks and on a whole node",
    "local_bandwidth": "all_reduce up to 1 GiB, on one node",
}


def execute(args: argparse.Namespace) -> ExitStatus:
    known = {} if args.cluster is None else cluster.read_cluster(args.cluster, "--cluster")
    shape = cluster.shape(known, 1) if known.get("nodes") and "gpus_per_node" in known else None
    kind = args.collective and _collective(args.collective)
    check_output_options(args, args.files)
    fitted = fit_machine([m for file in args.files for m in _read(file, kind, shape)], known)
    if args.output is None:
        write(sys.stdout, with_checksum(fitted.text()).decode())
    else:
        write_output(args.output, with_checksum(fitted.text()))
    print_err("\n".join(_summary(fitted, args.output)))
    return ExitStatus.OK


def _collective(name: str) -> str:
    kinds = nccl_tests.COLLECTIVES.values()
    return nccl_tests.collective_named(name) or one_of("collective", name, kinds)


def _read(file: str, collective: str | None, shape: tuple[int, int] | None) -> list[MeasuredTime]:
    try:
        with open(file, "rb") as opened:
            data = opened.read(_MAX_LOG_BYTES + 1)
    except OSError as error:
        raise InputError(f"{file}: {(error.strerror or 'cannot be read').lower()}") from None
    text = data.decode(json.detect_encoding(data), errors="replace")
    if text.lstrip().startswith("{"):
        return read_hardware_result(file)
    if len(data) > _MAX_LOG_BYTES:
        raise InputError(f"{file}: the file is larger than the limit of {_MAX_LOG_BYTES >> 20} MiB")
    return nccl_tests.read_log(file, text, collective, shape)


def _summary(fitted: FittedCluster, output: str | None) -> list[str]:
    def spread(errors: list[float]) -> str:
        return f"{statistics.median(errors):.1%} at the median, and {max(errors):.1%} at worst"

    times = wording.count(len(fitted.errors), "measured time")
    lines = [f"The error over {times} is {spread(fitted.errors)}."]
    if fitted.held_out:
        lines.append(f"On sizes left out of the fit, it is {spread(fitted.held_out)}.")
    else:
        lines.append("Those are too few to check the fit on others. Measure more sizes.")
    if statistics.median(fitted.errors) > _POOR_MEDIAN_ERROR:
        lines.append("That is a poor fit. Check that all are of one cluster, and that it was idle.")
        if fitted.unpinned:
            lines.append("Or a preset below does not suit it; name your machine with --cluster.")
    lines += _unpinned_constants(fitted.unpinned)
    if fitted.gpu_is_guessed:
        lines.append(f"The GPU is not known; {fitted.keys['gpu']} behaves most like it.")
    if output is not None:
        lines.append(f"Use it with --cluster {output}")
    return lines


def _unpinned_constants(unpinned: dict[str, str | None]) -> Iterator[str]:
    if names := [name for name in _WHAT_TO_MEASURE if name in unpinned]:
        yield f"The times do not show {', '.join(names)}. Each keeps its preset value."
    for name in names:
        why = "the times do not pin it down"
        if partner := unpinned[name]:
            why = f"the times cannot tell it from {partner}, which makes up for it"
        yield f"  {name}: {why}. Measure {_WHAT_TO_MEASURE[name]}."
