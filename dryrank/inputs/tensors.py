"""Whether a scenario's steps get real tensors, and whether those and the ranks fit this machine."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

from dryrank.inputs.trials import Trial
from emulator.errors import MachineError
from emulator.host_memory import host_memory
from emulator.model.gpu_memory import size_text
from emulator.model.job import Isolation, Job

_MAX_RANKS = 8192  # each is a thread or a process
_COPIES_OF_A_TENSOR = 3  # the rank's, the one in flight, and the result
_OBJECTS_PER_RANK = 200
_FEW_RANKS = 16  # for which a look at the machine is not worth its time
_LEAST_FOR_A_PROCESS, _LEAST_WITHOUT_DATA = 12 << 20, 64 << 20


def asks_for_shapes(trial: Trial) -> bool:
    return trial.job.runs_steps and not trial.job.data


def need_for_tensors(trial: Trial) -> str | None:
    """Returns why a trial with `data: false` needs real tensors all the same, if it does."""
    from emulator.steps.without_data import limits

    assert trial.loaded is not None
    need = limits.need_for_tensors(trial.job)
    blocks = [trial.expect, *(trial.expect.ranks or {}).values()] if trial.expect else []
    if need is None and any("values" in block.model_fields_set for block in blocks):
        need = limits.NeedForTensors("`values` under `expect`")
    if need is None and any("peak_memory" in block.model_fields_set for block in blocks):
        need = limits.NeedForTensors("`peak_memory` under `expect`")
    if need is None:
        return None
    place = trial.loaded.file + ("" if need.line is None else f":{need.line}")
    return f"{place}: in spite of `data: false`, {need.what} needs real tensors"


def check_that_tensors_fit(trial: Trial, need: str | None = None) -> None:
    if trial.loaded is None or trial.loaded.scenario.steps is None:
        return
    from emulator.scenario.steps import most_bytes

    world, memory = trial.job.world, host_memory().total
    needed = _COPIES_OF_A_TENSOR * world * most_bytes(trial.loaded.scenario.steps, world)
    if world > _MAX_RANKS:
        cause = f"steps with tensors run on at most {_MAX_RANKS:,} ranks, not {world:,}"
    elif needed > memory:
        cause = (
            f"the steps' tensors need about {needed / 2**30:,.0f} GiB on {world} ranks, and this "
            f"machine has {memory / 2**30:,.0f} GiB"
        )
    else:
        return
    advice = "" if asks_for_shapes(trial) else "; `data: false` emulates them on shapes alone"
    raise MachineError(f"{need}, and {cause}" if need else cause + advice)


def check_that_ranks_fit(job: Job) -> None:
    """Refuses only what cannot fit. The engine stops a run that turns out to need more."""
    if job.isolation is Isolation.THREAD or job.world <= _FEW_RANKS or job.is_command:
        return
    each = _LEAST_WITHOUT_DATA if job.skips_large_tensors else _LEAST_FOR_A_PROCESS
    if job.world * each > (usable := max(host_memory().usable, 0)):
        raise MachineError(
            f"{job.world:,} ranks do not fit this machine: each needs at least {each >> 20} MiB, "
            f"so at most {usable // each:,} fit in the {size_text(usable)} that it has free"
        )


def free_engine_memory(trial: Trial) -> None:
    """Frees a large world's finished engine, so that the diagnosis can use its memory."""
    if trial.job.world > _MAX_RANKS:
        gc.collect()


@contextlib.contextmanager
def raised_gc_threshold(trial: Trial) -> Iterator[None]:
    """Raises the collector's threshold, or a third of a large run goes on finding garbage."""
    young, *older = before = gc.get_threshold()
    if young and asks_for_shapes(trial):
        gc.set_threshold(max(young, _OBJECTS_PER_RANK * trial.job.world), *older)
    try:
        yield
    finally:
        gc.set_threshold(*before)
