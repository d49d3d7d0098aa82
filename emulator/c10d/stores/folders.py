"""A FileStore waits for its folder, which another process may be about to make."""

from __future__ import annotations

import os
import time

from emulator.backends.stores import StoreKind, real_timeout
from emulator.c10d.stores import outside
from emulator.comm.protocol import External, ExternalKind
from emulator.model.units import MILLISECOND, SECOND, to_seconds
from emulator.runtime.current_rank import own_rank
from emulator.runtime.externals import ExternalWaits

_RETRY_INTERVAL = 10 * MILLISECOND


def wait_for_folder(path: str, timeout: int) -> None:
    """The tries get rarer, so that a long wait is cheap and ends at most 1% late."""
    waited, limit = 0, real_timeout(StoreKind.FILE, timeout) or 0
    while waited < limit and _is_missing(folder := os.path.dirname(os.path.realpath(path))):
        pause = min(max(_RETRY_INTERVAL, waited // 100), SECOND, limit - waited)
        if outside.is_outside():
            time.sleep(to_seconds(pause))
        else:
            waits = own_rank("opening a store").thread.part(ExternalWaits)
            waits.record_miss(External(ExternalKind.PATH, folder), counts_immediately=True)
            waits.sleep(pause)
        waited += pause


def _is_missing(folder: str) -> bool:
    try:
        os.stat(folder)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False
