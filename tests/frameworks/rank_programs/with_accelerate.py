import torch
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator, DataLoaderConfiguration

import feedline.torch
from common import PHASE, ROOT, SIZE, die, pipeline, points, report, weights_of
from feedline.huggingface import DataLoader

EPOCHS, FIELDS = 2, ["x", "label", "ids"]


def train(name, loader, dies_at=None, resumes=False, skips=False):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Dropout(), torch.nn.Linear(8, 3))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, EPOCHS * len(loader) // 2)
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
    rates, first_epoch, done = [], 0, 0
    if resumes:
        accelerator.load_state(ROOT / "state")
        first_epoch, done = 1, 2
    for epoch in range(first_epoch, EPOCHS):
        loader.set_epoch(epoch)
        batches = accelerator.skip_first_batches(loader, done) if skips else loader
        for step, batch in enumerate(batches, done):
            with accelerator.accumulate(model):
                loss = torch.nn.functional.cross_entropy(model(batch["x"]), batch["label"])
                accelerator.backward(loss)
                optimizer.step(), schedule.step(), optimizer.zero_grad()
            rates.append([*schedule.get_last_lr(), accelerator.sync_gradients])
            if (epoch, step) == dies_at:
                accelerator.save_state(ROOT / "state")
                die()
    report(accelerator.process_index, **{name: weights_of(model), f"{name}_rates": rates})


def gathered(batches):
    return [n for batch in batches for n in accelerator.gather_for_metrics(batch["ids"]).tolist()]


def ours(**options):
    return DataLoader(points(), 8, fields=FIELDS, **options)


accelerator = Accelerator(cpu=True)
rank, saved = accelerator.process_index, feedline.torch.DataLoader(points(), 8, fields=["ids"])
if PHASE == "first":
    for size in (SIZE, 64, 59, 3):
        part = DataLoader(points().source.take(size), 8, False, fields=["ids"])
        report(rank, **{f"gathered{size}": gathered(accelerator.prepare(part))})
    budgeted = accelerator.prepare(DataLoader(pipeline("tokens"), batch_budget=30, fields=["ids"]))
    report(rank, budgeted=[batch["ids"].tolist() for batch in budgeted], steps=len(budgeted))
    skipped = accelerator.skip_first_batches(accelerator.prepare(ours(shuffle=False)), 3)
    report(rank, skipped=gathered(skipped))
    splitting = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(split_batches=True))
    report(rank, split=[len(batch["ids"]) for batch in splitting.prepare(ours())])
    next(batches := iter(saved))
    dcp.save({"loader": saved}, checkpoint_id=ROOT / "dcp")
    report(rank, rest=[batch["ids"].tolist() for batch in batches])
    rows = [{"x": torch.zeros(2), "label": 0}] * SIZE
    train("torchs", torch.utils.data.DataLoader(rows, 8))
    train("unbroken", ours())
    train("killed", ours(), dies_at=(1, 1))
else:
    dcp.load({"loader": saved}, checkpoint_id=ROOT / "dcp")
    report(rank, rest_again=[batch["ids"].tolist() for batch in saved])
    train("resumed", ours(), resumes=True)
    train("skipping", ours(), resumes=True, skips=True)
