"""Logs in the wordings of torch's releases and of its launchers."""

import dryrank

RELEASES = "2.0", "2.1", "2.2", "2.3", "2.4", "2.5", "2.6", "2.13"
DEFAULT = 0, "default_pg"
GLOO = "RuntimeError: [/src/gloo/transport/tcp/unbound_buffer.cc:81] "
GLOO_TIMEOUT = GLOO + "Timed out waiting 1800000ms for recv operation to complete"
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."


def _minor(release):
    return int(release.split(".")[1])


def _entry(rank, release, text):
    prefix = f"[rank{rank}]:" if _minor(release) >= 2 else ""
    level = "E1206 18:44:12.715298746" if _minor(release) >= 4 else "E"
    return f"{prefix}[{level} ProcessGroupNCCL.cpp:607] {text}\n"


def _group(position, release, group):
    number, name = group
    if _minor(release) == 3:
        return f"[PG {number} Rank {position}]"
    if _minor(release) == 4:
        return f"[PG {number} ({name}) Rank {position}]"
    return f"[PG ID {number} PG GUID {number}({name}) Rank {position}]"


def timeout(
    rank, release="2.13", seq=7, op="ALLREDUCE", sizes=(4096, 4096), group=DEFAULT, position=None
):
    position, minor = rank if position is None else position, _minor(release)
    numbers = f"NumelIn={sizes[0]}, NumelOut={sizes[1]}, " if minor else ""
    caught = (
        f"[Rank {position}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={seq}, "
        f"OpType={op}, {numbers}Timeout(ms)=600000) ran for 600061 milliseconds before timing out."
    )
    entries, within = [caught], _group(position, release, group)
    counts = f"last enqueued NCCL work: {seq + 1}, last completed NCCL work: {seq - 1}."
    if minor == 3:
        entries.append(f"{within} Timeout at NCCL work: {seq}, {counts}")
    elif minor in (4, 5):
        entries.append(
            f"{within} Exception (either an error or timeout) detected by watchdog at work: "
            f"{seq}, {counts}"
        )
    elif minor > 5:
        entries.append(
            f"{within}  failure detected by watchdog at work sequence id: {seq} PG status: "
            f"last enqueued work: {seq + 1}, last completed work: {seq - 1}"
        )
    entries.append("To avoid data inconsistency, we are taking the entire process down.")
    ending = "terminate called after throwing an instance of 'std::runtime_error'\n  what():  "
    return "".join(_entry(rank, release, text) for text in entries) + f"{ending}{caught}\n"


def timeouts(ranks, release="2.13", **details):
    return "".join(timeout(rank, release, **details) for rank in ranks)


def dump_signal(rank, enqueued, completed):
    return _entry(
        rank,
        "2.13",
        f"{_group(rank, '2.13', DEFAULT)} Received a dump signal due to a collective timeout from "
        f" rank 0 and we will try our best to dump the debug info. Last enqueued NCCL work: "
        f"{enqueued}, last completed NCCL work: {completed}.This is most likely caused by a bug.",
    )


def traceback(rank, error, call=None):
    """`rank` is None where torch has not put it before the lines."""
    lines = ["Traceback (most recent call last):", '  File "/job/train.py", line 41, in step']
    lines.append(f"    dist.{call}(x)" if call else "    loss = model(batch)")
    if call:
        file = "/env/site-packages/torch/distributed/distributed_c10d.py"
        lines += [f'  File "{file}", line 2810, in {call}', "    work.wait()"]
    prefix = "" if rank is None else f"[rank{rank}]: "
    return "".join(f"{prefix}{line}\n" for line in (*lines, error))


def summary(codes, ended=()):
    """What torchrun prints. The first of `codes` is its root cause, and it has `ended` ranks."""
    agent = "1206 18:45:00.100000 90 torch/distributed/elastic/multiprocessing/api.py:869]"
    (first, code), *_ = codes.items()
    lines = [f"W{agent} Sending process {100 + rank} closing signal SIGTERM" for rank in ended]
    lines.append(f"E{agent} failed (exitcode: {code}) local_rank: {first} (pid: {100 + first})")
    lines += ["torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ", "=" * 60]
    for rank, code in codes.items():
        lines += ["[0]:", f"  rank      : {rank} (local_rank: {rank % 8})"]
        lines += [f"  exitcode  : {code} (pid: {100 + rank})", "  error_file: <N/A>", "-" * 60]
    return "\n".join(lines) + "\n"


def all_but(world, *ranks):
    return [rank for rank in range(world) if rank not in ranks]


def diagnose(folder, logs, **options):
    """`logs` is a text, or texts by their files' names."""
    for name, text in logs.items() if isinstance(logs, dict) else [("slurm-77.out", logs)]:
        (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
    return dryrank.import_dumps(folder, **options)


def verdict(result):
    return result.findings[0].code, result.culprits
