import re
import subprocess
import sys
import zipfile

import pytest
import torch

import feedline as fl
from direct import compiled_of, sound
from support import ROOT, image_folder, shared, tinted_folder, torchrun


def run(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def classify(ranks, *arguments):
    return torchrun(ranks, ROOT / "examples/torch_classifier.py", *arguments)


@pytest.mark.slow
def test_the_demo_streams_to_two_ranks():
    assert "rank 1: 500 images (50.0%)" in run(ROOT / "examples/stream.py", "--epochs=2")


@pytest.mark.slow
def test_two_ranks_learn_and_three_resume_them_to_the_same_weights(tmp_path, server, monkeypatch):
    data, unbroken, resumed = tinted_folder(tmp_path / "data"), tmp_path / "a.pt", tmp_path / "b.pt"
    printed = classify(2, data, "--checkpoint", unbroken)
    assert float(re.findall(r"accuracy (\S+)", printed)[-1]) > 0.9
    monkeypatch.setenv("FEEDLINE_ADDRESS", server.address)
    classify(2, data, "--checkpoint", resumed, "--stop-after=10")
    assert torch.load(resumed)["loader"]["step"] == 3
    classify(3, data, "--checkpoint", resumed)
    torch.testing.assert_close(
        torch.load(resumed)["model"], torch.load(unbroken)["model"], atol=1e-5, rtol=0
    )


@pytest.mark.slow
def test_a_manifest_is_split_balanced_and_learnt(tmp_path):
    images = sorted(tinted_folder(tmp_path).glob("*/*.jpg"))[28:]
    rows = [f"{each.relative_to(tmp_path)},{each.parent.name}" for each in images]
    (tmp_path / "a.csv").write_text("\n".join(["path,label", *rows]))
    printed = run(ROOT / "examples/csv_finetune.py", tmp_path / "a.csv", "--size=32", "--steps=40")
    assert re.search(r"c0: \d+ of the 1 held out, seen 2[0-2]\d times", printed)
    assert float(re.findall(r"accuracy (\S+)", printed)[-1]) > 0.9


@pytest.mark.parametrize(
    ("name", "field", "shape"),
    [
        ("deit", "image", (3, 224, 224)),
        ("mask_rcnn", "masks", (-1, 1024, 1024)),
        ("dino", "small7", (3, 96, 96)),
    ],
)
def test_the_recipes_run(name, field, shape):
    shared("photos"), shared("coco")
    recipe = fl.Pipeline.load(ROOT / f"examples/{name}.yaml")
    assert compiled_of(recipe.source, recipe.ops).schema[field].shape == shape
    assert len(sound(recipe.source.take(3), recipe.ops)[field]) == 3


def test_the_manuals_mixup_runs(folder):
    section = (ROOT / "docs/recipes.md").read_text().partition("## MixUp")[2]
    recipe = fl.Pipeline.load(ROOT / "examples/deit.yaml")
    names = {"torch": torch, "pipeline": fl.Pipeline(fl.sources.ImageFolder(folder(9)), recipe.ops)}
    names["model"] = lambda images: images[:, 0, 0, : names["classes"]]
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names)
    names["loader"].close()
    torch.testing.assert_close(names["shares"].sum(1), torch.ones(9))


@pytest.mark.slow
def test_each_file_gets_a_prediction_but_a_broken_one(tmp_path):
    files = sorted(image_folder(tmp_path / "in", 4).glob("*/*"))
    files.pop(1).write_bytes(b"broken")
    run(ROOT / "examples/predict.py", tmp_path / "in", tmp_path / "out.csv")
    _, *rows = (tmp_path / "out.csv").read_text().splitlines()
    assert [each.partition(",")[0] for each in rows] == list(map(str, files))


@pytest.mark.slow
def test_mask_rcnn_takes_a_few_steps():
    data = shared("coco/instances.json"), shared("coco/images")
    printed = run(ROOT / "examples/mask_rcnn.py", *data, "--size=96", "--steps=8")
    losses = [float(each) for each in re.findall(r"loss ([\d.]+)", printed)]
    assert len(losses) == 8 and min(losses[4:]) < losses[0]


def test_the_wheel_holds_every_source_file(tmp_path):
    run("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    sources = {
        str(path.relative_to(ROOT / top))
        for top in ("client", "server")
        for path in (ROOT / top).rglob("*.*")
        if "__pycache__" not in path.parts
    }
    assert sources <= set(zipfile.ZipFile(wheel).namelist())


@pytest.mark.slow
def test_lightning_starts_its_ranks_and_advances_the_epochs(tmp_path, folder):
    script = ROOT / "examples/lightning_classifier.py"
    printed = run(script, folder(60), "--checkpoints", tmp_path, "--steps=8")
    steps = re.findall(r"epoch (\d): samples (.*), loss", printed)
    assert [(epoch, samples.count(",")) for epoch, samples in steps] == [(e, 7) for e in "00011122"]
    assert len({samples for _, samples in steps}) == 8


def accuracy_in(printed):
    accuracy, count = re.findall(r"accuracy (\S+) of (\d+)", printed)[-1]
    assert count == "20"
    return float(accuracy)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["accelerate", "trainer"])
def test_hugging_faces_trainers_learn_on_two_ranks(tmp_path, server, name):
    script, data = ROOT / f"examples/{name}_classifier.py", tinted_folder(tmp_path / "data")
    flags = data, "--checkpoints", tmp_path / "saved"
    assert accuracy_in(torchrun(2, script, *flags, FEEDLINE_ADDRESS=server.address)) > 0.9


@pytest.mark.slow
def test_jax_learns_on_three_devices(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=3")
    assert accuracy_in(run(ROOT / "examples/jax_classifier.py", tinted_folder(tmp_path))) > 0.9


@pytest.mark.slow
def test_keras_learns_and_resumes_to_the_same_loss(tmp_path, server, monkeypatch):
    def train(name, epochs):
        flags = data, "--checkpoints", tmp_path / name, f"--epochs={epochs}"
        return run(ROOT / "examples/keras_classifier.py", *flags).splitlines()[-1]

    monkeypatch.setenv("FEEDLINE_ADDRESS", server.address)
    monkeypatch.setenv("KERAS_BACKEND", "torch"), monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    data = tinted_folder(tmp_path / "data")
    assert accuracy_in(unbroken := train("a", 3)) > 0.9
    assert train("b", 1) != unbroken == train("b", 3)


@pytest.mark.slow
def test_the_spoken_digits_are_learnt():
    printed = run(ROOT / "examples/spoken_digits.py", shared("audio/digits"))
    assert float(re.findall(r"accuracy (\S+) of 48", printed)[-1]) > 0.8
