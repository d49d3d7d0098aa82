"""TensorBoard's writer in a run without data."""

import pytest
import torch
import torch.distributed as dist

import dryrank

pytest.importorskip("tensorboard")


def test_a_logged_loss_leaves_a_later_hang_to_the_program(tmp_path):
    def program(rank):
        from torch.utils.tensorboard import SummaryWriter

        loss = torch.ones(1 << 20).mean()
        with SummaryWriter(tmp_path / "events") as writer:
            writer.add_scalar("number", loss.item(), 0)
            writer.add_scalar("tensor", loss, 0)
        if rank == 1:
            dist.barrier()

    result = dryrank.run(program, 3, "gloo", data=False)
    assert (result.outcome, result.culprits) == ("hang", [1]), str(result)
    assert not list(tmp_path.iterdir())
