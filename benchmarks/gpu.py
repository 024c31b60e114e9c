"""Images per second on one GPU: Feedline and its peers, taking turns in one run."""

import argparse
import importlib.util
import os
import subprocess
import tempfile

from common import EXACT, PHOTOS, made_up_photographs, photographs, subsampled
from turns import Contender, Setting, exit_if_any_failed, print_rates, take_turns


def feedline(*arguments, function="feedline"):
    return Contender(function, arguments, tolerance=EXACT)


# Functions of contenders.py.
FEEDLINE = {
    "Feedline, indexed": feedline("cuda:0", "cuda", "index"),
    "Feedline, with kept marks": feedline("cuda:0", "cuda", "marks"),
    "Feedline, cold": feedline("cuda:0", "cuda"),
    "Feedline, indexed, float32": feedline("cuda:0", "cuda", "index", function="feedline_float32"),
    "Feedline, indexed, to host memory": feedline("cuda:0", "cpu", "index"),
    "Feedline's CPU workers, indexed": feedline("cpu", "cuda", "index"),
}
PEERS = {
    "torchvision": Contender("torchvision_gpu"),
    "nvImageCodec's decoding alone": Contender("nvimagecodec"),
    "nvImageCodec's decoding alone, 3 threads": Contender("nvimagecodec", (3,)),
    "nvImageCodec's decoding alone, 3 threads, chroma repeated": Contender("nvimagecodec", (3, 0)),
    "DALI": Contender("dali", ("mixed",)),
}
TRAINING = {
    "ResNet-50 on a batch that stays on the card": Contender("resnet_50"),
    "ResNet-50 fed by Feedline": Contender("resnet_50", ("cuda:0",)),
}
# `make rehearse-gpu` puts the stand-in for CuPy on the path.
IS_REHEARSAL = "stand_in" in os.environ.get("PYTHONPATH", "")


def reason_to_skip(name):
    if IS_REHEARSAL and name not in FEEDLINE:
        return "its GPU calls need a card"
    for peer, module in {"DALI": "nvidia.dali", "nvImageCodec": "nvidia.nvimgcodec"}.items():
        if name.startswith(peer) and not importlib.util.find_spec(module):
            return "it is not installed"
    return None


def compare(title, contenders, data, flags, *peers):
    print(f"\n{title}: median (range) of {flags.rounds} rounds\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        chosen = {}
        for name, contender in contenders.items():
            if reason := reason_to_skip(name):
                print(f"Skipped {name}: {reason}")
            elif any(word in name for word in flags.only):
                chosen[name] = contender
        if not chosen:
            return
        batches, samples = (1, 16) if IS_REHEARSAL else (24, 1024)
        setting = Setting("contenders", (data, folder, "uint8"), {}, batches, batches, samples)
        rates, _ = take_turns(setting, chosen, flags.rounds)
    if IS_REHEARSAL:
        print(*(f"Ran {name} on the stand-in, which has no GPU's rate" for name in rates), sep="\n")
    else:
        print_rates(rates, *peers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder of CLASS/*.jpg; by default real or made-up ones")
    parser.add_argument("--rounds", type=int, default=1 if IS_REHEARSAL else 3)
    parser.add_argument("--only", nargs="+", default=[""], help="words from contenders' names")
    flags = parser.parse_args()
    os.environ["BENCH_BATCH"] = "8" if IS_REHEARSAL else "256"
    if not IS_REHEARSAL:
        subprocess.run(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], check=True)
    with tempfile.TemporaryDirectory() as folder:
        data = flags.data or (PHOTOS if PHOTOS.exists() else None)
        given = data or made_up_photographs(f"{folder}/made", 4 if IS_REHEARSAL else 200)
        for title, each in {
            "The photographs" if data else "Made-up photographs": given,
            "Their copies in 4:2:0": subsampled(given, f"{folder}/subsampled"),
        }.items():
            sizes = [os.path.getsize(name) for name, _ in photographs(each)]
            title += f", {sum(sizes) / len(sizes) / 1000:.0f} KB each"
            compare(title, FEEDLINE | PEERS, each, flags, "torchvision", "nvImageCodec", "DALI")
        compare("Training on the same card", TRAINING, given, flags, "ResNet-50 on")
    exit_if_any_failed()


if __name__ == "__main__":
    main()
