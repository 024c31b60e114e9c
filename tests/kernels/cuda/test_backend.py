"""The CUDA backend against the CPU's, on the stand-in and on a GPU. The bytes are the same."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import feedline as fl
import jpegs
from comparing import PIPELINES, TRAINING, assert_same, lossless, mixed
from direct import compiled_of, make, reader_of, source_of
from feedline_server.kernels.choose import choose_backend
from feedline_server.kernels.cuda import kept_marks
from feedline_server.tools.indexing import build_seeks
from feedline_server.worker.cache import Cache, cached
from handmade import handmade_jpeg
from support import coco_file, encode, picture, shared, write_files

ops = fl.ops
# With no resize, so that every decoded pixel shows.
ANY_CROP = [ops.RandomCrop((23, 29), padding=12, pad_if_needed=True)]


def decoded_by(backend, source, pipeline, **options):
    """Compares a batch, and gives how many of its JPEGs the kernels decoded."""
    before = backend.decoded_on_gpu
    assert_same(source, pipeline, backend, **options)
    return backend.decoded_on_gpu - before


def photographs(root, count=9):
    files = [encode(picture(n, 300, 200), quality=90, subsampling=n % 3) for n in range(count)]
    return source_of(root, files)


@pytest.fixture
def walked(monkeypatch):
    """Grows by one item for each JPEG that the host walks."""
    sizes, real = [], kept_marks.marks_of
    monkeypatch.setattr(
        kept_marks, "marks_of", lambda a, s, **k: sizes.extend(s) or real(a, s, **k)
    )
    return sizes


@pytest.mark.slow
@pytest.mark.parametrize("name", PIPELINES)
def test_tiny_and_thin_images(backend, tmp_path, name):
    assert_same(lossless(tmp_path), PIPELINES[name], backend)


@pytest.mark.slow
@pytest.mark.parametrize("name", PIPELINES)
def test_what_the_cpu_decodes_joins_the_batch_in_its_place(backend, tmp_path, name):
    assert decoded_by(backend, mixed(tmp_path), PIPELINES[name]) == 9


@pytest.mark.slow
def test_a_very_large_image(backend, tmp_path):
    large = np.tile(picture(0, 900, 400), (10, 10, 1))
    source = source_of(tmp_path, [encode(large), encode(picture(0))])
    # One thread would sum millions of pixels for the second, so that one is the CPU's.
    pipelines = [ops.Resize((90, 70))], [ops.Resize((3, 2))], [ops.Crop(8990, 3990, 20, 20)]
    assert [decoded_by(backend, source, each) for each in pipelines] == [2, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("layout", ["CHW", "HWC"])
@pytest.mark.parametrize("last", [[], [ops.RandomCrop(9, padding=9, fill=-3.5)]])
def test_normalized_values(backend, tmp_path, dtype, layout, last):
    pipeline = [ops.Normalize((0.1, 0.5, 0.9), 0.3, dtype, layout), *last]
    assert_same(lossless(tmp_path), pipeline, backend)


def test_the_kernels_decode_any_sampling_restart_interval_and_huffman_table(backend, tmp_path):
    rng = np.random.default_rng(0)
    source = source_of(tmp_path, [handmade_jpeg(rng) for _ in range(150)])
    assert decoded_by(backend, source, []) == 150
    assert all(decoded_by(backend, source, ANY_CROP, epoch=n) == 150 for n in range(8))


def test_what_encoders_write(backend, tmp_path):
    rng = np.random.default_rng(0)
    source = source_of(tmp_path, [jpegs.any_jpeg(rng) for _ in range(400)])
    # The rest are progressive, or a few pixels wide.
    assert min(decoded_by(backend, source, each) for each in ([], ANY_CROP, TRAINING)) > 350


@pytest.mark.slow
def test_a_damaged_jpeg_has_the_cpus_outcome(backend, tmp_path):
    rng = np.random.default_rng(1)
    sound = [jpegs.any_jpeg(rng, 90) for _ in range(40)]
    source = source_of(tmp_path, [jpegs.damaged(rng, each) for each in sound * 30])
    for epoch in range(3):
        assert 50 < decoded_by(backend, source, ANY_CROP, epoch=epoch) < 600


def test_values_that_no_picture_has_are_left_to_the_cpu(backend, tmp_path):
    sound = encode(picture(0, 64, 64), quality=100)
    steps = sound.index(b"\xff\xdb") + 5
    harsh = sound[:steps] + b"\xff" * 64 + sound[steps + 64 :]
    assert decoded_by(backend, source_of(tmp_path, [sound, harsh, sound]), []) == 2


@pytest.mark.parametrize("place", ["alone", "before others", "shared", "in a view"])
def test_a_step_with_no_cuda_kernel_is_left_to_the_cpu(backend, tmp_path, place):
    new, crop = ops.RandomApply([ops.RandomHSV()], 0.5), ops.CenterCrop(40)
    pipeline = {
        "alone": [new],
        "before others": [crop, new, ops.ColorJitter(0.4, 0.4), ops.RandomRotation(30)],
        "shared": [new, ops.Views({"a": TRAINING, "b": [crop]})],
        "in a view": [ops.Views({"a": TRAINING, "b": [crop, new]})],
    }[place]
    assert 0 < decoded_by(backend, photographs(tmp_path, 16), pipeline) < 16


def test_only_the_images_that_take_such_a_step_are_left_to_the_cpu(backend, tmp_path):
    source = photographs(tmp_path)
    assert [decoded_by(backend, source, [ops.RandomPerspective(p=p)]) for p in (0, 1)] == [9, 0]


@pytest.mark.parametrize(
    ("pipeline", "on_card"),
    [
        ([ops.RandomResizedCrop(30, interpolation="random")], 9),
        ([ops.Normalize(0, 1), ops.RandomErasing(1, value="random-color", count=(1, 8))], 9),
        ([ops.RandomErasing(1, value="random", count=3)], 9),
        ([ops.Resize(30, interpolation="lanczos")], 0),
        ([ops.Resize(30, interpolation="nearest")], 0),
        ([ops.Pad(padding=3, padding_mode="reflect")], 0),
        ([ops.RandomAffine(0, scale=(0.5, 2), interpolation="bilinear", size=30)], 0),
        ([ops.RandomRotation(9, "pillow-bilinear")], 0),
        ([ops.RandomRotation(9, "bilinear")], 9),
        ([ops.RandomRotation(9, "nearest")], 9),
    ],
)
def test_each_filter_is_made_where_it_has_a_kernel(backend, tmp_path, pipeline, on_card):
    assert decoded_by(backend, photographs(tmp_path), pipeline) == on_card


@pytest.mark.slow
def test_real_images(backend, tmp_path):
    odd = source_of(tmp_path, [path.read_bytes() for path in shared("odd_images").iterdir()])
    assert_same(odd, [ops.RandomResizedCrop(96)], backend)
    photos = fl.sources.ImageFolder(shared("photos"))
    assert (
        decoded_by(backend, photos, [ops.RandomResizedCrop(96)])
        > 0.98 * reader_of(photos).info.size
    )


def test_boxes_and_masks(backend, tmp_path):
    boxes = coco_file(tmp_path, [[(5, 5, 20, 15), (22, 3, 9, 9)]] * 20)
    write_files(tmp_path, {f"masks/{n}.png": encode(picture(n)[..., 0], "PNG") for n in range(20)})
    write_files(tmp_path, {f"images/{n}.jpg": encode(picture(n), "BMP") for n in range(20)})
    masks = fl.sources.ImageMasks(tmp_path / "images", tmp_path / "masks")
    rest = [ops.RandomFlip(), ops.Resize(24), ops.Pad(multiple=8)]
    for source, crop in [(boxes, ops.RandomIoUCrop()), (masks, ops.RandomCrop(20))]:
        assert_same(source, [ops.RandomZoomOut(), crop, *rest], backend)


@pytest.mark.slow
def test_the_frames_of_clips(backend, tmp_path):
    recordings = pytest.importorskip("recordings", reason="it needs the audio and video extras")
    source = recordings.video_folder(tmp_path, [recordings.clip(count) for count in (2, 9, 20)])
    steps = [ops.SampleFrames(3, 2), ops.RandomResizedCrop(16), ops.RandomFlip(), ops.RandAugment()]
    pipeline = [*steps, ops.Normalize(0.45, 0.225)]
    made, failures = make(source, pipeline, backend)
    assert made["video"].shape == (3, 3, 3, 16, 16) and not failures
    assert_same(source, pipeline, backend)


@pytest.mark.slow
def test_many_threads_share_the_queues(backend, tmp_path):
    source = photographs(tmp_path, 24)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: assert_same(source, TRAINING, backend, epoch=n), range(40)))


def test_the_seek_index_spares_the_walk(backend, tmp_path, walked):
    reader = reader_of(source := photographs(tmp_path))
    build_seeks(reader, reader.info.seeks, 1, lambda _: None)
    assert (decoded_by(backend, source, TRAINING), walked) == (9, [])


def test_only_the_first_epoch_walks(backend, tmp_path, walked):
    cut_short = encode(picture(0, 99, 99))[:-200] + b"\xff\xd9"
    write_files(tmp_path, {"a/cut.jpg": cut_short})
    source = photographs(tmp_path)
    assert [decoded_by(backend, source, TRAINING, epoch=n) for n in range(3)] == [9, 9, 9]
    assert len(walked) == 10


def test_kept_marks_stay_in_their_bound_and_give_way_when_unwanted(
    card, tmp_path, walked, monkeypatch
):
    def walks_for(source):
        walked.clear()
        assert_same(source, TRAINING, backend)
        assert backend.kept_marks.bytes <= 40_000
        return len(walked)

    backend, first = choose_backend("cuda", 1 << 30, 40_000), photographs(tmp_path / "a", 64)
    second = source_of(tmp_path / "b", [encode(picture(n, 301, 200), quality=90) for n in range(8)])
    assert walks_for(first) == 64 and 8 < walks_for(first) == walks_for(first) < 64
    assert [walks_for(second) for _ in range(3)] == [8, 8, 8]
    monkeypatch.setattr(kept_marks, "_PATIENCE_SECONDS", 0)
    assert [walks_for(second) for _ in range(3)] == [8, 8, 0]


def test_little_memory_splits_the_batch_and_leaves_large_images_to_the_cpu(card, tmp_path):
    sides = [60, 900, 60, 200, 200, 200, 60, 700]
    source = source_of(tmp_path, [encode(picture(n, each, each)) for n, each in enumerate(sides)])
    assert decoded_by(choose_backend("cuda", 2 << 20, 0), source, []) == 6


def test_cached_results_survive_between_rows_that_the_gpu_makes(backend, tmp_path):
    source, steps = mixed(tmp_path), PIPELINES["validation"]
    pipeline, cache = fl.Pipeline(source, steps).to_proto(), Cache(1 << 30)
    with cached(compiled_of(source, steps, backend), pipeline, cache) as keeping:
        make(source, steps, keeping, bounds=[3, 6])
        assert_same(source, steps, keeping)
    assert cache.hits
