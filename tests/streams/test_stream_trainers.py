"""A Stream under the frameworks that train by steps. Their state is global, so each has a child."""

import json

import pytest

from streams_data import numbered
from support import run_python

pytestmark = pytest.mark.slow
START = """
import itertools, json, sys, torch
import feedline as fl

root, seen = sys.argv[1], []
parts = {"a": fl.sources.Table(f"{root}/a23.jsonl"), "b": fl.sources.Table(f"{root}/b7.jsonl")}
first, second = (fl.Pipeline(fl.sources.Stream(parts, {"a": n, "b": 1})) for n in (1, 3))
before, after = fl.Loader(first, 4), fl.Loader(second, 6)
expected = [batch["n"].tolist() for batch in itertools.islice(before, 6)]
after.load_state_dict(before.state_dict(), allow_changes=True)
expected += [batch["n"].tolist() for batch in itertools.islice(after, 4)]
"""
PROGRAMS = {
    "lightning": """
import lightning
from lightning.pytorch.callbacks import ModelCheckpoint
from feedline.torch import DataLoader

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        seen.append(batch["n"].tolist())
        return self.layer(batch["n"][:, None].float()).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.001)

def trainer(steps, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saving = ModelCheckpoint(root, "{step}", every_n_train_steps=1, save_top_k=-1)
    options |= quiet | {"max_steps": steps, "accelerator": "cpu", "callbacks": [saving]}
    return lightning.Trainer(**options)

trainer(7, limit_train_batches=4).fit(Model(), DataLoader(first, 4))
del seen[6]
trainer(8).fit(Model(), DataLoader(second, 6, allow_changes=True), ckpt_path=f"{root}/step=6.ckpt")
trainer(10).fit(Model(), DataLoader(second, 6), ckpt_path=f"{root}/step=8.ckpt")
""",
    "transformers": """
import transformers
from feedline.huggingface import Trainer

class Model(torch.nn.Linear):
    def forward(self, n):
        seen.append(n.tolist())
        return {"loss": super().forward(n[:, None].float()).mean()}

def trainer(data, steps, size, **options):
    arguments = transformers.TrainingArguments(
        root, use_cpu=True, max_steps=steps, save_steps=1, per_device_train_batch_size=size,
        gradient_accumulation_steps=2, data_seed=0, disable_tqdm=True,
    )
    return Trainer(Model(1, 1), arguments, train_dataset=data, loader_options=options)

trainer(first, 3, 4).train()
try:
    trainer(second, 5, 6).train(True)
except fl.StateError as error:
    assert 'loader_options={"allow_changes": True}' in str(error)
trainer(second, 5, 6, allow_changes=True).train(True)
""",
    "accelerate": """
import accelerate
from feedline.huggingface import DataLoader

accelerator = accelerate.Accelerator(cpu=True)
loader = accelerator.prepare(DataLoader(first, 4))
for _ in range(2):
    seen += [batch["n"].tolist() for batch in itertools.islice(loader, 3)]
accelerator.save_state(f"{root}/saved")
accelerator = accelerate.Accelerator(cpu=True)
loader = accelerator.prepare(DataLoader(second, 6, allow_changes=True))
accelerator.load_state(f"{root}/saved")
seen += [batch["n"].tolist() for batch in itertools.islice(loader, 4)]
""",
    "jax": """
from feedline.jax import DataLoader

one, other = DataLoader(first, 4), DataLoader(second, 6)
seen += [batch["n"].tolist() for batch in itertools.islice(one, 6)]
other.load_state_dict(one.state_dict(), allow_changes=True)
for batch in itertools.islice(other, 4):
    seen.append([each.row for (each,) in other.origins(batch)])
""",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_resumes_with_new_weights_and_loses_no_step(tmp_path, server, monkeypatch, name):
    monkeypatch.setenv("FEEDLINE_ADDRESS", server.address)
    numbered(tmp_path, "a", 23), numbered(tmp_path, "b", 7)
    program = f"{START}{PROGRAMS[name]}print(json.dumps([seen, expected]))"
    seen, expected = json.loads(run_python(program, tmp_path).stdout.splitlines()[-1])
    assert seen == expected
