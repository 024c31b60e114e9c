"""Tokens that come from remembered words, against the library's own for the whole text."""

import json

import numpy as np
import pytest
import tokenizers

from feedline_server.codecs import word_cache
from feedline_server.codecs.tokenizer import Tokenizer
from feedline_server.storage.storage import Storage

PIECES = [
    *" " * 6,
    *"\n\n\t\r\xa0\u3000\u0301\x1f\x7f.,!'",
    "'s",
    "the",
    "é",
    "東",
    "1",
    "23",
    "<a>",
]


def split(pattern):
    steps = tokenizers.pre_tokenizers
    first = steps.Split(tokenizers.Regex(pattern), "isolated")
    return steps.Sequence([first, steps.ByteLevel(add_prefix_space=False, use_regex=False)])


@pytest.mark.skipif(hasattr(tokenizers, "set_max_threads"), reason="version 1 needs no cache")
@pytest.mark.parametrize(
    ("kind", "goes_by_words"),
    [
        ("gpt-2", True),
        ("digits", True),
        ("qwen", True),
        ("llama", True),
        ("lines", False),
        ("strips", False),
    ],
)
def test_they_are_the_librarys(tmp_path, monkeypatch, kind, goes_by_words):
    monkeypatch.setattr(word_cache, "_WORDS", 1 << 12)  # So that it begins again many times.
    rng, steps = np.random.default_rng(0), tokenizers.pre_tokenizers
    by_bytes = steps.ByteLevel(add_prefix_space=False)
    texts = ["".join(rng.choice(PIECES, rng.integers(0, 40))) for _ in range(4000)]
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE())
    theirs.pre_tokenizer = steps.ByteLevel(add_prefix_space=False, use_regex=False)
    # Its merges reach across words, so that a wrong cut would show.
    options = {"initial_alphabet": by_bytes.alphabet(), "show_progress": False, "vocab_size": 900}
    theirs.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(**options))
    theirs.pre_tokenizer = {
        "digits": steps.Sequence([steps.Digits(True), by_bytes]),
        "qwen": split(word_cache._PATTERNS[0]),
        "llama": split(word_cache._PATTERNS[1]),
        "lines": split(r"[^\n]+"),
    }.get(kind, by_bytes)
    if kind == "qwen":
        theirs.normalizer = tokenizers.normalizers.NFC()
    theirs.add_special_tokens([tokenizers.AddedToken("<a>", rstrip=kind == "strips")])
    theirs.post_processor = tokenizers.processors.TemplateProcessing(
        "x $A y z", None, [("x", 1), ("y", 2), ("z", 3)]
    )
    theirs.save(str(path := tmp_path / "tokenizer.json"))
    assert word_cache.goes_by_words(json.loads(path.read_text())) == goes_by_words
    ours = Tokenizer(Storage(["/"]), str(path))
    for first in range(0, len(texts), 50):
        got = ours.encode_all(
            own := texts[first : first + 50], {}, lambda tasks: [t() for t in tasks]
        )
        assert [row.tolist() for row in got] == [each.ids for each in theirs.encode_batch(own)]
