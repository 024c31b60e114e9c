"""torchvision's ImageFolder under Feedline's DataLoader, against the same under torch's."""

import logging

import numpy as np
import pytest
from PIL import Image, ImageFile

from support import encode, image_folder, picture, write_files

pytestmark = pytest.mark.slow
LEVELS = 2.01 / 255


@pytest.fixture
def folder(tmp_path):
    from torchvision import datasets, transforms

    def make(root, *more, **options):
        steps = [transforms.Resize(20), transforms.CenterCrop(16), *more, transforms.ToTensor()]
        return datasets.ImageFolder(root, transforms.Compose(steps), **options)

    return make


def check_like_torch(loader, dataset, **options):
    import torch

    for ours, theirs in zip(loader, torch.utils.data.DataLoader(dataset, **options), strict=True):
        assert type(ours) is type(theirs)
        torch.testing.assert_close(ours, theirs, atol=LEVELS, rtol=0)


def runs_as_ops(loader):
    return bool(loader._options.pipeline.ops)


def test_every_kind_of_file_gives_what_pillow_makes_of_it(tmp_path, folder, monkeypatch, caplog):
    from feedline.torch import DataLoader

    caplog.set_level(logging.INFO)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    image, exif = Image.fromarray(picture(0, 60, 40)), Image.Exif()
    exif[274] = 6
    clear = image.convert("RGBA")
    clear.putalpha(9)
    files = {
        "a/turned.jpg": encode(image, exif=exif),
        "a/turned.png": encode(image, "PNG", exif=exif),
        "a/cut.jpg": encode(image, quality=100)[:-900],
        "a/more.jpg": encode(image) + b"and more",
        "a/ink.jpg": encode(image.convert("CMYK")),
        "b/clear.png": encode(clear, "PNG"),
        "b/palette.png": encode(image.convert("P"), "PNG", transparency=3),
        "b/deep.png": encode(picture(1)[..., 0].astype(np.uint16) * 2, "PNG"),
        **{f"b/plain.{form}": encode(image, form) for form in ("bmp", "tiff", "webp")},
    }
    dataset = folder(write_files(tmp_path, files))
    with DataLoader(dataset, 4) as loader:
        check_like_torch(loader, dataset, batch_size=4)
        assert runs_as_ops(loader) and loader.classes == ["a", "b"]
    assert caplog.text.count("runs as the ops Resize, CenterCrop, Normalize") <= 1


def test_subsets_joins_and_edits_keep_their_samples_and_a_collate_fn_gets_them(tmp_path, folder):
    import torch
    from torch.utils.data import ConcatDataset, Subset

    from feedline.torch import DataLoader

    one, other = (folder(image_folder(tmp_path / name, 9)) for name in "ab")
    other.samples = [(path, label + 7) for path, label in other.samples[::-2]]
    dataset = Subset(
        ConcatDataset([Subset(one, [8, -2, 0, 0]), other]), torch.tensor([5, 1, 8, 2, 3])
    )
    with DataLoader(dataset, 2, collate_fn=tuple) as loader:
        check_like_torch(loader, dataset, batch_size=2, collate_fn=tuple)
        assert runs_as_ops(loader)


def test_a_checkpoint_and_the_epochs_outlast_a_change_to_python_code(tmp_path, folder, caplog):
    from feedline.torch import DataLoader

    root = image_folder(tmp_path, 12, 12)
    dataset = folder(root)
    with DataLoader(dataset, 4, True) as loader:
        next(batches := iter(loader))
        state, rest = loader.state_dict(), [labels.tolist() for _, labels in batches]
        dataset.target_transform = float
        assert next(iter(loader))[1].is_floating_point() and not runs_as_ops(loader)
        assert "Python code, which is slower than ops, as it has a target_transform" in caplog.text
        loader.load_state_dict(state)
        assert [labels.tolist() for _, labels in loader] == rest


def test_a_bad_file_is_named_or_skipped(tmp_path, folder):
    import feedline as fl
    from feedline.torch import DataLoader

    dataset = folder(write_files(image_folder(tmp_path, 4, 4), {"c1/z.jpg": b"no"}))
    with DataLoader(dataset, 5) as loader, pytest.raises(fl.SampleError, match=r"c1/z\.jpg"):
        next(iter(loader))
    with DataLoader(dataset, 5, on_error="skip") as loader:
        assert next(iter(loader))[1].tolist() == [0, 1, 2, 3]


@pytest.mark.filterwarnings("ignore:some batches will be empty")
def test_a_rank_is_never_given_a_batch_of_no_images(tmp_path, folder):
    import feedline as fl
    from feedline.torch import DataLoader

    dataset, options = folder(image_folder(tmp_path, 3)), {"rank": 1, "world_size": 2}
    with DataLoader(dataset, 1, **options) as loader, pytest.raises(fl.SpecError, match='"pad"'):
        list(loader)
    with DataLoader(dataset, 1, last_batch="pad", **options) as loader:
        assert [len(images) for images, _ in loader] == [1, 1]


def test_the_users_own_code_is_never_replaced(tmp_path, folder):
    from torch.utils.data import ConcatDataset
    from torchvision import datasets, transforms

    from feedline._frameworks.folders import as_files_and_ops

    class Own(datasets.ImageFolder):
        pass

    plain, named = folder(root := image_folder(tmp_path, 3)), folder(root)
    named.samples = [(path, "a") for path, _ in named.samples]
    assert as_files_and_ops(plain)
    for dataset in (
        Own(root, plain.transform),
        folder(root, loader=Image.open),
        folder(root, transforms.Lambda(abs)),
        datasets.ImageFolder(root, transforms.Resize(8)),
        ConcatDataset([plain, folder(root, transforms.RandomVerticalFlip())]),
        ConcatDataset([plain, [plain[0]]]),
        named,
    ):
        assert as_files_and_ops(dataset) is None


@pytest.mark.parametrize("as_ops", [True, False])
def test_origins_name_the_files_through_subsets_and_joins(tmp_path, folder, as_ops):
    from torch.utils import data

    from feedline.torch import DataLoader

    first, second = (
        folder(image_folder(tmp_path / f"{n}", n), target_transform=None if as_ops else abs)
        for n in (7, 11)
    )
    joined = data.ConcatDataset([data.Subset(first, [5, -1]), second])
    with DataLoader(data.Subset(joined, [4, 1, 0, -1, 2]), 4, sampler=[3, 0, 1, 2, 4]) as loader:
        paths = [origin.path for batch in loader for (origin,) in loader.origins(batch)]
    files = [(second, 10), (second, 2), (first, 6), (first, 5), (second, 0)]
    assert paths == [each.samples[number][0] for each, number in files]
