"""Running a trial, emulated or on hardware, and checking its expectations."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from dryrank.inputs import tensors
from dryrank.inputs.trials import Trial
from dryrank.report.sentences import render_rank_locations
from dryrank.result import Result
from dryrank.running.silent_runs import showing_progress_on_a_terminal
from emulator.backends import versions
from emulator.backends.registry import traits_of
from emulator.errors import MachineError, Skipped
from emulator.model.job import EntryPoint, Function
from emulator.model.source import Origin, origin
from emulator.model.units import to_seconds
from hwmode.settings import Hardware, torchrun_rank

if TYPE_CHECKING:
    from emulator.kernel.choices import Choices
    from emulator.launch.restarts import Execution
    from emulator.runtime.output import Echo

_AMPLE_TIMEOUT = 5.0  # real seconds; enough for NCCL to connect


def run_trial(
    trial: Trial,
    hardware: Hardware | None = None,
    echo: Echo | None = None,
    choices: Choices | None = None,
) -> Result:
    """`choices` decide the schedule in place of the seed."""
    # Late, so that `import dryrank` and `dryrank --help` stay quick.
    from dryrank.running.expectations import unmet_expectations
    from dryrank.running.results import result_of
    from emulator.launch.interrupts import Interrupted

    trial.skip_unless_for_its_backend()
    with tensors.raised_gc_threshold(trial), showing_progress_on_a_terminal():
        try:
            with _isolating_entry_modules(trial):
                if hardware:
                    execution = _run_on_hardware(trial, hardware, echo)
                else:
                    execution = _emulate(trial, echo, choices)
        except Interrupted as stop:
            heading = "interrupted; this is where the ranks were"
            raise KeyboardInterrupt(render_rank_locations(heading, stop.rank_locations)) from None
        if show_source := getattr(getattr(trial.job.program, "call", None), "show_source", None):
            show_source()
        execution.trace.notices += versions.notices()
        result = result_of(trial, execution)
        unmet = unmet_expectations(trial, result, execution.trace)
        return result if unmet == result.unmet else dataclasses.replace(result, unmet=unmet)


def _run_on_hardware(trial: Trial, hardware: Hardware, echo: Echo | None) -> Execution:
    from hwmode.launch.coordinator import run_for_real

    if trial.job.is_command:
        raise MachineError(
            "hardware mode cannot follow ranks that a command starts; run it without dryrank"
        )
    if trial.job.skips_large_tensors:
        raise Skipped("hardware mode has real tensors, and cannot run a program without data")
    if trial.job.spawning:
        raise MachineError(
            "hardware mode cannot follow ranks that a script starts itself; run it with `python`"
        )
    if torchrun_rank() is None:
        tensors.check_that_tensors_fit(trial)
    if hardware.time_scale is None and trial.loaded is not None:
        hardware = dataclasses.replace(hardware, time_scale=_time_scale_of(trial))
    return run_for_real(trial.job, hardware, echo)


def _time_scale_of(trial: Trial) -> float:
    """A scenario's scale suits its own timeout, and could shrink a shorter one to nothing.

    On a backend that needs GPUs the run may also be slowed down, to leave time for connecting.
    """
    assert trial.loaded is not None
    scenario, timeout = trial.loaded.scenario, trial.job.timeout
    if not timeout:
        return scenario.time_scale
    if (traits := traits_of(trial.job.backend)) and traits.needs_gpus:
        return max(scenario.time_scale, _AMPLE_TIMEOUT / timeout)
    own = to_seconds(scenario.timeout) * scenario.time_scale if scenario.timeout else math.inf
    return max(scenario.time_scale, min(min(own, _AMPLE_TIMEOUT) / timeout, 1))


def _emulate(trial: Trial, echo: Echo | None, choices: Choices | None) -> Execution:
    from emulator.launch.launcher import emulate

    need = None
    if tensors.asks_for_shapes(trial) and (need := tensors.need_for_tensors(trial)) is None:
        execution = emulate(dataclasses.replace(trial.job, without_data=True), echo, choices)
        tensors.free_engine_memory(trial)
        return execution
    tensors.check_that_tensors_fit(trial, need)
    tensors.check_that_ranks_fit(trial.job)
    execution = emulate(trial.job, echo, choices)
    if need:
        execution.trace.notices.append(f"{need}, so this run had them.")
    return execution


@contextlib.contextmanager
def _isolating_entry_modules(trial: Trial) -> Iterator[None]:
    """Imports a scenario's `entry` anew and forgets it after: another may use the same name."""
    program = trial.job.program
    if not (isinstance(program, Function) and isinstance(entry := program.call, EntryPoint)):
        yield
        return
    package = entry.module.partition(".")[0]
    is_beside = Path(entry.file).is_relative_to(entry.folder) and origin(entry.file) is Origin.USER
    names = [name for name in sys.modules if is_beside and name.partition(".")[0] == package]
    hidden = {name: sys.modules.pop(name) for name in names}
    before = set(sys.modules)
    sys.path.insert(0, entry.folder)  # so that the values that ranks return can be unpickled
    try:
        yield
    finally:
        sys.path.remove(entry.folder)
        for name in sys.modules.keys() - before:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
            if Path(file).is_relative_to(entry.folder) and origin(file) is Origin.USER:
                del sys.modules[name]
        sys.modules.update(hidden)
