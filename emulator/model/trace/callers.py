"""The parts of torch that make calls on a program's behalf, recognized by their files."""

DDP = "DistributedDataParallel"
_OTHER_TORCH = "torch"

# Paths within torch. When several are on the stack, a diagnosis names the one listed first.
CALLERS = {
    "distributed/fsdp/": "FSDP",
    "nn/parallel/distributed.py": DDP,
    "distributed/algorithms/ddp_comm_hooks/": DDP,
    "distributed/algorithms/join.py": "Join",
    "nn/modules/_functions.py": "SyncBatchNorm",
    "distributed/optim/": "a distributed optimizer",
    "distributed/pipelining/": "a pipeline schedule",
    "distributed/checkpoint/state_dict.py": "the state dict of an FSDP or DTensor model",
    "distributed/checkpoint/": "distributed checkpointing",
    "distributed/tensor/": "DTensor",
    "distributed/device_mesh.py": "DeviceMesh",
    "distributed/_functional_collectives.py": "a functional collective",
    "": _OTHER_TORCH,
}
# The position of each label's first entry above.
RANKING = {label: index for index, label in reversed(list(enumerate(CALLERS.values())))}
API_FILE = "distributed/distributed_c10d.py"
# Files that only pass a call on, and so never count as its caller.
PASS_THROUGH_FILES = (
    API_FILE,
    "distributed/c10d_logger.py",
    "distributed/rendezvous.py",
    "futures/",
    "overrides.py",
    "utils/_device.py",
)
BACKWARD = "_engine_run_backward"  # the function through which every backward pass runs


def caller_in(file: str) -> str | None:
    """Takes a path within torch. Returns None for a file that only passes calls on."""
    if file.startswith(PASS_THROUGH_FILES):
        return None
    return next(name for prefix, name in CALLERS.items() if file.startswith(prefix))


def preferred_caller(known: str | None, other: str) -> str:
    """Returns the one to name, of two parts of torch that are both on the stack."""
    return min(known or other, other, key=RANKING.__getitem__)
