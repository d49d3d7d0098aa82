"""Messages for a backend or GPUs that a run needs and this machine does not have."""

from __future__ import annotations

from collections.abc import Sequence

from emulator.backends.registry import traits_of
from emulator.backends.ucc.traits import TRAITS as UCC
from emulator.diagnosis import wording
from hwmode.ucc import library


def takes_the_own_group(backend: str | None, available: Sequence[str]) -> bool:
    """Where torch lacks UCC, hardware mode has a group over the library, for CPU tensors."""
    return traits_of(backend) is UCC and backend not in available


def missing_backend(backend: str, available: Sequence[str], version: str) -> str | None:
    if backend in available:
        return None
    message = f"torch {version} has no {backend} backend"
    traits = traits_of(backend)
    if takes_the_own_group(backend, available):
        return (lack := library.lack()) and f"{message}, and {lack}"
    if traits and traits.how_to_get and traits.name not in available:
        return f"{message}: {traits.how_to_get}"
    return message


def missing_gpus(backend: str, ranks: int, gpus: int, where: str = "this machine") -> str:
    verb = "needs" if ranks == 1 else "need"
    needs = f"{wording.count(ranks, 'rank')} on {backend} {verb} as many GPUs"
    remedy = "; --share-gpus puts several ranks on one" if gpus else ""
    return f"{needs}, and {where} has {gpus or 'none'}{remedy}"
