"""`from_transform` against the transforms that it is given."""

import random

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from direct import sound
from support import encode, picture, write_files

pytestmark = pytest.mark.slow
MEAN, STD = (0.5, 0.4, 0.3), (0.25, 0.3, 0.35)
COPIES = 400
# ConvNeXt's is the same.
DEIT = (
    "timm.create_transform(24, is_training=True, auto_augment='rand-m9-mstd0.5-inc1', "
    "interpolation='bicubic', re_prob=0.25, re_mode='pixel', re_count=1)"
)


class Names(dict):
    """So that the cases can be listed with no framework imported."""

    def __init__(self):
        import timm.data
        import torch
        import transformers
        from torchvision import transforms
        from torchvision.transforms import v2

        own = {"v1": transforms, "v2": v2, "torch": torch, "hf": transformers, "timm": timm.data}
        super().__init__(
            own, __name__=__name__, MEAN=MEAN, STD=STD, Mode=transforms.InterpolationMode
        )


def built(text, version="v1"):
    names = Names()
    given = eval(text, names | {"T": names[version]})
    return names[version].Compose(given) if isinstance(given, list) else given


def applied(transform, pixels):
    result = transform(Image.fromarray(pixels))
    return np.asarray(result["pixel_values"][0] if hasattr(result, "keys") else result, np.float32)


def folder(root, pictures):
    files = {f"a/{n:04}.png": encode(each, "PNG") for n, each in enumerate(pictures)}
    return fl.sources.ImageFolder(write_files(root, files))


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    ramp = np.linspace(0.3, 1, 40)[:, None, None] * np.linspace(1, 0.4, 56)[:, None]
    pixels = (picture(0, 56, 40) * ramp).astype(np.uint8)
    return folder(tmp_path_factory.mktemp("copies"), [pixels] * COPIES), pixels


def names_of(ops):
    return [type(op).__name__ for op in ops]


@pytest.mark.parametrize(
    "text",
    [
        "[T.Resize(36), T.CenterCrop(31), T.ToTensor(), T.Normalize(MEAN, STD)]",
        "[T.Resize((20, 30), Mode.BICUBIC), T.RandomHorizontalFlip(1), T.ToTensor()]",
        "[T.Compose([T.Resize(30, max_size=40), T.Grayscale(3)]), T.RandomVerticalFlip(1)]",
        "[T.PILToTensor(), T.Resize(24), T.ConvertImageDtype(torch.float)]",
        "[v2.ToImage(), T.CenterCrop(80), v2.ToDtype(torch.float, scale=True), v2.ToPureTensor()]",
        "[T.RandomSolarize(100, 1), T.GaussianBlur((3, 5), 1.0)]",
        "[T.Pad((1, 2, 3, 4), 90), T.Pad((5, 0), (1, 2, 3)), T.Pad(2)]",
        "[T.Resize((20, 30)), T.Pad(3), T.CenterCrop(25)]",
        "__import__('torchvision').models.ResNet50_Weights.DEFAULT.transforms()",
        "timm.create_transform(32, interpolation='bicubic')",
        "hf.CLIPImageProcessor(size={'shortest_edge': 33}, crop_size={'height': 30, 'width': 32})",
        "[T.Resize((77, 30), Mode.LANCZOS), T.Resize(20, 1), T.Resize(30, Mode.NEAREST_EXACT)]",
        "[T.RandomHorizontalFlip(1), T.Resize((25, 35), Mode.NEAREST)]",
        "[T.PILToTensor(), T.Resize(24, Mode.NEAREST), T.ConvertImageDtype(torch.float)]",
        "[T.PILToTensor(), T.Resize(25, Mode.NEAREST_EXACT), T.ConvertImageDtype(torch.float)]",
        "[T.Pad((1, 2, 3, 4), padding_mode='reflect'), T.Pad(90, padding_mode='symmetric')]",
        "[T.Resize(30), T.Pad((5, 0), padding_mode='edge'), T.CenterCrop(33)]",
        "[T.ColorJitter(hue=(0.21, 0.21))]",
        "[T.ColorJitter(hue=(-0.4, -0.4))]",
        "[T.RandomRotation((33, 33), Mode.BILINEAR, True, fill=(9, 99, 199))]",
        "[T.RandomAffine((9, 9), None, (0.8, 0.8), (5, 5), Mode.BICUBIC, 255)]",
        "hf.BitImageProcessor()",
        "hf.DeiTImageProcessor()",
        "hf.SiglipImageProcessor()",
        "hf.ViTImageProcessor(do_normalize=False)",
    ],
)
def test_a_fixed_transform_agrees_within_two_levels(tmp_path, text):
    pictures = [picture(n, *size) for n, size in enumerate([(70, 45), (41, 66), (50, 50)])]
    source = folder(tmp_path, pictures)
    for version in "v1", "v2":
        ops = fl.ops.from_transform(transform := built(text, version))
        assert "Map" not in names_of(ops)
        level = 1 / 255 / min(ops[-1]._message.normalize.std or [1 / 255])
        for got, pixels in zip(sound(source, ops)["image"], pictures, strict=True):
            np.testing.assert_allclose(got, applied(transform, pixels), rtol=0, atol=2.01 * level)


@pytest.mark.parametrize(
    "text",
    [
        "[T.RandomResizedCrop(24, (0.3, 0.6), (1, 2)), T.RandomHorizontalFlip(0.3)]",
        "[T.RandomCrop((30, 40), (20, 0, 2, 12), fill=200), T.RandomVerticalFlip(0.8)]",
        "[T.RandomCrop((44, 40), (1, 9), fill=(9, 99, 199))]",
        "[T.RandomCrop(50, pad_if_needed=True, fill=255)]",
        "[T.RandomApply([T.ColorJitter(0.6, 0, 0.2, 0.1)], 0.8), T.RandomGrayscale(0.3)]",
        "[T.RandomChoice([T.ColorJitter(contrast=(1.5, 2)), T.RandomRotation((10, 40))], [3, 1])]",
        "[T.RandomAffine((0, 30), (0.1, 0.3), (0.6, 0.9), (0, 20), Mode.BILINEAR, 255)]",
        "[T.RandAugment(3, 15, fill=255)]",
        "[T.TrivialAugmentWide(interpolation=Mode.BILINEAR)]",
        "[T.ToTensor(), T.Normalize(MEAN, STD), T.RandomErasing(0.7, (0.2, 0.4), (2, 3), 3)]",
        "[T.ToTensor(), T.RandomErasing(0.7, value='random')]",
        "[T.RandomPerspective(0.6, 0.8, fill=255)]",
        "[T.RandomCrop(40, (20, 30), padding_mode='reflect'), T.RandomHorizontalFlip()]",
        "[T.RandomCrop(60, pad_if_needed=True, padding_mode='edge')]",
        "timm.create_transform(24, is_training=True, re_prob=0.6, re_mode='pixel')",
        "timm.create_transform(24, is_training=True, re_prob=0.8, re_mode='rand', re_count=3)",
        "timm.create_transform(24, True, interpolation='random', auto_augment='rand-n3-m7-p0.9')",
        "timm.create_transform(24, True, auto_augment='rand-m15-mmax20-mstd101-tweights')",
        DEIT,
    ],
)
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_random_transform_agrees_in_its_distribution(copies, text, version):
    import torch
    from scipy.stats import ks_2samp

    def figures(images):
        """The mean and the spread of each channel in each quarter."""
        images = np.asarray(images, np.float32)
        images = images * 64 if images.shape[1] == 3 else np.moveaxis(images, 3, 1)
        quarters = [q for half in np.array_split(images, 2, 2) for q in np.array_split(half, 2, 3)]
        found = np.hstack([f(each, axis=(2, 3)) for each in quarters for f in (np.mean, np.std)])
        # Or a value that many samples share would count as another if it were rounded otherwise.
        return found + np.random.default_rng(0).normal(0, 2, found.shape)

    source, pixels = copies
    ops = fl.ops.from_transform(transform := built(text, version))
    assert "Map" not in names_of(ops)
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    expected = [applied(transform, pixels) for _ in range(COPIES)]
    assert ks_2samp(figures([*sound(source, ops)["image"]]), figures(expected)).pvalue.min() > 1e-4


@pytest.mark.parametrize("name", ["BICUBIC", "LANCZOS"])
def test_a_filter_that_overshoots_agrees_on_sharp_edges(tmp_path, name):
    pixels = 255 * np.random.default_rng(0).integers(0, 2, (40, 56, 3), np.uint8)
    source, resize = folder(tmp_path, [pixels]), f"T.Resize((70, 45), Mode.{name})"
    as_tensor = f"[T.PILToTensor(), {resize}, T.ConvertImageDtype(torch.float)]"
    cases = [(f"[{resize}, T.ToTensor()]", "v1"), (as_tensor, "v2"), (as_tensor, "v1")]
    for text, version in cases[: 2 + (name == "BICUBIC")]:
        (got,) = sound(source, fl.ops.from_transform(transform := built(text, version)))["image"]
        np.testing.assert_allclose(got, applied(transform, pixels), rtol=0, atol=2.01 / 255)


@pytest.mark.parametrize("magnitude", [3, 10, 25])
def test_each_of_timms_changes_agrees_within_two_levels(copies, magnitude):
    from timm.data import auto_augment

    source, pixels = copies
    most = 2 if magnitude <= 10 else 5  # A factor of 4.6 magnifies the rounding of grey.
    absent = {"TranslateX", "TranslateY", "GaussianBlur", "GaussianBlurRand"}
    for name in sorted(auto_augment.NAME_TO_OP.keys() - absent):
        for method in Image.BILINEAR, Image.BICUBIC:
            given = {"img_mean": (124, 116, 104), "interpolation": method}
            transform = auto_augment.rand_augment_transform(
                f"rand-n1-p1-m{magnitude}-mmax30", given, [name]
            )
            ops = fl.ops.from_transform(transform)
            assert names_of(ops) == ["TimmRandAugment"]
            random.seed(0)
            # A change may go either way.
            theirs = np.array([applied(transform, pixels) for _ in range(8)])
            ours = np.array([*sound(source, ops, bounds=[0, 12])["image"]])
            wrong = (np.abs(ours[:, None] - theirs) > most).mean(axis=(2, 3, 4))
            assert max(*wrong.min(axis=0), *wrong.min(axis=1)) == 0, name


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("[T.Resize(30), T.Lambda(lambda image: image.rotate(180)), T.ToTensor()]", ["Resize"]),
        ("[T.CenterCrop(30), T.PILToTensor()]", ["CenterCrop"]),
        ("hf.ConvNextImageProcessor(size={'shortest_edge': 32})", []),
    ],
)
def test_what_no_op_matches_runs_as_it_is_and_is_logged(tmp_path, caplog, text, kept):
    transform, pixels = built(text), picture(0, 56, 40)
    pipeline = fl.Pipeline(folder(tmp_path, [pixels]), transform)
    assert names_of(pipeline.ops) == [*kept, "Map"] and "run as Python code" in caplog.text
    expected = applied(transform, pixels)
    with fl.Loader(pipeline, 1) as loader:
        got = next(iter(loader))["image"][0]
    np.testing.assert_allclose(got, expected, rtol=0, atol=2.01 / 255 * ("Resize" in kept))


@pytest.mark.parametrize(
    "text",
    [
        "[T.Resize(9, Mode.HAMMING), T.ToTensor()]",
        "[type('Resize', (T.Resize,), {'forward': lambda self, image: image})(9)]",
        "[T.PILToTensor(), T.Resize(9, antialias=False), T.ConvertImageDtype(torch.float)]",
        "[v2.ToImage(), v2.ToDtype(torch.float32)]",
        "[T.ToTensor(), T.CenterCrop(40)]",
        "[T.Pad(-3)]",
        "[T.Grayscale()]",
        "timm.rand_augment_transform('rand-t3a')",
        "timm.auto_augment_transform('v0', {})",
        "hf.ViTImageProcessor(resample=0)",
    ],
)
def test_a_step_with_another_meaning_is_not_converted(text):
    for version in "v1", "v2":
        assert names_of(fl.ops.from_transform(built(text, version))) == ["Map"]


def test_a_transform_may_stand_among_ops_and_for_a_view(copies):
    flip, source = built("[T.RandomHorizontalFlip(0.2)]"), copies[0]
    given = fl.Pipeline(source, [flip, fl.ops.Views({"a": flip, "b": [flip]})])
    own = fl.ops.RandomFlip(0.2)
    assert given == fl.Pipeline(source, [own, fl.ops.Views({"a": [own], "b": [own]})])
    with pytest.raises(fl.SpecError, match="takes a function of an image, not 3"):
        fl.ops.from_transform(3)
