"""How a rank's process ends."""

import os
import select
import sys

import pytest

from emulator.hosts.process.child import close_files
from tests.running import error_of, run


@pytest.mark.skipif(sys.platform != "linux", reason="needs epoll")
def test_closing_the_files_at_exit_spares_what_a_native_event_loop_polls():
    def program(rank):
        before = set(map(int, os.listdir("/dev/fd")))
        os.open(os.devnull, os.O_RDONLY)  # takes the number that the listing had
        epoll, pipe, file = select.epoll(), os.pipe()[0], os.open(__file__, os.O_RDONLY)
        close_files(keep=before)
        return [not error_of(lambda fd=fd: os.fstat(fd)) for fd in (epoll.fileno(), pipe, file)]

    assert run(program, 1, isolation="process").values == [[True, False, False]]
