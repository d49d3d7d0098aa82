"""Running a check on a virtual GPU, at once or behind a collective that has not finished."""

import time

import torch
import torch.distributed as dist

from emulator.cuda.devices import current_gpus
from tests.running import values


def alone(program, **options):
    return values(lambda rank: program(), 1, **{"gpus": 1, **options})[0]


def random(*shape, dtype=torch.float32):
    """Returns values that every float dtype holds exactly."""
    return (torch.randn(shape) * 4).round().div(8).to(dtype)


def with_gradients(func, inputs):
    """Returns the results, and the gradients of a weighted sum of them."""
    inputs = [it.detach().requires_grad_() for it in inputs]
    results = func(*inputs)
    results = list(results) if isinstance(results, tuple) else [results]
    weights = [torch.arange(it.numel(), device=it.device).view(it.shape) % 5 - 2 for it in results]
    loss = sum((result * weight).sum() for result, weight in zip(results, weights, strict=True))
    return [*results, *torch.autograd.grad(loss, inputs)]


def assert_close(name, found, expected):
    for at, (got, wanted) in enumerate(zip(found, expected, strict=True)):
        assert got.is_cuda, name
        share = 1e-4 if got.itemsize >= 4 else 2e-2
        atol = share * wanted[wanted.isfinite()].abs().max().item()
        torch.testing.assert_close(
            got.cpu().double(), wanted.double(), rtol=0, atol=atol, msg=f"{name}, {at}: {{}}".format
        )


def compare_with_references(cases, differentiate=True):
    """Each case makes CPU inputs, a function for their GPU copies, and one for float64 copies.

    Rank 0 launches each while its peer is late, and must not wait. Rank 1's run at once.
    """
    compute = with_gradients if differentiate else lambda func, inputs: [func(*inputs)]

    def program(rank):
        torch.cuda.set_device(rank)
        dist.all_reduce(flag := torch.ones(1, device="cuda"))
        for name, case in cases.items():
            inputs, func, reference = case()
            expected = compute(reference, [it.double() for it in inputs])
            inputs = [it.cuda() for it in inputs]
            time.sleep(5 * rank)
            dist.all_reduce(flag)
            if rank:
                torch.cuda.synchronize()
            found = compute(func, inputs)
            assert bool(current_gpus().current_stream().queue.backlog) == (rank == 0), name
            assert_close(name, found, expected)

    values(program, backend="nccl", wall_limit=120)
