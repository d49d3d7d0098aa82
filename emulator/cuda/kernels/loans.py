"""Keeping a tensor's memory for deferred work, without keeping the tensor.

A real kernel holds only an address. The program may meanwhile free the tensor or resize its
storage, as FSDP does, and the GPU's memory count and the race detector must see that at once.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from emulator.cuda import marks
from emulator.cuda.devices import Gpus
from emulator.cuda.placement import storage_device, update_allocation_size
from emulator.cuda.races import track

_TAG = "dryrank_loan"
_swap: Any = getattr(torch.UntypedStorage, "_swap_data_ptr_", None)  # since torch 2.12


def _empty_storage() -> torch.UntypedStorage:
    return torch.UntypedStorage(device="cpu")


class _Loan:
    """Owns a storage's memory, while the storage has a view of it that cannot be resized.

    Where the memory can't be moved, it has a view instead, which keeps the storage alive.
    """

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._lender = weakref.ref(storage)
        self.is_owner = bool(_swap and storage.resizable() and not storage.is_shared())
        if self.is_owner:
            self.memory = _empty_storage()
            _swap(self.memory, storage)
            _swap(storage, self.memory[:])
        else:
            self.memory, self.kept = storage[:], storage
            _keeping.add(self)

    def is_from(self, storage: torch.UntypedStorage | None) -> bool:
        return storage is not None and storage.data_ptr() == self.memory.data_ptr()

    def __del__(self) -> None:
        if self.is_owner and self.is_from(storage := self._lender()):
            _swap(storage, _empty_storage())
            _swap(storage, self.memory)


_keeping: weakref.WeakSet[_Loan] = weakref.WeakSet()


def free_dropped_storages() -> None:
    """Counts a storage as freed once only its Python object and a loan's view refer to it."""
    for loan in list(_keeping) if _keeping else ():
        if torch._C._storage_Use_Count(loan.kept._cdata) <= 2:
            _keeping.remove(loan)
            update_allocation_size(loan.kept, 0)
            track(loan.kept, None)


def _loan_of(storage: torch.UntypedStorage) -> _Loan | None:
    reference = vars(storage).get(_TAG)
    loan: _Loan | None = reference and reference()
    return loan if loan and loan.is_from(storage) else None


def borrow(tensor: Tensor) -> Tensor:
    """Returns a plain tensor on the same memory. torch's modes must be switched off."""
    if not (storage := tensor.untyped_storage()).nbytes():
        return tensor.new_empty(0).set_(_empty_storage()).resize_(tensor.shape)
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    if marks.mark_of(storage).is_absent:
        return alias.set_(marks.alias_of_absent(storage), *layout)
    if not (loan := _loan_of(storage)):
        loan = _Loan(storage)
        vars(storage)[_TAG] = weakref.ref(loan)
        marks.share_mark(storage, loan.memory)
    alias.set_(loan.memory, *layout)
    if tensor.is_conj() or tensor.is_neg():
        torch._C._set_conj(alias, tensor.is_conj())
        torch._C._set_neg(alias, tensor.is_neg())
    vars(alias)[_TAG] = loan
    return alias


def prepare_to_resize(gpus: Gpus, storage: torch.UntypedStorage, size: int) -> None:
    """Memory that is freed stays with its borrowers. Otherwise its values must be there to copy."""
    if (index := storage_device(storage)) is not None:
        gpus.memory(index).check_room(size - storage.nbytes())
    if (loan := _loan_of(storage)) is None:
        return
    if size or not loan.is_owner:
        del loan
        gpus.wait_for_values()
        if (loan := _loan_of(storage)) is None or not loan.is_owner:
            return
    _swap(storage, _empty_storage())
    if size:  # an operation that no stream waits for still has it
        _swap(storage, loan.memory.clone())
