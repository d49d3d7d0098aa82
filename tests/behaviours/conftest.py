"""The same bodies run emulated or, with DRYRANK_TEST_HARDWARE=1, on the machine's own backends."""

import os

import pytest
import torch
import torch.distributed as dist

import dryrank


def _run_on_hardware(body, world, backend, needs, gpus, **options):
    if not dist.is_backend_available(needs):
        pytest.skip(f"this build of torch has no {needs}")
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} GPUs")
    return dryrank.run(body, world, backend, hardware=True, **options)


@pytest.fixture
def ranks():
    """Runs a body on each rank, and gives what the ranks return.

    Without `backend` the body makes its own group, and `needs` names its backend. `findings` are
    the codes that a body earns on purpose.
    """

    def run(body, world=2, backend=None, *, needs=None, gpus=None, findings=(), **options):
        needs = needs or backend
        gpus = (world if needs == "nccl" else 0) if gpus is None else gpus
        if run.is_real:
            result = _run_on_hardware(body, world, backend, needs, gpus, **options)
            assert {finding.code for finding in result.findings} <= set(findings), str(result)
        else:
            result = dryrank.run(body, world, backend, gpus=gpus, wall_limit=60, **options)
            assert {finding.code for finding in result.findings} == set(findings), str(result)
        assert [rank.status for rank in result.ranks] == ["finished"] * world, str(result)
        return result.values

    run.is_real = os.environ.get("DRYRANK_TEST_HARDWARE") == "1"
    return run
