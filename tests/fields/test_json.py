"""JSON fields, and text as users' code gets it."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet
import pytest

import feedline as fl
from direct import dataset, make, sound
from support import tar_file

ops, sources = fl.ops, fl.sources
VALUES = [{"a": [1, {"b": None}], "é": 2**70}, [1.5, "x"], "text", None, 7, {}, True]
CHATS = [[{"role": "user", "content": f"é{n}"}] * n for n in (1, 2, 3)]


def json_lines(root, values):
    (root / "a.jsonl").write_text("".join(json.dumps({"v": each}) + "\n" for each in values))
    return sources.Table(root / "a.jsonl")


def spreadsheet(root, values):
    with (root / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("n", "v"), *enumerate(map(json.dumps, values))])
    return sources.Table(root / "a.csv")


def tar(root, values):
    members = {f"{n}.json": json.dumps(each).encode("utf-8-sig") for n, each in enumerate(values)}
    return sources.WebDataset(tar_file(root / "a.tar", members), fields={"v": "json"})


def code(root, values):
    return dataset(root, [{"v": each} for each in values])


def parquet(root, **columns):
    pyarrow.parquet.write_table(pa.table(columns), root / "a.parquet")
    return sources.Table(root / "a.parquet")


def values_in(column):
    return [json.loads(bytes(row).decode()) for row in column]


@pytest.mark.parametrize("source_in", [json_lines, spreadsheet, tar, code])
@pytest.mark.parametrize("steps", [[], [ops.Map("users_code:same")]], ids=["read", "mapped"])
def test_any_value_comes_as_it_was_saved(source_in, steps, tmp_path):
    source = source_in(tmp_path, VALUES).declare({"v": "json"})
    assert values_in(sound(source, steps)["v"]) == VALUES


def test_parquets_structs_maps_and_strings(tmp_path):
    pairs = pa.array([[("k", 1)], [], None], pa.map_(pa.string(), pa.int8()))
    source = parquet(tmp_path, messages=CHATS, pairs=pairs, texts=['{"a": 1}', "[]", None])
    got = sound(source.declare(dict.fromkeys(("messages", "pairs", "texts"), "json")))
    assert values_in(got["messages"]) == CHATS
    assert values_in(got["pairs"]) == [{"k": 1}, {}, None]
    assert values_in(got["texts"]) == [{"a": 1}, [], None]


def test_what_is_no_json_is_a_bad_sample(tmp_path):
    source = parquet(tmp_path, v=["1", "{", "", "[" * 100_000]).declare({"v": "json"})
    failures = make(source)[1]
    assert list(failures) == [1, 2, 3] and "its v is not JSON" in failures[1]


def test_a_map_and_a_filter_get_pythons_values(tmp_path, load):
    source = parquet(tmp_path, messages=CHATS).declare({"messages": "json"})
    chosen = source.filter("users_code:has_two_turns", ["messages"])
    pipeline = fl.Pipeline(chosen, [ops.Map("users_code:first_turn")])
    (batch,) = load(pipeline, 4)
    assert batch.text("first") == ["É2"]
    assert json.loads(batch.text("messages")[0]) == CHATS[1]


def test_text_is_a_string_unless_it_is_declared_as_plain(tmp_path):
    source = parquet(tmp_path, a=["é"], b=["é"], c=["é"], d=[b"x"])
    steps = [ops.Map("users_code:same"), ops.Map("users_code:types_seen", kinds={"seen": "json"})]
    seen = sound(source.declare({"b": "text", "c": "plain"}), steps)["seen"]
    assert values_in(seen) == [{"a": "str", "b": "str", "c": "ndarray", "d": "ndarray"}]


def test_batch_text_takes_padding_off_and_refuses_numbers(tmp_path, load):
    source = parquet(tmp_path, text=["é", "", "abc"], n=[1, 2, 3])
    (batch,) = load(fl.Pipeline(source), 3, shuffle=False, padded=True)
    assert batch.text("text") == ["é", "", "abc"]
    with pytest.raises(fl.SpecError, match="'n' is not text"):
        batch.text("n")
