"""A sample is a pure function of the pipeline, the seed, the epoch and its id.

Each source, kind and op that is registered is held to that here. One with no example fails.
"""

import contextlib
import hashlib
import itertools
import pickle
import shutil

import numpy as np
import pytest

import feedline as fl
import parts
import stand_in
from direct import compiled_of
from feedline._declarations import KIND_NAMES
from feedline_server.ops.base import OPS
from feedline_server.sources.base import OPENERS
from feedline_server.types.base import TYPES
from support import Servers, forever, summary

GEOMETRY = [fl.ops.RandomResizedCrop(20), fl.ops.RandomFlip()]
CASES = [
    *(("source", name) for name in fl.sources.Source._members()),
    *(("kind", name) for name in KIND_NAMES.values()),
    *(("op", name) for name in fl.ops.Op._members()),
]
EPOCHS = 2


def pipeline_for(part, name, root):
    if part == "source":
        source = parts.SOURCES[name](root)
        return fl.Pipeline(source, GEOMETRY * compiled_of(source).has_images)
    if part == "kind":
        kinds = dict.fromkeys(
            ["boxes"] * bool(getattr(TYPES.get(name), "finds_boxes", "")) + [name]
        )
        return fl.Pipeline(parts.table_with(root, kinds), GEOMETRY)
    op = parts.OPS.get(name) or getattr(fl.ops, name)()
    made = op(root) if callable(op) else op
    return fl.Pipeline(parts.table_with(root, parts.KINDS), made if type(made) is list else [made])


def samples_of(batches):
    """By epoch and id, a digest of each field's type, shape and bytes."""
    found = {}
    for batch in batches:
        for row, sample_id in enumerate(batch.ids.tolist()):
            assert (batch.epoch, sample_id) not in found
            found[batch.epoch, sample_id] = {name: digest(batch[name], row) for name in batch}
    return found


def digest(column, row):
    is_sparse = isinstance(column, fl.Csr)
    values = column[row : row + 1].to_scipy().toarray() if is_sparse else np.asarray(column[row])
    return values.dtype.name, values.shape, hashlib.sha256(values.tobytes()).hexdigest()[:12]


def epochs_of(loader):
    return [batch for _ in range(EPOCHS) for batch in loader]


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with contextlib.closing(Servers(tmp_path_factory.getbasetemp())) as servers:
        yield (
            lambda *flags, **options: (
                servers.serve("--allow-module=users_code", *flags, **options).address
            )
        )


@pytest.fixture(scope="module")
def plain(started):
    return started("--threads=1", "--cache-bytes=0")


@pytest.fixture(scope="module")
def cached(started):
    return started("--threads=3", "--cache-bytes=64MiB")


@pytest.fixture(scope="module")
def cuda(started):
    if not shutil.which("g++"):
        pytest.skip("running the kernels on the CPU needs g++")
    return started("--device=cuda:0", env=stand_in.environment())


@pytest.fixture(scope="module", params=CASES, ids=" ".join)
def case(request, tmp_path_factory, plain):
    """A pipeline, and the batches that the simplest of servers makes of it."""
    pipeline = pipeline_for(*request.param, tmp_path_factory.mktemp("case"))
    with fl.Loader(pipeline, 4, seed=5, address=plain, transport="grpc") as loader:
        batches = epochs_of(loader)
        fields = loader._session.description.fields
    assert len(samples_of(batches)) == EPOCHS * parts.SIZE
    return pipeline, batches, fields, request.param


pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::UserWarning")]


def test_the_client_and_the_server_know_the_same_parts():
    assert set(fl.sources.Source._members()) == {message.__name__ for message in OPENERS}
    assert set(fl.ops.Op._members()) == {*OPS, "Map", "Views"}
    assert set(KIND_NAMES.values()) == TYPES.keys() - {"", "original size", "transform"}
    for module, base in ((fl.sources, fl.sources.Source), (fl.ops, fl.ops.Op)):
        assert set(module.__all__) == {*base._members(), base.__name__}


def test_the_batches_have_the_schema_that_was_compiled(case):
    _, batches, fields, _ = case
    for sample in samples_of(batches).values():
        assert list(sample) == [field.name for field in fields]
        for field in fields:
            dtype, shape, _ = sample[field.name]
            shape = shape[1:] if isinstance(batches[0][field.name], fl.Csr) else shape
            assert dtype == field.dtype
            assert all(side in (-1, n) for side, n in zip(field.shape, shape, strict=True))


def test_only_a_random_op_differs_between_epochs(case):
    _, batches, _, (part, name) = case
    samples = samples_of(batches)
    differs = any(samples[0, n] != samples[1, n] for n in range(parts.SIZE))
    assert part != "op" or name not in OPS or differs == OPS[name].is_random


def test_batch_size_world_size_threads_transport_and_cache_change_no_byte(case, load, cached):
    pipeline, batches, *_ = case
    options = {"seed": 5, "address": cached, "transport": "shm"}
    ranks = [load(pipeline, 1, rank=n, world_size=2, last_batch="pad", **options) for n in (0, 1)]
    valid = (b for loader in ranks for b in epochs_of(loader) if b.valid.all())
    assert samples_of(valid) == samples_of(batches)
    assert samples_of(epochs_of(load(pipeline, 100, **options))) == samples_of(batches)


def test_a_resume_at_another_size_gives_the_rest(case, load, plain, cached):
    pipeline, batches, *_ = case
    first = load(pipeline, 3, seed=5, address=plain)
    taken = list(itertools.islice(forever(first), 2))
    (second := load(pipeline, 2, address=cached)).load_state_dict(first.state_dict())
    assert samples_of(taken + epochs_of(second)) == samples_of(batches)


def test_it_comes_back_from_a_file_and_from_a_pickle(case, load, plain, tmp_path):
    pipeline, batches, *_ = case
    for name in ("p.yaml", "p.json"):
        pipeline.save(tmp_path / name)
        loaded = fl.Pipeline.load(tmp_path / name)
        assert loaded == pipeline
    assert pickle.loads(pickle.dumps(pipeline)) == pipeline
    again = epochs_of(load(loaded, 4, seed=5, address=plain))
    assert list(map(summary, again)) == list(map(summary, batches))


def test_the_cuda_backend_gives_the_cpus_bytes(case, load, cuda):
    pipeline, batches, *_ = case
    assert samples_of(epochs_of(load(pipeline, 4, seed=5, address=cuda))) == samples_of(batches)
