"""Fine-tunes SmolLM2-135M on packed conversations. Run it again to resume, on any number of ranks.

python examples/sft.py conversations.jsonl
"""

import argparse
from pathlib import Path

import huggingface_hub
import torch
import trl

import feedline as fl
from feedline.huggingface import SFTTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="JSON Lines, Parquet or a JSON array, in TRL's or ShareGPT's form")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder")
parser.add_argument("--output", default="sft", type=Path)
parser.add_argument("--length", default=1024, type=int)
parser.add_argument("--steps", default=100, type=int)
flags = parser.parse_args()

folder = flags.model
if not Path(folder).is_dir():
    folder = huggingface_hub.snapshot_download(folder, allow_patterns=["*.json", "*.jinja"])

chats = fl.sources.Table(flags.data).prepare([fl.ops.Chat(folder)])
training, held_out = (
    fl.sources.Packed(part, flags.length, too_long="truncate") for part in chats.split([0.9, 0.1])
)
arguments = trl.SFTConfig(
    flags.output,
    max_steps=flags.steps,
    per_device_train_batch_size=2,
    per_device_eval_batch_size=2,
    learning_rate=1e-4,
    save_steps=20,
    use_cpu=not torch.cuda.is_available(),
    bf16=torch.cuda.is_available(),
)
trainer = SFTTrainer(flags.model, arguments, train_dataset=training, eval_dataset=held_out)
trainer.train(resume_from_checkpoint=any(flags.output.glob("checkpoint-*")))
print(f"held-out loss {trainer.evaluate()['eval_loss']:.4f}")
