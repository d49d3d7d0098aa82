"""Every check, the most valuable first."""

from tests.gpu.check import DECLARED
from tests.gpu.checks import connecting, failures, memory, operations, order, streams, watchdog

__all__ = ["connecting", "failures", "memory", "operations", "order", "streams", "watchdog"]

# Among equals, those of one rank come first: they are quick, and need no working NCCL.
CHECKS = {it.name: it for it in sorted(DECLARED, key=lambda it: (it.worth, it.world > 1))}
