import torch
import torch.distributed as dist

dist.init_process_group("gloo")
dist.all_reduce(total := torch.ones(1))
print("total", total.item())
dist.destroy_process_group()
