"""Tokenizers as the Hub has them."""

import functools

import pytest

BERT, GPT_2, T5 = "google-bert/bert-base-uncased", "openai-community/gpt2", "google-t5/t5-small"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@functools.cache
def folder_of(name):
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.snapshot_download(name, allow_patterns=["*token*.json", "config.json"])
    except Exception as error:  # It depends on the HTTP library.
        pytest.skip(f"the Hub cannot be reached for {name}: {error}")


@functools.cache
def auto_tokenizer(folder):
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
