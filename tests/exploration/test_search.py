import os
import signal
import threading
import time
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

import dryrank
from tests.exploration.programs import (
    explore,
    gathers_as_they_come,
    reduces,
    store,
    takes_tickets,
    trusts_a_head_start,
)


@pytest.mark.parametrize("strategy", ["mixed", "pct", "complete"])
def test_a_rank_that_is_slow_for_a_while_is_found_and_shrunk_to_one_departure(strategy):
    found = explore(trusts_a_head_start, strategy=strategy)
    assert (found.passed, found.outcome, found.culprits) == (False, "crash", [1])
    (departure,) = found.departures
    assert departure.startswith("rank 0 is held back before ")
    assert found.plain.outcome == "ok"


def test_the_lag_bounds_how_far_a_rank_falls_behind():
    assert explore(trusts_a_head_start, 2, runs=10, lag=timedelta(microseconds=100)).passed


def test_a_bug_that_needs_two_orderings_keeps_both_departures():
    def program(rank):
        firsts = []
        for name in ("a", "b"):
            dist.barrier()
            firsts.append(store().add(name, 1) == 1)
        assert not (rank == 1 and all(firsts))

    found = explore(program, 2, strategy="random", varies="values")
    assert [text[:19] for text in found.departures] == ["rank 0 is held back"] * 2


def test_a_send_that_fits_only_the_usual_buffer_hangs_with_a_smaller_one():
    def program(rank):
        block = torch.zeros(200 << 10, dtype=torch.uint8).cuda()
        for sender in range(2):  # each direction connects in its first message
            (dist.send if rank == sender else dist.recv)(block[:1], 1 - rank)
        dist.send(block, 1 - rank)
        dist.recv(block, 1 - rank)

    found = explore(program, 2, backend="nccl")
    assert (found.plain.outcome, found.outcome) == ("ok", "hang")
    assert ["send buffer of 131,072 bytes" in text for text in found.departures] == [True]


def test_holding_ranks_back_never_runs_out_a_short_timeout():
    def program(rank):
        for step in range(30 * (rank == 0)):
            store().set(f"busy {step}", "1")
        while rank == 2 and not store().check(["done"]):
            pass
        if rank == 1:
            store().set("done", "1")
        dist.barrier()

    exploration = explore(program, timeout=0.008, runs=12, strategy="pct")
    assert (exploration.passed, exploration.findings) == (True, [])


def test_a_sleep_longer_than_the_lag_orders_ranks():
    def program(rank):
        time.sleep(0.02 * rank)
        return takes_tickets(rank)

    assert explore(program, runs=15).passed


def test_a_program_that_fails_on_the_plain_schedule_takes_one_run():
    found = explore(lambda rank: rank or dist.barrier())
    assert (found.outcome, found.runs, found.departures) == ("hang", 1, [])


def test_the_report_states_the_bound_of_pct():
    text = " ".join(str(explore(reduces, 2, runs=4, strategy="pct")).split())
    assert "With 2 ranks and 8 turns" in text
    assert "1 in 2 at depth 1, 1 in 16 at depth 2, 1 in 128 at depth 3" in text


def test_a_warning_that_only_another_schedule_gives_is_shown():
    def program(rank):
        work = dist.all_reduce(torch.ones(2), async_op=True)
        work.wait()
        if takes_tickets(rank) != rank + 1 or store().check(["odd"]):
            store().set("odd", "1")
            dist.all_reduce(torch.ones(2, 1))
        else:
            dist.all_reduce(torch.ones(1, 2))

    exploration = explore(program, runs=10)
    assert (exploration.passed, exploration.plain.findings) == (True, [])
    assert "[shape-differs]" in str(exploration)


def test_a_time_budget_ends_a_search_that_has_no_limit_on_runs():
    exploration = explore(reduces, 2, budget=0.2)
    assert exploration.passed
    assert "in the time allowed" in str(exploration)


@pytest.mark.parametrize(
    ("program", "options"),
    [
        (trusts_a_head_start, {"strategy": "pct", "args": [3]}),
        (gathers_as_they_come, {"varies": "values", "runs": 20}),
        (reduces, {"faults": ["stall: {for: 1s}", "nan"]}),
    ],
)
def test_the_verdict_is_the_same_for_any_number_of_workers(program, options):
    before = psutil.Process().children()
    one, three = (explore(program, **options, workers=workers) for workers in (1, 3))
    assert (str(one), one.result.digest, one.runs) == (str(three), three.result.digest, three.runs)
    assert psutil.Process().children() == before


def test_workers_are_replaced_after_a_while_and_no_run_is_lost(tmp_path, monkeypatch):
    def note_the_worker(_):
        with (tmp_path / "pids").open("a") as file:
            print(os.getpid(), file=file)

    monkeypatch.setattr("dryrank.exploration.workers.local.MAX_TASKS_PER_WORKER", 2)
    assert explore(reduces, 2, runs=9, workers=2, check=note_the_worker).runs == 9
    pids = (tmp_path / "pids").read_text().split()[2:]  # the plain schedule is run twice, here
    assert (len(pids), max(map(pids.count, pids))) == (8, 2)


@pytest.mark.slow
def test_workers_are_new_interpreters_where_there_is_no_fork(monkeypatch):
    alone = explore(gathers_as_they_come)
    monkeypatch.setenv("DRYRANK_FORK", "0")
    assert str(explore(gathers_as_they_come, workers=2)) == str(alone)


def test_a_program_that_writes_into_the_working_folder_is_run_one_at_a_time(tmp_path, monkeypatch):
    def program(rank):
        with open("pids", "a") as file:
            print(os.getpid(), file=file)

    monkeypatch.chdir(tmp_path)
    exploration = explore(program, 2, runs=5, workers=2)
    assert set((tmp_path / "pids").read_text().split()) == {str(os.getpid())}
    assert exploration.notices[0].startswith("pids changed while the program ran")


def test_a_failure_that_only_workers_have_is_no_finding():
    def program(rank, home):
        assert os.getpid() == home

    exploration = explore(program, 2, args=[os.getpid()], runs=5, workers=2)
    assert (exploration.passed, exploration.runs) == (True, 5)
    assert "passed alone" in exploration.notices[0]


def test_a_failure_that_does_not_repeat_is_reported_as_such():
    calls = []

    def program(rank):
        calls.append(rank)
        assert len(calls) != 4

    found = explore(program, 1)
    assert found.outcome == "crash"
    assert "may not replay" in str(found)


def test_ctrl_c_keeps_what_was_found(tmp_path):
    failures, main = [], threading.main_thread().ident

    def check(result):
        if result.values != [1, 2, 3]:
            failures.append(result)
            if len(failures) == 2:
                signal.pthread_kill(main, signal.SIGINT)
        return not failures or result.values == [1, 2, 3]

    file = tmp_path / "found.json"
    with pytest.raises(KeyboardInterrupt, match=r"(?s)the check did not hold.*may shrink further"):
        explore(takes_tickets, check=check, save=file, strategy="random")
    again = dryrank.replay(file, check=lambda result: None)
    assert again.values == failures[0].values


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"runs": 0}, "number of runs must be a whole number"),
        ({"workers": 1.5}, "number of workers"),
        ({"budget": -1}, "time budget"),
        ({"lag": "long"}, "the lag must be"),
        ({"strategy": "pcc"}, "did you mean 'pct'"),
        ({"varies": ["value"]}, "did you mean 'values'"),
        ({"check": "ok"}, "`check` must be a function"),
        ({"faults": ["crush"]}, "did you mean 'crash'"),
        ({"faults": ["stall: {for: ages}"]}, "stall.for"),
        ({"faults": ["lost_write"]}, "no call that lost_write could hit"),
        ({"faults": ["crash"], "strategy": "complete"}, "cannot be enumerated"),
        ({"expect": "fine"}, "unknown outcome"),
        ({"hardware": True}, "unknown argument 'hardware'"),
        ({"save": "/nowhere/found.json"}, "there is no folder"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(dryrank.InputError, match=message):
        explore(reduces, 2, **options)
