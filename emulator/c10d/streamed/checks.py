"""Argument checks that NCCL and UCC share, from torch's common code."""

from __future__ import annotations

import torch

from emulator.c10d.gloo.checks import Checks, bad_splits
from emulator.c10d.gloo.reductions import OP_NAMES
from emulator.c10d.invocations import Invocation
from emulator.c10d.plans import as_real

BIT_OPS = ("BAND", "BOR", "BXOR")
CARRIED = frozenset(
    {torch.float16, torch.bfloat16, torch.float32, torch.float64}
    | {torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64}
)


def reduce_op(call: Invocation) -> str | None:
    boxed = call.get("reduce_op")
    return None if boxed is None else OP_NAMES[boxed.op()]


def real_dtype(call: Invocation) -> torch.dtype:
    return as_real(call.share[0]).dtype


def check_splits(call: Invocation) -> None:
    for side, tensors in (("input", call.inputs), ("output", call.outputs)):
        if problem := bad_splits(call.get(f"{side}_split_sizes"), tensors[0], call.group.size()):
            raise RuntimeError(problem)


def check_rooted_lists(call: Invocation, checks: Checks) -> None:
    """Of a gather or a scatter."""
    size, is_gather = call.group.size(), call.name == "gather_"
    checks.root(call.get("root_rank"), size)
    lists, side = (call.args[0], "output") if is_gather else (call.args[1], "input")
    checks.roots_list(lists, side, size, call.is_root)
    checks.alike(lists[0] if lists else [], call.share[0])
