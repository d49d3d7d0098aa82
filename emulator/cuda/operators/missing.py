"""An operator that has no kernel for the CPU and no stand-in: whose fault its error is."""

from __future__ import annotations

import functools
import re
from importlib import resources

from emulator.cuda.devices import Gpus

_NO_KERNEL = re.compile(r"Could not run '(\S+)' with arguments from the '(\w*)CPU' backend")
_DELEGATE = re.compile(r"^  structured_delegate: (\S+)", re.MULTILINE)


@functools.cache
def stock_operators() -> dict[str, str]:
    """Returns each entry of torch's list of operators. A CPU build has that too."""
    file = resources.files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    entries = file.read_text(encoding="utf-8").split("\n- func: ")[1:]
    return {f"aten::{entry.partition('(')[0]}": entry for entry in entries}


def cuda_lacks(name: str, layout: str) -> bool:
    """`layout` begins the dispatch key, as "Sparse" does. Only torch's own are known."""
    if (entry := stock_operators().get(name)) is None:
        return False
    if (delegate := _DELEGATE.search(entry)) and not cuda_lacks(f"aten::{delegate[1]}", layout):
        return False
    return not re.search(rf"^    (\w+, )*{layout}CUDA\b", entry, re.MULTILINE)


def refuse_missing_kernel(gpus: Gpus, error: Exception) -> None:
    """Returns if the error is another, or if a real GPU would raise it too."""
    missing = isinstance(error, NotImplementedError) and _NO_KERNEL.match(str(error))
    if missing and not cuda_lacks(missing[1], missing[2]):
        gpus.rank.refuse(f"the operator {missing[1]}, which has no kernel for the CPU")
