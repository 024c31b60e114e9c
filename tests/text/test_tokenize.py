import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import tokenizers

import feedline as fl
from direct import compiled_of, dataset, make, sound, values_of
from support import tar_file, tokenizer_file, write_files

ops, sources = fl.ops, fl.sources
TEXTS = ["the wolf", "    return x", "é 🦊 the\tend ", "x" * 70_000, "<|end|>", "a"]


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


def test_the_loader_has_the_vocabulary_the_pad_token_and_word_of_truncation(tmp_path, load):
    padding = {"strategy": "BatchLongest", "direction": "Right", "pad_to_multiple_of": None}
    padding |= {"pad_id": 7, "pad_type_id": 0, "pad_token": "'"}
    truncation = {"max_length": 9, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    path = tokenizer_file(tmp_path, padding=padding, truncation=truncation)
    pipeline = fl.Pipeline(json_lines(tmp_path), [ops.Tokenize(path)])
    loader = load(pipeline, 6, shuffle=False, padded=["tokens"])
    with pytest.warns(UserWarning, match="line 2 is cut.*truncates at 9"):
        (batch,) = loader
    assert batch["tokens"][5].tolist() == [*encoded(path, ["a"])[0], *[7] * 8]
    assert (loader.vocabulary[0], loader.classes) == ("<|end|>", [])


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
