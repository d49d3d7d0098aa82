"""Diagnosing a large job's dumps, beside torch's own analyzer.

One rank of a job with a sharded model stops before the last operation. Each tool gets a process
of its own, and its imports are not timed. All calls are on the default group, which suits the
analyzer best: with --mesh they are on data and tensor groups, and it takes many times as long.
"""

import argparse
import json
import pickle
import pickletools
import resource
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SPEED_UP = 3
TENSOR_RANKS = 8
CULPRIT = 11
FIRST_RECORD = 500_000  # the rings have wrapped
LAYER = [
    ("data", "_all_gather_base"),
    ("tensor", "all_reduce"),
    ("tensor", "all_reduce"),
    ("data", "_reduce_scatter_base"),
]
STEP = [*LAYER * 12, ("world", "all_reduce")]
GROUPS = ["world", "data", "tensor"]


def stacks():
    """A dozen frames for each operation of a layer, shared as torch shares them."""

    def frame(file, line, name="forward"):
        return {"name": name, "filename": file, "line": line}

    torchs = [frame("/env/site-packages/torch/nn/modules/module.py", 1700 + n) for n in range(8)]
    outer = [*torchs, frame("/job/train.py", 88), frame("/job/train.py", 140)]
    call = frame("/env/site-packages/torch/distributed/distributed_c10d.py", 3245, "_call")
    return {kind: [call, frame("/job/model.py", 20 + n), *outer] for n, kind in enumerate(STEP)}


def entries(count, world, is_mesh):
    frames, seqs = stacks(), dict.fromkeys(GROUPS, FIRST_RECORD)
    names = {group: f"<{group} name>" for group in GROUPS}
    about = {"world": "default_pg", "data": "mesh_data", "tensor": "mesh_tensor"}
    titles = {name: f"nccl:{name}" for _, name in STEP}
    for index in range(count):
        group, name = kind = STEP[(index - count) % len(STEP)]
        group, whole = (group, 4096 * world // TENSOR_RANKS) if is_mesh else ("world", 4096 * world)
        seqs[group] += 1
        sizes = {"_all_gather_base": (4096, whole), "_reduce_scatter_base": (whole, 4096)}
        given, got = sizes.get(name, (8192, 8192))
        created, is_over = 1_700_000_000 * 10**9 + index * 10**6, index < count - 1
        yield {
            "frames": list(frames[kind]),
            "record_id": FIRST_RECORD + index,
            "pg_id": GROUPS.index(group),
            "process_group": (names[group], about[group]),
            "thread_name": "python",
            "thread_id": "140389275519872",
            "collective_seq_id": seqs[group],
            "p2p_seq_id": 0,
            "op_id": seqs[group],
            "profiling_name": titles[name],
            "time_created_ns": created,
            "input_sizes": [[given]],
            "input_dtypes": ["BFloat16"],
            "output_sizes": [[got]],
            "output_dtypes": ["BFloat16"],
            "state": "completed" if is_over else "scheduled",
            "time_discovered_started_ns": None,
            "time_discovered_completed_ns": created + 500_000 if is_over else None,
            "retired": is_over,
            "timeout_ms": 600_000,
            "is_p2p": False,
        }


def template(own):
    """Without unused memo instructions, as from torch's pickler."""
    about = dict(entry["process_group"] for entry in own)
    config = {
        name: {"name": name, "desc": desc, "ranks": name.replace("name", "ranks")}
        for name, desc in about.items()
    }
    content = {"version": "2.10", "pg_config": config, "entries": own}
    return pickletools.optimize(pickle.dumps(content, protocol=2))


def write_dumps(folder, world, count, is_mesh):
    def text(value):
        return pickle.BINUNICODE + struct.pack("<I", len(value)) + value.encode()

    own = list(entries(count, world, is_mesh))
    usual, stopped = template(own), template(own[:-1])
    for rank in range(world):
        first, place = rank - rank % TENSOR_RANKS, rank % TENSOR_RANKS
        data = stopped if rank == CULPRIT else usual
        for group, name, members in [
            ("world", 0, range(world)),
            ("data", 1 + place, range(place, world, TENSOR_RANKS)),
            ("tensor", 1 + TENSOR_RANKS + first, range(first, first + TENSOR_RANKS)),
        ]:
            data = data.replace(text(f"<{group} name>"), text(str(name)))
            data = data.replace(text(f"<{group} ranks>"), text(str(list(members))))
        Path(folder, f"rank_{rank}").write_bytes(data)


def with_dryrank():
    import dryrank.running.incidents

    return lambda folder: dryrank.import_dumps(folder).culprits


def with_torch():
    from torch.distributed.flight_recorder.components import builder, config_manager, loader

    def analyze(folder):
        options = config_manager.JobConfig().parse_args([folder])
        details, version = loader.read_dir(options)
        found = builder.build_db(details, options, version).collectives
        return sorted({rank for each in found for rank in each.missing_ranks or ()})

    return analyze


TOOLS = {"dryrank import": with_dryrank, "torchfrtrace": with_torch}


def measure(tool, folder):
    analyze = TOOLS[tool]()
    began = time.perf_counter(), time.process_time()
    culprits = analyze(folder)
    wall, cpu = time.perf_counter() - began[0], time.process_time() - began[1]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        2**20 if sys.platform == "darwin" else 2**10
    )
    print(json.dumps({"wall": wall, "cpu": cpu, "peak": peak, "culprits": culprits}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024, help="a multiple of 8, from 16")
    parser.add_argument("--entries", type=int, default=2000, help="for each rank, from 100")
    parser.add_argument("--mesh", action="store_true", help="use data and tensor groups too")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(*options.measure)
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        write_dumps(folder, options.ranks, options.entries, options.mesh)
        for tool in TOOLS:
            command = [sys.executable, __file__, "--measure", tool, folder]
            output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            found[tool] = json.loads(output.splitlines()[-1])
    print(f"{options.ranks:,} ranks x {options.entries:,} entries; rank {CULPRIT} stops")
    print(f"{'':16}{'wall':>9}{'CPU':>9}{'peak':>12}  blames")
    for tool, it in found.items():
        times = f"{it['wall']:7.1f} s{it['cpu']:7.1f} s"
        print(f"{tool:16}{times}{it['peak']:8,.0f} MiB  {it['culprits']}")
    ours, theirs = found.values()
    speed_up, share = theirs["wall"] / ours["wall"], ours["peak"] / theirs["peak"]
    print(f"{speed_up:.1f} times as fast (target: {SPEED_UP})")
    print(f"{share:.0%} of the memory (target: under 100%)")
    return 0 if speed_up >= SPEED_UP and share < 1 and ours["culprits"] == [CULPRIT] else 1


if __name__ == "__main__":
    sys.exit(main())
