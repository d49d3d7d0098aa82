"""Dumps as NCCL's recorder and older versions of it write them, built by hand."""

import itertools
import json
import pickle
from collections import Counter

import dryrank

START = 1_750_000_000 * 10**9
TICK = 10**6
TIMEOUT_MS = 600_000


class Job:
    """Each call is made by all the members of its group, unless it names ranks."""

    def __init__(self, world, backend="nccl", **groups):
        self.backend, self.now = backend, START
        self.groups = {"0": list(range(world))} | {name: list(it) for name, it in groups.items()}
        self.entries = {rank: [] for rank in range(world)}
        self._counts = Counter()

    def add(self, rank, group, name, sizes, done, dtype="Float", line=1, **fields):
        is_completed = done and self.backend != "gloo"
        own = [name for name, members in self.groups.items() if rank in members]
        self.entries[rank].append(
            {
                "record_id": len(self.entries[rank]),
                "pg_id": own.index(group),
                "process_group": (group, "default_pg" if group == "0" else "undefined"),
                "collective_seq_id": self._counts[rank, group],
                "p2p_seq_id": self._counts[rank, group, "p2p"],
                "profiling_name": f"{self.backend}:{name}",
                "time_created_ns": self.now,
                "input_sizes": sizes,
                "output_sizes": sizes,
                "input_dtypes": [dtype] * len(sizes),
                "output_dtypes": [dtype] * len(sizes),
                "state": "completed" if is_completed else "scheduled",
                "time_discovered_completed_ns": self.now + TICK // 2 if is_completed else None,
                "retired": done,
                "timeout_ms": TIMEOUT_MS,
                "is_p2p": name.startswith(("send", "recv")),
                "frames": [{"name": "step", "filename": "/job/train.py", "line": line}],
            }
            | fields
        )

    def call(self, name="all_reduce", size=4, group="0", ranks=None, done=True, times=1, **fields):
        for _ in range(times):
            self.now += TICK
            for rank in self.groups[group] if ranks is None else ranks:
                self._counts[rank, group] += 1
                self.add(rank, group, name, [[size]] * (name != "barrier"), done, **fields)
        return self

    def _title(self, rank, verb, peer, group):
        own, other = map(self.groups[group].index, (rank, peer))
        return f"{verb} {own}{'->' if verb == 'send' else '<-'}{other}"

    def post(self, rank, verb, peer, size=1 << 21, group="0", done=False):
        self._counts[rank, group, "p2p"] += 1
        self.add(rank, group, self._title(rank, verb, peer, group), [[size]], done)
        return self

    def message(self, source, target, size=1 << 21, group="0"):
        self.now += TICK
        self.post(source, "send", target, size, group, done=True)
        return self.post(target, "recv", source, size, group, done=True)

    def batch(self, rank, parts, size=1 << 21, group="0", done=True, takes_a_number=False):
        self._counts[(rank, group) if takes_a_number else (rank, group, "p2p")] += 1
        for verb, peer in parts:
            self.add(rank, group, self._title(rank, verb, peer, group), [[size]], False)
        self.add(rank, group, "coalesced", [], done)
        return self

    def ring(self, ranks=None, group="0", **options):
        self.now += TICK
        members = self.groups[group]
        for at, rank in enumerate(members):
            parts = [("send", members[(at + 1) % len(members)]), ("recv", members[at - 1])]
            if ranks is None or rank in ranks:
                self.batch(rank, parts, group=group, **options)
        return self

    def wrap(self, keep):
        """`keep` gives each rank's number of entries."""
        self.entries = {rank: own[-keep(rank) :] for rank, own in self.entries.items()}
        return self

    def as_at(self, moments):
        """What the ranks would have dumped, each so many ticks into the job."""
        for rank, ticks in enumerate(moments):
            time = START + ticks * TICK
            own = self.entries[rank] = [
                e for e in self.entries[rank] if e["time_created_ns"] <= time
            ]
            for entry in own:
                if entry["time_created_ns"] + TICK // 2 > time:
                    entry.update(
                        state="scheduled", retired=False, time_discovered_completed_ns=None
                    )
        return self

    def content(self, rank):
        config = {
            name: {"name": name, "desc": "", "ranks": str(members)}
            for name, members in self.groups.items()
            if rank in members
        }
        if self.backend == "gloo":
            ranks = str(self.groups["0"]) if len(config) == 1 else "[]"
            config = {"": {"name": "", "desc": "", "ranks": ranks}}
        return {"version": "2.10", "pg_config": config, "entries": self.entries[rank]}

    def save(self, folder, prefix="trace_", without=(), as_json=False, change=lambda it: it):
        folder.mkdir(exist_ok=True)
        for rank in self.entries.keys() - set(without):
            content = change(self.content(rank))
            data = json.dumps(content).encode() if as_json else pickle.dumps(content, protocol=2)
            (folder / f"{prefix}{rank}").write_bytes(data)
        return folder

    def diagnose(self, folder, **options):
        return dryrank.import_dumps(self.save(folder, **options))


def verdict(result):
    return result.outcome, [finding.code for finding in result.findings], result.culprits


HEALTHY = ("ok", [], [])


def pipeline(job, rounds, group="0"):
    members = job.groups[group]
    for _ in range(rounds):
        for source, target in itertools.pairwise(members):
            job.message(source, target, group=group)
    return job


def mesh(data, tensor, steps=5):
    world = data * tensor
    tensors = {f"t{n}": range(n * tensor, (n + 1) * tensor) for n in range(data)}
    datas = {f"d{n}": range(n, world, tensor) for n in range(tensor)}
    job = Job(world, **tensors, **datas)
    for _ in range(steps):
        for name in [*tensors, *tensors, *tensors]:
            job.call(size=64, group=name, line=10)
        for name in datas:
            job.call("_reduce_scatter_base", data * 32, name, line=20)
    return job


def _stalled_in_a_mesh():
    job = mesh(4, 4)
    for number in range(4):
        name = f"t{number}"
        ranks = [rank for rank in job.groups[name] if rank != 6]
        job.call(size=64, group=name, ranks=ranks, done=number != 1, line=10)
    for name in ("d0", "d1", "d2", "d3"):
        job.call(group=name, ranks=[r for r in job.groups[name] if r // 4 != 1], done=False)
    return job


def _late(backend):
    job = Job(3, backend).call(times=3).call(ranks=[0, 2], done=backend == "gloo")
    job.now += 2 * TIMEOUT_MS * 10**6
    return job.call(ranks=[1], done=backend == "gloo")


def _late_message():
    job = Job(3).message(0, 1).post(1, "recv", 0)
    job.now += 2 * TIMEOUT_MS * TICK
    return job.post(0, "send", 1)


def _crossed_groups():
    job = Job(3, a=range(3), b=range(3)).call(group="a").call(group="b")
    job.call(group="b", ranks=[2], done=False).call(group="a", done=False)
    return job.call(group="b", ranks=[0, 1], done=False)


def _all_send_first():
    job = Job(3).call()
    for verb, step in (("send", 1), ("recv", -1)):
        job.now += TICK
        for rank in range(3):
            job.post(rank, verb, (rank + step) % 3)
    return job


def _stopped_stage():
    job = pipeline(Job(4), 30).message(0, 1)
    return job.post(0, "send", 1).post(2, "recv", 1).post(3, "recv", 2).wrap(lambda rank: 9 + rank)


# Each with its verdict, and the ranks that leave no file.
FAULTS = {
    "a rank stops": (
        lambda: Job(4).call(times=9).call(ranks=[0, 1, 3], done=False, times=3),
        ("hang", ["stalled"], [2]),
    ),
    "a rank stops, and the rings have wrapped at different points": (
        lambda: (
            Job(4).call(times=90).call(ranks=[0, 1, 3], done=False).wrap(lambda it: 20 + 7 * it)
        ),
        ("hang", ["stalled"], [2]),
    ),
    "a rank stops, and the wait spreads through a mesh": (
        _stalled_in_a_mesh,
        ("hang", ["stalled"], [6]),
    ),
    "a rank never makes a call": (
        lambda: Job(3).call(ranks=[0, 1], done=False),
        ("hang", ["stalled"], [2]),
    ),
    "one rank makes a call too many": (
        lambda: Job(4).call(times=5).call("all_gather", ranks=[1], done=False),
        ("hang", ["left-early"], [1]),
    ),
    "one of two stops": (
        lambda: Job(2).call(times=5).call(ranks=[1], done=False),
        ("hang", ["left-early"], [0, 1]),
    ),
    "a rank stops in a Gloo subgroup that no dump lists": (
        lambda: Job(5, "gloo", a=[1, 2, 4]).call().call(group="a").call(group="a", ranks=[1, 4]),
        ("hang", ["stalled"], [2]),
    ),
    "a rank leaves no file": (
        lambda: Job(4).call(times=5).call(done=False),
        ("crash", ["died"], [3]),
        [3],
    ),
    "a Gloo rank leaves no file": (
        lambda: Job(3, "gloo").call(times=5),
        ("crash", ["died"], [1]),
        [1],
    ),
    "a rank stops, and other files were not collected": (
        lambda: Job(8).call(times=5).call(ranks=range(1, 8), done=False),
        ("hang", ["stalled"], [0]),
        [5, 6],
    ),
    "a message comes late": (_late_message, ("timeout", ["slow-rank"], [0])),
    "a rank comes late": (lambda: _late("nccl"), ("timeout", ["slow-rank"], [1])),
    "a Gloo rank comes late": (lambda: _late("gloo"), ("timeout", ["slow-rank"], [1])),
    "another size": (
        lambda: Job(3).call().call(ranks=[0, 2], done=False).call(size=6, ranks=[1], done=False),
        ("mismatch", ["size-mismatch"], [1]),
    ),
    "another dtype, long before the end": (
        lambda: Job(3).call(ranks=[0, 1]).call(ranks=[2], dtype="Int").call(times=50),
        ("mismatch", ["dtype-mismatch"], [2]),
    ),
    "another operation, one against one, and a third rank absent": (
        lambda: Job(3).call().call(ranks=[0], done=False).call("broadcast", ranks=[1], done=False),
        ("mismatch", ["kind-mismatch"], [0, 1]),
    ),
    "groups in another order, all queued": (_crossed_groups, ("hang", ["deadlock"], [2])),
    "both send first": (
        lambda: Job(2).message(0, 1).post(0, "send", 1, 9).post(1, "send", 0, 9),
        ("hang", ["deadlock"], [0, 1]),
    ),
    "all send first, with their receives queued": (
        _all_send_first,
        ("hang", ["deadlock"], [0, 1, 2]),
    ),
    "a message of another size": (
        lambda: Job(3).message(0, 1).post(0, "send", 1).post(1, "recv", 0, 1 << 20),
        ("mismatch", ["size-mismatch"], [0, 1]),
    ),
    "a stage of a pipeline stops, with wrapped rings": (_stopped_stage, ("hang", ["stalled"], [1])),
    "a rank skips a batch": (
        lambda: Job(4).ring().ring().ring(ranks=[0, 1, 3], done=False),
        ("hang", ["stalled"], [2]),
    ),
    "an all-to-all whose totals do not add up": (
        lambda: Job(3).call().call("all_to_all", 6, done=False, output_sizes=[[9]]),
        ("mismatch", ["split-mismatch"], [0, 1, 2]),
    ),
    "all have come": (
        lambda: Job(3).call(times=4).call(done=False),
        ("hang", ["link-down"], [0, 1, 2]),
    ),
}


def save_fault(name, folder):
    build, _, *without = FAULTS[name]
    return build().save(folder, without=without[0] if without else ())
