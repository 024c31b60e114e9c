import itertools
import json
import math
import re
import urllib.request

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import feedline as fl
from large_data import parquet_files, put
from s3_mock import mock_store
from streams_data import by_part, check_passes, numbered, samples_in, saved, steps_of
from support import free_ports, image_folder, wait_until, write_files

sources, Stream = fl.sources, fl.sources.Stream
SIZES = {"a": 23, "b": 7, "c": 40, "d": 1}


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    root = tmp_path_factory.mktemp("parts")
    return {name: numbered(root, name, size) for name, size in SIZES.items()}


@pytest.fixture(scope="module")
def stream(parts):
    def make(weights):
        names = weights if isinstance(weights, dict) else {n for _, own in weights for n in own}
        return fl.Pipeline(Stream({name: parts[name] for name in names}, weights))

    return make


def flat(steps):
    return [sample for step in steps for sample in step]


def test_parts_have_their_shares_and_are_used_up_pass_by_pass(stream, load):
    loader = load(stream({"a": 5, "b": 3, "c": 2}), 10)
    samples = flat(steps_of([loader], 30))
    for stop in range(len(samples)):
        counts = by_part(samples[:stop])
        assert all(
            abs(len(counts[n]) - stop * w) <= 1 for n, w in zip("abc", [0.5, 0.3, 0.2], strict=True)
        )
    for name, numbers in by_part(samples).items():
        check_passes(numbers, SIZES[name])
    first, second = (by_part(samples)["a"][n : n + 23] for n in (0, 23))
    assert first != second != sorted(second)
    assert loader.stats()["parts"]["b"] == {"samples": 90, "tokens": None, "passes": 90 / 7}


def test_without_a_shuffle_each_part_is_in_order(stream, load):
    found = by_part(flat(steps_of([load(stream({"a": 1, "b": 1}), 8, shuffle=False)], 4)))
    assert found == {"a": list(range(16)), "b": [n % 7 for n in range(16)]}


@pytest.mark.parametrize(
    "options", [{}, {"sharding": "blocked"}, {"num_shards": 12, "last_batch": "pad"}]
)
def test_the_global_batches_do_not_depend_on_the_ranks(stream, load, ranks, options):
    pipeline = stream([(0, {"a": 1, "b": 2}), (31, {"a": 1, "c": 2})])
    expected = steps_of([load(pipeline, 10, seed=3)], 9)
    assert {name for name, _ in flat(expected)[31:]} == {"a", "c"}
    assert steps_of(ranks(3, pipeline, global_batch_size=10, seed=3, **options), 9) == expected
    assert steps_of([load(pipeline, 10, seed=4)], 9) != expected


def test_replicas_get_the_same_batches(stream, ranks):
    batches = [samples_in(next(iter(each))) for each in ranks(4, stream({"a": 1}), 3, replicas=2)]
    assert batches[0] == batches[1] != batches[2] == batches[3]


def test_a_loop_has_no_end_and_goes_on_after_a_break(stream, load):
    loader, steps = load(stream({"b": 1}), 5), []
    for epoch in range(5):
        loader.set_epoch(epoch)
        for batch in loader:
            steps.append((batch.epoch, batch.step))
            break
    assert steps == [(0, n) for n in range(5)] and loader
    with pytest.raises(TypeError, match="no end"):
        len(loader)
    with pytest.raises(fl.SpecError, match="skip"):
        loader.set_epoch(0, 3)


def test_each_visit_of_a_sample_has_draws_of_its_own(load, folder):
    pipeline = fl.Pipeline(Stream(sources.ImageFolder(folder(3)).take(1)), [fl.ops.RandomCrop(8)])
    assert len({each.tobytes() for each in next(iter(load(pipeline, 8)))["image"]}) > 4


def test_a_part_may_be_any_source(parts, load):
    mixed = sources.Mix([parts["a"], parts["b"]], [1, 1], size=14)
    chosen = {"mix": mixed, "some": parts["c"].select([3, 9, 5])}
    found = by_part(
        flat(steps_of([load(fl.Pipeline(Stream(chosen, fields=["part", "n"])), 28)], 7))
    )
    assert sorted(found["b"]) == sorted(list(range(7)) * 7)
    assert len(set(found["a"])) == 23 and sorted(found["c"][:3]) == [3, 5, 9]


def test_shards_move_with_no_sample_lost(stream, load, ranks, server):
    pipeline, options = stream({"a": 1, "c": 3}), {"global_batch_size": 12, "max_batch_size": 12}
    own = ranks(2, pipeline, job="moving-stream", num_shards=4, **options)
    steps = steps_of(own, 3)
    with fl.Admin(server.address) as admin:
        admin.reassign("moving-stream", 1, rank=0)
    assert steps + steps_of(own, 6) == steps_of([load(pipeline, 12)], 9)
    assert [len(next(iter(each)).ids) for each in own] == [9, 3]


@pytest.mark.slow
def test_the_metrics_have_each_part(stream, load, servers):
    (port,) = free_ports(1)
    server = servers.serve(f"--metrics-listen=127.0.0.1:{port}")
    steps_of([load(stream({"a": 3, "b": 1}), 28, job="run", address=server.address)], 2)

    def has_them():
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
            text = reply.read().decode()
        lines = 'samples{part="a",training="run"} 42.0', 'passes{part="b",training="run"} 2.0'
        return all(f"feedline_job_part_{each}" in text for each in lines)

    wait_until(has_them)


CHANGES = [
    ({"a": 1, "b": 3}, "weights were {'a': 0.5, 'b': 0.5}, and are {'a': 0.25, 'b': 0.75}"),
    ({"a": 1, "b": 1, "c": 1}, "the part 'c' is new"),
    ({"a": 1}, "the part 'b' is gone"),
    ([(0, {"a": 1, "b": 1}), (99, {"a": 1})], "later stages"),
]


@pytest.mark.parametrize(("weights", "cause"), CHANGES)
def test_a_change_is_refused_by_name_unless_it_is_allowed(stream, load, weights, cause):
    before = flat(steps_of([first := load(stream({"a": 1, "b": 1}), 5)], 3))
    with pytest.raises(fl.StateError, match=f"{re.escape(cause)}.*allow_changes=True"):
        load(stream(weights), 5).load_state_dict(saved(first))
    (second := load(stream(weights), 7)).load_state_dict(saved(first), allow_changes=True)
    for name, numbers in by_part(before + flat(steps_of([second], 20))).items():
        check_passes(numbers, SIZES[name])
    (third := load(stream(weights), 7)).load_state_dict(state := saved(second))
    assert steps_of([third], 2) == steps_of([second], 2)
    assert state["version"] == 4 and len(json.dumps(state)) < 1500


def test_the_same_shares_written_otherwise_are_no_change(parts, load):
    steps_of([first := load(fl.Pipeline(Stream(parts, {"a": 7, "b": 3, "c": 0, "d": 0})), 5)], 3)
    backwards = dict(reversed(parts.items()))
    second = load(fl.Pipeline(Stream(backwards, {"a": 0.7, "b": 0.3, "c": 0, "d": 0})), 5)
    second.load_state_dict(saved(first))
    assert steps_of([second], 4) == steps_of([first], 4)


def test_a_part_that_is_renamed_goes_on(parts, load):
    steps_of([first := load(fl.Pipeline(Stream(parts["c"])), 5)], 3)
    second = load(fl.Pipeline(Stream({"web": parts["c"]})), 5, allow_changes=True)
    second.load_state_dict(saved(first))
    assert steps_of([second], 20) == steps_of([first], 20)


@pytest.mark.parametrize("block", [None, "auto"])
def test_another_column_of_a_file_is_a_new_part_and_not_a_renamed_one(tmp_path, load, block):
    def loader(name, size):
        source = sources.Table(tmp_path / "a.parquet", {"n": name})
        return load(
            fl.Pipeline(Stream({name: source})), size, shuffle_block=block, allow_changes=True
        )

    pyarrow.parquet.write_table(
        pyarrow.table({"x": range(20), "y": range(20, 40)}), tmp_path / "a.parquet"
    )
    next(iter(first := loader("x", 5)))
    (second := loader("y", 20)).load_state_dict(saved(first))
    assert sorted(next(iter(second))["n"]) == [*range(20, 40)]


def test_a_part_whose_data_has_changed_is_refused(parts, load):
    state = saved(load(fl.Pipeline(Stream({"web": parts["a"]})), 5))
    with pytest.raises(
        fl.StateError, match=r"'web' has other data.*add the new files as a new part"
    ):
        load(fl.Pipeline(Stream({"web": parts["c"]})), 5).load_state_dict(state, allow_changes=True)


def test_a_new_part_may_not_renumber_the_labels(tmp_path, load):
    old = sources.ImageFolder(root := image_folder(tmp_path / "old", 6))
    image = next(root.glob("*/*")).read_bytes()
    first, last = (
        sources.ImageFolder(write_files(tmp_path / n, {f"{n}/a.jpg": image})) for n in "!~"
    )
    with load(fl.Pipeline(Stream({"old": old})), 2) as loader:
        state = saved(loader)
    with load(fl.Pipeline(Stream({"old": old, "new": last})), 2) as loader:
        loader.load_state_dict(state, allow_changes=True)
    with pytest.raises(fl.StateError, match="other classes"):
        load(fl.Pipeline(Stream({"old": old, "new": first})), 2).load_state_dict(state, True)


def test_a_mix_that_has_changed_points_to_a_stream(parts, stream, load):
    one, other = (
        load(fl.Pipeline(sources.Mix([parts["a"], parts["b"]], [n, 1])), 5) for n in (1, 2)
    )
    with pytest.raises(fl.StateError, match="only in a Stream"):
        other.load_state_dict(saved(one))
    with pytest.raises(fl.StateError, match="from a run of epochs, and this Loader has a Stream"):
        load(stream({"a": 1}), 5).load_state_dict(saved(one))


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: state.pop("stream"),
        lambda state: state["stream"]["stages"][0].update(weights=[0]),
        lambda state: state["stream"]["stages"][0].update(weights=[1, 1]),
        lambda state: state["stream"]["parts"][0].update(key="x"),
        lambda state: state.update(bookmarks={"1": [[1]]}),
        lambda state: state.update(history={"skipped": [["a"]]}),
    ],
)
def test_a_damaged_state_is_refused(stream, load, damage):
    damage(state := saved(loader := load(stream({"a": 1}), 5)))
    with pytest.raises(fl.StateError, match="damaged"):
        loader.load_state_dict(state)


A, B = sources.Table("a.csv"), sources.Table("b.csv")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Stream([A, B]), "dict from names to sources"),
        (lambda: Stream({}), "number of sources"),
        (lambda: Stream({"a": A, "b": B}, [3, 1]), "a dict by name"),
        (lambda: Stream({"a": A, "b": B}, {"a": 1}), "'b' has no weight"),
        (lambda: Stream({"a": A}, {"a": 1, "c": 1}), "name 'c'"),
        (lambda: Stream({"a": A}, {"a": -1}), "not negative"),
        (lambda: Stream({"a": A}, {"a": math.nan}), "finite"),
        (lambda: Stream({"a": A}, [(5, {"a": 1})]), "begin at sample 0"),
        (lambda: Stream({"a": A}, [(0, {"a": 1}), (0.5, {"a": 1})]), "first sample"),
        (lambda: Stream(A).take(3), "no end, so Take"),
        (lambda: Stream({"a": Stream(A)}), "no end, so Stream"),
        (lambda: sources.Mix([sources.Packed(A, 8, online=True)], [1]), "no end, so Mix"),
        (lambda: fl.Loader(fl.Pipeline(Stream(A)), 2, world_size=1, bucket_by="x"), "batch_budget"),
        (lambda: fl.Loader(fl.Pipeline(Stream(A)), 2, world_size=1, sharding="contiguous"), "end"),
    ],
)
def test_what_is_refused(make, cause):
    with pytest.raises(fl.SpecError, match=cause):
        make()


def test_a_pipeline_file_has_a_schedule(tmp_path):
    (path := tmp_path / "a.yaml").write_text(
        """
        source:
          stream:
            parts:
              table: {table: {pattern: a.csv}}
              2024: {packed: {source: {table: {pattern: b.csv}}, length: 8, online: true}}
            weights: [[0, {table: 1}], [1e6, {table: 1, 2024: 0.5}]]
        """
    )
    a, b = (sources.Table(tmp_path / f"{name}.csv") for name in "ab")
    named = {"table": a, "2024": sources.Packed(b, 8, online=True)}
    expected = fl.Pipeline(Stream(named, [(0, {"table": 1}), (10**6, {"table": 1, "2024": 0.5})]))
    assert fl.Pipeline.load(path) == expected
    expected.save(path)
    assert fl.Pipeline.load(path) == expected


def test_a_bad_sample_counts_once_however_often_it_comes(tmp_path, load):
    (path := tmp_path / "a.jsonl").write_text('{"n": 1}\n{"n": null}\n{"n": 3}')
    loader = load(fl.Pipeline(Stream(sources.Table(path))), 3, on_error="skip", max_skipped=1)
    assert [sorted(each["n"]) for each in itertools.islice(loader, 30)] == [[1, 3]] * 30
    assert loader.stats()["skipped"] == 1


@pytest.mark.slow
def test_a_rank_fetches_its_own_blocks_of_a_part(monkeypatch, servers, ranks):
    with mock_store(monkeypatch) as store:
        named = {name: sources.Table(put(store, parquet_files(4, 1024, 32), name)) for name in "ab"}
        pipeline = fl.Pipeline(Stream(named, {"a": 7, "b": 3}))
        options = {"shuffle_block": "auto", "global_batch_size": 64}
        options["address"] = servers.serve("--data-root=s3://bucket").address
        own, read = ranks(2, pipeline, **options), lambda batch: batch["n"].tolist()
        groups = [
            {
                origin.row // 32 + 32 * int(origin.path[-11:-8])
                for batch in itertools.islice(each, 90)
                for (origin,) in each.origins(batch)
                if "/a/" in origin.path
            }
            for each in own
        ]
        assert len(groups[0] | groups[1]) == 128 and sum(map(len, groups)) < 1.4 * 128
        others = ranks(3, pipeline, **options)
        for each in others:
            each.skip(90)
        assert steps_of(own, 20, read) == steps_of(others, 20, read)


WEIGHTS = st.dictionaries(st.sampled_from("abcd"), st.integers(0, 4), min_size=1).filter(
    lambda weights: any(weights.values())
)
SCHEDULES = st.dictionaries(st.integers(1, 150), WEIGHTS, max_size=2).flatmap(
    lambda later: WEIGHTS.map(lambda first: [(0, first), *sorted(later.items())])
)
# Each run's schedule, ranks and global batch size, and the steps that it skips and then takes.
RUNS = st.tuples(
    SCHEDULES, st.integers(1, 3), st.integers(3, 9), st.integers(0, 3), st.integers(0, 4)
)


@pytest.mark.slow
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(RUNS, min_size=1, max_size=4))
def test_random_schedules_changes_skips_and_resumes_against_a_naive_model(stream, ranks, runs):
    """The model has each part's endless list, and each one's share since the latest change."""
    lists = {}
    for name in SIZES:
        with ranks(1, stream({name: 1}), 400)[0] as alone:
            lists[name] = next(iter(alone))["n"].tolist()
        check_passes(lists[name], SIZES[name])
    counts, position, state = dict.fromkeys(SIZES, 0), 0, None
    for schedule, count, size, skipped, taken in runs:
        own, (every,) = (ranks(n, stream(schedule), global_batch_size=size) for n in (count, 1))
        for each in (*own, every) if state else ():
            each.load_state_dict(state, allow_changes=True)
        for each in own:
            each.skip(skipped)
        steps = steps_of([every], skipped + taken)
        assert steps_of(own, taken) == steps[skipped:]
        owed = dict.fromkeys(SIZES, 0.0)
        for name, number in flat(steps):
            weights = [each for first, each in schedule if first <= position][-1]
            assert weights[name] and number == lists[name][counts[name]]
            counts[name], owed[name], position = counts[name] + 1, owed[name] - 1, position + 1
            owed = {n: each + weights.get(n, 0) / sum(weights.values()) for n, each in owed.items()}
            assert max(map(abs, owed.values())) <= 2
        state, *others = map(saved, own)
        assert all(each == state for each in others) and state["position"] == position
        assert all(counts[n] == each["samples"] for n, each in own[0].stats()["parts"].items())
        for each in (*own, every):
            each.close()


def documents(root, name, count, longest):
    """A document's tokens are all its number, and part `b` has those from 1000."""
    lengths = np.random.default_rng(count).integers(1, longest, count).tolist()
    rows = (json.dumps({"tokens": [n + 1000 * (name == "b")] * k}) for n, k in enumerate(lengths))
    (path := root / f"{name}.jsonl").write_text("\n".join(rows))
    return sources.Table(path)


def documents_in(batch):
    return [("ab"[row[0] // 1000], int(row[0] % 1000)) for row in batch["tokens"]]


def test_a_budget_keeps_the_shares_and_may_change_in_the_middle_of_a_pass(tmp_path, load, ranks):
    named = {"a": documents(tmp_path, "a", 90, 10), "b": documents(tmp_path, "b", 50, 40)}
    pipeline, samples, state = fl.Pipeline(Stream(named, {"a": 3, "b": 1})), [], None
    expected = flat(steps_of([load(pipeline, batch_budget=60)], 14, documents_in))
    for count, budget, steps in (2, 60, 7), (3, 100, 2), (1, 45, 3), (2, 80, 60):
        own = ranks(count, pipeline, batch_budget=budget)
        for each in own if state else ():
            each.load_state_dict(state)
        samples += flat(steps_of(own, steps, documents_in))
        state = saved(own[0])
    assert samples[: len(expected)] == expected
    found = by_part(samples)
    check_passes(found["a"], 90), check_passes(found["b"], 50)
    assert len(found["a"]) / len(found["b"]) == pytest.approx(3, 0.1)
    assert own[0].stats()["parts"]["a"]["samples"] == pytest.approx(len(found["a"]), 0.05)
    batches = [next(iter(each)) for each in own]
    assert sum(each.weight for each in batches) == pytest.approx(2)
    assert all(len(b.ids) * max(map(len, b["tokens"])) <= 80 for b in batches)
    origins = own[0].origins(batches[0])
    assert [(each.path[-7], each.row) for (each,) in origins] == documents_in(batches[0])
    with pytest.raises(fl.StateError, match="had a batch_budget"):
        load(pipeline, 4).load_state_dict(state, allow_changes=True)
