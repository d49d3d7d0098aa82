"""Names that an older tree imports, calls or mocks, and that torch has since changed."""

import importlib
import types

import torch.distributed as dist

RENAMED = {
    "common_distributed": {"MultiProcContinousTest": "MultiProcContinuousTest"},
    "common_fsdp": {"test_compiled_fsdp": "compiled_fsdp_test"},
}
# The old names still exist, but torch and its harness call and mock only the new ones.
COLLECTIVES = {
    "all_gather_into_tensor": "all_gather_single",
    "reduce_scatter_tensor": "reduce_scatter_single",
}


def _alias(name):
    return property(
        lambda module: getattr(module, name),
        lambda module, value: setattr(module, name, value),
        lambda module: delattr(module, name),
    )


def restore():
    aliases = {old: _alias(new) for old, new in COLLECTIVES.items() if hasattr(dist, new)}
    for old in aliases:
        delattr(dist, old)  # or a mock would put the old function back under the new name
    dist.__class__ = type("module", (types.ModuleType,), aliases)
    for name, renamed in RENAMED.items():
        module = importlib.import_module(f"torch.testing._internal.{name}")
        for old, new in renamed.items():
            vars(module).setdefault(old, getattr(module, new))
