"""Fine-tunes a ResNet-18 from a CSV file with the columns `path` and `label`.

python examples/csv_finetune.py labels.csv --weights resnet18.pt
"""

import argparse
import itertools

import torch
import torchvision

import feedline as fl
from feedline.torch import DataLoader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("manifest", help="its paths start from its own folder")
parser.add_argument("--weights", help="a ResNet-18's state dict, such as torchvision's or timm's")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--size", type=int, default=224)
flags = parser.parse_args()

table = fl.sources.Table(flags.manifest, columns={"image": "path", "label": "label"})
table = table.declare({"image": "image", "label": "class"})
# Split first, so that no image is in both parts, and balance only the part that is trained on.
train, held_out = table.split([0.8, 0.2], by="label")

ops = fl.ops
normalize = ops.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
augment = [ops.RandomResizedCrop(flags.size, scale=(0.35, 1)), ops.RandomFlip(), normalize]
centre = [ops.Resize(flags.size * 8 // 7), ops.CenterCrop(flags.size), normalize]
training = DataLoader(fl.Pipeline(train.balance("label"), augment), 16, last_batch="drop")
validation = DataLoader(fl.Pipeline(held_out, centre), 64, shuffle=False)
classes = training.classes

torch.manual_seed(0)
model = torchvision.models.resnet18()
if flags.weights:
    model.load_state_dict(torch.load(flags.weights))
model.fc = torch.nn.Linear(model.fc.in_features, len(classes))
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=flags.steps)

seen = torch.zeros(len(classes), dtype=torch.int64)
for batch in itertools.islice(training.stream(), flags.steps):
    loss = torch.nn.functional.cross_entropy(model(batch["image"]), batch["label"])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
    seen += batch["label"].bincount(minlength=len(classes))

model.eval()
with torch.no_grad():
    pairs = [(model(batch["image"]).argmax(1), batch["label"]) for batch in validation]
guesses, labels = map(torch.cat, zip(*pairs, strict=True))
for label, name in enumerate(classes):
    right = guesses[labels == label] == label
    print(f"{name}: {right.sum()} of the {len(right)} held out, seen {seen[label]} times")
print(f"held-out accuracy {(guesses == labels).float().mean():.2f}")
