import itertools

import pytest
import torch

import feedline as fl
from feedline.torch import DataLoader


def test_tensors_equal_the_loaders_arrays(load):
    for tensors, batch in zip(load(9, 4, kind=DataLoader), load(9, 4), strict=True):
        assert list(tensors) == ["image", "label"]
        assert all(torch.equal(tensors[name], torch.from_numpy(batch[name])) for name in batch)


def test_a_ragged_field_is_a_list_of_views_that_outlive_the_loader(load):
    loader = load(9, 4, [], kind=DataLoader)
    images = next(iter(loader))["image"]
    assert images[1].data_ptr() == images[0].data_ptr() + images[0].numel()
    for _ in range(20):
        list(loader)
    loader.close()
    for image, array in zip(images, next(iter(load(9, 4, [])))["image"], strict=True):
        assert torch.equal(image, torch.from_numpy(array))


@pytest.mark.parametrize("fields", [{"y": "label", "w": "weight"}, {"label": "y", "weight": "w"}])
def test_fields_choose_order_and_rename(load, fields):
    batch = next(iter(load(9, 4, kind=DataLoader, shuffle=False, fields=fields)))
    assert [(name, each.tolist()) for name, each in batch.items()] == [
        ("y", [0, 0, 0, 1]),
        ("w", 1),
    ]


def test_an_unknown_field_lists_the_known(load):
    with pytest.raises(fl.SpecError, match="'lable', but the pipeline has image, label"):
        next(iter(load(9, 4, kind=DataLoader, fields=["lable"])))


def test_the_sampler_sets_the_epoch_and_a_state_resumes(load):
    one, other = (load(26, 4, kind=DataLoader, fields=["ids"]) for _ in range(2))
    one.sampler.set_epoch(3)
    batches = iter(one)
    list(itertools.islice(batches, 2))
    other.load_state_dict(one.state_dict())
    other.sampler.set_epoch(3)
    assert [b["ids"].tolist() for b in other] == [b["ids"].tolist() for b in batches]
    assert other.epoch == 4


def test_a_column_named_weight_is_ambiguous_and_either_can_be_had(load, tmp_path):
    (tmp_path / "a.csv").write_text("weight,x\n70,1\n80,2\n")
    pipeline, options = fl.Pipeline(fl.sources.Table(tmp_path / "a.csv")), {"shuffle": False}
    with pytest.raises(fl.SpecError, match=r"'field\.weight' or 'batch\.weight'"):
        list(load(pipeline, 2, kind=DataLoader, fields=["weight"], **options))
    fields = {"kg": "field.weight", "share": "batch.weight"}
    (batch,) = load(pipeline, 2, kind=DataLoader, fields=fields, **options)
    assert (batch["kg"].tolist(), batch["share"].item()) == ([70, 80], 1)
