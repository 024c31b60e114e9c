"""Rasters of 13 bands with their masks, against torch's DataLoader with torchvision."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import tifffile
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

import feedline as fl
from common import PHOTOS, as_images, photographs, race, record, sized
from feedline.torch import DataLoader
from ragged import peer

BANDS, STORED_SIDE, SIDE, BATCH = 13, 256, 128, 16
MEAN, STD = [2000.0] * BANDS, [1000.0] * BANDS
READERS = {"npy": np.load, "tif": tifffile.imread}


def write_tiles(folder, suffix):
    """Each is made of a photograph's channels, in 12 bits."""
    for name in ("tiles", "masks"):
        (folder / name).mkdir(parents=True)
    for number, (name, _) in enumerate(photographs(PHOTOS)):
        rgb = np.asarray(Image.open(name).convert("RGB").resize((STORED_SIDE, STORED_SIDE)))
        bands, path = (
            np.tile(rgb, 5)[..., :BANDS] * np.uint16(16),
            folder / f"tiles/{number}.{suffix}",
        )
        if suffix == "npy":
            np.save(path, bands)
        else:
            tifffile.imwrite(path, bands, photometric="minisblack", planarconfig="contig")
        Image.fromarray(rgb[..., 0] // 64).save(folder / f"masks/{number}.png")


class Tiles(torch.utils.data.Dataset):
    def __init__(self, folder, suffix):
        self.folder, self.suffix = folder, suffix
        self.count = len(list((folder / "tiles").iterdir()))
        steps = [v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip(), v2.Normalize(MEAN, STD)]
        self.transform = v2.Compose(steps)

    def __len__(self):
        return 100 * self.count

    def __getitem__(self, index):
        number = index % self.count
        bands = READERS[self.suffix](self.folder / f"tiles/{number}.{self.suffix}")
        image = tv_tensors.Image(torch.from_numpy(bands.astype(np.float32)).permute(2, 0, 1))
        mask = tv_tensors.Mask(np.array(Image.open(self.folder / f"masks/{number}.png")))
        return tuple(each.as_subclass(torch.Tensor) for each in self.transform(image, mask))


def fields(image, mask):
    return {"image": as_images(image), "mask": mask}


def tiles(folder, suffix, rounds):
    write_tiles(folder, suffix)
    source = fl.sources.ImageMasks(folder / "tiles", folder / "masks").declare({"image": "raster"})
    ops = [fl.ops.RandomResizedCrop(SIDE), fl.ops.RandomFlip(), fl.ops.Normalize(MEAN, STD)]
    theirs = peer(Tiles(folder, suffix), BATCH, None)
    with DataLoader(fl.Pipeline(source, ops), BATCH, last_batch="drop") as ours:
        views = lambda batch: fields(batch["image"], batch["mask"]), lambda batch: fields(*batch)
        leads = race(f".{suffix}", ours, theirs, BATCH, 64, rounds, views)
    record("Rasters", f"13 bands, in .{suffix}", "torch", "torch", leads)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=sized(3, 1))
    flags = parser.parse_args()
    torch.set_num_threads(1)
    print("| Files | Feedline, samples/s | torch DataLoader | Lead |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for each in READERS:
            tiles(Path(scratch, each), each, flags.rounds)
