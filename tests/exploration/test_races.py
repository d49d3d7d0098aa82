import dataclasses
import datetime
import itertools
import logging
import os
import secrets
import sys
import tempfile
import time
import types
import uuid
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist

import dryrank
from tests.exploration.programs import explore, gathers_as_they_come, reduces, store, takes_tickets
from tests.running import lines


def test_a_race_shows_both_results_and_what_separates_them():
    found = explore(gathers_as_they_come)
    (finding,) = found.findings
    assert (found.outcome, finding.code, found.culprits) == ("race", "depends-on-schedule", [0])
    assert (found.plain.values[0], found.result.values[0]) == ([1, 2], [2, 1])
    assert "returns value[0] = 1 on the plain schedule" in finding.text
    assert "returns value[0] = 2 on this one" in finding.text
    assert "takes the message of rank 2, not of rank 1" in finding.text
    assert "dist.recv" in lines(finding, 0)[0]
    assert len(found.departures) == 1


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_a_race_in_the_output_is_found_among_clock_readings_and_noise(stream):
    def program(rank):
        print(time.time(), uuid.uuid4(), f"ticket={takes_tickets(rank)}", file=getattr(sys, stream))

    found = explore(program, 2)
    assert found.outcome == "race"
    assert "another answer from store.add" in str(found)


def prints_timings(rank):
    began = time.perf_counter()
    while not (rank == 0 or store().check(["go"])):
        time.sleep(0.001)
    store().set("go", "1")
    reduces(rank)
    print(f"{time.perf_counter() - began:.3f} s, at {datetime.datetime.now()}")
    stamps = [None] * 2
    dist.all_gather_object(stamps, time.time())
    return stamps


def logs(rank):
    reduces(rank)
    record = logging.makeLogRecord({"msg": "done"})
    print(logging.Formatter("%(asctime)s %(created)f %(message)s").format(record))


def prints_noise(rank):
    with tempfile.NamedTemporaryFile() as file:
        print(os.getpid(), file.name, object(), secrets.randbits(1))
    return uuid.uuid4(), object(), lambda: None


def warns_once(rank):
    if takes_tickets(rank) == 1:
        sys.stderr.write(warnings.formatwarning("once", UserWarning, __file__, 1))


def returns_nans(rank):
    odd = torch.tensor([float("nan"), -0.0 if takes_tickets(rank) == 1 else 0.0])
    return odd, odd.bfloat16(), odd.numpy(), float("nan"), odd.tolist() * 40, torch.nn.Linear(2, 2)


def reads_the_clock_while_it_polls(rank):
    for _ in range(2):
        began, work = time.monotonic(), dist.all_reduce(torch.ones(1), async_op=True)
        while (waited := time.monotonic() - began) < 5 and not work.is_completed():
            time.sleep(0.0001)
        print(waited)


@pytest.mark.parametrize(
    "program",
    [prints_timings, logs, prints_noise, warns_once, returns_nans, reads_the_clock_while_it_polls],
)
def test_what_is_not_the_schedules_doing_is_no_race(program):
    exploration = explore(program, 2, runs=12)
    assert exploration.passed, str(exploration)


def test_a_race_is_found_beside_a_polled_clock():
    def program(rank):
        reads_the_clock_while_it_polls(rank)
        return takes_tickets(rank)

    assert "returns 2 on this one" in str(explore(program, 2))


def test_times_between_cuda_events_are_no_race():
    def program(rank):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        dist.all_reduce(torch.ones(1).cuda())
        end.record()
        torch.cuda.synchronize()
        return start.elapsed_time(end)

    assert explore(program, 2, backend="nccl", runs=4).passed


def test_a_value_that_cannot_be_taken_apart_does_not_end_the_search():
    def program(rank):
        peers = [types.SimpleNamespace(library=torch) for _ in range(20)]
        for peer in peers:
            peer.peers = list(peers)
        return torch.nn.LazyLinear(2), peers

    assert explore(program, 1, runs=2).passed


def test_a_race_under_a_key_that_shows_an_address_is_named_without_the_address():
    found = explore(lambda rank: {object(): takes_tickets(rank)}, 2)
    assert "value[<object object at 0x>] = " in str(found)


def test_what_an_earlier_run_left_behind_is_no_race():
    count = itertools.count()
    assert explore(lambda rank: min(next(count), 5), 1, runs=10).passed


@dataclasses.dataclass
class Box:
    content: object


class Slotted:
    __slots__ = ("content",)

    def __init__(self, content):
        self.content = content


@pytest.mark.parametrize(
    ("wrap", "shown"),
    [
        (lambda n: {"w": torch.tensor([0.0] * 99 + [n])}, "value['w'][99] = 2.0"),
        (lambda n: torch.tensor(n, dtype=torch.bfloat16, requires_grad=True), "returns 2.0"),
        (lambda n: torch.tensor([[0, n]]).to_sparse(), "value[0, 1] = 2"),
        (lambda n: Box(np.array([n, float("nan")])), "value.content[0] = 2.0"),
        (lambda n: Slotted(n), "value.content = 2"),
        (lambda n: torch.nested.nested_tensor([[n]]), "value[0][0] = 2"),
        (lambda n: [0] * n, "value[1] = 0"),
        (lambda n: {n}, "returns {2}"),
        (lambda n: ValueError(n), "value.args[0] = 2"),
    ],
)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_difference_is_found_within_any_kind_of_value(wrap, shown):
    assert f"{shown} on this one" in str(explore(lambda rank: wrap(takes_tickets(rank)), 2))


def test_the_random_state_is_the_same_in_every_run():
    def program(rank):
        reduces(rank)
        return torch.rand(2).tolist()

    exploration = explore(program, 2, seed=5, runs=6)
    assert exploration.passed
    assert exploration.result.values == dryrank.run(program, 2, "gloo", seed=5).values


@pytest.mark.parametrize(
    "options",
    [
        {"varies": ["values"]},
        {"ignore": ["depends-on-schedule"]},
        {"compare": lambda one, other: sorted(one.values) == sorted(other.values)},
    ],
)
def test_a_difference_can_be_declared_as_intended(options):
    assert explore(takes_tickets, runs=8, **options).passed


def test_a_users_comparison_can_find_a_race_and_its_own_mistakes_are_named():
    assert explore(takes_tickets, compare=lambda a, b: a.values[2] == b.values[2]).outcome == "race"
    with pytest.raises(dryrank.InputError, match="the comparison raised IndexError"):
        explore(takes_tickets, compare=lambda a, b: a.values[3])


def test_a_comparison_that_never_holds_is_said_to_find_nothing():
    exploration = explore(takes_tickets, 2, runs=2, compare=lambda a, b: False)
    assert "so it could find no race" in exploration.notices[0]


def test_the_first_event_at_which_a_program_is_not_deterministic_is_named():
    def program(rank):
        dist.barrier()
        dist.all_reduce(torch.tensor(secrets.randbits(60) * rank))

    exploration = explore(program, 2, runs=3)
    assert (exploration.passed, exploration.complete) == (True, False)
    assert "rank 1  gets to all_reduce(int64[]) with other values" in exploration.notices[0]
    assert "secrets.randbits" in exploration.notices[0]
