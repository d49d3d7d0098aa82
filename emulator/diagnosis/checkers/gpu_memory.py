"""Explains a rank's running out of GPU memory, and finds ranks that fill each other's GPUs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from emulator.diagnosis import wording
from emulator.diagnosis.findings import Finding, fold, group_by, partition
from emulator.model.gpu_memory import BLOCK, GpuMemoryUse, size_text
from emulator.model.source import CallSite, ErrorInfo, Shortage
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import PARENT

OUT_OF_MEMORY_ADVICE = (
    "Free what is no longer needed, such as losses kept with their graphs, or use a smaller "
    "batch, activation checkpointing or sharding."
)


def is_out_of_memory(error: ErrorInfo) -> bool:
    """A real GPU's error has no `shortage`, and is known by its text."""
    is_real = error.message.startswith("CUDA out of memory. Tried to allocate")
    return error.type == "OutOfMemoryError" and (error.shortage is not None or is_real)


def describe_shortage(shortage: Shortage) -> str:
    wanted, used, peak, limit = map(size_text, shortage[:4])
    return f"{wanted} more did not fit beside {used}, with a peak of {peak} and a limit of {limit}"


def holders_of(errors: Mapping[int, ErrorInfo]) -> Iterator[tuple[int, str, CallSite]]:
    """Yields a finding's entries, which say what held each rank's memory."""
    for rank, error in sorted(errors.items()):
        if (shortage := error.shortage) is None:
            continue
        for nbytes, storages, frames in shortage.holders:
            tensors = wording.count(storages, "tensor")
            text = f"held {size_text(nbytes)} in {tensors}{' from' if frames else ''}"
            yield rank, text, CallSite(frames)
        if rest := shortage.used - sum(holder.nbytes for holder in shortage.holders):
            yield rank, f"held {size_text(rest)} in other tensors", CallSite()


def find_filled_gpus(trace: Trace) -> Iterator[Finding]:
    """Finds a rank that has chosen its GPUs, and also keeps tensors on one that another chose.

    A single block is overlooked, since torch itself makes such scalars.
    """
    uses = [(rank, use) for (rank, _), use in trace.gpu_memory.items() if rank != PARENT]
    by_rank = group_by(uses, lambda entry: entry[0])
    owners = group_by(
        (entry for entry in uses if _is_at_home(entry[1], [use for _, use in by_rank[entry[0]]])),
        lambda entry: (entry[1].node, entry[1].gpu),
    )
    strays = [
        (rank, use)
        for rank, use in sorted(uses)
        if use.frames and not use.is_claimed and (use.node, use.gpu) in owners
        if any(own.is_claimed for _, own in by_rank[rank])
    ]
    for at_a_line in partition(strays, lambda entry: entry[1].frames[:1]):
        ranks = sorted({rank for rank, _ in at_a_line})
        victims = {rank for _, use in at_a_line for rank, _ in owners[use.node, use.gpu]}
        gpus = f"the GPU{'s' if len(victims) > 1 else ''} of {wording.ranks(victims)}"
        yield Finding(
            "wrong-gpu",
            wording.with_subject(ranks, f"take[s] memory on {gpus}"),
            fold(
                (rank, f"put[s] up to {size_text(use.peak)} on GPU {use.gpu}", CallSite(use.frames))
                for rank, use in at_a_line
            ),
            "Each such rank also costs that GPU a CUDA context of several hundred MiB. Give "
            "torch.load a map_location, send other ranks CPU tensors within objects, and call "
            "torch.cuda.set_device before the first tensor is made.",
            tuple(ranks),
            trace.duration,
        )


def _is_at_home(use: GpuMemoryUse, of_rank: list[GpuMemoryUse]) -> bool:
    """A rank may name one GPU, even make a barrier there, and keep its tensors on others."""
    is_elsewhere = use.peak <= BLOCK and any(other.peak > BLOCK for other in of_rank)
    return use.is_claimed and not is_elsewhere
