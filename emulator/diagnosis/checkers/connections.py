"""Advice for ranks that are stuck where a group connects in a call, as NCCL's and UCC's do."""

from __future__ import annotations

from collections.abc import Sequence

from emulator.model.trace.calls import Call
from emulator.model.trace.rendezvous import GroupJoin
from emulator.model.trace.waits import RankWait

_ONE_GPU = (
    "A group has a communicator for each GPU that a rank uses it on, and all members must use the "
    "same one. Keep each rank to one GPU: call torch.cuda.set_device(local_rank), and give "
    "init_process_group a device_id, without which a barrier guesses its GPU."
)
_ALL_MEMBERS = (
    "A group's first call needs every member, even if it only has messages between some of them. "
    "Let all members make a collective on the group first."
)
_IN_ORDER = (
    "The first collective on a group blocks the host until all members make theirs, even with "
    "async_op or a device_id. Use the groups in the same order on every rank."
)
_FIRST_MESSAGE = (
    "The first message in each direction blocks the host until the peer makes the matching call, "
    "even as an isend or irecv. Let one rank send first while the other receives, or use one "
    "batch_isend_irecv."
)


def ranks_on_another_gpu(waits: Sequence[RankWait]) -> tuple[int, ...]:
    """These are at fault even if they are most: a missing set_device spares only local rank 0."""
    joins = (wait.subject for wait in waits if isinstance(wait.subject, GroupJoin))
    return tuple(sorted(join.rank for join in joins if join.is_on_another_gpu))


def advice_on_a_deadlock(joins: Sequence[GroupJoin], calls: Sequence[Call]) -> str | None:
    in_use = {(call.group, call.communicator) for call in calls if call.peer is None}
    if len(in_use) > len({group for group, _ in in_use}):
        return _ONE_GPU
    fitting = {_advice_on(join) for join in joins if join.is_in_a_first_call}
    by_precedence = _ONE_GPU, _ALL_MEMBERS, _FIRST_MESSAGE, _IN_ORDER
    return next((advice for advice in by_precedence if advice in fitting), None)


def advice_on_an_absence(join: GroupJoin) -> str:
    if (advice := _advice_on(join)) in (_ONE_GPU, _ALL_MEMBERS):
        return advice
    return "A first call blocks, with no timeout, until the other ranks make theirs."


def _advice_on(join: GroupJoin) -> str:
    if join.is_on_another_gpu:
        return _ONE_GPU
    if join.is_pair:
        return _FIRST_MESSAGE
    return _IN_ORDER if join.is_in_a_collective else _ALL_MEMBERS
