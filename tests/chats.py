"""Conversations, and a model's folder whose tokens are single bytes."""

import json

import numpy as np

import feedline as fl
from support import tokenizer_file, write_files

SPECIAL = ["<|im_start|>", "<|im_end|>", "<image>"]
CHAT_ML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def model_folder(root, template=CHAT_ML, special=SPECIAL, **config):
    by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    folder = tokenizer_file(root / "model", pre_tokenizer=by_bytes, decoder=by_bytes).parent
    stated = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    stated |= {"additional_special_tokens": special, "eos_token": "<|im_end|>"}
    stated |= {"pad_token": "<|im_end|>"} | config
    return write_files(folder, {"tokenizer_config.json": json.dumps(stated).encode()})


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def dialogue(*texts):
    return [turn(("user", "assistant")[n % 2], text) for n, text in enumerate(texts)]


def table(root, rows, name="a.jsonl"):
    write_files(root, {name: "".join(json.dumps(each) + "\n" for each in rows).encode()})
    return fl.sources.Table(root / name)


def many(count, seed=0, longest=40):
    rng = np.random.default_rng(seed)
    lengths = (rng.integers(1, longest, 2 * rng.integers(1, 3)) for _ in range(count))
    return [
        {"messages": dialogue(*(f"{n} " + "xyz"[k % 3] * size for k, size in enumerate(sizes)))}
        for n, sizes in enumerate(lengths)
    ]
