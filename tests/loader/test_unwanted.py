"""A field that no one has asked for is not decoded."""

import pickle
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import feedline as fl
import parts
from direct import compiled_of, make
from feedline.torch import DataLoader
from feedline.v1.worker_pb2 import BatchRequest
from feedline.wire import layout
from feedline_server.engine.execute import make_batch
from feedline_server.system.context import Context
from support import encode, picture

ops, sources = fl.ops, fl.sources
COUNT = 6


def damaged():
    """A PNG whose header is sound, and whose pixels are not."""
    data = bytearray(encode(picture(0), "PNG", compress_level=0))
    data[42] ^= 0xFF
    return bytes(data)


@pytest.fixture
def source(tmp_path):
    """Decoding any sample's `extra` fails."""
    columns = {"image": [encode(picture(n)) for n in range(COUNT)], "extra": [damaged()] * COUNT}
    pyarrow.parquet.write_table(pa.table(columns | {"label": [1] * COUNT}), tmp_path / "a.parquet")
    return sources.Parquet(tmp_path / "a.parquet").declare({"extra": "image"})


@pytest.mark.parametrize(
    "options",
    [
        {"fields": ["image", "ids"]},
        {"fields": {"x": "field.image", "w": "batch.weight"}},
        {"fields": {"image": "x"}, "collate_fn": list},
        {"fields": "label", "padded": True},
    ],
)
def test_an_adapter_decodes_only_its_fields_and_keeps_the_checkpoint(source, load, options):
    pipeline = fl.Pipeline(source, [ops.RandomCrop(16), ops.Normalize(0, 1)])
    some = load(pipeline, 3, kind=DataLoader, **options)
    assert len(list(some)) == 2
    (every := load(pipeline, 3, kind=DataLoader)).load_state_dict(some.state_dict())
    assert every.state_dict() == some.state_dict()
    with pytest.raises(fl.SampleError, match="cannot be decoded"):
        list(every)


def test_an_unknown_name_is_told_all_the_fields(tmp_path, load):
    loader = load(fl.Pipeline(parts.table_with(tmp_path, [])), 3, kind=DataLoader, fields=["img"])
    with pytest.raises(fl.SpecError, match="the pipeline has image"):
        list(loader)


@pytest.mark.slow
def test_sources_and_maps_decode_only_their_fields(source, load):
    assert not make(sources.Concat([source], fields=["image"]))[1]
    kept = source.filter("users_code:is_of_class_1", ["label"])
    pipeline = fl.Pipeline(kept, [ops.Map("users_code:same", fields=["image"])])
    assert len(list(load(pipeline, 1, kind=DataLoader, fields=["image"]))) == COUNT


@pytest.mark.slow
@pytest.mark.parametrize("table", [parts.table_with, parts.table_of_lists])
def test_each_field_alone_is_what_it_is_among_the_others(tmp_path, table):
    def made(unwanted):
        request = BatchRequest(bounds=[0, parts.SIZE], num_shards=1, shards=[0], unwanted=unwanted)
        response, buffer = make_batch(compiled, request, partial(np.zeros, dtype="u1"), Context())
        columns = layout.unpack(buffer, response.columns)
        return {name: pickle.dumps(each) for name, each in columns.items()}

    steps = [ops.RandomResizedCrop(20), ops.RandomFlip()]
    compiled = compiled_of(table(tmp_path, list(parts.KINDS)), steps)
    whole = made([])
    for name in compiled.schema:
        expected = {each: whole[each] for each in (layout.IDS, layout.VALID, name)}
        assert made(compiled.schema.keys() - {name}) == expected
