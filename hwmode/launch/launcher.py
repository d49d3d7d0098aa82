"""torchrun, in a process that also cleans up after a supervisor that was killed."""

from __future__ import annotations

import os
import traceback

from torch.distributed.run import main as torchrun

from hwmode.launch import process_tree


def main() -> int:
    process_tree.adopt_orphans()
    try:
        torchrun()
    except Exception:
        traceback.print_exc()
        return 1
    finally:
        with process_tree.uninterrupted():
            process_tree.kill_descendants(os.getpid())
    return 0


if __name__ == "__main__":
    os._exit(main())  # unloading torch takes a second
