import json

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from docstrings import make_data
from recordings import audio_folder, clip, noise, recording, video_folder
from support import ROOT, command, patched, write_files

pytestmark = pytest.mark.slow
# A library crashes on a file that ends in one word, and hangs on one that ends in another.
FAULTY = """
import ctypes, io, time

class Treacherous(io.BytesIO):
    def __init__(self, data=b""):
        if data.endswith(b"crash"):
            ctypes.string_at(0)
        if data.endswith(b"hang"):
            time.sleep(9999)
        super().__init__(data)

import feedline_server.storage.long_files as long_files
long_files.io = type("io", (), {"BytesIO": Treacherous})
import sys
if "feedline_server.process.worker" in " ".join(sys.orig_argv):
    import feedline_server.worker.tenants as tenants
    tenants._SHORTEST_DEADLINE_SECONDS = 1
"""
KINDS = {
    "audio": (audio_folder, lambda n, form="FLAC": recording(noise(n, 40_000), form=form)),
    "video": (video_folder, lambda n, form=None: clip(40, seed=n, g=10)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_decoder_that_crashes_or_hangs_costs_that_sample_alone(tmp_path, servers, load, kind):
    folder, good = KINDS[kind]
    files = [good(n, "WAV") + {2: b"crash", 5: b"hang"}.get(n, b"") for n in range(8)]
    pipeline = fl.Pipeline(folder(tmp_path / "set", files))
    server = servers.serve(env=patched(tmp_path, FAULTY))
    workers, options = server.children(), {"address": server.address, "shuffle": False}
    with pytest.raises(fl.SampleError, match=r"0002.*the decoder ended its process \(Segm"):
        list(load(pipeline, 4, **options))
    # Also the deadline of the hang. On a busy machine, starting a decoder may take half of it.
    loader = load(pipeline, 4, on_error="skip", timeout=15, **options)
    assert [batch.ids.tolist() for batch in loader] == [[0, 1, 3], [4, 6, 7]]
    assert server.children() == workers


@pytest.mark.parametrize("kind", KINDS)
def test_check_finds_damage_that_a_crop_may_miss_and_preview_draws_the_rest(tmp_path, kind):
    folder, good = KINDS[kind]
    damaged = bytearray(good(1))
    damaged[len(damaged) // 2 : len(damaged) // 2 + 900] = bytes(900)
    source = folder(tmp_path / "set", [good(0), damaged, b"", good(3)])
    done = command("check", tmp_path / "set", "--json")
    assert done.returncode == 1 and [each["id"] for each in json.loads(done.stdout)["bad"]] == [
        1,
        2,
    ]
    assert kind != "audio" or "audio lasts 8 seconds" in command("index", tmp_path / "set").stdout
    steps = (
        [fl.ops.LogMel()]
        if kind == "audio"
        else [fl.ops.SampleFrames(8), fl.ops.Normalize(0.5, 0.2)]
    )
    fl.Pipeline(source.select([0, 3]), steps).save(tmp_path / "a.yaml")
    for target in "set", "a.yaml":
        done = command("preview", tmp_path / target, "-o", tmp_path / "a.png")
        assert "2 samples in" in done.stdout, done.stderr
        assert np.asarray(Image.open(tmp_path / "a.png")).std() > 25


def test_the_example_of_spans_is_checked_indexed_and_drawn(tmp_path, monkeypatch):
    make_data(monkeypatch, tmp_path, "recordings")
    write_files(tmp_path, {"examples/a.yaml": (ROOT / "examples/events.yaml").read_bytes()})
    for words in (
        ["check"],
        ["index", "--part=0/1", f"--shared-index={tmp_path}/i"],
        ["preview", "-o", "a.png"],
    ):
        done = command(words[0], "examples/a.yaml", *words[1:])
        assert not done.returncode, done.stdout + done.stderr
    assert np.asarray(Image.open("a.png")).std() > 25
