"""Putting stand-ins for the functions that go with NCCL into `torch._C._distributed_c10d`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import constants, distributed_c10d

from emulator.c10d import flight_recorder
from emulator.c10d.process_groups.nccl_options import DEFAULT_TIMEOUT
from emulator.runtime.current_rank import current, own_rank
from emulator.runtime.patches import Patches, StandIn

_c10d: Any = torch._C._distributed_c10d
# These read a GPU's memory, or belong to code that calls NCCL or NVLink without torch.
_REFUSED = (
    "_get_intra_node_comm_usage_counter",
    "_hash_tensors",
    "_register_external_nccl_comm",
    "_unregister_external_nccl_comm",
)


def _refuse(name: str, /, *args: object, **kwargs: object) -> None:
    own_rank(name).refuse(f"torch._C._distributed_c10d.{name}")


def _in_a_rank(stand_in: Callable[..., Any], real: Any, /, *args: Any, **kwargs: Any) -> Any:
    return (stand_in if current() else real)(*args, **kwargs)


_OF_A_CUDA_BUILD: dict[str, Callable[..., object]] = {
    **flight_recorder.NCCL_FUNCTIONS,
    **{name: functools.partial(_refuse, name) for name in _REFUSED},
}
ALIASES = [
    (real, StandIn(real, functools.partial(_in_a_rank, stand_in)))
    for name, stand_in in (flight_recorder.FUNCTIONS | _OF_A_CUDA_BUILD).items()
    if (real := getattr(_c10d, name, None))
]


def install(patches: Patches) -> None:
    """`ALIASES` replaces the functions that this build of torch has. This adds the rest."""
    for name, value in {**_OF_A_CUDA_BUILD, "_DEFAULT_PG_NCCL_TIMEOUT": DEFAULT_TIMEOUT}.items():
        if not hasattr(_c10d, name):
            patches.set(_c10d, name, value)
    for module in (constants, distributed_c10d):
        patches.set(module, "default_pg_nccl_timeout", DEFAULT_TIMEOUT)
