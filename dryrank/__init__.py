"""Run torch.distributed programs in virtual time, and learn why they hang.

PYTEST_DONT_REWRITE
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dryrank.api import cluster_graph, explore, import_dumps, keep_warm, replay, run
    from dryrank.exploration.result import Exploration
    from dryrank.marks import mark
    from dryrank.report.records import (
        FaultResult,
        Finding,
        Firing,
        Location,
        RankError,
        RankResult,
        SweepPoint,
    )
    from dryrank.result import Result
    from emulator.errors import FindingWarning, InputError, MachineError, UnsupportedError
    from emulator.model.trace.marks import Mark
    from emulator.store_collectives import StoreCollectives

__all__ = [
    "Exploration",
    "FaultResult",
    "Finding",
    "FindingWarning",
    "Firing",
    "InputError",
    "Location",
    "MachineError",
    "Mark",
    "RankError",
    "RankResult",
    "Result",
    "StoreCollectives",
    "SweepPoint",
    "UnsupportedError",
    "cluster_graph",
    "explore",
    "import_dumps",
    "keep_warm",
    "mark",
    "replay",
    "run",
]

# pytest imports this package in every project that has it installed, so each name is only
# fetched on first use, from the first of these modules that has it.
_DEFINING_MODULES = (
    "emulator.errors",
    "dryrank.marks",
    "dryrank.report.records",
    "dryrank.result",
    "dryrank.exploration.result",
    "dryrank.api",
    "emulator.store_collectives",
)

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'dryrank' has no attribute {name!r}")
        from dryrank.inputs.name_clash import name_clash

        if message := name_clash():
            raise ImportError(message)
        for module in _DEFINING_MODULES:
            if name in (names := vars(importlib.import_module(module))):
                return globals().setdefault(name, names[name])
        raise AssertionError(f"no module defines {name}")

    def __dir__():
        return sorted({*globals(), *__all__})
