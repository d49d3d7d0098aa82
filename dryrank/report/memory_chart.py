"""The geometry of the page's chart of memory over time. It is drawn in a box of 1,000 by 100."""

from __future__ import annotations

from typing import NamedTuple

from dryrank.report.profile import label_of
from dryrank.report.records import Profile
from emulator.diagnosis import wording
from emulator.model.gpu_memory import size_text
from emulator.model.units import from_seconds

_MOST_LINES = 6  # the page has as many colours
_WIDTH, _HEIGHT, _TICKS = 1000, 100, 5
_ROOM_ABOVE = 1.08


class Line(NamedTuple):
    label: str
    points: str


class Chart(NamedTuple):
    lines: list[Line]
    top: str  # what the dashed line stands for
    top_y: float
    times: list[str]


def memory_chart(profile: Profile | None) -> Chart | None:
    kinds = [kind for kind in profile.memory if kind.history][:_MOST_LINES] if profile else []
    if not kinds:
        return None
    start = min(kind.history_start for kind in kinds)
    end = max(kind.history_start + len(kind.history) * kind.history_interval for kind in kinds)
    highest, capacity = max(max(kind.history) for kind in kinds), kinds[0].capacity
    # Against the whole GPU, a small model's line would lie flat.
    top, name = (capacity, "capacity") if 3 * highest > capacity else (highest, "peak")
    x_scale, y_scale = _WIDTH / (end - start or 1), _HEIGHT / (max(top, highest, 1) * _ROOM_ABOVE)
    lines = []
    for kind in kinds:
        edges = range(len(kind.history) + 1)
        xs = [(kind.history_start + at * kind.history_interval - start) * x_scale for at in edges]
        ys = [_HEIGHT - used * y_scale for used in kind.history]
        points = (f"{xs[at]:.1f},{y:.1f} {xs[at + 1]:.1f},{y:.1f}" for at, y in enumerate(ys))
        lines.append(Line(f"{label_of(kind)}, peak {size_text(kind.peak)}", " ".join(points)))
    ticks = (start + (end - start) * at / (_TICKS - 1) for at in range(_TICKS))
    times = [wording.duration(from_seconds(time)) for time in ticks]
    return Chart(lines, f"{name} {size_text(top)}", round(_HEIGHT - top * y_scale, 1), times)
