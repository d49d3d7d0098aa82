import datetime
import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import dryrank
from tests.running import run, values

PAST, FUTURE = "2001-02-03T04:05:06+00:00", "2033-01-01T00:00:00+00:00"


def test_clocks_start_now_and_the_result_says_when():
    before = time.time()
    first, second = (run(lambda rank: time.time(), 1, isolation="process") for _ in range(2))
    assert before <= first.values[0] <= second.values[0] < time.time() + 0.1
    recorded = datetime.datetime.fromisoformat(first.to_dict()["start_time"])
    assert recorded.timestamp() == pytest.approx(first.values[0], abs=1e-3)


def test_the_digest_depends_on_the_start_only_if_the_program_sends_it():
    def program(rank, sends):
        end = time.time() + 1.2345
        time.sleep(rank / 7)
        time.sleep(end - time.time())
        dist.all_reduce(torch.tensor(time.time() * sends, dtype=torch.float64))

    starts = "2026-01-01T00:00:00.123456Z", "2027-05-05T12:00:07.9Z", None
    digests = [{run(program, args=(n,), start_time=it).digest for it in starts} for n in (0, 1)]
    assert list(map(len, digests)) == [1, 3]


@pytest.mark.parametrize("bad", ["yesterday", "", "1969-01-01", "2026-13-01", 5])
def test_a_bad_start_is_refused(bad):
    with pytest.raises(dryrank.InputError, match="the start time must be a date and time"):
        run(print, start_time=bad)


def ages(path):
    (entry,) = (it for it in os.scandir(path.parent) if it.name == path.name)
    with open(path) as file:
        opened = os.fstat(file.fileno())
    times = os.path.getmtime(path), path.stat().st_ctime_ns / 1e9, entry.stat().st_mtime, opened[8]
    return [time.time() - each for each in times]


@pytest.mark.parametrize("start", [None, PAST, FUTURE])
def test_a_file_ages_on_the_ranks_clock(start, tmp_path, isolation):
    beat = tmp_path / "heartbeat"

    def program(rank):
        seen = []
        for _ in range(2):
            if rank == 0:
                torch.save(torch.ones(1), beat)  # which writes from C++
            dist.barrier()
            seen += ages(beat)
            time.sleep(3600)
            seen += ages(beat)
            dist.barrier()
        return seen

    expected = pytest.approx(([0] * 4 + [3600] * 4) * 2, abs=1.2)
    assert values(program, isolation=isolation, start_time=start) == [expected] * 2


def test_ages_stay_right_after_many_sleeps(tmp_path, isolation):
    def program(rank):
        for _ in range(100):
            time.sleep(1)
        for step in range(4):
            if rank:
                (tmp_path / str(step)).write_text("checkpoint")
            time.sleep(2)
            dist.barrier()
        return [round(time.time() - os.path.getmtime(tmp_path / str(it))) for it in range(4)]

    assert values(program, isolation=isolation) == [[8, 6, 4, 2]] * 2


def test_a_files_time_lies_between_the_readings_round_its_write(tmp_path, isolation):
    def program(rank):
        times = []
        for step in range(60):  # so that some writes span a tick of the file system's clock
            path = tmp_path / f"{rank}_{step}"
            dist.barrier()
            times.append(time.time())
            torch.save(torch.ones(100_000), path)
            after = time.time()
            times += os.path.getmtime(path), after
        return times == sorted(times)

    assert values(program, isolation=isolation) == [True, True]


def test_a_copy_keeps_its_sources_time_and_none_on_disk_is_virtual(tmp_path):
    def program(rank):
        time.sleep(7200)
        (last := tmp_path / "last").touch()
        time.sleep(7200)
        best = shutil.copy2(last, tmp_path / "best")
        return last.stat().st_mtime_ns - best.stat().st_mtime_ns

    assert values(program, 1) == [0]
    last, best = (os.path.getmtime(tmp_path / name) for name in ("last", "best"))
    assert best == pytest.approx(last, abs=0.1)


@pytest.mark.parametrize("start", [None, PAST])
def test_files_keep_their_order_so_that_rotation_keeps_the_newest(start, tmp_path):
    (tmp_path / "0").touch()
    tick = time.sleep
    tick(0.02)

    def program(rank):
        for name in "123":
            tick(0.02)  # in real time, at one virtual instant
            (tmp_path / name).touch()
        time.sleep(5)
        (tmp_path / "4").touch()
        return [os.path.getmtime(tmp_path / name) for name in "01234"]

    (times,) = values(program, 1, start_time=start)
    assert times == sorted(set(times))


def test_older_files_and_times_that_the_program_sets_stay_as_they_are(tmp_path):
    (old := tmp_path / "old").touch()

    def program(rank):
        shutil.copy2(old, tmp_path / "copy")
        (own := tmp_path / "own").touch()
        os.utime(own, ns=(now := time.time_ns(), now))
        time.sleep(100)
        stamps = [(tmp_path / name).stat().st_mtime_ns for name in ("old", "copy")]
        return stamps, own.stat().st_mtime_ns - now

    assert values(program, 1) == [([old.stat().st_mtime_ns] * 2, 0)]


def test_a_time_that_is_set_in_the_first_tick_of_the_file_clock_stays(tmp_path, monkeypatch):
    # This clock is always behind the run's start, as the coarse one is during its first tick.
    monkeypatch.setattr("emulator.runtime.files.clock._FILE_CLOCK", time.CLOCK_MONOTONIC)

    def program(rank):
        (file := tmp_path / "file").touch()
        os.utime(file, ns=(now := time.time_ns(), now))
        return file.stat().st_mtime_ns - now

    assert values(program, 1) == [0]


DATED = """
    import time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    print(time.time())
    dist.all_reduce(torch.tensor(time.time(), dtype=torch.float64))
"""


@pytest.mark.usefixtures("warm")
def test_two_runs_that_are_compared_share_their_start(script, command):
    assert command("run", "-n", 2, "--twice", script(DATED))[0] == 0


@pytest.mark.usefixtures("warm")
def test_a_replay_starts_now_and_names_the_start_to_try(script, command):
    failing = script(DATED + "    raise ValueError\n")
    command("explore", "-n", 2, "--runs", 1, "--start-time", PAST, "--save", "f.json", failing)
    with open("f.json") as file:
        assert json.load(file)["start_time"] == PAST
    status, printed, said = command("replay", "f.json")
    assert (status, float(printed.split()[0])) == (1, pytest.approx(time.time(), abs=60))
    assert f"--start-time {PAST}" in said
    assert "This is the recorded run" in command("replay", "--start-time", PAST, "f.json")[2]


def test_threads_may_write_and_look_at_files_at_once(tmp_path, isolation):
    def shard(number):
        (path := tmp_path / str(number)).write_text("x")
        return os.path.getsize(path)

    def program(rank):
        (tmp_path / "first").touch()
        with ThreadPoolExecutor(4) as pool:
            return sum(pool.map(shard, range(300)))

    assert values(program, 1, isolation=isolation) == [300]


def test_each_file_keeps_the_age_that_it_was_given(tmp_path):
    def program(rank):
        time.sleep(3600)
        for age in (1800, 600, 60):
            (tmp_path / str(age)).touch()
            os.utime(tmp_path / str(age), (time.time(), time.time() - age))
        return {it.name: round(time.time() - it.stat().st_mtime) for it in tmp_path.iterdir()}

    assert values(program, 1) == [{"1800": 1800, "600": 600, "60": 60}]
