"""What is real in a run without data, what is made up, and what follows from that."""

import math
import resource
import statistics
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

from tests import running
from tests.running import lines, verdict


def run(program, world=2, **options):
    return running.run(program, world, **{"backend": "nccl", "data": False} | options)


def loss():
    return torch.randn(1 << 20, device="cuda").mean()


def test_large_tensors_cost_gpu_memory_and_time_and_none_of_the_hosts():
    def program(rank):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        weight = torch.randn(1 << 16, 1 << 16).cuda()
        work = dist.all_reduce(weight, async_op=True)
        work.wait()
        product = torch.matmul(weight.view(2, -1, 1 << 16), weight)  # behind the collective
        torch.cuda.synchronize()
        return product.shape, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before

    result = run(program)
    assert (result.outcome, result.findings) == ("ok", [])
    assert result.values[0][0] == (2, 1 << 15, 1 << 16)
    assert result.values[0][1] < 1 << 20
    assert result.ranks[0].peak_gpu_bytes == 32 << 30
    assert result.virtual_seconds > 10


def test_small_tensors_and_objects_stay_real():
    def program(rank):
        dist.all_reduce(count := torch.tensor([rank + 1], device="cuda"))
        dist.all_gather_object(texts := [None, None], "x" * (3 << 20) + str(rank))
        return count.item(), texts[1][-2:]

    result = run(program)
    assert (result.values, result.findings) == ([(3, "x1")] * 2, [])


def test_a_loss_may_be_reduced_averaged_and_printed():
    def program(rank):
        dist.all_reduce(value := loss())
        print(value, f"{value:.2f} {(value.item() + 1) / 2:.2f}", math.exp(value.item()))
        print(float(value))
        print(np.mean([value.item()] * 2), statistics.fmean([value.item()]))
        correct = sum((torch.randn(64, 1000).argmax(1) == 3).sum().item() for _ in range(2))
        dist.barrier()
        print(f"{correct / 128:.1%} {100.0 * correct}")

    assert run(program).findings == []


DECISIONS = {
    "tensor": lambda: bool(loss() > 5),
    "number": lambda: loss().item() * 2 > 5,
    "index": lambda: [1, 2][int(loss().long().clamp(0, 1))],
    "shape": lambda: torch.randn(1 << 20, device="cuda").nonzero(),
    "range": lambda: range(loss().long().item()),
    "size": lambda: torch.empty(loss().long().item() + 1),
    "slice": lambda: torch.empty(4)[: loss().long().item() * 2],
    "mean": lambda: statistics.fmean([loss().item()]) > 1,
    "array": lambda: loss().cpu().numpy(),
    "through-python": lambda: bool(torch.tensor([loss().item()]) > 0),
    "nan-check": lambda: bool(loss().isnan()),
    "math-nan-check": lambda: math.isfinite(loss().item()),
    "numpy-nan-check": lambda: np.isnan(loss().item()),
}


@pytest.mark.parametrize("decide", DECISIONS.values(), ids=DECISIONS)
def test_a_line_that_goes_by_a_made_up_value_is_listed_as_not_checked(decide):
    result = run(lambda rank: decide() is None)
    assert (result.outcome, [finding.code for finding in result.findings]) == (
        "ok",
        ["not-checked"],
    )
    assert "lambda:" in lines(result.findings[0], 0)[0]


def test_a_made_up_value_stays_marked_when_another_rank_receives_it():
    def program(rank):
        dist.broadcast(value := torch.zeros((), device="cuda") if rank else loss(), 0)
        return rank and bool(value > 0)

    assert [place.rank for place in run(program).findings[0].locations] == [1]


def test_a_routers_counts_are_plausible():
    def program(rank):
        experts = torch.randn(1 << 14, 8, device="cuda").topk(2).indices.flatten() // 4
        sent = torch.bincount(experts, minlength=2)
        dist.all_to_all_single(received := torch.empty_like(sent), sent)
        tokens, arrived = (
            torch.empty(int(it.sum()), 512, device="cuda") for it in (sent, received)
        )
        dist.all_to_all_single(arrived, tokens, received.tolist(), sent.tolist())
        return sent.tolist()

    result = run(program)
    assert (result.outcome, result.values) == ("ok", [[1 << 14] * 2] * 2)


def hang_on_a_value(rank):
    if loss() > (rank - 0.5) * 100:
        dist.barrier()


def raise_on_a_value(rank):
    assert loss().item() < -100


def exit_on_a_plain_float(rank):
    values = []
    values.append(float(loss()))
    sys.exit(values[0] > -100)


@pytest.mark.parametrize("program", [hang_on_a_value, raise_on_a_value, exit_on_a_plain_float])
def test_a_failure_that_may_follow_from_a_made_up_value_is_undecided(program):
    assert verdict(run(program)) == ("undecided", "made-up-value", [])


def test_a_hang_is_still_the_programs_after_a_check_for_nan():
    def program(rank):
        dist.all_reduce(value := loss())
        assert torch.isfinite(value)
        if rank:
            dist.barrier()

    assert verdict(run(program, 3)) == ("hang", "left-early", [0])


class Images(torch.utils.data.Dataset):
    def __getitem__(self, index):
        assert torch.randn(3, 224, 224).min() < 0


def test_a_decision_in_a_data_loaders_worker_counts():
    def program(rank):
        next(iter(torch.utils.data.DataLoader(Images(), sampler=[0], num_workers=1)))

    assert verdict(run(program, 1)) == ("undecided", "made-up-value", [])


def large(*size, **options):
    return torch.randn(*size, device="cuda", **options)


def attend_with_a_mask():
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2), 1, enable_nested_tensor=False)
    return layers.cuda()(
        large(256, 2, 64), nn.Transformer.generate_square_subsequent_mask(256).cuda()
    )


LAYERS = {
    "lstm": lambda: nn.LSTM(128, 256).cuda()(large(20, 8, 128))[0],
    "sync-batch-norm": lambda: nn.SyncBatchNorm(64).cuda()(large(8, 64, 16, 16)),
    "convolution": lambda: nn.Conv2d(64, 64, 3, groups=4).cuda()(large(8, 64, 16, 16)),
    "transformer": attend_with_a_mask,
    "grouped-product": lambda: torch._grouped_mm(
        large(512, 68, requires_grad=True),
        large(2, 132, 68, requires_grad=True).mT,
        torch.tensor([256, 512], dtype=torch.int32).cuda(),
    ),
    "flex-attention": lambda: flex_attention(*[large(1, 2, 256, 64, requires_grad=True)] * 3),
}


@pytest.mark.parametrize("forward", LAYERS.values(), ids=LAYERS)
def test_a_layer_runs_both_ways(forward):
    result = run(lambda rank: forward().sum().backward())
    assert (result.outcome, result.findings) == ("ok", []), str(result)


MISTAKES = {
    "same dtype": lambda: large(256, 256).half() @ large(256, 256),
    "Long": lambda: nn.functional.cross_entropy(large(64, 1000), torch.zeros(64).int().cuda()),
    "out of range": lambda: nn.Embedding(1000, 64).cuda()(torch.tensor([1000]).cuda()),
    "1000 is out": lambda: nn.functional.cross_entropy(
        large(64, 1000), torch.full([64], 1000).cuda()
    ),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_wrong_dtype_or_token_is_found_as_with_data(words):
    errors = [
        run(lambda rank: MISTAKES[words](), 1, data=data).ranks[0].error for data in (True, False)
    ]
    assert errors[0].type == errors[1].type
    assert all(words in error.message for error in errors)


def test_what_a_meta_kernel_cannot_do_is_undecided():
    result = run(lambda rank: nn.utils.rnn.pack_padded_sequence(large(20, 8, 128), [20] * 8), 1)
    assert verdict(result) == ("undecided", "unsupported", [])


def test_a_large_data_set_is_shuffled():
    result = run(lambda rank: len(set(torch.utils.data.DistributedSampler(range(3 << 20)))), 1)
    assert (result.values, result.findings) == ([3 << 20], [])


def test_a_large_one_hot_mask_gives_each_expert_its_share():
    def program(rank):
        mask = nn.functional.one_hot(large(1 << 15, 128).topk(2).indices, 128)
        return int(mask.sum()), len(torch.where(mask[:, :, 5])[0])

    assert run(program, 1).values == [(1 << 16, 1 << 9)]


def test_a_loop_that_waits_for_a_value_to_change_ends_undecided(monkeypatch):
    monkeypatch.setattr("emulator.cuda.made_up_uses._MOST_DECISIONS", 20)

    def program(rank):
        while loss() > -1:
            pass

    assert run(program, 1).outcome == "undecided"


def test_mistakes_in_shapes_sizes_and_streams_are_found():
    def wrong_shape(rank):
        torch.empty(4096, 4096, device="cuda") @ torch.empty(4096 + rank, 4096, device="cuda")

    def wrong_size(rank):
        dist.all_reduce(torch.empty((1 << 28) + (rank == 2), device="cuda"))

    def no_wait(rank):
        work = dist.all_reduce(tensor := torch.ones(1 << 28, device="cuda"), async_op=True)
        tensor.mul_(2)
        work.wait()

    def too_large(rank):
        return len([torch.ones(1 << 33, device="cuda") for _ in range(2 + rank)])

    assert verdict(run(wrong_shape)) == ("crash", "exception", [1])
    assert verdict(run(wrong_size, 3)) == ("mismatch", "size-mismatch", [2])
    assert run(no_wait).outcome == "race"
    assert verdict(run(too_large)) == ("crash", "out-of-memory", [1])


def test_a_blocking_collective_keeps_no_tensor_alive():
    def program(rank):
        dist.all_reduce(torch.ones(1 << 28, device="cuda"))
        after_blocking = torch.cuda.memory_allocated()
        dist.all_reduce(torch.ones(1 << 28, device="cuda"), async_op=True).wait()
        return after_blocking, torch.cuda.memory_allocated()

    assert run(program).values == [(0, 0)] * 2


def test_a_fault_has_its_effect():
    def program(rank):
        for _ in range(3):
            dist.all_reduce(torch.ones(1 << 28, device="cuda"))
        torch.cuda.synchronize()

    result = run(program, faults=[{"crash": {"rank": 1, "before": "all_reduce", "nth": 2}}])
    assert (result.outcome, result.culprits) == ("crash", [1])


def test_the_hosts_tensors_are_absent_on_gloo_too():
    def program(rank):
        dist.all_reduce(tensor := torch.ones(1 << 36))
        return tensor.shape

    assert run(program, backend="gloo").values == [(1 << 36,)] * 2


@pytest.mark.ranks(2, backend="nccl", data=False, max_steps=1)
def test_a_marked_test_takes_both_options():
    layer = torch.nn.Linear(1 << 16, 1 << 16, device="cuda")
    torch.optim.SGD(layer.parameters()).step()
    pytest.fail("the rank went on after its step")
