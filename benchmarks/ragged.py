"""Bucketing, text and detection against torch's DataLoader, and the time to open a source."""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.io import decode_image
from torchvision.transforms import v2

import feedline as fl
from common import DATA, as_array, as_images, race, record, sized
from feedline.torch import DataLoader
from feedline_server.engine.opening import open_reader
from feedline_server.storage.storage import Storage

SENTENCES = DATA / "text" / "wikitext2_test_sentences.txt"
RANKS, BATCH, SIDE = 4, 32, 300


def bucketing():
    def show(name, steps):
        """`steps` has the lengths of each rank's batch."""
        totals = np.array([[batch.sum() for batch in step] for step in steps])
        delivered = sum(batch.max() * len(batch) for step in steps for batch in step)
        heaviest = (totals.max(axis=1) / totals.mean(axis=1)).mean() - 1
        print(f"| {name} | {1 - totals.sum() / delivered:.1%} | {heaviest:.1%} |")

    print("| Order | Padding | Heaviest rank over the mean |\n|---|---|---|")
    pipeline = fl.Pipeline(fl.sources.TextLines(SENTENCES))
    for name, field in [('bucket_by="tokens"', "tokens"), ("no bucketing", None)]:
        loaders = [
            fl.Loader(pipeline, BATCH, rank=r, world_size=RANKS, bucket_by=field)
            for r in range(RANKS)
        ]
        steps = [step for _ in range(sized(5, 1)) for step in zip(*loaders, strict=True)]
        show(name, [[batch["tokens"].shapes[:, 0] for batch in step] for step in steps])
    lengths = np.sort([len(line.split()) for line in SENTENCES.read_text().splitlines()])
    batches = np.split(lengths, range(BATCH, len(lengths), BATCH))
    shuffled = [batches[n] for n in np.random.default_rng(0).permutation(len(batches))]
    for name, dealt in [
        ("sorted, batches shuffled", shuffled),
        ("sorted, batches in order", batches),
    ]:
        show(name, [dealt[n : n + RANKS] for n in range(0, len(dealt) - RANKS + 1, RANKS)])


def peer(samples, batch_size, collate):
    options = {"num_workers": 2, "persistent_workers": True, "drop_last": True}
    return torch.utils.data.DataLoader(samples, batch_size, True, collate_fn=collate, **options)


def pad(samples):
    return torch.nn.utils.rnn.pad_sequence(samples, True), torch.tensor(list(map(len, samples)))


def unpadded(tokens, lengths):
    return {"tokens": [row[:length] for row, length in zip(tokens, lengths, strict=True)]}


def text(rounds):
    pipeline = fl.Pipeline(fl.sources.TextLines(SENTENCES))
    with DataLoader(pipeline, BATCH, padded=True, last_batch="drop") as ours:
        # The peer's text is tokenized beforehand too.
        ids = {word: number for number, word in enumerate(ours.vocabulary)}
        lines = SENTENCES.read_text().splitlines()
        samples = [torch.tensor([ids[word] for word in line.split()]) for line in lines]
        views = lambda b: unpadded(b["tokens"], b["tokens_lengths"]), lambda b: unpadded(*b)
        leads = race("text, padded", ours, peer(samples, BATCH, pad), BATCH, 3000, rounds, views)
    record("Padded text", "Sentences", "torch", "torch", leads)


class Detection(torch.utils.data.Dataset):
    def __init__(self, document):
        self.images = document["images"]
        self.notes = {image["id"]: [] for image in self.images}
        for note in document["annotations"]:
            x, y, width, height = note["bbox"]
            self.notes[note["image_id"]].append([x, y, x + width, y + height, note["category_id"]])
        steps = [v2.RandomZoomOut(), v2.RandomIoUCrop(), v2.RandomHorizontalFlip()]
        self.transform = v2.Compose([*steps, v2.Resize((SIDE, SIDE)), v2.SanitizeBoundingBoxes()])

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        entry = self.images[index]
        image = decode_image(str(DATA / "coco" / "images" / entry["file_name"]), "RGB")
        rows = torch.tensor(self.notes[entry["id"]]).reshape(-1, 5)
        boxes = tv_tensors.BoundingBoxes(rows[:, :4], format="XYXY", canvas_size=image.shape[1:])
        return self.transform(image, {"boxes": boxes, "labels": rows[:, 4].long()})


def stack(samples):
    """Three tensors a batch, not two for each sample, which would cost the peer dearly."""
    images, targets = zip(*samples, strict=True)
    flat = [
        torch.cat([each[name].as_subclass(torch.Tensor) for each in targets]) for name in targets[0]
    ]
    return torch.stack(images), *flat, [len(each["labels"]) for each in targets]


def our_objects(batch):
    return {"image": as_images(batch["image"]), "boxes": batch["boxes"]}


def their_objects(batch):
    images, boxes, _, counts = map(as_array, batch)
    return {"image": as_images(images), "boxes": np.split(boxes, counts.cumsum()[:-1])}


def repeated_coco(folder, copies):
    document = json.loads((DATA / "coco" / "instances.json").read_text())
    for key, name in (("images", "id"), ("annotations", "image_id")):
        document[key] = [
            e | {name: e[name] + n * 10**7} for n in range(copies) for e in document[key]
        ]
    (folder / f"{copies}.json").write_text(json.dumps(document))
    return document, fl.sources.Coco(folder / f"{copies}.json", DATA / "coco" / "images")


def detection(folder, rounds):
    document, source = repeated_coco(folder, 50)
    ops = [
        fl.ops.RandomZoomOut(),
        fl.ops.RandomIoUCrop(),
        fl.ops.RandomFlip(),
        fl.ops.Resize((SIDE, SIDE)),
    ]
    with DataLoader(fl.Pipeline(source, ops), 16, last_batch="drop") as ours:
        theirs = peer(Detection(document), 16, stack)
        views = our_objects, their_objects
        leads = race("detection, SSD's ops", ours, theirs, 16, 48, rounds, views)
    record("SSD's recipe", "COCO", "torch", "torch", leads)


def opening(folder):
    def repeated(path, kind):
        def source(copies):
            (folder / f"{copies}-{path.name}").write_bytes(path.read_bytes() * copies)
            return kind(folder / f"{copies}-{path.name}")

        return source

    def seconds(source):
        began = time.perf_counter()
        open_reader(fl.Pipeline(source).to_proto().source, Storage(["/"]))
        return time.perf_counter() - began

    print(
        "\n| Source | First open, s | Ten times the size | Ratio | Indexed |\n" + "|---" * 5 + "|"
    )
    for name, source_of, copies in [
        ("TextLines", repeated(SENTENCES, fl.sources.TextLines), 4),
        ("LibSVM", repeated(DATA / "libsvm" / "agaricus.txt.test", fl.sources.LibSVM), 8),
        ("Coco", lambda copies: repeated_coco(folder, copies)[1], 30),
    ]:
        copies = sized(copies, 1)
        small, large = (min(seconds(source_of(n)) for _ in range(3)) for n in (copies, 10 * copies))
        seconds(source := source_of(10 * copies))
        print(
            f"| {name} | {small:.2f} | {large:.2f} | {large / small:.1f} | {seconds(source):.2f} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=sized(3, 1))
    flags = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FEEDLINE_INDEX_DIR"] = scratch
        bucketing()
        print("\n| Work | Feedline, samples/s | torch DataLoader | Lead |\n|---|---|---|---|")
        text(flags.rounds)
        detection(Path(scratch), flags.rounds)
        opening(Path(scratch))
