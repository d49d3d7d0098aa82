import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import dryrank
from tests.running import lines, reduce_five_times, run, scenario, statuses, verdict

MIXED = """
world: 3
groups: {pair: [0, 1], unused: all}
steps:
  - repeat: 3
    steps:
      - compute: 1s
      - all_reduce
      - all_reduce: {group: pair}
      - all_gather_into_tensor
      - store_set: "k/{round}"
      - isend: {dst: next}
      - recv: {src: previous}
      - wait
"""


@pytest.mark.parametrize(
    ("trigger", "occasions"),
    [
        ("before: all_reduce, nth: 4", ["before its 4th all_reduce"]),
        ("after: all_reduce, nth: 2, group: pair", ["after its 4th all_reduce"]),
        ("during: all_reduce, nth: 2, group: default", ["during its 3rd all_reduce"]),
        ("before: collective, nth: 2, group: [0, 1, 2]", ["before its 1st all_gather"]),
        (
            "before: all_gather_into_tensor, nth: 2, times: 5",
            ["before its 2nd all_gather", "before its 3rd all_gather"],
        ),
        ("nth: 4", ["before its 1st send"]),
        ("after: irecv, at: 1500ms", ["after its 2nd recv"]),
        ("at: 2500ms", ["before its 5th all_reduce"]),
        ("key: k/2", ["before its 3rd store_set"]),
        ("after: init", ["after its 1st init_process_group"]),
        ("during: new_group, group: pair", ["during its 1st new_group"]),
    ],
)
def test_a_trigger_picks_its_call(trigger, occasions):
    result = scenario(MIXED, faults=[f"slow: {{rank: 0, by: 1ms, {trigger}}}"])
    assert result.passed, str(result)
    assert [firing.occasion for firing in result.faults[0].fired] == occasions


def test_a_probability_follows_the_seed():
    def drawn(seed):
        fault = "slow: {ranks: all, by: 1ms, probability: 0.3}"
        fired = scenario(MIXED, faults=[fault], seed=seed).faults[0].fired
        return sorted((firing.ranks, firing.occasion) for firing in fired)

    assert drawn(1) == drawn(1) != drawn(2)
    assert 5 < len(drawn(1)) < 22  # of 42 calls


@pytest.mark.parametrize(
    ("fault", "why"),
    [
        (
            "crash: {rank: 2, before: all_reduce, nth: 4}",
            "rank 2 finished after 3 all_reduce calls",
        ),
        (
            "crash: {rank: 2, before: barrier}",
            "0 barrier calls (it made 3 all_reduce, 3 all_gather",
        ),
        ("crash: {rank: 2, group: pair}", "0 calls on the group 'pair'"),
        ("slow: {ranks: 1-2, by: 1s, before: all_reduce, nth: 5}", "rank 2 finished after 3"),
        ("crash: {rank: 2, group: unused}", "0 calls on the group 'unused'"),
        ("stall: {rank: 1, at: 1h}", "the run ended after 3 s, and it is set for 3600 s"),
        ("skip: {rank: 1, probability: 0.0001}", "none of rank 1's 15 calls drew it"),
        ("nan: {rank: 1, nth: 1, element: 9}", "its 1st all_reduce has no element 9"),
        ("wrong_dtype: {rank: 1, nth: 1, dtype: float32}", "already has torch.float32"),
        ("lost_write: {key: other}", "0 store_write calls on the key 'other'"),
    ],
)
def test_a_fault_that_never_fired_fails_the_run_and_says_why(fault, why):
    result = scenario(MIXED, faults=[fault], ignore=["fault-never-fired"])
    assert (result.outcome, result.passed) == ("ok", False)
    assert why in result.faults[0].why_not
    assert why in str(result)


def test_ddps_own_calls_are_counted_and_can_be_hit(isolation):
    def train(rank):
        model = DistributedDataParallel(torch.nn.Linear(2, 2))
        for step in range(5):
            print(step)
            model(torch.ones(2)).sum().backward()

    fault = {"crash": {"rank": 1, "after": "all_reduce", "nth": 3}}
    result = run(train, 3, faults=[fault], isolation=isolation)
    assert verdict(result) == ("crash", "died", [1])
    assert result.ranks[1].stdout == "0\n1\n2\n"
    assert lines(result.findings[0], 1) == ["model(torch.ones(2)).sum().backward()"]


def test_after_an_asynchronous_call_means_when_it_ends():
    def program(rank):
        time.sleep(5 * rank)
        work = dist.all_reduce(torch.ones(1), async_op=True)
        print("posted")
        work.wait()
        print("waited")

    result = run(program, faults=["crash: {rank: 0, after: all_reduce}"])
    assert (result.ranks[0].stdout, round(result.faults[0].fired[0].time)) == ("posted\n", 5)
    assert (result.outcome, statuses(result)) == ("ok", ["killed", "finished"])


def test_during_a_call_some_peers_may_finish_it_and_others_not():
    fault = "crash: {rank: 2, during: all_reduce, nth: 5}"
    finished = set()
    for seed in range(20):
        result = run(reduce_five_times, 4, faults=[fault], seed=seed)
        finished.add(count := statuses(result).count("finished"))
        assert (result.outcome, result.culprits) == (("ok", []) if count == 3 else ("crash", [2]))
        assert result.virtual_seconds < 1
        assert all(values[4] == 170 for values in filter(None, result.values))
    assert finished == {0, 1, 2, 3}


def test_a_fault_from_the_command_line_hits_a_script(command, script, warm):
    path = script("""
        import torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
    """)
    status, _, err = command("run", "-n", 3, "--fault", "stall: {rank: 2, before: barrier}", path)
    assert status == 1
    assert "injected: stall on rank 2 before its 1st barrier" in err
    assert "hang: rank 2 stalled while ranks 0-1 wait for it in barrier #1" in err
    status, _, err = command("run", "-n", 3, "--fault", "stall: {rank: 3, at: 1s}", path)
    assert (status, "--fault" in err, "rank 3 is out of range" in err) == (2, True, True)


def test_a_bad_fault_from_python_is_refused_before_the_run():
    with pytest.raises(dryrank.InputError, match="unknown key 'befor'; did you mean 'before'"):
        dryrank.run(print, faults=[{"crash": {"rank": 0, "befor": "any"}}])
