"""Run torch.distributed programs in virtual time, and learn why they hang."""

from dryrank.api import keep_warm, run
from dryrank.marks import mark
from dryrank.result import FaultResult, Finding, Firing, Location, RankError, RankResult, Result
from emulator.errors import InputError, MachineError, UnsupportedError
from emulator.store_collectives import StoreCollectives
from emulator.trace.marks import Mark

__all__ = [
    "FaultResult",
    "Finding",
    "Firing",
    "InputError",
    "Location",
    "MachineError",
    "Mark",
    "RankError",
    "RankResult",
    "Result",
    "StoreCollectives",
    "UnsupportedError",
    "keep_warm",
    "mark",
    "run",
]
