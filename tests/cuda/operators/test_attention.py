"""The flash, efficient and cuDNN attention operators, and the choice among them."""

import functools
import itertools
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from tests.cuda.operators.references import (
    alone,
    assert_close,
    compare_with_references,
    random,
    with_gradients,
)
from tests.running import error_of, values

aten = torch.ops.aten
FLASH, EFFICIENT, CUDNN = BACKENDS = (
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
)
BF16 = torch.bfloat16


def inputs(queries=150, keys=150, key_heads=4, value_features=8, dtype=BF16):
    shapes = (2, 4, queries, 8), (2, key_heads, keys, 8), (2, key_heads, keys, value_features)
    return [random(*shape, dtype=dtype) for shape in shapes]


def by_formula(*args, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*args, **options)


def through(backend, tensors, mask=None, **options):
    on_gpu = [] if mask is None else [mask.cuda()]

    def attend(*tensors):
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*tensors, *on_gpu, **options)

    on_cpu = {} if mask is None else {"attn_mask": mask}
    return tensors, attend, functools.partial(by_formula, **on_cpu, **options)


def sparse_mask():
    return (torch.rand(2, 1, 150, 150) > 0.5).index_fill(2, torch.tensor(7), False)


def band(queries, keys, before, after):
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries)
    return (-before <= ahead) & (ahead <= after)


def packed(attend, before=math.inf, dtype=BF16):
    """Three causal sequences end to end, of which one is empty."""
    starts = torch.tensor([0, 140, 140, 160], dtype=torch.int32)
    tensors = [random(160, 4, 8, dtype=dtype) for _ in range(3)]
    mask = torch.block_diag(band(140, 140, before, 0), band(20, 20, before, 0))

    def reference(*tensors):
        return by_formula(*(it.transpose(0, 1) for it in tensors), mask).transpose(0, 1)

    return tensors, functools.partial(attend, starts.cuda()), reference


def varlen(starts, *tensors):
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn(*tensors, starts, starts, 140, 140, window_size=(9, 0))


def packed_efficient(starts, *tensors):
    batched = [it[None] for it in tensors]
    return aten._efficient_attention_forward(*batched, None, starts, starts, 140, 140, 0, 1, True)[
        0
    ][0]


def packed_cudnn(starts, *tensors):
    return aten._cudnn_attention_forward(*tensors, None, starts, starts, 140, 140, True, 0, True)[0]


def lower_right(dtype):
    from torch.nn.attention.bias import causal_lower_right

    attend = functools.partial(F.scaled_dot_product_attention, attn_mask=causal_lower_right(9, 150))
    reference = functools.partial(by_formula, attn_mask=band(9, 150, math.inf, 0))
    return inputs(9, dtype=dtype), attend, reference


CASES = {
    **{
        f"{backend.name} {options}": lambda backend=backend, options=options: through(
            backend, inputs(), **options
        )
        for backend, options in itertools.product(BACKENDS, ({"scale": 0.7}, {"is_causal": True}))
    },
    "grouped queries": lambda: through(FLASH, inputs(key_heads=2), enable_gqa=True, is_causal=True),
    "causal from the top left": lambda: through(EFFICIENT, inputs(20), is_causal=True),
    "wider values": lambda: through(EFFICIENT, inputs(value_features=16, dtype=torch.float32)),
    "a mask": lambda: through(EFFICIENT, inputs(dtype=torch.float32), sparse_mask()),
    "a mask for cuDNN": lambda: through(CUDNN, inputs(key_heads=1), sparse_mask(), enable_gqa=True),
    "a learnt bias": lambda: through(
        EFFICIENT, [*inputs(dtype=torch.float32), random(4, 150, 150)]
    ),
    "lower right by flash": lambda: lower_right(BF16),
    "lower right by efficient": lambda: lower_right(torch.float32),
    "packed in a window": lambda: packed(varlen, before=9),
    "packed by efficient": lambda: packed(packed_efficient, dtype=torch.float32),
    "packed by cuDNN": lambda: packed(packed_cudnn),
}


def test_each_kernel_gives_the_values_and_gradients_of_the_formula():
    compare_with_references(CASES)


class Names(TorchDispatchMode):
    def __init__(self):
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func._opname)
        return func(*args, **kwargs or {})


def kernel_of(attend):
    with Names() as names:
        error = error_of(attend)
    found = [name.split("_")[4] for name in names.seen if name.startswith("_scaled_dot")]
    return error or "".join(found) or "math"


def test_the_backend_is_chosen_as_on_a_gpu():
    def program():
        def sdpa(dtype, *mask, shape=(1, 2, 4, 8)):
            x = torch.ones(shape, dtype=dtype, device="cuda")
            return kernel_of(lambda: F.scaled_dot_product_attention(x, x, x, *mask))

        mask = torch.ones(4, 4, dtype=torch.bool, device="cuda")
        layer, x = torch.nn.MultiheadAttention(8, 1).cuda(), torch.ones(4, 1, 8).cuda()
        seen = [sdpa(BF16), sdpa(BF16, mask), sdpa(torch.float32), sdpa(torch.float64)]
        seen += [sdpa(BF16, shape=(4, 8)), kernel_of(lambda: layer(x, x, x, need_weights=False))]
        with torch.inference_mode(), sdpa_kernel(FLASH):
            x = torch.ones(1, 2, 4, 8, device="cuda")
            refused = error_of(F.scaled_dot_product_attention, x, x, x)
        with torch.autocast("cuda", BF16), sdpa_kernel([CUDNN, FLASH], set_priority=True):
            return [*seen, sdpa(torch.float32)], refused

    seen, refused = alone(program)
    assert seen == ["flash", "efficient", "efficient", "math", "math", "efficient", "cudnn"]
    assert refused == "RuntimeError: No available kernel. Aborting execution."


def test_attention_on_the_cpu_is_untouched():
    def program():
        torch.ones(1).cuda()
        output = F.scaled_dot_product_attention(*[torch.ones(1, 1, 2, 8, requires_grad=True)] * 3)
        return output.grad_fn.name(), error_of(aten._scaled_dot_product_flash_attention, *inputs())

    name, error = alone(program)
    assert "ForCpu" in name
    assert error.startswith("NotImplementedError")


def test_the_backward_pass_drops_the_weights_that_the_forward_pass_dropped():
    def program():
        for backend in BACKENDS:
            query, key, _ = inputs(keys=16)
            value = torch.eye(16, dtype=BF16).expand(2, 4, 16, 16).contiguous()
            tensors = [F.pad(query, (0, 8)), F.pad(key, (0, 8)), value]
            attend = through(backend, tensors, dropout_p=0.25)[1]
            found = with_gradients(attend, [it.cuda() for it in tensors])
            kept = found[0].cpu() > 0  # the output is the weights
            assert kept.float().mean().item() == pytest.approx(0.75, abs=0.02)
            assert not torch.equal(attend(*(it.cuda() for it in tensors)).cpu() > 0, kept)

            def reference(query, key, value, kept=kept):
                return (query @ key.mT / 4).softmax(-1) * kept / 0.75 @ value

            assert_close(backend, found, with_gradients(reference, [it.double() for it in tensors]))

    alone(program)


@pytest.mark.skipif(
    "block_table" not in str(aten._flash_attention_forward.default._schema), reason="it is new"
)
def test_flash_reads_keys_from_pages_and_adds_alibi():
    def program():
        query, (key, value) = random(3, 2, 8, dtype=BF16), random(2, 4, 4, 2, 8, dtype=BF16)
        starts, used, pages = (
            torch.tensor(it, dtype=torch.int32).cuda() for it in ([0, 3], [6], [[3, 1]])
        )
        slopes = torch.tensor([0.5, 0.25])
        found = aten._flash_attention_forward(
            *(query.cuda(), key.cuda(), value.cuda(), starts, None, 3, 8, 0, False, False),
            seqused_k=used,
            block_table=pages,
            alibi_slopes=slopes.cuda(),
        )[0]
        bias = -slopes[:, None, None] * (torch.arange(6) - torch.arange(3, 6)[:, None]).abs()
        dense = query, *(it[[3, 1]].flatten(0, 1)[:6] for it in (key, value))
        expected = by_formula(*(it.transpose(0, 1).float() for it in dense), bias)
        assert_close("paged", [found], [expected.transpose(0, 1)])

    alone(program)


def test_no_score_matrix_is_counted_and_the_time_is_that_of_the_products():
    def program():
        x = torch.ones(1, 1, 2048, 64, dtype=BF16, device="cuda", requires_grad=True)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        output = F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)
        end.record()
        output.sum().backward()
        torch.cuda.synchronize()
        return torch.cuda.max_memory_allocated() / x.nbytes, start.elapsed_time(end)

    copies, milliseconds = alone(program)
    assert copies < 8  # the scores are 32 times the query
    assert milliseconds == pytest.approx(0.004 + 4 * 2048**2 * 64 / (0.27 * 989e9), rel=0.02)


def test_attention_runs_on_dtensors_and_under_context_parallelism():
    def program(rank):
        from torch.distributed.tensor import Shard, distribute_tensor
        from torch.distributed.tensor.experimental import context_parallel
        from torch.distributed.tensor.experimental._attention import context_parallel_unshard

        mesh = dist.init_device_mesh("cuda", (2,))
        torch.manual_seed(0)
        tensors = inputs(128, 128)
        wide = [it.double().requires_grad_() for it in tensors]
        expected = [output := by_formula(*wide, is_causal=True)]
        expected += torch.autograd.grad(output.square().sum(), wide)
        for backend in BACKENDS:
            attend = through(backend, tensors, is_causal=True)[1]
            shards = [distribute_tensor(it, mesh, [Shard(1)]).requires_grad_() for it in tensors]
            (output := attend(*shards)).square().sum().backward()
            assert output.placements == (Shard(1),)
            found = [it.full_tensor() for it in (output, *(shard.grad for shard in shards))]
            assert_close(backend, found, expected)
            parts = [it.cuda() for it in tensors]
            with context_parallel(mesh, buffers=parts, buffer_seq_dims=[2] * 3):
                leaves = [it.detach().requires_grad_() for it in parts]
                (output := attend(*leaves)).square().sum().backward()
                found = [output, *(leaf.grad for leaf in leaves)]
            assert_close(backend, context_parallel_unshard(mesh, found, [2] * 4), expected)

    values(program, backend="nccl", isolation="process", wall_limit=120)
