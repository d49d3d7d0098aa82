"""Trains a tiny GPT with Megatron-Core, in its layers that need no Transformer Engine.

Usage: megatron_job.py TENSOR_PARALLEL PIPELINE_PARALLEL [checkpoint|bug]. With `bug`, the last
stage of the pipeline runs one micro-batch more than the others in the second step.
"""

import os
import sys

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig

VOCABULARY, LENGTH, BATCH = 32, 8, 2


def build(tensor_parallel, pipeline_parallel):
    parallel_state.initialize_model_parallel(tensor_parallel, pipeline_parallel)
    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=16,
        num_attention_heads=4,
        tensor_model_parallel_size=tensor_parallel,
        pipeline_model_parallel_size=pipeline_parallel,
        pipeline_dtype=torch.float32,
        finalize_model_grads_func=finalize_model_grads,
    )
    gpt = GPTModel(
        config,
        get_gpt_layer_local_spec(),
        VOCABULARY,
        LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
    )
    return DistributedDataParallel(config, DistributedDataParallelConfig(), gpt.cuda())


def batches():
    while True:
        yield (torch.arange(BATCH)[:, None] + torch.arange(LENGTH + 1)).cuda()


def mean_loss(losses):
    return losses.mean(), {"loss": losses.mean().detach()}


def forward_step(data, model):
    tokens = next(data)
    positions = torch.arange(LENGTH, device="cuda").expand(BATCH, -1)
    return model(tokens[:, :-1], positions, None, labels=tokens[:, 1:]), mean_loss


def train(model):
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.02), [model])
    has_bug = "bug" in sys.argv and parallel_state.is_pipeline_last_stage()
    for step in (1, 2, 3):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        reports = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=batches(),
            model=model,
            num_microbatches=2 + (has_bug and step == 2),
            seq_length=LENGTH,
            micro_batch_size=BATCH,
        )
        optimizer.step()
        if reports:
            print("loss", reports[0]["loss"].item())


def save_and_load(gpt):
    before = [parameter.clone() for parameter in gpt.parameters()]
    os.makedirs("checkpoint", exist_ok=True)
    dist_checkpointing.save(gpt.sharded_state_dict(), "checkpoint")
    for parameter in gpt.parameters():
        parameter.data.zero_()
    gpt.load_state_dict(dist_checkpointing.load(gpt.sharded_state_dict(), "checkpoint"))
    assert all(map(torch.equal, before, gpt.parameters()))


if __name__ == "__main__":  # saving starts processes that import this file
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    train(model := build(*map(int, sys.argv[1:3])))
    if "checkpoint" in sys.argv:
        save_and_load(model.module)
    dist.destroy_process_group()
