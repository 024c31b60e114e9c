import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from direct import dataset
from feedline.v1.worker_pb2 import Order
from feedline_server.ordering.budgets import Groups, shared_out
from support import image_folder, shared, text_file, tokenizer_file

ops = fl.ops
LENGTHS = np.random.default_rng(0).geometric(0.08, 600).clip(max=60)


@pytest.fixture
def lines(tmp_path):
    return text_file(tmp_path / "a.txt", LENGTHS)


def ranks_of(load, pipeline, count, budget, **options):
    options |= {"batch_budget": budget, "bucket_by": "tokens", "world_size": count}
    return [load(pipeline, rank=rank, **options) for rank in range(count)]


def ids_of(steps, budget):
    """Of steps that each have a batch from every rank. It checks each on the way."""
    for step in steps:
        assert all(0 < len(b.ids) * b["tokens"].shapes.max() <= budget for b in step)
        assert np.mean([batch.weight for batch in step]) == pytest.approx(1)
    return [n for step in steps for batch in step for n in batch.ids.tolist()]


def epoch_of(ranks):
    return list(zip(*ranks, strict=True))


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.integers(0, 90), min_size=1, max_size=300), st.integers(1, 900), st.booleans())
def test_groups_hold_each_sample_once_within_the_budget(lengths, budget, shuffle):
    groups = Groups(lengths := np.array(lengths), budget)
    ids, sizes = groups.at(Order(shuffle=shuffle), 3, np.arange(groups.count))
    assert sorted(ids) == list(range(len(lengths))) and sizes.min() > 0 and sizes[-1] == sizes.max()
    for own in np.split(lengths[ids], sizes.cumsum()[:-1]):
        assert len(own) * own[own <= budget].max(initial=0) <= budget


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(0, 30))
def test_the_last_groups_reach_every_rank_if_they_can(sizes, more):
    parts = shared_out(np.array(sizes), ranks := len(sizes) + more)
    assert set(np.cumsum(sizes)) <= set(parts.cumsum()) and parts.sum() == sum(sizes)
    assert len(parts) == ranks and np.count_nonzero(parts) == min(ranks, sum(sizes))


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_ranks_take_equal_steps_of_the_same_groups(lines, load, count):
    ranks = ranks_of(load, fl.Pipeline(lines), count, 128)
    alone, first, second = (
        load(fl.Pipeline(lines), batch_budget=128),
        epoch_of(ranks),
        epoch_of(ranks),
    )
    assert len(first) == len(second) == len(ranks[0]) == -(-len(alone) // count)
    assert ids_of(first, 128) == ids_of(epoch_of([alone]), 128) != ids_of(second, 128)
    assert sorted(ids_of(first, 128)) == sorted(ids_of(second, 128)) == list(range(600))
    together = [
        {frozenset(b.ids.tolist()) for step in each for b in step} for each in (first, second)
    ]
    assert len(together[0] & together[1]) < len(together[0]) / 5


@pytest.mark.parametrize("mixes", [False, True])
@pytest.mark.parametrize(
    "sizes", [[(2, 128), (2, 128)], [(2, 128), (5, 128)], [(3, 200), (2, 64), (2, 300), (1, 300)]]
)
def test_a_checkpoint_resumes_at_any_world_size_and_budget(lines, load, sizes, mixes):
    source = (
        fl.sources.Mix([lines.take(100), lines.repeat(2)], [1, 3], size=500) if mixes else lines
    )
    seen, state = [], None
    for number, (count, budget) in enumerate(sizes, 1):
        ranks = ranks_of(load, fl.Pipeline(source), count, budget, seed=number)
        for loader in ranks:
            loader.load_state_dict(state) if state else loader.set_epoch(2)
        steps = zip(*ranks, strict=True)
        seen += ids_of(list(itertools.islice(steps, 4 if number < len(sizes) else None)), budget)
        state = json.loads(json.dumps(ranks[0].state_dict()))
    assert sorted(seen) == list(range(500 if mixes else 600)) and ranks[0].epoch == 3
    assert sorted(ids_of(epoch_of(ranks), budget)) == sorted(seen)


@pytest.mark.slow
def test_a_mixtures_epochs_have_their_own_lengths_and_need_no_coordinator(tmp_path, load, servers):
    source = text_file(tmp_path / "a.txt", [1] * 40 + [30] * 3 + [1] * 5)
    pipeline, coordinator = (
        fl.Pipeline(fl.sources.Mix([source], [1], size=7)),
        servers.coordinator(),
    )
    servers.worker(coordinator, "w")
    loader, counts = load(pipeline, batch_budget=30, address=coordinator.address), []
    for epoch in range(12):
        counts.append(len(loader))
        assert len(steps := epoch_of([loader])) == counts[-1] and len(ids_of(steps, 30)) == 7
        if epoch == 0:
            coordinator.kill()
    assert len(set(counts)) > 1


def test_it_counts_tokens_after_tokenize_truncate_and_pad_to(tmp_path, load, lines):
    steps = [ops.Tokenize(tokenizer_file(tmp_path), eos=0), ops.Truncate(45), ops.PadTo(multiple=8)]
    batches = epoch_of(ranks_of(load, fl.Pipeline(lines, steps), 2, 96))
    assert sorted(ids_of(batches, 96)) == list(range(600))
    assert sum(len(b["tokens"].values) for step in batches for b in step) > 0.9 * 96 * 2 * len(
        batches
    )


def test_a_datasets_lengths_are_found_by_running_it(tmp_path, load):
    source = dataset(tmp_path, [{"tokens": np.arange(n)} for n in LENGTHS[:99]])
    assert sorted(ids_of(epoch_of(ranks_of(load, fl.Pipeline(source), 2, 99)), 99)) == list(
        range(99)
    )


@pytest.mark.parametrize("budget", [1024, 4096])
def test_most_of_the_budget_is_real_tokens_on_wikitext(load, budget):
    pipeline = fl.Pipeline(fl.sources.TextLines(shared("text/wikitext2_test_sentences.txt")))
    steps = epoch_of(ranks_of(load, pipeline, 4, budget, address=None))
    assert sum(len(b["tokens"].values) for step in steps for b in step) > 0.8 * 4 * budget * len(
        steps
    )


def test_a_sample_over_the_budget_is_bad(tmp_path, load):
    pipeline = fl.Pipeline(text_file(tmp_path / "a.txt", [3, 4, 11, 5, 10]))
    with pytest.raises(fl.SampleError, match=r"line 3.*11, over the batch_budget of 10.*Truncate"):
        list(load(pipeline, batch_budget=10))
    loader = load(pipeline, batch_budget=10, on_error="skip", last_batch="pad")
    assert sorted(n for batch in loader for n in batch.ids) == [0, 1, 3, 4]
    assert loader.stats()["skipped"] == 1


def test_too_few_samples_for_the_last_step_are_warned_of(tmp_path, load):
    ranks = ranks_of(load, fl.Pipeline(text_file(tmp_path / "a.txt", [9] * 3)), 2, 10)
    with pytest.warns(UserWarning, match="empty batch"):
        assert sorted(len(b.ids) for step in epoch_of(ranks) for b in step) == [0, 1, 1, 1]


def test_a_state_of_other_groups_is_refused_in_mid_epoch_only(lines, load):
    loaders = [
        load(fl.Pipeline(lines), batch_budget=128),
        load(fl.Pipeline(lines, [ops.Truncate(9)]), batch_budget=128),
        load(fl.Pipeline(lines), 8),
    ]
    for one, other in itertools.permutations(loaders, 2):
        one.set_epoch(4)
        other.load_state_dict(one.state_dict())
        assert other.epoch == 4
        next(iter(one))
        with pytest.raises(fl.StateError, match="set_epoch"):
            other.load_state_dict(one.state_dict())


def test_the_torch_loader_takes_a_budget(lines, server):
    pytest.importorskip("torch")
    from feedline.torch import DataLoader

    with DataLoader(lines, batch_budget=128, padded=True, address=server.address) as loader:
        shapes = [batch["tokens"].shape for batch in loader]
        assert (len(shapes), loader.batch_size, len(loader.dataset)) == (len(loader), None, 600)
    assert max(map(np.prod, shapes)) <= 128


@pytest.mark.parametrize(
    ("steps", "options", "message"),
    [
        ([], {"batch_size": 4}, "either batch_size"),
        ([], {"batch_budget": 0}, "batch_budget"),
        ([], {"shuffle_block": 4}, "takes no shuffle_block"),
        ([], {"bucket_by": "words"}, "bucket_by='words' to be a list"),
        ([ops.PadTo(60)], {}, "whose length varies"),
        ([ops.Map("users_code:same")], {}, "a Map gives 'tokens'"),
    ],
)
def test_a_mistake_is_named(lines, load, steps, options, message):
    with pytest.raises(fl.SpecError, match=message):
        len(load(fl.Pipeline(lines, steps), **{"batch_budget": 64} | options))


def test_images_have_no_budget(tmp_path, load):
    pipeline = fl.Pipeline(fl.sources.ImageFolder(image_folder(tmp_path, 3)))
    with pytest.raises(fl.SpecError, match="such as tokens"):
        len(load(pipeline, batch_budget=9999, bucket_by="image"))


def test_samples_over_the_budget_are_raised_at_once_or_spread_over_the_batches(tmp_path, load):
    pipeline = fl.Pipeline(text_file(tmp_path / "a.txt", [99] * 20 + [10] * 4000))
    with pytest.raises(fl.SampleError, match=r"line 1.*are 99, over the batch_budget of 50"):
        len(load(pipeline, batch_budget=50))
    ranks = ranks_of(load, pipeline, 4, 50, on_error="skip")
    assert sorted(ids_of_all := [n for s in epoch_of(ranks) for b in s for n in b.ids])[0] == 20
    assert len(ids_of_all) == 4000 and all(each.stats()["skipped"] for each in ranks)


def test_a_null_text_is_raised_as_the_tokens_are_counted(tmp_path, load):
    (path := tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"text": null}\n')
    pipeline = fl.Pipeline(fl.sources.Table(path), [ops.Tokenize(tokenizer_file(tmp_path))])
    with pytest.raises(fl.SampleError, match=r"line 2.*null"):
        len(load(pipeline, batch_budget=50))
