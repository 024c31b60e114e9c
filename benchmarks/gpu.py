"""Images per second on one GPU: Feedline and its peers, taking turns in one run."""

import argparse
import importlib.util
import subprocess
import sys
import tempfile

from common import PHOTOS, ROOT
from images import compare

CONTENDERS = {
    "Feedline, to the GPU": ("feedline", "cuda", "cuda"),
    "Feedline, to host memory": ("feedline", "cuda", "cpu"),
    "torchvision": ("torchvision_gpu",),
    "nvImageCodec, decode only": ("decode_only",),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=PHOTOS, help="a folder of CLASS/*.jpg")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    subprocess.run(["nvidia-smi", "--list-gpus"], check=True)
    if importlib.util.find_spec("nvidia.dali"):
        CONTENDERS["DALI"] = ("dali", "mixed")
    for dtype in ("uint8", "float32"):
        print(f"\n{dtype}: median (range) of {flags.rounds} rounds\n")
        with tempfile.TemporaryDirectory() as folder:
            script = [
                sys.executable,
                ROOT / "benchmarks" / "contenders.py",
                flags.data,
                folder,
                dtype,
            ]
            commands = {name: [*script, *arguments] for name, arguments in CONTENDERS.items()}
            compare(commands, flags.rounds, unmeasured=40, measured=200)
