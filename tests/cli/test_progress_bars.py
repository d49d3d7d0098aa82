import math
import os
import pty
import subprocess
import sys
import threading

import pytest

from dryrank.cli.progress_bars import exploration_bar, status_line

ERASE_LINE = "\x1b[2K"


@pytest.fixture
def terminal(monkeypatch):
    """Gives a terminal's stream, and a function that returns what it has been sent."""
    monkeypatch.setenv("TERM", "xterm")
    reader, writer = pty.openpty()
    with open(writer, "w", encoding="utf-8") as stream:

        def shown():
            print("END", file=stream, flush=True)
            data = b""
            while b"END" not in data:
                data += os.read(reader, 1 << 16)
            return data.decode().partition("END")[0]

        yield stream, shown
    os.close(reader)


def test_a_status_line_is_plain_text_on_one_line_and_is_erased(terminal, monkeypatch):
    stream, shown = terminal
    monkeypatch.setattr(sys, "stdout", stream)
    threads = threading.active_count()
    with status_line("[1/2] running     [bold]\x1b[2J:smile:" + "x" * 500):
        assert (sys.stdout, threading.active_count()) == (stream, threads)
        text = shown()
    assert "[1/2] running     [bold]\\x1b[2J:smile:" in text
    assert "\n" not in text
    assert shown().endswith(ERASE_LINE)


def test_the_exploration_bar_shows_each_stage_and_is_erased(terminal, monkeypatch):
    stream, shown = terminal
    monkeypatch.setattr(sys, "stderr", stream)
    with exploration_bar(budget=None) as update:
        update(1200, 2400, "exploring")
        update(1201, math.inf, "shrinking")
    text = shown()
    assert "1,200/2,400 runs" in text
    assert "1,201 runs" in text
    assert text.endswith(ERASE_LINE)


UNUSED_IMPORTS = """
import sys, dryrank
dryrank.run("all/a.yaml")
from dryrank.cli.main import main
assert main(["run", "all"]) == main(["explore", "--workers=1", "--runs=1", "all/a.yaml"]) == 0
assert not {"rich", "jinja2", "dryrank.report.schema"} & sys.modules.keys()
"""


def test_a_run_imports_no_renderer_that_it_does_not_use(script):
    script("world: 2\ndata: false\nsteps: [barrier]\n", "all/a.yaml")
    subprocess.run([sys.executable, "-c", UNUSED_IMPORTS], check=True, capture_output=True)
