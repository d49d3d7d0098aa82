"""UCC takes CPU and GPU tensors. It is modelled on NCCL wherever its own behaviour is unknown."""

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
    tag_bits=15,
    send_buffers=(8 << 10, 256, 64 << 10),  # UCX's thresholds for eager sends
    cost_model="nccl",
    recorder="nccl",  # UCC has no Flight Recorder of its own
)
