"""The page as a user meets it. `make test-browser` installs what these need."""

import contextlib
import random
import shutil

import pytest

from dryrank.report.page import render_page
from dryrank.report.reading import from_dict, read_result
from emulator.errors import InputError
from tests.report import samples
from tests.report.test_page import with_markup
from tests.report.test_reading import damaged
from tests.running import scenario

playwright = pytest.importorskip("playwright.sync_api")
pytestmark = pytest.mark.slow

OFF_THE_NETWORK = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
TIMELINE = "document.querySelector('.run').timeline"
NEXT_FRAMES = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        path = shutil.which("chromium") or pytest.fail("chromium is not on the PATH")
        yield driver.chromium.launch(executable_path=path, args=OFF_THE_NETWORK)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a result's page. An error, a refusal by the policy or a request fails the test."""
    context, troubles = browser.new_context(viewport={"width": 1280, "height": 1000}), []
    file = tmp_path / "page.html"

    def open_page(data):
        data = samples.data(data) if isinstance(data, str) else data
        file.write_bytes(render_page(from_dict(data) if isinstance(data, dict) else data))
        page = context.new_page()
        for event in ("pageerror", "dialog"):
            page.on(event, lambda it: troubles.append(str(it)))
        page.on("console", lambda it: it.type != "error" or troubles.append(it.text))
        page.on("request", lambda it: it.url == file.as_uri() or troubles.append(it.url))
        page.goto(file.as_uri())
        return page

    yield open_page
    context.close()
    assert troubles == []


def view(page):
    return page.evaluate(f"[{TIMELINE}.from, {TIMELINE}.to]")


def box_of(page, lane, bar):
    """The left and right ends of a bar, and the height of its middle, in the window."""
    return page.evaluate(
        f"""([lane, bar]) => {{
            const {{ from, to, model }} = {TIMELINE}, it = model.lanes[lane].bars.at(bar);
            const box = document.querySelector(".plot").getBoundingClientRect();
            const x = (place) => box.left + ((place - from) / (to - from)) * box.width;
            return [x(it.from), x(it.to), box.top + middleOf(it)];
        }}""",
        [lane, bar],
    )


def colour_at(page, x, y):
    return page.evaluate(
        """([x, y]) => {
            const canvas = document.querySelector(".plot"), box = canvas.getBoundingClientRect();
            return [...canvas.getContext("2d").getImageData(x - box.left, y - box.top, 1, 1).data];
        }""",
        [x, y],
    )


def labels(page):
    return page.locator(".label b").all_inner_texts()


@pytest.mark.parametrize("name", [*samples.NAMES, "stored"])
def test_a_page_opens_with_the_diagnosis_above_the_timeline(visit, name):
    page = visit(name)
    assert page.locator("h1").bounding_box()["y"] < page.locator(".chart").bounding_box()["y"]
    assert labels(page)
    page.locator(".chart").focus()
    for key in ("t", "+", "0", ".", "ArrowDown", "t", "-", "f", "Escape"):
        page.keyboard.press(key)


def test_microseconds_of_work_stay_readable_beside_half_an_hour_of_nothing(visit):
    page = visit("stall")
    left, right, y = box_of(page, 0, 0)
    assert right - left > 80
    red, _, blue, _ = colour_at(page, right - 4, y)
    assert blue > red
    page.get_by_role("button", name="Time", exact=True).click()
    left, right, _ = box_of(page, 0, 0)
    assert right - left < 1


def test_a_click_shows_shapes_group_and_source(visit):
    page = visit("stall")
    left, right, y = box_of(page, 1, 1)
    page.mouse.click((left + right) / 2, y)
    details = page.inner_text(".details")
    for part in ("all_reduce #2 on rank 1", "float32[4, 2]", "default · ranks 0-3", "samples.py:"):
        assert part in details
    assert "dist.all_reduce(torch.ones(4, 2))" in details


def test_each_stream_has_a_row_of_compute_below_the_calls(visit):
    page = visit("compute")
    main, side, call = (box_of(page, 1, bar) for bar in range(3))
    assert call[2] < main[2] < side[2]
    page.mouse.click((main[0] + main[1]) / 2, main[2])
    details = page.inner_text(".details")
    for part in ("40 operators on rank 1", "GPU 1, default stream", "took 1 ms", "samples.py:"):
        assert part in details
    assert page.locator(".legend .compute").is_visible()
    assert not visit("stall").locator(".legend .compute").is_visible()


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


def test_a_world_of_16384_is_two_lanes_on_a_small_page(visit):
    data = scenario("""
        backend: nccl
        cluster: {nodes: 2048, gpus_per_node: 8}
        data: false
        steps: [all_reduce, all_reduce]
        faults: [stall: {rank: 9001, before: all_reduce, nth: 2}]
    """).to_dict()
    assert len(render_page(from_dict(data))) < 100_000
    page = visit(data)
    assert labels(page) == ["▸ 16,383 ranks", "rank 9001"]
    page.fill(".find", "12345")
    page.press(".find", "Enter")
    assert "on rank 0, which stands for rank 12345" in page.inner_text(".details")


def test_the_graph_draws_a_cycle(visit):
    page = visit("cycle")
    assert page.locator(".node b").all_inner_texts() == ["rank 0", "rank 1", "rank 2"]
    assert page.locator(".graph path.cycle").count() == 3
    page.locator(".node").last.click()
    assert page.inner_text(".details").startswith("recv from 0 on rank 2")


def test_a_damaged_file_that_is_let_through_still_opens(visit, tmp_path):
    file, chance, opened = tmp_path / "result.json", random.Random(0), 0
    while opened < 40:
        file.write_bytes(damaged(chance))
        with contextlib.suppress(InputError):
            visit(read_result(str(file))).close()
            opened += 1


def test_a_send_is_linked_to_its_own_receive(visit):
    links = visit("exchange").evaluate(
        f"[...{TIMELINE}.model.links.values()].map((bars) => bars.map((bar) => bar.label))"
    )
    assert links.count(["send to 1", "recv from 0"]) == 2


def test_a_run_with_restarts_opens_at_the_attempt_that_failed(visit):
    page = visit("restart")
    assert page.inner_text(".attempts [aria-pressed=true]") == "attempt 0: crash"
    assert page.locator(".label.culprit").count() == 1
    page.get_by_text("attempt 1: ok").click()
    assert page.locator(".label.culprit").count() == 0
    assert not page.locator(".waits").is_visible()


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
