"""Random state that differs between ranks and repeats between runs."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from emulator.model.job import Job
from emulator.model.source import Origin, origin
from emulator.runtime.current_rank import driving
from emulator.runtime.patches import Patches
from emulator.runtime.rank import Rank


class Entropy:
    """Replaces the operating system's entropy, where a new generator asks for a seed."""

    def __init__(self, rank: Rank) -> None:
        self.bits = random.Random(rank.job.seed_for("entropy", rank.index)).getrandbits


def seed_global_generators(job: Job, index: int) -> None:
    random.seed(job.seed_for("python", index))
    np.random.seed(job.seed_for("numpy", index))
    torch.default_generator.manual_seed(job.seed_for("torch", index))


def _numpy_bits(real: Callable[[int], int], count: int) -> int:
    rank = driving()
    return rank.part(Entropy).bits(count) if rank else real(count)


def _new_generator(init: Callable[..., None], generator: random.Random, x: Any = None) -> None:
    # The standard library's own generators, as for temporary files' names, must stay random.
    rank = driving() if x is None else None
    if rank and origin(sys._getframe(2).f_code.co_filename) is Origin.USER:
        x = rank.part(Entropy).bits(128)
    init(generator, x)


def install(patches: Patches) -> None:
    patches.wrap(np.random.bit_generator, "randbits", _numpy_bits)
    patches.wrap(random.Random, "__init__", _new_generator)
