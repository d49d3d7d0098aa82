"""Which supervisor runs each rank, and which GPU it gets."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from emulator.backends.registry import traits_of
from emulator.errors import MachineError, Skipped
from emulator.model.job import Job
from hwmode.protocol import WorkerInfo
from hwmode.requirements import missing_backend, missing_gpus, takes_the_own_group
from hwmode.settings import LOOPBACK_INTERFACE

_ON_LOOPBACK = dict.fromkeys(("GLOO_SOCKET_IFNAME", "UCX_NET_DEVICES"), LOOPBACK_INTERFACE)


class RankPlacement(NamedTuple):
    worker: WorkerInfo
    variables: dict[str, str]
    defaults: dict[str, str]  # for variables that the user has not set
    gpu: int | None  # to make the current device, among those that the rank sees


def place_ranks(job: Job, workers: Sequence[WorkerInfo], share_gpus: bool) -> list[RankPlacement]:
    if takes_the_own_group(job.backend, workers[0].backends):
        bare = [worker._replace(gpus=()) for worker in workers]
        return list(map(_without_gpus, _place(job, bare, share_gpus=False)))
    return _place(job, workers, share_gpus)


def _without_gpus(placement: RankPlacement) -> RankPlacement:
    return placement._replace(variables=placement.variables | {"CUDA_VISIBLE_DEVICES": ""})


def _place(job: Job, workers: Sequence[WorkerInfo], share_gpus: bool) -> list[RankPlacement]:
    """A job with fewer ranks than there are workers still spreads over all their machines."""
    machines: defaultdict[int, list[WorkerInfo]] = defaultdict(list)
    local_ranks = {}
    for worker in workers:
        local_ranks[worker] = len(machines[worker.node])
        machines[worker.node].append(worker)
    chosen = set(sorted(workers, key=local_ranks.__getitem__)[: job.world])
    nodes = [node for pool in machines.values() if (node := [w for w in pool if w in chosen])]
    if len(machines) > 1 and job.nodes not in (1, len(nodes)):
        raise Skipped(f"the run is for {job.nodes} nodes, and torchrun has {len(machines)}")
    placements: list[RankPlacement] = []
    for index, node in enumerate(nodes):
        is_shared = share_gpus and 0 < len(node[0].gpus) < len(node)
        where = f"node {node[0].node}" if len(machines) > 1 else "this machine"
        _check_machine(job, node, is_shared, where)
        for local, worker in enumerate(node):
            if is_shared:
                placements.append(_on_shared_gpu(job, worker, len(placements), local, len(nodes)))
            elif len(nodes) > 1:
                layout = _layout(local, len(node), index, len(nodes))
                gpu = local if _uses_gpus(job, worker) else None
                placements.append(RankPlacement(worker, layout, {}, gpu))
            else:
                placements.append(_on_one_machine(job, worker, local))
    return placements


def _uses_gpus(job: Job, worker: WorkerInfo) -> bool:
    traits = traits_of(job.backend)
    return traits is not None and (traits.needs_gpus or (traits.uses_gpus and bool(worker.gpus)))


def _check_machine(job: Job, node: Sequence[WorkerInfo], is_shared: bool, where: str) -> None:
    first, gpus = node[0], len(node[0].gpus)
    if job.backend and (reason := missing_backend(job.backend, first.backends, first.torch)):
        raise MachineError(reason)
    if _uses_gpus(job, first) and gpus < len(node) and not is_shared:
        raise MachineError(missing_gpus(job.backend or "", len(node), gpus, where))


def _layout(local: int, per_node: int, node: int, nodes: int) -> dict[str, str]:
    names = "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE"
    return dict(zip(names, map(str, (local, per_node, node, nodes)), strict=True))


def _on_one_machine(job: Job, worker: WorkerInfo, local: int) -> RankPlacement:
    """If the job has several nodes, each sees its own share of this machine's GPUs."""
    per_node, variables = job.world // job.nodes, {}
    first = local - local % per_node
    if job.nodes > 1 and len(worker.gpus) >= job.world:
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(worker.gpus[first : first + per_node])
    gpu = local - first if _uses_gpus(job, worker) else None
    return RankPlacement(worker, variables, _ON_LOOPBACK, gpu)


def _on_shared_gpu(
    job: Job, worker: WorkerInfo, rank: int, local: int, machines: int
) -> RankPlacement:
    """NCCL refuses two ranks of one host on a GPU, so each rank poses as a host with one GPU."""
    variables = _layout(0, 1, rank, job.world) | {
        "CUDA_VISIBLE_DEVICES": worker.gpus[local % len(worker.gpus)],
        "NCCL_HOSTID": f"dryrank-{rank}",
    }
    defaults = {"NCCL_IB_DISABLE": "1"}
    if machines == 1:
        defaults |= _ON_LOOPBACK | {"NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE}
    return RankPlacement(worker, variables, defaults, 0 if _uses_gpus(job, worker) else None)
