"""Samples per second for the recipes in examples/, and for other formats than baseline JPEG."""

import argparse
import tempfile
from pathlib import Path

from PIL import Image

from common import PHOTOS, ROOT, photographs
from images import exit_if_any_failed, print_rates, take_turns

TEST, PEERS = (ROOT / ".venvs" / name / "bin" / "python" for name in ("test", "peers"))
# For each recipe: its batch size, and its peers as functions of recipe_contenders.py.
RECIPES = {
    "deit": (
        64,
        {
            "torch, v2 on tensors": (TEST, "deit_torch", "tensors"),
            "torch, v2 on Pillow": (TEST, "deit_torch", "pillow"),
            "torch, timm": (TEST, "deit_torch", "timm"),
            "DALI": (PEERS, "deit_dali"),
            "DALI, one more thread": (PEERS, "deit_dali", "1"),
        },
    ),
    "mask_rcnn": (
        8,
        {
            "torch, v2 on tensors": (TEST, "mask_rcnn_torch", "tensors"),
            "torch, v2 on Pillow": (TEST, "mask_rcnn_torch", "pillow"),
        },
    ),
    "dino": (
        32,
        {
            "torch, v2 on tensors": (TEST, "dino_torch", "tensors"),
            "torch, Pillow as in DINO": (TEST, "dino_torch", "pillow"),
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
    "Feedline": (TEST, "feedline"),
    "DALI": (PEERS, "dali"),
    "DALI, one more thread": (PEERS, "dali", "cpu", "1"),
    "DALI, decoding whole": (PEERS, "dali", "cpu", "0", "whole"),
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


def commands_of(contenders, script, settings, *arguments):
    script = ROOT / "benchmarks" / script
    return {
        name: ["env", *settings, python, script, *arguments, *own]
        for name, (python, *own) in contenders.items()
    }


def race_in(script, unit, title, contenders, batch, rounds, *peers, unmeasured=100):
    """Each contender is a function of the script, with its arguments."""
    print(f"\n{title}, batch {batch}: median (range) of {rounds} rounds\n", flush=True)
    contenders = {name: (TEST, *map(str, words)) for name, words in contenders.items()}
    commands = commands_of(contenders, script, [f"BENCH_BATCH={batch}"])
    print_rates(take_turns(commands, rounds, unmeasured, 32)[0], *peers, unit=unit)


def measure(work, data, folder, rounds):
    if work in RECIPES:
        batch, peers = RECIPES[work]
        contenders, settings = (
            {"Feedline": (TEST, "recipe", work), **peers},
            [f"BENCH_BATCH={batch}"],
        )
        commands = commands_of(contenders, "recipe_contenders.py", settings, data, folder, "")
        return take_turns(commands, rounds, unmeasured=20, measured=24)[0]
    suffix, side, options = FORMATS[work]
    data = converted(data, f"{folder}/data", suffix, side, options)
    settings = [f"BENCH_SIDE={side}"] if side else []
    commands = commands_of(DECODERS, "contenders.py", settings, data, folder, "uint8")
    return take_turns(commands, rounds, unmeasured=400 if side else 20, measured=32)[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=PHOTOS, help="a folder of CLASS/*.jpg")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", nargs="+", choices=[*RECIPES, *FORMATS])
    flags = parser.parse_args()
    for each in flags.work or [*RECIPES, *FORMATS]:
        print(f"\n{each}: median (range) of {flags.rounds} rounds\n", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            print_rates(measure(each, flags.data, scratch, flags.rounds), "torch", "DALI")
    exit_if_any_failed()
