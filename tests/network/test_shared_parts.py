"""The part that stuck or slow ranks share, whatever made them so."""

import pytest

import dryrank

CLUSTER = {"nodes": 4, "gpus_per_node": 4, "nics_per_node": 2}
STEPS = [{"all_reduce": {"group": it, "bytes": "64MiB"}} for it in ("tensor", "data")] * 2


def with_fault(*faults, steps=STEPS):
    keys = {"backend": "nccl", "cluster": CLUSTER, "mesh": {"data": 4, "tensor": 4}}
    return dryrank.run(keys | {"data": False, "steps": steps}, timeout=10, faults=faults)


@pytest.mark.parametrize(
    ("fault", "code", "remark"),
    [
        ("node_loss: {node: 2, before: any, nth: 3}", "died", "Ranks 8-11 share node2,"),
        ("stall: {node: 2, before: any, nth: 3}", "stalled", "Ranks 8-11 share node2,"),
        ("stall: {ranks: 10-11, before: any, nth: 3}", "stalled", "share node2/nic1,"),
        ("stall: {ranks: [8, 11], before: any, nth: 3}", "stalled", "8, 11 are all on node2."),
        ("slow: {node: 2, before: any, nth: 3, by: 1min}", "slow-rank", "8-11 share node2,"),
        ("slow: {node: 2, before: any, by: 1s}", "slow-part", "8-11 are slow, and share node2 "),
        ("delay: {nic: node2/nic1, by: 1s}", "slow-part", "node2/nic1 adds 1 s to all_reduce #1"),
        ("delay: {nic: node2/nic1, by: 1min}", "slow-link", "node2/nic1 adds 60 s while"),
        ("cut: {switch: leaf1}", "link-down", "no sound one does: leaf1,"),
    ],
)
def test_one_finding_names_the_part(fault, code, remark):
    (finding,) = with_fault(fault).findings
    assert finding.code == code
    assert remark in " ".join(finding.text.split())


def test_slow_ranks_of_several_nodes_share_nothing():
    assert with_fault("slow: {ranks: 3-4, before: any, by: 1s}").findings == []


def test_a_node_that_has_more_to_do_is_no_slow_part():
    steps = [{"compute": {"for": "1s", "ranks": "8-11"}}, *STEPS]
    assert with_fault(steps=steps).findings == []


def test_two_slow_parts_that_show_at_one_line_are_both_named():
    result = with_fault(
        "throttle: {nic: node0/nic0, to: 5%}", "throttle: {nic: node3/nic1, to: 9%}"
    )
    assert sorted(finding.culprits for finding in result.findings) == [[0, 1], [14, 15]]
