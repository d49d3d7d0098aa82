"""A scenario's steps and groups, as the function that every rank runs. It needs no torch yet."""

from __future__ import annotations

import linecache
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from emulator.scenario.mesh import Mesh
from emulator.scenario.steps import Step
from emulator.steps.compiled import CompiledProgram, CompiledStep


@dataclass(frozen=True)
class Program:
    steps: Sequence[Step]
    groups: Mapping[str, tuple[int, ...]]
    timeout: int | None
    file: str
    source: Sequence[str]
    mesh: Mesh = field(default_factory=Mesh)

    def show_source(self) -> None:
        """Tracebacks and reports could not read a file in UTF-16, or steps from Python."""
        linecache.cache[self.file] = (0, None, [f"{line}\n" for line in self.source], self.file)

    def compile(self) -> CompiledProgram:
        self.show_source()
        steps = [CompiledStep(step, self.file) for step in self.steps]
        return CompiledProgram(steps, self.groups, self.mesh, self.timeout)

    def __call__(self, rank: int, store: Any) -> dict[str, object]:
        from emulator.steps.with_data.interpreter import run_with_data

        return run_with_data(self.compile(), rank, store)
