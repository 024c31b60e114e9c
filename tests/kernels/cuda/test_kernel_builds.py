import os
import shutil
import subprocess
import sys

import pytest

import stand_in
from feedline_server.kernels.cuda.source import KERNELS, OPTIONS, kernel_source
from support import ROOT


@pytest.mark.slow
def test_the_kernels_compile_for_each_architecture():
    from cupy.cuda import nvrtc

    for architecture in nvrtc.getSupportedArchs():
        program = nvrtc.createProgram(kernel_source(), "kernels.cu", [], [])
        nvrtc.compileProgram(program, [*OPTIONS, f"--gpu-architecture=sm_{architecture}"])
        assert all(f".text.{name}".encode() in nvrtc.getCUBIN(program) for name in KERNELS)


def sanitized(code):
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, "-c", f"import kernel_fuzz\n{code}"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.usefixtures("machine")
def test_fuzzing_under_address_sanitizer():
    done = sanitized(f"kernel_fuzz.main({os.environ.get('KERNEL_FUZZ_ROUNDS', 60)})")
    assert done.returncode == 0, done.stderr[-5000:]
    counts = dict(word.split("=") for word in done.stdout.split())
    assert len(counts) == 6 and min(map(int, counts.values())) > 100, counts


@pytest.mark.slow
@pytest.mark.usefixtures("machine")
@pytest.mark.parametrize(
    ("sound", "planted"),
    [
        ("smaller(position >> 5, last_word)", "position >> 5"),
        ("FOR_EACH(number, image[RUNS])", "FOR_EACH(number, image[RUNS] + 64)"),
    ],
    ids=["unbounded bits", "too many runs"],
)
def test_address_sanitizer_finds_a_planted_fault(sound, planted):
    done = sanitized(
        "from feedline_server.kernels.cuda import source\n"
        f"text = source.kernel_source().replace({sound!r}, {planted!r})\n"
        "source.kernel_source = lambda: text\n"
        "kernel_fuzz.main(60)"
    )
    assert "ERROR: AddressSanitizer" in done.stderr, done.stderr[-3000:]


@pytest.mark.gpu
@pytest.mark.skipif(stand_in.is_active(), reason="compute-sanitizer needs a card")
@pytest.mark.parametrize("tool", ["memcheck", "initcheck"])
def test_compute_sanitizer_finds_nothing(tool):
    def checked(*arguments):
        command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", sys.executable]
        return subprocess.run([*command, *arguments], capture_output=True, text=True, cwd=ROOT)

    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not installed")
    if (trial := checked("-c", "import cupy; cupy.ones(9).get()")).returncode:
        pytest.skip(f"compute-sanitizer refuses this card: {trial.stdout[:300]}")
    done = checked("-m", "pytest", "-q", "-m", "gpu", "tests/kernels/cuda/test_backend.py")
    assert done.returncode == 0 and "ERROR SUMMARY: 0 errors" in done.stdout, done.stdout[-5000:]


@pytest.mark.slow
@pytest.mark.usefixtures("machine")
def test_an_images_build_compiles_all_that_a_gpu_worker_starts_with():
    script = """
import gc, numba, runpy
from feedline_server.kernels.choose import choose_backend

def compiled():
    found = [each for each in gc.get_objects() if type(each) is numba.core.registry.CPUDispatcher]
    return {(each.__name__, types) for each in found for types in each.signatures}

runpy.run_module("feedline_server.engine.warm", run_name="__main__")
built = compiled()
choose_backend("cuda", 1 << 30, 1 << 20)
print(len(built) > 10, compiled() - built)
"""
    environment = os.environ | stand_in.environment()
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed == "True set()\n"
