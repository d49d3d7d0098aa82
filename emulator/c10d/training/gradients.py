"""Which parameters a backward pass gave a gradient, and whose gradient a tensor is."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.nn.parallel import DistributedDataParallel

from emulator.c10d.training.memory_kinds import label_memory
from emulator.c10d.training.names import Models, NamedParameter, walk_parameters
from emulator.c10d.training.steps import Steps
from emulator.model.training import MissingGradients
from emulator.runtime.call_sites import capture_site
from emulator.runtime.patches import Patches
from emulator.runtime.rank_base import RankBase, any_driving_rank


def _place_of(tensor: torch.Tensor | None) -> Hashable:
    """Is equal for a tensor, its `.data` and a flat view of it."""
    if tensor is None or tensor.layout is not torch.strided or not torch._C._has_storage(tensor):
        return None
    storage = torch._C._storage_id(tensor)  # type: ignore[attr-defined]
    return storage, tensor.storage_offset(), tensor.numel()


def _state_of(parameter: torch.Tensor) -> Hashable:
    """Changes when the parameter gets a gradient, or autograd adds to the one that it has."""
    gradient = parameter.grad
    return gradient is not None and (id(gradient), gradient._version)


def _waited_for(root: Module) -> set[int]:
    """Returns the ids of the parameters for whose gradients DDP's reducer waits."""
    if not isinstance(root, DistributedDataParallel) or not hasattr(root, "reducer"):
        return set()
    if root.find_unused_parameters or root.static_graph or not root.require_backward_grad_sync:
        return set()
    return set(map(id, root._module_parameters))


class Gradients:
    def __init__(self, rank: RankBase) -> None:
        self._rank = rank
        self.is_in_backward = False
        self.missing: MissingGradients | None = None  # None before the first backward pass
        self._stopped: int | None = None  # the id of the DDP that waits for a gradient
        self._parameters: dict[int, str] = {}  # by id, during a pass
        # By place, after a pass. A weak reference to a parameter would make `swap_tensors` fail.
        self._gradients: dict[Hashable, tuple[str, weakref.ref[Module]]] = {}

    def parameter_of(self, tensor: torch.Tensor | None) -> str:
        """Names the parameter whose gradient has just been computed, or is this tensor."""
        if self.is_in_backward:
            leaf = getattr(torch._C._current_autograd_node(), "variable", None)
            return self._parameters.get(id(leaf), "")
        with torch._C.DisableTorchFunction():
            if (place := self._gradients and _place_of(tensor)) and place in self._gradients:
                name, owner = self._gradients[place]
                # Once a gradient is freed, another tensor may take its place.
                own = getattr(owner(), "_parameters", {}).values()
                if any(it is not None and _place_of(it.grad) == place for it in own):
                    return name
        return ""

    def observe(self, backward: Callable[[], Any]) -> Any:
        roots, before = self._rank.part(Models).roots(), []
        with torch._C.DisableTorchFunction():
            for named in map(_trainable, roots):
                before.append({it.name: _state_of(it.parameter) for it in named})
                self._parameters |= {id(it.parameter): it.name for it in named}
        step, _ = self._rank.part(Steps).current(is_training=True)
        self.is_in_backward = True
        try:
            result = backward()
        finally:
            self.is_in_backward, self._parameters = False, {}
            label_memory(self._rank)
        with torch._C.DisableTorchFunction():
            missing = self._compare(zip(roots, before, strict=True))
        self.missing = self.missing or MissingGradients()
        if missing is not None and missing != self.missing._replace(step=0):
            self.missing = missing._replace(step=step)
            self._rank.tell(self.missing)  # for a rank that makes no further call
        return result

    def _compare(
        self, models: Iterable[tuple[Module, dict[str, Hashable]]]
    ) -> MissingGradients | None:
        """Returns None if a DDP that this pass did not reach still waits for a gradient."""
        lacking: list[tuple[str, Parameter]] = []
        self._gradients = {}
        stopped, self._stopped = self._stopped, None
        for root, before in models:
            named = _trainable(root)  # anew, as sharding swaps parameters during the pass
            idle = [(name, it) for name, it, _ in named if _state_of(it) == before.get(name)]
            if len(idle) == len(named):
                if id(root) == stopped:
                    self._stopped = stopped
                    return None
                continue  # this pass was another model's
            waited_for = _waited_for(root)
            if any(id(it) in waited_for for _, it in idle):
                self._stopped = id(root)
            lacking += [(name, it) for name, it in idle if id(it) in waited_for or it.grad is None]
            for name, parameter, owner in named:
                self._gradients[_place_of(parameter.grad)] = name, weakref.ref(owner)
        if not lacking:
            return MissingGradients()
        names, numel = tuple(name for name, _ in lacking), sum(it.numel() for _, it in lacking)
        return MissingGradients(names, numel, capture_site(), self._stopped is not None)


def _trainable(root: Module) -> list[NamedParameter]:
    every = walk_parameters(root)
    return [it for it in every if it.parameter.requires_grad and it.parameter.is_leaf]


def _run_backward(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    rank = any_driving_rank()
    # `autograd.grad` stores no gradients, and reentrant checkpointing runs a pass within a pass.
    if rank is None or not kwargs.get("accumulate_grad") or rank.part(Gradients).is_in_backward:
        return run(*args, **kwargs)
    return rank.part(Gradients).observe(lambda: run(*args, **kwargs))


def install(patches: Patches) -> None:
    patches.wrap(torch.autograd, "_engine_run_backward", _run_backward)
