"""Small operators that CUDA has in more forms than the CPU."""

import torch

from tests.cuda.operators.references import alone, compare_with_references, random
from tests.running import error_of


def test_histc_counts_integers_in_their_own_dtype():
    def program():
        chosen = torch.tensor([0, 1, 1, 3, 4, -1, 9], dtype=torch.int32, device="cuda")
        large = torch.tensor([2**53, 2**53 + 1, 2**53 + 1], device="cuda")
        out = torch.empty(0, dtype=torch.int32, device="cuda")
        counts = [chosen.histc(4, 0, 4), chosen.histc(2), large.histc(2), chosen[:1].histc(3)]
        counts += [torch.histc(chosen, 4, 0, 3, out=out), chosen[:0].histc(2, 0, 1)]
        assert [it.dtype for it in counts[1:3]] == [torch.int32, torch.int64]
        errors = error_of(chosen.histc, 2, 3, 1), error_of(chosen.cpu().histc)
        return [it.tolist() for it in counts], errors

    counts, errors = alone(program)
    assert counts == [[1, 2, 0, 2], [5, 2], [1, 2], [0, 1, 0], [1, 2, 0, 1], [0, 0]]
    assert errors[0] == "RuntimeError: max must be larger than min"
    assert "not implemented for 'Int'" in errors[1]


def test_softmax_widens_and_narrow_dtypes_have_gradients():
    def half(func, reference=None, shape=(2, 4, 4, 4)):
        return lambda: ([random(*shape, dtype=torch.float16)], func, reference or func)

    compare_with_references(
        {
            "softmax": half(lambda x: torch._softmax(x, 1, True), lambda x: x.softmax(1)),
            "log": half(lambda x: torch._log_softmax(x, 1, True), lambda x: x.log_softmax(1)),
            "pooling": half(lambda x: torch.nn.functional.avg_pool3d(x, 2)),
            "a transform": half(lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * 2)),
        }
    )


def test_nansum_skips_complex_nans():
    def program():
        x = torch.tensor([[1j, 2], [complex(1, torch.nan), 3]], device="cuda")
        return x.nansum().item(), x.nansum(0, keepdim=True).tolist()

    assert alone(program) == (5 + 1j, [[1j, 5]])


def test_fused_dropout_scales_what_it_keeps():
    def program():
        x = torch.ones(4000, device="cuda", requires_grad=True)
        output, mask = torch._fused_dropout(x, 0.25)
        output.sum().backward()
        assert torch.equal(output, mask * 4.0)
        assert torch.equal(x.grad, output)
        return mask.sum().item()

    assert 900 < alone(program) < 1100
