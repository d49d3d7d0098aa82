"""Stopping a process at its first system call that must wait for its turn, with ptrace.

That sees every use of a file, whichever library makes it and in whichever language.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import struct
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue

_DETACH, _TO_NEXT_CALL, _SEIZE, _INTERRUPT, _GET_CALL = 17, 24, 0x4206, 0x4207, 0x420E
_MARK_CALLS = 1  # PTRACE_O_TRACESYSGOOD
_AT_A_CALL, _INTERRUPTED = signal.SIGTRAP | 0x80, signal.SIGTRAP | 0x8000  # why it has stopped
_CALL = struct.Struct("B23x7Q")  # ptrace_syscall_info: the phase, the number and the arguments
_LEAVING = 2

_libc = ctypes.CDLL(None)


class Tracer:
    """Only the thread that has attached may steer the process, so each tracer has its own."""

    def __init__(self, pid: int, is_private: Callable[[int, Sequence[int]], bool]) -> None:
        self._pid, self._is_private = pid, is_private
        self._changed = threading.Condition()
        self._is_attached = self._is_released = False
        self._thread: threading.Thread | None = None
        self._call = ctypes.create_string_buffer(_CALL.size)

    def confine(self) -> bool:
        """Returns False if the system does not let this process trace the other."""
        with self._changed:
            self._is_released = False
            if self._is_attached:  # the process has made no call since it was released
                return True
        attached = SimpleQueue[bool]()
        self._thread = threading.Thread(target=self._trace, args=(attached,), daemon=True)
        self._thread.start()
        return attached.get()

    def release(self) -> None:
        with self._changed:
            self._is_released = True
            self._changed.notify()

    def close(self) -> None:
        """Call it after killing the process, and before waiting for that."""
        self.release()
        if self._thread is not None and self._thread.is_alive():
            self._thread.join()

    def _request(self, request: int, address: int = 0, data: int = 0) -> bool:
        arguments = map(ctypes.c_long, (request, self._pid, address, data))
        return bool(_libc.ptrace(*arguments) >= 0)

    def _trace(self, attached: SimpleQueue[bool]) -> None:
        self._is_attached = self._request(_SEIZE, data=_MARK_CALLS) and self._request(_INTERRUPT)
        attached.put(self._is_attached)
        options = os.WEXITED | os.WSTOPPED | os.WNOWAIT  # the exit is left for the parent
        with contextlib.suppress(ChildProcessError):
            while self._is_attached:
                event = os.waitid(os.P_PID, self._pid, options)
                if event is None or event.si_code != os.CLD_TRAPPED:
                    break
                self._continue_from(event.si_status)

    def _continue_from(self, stop: int) -> None:
        may_go_on = stop == _INTERRUPTED or (stop == _AT_A_CALL and self._may_make_call())
        with self._changed:
            self._changed.wait_for(lambda: may_go_on or self._is_released)
            if self._is_released:
                self._is_attached = False
                self._request(_DETACH, data=stop if stop < signal.NSIG else 0)
            else:
                self._request(_TO_NEXT_CALL)

    def _may_make_call(self) -> bool:
        if not self._request(_GET_CALL, _CALL.size, ctypes.addressof(self._call)):
            return False
        phase, number, *args = _CALL.unpack(self._call)
        return phase == _LEAVING or self._is_private(number, args)
