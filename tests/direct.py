"""Batches and readers with no service around them."""

import io
import pickle
import uuid
from functools import partial

import numpy as np
from PIL import Image, ImageOps

import feedline as fl
from feedline.v1 import worker_pb2 as pb
from feedline.wire import layout
from feedline_server.codecs.sandbox import Sandbox
from feedline_server.draws import Draws
from feedline_server.engine.batch import Tools
from feedline_server.engine.execute import make_batch
from feedline_server.engine.opening import open_reader
from feedline_server.engine.pipeline import CompiledPipeline
from feedline_server.kernels.cpu.backend import CpuBackend
from feedline_server.ops.base import op_of
from feedline_server.storage.storage import Storage
from feedline_server.system.context import Context
from feedline_server.transforms.plan import TransformPlan
from feedline_server.types.base import Scope, field_of, file_field
from feedline_server.types.boxes import Boxes, BoxesColumn
from feedline_server.types.image import Image as ImageType
from feedline_server.types.text import Text
from feedline_server.usercode.policy import Policy
from feedline_server.usercode.runner import Runner
from support import write_files

# One for all the tests, as each start of its process takes a while.
RUNNER = Runner(Policy(("users_code",)), 1)


def reader_of(source, roots=("/",), ops=()):
    message, storage = fl.Pipeline(source, ops).to_proto().source, Storage(map(str, roots))
    attached = {digest: np.frombuffer(data, "<i8") for digest, data in source._attached.items()}
    return open_reader(message, storage, RUNNER, attached=attached)


def tools_of(backend):
    return Tools(backend, Sandbox(), RUNNER, Storage(["/"]))


def compiled_of(source, ops=(), backend=None, exif=True, geometry=False):
    pipeline, tools = (
        fl.Pipeline(source, ops, exif, geometry).to_proto(),
        tools_of(backend or CpuBackend()),
    )
    return CompiledPipeline(pipeline, reader_of(source, ops=ops), tools, Context())


def make(source, ops=(), backend=None, seed=0, epoch=0, bounds=None, context=None, **options):
    """The whole source as one batch: its columns, and the reason for each failure by sample id."""
    compiled = compiled_of(source, ops, backend, **options)
    bounds = bounds or [0, compiled.reader.info.size]
    request = pb.BatchRequest(
        order=pb.Order(seed=seed), epoch=epoch, bounds=bounds, num_shards=1, shards=[0]
    )
    # Not zeros, so that a pixel that nothing wrote shows.
    allocate = partial(np.full, fill_value=0xAB, dtype=np.uint8)
    response, buffer = make_batch(compiled, request, allocate, context or Context())
    failures = {failure.sample_id: failure.reason for failure in response.failures}
    return layout.unpack(buffer, response.columns), failures


def planned(op, sizes, boxes=None):
    """The geometry that one op draws for images of these sizes, and the boxes that follow it."""
    schema = {"image": file_field("image", ImageType())}
    scope = Scope(schema, True, {}, TransformPlan(sizes))
    if boxes is not None:
        schema["boxes"] = field_of("boxes", np.float64, (-1, 4), Boxes())
        boxes = BoxesColumn(schema["boxes"], boxes, scope)
    op_of(op._message, schema, {}).apply(scope.geometry, Draws(0, 0, np.arange(len(sizes))).at(0))
    return scope.geometry, boxes and boxes.lay_out()


def source_of(root, images):
    files = {f"a/{number:04}.jpg": data for number, data in enumerate(images)}
    return fl.sources.ImageFolder(write_files(root, files))


def images_of(source, ops=(), **options):
    columns, failures = make(source, ops, **options)
    assert not failures, failures
    return list(columns["image"])


def upright(data):
    """What Pillow makes of an image."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    if image.mode.startswith("I"):
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    return image.convert("RGB")


def difference(ours, theirs):
    theirs = np.asarray(theirs)
    assert ours.shape == theirs.shape
    return np.abs(ours.astype(np.float64) - theirs)


def dataset(root, samples, **options):
    """A `Dataset` of these samples."""
    (path := root / f"{uuid.uuid4()}.pickle").write_bytes(pickle.dumps(samples))
    return fl.sources.Dataset("users_code:pickled", path=path, **options)


def sound(source, ops=(), **options):
    columns, failures = make(source, ops, **options)
    assert not failures, failures
    return columns


def warnings_of(source, ops=()):
    return "\n".join(compiled_of(source, ops).program.warnings)


def values_of(source):
    """Each field as a list, with text as strings."""
    stored, columns = compiled_of(source).program.source_schema, sound(source)
    return {
        name: [row.tobytes().decode() for row in columns[name]]
        if isinstance(field.type, Text)
        else [row.tolist() for row in columns[name]]
        for name, field in stored.items()
    }
