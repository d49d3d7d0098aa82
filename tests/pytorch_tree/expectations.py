"""The lists in `expected/`, which say what each of PyTorch's test files must give."""

import dataclasses
import fnmatch
from pathlib import Path

from ruamel.yaml import YAML

FOLDER = Path(__file__).with_name("expected")
# The lists hold for this tree's tests, on this installed release.
TREE, TORCH = "2.6.", "2.13."

LEFT_OUT = "left out"  # never run
NOT_APPLYING = "does not apply"  # a real torch fails it too
FAILING = "fails"
KINDS = LEFT_OUT, NOT_APPLYING, FAILING


@dataclasses.dataclass(frozen=True)
class Expectations:
    """Tests are named `Class::test`, or by a pattern of such names."""

    file: str  # below test/distributed
    gpus: int = 4
    counts: dict[str, int] = dataclasses.field(default_factory=dict)
    findings: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # in tests that pass
    exceptions: dict[str, dict[str, list[str]]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, file):
        path = FOLDER / Path(file).with_suffix(".yaml")
        if not path.exists():
            return cls(file)
        listed = YAML(typ="safe", pure=True).load(path)
        return cls(file, exceptions={kind: listed.pop(kind, {}) for kind in KINDS}, **listed)

    def exception_for(self, test):
        """Returns the kind and the reason, if the test is not expected to pass."""
        for kind, reasons in self.exceptions.items():
            for reason, patterns in reasons.items():
                if any(fnmatch.fnmatchcase(test, pattern) for pattern in patterns):
                    return kind, reason
        return None

    def findings_for(self, test):
        matching = (codes for p, codes in self.findings.items() if fnmatch.fnmatchcase(test, p))
        return sorted(next(matching, []))


def listed_files():
    return sorted(str(it.relative_to(FOLDER).with_suffix(".py")) for it in FOLDER.rglob("*.yaml"))
