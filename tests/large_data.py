"""Data sets of many files, and hosts that read them with no service around them."""

import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet

import feedline as fl
from direct import RUNNER
from feedline.v1 import pipeline_pb2
from feedline.v1 import worker_pb2 as pb
from feedline.wire import layout
from feedline.wire.urls import EVERYWHERE
from feedline_server.codecs.sandbox import Sandbox
from feedline_server.engine.batch import Tools
from feedline_server.engine.execute import make_batch
from feedline_server.engine.opening import open_reader
from feedline_server.engine.pipeline import CompiledPipeline
from feedline_server.kernels.cpu.backend import CpuBackend
from feedline_server.storage.storage import Storage
from feedline_server.system.context import Context

WHOLE, BY_SIZE, BLOCKS = (
    pipeline_pb2.Layout.Value(f"LAYOUT_{n}") for n in ("WHOLE", "BY_SIZE", "BLOCKS")
)
WORDS = ["the", "he", "we", "three", "a", "whether", "them", "x9", "été", "!"]


def texts(first, count):
    """Each begins with its number."""
    randoms = (np.random.default_rng(n) for n in range(first, first + count))
    words = (each.choice(WORDS, each.integers(0, 40)) for each in randoms)
    return [" ".join([str(n), *own]) for n, own in enumerate(words, first)]


def payload(number, size=2000):
    return np.random.default_rng(number).bytes(size + number % 7)


def parquet(columns, **options):
    pyarrow.parquet.write_table(pa.table(columns), file := io.BytesIO(), **options)
    return file.getvalue()


def parquet_files(count=8, rows=250, group=10):
    """By name. Each row has its number, a class of 10 in order, a text and some bytes."""

    def file(first):
        numbers = np.arange(first, first + rows)
        columns = {
            "n": numbers,
            "label": numbers * 10 // (count * rows),
            "text": texts(first, rows),
        }
        columns["data"] = list(map(payload, numbers))
        # Statistics would put two payloads of each small group in the footer.
        return parquet(columns, row_group_size=group, write_statistics=["n", "label"])

    return {f"{number:03}.parquet": file(number * rows) for number in range(count)}


def json_files(count=6, rows=300, first=0):
    def file(first):
        lines = (json.dumps({"n": n, "text": t}) for n, t in enumerate(texts(first, rows), first))
        return "\n".join(lines).encode()

    return {f"{number:03}.jsonl": file(number * rows) for number in range(first, first + count)}


def tar_files(count=8, rows=100, size=20_000):
    def file(first):
        with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
            for n in range(first, first + rows):
                for name, member in ("bin", payload(n, size)), ("cls", b"%d" % n):
                    (info := tarfile.TarInfo(f"{n:06}.{name}")).size = len(member)
                    tar.addfile(info, io.BytesIO(member))
        return data.getvalue()

    return {f"{number:03}.tar": file(number * rows) for number in range(count)}


def put(store, files, folder="set"):
    store.objects |= {f"{folder}/{name}": data for name, data in files.items()}
    return f"s3://bucket/{folder}"


def fetched(store, folder="set/"):
    """The bytes of objects that it has sent since the last call."""
    requests, store.requests = store.requests, []
    return sum(each["sent"] for each in requests if each["key"].startswith(folder))


class Host:
    def __init__(self, source, laid_out=BY_SIZE, ops=(), cache_bytes=0):
        pipeline, storage = fl.Pipeline(source, ops).to_proto(), Storage(EVERYWHERE, cache_bytes)
        pipeline.source.layout = laid_out
        attached = {key: np.frombuffer(data, "<i8") for key, data in source._attached.items()}
        reader = open_reader(pipeline.source, storage, RUNNER, attached=attached)
        tools = Tools(CpuBackend(), Sandbox(), RUNNER, storage)
        self.compiled = CompiledPipeline(pipeline, reader, tools, Context())
        self.info = reader.info

    def batches(self, size=32, rank=0, world_size=1, epoch=0, **order):
        """One rank's, each as its columns."""
        for first in range(0, self.info.size, size * world_size):
            bounds = [first, min(first + size * world_size, self.info.size)]
            request = pb.BatchRequest(
                order=pb.Order(**order),
                epoch=epoch,
                bounds=bounds,
                num_shards=world_size,
                shards=[rank],
            )
            response, buffer = make_batch(self.compiled, request, _room, Context())
            assert not response.failures, response.failures[0]
            yield layout.unpack(buffer, response.columns)

    def samples(self, *arguments, **order):
        """By id, each field as a list."""
        found = {}
        for batch in self.batches(*arguments, **order):
            for row, sample_id in enumerate(batch.pop(layout.IDS).tolist()):
                assert sample_id not in found
                found[sample_id] = {
                    n: listed(c[row]) for n, c in batch.items() if n != layout.VALID
                }
        return found


def _room(size):
    return np.full(size, 0xAB, np.uint8)


def listed(value):
    if isinstance(value, fl.Ragged):
        return [each.tolist() for each in value]
    return value.tobytes() if value.dtype == np.uint8 and value.ndim == 1 else value.tolist()
