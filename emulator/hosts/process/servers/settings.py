"""The state of Python and torch outside objects, which a reused interpreter must restore."""

from __future__ import annotations

import contextlib
import csv
import functools
import gc
import locale
import os
import re
import resource
import signal
import socket
import sys
import threading
import tracemalloc
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from emulator.runtime.children.descendants import others_in_process_group

_RESTORE_ROUNDS = 3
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


class Setting(NamedTuple):
    """State outside Python's objects. A change to one without `write` cannot be undone."""

    read: Callable[[], Any]
    write: Callable[[Any], object] | None = None


def _umask() -> int:
    os.umask(mask := os.umask(0))
    return mask


def setting_of(read: Callable[..., Any], write: Callable[..., object], *subject: object) -> Setting:
    return Setting(functools.partial(read, *subject), functools.partial(write, *subject))


def paired_settings(module: object, is_wanted: Callable[[str], object] = bool) -> list[Setting]:
    """Finds the getters without arguments that have setters, such as `_get_x` and `_set_use_x`."""
    getters, setters = {}, {}
    for name in filter(is_wanted, dir(module)):
        if callable(function := getattr(module, name)) and not isinstance(function, type):
            words = set(re.sub("^([gs]et)(?=[a-z])", r"\1_", name).split("_"))
            subject = frozenset(words - {"", "get", "is", "set", "use", "enabled"})
            if "set" in words:
                setters[subject] = function
            elif words & {"get", "is", "enabled"}:
                getters[subject] = function
    pairs = (Setting(read, setters[key]) for key, read in getters.items() if key in setters)
    return [setting for setting in pairs if value_of(setting) is not TypeError]


def value_of(setting: Setting) -> object:
    """Returns the value, or the type of the error: torch will not read flags that contradict."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # some getters are deprecated
            return setting.read()
    except Exception as error:
        return type(error)


def restore_settings(settings: Sequence[Setting], values: Sequence[object]) -> bool:
    """Returns whether it succeeded. Writing one setting may change another, so it takes rounds."""
    for _ in range(_RESTORE_ROUNDS):
        is_restored = True
        for setting, value in zip(settings, values, strict=True):
            if value_of(setting) != value:
                if setting.write is None:
                    return False
                is_restored = False
                with contextlib.suppress(Exception), warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    setting.write(value)
        if is_restored:
            return True
    return False


_OF_TORCH = (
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
_LIMITS = {value for name, value in vars(resource).items() if name.startswith("RLIMIT_")}
_OF_PYTHON = (
    *(setting_of(signal.getsignal, signal.signal, number) for number in signal.valid_signals()),
    *(setting_of(resource.getrlimit, resource.setrlimit, limit) for limit in _LIMITS),
    *paired_settings(sys),
    *paired_settings(socket),
    *(
        [setting_of(os.sched_getaffinity, os.sched_setaffinity, 0)]
        if sys.platform == "linux"
        else []
    ),
    setting_of(os.getpriority, os.setpriority, os.PRIO_PROCESS, 0),
    setting_of(locale.setlocale, locale.setlocale, locale.LC_ALL),
    Setting(csv.field_size_limit, csv.field_size_limit),
    Setting(threading.stack_size, threading.stack_size),
    Setting(tracemalloc.is_tracing),
    Setting(lambda: signal.getitimer(signal.ITIMER_REAL), lambda _: signal.alarm(0)),
    Setting(lambda: signal.pthread_sigmask(signal.SIG_BLOCK, ())),
    Setting(_umask, os.umask),
    Setting(gc.get_debug, gc.set_debug),
    Setting(gc.isenabled, lambda is_on: gc.enable() if is_on else gc.disable()),
    Setting(gc.get_threshold, lambda thresholds: gc.set_threshold(*thresholds)),
)
SEEN_BY_OTHERS = (
    Setting(lambda: sorted(os.listdir("/dev/fd"))),
    Setting(lambda: others_in_process_group(os.getpid())),
)
SETTINGS = (*_OF_TORCH, *_OF_PYTHON, *SEEN_BY_OTHERS)


def unregister_groups() -> None:
    _c10d._unregister_all_process_groups()
    _c10d._set_global_rank(-1)
