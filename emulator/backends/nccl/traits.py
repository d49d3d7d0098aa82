"""NCCL runs as kernels on CUDA streams. torch has several implementations of it."""

from emulator.backends.nccl import rules
from emulator.model.backend_traits import BackendAlias, BackendTraits
from emulator.model.units import SECOND

_SET_DEVICE = (
    'Call torch.cuda.set_device(local_rank) first: object collectives and device="cuda" use the '
    "current GPU, which starts as cuda:0 on every rank."
)

TRAITS = BackendTraits(
    name="nccl",
    title="NCCL",
    aliases=(
        BackendAlias("nccl2", since=(2, 14)),
        BackendAlias("nccl-lazy", since=(2, 14)),
        BackendAlias("nccl-legacy", since=(2, 14), dropped_in=(2, 16)),
    ),
    how_to_get="it needs a CUDA build",
    advice=(
        (rules.DUPLICATE_GPU, f"Each rank needs a GPU of its own. {_SET_DEVICE}"),
        (rules.WRONG_DEVICE, f"The group takes only tensors on its device_id. {_SET_DEVICE}"),
        (rules.NCCL2_WRONG_DEVICE, f"The group takes only tensors on its own GPU. {_SET_DEVICE}"),
    ),
    uses_gpus=True,
    needs_gpus=True,
    default_timeout=600 * SECOND,
    missing_functions=("all_gather_coalesced", "monitored_barrier"),
    uses_streams=True,
    connects_lazily=True,
    reports_work_results=True,
    barrier_is_all_reduce=True,
    tag_bits=0,
    send_buffers=(1 << 20, 128 << 10, 512 << 10, 4 << 20),  # the size depends on the transport
    cost_model="nccl",
    recorder="nccl",
)
