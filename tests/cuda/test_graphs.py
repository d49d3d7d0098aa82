"""CUDA graphs run nothing at capture, and everything at each replay."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel

from tests.running import error_of, values


def test_an_all_reduce_runs_at_each_replay_and_not_at_capture(isolation):
    def program(rank):
        x, graph = torch.ones(1).cuda(rank), torch.cuda.CUDAGraph()
        dist.all_reduce(x)
        with torch.cuda.graph(graph):
            dist.all_reduce(x)
            assert torch.cuda.is_current_stream_capturing()
        captured = x.item()
        graph.replay()
        graph.replay()
        return captured, x.item()

    assert values(program, gpus=2, isolation=isolation) == [(2, 8)] * 2


def test_arithmetic_is_replayed_on_what_the_inputs_then_hold():
    def program(rank):
        x, host, graph = torch.zeros(2).cuda(), torch.zeros(1), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            x[0] += 1
            host += 1
            y = functional.all_reduce(x * 2, "sum", dist.group.WORLD) + torch.ones(2, device=0)
        captured = x.tolist(), y.tolist()
        x.fill_(5)
        graph.replay()
        return captured, x.tolist(), y.tolist(), y.is_cuda, host.item()

    assert values(program, gpus=1) == [(([0, 0], [0, 0]), [6, 5], [25, 21], True, 1)] * 2


def test_sends_and_receives_are_replayed_side_by_side():
    def program(rank):
        sent, got, graph = torch.zeros(1).cuda(), torch.zeros(1).cuda(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for work in (dist.isend(sent, 1 - rank), dist.irecv(got, 1 - rank)):
                work.wait()
            got *= 10
        sent += rank + 1
        graph.replay()
        return got.item()

    assert values(program, gpus=1) == [20, 10]


def test_each_replay_draws_new_random_numbers():
    def program(rank):
        graph, draws = torch.cuda.CUDAGraph(), set()
        with torch.cuda.graph(graph):
            x = torch.rand(1, device="cuda")
        for _ in range(3):
            graph.replay()
            draws.add(x.item())
        return len(draws)

    assert values(program, 1, gpus=1) == [3]


def test_reading_a_value_during_capture_is_an_error():
    def program(rank):
        x = torch.ones(1).cuda()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            return [error_of(call) for call in (x.item, x.cpu, x.tolist, torch.cuda.synchronize)]

    errors = values(program, 1, gpus=1)[0]
    assert all("operation not permitted when stream is capturing" in str(e) for e in errors)


@pytest.mark.parametrize("way", ["whole step", "callable"])
def test_graphed_ddp_training_equals_eager_training(way):
    def program(rank, is_graphed):
        torch.cuda.set_device(rank)
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)).cuda()
        x = torch.full((2, 2), rank + 1.0, device="cuda")
        if is_graphed and way == "callable":
            model = torch.cuda.make_graphed_callables(model, (x,))
        model = DistributedDataParallel(model, device_ids=[rank])
        optimizer = torch.optim.Adam(model.parameters(), 0.1, capturable=True)

        def step():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        for _ in range(2):  # DDP makes its buckets anew in the second
            step()
        if is_graphed and way == "whole step":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
        for _ in range(3):
            x += 1
            graph.replay() if is_graphed and way == "whole step" else step()
        return model.module[0].weight.flatten().tolist()

    eager, graphed = (values(program, gpus=2, args=(each,))[1] for each in (False, True))
    assert graphed == pytest.approx(eager)


def test_a_capture_leaves_the_operators_of_other_threads_alone():
    def program(rank):
        with ThreadPoolExecutor() as pool, torch.cuda.graph(torch.cuda.CUDAGraph()):
            return pool.submit(lambda: (torch.ones(1, device="cuda") * 2).item()).result()

    assert values(program, 1, gpus=1) == [2]
