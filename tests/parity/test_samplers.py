"""torch's samplers give the samples that they give under its own loader."""

import io
import itertools

import pytest
import torch
from torch.utils import data

import feedline as fl
from feedline.torch import DataLoader

pytestmark = pytest.mark.slow
SIZE = 26


class Eager:
    """It draws as soon as it is iterated, from the global generator."""

    def __init__(self):
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(torch.randperm(SIZE)[self.epoch :].split(5))


class Reversed(data.DistributedSampler):
    def __iter__(self):
        return reversed([*super().__iter__()])


def weighted(generator):
    return data.WeightedRandomSampler(range(SIZE), 30, generator=generator)


ARGUMENTS = {
    "weighted": lambda g: {"batch_size": 4, "sampler": weighted(g)},
    "dropping": lambda g: {"batch_size": 4, "sampler": weighted(g), "drop_last": True},
    "one generator": lambda g: {"batch_size": 4, "sampler": weighted(g), "generator": g},
    "in batches": lambda g: {"batch_sampler": data.BatchSampler(weighted(g), 7, False)},
    "a subset": lambda g: {"batch_size": 2, "sampler": data.SubsetRandomSampler([9, 4, 7, 20], g)},
    "with replacement": lambda g: {"sampler": data.RandomSampler(range(SIZE), True, 5, g)},
    "eager": lambda _: {"batch_sampler": Eager()},
    "distributed": lambda _: {"batch_size": 4, "sampler": Reversed(range(SIZE), 3, 1)},
}


@pytest.fixture
def ours(load):
    return lambda **options: load(SIZE, kind=DataLoader, fields=["ids"], ops=[], **options)


@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize("name", ARGUMENTS)
def test_three_epochs_and_a_resume(ours, name, is_global):
    def made(kind, seed):
        torch.manual_seed(seed)
        options = ARGUMENTS[name](None if is_global else torch.Generator().manual_seed(seed))
        return kind(**options if "batch_sampler" in options else {"batch_size": 1} | options)

    def epochs(loader, first=0):
        for epoch in range(first, 3):
            for each in loader.sampler, loader.batch_sampler:
                getattr(each, "set_epoch", bool)(epoch)
            yield from (batch["ids"].tolist() for batch in loader)

    rows = [{"ids": n} for n in range(SIZE)]
    expected = list(epochs(theirs := made(lambda **o: data.DataLoader(rows, **o), 0)))
    if name != "eager":
        assert len(made(ours, 0)) == len(theirs)
    stop = len(expected) // 3 + 1
    before = list(itertools.islice(epochs(loader := made(ours, 0)), stop))
    torch.save(loader.state_dict(), file := io.BytesIO())
    (resumed := made(ours, 5)).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert before + list(epochs(resumed, 1)) == expected


def test_the_loaders_sampler_stands_for_the_users(ours):
    loader = ours(batch_size=4, sampler=(sampler := weighted(None)))
    loader.sampler.weights = torch.eye(SIZE)[3]
    assert (loader.sampler.num_samples, len(loader.sampler), {*sampler}) == (30, 30, {3})
    assert {n for batch in loader for n in batch["ids"].tolist()} == {3}
    assert list(loader.batch_sampler)[-2:] == [[3] * 4, [3] * 2]


def test_a_checkpoint_of_a_list_in_feedlines_order_goes_on(load, folder, ours):
    chosen = [9, 4, 7, 20, 2]
    selected = fl.Pipeline(fl.sources.ImageFolder(folder(SIZE)).select(chosen))
    next(batches := iter(earlier := load(selected, 2, seed=3)))
    loader = ours(batch_size=2, sampler=data.SubsetRandomSampler(chosen))
    loader.load_state_dict(earlier.state_dict())
    assert [each["ids"].tolist() for each in loader] == [each.ids.tolist() for each in batches]


def test_samples_that_a_sampler_holds_out_do_not_come_by_another_way(ours, load):
    with pytest.raises(fl.SpecError, match=r"take\(5\)"):
        list(ours(batch_size=2, sampler=data.RandomSampler(range(5))))
    with pytest.raises(fl.SpecError, match="ignore_sampler"):
        load(SIZE, 2, [fl.ops.RandomApply([fl.ops.Mosaic(8)])], sampler=[1, 2])
    (batch,) = load(SIZE, 2, [fl.ops.Mosaic(8, ignore_sampler=True)], sampler=[1, 1])
    assert (batch["image"][0] != batch["image"][1]).any()


def test_a_sampler_with_shuffle_is_refused_as_in_torch(ours):
    with pytest.raises(fl.SpecError, match="leave out shuffle"):
        ours(batch_size=2, sampler=weighted(None), shuffle=True)
