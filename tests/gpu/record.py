"""What a real machine showed, as a file that can be committed.

It holds no text from the backend, which would name hosts and paths: an error is only its type.
"""

from __future__ import annotations

import json
import platform
from dataclasses import asdict, dataclass, field
from datetime import date
from pathlib import Path

import torch

from tests.gpu.checks import CHECKS
from tests.gpu.observing import Observed, differences, observe

COMMITTED = Path(__file__).parent / "records"


@dataclass
class Record:
    backend: str
    machine: dict[str, str]
    observed: dict[str, Observed] = field(default_factory=dict)  # by check
    not_observed: dict[str, str] = field(default_factory=dict)  # and why

    def save(self, path: Path) -> None:
        """A kill at any moment leaves a whole file."""
        (draft := path.with_suffix(".new")).write_text(json.dumps(asdict(self), indent=1) + "\n")
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> Record:
        return cls(**json.loads(path.read_text()))

    def departures(self, name: str) -> list[str]:
        """Emulates a check, and returns where that differs from the record and should not."""
        if (check := CHECKS.get(name)) is None:
            return [f"there is no check {name} any more"]
        run = observe(check, self.backend, is_real=False)
        if run.observed is None:
            return [f"the emulated run broke:\n{run.log}"]
        found = differences(check, self.observed[name], run.observed)
        return [str(difference) for difference in found if not difference.why_open]


def describe_machine(backend: str) -> dict[str, str]:
    facts = {
        "date": date.today().isoformat(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    if backend == "nccl":
        facts["gpu"], facts["cuda"] = torch.cuda.get_device_name(), str(torch.version.cuda)
        facts["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return facts
