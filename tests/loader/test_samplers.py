"""A user's sampler chooses the ids, on a shared service."""

import itertools
import json
import random
import secrets

import numpy as np
import pytest

import feedline as fl
from support import summary

SIZE = 26
# More steps than are ever drawn ahead.
LONG = 1500


def ids(batches):
    return [batch.ids.tolist() for batch in batches]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


class Drawn:
    """It draws as it goes, from a generator of its own or from a global one."""

    def __init__(self, generator=None, steps=LONG):
        self.generator, self.steps = generator, steps

    def __iter__(self):
        for step in range(self.steps):
            generator = self.generator or np.random
            yield [int(generator.random() * SIZE) for _ in range(1 + step % 3)]


class ByEpoch:
    def __init__(self, rank=0):
        self.rank, self.epoch = rank, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(np.random.default_rng(self.epoch).permutation(SIZE)[self.rank :: 2, None])


class Counting:
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(np.random.default_rng(self.passes).integers(SIZE, size=(9, 2)))


class Carrying:
    """What does not fill an epoch's last batch begins the next epoch."""

    def __init__(self):
        self.left = []

    def __iter__(self):
        ids, self.left = [*self.left, *range(17)], []
        yield from (ids[first : first + 3] for first in range(0, len(ids) - 2, 3))
        self.left = ids[len(ids) // 3 * 3 :]


class Secret:
    def __iter__(self):
        return ([secrets.randbelow(SIZE) for _ in range(3)] for _ in range(9))


class Stateful:
    """Nothing but its own state can give its ids again."""

    def __init__(self, steps, rewinds):
        self._left, self._steps, self._rewinds = None, steps, rewinds

    def __iter__(self):
        if self._left is None or (self._rewinds and not self._left):
            self._left = [[secrets.randbelow(SIZE)] for _ in range(self._steps)]
        while self._left:
            yield self._left.pop()
        self._left = None

    def state_dict(self):
        return {"left": self._left}

    def load_state_dict(self, state):
        self._left = state["left"]


class KnowsItsSeed:
    """Its state says how its epoch began, and not how far it has come."""

    def __init__(self):
        self._seed = None

    def __iter__(self):
        self._seed = self._seed or secrets.token_hex()
        return iter(Drawn(random.Random(self._seed)))

    def state_dict(self):
        return {"seed": self._seed}

    def load_state_dict(self, state):
        self._seed = state["seed"]


@pytest.fixture
def numbers(load, tmp_path):
    (path := tmp_path / "rows.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(SIZE)))
    return lambda *given, **named: load(fl.Pipeline(fl.sources.Table(path)), *given, **named)


@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_the_batches_are_the_samplers(load, transport):
    batches = [[3, 1, 2], np.array([25]), (), range(4, 9)]
    loader = load(SIZE, ops=[fl.ops.CenterCrop(8)], batch_sampler=batches, transport=transport)
    (whole,) = load(SIZE, SIZE, [fl.ops.CenterCrop(8)], shuffle=False)
    assert len(loader) == 4
    for epoch in range(2):
        for step, (batch, own) in enumerate(zip(loader, batches, strict=True)):
            assert (batch.epoch, batch.step, batch.ids.tolist()) == (epoch, step, list(own))
            assert np.array_equal(batch["image"], whole["image"][list(own)])
            assert batch.weight == bool(len(own))
    assert loader.origins(batch) == loader.origins(whole)[4:9]


def test_an_id_that_comes_again_has_new_draws_on_any_rank(ranks):
    loaders = ranks(2, SIZE, batch_sampler=[[5, 5], [5]])
    images = [each.tobytes() for loader in loaders * 2 for b in loader for each in b["image"]]
    assert len(set(images)) == len(images) == 12


@pytest.mark.parametrize(
    ("last_batch", "expected"),
    [("partial", [[7, 7], [2]]), ("pad", [[7, 7], [2, 7]]), ("drop", [[7, 7]])],
)
def test_a_sampler_of_ids_takes_a_batch_size(numbers, last_batch, expected):
    loader = numbers(2, sampler=[7, 7, 2], last_batch=last_batch)
    assert (ids(batches := list(loader)), len(loader)) == (expected, len(expected))
    assert sum(each.valid.sum() for each in batches) == (2 if last_batch == "drop" else 3)


def test_an_epoch_ends_with_its_sampler_whatever_length_that_states(numbers):
    lying = type("Lying", (Drawn,), {"__len__": lambda _: 2})(random.Random(0), 5)
    assert len(list(numbers(batch_sampler=lying))) == 5
    with pytest.raises(TypeError):
        len(numbers(batch_sampler=Drawn()))


def test_a_list_that_is_filled_again_is_copied(numbers):
    def refilled(batch):
        for batch[0] in range(3):
            yield batch

    assert ids(numbers(batch_sampler=refilled([0]))) == [[0], [1], [2]]


def test_an_endless_iterator_loses_nothing_to_a_peek_a_break_or_a_checkpoint(numbers):
    def endless():
        return numbers(batch_sampler=([n % SIZE] for n in itertools.count()))

    loader, resumed = endless(), endless()
    next(iter(loader))
    assert [ids(itertools.islice(loader, 3)) for _ in range(2)] == [
        [[0], [1], [2]],
        [[3], [4], [5]],
    ]
    resumed.load_state_dict(saved(loader))
    assert ids(itertools.islice(resumed, 2)) == [[6], [7]]


def test_an_iterator_that_is_used_up_is_an_error(numbers):
    loader = numbers(2, sampler=iter([1, 2, 3]))
    assert ids(loader) == [[1, 2], [3]]
    with pytest.raises(fl.SpecError, match="used up"):
        list(loader)


SAMPLERS = {
    "numpy's generator": lambda: Drawn(np.random.default_rng(1)),
    "a RandomState": lambda: Drawn(np.random.RandomState(1), 9),
    "Python's generator": lambda: Drawn(random.Random(1), 9),
    "the global generator": Drawn,
    "an epoch": ByEpoch,
    "a count of passes": Counting,
    "ids that are carried over": Carrying,
}


@pytest.mark.parametrize("stop", [4, None])
@pytest.mark.parametrize("name", SAMPLERS)
def test_a_checkpoint_resumes_with_the_next_batch_and_the_next_epoch(numbers, name, stop):
    def rest(batches, loader):
        left = ids(batches) if stop else []
        loader.set_epoch(2)
        return left, ids(itertools.islice(loader, 5))

    np.random.seed(0)
    loader = numbers(batch_sampler=SAMPLERS[name]())
    loader.set_epoch(1)
    batches = iter(loader)
    list(itertools.islice(batches, stop))
    state = saved(loader)
    expected = rest(batches, loader)
    np.random.seed(9)
    resumed = numbers(batch_sampler=SAMPLERS[name]())
    resumed.load_state_dict(state)
    assert rest(resumed, resumed) == expected


def test_a_sampler_of_ids_resumes_at_another_batch_size_with_the_same_draws(load):
    def images(batches):
        return [each.tobytes() for batch in batches for each in batch["image"]]

    loader, resumed = (load(SIZE, size, sampler=[3, 3, 4, 9, 1, 1, 0]) for size in (2, 3))
    next(batches := iter(loader))
    resumed.load_state_dict(saved(loader))
    assert summary(next(iter(resumed))) == summary(next(iter(resumed)))
    assert images(resumed) == images(batches)


@pytest.mark.parametrize(("steps", "stop"), [(LONG, 3), (9, 3), (9, 9)])
@pytest.mark.parametrize("rewinds", [False, True])
def test_a_sampler_may_have_a_state_of_its_own(numbers, steps, stop, rewinds):
    loader, resumed, again = (numbers(batch_sampler=Stateful(steps, rewinds)) for _ in range(3))
    list(itertools.islice(batches := iter(loader), stop))
    resumed.load_state_dict(saved(loader))
    if stop < steps:
        assert ids(itertools.islice(resumed, 2)) == ids(itertools.islice(batches, 2))
        again.load_state_dict(saved(resumed))
        assert ids(again) == ids(batches)
    assert len(list(itertools.islice(resumed, 9))) == 9


def test_a_state_that_holds_no_place_repeats_no_batch(numbers):
    loader, resumed = (numbers(batch_sampler=KnowsItsSeed()) for _ in range(2))
    list(itertools.islice(batches := iter(loader), 3))
    resumed.load_state_dict(saved(loader))
    assert ids(resumed) == ids(batches)


def test_what_cannot_be_resumed_is_refused_and_changes_nothing(numbers):
    def refused(saver, loader, words):
        list(itertools.islice(saver, 3))
        state, before = saved(saver), np.random.get_state()[1].copy()
        with pytest.raises(fl.StateError, match=words):
            loader.load_state_dict(state)
        assert np.array_equal(np.random.get_state()[1], before)
        assert next(iter(loader)).step == 0

    secret, drawn = ({"batch_sampler": each} for each in (Secret(), Drawn(steps=9)))
    refused(numbers(**secret), numbers(**secret), "does not give the ids again")
    refused(numbers(**drawn), numbers(**drawn, rank=1, world_size=2), "rank 0's own")
    refused(numbers(**drawn), numbers(2, sampler=[1]), "from a batch_sampler")
    refused(numbers(**drawn), numbers(2), "had a sampler")
    refused(numbers(2), numbers(**drawn), "had none")


def test_one_ranks_state_serves_all_if_only_the_epoch_decides(numbers):
    first, second, resumed = (
        numbers(batch_sampler=ByEpoch(rank), rank=rank, world_size=2) for rank in (0, 1, 1)
    )
    first.set_epoch(4, 3), second.set_epoch(4)
    resumed.load_state_dict(saved(first))
    assert ids(resumed) == ids(second)[3:]


def test_skip_and_stream_go_over_epochs(numbers):
    loader, plain = (numbers(batch_sampler=Counting()) for _ in range(2))
    loader.skip(20)
    assert (loader.epoch, ids(loader)) == (2, ids(itertools.islice(plain.stream(), 20, 27)))


def test_a_skipped_sample_shortens_its_batch(load, tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/0.pgm").write_bytes(b"P5 1 1 255 x")
    (tmp_path / "a/1.pgm").write_bytes(b"P5 broken")
    assert ids(load(tmp_path, ops=[], batch_sampler=[[1, 0, 0]], on_error="skip")) == [[0, 0]]


@pytest.mark.parametrize(
    ("wrong", "words"),
    [([SIZE], "id 26"), ([-1], "id -1"), ([1.0], r"gave \[1.0\]"), (3, "lists of ids.* gave 3")],
)
def test_a_wrong_id_is_an_error_at_its_own_step(numbers, wrong, words):
    batches = iter(numbers(batch_sampler=[[0], wrong, [1]]))
    assert ids([next(batches)]) == [[0]]
    for _ in range(2):
        with pytest.raises(fl.SpecError, match=words):
            next(batches)


@pytest.mark.parametrize("option", [{"batch_size": 2}, {"bucket_by": "n"}, {"sampler": [1]}])
def test_what_would_choose_the_samples_too_is_refused(numbers, option):
    with pytest.raises(fl.SpecError, match=next(iter(option))):
        numbers(batch_sampler=[[1]], **option)
