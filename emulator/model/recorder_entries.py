"""The entries of torch's Flight Recorder, apart from their state, which a call's record has."""

from __future__ import annotations

from typing import NamedTuple

from emulator.model.operations import Shape

RING = 2000  # how many entries a recorder holds by default
BATCH_END = "coalesced"
DEFAULT_DESCRIPTION = "default_pg"
NO_DESCRIPTION = "undefined"


class EntryForm(NamedTuple):
    """How an entry describes its operation."""

    name: str
    inputs: tuple[Shape, ...] = ()
    outputs: tuple[Shape, ...] = ()
    input_dtypes: tuple[str, ...] = ()
    output_dtypes: tuple[str, ...] = ()

    @classmethod
    def of_dtype(
        cls, name: str, inputs: tuple[Shape, ...], outputs: tuple[Shape, ...], dtype: str
    ) -> EntryForm:
        return cls(name, inputs, outputs, (dtype,) * len(inputs), (dtype,) * len(outputs))


class Entry(NamedTuple):
    record_id: int
    pg_id: int
    process_group: tuple[str, str]  # its name and its description
    collective_seq_id: int
    p2p_seq_id: int
    op_id: int
    is_p2p: bool
    timeout: int
    form: EntryForm
    has_state: bool = True  # in a batch, only the closing entry has
    is_timed: bool = False


class DumpOptions(NamedTuple):
    size: int = RING
    has_entries: bool = True
    has_stacks: bool = True
    is_only_active: bool = False
    library_version: str = ""
    is_fed_by_a_hook: bool = False  # as Gloo's recorder is since torch 2.16


class DumpFile(NamedTuple):
    path: str
    options: DumpOptions
