"""Whatever is done to a correct program, the diagnosis has an answer that fits the facts."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.running import run

WORLD = 4
MEMBERS = [[0, 1, 2, 3], [0, 1, 2], [1, 3]]
TIMEOUT = timedelta(seconds=60)


def ring(group, tensor):
    me, size = group.rank(), group.size()
    work = dist.isend(tensor, group=group, group_dst=(me + 1) % size)
    dist.recv(tensor.clone(), group=group, group_src=(me - 1) % size)
    work.wait()


def gather(group, tensor):
    parts = [tensor.clone() for _ in range(group.size())] if group.rank() == 0 else None
    dist.gather(tensor, parts, group=group, group_dst=0)


OPERATIONS = [
    lambda group, tensor: dist.all_reduce(tensor, group=group),
    lambda group, tensor: dist.all_reduce(tensor, group=group, async_op=True).wait(),
    lambda group, tensor: dist.broadcast(tensor, group=group, group_src=1),
    lambda group, tensor: dist.barrier(group),
    lambda group, tensor: dist.monitored_barrier(group, TIMEOUT),
    lambda group, tensor: dist.all_gather_object([None] * group.size(), 1, group),
    gather,
    ring,
]
steps = st.tuples(st.integers(0, len(OPERATIONS) - 1), st.integers(0, len(MEMBERS) - 1))
programs = st.lists(steps, min_size=1, max_size=6)
ranks, places, seeds = st.integers(0, WORLD - 1), st.integers(0, 5), st.integers(0, 9)


def perform(rank, program, victim=None, place=0, harm=None):
    groups = [dist.new_group(members, TIMEOUT) for members in MEMBERS]
    for index, (operation, group) in enumerate([*program, (3, 0)]):
        time.sleep((rank * 7 + index) % 3)
        times = 1
        if rank == victim and index == place % len(program):
            time.sleep(100 * (harm == "sleep"))
            assert harm != "raise"
            if harm == "leave":
                return
            times = {"skip": 0, "repeat": 2}.get(harm, 1)
        for _ in range(times * (rank in MEMBERS[group])):
            OPERATIONS[operation](groups[group], torch.ones(3))


@settings(max_examples=40)
@given(programs, seeds)
def test_a_correct_program_has_no_findings(program, seed):
    result = run(perform, WORLD, args=(program,), seed=seed)
    assert (result.outcome, result.findings) == ("ok", [])


@pytest.mark.parametrize(
    ("harm", "outcome"), [("sleep", "timeout"), ("raise", "crash"), ("leave", "hang")]
)
@settings(max_examples=60)
@given(programs, ranks, places, seeds)
def test_the_one_rank_that_is_slow_or_gone_is_blamed(harm, outcome, program, victim, place, seed):
    result = run(perform, WORLD, args=(program, victim, place, harm), seed=seed)
    assert [finding.kind for finding in result.findings] == [outcome], str(result)
    assert victim in result.culprits, str(result)
    assert result.culprits == [victim] or "can't tell" in str(result), str(result)


@settings(max_examples=100)
@given(programs, ranks, places, st.sampled_from(["skip", "repeat"]), seeds)
def test_a_skipped_or_repeated_call_never_passes_unexplained(program, victim, place, harm, seed):
    result = run(perform, WORLD, args=(program, victim, place, harm), seed=seed)
    if victim not in MEMBERS[program[place % len(program)][1]]:
        assert (result.outcome, result.findings) == ("ok", [])
    else:
        assert result.outcome in ("hang", "mismatch"), str(result)
        assert result.findings[0].code != "unexplained"
        assert victim in {place.rank for place in result.findings[0].locations}, str(result)
