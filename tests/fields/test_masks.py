import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as tv

import feedline as fl
from direct import compiled_of, dataset, make, reader_of, sound
from support import encode, picture, write_files

ops = fl.ops
CLASSES = np.random.default_rng(0).integers(0, 200, (30, 40), np.uint8)
EXACT = InterpolationMode.NEAREST_EXACT


def paired(root, masks, image=None, **options):
    image = image or encode(picture(0))
    write_files(root, {f"images/s/{n}.jpg": image for n in range(len(masks))})
    write_files(root, {f"masks/s/{n}.png": mask for n, mask in enumerate(masks)})
    return fl.sources.ImageMasks(root / "images", root / "masks", **options)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    palette = Image.fromarray(CLASSES)
    palette.putpalette(np.random.default_rng(1).integers(0, 256, 768, np.uint8).tobytes())
    return paired(tmp_path_factory.mktemp("masks"), [encode(palette, "PNG")])


def crop(x, y, w, h):
    return ops.Crop(x, y, w, h), lambda mask: tv.crop(mask + 1, y, x, h, w) - 1  # Pads with 255.


# Powers of two, for which torch's float32 scale is exact.
SIDE = st.sampled_from([1, 8, 16, 64])
PAIRS = st.one_of(
    st.builds(lambda h, w: (ops.Resize((h, w)), lambda m: tv.resize(m, (h, w), EXACT)), SIDE, SIDE),
    st.builds(
        crop, st.integers(-9, 7), st.integers(-9, 7), st.integers(10, 50), st.integers(10, 50)
    ),
    st.just((ops.RandomFlip(1), tv.horizontal_flip)),
)


@given(st.lists(PAIRS, max_size=4))
def test_a_mask_follows_any_chain_as_in_torchvision(source, pairs):
    expected = torch.tensor(CLASSES)[None]
    for _, transform in pairs:
        expected = transform(expected)
    got, _ = make(source, [*(op for op, _ in pairs), ops.Normalize(0.5, 0.5)])
    np.testing.assert_array_equal(got["mask"][0], expected[0].numpy())


def test_a_mask_stays_on_its_pixels_through_random_ops(tmp_path):
    blocks = np.kron(
        np.arange(1, 13, dtype=np.uint8).reshape(3, 4) * 20, np.ones((30, 30), np.uint8)
    )
    source = paired(tmp_path, [encode(blocks, "PNG")] * 40, encode(blocks, "PNG"), ignore=0)
    got, _ = make(source, [ops.RandomZoomOut(), ops.RandomFlip(), ops.RandomCrop(80, 9)])
    assert got["mask"].shape == (40, 80, 80)
    np.testing.assert_array_equal(got["mask"], got["image"][..., 0])


def test_masks_as_tools_save_them(tmp_path, load):
    forms = [CLASSES, CLASSES.astype(np.uint16) * 300, np.stack([CLASSES] * 3, 2), CLASSES > 99]
    source = paired(tmp_path, [encode(each, "PNG") for each in forms], dtype="int64", ignore=-100)
    (batch,) = load(fl.Pipeline(source, [ops.Pad(multiple=32)]), 4, shuffle=False, padded=True)
    np.testing.assert_array_equal(
        batch["mask"][:, :30, :40], [forms[0], forms[1], CLASSES, forms[3]]
    )
    assert (batch["mask"][:, 30:] == -100).all()
    assert batch["mask_lengths"].tolist() == [[32, 64]] * 4


def test_a_mask_that_would_be_wrong_fails(tmp_path):
    forms = [picture(0), CLASSES[:20], CLASSES.astype(np.uint16) * 300]
    masks = [*(encode(each, "PNG") for each in forms), encode(CLASSES), b""]
    causes = ["has colours", "it is 40 by 20", "int32", "JPEG", "empty"]
    failures = make(paired(tmp_path, masks))[1]
    assert all(cause in failures[number] for number, cause in enumerate(causes))


def test_images_with_no_mask_are_left_out(tmp_path):
    source = paired(tmp_path, [b"", b"", b""])
    (tmp_path / "masks/s/0.png").unlink()
    reader = reader_of(source)
    assert (reader.info.size, reader.name(0).endswith("s/1.png")) == (2, True)
    write_files(tmp_path, {"masks/README.txt": b"", "masks/s/1.xcf": b"", "images/s/9.heic": b""})
    assert reader_of(source).info.size == 2 and not reader_of(source).info.warnings


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("images/s/0.jpg", "images/s/0.HEIC", "s/0.png, have no image"),
        ("masks/s/0.png", "masks/s/0.mat", "s/0.mat, look like masks"),
    ],
)
def test_a_mask_that_would_be_lost_is_refused(tmp_path, old, new, words):
    source = paired(tmp_path, [b"", b""])
    (tmp_path / old).rename(tmp_path / new)
    with pytest.raises(fl.DataError, match=f"{words}.*skip_unpaired=True"):
        reader_of(source)
    settled = fl.sources.ImageMasks(tmp_path / "images", tmp_path / "masks", skip_unpaired=True)
    assert reader_of(settled).info.size == 1


BINARY = np.uint8(255) * (CLASSES > 100)


@pytest.mark.parametrize(
    "steps",
    [
        [ops.RandomCrop(50, pad_if_needed=True)],
        [ops.CenterCrop(50), ops.Map("users_code:same")],
        [ops.Map("users_code:same"), ops.Pad(50)],
        [ops.RandomRotation((30, 30))],
    ],
)
def test_a_mask_of_0_and_255_is_padded_only_as_the_user_says(tmp_path, steps):
    files = [encode(each, "PNG") for each in (0 * BINARY, BINARY)]
    own = dataset(tmp_path, [{"image": picture(0), "mask": each} for each in (0 * BINARY, BINARY)])
    for source in paired(tmp_path, files), own, own.declare({"mask": "mask"}):
        with pytest.raises(fl.DataError, match=r"only 0 and 255.*ignore="):
            compiled_of(source, steps)
    for ignore in 0, 255:
        for source in paired(tmp_path, files, ignore=ignore), own.declare(ignore={"mask": ignore}):
            assert sound(source, steps)["mask"][0].max() == ignore


def test_a_pipeline_file_keeps_whether_ignore_was_stated(tmp_path):
    default, stated = (fl.sources.ImageMasks("a", "b", ignore) for ignore in (None, 255))
    for source in default, stated, default.declare(ignore={"mask": 0}, channels={"image": 4}):
        fl.Pipeline(source).save(tmp_path / "a.yaml")
        assert fl.Pipeline.load(tmp_path / "a.yaml").source == source


def test_nor_does_the_loader_pad_it_with_foreground(tmp_path, load):
    pipeline = fl.Pipeline(paired(tmp_path, [encode(BINARY, "PNG")]))
    with pytest.raises(fl.SpecError, match=r"only 0 and 255.*padded=\{'mask': 0\}"):
        list(load(pipeline, 1, padded=True))
    (batch,) = load(pipeline, 1, padded={"mask": 0})
    assert np.array_equal(batch["mask"][0], BINARY)


def test_masks_whose_padding_is_not_foreground_are_not_refused(tmp_path):
    binary = paired(tmp_path / "a", [encode(BINARY, "PNG")])
    sound(binary, [ops.CenterCrop(20), ops.RandomCrop(9, pad_if_needed=True)])
    sound(binary, [ops.RandomRotation((10, 10)), ops.CenterCrop(8)])
    sound(binary, [ops.Map("users_code:same", ignore={"mask": 0}), ops.Pad(50)])
    with_void = paired(tmp_path / "b", [encode(each, "PNG") for each in (BINARY, CLASSES)])
    assert sound(with_void, [ops.Pad(50)])["mask"][1, -1, -1] == 255


def test_a_mask_of_0_and_255_is_not_padded_in_a_sample_that_the_start_did_not_try(tmp_path):
    samples = [{"image": picture(0), "mask": BINARY}] * 40
    samples[1] = {"image": picture(0, 9, 9), "mask": BINARY[:9, :9]}
    source = dataset(tmp_path, samples, ragged=["image", "mask"])
    compiled_of(source, [ops.CenterCrop(20)])
    with pytest.raises(fl.DataError, match=r"pickled\[1\].*ignore="):
        make(source, [ops.CenterCrop(20)])


@pytest.mark.parametrize("ending", ["_gtFine_labelIds.png", "_GTFINE_labelids"])
def test_cityscapes_as_it_is_downloaded(tmp_path, ending):
    files = {}
    for n, stem in enumerate(["aachen/aachen_0_19", "bonn/bonn_1_19"]):
        files[f"left/{stem}_leftImg8bit.png"] = encode(picture(n), "PNG")
        files[f"fine/{stem}_gtFine_polygons.json"] = b"{}"
        for value, what in enumerate(["labelIds", "instanceIds", "color"], n):
            files[f"fine/{stem}_gtFine_{what}.png"] = encode(np.full((30, 40), value, "u1"), "PNG")
    folders = write_files(tmp_path, files) / "left", tmp_path / "fine"
    with pytest.raises(fl.DataError, match="image_suffix= and mask_suffix="):
        reader_of(fl.sources.ImageMasks(*folders))
    source = fl.sources.ImageMasks(*folders, image_suffix="_leftImg8bit.png", mask_suffix=ending)
    assert [each.max() for each in make(source)[0]["mask"]] == [0, 1]
    assert not reader_of(source).info.warnings


def test_a_mask_that_only_its_alpha_shows_is_a_bad_sample(tmp_path):
    black, grey = np.zeros((2, 30, 40, 4), np.uint8)
    black[:9, :, 3], grey[:9] = 255, (2, 2, 2, 255)
    masks = [encode(each, "PNG") for each in (black, black[..., 2:], grey)]
    got, failures = make(paired(tmp_path, masks))
    assert ["clear layer" in failures[n] for n in failures] == [True, True]
    np.testing.assert_array_equal(got["mask"][0], grey[..., 0])
