"""Loaders that normalize on the trainer's card. The values are the worker's, bit for bit."""

import numpy as np
import pytest
import torch

import feedline as fl
from feedline.loader.session import Session
from feedline.torch import DataLoader
from support import encode, picture, write_files

ops = fl.ops
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CROP, NORMALIZE = ops.RandomResizedCrop((9, 21)), ops.Normalize(MEAN, STD)
SKIPPING = {"on_error": "skip", "last_batch": "pad"}
# The ops, the Loader's options, and whether the wire carries levels.
CASES = {
    "the usual": ([CROP, ops.RandomFlip(), NORMALIZE], {}, True),
    "half": ([CROP, ops.Normalize(MEAN, STD, "float16")], {}, True),
    "channels last": ([CROP, ops.Normalize(MEAN, STD, layout="HWC")], {}, True),
    "flipped after": ([CROP, NORMALIZE, ops.RandomFlip()], {"transport": "grpc"}, True),
    "padded before": ([ops.RandomCrop(40, padding=20, fill=(1, 2, 3)), NORMALIZE], {}, True),
    "ragged": ([NORMALIZE], {}, True),
    "ragged, channels last": ([ops.Normalize(MEAN, STD, layout="HWC")], {}, True),
    "ragged, then padded": ([NORMALIZE], {"padded": {"image": -7.5}}, True),
    "views": ([ops.Views({"a": [CROP], "b": [ops.Resize(5)]}), NORMALIZE], {}, True),
    "blank rows": ([CROP, NORMALIZE], SKIPPING, True),
    "ragged blank rows": ([NORMALIZE], SKIPPING | {"padded": True}, True),
    "padded after": ([NORMALIZE, ops.RandomCrop(40, padding=20, fill=0.123)], {}, False),
    "erased after": ([CROP, NORMALIZE, ops.RandomErasing(1, value="random")], {}, False),
    "mapped after": ([CROP, NORMALIZE, ops.Map("users_code:same")], {}, False),
}


@pytest.fixture
def on_wire(monkeypatch):
    """The types of the images that have arrived."""
    seen, real = set(), Session.batch_of

    def batch_of(self, cursor, delivery):
        arrays = (getattr(each, "values", each) for each in delivery.columns.values())
        seen.add(max(arrays, key=lambda each: each.size).dtype.name)
        return real(self, cursor, delivery)

    monkeypatch.setattr(Session, "batch_of", batch_of)
    return seen


def bits_of(value):
    if isinstance(value, fl.Ragged | list):
        return [bits_of(each) for each in value]
    if not isinstance(value, np.ndarray):
        value = value.cpu().numpy() if isinstance(value, torch.Tensor) else value.get()
    return value.dtype, value.shape, value.tobytes()


def epoch_of(loader):
    return [{name: bits_of(value) for name, value in batch.items()} for batch in loader]


@pytest.mark.usefixtures("torch_card")
@pytest.mark.parametrize("kind", [fl.Loader, DataLoader])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_the_card_gives_what_the_worker_would(load, tmp_path, on_wire, kind, case):
    steps, options, sends_levels = CASES[case]
    files = {f"a/{n}.jpg": encode(picture(n, 30 + n, 20 + n % 3)) for n in range(9)}
    if "on_error" in options:  # The first is also repeated, to pad the last step.
        files |= {"a/0.jpg": b"bad", "a/5.jpg": b"bad"}
    arguments = write_files(tmp_path, files), 4, steps, kind
    ours = epoch_of(load(*arguments, shuffle=False, device="cuda", **options))
    assert (on_wire == {"uint8"}) == sends_levels
    assert ours == epoch_of(load(*arguments, shuffle=False, **options))


@pytest.mark.usefixtures("torch_card")
def test_the_values_are_those_of_torchvision(load):
    from torchvision.transforms import functional

    (ours,) = load(9, 9, [CROP, NORMALIZE], DataLoader, device="cuda")
    (levels,) = load(9, 9, [CROP], DataLoader)
    theirs = functional.normalize(levels["image"].permute(0, 3, 1, 2) / 255, MEAN, STD)
    assert torch.equal(ours["image"].cpu(), theirs)


@pytest.mark.slow
@pytest.mark.parametrize("frames", [[ops.SampleFrames(3, 2), CROP], []])
def test_clips(card, load, tmp_path, on_wire, frames):
    recordings = pytest.importorskip("recordings", reason="it needs the audio and video extras")
    source = recordings.video_folder(tmp_path, [recordings.clip(count) for count in (2, 9)])
    pipeline = fl.Pipeline(source, [*frames, NORMALIZE])
    ours = epoch_of(load(pipeline, 2, device="cuda"))
    assert on_wire == {"uint8"} and ours == epoch_of(load(pipeline, 2))


def test_jobs_that_differ_only_in_their_device_do_not_share_steps(card, load):
    loaders = [load(26, 4, [CROP, NORMALIZE], device=each) for each in ("cuda", "cpu")]
    for _ in range(3):
        for ours, theirs in zip(*loaders, strict=True):
            assert epoch_of([ours]) == epoch_of([theirs])


@pytest.mark.usefixtures("torch_card")
def test_a_collate_fn_that_is_set_late_gets_the_values(load):
    ours, theirs = (load(9, 4, [CROP, NORMALIZE], DataLoader, device=e) for e in ("cuda", "cpu"))
    assert len(ours) == 3
    ours.collate_fn = torch.utils.data.default_collate
    assert epoch_of(ours) == epoch_of(theirs)
