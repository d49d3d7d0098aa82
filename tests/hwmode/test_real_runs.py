"""Real Gloo ranks, all from one set of workers."""

import json
import os
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

import dryrank
from dryrank.inputs import trials
from dryrank.inputs.trials import RunSettings, trial_of_scenario
from dryrank.running.execution import _time_scale_of, run_trial
from emulator.model.job import Function
from hwmode.launch.worker_pool import keep_worker_pool
from hwmode.settings import Hardware
from tests.running import lines, reduce_five_times, run, scenario, statuses, verdict
from tests.steps.test_with_data import RESULTS

READY = Path(__file__).parents[2] / "scenarios"
QUICK = [
    "basics",
    "crashes/killed_in_a_collective.yaml",
    "mismatches/one_rank_broadcasts.yaml",
    "recovery/regroup_without_the_dead.yaml",
    "stalls/stuck_in_a_driver.yaml",
]
REAL = {"hardware": True, "deadline": 60}


@pytest.fixture(scope="module", autouse=True)
def worker_pool():
    with dryrank.keep_warm(), keep_worker_pool(4) as kept:
        yield kept


def test_ready_scenarios_hold_on_real_gloo_and_agree_with_the_emulator(command, tmp_path):
    targets = [READY / name for name in QUICK]
    status, out, _ = command("compare", "--json", tmp_path / "out.json", *targets)
    assert status == 0, out
    entries = json.loads((tmp_path / "out.json").read_text())["scenarios"]
    for both in filter(None, (entry["result"] for entry in entries)):
        assert both["hardware"]["unmet"] == []
        assert (both["hardware"]["mode"], both["hardware"].keys()) == (
            "hardware",
            both["emulated"].keys(),
        )


def test_every_step_leaves_the_same_trace_in_both_modes():
    steps = ", ".join(
        steps for steps, _ in RESULTS if not any(it in steps for it in ("store", "exit", "control"))
    )
    text = f"{{world: 3, groups: {{pair: [1, 2]}}, steps: [{steps}]}}"

    def calls(result):
        trace = result.trace
        found = [
            call | {"site": trace["sites"][call["site"]], "posted": 0, "ended": 0}
            for call in trace["calls"]
        ]
        return sorted(found, key=lambda call: call["rank"]), trace["groups"], result.values

    assert calls(scenario(text, **REAL)) == calls(scenario(text))


@pytest.mark.parametrize(
    ("step", "world", "absent"),
    [("all_reduce", 4, 3), ("all_gather", 3, 1), ("barrier", 4, 0), ("reduce", 4, 1)],
)
def test_each_rank_times_out_in_the_same_wait_as_on_gloo(command, script, step, world, absent):
    text = f"""
        world: {world}
        timeout: 1s
        steps: [{step}]
        faults: [stall: {{rank: {absent}, nth: 1}}]
    """
    status, out, _ = command("compare", script(text, "absent.yaml"))
    assert status == 0, out


def test_a_difference_is_shown_and_fails_unless_it_is_declared(command, script):
    script("import time\ndef main(rank): return {'year': [0, time.time()]}", "clock.py")
    path = script("{world: 2, entry: 'clock:main'}", "clock.yaml")
    status, out, _ = command("compare", path, "--start-time", "2026-01-01T00:00Z")
    assert status == 1
    assert "['year'][1] = 1767225600" in out
    assert out.endswith("they differ in values\n")
    assert command("compare", path, "--varies", "values")[0] == 0


def test_workers_are_kept_through_kills_and_stops(worker_pool):
    parents = run(lambda rank: os.getppid(), 3, **REAL).values
    faults = ["crash: {rank: 0, nth: 2}", "stall: {rank: 1, nth: 2}"]
    result = run(reduce_five_times, 3, faults=faults, timeout=1, **REAL)
    assert statuses(result) == ["killed", "stuck", "failed"]
    assert [call["seq"] for call in result.trace["calls"] if call["rank"] == 0] == [1]
    assert run(lambda rank: os.getppid(), 3, **REAL).values == parents


def test_a_rank_that_dies_by_itself_is_blamed_with_its_line():
    def program(rank):
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGSEGV)
        dist.barrier()

    result = run(program, 3, **REAL)
    assert verdict(result) == ("crash", "died", [1])
    assert lines(result.findings[0], 1) == ["os.kill(os.getpid(), signal.SIGSEGV)"]


def test_the_deadline_ends_a_deadlock_and_it_is_still_diagnosed():
    result = run(lambda rank: dist.recv(torch.zeros(1), 1 - rank), hardware=True, deadline=1.5)
    assert (verdict(result), statuses(result)) == (("hang", "deadlock", [0, 1]), ["stuck"] * 2)


def test_the_deadline_names_a_rank_that_is_only_busy():
    def program(rank):
        while rank == 1:
            sum(range(10_000))
        dist.barrier()

    result = run(program, hardware=True, deadline=1.5)
    assert verdict(result) == ("undecided", "deadline", [])
    assert lines(result.findings[0], 1)[0] in ("while rank == 1:", "sum(range(10_000))")


def test_a_time_scale_shortens_the_run_and_not_the_report():
    def program(rank):
        time.sleep(3600 * rank)
        dist.barrier()

    result = run(program, time_scale=0.0007, **REAL)
    assert verdict(result) == ("timeout", "slow-rank", [1])
    assert any(f" {ms}ms" in result.ranks[0].error.message for ms in (1259, 1260))  # torch rounds
    assert result.virtual_seconds > 3600


def test_ddp_is_recorded_and_hit_through_its_reducer():
    def train(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        for _ in range(3):
            model(torch.ones(2)).sum().backward()
        return model.module.bias.grad.isnan().any().item()

    fault = "nan: {rank: 1, after: all_reduce, nth: 3, element: 1}"
    real, emulated = (run(train, faults=[fault], **options) for options in (REAL, {}))
    assert (verdict(real), real.values) == (verdict(emulated), emulated.values)
    assert real.values == [False, True]


def test_a_fault_that_cannot_be_real_is_skipped_and_never_passes(command):
    status, _, err = command("run", "--hardware", READY / "nccl/gpu_fails.yaml")
    assert status == 3
    assert err.startswith("dryrank: skipped: `gpu_error` is only for virtual GPUs")


def test_a_scenario_is_slowed_down_to_leave_nccl_time_to_connect():
    def scale(timeout):
        keys = {"world": 1, "backend": "nccl", "timeout": timeout, "time_scale": 0.1}
        return _time_scale_of(trial_of_scenario(keys | {"steps": ["barrier"]}, RunSettings()))

    assert (scale("2s"), scale("10s"), scale("10min")) == (2.5, 0.5, 0.1)


def test_a_shorter_timeout_is_not_scaled_to_nothing():
    def scale(**options):
        keys = {"world": 1, "timeout": "10min", "time_scale": 0.002, "steps": ["barrier"]}
        return dryrank.run(keys, **REAL, **options).trace["time_scale"]

    assert (scale(), scale(timeout=3600), scale(timeout=1)) == (0.002, 0.002, 1)
    assert scale(timeout=20) * 20 == pytest.approx(1.2)
    assert scale(timeout=20, time_scale=0.01) == 0.01


def test_a_timeouts_dumps_go_to_the_runs_folder_unless_the_user_names_a_place(monkeypatch):
    def prefix(rank):
        return os.environ.get("TORCH_FR_DUMP_TEMP_FILE")

    folder = Path(run(prefix, 1, **REAL).values[0]).parent
    assert (folder.name.startswith("dryrank-"), folder.exists()) == (True, False)
    monkeypatch.setenv("TORCH_NCCL_DEBUG_INFO_TEMP_FILE", "/older/name")
    assert run(prefix, 1, **REAL).values == [None]
    monkeypatch.setenv("TORCH_FR_DUMP_TEMP_FILE", "/mine")
    assert run(prefix, 1, **REAL).values == ["/mine"]


def test_a_worker_that_is_slow_to_start_its_agent_is_not_taken_for_lost(monkeypatch):
    supervisor = psutil.Process(run(lambda rank: os.getppid(), 1, **REAL).values[0])

    def resume():
        monkeypatch.undo()
        supervisor.resume()

    monkeypatch.setattr("hwmode.launch.worker_pool._REPLY_TIMEOUT", 0.05)
    supervisor.suspend()  # as good as an import
    threading.Timer(1.5, resume).start()
    assert run(reduce_five_times, 1, max_restarts=1, **REAL).passed


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine may lack nothing")
def test_a_backend_that_cannot_run_here_is_status_three(command):
    status, _, err = command(
        "run", "--hardware", "--backend", "nccl", READY / "basics/ring_exchange.yaml"
    )
    assert (status, "nccl" in err) == (3, True)
    with pytest.raises(dryrank.MachineError, match="nccl"):
        dryrank.run(lambda rank: dist.init_process_group("nccl"), 2, **REAL)


def test_recording_does_not_deadlock_a_group_that_is_freed_with_work_in_flight():
    def start(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        time.sleep(0.3 * rank)
        work = dist.all_reduce(torch.ones(1), async_op=True)
        dist.destroy_process_group()
        return work, model.module

    assert run(lambda rank: start(rank)[0].wait(), hardware=True, deadline=30).values == [True] * 2


PROGRAMS = """
    import dataclasses, datetime, os, time, torch, torch.distributed as dist

    @dataclasses.dataclass
    class Score:
        rank: int

    def score(rank):
        return Score(rank)

    def wait_twice(rank):
        work = (dist.irecv if rank else dist.isend)(torch.ones(1), 1 - rank)
        for _ in range(1 + rank):
            work.wait()

    def serve(rank):
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = dist.TCPStore(*address, 2, rank == 0, datetime.timedelta(seconds=1))
        store.set("ready", "1")
        time.sleep(0.5)
        store.get("ready")

    def show_pid(rank):
        dist.barrier()
        print(os.getpid())
"""


@pytest.mark.parametrize(
    ("program", "outcome"),
    [
        ("backend: gloo, entry: 'jobs:score'", "ok"),
        ("backend: gloo, entry: 'jobs:wait_twice'", "hang"),
        (
            "steps: [{repeat: 2, steps: [send: {dst: 1, ranks: 0}, recv: {src: 0, ranks: 1}]}], "
            "faults: [swap: {rank: 0, before: send}]",
            "mismatch",
        ),
        (
            "teardown: true, steps: [compute: {for: 3s, ranks: 0}, control_broadcast: k]",
            "timeout",
        ),
    ],
    ids=["own class", "second wait", "swapped sends", "late key"],
)
def test_both_modes_agree(command, script, tmp_path, program, outcome):
    script(PROGRAMS, "jobs.py")
    path = script(f"{{world: 2, timeout: 1s, {program}}}", "job.yaml")
    status, out, _ = command("compare", path, "--json", "out.json")
    assert status == 0, out
    assert json.loads((tmp_path / "out.json").read_text())["hardware"]["outcome"] == outcome


def test_a_frozen_host_of_a_store_is_blamed_for_a_key_that_is_there(script):
    script(PROGRAMS, "jobs.py")
    fault = "stall: {rank: 0, before: store_get, for: 3s}"
    faults = [fault, "slow: {rank: 1, before: store_get, by: 300ms}"]
    result = dryrank.run({"world": 2, "entry": "jobs:serve"}, faults=faults, **REAL)
    assert verdict(result) == ("timeout", "slow-rank", [0])


def test_a_harmless_fault_excuses_no_difference(command, script):
    script(PROGRAMS, "jobs.py")
    path = script("{world: 2, backend: gloo, entry: 'jobs:show_pid'}", "job.yaml")
    status, out, _ = command("compare", path, "--fault", "stall: {rank: 1, after: any, for: 10ms}")
    assert (status, out.count("DIFFERS")) == (1, 2)


def test_the_elastic_agent_ends_the_other_ranks_and_starts_them_all_anew(script):
    name = script("""
        import os, pathlib, time, psutil
        rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        worker, folder = psutil.Process().parent(), pathlib.Path(os.environ["DRYRANK_SCRATCH"])
        if rank == 0:
            print(worker.ppid(), worker.pid, folder, len(os.listdir(folder)))
            (folder / "checkpoint").touch()
        time.sleep(0 if attempt else [0.3, 50, 0][rank])
        assert attempt or rank
    """)
    result = run(name, 3, max_restarts=2, **REAL)
    assert result.passed
    assert statuses(result.attempts[0]) == ["failed", "killed", "finished"]
    printed = map(str.split, result.ranks[0].stdout.splitlines())
    agents, workers, folders, files = zip(*printed, strict=True)
    assert (len(set(agents)), len(set(workers)), files) == (1, 2, ("0", "1"))
    assert (psutil.pid_exists(int(agents[0])), os.path.exists(folders[0])) == (False, False)


@pytest.mark.parametrize(("most", "outcome"), [(2, "ok"), (1, "crash")])
def test_a_run_with_restarts_agrees_with_the_emulator(command, script, most, outcome):
    name = script(
        f"""
        world: 2
        max_restarts: {most}
        steps: [store_add: {{key: starts, ranks: 0}}, barrier, all_reduce]
        faults:
          - crash: {{rank: 1, before: all_reduce}}
          - raise: {{rank: 0, before: barrier, attempt: 1}}
        """,
        "twice.yaml",
    )
    status, out, _ = command("compare", name)
    assert status == 0, out
    assert out.splitlines()[2].split()[1].strip(",") == outcome
    assert f"attempt {most}" in out


@pytest.mark.slow
def test_real_gloo_trips_over_the_keys_of_the_attempt_before(script):
    name = script("""
        import os, time, torch.distributed as dist
        time.sleep(0.1 * int(os.environ["RANK"]))
        dist.init_process_group("gloo")
        dist.barrier()
        raise ValueError("again")
    """)
    # With a rank this late, two attempts of three fail to connect.
    runs = (run(name, timeout=0.4, max_restarts=2, **REAL) for _ in range(8))
    found = next(it for result in runs for it in result.findings if it.code == "stale-key")
    assert "the store key 'default_pg/0//cpu//0/1', left over from the attempt" in found.message


def test_restarts_that_cannot_be_real_are_refused(monkeypatch):
    with pytest.raises(dryrank.MachineError, match="would end the agent too"):
        run(reduce_five_times, faults=["store_crash: {at: 1s}"], max_restarts=1, **REAL)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "mine")
    trial = trials.trial_of_program(
        Function(reduce_five_times), trials.RunSettings(2, max_restarts=1)
    )
    with pytest.raises(dryrank.MachineError, match="under your own torchrun"):
        run_trial(trial, Hardware())
