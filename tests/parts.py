"""One example of each source, kind and op, for tests/contract/test_contract.py.

An op that takes no arguments needs no entry. One that needs a source of its own gives a Pipeline.
"""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet

import feedline as fl
from chats import dialogue, model_folder, table
from recordings import clip, noise, recording, talks
from support import (
    coco_file,
    encode,
    image_folder,
    npy,
    picture,
    record,
    tar_file,
    text_file,
    tokenizer_file,
    write_files,
)
from yolo_files import polygons, poses

ops, sources = fl.ops, fl.sources
SIZE = 11


def _sides(n):
    return 40 + n, 30 + n % 3


def _jpegs():
    return [encode(picture(n, *_sides(n))) for n in range(SIZE)]


def _masks():
    return [encode(picture(n, *_sides(n))[..., 0] // 64, "PNG") for n in range(SIZE)]


def _boxes(n):
    return [(2, 3, 20, 18), (25, 10, 39, 29), (0, 22, 6, 28)][: n % 4]


def _numbered(root, files, suffix):
    return write_files(root, {f"{n:02}.{suffix}": data for n, data in enumerate(files)})


def _written(path, data):
    return write_files(path.parent, {path.name: data}) / path.name


def _image_list(root):
    lines = "".join(f"{n}\t{n % 2}\t{n:02}.jpg\n" for n in range(SIZE))
    return sources.ImageList(_written(_numbered(root, _jpegs(), "jpg") / "a.lst", lines.encode()))


def _web_dataset(root):
    members = {}
    for n, jpeg in enumerate(_jpegs()):
        members |= {f"{n}.jpg": jpeg, f"{n}.cls": b"%d" % n, f"{n}.txt": b"x" * n}
    return sources.WebDataset(tar_file(root / "a.tar", members))


# For each kind, a column for every sample.
KINDS = {
    "image": [encode(picture(n, *np.multiply(2, _sides(n))), "PNG") for n in range(SIZE)],
    "raster": [npy(np.tile(picture(n, *_sides(n)), 2) * np.uint16(199)) for n in range(SIZE)],
    "mask": _masks(),
    "boxes": pa.array(map(_boxes, range(SIZE)), pa.list_(pa.list_(pa.float32(), 4))),
    "per-box": [list(range(n % 4)) for n in range(SIZE)],
    "instance-masks": [npy(picture(n, *_sides(n)).T.swapaxes(1, 2)[: n % 4]) for n in range(SIZE)],
    "keypoints": pa.array(
        [[[(x, y, 2), (z, w, 1)] for x, y, z, w in _boxes(n)] for n in range(SIZE)],
        pa.list_(pa.list_(pa.list_(pa.float32(), 3), 2)),
    ),
    "class": [("owl", "cat", "émeu")[n % 3] for n in range(SIZE)],
    "text": ["é" * n for n in range(SIZE)],
    "json": [json.dumps({"n": [n] * n}, separators=",:") for n in range(SIZE)],
    "tokens": [list(range(n)) for n in range(SIZE)],
    "audio": [recording(noise(n, 900 + 99 * n), 8000, ("FLAC", "WAV")[n % 2]) for n in range(SIZE)],
    "video": [clip(6 + n, *_sides(n), seed=n, pix_fmt="yuv444p") for n in range(SIZE)],
    "plain": np.arange(SIZE, dtype=np.float32),
}


def table_with(root, kinds):
    """JPEGs, and beside them a declared field of each of these kinds."""
    columns = {"image": _jpegs()} | {f"a {kind}": KINDS[kind] for kind in kinds}
    pyarrow.parquet.write_table(pa.table(columns), root / "a.parquet")
    flip_pairs = {"a keypoints": [(0, 1)]} if "keypoints" in kinds else None
    declared = {f"a {kind}": kind for kind in kinds}
    return sources.Parquet(root / "a.parquet").declare(declared, flip_pairs=flip_pairs)


def table_of_lists(root, kinds):
    """The same, but each sample has a few of the next samples' values."""
    columns = {"image": _jpegs()} | {f"a {kind}": KINDS[kind] for kind in kinds}
    rows = [[(n + k) % SIZE for k in range(n % 4)] for n in range(SIZE)]
    offsets, items = np.cumsum([0, *map(len, rows)]), [each for row in rows for each in row]
    lists = {
        name: pa.ListArray.from_arrays(offsets, pa.array(column).take(items))
        for name, column in columns.items()
    }
    pyarrow.parquet.write_table(pa.table(lists), root / "a.parquet")
    declared = {"image": "list[image]"} | {f"a {kind}": f"list[{kind}]" for kind in kinds}
    return sources.Table(root / "a.parquet").declare(declared)


def _manifest(root):
    rows = "".join(f"{n:02}.jpg;{KINDS['class'][n]};{n},5\n" for n in range(SIZE))
    path = _written(_numbered(root, _jpegs(), "jpg") / "a.csv", f"file;label;size\n{rows}".encode())
    return sources.Table(path, {"image": "file", "label": "label"}).declare(
        {"image": "image", "label": "class"}
    )


def _token_file(root):
    tokens = np.concatenate([[*range(1, 1 + n), 0] for n in range(SIZE)]).astype(np.uint16)
    return sources.TokenFile(_written(root / "a.bin", tokens.tobytes()), eos=0)


def _classes(root, kind, suffix):
    return write_files(root, {f"{n % 2}/{n}.{suffix}": each for n, each in enumerate(KINDS[kind])})


def _folder(root, size):
    return sources.ImageFolder(image_folder(root / f"folder of {size}", size))


def _each_sort(root):
    """Files with named classes, a table's names, and pixels from code."""
    pictures = sources.Dataset("users_code:pictures", size=3)
    numbered = pictures.declare(classes={"label": ["x", "y", "z"]})
    return [_folder(root, 5), _manifest(root).take(3), numbered]


def _conversations(root):
    """With a few images each."""
    _numbered(root, _jpegs(), "jpg")
    rows = [
        {
            "messages": dialogue(f"q{n}", "a" * (1 + n)),
            "images": [f"{k:02}.jpg" for k in range(n % 3)],
        }
        for n in range(SIZE)
    ]
    source = table(root, rows).declare({"messages": "json", "images": "list[image]"})
    return fl.Pipeline(source, [ops.Chat(model_folder(root), image_patch=8)])


SOURCES = {
    "ImageFolder": lambda root: sources.ImageFolder(image_folder(root, SIZE)),
    "AudioFolder": lambda root: sources.AudioFolder(_classes(root, "audio", "wav")),
    "VideoFolder": lambda root: sources.VideoFolder(_classes(root, "video", "mp4")),
    "Images": lambda root: sources.Images(image_folder(root, SIZE)),
    "ImageList": _image_list,
    "RecordIO": lambda root: sources.RecordIO(
        _written(root / "a.rec", b"".join(record(each, n) for n, each in enumerate(_jpegs())))
    ),
    "Coco": lambda root: coco_file(root, [_boxes(n) for n in range(SIZE)]),
    "Yolo": lambda root: polygons(root, SIZE),
    "ImageMasks": lambda root: sources.ImageMasks(
        _numbered(root / "images", _jpegs(), "jpg"), _numbered(root / "masks", _masks(), "png")
    ),
    "TextLines": lambda root: text_file(root / "a.txt", range(1, SIZE + 1)),
    "LibSVM": lambda root: sources.LibSVM(
        _written(root / "a.svm", b"".join(b"%d %d:0.5 20:1\n" % (n, n + 1) for n in range(SIZE)))
    ),
    "WebDataset": _web_dataset,
    "Parquet": lambda root: table_with(root, []),
    "Dataset": lambda root: sources.Dataset("users_code:pictures", size=SIZE),
    "Table": _manifest,
    "TokenFile": _token_file,
    "Packed": lambda root: sources.Packed(_token_file(root), 6),
    "Select": lambda root: _folder(root, 7).select([6, 0, 3] * 50).take(SIZE),
    "Take": lambda root: _folder(root, 20).take(SIZE),
    "Split": lambda root: _folder(root, 22).split([0.5, 0.5], 3, "label")[1],
    "Filter": lambda root: _folder(root, 33).filter("users_code:is_of_class_1", ["label"]),
    "Prepare": lambda root: table_with(root, ["text"]).prepare(
        [ops.Tokenize(tokenizer_file(root), "a text"), ops.Truncate(5)]
    ),
    "Spans": lambda root: talks(root, SIZE),
    "Repeat": lambda root: _folder(root, 1).repeat(SIZE),
    "Balance": lambda root: _manifest(root).balance(),
    "Concat": lambda root: sources.Concat(_each_sort(root), fields=["image", "label"]),
    "Stream": lambda root: sources.Stream(
        dict(zip("abc", _each_sort(root), strict=True)), fields=["image", "label"]
    ),
    "Mix": lambda root: sources.Mix(_each_sort(root), [1, 2, 3], fields=["image", "label"]),
}
OPS = {
    "RandomResizedCrop": ops.RandomResizedCrop(16),
    "Resize": ops.Resize(20, interpolation="bicubic"),
    "ResizeToBucket": ops.ResizeToBucket([(24, 24), (12, 20)], "random"),
    "CenterCrop": ops.CenterCrop((20, 60)),
    "RandomCrop": ops.RandomCrop(24, padding=5, fill=9),
    "Crop": ops.Crop(-3, 7, 30, 31),
    "Pad": ops.Pad(multiple=16),
    "Normalize": ops.Normalize(0.5, 0.25),
    "Tokenize": lambda root: ops.Tokenize(tokenizer_file(root), "a text", eos=3),
    "Chat": _conversations,
    "RandomItems": lambda root: fl.Pipeline(
        table_of_lists(root, ["text"]), [ops.RandomItems(2, ["image", "a text"])]
    ),
    "PadTo": ops.PadTo(12, field="a tokens", lengths="counts"),
    "Truncate": ops.Truncate(3, "a tokens"),
    "Resample": ops.Resample(11025),
    "AudioCrop": ops.AudioCrop(0.15),
    "LogMel": ops.LogMel(20),
    "SpecAugment": lambda root: [ops.LogMel(20), ops.SpecAugment(freq_mask_param=5)],
    "SampleFrames": [
        ops.SampleFrames(5, fps=20),
        ops.SampleFrames(3, uniform=True),
        ops.SampleFrames(2, 2),
    ],
    "ColorJitter": ops.ColorJitter(0.4, 0.4, 0.4, 0.2),
    "GaussianBlur": ops.GaussianBlur(3),
    "RandomApply": ops.RandomApply([ops.Resize((9, 8)), ops.RandomGrayscale(1)]),
    "RandomChoice": ops.RandomChoice([ops.Resize((9, 8)), ops.RandomFlip(1), ops.Pad(multiple=7)]),
    "RandomShortestSize": ops.RandomShortestSize([12, 20], 24),
    "ScaleJitter": ops.ScaleJitter((30, 20)),
    "RandomSolarize": ops.RandomSolarize(128),
    "RandomRotation": ops.RandomRotation(50, "bilinear", expand=True),
    "RandomAffine": ops.RandomAffine(30, (0.2, 0.1), (0.6, 1.5), 20, fill=9),
    "RandomPerspective": ops.RandomPerspective(0.6, 0.8, fill=9),
    "TimmRandAugment": ops.TimmRandAugment(3, 9, 0.5, p=0.9, increasing=True),
    "Letterbox": ops.Letterbox((20, 28)),
    "Mosaic": lambda root: fl.Pipeline(
        table_with(root, [kind for kind in KINDS if kind not in ("audio", "video")]),
        [ops.RandomFlip(), ops.RandomApply([ops.Mosaic(20), ops.RandomCrop(24)], 0.8)],
        geometry=True,
    ),
    "FilterBoxes": lambda root: fl.Pipeline(
        poses(root, SIZE), [ops.CenterCrop(24), ops.FilterBoxes(2, 0.7)]
    ),
    "Map": ops.Map("users_code:invert", fields=["image"], kinds={"noise": "plain"}),
    "Views": ops.Views({"a": [ops.RandomResizedCrop(9)], "b": [ops.RandomFlip()]}),
}
