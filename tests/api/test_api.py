import json

import pytest
import torch
import torch.distributed as dist

import dryrank
from emulator.model.trace.trimming import MOST_KEPT
from tests.running import run


async def coroutine(rank):
    return rank


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": 5}, "a function, a path or a scenario"),
        ({"target": coroutine}, "plain function"),
        ({"target": "missing.py"}, "missing.py: no such file"),
        ({"world": 0}, "world size"),
        ({"world": 2.5}, "world size"),
        ({"seed": "a"}, "seed"),
        ({"backend": "mpi"}, "unknown backend"),
        ({"isolation": "threads"}, "did you mean 'thread'"),
        ({"args": "abc"}, "tuple or a list"),
        ({"ignore": ["nope"]}, "unknown finding code"),
        ({"ignore": None}, "unknown finding code"),
        ({"wall_limit": None}, "positive number"),
        ({"timeout": float("inf"), "backend": "gloo"}, "positive number"),
        ({"nodes": 3}, "4 ranks do not divide among 3 nodes"),
        ({"time_scale": 2}, "time scale"),
        ({"deadline": 0}, "positive number"),
        ({"target": {"world": 1, "steps": []}, "args": [1]}, "its own `args`"),
        ({"faults": [{"crash": {}}]}, "say whom it hits"),
    ],
)
def test_bad_input_raises_before_anything_runs(options, message):
    with pytest.raises(dryrank.InputError, match=message):
        dryrank.run(**{"target": print, **options})


def test_values_come_back_by_rank_with_the_arguments_passed(isolation):
    result = run(lambda rank, base: torch.tensor(base + rank), 3, args=(10,), isolation=isolation)
    assert result.values == [10, 11, 12]


def test_a_result_reads_like_its_json(tmp_path):
    result = run(lambda rank: 1 / rank)
    result.save(tmp_path / "result.json")
    saved = json.loads((tmp_path / "result.json").read_text())
    assert saved == result.to_dict()
    for reading in (saved, result):
        assert reading["ranks"][0]["error"]["type"] == "ZeroDivisionError"
        assert reading["findings"][0]["locations"][0]["file"].endswith("test_api.py")


def test_a_long_trace_keeps_each_ranks_latest_calls():
    def program(rank):
        for _ in range(MOST_KEPT + 5):
            dist.barrier()

    trace = run(program, 1).trace
    assert (trace["calls_left_out"], trace["calls"][0]["seq"]) == (5, 6)
    assert len(trace["sites"]) == 1
