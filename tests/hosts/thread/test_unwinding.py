import _thread
import sys
import threading

from emulator.hosts.thread import unwinding


def test_a_frame_guard_may_be_freed_where_no_python_frame_is_left(monkeypatch):
    complaints, freed = [], threading.Lock()
    monkeypatch.setattr(sys, "unraisablehook", complaints.append)

    class Last:
        def __del__(self):
            freed.release()

    freed.acquire()
    held = [Last(), unwinding._FrameGuard.of(sys._getframe(), 0)]  # a list is cleared from its end
    _thread.start_new_thread(held.clear, ())
    assert freed.acquire(timeout=30)
    assert complaints == []
