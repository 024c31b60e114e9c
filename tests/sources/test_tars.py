"""Nothing in a tar is dropped in silence."""

import gzip
import tarfile

import pytest

import feedline as fl
from direct import make, reader_of, values_of, warnings_of
from support import encode, picture, tar_file

JPEG = encode(picture(0))


def samples(numbers):
    return {f"{n}.{e}": data for n in numbers for e, data in (("jpg", JPEG), ("cls", b"%d" % n))}


def labels(source):
    got, failures = make(source)
    return got["label"].tolist(), failures


def test_joined_tars_are_read_whole_and_released_checkpoints_say_why_not(tmp_path):
    one, other = (tar_file(tmp_path / "a.tar", samples(n)).read_bytes() for n in ([0, 1], [1, 2]))
    (tmp_path / "a.tar").write_bytes(one + other + b"signed by us")
    source = fl.sources.WebDataset(tmp_path / "a.tar")
    assert labels(source) == ([0, 1, 1, 2], {})
    assert not reader_of(source).info.left_out
    (tmp_path / "a.tar").write_bytes(one + gzip.compress(other))
    assert "no plain tar" in reader_of(source).info.left_out[0][1]


@pytest.mark.parametrize("lacking", [0, 2])
@pytest.mark.parametrize("extension", ["jpg", "cls"])
def test_a_sample_that_lacks_a_member_is_bad(tmp_path, lacking, extension):
    del (members := samples(range(4)))[f"{lacking}.{extension}"]
    source = fl.sources.WebDataset(path := tar_file(tmp_path / "a.tar", members))
    if not lacking:  # The first sample's members are the fields, as all the others have them.
        with pytest.raises(fl.DataError, match=rf"in no field \(3 .{extension}\).*fields="):
            reader_of(source)
        source = fl.sources.WebDataset(path, {"image": "jpg", "label": "cls"})
    got, failures = labels(source)
    assert got == [n for n in range(4) if n != lacking]
    assert f"it has no .{extension}" in failures[lacking]


def test_links_within_the_tar_are_files(tmp_path):
    with tarfile.open(tar_file(tmp_path / "a.tar", samples([0])), "a") as tar:
        for name, kind, target in [
            ("d/1.jpg", tarfile.LNKTYPE, "0.jpg"),
            ("d/1.cls", tarfile.SYMTYPE, "../0.cls"),
            ("2.jpg", tarfile.SYMTYPE, "absent.jpg"),
        ]:
            link = tarfile.TarInfo(name)
            link.type, link.linkname = kind, target
            tar.addfile(link)
    source = fl.sources.WebDataset(tmp_path / "a.tar")
    assert labels(source) == ([0, 0], {})
    assert [name for name, _ in reader_of(source).info.left_out] == [
        f"{tmp_path}/a.tar, member 2.jpg"
    ]


def test_notes_and_litter_are_ignored_but_not_data_with_no_extension(tmp_path):
    members = {"README": b"", **samples(range(3)), "2.json": b"{}", "._3.jpg": b"", "4": JPEG}
    source = fl.sources.WebDataset(path := tar_file(tmp_path / "a.tar", members))
    assert (labels(source), warnings_of(source)) == (([0, 1, 2], {}), "")
    assert [name for name, _ in reader_of(source).info.left_out] == [f"{path}, member 4"]


def test_a_readme_is_no_sample_but_a_caption_with_no_image_is_a_bad_one(tmp_path):
    captioned = {f"{n}.{e}": data for n in range(5) for e, data in (("jpg", JPEG), ("txt", b"a"))}
    members = {"README.txt": b"", "Thumbs.db": b"", **captioned, "5.txt": b"a", "classes.csv": b""}
    source = fl.sources.WebDataset(tar_file(tmp_path / "a.tar", members))
    assert (reader_of(source).info.size, list(make(source)[1])) == (6, [5])
    texts = fl.sources.WebDataset(tar_file(tmp_path / "b.tar", {"0.txt": b"a", "1.txt": b"b"}))
    assert reader_of(texts).info.size == 2


@pytest.mark.parametrize("jpegs", [(0, 1), (8, 9)])
def test_photographs_that_no_field_takes_are_refused(tmp_path, jpegs):
    members = {
        name if int(name[0]) in jpegs else name.replace("jpg", "HEIC"): data
        for name, data in samples(range(10)).items()
    }
    with pytest.raises(fl.DataError, match=r"in no field.*fields="):
        reader_of(fl.sources.WebDataset(path := tar_file(tmp_path / "a.tar", members)))
    assert labels(fl.sources.WebDataset(path, ["image", "label"]))[0] == list(jpegs)


@pytest.mark.parametrize("extensions", ["output.cls", "cls;Output.CLS", "cls2", "a.class", "index"])
def test_a_label_is_a_number_by_the_last_part_of_its_extension(tmp_path, extensions):
    last = extensions.split(";")[-1]
    members = {
        f"{n}.{e}": data for n in (7, 12) for e, data in (("in.jpg", JPEG), (last, b"%d" % n))
    }
    path = tar_file(tmp_path / "a.tar", members)
    source = fl.sources.WebDataset(path, {"image": "in.jpg", "label": extensions})
    assert labels(source) == ([7, 12], {})
    as_text = source.declare({"label": "text"})
    assert [bytes(row) for row in make(as_text)[0]["label"]] == [b"7", b"12"]
    assert reader_of(source).info.fingerprint != reader_of(as_text).info.fingerprint


def test_a_tar_that_is_not_sorted_is_refused_with_the_remedy(tmp_path):
    members = dict(sorted(samples(range(3)).items(), key=lambda member: member[0][2:]))
    with pytest.raises(fl.DataError, match="tar --sort=name"):
        reader_of(fl.sources.WebDataset(tar_file(tmp_path / "a.tar", members)))


def test_a_cls_may_hold_names_and_one_among_numbers_is_bad(tmp_path):
    named = fl.sources.WebDataset(
        tar_file(tmp_path / "a.tar", {"0.cls": b"owl\n", "1.cls": b"cat"})
    )
    assert values_of(named.declare({"label": "class"})) == {"label": [1, 0]}
    mixed = fl.sources.WebDataset(
        tar_file(tmp_path / "b.tar", {"0.cls": b"owl", "1.cls": b"3\r\n"})
    )
    assert labels(mixed) == ([3], {0: "its .cls does not hold a class's number"})
