import gzip
import json
import os

import psutil
import pytest
import torch
import torch.distributed as dist

import dryrank
from tests.running import values, verdict

HASH = """
    import os
    print(hash("word"), os.environ.get("PYTHONHASHSEED"))
"""


@pytest.fixture(autouse=True)
def _random_hashes(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)


def printed(path, world=2, **options):
    result = dryrank.run(path, world, **options)
    assert result.outcome == "ok", str(result)
    return [rank.stdout for rank in result.ranks]


def test_fresh_interpreters_give_the_same_run_and_all_end_with_it(script, monkeypatch):
    path = script("""
        import torch, torch.distributed as dist
        dist.init_process_group()
        noise = torch.rand(2) * hash("word")
        dist.all_reduce(noise)
        print(noise)
    """)
    before = psutil.Process().children(recursive=True)
    forked = dryrank.run(path, 2)
    monkeypatch.setenv("DRYRANK_FORK", "0")
    fresh = dryrank.run(path, 2)
    assert (fresh.outcome, fresh.digest, fresh.ranks) == ("ok", forked.digest, forked.ranks)
    assert psutil.Process().children(recursive=True) == before


@pytest.mark.slow
def test_a_closure_runs_in_fresh_interpreters(monkeypatch):
    monkeypatch.setenv("DRYRANK_FORK", "0")
    base = 10

    def program(rank):
        total = torch.tensor(base + rank)
        dist.all_reduce(total)
        return total.item(), os.getppid()

    assert values(program, isolation="process") == [(21, os.getpid())] * 2


@pytest.mark.usefixtures("warm")
class TestWarm:
    def test_string_hashes_differ_between_ranks_and_repeat_between_runs(self, script):
        first = printed(script(HASH), 3, hash_seeds=3)
        assert len(set(first)) == 3
        assert printed(script(HASH), 3) == [first[0], first[1], first[0]]
        assert first[0].endswith(" None\n")

    def test_a_hash_seed_that_the_user_fixed_holds_for_all(self, script, monkeypatch):
        monkeypatch.setenv("PYTHONHASHSEED", "5")
        assert len(set(printed(script(HASH)))) == 1

    def test_a_script_is_main_with_its_arguments_and_its_folder(self, script, isolation):
        script("VALUE = 7", "job/settings_of_job.py")
        path = script(
            """
            import pickle, sys, settings_of_job, torch.distributed as dist
            class Config: pass
            dist.init_process_group("gloo")
            dist.barrier()
            same = type(pickle.loads(pickle.dumps(Config()))) is Config
            print(__name__, sys.argv, settings_of_job.VALUE, same)
            """,
            "job/train.py",
        )
        expected = "__main__ ['job/train.py', '--lr', '1'] 7 True\n"
        assert printed(path, args=("--lr", 1), isolation=isolation) == [expected] * 2

    def test_exit_handlers_run_and_open_files_are_flushed(self, script, tmp_path):
        path = script("""
            import atexit, gzip, os
            zipped = gzip.open("log.gz", "wt")
            zipped.write("whole")
            log = open(f"log{os.environ['RANK']}", "w")
            log.write("kept")
            atexit.register(print, "bye")
            os.system("echo from a child")
        """)
        assert printed(path) == ["from a child\nbye\n"] * 2
        assert (tmp_path / "log1").read_text() == "kept"
        assert gzip.decompress((tmp_path / "log.gz").read_bytes()) == b"whole"

    def test_torch_sees_the_variables_that_a_script_sets_before_importing_it(self, script):
        path = script("""
            import os
            os.environ["TORCH_DISTRIBUTED_DEBUG"] = "DETAIL"
            import torch.distributed as dist
            dist.init_process_group("gloo")
            dist.barrier()
            print(dist.get_debug_level().name)
        """)
        assert printed(path, hash_seeds=1) == ["DETAIL\n"] * 2

    def test_a_profile_shows_the_debug_wrappers_own_all_gather(self, script):
        path = script("""
            import torch, torch.distributed as dist
            dist.set_debug_level(dist.DebugLevel.DETAIL)
            dist.init_process_group("gloo")
            with torch.profiler.profile() as profile:
                dist.barrier()
            print(*(event.name for event in profile.events() if "gloo" in event.name))
        """)
        assert printed(path) == ["gloo:all_gather gloo:barrier\n"] * 2

    def test_a_library_that_reads_its_rank_on_import_is_not_shared(self, script, monkeypatch):
        script("import os; PARENT = os.getppid()", "site/plain_library.py")
        script("import os; RANK = os.environ.get('RANK')", "site/ranked_library.py")
        monkeypatch.syspath_prepend(os.path.abspath("site"))
        path = script("""
            import json, os, plain_library, ranked_library
            print(json.dumps([plain_library.PARENT == os.getppid(), ranked_library.RANK]))
        """)
        assert [json.loads(line) for line in printed(path)] == [[False, "0"], [False, "1"]]

    def test_the_launcher_ends_the_others_when_one_rank_fails(self, script):
        path = script("""
            import os, time
            assert os.environ["RANK"] == "0"
            time.sleep(10)
            print("too late")
        """)
        result = dryrank.run(path, 2)
        assert verdict(result) == ("crash", "exception", [1])
        assert [(rank.status, rank.stdout) for rank in result.ranks] == [
            ("killed", ""),
            ("failed", ""),
        ]
        assert result.virtual_seconds == pytest.approx(0.1)

    def test_a_late_rank_is_not_heard_after_the_launcher_has_ended_it(self, script):
        path = script("""
            import time, torch.distributed as dist
            dist.init_process_group("gloo")
            time.sleep(3600 * dist.get_rank())
            print("awake")
            dist.barrier()
        """)
        result = dryrank.run(path, 2)
        assert verdict(result) == ("timeout", "slow-rank", [1])
        assert (result.ranks[1].status, result.ranks[1].stdout) == ("killed", "")
        assert [call["rank"] for call in result.trace["calls"]] == [0]

    def test_a_port_other_than_the_launchers_has_no_server(self, script):
        path = script("""
            import os, torch.distributed as dist
            os.environ["MASTER_PORT"] = "12355"
            dist.init_process_group("gloo")
        """)
        assert verdict(dryrank.run(path, 2)) == ("hang", "no-store-server", [0, 1])

    def test_the_backend_option_overrides_the_scripts(self, script):
        path = script("""
            import torch.distributed as dist
            dist.init_process_group("nccl")
            dist.monitored_barrier(dist.new_group(backend="nccl"))
            print(dist.get_backend())
        """)
        assert printed(path, backend="gloo") == ["gloo\n"] * 2

    def test_ranks_that_are_busy_in_their_own_group_are_late(self, script):
        path = script("""
            import datetime, time, torch.distributed as dist
            dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=30))
            pair = dist.new_group([0, 1])
            for _ in range(5000 * (dist.get_rank() < 2)):
                time.sleep(1)
                dist.barrier(pair)
            dist.barrier()
        """)
        assert verdict(dryrank.run(path, 3)) == ("timeout", "slow-rank", [0, 1])

    def test_a_crash_is_found_behind_the_barrier_of_an_exit_handler(self, script, isolation):
        path = script("""
            import atexit, torch, torch.distributed as dist
            dist.init_process_group("gloo")
            atexit.register(dist.barrier)
            int("x" if dist.get_rank() == 1 else "0")
            dist.all_reduce(torch.ones(1))
        """)
        assert verdict(dryrank.run(path, 3, isolation=isolation)) == ("crash", "exception", [1])

    def test_globals_are_finalized_after_sys_exit(self, script, tmp_path):
        path = script("""
            import gzip, sys
            zipped = gzip.open("log.gz", "wt")
            zipped.write("whole")
            sys.exit(0)
        """)
        printed(path, 1)
        assert gzip.decompress((tmp_path / "log.gz").read_bytes()) == b"whole"
