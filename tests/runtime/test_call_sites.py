import torch.distributed as dist

from tests.running import run


def run_rank(rank):
    dist.barrier()
    if rank == 0:
        dist.barrier()


def test_a_function_named_like_dryranks_own_entry_keeps_its_lines():
    (finding,) = run(run_rank, 2).findings
    lines = {location.line for location in finding.locations}
    assert run_rank.__code__.co_firstlineno + 3 in lines
