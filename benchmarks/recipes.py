"""Samples per second for the recipes in examples/, and for other formats than baseline JPEG."""

import argparse
import tempfile
from pathlib import Path

from PIL import Image

from common import PHOTOS, photographs, sized
from turns import Contender, Setting, exit_if_any_failed, print_rates, take_turns

# For each recipe: its batch size, and its contenders as functions of recipe_contenders.py.
RECIPES = {
    "deit": (
        64,
        {
            "Feedline": Contender("deit"),
            "torch, v2 on tensors": Contender("deit_torch", ("tensors",)),
            "torch, v2 on Pillow": Contender("deit_torch", ("pillow",)),
            "torch, timm": Contender("deit_torch", ("timm",)),
            "DALI": Contender("deit_dali", environment="peers"),
            "DALI, one more thread": Contender("deit_dali", (1,), "peers"),
        },
    ),
    "mask_rcnn": (
        8,
        {
            "Feedline": Contender("mask_rcnn"),
            "torch, v2 on tensors": Contender("mask_rcnn_torch", ("tensors",)),
            "torch, v2 on Pillow": Contender("mask_rcnn_torch", ("pillow",)),
        },
    ),
    "dino": (
        32,
        {
            "Feedline": Contender("dino"),
            "torch, v2 on tensors": Contender("dino_torch", ("tensors",)),
            "torch, Pillow as in DINO": Contender("dino_torch", ("pillow",)),
        },
    ),
}
# For each format: its suffix, the side of its images if they are shrunk, and how it is saved.
FORMATS = {
    "small-png": ("png", 32, {}),
    "png": ("png", None, {}),
    "progressive": ("jpg", None, {"progressive": True, "quality": 90}),
    "webp": ("webp", None, {"quality": 85}),
}
# Functions of contenders.py.
DECODERS = {
    "Feedline": Contender("feedline"),
    "DALI": Contender("dali", environment="peers"),
    "DALI, one more thread": Contender("dali", ("cpu", 1), "peers"),
    "DALI, decoding whole": Contender("dali", ("cpu", 0, "whole"), "peers"),
}


def converted(root, folder, suffix, side, options):
    """Small ones are saved three times, so that an epoch is as long as CIFAR's."""
    for name, label in photographs(root):
        (place := Path(folder, f"{label:04}")).mkdir(parents=True, exist_ok=True)
        image = Image.open(name).convert("RGB")
        image.info.clear()  # Some decoders would spend time on a colour profile.
        image = image.resize((side, side)) if side else image
        for copy in range(3 if side else 1):
            image.save(place / f"{Path(name).stem}-{copy}.{suffix}", **options)
    return folder


def measure(work, data, folder, rounds):
    if work in RECIPES:
        batch, contenders = RECIPES[work]
        variables, samples = {"BENCH_BATCH": str(batch)}, sized(256, 16)
        setting = Setting("recipe_contenders", (data, folder, ""), variables, 20, 24, samples)
        return take_turns(setting, contenders, rounds)[0]
    suffix, side, options = FORMATS[work]
    data = converted(data, f"{folder}/data", suffix, side, options)
    variables = {"BENCH_SIDE": str(side)} if side else {}
    setting = Setting("contenders", (data, folder, "uint8"), variables, 400 if side else 20)
    return take_turns(setting, DECODERS, rounds)[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=PHOTOS, help="a folder of CLASS/*.jpg")
    parser.add_argument("--rounds", type=int, default=sized(3, 1))
    parser.add_argument("--work", nargs="+", choices=[*RECIPES, *FORMATS])
    flags = parser.parse_args()
    for each in flags.work or [*RECIPES, *FORMATS]:
        print(f"\n{each}: median (range) of {flags.rounds} rounds\n", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            print_rates(measure(each, flags.data, scratch, flags.rounds), "torch", "DALI")
    exit_if_any_failed()
