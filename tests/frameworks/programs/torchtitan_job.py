"""torchtitan's trainer with a planted bug: in its second step, rank 1 alone skips an MLP.

Usage: torchtitan_job.py [torchtitan's options]
"""

import torch.distributed as dist
from torchtitan.train import Trainer, main


class SkipsAnMlp(Trainer):
    def train_step(self, batches):
        if self.step == 2 and dist.get_rank() == 1:
            self.model_parts[0].layers["4"].feed_forward.forward = lambda x: 0 * x
        super().train_step(batches)


main(SkipsAnMlp)
