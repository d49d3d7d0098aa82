import gc
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import dryrank
from tests.incidents.jobs import HEALTHY, verdict
from tests.incidents.real_runs import CASES, KEPT
from tests.running import run, scenario

READY = Path(__file__).parents[2] / "scenarios"
BEYOND_DUMPS = {
    "dumps hold no values": ["data/flipped_bit", "data/nan_spreads", "data/read_before_the_wait"],
    "calls on a store are not recorded": [
        "basics/control_plane",
        *(
            "stores/lost_write",
            "stores/misspelt_key",
            "stores/overloaded_server",
            "stores/server_dies",
        ),
    ],
    "an aborted call looks like one that still waits": ["recovery/watchdog_rebuilds_the_group"],
    "connecting is not recorded": [
        *("crashes/dies_in_the_rendezvous", "nccl/late_for_the_first_call"),
        *("stragglers/late_start", "ucc/first_call_is_a_message"),
    ],
    "Gloo records no messages": [
        "basics/ring_exchange",
        "deadlocks/everyone_receives_first",
        "network/one_way_firewall",
        "stalls/stall_in_a_mesh",
    ],
    "all ranks made the call, and nothing says which link held it up": [
        *(
            "network/congested_link",
            "network/dead_cable",
            "network/dead_nic",
            "network/spine_outage",
        ),
    ],
}
NOT_EXPRESSED = {name for names in BEYOND_DUMPS.values() for name in names}
IN_CI = {
    *("basics/every_collective", "crashes/node_loses_power", "deadlocks/groups_in_another_order"),
    *("mismatches/skipped_step", "nccl/send_outgrows_the_buffer", "nccl/watchdog_timeout"),
    *("recovery/regroup_without_the_dead", "stragglers/slow_checkpoint", "ucc/timeout_expires"),
    "network/dead_cable",
}
NAMES = sorted(file.relative_to(READY).with_suffix("").as_posix() for file in READY.rglob("*.yaml"))


def analyze(folder, *flags):
    """What torch's analyzer makes of the dumps: the collectives that it finds fault with."""
    from torch.distributed.flight_recorder.components import builder, config_manager, loader

    options = config_manager.JobConfig().parse_args([str(folder), *flags])
    try:
        details, version = loader.read_dir(options)
    finally:
        gc.enable()  # which it leaves off
    if torch.__version__ < (2, 13):  # its analyzer knows only NCCL's names
        for entry in (entry for dump in details.values() for entry in dump["entries"]):
            name = entry["profiling_name"].replace("gloo:barrier", "nccl:all_reduce_barrier")
            entry["profiling_name"] = name.replace("gloo:", "nccl:")
    found = builder.build_db(details, options, version).collectives
    return [it for it in found if it.missing_ranks or not it.pass_check]


def test_the_lists_name_ready_scenarios():
    assert set(NAMES) >= NOT_EXPRESSED | IN_CI


@pytest.mark.usefixtures("warm")
@pytest.mark.parametrize(
    "name", [it if it in IN_CI else pytest.param(it, marks=pytest.mark.slow) for it in NAMES]
)
def test_export_and_import_keep_the_diagnosis(name, tmp_path):
    original = dryrank.run(READY / f"{name}.yaml")
    original.save_dumps(tmp_path)
    imported = dryrank.import_dumps(tmp_path)
    is_kept = (imported.outcome, imported.culprits) == (original.outcome, original.culprits)
    assert is_kept == (name not in NOT_EXPRESSED), f"{original}\n\n{imported}"
    if len(original.ranks) <= 64:  # its time grows with the square of the world
        has_all = len(list(tmp_path.iterdir())) == len(original.ranks)
        analyze(tmp_path, *["--allow-incomplete-ranks"] * (not has_all))


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_torchs_analyzer_finds_nothing_in_a_healthy_run(backend, tmp_path):
    dryrank.run(READY / "basics/every_collective.yaml", backend=backend).save_dumps(tmp_path)
    assert analyze(tmp_path) == []


def test_what_gloos_dumps_leave_open_nccls_settle(tmp_path):
    dryrank.run(READY / "stalls/stall_in_a_mesh.yaml").save_dumps(tmp_path)
    (finding,) = dryrank.import_dumps(tmp_path).findings
    assert finding.message.startswith(
        "ranks 3, 6-7 made no further call while rank 2 waits for rank 3 "
    )
    dryrank.run(READY / "stalls/stall_in_a_mesh.yaml", backend="nccl").save_dumps(tmp_path)
    assert verdict(dryrank.import_dumps(tmp_path)) == ("hang", ["stalled"], [3])


def test_torchs_analyzer_finds_the_injected_fault(tmp_path):
    dryrank.run(READY / "nccl/watchdog_timeout.yaml").save_dumps(tmp_path)
    (found,) = analyze(tmp_path)
    assert (found.collective_seq_id, found.missing_ranks) == (3, {2})


def test_messages_and_uneven_lists_are_written_so_that_the_analyzer_takes_them(tmp_path):
    def program(rank):
        tensors = [torch.ones(size, device=f"cuda:{rank}") for size in (1, 2)]
        dist.all_gather(tensors, tensors[rank].clone())
        parts = [dist.P2POp(op, tensors[0].clone(), 1 - rank) for op in (dist.isend, dist.irecv)]
        dist.batch_isend_irecv(parts)[0].wait()

    run(program, backend="nccl").save_dumps(tmp_path)
    entries = pickle.loads((tmp_path / "rank_0").read_bytes())["entries"]
    assert [(it["profiling_name"], it["state"], it["is_p2p"]) for it in entries] == [
        *[("nccl:_broadcast_oop", "scheduled", False)] * 2,
        ("nccl:ALLGATHER_coalesced", "completed", False),
        ("nccl:send 0->1", "completed", True),
        ("nccl:recv 0<-1", "completed", True),
    ]
    analyze(tmp_path)
    assert verdict(dryrank.import_dumps(tmp_path)) == HEALTHY


@pytest.mark.slow
@pytest.mark.usefixtures("warm")
@pytest.mark.parametrize("hardware", [False, True])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_the_entries_are_those_of_torchs_own_recorder(case, hardware, tmp_path, monkeypatch):
    def gist(file):
        keys = "collective_seq_id", "profiling_name", "input_sizes", "input_dtypes"
        entries = pickle.loads(file.read_bytes())["entries"]
        return [[it[key] for key in (*keys, "state", "timeout_ms")] for it in entries]

    monkeypatch.setenv("FIXED", "1")
    monkeypatch.setenv("CASE_TIMEOUT", "60")
    script = KEPT.parents[1] / "cases" / f"{case['name']}.py"
    dryrank.run(script, case["world"], hardware=hardware).save_dumps(tmp_path)
    for real in (KEPT / f"{case['name']}_fixed").iterdir():
        assert gist(tmp_path / real.name) == gist(real)


def test_a_long_run_wraps_the_ring(tmp_path):
    scenario("{world: 1, data: false, steps: [{repeat: 2010, steps: [barrier]}]}").save_dumps(
        tmp_path
    )
    entries = pickle.loads((tmp_path / "rank_0").read_bytes())["entries"]
    assert [it["record_id"] for it in entries] == list(range(10, 2010))


def test_each_of_two_backends_gets_a_folder(tmp_path):
    def program(rank):
        dist.all_reduce(torch.ones(1, device=f"cuda:{rank}"))
        dist.barrier(dist.new_group(backend="gloo"))

    run(program, backend="nccl").save_dumps(tmp_path)
    assert analyze(tmp_path / "gloo") == analyze(tmp_path / "nccl") == []
    assert dryrank.import_dumps(tmp_path).count() == 4


def test_the_flag_replaces_dryranks_earlier_dumps_but_never_a_real_jobs(command, tmp_path):
    folder = tmp_path / "new" / "dumps"
    assert command("run", READY / "nccl/watchdog_timeout.yaml", "--dumps", folder)[0] == 0
    said = command("run", READY / "nccl/unnoticed_death.yaml", "--dumps", folder)[2]
    assert "rank 1 crashed, and so left no dump" in said
    assert sorted(file.name for file in folder.iterdir()) == ["rank_0", "rank_2", "rank_3"]
    (folder / "rank_7").write_bytes(b"precious")
    status, _, said = command("run", READY / "nccl/watchdog_timeout.yaml", "--dumps", folder)
    assert (status, len(list(folder.iterdir()))) == (2, 4)
    assert "rank_7: dryrank did not write this" in said


def test_a_replay_writes_dumps(command, tmp_path):
    dryrank.explore(
        READY / "mismatches/skipped_step.yaml",
        runs=1,
        workers=1,
        expect="ok",
        save=tmp_path / "run.json",
    )
    command("replay", tmp_path / "run.json", "--dumps", tmp_path / "dumps")
    assert dryrank.import_dumps(tmp_path / "dumps").culprits == [1]
