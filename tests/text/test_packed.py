import collections
import itertools
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from direct import compiled_of, dataset, reader_of, sound, values_of, warnings_of
from feedline_server.codecs.tokenizer import Tokenizer
from feedline_server.engine import packing
from feedline_server.ordering.packing import Places, spans_in_rows, whole_in_rows
from support import (
    command,
    forever,
    npy,
    shared,
    tar_file,
    text_file,
    tokenizer_file,
    write_files,
)

sources, Packed = fl.sources, fl.sources.Packed
LENGTHS = [3, 0, 17, 1, 8, 8, 30, 2, 5]
# No token comes twice, and none is the eos or the padding.
DOCUMENTS = [
    each.tolist() for each in np.split(np.arange(2, 2 + sum(LENGTHS)), np.cumsum(LENGTHS)[:-1])
]
EOS = 1


def token_files(root, documents=DOCUMENTS):
    for number, each in enumerate(documents):
        np.array(each, np.uint16).tofile(root / f"{number:03}.bin")
    return sources.TokenFile(root / "*.bin")


def table(root, documents=DOCUMENTS):
    column = pa.array(documents, pa.list_(pa.int32()))
    pyarrow.parquet.write_table(
        pa.table({"input_ids": column, "id": range(len(column))}), root / "a.parquet"
    )
    return sources.Parquet(root / "a.parquet")


def code(root):
    return dataset(root, [{"tokens": np.array(each, np.int64)} for each in DOCUMENTS])


def tars(root):
    members = {f"{n}.npy": npy(np.array(each, np.int32)) for n, each in enumerate(DOCUMENTS)}
    source = sources.WebDataset(tar_file(root / "a.tar", members), fields={"tokens": "npy"})
    return source.declare({"tokens": "tokens"})


def joined(root):
    whole = token_files(root)
    return sources.Concat([whole.take(3), whole.select(range(3, 8))])


def segments_in(rows):
    """Each row's runs of tokens. It checks `segments` and `positions` on the way."""
    found = []
    for tokens, segments, positions in zip(
        *(rows[n] for n in ("tokens", "segments", "positions")), strict=True
    ):
        runs = [(key, len(list(run))) for key, run in itertools.groupby(segments.tolist())]
        counts = [count for key, count in runs if key]
        assert [key for key, _ in runs] in ([*range(1, len(counts) + 1), *end] for end in ([], [0]))
        assert positions.tolist() == [n for count in counts for n in range(count)] + [0] * (
            len(tokens) - sum(counts)
        )
        found.append([each.tolist() for each in np.split(tokens, np.cumsum(counts))[:-1]])
    return found


@pytest.mark.parametrize("source_in", [token_files, table, code, tars, joined])
@pytest.mark.parametrize("length", [1, 8, 9, 500])
def test_rows_hold_the_documents_end_to_end(tmp_path, source_in, length):
    rows = segments_in(sound(Packed(source_in(tmp_path), length, seed=None)))
    flat, firsts = list(itertools.chain(*DOCUMENTS)), {each[0] for each in DOCUMENTS if each}
    assert [list(itertools.chain(*row)) for row in rows] == [
        flat[n : n + length] for n in range(0, len(flat), length)
    ]
    assert {run[0] for row in rows for run in row} == firsts | set(flat[::length])


@pytest.mark.parametrize(("length", "split"), [(4, True), (9, True), (31, False), (40, False)])
def test_shuffled_documents_stay_whole_and_end_in_the_eos(tmp_path, length, split):
    orders = []
    for seed in (0, 0, 1):
        rows = segments_in(sound(Packed(table(tmp_path), length, eos=EOS, split=split, seed=seed)))
        flat = np.concatenate([run for row in rows for run in row])
        orders.append(
            [each.tolist() for each in np.split(flat, np.flatnonzero(flat == EOS)[:-1] + 1)]
        )
        assert sorted(orders[-1]) == sorted([*each, EOS] for each in DOCUMENTS)
        assert split or [run for row in rows for run in row] == orders[-1]
        assert not split or all(sum(map(len, row)) == length for row in rows[:-1])
    assert orders[0] == orders[1] != orders[2]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.integers(1, 20), min_size=1, max_size=60), st.integers(20, 45))
def test_whole_documents_never_overlap_or_cross_a_row(lengths, length):
    order, starts = whole_in_rows(lengths := np.array(lengths), length)
    stops = starts + lengths[order]
    assert sorted(order) == list(range(len(lengths))) and (starts[1:] >= stops[:-1]).all()
    assert (starts // length == (stops - 1) // length).all()
    assert np.count_nonzero(np.bincount(starts // length, lengths[order]) <= length / 2) <= 1


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(1, 20)), min_size=1, max_size=40),
    st.integers(1, 25),
    st.booleans(),
    st.data(),
)
def test_any_rows_have_the_tokens_at_their_places(gaps_and_lengths, length, has_eos, data):
    laid, places = [], []
    for number, (gap, count) in enumerate(gaps_and_lengths):
        record = 100 - number
        laid += [None] * gap + [(record, at) for at in range(count - has_eos)] + ["eos"] * has_eos
        places.append((record, len(laid) - count, len(laid)))
    rows = data.draw(st.lists(st.integers(0, (len(laid) - 1) // length), max_size=8))
    found = [[] for _ in rows]
    parts = spans_in_rows(
        Places.of(*np.array(places).T.copy()), np.array(rows, np.int64), length, has_eos
    )
    for record, (first, count), (row, stored, whole) in zip(*parts, strict=True):
        assert count == stored and whole > 0
        found[row] += [(record, first + at) for at in range(count)] + ["eos"] * (whole - count)
    assert found == [list(filter(None, laid[row * length :][:length])) for row in rows]


@pytest.mark.parametrize(
    ("name", "length"), [("test_sentences", 256), ("valid", 512), ("valid", 2048)]
)
def test_whole_documents_of_wikitext_fill_their_rows(name, length):
    source = sources.TextLines(shared(f"text/wikitext2_{name}.txt"))
    assert (sound(Packed(source, length, eos=1, split=False))["segments"] > 0).mean() > 0.98


def test_a_document_longer_than_a_row_is_named_with_the_remedies(tmp_path):
    message = (
        r"row 6 has 31 tokens with its eos.*row of 10. 2 do not.*split=True, or a length of 31"
    )
    with pytest.raises(fl.DataError, match=message):
        reader_of(Packed(table(tmp_path), 10, eos=EOS, split=False))


def test_text_is_tokenized_alike_from_lines_from_a_table_and_by_text_lines(tmp_path):
    texts, path = ["the wolf", "  é", "the" * 20], tokenizer_file(tmp_path)
    lines = "".join(json.dumps({"body": text, "n": 1}) + "\n" for text in texts)
    write_files(tmp_path, {"a.txt": "\n".join(texts).encode(), "a.jsonl": lines.encode()})
    expected = values_of(Packed(sources.TextLines(tmp_path / "a.txt", tokenizer=path), 16, eos=0))
    for source in sources.TextLines(tmp_path / "a.txt"), sources.Table(tmp_path / "a.jsonl"):
        packed = Packed(source, 16, tokenizer=path, eos=0)
        assert (
            values_of(packed) == expected and compiled_of(packed).program.vocabulary[0] == "<|end|>"
        )
        (pipeline := fl.Pipeline(Packed(source, 9, tokenizer=path, seed=None))).save(
            tmp_path / "p.yaml"
        )
        assert fl.Pipeline.load(tmp_path / "p.yaml") == pipeline


def test_a_bad_document_is_raised_or_else_skipped_and_counted(tmp_path, load):
    packed = Packed(table(tmp_path, [[5, 1], None, [6, 1]]), 9, seed=None)
    assert not warnings_of(packed)
    for source in packed, sources.Mix([packed], [1]):
        with pytest.raises(fl.SampleError, match=r"row 1.*its input_ids is null"):
            len(load(fl.Pipeline(source), 1))
    (batch,) = loader = load(fl.Pipeline(packed), 1, on_error="skip")
    assert segments_in(batch) == [[[5, 1], [6, 1]]] and loader.stats()["skipped"] == 1


@pytest.mark.parametrize("source_in", [token_files, table])
@pytest.mark.parametrize("split", [True, False])
def test_a_document_that_ends_in_the_eos_gets_no_other(tmp_path, source_in, split):
    documents = [[5, 6]] * 40 + [[7, EOS], [EOS], [EOS, 8]] + [[5, 6]] * 40
    source = source_in(tmp_path, documents)
    packed = Packed(source, 999, eos=EOS, split=split, seed=None)
    assert segments_in(sound(packed))[0][39:43] == [[5, 6, EOS], [7, EOS], [EOS], [EOS, 8, EOS]]


def test_the_ends_of_a_large_corpus_are_read_only_if_some_probed_ones_have_the_eos(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(packing, "_MOST_TOKENS_SEARCHED", 0)
    source = token_files(tmp_path, [[5, EOS], [6]])
    for eos, expected in (EOS, [5, EOS, 6, EOS, 0]), (9, [5, EOS, 9, 6, 9]):
        assert sound(Packed(source, 5, eos=eos, seed=None))["tokens"].tolist() == [expected]


@pytest.mark.parametrize("packs", [True, False])
def test_tokenizing_is_done_once_and_goes_on_where_it_was_stopped(tmp_path, monkeypatch, packs):
    def encode(tokenizer, texts, *more):
        if len(seen) > stop_after:
            raise KeyboardInterrupt
        seen.extend(filter(None, texts))
        return real(tokenizer, texts, *more)

    for file in range(5):
        lines = (f"the {n:0200}\n" for n in range(100 * file, 100 * file + 100))
        (tmp_path / f"{file}.txt").write_text("".join(lines))
    options, path = {"tokenizer": tokenizer_file(tmp_path)}, tmp_path / "*.txt"
    source = (
        Packed(sources.TextLines(path), 64, **options)
        if packs
        else sources.TextLines(path, **options)
    )
    monkeypatch.setenv("FEEDLINE_INDEX_DIR", str(tmp_path / "first"))
    expected, seen, stop_after = reader_of(source).info.fingerprint, [], 250
    monkeypatch.setenv("FEEDLINE_INDEX_DIR", str(tmp_path / "second"))
    real = Tokenizer.encode_all
    monkeypatch.setattr(Tokenizer, "encode_all", encode)
    with pytest.raises(KeyboardInterrupt):
        reader_of(source)
    stop_after = 9999
    assert [reader_of(source).info.fingerprint for _ in range(2)] == [expected] * 2
    assert len(seen) == 500


def test_a_mix_keeps_its_shares_in_tokens(tmp_path):
    (tmp_path / "a").mkdir(), (tmp_path / "b").mkdir()
    full = Packed(table(tmp_path / "a", [[7] * 13] * 200), 16)
    loose = Packed(table(tmp_path / "b", [[8] * 9] * 200), 16, split=False)
    rows = sound(sources.Mix([full, loose.repeat(2)], [3, 1], size=1000))
    counts = np.bincount(rows["source"], (rows["segments"] > 0).sum(axis=1))
    assert counts[0] / counts.sum() == pytest.approx(0.75, abs=0.002)


@pytest.mark.slow
def test_every_token_comes_once_through_a_kill_and_a_resume_at_another_size(
    tmp_path, load, servers
):
    documents = np.split(
        np.arange(1, 5001), np.random.default_rng(0).integers(0, 5000, 99).cumsum() // 55
    )
    pipeline, server = fl.Pipeline(Packed(token_files(tmp_path, documents), 32)), servers.serve()
    first = [load(pipeline, 3, rank=n, world_size=2, address=server.address) for n in range(2)]
    batches = [batch for loader in first for batch in itertools.islice(forever(loader), 7)]
    server.children()[0].kill()
    for rank in range(3):
        (
            loader := load(pipeline, 5, rank=rank, world_size=3, address=server.address)
        ).load_state_dict(first[0].state_dict())
        batches += loader
    seen = collections.Counter(
        np.concatenate([b["tokens"][b["segments"] > 0] for b in batches]).tolist()
    )
    assert seen == dict.fromkeys(range(1, 5001), 1)


@pytest.mark.parametrize(
    ("packed", "message"),
    [
        (lambda source: Packed(sources.Mix([source], [1]), 8), "Pack each source first"),
        (lambda source: Packed(source, 0), "length"),
        (lambda source: Packed(source, 8, field="id"), "needs 'id' to be a list of whole numbers"),
        (lambda source: Packed(source, 8, tokenizer="t.json"), "needs 'text' to be text"),
        (lambda source: Packed(source.select([1]), 8), "finds no tokens"),
    ],
)
def test_a_mistake_is_named(tmp_path, packed, message):
    with pytest.raises(fl.FeedlineError, match=message):
        reader_of(packed(table(tmp_path)))


def test_two_members_of_one_tar_are_not_taken_for_each_other(tmp_path):
    members = {f"{n}.{e}": word * 9 for n in range(3) for e, word in (("en", b"a"), ("de", b"b"))}
    tar, path = tar_file(tmp_path / "a.tar", members), tokenizer_file(tmp_path)
    packed = (
        Packed(sources.WebDataset(tar, {"text": e}), 27, tokenizer=path) for e in ("en", "de")
    )
    english, german = (set(sound(each)["tokens"][0]) for each in packed)
    assert len(english) == len(german) == 1 and english != german


def test_a_layout_is_not_kept_for_a_tokenizer_that_differs_only_at_the_ends_of_lines(tmp_path):
    (tmp_path / "a.txt").write_text(" a\n" * 100_000)
    strip = {"type": "Strip", "strip_left": True, "strip_right": True}
    for changes, rows in ({}, 200), ({"normalizer": strip}, 100):
        lines = sources.TextLines(tmp_path / "a.txt", tokenizer_file(tmp_path, **changes))
        assert reader_of(Packed(lines, 1000)).info.size == rows


def test_a_datasets_exception_is_raised_as_other_ranks_may_not_meet_it(load):
    source = sources.Dataset("users_code:FlakyTokens", error="RuntimeError")
    with pytest.raises(fl.DataError, match=r"(?s)\[77\] must be read.*no answer.*`select`"):
        reader_of(Packed(source, 16))
    with pytest.raises(fl.DataError, match=r"\[77\] must be read"):
        len(load(fl.Pipeline(source), batch_budget=99))


@pytest.mark.slow
def test_a_scan_that_fails_alike_each_time_times_out_with_the_cause(load):
    source = sources.Dataset("users_code:FlakyTokens", error="TimeoutError")
    with pytest.raises(fl.WaitTimeoutError, match=r"TimeoutError.*no answer"):
        len(load(fl.Pipeline(Packed(source, 16)), 1, timeout=4))


def test_a_table_that_changes_under_its_stored_tokens_is_an_error(tmp_path):
    reader = reader_of(Packed(table(tmp_path), 10))
    (tmp_path / "a.parquet").write_bytes(b"")
    with pytest.raises(fl.DataChangedError):
        reader.read(np.arange(1))


@pytest.mark.slow
def test_check_lists_the_documents_that_are_left_out(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"tokens": [1]}\n{"tokens": null}\n{"tokens": null}\n')
    fl.Pipeline(Packed(sources.Table(tmp_path / "a.jsonl"), 4)).save(tmp_path / "a.yaml")
    done = command("check", tmp_path / "a.yaml")
    assert done.returncode == 1 and re.findall(r"line (\d) is left out", done.stdout) == ["2", "3"]


def test_a_mixtures_shares_leave_out_the_padding_of_a_last_row(tmp_path):
    for name, count in ("a", 10), ("b", 400):
        np.save(tmp_path / name, np.ones(count, np.uint16))
    parts = [Packed(sources.TokenFile(tmp_path / f"{name}.npy"), 100) for name in "ab"]
    made = sound(sources.Mix(parts, [1, 1], size=110))
    assert np.bincount(made["source"], made["tokens"].sum(axis=1)).tolist() == [1000, 1000]


def test_rows_are_not_packed_again_and_an_eos_must_be_a_token(tmp_path):
    lines = text_file(tmp_path / "a.txt", [3])
    for source, eos, message in (
        (Packed(lines, 4), 0, "packed already"),
        (lines, 99, "not among"),
        (lines, "</s>", "token's id"),
    ):
        with pytest.raises(fl.SpecError, match=message):
            reader_of(Packed(source, 8, eos=eos))
