import os
import subprocess
import sys
import traceback

import pytest

from emulator.model.source import Origin, origin
from tests.running import values


@pytest.mark.skipif(sys.version_info < (3, 11), reason="a bare `raise` restores the old traceback")
@pytest.mark.parametrize("call", ["open(path)", "os.stat(path)", "subprocess.Popen([path])"])
def test_a_traceback_that_the_program_prints_has_no_frame_of_dryranks(call, tmp_path):
    def program(rank):
        try:
            eval(call, {"os": os, "subprocess": subprocess, "path": tmp_path / "missing"})
        except FileNotFoundError as error:
            return [frame.filename for frame in traceback.extract_tb(error.__traceback__)]

    (files,) = values(program, 1)
    assert files[:2] == [__file__, "<string>"]
    assert Origin.DRYRANK not in map(origin, files)
