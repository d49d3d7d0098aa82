"""Which code computes an operator on a virtual GPU."""

from __future__ import annotations

from emulator.cuda.operators import attention, elementwise, flex, matmuls, norms

STAND_INS = {
    f"aten::{name}": kernel
    for module in (attention, elementwise, matmuls, norms)
    for name, kernel in module.STAND_INS.items()
} | {f"dryrank::{name}": kernel for name, kernel in flex.STAND_INS.items()}
