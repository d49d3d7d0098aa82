import re
from pathlib import Path

import pytest

from dryrank.real_races import RACES
from emulator.diagnosis.findings import CODES
from emulator.scenario.expectations import Expect, OfRank
from emulator.scenario.faults import FaultEntry, Triggered
from emulator.scenario.model import Scenario
from emulator.scenario.steps import Step
from tests.running import scenario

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


def test_the_readme_shows_what_the_demo_prints(command, warm, monkeypatch):
    monkeypatch.chdir(ROOT)
    status, _, printed = command("run", "-n", 4, "scenarios/training/uneven_batches.py")
    shown = re.search(r"```\n(hang: .*?)```", PAGES[0].read_text(), re.DOTALL)[1]
    assert status == 1
    assert shown in printed


SCENARIOS = [
    pytest.param(text, id=page.name)
    for page in PAGES
    for text in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)
    if "\nfaults:" in text
]


@pytest.mark.parametrize("text", SCENARIOS)
def test_an_example_scenario_passes(text):
    assert scenario(text).passed


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("scenarios.md", {*Scenario.keys(), *Step.keys(), *Expect.keys(), *OfRank.keys()}),
        ("faults.md", {*FaultEntry.keys(), *Triggered.keys()}),
        ("hardware.md", set(RACES)),
    ],
)
def test_every_name_is_in_the_reference(page, names):
    text = (ROOT / "docs" / page).read_text()
    assert {name for name in names - {"$schema"} if not re.search(f"`{name}[`:]", text)} == set()
