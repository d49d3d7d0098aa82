"""How Gloo and a rank's store meet a cut link. tests/hwmode runs the same cases for real."""

import time
from datetime import timedelta

import pytest
import torch.distributed as dist

import dryrank
from tests.running import scenario, statuses

_ERRORS = {"for send": "send", "for recv": "recv", "Connect timeout": "connect"}

# The world, the ranks that call before the cut, the call, the fault, and how each rank ends.
CASES = {
    "a barrier needs only some links": (
        4, [], "barrier", "partition: {rank: 0, peers: 2, at: 600ms}", "recv ok recv ok",
    ),
    "a ring's neighbour is left sending": (
        4, [], "all_reduce: {shape: [1024]}", "partition: {rank: 3, at: 600ms}",
        "send recv recv recv",
    ),
    "a receiver that was ready lets the root finish": (
        2, [1], "broadcast: {src: 0}", "partition: {rank: 0, at: 600ms}", "ok recv",
    ),
    "unless the data outgrows the socket": (
        2, [1], "broadcast: {src: 0, bytes: 8MiB}", "partition: {rank: 0, at: 600ms}", "send recv",
    ),
    "a receiver that comes later holds the root up": (
        2, [0], "broadcast: {src: 0}", "partition: {rank: 0, at: 600ms}", "send recv",
    ),
    "what was sent before the cut has arrived": (
        3, [1, 2], "all_reduce: {shape: [1]}", "partition: {rank: 2, one_way: true, at: 600ms}",
        "ok recv ok",
    ),
    "a late rank gets what the others had passed on": (
        3, [0, 1], "all_gather", "partition: {rank: 0, peers: 1, at: 600ms}", "send recv ok",
    ),
    "ranks between the two ends wait to be dialled": (
        4, [], "barrier", "partition: {rank: 1, peers: 3}", "recv connect connect connect",
    ),
    "connecting crosses a node's NIC": (2, [], "barrier", "cut: {node: 1}", "connect connect"),
    "connecting outlasts four timeouts": (
        2, [], "barrier", "partition: {rank: 1, for: 4s}", "ok ok",
    ),
}  # fmt: skip
STORE_CASES = [
    ("set", "forever", "finished"),
    ("add", "2s", "finished"),
    ("add", "forever", "stuck"),
    ("get", "2s", "failed"),
    ("get", "forever", "stuck"),
]


def scenario_of(name):
    world, early, step, fault, _ = CASES[name]
    late = [rank for rank in range(world) if rank not in early]
    return f"""
        world: {world}
        nodes: {2 if "node" in fault else 1}
        timeout: 1s
        steps: [compute: {{for: 850ms, ranks: {late}}}, {step}, compute: 1500ms]
        faults: [{fault}]
    """


def _end(rank):
    message = rank.error.message if rank.error else ""
    return next((end for words, end in _ERRORS.items() if words in message), message or "ok")


@pytest.mark.parametrize("name", CASES)
def test_each_rank_ends_as_on_real_gloo(name):
    assert " ".join(map(_end, scenario(scenario_of(name)).ranks)) == CASES[name][-1]


def test_a_monitored_barrier_names_the_rank_that_is_cut_off():
    steps, fault = "compute: 1s, monitored_barrier", "partition: {rank: 2, at: 500ms}"
    result = scenario(f"{{world: 4, steps: [{steps}], faults: [{fault}]}}")
    assert "Rank 2 failed to pass" in result.ranks[0].error.message


def test_word_of_a_crash_does_not_cross_a_cut_part():
    faults = "cut: {node: 1, after: init_process_group}, crash: {rank: 1, at: 100ms}"
    result = scenario(f"{{world: 2, nodes: 2, timeout: 1s, steps: [barrier], faults: [{faults}]}}")
    assert "Timed out" in result.ranks[0].error.message


def store_program(call):
    def program(rank):
        store = dist.TCPStore("localhost", 29611, 2, rank == 0, timedelta(seconds=1))
        store.set("there", "1")
        if rank == 0:
            time.sleep(3)
            return store.check(["new"])
        time.sleep(0.3)
        store.check(["there"])
        arguments = {"set": ("new", "1"), "add": ("new", 1), "get": ("there",)}
        return getattr(store, call)(*arguments[call])

    return program


def run_store_call(call, lasts):
    fault = f"partition: {{rank: 1, after: store_check, for: {lasts}}}"
    return dryrank.run(store_program(call), 2, faults=[fault])


@pytest.mark.parametrize(("call", "lasts", "status"), STORE_CASES)
def test_a_store_behind_a_cut_blocks_all_but_writes(call, lasts, status):
    assert statuses(run_store_call(call, lasts)) == ["finished", status]


def test_a_write_arrives_when_the_link_heals():
    assert [run_store_call("set", lasts).values[0] for lasts in ("2s", "5s")] == [True, False]


def test_a_clients_writes_keep_their_order_when_a_delay_ends():
    def program(rank):
        store = dist.TCPStore("localhost", 29618, 2, rank == 0)
        if rank == 1:
            store.set("key", "old")
            time.sleep(0.3)
            store.set("key", "new")
        time.sleep(2 + 2 * (rank == 0))
        return store.get("key")

    fault = "delay: {rank: 1, before: store_set, key: key, by: 1s, for: 100ms}"
    assert dryrank.run(program, 2, faults=[fault]).values == [b"new"] * 2


def test_a_delayed_message_arrives_although_its_sender_has_exited():
    result = dryrank.run(
        {
            "world": 2,
            "steps": [
                {"compute": {"for": "500ms", "ranks": 0}},
                {"send": {"dst": 1, "ranks": 0}},
                {"recv": {"src": 0, "ranks": 1}},
            ],
            "faults": [{"delay": {"rank": 0, "one_way": True, "at": "250ms", "by": "20ms"}}],
        }
    )
    assert result.outcome == "ok", str(result)
