"""torch's profiler for ranks that are threads.

Kineto has one session for the whole process, and overlapping sessions crash it. torch's legacy
profiler keeps a session for each thread and yields the same events, so ranks get that one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import profiler, profiler_legacy
from torch.autograd.profiler_util import EventList

from emulator.backends.registry import BACKENDS
from emulator.runtime.current_rank import current
from emulator.runtime.patches import Patches

_COLLECTIVE_PREFIXES = tuple(f"{backend.traits.name}:" for backend in BACKENDS)


class _LegacyResults:
    def __init__(self) -> None:
        self.events = profiler_legacy._parse_legacy_records(
            torch.autograd._disable_profiler_legacy()
        )
        for event in self.events:
            if event.name.startswith(_COLLECTIVE_PREFIXES):
                event.name = event.trace_name = event.name.partition("#")[0]
                event.is_async = True

    def save(self, path: str) -> None:
        EventList(self.events).export_chrome_trace(path)


def _in_a_rank(stand_in: Callable[..., Any]) -> Callable[..., Any]:
    def around(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return stand_in(*args, **kwargs) if current() else real(*args, **kwargs)

    return around


def _config(real: Callable[..., Any], /, session: Any, *args: Any, **kwargs: Any) -> Any:
    if current():
        session.profiler_kind = torch.autograd.ProfilerState.CPU
    return real(session, *args, **kwargs)


_STAND_INS = [
    (profiler.profile, "config", _config),
    (profiler.profile, "_parse_kineto_results", _in_a_rank(lambda _, result, **__: result.events)),
    (profiler, "_prepare_profiler", _in_a_rank(lambda *_, **__: None)),
    (profiler, "_disable_profiler", _in_a_rank(_LegacyResults)),
    (torch.autograd, "_add_metadata_json", _in_a_rank(lambda *_: None)),
    (
        profiler,
        "_enable_profiler",
        _in_a_rank(lambda config, *_: torch.autograd._enable_profiler_legacy(config)),
    ),
]


def install(patches: Patches) -> None:
    for owner, name, around in _STAND_INS:
        patches.wrap(owner, name, around)
