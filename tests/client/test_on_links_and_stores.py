import functools
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

import dryrank
from tests.running import reduce_five_times, run, scenario, statuses, verdict


def with_fault(fault, **options):
    return run(reduce_five_times, 4, faults=[fault], timeout=60, **options)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("partition: {rank: 2, nth: 3}", ("hang", "link-down", [2])),
        ("partition: {ranks: 0-2, during: all_reduce}", ("hang", "link-down", [3])),
        ("partition: {rank: 2, peers: 1, one_way: true, nth: 1}", ("hang", "link-down", [1, 2])),
        ("partition: {rank: 2}", ("hang", "link-down", [2])),
        ("partition: {rank: 2, nth: 3, for: 61s}", ("timeout", "slow-link", [2])),
        ("flap: {rank: 2, nth: 3, down: 2min, up: 1s}", ("timeout", "slow-link", [2])),
        ("delay: {rank: 2, nth: 3, by: 61s}", ("timeout", "slow-link", [2])),
    ],
)
def test_a_bad_link_is_named_as_the_cause(fault, expected):
    result = with_fault(fault)
    assert (verdict(result), len(result.findings)) == (expected, 1)
    assert statuses(result) == ["failed"] * 4


@pytest.mark.parametrize(
    ("fault", "seconds"),
    [
        ("partition: {rank: 2, nth: 3, for: 59s}", 59),
        ("partition: {rank: 2, during: all_reduce, for: 59s}", 59),
        ("partition: {rank: 2, for: 30s}", 30),
        ("partition: {rank: 0, peers: 2, nth: 1}", 0),  # a ring of four has no such link
        ("flap: {rank: 2, nth: 1, down: 10s, up: 200us}", 30),
        ("delay: {rank: 2, nth: 3, by: 10s}", 30),
        ("delay: {rank: 2, nth: 1, by: 10s, for: 15s}", 20),
    ],
)
def test_a_link_that_recovers_in_time_costs_only_that_time(fault, seconds):
    result = with_fault(fault)
    assert (result.passed, result.findings, round(result.virtual_seconds)) == (True, [], seconds)
    assert result.values == [[10, 50, 90, 130, 170]] * 4


@pytest.mark.parametrize(
    ("cut", "expected"), [(0, ["finished", "failed"]), (1, ["failed", "failed"])]
)
def test_a_one_way_cut_lets_a_sender_believe_that_it_has_sent(cut, expected):
    steps = "[send: {dst: 1, ranks: 0}, recv: {src: 0, ranks: 1}]"
    fault = f"partition: {{rank: {cut}, one_way: true, after: init}}"
    assert statuses(scenario(f"{{world: 2, steps: {steps}}}", faults=[fault])) == expected


def test_a_death_beyond_a_cut_is_noticed_only_when_it_heals():
    faults = ["partition: {rank: 1, after: init, for: 20s}", "crash: {rank: 1, nth: 1}"]
    result = run(reduce_five_times, faults=faults, timeout=60)
    assert (verdict(result), round(result.virtual_seconds)) == (("crash", "died", [1]), 20)


def over_rank_0s_store(rank):
    store = dist.TCPStore("localhost", 1234, 3, rank == 0, timedelta(seconds=30))
    store.set(f"from/{rank}", "here")
    store.wait([f"from/{other}" for other in range(3)])
    dryrank.StoreCollectives(store, rank, 3).barrier("done", timedelta(seconds=30))


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("store_crash: {rank: 1, before: store_wait}", ("crash", "died", [0])),
        ("stall: {rank: 0, before: store_set}", ("hang", "stalled", [0])),
        ("partition: {rank: 2, before: store_set}", ("hang", "link-down", [2])),
        ("store_slow: {rank: 2, by: 40s}", ("timeout", "slow-rank", [2])),
        ("lost_write: {rank: 1}", ("hang", "lost-write", [1])),
        ("lost_write: {ranks: 1-2, before: store_add}", ("hang", "lost-write", [1, 2])),
        ("partition: {rank: 2}", ("hang", "link-down", [2])),
        ("delay: {rank: 2, by: 100s}", ("timeout", "slow-link", [2])),
    ],
)
def test_a_store_that_a_rank_serves_can_be_hit(fault, expected):
    assert verdict(dryrank.run(over_rank_0s_store, 3, faults=[fault])) == expected


@pytest.mark.parametrize(
    ("then", "outcome"),
    [("barrier", "ok"), ("store_get: k", "crash"), ("new_group: {members: all, as: g}", "crash")],
)
def test_a_dead_store_matters_only_to_those_who_need_it(then, outcome):
    result = scenario(
        f"{{world: 2, steps: [compute: 2s, {then}], faults: [store_crash: {{at: 1s}}]}}"
    )
    assert (result.outcome, result.culprits, round(result.virtual_seconds)) == (outcome, [], 2)
    assert [finding.code for finding in result.findings] == ["store-lost"] * (outcome != "ok")


def test_a_slow_store_is_slow_for_every_call():
    steps = "[store_set: a, barrier, store_get: a]"
    result = scenario(f"{{world: 2, steps: {steps}, faults: [store_slow: {{by: 3s}}]}}")
    assert (result.passed, round(result.virtual_seconds)) == (True, 9)  # with the rendezvous


def test_a_lost_add_answers_as_if_it_had_arrived():
    steps = "[store_add: n, store_add: {key: n, as: lost}, store_get: n]"
    result = scenario(f"{{world: 1, steps: {steps}, faults: [lost_write: {{nth: 2}}]}}")
    assert (result.values[0]["lost"], result.values[0]["store_get"]) == (2, "1")


def test_a_store_that_is_slower_than_the_timeout_times_its_reader_out():
    fault = "store_slow: {rank: 1, by: 1min, before: store_get}"
    result = scenario(
        f"{{world: 2, timeout: 9s, steps: [store_set: a, store_get: a], faults: [{fault}]}}"
    )
    assert (verdict(result), round(result.virtual_seconds)) == (("timeout", "slow-store", [1]), 9)
    assert result.ranks[1].error.message == "wait timeout after 9000ms, keys: /a"


def test_delays_on_one_link_add_up():
    faults = [f"delay: {{rank: 2, nth: 5, by: {by}}}" for by in (1, 2)]
    assert round(run(reduce_five_times, 4, faults=faults).virtual_seconds) == 3


def test_a_cut_that_healed_too_late_for_others_is_still_the_cause():
    steps = "[compute: 2s, new_group: {members: 1-3, as: g, timeout: 1h}, barrier]"
    fault = "partition: {rank: 2, at: 1s, for: 100s}"
    result = scenario(f"{{world: 4, timeout: 30s, steps: {steps}, faults: [{fault}]}}")
    assert verdict(result) == ("timeout", "slow-link", [2])


def time_a_call_to_a_frozen_host(rank, call):
    dist.init_process_group("gloo")
    store = dist.TCPStore("localhost", 1234, 2, rank == 0, timedelta(seconds=1))
    store.set("k", "v")
    dist.barrier()
    time.sleep(1 if rank else 10)
    began, raised = time.monotonic(), False
    try:
        call(store)
    except dist.DistStoreError:
        raised = True
    return round(time.monotonic() - began), raised


@pytest.mark.parametrize(
    ("call", "as_on_a_real_store"),
    [
        (lambda store: store.get("k"), (4, True)),
        (lambda store: store.add("n", 1), (4, False)),
        (lambda store: store.set("k", "w"), (0, False)),
    ],
)
def test_a_frozen_host_holds_its_clients_past_their_timeouts(call, as_on_a_real_store):
    body = functools.partial(time_a_call_to_a_frozen_host, call=call)
    result = dryrank.run(body, 2, faults=["stall: {rank: 0, after: barrier, for: 5s}"])
    assert result.values[1] == as_on_a_real_store
