"""Races between streams, and between a stream and the host, each beside its correction."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import all_reduce

from tests.running import lines, run, values, verdict


def side_stream():
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    return side


def missing_wait_stream(fixed):
    x = torch.ones(4, device="cuda")
    with (side := side_stream()):
        x.mul_(2)
    if fixed:
        torch.cuda.current_stream().wait_stream(side)
    return x.sum().item()


def event_recorded_too_early(fixed):
    x, event = torch.ones(4, device="cuda"), torch.cuda.Event()
    with side_stream():
        event.record()
        x.mul_(2)
        if fixed:
            event.record()
    event.wait()
    return x.sum().item()


def work_waited_on_the_wrong_stream(fixed):
    x = torch.ones(4, device="cuda")
    work = dist.all_reduce(x, async_op=True)
    with torch.cuda.current_stream() if fixed else side_stream():
        work.wait()
    return x.sum().item()


def value_of_a_future(fixed):
    future = dist.all_reduce(torch.ones(4, device="cuda"), async_op=True).get_future()
    doubled = future.then(lambda done: done.value()[0] * 1)
    return (doubled.wait() if fixed else doubled.value()).sum().item()


def freed_without_record_stream(fixed):
    x = torch.ones(4, device="cuda")
    with (side := side_stream()):
        y = x * 2
    if fixed:
        x.record_stream(side)
    del x
    torch.zeros(4, device="cuda")
    side.synchronize()
    return y.sum().item()


def storage_resized_away(fixed):
    x = torch.ones(4, device="cuda")
    with (side := side_stream()):
        y = x * 2
    if fixed:
        torch.cuda.current_stream().wait_stream(side)
    x.untyped_storage().resize_(0)
    x.untyped_storage().resize_(16)
    x.zero_()
    side.synchronize()
    return y.sum().item()


def download_read_early(fixed):
    host = torch.full([4], 2.0, device="cuda").to("cpu", non_blocking=True)
    if fixed:
        torch.cuda.current_stream().synchronize()
    return host.numpy().sum()


def download_read_on_a_thread(fixed):
    host = torch.zeros(4).pin_memory().copy_(torch.full([4], 2.0, device="cuda"), non_blocking=True)
    if fixed:
        torch.cuda.synchronize()
    with ThreadPoolExecutor() as pool:
        return pool.submit(host.sum).result().item()


def upload_refilled_early(fixed):
    host = torch.full([4], 2.0).pin_memory()
    x = host.cuda(non_blocking=True)
    while fixed and not torch.cuda.current_stream().query():
        pass
    host.zero_()
    return x.sum().item()


def gradient_used_on_another_stream(fixed):
    weight, side = torch.ones(4, device="cuda", requires_grad=True), side_stream()
    (weight * 2).sum().backward()
    if fixed:
        side.wait_stream(torch.cuda.current_stream())
    with side:
        return weight.grad.sum().item()


RACES = {
    missing_wait_stream: "make the default stream wait for stream 1",
    event_recorded_too_early: "an event recorded after the first",
    work_waited_on_the_wrong_stream: "wait() on the Work of all_reduce first, with the default",
    value_of_a_future: "wait for the stream of a future's callback",
    freed_without_record_stream: "record_stream() stream 1",
    storage_resized_away: "record_stream() stream 1",
    download_read_early: "synchronize() on the default stream",
    download_read_on_a_thread: "synchronize() on the default stream",
    upload_refilled_early: "synchronize() on the default stream",
    gradient_used_on_another_stream: "make stream 1 wait for the default stream",
}


@pytest.mark.parametrize("use", RACES)
def test_a_race_is_found_with_the_call_that_would_order_it(use):
    result = run(lambda rank: use(fixed=False), backend="nccl")
    assert verdict(result) == ("race", "stream-race", [0, 1])
    assert RACES[use] in " ".join(str(result).split())


@pytest.mark.parametrize("use", RACES)
def test_its_correction_has_no_finding(use):
    assert values(lambda rank: use(fixed=True), backend="nccl") == [8, 8]


def test_a_finding_has_both_lines():
    result = run(lambda rank: missing_wait_stream(fixed=False), 1, gpus=1)
    assert lines(result.findings[0], 0)[:2] == ["x.mul_(2)", "return x.sum().item()"]


def test_interleaved_columns_and_pageable_memory_do_not_race():
    def program(rank):
        table, host = torch.zeros(3, 2, device="cuda"), torch.ones(3)
        with (side := side_stream()):
            table[:, 0].copy_(host, non_blocking=True)
        host += 1
        table[:, 1].copy_(host, non_blocking=True)
        torch.cuda.current_stream().wait_stream(side)
        return table[0].tolist()

    assert values(program, 1, gpus=1) == [[1, 2]]


def test_rows_that_are_picked_by_index_and_a_futures_dict_do_not_race():
    def program(rank):
        table, rows = torch.zeros(2, 4, device="cuda"), torch.arange(2, device="cuda")
        with (side := side_stream()):
            table[rows[:1]] = 1.0
        table[rows[1:]] = 2.0
        torch.cuda.current_stream().wait_stream(side)
        for _ in range(40):
            future = dist.all_reduce(table.clone(), async_op=True).get_future()
            value = future.then(lambda done: {"sum": done.value()[0].sum()}).wait()
        return len(torch.cuda.current_stream().pending), value["sum"].item()

    assert values(program, backend="nccl") == [(1, 24)] * 2


def test_formatting_a_functional_collectives_result_waits_for_it():
    def program(rank):
        total = all_reduce(torch.ones(2, device=rank), "sum", dist.group.WORLD)
        return f"{total}", f"{total.wait()[0]:.1f}"

    text = "AsyncCollectiveTensor(tensor([2., 2.], device='cuda:0'))"
    result = run(program, backend="nccl")
    assert (result.findings, result.values[0]) == ([], (text, "2.0"))


def test_waiting_for_collected_futures_orders_the_stream():
    def program(rank):
        future = dist.all_reduce(x := torch.ones(1, device="cuda"), async_op=True).get_future()
        torch.futures.collect_all([future]).wait()
        return x.item()

    assert values(program, backend="nccl") == [2, 2]


def test_backward_runs_on_the_streams_of_the_forward_pass_and_orders_them():
    def program(rank):
        first, second, seen = nn.Linear(2, 2).cuda(), nn.Linear(2, 2).cuda(), []
        for _ in range(2):
            with (side := side_stream()):
                hidden = first(torch.ones(2, device="cuda"))
            torch.cuda.current_stream().wait_stream(side)
            hidden.register_hook(
                lambda _, side=side: seen.append(torch.cuda.current_stream() == side)
            )
            second(hidden).sum().backward()
            first.weight.grad.sum()
        return seen, torch.cuda.current_stream() == torch.cuda.default_stream()

    assert values(program, 1, gpus=1) == [([True, True], True)]


@pytest.mark.parametrize(("answers", "outcome"), [(True, "ok"), (False, "race")])
@pytest.mark.parametrize("rounds", [1, 40])
def test_a_peer_that_first_needs_a_later_call_orders_a_receive(answers, outcome, rounds):
    def program(rank):
        x, other = torch.ones(1, device="cuda"), dist.new_group()
        dist.all_reduce(x, group=other)
        for _ in range(rounds):
            buffer = torch.zeros(1, device="cuda")
            if rank == 0:
                with (side := torch.cuda.Stream()):
                    dist.recv(buffer, 1)
                dist.all_reduce(x, group=other)
                torch.cuda.current_stream().wait_stream(side)
            else:
                time.sleep(1)
                for is_send in (not answers, answers):
                    dist.send(x, 0) if is_send else dist.all_reduce(x, group=other)
            torch.cuda.synchronize()

    def connected(rank):
        x = torch.ones(1, device="cuda")
        dist.send(x, 0) if rank else dist.recv(x, 1)
        program(rank)

    assert run(connected, backend="nccl").outcome == outcome
