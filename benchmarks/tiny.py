"""Runs each benchmark once at a tiny size, to show that it works and that its checks pass.

A script is run as `__main__` with no arguments, and fails by raising or by its exit status. It
takes every size from `common.sized`, and its files from `common.DATA`, which has made-up ones here.
A Loader with no address reaches one server, which reads the temporary folder and nothing else.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import random
import resource
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
# Every other file here is a benchmark.
HELPERS = {"common", "counting_store", "guests", "interfaces", "tiny", "turns"}
LEFT_OUT = {"gpu": "`make rehearse-gpu` runs it"}
# Several scripts need these. Each script runs in a fork, and so finds them imported.
IMPORTED_ONCE = ["feedline.torch", "torchvision.transforms.v2", "timm.data"]


def write_scenes(root, rng):
    from common import made_up_photographs

    made_up_photographs(root / "images", count := 8, 96, 128)
    images, objects = [], []
    for number in range(count):
        name = f"{number % 4}/{number}.jpg"
        images.append({"id": number, "file_name": name, "width": 128, "height": 96})
        for x, y, width, height in rng.uniform(10, 45, (1 + number % 3, 4)).tolist():
            outline = [x, y, x + width, y, x, y + height]
            shape = {"bbox": [x, y, width, height], "segmentation": [outline], "iscrowd": 0}
            objects.append({"id": len(objects), "image_id": number, "category_id": 1, **shape})
    document = {"images": images, "annotations": objects, "categories": [{"id": 1, "name": "a"}]}
    (root / "instances.json").write_text(json.dumps(document))


def write_text(root, rng):
    root.mkdir()
    words = [f"w{number}" for number in range(50)]
    text = "".join(" ".join(rng.choice(words, rng.integers(2, 30))) + "\n" for _ in range(256))
    for name in "wikitext2_valid.txt", "wikitext2_test_sentences.txt":
        (root / name).write_text(text)
    vocabulary = {word: number for number, word in enumerate(words)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": words[0]}
    tokenizer = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (root / "tokenizer.json").write_text(json.dumps(tokenizer))


def write_media(root, rng):
    import av
    import soundfile
    from PIL import Image

    for name in "audio/speech", "video":
        (root / name).mkdir(parents=True)
    soundfile.write(root / "audio/speech/0.flac", rng.normal(0, 0.1, 32000), 16000)
    picture = np.asarray(Image.open(root / "photos/0/0.jpg"))
    with av.open(root / "video/big_buck_bunny_small.mp4", "w") as file:
        stream = file.add_stream("mpeg4", 30, width=picture.shape[1], height=picture.shape[0])
        for shift in range(30):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(picture, shift, axis=1))))
        file.mux(stream.encode())


def write_data(root):
    """Made-up files, under the names that the real ones have."""
    from common import made_up_photographs

    rng = np.random.default_rng(0)
    made_up_photographs(root / "photos", 16, 120, 160)
    write_scenes(root / "coco", rng)
    write_text(root / "text", rng)
    write_media(root, rng)
    (root / "libsvm").mkdir()
    (root / "libsvm/agaricus.txt.test").write_text("0 1:1 5:1\n1 2:1\n" * 20)


def run_as_main(script):
    import torch

    # So that a peer draws the same crops in each run, and a check that passed once always does.
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(0)
    sys.argv[:] = [str(script)]
    runpy.run_path(str(script), run_name="__main__")


def passes(name):
    """In a process of its own, since scripts change their variables and their frameworks' state."""
    print(f"\n## {name}.py\n", flush=True)
    process = multiprocessing.get_context("fork").Process(
        target=run_as_main, args=[HERE / f"{name}.py"]
    )
    process.start()
    process.join()
    return process.exitcode == 0


def run_all(names, scratch):
    """Gives those that failed."""
    from common import DATA, ROOT, feedline, is_installed

    write_data(DATA)
    flags = f"--data-root={scratch}", "--allow-module=own_data", "--device=cpu", "--workers=1"
    with feedline("serve", "--listen=127.0.0.1:0", *flags) as (_, address):
        os.environ["FEEDLINE_ADDRESS"] = address
        for module in IMPORTED_ONCE:
            importlib.import_module(module)
        failed = [name for name in names if not passes(name)]
        has_gluon = "adapters" in names and is_installed("mxnet", "Gluon's adapter")
        if has_gluon and subprocess.call([ROOT / ".venvs/mxnet/bin/python", HERE / "adapters.py"]):
            failed.append("adapters, under MXNet")
    return failed


def main():
    found = sorted({each.stem for each in HERE.glob("*.py")} - HELPERS - LEFT_OUT.keys())
    scripts = [name for name in found if not name.endswith("contenders")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=scripts, default=scripts)
    names = parser.parse_args().only
    with tempfile.TemporaryDirectory() as scratch:
        tempfile.tempdir = scratch
        # These come before `common` is imported, as it reads some of them.
        os.environ |= {
            "BENCH_TINY": "1",
            "BENCH_DATA": f"{scratch}/data",
            "FEEDLINE_DEVICE": "cpu",
            "FEEDLINE_INDEX_DIR": f"{scratch}/indexes",
            # Peers fork beside open Loaders here, and gRPC's handlers for that can abort the child.
            "GRPC_ENABLE_FORK_SUPPORT": "0",
            "HF_HUB_OFFLINE": "1",
            # Idle threads spin, which costs more than the work at this size.
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")])),
            "TMPDIR": scratch,
        }
        failed = run_all(names, scratch)
    print(*(f"\nLeft out {name}.py: {reason}" for name, reason in LEFT_OUT.items()), sep="")
    used = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    print(f"It took {sum(each.ru_utime + each.ru_stime for each in used):.0f} s of CPU time.")
    if failed:
        sys.exit(f"These benchmarks failed: {'; '.join(failed)}")
    print("All the benchmarks ran. At this size their figures mean nothing.")


if __name__ == "__main__":
    main()
