import struct
import warnings

import numpy as np
import pytest

import feedline as fl
from direct import compiled_of, reader_of, values_of, warnings_of
from support import shared

TokenFile = fl.sources.TokenFile
DOCUMENTS = [[5, 6, 7, 9], [9], [300, 20_000, 9], [1, 2]]
FLAT = np.concatenate(DOCUMENTS)


@pytest.fixture(scope="module")
def megatron():
    """Writes documents, each a list of sequences, with Megatron's own builder."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library = pytest.importorskip("megatron.core.datasets.indexed_dataset")
    import torch

    def write(prefix, documents, dtype=np.uint16, **options):
        builder = library.IndexedDatasetBuilder(f"{prefix}.bin", dtype, **options)
        for sequences in documents:
            for tokens in sequences:
                builder.add_item(torch.tensor(tokens))
            builder.end_document()
        builder.finalize(f"{prefix}.idx")
        return prefix

    return write


def documents_of(*arguments, **options):
    return values_of(TokenFile(*arguments, **options))["tokens"]


@pytest.mark.parametrize("dtype", ["uint16", np.int32, "uint32", np.dtype("int64")])
def test_a_bin_is_one_document_or_ends_one_after_each_eos(tmp_path, dtype):
    FLAT.astype(dtype).tofile(path := tmp_path / "train.bin")
    assert documents_of(path, dtype) == [FLAT.tolist()]
    assert documents_of(path, dtype, eos=9) == DOCUMENTS
    assert documents_of(path, dtype, eos=2) == [FLAT.tolist()]


@pytest.mark.parametrize("dtype", ["<u2", ">i4", "<i8"])
def test_a_npy_states_its_type_and_its_rows_are_documents(tmp_path, dtype):
    np.save(tmp_path / "a.npy", FLAT.astype(dtype))
    np.save(tmp_path / "b.npy", FLAT.astype(dtype).reshape(2, 5))
    np.save(tmp_path / "c.npy", FLAT.astype(dtype)[:0])
    assert documents_of(tmp_path / "*.npy", eos=9) == DOCUMENTS * 2
    assert documents_of(tmp_path / "*.npy") == [FLAT.tolist(), *FLAT.reshape(2, 5).tolist()]


def test_the_header_of_llm_cs_files_is_no_tokens(tmp_path):
    header = struct.pack("<3i", 20240520, 1, len(FLAT)).ljust(1024, b"\0")
    (tmp_path / "a.bin").write_bytes(header + FLAT.astype("<u2").tobytes())
    assert documents_of(tmp_path / "a.bin", eos=9) == DOCUMENTS


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.bin", "a.idx", "a", "a.*"])
@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.int64])
def test_megatrons_documents_end_where_its_idx_says(tmp_path, megatron, name, dtype):
    sequences = [[each[:1], each[1:]] for each in DOCUMENTS]
    megatron(tmp_path / "a", sequences, dtype, multimodal=dtype is np.int64)
    assert documents_of(tmp_path / name, eos=6) == DOCUMENTS


@pytest.mark.slow
def test_an_idx_of_another_file_or_a_damaged_one_is_refused(tmp_path, megatron):
    megatron(tmp_path / "a", [[each] for each in DOCUMENTS])
    megatron(tmp_path / "b", [[each] for each in DOCUMENTS[1:]])
    megatron(tmp_path / "c", [[each] for each in DOCUMENTS], np.float32)
    own = (idx := tmp_path / "a.idx").read_bytes()
    for data, message in [
        ((tmp_path / "b.idx").read_bytes(), "is for 12 bytes of uint16, and .*a.bin has 20"),
        ((tmp_path / "c.idx").read_bytes(), "not Megatron's index of whole numbers"),
        (own[:-3], "cut short"),
        (own[:58] + b"\1" + own[59:], "do not follow each other"),
        (b"0\t0\n", "not Megatron's"),
    ]:
        idx.write_bytes(data)
        with pytest.raises(fl.DataError, match=message):
            reader_of(TokenFile(tmp_path / "a.bin"))


@pytest.mark.parametrize(
    ("name", "data", "options", "message"),
    [
        ("a.bin", bytes(7), {}, "7 bytes, which is no whole number of uint16"),
        ("a.bin", bytes(6), {"dtype": "uint32"}, "no whole number of uint32"),
        ("a.bin", b"", {}, "holds no samples"),
        ("a.bin", bytes(6), {"eos": 70_000}, "cannot be in"),
        ("a.bin", bytes(8), {"dtype": "float32"}, "dtype"),
        ("a.bin.zst", bytes(8), {}, "is compressed"),
        ("a.npy", bytes(8), {}, "no .npy header.*dtype="),
        ("a.npy", b"\x93NUMPY\1\0", {"dtype": "uint16"}, "no sound .npy header"),
        ("a.bin", bytes(1 << 18), {"eos": 9}, "eos=9 is nowhere"),
        ("a.npy", np.zeros(3), {}, "holds float64"),
        ("a.npy", np.zeros((2, 2, 2), int), {}, "of shape"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_is_not_tokens_is_refused(tmp_path, name, data, options, message):
    np.save(tmp_path / name, data) if isinstance(data, np.ndarray) else (
        tmp_path / name
    ).write_bytes(data)
    with pytest.raises(fl.FeedlineError, match=message):
        reader_of(TokenFile(tmp_path / name, **options))


def test_a_npy_that_is_cut_short_and_files_of_two_types_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", FLAT), np.save(tmp_path / "b.npy", FLAT.astype("u2"))
    with pytest.raises(fl.DataError, match="a TokenFile of its own"):
        reader_of(TokenFile(tmp_path / "*.npy"))
    (tmp_path / "a.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:-8])
    with pytest.raises(fl.DataError, match="its header says"):
        reader_of(TokenFile(tmp_path / "a.npy"))


@pytest.mark.parametrize("written", ["uint32", "int64"])
@pytest.mark.parametrize(("count", "words"), [(5, 50_000), (4001, 65), (4001, 262_208)])
def test_tokens_that_look_wider_are_refused_until_a_type_is_given(tmp_path, written, count, words):
    tokens = np.random.default_rng(0).integers(1, words, count)
    np.append(tokens, [0] * 2 * count).astype(written).tofile(path := tmp_path / "a.bin")
    for options in {}, {"eos": 128_001}:
        with pytest.raises(fl.DataError, match=f'a.bin states no type.*pass dtype="{written}"'):
            reader_of(TokenFile(path, **options))
    assert documents_of(path, written)[0][:count] == tokens.tolist()
    assert not warnings_of(TokenFile(path, "uint16"))


def test_narrow_tokens_need_no_type(tmp_path):
    draws = np.random.default_rng(0).integers
    listing = np.column_stack([draws(300, 999, 600), [11] * 600]).ravel()  # "1,2,3," for GPT-2
    for tokens in (
        *(draws(0, words, 4000) for words in (1, 2, 4, 16, 65, 65_536)),
        np.append(listing, draws(0, 50_000, 4000)),
        np.append(draws(0, 50_000, 10), [0] * 3990),
        np.array([5, 0, 6, 0]),
    ):
        tokens.astype("uint16").tofile(tmp_path / "a.bin")
        assert documents_of(tmp_path / "a.bin") == [tokens.tolist()]


def test_the_reported_files():
    wide, bare = shared("cases/wide_tokens/train.bin"), shared("cases/bare_npy/part-0.npy")
    for path in wide, bare:
        with pytest.raises(fl.DataError, match="dtype="):
            reader_of(TokenFile(path))
        assert documents_of(path, "uint32") == [np.fromfile(path, "uint32").tolist()]


def test_a_long_file_may_be_one_document_with_its_eos(tmp_path):
    np.append([700] * 70_000, 9).astype("uint16").tofile(tmp_path / "a.bin")
    assert reader_of(TokenFile(tmp_path / "a.bin", eos=9)).info.size == 1


def test_other_tokens_have_another_fingerprint_and_a_change_is_an_error(tmp_path):
    FLAT.astype("u2").tofile(path := tmp_path / "a.bin")
    before = compiled_of(TokenFile(path)).reader
    FLAT[::-1].astype("u2").tofile(path)
    assert reader_of(TokenFile(path)).info.fingerprint != before.info.fingerprint
    with pytest.raises(fl.DataChangedError):
        before.read(np.zeros(1, np.int64))


def test_a_missing_idx_and_a_file_of_something_else_are_refused(tmp_path, megatron):
    for name in "ab":
        megatron(tmp_path / name, [[each] for each in DOCUMENTS])
    (tmp_path / "b.idx").unlink(), (tmp_path / "meta.json").write_text("{}")
    for pattern, message in {
        "b": "no .*b.idx",
        "b.idx": "no .*b.idx",
        "*.bin": "b.bin has no .idx",
        "m*": "not a file of tokens",
    }.items():
        with pytest.raises(fl.DataError, match=message):
            reader_of(TokenFile(tmp_path / pattern))


def test_a_type_in_another_byte_order_is_refused():
    with pytest.raises(fl.SpecError, match=">u2"):
        TokenFile("a.bin", ">u2")
