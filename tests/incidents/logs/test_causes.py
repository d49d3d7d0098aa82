"""The first cause in a log, and the logs that do not tell."""

import pytest

import dryrank
from tests.incidents.logs.writing import (
    GLOO_TIMEOUT,
    OUT_OF_MEMORY,
    RELEASES,
    all_but,
    diagnose,
    dump_signal,
    summary,
    timeout,
    timeouts,
    traceback,
    verdict,
)

UNDECIDED = "inconclusive-log", []
TENSOR = 3, "TENSOR_MODEL_PARALLEL_GROUP"
LOST = "RuntimeError: [/src/gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.1]:7"


def on_gloo(ranks, call="all_reduce", error=GLOO_TIMEOUT):
    return "".join(traceback(rank, error, call) for rank in ranks)


CAUSES = {
    "out of memory long before": (
        traceback(5, OUT_OF_MEMORY) + "step 9\n" * 20_000 + timeouts(all_but(8, 5)),
        ("out-of-memory", [5]),
    ),
    "an error that torchrun does not put first": (
        traceback(2, "KeyError: 'label'") + on_gloo([0, 1], error=LOST) + summary({0: 1, 2: 1}),
        ("exception", [2]),
    ),
    "a traceback without a rank": (
        traceback(None, "ValueError: no rows") + summary({1: 1}, ended=[0, 2]),
        ("exception", [1]),
    ),
    "the earlier of two errors": (
        traceback(2, "ValueError: bad batch") + traceback(0, "FileNotFoundError: shard2"),
        ("exception", [2]),
    ),
    "the last error of a chain": (
        traceback(1, "KeyError: 'cache'") + traceback(1, OUT_OF_MEMORY),
        ("out-of-memory", [1]),
    ),
    "an error with a word of torch's": (
        traceback(2, "botocore.exceptions.ReadTimeoutError: timeout on /mnt/store/x")
        + timeouts([0, 1, 3]),
        ("exception", [2]),
    ),
    "an error in lower case": (traceback(1, "struct.error: too short"), ("exception", [1])),
    "out of memory, and then a wait": (
        traceback(2, OUT_OF_MEMORY) + timeouts(range(4)),
        ("out-of-memory", [2]),
    ),
    "a caught error beside a rank that is behind": (
        traceback(1, "OSError: retrying")
        + timeouts([0, 2])
        + dump_signal(1, 7, 6)
        + dump_signal(3, 6, 6),
        ("stalled", [3]),
    ),
    "a data loader that the launcher ended": (
        traceback(0, "RuntimeError: DataLoader worker (pid(s) 7) exited unexpectedly")
        + summary({2: -9}, ended=[0, 1]),
        ("died", [2]),
    ),
    "nodes whose launchers have one pid": (
        traceback(2, OUT_OF_MEMORY) + summary({2: 1}) + timeouts(range(8, 16)) + summary({8: -6}),
        ("out-of-memory", [2]),
    ),
    "killed under Lightning": (
        "[rank: 2] Child process with PID 9 terminated with code -9. Forcefully terminating\n",
        ("died", [2]),
    ),
    "killed under mpirun": (
        "mpirun noticed that process rank 2 with PID 0 on node a exited on signal 9 (Killed).\n",
        ("died", [2]),
    ),
    "only torchrun knows of the last rank": (
        timeouts(range(3)) + summary({0: -6, 1: -6, 2: -6}, ended=[3]),
        ("stalled", [3]),
    ),
    "killed": (timeouts([0, 1, 3]) + summary({2: -9, 0: -6}), ("died", [2])),
    "silent": ("world_size=16\n" + timeouts(all_but(16, 4, 9)), ("stalled", [4, 9])),
    "the last is silent": ("world_size=4\n" + timeouts(range(3)), ("stalled", [3])),
    "an all-gather shows the world": (
        timeouts(range(7), op="_ALLGATHER_BASE", sizes=(10, 80)),
        ("stalled", [7]),
    ),
    "behind": (timeouts(range(3)) + dump_signal(3, 6, 6), ("stalled", [3])),
    "behind on its GPU": (timeouts([0, 2, 3]) + timeout(1, seq=6), ("stalled", [1])),
    "ahead": (
        timeout(0) + "".join(dump_signal(rank, 6, 6) for rank in (1, 2, 3)),
        ("left-early", [0]),
    ),
    "another kind": (timeouts(range(3)) + timeout(3, op="BROADCAST"), ("kind-mismatch", [3])),
    "another size": (timeouts([0, 1, 3]) + timeout(2, sizes=(1, 1)), ("size-mismatch", [2])),
    "another kind in a subgroup": (
        "".join(timeout(4 + at, group=TENSOR, position=at) for at in range(3))
        + timeout(7, op="BROADCAST", group=TENSOR, position=3),
        ("kind-mismatch", [7]),
    ),
    "silent on Gloo": (on_gloo([0, 1, 3]), ("stalled", [2])),
    "another call on Gloo": (on_gloo([0, 2]) + on_gloo([1], "barrier"), ("kind-mismatch", [1])),
    "named by monitored_barrier": (
        "world_size=4\n"
        + traceback(0, "RuntimeError: [Rank 0]: Ranks 2 failed to pass monitoredBarrier in 9 ms"),
        ("stalled", [2]),
    ),
}

NO_CAUSES = {
    "all have joined": timeouts(range(4)),
    "a tie": timeouts([0, 1]) + timeouts([2, 3], op="BROADCAST"),
    "one line of many": timeout(5),
    "the start of a paste": timeouts([0, 4, 3, 2]),
    "a part of a larger group": timeouts(
        [0, 1, 3], op="_REDUCE_SCATTER_BASE", sizes=(80, 10), group=(1, "undefined")
    ),
    "the silent rank had joined": timeouts(range(3)) + dump_signal(3, 7, 6),
    "all-to-all with uneven sizes": timeouts(range(3), op="ALLTOALL_BASE")
    + timeout(3, op="ALLTOALL_BASE", sizes=(1, 9)),
    "a message": timeout(0, op="RECV") + timeout(2, op="RECV") + timeout(3, op="SEND"),
    "an error that was caught": traceback(1, "OSError: retrying") + timeouts(range(4)),
    "an error in a finalizer": "Exception ignored in: <function f>\n"
    + traceback(None, "TypeError: None")
    + summary({1: 1}),
    "ranks that torchrun had to kill": timeout(0) + summary({0: -6, 1: -9}, ended=[1]),
    "Ray has folded the lines": timeouts([0, 1, 3]) + "(T pid=1) x [repeated 4x across cluster]\n",
    "a healthy job's caught error": "1: [rank1]: hello\n1: Traceback (most recent call last):\n"
    '1:   File "a.py", line 1, in f\n1: OSError: truncated\n1: done\n',
    "a healthy job's own prefix": "[rank1]: ValueError: bad sample, skipped\n",
    "two gaps in a paste": timeouts(all_but(8, 0, 4)),
    "a checkpoint's world size": "saved with world_size=10\n" + timeouts(range(8)),
    "an abort whose lines are missing": timeouts([0, 1, 3]) + summary(dict.fromkeys(range(4), -6)),
    "a rank that has lost a peer": timeouts([0, 1, 3])
    + "[rank2]:[E ProcessGroupNCCL.cpp:9] watchdog thread terminated with exception: NCCL error: "
    "remote process exited\n",
    "the time limit": "slurmstepd: CANCELLED DUE TO TIME LIMIT\n" + summary({0: -9, 1: -9}),
    "a later node's process": "[rank5]: hello\nprocess 1 terminated with signal SIGKILL\n",
    "interrupted": traceback(0, "KeyboardInterrupt"),
    "a broadcast on Gloo": on_gloo([0, 1, 3], "broadcast"),
}


@pytest.mark.parametrize("name", CAUSES)
def test_the_first_cause_is_named_and_its_scenario_repeats_it(name, tmp_path):
    log, expected = CAUSES[name]
    result = diagnose(tmp_path / "logs", log, scenario=tmp_path / "made.yaml")
    assert verdict(result) == expected
    again = dryrank.run(tmp_path / "made.yaml")
    assert (again.outcome, again.culprits) == (result.outcome, result.culprits)


@pytest.mark.parametrize("name", NO_CAUSES)
def test_no_rank_is_blamed_where_the_log_does_not_tell(name, tmp_path):
    result = diagnose(tmp_path / "logs", NO_CAUSES[name], scenario=tmp_path / "made.yaml")
    assert (result.outcome, verdict(result)) == ("undecided", UNDECIDED)
    assert "TORCH_FR_DUMP_TEMP_FILE" in str(result)
    assert not (tmp_path / "made.yaml").exists()


@pytest.mark.parametrize("release", RELEASES)
def test_each_release_is_read(release, tmp_path):
    assert verdict(diagnose(tmp_path, timeouts(all_but(8, 5), release))) == ("stalled", [5])
    mismatch = timeouts(range(3), release) + timeout(3, release, op="BROADCAST")
    assert verdict(diagnose(tmp_path, mismatch)) == ("kind-mismatch", [3])


def test_positions_in_subgroups_are_not_taken_for_ranks(tmp_path):
    log = "".join(timeout(rank, group=TENSOR, position=rank % 4) for rank in all_but(8, 6))
    result = diagnose(tmp_path, log)
    assert (verdict(result), result.confidence) == (("stalled", [6]), "low")
    assert "TENSOR_MODEL_PARALLEL_GROUP" in str(result)


@pytest.mark.parametrize(
    ("per_file", "name"), [(1, "rank_{}.log"), (1, "{}-pod7.txt"), (8, "node{}.log")]
)
def test_ranks_are_silent_only_if_their_file_is_given(per_file, name, tmp_path):
    ranks = [list(range(at * per_file, (at + 1) * per_file)) for at in range(4)]
    start = f"world_size={4 * per_file}\n"
    logs = {name.format(at): start + timeouts(ranks[at]) for at in (0, 1, 3)}
    others = {name.format(at) + ".out": start for at in (0, 1, 3)} | {"slurm-77.out": start}
    result = diagnose(tmp_path, logs | others)
    assert verdict(result) == UNDECIDED
    assert "none of these files is of rank" in result.findings[0].message
    assert verdict(diagnose(tmp_path, {name.format(2): start})) == ("stalled", ranks[2])


@pytest.mark.parametrize("silent", [[0], [7], [8], [15], [0, 8], [7, 15]])
def test_a_rank_is_silent_if_its_nodes_file_is_given(silent, tmp_path):
    logs = {
        f"node{node}.log": "world_size=16\n"
        + timeouts(rank for rank in all_but(16, *silent) if rank // 8 == node)
        for node in range(2)
    }
    assert verdict(diagnose(tmp_path, logs)) == ("stalled", silent)


def test_the_report_shows_its_lines_and_how_sure_it_is(tmp_path):
    result = diagnose(tmp_path, traceback(2, OUT_OF_MEMORY) + timeouts([0, 1, 3]))
    text = " ".join(str(result).split())
    assert result.confidence == "high"
    assert "/job/train.py:41 loss = model(batch)" in text
    assert "slurm-77.out:4 torch.OutOfMemoryError" in text
    assert "slurm-77.out:5 [Rank 0] Watchdog" in text


FAILED = summary({0: 1}, ended=[1, 2, 3])
WITH_NO_SUMMARY = FAILED.partition("torch.distributed.elastic.multiprocessing.errors")[0]
RESTARTS = {
    "by torchrun": WITH_NO_SUMMARY,
    "by a script": FAILED,
    "announced": "[default] Worker group FAILED. 3/3 attempts left; will restart worker group\n",
    "requeued": "slurmstepd: error: *** JOB 77 CANCELLED DUE TO JOB REQUEUE ***\n",
}


@pytest.mark.parametrize("restart", RESTARTS.values(), ids=RESTARTS)
def test_after_restarts_only_the_last_attempt_counts(restart, tmp_path):
    last = traceback(2, OUT_OF_MEMORY) + summary({2: 1, 0: -15})
    result = diagnose(tmp_path, traceback(0, "OSError: busy") + restart + last)
    assert verdict(result) == ("out-of-memory", [2])
    assert "last attempt" in str(result)


def test_a_rank_that_speaks_after_its_end_has_been_restarted(tmp_path):
    log = traceback(0, "OSError: busy") + WITH_NO_SUMMARY + timeouts([0, 1, 3])
    assert verdict(diagnose(tmp_path, log)) == ("stalled", [2])


def test_only_the_last_attempts_folder_counts(tmp_path):
    logs = {"run/attempt_9/0/stderr.log": traceback(0, "OSError: busy")}
    logs |= {f"run/attempt_10/{rank}/stderr.log": timeout(rank) for rank in (0, 1, 3)}
    result = diagnose(tmp_path, logs | {"run/attempt_10/2/stderr.log": ""})
    assert verdict(result) == ("stalled", [2])
    assert "last attempt" in str(result)


def test_a_log_explains_what_dumps_show_only_as_an_absent_rank(tmp_path):
    job = {"world": 4, "backend": "nccl", "steps": ["barrier", "all_reduce"]}
    dryrank.run(job | {"faults": [{"stall": {"rank": 2, "before": "all_reduce"}}]}).save_dumps(
        tmp_path
    )
    assert verdict(diagnose(tmp_path, "nothing happened\n")) == ("stalled", [2])
    only_a_part = diagnose(tmp_path, timeout(0))
    assert verdict(only_a_part) == ("stalled", [2])
    assert "the logs name no culprit" in str(only_a_part)
    harmless = diagnose(
        tmp_path, {"slurm-77.out": timeout(0), "rank_1.log": traceback(None, "OSError")}
    )
    assert verdict(harmless) == ("stalled", [2])
    both = diagnose(tmp_path, traceback(2, OUT_OF_MEMORY) + timeout(0))
    assert verdict(both) == ("out-of-memory", [2])
    assert [finding.code for finding in both.findings[1:]] == ["stalled"]
