"""Fine-tunes a tiny random Qwen3 with one of TRL's trainers, in the folder that it is run in.

Usage: trl_job.py sft|dpo|grpo dense|moe [bug]. With `bug`, only the first rank evaluates.
"""

import os
import sys

from datasets import Dataset
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

method, kind = sys.argv[1:3]
set_seed(0)
tokenizer = PreTrainedTokenizerFast.from_pretrained("tests/assets/tokenizer")
sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": len(tokenizer)}
if kind == "moe":
    sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
config = AutoConfig.for_model("qwen3_moe" if kind == "moe" else "qwen3", **sizes)
# DPO loads its reference model from the same folder.
AutoModelForCausalLM.from_config(config).save_pretrained(model := f"model{os.environ['RANK']}")


def count_of_a(completions, **_):
    return [completion.count("a") for completion in completions]


settings = {"max_steps": 3, "logging_steps": 1, "per_device_train_batch_size": 4}
trainer_class, arguments, row, further = {
    "sft": (SFTTrainer, SFTConfig, {"text": "a b c d"}, {}),
    "dpo": (DPOTrainer, DPOConfig, {"prompt": "a b", "chosen": " c", "rejected": " a"}, {}),
    "grpo": (GRPOTrainer, GRPOConfig, {"prompt": "a b"}, {"reward_funcs": count_of_a}),
}[method]
if method == "grpo":
    settings["max_completion_length"] = 4
data = Dataset.from_list([row] * 8)
trainer = trainer_class(
    model,
    args=arguments("out", **settings),
    train_dataset=data,
    eval_dataset=data if method == "sft" else None,
    processing_class=tokenizer,
    **further,
)
trainer.train()
if method == "sft" and ("bug" not in sys.argv or trainer.is_world_process_zero()):
    trainer.evaluate()
for entry in trainer.state.log_history:
    if "loss" in entry:
        print("loss", entry["loss"])
