"""Tokens against Transformers' AutoTokenizer, for tokenizers as the Hub has them."""

import itertools
import json
import shutil

import pytest

import chats
import feedline as fl
from direct import sound
from hub_models import BERT, GPT_2, SMOL, T5, auto_tokenizer, folder_of

pytestmark = pytest.mark.slow
ops, sources = fl.ops, fl.sources
TEXTS = [
    "The quick brown fox jumps over the lazy dog, and then it does so again. " * 40,
    "Short.",
    "",
    "Café déjà vu, 東京 and 🦊 cost $1,234.56 in 2024.",
    "def f(x):\n    return x  # twice\r\n",
    "A [MASK] before <extra_id_0>, <|im_end|> and <|endoftext|> within a text",
    *("a " * count + "b" for count in range(12, 18)),
]


def table(root, texts=TEXTS):
    (root / "a.jsonl").write_text("".join(json.dumps({"text": each}) + "\n" for each in texts))
    return sources.Table(root / "a.jsonl")


def rows_of(source, *steps):
    return [each.tolist() for each in sound(source, steps)["tokens"]]


@pytest.mark.parametrize("name", [BERT, GPT_2, T5, SMOL])
def test_tokens_whole_and_cut_and_padded(tmp_path, name):
    theirs, source = auto_tokenizer(folder := folder_of(name)), table(tmp_path)
    tokenize, fill = ops.Tokenize(f"{folder}/tokenizer.json"), None
    assert rows_of(source, tokenize) == theirs(TEXTS)["input_ids"]
    if theirs.pad_token is None:  # Both refuse to pad.
        with pytest.raises(fl.SpecError, match="no pad token"):
            rows_of(source, tokenize, ops.PadTo(16))
        theirs.pad_token, fill = theirs.eos_token, theirs.eos_token_id
    expected = theirs(TEXTS, truncation=True, padding="max_length", max_length=16)
    got = sound(source, [tokenize, ops.Truncate(16), ops.PadTo(16, fill=fill, lengths="length")])
    assert got["tokens"].tolist() == expected["input_ids"]
    assert got["length"].tolist() == list(map(sum, expected["attention_mask"]))


def test_packed_text_is_whole_though_the_tokenizer_was_saved_after_truncating(tmp_path):
    theirs = auto_tokenizer(folder_of(T5))
    whole = [token for row in theirs(TEXTS)["input_ids"] for token in row]
    theirs(TEXTS, truncation=True, padding="max_length", max_length=8)
    theirs.backend_tokenizer.save(str(path := tmp_path / "tokenizer.json"))
    assert json.loads(path.read_text())["truncation"]
    options = {"tokenizer": path, "eos": theirs.eos_token_id, "seed": None}
    assert rows_of(sources.Packed(table(tmp_path), len(whole), **options)) == [whole]


@pytest.mark.parametrize(
    ("name", "files"),
    [
        (
            BERT,
            {
                "tokenizer_config.json": {
                    "added_tokens_decoder": {"30522": {"content": "<Tool>", "special": True}},
                    "additional_special_tokens": ["<b>", "<a>"],
                    "truncation_side": "left",
                    "do_lower_case": False,
                }
            },
        ),
        (
            GPT_2,
            {
                "tokenizer_config.json": {"add_prefix_space": True},
                "added_tokens.json": {"<b>": 50258, "<Tool>": 50257},
                "special_tokens_map.json": {"pad_token": "<a>"},
            },
        ),
    ],
)
def test_what_only_the_files_beside_the_tokenizer_state(tmp_path, name, files):
    folder = shutil.copytree(folder_of(name), tmp_path / "model")
    for file, contents in files.items():
        (folder / file).write_text(json.dumps(contents))
    texts = ["Use <Tool> on <a>, <b>", *TEXTS]
    expected = auto_tokenizer(folder)(texts, truncation=True, padding="max_length", max_length=16)
    steps = ops.Tokenize(folder / "tokenizer.json"), ops.Truncate(16), ops.PadTo(16)
    assert rows_of(table(tmp_path, texts), *steps) == expected["input_ids"]


@pytest.mark.parametrize("name", [BERT, GPT_2, T5, "FacebookAI/roberta-base"])
@pytest.mark.parametrize("special", [True, False])
def test_pairs_and_limits_as_transformers_own_call(tmp_path, name, special):
    theirs, texts = auto_tokenizer(folder := folder_of(name)), [TEXTS[n] for n in (0, 1, 3, 6, 7)]
    pairs = list(itertools.product(texts, texts))
    source = chats.table(tmp_path, [{"text": one, "other": other} for one, other in pairs])
    for most in None, 15, 16:
        given = {"add_special_tokens": special, "truncation": bool(most), "max_length": most}
        options = {"special_tokens": special, "max_length": most}
        assert (
            rows_of(source, ops.Tokenize(folder, **options))
            == theirs([p[0] for p in pairs], **given)["input_ids"]
        )
        expected = theirs(*map(list, zip(*pairs, strict=True)), return_token_type_ids=True, **given)
        got = sound(source, [ops.Tokenize(folder, pair="other", **options)])
        for ours, own in ("tokens", "input_ids"), ("token_type_ids", "token_type_ids"):
            assert [each.tolist() for each in got[ours]] == expected[own]
