"""NCCL under torch: its watchdog's settings, and what its errors say."""

from __future__ import annotations

import enum
import os
from collections.abc import Mapping
from typing import NamedTuple

from emulator.backends.nccl.variables import flag, number, text
from emulator.model.recorder_entries import RING, DumpFile, DumpOptions
from emulator.model.units import MILLISECOND, SECOND

TIME_TO_REDIAL = 59_500 * MILLISECOND  # 34 retries, each after 100 ms more than the last
VERSION = 2, 28, 9
_VERSION_TEXT = ".".join(map(str, VERSION))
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
        value = number(variables, "TORCH_NCCL_ASYNC_ERROR_HANDLING", cls.SKIP_CLEAN_UP)
        return cls(value) if value in list(cls) else cls.TEAR_DOWN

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
    dump_file: DumpFile | None = None  # which the monitor then writes

    @classmethod
    def read(
        cls, prefix: str, variables: Mapping[str, str], position: int, is_first_group: bool
    ) -> WatchdogSettings:
        """Only the monitor of a process's first NCCL group listens for the signal to dump."""
        heartbeat = number(variables, "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC", 480) * SECOND
        handling = AsyncErrorHandling.read(variables)
        blocking_wait = flag(variables, "TORCH_NCCL_BLOCKING_WAIT")
        if _debugs_desync(variables) and handling is AsyncErrorHandling.NONE:
            handling = AsyncErrorHandling.SKIP_CLEAN_UP
        listens = is_first_group and flag(variables, "TORCH_NCCL_DUMP_ON_TIMEOUT", True)
        path, options = dump_path(variables, position), dump_options(variables)
        return cls(
            prefix,
            handling,
            blocking_wait,
            4 * dump_wait(variables),
            heartbeat if flag(variables, "TORCH_NCCL_ENABLE_MONITORING", True) else 0,
            hears_dump_signal=listens and not blocking_wait,
            dump_file=DumpFile(path, options) if path and options.size > 0 else None,
        )

    @classmethod
    def read_for_nccl2(cls, prefix: str, variables: Mapping[str, str]) -> WatchdogSettings:
        """`ProcessGroupNCCL2` has no monitor thread, and sends no signal to the other ranks."""
        return cls(
            prefix,
            AsyncErrorHandling.read(variables),
            flag(variables, "TORCH_NCCL_BLOCKING_WAIT"),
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


def times_collectives(variables: Mapping[str, str]) -> bool:
    return flag(variables, "TORCH_NCCL_ENABLE_TIMING") or _debugs_desync(variables)


def dump_options(variables: Mapping[str, str]) -> DumpOptions:
    return DumpOptions(
        size=number(variables, "TORCH_NCCL_TRACE_BUFFER_SIZE", RING),
        has_stacks=flag(variables, "TORCH_INCLUDE_STACK_TRACE", True),
        is_only_active=flag(variables, "TORCH_INCLUDE_ONLY_ACTIVE"),
        library_version=_VERSION_TEXT,
    )


def dump_path(variables: Mapping[str, str], rank: int) -> str | None:
    """Returns None in place of torch's default, which is in the user's cache folder."""
    stem = text(variables, "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
    return os.path.abspath(f"{stem}{rank}") if stem else None


def _debugs_desync(variables: Mapping[str, str]) -> bool:
    is_detailed = variables.get("TORCH_DISTRIBUTED_DEBUG", "").upper() == "DETAIL"
    return flag(variables, "TORCH_NCCL_DESYNC_DEBUG") or is_detailed


def connects_at_run_time(variables: Mapping[str, str]) -> bool:
    """Whether NCCL leaves a communicator's rings and trees to its first collective."""
    return "0" not in (variables.get("NCCL_RUNTIME_CONNECT"), variables.get("NCCL_CUMEM_ENABLE"))


def dump_wait(variables: Mapping[str, str]) -> int:
    return number(variables, "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", 15_000) * MILLISECOND


def aborted(position: int, reason: str = "") -> str:
    why = reason and f" Original reason for failure was: {reason}"
    return f"NCCL communicator was aborted on rank {position}. {why}"


def no_unique_id(position: int, key: str, store_error: str) -> str:
    return (
        f"[{position}] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via "
        f"c10d key-value store by key '{key}', but store->get('{key}') got error: {store_error}. "
        "This may indicate a possible application crash on rank 0 or a network set up issue."
    )


def _library_error(kind: str, detail: str, last: str) -> str:
    where = "torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp"
    return (
        f"NCCL error in: {where}, {kind} (run with NCCL_DEBUG=WARN for details), "
        f"NCCL version {_VERSION_TEXT}\n{detail}\nLast error:\n{last}"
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
