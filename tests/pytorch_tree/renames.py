"""Names that an older tree imports or mocks, and that torch has since changed."""

import importlib
from unittest import mock

import torch.distributed as dist

RENAMED = {
    "common_distributed": {"MultiProcContinousTest": "MultiProcContinuousTest"},
    "common_fsdp": {"test_compiled_fsdp": "compiled_fsdp_test"},
}
# The old names still exist, but torch itself calls the new ones, so only a mock of those counts.
MOCKED = {
    "torch.distributed.all_gather_into_tensor": "all_gather_single",
    "torch.distributed.reduce_scatter_tensor": "reduce_scatter_single",
}


def restore():
    find = mock._get_target
    targets = {old: f"torch.distributed.{new}" for old, new in MOCKED.items() if hasattr(dist, new)}
    mock._get_target = lambda target: find(targets.get(target, target))
    for name, renamed in RENAMED.items():
        module = importlib.import_module(f"torch.testing._internal.{name}")
        for old, new in renamed.items():
            vars(module).setdefault(old, getattr(module, new))
