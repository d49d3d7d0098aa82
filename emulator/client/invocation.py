"""A call as the program makes it: what it asks for, from where, and on which tensors."""

from __future__ import annotations

from dataclasses import dataclass, field

from emulator.backends.call_plans import CallTensors
from emulator.comm.protocol import BlockingPost
from emulator.model.calls import CallSpec
from emulator.model.operations import OPERATIONS, Signature
from emulator.model.source import CallSite
from emulator.model.training import TrainingContext

OBJECT_FUNCTIONS = frozenset(row.object_function for row in OPERATIONS.values()) - {""}
# These call the same operators as isend and irecv, and then wait.
BLOCKING_MESSAGE_FUNCTIONS = frozenset(
    function
    for row in OPERATIONS.values()
    for function in (row.kind.value, row.object_function)
    if row.is_message
)


@dataclass(eq=False, slots=True)
class Invocation:
    """Ranks without data that make the same call share one of these."""

    spec: CallSpec
    site: CallSite
    tensors: CallTensors | None = None  # None without data
    is_injected: bool = False  # a fault made it, so the program's use of the tensors is no race
    is_repeat: bool = False  # a fault has just issued the same call, on the same tensors
    continues: bool = False  # it is a further part of the program's call before it
    training: TrainingContext | None = None
    # By group, the latest request that was made of this call, and what it depended on.
    requests: dict[int, tuple[object, BlockingPost]] = field(default_factory=dict, init=False)

    @property
    def is_blocking(self) -> bool:
        """Whether the caller is about to wait for the call."""
        return not self.spec.is_async or self.site.api in BLOCKING_MESSAGE_FUNCTIONS


def as_posted(signature: Signature, site: CallSite) -> Signature:
    return signature._replace(pickled=True) if site.api in OBJECT_FUNCTIONS else signature
