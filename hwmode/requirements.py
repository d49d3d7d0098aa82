"""Messages for a backend or GPUs that a run needs and this machine does not have."""

from __future__ import annotations

from collections.abc import Sequence

from emulator.backends import versions
from emulator.diagnosis import wording


def missing_backend(backend: str, available: Sequence[str], version: str) -> str | None:
    if backend in available:
        return None
    hint = {"nccl": "it needs a CUDA build", "ucc": "PyPI's builds lack it, NVIDIA's have it"}
    library = versions.library_of(backend)
    because = f": {hint[library]}" if library in hint and library not in available else ""
    return f"torch {version} has no {backend} backend{because}"


def missing_gpus(backend: str, ranks: int, gpus: int, where: str = "this machine") -> str:
    needs = f"{wording.count(ranks, 'rank')} on {backend} need{'s' * (ranks == 1)} as many GPUs"
    remedy = "; --share-gpus puts several ranks on one" * (gpus > 0)
    return f"{needs}, and {where} has {gpus or 'none'}{remedy}"
