"""Ctrl-C during a run."""

from __future__ import annotations

from emulator.engine.engine import Engine
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import RankLocations


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with where each rank was."""

    def __init__(self, rank_locations: RankLocations) -> None:
        super().__init__()
        self.rank_locations = rank_locations


def run_engine(engine: Engine) -> Trace:
    try:
        return engine.run()
    except KeyboardInterrupt:
        raise Interrupted(engine.rank_locations()) from None
