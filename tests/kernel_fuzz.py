"""Fuzzes the kernels on the stand-in: `python kernel_fuzz.py ROUNDS [SEED]`.

It needs AddressSanitizer preloaded. Each piece of a queue's memory has poisoned gaps around it.
"""

import collections
import ctypes
import pathlib
import sys
import tempfile

import numpy as np

import comparing
import feedline as fl
import jpegs
from direct import make, source_of
from feedline_server.kernels.choose import choose_backend
from feedline_server.kernels.cuda import backend, findings, gather, kept_marks, program
from stand_in import api, machine

SANITIZER = ctypes.CDLL(None)
# The offsets and sizes that the latest program gave out.
pieces = []


class ProgramWithGaps(program.Program):
    def __init__(self):
        super().__init__()
        pieces.clear()

    def scratch(self, sizes):
        pieces.extend(zip(offsets := super().scratch(sizes + 512), sizes, strict=True))
        return offsets

    def sent(self, sizes):
        pieces.extend(zip(offsets := super().sent(sizes + 512), sizes, strict=True))
        return offsets


class GuardedMachine(machine.Machine):
    def run_kernel(self, library, name, grid, memory, table):
        def mark(how, address, size):
            function = getattr(SANITIZER, f"__asan_{how}_memory_region")
            function(ctypes.c_void_p(int(address)), ctypes.c_size_t(int(size)))

        whole = self.allocation_at(memory + table, 8)
        mark("poison", whole.ctypes.data, len(whole))
        for offset, size in pieces:
            mark("unpoison", memory + offset, size)
        super().run_kernel(library, name, grid, memory, table)
        mark("unpoison", whole.ctypes.data, len(whole))


def sanitized_backend():
    api.install(guarded := GuardedMachine(), setattr)
    guarded.compiler_flags = ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover"]
    findings.driver, backend.Program = lambda: findings.Driver(13, 1), ProgramWithGaps

    backend.is_worth_sending = lambda work: work.images.table[:, 0] > 0
    return choose_backend("cuda", 4 << 30, 0)


def every_pipeline(backend, root):
    for source in (comparing.lossless(root / "a"), comparing.mixed(root / "b")):
        for pipeline in comparing.PIPELINES.values():
            for last in [], [fl.ops.Normalize(0.5, 0.5, "float16")]:
                comparing.assert_same(source, pipeline + last, backend)


def fuzz(backend, root, rounds, seed):
    rng, seen = np.random.default_rng(seed), collections.Counter()
    marks_of, gather_jpegs = kept_marks.marks_of, gather.gather_jpegs

    def wild_marks(*arguments, **named):
        marks, offsets = marks_of(*arguments, **named)
        bits = rng.integers(0, 64 * len(marks), 6 if len(marks) else 0)
        marks[bits // 64] ^= 1 << bits % 64
        return marks, offsets

    def scrambled(images, table, staging, *room):
        """Damages the codes, the runs and the bits after the host has vetted them."""
        gather_jpegs(images, table, staging, *room)
        for sent, runs, words in table[:, [gather.SENT, gather.RUNS, gather.WORDS]].tolist():
            edges = np.cumsum([sent, gather.CODES_BYTES, gather.RUN_BYTES * runs, 4 * words])
            places = rng.integers(*edges[rng.integers(3) :][:2], rng.choice([1, 8, 3000]))
            staging[places] = rng.choice([0, 0xFF, *rng.integers(0, 256, 4)], len(places))

    for number in range(rounds):
        sound = [jpegs.any_jpeg(rng, 90) for _ in range(8)]
        files = [jpegs.damaged(rng, each) for each in sound * 4]
        crop = [fl.ops.RandomResizedCrop(9, scale=(0.01, 1))]
        for kind, patch in {
            "damaged": (marks_of, gather_jpegs),
            "wild": (wild_marks, gather_jpegs),
            "scrambled": (marks_of, scrambled),
        }.items():
            kept_marks.marks_of, gather.gather_jpegs = patch
            source = source_of(root / f"{kind}{number}", files if kind == "damaged" else sound * 4)
            before = backend.decoded_on_gpu
            (comparing.assert_same if kind == "damaged" else make)(source, crop, backend)
            seen[f"{kind}_decoded"] += (decoded := backend.decoded_on_gpu - before)
            seen[f"{kind}_declined"] += len(files) - decoded
    return seen


def main(rounds, seed=0):
    backend = sanitized_backend()
    with tempfile.TemporaryDirectory() as folder:
        every_pipeline(backend, pathlib.Path(folder))
        counts = fuzz(backend, pathlib.Path(folder), rounds, seed)
    print(*(f"{name}={count}" for name, count in sorted(counts.items())))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
