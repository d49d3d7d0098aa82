"""`torch.export`, `pipeline()` and fake tensors on virtual GPUs."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from tests.running import error_of, run, values


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 8), nn.RMSNorm(8)
        self.register_buffer("shift", torch.ones(8))

    def forward(self, x):
        assert x.is_cuda
        assert x.device == self.shift.device == torch.device("cuda", torch.cuda.current_device())
        made = torch.arange(8, device=x.device) + torch.tensor([2.0], device=x.device)
        moved = torch.ones(8).to(x.device) + torch.ones(8).cuda() + torch.ones(8).to(x)
        x = self.norm(self.linear(x) + made + moved + self.shift + x.new_ones(8))[:, None]
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)[:, 0].double().float()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Block(), Block()

    def forward(self, x):
        return self.second(self.first(x))


def exports(rank):
    torch.cuda.set_device(1)
    model, x = Block().cuda(), torch.randn(2, 3, 8, device="cuda")
    before = torch.cuda.memory_allocated()
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    assert torch.cuda.memory_allocated() - before <= 512  # the constant
    assert "device(type='cuda', index=1)" in program.graph_module.code
    assert "type='cpu', index" not in program.graph_module.code
    torch.export.save(program, file := io.BytesIO())
    x = torch.randn(4, 3, 8, device="cuda")
    for each in (program, program.run_decompositions(), torch.export.load(file)):
        torch.testing.assert_close(each.module()(x), model(x))
    assert "same device" in error_of(torch.export.export, model.linear, (x.cpu(),))


def pipelines(rank):
    from torch.distributed.pipelining import ScheduleGPipe, SplitPoint, pipeline

    torch.cuda.set_device(device := torch.device("cuda", rank))
    torch.manual_seed(0)
    model, x = Model().to(device), torch.randn(4, 3, 8).to(device)
    whole = copy.deepcopy(model)
    F.mse_loss(whole(x), x).backward()
    dist.broadcast(x, 0)
    pipe = pipeline(model, (x[:2],), split_spec={"second": SplitPoint.BEGINNING})
    stage = pipe.build_stage(rank, device)
    schedule = ScheduleGPipe(stage, 2, loss_fn=F.mse_loss)
    schedule.step(x) if rank == 0 else schedule.step(target=x)
    found = dict(stage.submod.named_parameters())
    assert len(found) == 3
    for name, parameter in found.items():
        torch.testing.assert_close(parameter.grad, whole.get_parameter(name).grad)


def fakes(rank):
    torch.cuda.set_device(rank)
    with FakeTensorMode():
        with torch.device("cuda"):
            model = Block()
        x = torch.ones(2, 3, 8, device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            assert model.linear(x).dtype is torch.bfloat16
        model(x).sum().backward()
        torch.optim.AdamW(model.parameters()).step()
        assert {str(it.grad.device) for it in model.parameters()} == {f"cuda:{rank}"}
        assert not x.cpu().is_cuda
        assert "same device" in error_of(x.add, x.cpu())
    assert torch.cuda.max_memory_allocated() <= 1024  # constants are real


def branches(x):
    def add_ones(x):
        return (x + torch.ones(16, device=x.device),)

    return torch.cond(x.sum() > 0, add_ones, lambda x: (x - 1,), (x,))[0]


class Calling(nn.Module):
    def __init__(self, func):
        super().__init__()
        self.func = func

    def forward(self, x):
        return self.func(x)


def exports_other_operators(rank):
    from torch.nn.attention.flex_attention import flex_attention

    x, constant = torch.randn(1, 1, 16, 16, device="cuda"), torch.randn(16, device="cuda")
    for func in (
        branches,
        lambda x: flex_attention(x, x, x),
        lambda x: torch.histc(x.int(), 4, 0, 3),
        lambda x: (x.cpu() + 1).cuda() * constant,
    ):
        torch.testing.assert_close(torch.export.export(Calling(func), (x,)).module()(x), func(x))
    for mode in ("real", "fake", "symbolic"):
        assert make_fx(lambda x: x + torch.ones(16).cuda(), tracing_mode=mode)(x)(x).is_cuda
    branches(x.requires_grad_()).sum().backward()
    assert x.grad.is_cuda


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("program", "ranks"),
    [
        (pipelines, 2),
        (fakes, 2),
        pytest.param(exports, 1, marks=pytest.mark.slow),
        pytest.param(exports_other_operators, 1, marks=pytest.mark.slow),
    ],
)
def test_tracing_keeps_each_tensors_gpu(program, ranks):
    values(program, ranks, gpus=2, backend="nccl", wall_limit=120)


@pytest.mark.slow
def test_a_strict_export_works_or_is_refused():
    def program(rank):
        model, x = nn.Linear(2, 2).cuda(), torch.ones(2, device="cuda")
        exported = torch.export.export(model, (x,), strict=True)
        torch.testing.assert_close(exported.module()(x), model(x))

    result = run(program, 1, gpus=1, wall_limit=120)
    assert result.outcome == "ok" or "strict=True" in result.findings[0].message, str(result)
    assert result.outcome == "ok" or torch.__version__ < "2.13"
