"""A virtual GPU's random numbers.

As in CUDA, the state is a seed and an offset: DTensor and checkpoints read and write those bytes.
Each random operation draws from a CPU generator that is seeded with both.
"""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
import xxhash

from emulator.runtime.current_rank import own_rank

_STATE = struct.Struct("<QQ")
_STEP = 4  # CUDA's offsets are multiples of this
_DEFAULT_SEED = 67280421310721
_CpuGenerator = torch._C.Generator


class Generator(_CpuGenerator):
    """Stands in for `torch.Generator(device="cuda")`."""

    def __new__(cls, index: int) -> Generator:
        return super().__new__(cls)

    def __init__(self, index: int) -> None:
        self._index = index
        self._seed, self._offset = _DEFAULT_SEED, 0

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device("cuda", self._index)

    def manual_seed(self, seed: int) -> Generator:
        self._seed, self._offset = int(seed) % 2**64, 0
        return self

    def seed(self) -> int:
        """Picks a new seed. It derives from the current state, so that runs repeat."""
        return self.manual_seed(self._state_hash())._seed

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> Generator:
        self._offset = offset
        return self

    def get_state(self) -> torch.Tensor:
        state = _STATE.pack(self._seed, self._offset)
        return torch.tensor(list(state), dtype=torch.uint8, device="cpu")

    def set_state(self, new_state: torch.Tensor) -> Generator:
        if new_state.dtype is not torch.uint8:
            raise TypeError("RNG state must be a torch.ByteTensor")
        if new_state.numel() != _STATE.size:
            raise RuntimeError("RNG state is wrong size")
        self._seed, self._offset = _STATE.unpack(bytes(new_state.tolist()))
        return self

    def clone_state(self) -> Generator:
        return Generator(self._index).manual_seed(self._seed).set_offset(self._offset)

    def graphsafe_get_state(self) -> Generator:
        return self.clone_state()

    def graphsafe_set_state(self, state: Any) -> Generator:
        return self.set_state(state.get_state())

    if hasattr(_CpuGenerator, "philox_state"):

        def philox_state(self, increment: int) -> NoReturn:
            what = "Generator.philox_state, which serves a custom CUDA kernel"
            own_rank(what).refuse(what)

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, (self._index,), (self._seed, self._offset)

    def __setstate__(self, state: Any) -> None:
        self._seed, self._offset = state

    def _state_hash(self) -> int:
        return xxhash.xxh3_64_intdigest(_STATE.pack(self._seed, self._offset))

    def take_seed(self) -> int:
        """Returns the seed for one operator, and moves on."""
        seed, self._offset = self._state_hash(), self._offset + _STEP
        return seed


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Lends the CPU's generator to one operator of a GPU."""
    cpu = torch.default_generator
    with torch._C._DisableTorchDispatch():
        saved = cpu.get_state()
    cpu.manual_seed(seed)
    try:
        yield
    finally:
        cpu.set_state(saved)
