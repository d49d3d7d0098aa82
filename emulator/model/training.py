"""Where in its training a rank makes a call: the optimizer step, and the part of the model."""

from __future__ import annotations

from typing import NamedTuple

from emulator.model.source import CallSite


class MissingGradients(NamedTuple):
    """The trainable parameters that a backward pass left without a gradient."""

    names: tuple[str, ...] = ()
    numel: int = 0
    site: CallSite = CallSite()  # of that pass
    stops_ddp: bool = False  # DDP waits for one of them, and so has not reduced all its buckets
    step: int = 0  # the first of the steps in a row that have left out just these


class TrainingContext(NamedTuple):
    step: int = 0  # the optimizer step, from 1; 0 if the rank has no optimizer, or has yet to train
    is_after_step: bool = False  # that step is done, and the next has not begun
    module: str = ""  # the one that runs, or whose parameters FSDP moves
    parameter: str = ""  # the one whose gradient is the call's tensor, or has just been computed
    missing: MissingGradients | None = None  # after the latest backward pass; in FSDP's, its own
    # FSDP's own name for the shards that the call moves, which every member's call must move too.
    shards: str | None = None
