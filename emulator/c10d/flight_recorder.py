"""The functions of `torch._C._distributed_c10d` that read and reset the Flight Recorders."""

from __future__ import annotations

import functools
import itertools
import os
import pickle
import sys
from collections.abc import Callable

from emulator.backends import versions
from emulator.backends.nccl import rules
from emulator.backends.nccl.traits import TRAITS as NCCL
from emulator.backends.registry import DEFAULT_BACKEND, traits_of
from emulator.comm.protocol import DumpRecorder, ResetRecorder
from emulator.comm.recorder.own_files import as_a_file, write_for_a_rank
from emulator.model.units import MILLISECOND
from emulator.runtime.current_rank import own_rank
from emulator.runtime.rank import Rank

_GLOO = DEFAULT_BACKEND.traits.name
_TIME_TO_DUMP = MILLISECOND  # so that a program which dumps in a loop sees its calls end
_USE = "using the Flight Recorder"


class NcclRecorder:
    """A rank's side of the recorder that its NCCL groups share. The engine keeps the entries."""

    def __init__(self, rank: Rank) -> None:
        self.record_ids = itertools.count()
        self.options = rules.dump_options(os.environ)


def _recorder_of(rank: Rank, backend: str) -> str:
    if (traits := traits_of(backend)) is None or traits.recorder != traits.name:
        rank.refuse(f"the Flight Recorder of the {backend} backend")
    return traits.recorder


def _dump(
    backend: str,
    has_entries: bool | None,
    has_stacks: bool | None,
    is_only_active: bool | None,
    is_json: bool = False,
) -> bytes:
    rank = own_rank(_USE)
    recorder = _recorder_of(rank, backend)
    options = rank.part(NcclRecorder).options._replace(
        has_entries=has_entries is None or has_entries,
        has_stacks=has_stacks is None or has_stacks,
        is_only_active=bool(is_only_active),
    )
    if recorder != NCCL.name:
        options = options._replace(
            library_version="", is_fed_by_a_hook=versions.release() >= (2, 16)
        )
    rank.sleep(_TIME_TO_DUMP)
    dump: bytes = rank.ask(DumpRecorder(recorder, options, is_json))
    return dump


# The names and parameters from here on are torch's.


def _dump_fr_trace(
    includeCollectives: bool | None = None,
    includeStackTraces: bool | None = None,
    onlyActive: bool | None = None,
    backend: str = _GLOO,
) -> bytes:
    return _dump(backend, includeCollectives, includeStackTraces, onlyActive)


def _dump_fr_trace_json(
    includeCollectives: bool | None = None, onlyActive: bool | None = None, backend: str = _GLOO
) -> bytes:
    return _dump(backend, includeCollectives, False, onlyActive, is_json=True)


def _dump_fr_trace_file(
    rank: int,
    includeCollectives: bool | None = None,
    includeStackTraces: bool | None = None,
    onlyActive: bool | None = None,
    backend: str = _GLOO,
) -> None:
    if (path := rules.dump_path(os.environ, rank)) is None:
        own_rank(_USE).refuse("_dump_fr_trace_file without TORCH_FR_DUMP_TEMP_FILE")
    dump = _dump(backend, includeCollectives, bool(includeStackTraces), onlyActive)
    if failure := write_for_a_rank(path, as_a_file(pickle.loads(dump))):
        print(failure, file=sys.stderr)


def _reset_fr_trace(backend: str = _GLOO) -> None:
    rank = own_rank(_USE)
    rank.tell(ResetRecorder(_recorder_of(rank, backend)))


FUNCTIONS: dict[str, Callable[..., object]] = {
    function.__name__: function
    for function in (_dump_fr_trace, _dump_fr_trace_json, _dump_fr_trace_file, _reset_fr_trace)
}
NCCL_FUNCTIONS: dict[str, Callable[..., object]] = {
    "_dump_nccl_trace": functools.partial(_dump_fr_trace, backend=NCCL.name),
    "_dump_nccl_trace_json": functools.partial(_dump_fr_trace_json, backend=NCCL.name),
    "_reset_fr_recording_nccl": functools.partial(_reset_fr_trace, NCCL.name),
}
