"""Runs a script, and saves its rank's Gloo dump as docs/flight-recorder.md advises."""

import atexit
import os
import runpy
import signal
import sys
from pathlib import Path

from torch._C._distributed_c10d import _dump_fr_trace

script, folder = sys.argv[1:]


def save_dump():
    Path(folder, f"rank_{os.environ['RANK']}").write_bytes(_dump_fr_trace(True, True, False))


atexit.register(save_dump)
signal.signal(signal.SIGTERM, lambda *_: (save_dump(), os._exit(1)))
runpy.run_path(script, run_name="__main__")
