import pickle
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

from emulator.c10d.tensors.races import RaceWatcher
from emulator.runtime.function_modes import all_modes
from tests.running import lines, run, values, verdict


def in_flight(use):
    def program(rank):
        whole = torch.ones(8)
        work = dist.all_reduce(whole[:4], async_op=True)
        use(whole)
        work.wait()
        return whole[0].item()

    return program


@pytest.mark.parametrize(
    "use",
    [
        lambda whole: whole.sum(),
        lambda whole: whole[1].item(),
        lambda whole: print(whole),
        lambda whole: whole.view(2, 4).t().tolist(),
        lambda whole: torch.cat([torch.ones(1), whole]),
        lambda whole: whole.zero_(),
        lambda whole: whole.__setitem__(3, 1.0),
        lambda whole: whole.data.mul_(2),
        lambda whole: torch.add(torch.ones(8), 1, out=whole),
        lambda whole: whole.numpy().sum(),
        lambda whole: whole[:4][[0, 1]],
        lambda whole: pickle.dumps(whole),
        lambda whole: dist.broadcast(whole[2:6], 0),
    ],
)
def test_touching_an_output_in_flight_is_a_race(use):
    assert verdict(run(in_flight(use))) == ("race", "output-touched", [0, 1])


@pytest.mark.parametrize(
    "use",
    [
        lambda whole: (whole.shape, whole.dtype, whole.numel(), len(whole), whole.is_contiguous()),
        lambda whole: (whole.view(2, 4), whole.detach(), whole.chunk(2), whole.contiguous()),
        lambda whole: (torch.empty_like(whole), whole.new_zeros(3), torch.ones(1).to(whole)),
        lambda whole: whole[4:].add_(1).sum(),
        lambda whole: whole.__setitem__(slice(4, 8), 2.0),
        lambda whole: whole[[5, 6]].sum(),
        lambda whole: whole.view(8).unsqueeze_(0),
        lambda whole: dist.all_reduce(whole[4:]),
    ],
)
def test_metadata_views_and_other_parts_are_no_race(use):
    assert values(in_flight(use)) == [2, 2]


def test_interleaved_columns_do_not_overlap():
    def program(rank):
        table = torch.zeros(3, 4)
        work = dist.all_gather([table[:, 0], table[:, 2]], torch.ones(3), async_op=True)
        table[:, 1] += 5
        work.wait()
        return table[0].tolist()

    assert values(program) == [[1, 5, 1, 0]] * 2


def test_reusing_a_send_buffer_is_a_race_of_the_sender(isolation):
    def program(rank):
        buffer = torch.zeros(2)
        if rank == 1:
            return dist.recv(buffer, 0)
        work = dist.isend(buffer, 1)
        buffer.sum()
        buffer += 1
        return work.wait()

    result = run(program, isolation=isolation)
    assert verdict(result) == ("race", "input-written", [0])
    assert lines(result.findings[0], 0) == ["work = dist.isend(buffer, 1)", "buffer += 1"]


def test_a_reply_proves_that_a_send_buffer_is_free():
    def program(rank):
        buffer, reply = torch.zeros(2), torch.zeros(1)
        if rank == 1:
            dist.recv(buffer, 0)
            return dist.send(reply, 0)
        work = dist.isend(buffer, 1)
        dist.recv(reply, 1)
        buffer += 1
        return work.wait()

    assert values(program) == [True, None]


def test_a_step_on_gradients_reduced_from_a_hook_is_a_race():
    def program(rank):
        layer, works = nn.Linear(2, 2), []
        layer.weight.register_post_accumulate_grad_hook(
            lambda weight: works.append(dist.all_reduce(weight.grad.data, async_op=True))
        )
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        layer(torch.ones(2)).sum().backward()
        optimizer.step()

    result = run(program)
    assert verdict(result) == ("race", "output-touched", [0, 1])
    assert "optimizer.step()" in lines(result.findings[0], 0)


def test_reading_after_a_sleep_instead_of_a_wait_is_a_warning():
    result = run(in_flight(lambda whole: (time.sleep(1), whole.sum())))
    assert verdict(result) == ("ok", "missing-wait", [])


@pytest.mark.parametrize(
    "settle",
    [
        lambda work: dist.barrier(),
        lambda work: work.get_future().wait(),
        lambda work: any(iter(work.is_completed, True)),
        lambda work: any(iter(work.get_future().done, True)),
    ],
)
def test_other_ways_of_waiting_count(settle):
    def program(rank):
        tensor = torch.ones(1)
        settle(dist.all_reduce(tensor, async_op=True))
        return tensor.item()

    assert values(program) == [2, 2]


def test_the_programs_own_modes_and_default_device_are_undisturbed():
    def program(rank):
        tensor = torch.ones(1)
        with torch.device("cpu"):
            work = dist.all_reduce(tensor, async_op=True)
        with torch.overrides.BaseTorchFunctionMode():
            work.wait()
            work = dist.all_reduce(tensor, async_op=True)
        with torch.device("meta"):
            work.wait()
        return tensor.item(), len(all_modes())

    assert values(program) == [(4, 0)] * 2


def test_a_loop_that_never_waits_piles_up_neither_modes_nor_watches():
    def program(rank):
        tensor = torch.ones(1, device=f"cuda:{rank}")
        works = [dist.group.WORLD.allreduce([tensor]) for _ in range(5)]
        watchers = [mode for mode in all_modes() if isinstance(mode, RaceWatcher)]
        counts = [len(watcher.watches) for watcher in watchers]
        for work in works:
            work.wait()
        return counts

    result = run(program, gpus=2)
    assert result.values == [[1], [1]]
    assert verdict(result) == ("race", "output-touched", [0, 1])


def test_a_write_that_goes_round_torch_is_caught_by_its_effect():
    def program(rank):
        array = torch.ones(2).numpy()
        work = dist.all_reduce(torch.from_numpy(array), async_op=True)
        array += 1
        work.wait()

    assert verdict(run(program)) == ("race", "output-touched", [0, 1])


def test_reading_a_message_after_a_sleep_is_a_warning():
    def program(rank):
        tensor = torch.ones(1)
        work = dist.irecv(tensor, 0) if rank else dist.isend(tensor, 1)
        time.sleep(1)
        tensor.sum()
        work.wait()

    result = run(program)
    assert (verdict(result)[:2], result.findings[0].culprits) == (("ok", "missing-wait"), [1])
