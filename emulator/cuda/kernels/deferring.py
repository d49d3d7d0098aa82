"""Running an operator later, into outputs that the program gets now."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from emulator.cuda.kernels.outlines import Args, Kwargs, NoOutline, Settings, map_tensors
from emulator.cuda.kernels.schemas import Operator
from emulator.cuda.marks import grade_of, raise_grade
from emulator.cuda.placement import no_torch_function, tensors_among

_BYTES_BETWEEN_TRIMS = 128 << 20


@contextlib.contextmanager
def as_a_kernel() -> Iterator[None]:
    """A kernel is out of reach of the host's modes, autograd and autocast."""
    with (
        no_torch_function(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableAutocast(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


class _Heap:
    """A backlog's outputs are freed one by one as it runs, but glibc would keep all their pages."""

    def __init__(self) -> None:
        self._trim, self._written = getattr(ctypes.CDLL(None), "malloc_trim", None), 0

    def note_a_write(self, nbytes: int) -> None:
        self._written += nbytes
        if self._written > _BYTES_BETWEEN_TRIMS and self._trim is not None:
            self._written = 0
            self._trim(0)


_heap = _Heap()


class Kernel(NamedTuple):
    """An operator with its arguments, and the outputs to fill."""

    operator: Operator
    args: Args
    kwargs: Kwargs
    outputs: list[Tensor | None]  # None for a result that is one of the arguments
    settings: Settings

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> Kernel:
        outputs = [None if output is None else change(output) for output in self.outputs]
        args, kwargs = map_tensors(self.args, self.kwargs, change)
        return Kernel(self.operator, args, kwargs, outputs, self.settings)

    def run(self) -> None:
        if (before := Settings.current()) == self.settings:
            return self._run()
        self.settings.restore()
        try:
            return self._run()
        finally:
            before.restore()

    def _run(self) -> None:
        results = tensors_among([self.operator.run(self.args, self.kwargs)])
        for output, result in zip(self.outputs, results, strict=True):
            if output is not None:
                if output.shape != result.shape:
                    raise NoOutline
                output.copy_(result)
                raise_grade(output, grade_of((result,)))
                _heap.note_a_write(output.nbytes)
