"""The wait-for graph."""

import pytest

from tests.report.browser.probes import sticking_out
from tests.running import scenario

pytestmark = pytest.mark.slow


def test_the_graph_draws_a_cycle(visit):
    page = visit("cycle")
    assert page.locator(".node b").all_inner_texts() == ["rank 0", "rank 1", "rank 2"]
    assert page.locator(".graph .cycle").count() == 3
    page.locator(".node").last.click()
    assert page.inner_text(".details").startswith("recv from 0 on rank 2")


HIDDEN_EDGES = """() => [...document.querySelectorAll(".graph path")].filter((path) => {
    const length = path.getTotalLength();
    return [...Array(39).keys()].some((n) => {
        const { x, y } = path.getPointAtLength((length * (n + 1)) / 40);
        return x < 0 || [...document.querySelectorAll(".node")].some((it) => (
            x > it.offsetLeft + 1 && x < it.offsetLeft + it.offsetWidth - 1 &&
            y > it.offsetTop + 1 && y < it.offsetTop + it.offsetHeight - 1
        ));
    });
}).length"""


def cards(page):
    return sorted(page.locator(".node b").all_inner_texts())


@pytest.mark.parametrize("width", [400, 800, 1200])
def test_a_ring_of_eight_fits(visit, width):
    page = visit(scenario("{world: 8, steps: [recv: {src: next}]}").to_dict(), width)
    assert cards(page) == [f"rank {rank}" for rank in range(8)]
    assert sticking_out(page, ".graph, .node") == []
    assert (page.locator(".graph .cycle").count(), page.evaluate(HIDDEN_EDGES)) == (8, 0)


def test_a_rank_that_waits_for_nobody_in_particular_is_there(visit):
    result = scenario("""
        world: 3
        groups: {pair: 0-1}
        timeout: 1s
        steps:
          - compute: {for: 500ms, ranks: 2}
          - store_get: {key: never, ranks: 2}
          - barrier: {group: pair}
        faults: [stall: {rank: 1, before: barrier}]
    """)
    assert cards(visit(result.to_dict())) == ["rank 0", "rank 1", "rank 2"]


@pytest.mark.parametrize(
    ("steps", "fault", "sides", "edges"),
    [
        ("[barrier]", "{ranks: 0-1, before: barrier}", ["ranks 0-1", "ranks 2-3"], 2),
        (
            "[send: {dst: 1, ranks: 0}, recv: {src: 0, ranks: 1}]",
            "{rank: 0, one_way: true, after: init_process_group}",
            ["rank 0", "rank 1"],
            1,
        ),
    ],
)
def test_a_wait_across_a_cut_link_is_drawn(visit, steps, fault, sides, edges):
    result = scenario(f"{{world: 4, backend: gloo, steps: {steps}, faults: [partition: {fault}]}}")
    page = visit(result.to_dict())
    assert (cards(page), page.locator(".graph .cut").count()) == (sides, edges)
    assert "across a link" in page.inner_text(".waits")
    assert "across a link" not in visit("cycle").inner_text(".waits")
