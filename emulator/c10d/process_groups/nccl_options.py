"""`ProcessGroupNCCL.Options` and its `NCCLConfig`. Most fields tune what is not modelled."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from emulator.backends.nccl.traits import TRAITS
from emulator.model.units import to_seconds

DEFAULT_TIMEOUT = timedelta(seconds=to_seconds(TRAITS.default_timeout))
_UNSET = -(2**31)


@dataclass
class NCCLConfig:
    blocking: int = _UNSET
    cga_cluster_size: int = _UNSET
    min_ctas: int = _UNSET
    max_ctas: int = _UNSET
    split_share: int = _UNSET
    net_name: str | None = None


@dataclass
class Options:
    is_high_priority_stream: bool = False
    config: NCCLConfig = field(default_factory=NCCLConfig)
    split_from: Any = None
    split_color: int = -2
    global_ranks_in_group: list[int] = field(default_factory=list)
    group_name: str = ""
    lazy_init: bool = False
    backend: str = TRAITS.name
    _timeout: timedelta = DEFAULT_TIMEOUT

    def __deepcopy__(self, memo: object) -> Options:
        duplicate = copy.copy(self)
        duplicate.config = copy.copy(self.config)
        return duplicate
