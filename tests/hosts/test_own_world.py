import contextlib
import importlib
import io
import logging
import os
import random
import subprocess
import sys
import types
import warnings
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from tests.running import run, values

settings = types.SimpleNamespace(name="shared")


def test_each_rank_has_its_own_environment(isolation):
    def program(rank):
        os.environ["MINE"] = f"of {rank}"
        dist.barrier()
        inherited = subprocess.check_output("echo $LOCAL_RANK $MINE", shell=True, text=True)
        return os.environ["RANK"], os.environ["WORLD_SIZE"], inherited

    assert values(program, isolation=isolation) == [("0", "2", "0 of 0\n"), ("1", "2", "1 of 1\n")]
    assert "MINE" not in os.environ
    assert os.system('test -z "$MINE$RANK"') == 0


def test_each_rank_has_its_own_output(isolation, capfd):
    def program(rank):
        print("é", rank, end="")
        with contextlib.redirect_stdout(io.StringIO()) as aside:
            dist.barrier()
            print(rank)
        print("!")
        print("oops", rank, file=sys.stderr)
        return aside.getvalue()

    result = run(program, isolation=isolation)
    assert [rank.stdout for rank in result.ranks] == ["é 0!\n", "é 1!\n"]
    assert [rank.stderr for rank in result.ranks] == ["oops 0\n", "oops 1\n"]
    assert result.values == ["0\n", "1\n"]
    assert capfd.readouterr() == ("", "")


def draw():
    return random.random(), random.gauss(0, 1), np.random.randn(), torch.rand(1).item()


def test_random_state_differs_between_ranks_and_repeats_between_runs():
    def program(rank):
        return *draw(), np.random.default_rng().random(), random.Random().random()

    first, second = values(program)
    assert all(mine != theirs for mine, theirs in zip(first, second, strict=True))
    assert values(program, isolation="process") == [first, second]
    assert values(program, seed=1)[0] != first


def test_a_seeded_stream_is_undisturbed_by_other_ranks_and_by_the_run():
    def stream(seed, pause):
        for seed_it in (random.seed, np.random.seed, torch.manual_seed):
            seed_it(seed)
        return [(draw(), pause())[0] for _ in range(5)]

    expected = [stream(rank, lambda: None) for rank in range(2)]
    assert values(lambda rank: stream(rank, dist.barrier)) == expected
    assert stream(0, lambda: run(lambda rank: draw())) == expected[0]


def test_a_ranks_mocks_are_its_own_and_do_not_outlive_the_run(isolation):
    @mock.patch.object(settings, "extra", "decorated", create=True)
    def program(rank):
        with mock.patch.object(settings, "name", rank):
            dist.barrier()
            seen = settings.name, settings.extra
            dist.barrier()
        mock.patch.object(settings, "name", "never stopped").start()
        return seen

    assert values(program, isolation=isolation) == [(0, "decorated"), (1, "decorated")]
    assert vars(settings) == {"name": "shared"}


def test_data_loader_workers_feed_each_rank_and_keep_the_run_repeatable(isolation):
    def program(rank):
        data = torch.arange(16.0)
        sampler = DistributedSampler(data, shuffle=False)
        sums = []
        for batch in DataLoader(data, batch_size=4, sampler=sampler, num_workers=2):
            dist.all_reduce(batch)
            sums.append(batch.sum().item())
        return sums

    first, second = (run(program, isolation=isolation) for _ in range(2))
    assert first.values == [[28, 92]] * 2
    assert (first.outcome, first.deterministic, first.digest) == ("ok", True, second.digest)


def test_a_value_that_cannot_leave_its_process_is_none_with_a_notice():
    result = run(lambda rank: (n for n in range(rank)), isolation="process")
    assert (result.outcome, result.values) == ("ok", [None, None])
    assert "could not be pickled" in result.notices[0]


def test_a_process_pool_works(isolation):
    def program(rank):
        with ProcessPoolExecutor(1) as pool:
            return pool.submit(abs, -rank).result()

    assert values(program, isolation=isolation) == [0, 1]


def test_settings_that_threads_share_do_not_reach_the_caller(tmp_path):
    def now():
        handlers = list(logging.getLogger().handlers)
        return os.getcwd(), handlers, list(warnings.filters), torch.is_anomaly_enabled()

    def program(rank):
        os.chdir(tmp_path)
        logging.getLogger().addHandler(logging.NullHandler())
        with warnings.catch_warnings(), torch.autograd.set_detect_anomaly(True):
            warnings.simplefilter("error")
            dist.barrier()

    before = now()
    assert values(program) == [None, None]
    assert now() == before


def test_a_torch_module_first_imported_by_a_rank_keeps_no_ranks_group(monkeypatch):
    name = "torch.distributed.nn.functional"
    monkeypatch.delitem(sys.modules, name, raising=False)

    def program(rank):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return importlib.import_module(name).all_reduce(torch.ones(1)).item()

    assert [values(program), values(program, 3)] == [[2, 2], [3, 3, 3]]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has affinities")
@pytest.mark.parametrize(
    "look",
    [
        lambda: len(os.sched_getaffinity(0)),
        lambda: int(subprocess.check_output("nproc", env={"PATH": os.defpath})),
    ],
)
def test_neither_ranks_nor_the_caller_are_left_on_one_core(look):
    cores = look()
    assert values(lambda rank: look()) == [cores] * 2
    assert values(lambda rank: rank) == [0, 1]
    assert (look(), os.sched_getscheduler(0)) == (cores, os.SCHED_OTHER)
