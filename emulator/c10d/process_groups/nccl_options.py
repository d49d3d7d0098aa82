"""`ProcessGroupNCCL.Options` and its `NCCLConfig`. Most fields tune what is not modelled."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn

import torch

from emulator.backends.nccl.traits import TRAITS
from emulator.model.units import to_seconds
from emulator.runtime.current_rank import own_rank

DEFAULT_TIMEOUT = timedelta(seconds=to_seconds(TRAITS.default_timeout))
_UNSET = -(2**31)
_BackendOptions: Any = torch._C._distributed_c10d.Backend.Options
_INHERITED = [name for name, it in vars(_BackendOptions).items() if getattr(it, "fset", None)]


@dataclass(slots=True)
class NCCLConfig:
    blocking: int = _UNSET
    cga_cluster_size: int = _UNSET
    min_ctas: int = _UNSET
    max_ctas: int = _UNSET
    split_share: int = _UNSET
    traffic_class: int = _UNSET
    collnet_enable: int = _UNSET
    cta_policy: int = _UNSET
    nvls_ctas: int = _UNSET
    nvls_host_mode: int = _UNSET
    host_cft_mode: int = _UNSET
    max_p2p_peers: int = _UNSET
    net_name: str | None = None
    comm_name: str | None = None

    def unsafe_get_ptr(self) -> NoReturn:
        what = "NCCLConfig.unsafe_get_ptr"
        own_rank(what).refuse(what)


class Options(_BackendOptions):  # type: ignore[misc]
    """The timeout, the group's name and its ranks are in torch's own base class."""

    def __init__(self, is_high_priority_stream: bool = False) -> None:
        super().__init__(TRAITS.name, DEFAULT_TIMEOUT)
        self.is_high_priority_stream = is_high_priority_stream
        self.config = NCCLConfig()
        self.split_from: Any = None
        self.split_color = -2
        self.lazy_init = self.use_pg_for_symm_mem_rendezvous = False
        self.encryption_psk: str | None = None

    def __copy__(self) -> Options:
        duplicate = Options()
        duplicate.__dict__.update(vars(self), config=copy.copy(self.config))
        for name in _INHERITED:
            setattr(duplicate, name, getattr(self, name))
        return duplicate

    def __deepcopy__(self, memo: object) -> Options:
        return copy.copy(self)
