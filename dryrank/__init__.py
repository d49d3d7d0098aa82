"""Run torch.distributed programs in virtual time, and learn why they hang."""

from dryrank.api import run
from dryrank.result import Finding, Location, RankError, RankResult, Result
from dryrank.store_collectives import StoreCollectives
from emulator.errors import InputError, MachineError, UnsupportedError
from emulator.hosts.servers import keep_warm

__all__ = [
    "Finding",
    "InputError",
    "Location",
    "MachineError",
    "RankError",
    "RankResult",
    "Result",
    "StoreCollectives",
    "UnsupportedError",
    "keep_warm",
    "run",
]
