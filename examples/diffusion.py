"""Trains a small denoiser on buckets of captioned images, with SDXL's size and crop conditioning.

python examples/make_data.py captions
python examples/diffusion.py "data/captions/*.tar"
"""

import argparse
import itertools

import feedline as fl


def scores_well(sample):
    """The filter of diffusion.yaml too. img2dataset writes a missing score as null, or as NaN."""
    return (sample["json"]["aesthetic"] or 0) >= 5


def time_ids(batch):
    """For each image: its original height and width, its crop's top and left, and the bucket."""
    matrix, original = batch["transform"], batch["original_size"]
    top = -matrix[:, 1, 2]
    # In a mirrored image, the original's right edge is the one that lies to the left.
    left = -matrix[:, 0, 2] - (matrix[:, 0, 0] * original[:, 1]).clamp(max=0)
    ids = matrix.new_empty(len(matrix), 6)
    ids[:, :2], ids[:, 2], ids[:, 3] = original, top.round(), left.round()
    ids[:, 4], ids[:, 5] = batch["image"].shape[-2:]
    return ids


def main():
    # Here, since a worker that imports this file for its filter needs no torch.
    import torch

    from feedline.torch import DataLoader

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tars")
    parser.add_argument("--steps", type=int, default=60)
    flags = parser.parse_args()

    source = fl.sources.WebDataset(flags.tars).declare({"txt": "text", "json": "json"})
    ops = [
        fl.ops.RandomFlip(),
        fl.ops.ResizeToBucket([(64, 64), (56, 72), (72, 56), (48, 80), (80, 48)], crop="random"),
        fl.ops.Normalize(0.5, 0.5),
    ]
    pipeline = fl.Pipeline(source.filter(scores_well, ["json"]), ops, geometry=True)

    torch.manual_seed(0)
    first, last = torch.nn.Conv2d(3, 32, 5, padding=2), torch.nn.Conv2d(32, 3, 5, padding=2)
    embedding = torch.nn.Linear(7, 32)
    optimizer = torch.optim.AdamW(torch.nn.ModuleList([first, last, embedding]).parameters(), 3e-3)
    with DataLoader(pipeline, 8, bucket_by="image") as loader:
        for step, batch in enumerate(itertools.islice(loader.stream(), flags.steps)):
            images = batch["image"]
            noise, levels = torch.randn_like(images), torch.rand(len(images), 1)
            noisy = torch.lerp(images, noise, levels[..., None, None])
            condition = embedding(torch.hstack([levels, time_ids(batch) / 1024]))
            predicted = last((first(noisy) + condition[..., None, None]).relu())
            optimizer.zero_grad()
            (loss := torch.nn.functional.mse_loss(predicted, noise)).backward()
            optimizer.step()
            caption = bytes(batch["txt"][0].numpy()).decode()
            print(f"step {step}: loss {loss.item():.2f} on {tuple(images.shape)}, {caption!r}")


if __name__ == "__main__":
    main()
