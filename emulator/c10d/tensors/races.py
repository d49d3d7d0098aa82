"""Catching a program that uses a tensor on the host while an operation is in flight on it.

A torch function mode sees the line that does it. A hash catches the writes that the mode cannot
see, such as those through NumPy.
"""

from __future__ import annotations

import itertools
from _thread import RLock, get_ident
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.utils._device
import xxhash

from emulator.c10d.tensors.operator_uses import OperatorUses
from emulator.c10d.tensors.spans import SpanIndex, has_memory, overlaps, span, tensors_in
from emulator.client.pending_ops import GroupState
from emulator.cuda import marks
from emulator.cuda.tensors.attributes import READ_MEMORY_DIRECTLY
from emulator.model.operations import POINT_TO_POINT, OpKind
from emulator.model.source import CallSite
from emulator.model.trace.rank_events import Hazard
from emulator.runtime import memory
from emulator.runtime.call_sites import capture_site, is_on_stack
from emulator.runtime.function_modes import HiddenMode, modes_lifted
from emulator.runtime.patches import Patches
from emulator.runtime.rank_base import RankBase, any_driving_rank

Tensors = Sequence[torch.Tensor]

_FINISHED_KEPT = 16


class WatchedOp(Protocol):
    """An operation, emulated or real."""

    group: GroupState
    before_done: list[Callable[[], None]]

    @property
    def done(self) -> bool: ...


@dataclass(eq=False)
class Watch:
    """The tensors of one call, from the call until the program waits for it."""

    kind: OpKind
    site: CallSite
    ops: Sequence[WatchedOp]
    inputs: Tensors
    outputs: Tensors
    ends_in_wait: bool = False  # the backend writes the outputs only in wait()
    hashes: Sequence[int] = ()
    activity: int = 0  # the rank's, when the watch began

    @property
    def in_flight(self) -> bool:
        return self.ends_in_wait or not all(op.done for op in self.ops)


def _reads_without_operators(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    is_pickling = name == "untyped_storage" and is_on_stack("/torch/_tensor.py")
    return is_pickling or name in READ_MEMORY_DIRECTLY


def _hash(tensor: torch.Tensor) -> int:
    if marks.is_absent(tensor):
        return 0
    data = memory.raw(tensor) if tensor.is_contiguous() else memory.read([tensor])
    return xxhash.xxh3_64_intdigest(data)


class RaceWatcher(HiddenMode):
    """It is on the mode stack only while the program has operations of its own in flight."""

    def __init__(self, rank: RankBase) -> None:
        self._rank = rank
        self.watches: dict[Watch, int] = {}  # numbered in order
        self._numbers = itertools.count()
        self._inputs, self._outputs = SpanIndex[Watch](), SpanIndex[Watch]()
        self._until_a_sweep = 0
        self._reported: set[Hazard] = set()
        self._threads_in_handler: set[int] = set()
        self._lock = RLock()  # a real rank's threads run at once

    @property
    def _is_watching(self) -> bool:
        """A fork has no operation in flight, and may have inherited a lock that is held."""
        return bool(self.watches) and not self._rank.is_in_a_fork

    def start(self, watch: Watch) -> Watch:
        watch.hashes = [_hash(tensor) for tensor in (*watch.inputs, *watch.outputs)]
        watch.activity = self._rank.activity
        if len(watch.ops) == 1:
            watch.ops[0].before_done.append(lambda: self._compare_hashes(watch))
        with self._lock:
            self._sweep_now_and_then()
            self.watches[watch] = next(self._numbers)
            self._inputs.add(watch, watch.inputs)
            self._outputs.add(watch, watch.outputs)
        self.update_mode_stack()
        return watch

    def _sweep_now_and_then(self) -> None:
        """Drops old watches whose Work is never waited for, so that they do not pile up."""
        self._until_a_sweep -= 1
        if self._until_a_sweep <= 0:
            finished = [watch for watch in self.watches if not watch.in_flight]
            for watch in finished[:-_FINISHED_KEPT]:
                self._forget(watch)
            self._until_a_sweep = len(self.watches) // _FINISHED_KEPT

    def _forget(self, watch: Watch) -> None:
        del self.watches[watch]
        self._inputs.discard(watch)
        self._outputs.discard(watch)

    def release(self, watch: Watch) -> None:
        watch.hashes = []  # on a stream, a wait returns before the operation ends
        with self._lock:
            if watch in self.watches:
                self._forget(watch)
                self.update_mode_stack()

    def release_group(self, group: GroupState) -> None:
        """A barrier has waited for the group's earlier collectives."""
        for watch in list(self.watches):
            if not watch.in_flight and watch.ops[0].group is group:
                self.release(watch)

    def update_mode_stack(self) -> None:
        """Joins or leaves the mode stack, below the program's modes, which pop by position."""
        if get_ident() in self._threads_in_handler or any_driving_rank() is None:
            return
        with modes_lifted() as modes:
            modes[:] = [mode for mode in modes if mode is not self]
            # A default device's mode must be at the bottom, even while it is off the stack to run.
            bottom = int(torch.utils._device.CURRENT_DEVICE is not None)
            if self.watches and len(modes) >= bottom:
                modes.insert(bottom, self)

    def check_call(self, kind: OpKind, inputs: Tensors, outputs: Tensors, site: CallSite) -> None:
        self._check(inputs, outputs, site, f"give[s] {kind.value}")

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        suspects = self._suspects(func, args, kwargs) if self._is_watching else []
        was_inside = (thread := get_ident()) in self._threads_in_handler
        self._threads_in_handler.add(thread)
        try:
            if not suspects:
                return func(*args, **kwargs)
            if _reads_without_operators(func):
                with torch._C.DisableTorchFunction():
                    self._check(suspects, (), capture_site())
                return func(*args, **kwargs)
            return OperatorUses(self._on_use).call(func, *args, **kwargs)
        finally:
            if not was_inside:
                self._threads_in_handler.discard(thread)

    def _suspects(self, func: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
        if getattr(func, "__name__", None) == "__get__":  # an attribute is metadata, or a view
            return []
        if (getattr(func, "__module__", None) or "").startswith("torch.distributed"):
            return []
        with self._lock, torch._C.DisableTorchFunction():
            return list(filter(self._is_watched, tensors_in((args, [*kwargs.values()]))))

    def _on_use(self, read: Tensors, written: Tensors, picks_elements: bool) -> None:
        """Which elements an operator picks is not known, so only a wholly watched tensor counts."""
        with self._lock:
            read, written = (
                [
                    tensor
                    for tensor in filter(self._is_watched, tensors)
                    if not (picks_elements and self._is_only_partly_watched(tensor))
                ]
                for tensors in (read, written)
            )
        if read or written:
            self._check(read, written, capture_site())

    def _watched_near(self, tensor: torch.Tensor) -> Iterator[Tensors]:
        yield from (watch.inputs for watch in self._inputs.near(tensor))
        yield from (watch.outputs for watch in self._outputs.near(tensor))

    def _is_watched(self, tensor: torch.Tensor) -> bool:
        return has_memory(tensor) and any(
            overlaps(tensor, watched) for watched in self._watched_near(tensor)
        )

    def _is_only_partly_watched(self, value: torch.Tensor) -> bool:
        start, end = span(value)
        others = itertools.chain.from_iterable(self._watched_near(value))
        spans = (span(other) for other in others if has_memory(other) and other.is_contiguous())
        return not any(first <= start and end <= last for first, last in spans)

    def _check(
        self, read: Tensors, written: Tensors, site: CallSite, verb: str | None = None
    ) -> None:
        with self._lock:
            near = {watch for tensor in (*read, *written) for watch in self._outputs.near(tensor)}
            near.update(watch for tensor in written for watch in self._inputs.near(tensor))
            for watch in sorted(near, key=self.watches.__getitem__):
                if any(overlaps(tensor, watch.outputs) for tensor in written):
                    self._report(watch, verb or "write[s]", "output", site)
                    if verb and watch.site == site and watch.in_flight:
                        self.release(watch)  # or each round of a loop would check all before it
                elif any(overlaps(tensor, watch.outputs) for tensor in read):
                    self._report(watch, verb or "read[s]", "output", site)
                elif any(overlaps(tensor, watch.inputs) for tensor in written):
                    self._report(watch, verb or "write[s]", "input", site)

    def _compare_hashes(self, watch: Watch) -> None:
        sides = [("input", tensor) for tensor in watch.inputs]
        sides += [("output", tensor) for tensor in watch.outputs]
        for (side, tensor), before in zip(sides, watch.hashes, strict=False):
            if _hash(tensor) != before:
                self._report(watch, "write[s]", side, CallSite())

    def _report(self, watch: Watch, verb: str, side: str, site: CallSite) -> None:
        if watch.in_flight:
            code = "input-written" if side == "input" else "output-touched"
            watch.hashes = []  # a hash would report the same race again, without the line
        elif watch.activity == self._rank.activity or (
            side == "output" and watch.kind not in POINT_TO_POINT
        ):
            code = "missing-wait"
        else:
            return  # a peer's answer may have told the program that the operation is over
        what = f"{verb} the {side} of {watch.kind.value}"
        hazard = Hazard(code, what, site, (watch.kind.value, watch.site))
        if hazard not in self._reported:
            self._reported.add(hazard)
            self._rank.tell(hazard)


def _run_backward(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Autograd restores the mode stack after each hook, which drops a mode that a hook pushed."""
    try:
        return run(*args, **kwargs)
    finally:
        if rank := any_driving_rank():
            rank.part(RaceWatcher).update_mode_stack()


def install(patches: Patches) -> None:
    patches.wrap(torch.autograd, "_engine_run_backward", _run_backward)
