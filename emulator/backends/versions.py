"""The installed torch's version, and the backends' names that it knows. This imports no torch."""

from __future__ import annotations

import functools
import importlib.util
import re
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path

from emulator.backends import registry
from emulator.model.backend_traits import Release

NEWEST_TESTED = 2, 16
NCCL2_BY_DEFAULT_SINCE = 2, 15

LEGACY, NCCL2, LAZY = "nccl-legacy", "nccl2", "nccl-lazy"


def installed() -> str:
    return str(getattr(sys.modules.get("torch"), "__version__", None) or _on_disk())


@functools.cache
def _on_disk() -> str:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:  # steps without data need no torch
        return "{}.{}".format(*NEWEST_TESTED)
    return str(runpy.run_path(str(Path(spec.origin).with_name("version.py")))["__version__"])


def release() -> Release:
    major, minor = re.findall(r"\d+", installed())[:2]
    return int(major), int(minor)


@functools.cache
def overrides(cls: str, method: str) -> bool:
    """Whether a C++ class of c10d has its own method. Only its header says so, short of a call."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return True
    header = Path(spec.origin).parent / f"include/torch/csrc/distributed/c10d/{cls}.hpp"
    return not header.exists() or f" {method}(" in header.read_text()


def lack_of(backend: str | None) -> str | None:
    """Says why the installed torch does not know this name of a backend, or returns None."""
    traits = registry.traits_of(backend)
    alias = next((a for a in traits.aliases if a.name == backend), None) if traits else None
    if traits is None or alias is None:
        return None
    if release() < alias.since:
        reason = "the name came with torch {}.{}".format(*alias.since)
    elif alias.dropped_in and release() >= alias.dropped_in:
        reason = "torch {}.{} dropped it".format(*alias.dropped_in)
    else:
        return None
    return f"torch {installed()} has no backend {backend!r}: {reason}. Use {traits.name!r}"


def implementation_of(backend: str, variables: Mapping[str, str]) -> str:
    """Returns the implementation that torch builds for one of NCCL's names."""
    if backend != "nccl":
        return backend
    default = NCCL2 if release() >= NCCL2_BY_DEFAULT_SINCE else LEGACY
    wanted = {"0": LEGACY, "1": NCCL2}.get(variables.get("TORCH_DIST_USE_NCCL2", ""), default)
    return default if lack_of(wanted) else wanted


def notices() -> list[str]:
    if release() <= NEWEST_TESTED:
        return []
    return [
        "torch {} is newer than any that dryrank was tested with, and may behave in ways that "
        "dryrank does not know. It follows the rules of torch {}.{}.".format(
            installed(), *NEWEST_TESTED
        )
    ]
