"""The steps as a function for every rank. Building one needs no torch."""

from __future__ import annotations

import linecache
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from emulator.scenario.mesh import Mesh
from emulator.scenario.steps import Step


@dataclass(frozen=True)
class Program:
    steps: Sequence[Step]
    groups: Mapping[str, tuple[int, ...]]
    timeout: int | None
    file: str
    source: Sequence[str]
    mesh: Mesh = field(default_factory=Mesh)

    def show_source(self) -> None:
        """For tracebacks and reports, which could not read UTF-16, or steps from Python."""
        linecache.cache[self.file] = (0, None, [f"{line}\n" for line in self.source], self.file)

    def __call__(self, rank: int, store: Any) -> dict[str, object]:
        from emulator.steps.interpreter import Interpreter

        self.show_source()
        interpreter = Interpreter(rank, store, self.file, self.timeout)
        return interpreter.run(self.mesh, self.groups, self.steps)
