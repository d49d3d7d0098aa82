"""The state of torch's CPU generator as memory. Its get_state is a tenth of a small collective."""

from __future__ import annotations

from typing import Any

import torch

from emulator.runtime.memory import at_address

_MARK = 0x0123456789ABCDEF
_SEARCHED = 256
# From the seed: the twister, and then a spare normal of each width, with whether there is one.
_LENGTH = 2544
_HAS_A_SPARE_DOUBLE = 2536


class _ByItsMethods:
    """For a torch that lays its generator out in another way."""

    def __init__(self, generator: torch.Generator) -> None:
        self.tobytes, self._set_state = generator.get_state, generator.set_state

    def __setitem__(self, everything: slice, state: torch.Tensor) -> None:
        self._set_state(state)


def _view(generator: Any, offset: int, length: int = _LENGTH) -> memoryview:
    return at_address(generator._cdata + offset, length)


def _find_the_offset() -> int | None:
    """Nothing is written before the state's last byte has been seen to be where it should."""
    probe, copy = torch.Generator().manual_seed(_MARK), torch.Generator()
    offset = _view(probe, 0, _SEARCHED).tobytes().find(_MARK.to_bytes(8, "little"))
    if offset < 0 or (state := _view(probe, offset))[_HAS_A_SPARE_DOUBLE] != 0:
        return None
    for dtype in (torch.float64, torch.float32):
        torch.empty(1, dtype=dtype, device="cpu").normal_(generator=probe)
        if dtype is torch.float64 and state[_HAS_A_SPARE_DOUBLE] != 1:
            return None
    _view(copy, offset)[:] = state
    return offset if torch.equal(probe.get_state(), copy.get_state()) else None


_OFFSET = _find_the_offset()


def state_of(generator: torch.Generator) -> Any:
    """It is saved with `tobytes()`, and restored by assigning that to `[:]`."""
    return _ByItsMethods(generator) if _OFFSET is None else _view(generator, _OFFSET)
