"""Reading large logs with `dryrank import`, beside Python's own loop over their lines."""

import resource
import tempfile
import time
from pathlib import Path

from common.rows import Row, fresh, report

import dryrank

MIB = 2**20
TIMEOUT = (
    "[rank{0}]:[E1206 18:44:12.7 ProcessGroupNCCL.cpp:607] [Rank {0}] Watchdog caught collective "
    "operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE, NumelIn=1, NumelOut=1, "
    "Timeout(ms)=600000) ran for 600061 milliseconds before timing out.\n"
)
STEP = "2026-01-02 03:04:05,678 - INFO - step: 120  loss: 2.3456  memory: 61.2GiB  tps: 5,762\n"
ERRORS = 9 * f"[rank1]:{STEP}" + "[rank1]: OSError: trying again\n"
FILLINGS = {  # with their sizes in MiB
    "training output": (STEP, 1024),
    "one endless line": ("0123456789 ", 1024),
    "an error in every tenth line": (ERRORS, 200),
}


def imported(file):
    start = time.perf_counter()
    assert dryrank.import_dumps(file).culprits == [2]
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def plain_loop(file):
    start = time.perf_counter()
    with file.open() as text:
        sum("Watchdog" in line for line in text)
    return time.perf_counter() - start


def measured(filling, size):
    with tempfile.TemporaryDirectory() as folder:
        with (file := Path(folder, "job.log")).open("w") as text:
            text.writelines([filling * (MIB // len(filling))] * size)
            text.writelines(map(TIMEOUT.format, (0, 1, 3)))
        return *fresh(imported, file), fresh(plain_loop, file)


def sizes():
    for name, (filling, size) in FILLINGS.items():
        tenth, _, _ = measured(filling, size // 10)
        whole, memory, peer = measured(filling, size)
        yield Row(f"{size:,} MiB of {name}: {whole:.1f} s, in times a plain loop's", whole / peer)
        yield Row("  in times as long as a tenth of it", whole / tenth, most=12)
        yield Row("  MiB of memory", memory, most=100)


if __name__ == "__main__":
    report(sizes)
