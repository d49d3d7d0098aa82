"""A function's ranks are processes unless it asks for threads, and its caller loses little."""

import concurrent.futures
import dataclasses
import enum
import queue
import sys
import threading

import pytest
import torch
import torch.distributed as dist

import dryrank
from tests.running import verdict

STATE = {}


def run(program, **options):
    return dryrank.run(program, 2, "gloo", **options)


def meets_once(rank):
    if not STATE.get("has met"):
        STATE["has met"] = True
        dist.barrier()
    dist.all_reduce(torch.ones(1))


def forgets_to_broadcast(rank):
    if rank == 0:
        STATE["stop"] = True
    dist.barrier()
    if not STATE.get("stop"):
        dist.all_reduce(torch.ones(1))


def test_a_functions_ranks_have_their_own_globals():
    assert (run(meets_once).outcome, run(forgets_to_broadcast).outcome) == ("ok", "hang")
    assert STATE == {}


@pytest.mark.ranks(2, backend="gloo")
def test_a_marked_test_that_keeps_state_in_a_global_passes(rank):
    meets_once(rank)


@pytest.mark.ranks(2, backend="gloo", expect="hang")
def test_a_marked_test_that_counts_on_a_shared_global_hangs(rank):
    forgets_to_broadcast(rank)


def test_an_entrys_ranks_have_their_own_globals(script):
    script("SEEN = []\ndef main(rank):\n    SEEN.append(rank)\n    return SEEN", "job.py")
    assert dryrank.run(script("{world: 2, entry: 'job:main'}", "job.yaml")).values == [[0], [1]]


def test_steps_stay_on_threads(monkeypatch):
    monkeypatch.delattr("emulator.launch.launcher.process_hosts")
    assert dryrank.run({"world": 2, "steps": ["barrier"]}).passed


def test_returned_objects_are_of_the_callers_own_classes():
    class Phase(enum.Enum):
        DONE = 1

    @dataclasses.dataclass
    class Report:
        rank: int
        phase: Phase

    expected = [Report(0, Phase.DONE), Report(1, Phase.DONE)]
    assert run(lambda rank: Report(rank, Phase.DONE)).values == expected


def test_a_returned_model_has_its_gradients():
    def program(rank):
        model = torch.nn.Linear(1, 1)
        model(torch.tensor([rank + 2.0])).backward()
        return model

    assert [model.weight.grad.item() for model in run(program).values] == [2, 3]


def test_a_returned_ddp_model_has_its_weights():
    def program(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.tensor([rank + 2.0])).backward()
        dist.destroy_process_group()
        return model

    first, second = run(program).values
    assert first.state_dict()["module.weight"] == second.module.weight
    assert first.module.weight.grad == 2.5


def test_only_the_group_is_lost_of_a_value_that_holds_one():
    assert run(lambda rank: (rank, dist.group.WORLD)).values == [(0, None), (1, None)]


def test_an_executor_that_the_caller_has_used_works_in_a_rank():
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        assert executor.submit(abs, -5).result() == 5
        assert run(lambda rank: executor.submit(abs, -rank).result()).values == [0, 1]


def test_a_wait_for_a_thread_of_the_caller_is_not_judged():
    questions, answers = queue.Queue(), queue.Queue()
    helper = threading.Thread(target=lambda: answers.put(questions.get()), name="echo")
    helper.start()
    result = run(lambda rank: rank or (questions.put(1), answers.get()))
    questions.put(None)
    helper.join()
    assert verdict(result) == ("undecided", "unsupported", [])
    assert "echo" in result.findings[0].message


def test_a_part_of_torch_that_ranks_had_to_import_is_there_for_the_next(monkeypatch):
    name = "torch.utils.show_pickle"
    monkeypatch.delitem(sys.modules, name, raising=False)

    def program(rank):
        was_there = name in sys.modules
        __import__(name)
        return was_there

    assert [run(program).values for _ in range(2)] == [[False, False], [True, True]]
