"""UCC takes CPU and GPU tensors. On GPUs it is modelled on NCCL, which it may well call."""

from emulator.model.backend_traits import BackendTraits
from emulator.model.units import SECOND

TRAITS = BackendTraits(
    name="ucc",
    title="UCC",
    uses_gpus=True,
    default_timeout=1800 * SECOND,
    missing_functions=("all_gather_coalesced", "all_reduce_coalesced", "monitored_barrier"),
    uses_streams=True,
    connects_lazily=True,
    tag_bits=16,
    send_buffers=(5 << 10, 256, 64 << 10),  # UCX works out its limit for each machine
    sends_share_a_buffer=False,
    cost_model="nccl",
    recorder="nccl",  # UCC has no Flight Recorder of its own
)
