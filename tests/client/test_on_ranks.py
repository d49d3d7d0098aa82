import contextlib
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import dryrank
from tests.running import reduce_five_times, run, scenario, statuses, verdict


def with_fault(fault, program=reduce_five_times, world=4, timeout=60, **options):
    result = run(program, world, faults=[fault], timeout=timeout, **options)
    assert result.faults[0].why_not is None
    return result


@pytest.mark.parametrize("trigger", ["before: barrier", "at: 1s"])
@pytest.mark.parametrize(("kind", "status"), [("crash", "killed"), ("stall", "stuck")])
def test_a_crash_or_a_stall_runs_no_clean_up(kind, status, trigger, isolation, tmp_path):
    @contextlib.contextmanager
    def checkpointing():
        try:
            yield
        finally:
            (tmp_path / "generator").touch()

    def inner():
        try:
            time.sleep(2)
            dist.barrier()
        except BaseException:
            (tmp_path / "except").touch()
        finally:
            (tmp_path / "inner").touch()

    def program(rank):
        if rank == 0:
            return dist.barrier()
        try:
            with (
                contextlib.closing(type("Log", (), {"close": (tmp_path / "close").touch})),
                checkpointing(),
            ):
                return inner()
        finally:
            (tmp_path / "outer").touch()

    result = with_fault(f"{kind}: {{rank: 1, {trigger}}}", program, 2, isolation=isolation)
    assert (result.culprits, statuses(result)) == ([1], ["failed", status])
    assert list(tmp_path.iterdir()) == []


def test_a_raised_error_is_the_programs_to_catch():
    def retrying(rank):
        try:
            return reduce_five_times(rank)
        except torch.OutOfMemoryError:
            return reduce_five_times(rank)

    fault = "raise: {rank: 1, nth: 1, error: OutOfMemoryError, message: no room}"
    assert with_fault(fault, retrying).findings == []
    uncaught = with_fault(fault)
    assert verdict(uncaught) == ("crash", "exception", [1])
    assert (uncaught.ranks[1].error.type, uncaught.ranks[1].error.message) == (
        "OutOfMemoryError",
        "no room",
    )


@pytest.mark.parametrize("trigger", ["before: all_reduce", "during: all_reduce", "at: 150us"])
@pytest.mark.parametrize(
    ("length", "outcome", "culprits"),
    [("50s", "ok", []), ("70s", "timeout", [2]), ("forever", "hang", [2])],
)
def test_a_stall_is_judged_by_whether_it_would_have_ended(trigger, length, outcome, culprits):
    result = with_fault(f"stall: {{rank: 2, {trigger}, for: {length}}}")
    assert (result.outcome, result.culprits) == (outcome, culprits)
    assert [finding.code for finding in result.findings] in ([], ["slow-rank"], ["stalled"])
    assert (result.ranks[2].status == "stuck") == (length == "forever")


@pytest.mark.parametrize(
    ("lasts", "seconds"), [("", 10), (", for: forever", 40), (", for: 15s", 20)]
)
def test_a_slow_rank_is_slow_once_or_from_then_on(lasts, seconds):
    result = with_fault(f"slow: {{rank: 0, by: 10s, nth: 2{lasts}}}")
    assert (result.findings, round(result.virtual_seconds)) == ([], seconds)


@pytest.mark.parametrize(("by", "outcome"), [("59s", "ok"), ("61s", "timeout")])
def test_a_late_start_counts_against_the_rendezvous(by, outcome):
    result = with_fault(f"late_start: {{rank: 3, by: {by}}}")
    assert (result.outcome, result.culprits) == (outcome, [3] * (outcome != "ok"))


@pytest.mark.parametrize(("silent", "noticed_after"), [(False, 0), (True, 60)])
def test_a_lost_node_takes_all_its_ranks(silent, noticed_after):
    result = with_fault(f"node_loss: {{rank: 3, nth: 2, silent: {silent}}}", world=6, nodes=3)
    assert verdict(result) == ("crash", "died", [2, 3])
    assert (len(result.findings), round(result.virtual_seconds)) == (1, noticed_after)


@pytest.mark.parametrize("phase", ["before", "during", "after"])
@pytest.mark.parametrize(("kind", "outcome"), [("crash", "crash"), ("stall", "hang")])
def test_initialisation_can_be_hit(kind, phase, outcome):
    def program(rank):
        dist.init_process_group("gloo", timeout=timedelta(seconds=9))
        dist.barrier()

    result = dryrank.run(program, 3, faults=[f"{kind}: {{rank: 1, {phase}: init_process_group}}"])
    assert (result.outcome, result.culprits) == (outcome, [1])


@pytest.mark.parametrize(
    ("kind", "status"), [("crash", "killed"), ("raise", "failed"), ("stall", "stuck")]
)
def test_ranks_that_go_on_without_the_victim_are_ok_with_a_warning(kind, status):
    def program(rank):
        spare = dist.new_group([0, 1])
        with contextlib.suppress(RuntimeError):
            dist.barrier()
        dist.barrier(spare)

    error = ", error: MemoryError" * (kind == "raise")
    result = with_fault(f"{kind}: {{rank: 2, before: barrier{error}}}", program, 3)
    assert (result.outcome, statuses(result)) == ("ok", ["finished", "finished", status])
    assert [finding.kind for finding in result.findings] == ["warning"]


def test_ranks_that_never_looked_at_their_failed_work_are_not_ok():
    def program(rank):
        dist.all_reduce(torch.ones(1), async_op=True)

    assert verdict(with_fault("crash: {rank: 2, nth: 1}", program, 3)) == ("crash", "died", [2])


def test_a_run_with_nobody_left_is_not_ok():
    assert with_fault("crash: {ranks: all, nth: 1}").outcome == "crash"


def test_a_run_with_faults_repeats_on_either_host():
    fault = "crash: {rank: 1, during: all_reduce, probability: 0.5}"
    hosts = ("thread", "thread", "process")
    assert len({with_fault(fault, seed=3, isolation=host).digest for host in hosts}) == 1


@pytest.mark.parametrize("seed", range(4))
def test_a_rank_that_waits_on_the_store_for_those_held_up_is_not_blamed(seed):
    steps = "[all_reduce: {group: g}, control_barrier: b]"
    fault = "slow: {rank: 2, before: all_reduce, by: 100s}"
    text = f"{{world: 4, timeout: 30s, groups: {{g: 0-2}}, steps: {steps}, faults: [{fault}]}}"
    assert verdict(scenario(text, seed=seed)) == ("timeout", "slow-rank", [2])
