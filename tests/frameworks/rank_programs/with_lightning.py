import lightning
import torch
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint

from common import PHASE, ROOT, die, pipeline, points, report, weights_of
from feedline.torch import DataLoader

FIELDS = ["x", "label", "ids", "weight"]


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


class Writer(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        report(trainer.global_rank, indices=batch_indices[0])


def trainer_of(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options |= {"callbacks": [*callbacks], "enable_checkpointing": "max_epochs" in options}
    return lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", **quiet, **options)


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


if PHASE == "first":
    rank = (trainer := fit("unbroken", Model())).global_rank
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
