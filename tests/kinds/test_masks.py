import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as tv

import feedline as fl
from direct import make, reader_of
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


def test_an_image_with_no_mask_is_an_error(tmp_path):
    source = paired(tmp_path, [b"", b""])
    (tmp_path / "masks/s/0.png").unlink()
    with pytest.raises(fl.DataError, match=r"s/0\.jpg, have no mask"):
        reader_of(source)
