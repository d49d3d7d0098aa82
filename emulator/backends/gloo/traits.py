"""Gloo runs on worker threads and sends over TCP."""

from emulator.model.backend_traits import BackendTraits
from emulator.model.units import SECOND

TRAITS = BackendTraits(
    name="gloo",
    title="Gloo",
    is_default=True,
    uses_gpus=False,
    default_timeout=1800 * SECOND,
    is_bit_exact=True,
    uses_streams=False,
    connects_lazily=False,
    notices_lost_peers=True,
    times_each_chunk=True,
    times_messages_from_wait=True,
    cancels_dropped_messages=True,
    uses_sockets=True,
    cost_model="gloo",
    recorder="gloo",
    records_messages=False,
    records_completion=False,
)
