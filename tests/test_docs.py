import re
from pathlib import Path
from typing import NamedTuple

import pytest
from ruamel.yaml import YAML

from dryrank.inputs import trials
from dryrank.running.hardware_races import RACES
from emulator.diagnosis.findings import CODES
from emulator.scenario.expectations import Expect, OfRank
from emulator.scenario.fault_triggers import Triggered
from emulator.scenario.faults import FaultEntry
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


class Block(NamedTuple):
    language: str
    text: str
    follows_a_block: bool


def blocks(page):
    found = re.finditer(r"^```(\w*)\n(.*?)^```", text := page.read_text(), re.DOTALL | re.M)
    return [Block(it[1], it[2], text[: it.start()].rstrip().endswith("```")) for it in found]


def as_a_scenario(text):
    """An excerpt gets the keys that it lacks. None for YAML of another kind."""
    keys = set(re.findall(r"^(\w+):", text, re.M))
    if not keys or "jobs" in keys:
        return None
    text += "steps: [barrier]\n" * keys.isdisjoint({"steps", "script", "entry"})
    return text + "world: 4\n" * keys.isdisjoint({"world", "cluster", "mesh"})


SCENARIOS = [
    pytest.param(text, id=page.name)
    for page in PAGES
    for block in blocks(page)
    if block.language == "yaml" and (text := as_a_scenario(block.text))
]


def is_cheap(text):
    """Raises for a scenario with a mistake."""
    trial = trials.trial_of_scenario(YAML(typ="safe", pure=True).load(text), trials.RunSettings())
    return trial.job.world <= 64 and trial.loaded.scenario.steps is not None


@pytest.mark.parametrize("cheap", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("text", SCENARIOS)
def test_an_example_scenario_is_valid_and_does_what_it_says(text, cheap):
    if is_cheap(text) == cheap:
        result = scenario(text)
        assert all(fault.fired for fault in result.faults), str(result)
        assert result.passed or (result.faults and "\nexpect:" not in text), str(result)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()
    ] == []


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


def test_every_path_in_the_architecture_page_exists():
    text = (ROOT / "docs/architecture.md").read_text()
    paths = set(re.findall(r"`([\w/]+/(?:\w+\.py)?)`", text))
    bases = ROOT, ROOT / "dryrank", ROOT / "emulator"
    assert len(paths) > 50
    assert {path for path in paths if not any((base / path).exists() for base in bases)} == set()
