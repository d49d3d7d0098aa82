"""Runs the checks on this machine's backend and on the emulator. `make test-gpu` calls this."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import resource
import signal
import sys
import tempfile
import time
from collections import Counter, deque
from pathlib import Path

import psutil

import dryrank
from hwmode.rank.groups import lack_here
from tests.gpu.check import LONGEST_RUN
from tests.gpu.checks import CHECKS
from tests.gpu.lanes import OUT_OF_BUDGET, Limits, Lost, run_in_lanes
from tests.gpu.observing import Run, differences, observe
from tests.gpu.record import Record, describe_machine

AGREES, OPEN, DIFFERS = "agrees", "differs on an open point", "DIFFERS"
BROKEN, NOT_COMPARED, NOT_REACHED = "BROKEN", "NOT COMPARED", "NOT REACHED"
_TO_CLEAN_UP = 10  # seconds of the budget
_CORES_FOR_A_LANE = 4  # a waiting rank of NCCL spins on two
_TO_START, _TO_EMULATE = 120, 30


@contextlib.contextmanager
def serve_checks(backend: str):
    def both_runs(name: str):
        for is_real in (True, False):  # the real one is saved before the emulator can fail
            yield is_real, observe(CHECKS[name], backend, is_real)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # many checks end in SIGABRT
    with dryrank.keep_warm():
        dryrank.run(int, max(check.world for check in CHECKS.values()), hardware=True)
        yield both_runs


class Report:
    """Writes each answer to the record, the log and the terminal as it comes."""

    def __init__(self, record: Record, names: list[str], folder: Path) -> None:
        self.verdicts = dict.fromkeys(names, NOT_REACHED)
        self._record, self._started = record, time.monotonic()
        self._path, self._log = folder / f"{record.backend}.json", folder / f"{record.backend}.log"
        self._keep_earlier_results(names)
        record.not_observed |= dict.fromkeys(names, "the run ended first")
        folder.mkdir(parents=True, exist_ok=True)
        record.save(self._path)

    def _keep_earlier_results(self, names: list[str]) -> None:
        """A run of a few checks adds to this machine's record. Another machine's is set aside."""
        if not self._path.exists():
            return
        record, earlier = self._record, Record.load(self._path)
        if earlier.machine | {"date": ""} != record.machine | {"date": ""}:
            self._path.replace(self._path.with_suffix(f".{time.time_ns()}.json"))
            return
        record.observed |= {name: it for name, it in earlier.observed.items() if name not in names}
        record.not_observed |= earlier.not_observed

    def add(self, name: str, answer: Lost | tuple[bool, Run]) -> None:
        record = self._record
        if answer == OUT_OF_BUDGET and name not in record.observed:
            return None
        if isinstance(answer, Lost):
            return self._fail(name, answer.why)
        is_real, run = answer
        self._write(f"===== {name}, {'real' if is_real else 'emulated'}\n{run.log}")
        if is_real and run.observed is not None:
            record.observed[name] = run.observed
            del record.not_observed[name]
            return record.save(self._path)
        if not is_real and name not in record.observed:
            return None
        if run.observed is None:
            return self._fail(name, "its program did not run to its end")
        found = differences(CHECKS[name], record.observed[name], run.observed)
        is_wrong = any(not difference.why_open for difference in found)
        return self._say(name, DIFFERS if is_wrong else OPEN if found else AGREES, found)

    def _fail(self, name: str, why: str) -> None:
        if name in self._record.observed:
            return self._say(name, NOT_COMPARED, [f"emulated, {why}"])
        self._record.not_observed[name] = why
        self._record.save(self._path)
        return self._say(name, BROKEN, [why])

    def _say(self, name: str, verdict: str, details: list) -> None:
        self.verdicts[name] = verdict
        heading = f"{time.monotonic() - self._started:4.0f} s  {name}: {verdict}"
        print(text := "\n          ".join([heading, *map(str, details)]), flush=True)
        self._write(text)

    def _write(self, text: str) -> None:
        with self._log.open("a") as log:
            print(text, file=log)

    def summary(self) -> str:
        counts = ", ".join(f"{it}: {n}" for it, n in Counter(self.verdicts.values()).items())
        return f"{counts}\nThe record is {self._path}, and all output is in {self._log}."


def run_checks(server, report: Report, limits: Limits) -> None:
    """A check whose real run broke gets one more, after all the others."""
    tasks, retried = deque(report.verdicts), set()
    with contextlib.closing(run_in_lanes(server, tasks, limits)) as answers:
        for name, answer in answers:
            report.add(name, answer)
            if report.verdicts[name] == BROKEN and name not in retried:
                retried.add(name)
                tasks.append(name)


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.gpu.runner", description=__doc__)
    cores = len(os.sched_getaffinity(0))
    parser.add_argument("checks", nargs="*", help="default: all")
    parser.add_argument("--backend", choices=["nccl", "gloo"], default="nccl")
    parser.add_argument("--budget", type=float, default=450, help="in seconds")
    parser.add_argument("--lanes", type=int, default=min(max(cores // _CORES_FOR_A_LANE, 1), 6))
    parser.add_argument("--results", type=Path, default=Path("build/gpu"))
    args = parser.parse_args(argv)
    if args.lanes < 1 or not args.budget > _TO_CLEAN_UP:
        parser.error(f"it takes at least one lane, and a budget of more than {_TO_CLEAN_UP} s")
    usable = [it.name for it in CHECKS.values() if args.backend == "nccl" or not it.needs_a_gpu]
    if unknown := [name for name in args.checks if name not in usable]:
        parser.error(f"no check {unknown[0]} for {args.backend}; there are {', '.join(usable)}")
    args.checks = args.checks or usable
    return args


def main(argv: list[str] | None = None) -> int:
    args = _parse(argv)
    spent = time.time() - psutil.Process().create_time()  # on importing torch
    end = time.monotonic() + args.budget - spent - _TO_CLEAN_UP
    # With one GPU in sight, every machine runs the same programs.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    if lack := lack_here(args.backend):
        print(f"{lack}. BACKEND=gloo rehearses without a GPU.", file=sys.stderr)
        return 3
    record = Record(args.backend, describe_machine(args.backend))
    print(args.backend, *(f"{name} {fact}" for name, fact in record.machine.items()), sep=", ")
    report = Report(record, args.checks, args.results)
    limits = Limits(args.lanes, _TO_START, LONGEST_RUN + _TO_EMULATE, end)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(KeyboardInterrupt):
        os.environ["TMPDIR"] = folder  # a lane that is killed cannot clean up
        run_checks(functools.partial(serve_checks, args.backend), report, limits)
    print(report.summary())
    return int(not set(report.verdicts.values()) <= {AGREES, OPEN})


if __name__ == "__main__":
    sys.exit(main())
