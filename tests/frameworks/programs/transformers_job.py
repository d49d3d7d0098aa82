"""Trains a tiny GPT-2 with the Hugging Face Trainer, then resumes from half way.

Usage: transformers_job.py ddp|fsdp cpu|cuda FOLDER
"""

import json
import os
import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed


def train(strategy, device, folder, record, resume=None):
    set_seed(0)
    sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    model = GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0))
    rows = (torch.arange(8) + torch.randint(16, (32, 1))) % 16
    data = [{"input_ids": row, "labels": row} for row in rows]
    arguments = TrainingArguments(
        folder,
        use_cpu=device == "cpu",
        ddp_backend="gloo" if device == "cpu" else None,
        fsdp=strategy == "fsdp" or None,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=0.02,
        max_steps=8,
        logging_steps=1,
        save_steps=4,
        eval_strategy="steps",
        eval_steps=4,
        dataloader_num_workers=2,
        report_to=[],
    )
    trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data[:10])
    trainer.train(resume)
    history = trainer.state.log_history
    record["losses"] += [entry["loss"] for entry in history if "loss" in entry]
    record["metrics"] += [entry["eval_loss"] for entry in history if "eval_loss" in entry]
    record["device"], record["backend"] = str(model.device), torch.distributed.get_backend()
    record["steps"] = trainer.state.global_step


if __name__ == "__main__":
    strategy, device, folder = sys.argv[1:]
    record = {"losses": [], "metrics": []}
    train(strategy, device, folder, record)
    train(strategy, device, folder, record, resume=f"{folder}/checkpoint-4")
    with open(f"{folder}/rank{os.environ['RANK']}.json", "w") as file:
        json.dump(record, file)
