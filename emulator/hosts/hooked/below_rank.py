"""What the start-up hook does in a rank's child that has imported torch."""

from __future__ import annotations

import sys

from emulator.c10d.stores import kinds as stores
from emulator.hosts.attached.helper import Candidate
from emulator.hosts.seams import open_seams
from emulator.runtime.patches import Aliases, Patches


def activate(origin: str) -> None:
    """Until the process opens a store, only the classes of stores are replaced."""

    def prepare() -> None:
        patches.close()
        patches.enter_context(open_seams())

    patches = Patches()
    patches.enter_context(Aliases(stores.ALIASES).swapped([vars(sys.modules["__main__"])]))
    Candidate(lambda: origin, prepare).install(patches)
