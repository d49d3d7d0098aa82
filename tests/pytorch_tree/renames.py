"""Names in torch's test helpers that an older tree imports, and that torch has since changed."""

import importlib

RENAMED = {
    "common_distributed": {"MultiProcContinousTest": "MultiProcContinuousTest"},
    "common_fsdp": {"test_compiled_fsdp": "compiled_fsdp_test"},
}


def restore():
    for name, renamed in RENAMED.items():
        module = importlib.import_module(f"torch.testing._internal.{name}")
        for old, new in renamed.items():
            vars(module).setdefault(old, getattr(module, new))
