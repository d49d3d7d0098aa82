"""Tensors move to a virtual GPU, say so, and behave as a GPU's do."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.running import error_of, run, values


def alone(program, **options):
    return values(lambda rank: program(), 1, **{"gpus": 2, **options})[0]


def test_every_way_to_name_a_gpu_puts_a_tensor_on_it(isolation):
    def program():
        x, model = torch.ones(2), nn.Linear(1, 1)
        there = x.cuda(1)
        made = [there, x.to(1), x.to("cuda:1"), x.to(torch.device(1)), x.to(there)]
        made += [x.to(device=1, dtype=torch.half), x.type_as(there), torch.zeros(2, device=1)]
        made += [torch.as_tensor(x, device="cuda:1"), torch.tensor([1], device="cuda:1")]
        made += [there.new_ones(2), torch.empty_like(there), there[0], there.view(1, 2).T]
        made += [model.to(1).weight, nn.Linear(1, 1, device="cuda:1").bias, there.to_sparse()]
        with torch.cuda.device(1):
            made += [x.cuda(), torch.cuda.FloatTensor([1]), x.type(torch.cuda.LongTensor)]
        with torch.device("cuda:1"):
            made += [torch.rand(2), nn.Linear(1, 1).weight]
        torch.cuda.set_device(1)
        torch.set_default_device("cuda")
        made += [torch.arange(3), torch.ones(2, device="cpu").to("cuda")]
        torch.set_default_device(None)
        return {str(tensor.device) for tensor in made}, str(x.device)

    assert alone(program, isolation=isolation) == ({"cuda:1"}, "cpu")


def test_a_tensor_describes_itself_as_a_gpus_does():
    def program():
        x = torch.ones(2, device="cuda:1", dtype=torch.float64, requires_grad=True)
        return repr(x), f"{x.detach().float()}", x.type(), x.is_cuda, x.is_cpu, x.get_device()

    assert alone(program) == (
        "tensor([1., 1.], device='cuda:1', dtype=torch.float64, requires_grad=True)",
        "tensor([1., 1.], device='cuda:1')",
        "torch.cuda.DoubleTensor",
        True,
        False,
        1,
    )


@pytest.mark.filterwarnings("ignore:Please use DTensor")
def test_a_sharded_tensor_finds_its_shards_on_the_gpu():
    def program(rank):
        from torch.distributed._shard import sharded_tensor as sharded

        place = sharded.ShardMetadata([rank], [1], f"rank:{rank}/cuda:{rank}")
        shard = sharded.Shard(torch.ones(1, device=rank), place)
        whole = torch.nn.Parameter(sharded.init_from_local_shards([shard], [2]))
        return str(whole.device), str(whole.clone().local_tensor().device)

    assert values(program, gpus=2) == [("cuda:0", "cuda:0"), ("cuda:1", "cuda:1")]


def test_a_move_copies_and_staying_put_does_not():
    def program():
        array = np.zeros(2)
        host = torch.from_numpy(array)
        there = host.cuda()
        for moved in (there.cpu(), there.cuda(1), torch.as_tensor(array, device=0), host.cuda()):
            moved += 1
        return host.tolist(), there.tolist(), there.cuda() is there, there.to("cuda:0") is there

    assert alone(program) == ([0, 0], [0, 0], True, True)


def test_numpy_takes_only_a_copy_on_the_cpu():
    def program():
        x = torch.ones(1).cuda()
        return error_of(x.numpy), error_of(np.asarray, x), x.cpu().numpy().tolist()

    direct, implied, copied = alone(program)
    assert direct == implied
    assert direct.startswith("TypeError: can't convert cuda:0 device type tensor to numpy.")
    assert copied == [1]


def test_mixing_devices_gives_torchs_error():
    def program():
        host, first, second = torch.ones(2), torch.ones(2).cuda(0), torch.ones(2).cuda(1)
        return [
            error_of(torch.add, first, host),
            error_of(torch.cat, [first, second]),
            error_of(nn.Linear(2, 2).cuda(1), host),
            error_of(torch._foreach_add, [first, second], [first, host]),
        ]

    start = "RuntimeError: Expected all tensors to be on the same device, but found at least two"
    pairs = ["cuda:0 and cpu", "cuda:0 and cuda:1", "cpu and cuda:1", "cuda:1 and cpu"]
    assert alone(program) == [f"{start} devices, {pair}!" for pair in pairs]


def test_scalars_indices_and_copies_may_come_from_the_cpu():
    def program():
        x, scalar, index = torch.ones(2).cuda(1), torch.tensor(2.0), torch.tensor([0])
        results = [scalar * x, x[index], x.copy_(torch.zeros(2)), torch.zeros(2).copy_(x)]
        results += [scalar, index, *torch._foreach_norm([x, x.cuda(0)])]
        return [tensor.get_device() for tensor in results]

    assert alone(program) == [1, 1, 1, -1, -1, -1, 1, 0]


def test_a_gpus_scalar_as_a_size_or_in_a_list_leaves_the_result_on_the_cpu():
    def program():
        two = torch.tensor(2).cuda()
        made = torch.arange(two), torch.tensor([two]), torch.ones(2).view(two), torch.as_tensor(two)
        return [tensor.get_device() for tensor in made]

    assert alone(program) == [-1, -1, -1, 0]


def test_attention_runs_whichever_kernel_the_program_asks_for():
    def program():
        x = torch.ones(1, 1, 2, 8).cuda()
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            return nn.functional.scaled_dot_product_attention(x, x, x).is_cuda

    assert alone(program)


def test_copies_and_object_collectives_keep_the_device(isolation):
    def program(rank):
        x, gathered = torch.ones(2).cuda(rank), [None, None]
        dist.all_gather_object(gathered, x)
        model = copy.deepcopy(nn.Linear(1, 1).cuda(rank))
        copies = copy.deepcopy(x), pickle.loads(pickle.dumps(x)), model.weight
        return [tensor.get_device() for tensor in (*gathered, *copies)]

    assert values(program, gpus=2, isolation=isolation) == [[0, 1, 0, 0, 0], [0, 1, 1, 1, 1]]


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        (None, [1, -1]),
        ("cpu", [-1, -1]),
        ("cuda", [0, 0]),
        (torch.device("cuda", 1), [1, 1]),
        ({"cuda:1": "cuda:0"}, [0, -1]),
        (lambda storage, location: storage, [-1, -1]),
        (lambda storage, location: storage.cuda(1), [1, 1]),
    ],
)
def test_loading_follows_map_location(location, expected):
    def program():
        file = io.BytesIO()
        torch.save([nn.Parameter(torch.ones(2).cuda(1)), torch.ones(2)], file)
        file.seek(0)
        return [tensor.get_device() for tensor in torch.load(file, map_location=location)]

    assert alone(program) == expected


def test_loading_onto_a_gpu_that_is_not_there_gives_torchs_error(tmp_path):
    alone(lambda: torch.save(torch.ones(1).cuda(1), tmp_path / "x"))
    error = alone(lambda: error_of(torch.load, tmp_path / "x"), gpus=1)
    assert "on CUDA device 1 but torch.cuda.device_count() is 1" in error


def test_memory_is_pinned_by_hand_and_by_a_data_loaders_thread():
    def program():
        x = torch.ones(2)
        loaders = (torch.utils.data.DataLoader([x], pin_memory=True, num_workers=n) for n in (0, 1))
        pinned = [
            x.pin_memory(),
            torch.empty(2, pin_memory=True),
            *(batch for each in loaders for batch in each),
        ]
        moved = pinned[0].to("cuda", non_blocking=True)
        return [tensor.is_pinned() for tensor in (*pinned, x, moved)]

    assert alone(program, isolation="process") == [True] * 4 + [False] * 2


def test_a_tensor_that_a_rank_returns_is_the_cpus(isolation):
    returned = alone(lambda: torch.ones(2).cuda(1), isolation=isolation)
    assert returned.numpy().tolist() == [1, 1]
    assert alone(lambda: returned.is_cuda) is False


def test_an_operator_with_only_a_cuda_kernel_is_refused_by_name():
    library = torch.library.Library("dryrank_test", "DEF")
    library.define("fused(Tensor x) -> Tensor")
    library.impl("fused", torch.clone, "CUDA")
    result = run(lambda rank: torch.ops.dryrank_test.fused(torch.ones(1).cuda()), 1, gpus=1)
    library._destroy()
    assert result.findings[0].code == "unsupported"
    assert "the operator dryrank_test::fused" in str(result)
