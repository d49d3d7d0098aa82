"""Ways of using stock modules that only CUDA supports."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from tests.cuda.operators.references import alone, random
from tests.running import values

pytestmark = pytest.mark.filterwarnings("ignore:.*nested tensors")


@pytest.mark.parametrize(
    ("dtype", "is_causal"), [(torch.bfloat16, True), (torch.float32, True), (torch.float64, False)]
)
def test_attention_over_jagged_tensors(dtype, is_causal):
    def program():
        parts = [random(length, 2, 8, dtype=dtype) for length in (3, 5)]
        x = torch.nested.nested_tensor(parts, layout=torch.jagged, device="cuda").requires_grad_()
        found = F.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3, is_causal=is_causal)
        found.transpose(1, 2).to_padded_tensor(0).sum().backward()
        last = parts[1].transpose(0, 1).requires_grad_()
        expected = F.scaled_dot_product_attention(last, last, last, is_causal=is_causal)
        expected.sum().backward()
        pairs = (found.unbind()[1], expected), (x.grad.unbind()[1], last.grad.transpose(0, 1))
        for got, wanted in pairs:
            assert got.is_cuda
            torch.testing.assert_close(got.cpu(), wanted, atol=0.03, rtol=0.03)

    alone(program)


def test_a_strided_nested_tensor_goes_through_a_layer():
    def program():
        layer, parts = nn.Linear(4, 2).cuda(), [random(n, 4).cuda() for n in (3, 5)]
        padded = layer(torch.nested.nested_tensor(parts)).to_padded_tensor(0)
        torch.testing.assert_close(padded[1], layer(parts[1]))

    alone(program)


def test_grouped_queries_in_float32_on_dtensors():
    def program(rank):
        torch.manual_seed(0)
        mesh, whole = init_device_mesh("cuda", (2,)), [random(1, n, 4, 8) for n in (4, 2)]
        sharded = [distribute_tensor(it, mesh, [Shard(1)]) for it in whole]
        for query, key in (whole, sharded):
            key.requires_grad_()
            F.scaled_dot_product_attention(query, key, key, enable_gqa=True).sum().backward()
        torch.testing.assert_close(sharded[1].grad.full_tensor().cpu(), whole[1].grad)

    values(program, backend="nccl")


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.LSTMCell])
def test_recurrent_layers_give_16_bits_under_autocast(kind):
    def program():
        layer, x = kind(4, 4).cuda(), random(3, 4).cuda()
        with torch.autocast("cuda"):
            output = layer(x)[0]
        output.sum().backward()
        torch.testing.assert_close(output, layer(x)[0].half())

    alone(program)


def test_fused_adam_keeps_bfloat16_averages_of_float32_parameters():
    def program():
        weight, step = torch.zeros(4, device="cuda"), torch.ones((), device="cuda")
        mean, variance = torch.zeros(2, 4, dtype=torch.bfloat16, device="cuda")
        options = {"lr": 0.1, "beta1": 0.5, "beta2": 0.75, "weight_decay": 0, "eps": 0}
        tensors = [weight], [torch.ones_like(weight)], [mean], [variance], [], [step]
        torch._fused_adamw_(*tensors, **options, amsgrad=False, maximize=False)
        return [it[0].item() for it in (weight, mean, variance)]

    assert alone(program) == pytest.approx([-0.1, 0.5, 0.25])
