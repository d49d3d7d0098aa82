"""NCCL under torch: its watchdog's settings, and what its errors say."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import NamedTuple

from emulator.model.units import MILLISECOND, SECOND

TIME_TO_REDIAL = 59_500 * MILLISECOND  # 34 retries, each after 100 ms more than the last
VERSION = 2, 28, 9
WATCHDOG_INTERVAL = 100 * MILLISECOND
NO_GPUS = "ProcessGroupNCCL is only supported with GPUs, no GPUs found!"
DUPLICATE_GPU = "Duplicate GPU detected"
WRONG_DEVICE = "Attempt to perform collective on tensor not on device passed to init_process_group"
NCCL2_WRONG_DEVICE = "Expected tensor on cuda:"
NCCL2_FAILED = "NCCL operation failed"
NCCL2_TIMED_OUT = "NCCL operation timed out"

SEND_SLOTS = 8  # how many sends a connection can buffer before any receive


class AsyncErrorHandling(enum.IntEnum):
    """The values of TORCH_NCCL_ASYNC_ERROR_HANDLING."""

    NONE = 0
    TEAR_DOWN = 1
    CLEAN_UP_ONLY = 2
    SKIP_CLEAN_UP = 3

    @classmethod
    def read(cls, variables: Mapping[str, str]) -> AsyncErrorHandling:
        return cls(min(setting(variables, "ASYNC_ERROR_HANDLING", 3), 3))

    @property
    def aborts(self) -> bool:
        return self in (AsyncErrorHandling.TEAR_DOWN, AsyncErrorHandling.CLEAN_UP_ONLY)

    @property
    def kills(self) -> bool:
        return self in (AsyncErrorHandling.TEAR_DOWN, AsyncErrorHandling.SKIP_CLEAN_UP)


class WatchdogSettings(NamedTuple):
    """The settings of one member's watchdog, which torch reads when it creates the group."""

    prefix: str  # of its lines in the log
    handling: AsyncErrorHandling
    blocking_wait: bool  # the waiting thread times out itself, and there is no watchdog
    dump_time: int  # for which the watchdog sleeps before it acts
    heartbeat: int  # after which the monitor ends a rank that was told to dump; 0 for never
    interval: int = WATCHDOG_INTERVAL  # between the watchdog's checks
    is_nccl2: bool = False
    hears_dump_signal: bool = False  # the rank's monitor looks for it in the store

    @classmethod
    def read(cls, prefix: str, variables: Mapping[str, str]) -> WatchdogSettings:
        heartbeat = setting(variables, "HEARTBEAT_TIMEOUT_SEC", 480) * SECOND
        handling = AsyncErrorHandling.read(variables)
        blocking_wait = bool(setting(variables, "BLOCKING_WAIT", 0))
        if _debugs_desync(variables) and handling is AsyncErrorHandling.NONE:
            handling = AsyncErrorHandling.SKIP_CLEAN_UP
        return cls(
            prefix,
            handling,
            blocking_wait,
            4 * dump_wait(variables),
            heartbeat if setting(variables, "ENABLE_MONITORING", 1) else 0,
            hears_dump_signal=bool(setting(variables, "DUMP_ON_TIMEOUT", 1)) and not blocking_wait,
        )

    @classmethod
    def read_for_nccl2(cls, prefix: str, variables: Mapping[str, str]) -> WatchdogSettings:
        """`ProcessGroupNCCL2` has no monitor thread, and sends no signal to the other ranks."""
        return cls(
            prefix,
            AsyncErrorHandling.read(variables),
            bool(setting(variables, "BLOCKING_WAIT", 0)),
            dump_wait(variables),
            heartbeat=0,
            interval=SECOND,
            is_nccl2=True,
        )

    def next_check(self, time: int) -> int:
        """Returns when the watchdog first checks after this time."""
        return time - time % self.interval + self.interval

    @property
    def time_to_abort(self) -> int:
        """The longest from a timeout to the end of the process; 0 if nothing ends it."""
        kills = self.handling.kills and not self.blocking_wait
        return 2 * self.interval + self.dump_time if kills else 0


def setting(variables: Mapping[str, str], name: str, default: int) -> int:
    """Reads TORCH_NCCL_<name>, or the older NCCL_<name>, as torch does."""
    text = variables.get(f"TORCH_NCCL_{name}", variables.get(f"NCCL_{name}", "")).lower()
    if text in ("y", "yes", "t", "true"):
        return 1
    if text in ("n", "no", "f", "false"):
        return 0
    if text and not text.isdecimal():
        raise RuntimeError(f"Invalid value for environment variable: TORCH_NCCL_{name}")
    return int(text or default)


def _debugs_desync(variables: Mapping[str, str]) -> bool:
    is_detailed = variables.get("TORCH_DISTRIBUTED_DEBUG", "").upper() == "DETAIL"
    return bool(setting(variables, "DESYNC_DEBUG", 0)) or is_detailed


def connects_at_run_time(variables: Mapping[str, str]) -> bool:
    """Whether NCCL leaves a communicator's rings and trees to its first collective."""
    return "0" not in (variables.get("NCCL_RUNTIME_CONNECT"), variables.get("NCCL_CUMEM_ENABLE"))


def dump_wait(variables: Mapping[str, str]) -> int:
    return setting(variables, "WAIT_TIMEOUT_DUMP_MILSEC", 15_000) * MILLISECOND


def aborted(position: int) -> str:
    return f"NCCL communicator was aborted on rank {position}. "


def no_unique_id(position: int, key: str, store_error: str) -> str:
    return (
        f"[{position}] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via "
        f"c10d key-value store by key '{key}', but store->get('{key}') got error: {store_error}. "
        "This may indicate a possible application crash on rank 0 or a network set up issue."
    )


def _library_error(text: str, detail: str, last: str) -> str:
    where, version = "torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp", ".".join(map(str, VERSION))
    return (
        f"NCCL error in: {where}, {text} (run with NCCL_DEBUG=WARN for details), "
        f"NCCL version {version}\n{detail}\nLast error:\n{last}"
    )


def root_is_gone() -> str:
    detail = (
        "ncclRemoteError: A call failed possibly due to a network error or a remote process "
        "exiting prematurely."
    )
    last = (
        "socketPollConnect: connect to 127.0.0.1<40000> returned Connection refused, "
        "exceeded error retry count after 35 attempts"
    )
    return _library_error("remote process exited or there was a network error", detail, last)


def invalid_argument(last: str) -> str:
    detail = "ncclInvalidArgument: Invalid value for an argument."
    return _library_error("invalid argument", detail, last)


def duplicate_gpu(position: int, other: int, gpu: int) -> str:
    detail = "ncclInvalidUsage: This usually reflects invalid usage of NCCL library."
    bus = f"{0x1000 * (gpu + 1):x}"
    last = f"{DUPLICATE_GPU} : rank {position} and rank {other} both on CUDA device {bus}"
    return _library_error("invalid usage", detail, last)
