import contextlib
import os

import lightning
import torch
from lightning.fabric.strategies import ModelParallelStrategy as FabricsModelParallel
from lightning.pytorch.callbacks import (
    BasePredictionWriter,
    Checkpoint,
    ModelCheckpoint,
    OnExceptionCheckpoint,
)
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils import data

from common import EVEN, PHASE, ROOT, die, evenly, pipeline, points, report, rows, weights_of
from feedline.torch import DataLoader

FIELDS = ["x", "label", "ids", "weight"]
RANKS = int(os.environ["WORLD_SIZE"])


class Model(lightning.LightningModule):
    def __init__(self, dies_at=None):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.dies_at = torch.nn.Linear(2, 3), dies_at

    def training_step(self, batches):
        if self.global_step == self.dies_at:
            die()
        losses = (torch.nn.functional.cross_entropy(self.net(b["x"]), b["label"]) for b in batches)
        return sum(loss * batch["weight"] for loss, batch in zip(losses, batches, strict=True))

    def validation_step(self, batch, _, dataloader_idx=0):
        count = float(len(batch["ids"]))
        self.log("id", batch["ids"].double().mean(), batch_size=count, sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return batch["ids"].tolist()

    def predict_dataloader(self):
        return DataLoader(points(), 8, fields=FIELDS, drop_last=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


class Recorder(Model):
    """Trains on one loader, and keeps what it saw."""

    def __init__(self, fails_at=None):
        super().__init__()
        self.ids, self.losses, self.fails_at = [], [], fails_at

    def configure_model(self):
        pass

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # Lightning then sets the loader up early.
        return super().configure_optimizers()

    def training_step(self, batch):
        if self.global_step == self.fails_at:
            raise ArithmeticError
        loss = torch.nn.functional.cross_entropy(self.net(batch["x"]), batch["label"])
        self.ids += batch["ids"].tolist()
        self.losses.append(loss.item())
        return loss


class Writer(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        report(trainer.global_rank, indices=batch_indices[0])


def trainer_of(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options |= {
        "callbacks": [*callbacks],
        "enable_checkpointing": any(isinstance(each, Checkpoint) for each in callbacks),
    }
    options = {"strategy": "ddp", **quiet, **options}
    return lightning.Trainer(accelerator="cpu", devices=RANKS, **options)


def fit(name, model, checkpoint=None, **options):
    saver = ModelCheckpoint(ROOT / name, "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer = trainer_of(saver, **{"max_epochs": 3, **options})
    # Lightning cycles the short one, so its epochs are not the trainer's.
    loaders = [DataLoader(points(), size, fields=FIELDS) for size in (5, 12)]
    checkpoint = checkpoint and ROOT / checkpoint
    trainer.fit(model, loaders, DataLoader(points(), 8, fields=FIELDS), ckpt_path=checkpoint)
    report(trainer.global_rank, **{name: weights_of(model)})
    return trainer


def under_fabric():
    """The ids of a loader that is resumed in epoch 2, with Fabric and without."""
    wrapped, plain = (DataLoader(points(), 8, fields=["ids"]) for _ in range(2))
    plain.set_epoch(2, 1)
    wrapped.load_state_dict(plain.state_dict())
    wrapped = lightning.Fabric(accelerator="cpu").setup_dataloaders(wrapped)
    return [[b["ids"].tolist() for _ in range(2) for b in each] for each in (wrapped, plain)]


def recorded(loader, checkpoint=None, saves=None, **options):
    trainer, model = trainer_of(**options), Recorder()
    trainer.fit(model, loader, ckpt_path=checkpoint and ROOT / checkpoint)
    metrics = trainer.validate(model, loader, verbose=False)
    if saves:
        trainer.save_checkpoint(ROOT / saves)
    return model, metrics


def parity():
    own = rows(EVEN)
    sampler = data.DistributedSampler(own, RANKS, int(os.environ["RANK"]), shuffle=False)
    theirs, their_metrics = recorded(data.DataLoader(own, 8, sampler=sampler), max_epochs=2)
    ours = [DataLoader(evenly(), 8, False, fields=FIELDS) for _ in range(2)]
    stopped, _ = recorded(ours[0], saves="parity.ckpt", max_steps=3)
    resumed, metrics = recorded(ours[1], "parity.ckpt", max_epochs=2)
    return [[stopped.losses + resumed.losses, metrics], [theirs.losses, their_metrics]]


def sampled():
    """What a rank trains on through a stop and a resume, and all that the sampler gives."""

    def sampler(seed):
        generator = torch.Generator().manual_seed(seed)
        return data.WeightedRandomSampler(range(1, 66), 38, generator=generator)

    def fitted(seed, checkpoint=None, **options):
        trainer, model = trainer_of(**options), Recorder()
        loader = DataLoader(points(), 8, sampler=sampler(seed), fields=FIELDS)
        trainer.fit(model, loader, ckpt_path=checkpoint)
        trainer.save_checkpoint(ROOT / "sampled.ckpt")
        return model.ids

    ours = fitted(0, max_steps=2) + fitted(7, ROOT / "sampled.ckpt", max_epochs=2)
    own = fitted(0, max_epochs=2, use_distributed_sampler=False)
    return ours, own, [*(whole := sampler(0)), *whole]


def fabrics_losses(loader, **options):
    fabric = lightning.Fabric(accelerator="cpu", devices=RANKS, **{"strategy": "ddp", **options})
    fabric.launch()
    model = Recorder()
    net, optimizer = fabric.setup(model.net, torch.optim.SGD(model.parameters(), 0.5))
    batches, seen = fabric.setup_dataloaders(loader), []
    for batch in [*batches, *batches]:
        optimizer.zero_grad()
        fabric.backward(loss := torch.nn.functional.cross_entropy(net(batch["x"]), batch["label"]))
        optimizer.step()
        seen.append(loss.item())
    return seen


def under_tensor_parallelism():
    sizes = {"data_parallel_size": 1, "tensor_parallel_size": 2}
    (loader := DataLoader(points(), 8, fields=FIELDS)).state_dict()  # Its rank is fixed too early.
    trainer = trainer_of(strategy=ModelParallelStrategy(**sizes), max_epochs=1)
    trainer.fit(model := Recorder(), loader)
    strategy = FabricsModelParallel(lambda model, mesh: model, **sizes)
    (fabric := lightning.Fabric(accelerator="cpu", devices=2, strategy=strategy)).launch()
    batches = fabric.setup_dataloaders(DataLoader(points(), 8, fields=["ids"]))
    return model.ids, [n for batch in batches for n in batch["ids"].tolist()]


def after_an_exception():
    trainer, model = trainer_of(max_epochs=1), Recorder(fails_at=2)
    with contextlib.suppress(ArithmeticError):
        trainer.fit(model, DataLoader(points(), 8, fields=FIELDS))
    trainer.save_checkpoint(ROOT / "failed.ckpt")
    rest, _ = recorded(DataLoader(points(), 8, fields=FIELDS), "failed.ckpt", max_epochs=1)
    return model.ids + rest.ids


class Interrupted(Recorder):
    """Keeps each epoch's ids, through all the runs that share `seen`."""

    def __init__(self, seen, fails_at=None, fails_in="step"):
        super().__init__(fails_at if fails_in == "step" else None)
        self.seen, self.failure = seen, (fails_in, fails_at)

    def training_step(self, batch):
        loss = super().training_step(batch)
        self.seen.setdefault(self.current_epoch, []).extend(batch["ids"].tolist())
        return loss

    def on_before_batch_transfer(self, batch, _):
        if self.failure == ("transfer" if self.trainer.training else "val", self.global_step):
            raise ArithmeticError
        return batch


def through_stops(name, *runs, **options):
    """Each run has a batch size, and where it stops. Gives each epoch's ids."""
    seen, checkpoint = {}, None
    for number, (size, stop, at) in enumerate(runs):
        folder = ROOT / "stops" / name / str(number)
        saver = OnExceptionCheckpoint(folder)
        if stop in ("saved", "batch"):
            saver = ModelCheckpoint(folder, every_n_train_steps=at if stop == "batch" else None)
            stop = "step"
        trainer = trainer_of(saver, strategy="auto", max_epochs=3, **options)
        loaders = (DataLoader(points(), each, fields=FIELDS) for each in (size, 65))
        with contextlib.suppress(ArithmeticError):
            trainer.fit(Interrupted(seen, at, stop), *loaders, ckpt_path=checkpoint)
        checkpoint = getattr(saver, "ckpt_path", None) or saver.best_model_path
    return [seen.get(epoch) for epoch in range(len(seen))]


def stops():
    """An epoch has 5 batches of 16, 9 of 8, or 3 of 30."""
    rest, larger = (8, None, None), (30, None, None)
    return {
        "unbroken": through_stops("unbroken", rest),
        **{
            f"{stop}{at}": through_stops(f"{stop}{at}", (16, stop, at), rest)
            for stop, at in [("step", 2), ("step", 4), ("step", 5), ("transfer", 7), ("val", 5)]
        },
        "last": through_stops("last", (16, "batch", 5), (8, "step", 7), (16, "step", 8), larger),
        "by_steps": through_stops("by_steps", (16, "batch", 5), rest, max_steps=99),
        "ended": through_stops("ended", (16, "saved", 5), rest, max_steps=99, limit_val_batches=0),
        "seldom": through_stops("seldom", (16, "saved", 10), rest, check_val_every_n_epoch=2),
        "often": through_stops("often", (16, "saved", 5), rest, val_check_interval=0.25),
    }


rank = int(os.environ["RANK"])
if PHASE != "second":
    report(rank, **{f"parity_{PHASE}": parity()})
    loaders = DataLoader(evenly(), 8, False), data.DataLoader(rows(EVEN), 8)
    report(rank, **{f"fabric_{PHASE}": [*map(fabrics_losses, loaders)]})
if PHASE == "alone":
    for size in (3, 30):
        loader = DataLoader(points(), size, fields=FIELDS)
        report(rank, **{f"after{size}": recorded(loader, "resized.ckpt", max_epochs=1)[0].ids})
    report(rank, failed=after_an_exception(), stops=stops())
elif PHASE == "first":
    loader = DataLoader(points(), 4, fields=FIELDS)
    report(rank, before=recorded(loader, saves="resized.ckpt", max_steps=3)[0].ids)
    report(rank, tensor_parallel=under_tensor_parallelism(), sampled=sampled())
    trainer = fit("unbroken", Model())
    report(rank, fitted=trainer.callback_metrics["id"].item())
    fit("limited", Model(), limit_train_batches=4)
    fit("stopped", Model(), max_epochs=None, max_steps=9).save_checkpoint(ROOT / "stopped.ckpt")
    loaders = [DataLoader(points(), size, fields=FIELDS) for size in (8, 3)]
    trainer = trainer_of(Writer("epoch"))
    report(rank, validated=trainer.validate(Model(), loaders, verbose=False))
    report(rank, tested=trainer.test(Model(), loaders[0], verbose=False))
    budgeted = DataLoader(pipeline("tokens"), batch_budget=30, fields=["ids"])
    report(rank, budgeted=trainer_of().validate(Model(), budgeted, verbose=False)[0]["id"])
    report(rank, fabrics=under_fabric())
    report(rank, predicted=trainer.predict(Model(), loaders[0]), hooked=trainer.predict(Model()))
    fit("killed", Model(dies_at=11))
else:
    fit("resumed", Model(), "killed/step=11.ckpt")
    fit("resumed_at_an_end", Model(), "killed/step=7.ckpt")
    fit("resumed_after_a_stop", Model(), "stopped.ckpt", max_epochs=None, max_steps=21)
    fit("limited_resumed", Model(), "limited/step=6.ckpt", limit_train_batches=4)
