"""Programs that go through a set of strings. New interpreters import this, so it is kept light."""

import torch
import torch.distributed as dist

NAMES = "loss", "acc", "f1"
SET_OF_NAMES = set(NAMES)


def metrics_of(rank, size=lambda at: 1):
    return {name: torch.full([size(at)], 10.0**at + rank) for at, name in enumerate(NAMES)}


def reduces_one_buffer(rank):
    metrics = metrics_of(rank)
    dist.all_reduce(torch.cat([metrics[name] for name in set(metrics)]))


def reduces_large_tensors(rank):
    metrics = metrics_of(rank, lambda at: 1 << 18)
    dist.all_reduce(torch.cat([metrics[name] for name in set(metrics)]))


def broadcasts(rank):
    metrics = metrics_of(rank)
    for name in SET_OF_NAMES:
        dist.broadcast(metrics[name], 0)


def gathers(rank):
    metrics = metrics_of(rank)
    for name in set(metrics):
        dist.all_gather([torch.zeros(1), torch.zeros(1)], metrics[name])


def shares_out_work(rank):
    own = list(set(NAMES))[rank::2]
    dist.all_reduce(torch.tensor(sum(map(len, own))))


def reduces_unlike_sizes(rank):
    metrics = metrics_of(rank, lambda at: 4 + 4 * at)
    for name in set(metrics):
        dist.all_reduce(metrics[name])


def draws_in_the_order_of_a_set(rank):
    drawn = {name: torch.rand(1) for name in set(NAMES)}
    for name in sorted(drawn):
        dist.all_reduce(drawn[name])
    return max(drawn.values())


def does_all_that_is_harmless(rank):
    metrics, names = metrics_of(rank), set(NAMES)
    print(names)
    for name in sorted(names):
        dist.all_reduce(metrics[name])
    dist.broadcast_object_list(order := [list(names)])
    for name in order[0]:
        dist.broadcast(metrics[name], 0)
    dist.all_reduce(torch.cat([metrics[name] for name in order[0]]))
    dist.all_gather_object([None, None], names)
    for name in names:
        dist.all_gather([torch.zeros(1), torch.zeros(1)], metrics[name])
    dist.all_reduce(sum(torch.tensor(1 / (7 + len(name))) for name in names))
    dist.all_reduce(torch.tensor(hash("word") % 1000))
    return list(names), [len(name) for name in names], metrics
