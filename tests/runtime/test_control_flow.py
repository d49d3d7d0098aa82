"""`torch.cond` and its kin give the values and gradients of the Python that they stand for."""

import pytest
import torch
from torch._higher_order_ops import map as map_over
from torch._higher_order_ops import scan

import dryrank


def pairs(x):
    zero, yes = x.new_zeros(()), x.sum() > 0
    yield torch.cond(yes, lambda y: y.sin(), lambda y: y.cos(), (x,)), x.sin()
    yield torch.cond(~yes, lambda y: {"a": y + 1}, lambda y: {"a": y * 3}, (x,))["a"], x * 3
    yield torch.cond(yes, lambda y: y * x, lambda y: y + x, (x.detach(),)), x.detach() * x
    yield torch.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, y * x), (zero, x))[1], x**3
    yield map_over(lambda y: y * x.sum(), x), x * x.sum()
    yield scan(lambda sum, y: (sum + y, (sum + y) * x[1]), zero, x)[1], x.cumsum(0) * x[1]
    yield scan(lambda c, y: ({"sum": c["sum"] + y}, y * 1), {"sum": zero}, x)[0]["sum"], x.sum()
    _, copy = torch.while_loop(lambda i, y: i < 0, lambda i, y: (i + 1, y * 2), (zero, x))
    yield copy.add_(1), x + 1
    each = torch.vmap(lambda y: torch.cond(y > 1.5, lambda y: y * 2, lambda y: -y, (y,)))
    yield each(x), torch.where(x > 1.5, x * 2, -x)


def compare(rank, device):
    x = torch.arange(1.0, 4.0, device=device, requires_grad=True)
    for got, expected in pairs(x):
        torch.testing.assert_close(got, expected)
        torch.testing.assert_close(*(torch.autograd.grad(it.sum(), x) for it in (got, expected)))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_values_and_gradients(device):
    result = dryrank.run(compare, world=1, args=(device,), isolation="thread")
    assert result.outcome == "ok", result
