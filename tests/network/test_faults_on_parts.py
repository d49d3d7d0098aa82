import pytest

import dryrank
from tests.running import reduce_five_times, run, verdict

CLUSTER = {"nodes": 4, "gpus_per_node": 2, "nodes_per_leaf": 2}
GROUPS = {"within": [2, 3], "rail": [0, 2], "other_rail": [1, 3], "afar": [1, 5], "last": [6, 7]}


def on_groups(fault, groups=tuple(GROUPS), size="64MiB", backend="nccl", **more):
    """Each group makes one all-reduce, and none waits for another."""
    steps = [{"all_reduce": {"group": it, "bytes": size, "async_op": True}} for it in groups]
    steps += [{"compute": "1s"}, {"wait": None}]
    keys = {"backend": backend, "cluster": CLUSTER, "groups": GROUPS, "timeout": "10s"}
    return dryrank.run(keys | {"data": False, "steps": steps, "faults": fault and [fault]} | more)


def durations(result):
    """By group; None where it did not get through."""
    names = {tuple(ranks): name for name, ranks in GROUPS.items()}
    found = {}
    for call in result.trace["calls"]:
        name = names[tuple(result.trace["groups"][call["group"]]["ranks"])]
        is_through = call["ended"] is not None and "error" not in call
        found[name] = call["ended"] - call["posted"] if is_through else None
    return found


PARTS = [
    ({"nic": "node1/nic0"}, {"rail"}),
    ({"node": 1, "nic": 1}, {"other_rail"}),
    ({"node": 1}, {"rail", "other_rail"}),
    ({"switch": "leaf1"}, {"other_rail", "afar"}),
    ({"switch": "Spine 3"}, {"afar"}),
    ({"switch": "node1/nvswitch"}, {"within"}),
    ({"link": ["node3/gpu1", "node3/nvswitch"]}, {"last"}),
    ({"link": ["node2/nic1", "node2/gpu1"]}, {"afar"}),
    ({"link": "leaf0 - node0/nic0"}, {"rail"}),
    ({"link": ["leaf3", "spine0"]}, {"afar"}),
]


def steady_id(value):
    """Workers must collect the same ids, and a set's order differs between them."""
    return str(sorted(value) if isinstance(value, set) else value)


@pytest.mark.parametrize(("part", "crossing"), PARTS, ids=steady_id)
def test_a_cut_stops_just_the_groups_that_cross_it(part, crossing):
    result = on_groups({"cut": part})
    assert {name for name, time in durations(result).items() if time is None} == crossing
    assert verdict(result)[:2] == ("hang", "link-down")


@pytest.mark.parametrize(("part", "crossing"), PARTS, ids=steady_id)
def test_a_throttle_slows_just_the_groups_that_cross_it(part, crossing):
    sound, result = durations(on_groups(None)), on_groups({"throttle": part | {"to": "10%"}})
    slowed = {name: time / sound[name] for name, time in durations(result).items()}
    assert {name for name, ratio in slowed.items() if ratio > 1.01} == crossing
    assert min(slowed[name] for name in crossing) > 4
    assert verdict(result)[:2] == ("ok", "slow-part")


def test_a_throttle_takes_bandwidth_and_adds_no_latency():
    fault = {"throttle": {"nic": "node0/nic0", "to": "40Gbps"}}
    for size, slowdown in (4, 1), ("1GiB", 10):
        sound, slow = (durations(on_groups(it, ["rail"], size))["rail"] for it in (None, fault))
        assert slow / sound == pytest.approx(slowdown, rel=0.02)


def test_throttled_groups_share_what_is_left_and_leave_other_links_to_the_rest():
    def took(nic, *groups):
        fault = nic and {"throttle": {"nic": nic, "to": "1%"}}
        cluster = CLUSTER | {"nics_per_node": 1}
        return durations(on_groups(fault, groups, "128MiB", cluster=cluster))

    alone = took("node1/nic0", "rail")["rail"]
    assert took("node1/nic0", "rail", "other_rail")["rail"] == pytest.approx(2 * alone, rel=0.01)
    beside = took("node1/nic0", "rail", "afar")["afar"]
    assert beside == pytest.approx(took(None, "afar")["afar"], rel=0.02)


def test_a_throttle_that_comes_and_goes_costs_what_it_held_back():
    fault = {"throttle": {"nic": "node0/nic0", "to": "25%", "at": "5ms", "for": "8ms"}}
    sound, slow = (durations(on_groups(it, ["rail"], "1GiB"))["rail"] for it in (None, fault))
    assert slow - sound == pytest.approx(0.75 * 0.008, rel=0.01)


@pytest.mark.parametrize("backend", ["nccl", "ucc"])
@pytest.mark.parametrize("at", ["0s", "1ms"])
def test_a_throttled_operation_can_time_out(backend, at):
    keys = {"backend": backend, "cluster": CLUSTER, "timeout": "10s", "data": False}
    fault = {"throttle": {"nic": "node1/nic0", "to": "0.01%", "at": at}}
    result = dryrank.run(keys | {"steps": [{"all_reduce": {"bytes": "1GiB"}}], "faults": [fault]})
    assert verdict(result) == ("timeout", "slow-link", [2])
    assert [finding.message.split()[0] for finding in result.findings] == ["node1/nic0"]


def test_a_cut_that_heals_in_time_only_delays():
    result = on_groups({"cut": {"nic": "node1/nic0", "at": "100us", "for": "2s"}}, ["rail"])
    assert (result.outcome, result.findings) == ("ok", [])
    assert 2 < durations(result)["rail"] < 2.01


@pytest.mark.parametrize("size", [4, "64MiB"])
@pytest.mark.parametrize(
    ("part", "outcome"),
    [("switch: spine0", "hang"), ("nic: node1/nic1", "hang"), ("nic: node1/nic0", "ok")],
)
def test_a_message_between_rails_crosses_two_nics_and_the_spines(part, outcome, size):
    steps = [{"send": {"ranks": 0, "dst": 3, "bytes": size}}]
    steps += [{"recv": {"ranks": 3, "src": 0, "bytes": size}}]
    keys = {"backend": "nccl", "cluster": CLUSTER, "data": False, "steps": steps}
    result = dryrank.run(keys, faults=[f"cut: {{{part}}}"])
    assert result.outcome == outcome
    assert [it.code for it in result.findings] == ["link-down"] * (outcome == "hang")


@pytest.mark.parametrize(
    "fault", ["cut: {nic: node1/nic1}", "partition: {rank: 3, after: barrier}"]
)
def test_on_ucc_what_is_queued_behind_a_stuck_operation_is_stuck_for_the_same_reason(fault):
    steps = ["barrier"] * ("barrier" in fault) + [{"scatter": {"async_op": True}}, "gather"]
    keys = {"backend": "ucc", "cluster": CLUSTER, "data": False, "steps": steps}
    assert verdict(dryrank.run(keys, faults=[fault])) == ("hang", "link-down", [3])


def test_flap_and_delay_take_a_part():
    sound = durations(on_groups(None, ["rail", "last"]))
    for fault in (
        {"delay": {"switch": "leaf0", "by": "3s"}},
        {"flap": {"nic": "node0/nic0", "down": "3s", "up": "1s"}},
    ):
        late = durations(on_groups(fault, ["rail", "last"]))
        assert late == pytest.approx(sound | {"rail": sound["rail"] + 3})


def test_gloo_crosses_the_first_nic_alone():
    def on_gloo(fault):
        return run(reduce_five_times, 4, nodes=2, timeout=5, faults=[fault])

    hit = on_gloo("cut: {nic: node1/nic0, before: all_reduce, nth: 3}")
    assert verdict(hit) == ("hang", "link-down", [2])
    assert "cut on node1/nic0 before rank 2's 3rd all_reduce" in str(hit)
    missed = on_gloo("cut: {nic: node1/nic1}")
    assert (missed.outcome, hit.notices) == ("ok", [])
    assert missed.notices[0].startswith("No operation crossed node1/nic1")
    sound, slow = (
        durations(on_groups(it, ["rail"], backend="gloo"))["rail"]
        for it in (None, {"throttle": {"node": 0, "to": 0.5}})
    )
    assert slow / sound == pytest.approx(2, rel=0.01)


def test_a_restart_mends_no_part():
    steps = [{"all_reduce": {"bytes": "1GiB"}}] * 2
    faults = ["throttle: {node: 1, to: 10%}", "crash: {rank: 0, before: all_reduce, nth: 2}"]
    keys = {"backend": "nccl", "cluster": CLUSTER, "data": False, "steps": steps}
    first, second = dryrank.run(keys, faults=faults, max_restarts=1).attempts
    times = [
        it.trace["calls"][0]["ended"] - it.trace["calls"][0]["posted"] for it in (first, second)
    ]
    assert times[1] == pytest.approx(times[0])
    assert times[0] > 0.1


def test_the_pattern_names_the_one_part_that_the_stuck_groups_share():
    groups = {"a": [0, 2], "b": [2, 4], "c": [0, 4], "d": [1, 3]}
    steps = [{"all_reduce": {"group": it, "async_op": True}} for it in groups] + [{"wait": None}]
    keys = {"backend": "nccl", "cluster": {"nodes": 3, "gpus_per_node": 2}, "groups": groups}
    keys |= {"data": False, "steps": steps}
    result = dryrank.run(keys, faults=["cut: {nic: node1/nic0}"])
    assert result.findings[0].message.startswith("node1/nic0 is down")
    assert "pattern alone points to node1/nic0," in " ".join(result.findings[0].text.split())


@pytest.mark.parametrize(
    ("ranks", "part"),
    [("4-7", "node1"), ("4-5", "node1/nic0"), ("0-1, 4-5, 8-9", "leaf0"), ("3-6", None)],
)
@pytest.mark.parametrize("fault", ["stall: {%s}", "slow: {%s, by: 1h}"])
def test_ranks_that_stall_or_come_late_together_are_traced_to_their_part(fault, ranks, part):
    cluster = {"nodes": 3, "gpus_per_node": 4, "nics_per_node": 2}
    keys = {"backend": "nccl", "cluster": cluster, "data": False, "steps": ["all_reduce"] * 2}
    result = dryrank.run(keys, faults=[fault % f"ranks: '{ranks}', before: all_reduce, nth: 2"])
    text = " ".join(result.findings[0].text.split())
    assert f" share {part}, " in text if part else " share " not in text


def test_a_busy_but_sound_cluster_earns_no_finding():
    result = on_groups(None, cluster=CLUSTER | {"nics_per_node": 1, "oversubscription": 4})
    assert (result.outcome, result.findings, result.notices) == ("ok", [], [])


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize(
    "fault",
    [
        "throttle: {nic: node1/nic0, to: 0.001%, at: 1010us}",
        "throttle: {switch: leaf0, to: 5%, at: 1010us, for: 1ms}",
        "cut: {node: 0, at: 1010us, for: 1s}",
    ],
)
def test_shapes_alone_give_the_same_trace_as_data(fault, seed):
    step = [{"compute": "1ms"}, {"all_reduce": {"group": "data", "bytes": "1MiB"}}, "all_reduce"]
    keys = {"backend": "nccl", "cluster": {"nodes": 2, "gpus_per_node": 2, "nics_per_node": 1}}
    keys |= {"mesh": {"data": 2, "tensor": 2}, "timeout": "2s", "steps": step * 2}
    with_data, without = (
        dryrank.run(keys | {"data": it}, faults=[fault], seed=seed) for it in (True, False)
    )
    assert str(with_data) == str(without)
    assert [it["ended"] for it in with_data.trace["calls"]] == [
        it["ended"] for it in without.trace["calls"]
    ]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("cut: {nic: node4/nic0}", "there is no node4: the cluster has node0 to node3"),
        ("cut: {nic: node1/nic2}", "there is no node1/nic2: node1 has nic0 to nic1"),
        ("cut: {nic: mlx5_0}", "unknown part 'mlx5_0'; parts have names such as node0/gpu1"),
        ("cut: {nic: leaf0}", "leaf0 is no NIC"),
        ("cut: {switch: node0/pcie}", "unknown part"),
        ("cut: {switch: leaf4}", "the cluster has leaf0 to leaf3"),
        ("cut: {link: [node0/nic0, leaf1]}", "node0/nic0 has links to node0/gpu0, leaf0"),
        ("cut: {link: leaf0}", "expected its two ends"),
        ("cut: {rank: 1}", "say which part it hits"),
        ("cut: {nic: node0/nic0, switch: leaf0}", "not both"),
        ("throttle: {node: 0}", "'to' is missing"),
        ("throttle: {node: 0, to: 800Gbps}", "node0 has only 400Gbps"),
        ("throttle: {node: 0, to: 10}", "expected a share such as 10%"),
        ("throttle: {node: 0, to: 0Gbps}", "use `cut`"),
        ("delay: {switch: leaf0, by: 1s, one_way: true}", "is for a fault between ranks"),
    ],
)
def test_a_part_that_is_not_there_is_refused(fault, cause):
    with pytest.raises(dryrank.InputError) as error:
        dryrank.run({"cluster": CLUSTER, "steps": ["barrier"]}, faults=[fault])
    assert cause in str(error.value)


def test_hardware_mode_refuses_a_throttle_that_would_not_be_felt():
    with pytest.raises(
        dryrank.MachineError, match=r"a real `throttle` (to 4Gbps would slow|needs net)"
    ):
        run(reduce_five_times, nodes=2, faults=["throttle: {node: 1, to: 1%}"], hardware=True)
