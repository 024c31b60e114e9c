import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import tokenizers

import feedline as fl
from direct import compiled_of, dataset, make, reader_of, sound, values_of
from feedline_server.codecs.tokenizer import Tokenizer
from feedline_server.storage.storage import Storage
from feedline_server.system.context import Context
from seaweed import WEED, s3_server
from support import tar_file, tokenizer_file, write_files

ops, sources = fl.ops, fl.sources
TEXTS = ["the wolf", "    return x", "é 🦊 the\tend ", "x" * 70_000, "<|end|>", "a"]
SAVED_PADDING = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_to_multiple_of": None}
SAVED_PADDING |= {"pad_id": 7, "pad_type_id": 0, "pad_token": "'"}
SAVED_TRUNCATION = {"max_length": 3, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "a", "b", "c"]
BERT = {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]}


def word_tokenizer(root, config=None, **changes):
    """Each of WORDS is a token, and a text is put between [CLS] and [SEP]."""
    model = {
        "type": "WordLevel",
        "vocab": {w: n for n, w in enumerate(WORDS)},
        "unk_token": "[UNK]",
    }
    stages = {"pre_tokenizer": {"type": "WhitespaceSplit"}, "post_processor": BERT}
    write_files(root, {name: json.dumps(each).encode() for name, each in (config or {}).items()})
    return tokenizer_file(root, model=model, **stages | changes)


def ids_of(path, text):
    return [json.loads(path.read_text())["model"]["vocab"][each] for each in text]


def rows_of(source, steps=()):
    return [each.tolist() for each in sound(source, steps)["tokens"]]


def encoded(path, texts):
    library = tokenizers.Tokenizer.from_file(str(path))
    library = library.compile() if hasattr(library, "compile") else library
    return [library.encode(text).ids for text in texts]


def json_lines(root, texts=TEXTS):
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
    return sources.Table(write_files(root, {"a.jsonl": lines.encode()}) / "a.jsonl")


def parquet(root):
    pyarrow.parquet.write_table(pa.table({"text": TEXTS}), root / "a.parquet")
    return sources.Parquet(root / "a.parquet").declare({"text": "text"})


def lines(root):
    halves = ("\r\n\r\n".join(half).encode("utf-8-sig") for half in (TEXTS[:2], TEXTS[2:]))
    write_files(root, {"a.txt": next(halves), "b.txt.gz": gzip.compress(next(halves))})
    return sources.TextLines(root / "*.txt*").take(len(TEXTS))


def tars(root):
    members = {f"{n}.txt": text.encode("utf-8-sig") for n, text in enumerate(TEXTS)}
    return sources.WebDataset(tar_file(root / "a.tar", members), fields={"text": "txt"})


def code(root):
    return dataset(root, [{"text": text} for text in TEXTS])


@pytest.mark.parametrize("source_in", [json_lines, parquet, lines, tars, code])
def test_the_tokens_are_the_librarys_from_any_source(tmp_path, source_in):
    path, source = tokenizer_file(tmp_path / "model"), source_in(tmp_path)
    got = sound(source, [ops.Tokenize(path.parent, eos=0)])
    assert [each.tolist() for each in got["tokens"]] == [[*ids, 0] for ids in encoded(path, TEXTS)]
    assert got["tokens"].values.dtype == np.int64 and "text" in got


def test_lines_can_be_had_as_text(tmp_path):
    lines(tmp_path)
    assert values_of(sources.TextLines(tmp_path / "*.txt*", text=True)) == {"text": TEXTS}


def test_an_empty_text_has_no_tokens_and_one_that_is_not_utf_8_is_bad(tmp_path):
    members = {"0.txt": b"", "1.txt": b"caf\xe9", "2.txt": b"a"}
    source = sources.WebDataset(tar_file(tmp_path / "a.tar", members))
    got, failures = make(source, [ops.Tokenize(tokenizer_file(tmp_path), "txt", "txt")])
    assert got["txt"].shapes.tolist() == [[0], [1]]
    assert failures == {1: "its txt is not UTF-8 at byte 3; save it as UTF-8"}


def test_declared_text_is_checked_for_each_sample_though_the_whole_is_sound(tmp_path):
    members = {"0.txt": b"a\xc3", "1.txt": b"\xa9", "2.txt": "é".encode()}
    source = sources.WebDataset(tar_file(tmp_path / "a.tar", members)).declare({"txt": "text"})
    assert list(make(source)[1]) == [0, 1]


def test_the_loader_has_the_vocabulary_and_the_pad_token(tmp_path, load):
    path = tokenizer_file(tmp_path, padding=SAVED_PADDING)
    pipeline = fl.Pipeline(json_lines(tmp_path), [ops.Tokenize(path), ops.Truncate(9)])
    (batch,) = loader = load(pipeline, 6, shuffle=False, padded=["tokens"])
    assert batch["tokens"][5].tolist() == [*ids_of(path, "a"), *[7] * 8]
    assert (loader.vocabulary[0], loader.classes) == ("<|end|>", [])


@pytest.mark.slow
def test_a_tokenizer_that_changes_under_a_job_is_an_error(tmp_path, load, servers):
    pipeline = fl.Pipeline(json_lines(tmp_path), [ops.Tokenize(tokenizer_file(tmp_path))])
    server = servers.serve()
    loader = load(pipeline, 1, address=server.address)
    assert len(loader) == len(TEXTS)
    tokenizer_file(tmp_path, normalizer={"type": "Lowercase"})
    (worker,) = server.children()
    worker.kill()
    with pytest.raises(fl.DataChangedError, match="tokenizer"):
        list(loader)


def test_bucketing_goes_by_the_tokens(tmp_path, load):
    texts = ["x" * (1 + n % 8) + " the" * (8 - n % 8) * (n % 2) for n in range(64)]
    pipeline = fl.Pipeline(json_lines(tmp_path, texts), [ops.Tokenize(tokenizer_file(tmp_path))])
    assert all(
        np.ptp(batch["tokens"].shapes) == 0 for batch in load(pipeline, 8, bucket_by="tokens")
    )


def test_pad_to_a_length_is_dense_and_a_longer_sample_is_bad(tmp_path):
    source = dataset(tmp_path, [{"tokens": list(range(1, n + 1))} for n in (2, 0, 5, 4)])
    got, failures = make(source, [ops.PadTo(4, fill=-100, lengths="count")])
    assert got["tokens"].tolist() == [[1, 2, -100, -100], [-100] * 4, [1, 2, 3, 4]]
    assert got["count"].tolist() == [2, 0, 4] and "put Truncate(4) before" in failures[2]
    multiples = sound(source, [ops.PadTo(multiple=4)])["tokens"]
    assert [each.tolist() for each in multiples] == [
        [1, 2, 0, 0],
        [],
        [1, 2, 3, 4, 5, 0, 0, 0],
        [1, 2, 3, 4],
    ]
    assert sound(source, [ops.Truncate(3), ops.PadTo(3)])["tokens"].shape == (4, 3)


@pytest.mark.parametrize(
    ("steps", "error", "message"),
    [
        (lambda path: [ops.Tokenize(path, "body")], fl.SpecError, "needs 'body' to be text"),
        (lambda path: [ops.Tokenize(path)] * 2, fl.SpecError, "would replace the field 'tokens'"),
        (lambda path: [ops.Tokenize(path, eos=999)], fl.SpecError, "not among the 262 tokens"),
        (lambda path: [ops.Tokenize(path, eos="<|end|>")], fl.SpecError, "a token's id"),
        (lambda path: [ops.Tokenize(path.parent / "a.jsonl")], fl.DataError, "not a Hugging Face"),
        (lambda path: [ops.Tokenize("gpt2")], fl.DataError, "cannot read .*gpt2"),
        (lambda path: [ops.RandomApply([ops.Tokenize(path)])], fl.SpecError, "cannot hold"),
        (lambda path: [ops.PadTo(4)], fl.SpecError, "needs 'tokens' to be a list"),
        (lambda path: [ops.Tokenize(path), ops.PadTo(4, fill=0.5)], fl.SpecError, "cannot fill"),
        (lambda path: [ops.Tokenize(path), ops.PadTo(4)], fl.SpecError, "no pad token.*fill="),
        (lambda path: [ops.PadTo(4, 8)], fl.SpecError, "either a length or a multiple"),
        (lambda path: [ops.PadTo(0)], fl.SpecError, "what to pad to"),
    ],
)
def test_a_mistake_is_named(tmp_path, steps, error, message):
    with pytest.raises(error, match=message):
        compiled_of(json_lines(tmp_path), steps(tokenizer_file(tmp_path)))


def test_a_string_from_code_keeps_what_looks_like_a_byte_order_mark(tmp_path):
    source, path = dataset(tmp_path, [{"text": "\ufeffx"}, {"text": ""}]), tokenizer_file(tmp_path)
    assert (
        sound(source, [ops.Tokenize(path)])["tokens"][0].tolist() == encoded(path, ["\ufeffx"])[0]
    )


def test_a_text_that_cannot_be_encoded_is_bad_alone(tmp_path):
    model = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "?"}
    path = tokenizer_file(tmp_path, model=model, pre_tokenizer=None)
    columns, failures = make(json_lines(tmp_path, ["a", "b", "a"]), [ops.Tokenize(path)])
    assert list(failures) == [1] and columns["tokens"].values.tolist() == [0, 0]


def test_a_folders_pad_token_and_a_templates_large_token_are_kept(tmp_path):
    template = [
        {"SpecialToken": {"id": "s", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ]
    special = {"s": {"id": "s", "ids": [70_000], "tokens": ["s"]}}
    processor = {
        "type": "TemplateProcessing",
        "single": template,
        "pair": [*template, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": special,
    }
    path, source = tokenizer_file(tmp_path, post_processor=processor), json_lines(tmp_path, ["a"])
    path.with_name("tokenizer_config.json").write_text('{"pad_token": "b"}')
    expected = [[70_000, *encoded(path, ["ab"])[0][1:]]]
    assert sound(source, [ops.Tokenize(tmp_path), ops.PadTo(3)])["tokens"].tolist() == expected
    assert sound(fl.sources.Packed(source, 3, tokenizer=tmp_path))["tokens"].tolist() == expected


@pytest.mark.parametrize("side", ["right", "left"])
def test_truncate_keeps_the_tokens_that_open_and_close_a_text(tmp_path, side):
    path = word_tokenizer(tmp_path, {"tokenizer_config.json": {"truncation_side": side}})
    (lines := tmp_path / "a.txt").write_text("a b c\nb\na b\n")
    cut = [1, 4, 5, 2] if side == "right" else [1, 5, 6, 2]
    expected, steps = [cut, [1, 5, 2, 3], [1, 4, 5, 2]], [ops.Truncate(4), ops.PadTo(4)]
    assert rows_of(sources.TextLines(lines), [ops.Tokenize(path), *steps]) == expected
    tokenized = sources.TextLines(lines, path)
    assert rows_of(tokenized, [ops.Truncate(9), *steps]) == expected
    assert rows_of(sources.Concat([tokenized, tokenized.take(1)]), steps) == [*expected, cut]
    for wrong, message in (
        ([ops.Truncate(1)], "no room for the 2 special"),
        ([ops.PadTo(multiple=8), ops.Truncate(4)], "put it before PadTo"),
    ):
        with pytest.raises(fl.SpecError, match=message):
            compiled_of(tokenized, wrong)


@pytest.mark.parametrize(
    ("processor", "eos", "expected"),
    [
        (BERT, 2, [[1, 4, 2], [1, 4, 2], [1, 4, 2], [1, 2], [1, 4, 5, 2]]),
        (BERT, 6, [[1, 4, 2, 6], [1, 4, 2, 6], [1, 4, 2, 6], [1, 2, 6], [1, 4, 2, 6]]),
        (None, 2, [[4, 2], [1, 4, 2], [4, 2], [2], [4, 5, 4, 2]]),
    ],
)
def test_special_tokens_come_once_and_outlast_truncate(tmp_path, processor, eos, expected):
    path = word_tokenizer(tmp_path, post_processor=processor)
    source = json_lines(tmp_path, ["a", "[CLS] a", "a [SEP]", "", "a b a b a"])
    steps = [ops.Tokenize(path, eos=eos), ops.Truncate(4)]
    assert rows_of(source, steps) == expected
    lengths = (
        compiled_of(source, steps).measures.lengths_of("tokens", Context()).delivered(np.arange(5))
    )
    assert lengths.tolist() == list(map(len, expected))
    packed = sources.Packed(source.take(4), 1, tokenizer=path, eos=eos, seed=None)
    assert sound(packed)["tokens"].ravel().tolist() == [n for row in expected[:4] for n in row]


def test_saved_truncation_and_padding_cut_and_pad_nothing(tmp_path):
    path = word_tokenizer(tmp_path, truncation=SAVED_TRUNCATION, padding=SAVED_PADDING)
    (file := tmp_path / "a.txt").write_text("a b c a\n")
    lines, tokenized, whole = (
        sources.TextLines(file),
        sources.TextLines(file, path),
        [1, 4, 5, 6, 4, 2],
    )
    assert rows_of(lines, [ops.Tokenize(path)]) == [whole]
    for source in tokenized, sources.Packed(tokenized, 6), sources.Packed(lines, 6, tokenizer=path):
        assert rows_of(source) == [whole]


@pytest.mark.parametrize(
    "config",
    [
        {
            "tokenizer_config.json": {
                "added_tokens_decoder": {"7": {"content": "<x>"}, "8": {"content": "<p>"}},
                "pad_token": "<p>",
            }
        },
        {"tokenizer_config.json": {"eos_token": "<x>", "pad_token": {"content": "<p>"}}},
        {"added_tokens.json": {"<x>": 7}, "special_tokens_map.json": {"pad_token": "<p>"}},
    ],
)
def test_tokens_that_only_the_files_beside_it_state_are_known(tmp_path, config):
    (file := tmp_path / "a.txt").write_text("a<x>\n" * 20_000)  # So that it has an index.
    (other := tmp_path / "b.txt").write_text("a\n")
    path = word_tokenizer(tmp_path)
    lines, other = sources.TextLines(file, path), sources.TextLines(other, path)
    before = reader_of(lines).info.fingerprint, reader_of(other).info.fingerprint
    write_files(tmp_path, {name: json.dumps(each).encode() for name, each in config.items()})
    assert rows_of(lines.take(1), [ops.PadTo(5)]) == [[1, 4, 7, 2, 8]]
    assert rows_of(json_lines(tmp_path, ["a<x>"]), [ops.Tokenize(path), ops.PadTo(5)]) == [
        [1, 4, 7, 2, 8]
    ]
    assert (
        reader_of(lines).info.fingerprint != before[0]
        and reader_of(other).info.fingerprint == before[1]
    )


def test_tokens_are_cut_and_padded_alike_after_a_map(tmp_path):
    steps = [ops.Tokenize(word_tokenizer(tmp_path)), ops.Map("users_code:same"), ops.Truncate(4)]
    rows = rows_of(json_lines(tmp_path, ["a b c", "a"]), [*steps, ops.PadTo(4)])
    assert rows == [[1, 4, 5, 2], [1, 4, 2, 3]]


def test_a_bucketed_epoch_goes_on_only_with_the_lengths_that_it_began_with(load, tmp_path):
    def loader(name, **changes):
        tokenize = ops.Tokenize(word_tokenizer(tmp_path / name, **changes))
        return load(fl.Pipeline(source, [tokenize]), 2, bucket_by="tokens")

    source = json_lines(tmp_path, ["a " * count for count in range(1, 9)])
    batches = iter(first := loader("plain"))
    next(batches)
    state, rest = first.state_dict(), [batch.ids.tolist() for batch in batches]
    released = state | {"order": {k: v for k, v in state["order"].items() if "digest" not in k}}
    for saved in (state, released):
        (again := loader("plain")).load_state_dict(saved)
        assert [batch.ids.tolist() for batch in again] == rest
    with pytest.raises(fl.StateError, match="the tokenizer or the files have changed"):
        loader("bare", post_processor=None).load_state_dict(state)
    cutting = {"max_length": 4, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    with pytest.raises(fl.StateError, match="it cut texts short"):
        loader("cutting", truncation=cutting).load_state_dict(released)


def test_a_damaged_config_is_named(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text("{")
    with pytest.raises(fl.DataError, match=r"tokenizer_config\.json is not"):
        compiled_of(json_lines(tmp_path), [ops.Tokenize(tokenizer_file(tmp_path))])


@pytest.mark.slow
@pytest.mark.skipif(not WEED, reason="the S3 server needs SeaweedFS")
def test_the_files_beside_a_tokenizer_are_found_in_a_store(tmp_path, monkeypatch):
    word_tokenizer(tmp_path, {"special_tokens_map.json": {"pad_token": "c"}})
    (tmp_path / "weed").mkdir()
    with s3_server(tmp_path / "weed") as (client, _, variables):
        for name, value in (variables | {"AWS_EC2_METADATA_DISABLED": "true"}).items():
            monkeypatch.setenv(name, value)
        for path in tmp_path.glob("*.json"):
            client.put(f"model/{path.name}", path)
        assert Tokenizer(Storage(["s3://data"]), "s3://data/model/tokenizer.json").pad == 6
