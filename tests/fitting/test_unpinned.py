"""Constants that the measurements do not pin down."""

import pytest

from emulator.network import fitting
from emulator.network.fitting import Sample
from emulator.network.paths import GroupPlacement
from emulator.network.patterns import Load, Pattern
from emulator.scenario import cluster
from tests.fitting.test_fit import log

PRESET = cluster.build({"gpu": "h100"}, 1, 1).timing
SIZES = [4**power for power in range(2, 17)]


def sweep(kind, nodes=1, ranks=8, timing=PRESET, sizes=SIZES, extra=0):
    placement = GroupPlacement(ranks * nodes, nodes, ranks, ranks, ranks)
    samples = [Sample(placement, Load(Pattern(kind), size), 0) for size in sizes]
    return [it._replace(time=fitting.predict(timing, it) + extra) for it in samples]


@pytest.mark.parametrize("kind", ["all_to_all", "gather", "scatter"])
@pytest.mark.parametrize(("nodes", "latency"), [(1, "local_latency"), (4, "network_latency")])
def test_a_latency_that_an_all_reduce_would_magnify_keeps_its_preset(kind, nodes, latency):
    slow = PRESET.with_fit({latency: 10 * getattr(PRESET, latency)})
    fit = fitting.fit(PRESET, sweep(kind, nodes, timing=slow))
    assert latency in fit.unpinned.keys() - fit.constants.keys()
    small = sweep("all_reduce", nodes)[0]
    assert fitting.predict(PRESET.with_fit(fit.constants), small) < 1.5 * small.time


@pytest.mark.parametrize("kind", ["all_gather", "reduce_scatter", "broadcast"])
@pytest.mark.parametrize("nodes", [2, 8])
def test_any_ring_shows_that_a_network_is_slower_than_its_preset(kind, nodes):
    slow = PRESET.with_fit({"network_latency": 30 * PRESET.network_latency})
    fitted = PRESET.with_fit(fitting.fit(PRESET, sweep(kind, nodes, timing=slow)).constants)
    small = sweep("all_reduce", nodes, timing=slow)[0]
    assert fitting.predict(fitted, small) == pytest.approx(small.time, rel=0.1)


@pytest.mark.parametrize("kind", ["send", "all_reduce"])
def test_two_ranks_show_the_launch_time_and_no_latency(kind):
    fit = fitting.fit(PRESET, sweep(kind, ranks=2, extra=30_000))
    assert "local_latency" in fit.unpinned
    assert fit.constants["launch"] == pytest.approx(PRESET.launch + 30_000, rel=0.1)


def test_large_all_reduces_do_not_let_all_to_all_set_a_latency():
    large = sweep("all_reduce", 4, sizes=[1 << 25, 1 << 27, 1 << 28, 1 << 30])
    fit = fitting.fit(PRESET, sweep("all_to_all", 4, extra=100_000) + large)
    small = sweep("all_reduce", 4)[0]
    assert fitting.predict(PRESET.with_fit(fit.constants), small) < 1.5 * small.time


def test_a_bandwidth_does_not_make_up_for_a_latency_that_keeps_its_preset():
    fit = fitting.fit(PRESET, sweep("all_to_all", nodes=4, extra=100_000))
    assert fit.constants == pytest.approx({"network_bandwidth": PRESET.network_bandwidth}, rel=0.1)


def test_all_to_all_alone_changes_no_small_all_reduce_on_one_node():
    fit = fitting.fit(PRESET, sweep("all_to_all", extra=50_000))
    assert "launch" in fit.unpinned
    assert fit.constants == pytest.approx({"local_bandwidth": PRESET.local_bandwidth}, rel=0.1)


def test_of_constants_that_cannot_be_told_apart_one_is_fitted():
    samples = sweep("all_reduce", sizes=[8, 64, 512], extra=20_000)
    fit = fitting.fit(PRESET, samples)
    assert fit.unpinned["local_latency"] == "launch"
    assert fit.constants == pytest.approx({"launch": PRESET.launch + 20_000}, rel=0.02)


def test_the_measurements_that_are_advised_pin_every_constant_down():
    truth = {"launch": 9000, "local_latency": 900, "local_bandwidth": 250}
    truth |= {"network_latency": 6000, "network_bandwidth": 12}
    shapes = (1, 2), (1, 8), (4, 8)
    timing = PRESET.with_fit(truth)
    fit = fitting.fit(
        PRESET, [it for shape in shapes for it in sweep("all_reduce", *shape, timing)]
    )
    assert not fit.unpinned
    assert fit.constants == pytest.approx(truth, rel=0.1)


def test_the_output_names_the_constant_and_what_to_measure(command, script):
    script(log(nodes=4), "four.log")
    _, out, err = command("fit", "four.log")
    assert "launch" not in out
    assert "launch: the times cannot tell it from network_latency" in err
    assert "Measure all_reduce from 8 bytes up, on one node." in err
