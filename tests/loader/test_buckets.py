"""`ResizeToBucket` with `bucket_by`, from the files to the trainer."""

import importlib.util
import itertools
import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from PIL import Image

import feedline as fl
from direct import compiled_of, dataset, difference, make, planned, source_of, upright
from feedline.v1.worker_pb2 import Order
from feedline_server.system.context import Context
from large_data import fetched, put
from s3_mock import mock_store
from support import ROOT, encode, picture, record, tar_file, write_files

ops, sources = fl.ops, fl.sources
SIZES = [(16, 16), (12, 20), (20, 12), (8, 32)]
TO_BUCKET = ops.ResizeToBucket(SIZES, "random")
# Each sample's height and width. Only one is a panorama.
SHAPES = [(20, 90), *np.random.default_rng(0).integers(20, 40, (36, 2)).tolist()]


def nearest(height, width, sizes=SIZES):
    return min(sizes, key=lambda size: abs(np.log(size[0] / size[1] * width / height)))


def turned(pixels, orientation, form="JPEG", **options):
    (exif := Image.Exif())[0x0112] = orientation
    return encode(pixels, form, exif=exif, **options)


def jpegs():
    """Every third is stored on its side."""
    return [
        encode(picture(n, width, height)) if n % 3 else turned(picture(n, height, width), 6)
        for n, (height, width) in enumerate(SHAPES)
    ]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return source_of(tmp_path_factory.mktemp("photos"), jpegs())


def ids_in(batches, shapes=SHAPES):
    """Of the valid rows. Each batch must be a dense array of its samples' bucket."""
    for batch in batches:
        assert {batch["image"].shape[1:3]} == {nearest(*shapes[n]) for n in batch.ids}
    return sorted(n for batch in batches for n in batch.ids[batch.valid].tolist())


def test_an_image_gets_the_bucket_that_crops_least_and_then_the_nearest_in_scale():
    sizes = np.random.default_rng(1).integers(1, 3000, (500, 2))
    found = planned(TO_BUCKET, sizes)[0].sizes[:, ::-1].tolist()
    assert list(map(tuple, found)) == [nearest(height, width) for width, height in sizes]
    op = ops.ResizeToBucket([(64, 64), (16, 32), (16, 16), (64, 64)])
    found = planned(op, np.array([[31, 30], [33, 34], [900, 400]]))[0].sizes
    assert found.tolist() == [[16, 16], [64, 64], [32, 16]]


@pytest.mark.parametrize("sizes", [[], 512, (512, 512), [(0, 5)], [(5, 5, 3)], [(1.5, 2)], "ab"])
def test_wrong_sizes_are_refused(sizes):
    with pytest.raises(fl.SpecError, match="ResizeToBucket"):
        ops.ResizeToBucket(sizes)


@pytest.mark.parametrize("last_batch", ["partial", "pad"])
def test_ranks_take_equal_steps_and_a_checkpoint_resumes_at_any_size(photos, ranks, last_batch):
    pipeline, options = fl.Pipeline(photos, [ops.RandomFlip(), TO_BUCKET]), {"bucket_by": "image"}
    alone, batches, state = make(photos, pipeline.ops)[0]["image"], [], None
    for count, size, rest, steps in (2, 2, last_batch, 2), (1, 5, "pad", 1), (3, 2, last_batch, 99):
        loaders = ranks(count, pipeline, size, last_batch=rest, **options)
        for each in loaders if state else ():
            each.load_state_dict(json.loads(json.dumps(state)))
        taken = [list(itertools.islice(each, steps)) for each in loaders]
        for step in zip(*taken, strict=True):
            assert sum(batch.weight for batch in step) == pytest.approx(count)
            batches += step
        state = loaders[0].state_dict()
    assert ids_in(batches) == list(range(len(SHAPES)))
    for batch in batches:
        assert np.array_equal(batch["image"], [alone[n] for n in batch.ids])
    following = [list(each) for each in loaders]
    assert set(map(len, following)) == {len(loaders[0])}
    assert ids_in([batch for own in following for batch in own]) == list(range(len(SHAPES)))


def test_drop_gives_whole_steps_and_warns_of_a_bucket_that_never_comes(photos, load):
    def dropping(size):
        return load(fl.Pipeline(photos, [TO_BUCKET]), size, bucket_by="image", last_batch="drop")

    with pytest.warns(UserWarning, match=r"all 1 samples .* \(8, 32\)"):
        epochs = [list(loader) for loader in [dropping(4)] * 2]
        assert {len(batch.ids) for each in epochs for batch in each} == {4}
        assert ids_in(epochs[0]) != ids_in(epochs[1])
        list(itertools.islice(early := dropping(4), len(epochs[0]) - 1))
    with pytest.warns(UserWarning, match="leaves out"):
        (late := dropping(12)).load_state_dict(early.state_dict())
    late.load_state_dict(late.state_dict())
    assert not list(late) and late.epoch == 1
    with pytest.raises(fl.SpecError, match="the largest bucket has"):
        len(dropping(36))


@pytest.mark.slow
def test_shards_move_between_ranks_only_if_all_have_one_bucket(photos, ranks, server):
    options = {"bucket_by": "image", "num_shards": 4, "max_batch_size": 6}
    with fl.Admin(server.address) as admin:
        for rest in "pad", "partial":
            pipeline, job = fl.Pipeline(photos, [TO_BUCKET]), f"buckets-{rest}"
            loaders = ranks(2, pipeline, 4, job=job, last_batch=rest, **options)
            assert all(map(len, loaders))
            if rest == "pad":
                assert admin.reassign(job, 1, rank=0)["changed"]
            else:
                with pytest.raises(fl.RefusedError, match="different buckets"):
                    admin.reassign(job, 1, rank=0)
            assert ids_in([b for each in loaders for b in each]) == list(range(len(SHAPES)))


def test_a_checkpoint_needs_the_same_buckets(photos, load):
    def loader(sizes, bucket_by="image"):
        return load(fl.Pipeline(photos, [ops.ResizeToBucket(sizes)]), 4, bucket_by=bucket_by)

    next(batches := iter(first := loader(SIZES)))
    (doubled := loader(np.multiply(2, SIZES[::-1]))).load_state_dict(state := first.state_dict())
    assert next(iter(doubled)).ids.tolist() == next(batches).ids.tolist()
    for other in loader(SIZES[:2]), loader(SIZES, None):
        with pytest.raises(fl.StateError, match="other buckets"):
            other.load_state_dict(state)


@pytest.mark.parametrize("last_batch", ["partial", "pad"])
def test_an_unreadable_image_is_a_bad_sample_and_its_batch_keeps_a_shape(
    tmp_path, load, last_batch
):
    files = jpegs()[:6]
    files[1:3] = b"not an image, though it is long enough for one", files[2][:-40]
    pipeline = fl.Pipeline(source_of(tmp_path, files), [TO_BUCKET])
    with pytest.raises(fl.SampleError, match=r"0001\.jpg"):
        list(load(pipeline, 1, bucket_by="image", shuffle=False))
    for size in 1, 3:
        batches = list(
            load(pipeline, size, bucket_by="image", on_error="skip", last_batch=last_batch)
        )
        assert sorted(n for each in batches for n in each.ids[each.valid]) == [0, 3, 4, 5]
        assert {each["image"].shape[1:3] for each in batches} <= set(SIZES)
        assert all(len(each["image"]) == len(each.ids) for each in batches)


def files_of_all_sorts():
    pixels, profile = picture(0, 50, 21), bytes(200_000)
    late = encode(pixels, "PNG")  # Its orientation follows its pixels.
    early = turned(pixels, 8, "PNG")
    chunk = early[early.index(b"eXIf") - 4 : early.index(b"IDAT") - 4]
    return [
        *(turned(pixels, number) for number in range(1, 9)),
        *(turned(pixels, 6, icc_profile=profile[:size]) for size in (3500, 9000, None)),
        *(turned(pixels, 6, form) for form in ("PNG", "WEBP", "TIFF")),
        *(encode(pixels, form) for form in ("PNG", "WEBP", "BMP", "GIF")),
        encode(pixels, progressive=True),
        encode(pixels, "WEBP", lossless=True),
        encode(np.dstack([pixels, pixels[..., 0]]), "WEBP"),
        encode(Image.fromarray(pixels).convert("CMYK")),
        late[:-12] + chunk + late[-12:],
    ]


def stored_as(form, root, files):
    names = {f"{n:02}.jpg": data for n, data in enumerate(files)}
    if form == "tar":
        return sources.WebDataset(tar_file(root / "a.tar", names))
    if form == "rec":
        records = b"".join(
            record(data, [0.0] * 500 * (n == 9) or 0) for n, data in enumerate(files)
        )
        return sources.RecordIO(write_files(root, {"a.rec": records}) / "a.rec")
    if form == "parquet":
        pyarrow.parquet.write_table(pa.table({"image": files}), root / "a.parquet")
        return sources.Parquet(root / "a.parquet")
    if form == "csv":
        write_files(root, names | {"a.csv": "\n".join(["image", *names]).encode()})
        return sources.Table(root / "a.csv").declare({"image": "image"})
    return source_of(root, files)


def sizes_in(source, exif=True):
    compiled = compiled_of(source, exif=exif)
    sizes = compiled.measures.image_sizes(Context()).of(np.arange(compiled.reader.info.size))
    return list(map(tuple, sizes))


@pytest.mark.parametrize("form", ["folder", "tar", "rec", "parquet", "csv"])
def test_sizes_are_those_that_pillow_shows(tmp_path, form):
    source = stored_as(form, tmp_path, files := files_of_all_sorts())
    assert sizes_in(source) == [upright(data).size for data in files]
    assert set(sizes_in(source, exif=False)) == {(50, 21)}


def test_sources_over_sources_and_a_dataset_are_bucketed(tmp_path, photos, load):
    arrays = dataset(tmp_path, [{"image": picture(0, w, h)} for h, w in SHAPES[:5]])
    parts = [photos.select([7, 0, 7]), stored_as("tar", tmp_path, jpegs()[:9]), arrays]
    shapes = [SHAPES[n] for n in (7, 0, 7)] + SHAPES[:9] + SHAPES[:5]
    joined = fl.Pipeline(sources.Concat(parts, fields=["image"]), [TO_BUCKET])
    assert ids_in(list(load(joined, 3, bucket_by="image")), shapes) == list(range(17))
    mixed = sources.Mix([photos, parts[1]], [1, 3], size=14, fields=["image"])
    loader = load(fl.Pipeline(mixed, [TO_BUCKET], geometry=True), 3, bucket_by="image")
    for _ in range(3):
        steps, batches = len(loader), list(loader)
        shapes = {
            n: size for b in batches for n, size in zip(b.ids, b["original_size"], strict=True)
        }
        assert ids_in(batches, shapes) == list(range(14)) and steps == len(batches)


def test_ops_that_change_sizes_are_followed_and_masks_are_dense_too(tmp_path, load):
    masks = [encode(picture(0, width, height)[..., 0] // 64, "PNG") for height, width in SHAPES]
    table = pa.table({"image": jpegs(), "mask": masks, "text": ["a"] * len(SHAPES)})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    source = sources.Parquet(tmp_path / "a.parquet").declare({"mask": "mask"})
    steps = [ops.Map("users_code:same", fields=["text"]), ops.Pad(padding=(9, 0)), TO_BUCKET]
    steps.append(ops.Map("users_code:same", fields=["image", "mask"]))
    batches = list(load(fl.Pipeline(source, steps), 4, bucket_by="image", padded=True))
    assert ids_in(batches, [(h, w + 18) for h, w in SHAPES]) == list(range(len(SHAPES)))
    assert all(each["mask"].shape == each["image"].shape[:3] for each in batches)
    assert list(batches[0]) == ["image", "mask", "text", "text_lengths"]


@pytest.mark.parametrize(
    ("steps", "error"),
    [
        ([ops.RandomZoomOut(), TO_BUCKET], "RandomZoomOut may change"),
        ([ops.RandomApply([ops.CenterCrop(9)]), TO_BUCKET], "RandomApply may change"),
        ([ops.Map("users_code:same"), TO_BUCKET], "a Map may change"),
        ([TO_BUCKET, ops.ScaleJitter(9)], "ScaleJitter gives the images"),
        ([TO_BUCKET, ops.Views({"a": [ops.ScaleJitter(9)], "b": []})], "ScaleJitter gives"),
        ([ops.RandomApply([TO_BUCKET])], "not inside another op"),
        ([ops.Views({"a": [TO_BUCKET]})], "before any Views"),
    ],
)
def test_sizes_that_cannot_be_foreseen_are_refused(photos, steps, error):
    compiled = compiled_of(photos, steps)
    with pytest.raises(fl.SpecError, match=error):
        compiled.describe(Order(bucket_by=next(iter(compiled.schema))))


def test_what_a_later_map_makes_of_the_images_is_dense(photos, load):
    pipeline = fl.Pipeline(photos, [TO_BUCKET, ops.Map("users_code:to_chw")])
    shapes = {batch["image"].shape[1:] for batch in load(pipeline, 8, bucket_by="image")}
    assert shapes == {(3, *size) for size in SIZES}


@pytest.mark.slow
def test_a_map_that_gives_a_bucket_several_shapes_is_an_error(photos, load):
    def cut(sample, rng):
        return sample | {"image": sample["image"][: rng.integers(2, 8)]}

    loader = load(
        fl.Pipeline(photos, [TO_BUCKET, ops.Map(cut)]), 8, bucket_by="image", address=None
    )
    with pytest.raises(fl.SpecError, match="are of one bucket, but their image have the shapes"):
        list(loader)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["folder", "tar", "rec", "csv"])
def test_only_headers_are_fetched_from_a_store_and_only_once(tmp_path, monkeypatch, servers, form):
    noise = np.random.default_rng(0).integers(0, 256, (400, 400, 3), np.uint8)
    files = [encode(noise[: 10 * height, : 10 * width], quality=95) for height, width in SHAPES[1:]]
    local = stored_as(form, tmp_path, files)
    stored = {str(p.relative_to(tmp_path)): p.read_bytes() for p in tmp_path.rglob("*.*")}
    with mock_store(monkeypatch) as store:
        fl.Pipeline(local, [TO_BUCKET]).save(path := tmp_path / "elsewhere.json")
        document = json.loads(path.read_text())
        (member,) = (each for key, each in document["source"].items() if key != "declare")
        key = next(iter(member))
        member[key] = f"{put(store, stored)}/{(tmp_path / member[key]).name}".removesuffix(
            tmp_path.name
        )
        path.write_text(json.dumps(document))
        pipeline, address = fl.Pipeline.load(path), servers.serve("--data-root=s3://bucket").address

        def opened(**options):
            return fl.Loader(pipeline, 4, address=address, **options)

        with opened() as plain:
            len(plain), fetched(store)  # Opening it reads the store too.
        for most in 6000 * len(files), 0:
            with opened(bucket_by="image") as loader:
                assert len(loader) and fetched(store) <= most < sum(map(len, files)) / 10
        with opened(bucket_by="image", shuffle_block="auto") as loader:
            assert ids_in(list(loader), SHAPES[1:]) == list(range(len(files)))


def example():
    spec = importlib.util.spec_from_file_location("diffusion", ROOT / "examples/diffusion.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.parametrize("crop", ["center", "random"])
@pytest.mark.parametrize("flips_first", [True, False])
def test_the_conditioning_is_that_of_diffusers_sdxl_script(photos, load, crop, flips_first):
    """That script resizes the short side, may flip, and then notes where it crops."""
    from torchvision.transforms import functional

    from feedline.torch import DataLoader

    steps = [ops.RandomFlip(), ops.ResizeToBucket([(16, 16)], crop)][:: 1 if flips_first else -1]
    pipeline = fl.Pipeline(photos, [*steps, ops.Normalize(0, 1)], geometry=True)
    (batch,) = load(pipeline, 99, kind=DataLoader, bucket_by="image", shuffle=False)
    time_ids, flips = example().time_ids(batch).long().tolist(), batch["transform"][:, 0, 0] < 0
    assert 0 < flips.sum() < len(flips)
    for data, ours, found, is_flipped in zip(jpegs(), batch["image"], time_ids, flips, strict=True):
        image = functional.resize(original := upright(data), 16)
        image = functional.hflip(image) if is_flipped else image
        top, left = found[2:4]
        if crop == "center" and flips_first:
            assert (top, left) == (round((image.height - 16) / 2), round((image.width - 16) / 2))
        assert found == [original.height, original.width, top, left, 16, 16]
        theirs = functional.crop(image, top, left, 16, 16)
        assert difference(255 * ours.permute(1, 2, 0).numpy(), theirs).max() < 1.5


@pytest.mark.slow
def test_img2datasets_folder_is_filtered_by_a_score(tmp_path, load):
    import webdataset

    scores = [(6.5, None, 4, float("nan"), 5)[n % 5] for n in range(len(SHAPES))]
    # All of the second shard's downloads have failed.
    for shard, numbers in enumerate([range(20), (), range(20, len(SHAPES))]):
        with webdataset.TarWriter(str(tmp_path / f"{shard:05}.tar")) as tar:
            for n, data in ((n, jpegs()[n]) for n in numbers[:5]):
                row = json.dumps({"aesthetic": scores[n], "error_message": None, "n": n}, indent=4)
                tar.write({"__key__": f"{n:09}", "jpg": data, "txt": "é" * n, "json": row})
        write_files(tmp_path, {f"{shard:05}.parquet": b"", f"{shard:05}_stats.json": b"{}"})
    source = sources.WebDataset(tmp_path / "*.tar").declare({"txt": "text", "json": "json"})
    kept = source.filter(lambda sample: (sample["json"]["aesthetic"] or 0) >= 5, ["json"])
    batches = list(load(fl.Pipeline(kept, [TO_BUCKET]), 2, bucket_by="image", address=None))
    assert ids_in(batches, [SHAPES[n] for n in (0, 4, 20, 24)]) == [0, 1, 2, 3]
    assert sorted(len(each) for batch in batches for each in batch.text("txt")) == [0, 4, 20, 24]


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_the_adapters_give_dense_batches(photos, load, ranks):
    from feedline import huggingface, jax, torch

    pipeline, fields = fl.Pipeline(photos, [TO_BUCKET]), {"x": "image", "ids": "ids", "v": "valid"}
    for kind in jax.DataLoader, torch.DataLoader, huggingface.DataLoader:
        loaders = ranks(2, pipeline, 3, kind=kind, bucket_by="image", fields=fields)
        taken = [[{n: np.asarray(a) for n, a in b.items()} for b in each] for each in loaders]
        assert set(map(len, taken)) == set(map(len, loaders))
        batches = [
            fl.Batch({"image": b["x"]}, b["ids"], b["v"], 0, 0, 1) for b in itertools.chain(*taken)
        ]
        assert ids_in(batches) == list(range(len(SHAPES)))
    collated = load(pipeline, 3, kind=torch.DataLoader, bucket_by="image", collate_fn=len)
    assert sum(collated) == len(SHAPES)


@pytest.mark.slow
def test_the_example_learns_and_its_pipeline_file_is_drawn(tmp_path, monkeypatch):
    def run(*arguments):
        done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    monkeypatch.chdir(tmp_path)
    names = "examples/diffusion.py", "examples/diffusion.yaml"
    write_files(tmp_path, {name: (ROOT / name).read_bytes() for name in names})
    run(ROOT / "examples/make_data.py", "captions")
    assert "4 samples in" in run("-m", "feedline_server", "preview", names[1], "-n4")
    losses = [float(line.split()[3]) for line in run(names[0], "data/captions/*.tar").splitlines()]
    assert np.mean(losses[-10:]) < 0.7 * losses[0]
