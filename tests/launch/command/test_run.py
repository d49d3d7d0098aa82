"""`dryrank exec`, from the command line to the verdict."""

import contextlib
import json
import signal
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest

import dryrank
from emulator.launch.command.run import _release
from emulator.model.source import ErrorInfo
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import RankEnd, Status
from emulator.runtime.children.descendants import is_running

slow = pytest.mark.slow

TORCHRUN = "python -m torch.distributed.run --master-addr 127.0.0.1"
TRAIN = """
    import os, random, time
    import numpy, torch, torch.distributed as dist

    weights = torch.rand(1)
    dist.init_process_group(os.environ.get("BACKEND", "nccl"))
    rank = dist.get_rank()
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", rank)))
    x = (weights + random.random() + numpy.random.rand()).cuda() + torch.rand(1, device="cuda")
    for step in range(3):
        time.sleep(100)
        dist.all_reduce(x)
    print(rank, x.item(), hash("a"))
    if os.environ.get("BUG") != str(rank):
        dist.all_reduce(x)
    dist.destroy_process_group()
"""


def by_shell(command="python train.py", ranks="0 1", world=2, before=""):
    return f"""
        export MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 WORLD_SIZE={world}
        for rank in {ranks}; do
            ({before} RANK=$rank {command}) &
        done
        wait
    """


def verdict(result):
    return result["outcome"], result["findings"][0]["code"], result["culprits"]


def printed(result):
    return [rank["stdout"] for rank in result["ranks"]]


def test_a_bug_under_torchrun_in_a_shell_script_is_named(script, execute):
    script(TRAIN)
    status, result, said = execute(f"BUG=2 {TORCHRUN} --nproc-per-node 3 train.py | tee train.log")
    assert (status, verdict(result)) == (1, ("hang", "left-early", [2]))
    assert (len(result["findings"]), result["parent"]["status"]) == (1, "finished")
    assert "train.py:14   dist.all_reduce(x)" in said
    assert "Reproduce: dryrank exec --seed 0" in said
    assert Path("train.log").read_text() == "".join(printed(result)) != ""


@pytest.mark.usefixtures("warm")
def test_the_result_is_that_of_run_whichever_process_starts_first(script, execute):
    usual = dryrank.run(script(TRAIN), 2, seed=3)
    status, result, _ = execute(by_shell(before="sleep $((2 - 2 * rank));"), "--seed", "3")
    assert (status, result["findings"], result["deterministic"]) == (0, [], True)
    assert printed(result) == [rank.stdout for rank in usual.ranks]
    assert (result["virtual_seconds"], result["digest"]) == (usual.virtual_seconds, usual.digest)


def test_a_launcher_sees_the_gpus_and_shares_its_store_with_the_ranks(script, execute):
    source = """
        import os, subprocess, sys, time
        import torch, torch.distributed as dist

        if len(sys.argv) == 1:
            store = dist.TCPStore("127.0.0.1", 0, is_master=True)
            store.set("early", "1")
            count = torch.cuda.device_count()
            assert torch.cuda.get_device_properties(count - 1).total_memory
            argv = [sys.executable, __file__, str(store.port), str(count)]
            workers = [subprocess.Popen([*argv, str(rank)]) for rank in range(count)]
            store.set("late", store.get("question") + b"0")
            assert [worker.wait() for worker in workers] == [0, 0]
            assert store.get("total") == b"42"
        else:
            port, world, rank = map(int, sys.argv[1:])
            store = dist.TCPStore("127.0.0.1", port)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=world)
            store.set("question", "2")
            store.add("total", int(store.get("early")) + int(store.get("late")))
    """
    status, result, said = execute(f"python {script(source)}", "--gpus", "2")
    assert (status, result["findings"], len(result["ranks"])) == (0, [], 2), said


@slow
def test_a_launchers_own_restart_recovers_from_a_fault(script, execute):
    script(TRAIN)
    fault = "crash: {rank: 1, before: all_reduce, nth: 2}"
    line = f"{TORCHRUN} --nproc-per-node 2 --max-restarts 1 train.py"
    status, result, said = execute(line, "--fault", fault)
    assert (status, result["outcome"], result["restarts"]) == (0, "ok", 1), said
    first = result["attempts"][0]
    assert (first["outcome"], first["culprits"]) == ("crash", [1])
    assert len(result["faults"][0]["fired"]) == 1


@slow
def test_the_teardown_runs_a_handler_that_was_set_before_the_group(script, execute):
    script(TRAIN, "work.py")
    handler = "lambda *_: (time.sleep(20), print('saved'), sys.exit(0))"
    script(f"import signal, sys, time\nsignal.signal(signal.SIGTERM, {handler})\nimport work")
    fault = "crash: {rank: 1, at: 50s}"
    status, result, said = execute(by_shell(), "--teardown", "--fault", fault)
    assert (status, result["culprits"], printed(result)) == (1, [1], ["saved\n", ""]), said


@slow
def test_a_thread_from_before_the_group_may_communicate(script, execute):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        import torch, torch.distributed as dist

        pool, x = ThreadPoolExecutor(1), torch.ones(1)
        pool.submit(int).result()
        dist.init_process_group("gloo")
        for _ in range(2):
            pool.submit(dist.all_reduce, x).result()
        print(x.item())
    """
    status, result, said = execute(by_shell(f"python {script(source)}"))
    assert (status, result["findings"], printed(result)) == (0, [], ["4.0\n"] * 2), said


HEARTBEATS = """
    import queue, threading, time
    import torch.distributed as dist

    def beat(index, wait):
        while True:
            wait()
            beats[index] += 1

    def get():
        try:
            queue.SimpleQueue().get(timeout=30)
        except queue.Empty:
            pass

    waits, beats = [lambda: time.sleep(30), lambda: threading.Event().wait(30), get], [0, 0, 0]
    for item in enumerate(waits):
        threading.Thread(target=beat, args=item, daemon=True).start()
    time.sleep(0.2)
    dist.init_process_group("gloo")
    time.sleep(100)
    dist.barrier()
    print(*beats)
"""


def test_the_threads_from_before_the_group_join_virtual_time(script, execute):
    status, result, said = execute(by_shell(f"python {script(HEARTBEATS)}"))
    assert (status, printed(result), result["deterministic"]) == (0, ["3 3 3\n"] * 2, True), said


@slow
def test_two_launchers_are_two_nodes(script, execute):
    script(TRAIN)
    node = f"{TORCHRUN} --nnodes 2 --nproc-per-node 2 --node-rank $node train.py"
    lines = f"export WORLD_SIZE=2; for node in 1 0; do RANK=$node {node} & done; wait"
    fault = "node_loss: {node: 1, at: 150s}"
    status, result, said = execute(lines, "--fault", fault)
    assert (status, verdict(result)) == (1, ("crash", "died", [2, 3])), said


@slow
@pytest.mark.parametrize(
    ("first_line", "message"),
    [
        ("raise KeyError('early')", "rank 1 raised KeyError: 'early'"),
        ("import torch; raise SystemExit(3)", "rank 1 called sys.exit(3)"),
        ("import torch; sys.exit(4)", "rank 1 called sys.exit(4)"),
        ("import torch; os._exit(5)", "rank 1 ended with os._exit(5)"),
        ("import torch, ctypes; ctypes.string_at(0)", "rank 1 died of SIGSEGV"),
    ],
)
def test_a_crash_before_the_group_is_the_ranks_and_not_the_teardowns(
    script, execute, first_line, message
):
    script(TRAIN, "work.py")
    script(f"import os, sys\nif os.environ['RANK'] == '1':\n    {first_line}\nimport work")
    status, result, said = execute(f"{TORCHRUN} --nproc-per-node 2 train.py")
    assert (status, result["outcome"], result["culprits"]) == (1, "crash", [1]), said
    assert result["findings"][0]["message"] == message
    assert [rank["status"] for rank in result["ranks"]] == ["killed", "failed"]


@slow
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_ranks_that_a_script_spawns_have_their_own_numbers_and_errors(script, execute, method):
    source = f"""
        import torch.distributed as dist, torch.multiprocessing as mp

        def work(index):
            dist.init_process_group("gloo", "tcp://127.0.0.1:2345", rank=1 - index, world_size=2)
            dist.barrier()
            if index == 0:
                raise KeyError("mine")
            dist.barrier()

        if __name__ == "__main__":
            mp.start_processes(work, nprocs=2, start_method={method!r})
    """
    status, result, said = execute(f"python {script(source)}")
    assert (status, verdict(result)) == (1, ("crash", "exception", [1])), said
    assert result["ranks"][1]["error"]["type"] == "KeyError"


@slow
def test_a_rank_may_start_the_others_and_wait_for_them(script, execute):
    source = """
        import subprocess, sys
        import torch.distributed as dist

        rank = len(sys.argv) - 1
        other = None if rank else subprocess.Popen([sys.executable, __file__, "other"])
        store = dist.TCPStore("127.0.0.1", 2345, 2, is_master=not rank)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        dist.barrier()
        sys.exit(other and other.wait())
    """
    status, result, said = execute(f"python {script(source)}")
    assert (status, result["findings"]) == (0, []), said


@slow
def test_a_rank_that_waits_for_its_launchers_pipe_is_no_deadlock(script, execute):
    source = """
        import time, torch.distributed as dist, torch.multiprocessing as mp

        def work(pipe):
            dist.init_process_group("gloo", "tcp://127.0.0.1:2345", rank=0, world_size=1)
            pipe.send("ready")
            pipe.recv()

        own, other = mp.Pipe()
        mp.get_context("fork").Process(target=work, args=(other,)).start()
        own.recv()
        time.sleep(4)
        own.send("go")
    """
    status, result, said = execute(f"python {script(source)}")
    assert (status, result["findings"]) == (0, []), said


@slow
def test_a_later_job_does_not_make_up_for_a_failed_one(script, execute):
    script(TRAIN)
    lines = by_shell(before="BACKEND=gloo BUG=0") + by_shell("python train.py --other")
    status, result, said = execute(lines)
    assert (status, result["outcome"], result["restarts"]) == (1, "hang", 0), said
    assert "The command ran 2 jobs. This result shows job 1." in result["notices"]


@slow
@pytest.mark.parametrize("second", ["$launch -m jobs.other", "BUG= $launch -m jobs.train"])
def test_another_module_or_other_variables_make_a_new_job(script, execute, second):
    Path("jobs").mkdir()
    script("import torch", "jobs/__init__.py")
    script("import os; assert not os.environ['BUG']", "jobs/train.py")
    script("", "jobs/other.py")
    lines = f"export BUG=1; launch='{TORCHRUN}'; $launch -m jobs.train; {second}"
    status, result, said = execute(lines)
    assert (status, result["outcome"], result["restarts"]) == (1, "crash", 0), said


@slow
def test_steps_of_a_wrapper_are_not_taken_for_its_rank(script, execute):
    script(TRAIN)
    probes = "python -c 'import absent'; python -c 'import torch'"
    script(f'[ "$RANK" = 0 ] || {{ {probes}; }}\npython train.py\nexit $?', "wrapper.sh")
    status, result, said = execute(f"{TORCHRUN} --nproc-per-node 2 --no-python sh wrapper.sh")
    assert (status, result["findings"]) == (0, []), said


@slow
def test_a_rank_that_never_comes_leaves_the_run_undecided(script, execute):
    script(TRAIN)
    status, result, _ = execute(by_shell(ranks="0"), "--outside-wait", "1")
    assert (status, verdict(result)) == (3, ("undecided", "unseen-ranks", []))
    assert result["findings"][0]["message"].startswith("rank 1 of 2 never came")


@slow
def test_a_rank_that_exits_without_joining_is_blamed(script, execute):
    script(TRAIN)
    line = 'python "$([ $rank = 2 ] && echo /dev/null || echo train.py)"'
    status, result, said = execute(by_shell(line, "0 1 2", 3), "--outside-wait", "1")
    assert (status, result["outcome"]) == (1, "hang"), said
    assert "rank 2  finished without a call" in said


@slow
def test_ranks_that_all_fail_before_they_join_have_crashed(script, execute):
    script("raise KeyError('early')")
    status, result, said = execute(by_shell())
    assert (status, verdict(result)) == (1, ("crash", "exception", [0, 1])), said


@slow
def test_a_tolerated_failure_after_the_job_is_no_crash(script, execute):
    script(TRAIN)
    line = "sh -c 'python train.py; python -c \"raise OSError\" || true'"
    status, result, said = execute(by_shell(line))
    assert (status, verdict(result)) == (3, ("undecided", "unsupported", [])), said


@slow
def test_a_rank_that_is_ended_in_real_time_is_not_blamed(script, execute):
    source = """
        import os, torch.distributed as dist
        dist.init_process_group("gloo")
        os.system(f"kill {os.getpid()}")
    """
    status, result, said = execute(by_shell(f"python {script(source)}", "0", 1))
    assert (status, verdict(result)) == (3, ("undecided", "unsupported", [])), said


@slow
def test_a_command_that_fails_after_its_ranks_does_not_pass(script, execute):
    script(TRAIN)
    status, result, _ = execute(by_shell(ranks="0", world=1) + "exit 7")
    assert (status, verdict(result)) == (1, ("crash", "died", []))
    assert result["parent"]["error"]["message"] == "exit status 7"


@slow
def test_nothing_is_left_running_after_a_mismatch_that_raised_no_error(script, execute):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(torch.ones(2), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][dist.get_rank()])
    """
    lines = by_shell(f"python {script(source)}") + "sleep 60 & echo $! > pid"
    status, result, said = execute(lines, "--outside-wait", "1")
    assert (status, result["outcome"]) == (1, "mismatch"), said
    with contextlib.suppress(psutil.NoSuchProcess):
        assert not is_running(psutil.Process(int(Path("pid").read_text())))


@slow
def test_a_file_gets_the_bytes_that_a_rank_wrote(script, execute):
    source = r"""
        import sys, torch.distributed as dist
        dist.init_process_group("gloo")
        sys.stdout.buffer.write(b"\xff\n\xe9")
    """
    status, _, said = execute(by_shell(f"python {script(source)} > out", "0", 1))
    assert (status, Path("out").read_bytes()) == (0, b"\xff\n\xe9"), said


@slow
def test_the_other_options_of_run_apply(script, execute):
    script(TRAIN)
    options = "--twice --backend ucc --timeout 5s --cluster dgx-h100 --dumps dumps"
    status, result, said = execute(by_shell(), *options.split())
    assert (status, result["trace"]["groups"][0]["backend"]) == (0, "ucc"), said
    assert "A second run had the same" in said
    assert len(list(Path("dumps").iterdir())) == 2


@slow
def test_max_restarts_runs_a_failed_command_again(script, execute):
    script(TRAIN)
    lines = "RANK=0 WORLD_SIZE=1 MASTER_ADDR=127.0.0.1 MASTER_PORT=1 python train.py"
    fault = "raise: {rank: 0, before: all_reduce}"
    status, result, said = execute(lines, "--max-restarts", "2", "--fault", fault)
    assert (status, result["restarts"]) == (0, 1), said


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name a command to run"),
        (["--", "absent"], "absent: command not found"),
        (["--", "train.py"], "try `dryrank exec -- python train.py`"),
        (["--", "true"], "true ended, and started no rank"),
        (["sh", "-c", "exit 3"], "sh ended with exit status 3, and started no rank"),
        (["--", "./broken.sh"], "./broken.sh: cannot be run: no such file"),
        (["--isolation", "thread", "--", "true"], "cannot be threads"),
        (["--fault", "crush: {}", "--", "true"], "did you mean 'crash'"),
    ],
)
def test_bad_input_gets_a_clear_message(script, command, words, message):
    script("")
    Path(script("#!/absent", "broken.sh")).chmod(0o700)
    status, _, said = command("exec", *words)
    assert (status, message in said, "Traceback" in said) == (2, True, False), said


def test_a_command_that_starts_nothing_within_the_wall_limit_is_undecided(script, command):
    status, _, said = command("exec", "--wall-limit=0.2", "--json=r.json", "--", "sleep", "60")
    result = json.loads(Path("r.json").read_text())
    assert (status, verdict(result)) == (3, ("undecided", "wall-limit", [])), said
    assert command("report", "r.json", "--html", "r.html")[0] == 0


def test_a_script_can_count_the_gpus_with_nvidia_smi(execute):
    query = "nvidia-smi --query-gpu=index,count --format=csv,noheader -i 1"
    execute(f"nvidia-smi -L | wc -l > seen; {query} >> seen", "--gpus", "3")
    assert Path("seen").read_text().split() == ["3", "1,", "3"]


FILLS_ITS_GPU = """
    import torch, torch.distributed as dist

    name = torch.cuda.get_device_name()
    early = torch.empty(2**20, device="cuda")
    dist.init_process_group("gloo")
    print(name)
    torch.empty(2**20, device="cuda")
"""


def test_a_command_sees_the_clusters_gpu_and_can_run_out_of_it(script, execute):
    script(FILLS_ITS_GPU)
    query = "nvidia-smi --query-gpu=name,memory.total,compute_cap --format=csv,noheader > seen"
    options = "--cluster", "{gpu: l40s}", "-n", "1", "--gpu-memory", "6MiB"
    _, result, said = execute(query + by_shell(ranks="0", world=1), *options)
    assert Path("seen").read_text() == "NVIDIA L40S, 6 MiB, 8.9\n"
    assert verdict(result) == ("crash", "out-of-memory", [0]), said
    assert (printed(result), result["ranks"][0]["peak_gpu_bytes"]) == (["NVIDIA L40S\n"], 2**22)


NEEDS_THE_OTHER_JOB = """
    import os, pathlib, time, torch.distributed as dist

    pathlib.Path(f"started {os.environ['MASTER_PORT']}").touch()
    dist.init_process_group("gloo")
    pathlib.Path(f"joined {os.environ['MASTER_PORT']}").touch()
    while len(list(pathlib.Path().glob("started *"))) < 2:
        os.system("sleep 0.1")
    os.system("sleep 3")
    assert len(list(pathlib.Path().glob("joined *"))) == 2
"""


@slow
def test_a_job_that_fails_while_another_is_held_back_is_undecided(script, execute):
    script(NEEDS_THE_OTHER_JOB)
    status, result, said = execute("""
        export MASTER_ADDR=127.0.0.1 RANK=0 WORLD_SIZE=1
        MASTER_PORT=29500 python train.py &
        MASTER_PORT=29501 python train.py &
        wait
    """)
    assert (status, verdict(result)) == (3, ("undecided", "unsupported", []))
    assert "two jobs at once" in " ".join(said.split())


def test_a_rank_that_outlasted_the_teardown_gets_no_real_sigterm():
    trace, hosts = Trace(2), [Mock(), Mock()]
    trace.ends = dict.fromkeys(range(2), RankEnd(Status.KILLED, 0))
    trace.ends_after_sigterm = {1: RankEnd(Status.KILLED, 30, ErrorInfo.of_signal(signal.SIGKILL))}
    _release(hosts, trace)
    assert [host.release.call_args.args for host in hosts] == [(signal.SIGTERM,), (signal.SIGKILL,)]
