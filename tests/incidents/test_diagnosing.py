import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dryrank
from emulator.incidents import to_trace
from tests.incidents.jobs import (
    FAULTS,
    HEALTHY,
    TICK,
    TIMEOUT_MS,
    Job,
    mesh,
    pipeline,
    save_fault,
    verdict,
)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_gets_its_outcome_and_culprits(name, tmp_path):
    assert verdict(dryrank.import_dumps(save_fault(name, tmp_path))) == FAULTS[name][1]


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found_when_the_trace_can_hold_little(name, tmp_path, monkeypatch):
    monkeypatch.setattr(to_trace, "CALLS_KEPT", 1)
    assert verdict(dryrank.import_dumps(save_fault(name, tmp_path))) == FAULTS[name][1]


def uneven_all_gather(job):
    job.call("_broadcast_oop", 3, done=False)
    for rank in job.entries:
        job.add(rank, "0", "_broadcast_oop", [[5]], False)
        job.add(rank, "0", "ALLGATHER_coalesced", [], True)
    return job


def with_roots(job):
    for rank in job.entries:
        stacked = [[len(job.entries), 4]] * (rank == 1)
        job.call(
            "gather", ranks=[rank], output_sizes=stacked, output_dtypes=["Float"] * len(stacked)
        )
        job.call(
            "scatter", ranks=[rank], input_sizes=stacked, input_dtypes=["Float"] * len(stacked)
        )
        job.call("all_to_all", 3 + rank, ranks=[rank])
    return job


def busy(backend, rounds=8):
    job = Job(4, backend, left=[0, 1], right=[2, 3])
    for round_ in range(rounds):
        job.call(size=8 + round_ % 3).call("broadcast", group="left").call(group="right", times=2)
        if backend == "nccl":
            pipeline(job, 1).ring(group="right").message(3, 0, size=1 + round_)
    return job


def scattered_as_nccl_records_it(job):
    for rank in job.entries:
        sizes, dtypes = ([[4]] * 3, ["Float"] * 3) if rank == 1 else ([[0]], ["Undefined"])
        job.call("scatter", ranks=[rank], output_sizes=sizes, output_dtypes=dtypes)
    return job


HEALTHY_JOBS = {
    "NCCL's scatter, whose share is its input": lambda: scattered_as_nccl_records_it(Job(3)),
    "gloo": lambda: busy("gloo"),
    "nccl": lambda: busy("nccl"),
    "a mesh": lambda: mesh(2, 4),
    "roots, and uneven all-to-alls": lambda: with_roots(Job(3)),
    "an uneven all-gather": lambda: uneven_all_gather(uneven_all_gather(Job(2))),
    "operations that dryrank does not know": lambda: Job(2).call("split").call("new_thing"),
    "a buffered send that is yet to be received": lambda: Job(2).post(0, "send", 1, 4, done=True),
}


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize("name", HEALTHY_JOBS)
def test_a_healthy_job_gives_no_finding(name, as_json, tmp_path):
    assert verdict(HEALTHY_JOBS[name]().diagnose(tmp_path, as_json=as_json)) == HEALTHY


@settings(max_examples=15)
@given(st.sampled_from(list(HEALTHY_JOBS)), st.lists(st.integers(1, 40), min_size=8, max_size=8))
def test_rings_may_wrap_anywhere(tmp_path_factory, name, kept):
    job = HEALTHY_JOBS[name]().wrap(kept.__getitem__)
    assert verdict(job.diagnose(tmp_path_factory.mktemp("dumps"))) == HEALTHY


@settings(max_examples=15)
@given(
    st.sampled_from(["gloo", "nccl"]),
    st.permutations([0, 13, 29, 41]),
    st.integers(20, 60),
    st.sampled_from([12, 2000]),
)
def test_dumps_may_be_of_different_moments(tmp_path_factory, backend, delays, first, kept):
    job = busy(backend, 30).as_at([first + delay for delay in delays]).wrap(lambda _: kept)
    result = job.diagnose(tmp_path_factory.mktemp("dumps"))
    assert verdict(result) == HEALTHY
    assert "different moments" in result.notices[0]


@pytest.mark.parametrize("moments", [(19, 20, 20), (22, 20, 21), (20, 20, 26)])
@pytest.mark.parametrize("kept", [6, 2000])
@pytest.mark.parametrize("step", [Job.call, Job.ring, lambda job: job.message(0, 2).message(2, 1)])
def test_so_may_they_by_a_single_operation(moments, kept, step, tmp_path):
    job = Job(3)
    for _ in range(30):
        step(job)
    assert verdict(job.as_at(moments).wrap(lambda _: kept).diagnose(tmp_path)) == HEALTHY


def test_a_rank_that_lags_is_named_without_an_alarm_until_the_time_has_run_out(tmp_path):
    job = Job(3, own=[0]).call().call(ranks=[0, 1]).call(ranks=[2], done=False)
    result = job.call(ranks=[0, 1], done=False).diagnose(tmp_path)
    assert (verdict(result), result.confidence) == (HEALTHY, "low")
    assert result.notices[0].endswith("If it was stuck, look at rank 2")
    job.now += TIMEOUT_MS * TICK
    assert verdict(job.call(group="own").diagnose(tmp_path)) == ("hang", ["link-down"], [2])


def ahead_of_the_watchdog(job, ranks, by=TICK):
    for rank in ranks:
        last = [it for it in job.entries[rank] if it["state"] == "completed"][-1]
        last.update(retired=False, time_discovered_completed_ns=job.now + by)
    return job


@pytest.mark.parametrize(
    ("ranks", "by", "without", "expected"),
    [
        (range(4), TICK, [], HEALTHY),
        ([3], TICK, [], ("hang", ["stalled"], [3])),  # it dumped as it failed
        (range(3), TICK, [3], ("crash", ["died"], [3])),
        (range(4), 480_000 * TICK, [], ("hang", ["stalled"], [3])),  # the watchdogs are stuck too
    ],
)
def test_waits_that_had_only_just_begun_are_no_hang(ranks, by, without, expected, tmp_path):
    job = ahead_of_the_watchdog(Job(4).call(times=3).call(ranks=range(3), done=False), ranks, by)
    result = job.diagnose(tmp_path, without=without)
    assert verdict(result) == expected
    assert ("seems to have been running" in result.notices[0]) == (expected == HEALTHY)


def test_a_buffered_send_does_not_put_a_wrapped_channel_out_of_step(tmp_path):
    def job():
        job = Job(3, pair=[1, 2])
        for _ in range(5):
            job.call(group="pair").message(0, 1, size=3).message(0, 1)
        return job

    held_up = job().call(group="pair", ranks=[1], done=False)
    held_up.post(0, "send", 1, 3, done=True).post(0, "send", 1).post(1, "recv", 0, 3)
    assert verdict(held_up.wrap(lambda _: 7).diagnose(tmp_path)) == ("hang", ["stalled"], [2])
    wrong = job().message(0, 1, size=3).post(0, "send", 1).post(1, "recv", 0, 3).wrap(lambda _: 7)
    assert verdict(wrong.diagnose(tmp_path)) == ("mismatch", ["size-mismatch"], [0, 1])


def test_a_deadlock_is_less_sure_if_the_awaited_calls_are_queued(tmp_path):
    for name, level in (
        ("both send first", "high"),
        ("all send first, with their receives queued", "medium"),
    ):
        assert dryrank.import_dumps(save_fault(name, tmp_path / level)).confidence == level


def test_asynchronous_messages_to_different_peers_do_not_queue(tmp_path):
    job = FAULTS["all send first, with their receives queued"][0]()
    for own in job.entries.values():
        file = "torch/distributed/distributed_c10d.py"
        own[1]["frames"].insert(0, {"name": "isend", "filename": file, "line": 1})
    assert verdict(job.diagnose(tmp_path)) == ("hang", ["link-down"], [0, 1, 2])


def test_the_timing_shows_whose_gpu_never_started(tmp_path):
    job = Job(3).call().call(ranks=[0, 2], done=False, state="started").call(ranks=[1], done=False)
    assert "look first at rank 1," in job.diagnose(tmp_path).notices[0]


def test_messages_are_not_counted_from_a_reset_of_the_recorder(tmp_path):
    job = Job(2)
    for size in (1, 2) * 3:
        job.message(0, 1, size << 21)
    for rank, own in job.entries.items():
        kept = enumerate(own[2 + rank :])
        job.entries[rank] = [it | {"record_id": n, "op_id": it["p2p_seq_id"]} for n, it in kept]
    assert verdict(job.diagnose(tmp_path)) == HEALTHY


def test_a_copy_with_another_number_in_its_name_does_not_hide_a_hang(tmp_path):
    save_fault("a rank stops", tmp_path)
    (tmp_path / "copy_2024").write_bytes((tmp_path / "trace_1").read_bytes())
    result = dryrank.import_dumps(tmp_path)
    assert (verdict(result), len(result.ranks)) == (("hang", ["stalled"], [2]), 4)
    assert "copy_2024 was left out: its name says rank 2024" in result.notices[1]


def test_an_ignored_hang_is_not_called_healthy(tmp_path):
    folder, scenario = save_fault("a rank stops", tmp_path / "dumps"), tmp_path / "hang.yaml"
    result = dryrank.import_dumps(folder, ignore=["stalled"], scenario=scenario)
    assert (verdict(result), result.confidence) == (("hang", [], [2]), "medium")
    assert "outcome: hang" in scenario.read_text()


def test_a_dump_left_from_long_before_does_not_hide_a_hang(tmp_path):
    job = Job(3).call(times=2)
    job.now += 2 * TIMEOUT_MS * TICK
    result = job.call(ranks=[0, 1], times=5).call(ranks=[0, 1], done=False).diagnose(tmp_path)
    assert (verdict(result), result.confidence) == (("hang", ["never-arrived"], [2]), "low")


def test_the_buckets_of_an_extra_ddp_step_are_no_sign_of_progress(tmp_path):
    frames = [{"name": "_engine_run_backward", "filename": "torch/autograd/graph.py", "line": 1}]
    job = Job(3, "gloo")
    for ranks in ([0, 1, 2], [0, 1, 2], [1]):
        for size in (10, 25, 25):
            job.call(size=size, ranks=ranks, frames=frames)
    result = job.diagnose(tmp_path)
    assert verdict(result) == ("hang", ["left-early"], [1])
    assert "use Join" in result.findings[0].text


def test_a_ranks_gloo_and_nccl_dumps_are_read_side_by_side(tmp_path):
    Job(3, "gloo").call("barrier", times=2).save(tmp_path, "gloo_rank_")
    assert verdict(Job(3).call(times=4).diagnose(tmp_path)) == HEALTHY
    Job(3, "gloo").call("barrier").call("barrier", ranks=[2], done=False).save(
        tmp_path, "gloo_rank_"
    )
    result = Job(3).call().call(ranks=[0, 1], done=False).diagnose(tmp_path)
    assert verdict(result) == ("hang", ["deadlock"], [2])


def test_a_rank_need_not_have_dumped_both_backends(tmp_path):
    Job(3, "gloo").call(times=2).save(tmp_path, "gloo_rank_", without=[1])
    assert verdict(Job(3).call(times=4).diagnose(tmp_path)) == HEALTHY


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_a_group_that_is_made_anew_is_not_taken_for_the_old_one(backend, tmp_path):
    first, second = Job(2, backend).call(times=3), Job(2, backend)
    second.now = first.now
    for rank, own in second.call("broadcast", pg_id=1).entries.items():
        first.entries[rank] += [own[0] | {"record_id": 3}]
    assert verdict(first.diagnose(tmp_path)) == HEALTHY


def test_the_parts_of_a_split_share_a_name(tmp_path):
    def renamed(content):
        config = {name[0]: about for name, about in content["pg_config"].items()}
        entries = [
            it | {"process_group": (it["process_group"][0][0], "")} for it in content["entries"]
        ]
        return content | {"pg_config": config, "entries": entries}

    job = Job(4, s0=[0, 1], s1=[2, 3]).call(group="s0").call("broadcast", group="s1", times=2)
    assert verdict(job.diagnose(tmp_path, change=renamed)) == HEALTHY


def test_a_few_files_of_a_large_healthy_job_accuse_nobody(tmp_path):
    result = Job(9, "gloo").call(times=3).diagnose(tmp_path, without=range(2, 9))
    assert verdict(result) == ("undecided", ["inconclusive-dumps"], [])
    assert "no usable dump of ranks 2-8" in result.notices[0]


def test_dumps_of_only_what_is_active_still_show_the_absent_rank(tmp_path):
    def active(content):
        return content | {"entries": [it for it in content["entries"] if not it["retired"]]}

    job = Job(3).call(times=5).call(ranks=[0, 2], done=False)
    assert verdict(job.diagnose(tmp_path, change=active)) == ("hang", ["stalled"], [1])


def as_version(version):
    """Up to 1.5 one counter served messages and collectives, and no dtype was recorded."""

    def entry(new):
        gone = ["collective_seq_id", "p2p_seq_id", "is_p2p", "input_dtypes", "output_dtypes"]
        gone += ["timeout_ms", *["process_group"] * (version != "1.5")]
        gone += ["record_id"] * (version in ("1.1", None)) + ["time_created_ns"] * (version is None)
        old = {key: value for key, value in new.items() if key not in gone}
        old["seq_id"] = new["collective_seq_id"] + new["p2p_seq_id"]
        return old | ({} if version else {"time_created_us": new["time_created_ns"] // 1000})

    def change(content):
        entries, config = list(map(entry, content["entries"])), content["pg_config"]
        lists = {0: [int(it) for it in config["0"]["ranks"][1:-1].split(",")]}
        configs = {"1.1": {}, "1.4": {"pg_config": lists}, "1.5": {"pg_config": config}}
        return {"version": version, "entries": entries} | configs[version] if version else entries

    return change


@pytest.mark.parametrize("kept", [4, 2000])
@pytest.mark.parametrize("version", [None, "1.1", "1.4", "1.5"])
def test_older_versions_are_read(version, kept, tmp_path):
    def job():
        job = Job(3)
        for _ in range(4):
            job.call(size=2).message(0, 1).call("broadcast")
        return job

    def diagnose(job):
        return verdict(job.wrap(lambda _: kept).diagnose(tmp_path, change=as_version(version)))

    assert diagnose(job()) == HEALTHY
    assert diagnose(job().call(ranks=[0, 2], done=False)) == ("hang", ["stalled"], [1])
    odd = job().call(ranks=[0, 1], done=False).call("broadcast", ranks=[2], done=False)
    assert diagnose(odd) == ("mismatch", ["kind-mismatch"], [2])


def test_guessed_numbers_accuse_nobody_in_a_running_job(tmp_path):
    job = Job(3)
    for _ in range(4):
        job.message(0, 1).call()
    job.call("broadcast", ranks=[0]).call("broadcast", ranks=[1, 2], done=False).call(done=False)
    ahead_of_the_watchdog(job.wrap(lambda _: 5), range(3))
    assert verdict(job.diagnose(tmp_path, change=as_version("1.5"))) == HEALTHY


def test_batches_that_take_a_collectives_number_do_not_put_ranks_out_of_step(tmp_path):
    job = Job(3, pair=[0, 1]).call()
    job.batch(0, [("send", 1)], takes_a_number=True).batch(1, [("recv", 0)], takes_a_number=True)
    assert verdict(job.call("broadcast").call().diagnose(tmp_path)) == HEALTHY


def test_the_users_lines_are_told_from_those_of_another_machines_python(tmp_path):
    site = "/opt/conda/lib/python3.12/site-packages"
    stack = [
        ("c10d::ProcessGroupNCCL::allreduce", "ProcessGroupNCCL.cpp"),
        ("all_gather_into_tensor", f"{site}/torch/distributed/distributed_c10d.py"),
        ("unshard", f"{site}/torch/distributed/fsdp/_flat_param.py"),
        ("inner", "/opt/conda/lib/python3.12/contextlib.py"),
        ("step", f"{site}/lightning/loop.py"),
        ("main", "/home/ada/fit.py"),
    ]
    frames = [{"name": name, "filename": file, "line": 7} for name, file in stack]
    job = Job(3).call("_all_gather_base", ranks=[0, 1], done=False, frames=frames)
    (finding,) = job.diagnose(tmp_path).findings
    assert {(it.file, it.line) for it in finding.locations} == {("/home/ada/fit.py", 7)}
    assert "all_gather(float32[4]), called by FSDP" in finding.text


def test_of_a_ranks_several_dumps_the_latest_counts(tmp_path):
    Job(2).call().call(ranks=[0], done=False).save(tmp_path, "early_")
    result = Job(2).call(times=5).diagnose(tmp_path)
    assert verdict(result) == HEALTHY
    assert sum("is a later dump of rank" in notice for notice in result.notices) == 2


@pytest.mark.parametrize(
    "name",
    [
        *("nccl_trace_rank_{}", "{}.pkl", "job77_rank{}_try3.pickle", "rank-{}/dump", "host9/t_{}"),
        *("rank_{}/trace_v2.pkl", "node_rank_0/t_{}"),
    ],
)
def test_the_rank_is_taken_from_the_files_name(name, tmp_path):
    job = Job(3).call(ranks=[0, 2], done=False)
    for rank in range(3):
        (file := tmp_path / name.format(rank)).parent.mkdir(exist_ok=True)
        file.write_bytes(pickle.dumps(job.content(rank)))
    assert dryrank.import_dumps(tmp_path).culprits == [1]


@pytest.mark.parametrize("unretired", [[0], [0, 1, 2]])
def test_gloo_may_retire_an_entry_after_the_dump(unretired, tmp_path):
    job = Job(3, "gloo").call(times=3)
    for rank in unretired:
        job.entries[rank][-1]["retired"] = False
    assert verdict(job.diagnose(tmp_path)) == HEALTHY
    assert verdict(job.call("all_gather", ranks=[1]).diagnose(tmp_path)) == (
        "hang",
        ["left-early"],
        [1],
    )


def test_groups_without_a_name_are_not_taken_for_one(tmp_path):
    job = Job(4, "gloo", a=[0, 1], b=[2, 3]).call()
    job.call(group="a", process_group=("", "")).call("barrier", group="b", process_group=("", ""))
    assert verdict(job.diagnose(tmp_path)) == HEALTHY


def test_an_all_gathers_output_gives_a_size_to_a_gloo_group_unless_it_is_one_share(tmp_path):
    job = Job(4, "gloo", a=[0, 1, 2]).call("all_gather", group="a", output_sizes=[[1, 4]])
    result = job.call(group="a", ranks=[0, 2]).diagnose(tmp_path / "coalesced")
    assert verdict(result) == ("hang", ["stalled"], [1])
    job = Job(3, "gloo", a=[0, 1]).call("all_gather", output_sizes=[[3, 4]])
    assert verdict(job.diagnose(tmp_path / "whole", without=[2])) == ("crash", ["died"], [2])
