"""A sample is a pure function of the pipeline, the seed, the epoch and its id.

Each source, kind and op that is registered is held to that here. One with no example fails.
"""

import contextlib
import functools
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
from feedline.spec.declarations import KIND_NAMES
from feedline_server.ops.base import OPS
from feedline_server.sources.base import OPENERS
from feedline_server.types.base import TYPES, BoxAligned
from support import Servers

GEOMETRY = [fl.ops.RandomResizedCrop(20), fl.ops.RandomFlip()]
QUICK_OPS = "RandomResizedCrop", "Normalize", "ColorJitter", "Views", "Map", "Chat", "LogMel"
QUICK_KINDS, SLOW_SOURCES = ("image", "mask", "text"), ("Spans", "Mix", "Concat")
CASES = [
    *(
        pytest.param("source", name, marks=[pytest.mark.slow] * (name in SLOW_SOURCES))
        for name in fl.sources.Source._members()
    ),
    # The sources have many of the kinds, and all lists share one mechanism. So a few kinds are
    # enough for the quick tests.
    *(
        pytest.param(part, name, marks=[pytest.mark.slow] * (name not in QUICK_KINDS))
        for part in ("kind", "list")
        for name in KIND_NAMES.values()
    ),
    *(
        pytest.param("op", name, marks=[pytest.mark.slow] * (name not in QUICK_OPS))
        for name in fl.ops.Op._members()
    ),
]
NEEDS = dict.fromkeys(["Resample", "AudioCrop", "LogMel", "SpecAugment"], "audio")
NEEDS["SampleFrames"] = "video"
EPOCHS = 2


def pipeline_for(part, name, root, with_recordings):
    if part == "source":
        source = parts.SOURCES[name](root)
        return fl.Pipeline(source, GEOMETRY * compiled_of(source).has_images)
    if part in ("kind", "list"):
        kinds = dict.fromkeys(["boxes"] * issubclass(TYPES[name], BoxAligned) + [name])
        table = parts.table_with if part == "kind" else parts.table_of_lists
        return fl.Pipeline(table(root, kinds), GEOMETRY, geometry=part == "kind")
    op = parts.OPS.get(name) or getattr(fl.ops, name)()
    if isinstance(made := op(root) if callable(op) else op, fl.Pipeline):
        return made
    # Each job that decodes these starts a process for that.
    left_out = set() if with_recordings else {"audio", "video"} - {NEEDS.get(name)}
    kinds = [kind for kind in parts.KINDS if kind not in left_out]
    return fl.Pipeline(parts.table_with(root, kinds), made if type(made) is list else [made])


def samples_of(batches):
    """By epoch and id, a digest of each field's type, shape and bytes."""
    found = {}
    for batch in batches:
        for row, sample_id in enumerate(batch.ids.tolist()):
            if batch._order.stream and sample_id >= EPOCHS * parts.SIZE:
                continue
            assert (batch.epoch, sample_id) not in found
            found[batch.epoch, sample_id] = {name: digests(batch, name, row) for name in batch}
    return found


def digests(batch, name, row):
    """One for the sample, or one for each item of a list."""
    if (counts := batch.get(f"{name}_counts")) is None:
        return [digest(batch[name], row)]
    return [digest(batch[name], counts[:row].sum() + n) for n in range(counts[row])]


def digest(column, row):
    is_sparse = isinstance(column, fl.Csr)
    values = column[row : row + 1].to_scipy().toarray() if is_sparse else np.asarray(column[row])
    return values.dtype.name, values.shape, hashlib.sha256(values.tobytes()).hexdigest()[:12]


def epochs_of(loader):
    """Of a Stream, as many samples."""
    if loader._given.is_stream:
        return list(itertools.takewhile(lambda batch: batch.ids[0] < EPOCHS * parts.SIZE, loader))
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
def sharing(started, tmp_path_factory):
    """Two hosts with one index."""
    folder = tmp_path_factory.mktemp("hosts")
    own = ({"FEEDLINE_INDEX_DIR": str(folder / name)} for name in "ab")
    return [started(f"--shared-index={folder}/index", env=each) for each in own]


@pytest.fixture(scope="module")
def cuda(started):
    if not shutil.which("g++"):
        pytest.skip("running the kernels on the CPU needs g++")
    return started("--device=cuda:0", env=stand_in.environment())


def reference(pipeline, load, plain):
    """The batches that the simplest of servers makes, and their fields."""
    loader = load(pipeline, 4, seed=5, address=plain, transport="grpc")
    batches = epochs_of(loader)
    assert len(samples_of(batches)) == EPOCHS * parts.SIZE
    return batches, loader._session.description.fields


each_case = pytest.mark.parametrize(("part", "name"), CASES)
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_the_client_and_the_server_know_the_same_parts():
    assert set(fl.sources.Source._members()) == {message.__name__ for message in OPENERS}
    assert set(fl.ops.Op._members()) == {*OPS, "Map", "RandomItems", "Views"}
    assert set(KIND_NAMES.values()) == TYPES.keys() - {"", "original size", "transform"}
    for module, base in ((fl.sources, fl.sources.Source), (fl.ops, fl.ops.Op)):
        assert set(module.__all__) - {"from_transform"} == {*base._members(), base.__name__}


def check_schema(batches, fields):
    names = [f.name + suffix for f in fields for suffix in ["", "_counts"][: 1 + f.is_list]]
    for sample in samples_of(batches).values():
        assert list(sample) == names
        for field in fields:
            for dtype, shape, _ in sample[field.name]:
                shape = shape[1:] if isinstance(batches[0][field.name], fl.Csr) else shape
                assert dtype == field.dtype
                assert all(side in (-1, n) for side, n in zip(field.shape, shape, strict=True))


def check_that_it_shows_its_part(pipeline, samples, part, name, load):
    """Samples that were all alike, or an op that did nothing, would pass whatever was wrong."""
    own = [
        sample[f"a {name}"] if part in ("kind", "list") else sample for sample in samples.values()
    ]
    assert len(set(map(repr, own))) > 2
    if part == "op":
        assert (
            samples_of(epochs_of(load(fl.Pipeline(pipeline.source, pipeline.ops[:-1])))) != samples
        )
    if part == "op" and name in OPS:
        differs = any(samples[0, n] != samples[1, n] for n in range(parts.SIZE))
        assert differs == OPS[name].is_random


@each_case
def test_batch_size_world_size_threads_transport_cache_and_a_resume_change_no_byte(
    part, name, tmp_path, load, plain, cached
):
    pipeline = pipeline_for(part, name, tmp_path, with_recordings=False)
    batches, fields = reference(pipeline, load, plain)
    expected = samples_of(batches)
    check_schema(batches, fields)
    simply = functools.partial(load, batch_size=100, seed=5, address=plain)
    check_that_it_shows_its_part(pipeline, expected, part, name, simply)

    options = {"seed": 5, "address": cached, "transport": "shm", "last_batch": "pad"}
    ranks = [load(pipeline, 1, rank=n, world_size=2, **options) for n in (0, 1)]
    start = ranks[0].state_dict()
    assert samples_of(b for each in ranks for b in epochs_of(each) if b.valid.all()) == expected

    for each in ranks:
        each.load_state_dict(start)
    taken = [batch for each in ranks for batch in itertools.islice(each.stream(), 2)]
    (resumed := load(pipeline, 5, address=cached)).load_state_dict(ranks[0].state_dict())
    assert samples_of(taken + epochs_of(resumed)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", fl.sources.Source._members())
def test_blocks_and_a_shared_index_change_no_byte(name, tmp_path, load, plain, sharing):
    pipeline = pipeline_for("source", name, tmp_path, with_recordings=False)
    expected = samples_of(reference(pipeline, load, plain)[0])
    options = {"seed": 5, "shuffle_block": "auto", "last_batch": "pad", "world_size": 2}
    ranks = [load(pipeline, 1, rank=n, address=each, **options) for n, each in enumerate(sharing)]
    taken = [batch for each in ranks for batch in itertools.islice(each.stream(), 2)]
    resumed = load(pipeline, 5, address=sharing[1], shuffle_block="auto")
    resumed.load_state_dict(ranks[0].state_dict())
    assert samples_of(taken + epochs_of(resumed)) == expected


@each_case
def test_it_comes_back_from_a_file_and_from_a_pickle(part, name, tmp_path):
    pipeline = pipeline_for(part, name, tmp_path, with_recordings=True)
    for file in ("p.yaml", "p.json"):
        pipeline.save(tmp_path / file)
        assert fl.Pipeline.load(tmp_path / file).to_proto() == pipeline.to_proto()
    assert pickle.loads(pickle.dumps(pipeline)).to_proto() == pipeline.to_proto()


@pytest.mark.slow
@each_case
def test_the_cuda_backend_gives_the_cpus_bytes(part, name, tmp_path, load, plain, cuda):
    pipeline = pipeline_for(part, name, tmp_path, with_recordings=True)
    batches, fields = reference(pipeline, load, plain)
    check_schema(batches, fields)
    assert samples_of(epochs_of(load(pipeline, 3, seed=5, address=cuda))) == samples_of(batches)
