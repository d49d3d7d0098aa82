"""The hook that `ProcessGroupNCCL` calls for each Work that has ended."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from emulator.c10d.works.work import OP_TYPES
from emulator.client.blocking import Blocking
from emulator.client.stream_groups import StreamGroup
from emulator.client.stream_ops import StreamHandle, StreamOp, time_on_the_gpu
from emulator.comm.protocol import Completion, Notice
from emulator.cuda.devices import call_in_gpu_mode
from emulator.model.units import to_seconds


@dataclass(frozen=True)
class WorkInfo:
    """torch's class of this name cannot be made from Python."""

    op_type: Any
    seq: int
    time_started: datetime
    time_finished: datetime
    active_duration: timedelta


class CompletionHook:
    """It runs where the callbacks of futures do: when the rank next hears from the engine."""

    def __init__(self, group: StreamGroup, hook: Callable[[WorkInfo], object]) -> None:
        self._group, self._client, self._hook = group, group.client, hook
        self._due: dict[int, WorkInfo] = {}

    def watch(self, handle: StreamHandle) -> None:
        for op in handle.ops:
            op.on_end.append(functools.partial(self._note_an_end, handle.ops, handle.op_type))

    def _note_an_end(self, ops: Sequence[StreamOp], op_type: str) -> None:
        """The GPUs may be going on without the host here, and the hook may block."""
        if (duration := time_on_the_gpu(ops)) is None or any(op.error for op in ops):
            return
        number = self._client.new_op(self)
        self._due[number] = WorkInfo(
            OP_TYPES.__members__[op_type],
            ops[0].number,
            self._date(ops[0].posted or 0),
            self._date(max(op.ended or 0 for op in ops)),
            timedelta(seconds=to_seconds(duration)),
        )
        self._client.undelivered.append(Completion(number))

    def _date(self, time: int) -> datetime:
        return datetime.fromtimestamp(to_seconds(self._client.job.resources.clocks.wall + time))

    def complete(self, completion: Completion) -> Blocking[None]:
        try:
            call_in_gpu_mode(self._hook, self._due.pop(completion.op))
        except Exception as error:  # torch's thread catches it, and aborts the communicators
            self._group.abort_reason = reason = (
                f"Caught exception on rank {self._group.position} while running onCompletion hook "
                f"for ProcessGroupNCCL: {type(error).__name__}: {error}. "
                "Aborting all communicators."
            )
            self._client.tell(Notice(reason))
            yield from self._group.abort()
