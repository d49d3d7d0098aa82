"""The qualified names of a rank's modules and parameters, as `named_parameters` would give them."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.nn import Module, Parameter
from torch.nn.modules import module as modules
from torch.nn.parallel import DistributedDataParallel

from emulator.runtime.patches import Patches
from emulator.runtime.rank_base import RankBase, any_driving_rank

# torch's wrappers keep the user's module under these names, which its state dicts leave out too.
_WRAPPED = frozenset({"_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod"})


def _children(module: Module) -> Iterator[tuple[str, Module]]:
    """Reads torch's own table, since a program may override `named_children`."""
    for name, child in vars(module).get("_modules", {}).items():
        if child is not None:
            is_wrapped = name in _WRAPPED or isinstance(module, DistributedDataParallel)
            yield "" if is_wrapped else name, child


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def walk_modules(root: Module) -> Iterator[tuple[str, Module]]:
    seen, pending = set(), [("", root)]
    while pending:
        name, module = pending.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield name, module
            pending += reversed([(_joined(name, own), it) for own, it in _children(module)])


class NamedParameter(NamedTuple):
    name: str
    parameter: Parameter
    owner: Module


def walk_parameters(root: Module) -> Iterator[NamedParameter]:
    seen = set()
    for prefix, module in walk_modules(root):
        for name, parameter in vars(module).get("_parameters", {}).items():
            if parameter is not None and id(parameter) not in seen:
                seen.add(id(parameter))
                yield NamedParameter(_joined(prefix, name), parameter, module)


class Models:
    """The modules that a rank has built or run. It keeps none of them alive."""

    def __init__(self, rank: RankBase) -> None:
        self._known: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
        self._is_indexed = True
        self._roots: list[weakref.ref[Module]] = []
        self._names: dict[int, tuple[weakref.ref[Module], str]] = {}

    def __bool__(self) -> bool:
        return bool(self._known)

    def add(self, module: Module) -> None:
        self._known[id(module)], self._is_indexed = module, False

    def roots(self) -> list[Module]:
        """Returns the modules that are part of no other."""
        roots = [root() for root in self._roots]
        if not self._is_indexed or any(root is None for root in roots):
            return self._index()
        return [root for root in roots if root is not None]

    def are_evaluating(self) -> bool:
        """Asks each model's first layer, since a wrapper such as DDP may keep its own mode."""
        firsts = (next(walk_parameters(root), None) for root in self.roots())
        modes = [first.owner.training for first in firsts if first is not None]
        return bool(modes) and not any(modes)

    def name_of(self, module: Module) -> str:
        """A root's name is empty."""
        if not self._is_indexed:
            self._index()
        known, name = self._names.get(id(module), (None, ""))
        return name if known is not None and known() is module else ""

    def _index(self) -> list[Module]:
        known = list(self._known.values())
        inner: set[int] = set()
        for module in reversed(known):  # a parent is registered after its children
            if id(module) not in inner:
                inner.update(id(it) for _, it in walk_modules(module) if it is not module)
        roots = [module for module in known if id(module) not in inner]
        self._names = {
            id(module): (weakref.ref(module), name)
            for root in reversed(roots)  # the first to hold a module names it
            for name, module in walk_modules(root)
        }
        self._roots, self._is_indexed = list(map(weakref.ref, roots)), True
        return roots


def _on_registration(owner: Module, name: str, value: Any) -> None:
    if rank := any_driving_rank():
        rank.part(Models).add(owner)


def _on_parameter(owner: Module, name: str, value: Any) -> None:
    """Sharding replaces parameters in every step, which changes no name."""
    if name not in owner._parameters:
        _on_registration(owner, name, value)


def install(patches: Patches) -> None:
    patches.callback(modules.register_module_module_registration_hook(_on_registration).remove)
    patches.callback(modules.register_module_parameter_registration_hook(_on_parameter).remove)
