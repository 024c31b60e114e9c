import subprocess
import sys

import numpy as np
import pytest

import feedline as fl
import users_code
from support import coco_file, summary

Dataset, ops = fl.sources.Dataset, fl.ops


@pytest.fixture(scope="module", autouse=True)
def _one_private_server():
    with fl.Loader(fl.Pipeline(Dataset("users_code:Numbers", size=1)), 1) as loader:
        len(loader)
        yield


@pytest.fixture
def private(load):
    return lambda source, size, steps=(), **more: load(
        fl.Pipeline(source, steps), size, address=None, **more
    )


@pytest.mark.slow
def test_global_generators_are_seeded_for_each_sample(private):
    def draws(batch_size):
        loader = private(Dataset(users_code.Numbers, size=20), batch_size)
        assert loader.classes == ["even", "odd"]
        return np.concatenate([batch["draws"] for _ in range(2) for batch in loader])

    np.testing.assert_array_equal(draws(3), draws(20))
    assert len(np.unique(draws(3))) == 80


@pytest.mark.slow
def test_a_torchvision_dataset_is_dense_and_reproducible(private, folder):
    source = Dataset("users_code:torchvision_folder", root=folder(9))
    (one,), (again,), (other,) = (
        private(source, 9, shuffle=False, seed=seed) for seed in (0, 0, 1)
    )
    assert (one["image"].shape, one["label"].tolist()) == (
        (9, 3, 8, 8),
        [0, 0, 0, 1, 1, 1, 2, 2, 2],
    )
    assert summary(one) == summary(again) != summary(other)


def test_feedlines_ops_follow_a_dataset_and_surround_a_map(private):
    source, first = Dataset("users_code:pictures", size=6), ops.RandomResizedCrop(12)
    (whole,), (plain,) = private(source, 6), private(source, 6, [first])
    (mapped,) = private(
        source, 6, [first, ops.Map(users_code.invert), ops.RandomFlip(1), ops.Normalize(0, 1)]
    )
    assert whole["image"].shapes[:, 1].tolist() == (20 + whole.ids).tolist()
    expected = (255 - plain["image"][:, :, ::-1]).transpose(0, 3, 1, 2) / 255
    np.testing.assert_allclose(mapped["image"], expected, atol=1e-6)
    assert (mapped["label"].tolist(), len(set(mapped["noise"]))) == (plain.ids.tolist(), 6)


def test_boxes_pass_through_a_map_and_follow_later_ops(private, tmp_path):
    source = coco_file(tmp_path, [[], [(1, 1, 4, 4), (30, 2, 5, 5)]])
    crop = ops.Crop(20, 0, 20, 20)
    (mapped,), (plain,) = (
        private(source, 2, [ops.Map("users_code:same"), crop]),
        private(source, 2, [crop]),
    )
    assert summary(mapped) == summary(plain)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "message"),
    [("raise", r"(?s)Traceback.*users_code.py.*a missing thing"), ("exit", "exit status 3")],
)
def test_a_failure_reaches_the_trainer_with_the_sample(private, how, message):
    source = Dataset("users_code:Numbers", size=100, fails=50, how=how)
    with pytest.raises(fl.SampleError, match=message) as caught:
        list(private(source, 10))
    assert caught.value.sample == "users_code:Numbers[50]"
    rows = [x for batch in private(source, 10, on_error="skip") for x in batch["x"][:, 0].tolist()]
    assert sorted(rows) == [n for n in range(100) if n != 50]


def test_a_mask_follows_the_geometry_or_the_geometry_is_refused(private):
    loader = private(
        Dataset("users_code:Segmented"), 2, [ops.RandomFlip(1)], shuffle=False, padded=True
    )
    (batch,) = loader
    np.testing.assert_array_equal(batch["mask"][1], batch["image"][1, ..., 0])
    assert (batch["mask"][0, :, -1].tolist(), loader.classes) == ([255] * 7, ["a", "b"])
    with pytest.raises(fl.SpecError, match="'masks' cannot follow"):
        len(private(Dataset("users_code:Segmented", stacked=True), 2, [ops.RandomFlip()]))


def test_what_a_last_map_gives_is_delivered_as_it_is(private, tmp_path):
    steps = [ops.Resize((15, 20)), ops.Map("users_code:to_centres"), ops.Normalize(0, 1)]
    (batch,) = private(coco_file(tmp_path, [[(28, 20, 8, 8)]]), 1, steps)
    assert (batch["boxes"][0].tolist(), batch["original_size"].tolist()) == (
        [[16, 12, 4, 4]],
        [[30, 40]],
    )


def test_a_shape_that_varies_unseen_names_the_remedy(private):
    arguments = {"size": 100, "fails": 50, "how": "longer"}
    with pytest.raises(fl.SpecError, match=r"ragged=\['x'\]"):
        list(private(Dataset("users_code:Numbers", **arguments), 10, on_error="skip"))
    (batch,) = private(Dataset("users_code:Numbers", ragged=["x"], **arguments), 100, shuffle=False)
    assert batch["x"][50].tolist() == [50] * 3
    with pytest.raises(fl.SpecError, match="No module named 'nowhere'"):
        len(private(Dataset("nowhere:make"), 1))


def test_a_shared_worker_runs_only_what_it_allows(load):
    assert len(load(fl.Pipeline(Dataset("users_code:Numbers", size=4)), 2)) == 2
    for target in ("users_code_too:Numbers", "users_code:getcwd"):
        with pytest.raises(fl.AccessError, match="--allow-module"):
            len(load(fl.Pipeline(Dataset(target)), 2))


def test_by_default_a_shared_worker_runs_no_code(servers, load):
    with pytest.raises(fl.AccessError, match="--allow-module users_code"):
        len(load(9, 2, [ops.Map("users_code:same")], address=servers.serve().address))


SCRIPT = """
import sys
import albumentations as A
import feedline as fl

transform = A.Compose([A.RandomCrop(10, 10), A.GaussNoise(p=1)])

def augment(sample, rng):
    return sample | transform(image=sample["image"])

if GUARD:
    pipeline = fl.Pipeline(fl.sources.ImageFolder(sys.argv[1]), [fl.ops.Map(augment)])
    for size in (2, 9):
        with fl.Loader(pipeline, size) as loader:
            print([int(i.sum()) for _ in range(2) for batch in loader for i in batch["image"]])
"""


@pytest.mark.slow
def test_albumentations_in_the_trainers_own_script(tmp_path, folder):
    def run(guard):
        (tmp_path / "train.py").write_text(SCRIPT.replace("GUARD", guard))
        return subprocess.run(
            [sys.executable, tmp_path / "train.py", folder(9)], capture_output=True, text=True
        )

    first, second = run('__name__ == "__main__"').stdout.splitlines()
    assert first == second and len(set(first.split())) > 15
    assert run("True").stdout.splitlines() == [first, second]
