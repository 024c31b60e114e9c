import itertools
import json

import numpy as np
import pytest

import feedline as fl
from support import (
    AUGMENT,
    encode,
    forever,
    ids_of,
    picture,
    record,
    run_python,
    summary,
    write_files,
)


def flat(batches):
    return [sample for batch in batches for sample in batch.ids[batch.valid].tolist()]


def global_batches(loaders, steps=None):
    """Each step's samples, with their pixels."""
    return [
        {
            i: image.tobytes()
            for b in step
            for i, image in zip(b.ids.tolist(), b["image"], strict=True)
        }
        for step in itertools.islice(zip(*loaders, strict=True), steps)
    ]


def test_a_batch_has_its_fields_and_labels(load):
    loader = load(9, 4, shuffle=False)
    batch = next(iter(loader))
    assert (list(batch), loader.classes) == (["image", "label"], ["c0", "c1", "c2"])
    assert (batch["image"].shape, batch["image"].dtype) == ((4, 16, 16, 3), np.uint8)
    assert (batch["label"].tolist(), batch["label"].dtype) == ([0, 0, 0, 1], np.int64)
    assert (batch.ids.tolist(), batch.epoch, batch.step, batch.weight) == ([0, 1, 2, 3], 0, 0, 1)


@pytest.mark.parametrize(
    ("policy", "sizes"), [("partial", [2, 2, 2, 1]), ("pad", [2] * 4), ("drop", [2] * 3)]
)
def test_len_is_the_number_of_batches(load, policy, sizes):
    loader = load(7, 2, last_batch=policy)
    assert [len(batch.ids) for batch in loader] == sizes
    assert len(loader) == len(sizes)


def test_26_samples_on_4_ranks_leave_no_batch_empty(ranks):
    sizes = [[len(batch.ids) for batch in loader] for loader in ranks(4, 26, 6)]
    assert sizes == [[4, 3], [3, 4], [3, 3], [3, 3]]


@pytest.mark.parametrize("policy", ["partial", "pad"])
def test_validation_sees_each_sample_once_and_weights_give_the_global_mean(ranks, policy):
    steps = list(zip(*ranks(2, 5, 4, shuffle=False, last_batch=policy), strict=True))
    assert sorted(flat(itertools.chain(*steps))) == list(range(5))
    for step in steps:
        assert policy == "partial" or [len(batch.ids) for batch in step] == [4, 4]
        mean = np.mean([batch.ids[batch.valid].mean() * batch.weight for batch in step])
        assert mean == pytest.approx(np.mean(flat(step)))


@pytest.mark.parametrize("ops", [AUGMENT, []])
def test_too_few_samples_give_a_warning_and_empty_batches(load, ops):
    with pytest.warns(UserWarning, match="empty"):
        (batch,) = load(2, 1, ops, rank=2, world_size=3)
    assert (len(batch["image"]), batch["label"].shape, batch.weight) == (0, (0,), 0)


def test_drop_with_no_step_left_is_an_error(load):
    with pytest.raises(fl.SpecError, match="leaves no step"):
        len(load(5, 8, last_batch="drop"))


def test_contiguous_shards_are_runs(ranks):
    loaders = ranks(3, 26, 4, shuffle=False, sharding="contiguous")
    assert [flat(each) for each in loaders] == [[*range(9)], [*range(9, 18)], [*range(18, 26)]]


def test_the_global_batches_do_not_depend_on_the_ranks_or_the_transport(ranks):
    alone = global_batches(ranks(1, 26, global_batch_size=7))
    assert (
        global_batches(ranks(3, 26, global_batch_size=7, num_shards=6, transport="grpc")) == alone
    )


def test_unequal_records_give_equal_steps(ranks, tmp_path):
    images = [encode(picture(n, *[(8, 8), (900, 900)][n == 0])) for n in range(9)]
    (tmp_path / "a.rec").write_bytes(b"".join(map(record, images)))
    loaders = ranks(2, fl.Pipeline(fl.sources.RecordIO(tmp_path / "a.rec")), 2)
    assert [len(list(loader)) for loader in loaders] == [3, 3]


def test_a_rank_runs_on_when_the_other_never_connects(load):
    loader = load(26, 4, rank=1, world_size=2, job="lonely")
    assert [len(flat(loader)) for _ in range(3)] == [13, 13, 13]


def test_one_image_gets_a_fresh_crop_each_time_and_the_same_on_a_rerun(load, tmp_path):
    write_files(tmp_path, {f"a/{n}.jpg": encode(picture(0, 200, 150)) for n in range(8)})

    def crops():
        loader = load(tmp_path, 4)
        return [image.tobytes() for _ in range(2) for batch in loader for image in batch["image"]]

    assert len(set(crops())) == 16
    assert crops() == crops()


def test_taking_the_last_batch_finishes_the_epoch(load):
    a, b = load(7, 2), load(7, 2, seed=1)
    assert [next(itertools.islice(a, 3, 4)).epoch for _ in range(3)] == [0, 1, 2]
    assert [list(zip(a, b, strict=False))[-1][1].epoch for _ in range(3)] == [0, 1, 2]


def test_a_peek_or_two_are_harmless_and_more_go_on_to_new_epochs(load):
    loader, plain = load(26, 4), load(26, 4)
    for peeks in (1, 2, 2):
        assert {next(iter(loader)).epoch for _ in range(peeks)} == {plain.epoch}
        assert ids_of(loader) == ids_of(plain)
    assert [next(iter(loader)).epoch for _ in range(6)] == [3, 3, 3, 4, 5, 6]
    assert sorted(flat(loader)) == list(range(26))


def test_a_peek_is_harmless_when_an_epoch_is_one_step(load):
    a, b = load(7, 8), load(7, 8)
    assert [next(iter(b)).epoch for _ in range(2)] == [0, 0]
    epochs = [(x.epoch, y.epoch) for _ in range(3) for x, y in zip(a, b, strict=False)]
    assert epochs == [(0, 0), (1, 1), (2, 2)]
    assert [next(iter(a)).epoch for _ in range(5)] == [3, 3, 3, 4, 5]
    next(iter(b)), b.set_epoch(4)
    assert [batch.epoch for batch in b] == [4]


@pytest.mark.parametrize("names_the_epoch", [False, True])
@pytest.mark.parametrize("peeks", [0, 1, 2])
def test_a_peek_keeps_the_only_batch_left_of_a_resumed_epoch(load, peeks, names_the_epoch):
    plain, resumed = load(7, 2), load(7, 2)
    next(itertools.islice(batches := iter(plain), 2, 3))
    resumed.load_state_dict(plain.state_dict())
    last = ids_of(batches)
    assert ids_of(next(iter(resumed)) for _ in range(peeks)) == last * peeks
    if names_the_epoch:
        resumed.set_epoch(0)
    assert ids_of(resumed) == last
    assert ids_of(resumed) == ids_of(plain)
    resumed.set_epoch(0)
    assert len(list(resumed)) == 4


def test_a_resumed_epoch_with_no_step_left_is_no_peek(load):
    before, after = load(7, 2, last_batch="drop"), load(7, 4, last_batch="drop")
    before.set_epoch(0, 2)
    after.load_state_dict(before.state_dict())
    assert [[batch.epoch for batch in after] for _ in range(2)] == [[], [1]]


@pytest.mark.parametrize(
    "loop",
    [
        lambda long: [batch for _, batch in zip(range(2), long, strict=False)],
        lambda long: [batch for batch, _ in zip(long, range(2), strict=False)],
        lambda long: list(itertools.islice(long, 2)),
    ],
)
def test_a_loop_that_is_left_early_is_over(load, loop):
    loader, plain = load(26, 4), load(26, 4)
    assert [ids_of(loop(loader)) for _ in range(3)] == [ids_of(plain)[:2] for _ in range(3)]
    loader.set_epoch(2)
    assert loop(loader)[0].epoch == 2


def test_a_checkpoint_after_a_break_goes_on_in_that_epoch(load):
    before, after = load(26, 4), load(26, 4)
    head = flat(itertools.islice(before, 3))
    after.load_state_dict(before.state_dict())
    assert head + flat(after) == flat(load(26, 4))


@pytest.mark.parametrize("size", [2, 3, 7])
def test_a_step_means_the_same_after_a_resume_at_another_batch_size(load, size):
    before, after = load(34, 5, shuffle=False), load(34, size, shuffle=False)
    before.set_epoch(0, 2)
    after.load_state_dict(before.state_dict())
    for batch in list(after)[::-1]:
        after.set_epoch(0, batch.step)
        assert summary(next(iter(after))) == summary(batch)
    with pytest.raises(fl.SpecError, match=r"from 2 to .* another batch size"):
        after.set_epoch(0, 1)
    after.set_epoch(0)
    after.set_epoch(0, 1)
    assert next(iter(after)).ids[0] == size


@pytest.mark.filterwarnings("error::UserWarning")
def test_streams_go_on_from_the_last_batch_consumed(load):
    expected = list(map(summary, itertools.islice(forever(load(10, 4)), 14)))
    loader = load(10, 4)
    one, other = loader.stream(), loader.stream()
    got = [next(iter(loader)), *itertools.islice(one, 4), next(other), next(one)]
    got += [*itertools.islice(loader.stream(), 1), *loader]
    (resumed := load(10, 4)).load_state_dict(loader.state_dict())
    resumed.set_epoch(2)
    assert list(map(summary, [*got, *itertools.islice(resumed.stream(), 5)])) == expected
    loader.set_epoch(0, 1)
    assert summary(next(one)) == expected[1]


def test_an_iterator_that_was_overtaken_says_so(load):
    loader = load(26, 4)
    old, _ = iter(loader), iter(loader)
    with pytest.raises(fl.FeedlineError, match="out of date"):
        next(old)


def test_an_iterator_that_has_given_nothing_follows_set_epoch(load):
    loader = load(26, 4)
    batches = iter(loader)
    loader.set_epoch(3)
    assert [batch.epoch for batch in batches] == [3] * 7


def test_a_state_from_an_epochs_last_batch_does_not_repeat_that_epoch(load):
    before, after = load(26, 4), load(26, 4)
    list(before)
    after.load_state_dict(before.state_dict())
    lengths = []
    for epoch in (0, 1, 0):
        after.set_epoch(epoch)
        lengths.append(len(list(after)))
    assert lengths == [0, 7, 7]


def test_a_loader_used_before_its_launcher_was_ready_is_an_error(load, monkeypatch):
    len(loader := load(26, 4))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(fl.SpecError, match="before its process had a rank"):
        iter(loader)


def test_set_epoch_jumps(load):
    loader = load(26, 4)
    epochs = [list(map(summary, loader)) for _ in range(3)]
    loader.set_epoch(1, step=5)
    assert list(map(summary, loader)) == epochs[1][5:]
    assert list(map(summary, loader)) == epochs[2]
    with pytest.raises(fl.SpecError, match="step must be from 0 to 6"):
        loader.set_epoch(0, step=7)


@pytest.mark.parametrize("cut", range(1, 6))
@pytest.mark.parametrize("sharding", ["interleaved", "contiguous"])
def test_resuming_on_more_ranks_continues_the_global_batches(ranks, cut, sharding):
    whole = global_batches(ranks(2, 34, 3, sharding=sharding))
    before, after = ranks(2, 34, 3, sharding=sharding), ranks(3, 34, 2, sharding=sharding)
    head = global_batches(before, cut)
    assert before[0].state_dict() == before[1].state_dict()
    for loader in after:
        loader.load_state_dict(json.loads(json.dumps(before[0].state_dict())))
        loader.set_epoch(0)
    assert head + global_batches(after) == whole


def test_resuming_at_another_batch_size_gives_the_rest_once(load):
    before, after = load(34, 5, seed=9), load(34, 3)
    head = flat(itertools.islice(before, 2))
    after.load_state_dict(before.state_dict())
    next(iter(after))
    assert head + flat(after) == flat(load(34, 34, seed=9))
    before.set_epoch(1)
    assert flat(after) == flat(before)


def test_a_resume_that_drops_all_the_rest_gives_an_empty_pass(load):
    before, after = load(34, 5), load(34, 8, last_batch="drop")
    before.set_epoch(0, step=6)
    after.load_state_dict(before.state_dict())
    assert [len(list(after)) for _ in range(2)] == [0, 4]


def test_a_checkpoint_resumes_in_a_new_process(load, folder):
    loader = load(26, 4)
    loader.set_epoch(1)
    batches = iter(loader)
    list(itertools.islice(batches, 3))
    code = """
import json, sys
import feedline as fl
from support import AUGMENT, summary
with fl.Loader(fl.Pipeline(fl.sources.ImageFolder(sys.argv[1]), AUGMENT), 4) as loader:
    loader.load_state_dict(json.loads(sys.argv[2]))
    print([summary(batch) for batch in loader])
"""
    printed = run_python(code, folder(26), json.dumps(loader.state_dict())).stdout
    assert printed.strip() == str([summary(batch) for batch in batches])


def test_a_version_1_checkpoint_still_opens(load, tmp_path):
    write_files(tmp_path, {f"a/{n}.pgm": b"P5 1 1 255 " + bytes([n]) for n in range(10)})
    loader = load(tmp_path, 2)
    loader.load_state_dict(
        {
            "version": 1,
            "fingerprint": "6dab6e92501729f2e92af9d231a793fa",
            "seed": 5,
            "epoch": 1,
            "step": 2,
            "position": 4,
            "order": {"shuffle": True, "contiguous_shards": 0},
            "steps": {
                "size": 10,
                "global_batch_size": 2,
                "world_size": 1,
                "last_batch": "partial",
                "origin": 0,
                "first": 0,
            },
        }
    )
    assert ids_of(loader) == [[8, 7], [3, 1], [5, 4]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fingerprint": "0"}, "other data"),
        ({"version": 99}, "upgrade"),
        ({"position": 1}, "damaged"),
        ({"epoch": -1}, "damaged"),
        ({"steps": None}, "damaged"),
    ],
)
def test_a_wrong_state_is_refused(load, change, message):
    loader = load(26, 4)
    with pytest.raises(fl.StateError, match=message):
        loader.load_state_dict(loader.state_dict() | change)
