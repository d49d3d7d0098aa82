"""torchtitan's trainer with a planted bug: rank 5 alone reduces a statistic for its log."""

import torch
import torch.distributed as dist
from torchtitan.train import Trainer, main


class LogsOnOneRank(Trainer):
    def train_step(self, batches):
        super().train_step(batches)
        if dist.get_rank() == 5:
            tokens = torch.tensor(self.ntokens_seen, device=self.device)
            dist.all_reduce(tokens, group=self.parallel_dims.get_mesh("tp").get_group())
            print(tokens.item())


main(LogsOnOneRank)
