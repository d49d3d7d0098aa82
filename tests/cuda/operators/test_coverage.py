"""Walking torch's own lists of what CUDA has and the CPU lacks."""

import functools
import itertools
import re
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from emulator.cuda.operators.missing import stock_operators
from emulator.cuda.operators.table import STAND_INS
from emulator.errors import UnsupportedError
from tests.cuda.operators.references import alone
from tests.running import error_of, run, verdict

HALVES = {torch.float16, torch.bfloat16}
ATTENTION_WITHOUT_A_STAND_IN = {
    "aten::_fill_mem_eff_dropout_mask_",
    "aten::_flash_attention_forward.quantized",
    "aten::_scaled_dot_product_flash_attention.quantized",
    "aten::_triton_multi_head_attention",
    "aten::_triton_scaled_dot_attention",
}


def overload(name):
    packet, _, variant = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, packet), variant or "default")


def only_on_cuda():
    def has(entry, key):
        return re.search(rf"^    (\w+, )*{key}\b", entry, re.MULTILINE)

    entries = stock_operators().items()
    return [name for name, it in entries if has(it, "CUDA") and not has(it, r"(CPU|Composite\w+)")]


def any_value(argument):
    tensor = torch.ones(2, 2, device="cuda")
    known = {"Tensor": tensor, "List[Tensor]": [tensor], "List[bool]": [True] * (argument.N or 1)}
    known |= {"List[int]": [1] * (argument.N or 1), "bool": False, "str": "", "float": 1.0}
    return None if str(argument.type).startswith("Optional") else known.get(str(argument.type), 1)


def test_an_operator_with_only_a_cuda_kernel_has_a_stand_in_or_is_refused_by_name():
    names = only_on_cuda()
    # `record_stream` is the streams' business, and the other has no tensor to name a GPU.
    rest = set(names) - set(STAND_INS) - {"aten::record_stream", "aten::_cudnn_init_dropout_state"}

    def program(rank):
        refused = set()
        for name in sorted(rest):
            func = overload(name)
            try:
                func(**{it.name: any_value(it) for it in func._schema.arguments})
            except UnsupportedError as error:
                refused |= {name} if name.partition(".")[0] in str(error) else set()
        assert refused == rest

    assert len(names) > 50
    assert {
        name for name in rest if re.search("attention|mem_eff", name)
    } == ATTENTION_WITHOUT_A_STAND_IN
    result = run(program, 1, gpus=1)
    assert verdict(result)[:2] == ("undecided", "unsupported")
    assert result.ranks[0].status == "finished", str(result)


def test_a_missing_kernel_in_a_backward_pass_is_refused_too():
    class Backward(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, x: torch._cslt_compress(x))

    def program(rank):
        Backward.apply(torch.ones(2, 2, device="cuda", requires_grad=True)).sum().backward()

    assert verdict(run(program, 1, gpus=1))[:2] == ("undecided", "unsupported")


def test_an_error_that_cuda_raises_too_stays_the_programs():
    def program():
        x = torch.eye(3, device="cuda")
        return [
            error_of(x.long().softmax, 0),
            error_of(torch.linalg.cholesky, x.half()),
            error_of(x.half().bitwise_not),
            error_of(x.to_sparse().cumsum, 0),
            error_of(torch.fft.rfft, x.half()),
            error_of(torch.nn.functional.avg_pool3d, x.half().cpu()[None, None], 1),
        ]

    words = "'Long'", "'Half'", "'Half'", "Could not run", "powers of two", "'Half'"
    for word, error in zip(words, alone(program), strict=True):
        assert word in error


def test_a_dtype_of_which_torch_records_nothing_is_refused_by_name():
    def program(rank):
        torch.ones(2, device="cuda").to(torch.float8_e4m3fn).cumsum(0)

    result = run(program, 1, gpus=1)
    assert verdict(result)[:2] == ("undecided", "unsupported")
    assert "aten::cumsum with Float8_e4m3fn elements" in " ".join(str(result).split())


def test_a_narrow_dtype_works_in_place_and_into_out():
    def program():
        x, out = torch.ones(2, dtype=torch.complex32, device="cuda"), torch.empty(0).cuda().chalf()
        assert x.exp_() is x
        assert torch.log(x, out=out) is out
        return x.cfloat().tolist(), out.cfloat().tolist(), x.angle().dtype

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        powers, logarithms, dtype = alone(program)
    assert [*powers, *logarithms] == pytest.approx([2.718, 2.718, 1, 1], abs=2e-3)
    assert dtype is torch.float16


def samples(info, dtype):
    """They are made before the run, since some are made with operators that the CPU lacks."""
    found = []
    error_of(found.extend, itertools.islice(info.sample_inputs("cpu", dtype), 3))
    return [(it.input, it.args, it.kwargs) for it in found]


def attempt(info, sample, move):
    input, args, kwargs = tree_map_only(torch.Tensor, move, sample)
    try:
        return [it for it in tree_leaves(info(input, *args, **kwargs)) if torch.is_tensor(it)]
    except (RuntimeError, TypeError, ValueError) as error:
        return error


def is_for_a_dtype(outcome):
    texts = "not implemented for|Unsupported dtype|doesn't support tensors|does not support complex"
    return isinstance(outcome, Exception) and bool(re.search(texts, str(outcome)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_each_operator_has_the_dtypes_that_opinfo_gives_it_on_cuda():
    from torch.testing._internal.common_methods_invocations import op_db

    cases = [
        (info, dtype, dtype in info.supported_dtypes("cuda"), sample)
        for info in op_db
        if "jiterator" not in info.name
        for dtype in (info.supported_dtypes("cuda") | HALVES) - info.supported_dtypes("cpu")
        for sample in samples(info, dtype)
    ]

    def program():
        wrong, computed = set(), 0
        for info, dtype, has_it, sample in cases:
            on_cpu = attempt(info, sample, torch.clone)
            if not is_for_a_dtype(on_cpu):
                continue
            found = attempt(info, sample, torch.Tensor.cuda)
            if is_for_a_dtype(found) == has_it:
                wrong.add((info.name, str(dtype), str(found)[:80]))
            elif isinstance(found, list) and "rrelu" not in info.name:  # which is random
                expected = attempt(info, sample, functools.partial(widened, dtype))
                if is_for_a_dtype(expected):
                    continue
                for got, wanted in zip(found, expected, strict=True):
                    pair = [widened(it.dtype, it) for it in (got.cpu(), wanted.to(got.dtype))]
                    torch.testing.assert_close(
                        *pair, rtol=0.02, atol=0.02, equal_nan=True, msg=f"{info.name}, {dtype}"
                    )
                    computed += 1
        return sorted(wrong), computed

    wrong, computed = alone(program, wall_limit=600)
    assert wrong == []
    assert computed > 150


def widened(dtype, tensor):
    return (
        tensor.to(torch.cfloat if dtype.is_complex else torch.float)
        if tensor.dtype is dtype
        else tensor
    )
