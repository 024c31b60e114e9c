"""Trains a small GPT-2 on packed text. Kill it at any time, and start it on any number of ranks.

torchrun --standalone --nproc-per-node 2 examples/gpt2.py wikitext.txt --checkpoint gpt2.pt
"""

import argparse
import itertools
import os

import torch
import torch.distributed as dist
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel
from transformers.utils import cached_file

import feedline as fl
from feedline.torch import DataLoader


def token_losses(model, tokens, segments, positions):
    """The loss of each next token, as if each document had a row of its own."""
    is_visible = (segments[:, :, None] == segments[:, None, :]).tril()
    mask = torch.where(is_visible, 0.0, -torch.inf)[:, None]
    scores = model(tokens, position_ids=positions, attention_mask=mask, use_cache=False).logits
    # Nothing predicts padding, or a document's first token.
    targets = tokens.masked_fill((segments == 0) | (positions == 0), -100).roll(-1, 1)
    losses = torch.nn.functional.cross_entropy(
        scores.flatten(0, 1), targets.flatten(), reduction="none"
    )
    return losses.view_as(tokens)


def save(parts, path):
    """A kill leaves either the old file or the new one."""
    torch.save({name: part.state_dict() for name, part in parts.items()}, f"{path}.new")
    os.replace(f"{path}.new", path)


def train(flags, loader):
    torch.manual_seed(0)
    sizes = {"n_positions": flags.length, "n_embd": 64, "n_layer": 2, "n_head": 4}
    no_dropout = {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=len(loader.vocabulary), **sizes, **no_dropout))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    parts = {"loader": loader, "model": model, "optimizer": optimizer}
    if os.path.exists(flags.checkpoint):
        for name, state in torch.load(flags.checkpoint).items():
            parts[name].load_state_dict(state)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    done = loader.epoch * len(loader) + loader.state_dict()["step"]
    for step, batch in enumerate(itertools.islice(loader.stream(), flags.steps - done), done + 1):
        losses = token_losses(parallel, batch["tokens"], batch["segments"], batch["positions"])
        # The weight makes the ranks' mean the global batch's, even if their batches differ.
        loss = losses.mean() * batch["weight"]
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0 or step == flags.steps:
            dist.all_reduce(loss := loss.detach() / loader.world_size)
            if loader.rank == 0:
                save(parts, flags.checkpoint)
                print(f"step {step} on {loader.world_size} ranks: loss {loss:.4f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a file or a pattern, with a document in each line")
    parser.add_argument("--checkpoint", required=True, help="a file to resume from and save to")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a name or a folder")
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--steps", type=int, default=200)
    flags = parser.parse_args()

    packed = fl.sources.Packed(
        fl.sources.TextLines(flags.text),
        flags.length,
        tokenizer=cached_file(flags.tokenizer, "tokenizer.json"),
        eos=AutoTokenizer.from_pretrained(flags.tokenizer).eos_token_id,
    )
    fields = ["tokens", "segments", "positions", "weight"]
    dist.init_process_group("gloo")
    with DataLoader(packed, global_batch_size=6, last_batch="drop", fields=fields) as loader:
        train(flags, loader)
    dist.destroy_process_group()
