"""NCCL runs as kernels on CUDA streams. torch has several implementations of it."""

from emulator.model.backend_traits import BackendAlias, BackendTraits
from emulator.model.units import SECOND

TRAITS = BackendTraits(
    name="nccl",
    title="NCCL",
    aliases=(
        BackendAlias("nccl2", since=(2, 14)),
        BackendAlias("nccl-lazy", since=(2, 14)),
        BackendAlias("nccl-legacy", since=(2, 14), dropped_in=(2, 16)),
    ),
    how_to_get="it needs a CUDA build",
    uses_gpus=True,
    needs_gpus=True,
    default_timeout=600 * SECOND,
    missing_functions=("all_gather_coalesced", "monitored_barrier"),
    uses_streams=True,
    connects_lazily=True,
    barrier_is_all_reduce=True,
    tag_bits=0,
    send_buffers=(1 << 20, 128 << 10, 512 << 10, 4 << 20),  # the size depends on the transport
    cost_model="nccl",
    recorder="nccl",
)
