import re
import subprocess
import sys
from pathlib import Path

import pytest

from emulator.diagnosis.findings import CODES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(code, id=page.name)
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_passes_its_own_assertions(code):
    assert "assert " in code
    exec(code, {})


def test_every_code_is_documented_with_its_kind():
    rows = re.findall(r"^\| `([a-z-]+)` \| (\w+) \|", (ROOT / "docs/findings.md").read_text(), re.M)
    assert dict(rows) == {code: verdict.value for code, verdict in CODES.items()}


def test_the_readme_shows_what_the_demo_prints():
    command = [
        sys.executable,
        "-m",
        "dryrank",
        "run",
        "-n",
        "4",
        "scenarios/training/uneven_batches.py",
    ]
    demo = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    shown = re.search(r"```\n(hang: .*?)```", PAGES[0].read_text(), re.DOTALL)[1]
    assert demo.returncode == 1
    assert shown in demo.stderr
