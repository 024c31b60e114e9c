"""Accelerate and Transformers in one process. Their state is global, so each test has a child."""

import json

import pytest

from support import run_python

PROGRAM = """
import gc, json, sys
import accelerate, torch, transformers
import feedline as fl
from feedline.huggingface import DataLoader, Trainer

class Model(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": ((x - labels) ** 2).mean(), "logits": x}

source = fl.sources.Table(sys.argv[1])
options = {"on_error": "skip", "address": sys.argv[3]}
arguments = transformers.TrainingArguments(sys.argv[2], use_cpu=True, disable_tqdm=True)
trainer = Trainer(Model(1, 1), arguments, loader_options=options)
logits, _, metrics = [trainer.predict(source) for _ in range(3)][-1]
open_loaders = sum(type(each) is DataLoader for each in gc.get_objects())

loader = trainer.accelerator.prepare(DataLoader(source, 8, **options))
list(accelerate.skip_first_batches(loader, len(loader)))
epoch = loader.epoch
loader.load_state_dict(loader.state_dict())
list(accelerate.skip_first_batches(loader, len(loader)))
epochs = [epoch, loader.epoch]
try:
    list(DataLoader(source, 8, rank=0, world_size=2, shuffle=False, **options))
except fl.DataError as error:
    refusal = str(error)
list(DataLoader(source, 8, rank=0, world_size=2, fields=["x", "valid"], **options))

class Reader(torch.nn.Linear):
    def forward(self, input_ids):
        return {"logits": input_ids}

def advice(removes, **more):
    arguments.remove_unused_columns = removes
    try:
        trainer = Trainer(Reader(1, 1), arguments, loader_options=options | more)
        trainer.predict(fl.sources.Table(sys.argv[4]))
    except fl.SpecError as error:
        return str(error)

assert "remove_unused_columns=True" in advice(False) and "PadTo" in advice(True)
assert advice(True, padded=True) is None
print(json.dumps([logits.tolist(), metrics["test_loss"], open_loaders, epochs, refusal]))
"""


@pytest.mark.slow
def test_evaluating_and_skipping_on_one_rank(tmp_path, server):
    rows = [{"x": None if n == 3 else n + 0.0, "label": 0.0} for n in range(21)]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (texts := tmp_path / "b.jsonl").write_text(
        "\n".join(json.dumps({"text": "a" * n, "tokens": [1] * n}) for n in (1, 2))
    )
    printed = run_python(PROGRAM, path, tmp_path / "out", server.address, texts).stdout
    logits, loss, open_loaders, epochs, refusal = json.loads(printed.splitlines()[-1])
    assert logits == [n for n in range(21) if n != 3]
    assert loss == pytest.approx(sum(n * n for n in logits) / 20)
    assert (open_loaders, epochs) == (1, [1, 1]) and 'Name "valid" in fields=' in refusal
