"""A diagnosis names the optimizer step, the module or parameter, and gradients that are missing."""

import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.running import run, values, verdict

NCCL = {"backend": "nccl"}


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)

    def forward(self, x, chosen):
        return sum(getattr(self, name)(x) for name in chosen)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(4), Experts()

    def forward(self, x, chosen):
        return self.mlp(self.norm(x), chosen) if chosen else self.norm(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x, last=("first", "second")):
        for layer in self.layers[:-1]:
            x = layer(x, ("first", "second"))
        return self.layers[-1](x, last)


def device_of(rank):
    if dist.get_backend() != "nccl":
        return torch.device("cpu")
    torch.cuda.set_device(rank)
    return torch.device("cuda", rank)


def sharded(model):
    for module in (*(layer.mlp for layer in model.layers), model):
        fully_shard(module)
    return model


def one_by_one(model):
    for parameter in model.parameters():
        if parameter.grad is not None:
            dist.all_reduce(parameter.grad.data)


def flattened(model):
    dist.all_reduce(torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]))


def training(wrap, chosen, reduce=None, steps=5, logs=False, set_to_none=True):
    """In step 4, each rank in `chosen` runs only those experts of the last layer."""

    def program(rank):
        device = device_of(rank)
        model = wrap(Model().to(device))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(1, steps + 1):
            last = [chosen[rank]] if step == 4 and rank in chosen else []
            loss = model(torch.ones(2, 4, device=device), *last).sum()
            loss.backward()
            if reduce:
                reduce(model)
            optimizer.step()
            optimizer.zero_grad(set_to_none)
            if logs:
                dist.all_reduce(loss.detach())

    return program


LACKS = "Rank 2 has no gradient for layers.2.mlp.second.weight. "


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_an_fsdp_collective_reads_as_its_step_and_module(backend):
    result = run(training(sharded, {2: ["first"]}), 3, backend=backend)
    assert verdict(result) == ("mismatch", "size-mismatch", [2])
    finding = result.findings[0]
    assert finding.message.endswith("on the default group (step 4, layers.2.mlp)")
    assert finding.detail.advice.startswith(LACKS + "FSDP reduces only")


def test_gradients_of_other_parameters_are_a_mismatch_although_their_sizes_agree():
    result = run(training(sharded, {0: ["second"], 1: ["second"], 2: ["first"]}), 3, **NCCL)
    assert verdict(result) == ("mismatch", "parameter-mismatch", [2])
    assert "has no gradient for layers.2.mlp.second.weight" in result.findings[0].text


def test_a_gradient_that_every_rank_lacks_is_no_fault():
    values(training(sharded, dict.fromkeys(range(2), ("first",))), 2, **NCCL)


def test_a_rank_that_skips_a_sharded_module_is_shown_in_another():
    finding = run(training(sharded, {2: []}), 3, **NCCL).findings[0]
    assert finding.culprits == [2]
    assert "Run the same modules on every rank" in finding.detail.advice
    assert any(row.text.endswith("(step 4, layers.2.mlp)") for row in finding.detail.rows)


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"logs": True}, "size-mismatch"),
        ({"logs": True, "set_to_none": False}, "size-mismatch"),
        ({"steps": 4}, "left-early"),
        ({}, "exception"),
    ],
)
def test_ddp_waits_for_a_gradient_that_one_rank_lacks(options, code):
    result = run(training(nn.parallel.DistributedDataParallel, {2: ["first"]}, **options), 3)
    assert verdict(result)[1:] == (code, [2])
    assert result.findings[0].detail.advice.startswith(LACKS + "DDP reduces a bucket")


def test_unused_parameters_that_ddp_looks_for_explain_nothing():
    def program(rank):
        model = nn.parallel.DistributedDataParallel(Model(), find_unused_parameters=True)
        for _ in range(1 if rank == 2 else 2):
            model(torch.ones(2, 4), ["first"]).sum().backward()

    assert "different number of steps" in run(program, 3).findings[0].detail.advice


@pytest.mark.parametrize("options", [{"reduce": one_by_one}, {"reduce": flattened}])
@pytest.mark.parametrize("steps", [4, 5])
def test_gradients_that_the_program_reduces_itself(options, steps):
    finding = run(training(lambda it: it, {2: ["first"]}, steps=steps, **options), 3).findings[0]
    assert finding.culprits == [2]
    is_later = steps == 5 and options["reduce"] is one_by_one
    lacked = "Rank 2 had no gradient for layers.2.mlp.second.weight in step 4. "
    assert finding.detail.advice.startswith(lacked if is_later else LACKS)


def test_a_missing_gradient_does_not_explain_an_unrelated_size():
    def gather_lengths(model):
        dist.all_reduce(torch.ones(3 if model.layers[2].mlp.second.weight.grad is None else 2))

    finding = run(training(lambda it: it, {2: ["first"]}, gather_lengths), 3).findings[0]
    assert finding.detail.advice.startswith("Pad the tensors")


def contexts(program, **options):
    """Of rank 0's calls, as the result file has them."""
    result = run(program, 2, **options)
    assert result.outcome == "ok", str(result)
    calls = result.trace["calls"]
    keys = "step", "after_step", "module", "parameter"
    return [{key: c[key] for key in keys if key in c} for c in calls if c["rank"] == 0]


def test_optimizers_that_share_a_model_make_one_step():
    def program(rank):
        model = Model()
        dist.barrier()
        optimizers = [
            torch.optim.SGD(model.layers[0].parameters()),
            ZeroRedundancyOptimizer(model.layers[1].parameters(), torch.optim.SGD),
        ]
        dist.barrier()
        for _ in range(2):
            model(torch.ones(2, 4)).sum().backward()
            dist.all_reduce(model.layers[1].norm.bias.grad)
            for optimizer in optimizers:
                optimizer.step()
        dist.barrier()

    seen = contexts(program)
    assert seen[:2] == [{}, {}]
    named = [it for it in seen if "parameter" in it]
    assert named == [{"step": n, "parameter": "layers.1.norm.bias"} for n in (1, 2)]
    assert seen[-1] == {"after_step": 2}


class Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(gradient := gradient.clone())
        return gradient


class Parallel(nn.Linear):
    def forward(self, x):
        return Summed.apply(super().forward(x))


def test_a_module_names_its_calls_in_both_passes_without_torchs_wrappers():
    def program(rank):
        inner = nn.ModuleDict({"up": Parallel(4, 4)})
        model = nn.Sequential(nn.ModuleDict({"mlp": checkpoint_wrapper(inner)}), Parallel(4, 4))
        model[1](inner["up"](torch.ones(4))).sum().backward()

    assert [it["module"] for it in contexts(program)] == [*["0.mlp.up", "1", "1"], "0.mlp.up"]


def test_tensor_parallels_sum_of_input_gradients_is_named_by_its_layer():
    def program(rank):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
        plan = {"1": ColwiseParallel(), "2": RowwiseParallel()}
        parallelize_module(model, init_device_mesh("cpu", (2,)), plan, src_data_rank=None)
        model(torch.ones(4, 4)).sum().backward()

    assert [it["module"] for it in contexts(program)] == ["2", "1"]


def test_the_first_fsdp_names_its_modules_too():
    def program(rank):
        model = Model().to(device_of(rank))
        model.layers[1] = FullyShardedDataParallel(model.layers[1])
        FullyShardedDataParallel(model)(torch.ones(2, 4, device="cuda")).sum().backward()

    last = contexts(program, **NCCL)[-2:]
    assert last == [{"module": "layers.1"}, {"module": "the root module"}]


def test_parameters_can_still_be_swapped_after_a_step():
    def program(rank):
        model = nn.Linear(2, 2)
        model(torch.ones(2)).sum().backward()
        torch.optim.SGD(model.parameters()).step()
        torch.utils.swap_tensors(model.weight, nn.Parameter(torch.zeros(2, 2)))
        return model.weight.sum().item()

    assert values(program) == [0, 0]


def zero_filled(model):
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        dist.all_reduce(parameter.grad)


def test_a_gradient_that_zeros_stood_in_for_explains_no_later_fault():
    def program(rank):
        training(lambda it: it, {2: ["first"]}, zero_filled, steps=5 + (rank == 2))(rank)

    assert "gradient" not in run(program, 3).findings[0].detail.advice


def test_gradients_that_hooks_reduce():
    def with_hooks(model):
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(lambda it: dist.all_reduce(it.grad))
        return model

    def program(rank):
        model = with_hooks(Experts())
        model(torch.ones(4), ["first"] if rank == 2 else ["first", "second"]).sum().backward()

    advice = run(program, 3).findings[0].detail.advice
    assert advice.startswith("Rank 2 has no gradient for second.weight")


def test_another_models_pass_does_not_hide_what_ddp_waits_for():
    def program(rank):
        model, other = nn.parallel.DistributedDataParallel(Model()), nn.Linear(4, 4)
        model(torch.ones(2, 4), *[["first"]] * (rank == 2)).sum().backward()
        other(torch.ones(4)).sum().backward()

    assert run(program, 3).findings[0].detail.advice.startswith(LACKS)


def test_a_layer_keeps_its_name_where_the_root_is_not_sharded():
    def layers_only(model):
        for layer in model.layers:
            fully_shard(layer)
        return model

    finding = run(training(layers_only, {2: ["first"]}), 3, **NCCL).findings[0]
    assert finding.message.endswith("(step 4, layers.2)")


@pytest.mark.parametrize("period", [1, 3])
def test_steps_follow_the_loop_with_two_optimizers_and_skipped_updates(period):
    def program(rank):
        models = nn.Linear(2, 2), nn.Linear(2, 2)
        first, second = (torch.optim.SGD(it.parameters()) for it in models)
        scaler = torch.amp.GradScaler("cpu")
        for step in range(1, 8):
            scaler.scale(models[0](torch.ones(2)).sum() * (1e38 if step < 3 else 1)).backward()
            dist.barrier()
            scaler.step(first)
            scaler.update()
            first.zero_grad()
            if step % period == 0:
                models[1](torch.ones(2)).sum().backward()
                if period == 1 and step > 1:
                    dist.barrier()
                second.step()

    expected = [1, *sorted([*range(2, 8)] * (2 if period == 1 else 1))]
    assert [it["step"] for it in contexts(program)] == expected


def test_an_evaluation_begins_no_step():
    def program(rank):
        model = Parallel(4, 4)
        optimizer = torch.optim.SGD(model.parameters())
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        with torch.no_grad():
            nn.Sequential(Logging()).eval()(torch.ones(4))

    assert contexts(program)[-1] == {"after_step": 1, "module": "0"}


class Logging(nn.Module):
    def forward(self, x):
        dist.all_reduce(x)


def test_a_call_that_waits_to_connect_its_group_has_its_step_too():
    def program(rank):
        model, other = nn.Linear(4, 4).to(device_of(rank)), dist.new_group()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in (1, 2):
            model(model.bias).sum().backward()
            dist.all_reduce(model.bias.grad, group=other if (rank, step) == (0, 2) else None)
            optimizer.step()
        model.bias.sum().item()

    text = " ".join(str(run(program, 2, **NCCL)).split())
    assert re.search(r"to connect ranks 0-1 \(made at \S+ \(step 2, bias\), for rank 1", text)


def test_a_call_after_an_evaluations_forward_pass_is_after_the_step():
    def program(rank):
        model = nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(model.bias).sum().backward()
        optimizer.step()
        if rank == 0:
            dist.all_reduce(model.eval()(model.bias).detach())

    assert "all_reduce #1 on the default group (after step 1)" in str(run(program, 2))
