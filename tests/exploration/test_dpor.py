import itertools
import random

import pytest
import torch
import torch.distributed as dist

from tests.exploration.programs import explore, gathers_as_they_come, reduces, store, takes_tickets


def results_of(program, world, **options):
    seen = set()
    exploration = explore(
        program, world, varies="values", check=lambda run: seen.add(repr(run.values)), **options
    )
    assert exploration.passed, str(exploration)
    return exploration, seen


def test_collectives_alone_need_one_run():
    exploration = explore(reduces, 4, strategy="complete")
    assert (exploration.runs, exploration.complete) == (1, True)
    assert "The search was complete" in str(exploration)


def test_every_order_of_three_tickets_is_reached():
    exploration, seen = results_of(takes_tickets, 3, strategy="complete")
    assert seen == {repr(list(order)) for order in itertools.permutations([1, 2, 3])}
    assert exploration.complete


def test_a_wildcard_receive_takes_the_senders_in_every_order():
    exploration, seen = results_of(gathers_as_they_come, 4, strategy="complete")
    assert (len(seen), exploration.complete) == (6, True)


def test_a_search_that_is_cut_short_is_not_complete():
    exploration = explore(takes_tickets, 4, strategy="complete", varies="values", runs=5)
    assert (exploration.runs, exploration.complete) == (5, False)
    assert "there are too many" in str(exploration)


def polls(rank):
    work = dist.all_reduce(torch.ones(1), async_op=True)
    while not work.is_completed():
        pass


@pytest.mark.parametrize(
    ("program", "faults", "why"),
    [
        (polls, [], "a rank polls"),
        (reduces, ["slow: {rank: 1, before: all_reduce, by: 1s}"], "a fault fires"),
    ],
)
def test_where_timing_matters_the_search_is_not_called_complete(program, faults, why):
    exploration = explore(program, 2, strategy="complete", faults=faults)
    assert (exploration.passed, exploration.complete) == (True, False)
    assert why in str(exploration)


CALLS = [
    lambda key, rank: store().add(key, rank + 1),
    lambda key, rank: store().check([key]),
    lambda key, rank: store().set(key, str(10 * rank)),
    lambda key, rank: store().compare_set(key, "", str(7 + rank)),
    lambda key, rank: store().delete_key(key),
    lambda key, rank: store().num_keys(),
]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 40))]
)
def test_the_reduction_reaches_all_that_any_order_of_store_calls_gives(seed):
    chance = random.Random(seed)
    scripts = [
        [(chance.choice(CALLS), chance.choice("aab")) for _ in range(length)]
        for length in chance.choice([(2, 2, 1), (3, 2), (2, 1, 1)])
    ]

    def program(rank):
        return [call(key, rank) for call, key in scripts[rank]]

    def in_order(rank, order):
        """The oracle: one rank at a time, by barriers."""
        own, answers = iter(scripts[rank]), []
        for turn in order:
            if turn == rank:
                call, key = next(own)
                answers.append(call(key, rank))
            dist.barrier()
        return answers

    turns = [rank for rank, script in enumerate(scripts) for _ in script]
    possible = {
        repr(explore(in_order, len(scripts), args=[order], runs=1).result.values)
        for order in set(itertools.permutations(turns))
    }
    exploration, seen = results_of(program, len(scripts), strategy="complete")
    assert (seen, exploration.complete) == (possible, True)


def is_overtaken(rank):
    """Rank 2's message can reach rank 0 first, though it follows from one of rank 1's."""
    if rank == 0:
        return [dist.recv(torch.ones(1)) for _ in range(2)]
    if rank == 1:
        return [work.wait() for work in [dist.isend(torch.ones(1), peer) for peer in (2, 0)]]
    dist.recv(torch.ones(1), 1)
    return dist.send(torch.ones(1), 0)


def test_a_message_that_can_be_overtaken_is_left_to_sampling():
    assert not explore(is_overtaken, strategy="complete").complete
    assert explore(is_overtaken).outcome == "race"


def serves_too_briefly(rank):
    own = dist.TCPStore("127.0.0.1", 29611, 2, is_master=rank == 0)
    return own.get("ready") if rank == 0 else (own.set("ready", "1"), own.add("last", 1))


def test_a_server_that_leaves_early_is_found_with_a_lag_that_outlasts_it():
    options = {"world": 2, "backend": None, "lag": 0.3}
    assert not explore(serves_too_briefly, strategy="complete", **options).complete
    found = explore(serves_too_briefly, **options)
    assert (found.plain.outcome, found.passed) == ("ok", False)
