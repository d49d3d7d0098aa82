"""Whether ranks take the short way through the engine shows in nothing but the time."""

import signal
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from dryrank.exploration.schedules.departures import Departure, ReplayScheduler, Topic
from emulator.engine.lockstep import Lockstep
from emulator.launch.launcher import emulate
from emulator.model.job import Function, Isolation, Job
from tests.running import run

WORLD = 3
STEPS = {
    "all_reduce": lambda tensor: dist.all_reduce(tensor),
    "waited": lambda tensor: dist.all_reduce(tensor, async_op=True).wait(),
    "impatient": lambda tensor: dist.all_reduce(tensor, async_op=True).wait(timedelta(seconds=1)),
    "left in flight": lambda tensor: dist.all_reduce(tensor.clone(), async_op=True),
    "longer": lambda tensor: dist.all_reduce(torch.ones(5)),
    "refused": lambda tensor: dist.all_reduce(tensor, dist.ReduceOp.BAND),
    "barrier": lambda tensor: dist.barrier(),
    "all_gather": lambda tensor: dist.all_gather([tensor.clone() for _ in range(WORLD)], tensor),
    "broadcast": lambda tensor: dist.broadcast(tensor, 1),
    "nap": lambda tensor: time.sleep(0.001),
    "sleep": lambda tensor: time.sleep(100),
    "leave": lambda tensor: dist.destroy_process_group(),
}
common = st.sampled_from(["all_reduce", "waited", "barrier", "all_gather", "broadcast", "nap"])
places = st.tuples(st.integers(0, WORLD - 1), st.integers(0, 5))
programs = st.tuples(
    st.lists(common, min_size=2, max_size=6),
    st.dictionaries(places, st.sampled_from(list(STEPS)), max_size=2),
)


def perform(rank, steps, oddities):
    tensor = torch.rand(4)
    for place, step in enumerate(steps):
        STEPS[oddities.get((rank, place), step)](tensor)
    return tensor.tolist(), time.monotonic()


def the_long_way():
    return mock.patch.object(Lockstep, "_begin", return_value=False)


@settings(max_examples=50)
@given(programs, st.integers(0, 3))
def test_the_result_is_the_same_as_the_long_way(program, seed):
    def result():
        found = run(perform, WORLD, args=program, seed=seed, timeout=60, start_time="2026-01-01")
        return found.to_dict(), found.values

    with the_long_way():
        expected = result()
    assert result() == expected


def test_an_explorations_choices_are_the_same_as_the_long_way():
    def execution():
        schedule = Departure(Topic.TURN, 0, 3, 2), Departure(Topic.DELAY, 0, 1, 3)
        program = Function(perform, (["all_reduce"] * 4, {}))
        choices = ReplayScheduler(10**7, schedule)
        trace = emulate(Job(program, WORLD, Isolation.THREAD, backend="gloo"), None, choices).trace
        return trace.digest, list(choices.made), choices.schedule

    with the_long_way():
        expected = execution()
    with mock.patch.object(
        Lockstep, "_set_off", autospec=True, side_effect=Lockstep._set_off
    ) as spy:
        assert execution() == expected
    assert (spy.call_count, len(expected[2])) == (4, 2)


def test_an_interruption_shows_what_held_ranks_wait_in():
    def program(rank):
        dist.barrier()
        if rank == 2:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            while True:
                pass
        dist.all_reduce(torch.ones(1))

    with pytest.raises(KeyboardInterrupt, match=r"ranks 0-1 +wait in all_reduce"):
        run(program, WORLD)
