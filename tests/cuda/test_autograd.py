"""The backward pass, mixed precision and optimizers on virtual GPUs."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.running import error_of, values


def alone(program):
    return values(lambda rank: program(), 1, gpus=2)[0]


def test_a_gradient_is_where_its_tensor_is():
    def program():
        host, seen = torch.ones(2, requires_grad=True), []
        first = host.cuda(0)
        second = first.cuda(1)
        for tensor in (host, first, second):
            tensor.register_hook(lambda gradient: seen.append(gradient.get_device()))
        loss = (second * 2).sum()
        asked = torch.autograd.grad(loss, [second, host], retain_graph=True)
        loss.backward()
        return seen[:3], [gradient.get_device() for gradient in (*asked, host.grad)]

    assert alone(program) == ([1, 0, -1], [1, -1, -1])


def test_a_functions_backward_sees_the_gpu():
    seen = []

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * 2

        @staticmethod
        def backward(context, gradient):
            seen.extend(t.get_device() for t in (gradient, *context.saved_tensors))
            return gradient * torch.full((2,), 2.0, device=gradient.device)

    def program():
        x = torch.ones(2, device=1, requires_grad=True)
        Double.apply(x).square().sum().backward()
        return x.grad.tolist()

    assert alone(program) == [8, 8]
    assert seen == [1, 1]


@pytest.mark.parametrize("way", ["reentrant", "not reentrant", "on the cpu"])
def test_saving_activations_another_way_gives_the_same_gradients(way):
    def program():
        model = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.5, device=1)
        x = torch.randn(3, 2, 8, device=1, requires_grad=True)

        def cheaply(x):
            if way != "on the cpu":
                return checkpoint(model, x, use_reentrant=way == "reentrant")
            with torch.autograd.graph.save_on_cpu(pin_memory=True):
                return model(x)

        gradients = []
        for forward in (model, cheaply):
            torch.cuda.manual_seed_all(3)
            x.grad = None
            forward(x)[0, 0, 0].backward()
            gradients.append(x.grad)
        return torch.allclose(*gradients)

    assert alone(program)


def test_autocast_acts_on_its_own_kind_of_device_by_cudas_rules():
    def program():
        host, there = torch.ones(2, 2), torch.ones(2, 2).cuda()
        with torch.autocast("cuda"):
            results = [there @ there, (there @ there).softmax(0), host @ host]
            unsafe = error_of(nn.BCELoss(), there, there)
        with torch.autocast("cuda", torch.bfloat16):
            results += [there @ there]
        with torch.autocast("cpu"):
            results += [there @ there]
        return [str(result.dtype)[6:] for result in results], "unsafe to autocast" in unsafe

    assert alone(program) == (["float16", "float32", "float32", "bfloat16", "float32"], True)


@pytest.mark.parametrize("options", [{}, {"foreach": False}, {"fused": True}], ids=str)
def test_a_scaler_skips_the_step_that_overflows(options):
    def program():
        model = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2), nn.Linear(2, 1)).cuda(1)
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        scaler, story = torch.amp.GradScaler(init_scale=8), []
        for size in (1, float("inf")):
            before = model[2].bias.item()
            with torch.autocast("cuda"):
                loss = model(torch.ones(1, 2).cuda(1)).sum() * size
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            story.append((model[2].bias.item() != before, scaler.get_scale(), norm.get_device()))
        optimizer.load_state_dict(optimizer.state_dict())
        return story, optimizer.state[model[0].bias]["exp_avg"].get_device()

    assert alone(program) == ([(True, 8, 1), (False, 4, 1)], 1)


def test_recurrent_convolutional_and_sparse_layers_train():
    def program():
        table, lstm = nn.Embedding(5, 4, sparse=True).cuda(1), nn.LSTM(4, 4).cuda(1)
        head = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.Flatten()).cuda(1)
        words = table(torch.ones(3, 2, dtype=torch.long, device=1))
        packed, _ = lstm(nn.utils.rnn.pack_padded_sequence(words, [3, 2]))
        padded, lengths = nn.utils.rnn.pad_packed_sequence(packed)
        loss = nn.functional.cross_entropy(head(padded), torch.tensor([0, 1, 2], device=1))
        loss.backward()
        torch.optim.SparseAdam(table.parameters()).step()
        return [t.get_device() for t in (loss, table.weight.grad, lstm.bias_hh_l0.grad, lengths)]

    assert alone(program) == [1, 1, 1, -1]


@pytest.mark.parametrize("left_behind", ["input", "state", "layer"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_recurrent_layer_refuses_an_argument_that_is_on_the_cpu(left_behind, is_packed):
    def program():
        parts = {"input": torch.ones(3, 2, 4), "state": torch.ones(1, 2, 4), "layer": nn.GRU(4, 4)}
        words, state, layer = (
            it if name == left_behind else it.cuda() for name, it in parts.items()
        )
        words = nn.utils.rnn.pack_padded_sequence(words, [3, 2]) if is_packed else words
        with pytest.raises(RuntimeError) as raised:
            layer(words, state)
        return str(raised.value)

    assert alone(program).startswith("Expected all tensors to be on the same device")
