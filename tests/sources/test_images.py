import shutil
from pathlib import Path

import pytest

import feedline as fl
from direct import reader_of
from support import encode, picture, write_files

Images = fl.sources.Images
NAMES = ["b.JPG", "a [1]/c.png", "a [1]/d/e.jpg"]


@pytest.fixture
def root(tmp_path):
    files = {name: encode(picture(n, 10 + n, 8)) for n, name in enumerate(NAMES)}
    litter = dict.fromkeys(["README.md", "b.xmp", "._b.JPG", "@eaDir/b.jpg"], b"no")
    return write_files(tmp_path / "data", files | litter)


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ([""], [0, 1, 2]),
        (["**/*"], [1, 2, 0]),
        (["a [1]/*.png"], [1]),
        (["a [1]/d", "b.JPG"], [2, 0]),
    ],
)
def test_each_image_comes_with_its_own_path(root, load, patterns, expected):
    loader = load(fl.Pipeline(Images([root / each for each in patterns])), 3, shuffle=False)
    (batch,) = loader
    assert list(batch) == ["image"]
    assert [each.shape[1] - 10 for each in batch["image"]] == expected
    paths = [Path(origin.path) for (origin,) in loader.origins(batch)]
    assert paths == [root / NAMES[n] for n in expected]


def test_a_copy_is_the_same_data(root, tmp_path):
    copy = shutil.copytree(root, tmp_path / "copy")
    assert reader_of(Images(root)).info.fingerprint == reader_of(Images(copy)).info.fingerprint


@pytest.mark.parametrize(
    ("patterns", "cause"),
    [
        ([""], r"such as .*f\.heic, look like data"),
        (["*.md"], "has no images"),
        (["b.JPG", "*.JPG"], "named twice"),
        (["b.JPG", "z.jpg"], r"no file .*z\.jpg"),
    ],
)
def test_no_image_is_lost_or_repeated(root, patterns, cause):
    write_files(root, {"f.heic": b"x"})
    with pytest.raises(fl.FeedlineError, match=cause):
        reader_of(Images([root / each for each in patterns]))
