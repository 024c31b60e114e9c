import ast
import os
import re
import shutil
from functools import partial

import numpy as np
import pytest
import torchvision

import feedline as fl
from direct import reader_of
from support import encode, picture, write_files


def contents(reader):
    samples = reader.read(np.arange(reader.info.size))
    return list(zip(samples.columns["image"], samples.columns["label"].tolist(), strict=True))


def named(root, *names):
    """Each file holds its own name."""
    return write_files(root, {name: os.fsencode(name) for name in names})


def test_a_folder_has_torchvisions_order_and_labels(tmp_path):
    names = ["b/2.jpg", "b/10.JPG", "B/x.png", "a/z.jpg", "a/s/t/1.jpg", "a/s-1/1.jpg", "a/s/é.jpg"]
    theirs = torchvision.datasets.ImageFolder(named(tmp_path, *names))
    ours = reader_of(fl.sources.ImageFolder(tmp_path))
    assert ours.info.classes == theirs.classes
    assert [(ours.name(i), label) for i, (_, label) in enumerate(contents(ours))] == theirs.samples


def test_litter_is_neither_samples_nor_classes(tmp_path):
    litter = [
        ".DS_Store",
        "a/._a.jpg",
        "a/Thumbs.db",
        ".ipynb_checkpoints/x.jpg",
        "__MACOSX/a/x.jpg",
    ]
    reader = reader_of(fl.sources.ImageFolder(named(tmp_path, "a/a.jpg", *litter)))
    assert (
        reader.info.classes,
        contents(reader),
    ) == (["a"], [(b"a/a.jpg", 0)])


def test_notes_sidecars_and_originals_are_ignored_in_silence(tmp_path):
    notes = [
        "README",
        "labels.csv",
        "all.zip",
        "a/LICENSE.txt",
        "a/1.npy",
        "a/1.jpg.xmp",
        "a/1.HEIC",
    ]
    (named(tmp_path, "a/1.jpg", "c/1.jpg", *notes) / "b").mkdir()
    reader = reader_of(fl.sources.ImageFolder(tmp_path))
    assert (contents(reader), reader.info.warnings) == ([(b"a/1.jpg", 0), (b"c/1.jpg", 2)], ())


@pytest.mark.parametrize(
    ("kind", "suffix", "stray"),
    [
        ("ImageFolder", "jpg", "a/2.HEIC"),
        ("ImageFolder", "jpg", "a/deep/2.CR2"),
        ("ImageFolder", "jpg", "a/IMG [2]"),
        ("ImageFolder", "jpg", "2.jpg"),
        ("ImageFolder", "jpg", "Annotations/1.xml"),
        ("AudioFolder", "wav", "a/2.wma"),
        ("AudioFolder", "wav", "a/2.mp4"),
        ("VideoFolder", "mp4", "a/2.MTS2"),
        ("VideoFolder", "mp4", "2.mov"),
    ],
)
def test_what_looks_like_data_is_left_out_only_if_excluded(tmp_path, kind, suffix, stray):
    folder = partial(getattr(fl.sources, kind), named(tmp_path / "set", f"a/1.{suffix}", stray))
    with pytest.raises(fl.DataError, match=re.escape(stray.removesuffix("/1.xml"))) as refusal:
        reader_of(folder())
    advice = ast.literal_eval(str(refusal.value).rpartition("exclude=")[2])
    fl.Pipeline(folder(exclude=advice)).save(tmp_path / "p.yaml")
    reader = reader_of(fl.Pipeline.load(tmp_path / "p.yaml").source)
    assert (reader.info.size, reader.info.classes) == (1, ["a"])


def test_exclude_takes_files_and_folders_at_any_depth_or_from_the_root(tmp_path):
    named(tmp_path, "a/1.jpg", "a/1_mask.png", "a/old/2.jpg", "a/b/3.jpg", "b/4.jpg")
    reader = reader_of(fl.sources.ImageFolder(tmp_path, exclude=["*_MASK.*", "old", "/b"]))
    assert (contents(reader), reader.info.classes) == ([(b"a/1.jpg", 0), (b"a/b/3.jpg", 0)], ["a"])


def test_an_m4a_is_a_sample_unless_it_has_been_converted(tmp_path):
    source = fl.sources.AudioFolder(named(tmp_path, "a/1.m4a", "a/1.wav", "a/cover.jpg"))
    assert reader_of(source).info.size == 1
    named(tmp_path, "a/2.M4A", "a/3.aac")
    assert reader_of(source).info.size == 3


def test_classes_keeps_the_training_labels(tmp_path):
    named(tmp_path, "a/1.jpg", "c/1.jpg")
    reader = reader_of(fl.sources.ImageFolder(tmp_path, classes=["a", "b", "c"]))
    assert [label for _, label in contents(reader)] == [0, 2]
    with pytest.raises(fl.DataError, match="'c' that is not in classes"):
        reader_of(fl.sources.ImageFolder(tmp_path, classes=["a", "b"]))


def test_a_flat_or_missing_folder_is_explained(tmp_path):
    with pytest.raises(fl.DataError, match="ROOT/CLASS/IMAGE"):
        reader_of(fl.sources.ImageFolder(named(tmp_path, "1.jpg")))
    with pytest.raises(fl.DataError, match="nowhere: No such file"):
        reader_of(fl.sources.ImageFolder(tmp_path / "nowhere"))


def test_a_link_to_an_enclosing_folder_is_refused(tmp_path):
    (named(tmp_path, "a/1.jpg") / "a" / "loop").symlink_to(tmp_path / "a")
    with pytest.raises(fl.DataError, match="links back"):
        reader_of(fl.sources.ImageFolder(tmp_path))


def test_a_copy_has_the_fingerprint_and_other_data_does_not(tmp_path):
    named(tmp_path / "one", "a/1.jpg", "b/2.jpg")
    shutil.copytree(tmp_path / "one", tmp_path / "two", copy_function=shutil.copy)
    named(tmp_path / "other", "a/1.jpg", "b/3.jpg")
    one, two, other = (
        reader_of(fl.sources.ImageFolder(tmp_path / n)) for n in ("one", "two", "other")
    )
    assert one.info.fingerprint == two.info.fingerprint != other.info.fingerprint


@pytest.mark.parametrize(
    "change",
    [lambda p: p.write_bytes(b"longer than it was"), lambda p: os.utime(p, (1, 1)), os.remove],
)
def test_a_file_that_changes_is_an_error(tmp_path, change):
    reader = reader_of(fl.sources.ImageFolder(named(tmp_path, "a/1.jpg")))
    change(tmp_path / "a/1.jpg")
    with pytest.raises(fl.DataChangedError, match=r"1\.jpg"):
        contents(reader)


def listed(root, text, roots=("/",)):
    (named(root, "a b.jpg", "d/é.jpg") / "x.lst").write_bytes(text)
    return reader_of(fl.sources.ImageList(root / "x.lst"), roots)


@pytest.mark.parametrize(
    "text",
    [
        "0\t3\ta b.jpg\n1\t5\td/é.jpg\n",
        "\ufeff0\t3.000000\ta b.jpg\r\n1\t5.000000\td/é.jpg\r\n\r\n",
        "0\t3\ta b.jpg\r\r1\t5\td\\é.jpg",
        '"0"\t"3"\t"a b.jpg"\n"1"\t"5"\t"d/é.jpg"\n',
        "0 3 a b.jpg \n  1  5  d/é.jpg\n",
        '0\t3\t"a b.jpg"\t\n\t\t\n1\t5\td/é.jpg\t\n',
    ],
)
def test_a_list_as_people_save_it(tmp_path, text):
    assert contents(listed(tmp_path, text.encode())) == [(b"a b.jpg", 3), ("d/é.jpg".encode(), 5)]


@pytest.mark.parametrize(
    "line",
    [
        b"1\ta b.jpg",
        b"1\t2\t3\ta b.jpg",
        b"1\tcat\ta b.jpg",
        b"1\tnan\ta b.jpg",
        b"1,2,a b.jpg",
        b"1\t2\t\xe9.jpg",
    ],
)
def test_a_malformed_line_is_an_error_with_its_number(tmp_path, line):
    with pytest.raises(fl.DataError, match=r"x\.lst, line 3"):
        listed(tmp_path, b"0\t3\ta b.jpg\n\n" + line)


def test_a_missing_file_keeps_its_place(tmp_path):
    reader = listed(tmp_path, b"0\t1\tgone.jpg\n1\t2\ta b.jpg\n")
    assert reader.read(np.arange(2)).failures == {0: "there is no such file"}
    with pytest.raises(fl.DataError, match="root="):
        listed(tmp_path, b"0\t1\tgone.jpg\n")


@pytest.mark.parametrize("path", ["../data2/a/1.jpg", "{outside}/a/1.jpg", "../data2/absent.jpg"])
def test_a_list_cannot_reach_outside_the_roots(tmp_path, path):
    outside = named(tmp_path / "data2", "a/1.jpg")
    with pytest.raises(fl.AccessError, match="--data-root"):
        listed(
            tmp_path / "data", f"0\t0\t{path.format(outside=outside)}".encode(), [tmp_path / "data"]
        )


@pytest.mark.parametrize(("link", "target"), [("b", "a"), ("a/2.jpg", "a/1.jpg")])
def test_a_link_works_only_into_a_root(tmp_path, link, target):
    data, other = named(tmp_path / "data", "a/1.jpg"), named(tmp_path / "other", "a/1.jpg")
    (data / link).symlink_to(other / target)
    assert len(contents(reader_of(fl.sources.ImageFolder(data), [data, other]))) == 2
    with pytest.raises(fl.AccessError):
        reader_of(fl.sources.ImageFolder(data), [data])


def test_a_link_swapped_in_after_the_scan_is_not_followed(tmp_path):
    data = named(tmp_path / "data", "a/1.jpg")
    reader = reader_of(fl.sources.ImageFolder(data), [data])
    (data / "a/1.jpg").rename(tmp_path / "outside.jpg")
    (data / "a/1.jpg").symlink_to(tmp_path / "outside.jpg")
    with pytest.raises(fl.AccessError):
        contents(reader)


def test_the_folder_above_the_splits_is_refused_and_copies_of_notes_are_not(tmp_path):
    names = [f"{split}/{name}/0.jpg" for split in ("Train", "val") for name in ("cat", "train")]
    notes = ["README.md~", "labels.csv.gz", "labels.csv.bak", "Thumbs.db:encryptable"]
    write_files(tmp_path, dict.fromkeys(names, encode(picture(0))))
    write_files(tmp_path / "val/cat", dict.fromkeys(notes, b""))
    with pytest.raises(fl.DataError, match=r"holds splits.*Train.*classes="):
        reader_of(fl.sources.ImageFolder(tmp_path))
    assert reader_of(fl.sources.ImageFolder(tmp_path / "val")).info.size == 2
    assert reader_of(fl.sources.ImageFolder(tmp_path, classes=["Train", "val"])).info.size == 4
