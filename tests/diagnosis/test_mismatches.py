import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import dryrank
from tests.running import error_of, lines, run, values, verdict

MAX, SUM = dist.ReduceOp.MAX, dist.ReduceOp.SUM


def gather_list(odd):
    dist.all_gather([torch.zeros(2 + odd) for _ in range(4)], torch.zeros(2 + odd))


# Each takes whether this rank is the odd one out.
DISAGREEMENTS = [
    ("kind-mismatch", lambda odd: dist.barrier() if odd else dist.all_reduce(torch.ones(2))),
    ("kind-mismatch", lambda odd: dist.monitored_barrier() if odd else dist.barrier()),
    (
        "kind-mismatch",  # the same on Gloo's wire, so it goes through
        lambda odd: (
            dist.reduce_scatter_tensor(torch.ones(1), torch.ones(4))
            if odd
            else dist.all_reduce(torch.ones(4))
        ),
    ),
    ("size-mismatch", lambda odd: dist.all_reduce(torch.ones(100 if odd else 4))),
    ("size-mismatch", lambda odd: dist.all_reduce(torch.ones(1 if odd else 2))),
    ("size-mismatch", lambda odd: dist.all_reduce(torch.ones(0 if odd else 2))),
    ("size-mismatch", lambda odd: dist.broadcast(torch.ones(8 if odd else 4), 0)),
    ("size-mismatch", lambda odd: dist.broadcast(torch.ones(2 if odd else 4), 0)),
    ("size-mismatch", gather_list),
    ("dtype-mismatch", lambda odd: dist.all_reduce(torch.ones(4).to(torch.int32 if odd else None))),
    ("dtype-mismatch", lambda odd: dist.all_reduce(torch.ones(4).to(torch.half if odd else None))),
    ("root-mismatch", lambda odd: dist.broadcast(torch.ones(4), 2 if odd else 0)),
    ("root-mismatch", lambda odd: dist.reduce(torch.ones(4), 2 if odd else 0)),
    ("reduce-op-mismatch", lambda odd: dist.all_reduce(torch.ones(4), MAX if odd else SUM)),
    ("layout-mismatch", lambda odd: dist.all_reduce(torch.eye(2).t() if odd else torch.eye(2))),
    ("strided-tensor", lambda odd: dist.all_reduce(torch.ones(8)[::2] if odd else torch.ones(4))),
    ("split-mismatch", lambda odd: dist.all_to_all_single(*torch.ones(2, 8 if odd else 4))),
]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("seed", [0, 3])
@pytest.mark.parametrize(("code", "call"), DISAGREEMENTS)
def test_the_odd_rank_out_is_blamed(code, call, seed):
    result = run(lambda rank: call(rank == 2), 4, seed=seed)
    assert verdict(result) == ("mismatch", code, [2])
    assert len(result.findings) == 1
    assert lines(result.findings[0], 2)


def test_one_against_one_blames_both_and_says_so():
    result = run(lambda rank: dist.all_reduce(torch.ones(1 + 9 * rank)))
    assert result.culprits == [0, 1]
    assert "can't tell" in result.findings[0].message


def test_a_rank_that_is_sent_too_much_aborts_and_its_peer_is_reset(isolation):
    result = run(lambda rank: dist.all_reduce(torch.ones(4 + 4 * rank)), isolation=isolation)
    assert result.ranks[0].error.type == "SIGABRT"
    assert "op.preamble.length <= op.nbytes. 8 vs 4" in result.ranks[0].stderr
    assert "Connection reset by peer" in result.ranks[1].error.message


def test_another_shape_of_the_same_size_is_only_a_warning():
    result = run(lambda rank: dist.all_reduce(torch.ones((2, 3) if rank else (3, 2))), 3)
    assert verdict(result) == ("ok", "shape-differs", [])


def test_a_shorter_message_leaves_the_tail_and_is_a_mismatch():
    def program(rank):
        tensor = torch.ones(2) if rank == 0 else torch.zeros(3)
        dist.send(tensor, 1) if rank == 0 else dist.recv(tensor, 0)
        return tensor.tolist()

    result = run(program)
    assert verdict(result) == ("mismatch", "size-mismatch", [0, 1])
    assert result.values[1] == [1, 1, 0]


@pytest.mark.skipif(torch.__version__ >= "2.14", reason="Gloo itself refuses them")
def test_rows_that_do_not_divide_are_garbage():
    result = run(lambda rank: dist.all_to_all_single(torch.ones(3), torch.ones(3)))
    assert verdict(result) == ("mismatch", "uneven-split", [0, 1])


def test_a_mismatch_that_the_program_survives_is_a_warning():
    def program(rank):
        return error_of(dist.barrier if rank else lambda: dist.all_reduce(torch.ones(1)))

    result = run(program, 3)
    assert verdict(result) == ("ok", "kind-mismatch", [])
    assert all("Timed out waiting 1800000ms" in error for error in result.values)


def test_a_skipped_call_is_traced_to_where_the_ranks_fell_out_of_step():
    def program(rank):
        loss, count = torch.ones(1), torch.ones(1)
        if rank != 1:
            dist.all_reduce(loss)
        dist.all_reduce(count)
        dist.barrier()

    result = run(program, 3)
    assert verdict(result) == ("mismatch", "kind-mismatch", [1])
    assert lines(result.findings[0], 0)[0] == "dist.all_reduce(loss)"


def test_one_collective_may_be_called_from_different_lines():
    def program(rank):
        for _ in range(2):
            if rank == 0:
                dist.broadcast(torch.ones(1), 0)
            else:
                dist.broadcast(torch.zeros(1), 0)
        return rank

    assert values(program, 3) == [0, 1, 2]


def test_garbage_is_the_cause_of_the_assertion_that_follows():
    def program(rank):
        tensor = torch.ones(8)
        dist.all_reduce(tensor, MAX if rank == 0 else SUM)
        assert tensor.eq(3).all()

    result = run(program, 3)
    assert [finding.kind for finding in result.findings] == ["mismatch", "crash"]
    assert result.culprits == [0]


def test_silencing_a_code_reveals_the_next_and_can_make_a_run_ok():
    def program(rank):
        dist.all_reduce(torch.ones(2), MAX if rank else SUM)
        dist.broadcast(torch.ones(2).to(torch.int32 if rank else None), 0)

    assert verdict(run(program, ignore=["reduce-op-mismatch"]))[1] == "dtype-mismatch"
    result = run(program, ignore=["reduce-op-mismatch", "dtype-mismatch"])
    assert (result.outcome, result.findings) == ("ok", [])


def test_silencing_cannot_make_a_failed_run_ok():
    result = run(lambda rank: rank and dist.barrier(), ignore=["left-early"])
    assert (result.outcome, result.findings) == ("hang", [])


def test_a_rank_that_skips_new_group_shifts_the_later_ones():
    def program(rank):
        if rank < 2:
            dist.new_group([0, 1])
        dist.barrier(dist.new_group([0, 1, 2]))

    assert verdict(run(program, 3)) == ("mismatch", "group-mismatch", [2])


def test_a_member_that_goes_on_without_new_group_is_a_mismatch():
    def program(rank):
        if rank == 0:
            dist.new_group([0, 1])
        dist.barrier()

    assert verdict(run(program, 3)) == ("mismatch", "group-mismatch", [0])


def test_an_outsider_that_skips_the_last_new_group_is_only_warned():
    def program(rank):
        if rank < 2:
            dist.barrier(dist.new_group([0, 1]))

    result = run(program, 3)
    assert verdict(result) == ("ok", "new-group-differs", [])
    assert result.findings[0].culprits == [2]


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_groups_of_one_may_differ_only_where_torch_divides_a_subgroup(backend):
    def divide(rank):
        dist.new_subgroups(1, group=dist.new_subgroups(2)[0])

    assert run(divide, 4, backend=backend).findings == []
    (warning,) = run(lambda rank: dist.new_group([rank]), backend=backend).findings
    assert warning.code == "new-group-differs"
    assert "caught" not in warning.message


def test_groups_with_local_synchronization_need_only_their_members():
    def program(rank):
        group = dist.new_group([rank % 2, rank % 2 + 2], use_local_synchronization=True)
        total = torch.tensor(rank)
        dist.all_reduce(total, group=group)
        return total.item()

    assert values(program, 4) == [2, 4, 2, 4]


def test_a_late_new_group_is_a_timeout_not_a_mismatch():
    def program(rank):
        time.sleep(60 * rank)
        dist.new_group([0, 1], timeout=timedelta(seconds=10))

    assert verdict(run(program)) == ("timeout", "slow-rank", [1])


@pytest.mark.parametrize(
    ("claim", "culprits"),
    [(lambda rank: (rank, 4 if rank == 1 else 3), [1]), (lambda rank: (rank % 2, 3), [2])],
)
def test_ranks_that_disagree_about_the_world_are_named(claim, culprits, tmp_path):
    def program(rank):
        own, size = claim(rank)
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=own, world_size=size)

    assert verdict(dryrank.run(program, 3)) == ("mismatch", "rank-mismatch", culprits)


def test_a_scalar_may_be_received_as_one_element():
    def program(rank):
        return dist.recv(torch.zeros(1), 0) if rank else dist.send(torch.tensor(3.0), 1)

    result = run(program)
    assert (result.outcome, result.findings) == ("ok", [])
