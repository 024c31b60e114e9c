"""Trains SmolLM2-135M to prefer the chosen answer of each pair, by DPO.

python examples/dpo.py pairs.jsonl
"""

import argparse
from pathlib import Path

import huggingface_hub
import torch
import trl

import feedline as fl
from feedline.huggingface import DPOTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="a table with the columns chosen and rejected")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder")
parser.add_argument("--output", default="dpo", type=Path)
parser.add_argument("--length", default=1024, type=int)
parser.add_argument("--steps", default=100, type=int)
flags = parser.parse_args()

folder = flags.model
if not Path(folder).is_dir():
    folder = huggingface_hub.snapshot_download(folder, allow_patterns=["*.json", "*.jinja"])

pairs = fl.sources.Table(flags.data).prepare([fl.ops.Chat(folder, max_length=flags.length)])
arguments = trl.DPOConfig(
    flags.output,
    max_steps=flags.steps,
    learning_rate=1e-5,
    save_steps=20,
    use_cpu=not torch.cuda.is_available(),
    bf16=torch.cuda.is_available(),
)
# Each batch has as many pairs as fit. One whose prompt leaves no room for an answer is skipped.
options = {"batch_budget": 2 * flags.length, "on_error": "skip"}
trainer = DPOTrainer(flags.model, args=arguments, train_dataset=pairs, loader_options=options)
result = trainer.train(resume_from_checkpoint=any(flags.output.glob("checkpoint-*")))
print(f"mean loss {result.training_loss:.4f}")
