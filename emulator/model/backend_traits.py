"""The ways in which backends differ, as plain data. Each folder of `backends/` fills this in."""

from __future__ import annotations

from dataclasses import dataclass

Release = tuple[int, int]  # of torch


@dataclass(frozen=True)
class BackendAlias:
    """Another name under which some releases of torch know a backend."""

    name: str
    since: Release
    dropped_in: Release | None = None


@dataclass(frozen=True, kw_only=True)
class BackendTraits:
    name: str  # as in init_process_group, and the name of the backend's folder
    title: str  # as in prose
    aliases: tuple[BackendAlias, ...] = ()
    is_default: bool = False  # used where neither the user nor the program names a backend
    how_to_get: str = ""  # advice for a user whose torch was built without this backend
    advice: tuple[tuple[str, str], ...] = ()  # words in one of its errors, and what to do about it

    uses_gpus: bool  # ranks get GPUs unless the user says otherwise
    needs_gpus: bool = False  # the backend refuses CPU tensors
    default_timeout: int
    missing_functions: tuple[str, ...] = ()  # of torch.distributed
    is_bit_exact: bool = False  # emulated reductions round exactly as real ones do

    # Calls queue on CUDA streams and all members finish a collective together. Otherwise worker
    # threads run the calls, and a member finishes as soon as it has the data that it needs.
    uses_streams: bool
    connects_lazily: bool  # in a group's first operation, and not when the group is created
    notices_lost_peers: bool = False  # a rank that fails closes connections, and its peers see it
    reports_work_results: bool = False  # `get_future_result` tells whether an operation failed
    barrier_is_all_reduce: bool = False  # so a barrier can match a one-element all_reduce
    times_each_chunk: bool = False  # so a slow transfer that keeps moving never times out

    tag_bits: int | None = None  # how much of a message's tag is compared; None for all of it
    send_buffers: tuple[int, ...] = ()  # possible limits, in bytes, for a send that doesn't wait
    sends_share_a_buffer: bool = True  # otherwise the limit is for each send by itself
    times_messages_from_wait: bool = False  # a message's timeout starts at wait(), not at the call
    cancels_dropped_messages: bool = False  # when the program lets go of the Work

    # Traffic goes over TCP sockets on the hosts. Otherwise it uses NVLink, PCIe and the GPUs' NICs.
    uses_sockets: bool = False
    cost_model: str  # the backend whose timings apply, as cluster files name it under `fit`

    recorder: str  # the backend whose Flight Recorder format holds this backend's calls
    records_messages: bool = True  # sends, receives and monitored barriers get entries
    records_completion: bool = True  # otherwise an entry is only ever marked as retired

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *(alias.name for alias in self.aliases)

    @property
    def matches_tags(self) -> bool:
        return self.tag_bits != 0

    def tag_on_the_wire(self, tag: int) -> int:
        """Returns the part of a tag on which a send and a receive must agree."""
        return tag if self.tag_bits is None else tag % (1 << self.tag_bits)
