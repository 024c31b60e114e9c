import json
import os

import numpy as np
import pytest
from xopen import xopen

import feedline as fl
from direct import make, reader_of, values_of
from feedline_server.sources.formats import text_lines
from support import shared, text_file


def text(root, data, name="a.txt", **options):
    (root / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return fl.sources.TextLines(root / name, **options)


def tokens(source, ops=()):
    return [each.tolist() for each in make(source, ops)[0]["tokens"]]


@pytest.mark.parametrize(
    "data", ["b a b\né\n", "\ufeffb a b\r\n\r\n \t\r\né", "b\ta  b \ré\r", "b\u2028a\x0cb\né"]
)
def test_text_as_people_save_it(tmp_path, data):
    assert tokens(text(tmp_path, data)) == [[2, 3, 2], [4]]


@pytest.mark.parametrize(("data", "line"), [(b"a\n\ncaf\xe9\n", 3), ("a b".encode("utf-16"), 1)])
def test_another_encoding_is_an_error_with_its_line(tmp_path, data, line):
    with pytest.raises(fl.DataError, match=f"line {line}: this is not UTF-8"):
        tokens(text(tmp_path, data))


def test_the_vocabulary_is_readable_and_reusable(load, tmp_path):
    vocabulary = load(fl.Pipeline(text(tmp_path, "b a b <unk>\n")), 1).vocabulary
    assert vocabulary == ["<pad>", "<unk>", "b", "a"]
    for same in (vocabulary, tmp_path / "a.txt"):
        assert tokens(text(tmp_path, "a new b", "valid.txt", vocabulary=same)) == [[3, 1, 2]]


def test_every_word_of_real_text_comes_back(load):
    lines = [line.split() for line in shared("text/wikitext2_valid.txt").read_text().split("\n")]
    lines = [line for line in lines if line]
    loader = load(
        fl.Pipeline(fl.sources.TextLines(shared("text/wikitext2_valid.txt"))), 7, address=None
    )
    words = np.array(loader.vocabulary, object)
    got = {
        i: words[t].tolist()
        for b in loader
        for i, t in zip(b.ids.tolist(), b["tokens"], strict=True)
    }
    assert got == dict(enumerate(lines))


def test_a_hugging_face_tokenizer(load, tmp_path):
    lines, expected = ["Ragged data, at last", "data"], [[3, 4, 5, 0, 0, 0], [5]]
    words = ["[UNK]", "[CLS]", "[PAD]", "Rag", "##ged", "data"]
    model = {"type": "WordPiece", "vocab": {word: n for n, word in enumerate(words)}}
    model |= {
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 99,
    }
    document = {"version": "1.0", "model": model, "pre_tokenizer": {"type": "Whitespace"}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(document | {"added_tokens": []}))
    source = text(tmp_path, "\n".join(lines), tokenizer=tmp_path / "tokenizer.json")
    assert tokens(source) == expected
    with pytest.raises(fl.DataError, match="not a Hugging Face"):
        tokens(fl.sources.TextLines(tmp_path / "a.txt", tmp_path / "a.txt"))
    kind = pytest.importorskip("feedline.torch").DataLoader
    (batch,) = load(fl.Pipeline(source), 2, shuffle=False, padded=True, kind=kind)
    assert batch["tokens"].tolist() == [expected[0], [5, 2, 2, 2, 2, 2]]
    assert batch["tokens_lengths"].tolist() == list(map(len, expected))


def test_truncate_and_ops_that_do_not_fit(tmp_path):
    source = text(tmp_path, "a a a\nb\nc c")
    assert tokens(source, [fl.ops.Truncate(2)]) == [[2, 2], [4], [3, 3]]
    with pytest.raises(fl.SpecError, match="Resize has nothing to act on"):
        tokens(source, [fl.ops.Resize(2)])


def test_a_change_under_a_job_is_an_error(tmp_path):
    reader = reader_of(text(tmp_path, "a"))
    text(tmp_path, "a b")
    with pytest.raises(fl.DataChangedError):
        reader.read(np.arange(1))


def test_an_index_is_built_once_and_again_when_stale_or_damaged(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("FEEDLINE_INDEX_DIR", str(tmp_path / "indexes"))
    builds, build = [], text_lines._build
    monkeypatch.setattr(text_lines, "_build", lambda *given: builds.append(1) or build(*given))
    source = text_file(tmp_path / "a.txt", [9] * 4000)
    expected = tokens(source)
    assert (tokens(source), len(builds)) == (expected, 1)
    assert not reader_of(source)._index["tokens"].flags.writeable  # Mapped, not copied.
    (kept,) = (tmp_path / "indexes").glob("pieces-1/token-lines/*")
    for damage in (lambda d: d[:9000] + b"\7" + d[9001:], lambda d: d[:500], lambda d: b""):
        kept.write_bytes(damage(kept.read_bytes()))
        assert tokens(source) == expected
    assert (len(builds), caplog.text.count("is damaged")) == (4, 3)
    before = os.stat(tmp_path / "a.txt")
    (tmp_path / "a.txt").write_text((tmp_path / "a.txt").read_text().replace("w1 ", "w2 "))
    os.utime(tmp_path / "a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert tokens(source) != expected
    monkeypatch.setenv("FEEDLINE_INDEX_DIR", str(tmp_path / "a.txt" / "not a folder"))
    assert len(tokens(source)) == 4000


def indenting_tokenizer(path, **more):
    """Each character is a token, a space too."""
    model = {"type": "BPE", "vocab": {each: n for n, each in enumerate(" \tab")}, "merges": []}
    path.write_text(json.dumps({"version": "1.0", "model": model, "added_tokens": [], **more}))
    return path


def test_a_tokenizer_gets_the_whole_line_and_released_checkpoints_keep_their_order(tmp_path):
    tokenizer = indenting_tokenizer(tmp_path / "tokenizer.json")
    source = text(tmp_path, "  a b \r\n\tb\n \nab", tokenizer=tokenizer)
    assert tokens(source) == [[0, 0, 2, 0, 3, 0], [1, 3], [2, 3]]
    stripped = reader_of(text(tmp_path, "a b\nb\nab", "b.txt", tokenizer=tokenizer))
    assert reader_of(source).info.fingerprint == stripped.info.fingerprint
    assert reader_of(source).stripped_lengths(np.arange(3)).tolist() == [3, 1, 2]


@pytest.mark.parametrize(
    ("data", "lines"),
    [
        ("a\nb\r c\nd\n", ["a", "b\r c", "d"]),
        ("a\rb\rc\r\nd", ["a\rb\rc", "d"]),
        ("a\rb\n", ["a\rb"]),
        *((data, ["a", "b"]) for data in ("a\rb", "a\rb\r\n", "a\r\r\nb\r\r\n", "a\n\rb\r")),
    ],
)
def test_a_return_ends_a_line_only_where_no_line_feed_does(tmp_path, data, lines):
    assert values_of(text(tmp_path, data, text=True)) == {"text": lines}
    for reader in reader_of(text(tmp_path, data)), reader_of(text(tmp_path, data, text=True)):
        assert (reader.info.size, reader.info.warnings) == (len(lines), ())


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_compressed_text_lists_and_libsvm(tmp_path, suffix):
    def packed(name, data):
        with xopen(path := tmp_path / f"{name}.{suffix}", "wb", threads=0) as file:
            file.write(data)
        return path

    path = packed("a", b"b a b\n")
    assert tokens(fl.sources.TextLines(path)) == [[2, 3, 2]]
    assert make(fl.sources.LibSVM(packed("b", b"7 1:2\n")))[0]["label"].tolist() == [7]
    assert reader_of(fl.sources.ImageList(packed("c", f"0\t1\ta.{suffix}".encode()))).info.size == 1
    path.write_bytes(path.read_bytes()[:-6])
    with pytest.raises(fl.DataError, match=f"a.{suffix} cannot be decompressed"):
        reader_of(fl.sources.TextLines(path))


def test_many_files_share_a_vocabulary_in_a_folder_named_like_a_pattern(tmp_path, monkeypatch):
    for name in ("run [v2] {a,b}", "run v a"):
        (tmp_path / name).mkdir()
        text(tmp_path / name, f"{name[4]}\n", "1.txt"), text(tmp_path / name, "\nz z\n", "2.txt")
    monkeypatch.chdir(tmp_path / "run [v2] {a,b}")
    for pattern in ("*.txt", "{1,2}.txt", ["1.txt", "2.txt"]):
        reader = reader_of(fl.sources.TextLines(pattern), [os.getcwd()])
        assert (reader.info.classes[2:], reader.name(1)[-13:]) == (["z", "["], "2.txt, line 2")
    with pytest.raises(fl.SpecError, match="named twice"):
        reader_of(fl.sources.TextLines(["*.txt", "./1.txt"]))
