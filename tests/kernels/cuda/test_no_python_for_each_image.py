"""From its read to its pixels, a batch of JPEGs runs the same lines of Python at any size."""

import sys

import numpy as np
import pytest

import feedline as fl
from comparing import TRAINING
from direct import reader_of, source_of, tools_of
from feedline.v1.worker_pb2 import BatchRequest
from feedline_server.engine.execute import make_batch
from feedline_server.engine.pipeline import CompiledPipeline
from feedline_server.kernels.choose import choose_backend
from feedline_server.kernels.cpu import backend as cpu
from feedline_server.kernels.cuda import kept_marks
from feedline_server.system.context import Context
from feedline_server.tools.indexing import build_seeks
from support import encode, picture, record, tar_file, write_files

FILES = [encode(picture(n, 90 + n, 70), quality=95, subsampling=n % 3) for n in range(120)]
SOURCES = {
    "folder": lambda root: source_of(root, FILES),
    "recordio": lambda root: fl.sources.RecordIO(
        write_files(root, {"a.rec": b"".join(map(record, FILES))}) / "a.rec"
    ),
    "webdataset": lambda root: fl.sources.WebDataset(
        tar_file(root / "a.tar", {f"{n}.jpg": each for n, each in enumerate(FILES)})
    ),
}


def lines_run(compiled, size):
    def count(frame, event, _):
        lines.append(event)
        return count

    lines, request = [], BatchRequest(bounds=[0, size], num_shards=1, shards=[0])
    make_batch(compiled, request, lambda size: np.empty(size, np.uint8), Context())
    sys.settrace(count)
    try:
        make_batch(compiled, request, lambda size: np.empty(size, np.uint8), Context())
    finally:
        sys.settrace(None)
    return len(lines)


@pytest.mark.slow
@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize("marks", ["none", "kept", "indexed"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_twelve_times_the_images_run_no_more_lines(
    machine, tmp_path, monkeypatch, kind, marks, device
):
    # A task has some Python, and is as many images as is good for the threads.
    monkeypatch.setattr(cpu, "_IMAGES_PER_TASK", 999)
    monkeypatch.setattr("feedline_server.kernels.cuda.backend._GATHERED_PER_TASK", 999)
    monkeypatch.setattr(kept_marks, "_WALKS_PER_TASK", 999)
    reader = reader_of(source := SOURCES[kind](tmp_path))
    if marks == "indexed":
        build_seeks(reader, reader.info.seeks, 1, lambda _: None)
    backend = choose_backend(device, 1 << 30, (1 << 30) * (marks == "kept"))
    pipeline = fl.Pipeline(source, TRAINING).to_proto()
    compiled = CompiledPipeline(pipeline, reader_of(source), tools_of(backend), Context())
    assert abs(lines_run(compiled, 120) - lines_run(compiled, 10)) < 50
