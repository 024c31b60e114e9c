"""What Packed carries beside the tokens, and the form with no padding."""

import logging

import numpy as np
import pytest

import feedline as fl
from chats import dialogue, many, model_folder, table
from direct import compiled_of, sound
from support import encode, picture, write_files

ops, Packed = fl.ops, fl.sources.Packed


def segments_of(columns, *names):
    return [
        [columns[name][row][segments == number].tolist() for name in names]
        for row, segments in enumerate(columns["segments"])
        for number in range(1, segments.max() + 1)
    ]


@pytest.mark.parametrize("by_blocks", [False, True])
def test_conversations_stay_whole_with_their_labels_and_fill_the_rows(tmp_path, by_blocks):
    source = table(tmp_path, many(600)).prepare([ops.Chat(model_folder(tmp_path), train_on="all")])
    alone, rows = sound(source), sound(Packed(source, 1024, by_blocks=by_blocks))
    expected = [[each.tolist(), [-100, *each[1:].tolist()]] for each in alone["tokens"]]
    assert sorted(segments_of(rows, "tokens", "labels")) == sorted(expected)
    assert (rows["labels"][rows["segments"] == 0] == -100).all()
    assert np.sort((rows["segments"] > 0).mean(axis=1))[1:].mean() > 0.99


@pytest.mark.parametrize("eos", [None, 9])
@pytest.mark.parametrize("length", [1, 3, 4, 50])
def test_every_field_of_tokens_is_carried_through_any_cut(tmp_path, length, eos):
    documents = [[1, 2, 3], [4, 9], [5], [6, 7, 8, 1, 2, 3, 4]]
    rows = [
        {
            "input_ids": tokens,
            "labels": [each if n % 2 else -100 for each in tokens],
            "weights": [each / 2 for each in tokens],
            "top": [[each, -each] for each in tokens],
            "tags": [1] * 20,
        }
        for n, tokens in enumerate(documents)
    ]
    got = sound(Packed(table(tmp_path, rows), length, eos=eos, seed=None))
    assert list(got)[2:] == ["tokens", "segments", "positions", "labels", "weights", "top"]
    is_real, added = got["segments"] > 0, [int(eos not in (None, each[-1])) for each in documents]
    stretched = np.concatenate(
        [each + each[-1:] * n for each, n in zip(documents, added, strict=True)]
    )
    assert got["weights"][is_real].tolist() == (stretched / 2).tolist()
    assert got["top"][is_real].tolist() == np.column_stack([stretched, -stretched]).tolist()
    is_learnt = (
        np.repeat([0, 1, 0, 1], np.add([*map(len, documents)], added)) * got["positions"][is_real]
    )
    assert (
        got["labels"][is_real].tolist()
        == np.where(is_learnt, got["tokens"][is_real], -100).tolist()
    )
    assert (got["labels"][~is_real] == -100).all() and not got["weights"][~is_real].any()


def test_a_document_with_too_few_labels_is_bad_and_online_packing_drops_none(tmp_path):
    rows = [{"tokens": [1, 2], "labels": each} for each in ([1, 2], [1], [1, 2])]
    ((name, reason),) = compiled_of(Packed(table(tmp_path, rows), 4)).reader.info.left_out
    assert name.endswith("line 2") and reason == "it has 1 labels for its 2 tokens"
    with pytest.raises(fl.SpecError, match="would drop the labels"):
        compiled_of(Packed(table(tmp_path, rows), 4, online=True))


def test_a_conversation_that_is_too_long(tmp_path, load, caplog):
    rows = [
        {"messages": dialogue(*each)} for each in [("Q", "A"), ("Q", "A" * 30), ("Q" * 30, "A")]
    ]
    source = table(tmp_path, rows).prepare([ops.Chat(model_folder(tmp_path))])
    with pytest.raises(fl.DataError, match=r"line [23] has 52 tokens.*too_long="):
        compiled_of(Packed(source, 30))
    with caplog.at_level(logging.WARNING, "feedline"):
        (batch,) = skipping = load(fl.Pipeline(Packed(source, 30, too_long="skip")), 9)
    assert (batch["segments"] > 0).sum() == 23 and skipping.stats()["skipped"] == 2
    assert "skipped 2 documents that are longer than a row" in caplog.text
    cut = fl.Pipeline(Packed(source, 30, too_long="truncate", seed=None))
    with pytest.raises(fl.SampleError, match=r"line 3.*nothing to learn in the 30 tokens"):
        len(load(cut, 9))
    (batch,) = load(cut, 9, shuffle=False, on_error="skip")
    assert (batch["labels"] != -100).sum(axis=1).tolist() == [3, 10]


@pytest.mark.parametrize("kinds", [{}, {"image": "image"}])
def test_images_come_in_the_order_of_their_tokens(tmp_path, load, kinds):
    sizes = [(20 + 9 * n, 100 - 4 * n) for n in range(20)]
    write_files(
        tmp_path, {f"{n}.png": encode(picture(n, *size), "PNG") for n, size in enumerate(sizes)}
    )
    rows = [{"messages": dialogue(f"{n}", "A"), "image": f"{n}.png"} for n in range(20)]
    source, chat = (
        table(tmp_path, rows).declare(kinds),
        ops.Chat(model_folder(tmp_path), image_patch=16),
    )
    alone = next(
        iter(load(fl.Pipeline(source, [chat, ops.Normalize(0.5, 0.5)]), 20, shuffle=False))
    )
    loader, seen = (
        load(fl.Pipeline(Packed(source.prepare([chat]), 200), [ops.Normalize(0.5, 0.5)]), 2),
        [],
    )
    for batch in loader:
        own = [origin.row for row in loader.origins(batch) for origin in row]
        assert batch["image_counts"].tolist() == batch["segments"].max(axis=1).tolist()
        assert segments_of(batch, "tokens") == [[alone["tokens"][n].tolist()] for n in own]
        assert all(
            np.array_equal(image, alone["image"][n])
            for image, n in zip(batch["image"], own, strict=True)
        )
        seen += own
    assert sorted(seen) == list(range(20))
    with pytest.raises(fl.SpecError, match="cannot split a document that has images"):
        compiled_of(Packed(source.prepare([chat]), 200, split=True))


@pytest.mark.parametrize("packs", [False, True])
def test_a_batch_with_no_padding(tmp_path, load, packs):
    source = table(tmp_path, many(9)).prepare([ops.Chat(model_folder(tmp_path), train_on="all")])
    pipeline = fl.Pipeline(Packed(source, 200) if packs else source)
    (batch,) = load(pipeline, 99, padding_free=True, padded=True)
    bounds = batch["cu_seq_lens"]
    assert bounds.dtype == np.int32 and batch["tokens"].shape == (1, bounds[-1])
    documents = [each.tolist() for each in np.split(batch["tokens"][0], bounds[1:-1])]
    assert sorted(documents) == sorted(each.tolist() for each in sound(source)["tokens"])
    assert batch["max_seq_len"] == max(map(len, documents))
    assert batch["positions"][0].tolist() == [n for each in documents for n in range(len(each))]
    assert np.flatnonzero(batch["labels"] == -100).tolist() == bounds[:-1].tolist()
