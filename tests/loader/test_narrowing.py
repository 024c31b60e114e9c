"""Whole numbers travel over gRPC in narrower types, and arrive as they were."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet

import feedline as fl
from feedline.v1 import worker_pb2 as pb
from feedline.wire import frames, layout

COUNT = 1 << 16
EDGES = [(0, 255), (0, 256), (-128, 127), (-100, 128), (0, 65535), (-1, 65535), (0, 1 << 31)]


def columns():
    found = {f"{a} to {b}": np.resize([a, b, 1], COUNT) for a, b in EDGES}
    return found | {"floats": np.arange(COUNT) / 2, "int32": np.arange(COUNT, dtype=np.int32)}


def test_each_array_takes_the_narrowest_type_that_holds_it():
    buffer, described = layout.pack(columns(), lambda size: np.empty(size, np.uint8))
    frames.narrow(response := pb.BatchResponse(columns=described), buffer)
    sent = [each.arrays[0].sent_as[1:] for each in response.columns]
    assert sent == ["u1", "u2", "i1", "i2", "u2", "i4", "", "", "u2"]


def test_a_batch_arrives_as_it_was_stored(load, tmp_path):
    pyarrow.parquet.write_table(pa.table(stored := columns()), tmp_path / "a.parquet")
    pipeline = fl.Pipeline(fl.sources.Parquet(tmp_path / "a.parquet"))
    (batch,) = load(pipeline, COUNT, shuffle=False, transport="grpc")
    for name, values in stored.items():
        assert batch[name].dtype.kind == values.dtype.kind
        np.testing.assert_array_equal(batch[name], values)
