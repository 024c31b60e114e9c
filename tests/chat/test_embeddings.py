"""Queries with their positives, and a few negatives drawn in each epoch."""

import collections

import pytest

import feedline as fl
from chats import table
from direct import compiled_of, sound
from support import tokenizer_file

ops = fl.ops


@pytest.mark.parametrize("prepares", [False, True])
def test_a_few_negatives_are_drawn_evenly_with_their_scores_and_tokens(tmp_path, prepares):
    rows = [
        {
            "query": "q" * 9,
            "negatives": ["x" * (1 + k) for k in range(count)],
            "scores": [*range(1, 1 + count)],
        }
        for count in (0, 1, *[5] * 300)
    ]
    source = table(tmp_path, rows).declare({"negatives": "list[text]", "scores": "list[plain]"})
    tokenize = [
        ops.Tokenize(tokenizer_file(tmp_path), "query", "query_tokens", max_length=3),
        ops.Tokenize(tokenizer_file(tmp_path), "negatives", "negative_tokens", max_length=4),
    ]
    choose = ops.RandomItems(2, ["negative_tokens", "scores"])
    given = (source.prepare(tokenize), [choose]) if prepares else (source, [*tokenize, choose])
    got, later = (sound(*given, epoch=epoch) for epoch in (0, 1))
    scores = got["scores"].items
    assert got["scores"].counts.tolist() == [0, 1, *[2] * 300]
    assert got["negative_tokens"].items.shapes[:, 0].tolist() == scores.clip(max=4).tolist()
    assert set(got["query_tokens"].shapes[:, 0]) == {3} and (later["scores"].items != scores).any()
    pairs = collections.Counter(map(tuple, scores[1:].reshape(-1, 2).tolist()))
    assert len(pairs) == 10 and all(a < b and 15 < n < 50 for (a, b), n in pairs.items())


def test_a_list_of_texts_must_be_declared(tmp_path):
    source = table(tmp_path, [{"negatives": ["a", "b"]}])
    for op in ops.RandomItems(1, "negatives"), ops.Tokenize(tokenizer_file(tmp_path), "negatives"):
        with pytest.raises(fl.SpecError, match=r"list\[text\]"):
            compiled_of(source, [op])


def test_a_budget_counts_a_pair_after_its_cut(tmp_path, load):
    source = table(tmp_path, [{"text": "a" * n, "other": "b" * 9} for n in range(40)])
    tokenize = ops.Tokenize(tokenizer_file(tmp_path), pair="other", max_length=30, eos=0)
    batches = list(load(fl.Pipeline(source, [tokenize]), batch_budget=90, padded=True))
    assert sum(len(each.ids) for each in batches) == 40
    assert max(each["tokens"].size for each in batches) == 90
    assert all(each["token_type_ids"].shape == each["tokens"].shape for each in batches)
