"""nccl2 and its lazy variant on shapes: connected when made, and split from the default group."""

from __future__ import annotations

from emulator.backends.nccl import nccl2
from emulator.backends.nccl import rules as nccl
from emulator.comm.protocol import Communicator, Completion, Connect
from emulator.model.job import MOST_GPUS
from emulator.shapes.calls import Invocation
from emulator.shapes.nccl import Nccl
from emulator.shapes.player import Play, Raised
from emulator.shapes.streamed import WHOLE_GROUP


class Nccl2(Nccl):
    __slots__ = ("_gave_up_at", "_splits")
    watch: nccl.WatchdogSettings

    def join(self, split: tuple[int, int] | None = None) -> Play[None]:
        self._gave_up_at: int | None = None  # when a wait timed out
        self._splits = 0
        yield from super().join(split)
        lane = WHOLE_GROUP._replace(uses_the_store=split is None)
        yield from self._meet(lane)
        self._connected = (WHOLE_GROUP,)

    def split(self) -> Play[tuple[int, int]]:
        """Every member takes part, in the new group or not."""
        yield from self._check_the_communicator()
        self._splits += 1
        yield from self._meet(Communicator(f"0/split {self._splits}", uses_the_store=False))
        return self.id, self._splits

    def _meet(self, lane: Communicator) -> Play[None]:
        player = self.player
        yield from player.ask(Connect(self.id, (lane,), self._gpu(), player.site, self.timeout))

    def _gpu(self) -> int:
        node, local = self.player.job.place(self.player.index)
        return node * MOST_GPUS + local % self.player.job.gpus

    def _where(self, call: Invocation) -> int:
        return self._gpu()

    def connecting_timeout(self) -> int:
        return self.timeout

    def _private_peer(self, call: Invocation) -> int | None:
        return None

    def _has_timed_out(self) -> bool:
        return self.id in self.player.timed_out or self._gave_up_at is not None

    def warm_up(self, call: Invocation) -> Play[None]:
        yield from () if self._has_timed_out() else super().warm_up(call)

    def _note_an_abort(self, ending: Completion) -> Play[None]:
        if self._has_timed_out():
            self.key = None
        yield from ()

    def _check_the_communicator(self) -> Play[None]:
        if self._is_aborted:
            raise Raised("RuntimeError", nccl2.GROUP_ABORTED)
        if self._has_timed_out():
            yield from self._wait_to_be_aborted()
            raise Raised("RuntimeError", nccl2.GROUP_TIMED_OUT)

    def after_a_failed_wait(self) -> Play[None]:
        if not (self._is_aborted or self._has_timed_out()):
            self._gave_up_at, self.key = self.player.now, None
        yield from ()

    def _wait_to_be_aborted(self) -> Play[None]:
        if pause := self.watch.time_to_abort:
            yield from self.player.sleep(pause)

    def abort(self) -> Play[None]:
        gave_up_at = self._gave_up_at
        is_seen = gave_up_at is not None and self.player.now >= self.watch.next_look(gave_up_at)
        if (self.id in self.player.timed_out or is_seen) and not self._is_aborted:
            yield from self._wait_to_be_aborted()
        yield from super().abort()

    def shut_down(self) -> Play[None]:
        return self.abort() if self._has_timed_out() else super().shut_down()


class NcclLazy(Nccl2):
    __slots__ = ()

    def _private_peer(self, call: Invocation) -> int | None:
        return call.peer
