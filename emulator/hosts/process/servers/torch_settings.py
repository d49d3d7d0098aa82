"""torch's settings outside Python, which a reused interpreter restores after each rank."""

from __future__ import annotations

import re
import sys
from typing import Any

import torch

from emulator.hosts.process.servers.reuse import Setting, paired_settings, setting_of

_C: Any = torch._C
_c10d = _C._distributed_c10d

# Querying a device would start its driver, and setting the interop threads twice aborts. nvFuser's
# getter only prints a warning.
_SKIPPED = re.compile(r"^_(accelerator|cuda|mps|mtia|xpu)_|interop|nvfuser")
_DEVICES = ("cpu", "cuda")
_PRECISIONS = (
    ("generic", "all"),
    *(("cuda", op) for op in ("all", "matmul", "conv", "rnn")),
    *(("mkldnn", op) for op in ("all", "matmul", "conv", "rnn")),
)


SETTINGS = (
    Setting(torch.get_default_dtype, torch.set_default_dtype),
    Setting(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    Setting(
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda modes: torch.set_anomaly_enabled(*modes),
    ),
    *paired_settings(_C, lambda name: not _SKIPPED.search(name)),
    *paired_settings(_c10d),
    *(
        setting_of(_C._get_fp32_precision_getter, _C._set_fp32_precision_setter, *scope)
        for scope in _PRECISIONS
    ),
    *(setting_of(torch.is_autocast_enabled, torch.set_autocast_enabled, name) for name in _DEVICES),
    *(setting_of(torch.get_autocast_dtype, torch.set_autocast_dtype, name) for name in _DEVICES),
    # `set_flush_denormal` has no getter, but Python's floats show the processor mode that it sets.
    Setting(lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
    Setting(torch.is_inference_mode_enabled),
    Setting(torch.get_num_interop_threads),
    Setting(torch.autograd._profiler_enabled),
    Setting(_C._len_torch_function_stack),
    Setting(_C._len_torch_dispatch_stack),
    Setting(_C._get_privateuse1_backend_name),
    Setting(lambda: len(_C._dispatch_get_all_op_names())),
    Setting(_c10d._get_work_registry_size),
)


def unregister_groups() -> None:
    _c10d._unregister_all_process_groups()
    _c10d._set_global_rank(-1)
