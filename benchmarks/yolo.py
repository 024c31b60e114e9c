"""YOLO's default training recipe at 640 on COCO's photographs, against Ultralytics' own loader."""

import argparse
import collections
import json
import os
import tempfile
from pathlib import Path

from common import COCO, sized
from contenders import CORES
from turns import Contender, exit_if_any_failed, race_in, record_lead
from yolo_contenders import PEER

# These fit in both caches. From files there are more, as Ultralytics keeps its latest 128 images.
DISTINCT, FROM_FILES = sized(512, 8), sized(4096, 8)
HAS_PEER = (PEER / "ultralytics").exists()


def write_data_set(root, count):
    """Each of the first copies of a photograph has a comment of its own, or a cache would tell."""
    document = json.loads((COCO / "instances.json").read_text())
    classes = {each["id"]: number for number, each in enumerate(document["categories"])}
    objects = collections.defaultdict(list)
    for each in document["annotations"]:
        objects[each["image_id"]] += [each] * (not each["iscrowd"])
    for folder in "images", "labels":
        (root / folder / "train").mkdir(parents=True)
    for number in range(count):
        image = document["images"][number % DISTINCT % len(document["images"])]
        if number < DISTINCT:
            data = (COCO / "images" / image["file_name"]).read_bytes()
            comment = b"\xff\xfe\x00\x08%06d" % number
            (root / f"images/train/{number}.jpg").write_bytes(data[:2] + comment + data[2:])
        else:
            os.link(
                root / f"images/train/{number % DISTINCT}.jpg", root / f"images/train/{number}.jpg"
            )
        lines, sides = [], [image["width"], image["height"]] * 2
        for each in objects[image["id"]]:
            x, y, width, height = (
                value / side for value, side in zip(each["bbox"], sides, strict=True)
            )
            box = x + width / 2, y + height / 2, width, height
            lines.append(f"{classes[each['category_id']]} {' '.join(f'{n:.6f}' for n in box)}\n")
        (root / f"labels/train/{number}.txt").write_text("".join(lines))
    names = [each["name"] for each in document["categories"]]
    (root / "data.yaml").write_text(json.dumps({"train": "images/train", "names": names}))
    return root / "data.yaml"


def peers(counts, *more):
    named = {f"Ultralytics, workers={n}": Contender("ultralytics", (n, *more)) for n in counts}
    return named if HAS_PEER else {}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=sized(3, 1))
    flags = parser.parse_args()
    if not HAS_PEER:
        print(f"Left out Ultralytics: it is not installed in {PEER}")
    plain = {"Feedline": Contender("feedline")}
    plain |= sized({"Feedline, keeping no marks": Contender("feedline", ("nothing",))}, {})
    cached = {"Feedline, with its cache": Contender("feedline", ("cache",))}
    # It allows no more workers than cores.
    work = [
        ("From files", FROM_FILES, plain | peers(sized({max(CORES // 2, 1), CORES}, [0]))),
        ("From memory", DISTINCT, cached | peers(sized([CORES], [0]), "ram")),
    ]
    for title, count, named in work:
        with tempfile.TemporaryDirectory() as scratch:
            arguments = write_data_set(Path(scratch, "data"), count), scratch
            options = {"unmeasured": 12, "measured": 32, "checked_samples": sized(128, 8)}
            given = "yolo_contenders", "Images", title, named, sized(16, 8), flags.rounds
            rates = race_in(*given, "Ultralytics", arguments=arguments, **options)
        rates.pop("Feedline, keeping no marks", None)
        if HAS_PEER:
            record_lead("YOLO's recipe", title, "NumPy", rates)
    exit_if_any_failed()
