import os
import subprocess
import sys

import pytest

from feedline_server.backends.cuda import cubins
from feedline_server.backends.cuda.launch import KERNELS
from host_lane import build_shim

# Each image alone, so that each of its buffers ends where its allocation does.
EACH_ALONE = """
import pathlib, runpy, sys
from direct import make
from feedline_server.backends.cuda import cubins
from host_lane import Card
from feedline_server.backends.cuda import launch
tests = runpy.run_path(sys.argv[1])
root, backend = pathlib.Path(sys.argv[2]), Card(sys.argv[3]).backend()
if sys.argv[4] == "planted":
    table = launch.image_table
    launch.image_table = lambda w, r, inputs, o: table(w, r, inputs + [3, 0, 0], o)
sizes = [*tests["SIZES"], (5000, 3000)]
for source, count in [(tests["lossless"](root / "a", sizes), 7), (tests["mixed"](root / "b"), 13)]:
    for pipeline in tests["PIPELINES"].values():
        for last in [], [tests["ops"].Normalize(0.5, 0.5, "float16")]:
            for n in range(count if last or pipeline else 6):
                make(source, pipeline + last, backend, bounds=[n, n + 1])
"""


def test_the_kernels_compile_for_each_architecture(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CUBIN_DIR", str(tmp_path))
    subprocess.run([sys.executable, "-m", cubins.__name__], check=True)
    for architecture in ("80", "90"):
        cubin = cubins.path_for(architecture).read_bytes()
        assert all(f".text.{name}".encode() in cubin for name in KERNELS)


@pytest.mark.parametrize("fault", ["none", "planted"])
def test_address_sanitizer_finds_only_a_planted_fault(shim, tmp_path, fault):
    library = build_shim(tmp_path, "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover")
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    tests = os.path.join(os.path.dirname(__file__), "test_backend.py")
    command = [sys.executable, "-c", EACH_ALONE, tests, tmp_path, library, fault]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode == 0) == (fault == "none"), done.stderr
    assert ("heap-buffer-overflow" in done.stderr) == (fault == "planted")
