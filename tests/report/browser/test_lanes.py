"""What the timeline draws: bars, flags, folds and attempts."""

import time

import pytest
import torch.distributed as dist

from dryrank.report.page import render_page
from dryrank.report.reading import from_dict
from tests.report import samples
from tests.report.browser.probes import TIMELINE, box_of, colour_at, details, labels, painted
from tests.running import run, scenario

pytestmark = pytest.mark.slow


def test_microseconds_of_work_stay_readable_beside_half_an_hour_of_nothing(visit):
    page = visit("stall")
    left, right, y = box_of(page, 0, 0)
    assert right - left > 80
    red, _, blue, _ = colour_at(page, right - 4, y)
    assert blue > red
    page.get_by_role("button", name="Time", exact=True).click()
    left, right, _ = box_of(page, 0, 0)
    assert right - left < 1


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


def test_a_send_is_linked_to_its_own_receive(visit):
    links = visit("exchange").evaluate(
        f"[...{TIMELINE}.model.links.values()].map((bars) => bars.map((bar) => bar.label))"
    )
    assert links.count(["send to 1", "recv from 0"]) == 2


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
    for text in ("9,001", " rank 9 001", "9_001"):
        page.locator(".chart").press("Escape")
        page.fill(".find", text)
        page.press(".find", "Enter")
        assert "on rank 9001" in details(page)


def test_a_folded_lane_does_not_show_one_ranks_peer_as_that_of_all(visit):
    data = scenario("""
        world: 1100
        data: false
        steps: [isend: {dst: next}, recv: {src: previous}, wait]
    """).to_dict()
    page = visit(data)
    page.fill(".find", "700")
    page.press(".find", "Enter")
    assert {text for text, _ in painted(page, ".plot")} == {"send", "recv", "finished"}
    assert "rank 0's peer" in details(page)


@pytest.mark.parametrize("has_data", ["true", "false"])
def test_a_group_has_its_scenarios_name(visit, has_data):
    result = scenario(f"""
        world: 3
        data: {has_data}
        groups: {{loaders: 0-1}}
        steps: [barrier: {{group: loaders, ranks: 0}}]
    """)
    page = visit(result.to_dict())
    assert "loaders · ranks 0-1" in details(page)
    assert "ranks 0-1 (loaders)" in page.inner_text(".graph")


def test_a_call_that_fails_at_the_instant_of_a_crash_is_drawn_after_it(visit):
    def late(rank):
        dist.barrier()
        time.sleep(1)
        dist.barrier()

    data = run(late, 2, faults=["crash: {rank: 1, before: barrier, nth: 2}"]).to_dict()
    crash, failed = data["faults"][0]["fired"][0]["time"], data["trace"]["calls"][-1]
    failed["posted"] = failed["ended"] = data["trace"]["ends"][0] = crash
    page = visit(data)
    texts, plot = dict(painted(page, ".plot")), page.locator(".plot").bounding_box()
    left, right, _ = box_of(page, 0, -1)
    assert texts["killed"] - 9 <= left - plot["x"] < right - plot["x"] - 20 < texts["failed"]


@pytest.mark.parametrize("width", [400, 1200])
def test_every_fault_keeps_its_flag(visit, width):
    faults = [*samples.stall(1), *samples.stall(2), "crash: {rank: 3, before: all_reduce, nth: 3}"]
    page = visit(run(samples.loop, 4, faults=faults).to_dict(), width)
    for share in (0.01, 0.5, 0.99):
        page.evaluate(
            f"""(share) => {{
                const it = {TIMELINE}, place = it.axis.leave(it.model.data.faults[0].time);
                it.show(place - 2 * share, place + 2 - 2 * share);
            }}""",
            share,
        )
        flags = [text for text, _ in painted(page, ".axis")]
        assert "point of divergence" in flags
        assert {"3 faults: stall, crash", "3 faults: crash, stall"} & set(flags)


def test_a_run_opens_at_the_attempt_that_its_headline_names(visit):
    crashes = [f"crash: {{rank: 1, before: all_reduce, attempt: {n}}}" for n in range(3)]
    page = visit(run(samples.loop, 2, max_restarts=2, faults=crashes).to_dict())
    assert page.inner_text("h1").startswith("in attempt 2, ")
    assert page.inner_text(".attempts [aria-pressed=true]") == "attempt 2: crash"


def test_a_run_that_recovered_opens_at_the_attempt_that_finished(visit):
    page = visit("restart")
    assert page.inner_text(".attempts [aria-pressed=true]") == "attempt 1: ok"
    assert not page.locator(".waits").is_visible()
    page.get_by_text("attempt 0: crash").click()
    assert page.locator(".label.culprit").count() == 1
