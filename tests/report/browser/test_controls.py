"""The mouse, the keyboard and fingers on the timeline."""

import pytest

from tests.report.browser.probes import NEXT_FRAMES, box_of, details, labels, view
from tests.running import scenario

pytestmark = pytest.mark.slow


def test_a_click_shows_shapes_group_and_source(visit):
    page = visit("stall")
    left, right, y = box_of(page, 1, 1)
    page.mouse.click((left + right) / 2, y)
    details = page.inner_text(".details")
    for part in ("all_reduce #2 on rank 1", "float32[4, 2]", "default · ranks 0-3", "samples.py:"):
        assert part in details
    assert "dist.all_reduce(torch.ones(4, 2))" in details


def test_a_click_on_a_fault_shows_it(visit):
    page = visit("stall")
    left, _, y = box_of(page, 2, -1)
    page.mouse.click(left, y)
    assert "stall: {rank: 2, before: all_reduce, nth: 3}" in page.inner_text(".details")


def test_the_wheel_zooms_around_the_pointer_and_a_drag_pans(visit):
    page = visit("stall")
    left, right, y = box_of(page, 0, 1)
    page.mouse.move(left, y)
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    page.evaluate(NEXT_FRAMES)
    zoomed = box_of(page, 0, 1)
    assert zoomed[0] == pytest.approx(left, abs=1)
    assert zoomed[1] > right + 20
    page.mouse.down()
    page.mouse.move(left - 100, y, steps=4)
    page.mouse.up()
    assert box_of(page, 0, 1)[0] == pytest.approx(left - 100, abs=2)


def test_keys_zoom_pan_and_select(visit):
    page = visit("stall")
    first = view(page)
    page.locator(".chart").focus()
    page.keyboard.press("+")
    zoomed = view(page)
    assert zoomed[1] - zoomed[0] < first[1] - first[0]
    page.keyboard.press("ArrowRight")
    assert view(page)[0] > zoomed[0]
    page.keyboard.press("f")
    assert view(page) == first
    for key in (",", "ArrowDown", "ArrowDown"):
        page.keyboard.press(key)
    assert page.inner_text(".details").startswith("all_reduce #2 on rank 2")


def test_a_fold_opens_and_a_rank_can_be_found(visit):
    page = visit("crowd")
    assert labels(page) == ["▸ 23 ranks", "rank 13"]
    page.fill(".find", "22")
    page.press(".find", "Enter")
    assert labels(page) == ["▾ 23 ranks", "rank 22", "rank 13"]
    assert page.inner_text(".details").startswith("all_reduce #3 on rank 22")
    page.click("button.label")
    page.click("button.label")
    assert labels(page)[1:4] == ["rank 0", "rank 1", "rank 2"]
    page.fill(".find", "24")
    page.press(".find", "Enter")
    assert page.evaluate("document.querySelector('.find').validationMessage").endswith("0 to 23.")


@pytest.mark.parametrize("width", [400, 1200])
def test_a_click_brings_the_details_into_a_low_window_and_leaves_its_bar_in_sight(visit, width):
    page = visit("stall", width, 650)
    page.evaluate("document.querySelector('.chart').scrollIntoView({block: 'end'})")
    left, right, y = box_of(page, 3, 1)
    page.mouse.click((left + right) / 2, y)
    box = page.locator(".details").bounding_box()
    assert details(page).startswith("all_reduce #2 on rank 3")
    assert 0 < box_of(page, 3, 1)[2] < box["y"] < box["y"] + box["height"] <= 650


@pytest.mark.parametrize("slant", [0, 12])
def test_a_pinch_zooms(visit, slant):
    page = visit("stall", 400, 650)
    page.evaluate("document.querySelector('.chart').scrollIntoView({block: 'center'})")
    (start, end), before, y = view(page), details(page), box_of(page, 1, 0)[2]
    session = page.context.new_cdp_session(page)
    for step, kind in enumerate(["touchStart", *["touchMove"] * 4]):
        fingers = [
            {"x": 250 + side * (20 + 10 * step), "y": y + side * slant * step} for side in (-1, 1)
        ]
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})
        page.evaluate(NEXT_FRAMES)
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    assert view(page)[1] - view(page)[0] < (end - start) / 2.5
    assert details(page) == before


def titles_after(page, *keys):
    page.locator(".chart").focus()
    return [page.keyboard.press(key) or page.inner_text(".details b") for key in keys]


def test_keys_reach_faults_and_ends(visit):
    page = visit("stall")
    page.fill(".find", "2")
    page.press(".find", "Enter")
    titles = titles_after(page, ".", ",", ",", ",")
    assert (titles[0], *titles[2:]) == ("stuck", "injected stall", "all_reduce #2")


def test_keys_reach_a_rank_that_made_no_call(visit):
    page = visit(scenario("{world: 2, steps: [barrier: {ranks: [0]}]}").to_dict())
    assert titles_after(page, "ArrowDown") == ["finished"]


def test_the_focus_stays_when_the_attempt_or_the_scale_changes(visit):
    page = visit("restart")
    page.get_by_text("attempt 0: crash").press("Enter")
    assert page.locator(":focus").all_inner_texts() == ["attempt 0: crash"]
    page = visit("crowd")
    page.press("button.label", "t")
    assert page.locator("button.label:focus").count() == 1
