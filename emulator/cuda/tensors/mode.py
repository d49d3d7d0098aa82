"""The torch function mode through which a rank sees its virtual GPUs.

torch takes a mode off the stack while the mode handles a call, so inside a call every tensor looks
like a CPU tensor. Where torch calls back into Python, `call_in_gpu_mode` pushes the mode again.
"""

from __future__ import annotations

import functools
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from emulator.cuda.composites.tracers import gpus_that_run
from emulator.cuda.devices import Gpus, call_in_gpu_mode
from emulator.cuda.placement import PLAIN_TYPES, first_tag, tensors_among
from emulator.cuda.tensors import attributes, dtensors, fourier, moves
from emulator.cuda.tensors.attributes import Handler, pass_through
from emulator.cuda.tensors.calls import Args, Kwargs, TorchFunction, run_on_args_device, run_on_cpu
from emulator.runtime.control_flow import is_traced
from emulator.runtime.function_modes import HiddenMode, remove_mode

_BODIES = FunctionType, torch.fx.GraphModule
_DEFAULT_HANDLER = vars(Tensor)["__torch_function__"].__func__
_TENSOR_VALUED_GETTERS = frozenset({"get T", "get mT", "get H", "get mH", "get real", "get imag"})


def _attention(gpus: Gpus, call: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    """Where the CPU's kernels run, the program may have allowed only those that the CPU lacks."""
    query: Any = args[0] if args else kwargs.get("query")
    if (
        torch.backends.cuda.math_sdp_enabled()
        or first_tag((query,)) is None
        or (gpus_that_run(query) and not query.is_nested)
    ):
        return run_on_args_device(gpus, call, args, kwargs)
    torch.backends.cuda.enable_math_sdp(True)
    try:
        return run_on_args_device(gpus, call, args, kwargs)
    finally:
        torch.backends.cuda.enable_math_sdp(False)


def _factory(gpus: Gpus, call: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    """A GPU scalar that is passed as a size, or inside a list, does not set the result's device."""
    is_copy = "tensor" in call.name or call.name == "asarray"
    follows_a_tensor = "out" in kwargs or (is_copy and args and isinstance(args[0], Tensor))
    if follows_a_tensor or kwargs.get("device") is not None or kwargs.get("pin_memory"):
        return _any_function(gpus, call, args, kwargs)
    return run_on_cpu(call, args, kwargs)


def _read_by_cpp(gpus: Gpus, call: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    with gpus.reading_directly():
        if (index := first_tag((*args, *kwargs.values()))) is not None:
            gpus.current_stream(index).wait_for_values()
        return _any_function(gpus, call, args, kwargs)


def _any_function(gpus: Gpus, call: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    if kwargs and ("device" in kwargs or "pin_memory" in kwargs):
        return moves.run_with_device(gpus, call, args, kwargs)
    return run_on_args_device(gpus, call, args, kwargs)


def _higher_order(gpus: Gpus, call: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    """The functions that `torch.cond` and the like are given may name a GPU."""
    if not is_traced():
        args = tree_map_only(_BODIES, lambda it: functools.partial(call_in_gpu_mode, it), args)
    return run_on_args_device(gpus, call, args, kwargs)


_HANDLERS: dict[str, Handler] = {
    **moves.HANDLERS,
    **attributes.HANDLERS,
    **fourier.HANDLERS,
    **dict.fromkeys(("scaled_dot_product_attention", "multi_head_attention_forward"), _attention),
    **dict.fromkeys(("tensor", "as_tensor", "asarray", "arange", "linspace", "eye"), _factory),
    **dict.fromkeys(("empty", "zeros", "ones", "full", "rand", "randn"), _factory),
    **dict.fromkeys(("randint", "randperm"), _factory),
    # For real, these copy sizes or indices to the host. Here that is no operator.
    **dict.fromkeys(("ctc_loss", "tensor_split", "sparse_coo_tensor"), _read_by_cpp),
    **{
        f"sparse_{name}_tensor": _read_by_cpp for name in ("csr", "csc", "bsr", "bsc", "compressed")
    },
    "run_dtensor_rng_op": dtensors.run_dtensor_rng_op,
}


def _takes_a_device(func: Any) -> bool:
    return func.namespace == "aten" and any(it.name == "device" for it in func._schema.arguments)


@functools.lru_cache(maxsize=4096)
def _route(func: Any) -> tuple[Handler, TorchFunction]:
    call = TorchFunction.of(func)
    if isinstance(func, torch._ops.OpOverload) and _takes_a_device(func):
        return moves.run_operator, call
    if isinstance(func, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return pass_through if str(func).startswith("profiler.") else _any_function, call
    if call.is_distributed:
        return pass_through, call  # the backend checks the devices
    if call.name in _HANDLERS:
        return _HANDLERS[call.name], call
    if isinstance(func, torch._ops.HigherOrderOperator):
        return _higher_order, call
    is_attribute = " " in call.name and call.name not in _TENSOR_VALUED_GETTERS
    return pass_through if is_attribute else _any_function, call


def _is_for_a_subclass(call: TorchFunction, types: Any, args: Args, kwargs: Kwargs) -> bool:
    """Whether only a subclass's own handler knows where its tensors are, as in ShardedTensor."""
    if "device" in kwargs or (call.name in _HANDLERS and not call.name.startswith("get ")):
        return False
    handlers = {kind: getattr(kind.__torch_function__, "__func__", None) for kind in types}
    own = [kind for kind, handler in handlers.items() if handler not in (None, _DEFAULT_HANDLER)]
    if not (own and torch._C._is_torch_function_enabled()):
        return False
    return (
        first_tag(it for it in tensors_among((*args, *kwargs.values())) if type(it) in own) is None
    )


class GpuMode(HiddenMode):
    def __init__(self, gpus: Gpus) -> None:
        self._gpus = gpus

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> object:
        has_subclasses = not PLAIN_TYPES.issuperset(types)
        if has_subclasses and not all(issubclass(kind, Tensor) for kind in types):
            return func(*args, **kwargs or {})  # such as a tracer's proxy
        handler, call = _route(func)
        if has_subclasses and _is_for_a_subclass(call, types, args, kwargs or {}):
            return NotImplemented  # torch calls that handler next, with this mode back on the stack
        if (gpus := self._gpus).has_tensors and not gpus.thread.has_queue_mode:
            gpus.queue_operators()  # this thread may be about to touch memory that a copy uses
        return handler(gpus, call, args, kwargs or {})

    def __exit__(self, *error: object) -> None:
        """Removes only this mode, since the program may have left its own modes above it."""
        remove_mode(self)
