"""How NCCL's ranks are started."""

import pytest

pytestmark = pytest.mark.only_on("nccl")


def test_ranks_start_as_torchrun_starts_them(dryrank_run, script, tmp_path):
    path = script("""
        import os, pathlib, sys
        import torch
        import torch.distributed as dist

        rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        urgent = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        dist.init_process_group("nccl", rank=rank, world_size=world, pg_options=urgent)
        total = torch.tensor([rank + 1], device="cuda")
        dist.group.WORLD.allreduce([total]).wait()
        pathlib.Path(sys.argv[1], f"{rank}.txt").write_text(f"{total.item()} on {total.device}")
        dist.destroy_process_group()
    """)
    result = dryrank_run(path, world=2, args=[tmp_path])
    assert (result.outcome, result.findings) == ("ok", [])
    written = [(tmp_path / f"{rank}.txt").read_text() for rank in (0, 1)]
    assert written == ["3 on cuda:0", "3 on cuda:1"]
