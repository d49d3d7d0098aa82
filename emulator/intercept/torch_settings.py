"""What torch keeps outside of Python, for an interpreter that is one rank after another."""

from __future__ import annotations

import functools
from typing import Any

import torch

from emulator.hosts.reuse import Setting

_C: Any = torch._C
_c10d = _C._distributed_c10d

# Each has a `_get_` and a `_set_`.
_FLAGS = (
    *("mkldnn_enabled", "mkldnn_deterministic", "nnpack_enabled", "warnAlways"),
    *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic"),
    "deterministic_fill_uninitialized_memory",
)
_ATTENTION = ("flash", "mem_efficient", "math", "cudnn")
_PRECISIONS = (
    ("generic", "all"),
    *(("cuda", it) for it in ("all", "matmul", "conv", "rnn")),
    *(("mkldnn", it) for it in ("all", "matmul", "conv", "rnn")),
)


def _of(read: Any, write: Any, *subject: str) -> Setting:
    return Setting(functools.partial(read, *subject), functools.partial(write, *subject))


SETTINGS = (
    Setting(torch.get_default_dtype, torch.set_default_dtype),
    Setting(torch.is_grad_enabled, _C._set_grad_enabled),
    Setting(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    Setting(
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda modes: torch.set_anomaly_enabled(*modes),
    ),
    Setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    *(_of(_C._get_fp32_precision_getter, _C._set_fp32_precision_setter, *it) for it in _PRECISIONS),
    *(Setting(getattr(_C, f"_get_{it}"), getattr(_C, f"_set_{it}")) for it in _FLAGS),
    *(
        Setting(getattr(_C, f"_get_{it}_sdp_enabled"), getattr(_C, f"_set_sdp_use_{it}"))
        for it in _ATTENTION
    ),
    *(_of(torch.is_autocast_enabled, torch.set_autocast_enabled, it) for it in ("cpu", "cuda")),
    *(_of(torch.get_autocast_dtype, torch.set_autocast_dtype, it) for it in ("cpu", "cuda")),
    Setting(_c10d.get_debug_level, _c10d.set_debug_level),
    Setting(torch.is_inference_mode_enabled),
    Setting(torch.get_num_interop_threads),
    Setting(torch.autograd._profiler_enabled),
    Setting(_C._len_torch_function_stack),
    Setting(_C._len_torch_dispatch_stack),
    Setting(_C._get_privateuse1_backend_name),
    Setting(lambda: len(_C._dispatch_get_all_op_names())),
    Setting(_c10d._get_work_registry_size),
)


def forget_the_ranks_groups() -> None:
    _c10d._unregister_all_process_groups()
    _c10d._set_global_rank(-1)
