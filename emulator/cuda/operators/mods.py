"""FlexAttention's `score_mod` and `mask_mod`, recorded at the launch and replayed on each tile.

The compiler traces them at the call too. A kernel that runs later must not run the program's code,
and the tensors that a mod captures are the kernel's inputs like any other.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

_KEYS = torch._C.DispatchKey
_USUAL_KEYS = (_KEYS.BackendSelect, _KEYS.ADInplaceOrView)
_HOST_KEYS = (_KEYS.AutocastCPU, _KEYS.AutocastCUDA, _KEYS.Python, _KEYS.PythonTLSSnapshot)
_CPU, _META = torch.device("cpu"), torch.device("meta")
# These are taken before a run patches them.
_push_saving_hooks = torch._C._autograd._push_saved_tensors_default_hooks
_run_backward = torch.autograd.Variable._execution_engine.run_backward


@dataclass(frozen=True)
class _Slot:
    """Stands for an argument of the mod, a tensor that it captures, or a step's result."""

    kind: str
    position: int


class _Step(NamedTuple):
    func: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]


class Mod(NamedTuple):
    steps: tuple[_Step, ...]
    result: _Slot

    @property
    def is_identity(self) -> bool:
        return not self.steps and self.result == _Slot("given", 0)

    def _replay(self, captured: Sequence[Tensor], *given: Tensor) -> Tensor:
        values = {"given": given, "captured": captured, "made": (made := list[Tensor]())}
        for func, *arguments in self.steps:
            args, kwargs = tree_map(functools.partial(_resolved, values, _CPU), arguments)
            made += _tensors_in(func(*args, **kwargs))
        return values[self.result.kind][self.result.position]

    def on_tile(self, captured: Sequence[Tensor], *given: Tensor) -> Tensor:
        """Takes the scores, if this is a score mod, and then the indices along each dimension."""
        func: Callable[..., Tensor] = functools.partial(self._replay, captured)
        for dim in reversed(range(4)):
            indices = [0 if at == dim else None for at in range(4)]
            func = torch.vmap(func, (*[0] * (len(given) - 4), *indices))
        return func(*given)


def _tensors_in(result: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]


def _resolved(values: Any, device: torch.device, leaf: Any) -> Any:
    if isinstance(leaf, _Slot):
        return values[leaf.kind][leaf.position]
    is_a_device = isinstance(leaf, torch.device) or str(leaf).partition(":")[0] == "cuda"
    return device if is_a_device else leaf


def _index(tensor: Tensor, index: Any) -> Any:
    """Python's indexing would read the value of an index that has no dimensions."""
    items = list(index) if isinstance(index, tuple) else [index]
    if not any(isinstance(item, Tensor) for item in items):
        return tensor[index]
    if at := [at for at, item in enumerate(items) if item is ...]:
        skipped = tensor.dim() + 1 - sum(item is not None for item in items)
        items[at[0] : at[0] + 1] = [slice(None)] * skipped
    sliced = tensor[tuple(slice(None) if isinstance(item, Tensor) else item for item in items)]
    picks = [it if isinstance(it, Tensor) else None for it in items if not isinstance(it, int)]
    return torch.ops.aten.index(sliced, picks)


class _Recorder(TorchFunctionMode):
    """Runs a mod on meta tensors, since the values of those that it captures may not be ready."""

    def __init__(self, given: list[Tensor]) -> None:
        self.steps: list[_Step] = []
        self.captured: list[Tensor] = []
        self._metas: dict[str, list[Tensor]] = {"given": [], "captured": [], "made": []}
        self._slots: dict[int, tuple[_Slot, Tensor]] = {}  # the tensor keeps its id in use
        for tensor in given:
            self._add("given", tensor)

    def _add(self, kind: str, tensor: Tensor) -> None:
        self._slots[id(tensor)] = _Slot(kind, len(self._metas[kind])), tensor
        self._metas[kind].append(torch.empty(tensor.shape, dtype=tensor.dtype, device=_META))

    def slot_of(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if id(leaf) not in self._slots:
            self.captured.append(leaf)
            self._add("captured", leaf)
        return self._slots[id(leaf)][0]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func = _index if func is Tensor.__getitem__ else func
        with torch._C.DisableTorchFunction():
            arguments = tree_map(self.slot_of, (args, kwargs or {}))
            args, kwargs = tree_map(functools.partial(_resolved, self._metas, _META), arguments)
            result = func(*args, **kwargs)
            if tensors := _tensors_in(result):
                self.steps.append(_Step(func, *arguments))
            for tensor in tensors:
                self._add("made", tensor)
        return result


# An operator takes only plain values, so it gets a mod's position in this list.
MODS: list[Mod] = []
_positions: dict[str, int] = {}


def record(func: Callable[..., Tensor], *dtypes: torch.dtype) -> tuple[int, list[Tensor]]:
    """Returns the mod's position in `MODS`, and the tensors that it captures."""
    with torch._C._DisableTorchDispatch(), torch._C._DisableAutocast(), torch.no_grad():
        with torch._C.DisableTorchFunction():
            given = [torch.empty((), dtype=dtype, device=_META) for dtype in dtypes]
            recorder = _Recorder(given)
        with recorder:
            result = func(*given)
            result = result if isinstance(result, Tensor) else torch.tensor(result, device=_META)
        with torch._C.DisableTorchFunction():
            mod = Mod(tuple(recorder.steps), recorder.slot_of(result))
    if (position := _positions.setdefault(repr(mod), len(MODS))) == len(MODS):
        MODS.append(mod)
    return position, recorder.captured


def _key_set(keys: Sequence[Any]) -> Any:
    return functools.reduce(lambda a, b: a | b, map(torch._C.DispatchKeySet, keys))


@contextlib.contextmanager
def with_vmap_and_autograd() -> Iterator[None]:
    """Both are off within a kernel. The program's hooks for saved tensors stay out of it."""
    with (
        torch.inference_mode(False),
        torch._C._ForceDispatchKeyGuard(_key_set(_USUAL_KEYS), _key_set(_HOST_KEYS)),
        torch.enable_grad(),
    ):
        _push_saving_hooks(Tensor.detach, lambda tensor: tensor)
        try:
            yield
        finally:
            torch._C._autograd._pop_saved_tensors_default_hooks()


def gradients(
    output: Tensor, gradient: Tensor, inputs: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    if not output.requires_grad:
        return [None] * len(inputs)
    found: Sequence[Tensor | None] = _run_backward(
        (output,), (gradient,), False, False, tuple(inputs), True, False
    )
    return found
