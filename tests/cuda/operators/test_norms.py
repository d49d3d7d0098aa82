"""The fused RMS norm."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.cuda.operators.references import (
    alone,
    assert_close,
    compare_with_references,
    random,
)
from tests.running import values


def norm(x, weight=None):
    return F.rms_norm(x, x.shape[1:], weight, 1e-3)


def penalty(x, weight):
    return torch.autograd.grad(norm(x, weight).sin().sum(), x, create_graph=True)[0]


def test_values_and_gradients_are_those_of_the_composite():
    half = torch.bfloat16
    compare_with_references(
        {
            "weighted": lambda: ([random(3, 4, 8), random(4, 8)], norm, norm),
            "plain": lambda: ([random(8, 3).T], norm, norm),
            "in 16 bits": lambda: ([random(3, 8, dtype=half), random(8, dtype=half)], norm, norm),
            "twice differentiated": lambda: ([random(3, 8), random(8)], penalty, penalty),
        }
    )


def test_it_keeps_only_its_input_and_one_number_for_each_row():
    def program():
        x = torch.ones(128, 256, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        output = norm(x)
        with torch.inference_mode():
            assert torch.equal(norm(x), output)
        assert torch.equal(torch.vmap(norm)(x[None])[0], output)
        return torch.cuda.memory_allocated() - x.nbytes - output.nbytes

    assert alone(program) == 128 * 4


def test_it_runs_on_a_sharded_sequence():
    def program(rank):
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor

        mesh = dist.init_device_mesh("cuda", (2,))
        torch.manual_seed(0)
        x, weight = random(6, 8).requires_grad_(), random(8).requires_grad_()
        (expected := norm(x, weight)).square().sum().backward()
        shards = [
            distribute_tensor(x, mesh, [Shard(0)]),
            distribute_tensor(weight, mesh, [Replicate()]),
        ]
        (output := norm(*shards)).square().sum().backward()
        found = [it.full_tensor() for it in (output, *(shard.grad for shard in shards))]
        assert_close("sharded", found, [expected, x.grad, weight.grad])
        return output.placements == (Shard(0),)

    assert values(program, backend="nccl") == [True, True]


def test_a_checkpoint_recomputes_it_on_the_device_that_it_saved():
    def program():
        x = random(3, 8).cuda().requires_grad_()
        recomputed = checkpoint(norm, x, use_reentrant=False)
        return [torch.autograd.grad(it.sin().sum(), x)[0].tolist() for it in (recomputed, norm(x))]

    recomputed, kept = alone(program)
    assert recomputed == kept
