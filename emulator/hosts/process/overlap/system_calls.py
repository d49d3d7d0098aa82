"""The system calls of Linux with which a process can neither affect nor observe another."""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable, Sequence

_FUTEX_PRIVATE = 128
_MACHINES = "x86_64", "aarch64"
# Each has its number on those machines.
_ON_THE_PROCESS = {
    "brk": (12, 214),
    "clock_gettime": (228, 113),
    "getpid": (39, 172),
    "getrandom": (318, 278),
    "getrusage": (98, 165),
    "gettid": (186, 178),
    "madvise": (28, 233),
    "memfd_create": (319, 279),
    "mprotect": (10, 226),
    "mremap": (25, 216),
    "munmap": (11, 215),
    "rt_sigaction": (13, 134),
    "rt_sigprocmask": (14, 135),
    "sched_getaffinity": (204, 123),
    "sched_yield": (24, 124),
    "times": (100, 153),
}
_ON_A_DESCRIPTOR = {  # which is the first argument
    "close": (3, 57),
    "fcntl": (72, 25),
    "fstat": (5, 80),
    "ftruncate": (77, 46),
    "getsockname": (51, 204),
    "getsockopt": (55, 209),
    "ioctl": (16, 29),
    "lseek": (8, 62),
    "newfstatat": (262, 79),
    "read": (0, 63),
    "recvmsg": (47, 212),
    "sendmsg": (46, 211),
    "write": (1, 64),
}
_OTHERS = {"futex": (202, 98), "mmap": (9, 222), "prlimit64": (302, 261)}

NAMES = {  # empty on any other machine
    number: name
    for name, numbers in (_ON_THE_PROCESS | _ON_A_DESCRIPTOR | _OTHERS).items()
    for machine, number in zip(_MACHINES, numbers, strict=True)
    if os.uname().sysname == "Linux" and os.uname().machine == machine
}


def is_private(
    number: int, args: Sequence[int], is_own_file: Callable[[int], bool], may_wake_threads: bool
) -> bool:
    match name := NAMES.get(number):
        case "mmap":
            return bool(args[3] & mmap.MAP_ANONYMOUS) or is_own_file(args[4])
        case "futex":
            return may_wake_threads and bool(args[1] & _FUTEX_PRIVATE)
        case "prlimit64":
            return args[0] == 0  # no other process's limits
    return name in _ON_THE_PROCESS or (name in _ON_A_DESCRIPTOR and is_own_file(args[0]))
