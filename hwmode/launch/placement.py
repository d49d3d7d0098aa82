"""Which supervisor takes each rank, and which GPU it gets."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from emulator.backends import versions
from emulator.errors import MachineError
from emulator.model.job import Job
from hwmode.protocol import WorkerInfo
from hwmode.requirements import missing_backend, missing_gpus
from hwmode.settings import LOOPBACK_INTERFACE


class Place(NamedTuple):
    seat: WorkerInfo
    variables: dict[str, str]
    defaults: dict[str, str]  # for variables that the user has not set
    gpu: int | None  # to make the current device, among those that the rank sees


def place(job: Job, seats: Sequence[WorkerInfo], share_gpus: bool) -> list[Place]:
    """A job that is smaller than the crew still spreads over all its machines."""
    machines: defaultdict[int, list[WorkerInfo]] = defaultdict(list)
    turns = {}
    for seat in seats:
        turns[seat] = len(machines[seat.node])
        machines[seat.node].append(seat)
    chosen = set(sorted(seats, key=turns.__getitem__)[: job.world])
    taken = [own for machine in machines.values() if (own := [s for s in machine if s in chosen])]
    if len(machines) > 1 and job.nodes not in (1, len(taken)):
        raise MachineError(f"the run is for {job.nodes} nodes, and torchrun has {len(machines)}")
    places: list[Place] = []
    for node, own in enumerate(taken):
        where = f"node {own[0].node}" if len(machines) > 1 else "this machine"
        is_shared = _check(job, own, share_gpus, where)
        for local, seat in enumerate(own):
            layout = _layout(local, len(own), node, len(taken))
            if is_shared:
                places.append(_sharing(job, seat, len(places), local, len(taken)))
            else:
                places.append(_on_its_own(job, seat, local, layout if len(taken) > 1 else None))
    return places


def _uses_gpus(job: Job, seat: WorkerInfo) -> bool:
    return job.backend in versions.NCCL_NAMES or (job.backend == "ucc" and bool(seat.gpus))


def _check(job: Job, own: Sequence[WorkerInfo], share_gpus: bool, where: str) -> bool:
    """Whether this machine's ranks have to share GPUs."""
    first, gpus = own[0], len(own[0].gpus)
    if job.backend and (lack := missing_backend(job.backend, first.backends, first.torch)):
        raise MachineError(lack)
    is_shared = share_gpus and 0 < gpus < len(own)
    if _uses_gpus(job, first) and gpus < len(own) and not is_shared:
        raise MachineError(missing_gpus(job.backend or "", len(own), gpus, where))
    return is_shared


def _layout(local: int, per_node: int, node: int, nodes: int) -> dict[str, str]:
    names = "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE"
    return dict(zip(names, map(str, (local, per_node, node, nodes)), strict=True))


def _on_its_own(
    job: Job, seat: WorkerInfo, local: int, real_layout: dict[str, str] | None
) -> Place:
    if real_layout is not None:
        return Place(seat, real_layout, {}, local if _uses_gpus(job, seat) else None)
    # The job's nodes are all on this machine, and each sees its own share of the GPUs.
    per_node, variables = job.world // job.nodes, {}
    first = local - local % per_node
    if job.nodes > 1 and len(seat.gpus) >= job.world:
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(seat.gpus[first : first + per_node])
    gpu = local - first if _uses_gpus(job, seat) else None
    return Place(seat, variables, {"GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE}, gpu)


def _sharing(job: Job, seat: WorkerInfo, rank: int, local: int, machines: int) -> Place:
    """NCCL refuses two ranks of one host on a GPU, so each rank poses as a host with one GPU."""
    variables = _layout(0, 1, rank, job.world) | {
        "CUDA_VISIBLE_DEVICES": seat.gpus[local % len(seat.gpus)],
        "NCCL_HOSTID": f"dryrank-{rank}",
    }
    names = ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"] if machines == 1 else []
    defaults = dict.fromkeys(names, LOOPBACK_INTERFACE) | {"NCCL_IB_DISABLE": "1"}
    return Place(seat, variables, defaults, 0 if _uses_gpus(job, seat) else None)
