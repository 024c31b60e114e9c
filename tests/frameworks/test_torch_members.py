"""`feedline.torch.DataLoader` in the place of torch's."""

import pickle
import sys

import numpy as np
import pytest
import torch
from torch.utils import data

import feedline as fl
from feedline._frameworks import require
from feedline.torch import DataLoader
from support import run_python

ROWS = data.TensorDataset(torch.arange(22.0).view(11, 2), torch.arange(11))


def ids(batches):
    return [batch["ids"].tolist() for batch in batches]


@pytest.mark.parametrize("drop_last", [False, True])
def test_its_members_are_those_of_torchs(load, drop_last):
    usual = {"drop_last": drop_last, "num_workers": 2, "persistent_workers": True, "timeout": 0}
    ours, theirs = load(11, 4, kind=DataLoader, **usual), data.DataLoader(ROWS, 4, **usual)

    def members(each):
        sized = each, each.dataset, each.sampler, each.batch_sampler
        return *map(len, sized), each.batch_size, each.drop_last, each.batch_sampler.batch_size

    assert isinstance(ours, data.DataLoader) and members(ours) == members(theirs)


def test_its_size_and_classes_need_no_rank_and_it_can_be_sent_to_one(load, monkeypatch):
    loader = load(11, 2, kind=DataLoader, fields=["ids"], shuffle=False)
    assert (len(loader.dataset), loader.classes) == (11, load(11, 2).classes)
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "3")
    with pickle.loads(pickle.dumps(loader)) as twin:
        assert (ids(twin), len(twin.sampler)) == ([[1, 4], [7, 10]], 4)
        with pytest.raises(fl.SpecError, match="cannot be pickled"):
            pickle.dumps(twin)


def test_collate_fn_gets_a_list_of_samples(load, tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"t": "é", "n": [1, 2]}\n{"t": "", "n": [3]}')
    pipeline, options = fl.Pipeline(fl.sources.Table(path)), {"shuffle": False, "collate_fn": list}
    ((one, other),) = load(pipeline, 2, kind=DataLoader, **options)
    assert (one["t"], one["n"].tolist(), other["t"], other["n"].tolist()) == ("é", [1, 2], "", [3])
    fields = {"fields": ["ids", "weight"], "as_tuple": True}
    assert list(load(pipeline, 2, kind=DataLoader, **options, **fields)) == [[(0, 1), (1, 1)]]


def test_a_loop_may_go_on_after_the_sampler_is_given_the_next_epoch(load):
    loader, plain = (load(11, 2, kind=DataLoader, fields=["ids"]) for _ in range(2))
    batches = iter(loader)
    first = next(batches)
    loader.sampler.set_epoch(1), loader.sampler.set_epoch(2)
    assert ids([first, *batches]) == ids(plain)


@pytest.mark.slow
def test_the_swap_is_one_line():
    nested = [
        {"a": (np.float64(n), torch.ones(2) * n), "name": f"n{n}", "f": n / 3} for n in range(5)
    ]
    for rows, options in [
        (ROWS, {"batch_size": 4, "pin_memory": False}),
        (ROWS, {"sampler": [7, 2, 2]}),
        (ROWS, {"batch_sampler": data.BatchSampler(data.SequentialSampler(ROWS), 3, True)}),
        (ROWS, {"sampler": data.SequentialSampler(range(5))}),
        (nested, {"batch_size": 2}),
        (nested, {"batch_size": 3, "collate_fn": tuple}),
    ]:
        with DataLoader(rows, **options) as loader:
            assert repr(list(loader)) == repr(list(data.DataLoader(rows, **options)))


def test_a_users_distributed_sampler_gives_the_rank_and_the_epoch(load):
    sampler = data.DistributedSampler(ROWS, 2, 1, seed=5)
    loader = load(11, 2, kind=DataLoader, fields=["ids"], sampler=sampler)
    plain = load(11, 2, kind=DataLoader, fields=["ids"], rank=1, world_size=2, seed=5)
    sampler.set_epoch(3), plain.set_epoch(3)
    assert ids(loader) == ids(plain)


def test_a_distributed_samplers_drop_last_evens_the_ranks(load):
    def made(ranks, rank):
        sampler = data.DistributedSampler(ROWS, ranks, rank, False, drop_last=True)
        ours = load(11, 2, kind=DataLoader, fields=["ids"], sampler=sampler)
        return ours, data.DataLoader(range(11), 2, sampler=sampler)

    for ours, theirs in made(3, 0), made(3, 2), made(5, 0):
        assert ids(ours) == [each.tolist() for each in theirs]
        lengths = [(len(e), len(e.sampler), len(e.batch_sampler)) for e in (ours, theirs)]
        assert lengths[0] == lengths[1]
    (before, _), (after, _) = made(3, 0), made(2, 1)
    next(iter(before))
    after.load_state_dict(before.state_dict())
    assert ids(after) == [[7, 9]]


@pytest.mark.parametrize("last_batch", ["partial", "pad"])
@pytest.mark.parametrize("size", [2, 13])
def test_blocked_ranks_have_the_step_in_order(ranks, load, last_batch, size):
    options = {"last_batch": last_batch, "sharding": "blocked"}
    steps = zip(*ranks(2, size, 3, **options), strict=True)
    seen = [n for step in steps for batch in step for n in batch.ids[batch.valid]]
    assert seen == next(iter(load(size, size))).ids.tolist()


def test_a_missing_or_old_framework_names_the_extra(monkeypatch):
    with pytest.raises(ImportError, match=r'torch 99.1 or later, not .*"feedline\[torch\]"'):
        require("torch", "99.1", "torch")
    for module, framework in [("jax", "jax"), ("huggingface", "accelerate"), ("gluon", "mxnet")]:
        monkeypatch.setitem(sys.modules, framework, None)
        monkeypatch.delitem(sys.modules, f"feedline.{module}", raising=False)
        with pytest.raises(ImportError, match=f"needs {framework} .* extra"):
            __import__(f"feedline.{module}")


def test_importing_feedline_imports_no_framework():
    loaded = run_python("import sys, feedline; print(*sys.modules)").stdout.split()
    assert not {"torch", "jax", "mxnet", "accelerate", "transformers", "keras"} & set(loaded)


@pytest.mark.slow
def test_each_new_loader_of_a_data_set_has_an_order_that_torchs_seed_decides():
    def order():
        with DataLoader(ROWS, 11, True) as loader:
            return next(iter(loader))[1].tolist()

    torch.manual_seed(1)
    first, second = order(), order()
    torch.manual_seed(1)
    assert order() == first != second


def test_a_change_after_it_is_made_is_followed_or_refused(load):
    loader = load(11, 2, kind=DataLoader, sampler=(chosen := [3, 1, 2]))
    loader.collate_fn = len
    assert list(loader) == [2, 1]
    with pytest.raises(fl.SpecError, match="another Pipeline"):
        loader.dataset.transform = None
    chosen.pop()
    assert (list(loader), loader.epoch) == ([2], 2)


class Shifted:
    def __init__(self, path):
        self.values, self.shift, self.path = torch.arange(6), 0, path

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.values[index] + self.shift + int(self.path.read_text())


@pytest.mark.slow
def test_a_data_set_that_changes_between_epochs_gives_what_it_does_under_torch(tmp_path):
    (path := tmp_path / "offset").write_text("0")
    with DataLoader(rows := Shifted(path), 2) as loader:
        theirs, sessions = data.DataLoader(rows, 2), set()
        for change in [
            lambda: None,
            lambda: path.write_text("100"),
            lambda: setattr(loader.dataset, "shift", 10),
            lambda: setattr(rows, "values", torch.arange(9)),
        ]:
            change()
            assert (len(loader), repr(list(loader))) == (len(theirs), repr(list(theirs)))
            sessions.add(loader._session)
        assert (loader.epoch, loader.dataset.shift, len(sessions)) == (4, 10, 3)
        # While it stays the same, so do the processes that have loaded it.
        links = loader._session._fetcher.links()
        assert (len(list(loader)), loader._session._fetcher.links()) == (5, links)


def test_listed_ids_are_a_ranks_own(load, monkeypatch):
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "2")
    assert list(load(11, 2, kind=DataLoader, sampler=[3, 1, 2], collate_fn=len)) == [2, 1]


def test_a_users_sampler_may_name_the_epoch_that_a_preview_has_ended(load):
    sampler = data.DistributedSampler(ROWS, 1, 0)
    loader, plain = (
        load(11, 2, kind=DataLoader, fields=["ids"], sampler=s) for s in (sampler, None)
    )
    list(zip(range(3), loader, strict=False))
    sampler.set_epoch(0)
    assert [ids(loader), ids(loader)] == [ids(plain), ids(plain)]


def test_naming_a_checkpoints_epoch_keeps_its_place_however_the_sampler_was_used(load):
    one, other = (load(11, 4, kind=DataLoader, fields=["ids"]) for _ in range(2))
    one.sampler.set_epoch(0)
    list(one), list(one), next(rest := iter(one))
    other.load_state_dict(one.state_dict())
    other.sampler.set_epoch(other.epoch)
    assert ids(other) == ids(rest)
