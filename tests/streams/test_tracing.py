"""`skip`, `origins` and `feedline trace`."""

import itertools
import json

import numpy as np
import pytest

import feedline as fl
import parts
from feedline_server.tools.trace import Run
from streams_data import (
    EOS,
    corpus,
    looked_up,
    numbered,
    online,
    rows_in,
    samples_in,
    saved,
    steps_of,
)
from support import command, tokenizer_file, write_files

sources, Packed = fl.sources, fl.sources.Packed


def place_of(batch):
    return batch.epoch, batch.step, batch.ids.tolist()


@pytest.mark.parametrize("steps", [0, 1, 4, 5, 13])
@pytest.mark.parametrize("options", [{"batch_size": 5}, {"batch_budget": 70}])
def test_a_skip_lands_where_taking_the_steps_would(tmp_path, load, steps, options):
    online(tmp_path, corpus(2, 12), "jsonl")
    table = sources.Table(tmp_path / "*.jsonl")
    one, other = (load(fl.Pipeline(sources.Mix([table], [1], size=23)), **options) for _ in "ab")
    expected = list(map(place_of, itertools.islice(one.stream(), steps + 3)))
    next(other.stream()), other.skip(steps)
    assert list(map(place_of, itertools.islice(other.stream(), 2))) == expected[-2:]


def test_a_loop_goes_on_after_a_skip_or_ends_with_its_epoch(load):
    loader, seen = load(20, 2), []
    for epoch in range(2):
        loader.set_epoch(epoch)
        for batch in loader:
            seen.append((batch.epoch, batch.step))
            loader.skip(3)
    assert seen == [(0, 0), (0, 4), (0, 8), (1, 2), (1, 6)]
    next(iter(loader)), loader.skip(2)
    assert [batch.step for batch in loader] == list(range(3, 10))
    loader.skip(10**12 + 1)
    assert place_of(next(iter(loader)))[:2] == (10**11 + 3, 1)
    with pytest.raises(fl.SpecError, match="steps must be"):
        loader.skip(-1)


@pytest.mark.parametrize("name", parts.SOURCES)
def test_each_source_names_a_file_and_a_row_that_find_the_sample_again(tmp_path, load, name):
    loader = load(pipeline := fl.Pipeline(parts.SOURCES[name](tmp_path)), 4)
    origins = [loader.origins(batch) for batch in itertools.islice(loader.stream(), 3)]
    run = Run(pipeline, saved(loader))
    for step, rows in enumerate(origins):
        assert [each.origins for each in run.rows_of((0, step), False, None)] == rows
    every = [{origin[:2] for row in rows for origin in row} for rows in origins]
    for path, row in sorted(set().union(*every))[::3]:
        assert (tmp_path / path).is_file() or path == "users_code:pictures"
        assert run.steps_with(path, row) == [(0, n) for n in range(3) if (path, row) in every[n]]


def test_a_plain_samples_origin_is_its_file_and_row(tmp_path, load):
    a, b = numbered(tmp_path, "a", 9), numbered(tmp_path, "b", 5)
    source = sources.Mix([sources.Concat([a.select([7, 2, 4]), b]), a.repeat(2)], [2, 1])
    loader = load(fl.Pipeline(source), 7, last_batch="pad")
    for batch in [*loader, *loader]:
        paths = {"a": str(tmp_path / "a9.jsonl"), "b": str(tmp_path / "b5.jsonl")}
        expected = [[fl.Origin(paths[name], n, None, None)] for name, n in samples_in(batch)]
        assert loader.origins(batch) == expected
    assert loader.origins() == expected


def token_files(root, documents):
    for number, own in enumerate(documents):
        np.array([t for each in own for t in (*each, EOS)], np.uint16).tofile(
            root / f"{number:03}.bin"
        )
    return sources.TokenFile(root / "*.bin", eos=EOS)


PACKED = {
    "whole": lambda root, own: online(root, own, online=False),
    "by blocks": lambda root, own: online(root, own, "parquet", online=False, by_blocks=True),
    "unsplit": lambda root, own: online(root, own, length=40, online=False, split=False),
    "flat": lambda root, own: Packed(token_files(root, own), 16, seed=None),
    "flat, with eos": lambda root, own: Packed(token_files(root, own), 16, eos=EOS, seed=None),
    "online": online,
}


@pytest.mark.parametrize("name", PACKED)
def test_a_packed_row_has_an_origin_for_each_segment(tmp_path, load, name):
    pipeline = fl.Pipeline(sources.Stream(PACKED[name](tmp_path, documents := corpus(20))))
    loader, held = load(pipeline, 50, shuffle_block="auto"), {}
    for batch in itertools.islice(loader, 9):
        origins = loader.origins(batch)
        assert looked_up(origins, documents) == rows_in(batch)
        for origin in itertools.chain(*origins):
            held.setdefault(origin[:2], set()).add((0, batch.step))
    run = Run(pipeline, saved(loader))
    for document in sorted(held)[::17]:
        assert run.steps_with(*document) == sorted(held[document])


@pytest.mark.parametrize("options", [{}, {"seed": None}, {"split": False, "eos": EOS}])
def test_files_of_tokens_that_are_read_together_give_their_own_rows(tmp_path, load, options):
    token_files(tmp_path, documents := corpus(6))
    files = {n: sources.TokenFile(tmp_path / f"00[{n}].bin", eos=EOS) for n in ("01", "2", "345")}
    named = {name: Packed(each, 32, **options) for name, each in files.items()}
    for batch in itertools.islice(loader := load(fl.Pipeline(sources.Stream(named)), 25), 3):
        assert looked_up(loader.origins(batch), documents) == rows_in(batch)


@pytest.mark.parametrize(
    "runs",
    [
        [{"batch_size": 4}, {"batch_size": 7}, {"batch_size": 3, "last_batch": "drop"}],
        [{"batch_size": 5, "bucket_by": "tokens"}, {"batch_size": 6, "shuffle_block": 4}],
        [{"batch_budget": 90}, {"batch_budget": 50}, {"batch_budget": 120}],
    ],
)
def test_past_steps_are_traced_through_epochs_and_changes_of_batch_size(tmp_path, ranks, runs):
    online(tmp_path, corpus(3, 14), "jsonl")
    pipeline, state, held = fl.Pipeline(sources.Table(tmp_path / "*.jsonl")), None, {}
    for count, options in zip([2, 1, 3], runs, strict=False):
        own = ranks(count, pipeline, **options)
        for each in own if state else ():
            each.load_state_dict(state)
        for batches in zip(*(itertools.islice(each.stream(), 8) for each in own), strict=True):
            origins = (row for n, batch in enumerate(batches) for (row,) in own[n].origins(batch))
            held[batches[0].epoch, batches[0].step] = sorted(origins)
        state = saved(own[0])
    run = Run(pipeline, state)
    for point, origins in held.items():
        assert sorted(each.origins[0] for each in run.rows_of(point, False, None)) == origins
    for origin in held[0, 3]:
        assert run.steps_with(*origin[:2]) == [point for point in held if origin in held[point]]


def test_a_batch_keeps_its_origins_after_the_run_has_gone_another_way(tmp_path, load):
    pipeline = fl.Pipeline(sources.Stream(numbered(tmp_path, "a", 50)))
    batch = next(iter(loader := load(pipeline, 9)))
    loader.load_state_dict(saved(load(pipeline, 9, seed=1)))
    assert [each.row for (each,) in loader.origins(batch)] == batch["n"].tolist()


def test_an_adapters_tensors_are_known_again(tmp_path, load):
    torch = pytest.importorskip("feedline.torch")
    loader = load(
        fl.Pipeline(sources.Stream(numbered(tmp_path, "a", 50))), 4, kind=torch.DataLoader
    )
    for batch in (batches := list(itertools.islice(loader, 3))):
        assert [each.row for (each,) in loader.origins(batch)] == batch["n"].tolist()
    with pytest.raises(fl.SpecError, match="no argument"):
        loader.origins({name: each.clone() for name, each in batches[0].items()})
    with pytest.raises(TypeError):
        len(loader)


@pytest.mark.slow
def test_the_command_explains_a_steered_run(tmp_path, load):
    def packed(name, texts):
        write_files(tmp_path, {name: "\n".join(json.dumps({"text": t}) for t in texts).encode()})
        table = sources.Table(tmp_path / name)
        return Packed(table, 24, tokenizer=tokenizer, eos=0, split=False, online=True)

    def trace(*flags):
        return command("trace", tmp_path / "a.yaml", "--state", tmp_path / "state.json", *flags)

    decoder = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    tokenizer = tokenizer_file(tmp_path, decoder=decoder)
    old = packed("old.jsonl", [f"an old page, {n:03}" for n in range(99)])
    web = packed("web.jsonl", [f"\x1b[2Jpage\r {n:03}\nend" for n in range(99)])
    first = load(fl.Pipeline(sources.Stream({"old": old, "web": web})), 4)
    steps_of([first], 2, rows_in)
    (pipeline := fl.Pipeline(sources.Stream({"web": web}))).save(tmp_path / "a.yaml")
    (second := load(pipeline, 3)).load_state_dict(saved(first), allow_changes=True)
    second.skip(2)
    ((origin,), *_) = second.origins(next(iter(second)))
    (tmp_path / "state.json").write_text(json.dumps(second.state_dict()))

    text = trace("--step=4", "--text").stdout
    assert text.startswith("step 4 has 3 rows\nrow 0, of the part web\n")
    assert f"{origin.path}:{origin.row}  tokens 0 to {origin.stop}\n" in text
    assert f"| \\x1b[2Jpage\\r {origin.row:03}\n    | end<|end|>" in text and "\x1b" not in text
    assert trace("--step=1").stdout.count("of the part old, which this pipeline lacks") == 2
    skipped = json.loads(trace("--step=3", "--json").stdout)
    path, row, *_ = skipped["rows"][0]["origins"][0].values()
    assert skipped["skipped"]
    assert trace(f"--find={path}:{row}").stdout.endswith("not trained on\n  step 3 (skipped)\n")
    found = trace(f"--find={origin.path}:{origin.row}")
    assert found.stdout.endswith("trained on in 1 step\n  step 4\n") and "'old'" in found.stderr
    assert "no document" in trace(f"--find={tmp_path}/x/../web.jsonl:99").stderr
    assert "PATH:ROW" in trace(f"--find={tmp_path}/x/../web.jsonl").stderr
    assert "saved before step 5" in trace("--step=5").stderr
