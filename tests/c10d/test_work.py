import json
import threading
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from emulator.backends.gloo.caller import SPECIAL_PLANNERS
from emulator.c10d.operators import installed_operators
from emulator.model.calls import OPERATORS
from tests.running import error_of, run, survivors, values, verdict


def attempt(call):
    try:
        return str(call())
    except RuntimeError as error:
        return str(error)


def describe_works(rank):
    def one(count=1):
        return torch.ones(count)

    starts = [
        lambda: dist.all_reduce(one(), async_op=True),
        lambda: dist.all_gather([one(), one()], one(), async_op=True),
        lambda: dist.gather(one(), None if rank else [one(), one()], 0, async_op=True),
        lambda: dist.reduce_scatter(one(), [one(), one()], async_op=True),
        lambda: dist.all_to_all_single(one(2), one(2), async_op=True),
        lambda: dist.barrier(async_op=True),
        lambda: dist.irecv(one()) if rank else dist.isend(one(), 1),
    ]
    seen = []
    before = dist.group.WORLD._get_sequence_number_for_group()
    for start in starts:
        with torch.profiler.profile(record_shapes=True) as profile:
            work = start()
            seen.append(work.wait())
            time.sleep(0.05)  # Gloo ends the event on its own thread, after wait() returns
        events = [event for event in profile.events() if event.name.startswith(("gloo", "c10d"))]
        seen += sorted((event.name, event.is_async, event.input_shapes) for event in events)
        queries = work.is_completed, work.result, work._source_rank, work._get_op_type
        seen += [*map(attempt, queries), attempt(lambda work=work: work.get_future().value())]
    world = dist.group.WORLD
    return seen, world._get_sequence_number_for_group() - before, world.name(), dist.get_backend()


def test_work_and_profiler_events_are_as_on_real_gloo(real_gloo, isolation):
    assert values(describe_works, isolation=isolation) == real_gloo(2).call(describe_works)


def test_every_operator_of_the_installed_torch_has_a_kernel():
    assert installed_operators().keys() <= OPERATORS.keys() >= SPECIAL_PLANNERS.keys()
    assert len(installed_operators()) >= 20


def test_outputs_are_written_on_completion_not_at_the_call(isolation):
    def program(rank):
        time.sleep(5 * rank)
        tensor = torch.ones(1)
        memory = tensor.numpy()
        work = dist.all_reduce(tensor, async_op=True)
        before = memory.item()
        while not work.is_completed():
            pass
        return before, memory.item(), round(time.monotonic() - 1000)

    assert values(program, isolation=isolation) == [(1, 2, 5)] * 2


def test_a_wait_that_times_out_leaves_the_collective_alive():
    def program(rank):
        time.sleep(5 * rank)
        tensor = torch.ones(1)
        work = dist.all_reduce(tensor, async_op=True)
        error = error_of(work.wait, timedelta(seconds=1))
        work.wait()
        return error, tensor.item()

    assert survivors(program) == [("RuntimeError: Operation timed out!", 2), (None, 2)]


def test_a_messages_timeout_starts_at_the_wait_and_ruins_the_group():
    def program(rank):
        if rank:
            return time.sleep(100)
        work = dist.irecv(torch.ones(1), 1)
        time.sleep(20)
        return error_of(work.wait, timedelta(seconds=2)), error_of(dist.barrier)

    first, second = survivors(program, timeout=10)[0]
    assert first.endswith(":78] Timed out waiting 2000ms for recv operation to complete")
    assert second.endswith("Application timeout caused pair closure")


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_wait_takes_only_the_timeouts_that_torchs_binding_takes(backend):
    def rejections(make_work):
        timeouts = 1, 0, None, "1", 1.0, 0.0, timedelta(seconds=1)
        return [str(error_of(make_work().wait, it)).partition(":")[0] for it in timeouts]

    real = dist.ProcessGroupGloo(dist.HashStore(), 0, 1)
    emulated = values(lambda _: rejections(lambda: dist.barrier(async_op=True)), 1, backend=backend)
    assert emulated == [rejections(real.barrier)]


@pytest.mark.parametrize("numbers", [[0], [4, 2, 2]])  # as on real Gloo
def test_a_monitored_barrier_counts_as_its_messages(numbers):
    def program(rank):
        dist.monitored_barrier()
        return dist.group.WORLD._get_sequence_number_for_group()

    assert values(program, len(numbers)) == numbers


def test_errors_reach_futures_and_their_callbacks():
    def program(rank):
        future = dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND, async_op=True).get_future()
        chained = future.then(lambda done: done.value())
        return error_of(chained.wait), error_of(future.wait)

    for errors in values(program):
        assert all("Cannot use ReduceOp.BAND" in error for error in errors)


def test_a_callback_runs_while_its_rank_waits_for_something_else():
    def program(rank):
        if rank:
            dist.barrier()
            dist.recv(torch.ones(1), 0)
            return dist.send(torch.ones(1), 0)
        future = dist.barrier(async_op=True).get_future()
        chained = future.then(lambda _: dist.send(torch.ones(1), 1) or "sent")
        dist.recv(torch.ones(1), 1)
        return torch.futures.wait_all([chained, torch.futures.collect_all([future])])[0]

    assert values(program) == ["sent", None]


def test_a_broadcast_lets_early_ranks_go_but_a_send_waits_for_its_receive():
    def program(rank):
        time.sleep(10 * (rank == 3))
        dist.broadcast(torch.ones(1), 0)
        after_broadcast = round(time.monotonic() - 1000)
        if rank in (0, 3):
            (dist.recv if rank else dist.send)(torch.ones(1), 3 - rank)
        return after_broadcast, round(time.monotonic() - 1000)

    assert values(program, 4) == [(0, 10), (10, 10), (0, 0), (10, 10)]


@pytest.mark.parametrize(("stuck", "gets_through"), [(1, True), (2, False)])
def test_two_stuck_collectives_hold_up_a_groups_queue(stuck, gets_through):
    def program(rank):
        works = [dist.broadcast(torch.ones(1), rank, async_op=True) for _ in range(stuck)]
        later = dist.all_reduce(torch.ones(1), async_op=True)
        time.sleep(1)
        return later.is_completed(), len(works)

    assert run(program).values == [(gets_through, stuck)] * 2


def test_messages_keep_their_order_within_a_tag_only():
    def program(rank):
        if rank == 0:
            works = [dist.isend(torch.tensor(n), 1, tag=tag) for n, tag in enumerate((7, 7, 8))]
            return [work.wait() for work in works]
        inbox = torch.zeros(3, dtype=torch.long)
        for slot, tag in zip(inbox, (8, 7, 7), strict=True):
            dist.recv(slot, 0, tag=tag)
        return inbox.tolist()

    assert values(program)[1] == [2, 0, 1]


def test_the_seed_decides_which_sender_a_wildcard_takes():
    def program(rank):
        if rank:
            return dist.send(torch.tensor(10 * rank), 0)
        time.sleep(1)
        inbox = torch.tensor(0)
        return tuple((dist.recv(inbox), inbox.item()) for _ in range(2))

    orders = {values(program, 3, seed=seed)[0] for seed in range(8)}
    assert orders == {((1, 10), (2, 20)), ((2, 20), (1, 10))}


def test_objects_go_from_rank_to_rank():
    def program(rank):
        letters = [None, None] if rank else [{"a": 1}, "b"]
        dist.recv_object_list(letters, 0) if rank else dist.send_object_list(letters, 1)
        return letters

    assert values(program) == [[{"a": 1}, "b"]] * 2


@pytest.mark.parametrize(
    ("name_all", "expected"),
    [
        (False, "[Rank 0]: Rank 1 failed to pass monitoredBarrier in 1000 ms\n Original exception"),
        (True, "[Rank 0]: Ranks 1, 3 failed to pass monitoredBarrier in 1000 ms"),
    ],
)
def test_monitored_barrier_names_the_missing_ranks(name_all, expected):
    def program(rank):
        time.sleep(10 * (rank in (1, 3)))
        dist.monitored_barrier(timeout=timedelta(seconds=1), wait_all_ranks=name_all)

    result = run(program, 4)
    assert result.ranks[0].error.message.startswith(expected)
    assert result.ranks[2].error.message.startswith("Rank 2 successfully reached monitoredBarrier")
    assert verdict(result) == ("timeout", "slow-rank", [1, 3])


def test_tensors_are_freed_once_their_operation_is_over():
    def program(rank):
        tensor = torch.ones(4)
        outputs = [
            weakref.ref(tensor),
            weakref.ref(functional.all_reduce(tensor, "sum", "0").wait()),
        ]
        dist.all_reduce(tensor, async_op=True).wait()
        del tensor
        dist.barrier()
        return [output() for output in outputs]

    assert values(program) == [[None, None]] * 2


def test_compiled_code_runs_eagerly_with_a_notice(isolation):
    def program(rank):
        @torch.compile(fullgraph=True, backend="aot_eager")
        def doubled_sum(tensor):
            return functional.all_reduce(tensor * 2, "sum", dist.group.WORLD) + 0

        return doubled_sum(torch.ones(1)).item()

    result = run(program, isolation=isolation)
    assert (result.outcome, result.values) == ("ok", [4, 4])
    assert [notice for notice in result.notices if "torch.compile" in notice]


def test_a_stance_that_the_program_sets_does_not_start_the_compiler():
    def program(rank):
        compiled = torch.compile(lambda: torch.compiler.is_compiling(), backend="eager")
        torch.compiler.set_stance("default")
        return compiled()

    assert values(program, 1) == [False]


def test_each_rank_exports_its_own_profile(tmp_path, isolation):
    def program(rank):
        with torch.profiler.profile() as profile:
            for _ in range(rank):
                torch.ones(1).sigmoid()
            dist.barrier()
        profile.export_chrome_trace(f"{tmp_path}/{rank}.json")
        return sum(event.count for event in profile.key_averages() if event.key == "aten::sigmoid")

    assert values(program, 3, isolation=isolation) == [0, 1, 2]
    assert "gloo:barrier" in json.dumps(json.loads((tmp_path / "1.json").read_text()))


def test_a_callback_can_end_a_wait_outside_torch():
    def program(rank):
        event = threading.Event()
        dist.barrier(async_op=True).get_future().then(lambda _: event.set())
        return event.wait(3), torch._C.wait(dist.barrier(async_op=True).get_future())

    assert values(program) == [(True, [])] * 2


def test_another_thread_can_wait_for_a_future():
    def program(rank):
        thread = threading.Thread(target=dist.barrier(async_op=True).get_future().wait)
        thread.start()
        thread.join()

    assert values(program) == [None, None]


def monitor_for_no_time(rank):
    group, alone = dist.new_group(), dist.new_group([0])
    errors = [error_of(group.monitored_barrier, timedelta(0), True)]
    if rank == 0:
        errors += [error_of(each.monitored_barrier, timedelta(0)) for each in (group, alone)]
    dist.barrier()
    return [error and error.partition("\nException raised from")[0] for error in errors]


def test_a_monitored_barrier_with_no_time_fails_at_once_as_on_real_gloo(real_gloo):
    seen = survivors(monitor_for_no_time)
    assert seen == real_gloo(2).call(monitor_for_no_time)
    assert "Rank 0 timed out" in seen[0][1]


def registry_sizes(rank, device="cpu"):
    size = torch._C._distributed_c10d._get_work_registry_size
    tensor, sizes = torch.ones(2, device=device), []
    starts = [
        lambda: dist.all_reduce(tensor, async_op=True),
        lambda: (dist.irecv if rank else dist.isend)(tensor, 1 - rank),
    ]
    with functional.allow_inflight_collective_as_graph_input_ctx():
        for begin in starts:
            work = begin()
            sizes.append(size())
            work.wait()
            sizes.append(size())
        dist.all_reduce(tensor, async_op=True)
        torch.ops._c10d_functional.wait_tensor(tensor)
    return sizes, size(), tensor.tolist()


def test_waiting_takes_a_work_out_of_the_registry(real_gloo):
    real = real_gloo(2).call(registry_sizes)
    assert real == [([1, 0, 1, 0], 0, [4, 4])] * 2
    assert values(registry_sizes) == values(registry_sizes, backend="ucc") == real
    assert values(lambda rank: registry_sizes(rank, rank), backend="nccl") == real
