"""Running an ordinary torch function for a virtual GPU, and the errors for mixing devices."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from emulator.cuda.devices import Gpus
from emulator.cuda.generators import Generator
from emulator.cuda.tensors import autocast
from emulator.cuda.tensors.placement import (
    Tensor,
    claim,
    read_tag,
    shares_storage,
    tensors_among,
    unobserved,
)

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_RANDOM = re.compile(
    r"_?(rand(n|int|perm)?(_like)?|.*dropout.*|.*(normal|uniform)_?|bernoulli_?|multinomial|poisson"
    r"|(random|cauchy|exponential|geometric)_|binomial|standard_gamma|sample_dirichlet|rrelu.*"
    r"|.*attention.*|gumbel_softmax|fractional_max_pool.*|lstm|gru|rnn_(tanh|relu))"
)
# These follow their first argument, and take the others from any device.
_LED_BY_THE_FIRST = frozenset(
    {"copy_", "_foreach_copy_", "view_as", "reshape_as", "expand_as", "resize_as_", "is_same_size"}
    | {"is_set_to", "result_type", "_has_compatible_shallow_copy_type", "tensor_split", "ctc_loss"}
    | {"module_load", "new_tensor", "new_full"}
    | {
        "view",
        "reshape",
        "expand",
        "repeat",
        "narrow",
        "split",
        "new_zeros",
        "new_ones",
        "new_empty",
    }
)
_RECURRENT = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
_INDEXING = frozenset({"__getitem__", "__setitem__", "index", "index_put", "index_put_"})
_NO_KERNEL = re.compile(r"Could not run '(\S+)' with arguments from the '\w*CPU' backend")
_is_autocasting = torch._C._is_any_autocast_enabled


class Call(NamedTuple):
    """A torch function, and what is known of it from its name."""

    func: Callable[..., Any]
    name: str
    is_random: bool

    @property
    def is_distributed(self) -> bool:
        return (getattr(self.func, "__module__", None) or "").startswith("torch.distributed")

    @classmethod
    def of(cls, func: Any) -> Call:
        name = getattr(func, "__name__", "").partition(".")[0]
        if name in ("__get__", "__set__"):
            name = f"{name.strip('_')} {getattr(func.__self__, '__name__', '')}"
        return cls(func, name, bool(_RANDOM.fullmatch(name)))


def ordinary(gpus: Gpus, call: Call, args: Args, kwargs: Kwargs) -> Any:
    """The results are where the arguments are."""
    if not gpus.has_tensors:
        return call.func(*args, **kwargs)
    tensors = tensors_among((*args, *kwargs.values()) if kwargs else args)
    with unobserved():
        places = list(map(read_tag, tensors))
    index = places[0] if places else None
    if places.count(index) != len(places):
        return _mixed(gpus, call, args, kwargs, tensors, places)
    if index is None:
        return on_the_cpu(call, args, kwargs)
    result = run_on(gpus, index, call, args, kwargs)
    if not (args and result is args[0]):  # in place, and for a foreach operation a long list
        claim(gpus, (result,), index)
    return result


def on_the_cpu(call: Call, args: Args, kwargs: Kwargs) -> Any:
    if call.is_random and isinstance(kwargs.get("generator"), Generator):
        raise RuntimeError("Expected a 'cpu' device type for generator but found 'cuda'")
    return call.func(*args, **kwargs)


def run_on(gpus: Gpus, index: int, call: Call, args: Args, kwargs: Kwargs) -> Any:
    thread, func = gpus.thread, call.func
    before, thread.working_on = thread.working_on, index
    try:
        if _is_autocasting():
            func = functools.partial(autocast.run, func, call.name)
        with gpus.rank.processor_time.paused():  # it stands in for the GPU's
            if not call.is_random:
                return func(*args, **kwargs)
            with generator_for(gpus, index, kwargs).drawing():
                return func(*args, **kwargs)
    except NotImplementedError as error:
        if missing := _NO_KERNEL.match(str(error)):
            gpus.rank.refuse(f"the operator {missing[1]}, which has no kernel for the CPU")
        raise
    finally:
        thread.working_on = before


def generator_for(gpus: Gpus, index: int, kwargs: Kwargs) -> Generator:
    generator = kwargs.get("generator") or gpus.generator(index)
    if not isinstance(generator, Generator):
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    return generator


def _mixed(
    gpus: Gpus,
    call: Call,
    args: Args,
    kwargs: Kwargs,
    tensors: list[Tensor],
    places: list[int | None],
) -> Any:
    if call.name.startswith("_foreach_") and call.name not in _LED_BY_THE_FIRST:
        return _one_by_one(gpus, call, args, kwargs)
    # A backward pass, or a call within a call, has tensors from C++ that only look like the CPU's.
    is_lenient = torch._C._current_graph_task_id() != -1 or gpus.thread.working_on is not None
    with unobserved():
        index = _common_device(call.name, tensors, places, is_lenient)
        hosts = [t for t, place in zip(tensors, places, strict=True) if place is None]
    if index is None:
        return call.func(*args, **kwargs)
    before, gpus.thread.hosts = gpus.thread.hosts, hosts
    try:
        result = run_on(gpus, index, call, args, kwargs)
    finally:
        gpus.thread.hosts = before
    claim(gpus, [t for t in tensors_among([result]) if not shares_storage(t, hosts)], index)
    return result


def _common_device(
    name: str, tensors: list[Tensor], places: list[int | None], is_lenient: bool
) -> int | None:
    if name in _LED_BY_THE_FIRST or any(tensor.is_meta for tensor in tensors):
        return places[0]
    if name in _INDEXING:
        has_indices = name in ("__getitem__", "index") and any(t.dim() for t in tensors[1:])
        if places[0] is None and has_indices and not is_lenient:
            raise RuntimeError(
                "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
            )
        return places[0]
    if name in _RECURRENT and not tensors[1].is_floating_point():  # a packed sequence's sizes
        tensors, places = [tensors[0], *tensors[2:]], [places[0], *places[2:]]
    counted = [
        place
        for tensor, place in zip(tensors, places, strict=True)
        if place is not None or not (is_lenient or tensor.dim() == 0)
    ]
    first, *others = dict.fromkeys(counted)
    if others:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{device_name(first)} and {device_name(others[0])}!"
        )
    return first


def _one_by_one(gpus: Gpus, call: Call, args: Args, kwargs: Kwargs) -> Any:
    """A foreach operation takes lists that span devices, so long as each column has one."""
    results: list[Any] = []
    for column in range(len(args[0])):
        own = tuple([arg[column]] if isinstance(arg, (list, tuple)) else arg for arg in args)
        results += ordinary(gpus, call._replace(name=""), own, kwargs) or ()
    return args[0] if call.name.endswith("_") else tuple(results)


def device_name(index: int | None) -> str:
    return "cpu" if index is None else f"cuda:{index}"
