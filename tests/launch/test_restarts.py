import contextlib
import json
import os
import random
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import dryrank
from tests.running import reduce_five_times, run, scenario, statuses, verdict

KILL = {"crash": {"rank": 1, "before": "all_reduce", "nth": 3}}


def attempt():
    return int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def outcomes(result):
    return [each.outcome for each in result.attempts]


def count_with_a_checkpoint(rank):
    saved = Path(os.environ["DRYRANK_SCRATCH"], str(rank))
    for step in range(int(saved.read_text()) if saved.exists() else 0, 4):
        dist.all_reduce(torch.ones(1))
        saved.write_text(str(step + 1))
        print(attempt(), step)
    return str(saved), time.monotonic()


def test_a_killed_job_starts_anew_and_finds_its_files(isolation):
    result = run(count_with_a_checkpoint, faults=[KILL], max_restarts=3, isolation=isolation)
    assert (result.passed, result.restarts, outcomes(result)) == (True, 1, ["crash", "ok"])
    assert result.ranks[0].stdout == "0 0\n0 1\n1 2\n1 3\n"
    assert (result.attempts[0].passed, statuses(result.attempts[0])) == (
        False,
        ["failed", "killed"],
    )
    assert [(it.kind, it.message) for it in result.findings] == [
        ("warning", "in attempt 0, rank 1 died of SIGKILL (the job was restarted)")
    ]
    assert not Path(result.values[0][0]).parent.exists()
    assert result.count("all_reduce", rank=1) == 4


def test_time_goes_on_and_the_digest_covers_every_attempt():
    def sleeper(rank, first_value):
        began = time.monotonic()
        time.sleep(10)
        dist.all_reduce(torch.tensor([1 if attempt() else first_value]))
        assert attempt()
        return began

    one, same, other = (run(sleeper, args=[it], max_restarts=1, seed=3) for it in (1, 1, 2))
    assert one.digest == same.digest != other.digest
    assert one.virtual_seconds == pytest.approx(21, abs=0.2)
    started = run(lambda rank: time.monotonic()).values[0]
    assert one.values[0] - started == pytest.approx(11, abs=0.2)


def test_the_json_tells_of_each_attempt():
    data = json.loads(json.dumps(run(reduce_five_times, faults=[KILL], max_restarts=1).to_dict()))
    first, last = data["attempts"]
    assert (data["restarts"], first["outcome"], first["culprits"]) == (1, "crash", [1])
    assert (len(first["trace"]["calls"]), last["trace"], len(data["trace"]["calls"])) == (
        5,
        None,
        10,
    )
    assert last["started"] == pytest.approx(first["virtual_seconds"] + 1)


@pytest.mark.parametrize(
    ("extra", "fired_in"),
    [({}, [0]), ({"times": 2}, [0, 1]), ({"attempt": "all"}, [0, 1, 2, 3]), ({"attempt": 0}, [0])],
)
def test_a_fault_fires_once_unless_it_says_otherwise(extra, fired_in):
    result = run(reduce_five_times, faults=[{"crash": KILL["crash"] | extra}], max_restarts=3)
    assert [firing.attempt for firing in result.faults[0].fired] == fired_in
    assert result.passed == (len(fired_in) < 4)


def test_a_second_fault_strikes_during_the_recovery():
    second = "crash: {rank: 0, during: init_process_group, attempt: 1}"
    result = run(reduce_five_times, faults=[second, KILL], max_restarts=2)
    assert (result.passed, [each.culprits for each in result.attempts]) == (True, [[1], [0], []])
    exhausted = run(reduce_five_times, faults=[second, KILL], max_restarts=1)
    assert verdict(exhausted) == ("crash", "died", [0])


@pytest.mark.parametrize(("when", "time_fired"), [("at: 12s", 12), ("at: 3s, attempt: 1", 14)])
def test_a_time_counts_from_the_start_of_the_run_or_of_the_named_attempt(when, time_fired):
    def fails_once(rank):
        time.sleep(10)
        assert attempt()

    result = run(fails_once, faults=[f"crash: {{rank: 0, {when}}}"], max_restarts=2)
    assert [it.time for it in result.faults[0].fired] == [pytest.approx(time_fired, abs=0.2)]


def test_a_fault_for_an_attempt_that_never_came_fails_the_run():
    result = run(
        reduce_five_times, faults=[KILL, "stall: {rank: 0, at: 0, attempt: 2}"], max_restarts=2
    )
    assert (result.outcome, result.passed) == ("ok", False)
    assert result.faults[1].why_not == "the run ended with attempt 1, and it is set for 2"


def test_the_first_failure_of_the_programs_own_is_the_cause():
    def cannot_resume(rank):
        if attempt() == 1 and rank == 0:
            raise ValueError("torn")
        assert attempt() < 2
        reduce_five_times(rank)

    result = run(cannot_resume, faults=[KILL], max_restarts=3)
    assert verdict(result) == ("crash", "exception", [0])
    assert result.findings[0].message == "in attempt 1, rank 0 raised ValueError: torn"
    assert [it.kind for it in result.findings] == ["crash", "crash", "warning"]


def test_a_rank_that_is_ended_while_awaited_is_late_in_every_attempt():
    def dozes(rank):
        time.sleep(3600 * rank)
        return rank or dist.barrier()

    assert verdict(run(dozes, timeout=5, max_restarts=2)) == ("timeout", "slow-rank", [1])


def test_ranks_that_the_launcher_ends_write_nothing_more(isolation):
    def late_writer(rank):
        folder = Path(os.environ["DRYRANK_SCRATCH"])
        if attempt():
            return os.listdir(folder)
        try:
            time.sleep(60 * rank)
            return dist.barrier()
        finally:
            (folder / str(rank)).touch()

    assert run(late_writer, timeout=5, max_restarts=1, isolation=isolation).values[0] == ["0"]


def test_no_restart_makes_up_for_spoilt_data():
    faults = [KILL, "nan: {rank: 0, before: all_reduce}"]
    result = run(reduce_five_times, faults=faults, max_restarts=1)
    assert verdict(result) == ("mismatch", "corrupted-data", [0])


@pytest.mark.parametrize(
    ("lasts", "restarts", "outcome"), [("8s", 1, "ok"), ("forever", 2, "hang")]
)
def test_a_cut_link_outlives_a_restart(lasts, restarts, outcome):
    cut = f"partition: {{rank: 0, before: all_reduce, for: {lasts}}}"
    result = run(reduce_five_times, faults=[cut], timeout=5, max_restarts=2)
    assert (result.restarts, result.outcome) == (restarts, outcome)
    assert len(result.faults[0].fired) == 1


def test_the_launcher_restarts_neither_a_hang_nor_without_its_store():
    stalls = run(
        reduce_five_times, faults=["stall: {ranks: all, before: all_reduce}"], max_restarts=1
    )
    no_store = run(
        reduce_five_times, faults=["store_crash: {before: all_reduce}", KILL], max_restarts=1
    )
    assert (stalls.restarts, no_store.restarts) == (0, 0)


def test_a_rank_that_is_started_anew_gets_other_random_numbers():
    def draws(rank):
        print(random.random(), torch.rand(1).item())
        assert attempt()

    first, second = run(draws, max_restarts=1).ranks[0].stdout.splitlines()
    assert set(first.split()).isdisjoint(second.split())


def test_the_store_keeps_its_keys_and_restarts_can_be_expected():
    result = scenario(
        """
        world: 2
        max_restarts: 1
        steps:
          - store_add: {key: starts, ranks: 0}
          - destroy_process_group
          - init_process_group
          - all_reduce
        faults: [crash: {rank: 1, before: all_reduce}]
        expect: {restarts: {min: 2}, ranks: {0: {values: {store_add: 2}}}}
    """,
        seed=1,
    )
    assert [text.rpartition(": ")[2] for text in result.unmet] == [
        "the run had 1 restart, not at least 2"
    ]


@pytest.mark.parametrize("removes_it", [False, True])
def test_a_file_store_of_killed_ranks_keeps_its_keys_until_it_is_removed(removes_it):
    def through_a_file(rank):
        path = os.environ["DRYRANK_SCRATCH"] + "/store"
        with contextlib.suppress(FileNotFoundError):
            os.remove(path) if removes_it and rank == 0 else time.sleep(1)
        dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=2)
        reduce_five_times(rank)

    runs = [dryrank.run(through_a_file, 2, seed=n, faults=[KILL], max_restarts=1) for n in range(6)]
    assert {result.outcome for result in runs} == ({"ok"} if removes_it else {"ok", "race"})


def test_a_script_that_connects_as_before_can_meet_the_keys_of_the_attempt_before(script, command):
    name = script("""
        import torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
    """)
    options = "-n", 2, "--max-restarts", 1, "--fault", "crash: {rank: 1, before: barrier}"
    runs = [command("run", "--isolation=thread", f"--seed={n}", *options, name) for n in range(4)]
    assert runs[0][0] == 0
    assert "after 1 restart" in runs[0][2]
    report = next(stderr for status, _, stderr in runs if status == 1)
    assert "race: in attempt 1, rank " in report
    assert "left over from the attempt before a restart [stale-key]" in report


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_restarts": -1}, "whole number from 0"),
        ({"max_restarts": "2"}, "whole number from 0"),
        ({"faults": ["crash: {rank: 0, at: 1s, attempt: last}"]}, "a number from 0, or `all`"),
    ],
)
def test_bad_input_is_refused(options, words):
    with pytest.raises(dryrank.InputError, match=words):
        run(reduce_five_times, **options)
