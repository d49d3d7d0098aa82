"""What NCCL connects in which call, and what the host then waits for."""

import functools
import os
import threading
import time

import pytest
import torch
import torch.distributed as dist

import dryrank
from tests.running import error_of, lines, run, scenario, statuses, values, verdict
from tests.torch_versions import NCCL_IS_NCCL2

on_nccl = functools.partial(run, backend="nccl")
nccl_values = functools.partial(values, backend="nccl")
on_gpus = functools.partial(run, backend=None, gpus=4)
only_legacy = pytest.mark.skipif(NCCL_IS_NCCL2, reason="nccl2 keeps a group to one GPU")
pytestmark = pytest.mark.filterwarnings("ignore:barrier")


def total(gpu, **options):
    tensor = torch.ones(1, device=gpu)
    dist.all_reduce(tensor, **options)
    return tensor.item()


def bind(rank):
    dist.init_process_group("nccl", device_id=torch.device("cuda", rank))


@only_legacy
def test_the_ranks_that_move_to_a_second_gpu_are_blamed_though_they_are_most():
    def program(rank):
        dist.init_process_group("nccl")
        total(rank)
        dist.all_gather_object([None] * 3, rank)

    result = on_gpus(program, 3)
    assert verdict(result) == ("hang", "deadlock", [1, 2])
    assert lines(result.findings[0], 2) == ["dist.all_gather_object([None] * 3, rank)"]
    assert "(cuda:0 after cuda:2)" in str(result)
    assert "set_device" in str(result)


@only_legacy
def test_ranks_that_all_move_to_a_second_gpu_connect_again():
    def program(rank):
        return [total(gpu) for gpu in (rank, rank + 2, rank)]

    assert nccl_values(program, gpus=4) == [[2, 2, 2]] * 2


@only_legacy
@pytest.mark.parametrize("waits_at_once", [False, True])
def test_each_communicator_of_a_group_has_an_order_of_its_own(waits_at_once):
    def program(rank):
        total(rank)
        total(rank + 2)
        tensors = [torch.full([1 + at], 1.0 + at, device=rank + 2 * at) for at in range(2)]
        works = []
        for tensor in reversed(tensors) if rank else tensors:
            works.append(dist.all_reduce(tensor, async_op=not waits_at_once))
            if waits_at_once:
                tensor.tolist()
        for work in filter(None, works):
            work.wait()
        return [tensor.tolist() for tensor in tensors], total(rank)

    if waits_at_once:
        result = on_nccl(program, gpus=4)
        assert verdict(result)[:2] == ("hang", "deadlock")
        assert "communicator for each GPU" in str(result)
    else:
        assert nccl_values(program, gpus=4) == [([[2], [4, 4]], 2)] * 2


@only_legacy
@pytest.mark.parametrize(("second", "outcome"), [((2, 3), "ok"), ((1, 0), "hang")])
def test_a_barrier_takes_the_lowest_gpu_and_meets_only_its_own_communicator(second, outcome):
    def program(rank):
        total(rank)
        total(second[rank])
        dist.barrier()

    result = on_nccl(program, gpus=4)
    assert (result.outcome, "communicator for each GPU" in str(result)) == (
        outcome,
        outcome != "ok",
    )


@only_legacy
@pytest.mark.parametrize(("names_its_gpu", "culprits"), [(False, [2, 3]), (True, [])])
def test_a_first_barrier_guesses_its_gpu_from_the_rank(names_its_gpu, culprits):
    def program(rank):
        torch.cuda.set_device(rank % 2)
        dist.init_process_group("nccl")
        dist.barrier(device_ids=[rank % 2] if names_its_gpu else None)
        total(rank % 2)

    assert on_gpus(program, 4, nodes=2, gpus=8).culprits == culprits


@pytest.mark.parametrize("is_new", [False, True])
def test_the_first_barrier_of_a_function_stays_on_the_gpu_that_it_was_given(is_new, isolation):
    def program(rank):
        group = dist.new_group() if is_new else None
        dist.barrier(group)
        return total(rank % 2, group=group)

    assert nccl_values(program, 4, nodes=2, gpus=8, isolation=isolation) == [4] * 4


@only_legacy
def test_a_later_barrier_of_a_function_follows_the_groups_first_call():
    def program(rank):
        total(2 * rank)
        dist.barrier()
        return dist.group.WORLD.bound_device_id

    assert nccl_values(program, gpus=4) == [None, None]


@pytest.mark.parametrize("data", [True, False])
def test_the_barrier_of_a_step_stays_on_the_ranks_gpu(data):
    text = f"{{world: 4, nodes: 2, gpus: 8, backend: nccl, data: {data}, "
    assert scenario(text + "steps: [barrier, all_reduce, barrier]}").outcome == "ok"


@pytest.mark.parametrize(("at_run_time", "outcome"), [("1", "hang"), ("0", "ok")])
def test_first_collectives_in_opposite_orders_block_the_host(at_run_time, outcome):
    def program(rank):
        os.environ["NCCL_RUNTIME_CONNECT"] = at_run_time
        bind(rank)
        groups = [dist.new_group(group_desc=name) for name in ("data", "model")]
        for group in groups[:: 1 - 2 * rank]:
            dist.all_reduce(torch.ones(1, device=rank), group=group, async_op=True)
        torch.cuda.synchronize(rank)

    result = on_gpus(program)
    assert result.outcome == outcome
    if outcome == "hang":
        assert statuses(result) == ["stuck", "stuck"]  # there is no Work for a watchdog to see
        assert "to connect ranks 0-1 (model)" in str(result)


def test_only_the_first_collective_blocks_the_host():
    def program(rank):
        bind(rank)
        waits = []
        for _ in range(2):
            time.sleep(5 * rank)
            began = time.monotonic()
            work = dist.all_reduce(torch.ones(1, device=rank), async_op=True)
            waits.append(round(time.monotonic() - began))
            work.wait()
        return waits

    assert on_gpus(program).values == [[5, 0], [0, 0]]


def test_a_collective_on_one_rank_completes_the_communicator_for_the_others_batch():
    def program(rank):
        tensor = torch.ones(1, device=rank)
        if rank < 2:
            post = dist.irecv if rank else dist.isend
            dist.batch_isend_irecv([dist.P2POp(post, tensor, 1 - rank)])[0].wait()
        return total(rank)

    assert nccl_values(program, 3) == [3, 3, 3]


def test_an_abort_frees_a_thread_that_waits_for_the_rings():
    def program(rank):
        bind(rank)
        if rank == 1:
            return time.sleep(9)
        began = time.monotonic()
        threading.Timer(5, dist.distributed_c10d._abort_process_group).start()
        return error_of(total, rank).partition(":")[0], round(time.monotonic() - began)

    result = on_gpus(program)
    assert (result.outcome, result.values[0]) == ("ok", ("DistBackendError", 5))


def exchange(rank):
    tensor = torch.ones(1, device=rank)
    dist.send(tensor, 1 - rank)
    dist.recv(tensor, 1 - rank)


def test_first_sends_that_cross_hang_however_small():
    result = on_nccl(exchange)
    assert verdict(result) == ("hang", "deadlock", [0, 1])
    assert lines(result.findings[0], 0) == ["dist.send(tensor, 1 - rank)"]
    assert "first message in each direction" in str(result)


def test_the_first_message_back_blocks_its_sender_too():
    def program(rank):
        tensor, waits = torch.ones(1, device=rank), []
        for sender in (0, 1, 1):
            began = time.monotonic()
            time.sleep(5 * (rank != sender))
            (dist.send if rank == sender else dist.recv)(tensor, 1 - rank)
            waits.append(round(time.monotonic() - began))
        return waits

    assert nccl_values(program) == [[5, 5, 5], [5, 5, 0]]


@pytest.mark.parametrize("data", [True, False])
@pytest.mark.parametrize(
    ("collectives", "waits"),
    [
        ("all_reduce", True),
        ("all_to_all", False),
        ("gather: {dst: 1}", False),
        ("gather: {dst: 0}", True),
        ("scatter: {src: 0}", False),
        ("scatter: {src: 1}", True),
    ],
)
def test_collectives_that_are_made_of_messages_connect_their_directions(data, collectives, waits):
    result = scenario(
        f"""
        world: 2
        backend: nccl
        data: {data}
        steps:
          - all_reduce
          - {collectives}
          - batch_isend_irecv: [isend: {{dst: 1, ranks: 0}}]
        """
    )
    assert verdict(result)[:2] == (("hang", "left-early") if waits else ("ok", "never-received"))


@pytest.mark.parametrize("backend", ["nccl", "ucc"])
@pytest.mark.parametrize("receives", [1, 3])
def test_buffered_messages_that_nobody_receives_are_reported(backend, receives):
    def program(rank):
        tensor = torch.ones(1, device=rank)
        for _ in range(receives if rank else 3):
            (dist.recv if rank else dist.send)(tensor, 1 - rank)

    result = run(program, backend=backend)
    expected = ["rank 1 never received 2 messages from rank 0"] if receives == 1 else []
    assert (result.outcome, [finding.message for finding in result.findings]) == ("ok", expected)


def test_a_device_id_and_a_barrier_leave_the_choice_of_a_device_to_the_mesh():
    def program(rank):
        bind(rank)
        dist.barrier()
        before = torch.cuda.is_initialized()
        dist.init_device_mesh("cuda", (2,))
        return before, torch.cuda.is_initialized(), torch.cuda.current_device()

    assert dryrank.run(program, 2, gpus=2).values == [(False, True, 0), (False, True, 1)]
