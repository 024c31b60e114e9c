import json
import re
import runpy
import subprocess
import sys

import numpy as np
import psutil
import pytest

import feedline as fl
from direct import sound
from large_data import put
from s3_mock import mock_store
from support import (
    ROOT,
    command,
    run_python,
    text_file,
    tokenizer_file,
    torchrun,
    torchrun_command,
    wait_until,
)

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow
SCRIPT = ROOT / "examples/gpt2.py"


@pytest.mark.parametrize("split", [True, False])
def test_a_packed_row_has_the_loss_of_its_documents_one_by_one(tmp_path, split):
    example, rng = runpy.run_path(str(SCRIPT)), np.random.default_rng(0)
    tokens = np.concatenate([[*rng.integers(1, 50, n), 0] for n in rng.integers(2, 25, 12)])
    np.save(tmp_path / "a.npy", tokens)
    rows = sound(
        fl.sources.Packed(fl.sources.TokenFile(tmp_path / "a.npy", eos=0), 40, split=split)
    )
    columns = [torch.tensor(rows[name]) for name in ("tokens", "segments", "positions")]
    torch.manual_seed(0)
    config = example["GPT2Config"](vocab_size=50, n_embd=16, n_head=2, initializer_range=0.5)
    model = example["GPT2LMHeadModel"](config).eval()
    together = example["token_losses"](model, *columns)
    for losses, tokens, segments in zip(together, *columns[:2], strict=True):
        assert not losses[segments == 0].any()
        for own in (segments == number + 1 for number in range(segments.max())):
            alone = model(tokens[None, own], labels=tokens[None, own]).loss.nan_to_num()
            assert losses[own].sum().item() == pytest.approx(
                alone.item() * (int(own.sum()) - 1), 1e-4
            )


def test_it_is_killed_on_two_ranks_and_goes_on_with_three(tmp_path, server, monkeypatch):
    monkeypatch.setenv("FEEDLINE_ADDRESS", server.address)
    text_file(tmp_path / "a.txt", np.arange(300) % 17 + 1)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>"}
    tokenizer_file(tmp_path).with_name("tokenizer_config.json").write_text(json.dumps(settings))
    unbroken, resumed = tmp_path / "a.pt", tmp_path / "b.pt"
    flags = SCRIPT, tmp_path / "a.txt", "--tokenizer", tmp_path, "--length=32", "--checkpoint"
    with subprocess.Popen(torchrun_command(2, *flags, resumed, "--steps=100000")) as launcher:
        try:
            wait_until(resumed.exists, 120)
        finally:
            for each in psutil.Process(launcher.pid).children(recursive=True):
                each.kill()
            launcher.kill()
    steps = f"--steps={int(torch.load(resumed)['optimizer']['state'][0]['step']) + 50}"
    printed = [torchrun(n, *flags, path, steps) for n, path in ((3, resumed), (1, unbroken))]
    after, whole = ([float(each) for each in re.findall(r"loss (\S+)", text)] for text in printed)
    assert after == pytest.approx(whole[-5:], abs=2e-3) and whole[-1] < 0.8 * whole[0]


def test_the_guides_run_is_killed_steered_and_traced(tmp_path, servers, monkeypatch):
    page = (ROOT / "docs/pretrain.md").read_text()
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, ROOT / "examples/make_data.py", "corpus"], check=True)
    with mock_store(monkeypatch) as store:
        monkeypatch.setenv("FEEDLINE_ADDRESS", servers.serve("--data-root=s3://bucket").address)
        for name in "web", "books":
            put(store, {p.name: p.read_bytes() for p in tmp_path.glob(f"data/*/{name}/*")}, name)
        code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
        run_python(re.sub("data/corpus/(web|books)", r"s3://bucket/\1", code))
        flags = ROOT / "examples/pretrain.py", "pretrain.yaml", "--folder=run"
        with subprocess.Popen(torchrun_command(2, *flags, "--steps=100000")) as launcher:
            try:
                wait_until((tmp_path / "run/loader.json").exists, 120)
            finally:
                for each in psutil.Process(launcher.pid).children(recursive=True):
                    each.kill()
                launcher.kill()
        saved, path = torch.load("run/checkpoint.pt")["loader"]["step"], tmp_path / "pretrain.yaml"
        path.write_text(path.read_text().replace("web: 3.0", "web: 0.0"))
        torchrun(3, *flags, "--allow-changes", f"--skip-to={saved + 5}", f"--steps={saved + 9}")
        before, skipped = (
            command("trace", path, "--state=run/loader.json", f"--step={step}", "--text").stdout
            for step in (saved - 1, saved)
        )
    assert "s3://bucket/web/" in before and "has 3 corners" in before
    assert "was skipped" in skipped and skipped.count("of the part books") == 6
