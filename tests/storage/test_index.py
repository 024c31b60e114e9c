"""`feedline index`, and what workers make of it."""

import os
import shutil

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from direct import make, reader_of
from feedline_server.sources.formats import folders
from feedline_server.storage import seeks
from feedline_server.tools import indexing
from support import (
    AUGMENT,
    command,
    encode,
    image_folder,
    picture,
    record,
    shared,
    summary,
    tar_file,
    write_files,
)

# A made-up image, and its seek index as format 1 wrote it.
GOLDEN = os.path.join(os.path.dirname(__file__), "format-1")


def photograph(number, width=200, height=150, **options):
    return encode(picture(number, width, height), quality=95, **options)


@pytest.fixture(autouse=True)
def indexes(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_INDEX_DIR", str(tmp_path / "indexes"))
    return tmp_path / "indexes"


@pytest.fixture
def photographs(tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6
    files = {f"a/{number}.jpg": photograph(number) for number in range(6)}
    files |= {
        "b/turned.jpg": photograph(6, exif=turned),
        "b/z.jpg": photograph(7, progressive=True),
    }
    return write_files(tmp_path / "set", files)


def marked(source):
    reader = reader_of(source)
    ids = np.arange(reader.info.size)
    marks = reader.info.seeks.marks_for(ids, reader.read(ids).columns["image"])
    return (marks.spans[:, 1] > 0).tolist()


def pixels(source):
    return [make(source, AUGMENT, epoch=epoch)[0]["image"].tobytes() for epoch in range(5)]


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize("form", ["folder", "rec", "tar"])
def test_it_changes_no_batch_and_no_data(photographs, form):
    files = [data for _, data in sorted(contents(photographs).items())]
    (rec := photographs / "a.rec").write_bytes(b"".join(map(record, files)))
    tar = tar_file(photographs / "b.tar", {f"{n}.jpg": data for n, data in enumerate(files)})
    if form == "folder":
        rec.unlink(), tar.unlink()
    path, kind = {
        "folder": (photographs, fl.sources.ImageFolder),
        "rec": (rec, fl.sources.RecordIO),
        "tar": (tar, fl.sources.WebDataset),
    }[form]
    before = pixels(kind(path)), contents(photographs)
    assert not any(marked(kind(path)))
    assert command("index", path).stdout.startswith("7 of 8 images are indexed")
    assert marked(kind(path)) == [True] * 7 + [False]
    assert (pixels(kind(path)), contents(photographs)) == before


@pytest.mark.slow
def test_a_worker_finds_it_and_it_is_small(servers, load, indexes):
    photos, ops = shared("photos"), [fl.ops.RandomResizedCrop(64)]
    before = list(
        map(summary, load(photos, 32, ops, address=servers.serve("--data-root", photos).address))
    )
    command("index", photos)
    assert all(marked(fl.sources.ImageFolder(photos)))
    assert (
        list(
            map(
                summary, load(photos, 32, ops, address=servers.serve("--data-root", photos).address)
            )
        )
        == before
    )
    sizes = [sum(map(len, contents(each).values())) for each in (indexes, photos)]
    assert sizes[0] < 0.06 * sizes[1]


def test_a_copy_elsewhere_and_other_classes_use_it(photographs, tmp_path):
    command("index", photographs)
    assert sum(marked(fl.sources.ImageFolder(shutil.copytree(photographs, tmp_path / "copy")))) == 7
    assert sum(marked(fl.sources.ImageFolder(photographs, classes=["b", "a"]))) == 7


def test_a_changed_image_is_not_cut_by_its_old_marks(photographs, caplog):
    source, path = fl.sources.ImageFolder(photographs), photographs / "a/2.jpg"
    command("index", photographs)
    old, status = path.read_bytes(), path.stat()
    path.write_bytes(photograph(2, 150, 100).ljust(len(old), b"\0"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert marked(source)[:4] == [True, True, False, True]
    assert "stale or damaged, and is ignored there; run `feedline index`" in caplog.text


@pytest.mark.slow
def test_any_damage_is_ignored_with_a_warning(photographs, caplog):
    source = fl.sources.ImageFolder(photographs)
    expected = make(source, AUGMENT)[0]["image"]
    command("index", photographs)
    path = reader_of(source).info.seeks.folder / "000000.index"
    sound = path.read_bytes()
    cases = [b"", sound[:100], sound[:-900], sound.replace(b"[1, ", b"[9, ", 1)]
    cases += [
        sound[:at] + bytes([sound[at] ^ 4]) + sound[at + 1 :] for at in range(0, len(sound), 7)
    ]
    for number, case in enumerate(cases):
        path.unlink()
        path.write_bytes(case)
        caplog.clear()
        assert (make(source, AUGMENT)[0]["image"] == expected).all()
        assert number > 3 or "is ignored" in caplog.text
    assert "done before" not in command("index", photographs).stdout
    assert sum(marked(source)) == 7


def test_a_build_that_is_cut_short_goes_on(photographs, monkeypatch):
    for module in (seeks, indexing):
        monkeypatch.setattr(module, "IDS_PER_FILE", 3)
    source, done = fl.sources.ImageFolder(photographs), []

    def interrupt(count):
        done.append(count)
        if len(done) == 2:
            raise KeyboardInterrupt

    reader = reader_of(source)
    with pytest.raises(KeyboardInterrupt):
        indexing.build_seeks(reader, reader.info.seeks, 2, interrupt)
    assert marked(source) == [True] * 3 + [False] * 5
    built = indexing.build_seeks(reader, reader.info.seeks, 2, done.append)
    assert (built.kept, built.marked, sum(marked(source))) == (3, 7, 7)


def test_format_1_is_still_read(tmp_path):
    source = fl.sources.ImageFolder(shutil.copytree(f"{GOLDEN}/set", tmp_path / "set"))
    before = pixels(source)
    (folder := reader_of(source).info.seeks.folder).mkdir(parents=True)
    shutil.copy(f"{GOLDEN}/000000.index", folder)
    assert (marked(source), pixels(source)) == ([True], before)


@pytest.fixture
def listed(tmp_path, monkeypatch):
    """A folder that counts as large, with its listing saved."""
    monkeypatch.setattr(folders, "FEWEST_FILES", 10)
    monkeypatch.setattr(folders, "_SPOT_CHECKS", 2)
    root = write_files(image_folder(tmp_path / "many", 12), {"c1/deep/a.jpg": photograph(0)})
    source = fl.sources.ImageFolder(root)
    scanned = reader_of(source)
    indexing.save_listing(fl.Pipeline(source).to_proto().source)
    return root, source, scanned


def test_a_saved_listing_opens_the_same_data_set_with_no_scan(listed, monkeypatch):
    root, source, scanned = listed
    monkeypatch.delattr(folders, "scan")
    facts = [
        (r.info.fingerprint, r.info.stamp, r.info.classes, r.name(8))
        for r in (reader_of(source), scanned)
    ]
    assert facts[0] == facts[1]
    with pytest.raises(fl.AccessError):
        reader_of(source, roots=[root / "c0"])


@pytest.mark.parametrize("added", ["c1/deep/b.jpg", "c3/a.jpg", "c0/new/a.jpg"])
def test_a_listing_is_ignored_once_a_folder_changes(listed, caplog, added):
    root, source, _ = listed
    write_files(root, {added: photograph(1)})
    assert reader_of(source).info.size == 14
    assert "run `feedline index` again" in caplog.text


def test_a_file_rewritten_under_a_listing_is_an_error_once(listed):
    root, source, _ = listed
    (root / "c1/00005.jpg").write_bytes(photograph(1))
    with pytest.raises(fl.DataChangedError, match=r"00005\.jpg.*feedline index"):
        make(source)
    assert make(source)[0]["image"][5].shape == (150, 200, 3)
