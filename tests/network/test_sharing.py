import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from emulator.kernel.clock import Clock
from emulator.network import paths
from emulator.network.cluster import Tier
from emulator.network.sharing import BandwidthSharing, Demand, Flow
from emulator.scenario.cluster import build
from tests.running import scenario

CLUSTER = build({"gpus_per_node": 2, "nics_per_node": 1}, world=6, nodes=3)
SHARES = st.sampled_from([0.25, 0.5, 1])
OPERATIONS = st.lists(
    st.tuples(
        st.frozensets(st.integers(0, 5), min_size=2),
        st.integers(0, 5).map(lambda it: it * 400_000),  # its start
        st.integers(1, 4).map(lambda it: it * 1_000_000),
        st.builds(Demand, SHARES, SHARES),
    ),
    min_size=2,
    max_size=6,
)


def simulated(operations):
    clock, sharing, shared, ends = Clock(), BandwidthSharing(CLUSTER), {}, {}

    def start(index, ranks, time, demand):
        if ranks not in shared:
            shared[ranks] = sharing.register(paths.among(CLUSTER, sorted(ranks)))

        def done(flow):
            assert index not in ends
            ends[index] = clock.now

        Flow(clock, shared[ranks], time, demand, done)

    for index, (ranks, at, *rest) in enumerate(operations):
        clock.after(at, lambda it=(index, ranks, *rest): start(*it))
    while (time := clock.next_time()) < math.inf:
        clock.advance(time)
    return ends


def worked_out(operations):
    """The plain way: all loads anew at every start and end."""
    loads = [
        {
            link: demand.on(group)
            for group in paths.among(CLUSTER, sorted(ranks)).link_groups
            if group.tier in (Tier.LOCAL, Tier.NIC)
            for link in group.links
        }
        for ranks, _, _, demand in operations
    ]
    left, now, ends = {index: it[2] for index, it in enumerate(operations)}, 0, {}
    while left:
        going = [index for index in left if operations[index][1] <= now]
        paces = {
            index: max(1, *(sum(loads[it].get(link, 0) for it in going) for link in loads[index]))
            for index in going
        }
        waits = [operations[index][1] - now for index in left if index not in going]
        step = min([*waits, *(left[index] * pace for index, pace in paces.items())])
        now += step
        for index, pace in paces.items():
            left[index] -= step / pace
            if left[index] < 1e-3:
                ends[index] = now
                del left[index]
    return ends


@settings(max_examples=30)
@given(OPERATIONS)
def test_operations_end_when_the_plain_sum_over_all_links_says(operations):
    assert simulated(operations) == pytest.approx(worked_out(operations), abs=20)


def replicas(nics, at_once):
    return scenario(f"""
        backend: nccl
        data: false
        cluster: {{nodes: 4, gpus_per_node: 4, nics_per_node: {nics}}}
        mesh: {{data: 4, tensor: 4}}
        steps:
          - all_reduce: {{group: data, bytes: 1GiB, ranks: {{tensor: 0-{at_once - 1}}}}}
    """).virtual_seconds


def test_groups_slow_each_other_only_where_they_share_a_nic():
    alone = replicas(nics=4, at_once=1)
    assert replicas(nics=4, at_once=4) == alone
    assert replicas(nics=2, at_once=4) == pytest.approx(2 * alone, rel=0.01)
    assert replicas(nics=1, at_once=3) == pytest.approx(3 * alone, rel=0.01)


def test_the_two_directions_of_a_link_do_not_share():
    def took(*pairs):
        steps = "".join(
            f"\n          - send: {{bytes: 1GiB, ranks: {a}, dst: {b}}}"
            f"\n          - recv: {{bytes: 1GiB, ranks: {b}, src: {a}}}"
            for a, b in pairs
        )
        return scenario(f"""
        backend: nccl
        data: false
        cluster: {{nodes: 2, gpus_per_node: 2, nics_per_node: 1}}
        steps:{steps}""").virtual_seconds

    assert took((0, 2), (3, 1)) == took((0, 2))
    assert took((0, 2), (1, 3)) == pytest.approx(2 * took((0, 2)), rel=0.01)
