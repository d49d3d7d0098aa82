"""Errors by which a library says that it found no real GPU, which a rank was promised."""

from __future__ import annotations

import re
from collections.abc import Iterator

from emulator.model.source import CallSite, ErrorInfo
from emulator.model.trace.rank_events import Hazard, TimedEvent
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import PARENT

_LIBRARY = (
    r"lib(cuda|cudart|cublas\w*|cudnn\w*|cu(fft|pti|rand|solver|sparse\w*)|nccl|nvrtc|nvJitLink"
    r"|nvidia-\w+|nvshmem\w*|c10_cuda|torch_cuda\w*)\b[.\w]*"
)
_NEEDS = {
    "the CUDA compiler": (
        r"CUDA_HOME (environment variable is not set|does not exist)"
        r"|(No such file or directory|Permission denied): \S*\b(nvcc|ptxas)'"
        r"|\b(nvcc|ptxas)'?:? (command |was |is )?not found|(Cannot|Could not) find '?(nvcc|ptxas)"
    ),
    "the NVIDIA driver or a CUDA library": (
        rf"{_LIBRARY}:? (cannot open shared object|cannot (be )?found|not found)"
        rf"|(dlopen|[Ff]ail(ed|ure) (to load|finding)|[Cc]ould not (find|load)).{{0,40}}{_LIBRARY}"
        r"|Found no NVIDIA driver|NVIDIA driver on your system is too old|Driver Not Loaded"
        r"|CUDA driver (version is insufficient|library cannot be found|initialization failed)"
        r"|no CUDA-capable device|No CUDA GPUs are available|NVML Shared Library Not Found"
        r"|cudaError(NoDevice|InsufficientDriver)|CUDA_ERROR_(NO_DEVICE|NOT_INITIALIZED)"
        r"|\b0 active drivers|[Ff]ailed to find (an )?active (GPU )?driver|Error at driver init"
        r"|is an NVIDIA driver library"
        r"|No such file or directory: \S*\bnvidia-smi'|Command '[^']*nvidia-smi.*status 127"
    ),
    "symmetric memory": r"SymmetricMemory (MemPool did not find|does not support device)",
    "the CUDA build of torch": (
        r"not compiled with CUDA|not linked with support for cuda|without ATen_cuda library"
        r"|'torch\._C' has no attribute '_(cuda|nccl|cudnn)\w*'|from 'torch\._C'.*\b_cuda"
        r"|cannot import name '_cuda\w*' from 'torch|Tried to instantiate dummy base class"
        r"|Cannot find a working triton installation|No module named 'triton'"
        r"|has not been compiled with cu\w+|torch\._C\.\w+ is not supported on this platform"
    ),
}
# Native code sees the CPU. Python code sees the virtual device, so its errors are real ones.
_IN_NATIVE_CODE = (
    r"must be (a CUDA tensor|on CUDA)|Expected \S+\.is_cuda\(\) to be true"
    r"|have to be cuda dense|only available on CUDA|^CUDA is not available$"
    r"|Could not run '\S+' with arguments from the 'CUDA' backend"
)


def what_is_missing(error: ErrorInfo) -> str | None:
    """Returns what the error says that it needs, or None if it is about something else."""
    for message in (error.message, *error.restates):
        for need, pattern in _NEEDS.items():
            if found := re.search(pattern, message):
                return f'{need} ("{found[0]}")'
    is_native = error.type in ("RuntimeError", "NotImplementedError") and not error.is_from_python
    if is_native and (found := re.search(_IN_NATIVE_CODE, error.message)):
        return f'native code that needs a real GPU ("{found[0]}")'
    return None


def _recoveries(trace: Trace, rank: int, error: ErrorInfo) -> Iterator[int]:
    """Yields the times of the failed waits that the rank might have got past with a real GPU."""
    for failure in trace.failures:
        message = failure.message if failure.wait.rank == rank else None
        if message and any(message in text for text in error.restates):
            yield failure.snapshot.time


def note_missing_gpus(trace: Trace) -> None:
    """Adds a hazard for each rank that failed for want of a real GPU, and not by a fault."""
    errors = (ErrorInfo("RuntimeError", fault.message) for fault in trace.faults if fault.message)
    injected = [error.message for error in errors if what_is_missing(error)]
    hazards = []
    for rank, end in (*trace.ends.items(), (PARENT, trace.parent)):
        if end is None or (error := end.error or (end.wait and end.wait.site.handling)) is None:
            continue
        if error.is_signal:  # it has no message of a library's
            continue
        if any(message in text for message in injected for text in (error.message, *error.causes)):
            continue
        if what := what_is_missing(error):
            time = end.wait.since if end.wait and not end.error else end.time
            time = min([time, *_recoveries(trace, rank, error)])
            hazards.append(
                TimedEvent(rank, time, Hazard("unsupported", what, CallSite(error.frames)))
            )
    trace.events += sorted(hazards, key=lambda hazard: hazard.time)
