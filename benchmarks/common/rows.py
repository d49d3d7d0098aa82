"""Timing contenders side by side, and holding the ratios to their targets."""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple


class Row(NamedTuple):
    what: str
    figure: float
    least: float | None = None
    most: float | None = None


def seconds(run):
    """A contender that times itself returns a float."""
    start = time.perf_counter()
    own = run()
    return own if isinstance(own, float) else time.perf_counter() - start


def medians(rounds, *contenders):
    """They take turns, so that a busy spell of the machine hits all alike."""
    times = [[seconds(run) for run in contenders] for _ in range(rounds)]
    return [statistics.median(own) for own in zip(*times, strict=True)]


def fresh(function, *arguments):
    """Calls it in a new interpreter, whose memory no earlier run has used."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def against(own, other):
    return f"{own * 1000:,.1f} against {other * 1000:,.1f} ms"


def report(*measures):
    """Runs the measures that the command names, or all. Each yields rows."""
    by_name = {measure.__name__: measure for measure in measures}
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("--only", choices=by_name, action="append", help="may repeat")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    has_missed = False
    for name in parser.parse_args().only or by_name:
        for what, figure, least, most in by_name[name]():
            is_met = (least is None or figure >= least) and (most is None or figure <= most)
            target = f"at least {least}" if least else f"at most {most:,}" if most else ""
            print(f"{what:88}{figure:9,.2f}  {target}{'' if is_met else '  MISSED'}", flush=True)
            has_missed |= not is_met
    sys.exit(has_missed)
