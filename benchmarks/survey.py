"""Every feature, through each interface, on a small and a large input, against its best peer.

The inputs are made here, of other pictures and sizes than those that the code was tuned on. It ends
with one table, worst first, which also has the rows that the other scripts have recorded.
"""

import argparse
import json
import os
import re
import statistics
import tempfile
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import media
import recipes
import text
from common import ANY_VALUES, COCO, IS_TINY, recorded, sized
from contenders import CORES
from interfaces import INTERFACES, RAGGED
from turns import Contender, Setting, exit_if_any_failed, record_lead, take_turns


@dataclass
class Race:
    setting: Setting
    ours: Contender
    peers: dict
    batch: int
    interfaces: tuple = INTERFACES
    variables: dict = field(default_factory=dict)


def pictures(folder, width, height, suffix, **options):
    """A large one is a sheet of scenes, so that it has as much detail as a photograph."""
    scenes = [Image.open(each).convert("RGB") for each in sorted(COCO.glob("images/**/*.jpg"))]
    (place := Path(folder, "data", "0")).mkdir(parents=True)
    across, down, rng = -(-width // 640), -(-height // 480), np.random.default_rng(0)
    tiles = [each.resize((-(-width // across), -(-height // down))) for each in scenes]
    for number in range(sized(12 if across > 1 else 300, 8)):
        sheet = Image.new("RGB", (width, height))
        for row, column in np.ndindex(down, across):
            tile = tiles[rng.integers(len(tiles))]
            sheet.paste(tile, (column * tile.width, row * tile.height))
        sheet.save(place / f"{number}.{suffix}", **options)
    return place.parent


def crops(size, side, suffix, options, folder):
    data, is_small = pictures(folder, *size, suffix, **options), size[0] < 500
    peers = {
        "DALI": Contender("dali", ("cpu", 1), "peers"),
        "torch DataLoader": Contender("torch_loader"),
    }
    setting = Setting("contenders", (data, folder, "uint8"), {}, 64 if is_small else 8, 8, 128)
    batch, variables = 64 if is_small else 8, {"BENCH_SIDE": str(side)}
    return Race(setting, Contender("feedline"), peers, batch, variables=variables)


def recipe(name, size, folder):
    peers = dict(recipes.RECIPES[name][1])
    ours, data = peers.pop("Feedline"), pictures(folder, *size, "jpg", quality=90)
    return Race(Setting("recipe_contenders", (data, folder, ""), {}, 8, 8, 64), ours, peers, 8)


def instances(scale, folder):
    document = json.loads((COCO / "instances.json").read_text())
    root = Path(folder, "shared", "coco")
    for entry in document["images"]:
        size = entry["width"], entry["height"] = [
            round(scale * entry[n]) for n in ("width", "height")
        ]
        (path := root / "images" / entry["file_name"]).parent.mkdir(parents=True, exist_ok=True)
        Image.open(COCO / "images" / entry["file_name"]).resize(size).save(path, quality=90)
    document["annotations"] = [each for each in document["annotations"] if not each["iscrowd"]]
    for note in document["annotations"]:
        note["bbox"], *note["segmentation"] = (
            [scale * value for value in each] for each in (note["bbox"], *note["segmentation"])
        )
    (root / "instances.json").write_text(json.dumps(document))
    race = replace(recipe("mask_rcnn", (64, 64), folder), interfaces=RAGGED, batch=4)
    return replace(race, variables={"BENCH_DATA": str(root.parent)})


def packed(pieces, batch, folder):
    path = text.token_file(f"{folder}/a.bin", pieces)
    peers = {f"torch, {n} workers": Contender("memmap", (path, "all", n)) for n in (0, CORES)}
    peers["Grain"] = Contender("grain_rows", (path, "all", 0))
    return Race(Setting("text_contenders", (), {}, 300), Contender("packed", (path,)), peers, batch)


def tokenizing(words, batch, folder):
    """The words are dealt anew, so no text repeats."""
    known, rng = text.WIKITEXT.read_text().split(), np.random.default_rng(0)
    with open(path := f"{folder}/a.jsonl", "w") as file:
        for _ in range(count := sized(1 << 20, 1 << 14) // words):
            chosen = rng.integers(len(known), size=rng.integers(words // 2, words * 3 // 2))
            print(json.dumps({"text": " ".join(known[each] for each in chosen)}), file=file)
    given, setting = (path, text.tokenizer_file()), Setting("text_contenders", (), {}, 30, 8, count)
    peers = {"encode_batch": Contender("encode_batch", given)}
    return Race(setting, Contender("tokenized", given), peers, batch, RAGGED)


def table(rows, columns, batch, folder):
    path = text.table_file(folder, sized(rows, 1 << 13), columns)
    peers = {f"torch, {n} workers": Contender("arrays", (path, n)) for n in (0, CORES)}
    return Race(Setting("text_contenders", (), {}, 100), Contender("table", (path,)), peers, batch)


def speech(rate, seconds, folder):
    folder = media.flacs(f"{folder}/data", rate, count := sized(256, 16), sized(seconds, 2))
    peers = {"torch DataLoader": Contender("speech_torch", (folder,))}
    peers["Lhotse"] = Contender("speech_lhotse", (folder, "WhisperFbank"), tolerance=ANY_VALUES)
    setting = Setting("media_contenders", (), {}, 12, 8, count)
    return Race(setting, Contender("speech", (folder,)), peers, 8, RAGGED)


def video(size, folder):
    folder = media.clips(f"{folder}/data", 60, 16, sized(size, (128, 96)), 90)
    peers = {
        name: Contender("video_torch", (folder, 2, name), needs_ffmpeg=name != "av")
        for name in ("av", "torchcodec")
    }
    setting = Setting("media_contenders", (), {}, 16, 24, 32)
    return Race(setting, Contender("video", (folder, 2)), peers, 2, (*RAGGED, "JAX"))


JPEG, FAST_PNG = {"quality": 90}, {"compress_level": 3}
# For each feature and input, what makes its race in a folder.
FEATURES = {
    "JPEG crops": {
        "64 by 64": partial(crops, (64, 64), 56, "jpg", JPEG),
        "12 megapixels": partial(crops, (4032, 3024), 224, "jpg", JPEG),
    },
    "PNG crops": {
        "48 by 48": partial(crops, (48, 48), 48, "png", FAST_PNG),
        "2 megapixels": partial(crops, (2048, 1024), 512, "png", FAST_PNG),
    },
    "WebP crops": {
        "96 by 96": partial(crops, (96, 96), 64, "webp", JPEG),
        "1 megapixel": partial(crops, (1280, 960), 224, "webp", JPEG),
    },
    "DeiT's recipe": {
        "160 by 120": partial(recipe, "deit", (160, 120)),
        "3 megapixels": partial(recipe, "deit", (2048, 1536)),
    },
    "DINO's views": {
        "160 by 120": partial(recipe, "dino", (160, 120)),
        "3 megapixels": partial(recipe, "dino", (2048, 1536)),
    },
    "Mask R-CNN's recipe": {
        "COCO at a half": partial(instances, 0.5),
        "COCO at three times": partial(instances, 3),
    },
    "Packed rows": {
        "10^7 tokens, batch 4": partial(packed, 1, 4),
        "2 x 10^8 tokens, batch 128": partial(packed, 20, 128),
    },
    "Tokenizing": {
        "16 words": partial(tokenizing, 16, 64),
        "4,096 words": partial(tokenizing, 4096, 8),
    },
    "A table, shuffled": {
        "8 columns, batch 64": partial(table, 1 << 16, 8, 64),
        "200 columns, batch 4,096": partial(table, 1 << 19, 200, 4096),
    },
    "Log-mel spectra": {
        "8 kHz, to 2 s": partial(speech, 8000, 2),
        "48 kHz, to 30 s": partial(speech, 48000, 30),
    },
    "Video clips": {"180p": partial(video, (320, 180)), "720p": partial(video, (1280, 720))},
}


def measure(feature, size, race, wanted, rounds):
    through = [each for each in race.interfaces if each == "NumPy" or each in wanted]
    ours = {
        each: replace(
            race.ours,
            environment="mxnet" * (each == "Gluon"),
            variables={"BENCH_INTERFACE": each},
        )
        for each in through
    }
    variables = {"BENCH_BATCH": str(race.batch), "BENCH_SECONDS": "1"} | race.variables
    rates, _ = take_turns(replace(race.setting, variables=variables), ours | race.peers, rounds)
    peers = {name: rates[name] for name in race.peers if name in rates}
    for interface in (each for each in ours if each in rates):
        record_lead(feature, size, interface, {interface: rates[interface], **peers})
    print(f"{feature}, {size}:", {n: round(statistics.median(r)) for n, r in rates.items()})


def print_table():
    rows = {}
    for feature, size, interface, peer, ratio in recorded():
        row = rows.setdefault((feature, size), {})
        row["peer"], row[interface] = peer, ratio
    print(f"\n| Feature | Input | Best peer | {' | '.join(INTERFACES)} |")
    print("|---" * (3 + len(INTERFACES)) + "|")
    for names, row in sorted(
        rows.items(), key=lambda r: min(r[1].get(i, np.inf) for i in INTERFACES)
    ):
        ratios = (f"{row[each]:.2f}" if each in row else "" for each in INTERFACES)
        print("|", " | ".join([*names, row["peer"], *ratios]), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=sized(2, 1))
    parser.add_argument(
        "--only", default=sized("", "JPEG.*64|table.*8 col"), help="A pattern for the rows' names."
    )
    parser.add_argument(
        "--through", nargs="*", choices=INTERFACES, default=INTERFACES[: 3 if IS_TINY else None]
    )
    flags = parser.parse_args()
    for name, inputs in FEATURES.items():
        for title, race_in in inputs.items():
            if re.search(flags.only, f"{name}, {title}"):
                with tempfile.TemporaryDirectory() as scratch:
                    os.environ["FEEDLINE_INDEX_DIR"] = f"{scratch}/indexes"
                    measure(name, title, race_in(scratch), flags.through, flags.rounds)
    print_table()
    exit_if_any_failed()
