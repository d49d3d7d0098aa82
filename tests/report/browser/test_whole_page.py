"""The page as a whole: that it opens, fits its window, and keeps text as text."""

import contextlib
import json
import random

import pytest

from dryrank.report.reading import read_result
from emulator.errors import InputError
from tests.report import samples, test_profile
from tests.report.browser.probes import (
    NEXT_FRAMES,
    box_of,
    colour_at,
    labels,
    sticking_out,
)
from tests.report.test_page import with_markup
from tests.report.test_reading import damaged

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", [*samples.NAMES, "stored"])
def test_a_page_opens_with_the_diagnosis_above_the_timeline(visit, name):
    page = visit(name)
    assert page.locator("h1").bounding_box()["y"] < page.locator(".chart").bounding_box()["y"]
    assert labels(page)
    page.locator(".chart").focus()
    for key in ("t", "+", "0", ".", "ArrowDown", "t", "-", "f", "Escape"):
        page.keyboard.press(key)


def test_a_damaged_file_that_is_let_through_still_opens(visit, tmp_path):
    file, chance, opened = tmp_path / "result.json", random.Random(0), 0
    while opened < 40:
        file.write_bytes(damaged(chance))
        with contextlib.suppress(InputError):
            visit(read_result(str(file))).close()
            opened += 1


def test_a_suites_scenario_is_drawn_when_it_is_opened(visit):
    entries = [
        {"file": name, "status": "passed", "summary": "", "result": samples.data(name)}
        for name in ("stall", "cycle")
    ]
    page = visit({"format": 1, "scenarios": entries})
    page.locator("summary").last.click()
    page.wait_for_selector(".label")
    assert labels(page) == ["rank 0", "rank 1", "rank 2"]


def test_text_stays_text(visit):
    page = visit(with_markup(samples.data("stall")))
    for part in ("h1", ".details", ".graph"):
        assert "<img src=x onerror=alert(1)>" in page.inner_text(part)
    assert page.locator("img").count() == 0


def test_the_timeline_follows_the_dark_theme(visit):
    page = visit("stall")
    _, right, y = box_of(page, 0, 0)
    light = colour_at(page, right - 4, y)
    page.emulate_media(color_scheme="dark")
    page.evaluate(NEXT_FRAMES)
    assert sum(colour_at(page, right - 4, y)) > sum(light)


@pytest.mark.parametrize("name", ["stall", "markup", "stored"])
def test_a_rank_and_its_source_line_fit_a_phone_together(visit, name):
    assert sticking_out(visit(name, 400), "html, .card, .finding :is(th, td)") == []


@pytest.mark.parametrize("width", [400, 700, 1200])
def test_memory_and_step_time_fit_the_window(visit, width):
    page = visit(test_profile.run(test_profile.train, 4, args=[256, 2]).to_dict(), width)
    assert sticking_out(page, "html, .profile, .profile td") == []
    chart = page.locator(".memory svg").bounding_box()
    assert page.locator(".memory polyline").first.bounding_box()["height"] > chart["height"] / 4
    label = page.locator(".times span").nth(1).bounding_box()
    middle = label["x"] + label["width"] / 2
    assert middle == pytest.approx(chart["x"] + chart["width"] / 4, abs=2)


def test_a_run_with_a_few_bytes_on_its_gpus_has_no_table_of_memory(visit):
    data = samples.data("queued")
    assert data["profile"]["memory"]
    assert visit(data).locator(".profile").count() == 0


def test_training_on_the_cpu_has_no_table_of_step_times(visit):
    data = test_profile.run(test_profile.train).to_dict()
    data["profile"]["memory"] = []
    assert data["profile"]["steps"]
    assert visit(data).locator(".profile").count() == 0


def test_the_command_that_reproduces_a_run_is_on_its_page(visit, command, script, tmp_path):
    file = script("world: 2\nsteps: [barrier: {ranks: [0]}]\n", "<img src=x>.yaml")
    printed = command("run", file, "--json", "r.json")[2].splitlines()[-1]
    page = visit(json.loads((tmp_path / "r.json").read_text()), 400)
    assert page.locator(".reproduce").all_inner_texts() == [printed]
    assert (page.locator("img").count(), sticking_out(page, "html")) == (0, [])
    assert visit("stored").locator(".reproduce").count() == 0
