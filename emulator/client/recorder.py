"""Numbering the Flight Recorder's entries for one rank's side of a group on streams."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from emulator.model.calls import CallSpec
from emulator.model.recorder_entries import BATCH_END, Entry, EntryForm


class GroupRecorder:
    def __init__(
        self,
        record_ids: Iterator[int],
        pg_id: int,
        names: tuple[str, str],
        forms_of: Callable[[CallSpec], Sequence[EntryForm]],
    ) -> None:
        """All the rank's groups draw from one `record_ids`."""
        self._record_ids, self._pg_id, self._names = record_ids, pg_id, names
        self._forms_of = forms_of
        self._op_id = 0

    def record(
        self,
        calls: Sequence[CallSpec],
        is_batch: bool,
        seqs: tuple[int, int],
        timeout: int,
        is_timed: bool,
    ) -> list[tuple[Entry, ...]]:
        """Returns the entries for each call of one Work. Only the very last entry has a state.

        `seqs` counts the group's collectives and its messages.
        """

        def entry(form: EntryForm, is_p2p: bool, has_state: bool) -> Entry:
            self._op_id += bool(form.inputs)  # the entry that closes a batch is no operation
            numbers = next(self._record_ids), self._pg_id, self._names, *seqs, self._op_id
            return Entry(*numbers, is_p2p, timeout, form, has_state, is_timed)

        entries = []
        for call in calls:
            forms = self._forms_of(call)
            last = None if is_batch else forms[-1]
            entries.append(tuple([entry(form, call.is_message, form is last) for form in forms]))
        if is_batch:
            entries[-1] += (entry(EntryForm(BATCH_END), is_p2p=False, has_state=True),)
        return entries
