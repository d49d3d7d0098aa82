"""A rank's helper processes, which are emulated once they open a store."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import dryrank
from tests.running import lines, run, statuses, verdict

FORK = multiprocessing.get_context("fork")
PORT = 2345


def on_processes(program, world=2, **options):
    return run(program, world, **{"isolation": "process", "backend": None} | options)


def connect(is_master=False):
    return dist.TCPStore("127.0.0.1", PORT, is_master=is_master, timeout=timedelta(seconds=60))


def beat(rank, times):
    store = connect()
    for count in range(times):
        time.sleep(10)
        store.set(f"beat {rank} {count}", "")


def test_a_monitor_uses_its_ranks_store_in_virtual_time():
    def program(rank):
        store = connect(is_master=rank == 0)
        (monitor := FORK.Process(target=beat, args=(rank, 5))).start()
        monitor.join()
        store.wait(["beat 0 4", "beat 1 4"])
        store.barrier("done", 2)
        return monitor.exitcode

    result = on_processes(program)
    assert (result.outcome, result.findings, result.values) == ("ok", [], [0, 0]), str(result)
    assert result.virtual_seconds > 50
    assert not result.deterministic


def test_no_wait_runs_out_while_a_new_interpreter_starts():
    source = f"import torch.distributed as d; d.TCPStore('127.0.0.1', {PORT}).set('key', 'value')"

    def program(rank):
        store = connect(is_master=True)
        with subprocess.Popen([sys.executable, "-c", source]) as child:
            return store.get("key"), child.wait()

    result = on_processes(program, 1, wall_limit=120, outside_wait=120)
    assert (result.outcome, result.values) == ("ok", [(b"value", 0)]), str(result)


def reduce_apart(rank, pipe, absent):
    url = f"tcp://127.0.0.1:{PORT}"
    dist.init_process_group("gloo", url, rank=rank, world_size=3)
    while (number := pipe.recv()) is not None:
        if rank != absent:
            dist.all_reduce(total := torch.tensor(number))
            pipe.send(total.item())


def with_a_reducing_helper(rank, absent):
    own, other = FORK.Pipe()
    FORK.Process(target=reduce_apart, args=(rank, other, absent), daemon=True).start()
    other.close()
    dist.init_process_group("gloo")
    own.send(rank + 1)
    total = own.recv() if rank != absent else None
    dist.barrier()
    return total


def test_helpers_form_a_group_of_their_own():
    result = on_processes(with_a_reducing_helper, 3, args=[None])
    assert (result.outcome, result.findings, result.values) == ("ok", [], [6] * 3), str(result)
    assert result.count("all_reduce") == 3


def test_a_hang_among_helpers_is_diagnosed_with_their_lines():
    result = on_processes(with_a_reducing_helper, 3, args=[2])
    assert result.outcome == "hang", str(result)
    assert any("dist.all_reduce(total" in line for line in lines(result.findings[0], 0))
    assert "helper process" in str(result)


def test_a_helper_that_never_ends_hides_no_hang_and_is_ended():
    def program(rank, is_wrong):
        store = connect(is_master=rank == 0)
        if (pid := os.fork()) == 0:
            beat(rank, 10**9)
        store.wait([f"beat {rank} 0"])
        dist.init_process_group("gloo", timeout=timedelta(seconds=100))
        if rank == 0 or not is_wrong:
            dist.barrier()
        time.sleep(1000 * is_wrong)
        return pid

    assert on_processes(program, args=[True], outside_wait=1).outcome == "hang"
    result = on_processes(program, args=[False], outside_wait=1)
    assert (result.outcome, result.findings) == ("ok", []), str(result)
    assert any("outlasted all ranks" in notice for notice in result.notices)


def test_the_failure_of_a_helper_is_not_its_ranks():
    def fail():
        connect().set("key", "")
        raise SystemExit(7)

    def program(rank):
        store = connect(is_master=True)
        (helper := FORK.Process(target=fail)).start()
        helper.join()
        return helper.exitcode, store.check(["key"])

    result = on_processes(program, 1)
    assert (statuses(result), result.values) == (["finished"], [(7, True)])


def test_a_rank_can_signal_its_helper():
    def watch():
        store = connect()
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(5))
        store.set("ready", "")
        time.sleep(1000)

    def program(rank):
        store = connect(is_master=True)
        (helper := FORK.Process(target=watch)).start()
        store.wait(["ready"])
        time.sleep(0.01)
        helper.terminate()
        helper.join()
        return helper.exitcode

    result = on_processes(program, 1)
    assert (result.outcome, result.findings, result.values) == ("ok", [], [5]), str(result)


def test_children_that_form_a_group_among_themselves_are_unseen_ranks():
    def work(rank, position):
        url = f"tcp://127.0.0.1:{PORT + rank}"
        dist.init_process_group("gloo", url, rank=position, world_size=2)

    def program(rank):
        workers = [FORK.Process(target=work, args=(rank, position)) for position in range(2)]
        for action in (FORK.Process.start, FORK.Process.join):
            list(map(action, workers))

    assert verdict(on_processes(program)) == ("undecided", "unseen-ranks", [])


def test_a_worker_that_needs_its_launchers_emulated_store_ends_the_run():
    def work():
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{PORT}", rank=1, world_size=2)

    def program(rank):
        store = connect(is_master=True)
        (worker := FORK.Process(target=work)).start()
        worker.join()
        return store.num_keys()

    result = on_processes(program, 1)
    assert (verdict(result), len(result.findings)) == (("undecided", "unseen-ranks", []), 1)


@pytest.mark.slow
def test_torchrun_as_a_rank_is_refused_with_advice(script, command):
    script("import torch.distributed as dist; dist.init_process_group('gloo')")
    launcher = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1"
    status, _, said = command("run", "--wall-limit", 120, *launcher.split(), "train.py")
    said = " ".join(said.split())
    assert (status, "`dryrank run -n 2" in said, "`dryrank exec --`" in said) == (3, True, True)


EVALUATES = """
    import os, subprocess, sys, torch, torch.distributed as dist

    dist.init_process_group("gloo")
    if sys.argv[1:]:
        dist.all_reduce(x := torch.ones(1))
        open("evaluated", "w").write(str(x.item()))
    elif dist.get_rank() == 0:
        launcher = "-m torch.distributed.run --master-addr 127.0.0.1 --master-port 29611".split()
        subprocess.run([sys.executable, *launcher, sys.argv[0], "evaluate"], check=True)
    dist.barrier()
"""


@pytest.mark.slow
def test_a_rank_may_run_torchrun_with_one_worker(script, command):
    status, _, said = command("run", "-n", 2, script(EVALUATES))
    assert (status, Path("evaluated").read_text()) == (0, "1.0"), said


SAVE = """
    import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

    if __name__ == "__main__":
        dist.init_process_group("gloo")
        for step in range(2):
            state = {f"of {dist.get_rank()}": torch.arange(4) + step, "shared": torch.ones(2)}
            kind = AsyncCheckpointerType.PROCESS
            dcp.async_save(state, checkpoint_id=sys.argv[1], async_checkpointer_type=kind).result()
        dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_async_save_in_a_process_writes_what_it_does_on_real_gloo(script, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    words = ["--local-addr=127.0.0.1", "--nproc-per-node=2", script(SAVE), "real"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else None
    subprocess.run([*launcher, *words], check=True, timeout=300, env=env)
    result = dryrank.run("train.py", 2, args=["emulated"], gpus=0)  # a GPU would reorder a file
    assert (result.outcome, result.findings) == ("ok", []), str(result)
    assert result.count("scatter") > 0  # the helpers' plans
    real, emulated = tmp_path / "real", tmp_path / "emulated"
    for name in ("__0_0.distcp", "__1_0.distcp"):
        assert (real / name).read_bytes() == (emulated / name).read_bytes()
    entries = [dcp.FileSystemReader(each).read_metadata() for each in (real, emulated)]
    assert entries[0].state_dict_metadata == entries[1].state_dict_metadata
