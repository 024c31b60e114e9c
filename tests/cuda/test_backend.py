"""The CUDA backend against the CPU's."""

import itertools

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from direct import difference, images_of, make, reader_of, source_of
from feedline_server.backends import codec
from feedline_server.backends.choose import proven
from feedline_server.backends.cuda.lane import DeviceFailedError
from feedline_server.tools.indexing import build_seeks
from feedline_server.worker import caching
from feedline_server.worker.cache import Cache
from support import coco_file, encode, picture, shared, write_files

ops = fl.ops
TRAINING = [ops.RandomResizedCrop((40, 56)), ops.RandomFlip()]
PIPELINES = {
    "none": [],
    "training": TRAINING,
    "ragged": [ops.Resize(24, max_size=90), ops.RandomFlip()],
    "validation": [ops.Resize(36, max_size=900), ops.CenterCrop(32)],
    "padded": [ops.RandomCrop(30, padding=7, pad_if_needed=True, fill=(1, 2, 3)), ops.RandomFlip()],
    "outside": [ops.Crop(5000, 5000, 4, 4)],
    "bicubic": [ops.RandomResizedCrop(35, interpolation="bicubic")],
    "jitter": [ops.CenterCrop(40), ops.ColorJitter(0.4, 0.4, 0.4, 0.3), ops.RandomGrayscale(0.3)],
    "blur": [ops.Resize((2, 30)), ops.RandomApply([ops.GaussianBlur((9, 5))], 0.8)],
    "erased": [ops.Resize((20, 30)), ops.RandomErasing(0.9, value=(1, 2, 3))],
    "one pixel": [ops.Resize((1, 1))],
    "two passes": [ops.CenterCrop(50), ops.RandomFlip(), ops.RandomResizedCrop(33)],
}
SIZES = [(1, 1), (1, 3001), (2999, 1), (2, 2), (257, 255), (640, 31)]


def lossless(root, sizes=SIZES):
    """Noise, which hides no misplaced tap, in a format that every decoder reads alike."""
    random = np.random.default_rng(0)
    return source_of(
        root, [encode(random.integers(0, 256, (h, w, 3), np.uint8), "BMP") for w, h in sizes]
    )


def mixed(root):
    """JPEGs in each orientation, among what only the CPU decodes and what nothing does."""
    files = []
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        files.append(encode(picture(orientation, 83, 61), exif=exif, subsampling="4:4:4"))
    files[2:2] = [
        encode(picture(0), "PNG"),
        b"",
        encode(Image.fromarray(picture(1)).convert("CMYK")),
    ]
    return source_of(
        root, [*files, encode(picture(2, 99, 99), "PNG")[:900], encode(picture(3)[..., 0])]
    )


def differences(source, pipeline, backend):
    (ours, failed), (theirs, failures) = make(source, pipeline, backend), make(source, pipeline)
    assert failed == failures
    assert ours[".ids"].tolist() == theirs[".ids"].tolist()
    return list(itertools.starmap(difference, zip(ours["image"], theirs["image"], strict=True)))


@pytest.mark.parametrize("name", PIPELINES)
def test_the_kernel_is_within_a_level_on_tiny_and_thin_images(backend, tmp_path, name):
    assert max(map(np.max, differences(lossless(tmp_path), PIPELINES[name], backend))) <= 1


@pytest.mark.parametrize(
    "pipeline", [TRAINING, [ops.Resize((3, 2))], [ops.Crop(8990, 3990, 20, 20)]]
)
def test_the_kernel_is_within_a_level_on_a_very_large_image(backend, tmp_path, pipeline):
    assert differences(lossless(tmp_path, [(9000, 4000)]), pipeline, backend)[0].max() <= 1


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("layout", ["CHW", "HWC"])
@pytest.mark.parametrize("last", [[], [ops.RandomCrop(9, padding=9, fill=-3.5)]])
def test_normalized_values_are_the_cpus_exactly(backend, tmp_path, dtype, layout, last):
    pipeline = [ops.Normalize((0.1, 0.5, 0.9), 0.3, dtype, layout), *last]
    assert max(map(np.max, differences(lossless(tmp_path), pipeline, backend))) == 0


@pytest.mark.parametrize("name", ["none", "training", "two passes"])
def test_what_the_cpu_decodes_joins_the_batch_in_its_place(backend, tmp_path, name):
    before = backend.decoded_on_gpu
    assert max(map(np.mean, differences(mixed(tmp_path), PIPELINES[name], backend))) < 1
    assert backend.decoded_on_gpu - before == 9


def test_real_images_are_within_two_levels_on_average(backend, tmp_path):
    odd = source_of(tmp_path, [path.read_bytes() for path in shared("odd_images").iterdir()])
    for source in (odd, fl.sources.ImageFolder(shared("photos"))):
        assert max(map(np.mean, differences(source, [ops.RandomResizedCrop(96)], backend))) <= 2


def test_a_sample_does_not_depend_on_its_batch(backend, tmp_path):
    source = source_of(tmp_path, [encode(picture(number, 300, 200)) for number in range(70)])
    for number, together in enumerate(images_of(source, TRAINING, backend=backend)):
        (alone,) = images_of(source, TRAINING, backend=backend, bounds=[number, number + 1])
        np.testing.assert_array_equal(alone, together)


@pytest.mark.parametrize(("name", "launches"), [("training", 1), ("ragged", 1), ("two passes", 2)])
def test_a_batch_takes_one_launch_for_each_pass(card, tmp_path, name, launches):
    make(mixed(tmp_path), PIPELINES[name], card.backend())
    assert card.launches == launches


def test_a_jpeg_that_the_gpu_refuses_is_decoded_on_the_cpu(card, tmp_path):
    card.decodes = lambda target: target.width % 2
    assert max(map(np.max, differences(mixed(tmp_path), TRAINING, card.backend()))) <= 1


def test_running_out_of_memory_splits_the_batch_and_changes_no_byte(card, tmp_path):
    whole = make(mixed(tmp_path), TRAINING, card.backend())[0]["image"]
    card.capacity = 40_000
    np.testing.assert_array_equal(
        make(mixed(tmp_path), TRAINING, card.backend())[0]["image"], whole
    )
    assert card.launches > 4 and not card.in_use
    card.capacity = 100
    with pytest.raises(fl.UnavailableError, match="no memory free"):
        make(mixed(tmp_path), TRAINING, card.backend())


def test_an_image_too_large_for_the_pool_is_made_on_the_cpu(card, tmp_path):
    card.capacity = 30_000
    source = lossless(tmp_path, [(9, 9), (400, 400), (9, 9), (9, 9), (300, 300)])
    assert max(map(np.max, differences(source, [], card.backend(card.capacity)))) == 0
    assert card.launches == 2


def test_the_probe_passes_only_a_device_that_works(card):
    assert proven("cuda:0", card.lane, 1 << 30).proven
    card.decodes = lambda target: False
    with pytest.raises(fl.SpecError, match="nvJPEG"):
        proven("cuda:0", card.lane, 1 << 30)
    card.decodes, card.kernel = (lambda target: True), (lambda *arguments: None)
    with pytest.raises(fl.SpecError, match="levels from the CPU's"):
        proven("cuda:0", card.lane, 1 << 30)

    def fail(*arguments):
        raise DeviceFailedError("an illegal address")

    card.kernel = fail
    with pytest.raises(fl.SpecError, match="an illegal address"):
        proven("cuda:0", card.lane, 1 << 30)


def test_boxes_and_masks_are_the_cpus_exactly(backend, tmp_path):
    boxes = coco_file(tmp_path, [[(5, 5, 20, 15), (22, 3, 9, 9)]] * 20)
    write_files(tmp_path, {f"masks/{n}.png": encode(picture(n)[..., 0], "PNG") for n in range(20)})
    write_files(tmp_path, {f"images/{n}.jpg": encode(picture(n), "BMP") for n in range(20)})
    masks = fl.sources.ImageMasks(tmp_path / "images", tmp_path / "masks")
    rest = [ops.RandomFlip(), ops.Resize(24), ops.Pad(multiple=8)]
    for source, field, crop in [
        (boxes, "boxes", ops.RandomIoUCrop()),
        (masks, "mask", ops.RandomCrop(20)),
    ]:
        pipeline = [ops.RandomZoomOut(), crop, *rest]
        ours, theirs = (make(source, pipeline, each)[0][field] for each in (backend, None))
        np.testing.assert_array_equal(ours.values, theirs.values)
        assert max(map(np.mean, differences(source, pipeline, backend))) <= 2


def test_the_seek_index_changes_no_byte_and_spares_the_decoder(backend, tmp_path, monkeypatch):
    files = [encode(picture(n, 300, 200), quality=90, subsampling=n % 3) for n in range(9)]
    source, sizes = source_of(tmp_path, files), []
    before = images_of(source, TRAINING, backend=backend)
    reader = reader_of(source)
    build_seeks(reader, reader.seeks, 1, lambda _: None)
    stream = codec.region_stream
    monkeypatch.setattr(codec, "region_stream", lambda d, r: sizes.append(len(d)) or stream(d, r))
    assert np.array_equal(images_of(source, TRAINING, backend=backend), before)
    assert len(sizes) == 9 and (sum(sizes) < 0.8 * sum(map(len, files))) == backend.takes_cuts


def test_cached_results_survive_between_rows_that_the_gpu_makes(backend, tmp_path):
    source, steps = mixed(tmp_path), PIPELINES["validation"]
    pipeline, cache = fl.Pipeline(source, steps).to_proto(), Cache(1 << 30)
    with caching.cached(backend, cache, pipeline, "") as keeping:
        make(source, steps, keeping, bounds=[3, 6])
        ours, _ = make(source, steps, keeping)
    assert cache.hits
    assert np.array_equal(ours["image"], make(source, steps, backend)[0]["image"])
