import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import dryrank
from dryrank.cli.commands.scenarios import HOME
from tests.exploration.programs import explore, reduces, store, takes_tickets


def test_a_sweep_tries_every_phase_of_every_call_of_every_rank():
    def program(rank):
        store().set(f"from {rank}", "1")
        dist.barrier()

    swept = explore(program, 2, sweep=True)
    assert {point.fault for point in swept.points} == {
        f"crash: {{rank: {rank}, {phase}: {call}, nth: 1}}"
        for rank in range(2)
        for phase in ("before", "during", "after")
        for call in ("init_process_group", "store_set", "barrier")
    }
    survived = [point.fault for point in swept.points if point.survived]
    assert survived == [f"crash: {{rank: {rank}, after: barrier, nth: 1}}" for rank in range(2)]
    assert (swept.passed, swept.complete, swept.faults) == (False, True, [swept.points[0].fault])
    rows = [line.split() for line in str(swept).splitlines() if line.endswith("survived")]
    assert [row[:6] for row in rows] == [["crash", "ranks", "0-1", "after", "barrier", "1"]]
    assert str(swept).endswith("failed: the program survives 2 of 18 points")


def test_an_expectation_says_what_surviving_is():
    swept = explore(reduces, 2, args=[1], faults=["stall"], sweep=True, expect="hang")
    failed = [point.fault for point in swept.points if not point.survived]
    assert failed == [f"stall: {{rank: {rank}, after: all_reduce, nth: 1}}" for rank in range(2)]


def test_a_check_says_what_surviving_is_whatever_the_outcome():
    def is_noticed_at_once(result):
        assert result.virtual_seconds < 1, "it took long"

    swept = explore(reduces, 2, args=[1], sweep=True, check=is_noticed_at_once)
    failed = {point.fault for point in swept.points if not point.survived}
    assert failed
    assert all("init_process_group" in fault for fault in failed)
    assert "the check raised AssertionError: it took long" in str(swept)


def test_a_sweep_in_which_no_fault_fires_does_not_pass():
    swept = explore(lambda rank: dist.all_reduce(torch.tensor(1)), 2, faults=["nan"], sweep=True)
    assert not swept.passed
    assert "at 4 more the fault never fired" in str(swept)


def test_drawn_faults_shrink_to_the_one_that_matters():
    found = explore(reduces, faults=["stall: {for: 1s}", "bit_flip"], seed=3)
    assert (found.outcome, found.departures) == ("mismatch", [])
    assert [fault.partition(":")[0] for fault in found.faults] == ["bit_flip"]


def test_a_second_fault_is_drawn_while_the_program_recovers():
    def program(rank):
        Path(os.environ["DRYRANK_SCRATCH"], "attempt").touch()
        reduces(rank, steps=1)
        dist.barrier()

    found = explore(program, 2, faults=["crash"], max_restarts=1, runs=16)
    assert (found.outcome, found.result.restarts) == ("crash", 1)
    assert ["attempt: 1" in fault for fault in found.faults] == [False, True]
    assert explore(program, 2, faults=["crash"], max_restarts=2, runs=16).passed


@pytest.mark.slow
def test_training_resumes_wherever_it_is_killed_and_again_while_it_recovers():
    swept = dryrank.explore(HOME / "restarts/ddp_resumes.yaml", sweep=True)
    assert (swept.passed, swept.complete) == (True, True), str(swept)
    assert sum("attempt: 1" in point.fault and point.survived for point in swept.points) > 50


@pytest.mark.slow
def test_the_sweep_finds_the_torn_checkpoint():
    swept = dryrank.explore(HOME / "restarts/torn_checkpoint.yaml", sweep=True)
    survived = {point.fault: point.survived for point in swept.points}
    at_barriers = [survived[f"crash: {{rank: 0, before: barrier, nth: {n}}}"] for n in range(1, 9)]
    assert at_barriers == [False, True] * 4
    assert (swept.passed, swept.outcome) == (False, "ok")


def test_shrinking_keeps_a_fault_where_the_check_holds_only_after_one():
    def program(rank):
        ticket = takes_tickets(rank)
        dist.barrier()
        return ticket

    def check(result):
        return result.faults and result.values == [1, 2]

    found = explore(program, 2, faults=["slow: {by: 1us}"], check=check, strategy="random")
    assert (len(found.faults), found.result.values) == (1, [2, 1])


def test_what_ranks_printed_before_a_restart_is_no_result():
    def program(rank):
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            dist.all_reduce(torch.ones(1))
            print("got through")

    kill = "crash: {rank: 1, during: all_reduce}"
    exploration = explore(program, 2, faults=[kill], max_restarts=1, runs=4)
    assert exploration.passed, str(exploration)


@pytest.mark.parametrize("name", ["check", "compare"])
def test_a_check_may_fail_in_pytests_way(name):
    def judge(*results):
        if results[-1].values != (results[0].values if name == "compare" else [1, 2]):
            pytest.fail("out of order")

    assert explore(takes_tickets, 2, **{name: judge}).result.values == [2, 1]


def test_a_sweep_passes_on_the_notes_of_the_runs_that_survived():
    def program(rank):
        kept = store()
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
            for _ in range(2):
                dist.destroy_process_group()
                dist.init_process_group("gloo", store=kept, rank=rank, world_size=2)

    swept = explore(program, 2, sweep=True, runs=3, max_restarts=1)
    assert (swept.passed, swept.plain.notices) == (True, [])
    assert str(swept).count("stale-key") == 1
