"""Running one function on the emulator and on the real library."""

import dryrank
from tests.running import run


def both_modes(program, world, *args, **options):
    """The emulated result, and the real one."""
    options = {"args": args, "backend": "ucc", **options}
    real = dryrank.run(program, world, hardware=True, deadline=120, **options)
    return run(program, world, gpus=0, wall_limit=120, **options), real
