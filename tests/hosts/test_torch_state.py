import pytest
import torch

from emulator.hosts.thread import torch_state


def draw(generator):
    kinds = [(1, torch.float64), (1, torch.float32), (700, torch.float32)]
    return [torch.empty(n, dtype=dtype).normal_(generator=generator).tolist() for n, dtype in kinds]


@pytest.mark.parametrize("is_layout_known", [True, False])
def test_a_restored_generator_draws_the_same_again(monkeypatch, is_layout_known):
    if not is_layout_known:
        monkeypatch.setattr(torch_state, "_OFFSET", None)
    generator = torch.Generator().manual_seed(5)
    state = torch_state.state_of(generator)
    draw(generator)  # which leaves spare normals
    saved, expected = state.tobytes(), draw(generator)
    generator.manual_seed(6)
    state[:] = saved
    assert (draw(generator), generator.initial_seed()) == (expected, 5)
