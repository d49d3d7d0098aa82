"""Dumps that leave out what has completed, and those whose batches never show as completed."""

import pickle
import random

import pytest

import dryrank
from tests.incidents.jobs import FAULTS, HEALTHY, TICK, Job, verdict

pytestmark = pytest.mark.filterwarnings("ignore:barrier.*using the device")

NAMES = {"t": "TENSOR_MODEL_PARALLEL_GROUP", "e": "EXPERT_GROUP", "p": "PIPELINE_GROUP"}
ORDER = ["0", *(f"{kind}{number}" for kind in NAMES for number in range(32))]


def only_pending(content):
    return content | {"entries": [it for it in content["entries"] if it["state"] != "completed"]}


def with_status(content):
    """Names the groups by number, as torch does, and adds what the watchdog has seen."""
    numbers = {name: str(number * 3) for number, name in enumerate(ORDER)}
    status, entries = {}, []
    for entry in content["entries"]:
        name, description = entry["process_group"]
        own = status.setdefault(str(2 * entry["pg_id"]), {"last_completed_collective": -1})
        if entry["retired"]:
            key = "p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"
            own["last_completed_collective"] = entry[key]
        group = numbers[name], NAMES.get(name[0], description)
        entries.append(entry | {"process_group": group, "pg_id": 2 * entry["pg_id"]})
    used = {entry["process_group"][0] for entry in entries}
    config = {numbers[name]: it for name, it in content["pg_config"].items()}
    config = {name: it for name, it in sorted(config.items()) if name in used}
    return content | {"entries": entries, "pg_status": status, "pg_config": config}


def as_megatron_dumps(content):
    return only_pending(with_status(content))


def program(tensor, data, stages):
    """Returns the groups of a job with experts and a pipeline, and its calls in order."""
    size = tensor * data
    world = size * stages
    groups = {f"t{n}": range(n * tensor, (n + 1) * tensor) for n in range(world // tensor)}
    groups |= {f"e{n}": range(n * size, (n + 1) * size) for n in range(stages)}
    groups |= {f"p{n}": range(n, world, size) for n in range(size)}
    calls = []
    for stage in list(range(stages)) * 8:
        own = [f"t{stage * data + n}" for n in range(data)]
        for name in ("broadcast", "_all_gather_base", "_reduce_scatter_base"):
            calls += [(name, group, groups[group]) for group in own]
            calls += [("all_to_all", f"e{stage}", groups[f"e{stage}"])] * (name != "broadcast")
        for n in range(size if stage + 1 < stages else 0):
            calls.append(("message", f"p{n}", groups[f"p{n}"][stage : stage + 2]))
    return Job(world, **groups), calls


def hung(layout, hit, blind_for=0, seed=0):
    """The ranks that are hit stop at one point. Each other rank queues calls behind its wait.

    With `blind_for`, they see none of their last calls end, and their hosts may post some more.
    """
    job, calls = program(*layout)
    rng = random.Random(seed)
    stop = rng.randrange(len(calls) // 3, len(calls) // 2)
    room = {rank: rng.randrange(12, 20) for rank in job.entries}
    room |= {rank: rng.randrange(8) if blind_for else 0 for rank in hit}
    blocked = set()
    for index, (name, group, ranks) in enumerate(calls):
        blocked |= set(hit) if index == stop else set()
        is_done = blocked.isdisjoint(ranks)
        if index == stop:
            for rank in hit if blind_for else ():
                for entry in job.entries[rank][-blind_for:]:
                    entry.update(state="scheduled", retired=False)
        posting = [rank for rank in ranks if is_done or room[rank]]
        for rank in () if is_done else posting:
            room[rank] -= 1
        blocked |= set() if is_done else set(ranks)
        if name != "message":
            job.call(name, group=group, ranks=posting, done=is_done)
            continue
        job.now += TICK
        for rank, verb, peer in zip(ranks, ("send", "recv"), ranks[::-1], strict=True):
            if rank in posting:
                job.post(rank, verb, peer, group=group, done=is_done)
    return job


def test_ranks_that_others_have_passed_are_said_to_have_stopped(tmp_path):
    folder = hung((2, 2, 4), [12, 14], blind_for=9).save(tmp_path / "d", change=as_megatron_dumps)
    result = dryrank.import_dumps(folder, scenario=tmp_path / "made.yaml")
    assert verdict(result) == ("hang", ["stalled"], [12, 14])
    assert result.findings[0].message.startswith("ranks 12, 14 stopped while")
    assert "on the EXPERT_GROUP of ranks 12-15" in result.findings[0].message
    assert "never saw the end of" in str(result)
    assert verdict(dryrank.run(tmp_path / "made.yaml")) == verdict(result)


@pytest.mark.parametrize("change", [as_megatron_dumps, with_status])
@pytest.mark.parametrize("seed", range(40))
def test_the_ranks_that_were_hit_are_found_in_any_layout(seed, change, tmp_path):
    rng = random.Random(seed)
    tensor, data, stages = rng.choice([2, 4]), rng.choice([1, 2]), rng.choice([2, 3, 4])
    # A rank that is hit can be told from a waiting one only by a healthy peer.
    world = tensor * data * stages
    firsts = rng.sample(range(0, world, tensor), rng.choice([1, 2]) if world > 4 else 1)
    hit = sorted(first + rng.randrange(tensor) for first in firsts)
    least = 9 if change is with_status else 5  # a shorter lag in whole dumps may be their skew
    job = hung((tensor, data, stages), hit, rng.choice([0, least, 9]), seed)
    assert verdict(job.diagnose(tmp_path, change=change)) == ("hang", ["stalled"], hit)


@pytest.mark.parametrize("seed", range(12))
def test_an_emulated_runs_culprits_are_found_from_its_pending_calls(seed, tmp_path):
    rng = random.Random(seed)
    mesh = {"data": rng.choice([2, 3]), "tensor": rng.choice([3, 4])}
    kinds = ["all_reduce", "all_gather", "broadcast", "reduce_scatter"]
    steps = [{rng.choice(kinds): {"group": group}} for group in [*mesh, "tensor"]]
    steps += [{"all_reduce": {"group": "tensor"}}, {"all_reduce": {"group": "data"}}]
    rank = rng.randrange(mesh["data"] * mesh["tensor"])
    stall = {"rank": rank, "before": next(iter(rng.choice(steps))), "nth": 3}
    keys = {"backend": "nccl", "mesh": mesh, "steps": [{"repeat": 5, "steps": steps}]}
    dryrank.run(keys | {"faults": [{"stall": stall}]}).save_dumps(tmp_path)
    whole = dryrank.import_dumps(tmp_path)
    for file in tmp_path.iterdir():
        file.write_bytes(pickle.dumps(only_pending(pickle.loads(file.read_bytes())), 2))
    assert (
        verdict(dryrank.import_dumps(tmp_path)) == verdict(whole) == ("hang", ["stalled"], [rank])
    )


@pytest.mark.parametrize(
    "name", [name for name in FAULTS if "Gloo" not in name and "long before" not in name]
)
def test_a_fault_is_found_from_the_pending_calls_alone(name, tmp_path):
    build, expected, *without = FAULTS[name]
    result = build().diagnose(tmp_path, without=without[0] if without else (), change=only_pending)
    assert verdict(result) == expected


def test_a_file_that_was_not_collected_does_not_hide_the_ranks_that_stopped(tmp_path):
    job = hung((2, 2, 4), [12, 14], blind_for=9)
    result = job.diagnose(tmp_path, without=[13], change=as_megatron_dumps)
    assert verdict(result) == ("hang", ["stalled"], [12, 14])


@pytest.mark.parametrize("lost", range(16))
def test_a_file_that_was_not_collected_does_not_hide_silent_ranks(lost, tmp_path):
    result = hung((4, 2, 2), [9, 14]).diagnose(tmp_path, without=[lost], change=as_megatron_dumps)
    assert result.findings[0].code == "stalled"
    assert {9, 14} <= set(result.culprits) <= {9, 14, lost}
    # Only a rank of their stage can be what they wait for.
    assert (lost in result.culprits) == (result.confidence == "low") == (lost >= 8)


@pytest.mark.parametrize("tensor", [2, 4])
def test_ranks_that_connect_to_a_dead_one_are_not_blamed(tensor, tmp_path):
    steps = [{"repeat": 3, "steps": ["all_reduce", {"all_reduce": {"group": "tensor"}}]}]
    keys = {"backend": "nccl", "mesh": {"data": 2, "tensor": tensor}, "steps": steps}
    crash = {"rank": 1, "before": "all_reduce", "nth": 2}
    dryrank.run(keys | {"faults": [{"crash": crash}]}).save_dumps(tmp_path)
    assert verdict(dryrank.import_dumps(tmp_path)) == ("crash", ["died"], [1])


def test_a_rank_that_is_past_a_broadcast_is_not_waited_for(tmp_path):
    job = Job(3).call(times=4).call("broadcast", ranks=[0]).call("broadcast", ranks=[1], done=False)
    result = job.call(ranks=[0, 1], done=False).diagnose(tmp_path, change=only_pending)
    assert verdict(result) == ("hang", ["stalled"], [2])


def test_a_rank_left_in_the_call_during_which_another_failed_is_not_blamed(tmp_path):
    job = Job(4).call(times=3).call(ranks=[0, 1, 2], times=3).call(ranks=[3], done=False, times=4)
    job.call(ranks=[0, 1]).call(ranks=[2], done=False).call(ranks=[0, 1, 2], done=False)
    assert verdict(job.diagnose(tmp_path, change=only_pending)) == ("hang", ["stalled"], [3])


def test_the_parts_of_completed_batches_are_not_taken_for_pending(tmp_path):
    job = Job(4).call().ring().call().ring().call(ranks=[0, 1, 3], done=False)
    assert verdict(job.diagnose(tmp_path, change=only_pending)) == ("hang", ["stalled"], [2])


def test_dumps_of_moments_far_apart_are_no_hang(tmp_path):
    job = Job(3).call(times=60).as_at([20, 40, 50])
    assert verdict(job.diagnose(tmp_path, change=only_pending)) == HEALTHY


def test_calls_that_ended_since_the_watchdog_looked_are_a_sign_of_running(tmp_path):
    job = Job(4).call(times=5).call(retired=False).call(done=False).call(ranks=[0], done=False)
    assert verdict(job.diagnose(tmp_path, change=as_megatron_dumps)) == HEALTHY


@pytest.mark.parametrize("status", [7, {"x": 1}, {"0": {"last_completed_collective": [1]}}])
def test_a_status_that_makes_no_sense_is_passed_over(status, tmp_path):
    job = Job(3).call().call(ranks=[0, 1], done=False)
    result = job.diagnose(tmp_path, change=lambda it: only_pending(it) | {"pg_status": status})
    assert verdict(result) == ("hang", ["stalled"], [2])


def hooked_ring(job, ranks=None):
    """A batch as torch 2.15 records it: retired at once, with no closing entry."""
    job.now += TICK
    for rank in job.entries if ranks is None else ranks:
        for verb, step in (("send", 1), ("recv", -1)):
            job.post(rank, verb, (rank + step) % len(job.entries))
            job.entries[rank][-1]["retired"] = True
    return job


def hooked(steps=3):
    job = Job(4, "nccl2")
    for _ in range(steps):
        hooked_ring(job).call()
    return job


@pytest.mark.parametrize("change", [dict, only_pending])
@pytest.mark.parametrize("kept", [7, 100])
def test_retired_messages_have_ended(kept, change, tmp_path):
    job = hooked_ring(hooked())
    assert verdict(job.wrap(lambda _: kept).diagnose(tmp_path, change=change)) == HEALTHY
    job = hooked_ring(hooked()).call(ranks=[0, 1, 3], done=False).wrap(lambda _: kept)
    assert verdict(job.diagnose(tmp_path, change=change)) == ("hang", ["stalled"], [2])


def test_a_receive_that_failed_has_not_ended_with_a_later_call(tmp_path):
    job = Job(3, t0=[0, 1]).call(times=3)
    for rank in (0, 1):
        job.post(rank, "recv", 2)
        job.entries[rank][-1]["retired"] = True
    assert verdict(job.call(group="t0").diagnose(tmp_path)) == ("hang", ["stalled"], [2])


@pytest.mark.parametrize("lag", [1, 3])
def test_a_whole_dump_that_is_a_moment_older_is_no_hang(lag, tmp_path):
    job = Job(4).call(times=20)
    for _ in range(lag):
        job.call()
        job.entries[0][-1].update(state="scheduled", retired=False)
    assert verdict(job.call(done=False).diagnose(tmp_path, change=with_status)) == HEALTHY


@pytest.mark.parametrize("change", [dict, only_pending])
@pytest.mark.parametrize("kept", [9, 100])
def test_a_retired_message_with_no_other_end_is_pending(kept, change, tmp_path):
    job = hooked_ring(hooked(8), [0, 1, 3]).call(ranks=[0], done=False).wrap(lambda _: kept)
    folder = job.save(tmp_path / "dumps", change=change)
    result = dryrank.import_dumps(folder, scenario=tmp_path / "made.yaml")
    assert verdict(result) == ("hang", ["stalled"], [2])
    assert verdict(dryrank.run(tmp_path / "made.yaml")) == verdict(result)
