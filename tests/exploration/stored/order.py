import torch
import torch.distributed as dist


def main(rank):
    dist.barrier()
    if rank:
        dist.send(torch.tensor([rank]), 0)
    else:
        senders = [dist.recv(torch.tensor([0])) for _ in range(2)]
        assert senders == [1, 2]
